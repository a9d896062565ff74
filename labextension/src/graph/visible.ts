/** What is visible: boxes, the frames of open nodes around them, and the edges between boxes. */
import { lookup, type Doc, type Node } from "../schema";
import { passId } from "./tree";

export interface View {
  open: ReadonlySet<string>;
  passes: ReadonlyMap<string, number>;
  hideMinor: boolean;
}

export interface Item {
  id: string;
  node: Node;
  parent: Item | undefined;
  isFrame: boolean;
  /** For the stand-in of a repeat's hidden passes: the pass that a click goes to. */
  ghost?: { repeat: string; pass: number };
  /** Edges too long to draw, as the names of what they carry. */
  stubs: string[];
}

export interface Edge {
  from: Item;
  to: Item;
  value: number | null;
  isStub: boolean;
  /** Whether it passes a row of boxes on its way. */
  isLong?: boolean;
}

export interface Picture {
  items: Item[];
  edges: Edge[];
}

const LONG_EDGE = 10;
const MOST_LONG_EDGES = 12;

export function visible(doc: Doc, view: View): Picture {
  const items = listItems(doc, view);
  let edges = connect(
    doc,
    items.filter((item) => !item.isFrame),
  );
  if (!view.hideMinor) return { items, edges: stubLongEdges(doc, items, edges) };
  const hidden = new Set(
    items.filter(
      (item) =>
        item.node.minor &&
        !item.isFrame &&
        item.parent?.node.ops[1] !== (item.parent?.node.ops[0] ?? 0) + 1,
    ),
  );
  for (const item of hidden) {
    const into = edges.filter((edge) => edge.to === item);
    edges = edges
      .filter((edge) => edge.to !== item)
      .flatMap((edge) => (edge.from === item ? into.map(({ from }) => ({ ...edge, from })) : edge));
  }
  const kept = items.filter((item) => !hidden.has(item));
  const parents = new Set(kept.map((item) => item.parent));
  for (const item of kept) item.isFrame &&= parents.has(item);
  return { items: kept, edges: stubLongEdges(doc, kept, distinct(edges)) };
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
    items.push(item);
    if (item.ghost || !view.open.has(item.id)) continue;
    const number = view.passes.get(item.id) ?? 0;
    const inside = item.node.times ? doc.nodes[passId(item.id, number)] : item.node;
    if (!inside?.children?.length) continue;
    item.isFrame = true;
    const children = itemsOf(inside.children, item);
    waiting.push(
      ...(item.node.times ? withGhosts(doc, item, inside, number, children) : children).reverse(),
    );
  }
  return items;
}

function withGhosts(doc: Doc, repeat: Item, pass: Node, number: number, children: Item[]): Item[] {
  const ghost = (side: string, count: number, target: number, parts: Partial<Node>): Item[] => {
    const label = `${count.toLocaleString("en")} ${side}`;
    const node: Node = {
      ...pass,
      opens: false,
      cost: undefined,
      error: undefined,
      outputs: [],
      label,
      ...parts,
    };
    const jump = { repeat: repeat.id, pass: target };
    return count
      ? [
          {
            id: `${repeat.id}:${side}`,
            node,
            parent: repeat,
            isFrame: false,
            ghost: jump,
            stubs: [],
          },
        ]
      : [];
  };
  const { ops, calls, times = 1 } = repeat.node;
  return [
    ...ghost("earlier", number, number - 1, {
      ops: [ops[0], pass.ops[0]],
      calls: [calls[0], pass.calls[0]],
      reads: doc.nodes[passId(repeat.id, 0)]?.reads ?? [],
    }),
    ...children,
    ...ghost("more", times - number - 1, number + 1, {
      ops: [pass.ops[1], ops[1]],
      calls: [pass.calls[1], calls[1]],
      reads: pass.carries ?? [],
    }),
  ];
}

function connect(doc: Doc, boxes: Item[]): Edge[] {
  const working = boxes.filter(({ node }) => node.ops[1] > node.ops[0]);
  const inputs = new Map(
    boxes.filter(({ node }) => node.kind === "input").map((box) => [box.node.ref, box]),
  );
  // A module with no ops, such as Identity, hands its input to whatever reads it next.
  const handedOn = new Map<number | null, Item>();
  const edges: Edge[] = [];
  for (const to of boxes) {
    for (const value of to.node.reads) {
      const position = lookup(doc.values, value)?.producer ?? null;
      const maker = position === null ? inputs.get(value) : lastBefore(working, position);
      const from = handedOn.get(value) ?? maker;
      handedOn.delete(value);
      if (from && from !== to) edges.push({ from, to, value, isStub: false });
    }
    if (to.node.kind === "call" && to.node.ops[0] === to.node.ops[1]) {
      for (const value of to.node.outputs) handedOn.set(value, to);
    }
  }
  return distinct(edges);
}

function lastBefore(boxes: Item[], position: number): Item | undefined {
  let [low, high] = [0, boxes.length];
  while (low < high) {
    const middle = (low + high) >> 1;
    if ((boxes[middle]?.node.ops[0] ?? 0) <= position) low = middle + 1;
    else high = middle;
  }
  return boxes[low - 1];
}

function distinct(edges: Edge[]): Edge[] {
  return [
    ...new Map(edges.toReversed().map((edge) => [`${edge.from.id} ${edge.to.id}`, edge])).values(),
  ].reverse();
}

/** Long edges are what makes a layout slow and a picture tangled. A lone residual stays. */
function stubLongEdges(doc: Doc, items: Item[], edges: Edge[]): Edge[] {
  const rows = new Map<Item, number>();
  const rowOf = (item: Item) => rows.get(item) ?? 0;
  const order = new Map(items.map((item, at) => [item, at]));
  edges.sort((a, b) => (order.get(a.to) ?? 0) - (order.get(b.to) ?? 0));
  for (const { from, to } of edges) rows.set(to, Math.max(rowOf(to), rowOf(from) + 1));
  const lengthOf = (edge: Edge) => rowOf(edge.to) - rowOf(edge.from);
  for (const edge of edges) edge.isLong = lengthOf(edge) > 1;
  const long = edges
    .filter((edge) => lengthOf(edge) > LONG_EDGE)
    .sort((a, b) => lengthOf(a) - lengthOf(b));
  const drawn = new Set<Item>();
  for (const edge of long) {
    edge.isStub =
      drawn.has(edge.from) || drawn.size >= MOST_LONG_EDGES || lengthOf(edge) > 6 * LONG_EDGE;
    if (edge.isStub)
      edge.to.stubs.push(lookup(doc.values, edge.value)?.name ?? edge.from.node.label);
    else drawn.add(edge.from);
  }
  return edges;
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
  for (const { from, to } of isUp ? picture.edges.toReversed() : picture.edges) {
    if (found.has(isUp ? to : from)) found.add(isUp ? from : to);
  }
  return found;
}
