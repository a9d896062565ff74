/** What each box says, and so how big it is. */
import {
  lengthOf,
  lookup,
  type Doc,
  type Finding,
  type Node,
  type Value,
} from "../../document/document";
import { clip, formatData, formatShape, numel, plural } from "../../format";
import type { Size } from "../../graph/dot";
import { METRICS, type MetricName } from "../../graph/metrics";
import { covers, eventOf, moduleOf, opOf, targetOf } from "../../graph/tree";
import type { Item } from "../../graph/picture";

export interface Label extends Size {
  /** The user's name for the result, as in `q = matmul`. */
  variable: string;
  name: string;
  type: string;
  shape: string;
  /** The values whose sizes `shape` lists, and what follows them. */
  shaped: Value[];
  more: string;
  /** A scalar and its gradient, in place of its shape. */
  scalar: string;
  /** The number that the graph is coloured by. */
  figure: string;
  /** Smaller lines below: a tiny tensor's numbers, and the edges that are not drawn. */
  notes: string[];
  finding?: Finding;
  /** Whether two runs part in this box, or an edit begins there. */
  isParting: boolean;
}

export const ROW = 22;
export const NOTE = 14;
/** All text has one size, so that a picture can shrink as far as any of it stays readable. */
export const TEXT = 12;
export const PICKER = 104;
export const FONT = "system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif";
const SMALL_GRAPH = 60; // Ops. In so few, a box leads with the user's name for its result.
let ruler: CanvasRenderingContext2D | null;

/** The width of a text, with the space that parts it from the next. */
export function measure(text: string, weight = 400): number {
  ruler ??= document.createElement("canvas").getContext("2d");
  if (!ruler || !text) return 0;
  ruler.font = `${weight} ${TEXT}px ${FONT}`;
  return ruler.measureText(text).width + 7;
}

export function labelOf(doc: Doc, item: Item, mostNumbers: number, metric?: MetricName): Label {
  const { node, isFrame } = item;
  const outputs = isFrame ? [] : node.outputs.flatMap((id) => lookup(doc.values, id) ?? []);
  const name = clip(node.label, 40) + (node.times ? ` ×${node.times.toLocaleString("en")}` : "");
  const type = clip(typeOf(doc, node), 36);
  const value = outputs.length === 1 ? outputs[0] : undefined;
  const isNamed = node.kind === "op" && doc.totals.ops <= SMALL_GRAPH;
  const variable = isNamed ? clip(value?.name ?? "", 16) : "";
  let [notes, scalar] = [[] as string[], ""];
  if (value?.data && numel(value) <= mostNumbers) {
    const grad = lookup(doc.values, opOf(doc, node)?.grad_outputs[0] ?? value.grad)?.data;
    notes = [`= ${formatData(value.data)}`, ...(grad ? [`grad ${formatData(grad)}`] : [])];
    // Ops lie one below the other and are short of height. Inputs lie in a row.
    if (numel(value) <= (node.kind === "input" ? 1 : 2)) notes = [notes.join("   ")];
    if (numel(value) === 1 && node.kind !== "input") scalar = notes.pop() ?? "";
  }
  const tensors = outputs.filter(({ role }) => role !== "number" && role !== "inlined");
  const shaped = (notes.length || scalar) && !value?.shape.length ? [] : tensors.slice(0, 2);
  const more = tensors.length > 2 ? ", …" : "";
  const shape = shaped.map(formatShape).join(", ") + more;
  if (item.stubs.length) notes.push(`↳ ${clip(item.stubs.join(", "), 44)}`);
  const parting = doc.diff?.first ?? null;
  const isParting = !isFrame && parting !== null && covers(node, { kind: "op", index: parting });
  if (isParting) notes.push(doc.diff?.output_changes ? "the edit" : "the runs part here");
  const number = metric && !isFrame ? METRICS[metric].of(doc, node) : undefined;
  const figure = metric && number !== undefined ? METRICS[metric].format(number) : "";
  const finding = doc.findings.find((each) => marks(item, each));
  const extras = (node.opens ? 14 : 0) + (finding ? 16 : 0);
  const bold = [variable && `${variable} =`, name, figure].map((text) => measure(text, 600));
  const plain = [type, shape, scalar].map((text) => measure(text));
  const first = [...bold, ...plain].reduce((a, b) => a + b) + extras;
  const width = Math.max(first, ...notes.map((note) => measure(note)), 28) + 8;
  const size = { width, height: ROW + NOTE * notes.length };
  return {
    variable,
    name,
    type,
    shape,
    shaped,
    more,
    scalar,
    figure,
    notes,
    finding,
    isParting,
    ...size,
  };
}

function typeOf(doc: Doc, node: Node): string {
  const [event, type] = [eventOf(doc, node), moduleOf(doc, node)?.type];
  if (event) return node.outputs.length ? "" : event.summary;
  if (node.kind === "group") return plural(lengthOf(node.ops), "op");
  if (opOf(doc, node)?.is_edit) return "✎";
  const opaque = opOf(doc, node)?.opaque?.replace(/inlined|script/, "");
  if (opaque) return `(${opaque === "function" ? "autograd.Function" : opaque})`;
  return type === node.label ? "" : (type ?? "");
}

/** A finding marks the box that holds what it blames. Of frames, only its own and repeats. */
function marks({ node, isFrame }: Item, finding: Finding): boolean {
  const target = targetOf(finding);
  if (finding.severity === "note" || !target || !covers(node, target)) return false;
  return !isFrame || node.times > 0 || (node.kind === target.kind && node.ref === target.index);
}
