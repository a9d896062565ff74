/** A layout for a narrow pane: each box has a row of its own, and long edges run down the sides. */
import { GAP, type Box, type Layout, type Point, type Size } from "./dot";
import { isTerminal } from "./tree";
import type { Edge, Item, Picture } from "./picture";

const INSET = 6; // Between a frame and what it holds.
const LANE = 10; // Between a long edge and what it passes.
const [ARROW, BEND] = [5, 6];

/** Where long edges run down, from the height at which they leave their box. */
interface Lane {
  x: number;
  top: number;
}

export function inColumn({ items, edges }: Picture, sizeOf: (item: Item) => Size): Layout {
  const { boxes, rows } = stack(items, sizeOf);
  const curves = edges.map((): Point[] => []);
  // A frame is in the way only with its title.
  const obstacles = [...boxes].map(([item, box]) => ({ ...box, height: sizeOf(item).height }));
  const reachOf = ({ from, to }: Edge) => (rows.get(to) ?? 0) - (rows.get(from) ?? 0);
  const boxOf = (item: Item) => boxes.get(item) ?? { x: 0, y: 0, width: 0, height: 0 };
  // The long edges of one box share a lane, which the longest of them chooses.
  const drawn = edges.filter(({ isStub }) => !isStub).sort((a, b) => reachOf(a) - reachOf(b));
  const longest = new Map(drawn.filter((edge) => reachOf(edge) > 1).map((e) => [e.from, e]));
  const lanes = new Map<Item, Lane>();
  for (const edge of drawn)
    if (longest.get(edge.from) === edge) lanes.set(edge.from, laneFor(edge, boxOf, obstacles));
  for (const edge of drawn) {
    const [from, to, lane] = [boxOf(edge.from), boxOf(edge.to), lanes.get(edge.from)];
    const corners = lane && reachOf(edge) > 1 ? along(lane, edge, from, to) : straight(from, to);
    curves[edges.indexOf(edge)] = rounded(corners);
  }
  const left = Math.min(...obstacles.map(({ x }) => x));
  const width = Math.max(...obstacles.map((box) => box.x + box.width)) - left;
  const height = Math.max(...[...boxes.values()].map((box) => box.y + box.height));
  return {
    ...{ width, height },
    boxes: new Map([...boxes].map(([{ id }, box]) => [id, { ...box, x: box.x - left }])),
    curves: curves.map((curve) => curve.map(([x, y]): Point => [x - left, y])),
  };
}

/** Places everything around x = 0. The inputs share a row, and so do the outputs. */
function stack(items: Item[], sizeOf: (item: Item) => Size) {
  const [boxes, rows] = [new Map<Item, Box>(), new Map<Item, number>()];
  let [y, row] = [0, 0];

  /** Places some neighbours below `y`, and gives their width. */
  function place(level: Item[]): number {
    let widest = 0;
    for (const item of level) {
      if (boxes.has(item)) continue;
      if (item !== level[0]) y += GAP;
      const isAlike = (other: Item) => other.node.kind === item.node.kind;
      const inRow = isTerminal(item.node) ? level.filter(isAlike) : [item];
      widest = Math.max(widest, item.isFrame ? placeFrame(item) : placeRow(inRow));
    }
    return widest;
  }

  function placeFrame(frame: Item): number {
    const [top, title] = [y, sizeOf(frame)];
    y += title.height;
    const inside = place(items.filter(({ parent }) => parent === frame));
    const width = Math.max(inside + 2 * INSET, title.width);
    y += INSET - 1;
    boxes.set(frame, { x: -width / 2, y: top, width, height: y - top });
    return width;
  }

  function placeRow(inRow: Item[]): number {
    const width = inRow.reduce((sum, item) => sum + sizeOf(item).width + LANE, -LANE);
    let x = -width / 2;
    for (const item of inRow) {
      boxes.set(item, { x, y, ...sizeOf(item) });
      rows.set(item, row);
      x += sizeOf(item).width + LANE;
    }
    y += Math.max(...inRow.map((item) => sizeOf(item).height));
    row++;
    return width;
  }

  place(items.filter(({ parent }) => !parent));
  return { boxes, rows };
}

const middleOf = (box: Box) => box.x + box.width / 2;
const within = (box: Box, x: number) => Math.min(Math.max(x, box.x + 12), box.x + box.width - 12);

function straight(from: Box, to: Box): Point[] {
  const end = within(to, within(from, middleOf(to)));
  return [
    [within(from, end), from.y + from.height],
    [end, to.y],
  ];
}

const sideOf = (box: Box, side: number) => middleOf(box) + (Math.sign(side) * box.width) / 2;
// An edge enters a box above its middle and leaves below, so the two never meet.
const entryOf = (item: Item, box: Box) =>
  isTerminal(item.node) ? box.y - GAP + 4 : box.y + box.height / 2 - 4;

/** Takes the nearest free lane, and adds it to the obstacles. A terminal keeps to its own side. */
function laneFor(edge: Edge, boxOf: (item: Item) => Box, obstacles: Box[]): Lane {
  const [from, to] = [boxOf(edge.from), boxOf(edge.to)];
  const [isInput, isOutput] = [isTerminal(edge.from.node), isTerminal(edge.to.node)];
  const side = (isInput ? middleOf(from) : isOutput ? middleOf(to) : 0) < 0 ? -1 : 1;
  // The edges of inputs further in turn later, below those that they pass.
  const below = Math.max(GAP - 3 - (side * middleOf(from)) / 20, 3);
  const top = isInput ? from.y + from.height + below : from.y + from.height / 2 + 4;
  const bottom = entryOf(edge.to, to);
  const passed = obstacles.filter((box) => box.y < bottom && box.y + box.height > top);
  const x = side * (Math.max(0, ...passed.map((box) => side * sideOf(box, side))) + LANE + 2);
  obstacles.push({ x, y: top, width: 0, height: bottom - top });
  return { x, top };
}

function along({ x, top }: Lane, edge: Edge, from: Box, to: Box): Point[] {
  const [start, end, bottom] = [within(from, x), within(to, x), entryOf(edge.to, to)];
  // prettier-ignore
  const [leaving, entering]: [Point[], Point[]] = [
    isTerminal(edge.from.node) ? [[start, from.y + from.height], [start, top]] : [[sideOf(from, x), top]],
    isTerminal(edge.to.node) ? [[end, bottom], [end, to.y]] : [[sideOf(to, x), bottom]],
  ];
  return [...leaving, [x, top], [x, bottom], ...entering];
}

/** A line through some corners as a Bézier spline, followed by its arrow's tip. */
function rounded(points: Point[]): Point[] {
  const towards = ([x, y]: Point, [toX, toY]: Point, most: number): Point => {
    const share = Math.min(most / (Math.hypot(toX - x, toY - y) || 1), 0.5);
    return [x + (toX - x) * share, y + (toY - y) * share];
  };
  const corners = points.filter((point, at) => String(point) !== String(points[at - 1]));
  const curve = corners.slice(0, 1);
  for (const [at, corner] of corners.entries()) {
    const [before, after, last] = [corners[at - 1], corners[at + 1], curve.at(-1)];
    if (!before || !last) continue;
    const end = towards(corner, before, after ? BEND : ARROW);
    curve.push(last, end, end, corner);
    if (after) curve.push(corner, towards(corner, after, BEND));
  }
  return curve;
}
