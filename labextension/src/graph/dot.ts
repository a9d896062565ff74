/** The question to Graphviz and its answer. Only sizes go in, so no user's text reaches it. */
import type { Item, Picture } from "./picture";

export interface Size {
  width: number;
  height: number;
}
export interface Box extends Size {
  x: number;
  y: number;
}
export type Point = [number, number];
export interface Layout extends Size {
  boxes: Map<string, Box>;
  /** For each edge of the picture: the control points of a Bézier spline, then the arrow's tip. */
  curves: Point[][];
}

export interface GraphvizJson {
  bb?: string;
  objects?: { name: string; bb?: string; pos?: string; width?: string; height?: string }[];
  edges?: { id: string; pos?: string }[];
}

export const GAP = 14; // Between two rows.
const POINTS = 72;

export function toDot({ items, edges }: Picture, sizeOf: (item: Item) => Size): string {
  const names = new Map(items.map((item, at) => [item, `n${at}`]));
  const effort = items.length > 150 ? "nslimit=1 nslimit1=1 mclimit=0.2" : "nslimit=8";
  const lines = [
    `digraph { graph [ranksep=${GAP / POINTS} nodesep=0.2 ${effort}]`,
    'node [shape=box fixedsize=true label=""] edge [arrowsize=0.5]',
  ];
  const frames: Item[] = [];
  for (const item of items) {
    for (; frames.length && frames.at(-1) !== item.parent; frames.pop()) lines.push("}");
    const { width, height } = sizeOf(item);
    if (item.isFrame) {
      frames.push(item);
      const size = `width="${Math.ceil(width)}" height="${height - 12}"`;
      const title = `<<table border="0" cellspacing="0" fixedsize="true" ${size}><tr><td></td></tr></table>>`;
      lines.push(`subgraph cluster_${names.get(item)} { margin=6 label=${title}`);
    } else {
      lines.push(`${names.get(item)} [width=${width / POINTS} height=${height / POINTS}]`);
    }
  }
  lines.push("}".repeat(frames.length));
  // An output beside the model would make the picture wide, so all lie in the last row.
  const outputs = items.filter(({ node }) => node.kind === "output");
  if (outputs.length > 1)
    lines.push(`{ rank=sink ${outputs.map((item) => names.get(item)).join(" ")} }`);
  edges.forEach(({ from, to, isStub, isLong }, at) => {
    // Heavy short edges keep the main path straight, and send residuals round it.
    if (!isStub)
      lines.push(`${names.get(from)} -> ${names.get(to)} [id=e${at} weight=${isLong ? 1 : 30}]`);
  });
  return `${lines.join("\n")}}`;
}

export function fromGraphviz({ items, edges }: Picture, json: GraphvizJson): Layout {
  const numbers = (text = "") => text.split(",").map(Number);
  const [, , width = 0, height = 0] = numbers(json.bb);
  const point = (text: string): Point => {
    const [x = 0, y = 0] = numbers(text.replace("e,", ""));
    return [x, height - y];
  };
  const boxes = new Map<string, Box>();
  for (const object of json.objects ?? []) {
    // Graphviz also lists the row of outputs, under a name of its own.
    const id = items[Number(/n(\d+)$/.exec(object.name)?.[1])]?.id;
    if (id === undefined) continue;
    if (object.pos) {
      const [[x, y], w, h] = [
        point(object.pos),
        Number(object.width) * POINTS,
        Number(object.height) * POINTS,
      ];
      boxes.set(id, { x: x - w / 2, y: y - h / 2, width: w, height: h });
    } else {
      const [left = 0, bottom = 0, right = 0, top = 0] = numbers(object.bb);
      boxes.set(id, { x: left, y: height - top, width: right - left, height: top - bottom });
    }
  }
  const curves = edges.map((): Point[] => []);
  for (const { id, pos } of json.edges ?? []) {
    const [tip, ...controls] = pos?.split(" ").map(point) ?? [];
    if (tip) curves[Number(id.slice(1))] = [...controls, tip];
  }
  return { width, height, boxes, curves };
}
