import { readFileSync } from "node:fs";
import { instance } from "@viz-js/viz";
import { unzip } from "unzipit";
import { describe, expect, test } from "vitest";
import { formatNumber } from "../src/format";
import { fromGraphviz, toDot } from "../src/graph/dot";
import { search } from "../src/graph/search";
import { assign, defaultAxes, windowAround, windowCounts } from "../src/views/tensor/slices";
import { placesOf, targetAt } from "../src/graph/sources";
import { pathTo } from "../src/graph/tree";
import { visible } from "../src/graph/visible";
import type { Doc } from "../src/document/document";
import { parseDocument, parseTrace } from "../src/document/parse";
import { textOf } from "../src/document/ranges";
import { momentAt, momentCount, phasesOf, placeOf } from "../src/graph/stepping";
import { StoredTensor } from "../src/plugin/safetensors";
import { scaleOf, rounded, ticksOf } from "../src/views/plots/scale";
import { fullLimit, robustLimit } from "../src/views/tensor/colours";

// The fixtures that tests/test_storage.py reads too.
const membersOf = async (name: string) =>
  (await unzip(new Uint8Array(readFileSync(`../tests/fixtures/${name}`)))).entries;
const manifest = await (await membersOf("v1.tracelab"))["trace.json"].text();
const json = () => JSON.parse(manifest);
const doc = parseDocument(json()) as Doc;
const repeat = Object.keys(doc.nodes).find((id) => doc.nodes[id].times);
const view = (iteration = 0, hideMinor = false) =>
  visible(doc, {
    open: new Set(["c0", repeat]),
    iterations: new Map([[repeat, iteration]]),
    hideMinor,
    showIdle: false,
    folded: new Set(),
  });
const arrows = (picture) =>
  picture.edges.map(({ from, to }) => `${from.node.label} > ${to.node.label}`);

describe("a document of format version 1", () => {
  test("has a path to every op and call", () => {
    for (let op = 0; op < doc.totals.ops; op++)
      expect(pathTo(doc, { kind: "op", index: op }).found).toBe(true);
    for (let call = 0; call < doc.totals.calls; call++)
      expect(pathTo(doc, { kind: "call", index: call }).found).toBe(true);
  });

  test("routes edges through the hidden iterations of a repeat", () => {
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
      kind: "op",
      index: doc.nodes[id].ref,
    });
  });

  test("is refused when a link goes round", () => {
    const looped = json();
    looped.calls[1].parent = 1;
    expect(() => parseDocument(looped)).toThrow("inside itself");
  });
});

describe("a training loop in format version 2", async () => {
  const members = await membersOf("v2.tracelab");
  const loop = parseTrace(await members["view.json"].json());
  const steps = Object.keys(loop.nodes).find((id) => loop.nodes[id].label === "step");

  test("has a path to every op, call and event, although its steps differ in length", () => {
    const { ops, calls } = loop.totals;
    const counts = { op: ops, call: calls, event: Object.keys(loop.events).length };
    for (const [kind, count] of Object.entries(counts)) {
      for (let index = 0; index < count; index++)
        expect(pathTo(loop, { kind, index }).found).toBe(true);
    }
    const [first, second, third] = loop.nodes[steps].starts.ops;
    expect(second - first).toBeGreaterThan(third - second);
  });

  test("joins its events into the flow", () => {
    const view = { open: new Set(loop.open), iterations: new Map([[steps, 1]]) };
    const { edges } = visible(loop, {
      ...view,
      hideMinor: false,
      showIdle: false,
      folded: new Set(),
    });
    const shown = edges.map(
      (e) => `${e.from.node.label} ${e.value === null ? "…" : ">"} ${e.to.node.label}`,
    );
    expect(shown).toEqual(
      expect.arrayContaining([
        "1 earlier … batch",
        "batch > Sequential",
        "batch > loss",
        "loss > backward",
        "backward … Adam.step",
      ]),
    );
    expect(edges.filter(({ to }) => to.node.label === "Sequential")).toHaveLength(1); // None for weights.
  });

  test("has each backward pass on the timeline where it ran", () => {
    expect(phasesOf(loop).map(({ kind }) => kind)).toEqual("op turn op turn op turn op".split(" "));
    for (let place = 0; place < momentCount(loop); place++)
      expect(placeOf(loop, momentAt(loop, place))).toBe(place);
  });

  test("has tensors that the browser can read", async () => {
    const [id, { stats }] = Object.entries(loop.values).find(([, v]) => v.shape.join() === "4,6");
    const tensor = new StoredTensor(await members[`tensors/${id}.safetensors`].arrayBuffer());
    const { data } = tensor.window([0, 0], [4, 6], [0, 1]);
    expect([Math.min(...data), Math.max(...data)]).toEqual([stats.min, stats.max]);
    expect([...tensor.window([1, 2], [2, 2], [1, 0]).data]).toEqual(
      [8, 14, 9, 15].map((at) => data[at]),
    );
  });
});

test("an outlier or a mask does not set a heatmap's range", () => {
  const usual = [0.5, -1, 0.25, 2, 0, 1.5];
  expect(robustLimit(Float64Array.from([...usual, 5000]))).toBe(2);
  expect(robustLimit(Float64Array.from([...usual, ...Array(9).fill(-3.4e38)]))).toBe(2);
  expect(robustLimit(Float64Array.from([-2e5, -1e5, 3e5]))).toBe(3e5);
  expect(fullLimit(Float64Array.from([...usual, 5000, NaN]))).toBe(5000);
});

test("ticks lie at round numbers", () => {
  const labels = (numbers, isLog) => ticksOf(rounded(scaleOf(numbers, isLog))).map((t) => t.label);
  expect(labels([0.003, 0.4], true)).toEqual(["0.001", "0.01", "0.1", "1"]);
  expect(labels([-0.3, 0.9], false)).toEqual(["-0.5", "0", "0.5", "1"]);
});

test("a mask that feeds every block is drawn once, and then as stubs", () => {
  const value = (producer) => ({ ...doc.values[0], name: producer ? null : "mask", producer });
  const node = (at) => ({
    ...doc.nodes.o0,
    ops: { start: at, end: at + 1 },
    reads: at ? [at - 1, 0] : [],
  });
  const steps = Array.from({ length: 40 }, (_, at) => at);
  const root = { ...doc.nodes.root, children: steps.map(String) };
  const chain = { ...doc, values: { ...steps.map(value) }, nodes: { ...steps.map(node), root } };
  const { items } = visible(chain as Doc, {
    open: new Set(),
    iterations: new Map(),
    hideMinor: false,
    showIdle: false,
    folded: new Set(),
  });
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
