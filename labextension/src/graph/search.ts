/** Finds nodes by name, class, op, shape or source text. */
import { formatShape } from "../format";
import { lookup, type Doc } from "../schema";
import { placesOf, textOf } from "./sources";
import { moduleOf, nameOf } from "./tree";

export interface Hit {
  id: string;
  name: string;
  detail: string;
}

const MOST_HITS = 50;
const squeeze = (text: string) => text.toLowerCase().replace(/\s+/g, "");

/** Names come first, then shapes, then source. `3x4`, `3×4` and `(3, 4)` are the same shape. */
export function search(doc: Doc, query: string): Hit[] {
  const wanted = squeeze(query);
  if (!wanted) return [];
  const sizes = /^[([]?[\d,x×]+[)\]]?$/.test(wanted)
    ? `×${wanted.match(/\d+/g)?.join("×")}×`
    : undefined;
  const ranked: Hit[][] = [[], [], [], []];
  for (const [id, node] of Object.entries(doc.nodes)) {
    if (["root", "repeat", "pass", "group"].includes(node.kind)) continue;
    const [name, type = ""] = [nameOf(doc, node), moduleOf(doc, node)?.type];
    const outputs = node.outputs.flatMap((output) => lookup(doc.values, output) ?? []);
    const place = placesOf(doc, node)[0];
    const source = place ? textOf(place.range) : "";
    const names = [name, type, ...outputs.map((value) => value.name ?? "")].map(squeeze);
    const rank = [
      names.includes(wanted),
      names.some((each) => each.includes(wanted)),
      sizes !== undefined && outputs.some((value) => `×${formatShape(value)}×`.includes(sizes)),
      squeeze(source).includes(wanted),
    ].indexOf(true);
    ranked[rank]?.push({
      id,
      name,
      detail:
        rank === 2 ? outputs.map(formatShape).join(", ") : rank === 3 ? source : type || source,
    });
  }
  const start = (hit: Hit) => doc.nodes[hit.id]?.ops[0] ?? 0;
  return ranked.flatMap((hits) => hits.sort((a, b) => start(a) - start(b))).slice(0, MOST_HITS);
}
