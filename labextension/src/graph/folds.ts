/** A fold: one box that stands for neighbours for which the picture has no room. */
import { inSpan, lookup, type Doc, type Node, type Span } from "../document/document";
import type { CostView } from "../document/schema";
import { isTerminal } from "./tree";
import type { Item } from "./picture";

const MOST_LETTERS = 30;
const familyOf = (node: Node) => (isTerminal(node) ? node.kind : "work");

/** Replaces each run of folded neighbours by its fold. A lone one mostly shows as it is. */
export function withFolds(doc: Doc, items: Item[], folded: ReadonlySet<string>): Item[] {
  const runs: Item[][] = [];
  const folds = (item: Item) => folded.has(item.id) && !item.isFrame;
  for (const item of items) {
    const last = runs.at(-1)?.at(-1);
    const isAlike =
      last && last.parent === item.parent && familyOf(last.node) === familyOf(item.node);
    if (isAlike && folds(last) && folds(item)) runs.at(-1)?.push(item);
    else runs.push([item]);
  }
  // A side output and a helper function that starts from nothing are worth folding by themselves.
  const isAside = (node: Node) =>
    node.kind === "output" || (node.kind === "group" && !node.calls && !node.reads.length);
  return runs.flatMap(([first, ...rest]) =>
    !first
      ? []
      : rest.length || (folds(first) && isAside(first.node))
        ? foldOf(doc, first, [first, ...rest])
        : first,
  );
}

function foldOf(doc: Doc, first: Item, members: Item[]): Item {
  const nodes = members.map(({ node }) => node);
  const errors = nodes.flatMap(({ error }) => error ?? []);
  const ops = covering(nodes.map((node) => node.ops)) ?? first.node.ops;
  const isOutside = (value: number) => !inSpan(ops, lookup(doc.values, value)?.producer ?? -1);
  const reads = [...new Set(nodes.flatMap((node) => node.reads))].filter(isOutside);
  const node: Node = {
    ...first.node,
    kind: isTerminal(first.node) ? first.node.kind : "group",
    label: labelOf(nodes),
    ops,
    calls: covering(nodes.map(({ calls }) => calls)),
    events: covering(nodes.map(({ events }) => events)),
    reads: first.node.kind === "output" ? [] : reads,
    outputs: isTerminal(first.node) ? [] : (nodes.at(-1)?.outputs ?? []),
    cost: totalOf(nodes.flatMap(({ cost }) => cost ?? [])),
    error: errors.length ? Math.max(...errors) : null,
    ...{ ref: null, opens: true, children: null, times: 0, minor: false, idle: false },
  };
  return { id: `fold:${first.id}`, node, parent: first.parent, isFrame: false, members, stubs: [] };
}

function labelOf(nodes: Node[]): string {
  const names = nodes.map(({ label }) => label);
  const kind = nodes[0]?.kind;
  if (kind === "output") return `${nodes.length} more`;
  if (kind === "input") return `${nodes.length} inputs`;
  // The names of helper functions and of their lines say little about the model.
  const told = nodes.filter((node) => node.kind !== "group").map(({ label }) => label);
  const isHelpers = told.length < names.length && nodes.every(({ calls }) => !calls);
  const forms = [names.join(", "), `${told[0]} … ${told.at(-1)}`, `… ${told.at(-1)}`];
  const short = forms.slice(0, told.length > 1 ? 3 : 1).find((form) => form.length <= MOST_LETTERS);
  return (!isHelpers && short) || "…";
}

function covering(spans: (Span | null)[]): Span | null {
  const filled = spans.filter((span) => span && span.end > span.start);
  const [first, last] = [filled[0], filled.at(-1)];
  return first && last ? { start: first.start, end: last.end } : null;
}

/** Memory and weights can be shared between neighbours, so only time and FLOPs add up. */
function totalOf(costs: CostView[]): CostView {
  const sum = (name: keyof CostView) => costs.reduce((total, cost) => total + (cost[name] ?? 0), 0);
  return {
    seconds: sum("seconds"),
    backward_seconds: sum("backward_seconds"),
    flops: sum("flops"),
    ...{ bytes: 0, parameters: 0, held_bytes: null },
  };
}
