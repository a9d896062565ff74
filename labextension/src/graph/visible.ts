/** What is visible: boxes, the frames of open nodes around them, and the edges between boxes. */
import { inSpan, lengthOf, lookup, type Doc, type Node } from "../document/document";
import { withFolds } from "./folds";
import type { Edge, Item, Picture, View } from "./picture";
import { isTerminal, iterationId } from "./tree";

const LONG_EDGE = 10;
const MOST_LONG_EDGES = 12;

export function visible(doc: Doc, view: View): Picture {
  let items = listItems(doc, view);
  const hasIdle = items.some((item) => item.node.idle);
  if (!view.showIdle) items = withoutIdle(items);
  items = withFolds(doc, items, view.folded);
  const boxes = items.filter((item) => !item.isFrame);
  const data = dataEdges(doc, boxes);
  let edges = distinct([...data, ...orderEdges(boxes), ...toLoneOutputs(boxes, data)]);
  if (view.hideMinor) {
    const hidden = new Set(
      boxes.filter(({ node, parent }) => node.minor && lengthOf(parent?.node.ops ?? null) !== 1),
    );
    for (const item of hidden) {
      const into = edges.filter((edge) => edge.to === item);
      edges = edges
        .filter((edge) => edge.to !== item)
        .flatMap((edge) =>
          edge.from === item ? into.map(({ from }) => ({ ...edge, from })) : edge,
        );
    }
    items = items.filter((item) => !hidden.has(item));
    const parents = new Set(items.map((item) => item.parent));
    for (const item of items) item.isFrame &&= parents.has(item);
  }
  edges = distinct(edges);
  const rows = rowsOf(items, edges);
  stubLongEdges(doc, edges, rows);
  return {
    items,
    edges,
    hasIdle,
    isColumn: view.isColumn,
    rows: Math.max(0, ...rows.values()) + 1,
  };
}

/** Frames come before what is in them, and everything is in run order. */
function listItems(doc: Doc, view: View): Item[] {
  const items: Item[] = [];
  const itemsOf = (ids: string[], parent?: Item): Item[] =>
    ids.flatMap((id) =>
      doc.nodes[id] ? { id, node: doc.nodes[id], parent, isFrame: false, stubs: [] } : [],
    );
  const waiting = itemsOf(doc.nodes.root?.children ?? []).reverse();
  for (let item = waiting.pop(); item; item = waiting.pop()) {
    const isOpen = !item.ghost && view.open.has(item.id);
    if (isOpen && view.folded.has(item.id) && item.node.children?.length) {
      waiting.push(...itemsOf(item.node.children, item.parent).reverse());
      continue;
    }
    items.push(item);
    if (!isOpen) continue;
    const number = view.iterations.get(item.id) ?? 0;
    const inside = item.node.times ? doc.nodes[iterationId(item.id, number)] : item.node;
    if (!inside?.children?.length) continue;
    item.isFrame = true;
    const children = itemsOf(inside.children, item);
    waiting.push(
      ...(item.node.times ? withGhosts(doc, item, inside, number, children) : children).reverse(),
    );
  }
  return items;
}

/** A frame that holds nothing but bookkeeping keeps it. */
function withoutIdle(items: Item[]): Item[] {
  const busy = new Set(items.filter((item) => !item.node.idle).map((item) => item.parent));
  const hidden = new Set<Item | undefined>();
  for (const item of items) {
    if (hidden.has(item.parent) || (item.node.idle && busy.has(item.parent))) hidden.add(item);
  }
  return items.filter((item) => !hidden.has(item));
}

/** The children of one iteration, between a box for the earlier ones and a box for the later. */
function withGhosts(doc: Doc, repeat: Item, shown: Node, number: number, children: Item[]): Item[] {
  const ghost = (side: string, count: number, iteration: number, parts: Partial<Node>): Item[] => {
    if (!count) return [];
    const label = `${count.toLocaleString("en")} ${side}`;
    const blank = { opens: false, cost: null, error: null, outputs: [], calls: null, events: null };
    const node: Node = { ...shown, ...blank, label, ...parts };
    const jump = { repeat: repeat.id, iteration };
    const id = `${repeat.id}:${side}`;
    return [{ id, node, parent: repeat, isFrame: false, ghost: jump, stubs: [] }];
  };
  const { ops, times } = repeat.node;
  return [
    ...ghost("earlier", number, number - 1, {
      ops: { start: ops.start, end: shown.ops.start },
      reads: doc.nodes[iterationId(repeat.id, 0)]?.reads ?? [],
    }),
    ...children,
    ...ghost("more", times - number - 1, number + 1, {
      ops: { start: shown.ops.end, end: ops.end },
      reads: shown.carries,
    }),
  ];
}

function dataEdges(doc: Doc, boxes: Item[]): Edge[] {
  const working = boxes.filter(({ node }) => lengthOf(node.ops));
  // A tensor that no op made comes from an input node, or from the fetch of its batch.
  const givers = new Map<number, Item>();
  // A module with no ops, such as Identity, hands its input on to the ops that it feeds.
  const handedOn = new Map<number, { box: Item; feeds: number[] | null }[]>();
  const edges: Edge[] = [];
  for (const to of boxes) {
    for (const value of to.node.reads) {
      const producer = lookup(doc.values, value)?.producer ?? null;
      const maker = producer === null ? givers.get(value) : boxAround(working, producer);
      const { ops } = to.node;
      const handing = handedOn.get(value) ?? [];
      const fed = handing.findLast(
        ({ feeds }) => !feeds || !lengthOf(ops) || feeds.some((op) => inSpan(ops, op)),
      );
      // Where the document does not say whom a module feeds, that is the next reader alone.
      if (fed && !fed.feeds) handedOn.delete(value);
      const from = fed?.box ?? maker;
      if (from && from !== to) edges.push({ from, to, value, isStub: false });
    }
    for (const { node } of to.members ?? [to])
      for (const value of node.outputs) {
        if (node.kind === "input" || node.kind === "event") givers.set(value, to);
        else if (node.kind === "call" && !lengthOf(node.ops))
          handedOn.set(value, [...(handedOn.get(value) ?? []), { box: to, feeds: node.feeds }]);
      }
  }
  return edges;
}

function boxAround(boxes: Item[], op: number): Item | undefined {
  let [low, high] = [0, boxes.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((boxes[middle]?.node.ops.start ?? 0) <= op) low = middle + 1;
    else high = middle;
  }
  const box = boxes[low - 1];
  return box && inSpan(box.node.ops, op) ? box : undefined;
}

/** Most events pass no tensor on, so each is tied to what ran before and after it. */
function orderEdges(boxes: Item[]): Edge[] {
  const eventOf = (item?: Item): Item | undefined =>
    !item || item.node.kind === "event" ? item : eventOf(item.parent);
  const inOrder = boxes.filter(({ node }) => !isTerminal(node));
  return inOrder.flatMap((to, at) => {
    const from = inOrder[at - 1];
    const joinsSteps = from && (from.ghost ?? to.ghost) && from.parent?.node.events;
    return from && (eventOf(from) !== eventOf(to) || (joinsSteps && from.parent === to.parent))
      ? { from, to, value: null, isStub: false }
      : [];
  });
}

/** No edge is drawn for a weight, but an output that is one still belongs at the end. */
function toLoneOutputs(boxes: Item[], data: Edge[]): Edge[] {
  const from = boxes.findLast(({ node }) => !isTerminal(node));
  const fed = new Set(data.map(({ to }) => to));
  return boxes.flatMap((to) =>
    from && to.node.kind === "output" && !fed.has(to)
      ? { from, to, value: null, isStub: false }
      : [],
  );
}

/** Of the edges between two boxes, the first stays, and notes what the others carry. */
function distinct(edges: Edge[]): Edge[] {
  const kept = new Map<string, Edge>();
  for (const edge of edges) {
    const key = `${edge.from.id} ${edge.to.id}`;
    const first = kept.get(key);
    if (!first) kept.set(key, edge);
    else if (edge.value !== null && edge.value !== first.value)
      first.others = [...new Set([...(first.others ?? []), edge.value])];
  }
  return [...kept.values()];
}

/** The row of each box that has an edge into it, from 1. It also puts the edges in run order. */
function rowsOf(items: Item[], edges: Edge[]): Map<Item, number> {
  const rows = new Map<Item, number>();
  const order = new Map(items.map((item, at) => [item, at]));
  edges.sort((a, b) => (order.get(a.to) ?? 0) - (order.get(b.to) ?? 0));
  for (const { from, to } of edges)
    rows.set(to, Math.max(rows.get(to) ?? 0, (rows.get(from) ?? 0) + 1));
  return rows;
}

/** Long edges are what makes a layout slow and a picture tangled. A lone residual stays. */
function stubLongEdges(doc: Doc, edges: Edge[], rows: Map<Item, number>): void {
  const rowOf = (item: Item) => rows.get(item) ?? 0;
  const reachOf = (edge: Edge) => rowOf(edge.to) - rowOf(edge.from);
  for (const edge of edges) edge.isLong = reachOf(edge) > 1;
  const long = edges
    .filter((edge) => edge.value !== null && reachOf(edge) > LONG_EDGE)
    .sort((a, b) => reachOf(a) - reachOf(b));
  const drawn = new Set<Item>();
  for (const edge of long) {
    edge.isStub =
      drawn.has(edge.from) || drawn.size >= MOST_LONG_EDGES || reachOf(edge) > 6 * LONG_EDGE;
    if (edge.isStub)
      edge.to.stubs.push(lookup(doc.values, edge.value)?.name ?? edge.from.node.label);
    else drawn.add(edge.from);
  }
}

/** The boxes that feed an item, or that it feeds, with the item itself and what is in it. */
export function reach(
  picture: Picture,
  id: string,
  direction: "upstream" | "downstream",
): Set<Item> {
  const found = new Set<Item>();
  for (const item of picture.items)
    if (item.id === id || (item.parent && found.has(item.parent))) found.add(item);
  const isUp = direction === "upstream";
  for (const { from, to, value } of isUp ? picture.edges.toReversed() : picture.edges) {
    if (value !== null && found.has(isUp ? to : from)) found.add(isUp ? from : to);
  }
  return found;
}
