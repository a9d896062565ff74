import { unzipSync } from "fflate";
import { readFileSync } from "node:fs";
import { instance } from "@viz-js/viz";
import { describe, expect, test } from "vitest";
import { formatNumber } from "../src/format";
import { fromGraphviz, toDot } from "../src/graph/dot";
import { search } from "../src/graph/search";
import { assign, defaultAxes, windowAround, windowCounts } from "../src/graph/slices";
import { placesOf, targetAt, textOf } from "../src/graph/sources";
import { pathTo } from "../src/graph/tree";
import { visible } from "../src/graph/visible";
import { parseDocument, type Doc } from "../src/schema";

// The golden file that tests/test_storage.py reads too.
const archive = unzipSync(readFileSync("../tests/fixtures/v1.tracelab"));
const json = () => JSON.parse(new TextDecoder().decode(archive["trace.json"]));
const doc = parseDocument(json()) as Doc;
const repeat = Object.keys(doc.nodes).find((id) => doc.nodes[id].times);
const view = (pass = 0, hideMinor = false) =>
  visible(doc, { open: new Set(["c0", repeat]), passes: new Map([[repeat, pass]]), hideMinor });
const arrows = (picture) =>
  picture.edges.map(({ from, to }) => `${from.node.label} > ${to.node.label}`);

describe("the golden document", () => {
  test("has a path to every op and call", () => {
    for (let op = 0; op < doc.totals.ops; op++) expect(pathTo(doc, { op }).found).toBe(true);
    for (let call = 0; call < doc.totals.calls; call++)
      expect(pathTo(doc, { call }).found).toBe(true);
  });

  test("routes edges through the hidden passes of a repeat", () => {
    expect(arrows(view(2)).slice(0, 6)).toEqual([
      "x > body",
      "body > 2 earlier",
      "2 earlier > cell",
      "cell > tanh",
      "tanh > 3 more",
      "3 more > view",
    ]);
    expect(arrows(view(5, true))).toContain("tanh > mul");
  });

  test("lays out every box inside its frame, from top to bottom", async () => {
    const picture = view(2);
    const dot = toDot(picture, () => ({ width: 80, height: 24 }));
    const { boxes } = fromGraphviz(
      picture,
      JSON.parse((await instance()).renderString(dot, { format: "json0" })),
    );
    for (const { from, to } of picture.edges)
      expect(boxes.get(from.id).y).toBeLessThan(boxes.get(to.id).y);
    for (const item of picture.items.filter(({ parent }) => parent)) {
      const [inner, outer] = [boxes.get(item.id), boxes.get(item.parent.id)];
      expect(inner.x).toBeGreaterThan(outer.x);
      expect(inner.y + inner.height).toBeLessThan(outer.y + outer.height);
    }
  });

  test("leads from a node to its source and back", () => {
    const [{ id }] = search(doc, "mul");
    const [{ range }] = placesOf(doc, doc.nodes[id]);
    expect(textOf(range)).toBe("h.view(-1, 4) * mask");
    expect(targetAt(doc, range.file, range.line, range.endCol - 1)).toEqual({
      op: doc.nodes[id].ref,
    });
  });

  test("is refused when a link goes round", () => {
    const looped = json();
    looped.calls[1].parent = 1;
    expect(() => parseDocument(looped)).toThrow("inside itself");
  });
});

test("a mask that feeds every block is drawn once, and then as stubs", () => {
  const value = (producer) => ({ ...doc.values[0], name: producer ? null : "mask", producer });
  const node = (at) => ({ ...doc.nodes.o0, ops: [at, at + 1], reads: at ? [at - 1, 0] : [] });
  const steps = Array.from({ length: 40 }, (_, at) => at);
  const root = { ...doc.nodes.root, children: steps.map(String) };
  const chain = { ...doc, values: { ...steps.map(value) }, nodes: { ...steps.map(node), root } };
  const { items } = visible(chain as Doc, { open: new Set(), passes: new Map(), hideMinor: false });
  expect(items.flatMap(({ stubs }) => stubs)).toEqual(Array(28).fill("mask"));
});

test("the viewer puts heads and images side by side, in a bounded window", () => {
  expect(defaultAxes([1, 12, 64, 64])).toEqual({ rows: 2, columns: 3, panels: 1 });
  expect(defaultAxes([8, 3, 224, 224]).panels).toBe(0);
  expect(assign({ rows: 0, columns: 1 }, "rows", 1)).toEqual({ rows: 1, columns: 0 });
  expect(windowCounts([500, 500, 500], defaultAxes([500, 500, 500]))).toEqual([4, 256, 256]);
  expect(windowAround([499, 3], [500, 500], [256, 256])).toEqual([244, 0]);
});

test("numbers", () => {
  const numbers = [0, 1234567, 0.000012, -0.123456, 100, NaN, -Infinity];
  expect(numbers.map((n) => formatNumber(n))).toEqual([
    "0",
    "1.235e+6",
    "1.2e-5",
    "-0.1235",
    "100",
    "NaN",
    "-inf",
  ]);
});
