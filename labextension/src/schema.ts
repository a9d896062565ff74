/** The document that the kernel and the trace file share. It may come from a stranger's notebook. */
import * as v from "valibot";

export const FORMAT_VERSION = 1;

const whole = v.pipe(v.number(), v.integer());
const count = v.pipe(whole, v.minValue(0));
const id = v.nullable(whole);
const ids = v.array(id);
const text = v.nullable(v.string());
const SPECIAL = { nan: NaN, inf: Infinity, "-inf": -Infinity };
const real = v.union([
  v.number(),
  v.pipe(
    v.picklist(["nan", "inf", "-inf"]),
    v.transform((name) => SPECIAL[name]),
  ),
]);
const maybeReal = v.nullable(real);
const span = v.tuple([count, count]);
const table = <Row extends v.GenericSchema>(row: Row) => v.record(v.string(), row);
const array = v.object({ shape: v.array(count), data: v.array(real) });

const node = v.object({
  kind: v.picklist(["root", "input", "output", "op", "call", "repeat", "pass", "group"]),
  label: v.string(),
  ops: span,
  calls: span,
  ref: id,
  opens: v.boolean(),
  reads: ids,
  outputs: ids,
  carries: v.optional(ids),
  children: v.optional(v.array(v.string())),
  times: v.optional(v.pipe(whole, v.minValue(1))),
  minor: v.optional(v.boolean()),
  error: v.optional(maybeReal),
  cost: v.optional(v.object({ seconds: real, bytes: real, flops: real, parameters: real })),
});

const value = v.object({
  name: text,
  role: v.string(),
  shape: v.array(v.nullable(count)),
  dtype: v.string(),
  device: v.string(),
  requires_grad: v.boolean(),
  producer: id,
  grad: id,
  absence: text,
  same_as: v.optional(whole),
  deferred: v.optional(v.boolean()),
  stats: v.optional(
    v.pipe(
      v.tuple([maybeReal, maybeReal, maybeReal, maybeReal, real, count, count, count]),
      v.transform(([min, max, mean, std, norm, nan, inf, zeros]) => {
        return { min, max, mean, std, norm, nan, inf, zeros };
      }),
    ),
  ),
  histogram: v.optional(v.array(count)),
  data: v.optional(v.array(real)),
});

const op = v.object({
  name: v.string(),
  call: id,
  stack: id,
  inputs: ids,
  outputs: ids,
  counts: v.optional(span),
  arguments: v.string(),
  grad_enabled: v.boolean(),
  opaque: text,
  error: text,
  steps: v.array(count),
  rule: v.optional(
    v.object({
      forward: v.string(),
      names: table(text),
      backward: table(v.string()),
      numbers: v.optional(table(array)),
      results: v.optional(table(array)),
    }),
  ),
  diff: v.optional(
    v.object({
      other: text,
      site: id,
      reason: text,
      message: v.string(),
      basis: v.string(),
      error: maybeReal,
      grad_error: maybeReal,
    }),
  ),
});

const call = v.object({
  module: count,
  parent: id,
  stack: id,
  ops: span,
  training: v.boolean(),
  nth: span,
  inputs: ids,
  input_names: v.array(v.string()),
  outputs: ids,
  grad_inputs: ids,
  grad_outputs: ids,
  parameters: v.array(v.tuple([v.string(), whole])),
  metadata: table(v.unknown()),
});

const file = v.object({
  name: v.string(),
  is_cell: v.boolean(),
  cell_id: text,
  execution_count: id,
  lines: table(v.string()),
});

const finding = v.object({
  kind: v.string(),
  severity: v.picklist(["error", "warning", "note"]),
  message: v.string(),
  fix: v.string(),
  op: id,
  module: text,
  site: id,
  related: v.array(count),
});

const tables = {
  files: table(file),
  sites: table(v.tuple([count, count, count, count, count, v.string()])),
  stacks: table(v.tuple([id, id])),
  modules: table(v.object({ path: v.string(), type: v.string(), definition: id })),
  calls: table(call),
  ops: table(op),
  values: table(value),
  steps: table(v.object({ op: count, node: v.string(), incoming: ids, outgoing: ids })),
  nodes: table(node),
};
const piece = v.object(tables);

const trace = v.object({
  ...tables,
  format: v.literal("tracelab"),
  title: v.string(),
  complete: v.boolean(),
  totals: v.object({ ops: count, calls: count, steps: count, parameters: count }),
  gradients: v.nullable(v.object({ kind: v.picklist(["probe", "backward"]), seed: v.string() })),
  metadata: table(v.unknown()),
  findings: v.array(finding),
  open: v.array(v.string()),
  depth: v.array(v.tuple([v.picklist(["op", "call"]), count, v.string(), real])),
  diff: v.optional(v.object({ verdict: v.string(), first: id })),
});

const watch = v.object({
  format: v.literal("tracelab-watch"),
  every: count,
  steps: v.array(count),
  series: v.array(v.tuple([v.string(), table(v.array(maybeReal))])),
  failure_step: id,
  graph_steps: v.optional(v.array(count)),
  graphs: v.optional(v.array(v.tuple([count, v.unknown()]))),
  failure: v.optional(v.unknown()),
});

export type Doc = v.InferOutput<typeof trace>;
export type WatchDoc = v.InferOutput<typeof watch>;
export type Piece = v.InferOutput<typeof piece>;
export type Node = v.InferOutput<typeof node>;
export type Value = v.InferOutput<typeof value>;
export type Op = v.InferOutput<typeof op>;
export type Call = v.InferOutput<typeof call>;
export type File = v.InferOutput<typeof file>;
export type Finding = v.InferOutput<typeof finding>;
export type NumberArray = v.InferOutput<typeof array>;

function check<Schema extends v.GenericSchema>(
  schema: Schema,
  json: unknown,
): v.InferOutput<Schema> {
  const result = v.safeParse(schema, json, { abortEarly: true });
  if (result.success) return result.output;
  throw new Error(`${v.getDotPath(result.issues[0]) ?? "the top level"} is not as the format says`);
}

export function parseDocument(json: unknown): Doc | WatchDoc {
  const { version, format } = check(v.object({ version: count, format: v.string() }), json);
  if (version > FORMAT_VERSION) {
    throw new Error(`it has format version ${version}, from a newer tracelab. Upgrade tracelab`);
  }
  if (format === "tracelab-watch") return check(watch, json);
  const doc = check(trace, json);
  checkTree(doc);
  return doc;
}

export const parsePiece = (json: unknown): Piece => check(piece, json);

/** Every walk over the document relies on these: no node has two parents, no link goes round. */
function checkTree(doc: Doc): void {
  if (!doc.nodes.root?.children) throw new Error("it has no graph");
  const seen = new Set(["root"]);
  for (const child of Object.values(doc.nodes).flatMap((row) => row.children ?? [])) {
    if (seen.has(child) || child.includes("/") || !Object.hasOwn(doc.nodes, child)) {
      throw new Error("its graph is not a tree");
    }
    seen.add(child);
  }
  const links = [
    ...Object.entries(doc.calls).map(([key, row]) => [key, row.parent] as const),
    ...Object.entries(doc.stacks).map(([key, row]) => [key, row[1]] as const),
  ];
  if (links.some(([key, outer]) => outer !== null && !(outer < Number(key)))) {
    throw new Error("a call or a stack lies inside itself");
  }
}

/** Adds a piece that the kernel sent later. What is known already stays, unless it is outdated. */
export function merge(doc: Doc, more: Piece): Doc {
  const nodes = { ...doc.nodes };
  for (const [key, row] of Object.entries(more.nodes)) nodes[key] = { ...nodes[key], ...row };
  const files = { ...doc.files };
  for (const [key, row] of Object.entries(more.files)) {
    files[key] = { ...row, lines: { ...files[key]?.lines, ...row.lines } };
  }
  return {
    ...doc,
    nodes,
    files,
    sites: { ...doc.sites, ...more.sites },
    stacks: { ...doc.stacks, ...more.stacks },
    modules: { ...doc.modules, ...more.modules },
    calls: { ...doc.calls, ...more.calls },
    ops: { ...doc.ops, ...more.ops },
    values: { ...doc.values, ...more.values },
    steps: { ...doc.steps, ...more.steps },
  };
}

export function lookup<Row>(
  rows: Record<string, Row>,
  key: number | null | undefined,
): Row | undefined {
  return key === null || key === undefined ? undefined : rows[key];
}
