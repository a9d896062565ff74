/** The explorer's state, and everything that the user can do to it. */
import { merge, type Doc, type Finding, type Node, type Tables } from "../document/document";
import { unpack } from "../document/packing";
import { parseTrace } from "../document/parse";
import type { AttentionView, EditRow, Request } from "../document/schema";
import type { MetricName } from "../graph/metrics";
import { landing, momentAt, nextPlace, placeOf } from "../graph/stepping";
import type { Direction, Move } from "../graph/stepping";
import { ancestry, isOneOpModule, iterationId, pathTo, repeatOf, targetOf } from "../graph/tree";
import type { Target } from "../graph/tree";
import { twinsOf } from "../graph/twins";
import type { View } from "../graph/picture";
import type { Host } from "../host";
import type { Kernel, Reply } from "../kernel/kernel";

export interface TensorPane {
  shows?: "tensor";
  value: number;
  title: string;
  /** Whether an attribute of the Trace leads to it. */
  hasExpression: boolean;
  /** The module call whose output it is shown as. */
  call?: number;
  /** These weights show in place of the value. */
  attention?: AttentionView;
}

export interface LossPane {
  shows: "loss";
  /** The loss, or a scalar that goes into it. With null it is the run's first. */
  value: number | null;
  term?: number;
}

/** A rerun with one edit. It shows in place of the trace. */
export interface Scenario {
  edit: EditRow;
  description: string;
  doc: Doc;
  kernel: Kernel;
}

export interface State extends View {
  doc: Doc;
  /** Until the user selects or opens something, the pane's size decides what is open. */
  isFirstPicture: boolean;
  selected?: string;
  /** What is selected while no node is: an expression that a profile found no op for. */
  site?: number;
  /** The selection's turn, while the timeline is in a backward pass. */
  turn?: number;
  finding?: Finding;
  /** What the experiments came to. A notice would not outlast the new document. */
  experiments?: string;
  light?: "upstream" | "downstream";
  /** The dimension that the user points at, by its row in the document. */
  axis?: number;
  metric?: MetricName;
  /** What the left side shows, and what the right side shows. */
  pane:
    "graph" | "table" | "profile" | TensorPane | LossPane | { shows: "formulas"; value: number };
  panel: "verdict" | "selection";
  showStatistics: boolean;
  /** The node to hold still while the layout changes, or to bring into sight. */
  attention?: { id: string; action: "hold" | "show" };
  notice?: string;
  scenario?: Scenario;
}

type PieceRequest = Extract<Request, { type: "open" | "reveal" | "calls" | "stats" }>;

export const WAITING = "Waiting for the kernel, which answers when the running cell ends…";
export const PATIENCE_MS = 400;
const NEEDS_KERNEL =
  "This part of the trace is not in the saved summary. Run the cell again to see it.";

export class Store {
  state: State;
  kernel?: Kernel;
  host?: Host;
  onChange = () => {};

  constructor(doc: Doc) {
    this.state = {
      doc,
      metric: doc.diff ? "error" : undefined,
      open: new Set(doc.open),
      iterations: new Map(),
      folded: new Set(),
      isColumn: false,
      mostNumbers: 1,
      isFirstPicture: true,
      hideMinor: false,
      showIdle: false,
      showStatistics: false,
      pane: doc.profile ? "profile" : "graph",
      panel: "verdict",
    };
  }

  get node(): Node | undefined {
    return this.state.doc.nodes[this.state.selected ?? ""];
  }

  /** The selection's place on the timeline. */
  get place(): number {
    const { doc, turn } = this.state;
    if (turn !== undefined) return placeOf(doc, { kind: "turn", index: turn });
    return Math.max(placeOf(doc, { kind: "op", index: this.node?.ops.start ?? 0 }), 0);
  }

  set(changes: Partial<State>): void {
    this.state = { ...this.state, ...changes };
    this.onChange();
  }

  /** A new document for the same run, as after a backward pass. What was open stays open. */
  async replace(doc: Doc): Promise<void> {
    const { open, iterations } = this.state;
    const metric = this.state.metric === "attribution" ? undefined : this.state.metric;
    const pane = doc.profile ? "profile" : "graph";
    this.set({ doc, metric, turn: undefined, finding: undefined, pane });
    for (const id of open) {
      if (this.kernel?.isLive && this.state.doc.nodes[id]) await this.load(id, iterations.get(id));
    }
  }

  /** Asks the kernel. While that takes long, and if it fails, a notice says so. */
  async ask<Asked extends Request>(request: Asked): Promise<Reply<Asked>["row"] | undefined> {
    const waiting = setTimeout(() => this.set({ notice: WAITING }), PATIENCE_MS);
    try {
      if (!this.kernel?.isLive) throw new Error(NEEDS_KERNEL);
      const { row } = await this.kernel.request(request);
      this.set({ notice: undefined });
      return row;
    } catch (error) {
      this.set({ notice: (error as Error).message });
      return undefined;
    } finally {
      clearTimeout(waiting);
    }
  }

  async rerun(edit: EditRow): Promise<void> {
    const reply = await this.ask({ type: "edit", edit });
    if (!reply || !this.kernel) return;
    const doc = parseTrace(await unpack(reply.payload));
    const kernel = this.kernel.about(reply.number);
    this.set({ scenario: { edit, description: reply.description, doc, kernel } });
  }

  /** Colours the graph by gradient × activation, for one element of a value. */
  async attribute(value: number, index: number[], name: string): Promise<void> {
    const reply = await this.ask({ type: "attribution", value, index });
    if (!reply) return;
    const attribution = { of: `${name}[${index.join(", ")}]`, scores: reply.scores };
    this.set({ doc: { ...this.state.doc, attribution }, metric: "attribution", pane: "graph" });
  }

  add(tables: Tables): void {
    this.set({ doc: merge(this.state.doc, tables) });
  }

  /** Asks the kernel for more of the document, and says whether it came. */
  async fetch(request: PieceRequest): Promise<boolean> {
    const tables = await this.ask(request);
    if (tables) this.add(tables);
    return tables !== undefined;
  }

  /** Makes sure that the document has a node's children, or those of a repeat's iteration. */
  private async load(id: string, iteration = 0): Promise<boolean> {
    const inside = this.state.doc.nodes[id]?.times ? iterationId(id, iteration) : id;
    return (
      Boolean(this.state.doc.nodes[inside]?.children) || this.fetch({ type: "open", node: inside })
    );
  }

  select(id: string): void {
    const cleared = { turn: undefined, finding: undefined, notice: undefined };
    this.set({ selected: id, panel: "selection", isFirstPicture: false, ...cleared });
  }

  unfold(ids: string[]): void {
    const folded = this.foldedWithout(ids.flatMap((id) => ancestry(this.state.doc, id)));
    this.set({ folded, isFirstPicture: false, attention: { id: ids[0] ?? "", action: "show" } });
  }

  showBookkeeping(showIdle: boolean): void {
    const { doc } = this.state;
    const idle = Object.keys(doc.nodes).filter((id) => showIdle && doc.nodes[id]?.idle);
    this.set({ showIdle, folded: this.foldedWithout(idle), isFirstPicture: false });
  }

  private foldedWithout(ids: string[]): ReadonlySet<string> {
    const { folded } = this.state;
    return ids.some((id) => folded.has(id))
      ? new Set([...folded].filter((id) => !ids.includes(id)))
      : folded;
  }

  async toggle(id: string): Promise<void> {
    const isOpen = this.state.open.has(id);
    if (!this.state.doc.nodes[id]?.opens) return;
    if (!isOpen && !(await this.load(id, this.state.iterations.get(id)))) return;
    const open = new Set(this.state.open);
    if (isOpen) open.delete(id);
    else open.add(id);
    const folded = this.foldedWithout([id]);
    // A column hides which ops run side by side, so it lasts only until the user looks deeper.
    const isColumn = this.state.isColumn && isOpen;
    this.set({ open, folded, isColumn, isFirstPicture: false, attention: { id, action: "hold" } });
  }

  /** Shows another iteration. What was open or selected in the old one is so in the new one. */
  async chooseIteration(repeat: string, wanted: number): Promise<void> {
    const last = (this.state.doc.nodes[repeat]?.times ?? 1) - 1;
    const number = Math.min(Math.max(Math.round(wanted) || 0, 0), last);
    if (!(await this.load(repeat, number))) return;
    const { selected } = this.state;
    const aroundSelected = selected ? ancestry(this.state.doc, selected) : [];
    const [open, iterations] = [new Set(this.state.open), new Map(this.state.iterations)];
    const folded = new Set(this.state.folded);
    let twinOfSelected: string | undefined;

    const mirror = async (old: string, twin: string): Promise<void> => {
      const [oldNode, twinNode] = [this.state.doc.nodes[old], this.state.doc.nodes[twin]];
      const isIteration = oldNode?.kind === "iteration";
      // Where the selection has no twin, the nearest node around it that has one stands in.
      if (aroundSelected.includes(old)) twinOfSelected = isIteration ? repeatOf(twin) : twin;
      if (folded.has(old)) folded.add(twin);
      else folded.delete(twin);
      const holdsSelected = aroundSelected.includes(old) && old !== selected;
      if (!isIteration && !open.has(old) && !holdsSelected) return void open.delete(twin);
      if (!twinNode?.opens) return;
      const own = iterations.get(old) ?? 0;
      const inner = Math.min(own, Math.max(twinNode.times - 1, 0));
      if (!(await this.load(twin, inner))) return;
      if (open.has(old)) open.add(twin);
      if (twinNode.times) {
        iterations.set(twin, inner);
        return mirror(iterationId(old, own), iterationId(twin, inner));
      }
      const { doc } = this.state;
      const children = oldNode?.children ?? [];
      const twins = twinsOf(doc, children, doc.nodes[twin]?.children ?? []);
      for (const [at, child] of children.entries()) if (twins[at]) await mirror(child, twins[at]);
    };

    await mirror(iterationId(repeat, iterations.get(repeat) ?? 0), iterationId(repeat, number));
    iterations.set(repeat, number);
    const moved = twinOfSelected !== undefined && twinOfSelected !== selected;
    this.set({
      open,
      iterations,
      folded,
      isFirstPicture: false,
      attention: { id: repeat, action: "hold" },
      ...(moved && { selected: twinOfSelected, turn: undefined, finding: undefined }),
    });
  }

  /** Opens what is around a node, selects it, and brings it into sight. */
  show(id: string, changes: Partial<State> = {}, opensOneOpModules = true): void {
    const { doc, pane } = this.state;
    const [open, iterations] = [new Set(this.state.open), new Map(this.state.iterations)];
    const path = ancestry(doc, id);
    let inSight = id;
    for (const outer of path.slice(0, -1)) {
      const node = doc.nodes[outer];
      if (node?.kind === "iteration") iterations.set(repeatOf(outer), node.ref ?? 0);
      else if (opensOneOpModules || open.has(outer) || !node || !isOneOpModule(node))
        open.add(outer);
      else inSight = outer;
    }
    this.select(id);
    this.set({
      open,
      iterations,
      folded: this.foldedWithout(path),
      isColumn: this.state.isColumn && open.size === this.state.open.size,
      hideMinor: this.state.hideMinor && !doc.nodes[id]?.minor,
      showIdle: this.state.showIdle || path.some((each) => doc.nodes[each]?.idle),
      attention: { id: inSight, action: "show" },
      pane: pane === "table" || pane === "profile" ? pane : "graph",
      ...changes,
    });
  }

  /** Shows a record's node, or without a kernel the innermost node around it that is known. */
  async reveal(target: Target, changes: Partial<State> = {}): Promise<void> {
    const isThere = await this.loadPathTo(target);
    const id = pathTo(this.state.doc, target).path.findLast((each) => !each.includes("/"));
    if (id) this.show(id, { ...changes, notice: isThere ? undefined : this.state.notice });
  }

  /** Selects the op behind a row of a profile, or else just its expression. */
  showOrigin({ op, site }: { op: number | null; site: number | null }): void {
    const cleared = { selected: undefined, finding: undefined };
    if (site !== null) this.set({ ...cleared, site, panel: "selection" });
    const isKnown = op !== null && (this.kernel?.isLive || op in this.state.doc.ops);
    if (isKnown) void this.reveal({ kind: "op", index: op });
  }

  private async loadPathTo(target: Target): Promise<boolean> {
    return pathTo(this.state.doc, target).found || this.fetch({ type: "reveal", ...target });
  }

  async showFinding(
    finding: Finding,
    panel: State["panel"],
    isFirstPicture = false,
  ): Promise<void> {
    const target = targetOf(finding);
    const pane = this.state.pane === "profile" ? "profile" : "graph";
    if (target) await this.reveal(target, { finding, panel, pane, isFirstPicture });
    else this.set({ selected: undefined, turn: undefined, finding, panel: "verdict" });
  }

  private async opAtTurn(index: number): Promise<number | undefined> {
    if (!(index in this.state.doc.turns)) await this.fetch({ type: "reveal", kind: "turn", index });
    return this.state.doc.turns[index];
  }

  /** Goes to a place on the timeline, and says whether it could. */
  async goTo(place: number, move: Move = "into"): Promise<boolean> {
    const moment = momentAt(this.state.doc, place);
    const turn = moment?.kind === "turn" ? moment.index : undefined;
    const op = turn === undefined ? moment?.index : await this.opAtTurn(turn);
    if (op === undefined || !(await this.loadPathTo({ kind: "op", index: op }))) return false;
    const id = landing(this.state.doc, this.state.selected, op, move);
    if (id) this.show(id, { turn }, false);
    return true;
  }

  async move(move: Move, direction: Direction): Promise<boolean> {
    const { doc, selected: id, turn } = this.state;
    const from = id !== undefined && this.node ? { id, node: this.node, turn } : undefined;
    const next = await nextPlace(doc, from, move, direction, (index) => this.opAtTurn(index));
    return this.goTo(next, move);
  }
}
