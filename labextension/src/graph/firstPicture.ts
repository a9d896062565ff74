/**
 * Chooses what the first picture opens and folds, so that all of it can be read in the pane.
 * It starts from the coarsest picture that shows the selection, and adds detail while that fits.
 */
import { lengthOf, lookup, type Doc, type Node } from "../document/document";
import type { Size } from "./dot";
import { ancestry, isTerminal, iterationId } from "./tree";
import type { View } from "./picture";
import { visible } from "./visible";

/** The size of a view's picture. If that is plainly higher than `most`, a lower bound will do. */
export type Measure = (view: View, most: number) => Promise<Size>;

const SMALL_RUN = 40; // Ops. In so few, nothing is bookkeeping.
const SPARSE = 0.45; // A picture that fills less of the pane's height says too little.
const MUCH_LARGER = 3; // A module stays closed beside a closed one with so many times its ops.
const NUMBERS = [4, 2]; // How many elements a box may print, from the best case down.

const isPlain = (node: Node) => !node.calls && !node.events && !isTerminal(node);
const added = (set: ReadonlySet<string>, ids: string[]) => new Set([...set, ...ids]);
const removed = (set: ReadonlySet<string>, ids: string[]) =>
  new Set([...set].filter((id) => !ids.includes(id)));

export async function firstPicture(
  doc: Doc,
  start: View,
  selected: string | undefined,
  room: Size,
  measure: Measure,
): Promise<View> {
  const chooser = new Chooser(doc, start, room, measure);
  const path = selected === undefined ? ["root"] : ancestry(doc, selected);
  await chooser.reach(path);
  await chooser.openModules();
  await chooser.settleLayout();
  await chooser.unfoldOps();
  for (const mostNumbers of NUMBERS) if (await chooser.accept({ mostNumbers })) break;
  return chooser.view;
}

/** Holds the best view so far. After `reach`, a change is taken only if its picture fits. */
class Chooser {
  private size: Size = { width: 0, height: 0 };
  /** The values of `isColumn` to try. A column takes no time to lay out. */
  private layouts = [true, false];

  constructor(
    private readonly doc: Doc,
    public view: View,
    private room: Size,
    private readonly measure: Measure,
  ) {}

  async accept(changes: Partial<View>): Promise<boolean> {
    for (const isColumn of this.layouts) {
      const view = { ...this.view, ...changes, isColumn };
      const size = await this.measure(view, this.room.height);
      if (size.width > this.room.width || size.height > this.room.height) continue;
      [this.view, this.size] = [view, size];
      return true;
    }
    return false;
  }

  /** Graphviz shows branches side by side, so it is preferred. No later detail is worth a change. */
  async settleLayout(): Promise<void> {
    this.layouts = [false];
    if (this.view.isColumn && !(await this.accept({}))) this.layouts = [true];
  }

  /** Shows the end of a path from the root, and as much around it as fits, the nearest first. */
  async reach(path: string[]): Promise<void> {
    const levels = path.filter((id, at) => !at || (at < path.length - 1 && !id.includes("/")));
    const hasModules = this.doc.totals.calls > 0;
    const aside = levels
      .flatMap((id) => this.inside(id))
      .filter(([id, node]) => !path.includes(id) && hasModules && !isTerminal(node));
    const [inputs, outputs] = [this.terminals("input"), this.terminals("output")];
    const isLoss = !lookup(this.doc.values, this.doc.nodes[outputs[0] ?? ""]?.ref)?.shape.length;
    const folded = new Set([...aside.map(([id]) => id), ...outputs.slice(isLoss ? 2 : 1)]);
    this.view = { ...this.view, open: new Set(levels), folded, mostNumbers: 1, isColumn: false };

    // A folded node that is open has no frame, so the folds on its two sides join their neighbours.
    const frames = levels.slice(1, -1).filter((id) => this.doc.nodes[id]?.kind === "call");
    let fits = false;
    for (const more of [[], inputs])
      for (let count = 0; !fits && count <= frames.length; count++)
        fits = await this.accept({ folded: added(folded, [...more, ...frames.slice(0, count)]) });
    if (!fits) {
      // It will scroll, so only what makes it wider is turned down.
      this.size = await this.measure(this.view, Infinity);
      this.room = { width: Math.max(this.room.width, this.size.width), height: Infinity };
    }
    for (const id of levels.toReversed()) await this.unfoldLevel(id, path);
  }

  /** The kernel lists the nodes that are worth opening, the best first. */
  async openModules(): Promise<void> {
    const waiting = new Set(this.doc.open);
    let largestClosed = 0;
    for (;;) {
      const boxes = visible(this.doc, this.view).items.filter(({ isFrame }) => !isFrame);
      const id = [...waiting].find((each) => boxes.some((box) => box.id === each));
      if (id === undefined) return;
      waiting.delete(id);
      const size = lengthOf(this.doc.nodes[id]?.ops ?? null);
      if (size * MUCH_LARGER < largestClosed) continue;
      const inside = this.inside(id);
      const open = added(this.view.open, [id]);
      const folding = (ids: [string, Node][]) => added(this.view.folded, idsOf(ids));
      const hasModules = inside.some(([, node]) => !isPlain(node));
      const ops = inside.filter(([, node]) => hasModules && isPlain(node));
      const isSparse = this.size.height < SPARSE * this.room.height;
      if (await this.accept({ open, folded: folding(ops) })) continue;
      if (isSparse && (await this.accept({ open, folded: folding(inside) })))
        await this.unfoldLevel(id, []);
      else largestClosed = Math.max(largestClosed, size);
    }
  }

  /**
   * Ops between modules come last. Bookkeeping stays folded: helper functions, side outputs, and
   * what starts from nothing, as positions and masks do.
   */
  async unfoldOps(): Promise<void> {
    for (const { node, members = [] } of visible(this.doc, this.view).items) {
      const isAside =
        this.doc.totals.ops > SMALL_RUN &&
        node.kind !== "input" &&
        (!node.reads.length || members.some((each) => each.node.kind !== "op"));
      const ids = members.map(({ id }) => id);
      if (ids.length && !isAside) await this.accept({ folded: removed(this.view.folded, ids) });
    }
  }

  /** Unfolds as many of a node's modules as fit: from the path outwards, or else from both ends. */
  private async unfoldLevel(id: string, path: string[]): Promise<void> {
    const inside = this.inside(id).filter(([, node]) => !isTerminal(node));
    const middle = inside.findIndex(([each]) => path.includes(each));
    const distance = (at: number) =>
      middle < 0 ? Math.min(at, inside.length - 1.5 - at) : Math.abs(at + 0.25 - middle);
    // Beside the selection itself, ops matter as much as modules.
    const takesOps = inside[middle]?.[0] === path.at(-1) && middle >= 0;
    const order = inside
      .map(([each, node], at) => ({ each, node, at }))
      .filter(({ node }) => takesOps || !isPlain(node) || inside.every(([, n]) => isPlain(n)))
      .filter(({ each }) => !path.includes(each))
      .sort((a, b) => distance(a.at) - distance(b.at))
      .map(({ each }) => each);
    const { folded } = this.view;
    if (!order.some((each) => folded.has(each))) return;
    let [fitting, tooMany] = [0, order.length + 1];
    for (let count = order.length; count > fitting; count = (fitting + tooMany) >> 1) {
      if (await this.accept({ folded: removed(folded, order.slice(0, count)) })) fitting = count;
      else tooMany = count;
    }
  }

  private inside(id: string): [string, Node][] {
    const { nodes } = this.doc;
    const holder = nodes[id]?.times ? iterationId(id, this.view.iterations.get(id) ?? 0) : id;
    return (nodes[holder]?.children ?? []).flatMap((child): [string, Node][] =>
      nodes[child] ? [[child, nodes[child]]] : [],
    );
  }

  private terminals(kind: "input" | "output"): string[] {
    return idsOf(this.inside("root").filter(([, node]) => node.kind === kind));
  }
}

const idsOf = (entries: [string, Node][]) => entries.map(([id]) => id);
