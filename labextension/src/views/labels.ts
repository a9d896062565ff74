/** What each box says, and so how big it is. */
import { clip, formatData, formatShape, numel } from "../format";
import type { Size } from "../graph/dot";
import { moduleOf, opOf } from "../graph/tree";
import type { Item } from "../graph/visible";
import { lookup, type Doc, type Finding } from "../schema";

export interface Label extends Size {
  name: string;
  type: string;
  shape: string;
  /** Smaller lines below: a tiny tensor's numbers, and the edges that are not drawn. */
  notes: string[];
  finding?: Finding;
}

export const ROW = 24;
export const NOTE = 14;
export const FONT = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif";
const MOST_NUMBERS = 4;
const PICKER = 120;
let ruler: CanvasRenderingContext2D | null;

function measure(text: string, font: string): number {
  ruler ??= document.createElement("canvas").getContext("2d");
  if (!ruler || !text) return 0;
  ruler.font = `${font} ${FONT}`;
  return ruler.measureText(text).width + 7;
}

export function labelOf(doc: Doc, item: Item): Label {
  const { node, isFrame } = item;
  const outputs =
    isFrame && node.kind !== "call"
      ? []
      : node.outputs.flatMap((id) => lookup(doc.values, id) ?? []);
  const name = clip(node.label, 40) + (node.times ? ` ×${node.times.toLocaleString("en")}` : "");
  const count =
    node.kind === "group" ? `${(node.ops[1] - node.ops[0]).toLocaleString("en")} ops` : "";
  const moduleType = moduleOf(doc, node)?.type ?? count;
  const opaque = opOf(doc, node)?.opaque?.replace(/inlined|script/, "");
  const type = clip(
    opaque
      ? `(${opaque === "function" ? "autograd.Function" : opaque})`
      : moduleType === node.label
        ? ""
        : moduleType,
    32,
  );
  const shapes = outputs
    .slice(0, 2)
    .map((value) => (["number", "inlined"].includes(value.role) ? "" : formatShape(value)));
  const notes: string[] = [];
  const [value] = outputs;
  if (!isFrame && value?.data && numel(value) <= MOST_NUMBERS) {
    const grad = lookup(doc.values, value.grad)?.data;
    notes.push(`= ${formatData(value.data)}${grad ? `   grad ${formatData(grad)}` : ""}`);
  }
  const shape =
    notes.length && !value?.shape.length
      ? ""
      : shapes.join(", ") + (outputs.length > 2 ? ", …" : "");
  if (item.stubs.length) notes.push(`↳ ${clip(item.stubs.join(", "), 44)}`);
  const finding =
    isFrame && !node.times ? undefined : doc.findings.find((each) => holds(item, each));
  const extras = (node.opens ? 14 : 0) + (finding ? 16 : 0) + (isFrame && node.times ? PICKER : 0);
  const first = measure(name, "600 12px") + measure(type, "12px") + measure(shape, "11px") + extras;
  const width = Math.max(first, ...notes.map((note) => measure(note, "11px")), 28) + 12;
  return { name, type, shape, notes, finding, width, height: ROW + NOTE * notes.length };
}

function holds({ node }: Item, { op, severity }: Finding): boolean {
  return severity !== "note" && op !== null && node.ops[0] <= op && op < node.ops[1];
}
