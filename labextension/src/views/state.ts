/** The explorer's state, and everything that the user can do to it. */
import { createContext } from "preact";
import { useContext, useEffect, useMemo, useState } from "preact/hooks";
import type { MetricName } from "../graph/metrics";
import { landing, nextMoment, opAt, type Move } from "../graph/stepping";
import { ancestry, passId, pathTo, type Target } from "../graph/tree";
import type { View } from "../graph/visible";
import type { Host } from "../host";
import { merge, parsePiece, type Doc, type Finding, type Node } from "../schema";
import type { Kernel } from "../transport";

export interface State extends View {
  doc: Doc;
  selected?: string;
  /** The step of the backward pass, while the timeline is in it. */
  step?: number;
  finding?: Finding;
  light?: "upstream" | "downstream";
  metric?: MetricName;
  pane: "graph" | "table" | { tensor: number; name: string };
  /** The node to hold still while the layout changes, or to bring into sight. */
  attention?: { id: string; action: "hold" | "show" };
  notice?: string;
}

const NEEDS_KERNEL =
  "This part of the trace is not in the saved summary. Run the cell again to see it.";

export class Store {
  state: State;
  kernel?: Kernel;
  host?: Host;
  onChange = () => {};

  constructor(doc: Doc) {
    const metric = doc.diff ? "error" : undefined;
    this.state = {
      doc,
      metric,
      open: new Set(doc.open),
      passes: new Map(),
      hideMinor: false,
      pane: "graph",
    };
  }

  get node(): Node | undefined {
    return this.state.doc.nodes[this.state.selected ?? ""];
  }

  get moment(): number {
    const { doc, step } = this.state;
    return step === undefined ? (this.node?.ops[0] ?? 0) : doc.totals.ops + step;
  }

  set(changes: Partial<State>): void {
    this.state = { ...this.state, ...changes };
    this.onChange();
  }

  /** A new document for the same run, as after a backward pass. What was open stays open. */
  async replace(doc: Doc): Promise<void> {
    const { open, passes } = this.state;
    this.set({ doc, step: undefined, finding: undefined, pane: "graph" });
    for (const id of open) {
      if (this.kernel && this.state.doc.nodes[id]) await this.load(id, passes.get(id));
    }
  }

  /** Asks the kernel for more of the document. */
  async fetch(request: Record<string, unknown>): Promise<boolean> {
    const waiting = setTimeout(() => this.set({ notice: "Waiting for the kernel…" }), 400);
    try {
      if (!this.kernel) throw new Error(NEEDS_KERNEL);
      const { result } = await this.kernel.request(request);
      this.set({ doc: merge(this.state.doc, parsePiece(result)), notice: undefined });
      return true;
    } catch (error) {
      this.set({ notice: (error as Error).message });
      return false;
    } finally {
      clearTimeout(waiting);
    }
  }

  private async load(id: string, pass = 0): Promise<boolean> {
    const inside = this.state.doc.nodes[id]?.times ? passId(id, pass) : id;
    return (
      Boolean(this.state.doc.nodes[inside]?.children) || this.fetch({ type: "open", node: inside })
    );
  }

  select(id: string | undefined): void {
    this.set({ selected: id, step: undefined, finding: undefined, notice: undefined });
  }

  async toggle(id: string): Promise<void> {
    const isOpen = this.state.open.has(id);
    if (
      !this.state.doc.nodes[id]?.opens ||
      !(isOpen || (await this.load(id, this.state.passes.get(id))))
    )
      return;
    const open = new Set(this.state.open);
    if (isOpen) open.delete(id);
    else open.add(id);
    this.set({ open, attention: { id, action: "hold" } });
  }

  async choosePass(id: string, wanted: number): Promise<void> {
    const pass = Math.min(
      Math.max(Math.round(wanted) || 0, 0),
      (this.state.doc.nodes[id]?.times ?? 1) - 1,
    );
    if (!(await this.load(id, pass))) return;
    // What was open or selected in the old pass is so in the new one too.
    const { doc, passes, selected } = this.state;
    const open = new Set(this.state.open);
    let twinOfSelected = selected;
    const pairs: [string?, string?][] = [[passId(id, passes.get(id) ?? 0), passId(id, pass)]];
    for (const [old = "", twin = ""] of pairs) {
      if (old === selected) twinOfSelected = twin;
      if (!open.has(old) && doc.nodes[old]?.kind !== "pass") continue;
      if (!(await this.load(twin))) break;
      open.add(twin);
      const children = this.state.doc.nodes[twin]?.children ?? [];
      doc.nodes[old]?.children?.forEach((child, at) => pairs.push([child, children[at]]));
    }
    const attention = { id, action: "hold" } as const;
    this.set({ open, selected: twinOfSelected, passes: new Map(passes).set(id, pass), attention });
  }

  /** Opens what is around a node, selects it, and brings it into sight. */
  show(id: string, changes: Partial<State> = {}): void {
    const { doc, pane } = this.state;
    const [open, passes] = [new Set(this.state.open), new Map(this.state.passes)];
    for (const outer of ancestry(doc, id).slice(0, -1)) {
      const node = doc.nodes[outer];
      if (node?.kind === "pass") passes.set(outer.slice(0, outer.lastIndexOf("/")), node.ref ?? 0);
      else open.add(outer);
    }
    const hideMinor = this.state.hideMinor && !doc.nodes[id]?.minor;
    const attention = { id, action: "show" } as const;
    this.select(id);
    this.set({
      open,
      passes,
      hideMinor,
      attention,
      pane: pane === "table" ? pane : "graph",
      ...changes,
    });
  }

  async reveal(target: Target, changes: Partial<State> = {}): Promise<void> {
    const isThere =
      pathTo(this.state.doc, target).found || (await this.fetch({ type: "reveal", ...target }));
    const id = pathTo(this.state.doc, target).path.findLast((each) => !each.includes("/"));
    if (id) this.show(id, { ...changes, notice: isThere ? undefined : this.state.notice });
  }

  async showFinding(finding: Finding): Promise<void> {
    if (finding.op === null) return this.set({ selected: undefined, step: undefined, finding });
    await this.reveal({ op: finding.op }, { finding, pane: "graph" });
  }

  async goTo(moment: number, move: Move = "into"): Promise<boolean> {
    const [from, { totals }] = [this.node, this.state.doc];
    const step = moment >= totals.ops ? moment - totals.ops : undefined;
    const isKnown = this.state.doc.ops[opAt(this.state.doc, moment) ?? -1];
    if (
      !isKnown &&
      !(await this.fetch({ type: "reveal", ...(step === undefined ? { op: moment } : { step }) }))
    ) {
      return false;
    }
    await this.reveal(landing(this.state.doc, from, opAt(this.state.doc, moment) ?? 0, move), {
      step,
    });
    return true;
  }

  async move(move: Move, direction: 1 | -1): Promise<boolean> {
    const next = nextMoment(this.state.doc, this.node, this.moment, move, direction);
    return next !== undefined && this.goTo(next, move);
  }
}

export const StoreContext = createContext<{ store: Store } | undefined>(undefined);

export function useStore(): Store {
  const context = useContext(StoreContext);
  if (!context) throw new Error("A view is outside its explorer");
  return context.store;
}

export function useNewStore(doc: Doc, kernel?: Kernel, host?: Host): Store {
  const store = useMemo(() => new Store(doc), []);
  const [, redraw] = useState({});
  Object.assign(store, { kernel, host, onChange: () => redraw({}) });
  useEffect(() => {
    if (store.state.doc !== doc) void store.replace(doc);
    const alarm = doc.findings.find(({ severity }) => severity !== "note");
    if (store.state.selected) return;
    if (doc.diff && doc.diff.first !== null) void store.reveal({ op: doc.diff.first });
    else if (alarm && !doc.diff) void store.showFinding(alarm);
  }, [doc]);
  return store;
}
