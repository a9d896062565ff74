/** What the edges say: a variable's name, and the axes wherever they change. */
import { axesOf, hasNames, shapeText, type Form } from "../../document/axes";
import { lookup, type Doc, type Value } from "../../document/document";
import { clip } from "../../format";
import { spotsBeside } from "../../graph/clearance";
import type { Box, Layout } from "../../graph/dot";
import type { Edge, Item, Picture } from "../../graph/picture";
import { measure, type Label } from "./labels";

interface Wording {
  name: string;
  shape?: { value: Value; form: Form };
}
export type Caption = Wording & Box;

export const MOST_CAPTIONED = 300; // Edges. Beyond them, finding room takes longer than the layout.
const OVERHANG = 8; // How far a caption may reach into the picture's margin.
const HEIGHT = 12;
// Captions may widen a picture to this width, which a laptop's pane still shows at full size.
const NARROW = 480;

/** What stands before a caption's shape. */
export const leadOf = ({ name, shape }: Wording) =>
  name && shape ? name + (shape.form === "plain" ? " " : ": ") : name;

/** The left and the right side of a picture of this width, with its captions. */
export const extentOf = (width: number, captions: Box[]): [number, number] => [
  Math.min(0, ...captions.map(({ x }) => x + OVERHANG)),
  Math.max(width, ...captions.map((box) => box.x + box.width - OVERHANG)),
];

/**
 * Each value is named once, at the first of its edges that has room. The axes then go in where they
 * fit too. So they move no box, and take no name's place.
 */
export function placeCaptions(
  doc: Doc,
  { edges }: Picture,
  labels: Map<Item, Label>,
  width: number,
  occupied: Box[],
  polylines: Layout["curves"],
): Map<Edge, Caption> {
  const captions = new Map<Edge, Caption>();
  if (edges.length > MOST_CAPTIONED) return captions;
  const place = (edge: Edge, at: number, wording: Wording): boolean => {
    const { shape } = wording;
    const text = leadOf(wording) + (shape ? shapeText(doc, shape.value, shape.form) : "");
    const size = { width: measure(text) - 6, height: HEIGHT };
    const others = [...captions].flatMap(([other, box]) => (other === edge ? [] : box));
    const spots = text
      ? spotsBeside(polylines[at] ?? [], size, [...occupied, ...others], polylines)
      : [];
    const spot = spots.find((each) => {
      const [left, right] = extentOf(width, [...others, each]);
      return right - left <= Math.max(width, NARROW);
    });
    if (spot) captions.set(edge, { ...spot, ...wording });
    return spot !== undefined;
  };

  const named = new Set<number | null>();
  // A variable that a box assigns again, as in `x = layer(x)`, keeps the name that it came in with.
  const entered = new Map<Item, string[]>();
  for (const [at, edge] of edges.entries()) {
    const wording = wordingOf(doc, edge, labels.get(edge.from));
    const isKept = !wording.shape && entered.get(edge.from)?.includes(wording.name);
    if (!isKept && !named.has(edge.value) && !place(edge, at, wording)) continue;
    named.add(edge.value);
    entered.set(edge.to, [...(entered.get(edge.to) ?? []), wording.name]);
  }

  // For each box, the shapes that a reader has seen on the way into it.
  const arrived = new Map<Item, string[]>();
  const spelled = new Set<Value>();
  for (const [at, edge] of edges.entries()) {
    const value = lookup(doc.values, edge.value);
    if (!value || edge.others || !hasNames(axesOf(doc, value))) continue;
    const text = shapeText(doc, value, "short");
    const wording: Wording = {
      name: captions.get(edge)?.name ?? "",
      shape: { value, form: "short" },
    };
    const isSeen = spelled.has(value) || arrived.get(edge.from)?.includes(text);
    if (!isSeen && !place(edge, at, wording)) continue;
    spelled.add(value);
    arrived.set(edge.to, [...(arrived.get(edge.to) ?? []), text]);
  }
  return captions;
}

function wordingOf(doc: Doc, { from, value: id, others }: Edge, label?: Label): Wording {
  const value = lookup(doc.values, id);
  if (!value) return { name: "" };
  if (others) {
    const names = [id, ...others].map((each) => lookup(doc.values, each)?.name);
    const listed = names.join(", ");
    const isShort = names.every(Boolean) && listed.length <= 22;
    return { name: isShort ? listed : `${names.length} tensors` };
  }
  const name = from.node.kind === "input" || label?.variable ? "" : clip(value.name ?? "", 22);
  // A box shows its own output's sizes, so the edge repeats them only where there are several.
  const isShown = from.ghost || (from.node.outputs.length === 1 && from.node.outputs[0] === id);
  return isShown || value.role === "number" ? { name } : { name, shape: { value, form: "plain" } };
}
