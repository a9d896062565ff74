// Generated from tracelab/storage/schema/ by typescript.py there. Edit those files, not this one.
import * as v from "valibot";

export const FORMAT_VERSION = 2;

const whole = v.pipe(v.number(), v.integer());
const count = v.pipe(whole, v.minValue(0));
const SPECIAL = { nan: NaN, inf: Infinity, "-inf": -Infinity };
const special = v.pipe(v.picklist(["nan", "inf", "-inf"]), v.transform((name) => SPECIAL[name]));
const real = v.union([v.number(), special]);

/** A notebook cell with all its lines, or a source file with those around each site. */
export const FileRow = v.object({
  name: v.string(),
  lines: v.record(v.string(), v.string()),
  is_cell: v.optional(v.boolean(), false),
  cell_id: v.optional(v.nullable(v.string()), null),
  execution_count: v.optional(v.nullable(whole), null),
});
export type FileRow = v.InferOutput<typeof FileRow>;

/** One expression. Lines count from 1, and columns are characters from 0. */
export const SiteRow = v.pipe(
  v.tuple([count, count, count, count, count, v.string()]),
  v.transform((row) => ({ file: row[0], line: row[1], col: row[2], end_line: row[3], end_col: row[4], function: row[5] })),
);
export type SiteRow = v.InferOutput<typeof SiteRow>;

/** One frame, and the stack around it. */
export const StackRow = v.pipe(
  v.tuple([v.nullable(count), v.nullable(count)]),
  v.transform((row) => ({ site: row[0], outer: row[1] })),
);
export type StackRow = v.InferOutput<typeof StackRow>;

export const ModuleView = v.object({
  path: v.string(),
  type: v.string(),
  definition: v.optional(v.nullable(count), null),
});
export type ModuleView = v.InferOutput<typeof ModuleView>;

/** The indices from `start` up to, and without, `end`. */
export const Span = v.pipe(
  v.tuple([count, count]),
  v.transform((row) => ({ start: row[0], end: row[1] })),
);
export type Span = v.InferOutput<typeof Span>;

export const ParameterView = v.pipe(
  v.tuple([v.string(), whole, v.nullable(whole)]),
  v.transform((row) => ({ name: row[0], value: row[1], grad: row[2] })),
);
export type ParameterView = v.InferOutput<typeof ParameterView>;

/** A module call, with the gradients of its own pass. */
export const CallView = v.object({
  module: count,
  ops: Span,
  training: v.boolean(),
  nth: count,
  of: count,
  inputs: v.array(whole),
  input_names: v.array(v.string()),
  outputs: v.array(whole),
  grad_inputs: v.array(v.nullable(whole)),
  grad_outputs: v.array(v.nullable(whole)),
  parent: v.optional(v.nullable(count), null),
  stack: v.optional(v.nullable(count), null),
  parameters: v.optional(v.array(ParameterView), []),
  metadata: v.optional(v.record(v.string(), v.unknown()), {}),
});
export type CallView = v.InferOutput<typeof CallView>;

export const AutogradNodeView = v.pipe(
  v.tuple([v.string(), v.array(v.nullable(whole)), v.array(v.nullable(whole))]),
  v.transform((row) => ({ name: row[0], incoming: row[1], outgoing: row[2] })),
);
export type AutogradNodeView = v.InferOutput<typeof AutogradNodeView>;

export const NumberArray = v.object({
  shape: v.array(count),
  data: v.array(real),
});
export type NumberArray = v.InferOutput<typeof NumberArray>;

/** An op's local rule of backpropagation. The dictionaries are keyed by an operand's letter. */
export const RuleView = v.object({
  forward: v.string(),
  backward: v.record(v.string(), v.string()),
  symbols: v.optional(v.record(v.string(), v.string()), {}),
  steps: v.optional(v.record(v.string(), v.string()), {}),
  numbers: v.optional(v.nullable(v.record(v.string(), NumberArray)), null),
  results: v.optional(v.nullable(v.record(v.string(), NumberArray)), null),
});
export type RuleView = v.InferOutput<typeof RuleView>;

/** An op of either run. */
export const DiffSide = v.object({
  title: v.string(),
  site: v.nullable(count),
});
export type DiffSide = v.InferOutput<typeof DiffSide>;

/** How an op compares with its partner in a second run. */
export const OpDiff = v.object({
  other: v.nullable(v.string()),
  site: v.nullable(count),
  reason: v.nullable(v.string()),
  message: v.string(),
  basis: v.string(),
  error: v.nullable(real),
  grad_error: v.nullable(real),
  extra: v.optional(v.nullable(DiffSide), null),
});
export type OpDiff = v.InferOutput<typeof OpDiff>;

/** An op, with the gradients of its own pass. */
export const OpView = v.object({
  name: v.string(),
  inputs: v.array(whole),
  outputs: v.array(whole),
  arguments: v.string(),
  call: v.optional(v.nullable(count), null),
  stack: v.optional(v.nullable(count), null),
  grad_inputs: v.optional(v.array(v.nullable(whole)), []),
  whole_grads: v.optional(v.array(v.nullable(whole)), []),
  grad_outputs: v.optional(v.array(v.nullable(whole)), []),
  autograd: v.optional(v.array(AutogradNodeView), []),
  turn: v.optional(v.nullable(count), null),
  more_inputs: v.optional(count, 0),
  more_outputs: v.optional(count, 0),
  grad_enabled: v.optional(v.boolean(), true),
  opaque: v.optional(v.nullable(v.string()), null),
  error: v.optional(v.nullable(v.string()), null),
  rule: v.optional(v.nullable(RuleView), null),
  is_edit: v.optional(v.boolean(), false),
  diff: v.optional(v.nullable(OpDiff), null),
});
export type OpView = v.InferOutput<typeof OpView>;

/** What an update did to one tensor. */
export const UpdatedView = v.object({
  name: v.string(),
  gradient: v.string(),
  moved: v.boolean(),
  relative_change: v.optional(v.nullable(real), null),
});
export type UpdatedView = v.InferOutput<typeof UpdatedView>;

export const EventView = v.object({
  kind: v.string(),
  name: v.string(),
  summary: v.optional(v.string(), ""),
  call: v.optional(v.nullable(count), null),
  stack: v.optional(v.nullable(count), null),
  values: v.optional(v.array(whole), []),
  facts: v.optional(v.record(v.string(), v.string()), {}),
  updated: v.optional(v.array(UpdatedView), []),
  more_updated: v.optional(count, 0),
  is_timed: v.optional(v.boolean(), false),
});
export type EventView = v.InferOutput<typeof EventView>;

export const StatsRow = v.pipe(
  v.tuple([v.nullable(real), v.nullable(real), v.nullable(real), v.nullable(real), real, count, count, count]),
  v.transform((row) => ({ min: row[0], max: row[1], mean: row[2], std: row[3], norm: row[4], nan: row[5], inf: row[6], zeros: row[7] })),
);
export type StatsRow = v.InferOutput<typeof StatsRow>;

export const ValueView = v.object({
  shape: v.array(v.nullable(count)),
  dtype: v.string(),
  device: v.optional(v.string(), "cpu"),
  role: v.optional(v.string(), "result"),
  name: v.optional(v.nullable(v.string()), null),
  requires_grad: v.optional(v.boolean(), false),
  producer: v.optional(v.nullable(count), null),
  same_as: v.optional(v.nullable(count), null),
  absence: v.optional(v.nullable(v.string()), null),
  stats: v.optional(v.nullable(StatsRow), null),
  histogram: v.optional(v.array(count), []),
  axes: v.optional(v.array(count), []),
  grad: v.optional(v.nullable(whole), null),
  deferred: v.optional(v.boolean(), false),
  data: v.optional(v.nullable(v.array(real)), null),
  is_masked: v.optional(v.boolean(), false),
});
export type ValueView = v.InferOutput<typeof ValueView>;

/** What a dimension means. Pointing at it lights those that share a family with it. */
export const DimensionView = v.pipe(
  v.tuple([v.nullable(v.string()), v.nullable(v.string()), v.string(), v.array(count), v.nullable(count)]),
  v.transform((row) => ({ role: row[0], name: row[1], short: row[2], families: row[3], first_label: row[4] })),
);
export type DimensionView = v.InferOutput<typeof DimensionView>;

/** The first op, call and event of each iteration of a repeat. */
export const IterationStarts = v.object({
  ops: v.array(count),
  calls: v.array(count),
  events: v.array(count),
});
export type IterationStarts = v.InferOutput<typeof IterationStarts>;

export const CostView = v.pipe(
  v.tuple([real, real, real, real, v.optional(v.nullable(real), null), v.optional(v.nullable(real), null)]),
  v.transform((row) => ({ seconds: row[0], bytes: row[1], flops: row[2], parameters: row[3], backward_seconds: row[4], held_bytes: row[5] })),
);
export type CostView = v.InferOutput<typeof CostView>;

/** The weights of one attention. Several `ops` are its heads, computed one by one. */
export const AttentionView = v.object({
  ops: v.array(count),
  value: whole,
  shape: v.array(count),
  axes: v.array(count),
  is_derived: v.optional(v.boolean(), false),
  path: v.optional(v.string(), ""),
});
export type AttentionView = v.InferOutput<typeof AttentionView>;

/** A node of the hierarchy. Iteration n of a repeat has the id `<the repeat's id>/<n>`. */
export const NodeView = v.object({
  kind: v.picklist(["call", "event", "group", "input", "iteration", "op", "output", "repeat", "root"]),
  label: v.string(),
  ops: Span,
  calls: v.optional(v.nullable(Span), null),
  events: v.optional(v.nullable(Span), null),
  ref: v.optional(v.nullable(whole), null),
  opens: v.optional(v.boolean(), false),
  children: v.optional(v.nullable(v.array(v.string())), null),
  reads: v.optional(v.array(whole), []),
  outputs: v.optional(v.array(whole), []),
  feeds: v.optional(v.nullable(v.array(count)), null),
  carries: v.optional(v.array(whole), []),
  times: v.optional(count, 0),
  starts: v.optional(v.nullable(IterationStarts), null),
  minor: v.optional(v.boolean(), false),
  idle: v.optional(v.boolean(), false),
  cost: v.optional(v.nullable(CostView), null),
  error: v.optional(v.nullable(real), null),
  attentions: v.optional(v.array(AttentionView), []),
});
export type NodeView = v.InferOutput<typeof NodeView>;

export const Totals = v.object({
  ops: count,
  calls: count,
  parameters: count,
  frozen: v.optional(v.nullable(count), null),
  steps: v.optional(count, 0),
});
export type Totals = v.InferOutput<typeof Totals>;

export const PassView = v.object({
  kind: v.picklist(["backward", "probe"]),
  position: count,
  turns: count,
  seed: v.optional(v.string(), ""),
});
export type PassView = v.InferOutput<typeof PassView>;

export const PlaceRow = v.object({
  site: count,
  label: v.optional(v.string(), ""),
});
export type PlaceRow = v.InferOutput<typeof PlaceRow>;

export const FindingRow = v.object({
  kind: v.string(),
  severity: v.picklist(["error", "note", "warning"]),
  headline: v.string(),
  evidence: v.optional(v.string(), ""),
  fix: v.optional(v.string(), ""),
  site: v.optional(v.nullable(count), null),
  places: v.optional(v.array(PlaceRow), []),
  op: v.optional(v.nullable(count), null),
  call: v.optional(v.nullable(count), null),
  event: v.optional(v.nullable(count), null),
  module: v.optional(v.nullable(v.string()), null),
  related_ops: v.optional(v.array(count), []),
});
export type FindingRow = v.InferOutput<typeof FindingRow>;

export const BlockRow = v.object({
  bytes: count,
  kind: v.string(),
  holder: v.string(),
  site: v.optional(v.nullable(count), null),
  op: v.optional(v.nullable(count), null),
  module: v.optional(v.nullable(v.string()), null),
  count: v.optional(count, 1),
});
export type BlockRow = v.InferOutput<typeof BlockRow>;

export const MemoryPointRow = v.object({
  phase: v.string(),
  bytes: v.record(v.string(), count),
  site: v.optional(v.nullable(count), null),
  op: v.optional(v.nullable(count), null),
});
export type MemoryPointRow = v.InferOutput<typeof MemoryPointRow>;

export const ExpressionRow = v.object({
  name: v.string(),
  calls: count,
  forward_seconds: v.nullable(v.number()),
  backward_seconds: v.nullable(v.number()),
  share: v.number(),
  site: v.optional(v.nullable(count), null),
  op: v.optional(v.nullable(count), null),
  module: v.optional(v.nullable(v.string()), null),
});
export type ExpressionRow = v.InferOutput<typeof ExpressionRow>;

export const ProfileRow = v.object({
  runs: count,
  device: v.string(),
  is_estimate: v.optional(v.boolean(), false),
  peak_bytes: v.optional(v.nullable(count), null),
  blocks: v.optional(v.array(BlockRow), []),
  timeline: v.optional(v.array(MemoryPointRow), []),
  checkpointing: v.optional(v.record(v.string(), count), {}),
  seconds: v.optional(v.nullable(v.number()), null),
  phases: v.optional(v.record(v.string(), v.number()), {}),
  expressions: v.optional(v.array(ExpressionRow), []),
  remarks: v.optional(v.array(v.string()), []),
});
export type ProfileRow = v.InferOutput<typeof ProfileRow>;

export const DepthPoint = v.pipe(
  v.tuple([v.picklist(["call", "op"]), count, v.string(), real]),
  v.transform((row) => ({ kind: row[0], index: row[1], label: row[2], number: row[3] })),
);
export type DepthPoint = v.InferOutput<typeof DepthPoint>;

export const ShapeView = v.pipe(
  v.tuple([v.array(v.nullable(count)), v.array(count), v.boolean()]),
  v.transform((row) => ({ shape: row[0], axes: row[1], with_names: row[2] })),
);
export type ShapeView = v.InferOutput<typeof ShapeView>;

/** The shape that a line of a notebook cell gave. */
export const LineShape = v.pipe(
  v.tuple([count, v.string(), v.optional(v.array(ShapeView), [])]),
  v.transform((row) => ({ site: row[0], text: row[1], shapes: row[2] })),
);
export type LineShape = v.InferOutput<typeof LineShape>;

export const DiffEntry = v.object({
  text: v.string(),
  op: v.nullable(count),
});
export type DiffEntry = v.InferOutput<typeof DiffEntry>;

/** One number of an output, without and with an edit. */
export const OutputChange = v.object({
  label: v.string(),
  before: real,
  after: real,
});
export type OutputChange = v.InferOutput<typeof OutputChange>;

export const DiffSummary = v.object({
  verdict: v.string(),
  first: v.nullable(count),
  outputs: v.optional(v.string(), ""),
  outputs_differ: v.optional(v.boolean(), false),
  agreement: v.optional(v.nullable(DiffEntry), null),
  parting: v.optional(v.string(), ""),
  sides: v.optional(v.array(DiffSide), []),
  notes: v.optional(v.array(v.string()), []),
  ranking: v.optional(v.array(DiffEntry), []),
  structure: v.optional(v.array(DiffEntry), []),
  more_structure: v.optional(count, 0),
  output_changes: v.optional(v.nullable(v.array(OutputChange)), null),
});
export type DiffSummary = v.InferOutput<typeof DiffSummary>;

export const TraceDocument = v.object({
  files: v.optional(v.record(v.string(), FileRow), {}),
  sites: v.optional(v.record(v.string(), SiteRow), {}),
  stacks: v.optional(v.record(v.string(), StackRow), {}),
  modules: v.optional(v.record(v.string(), ModuleView), {}),
  calls: v.optional(v.record(v.string(), CallView), {}),
  ops: v.optional(v.record(v.string(), OpView), {}),
  events: v.optional(v.record(v.string(), EventView), {}),
  values: v.optional(v.record(v.string(), ValueView), {}),
  dimensions: v.optional(v.record(v.string(), DimensionView), {}),
  turns: v.optional(v.record(v.string(), count), {}),
  nodes: v.optional(v.record(v.string(), NodeView), {}),
  format: v.literal("tracelab"),
  version: count,
  title: v.string(),
  complete: v.boolean(),
  totals: Totals,
  passes: v.optional(v.array(PassView), []),
  findings: v.optional(v.array(FindingRow), []),
  more_findings: v.optional(count, 0),
  checked: v.optional(v.string(), ""),
  can_diagnose: v.optional(v.boolean(), false),
  has_loss: v.optional(v.boolean(), false),
  profile: v.optional(v.nullable(ProfileRow), null),
  losses: v.optional(v.array(real), []),
  open: v.optional(v.array(v.string()), []),
  depth: v.optional(v.array(DepthPoint), []),
  line_shapes: v.optional(v.array(LineShape), []),
  labels: v.optional(v.array(v.string()), []),
  can_rerun: v.optional(v.boolean(), false),
  metadata: v.optional(v.record(v.string(), v.unknown()), {}),
  diff: v.optional(v.nullable(DiffSummary), null),
});
export type TraceDocument = v.InferOutput<typeof TraceDocument>;

/** One module in a watch: for each metric, a number for each sampled step. */
export const SeriesRow = v.object({
  path: v.string(),
  metrics: v.record(v.string(), v.array(v.nullable(real))),
});
export type SeriesRow = v.InferOutput<typeof SeriesRow>;

/** One step of a watch, sampled or not. */
export const PointRow = v.pipe(
  v.tuple([count, v.nullable(real), v.nullable(real)]),
  v.transform((row) => ({ step: row[0], loss: row[1], learning_rate: row[2] })),
);
export type PointRow = v.InferOutput<typeof PointRow>;

export const SpikeRow = v.object({
  step: count,
  quantity: v.picklist(["gradient", "loss"]),
  value: real,
  has_trace: v.optional(v.boolean(), false),
});
export type SpikeRow = v.InferOutput<typeof SpikeRow>;

export const WatchFindingRow = v.object({
  step: count,
  finding: FindingRow,
  traced_step: v.optional(v.nullable(count), null),
});
export type WatchFindingRow = v.InferOutput<typeof WatchFindingRow>;

/** The loss curve of a watched run, and its findings with the source that they mark. */
export const WatchSummary = v.object({
  step_count: v.optional(count, 0),
  losses: v.optional(v.array(v.nullable(real)), []),
  curve: v.optional(v.array(PointRow), []),
  curve_every: v.optional(count, 1),
  gradient_norms: v.optional(v.array(v.nullable(real)), []),
  spikes: v.optional(v.array(SpikeRow), []),
  findings: v.optional(v.array(WatchFindingRow), []),
  files: v.optional(v.record(v.string(), FileRow), {}),
  sites: v.optional(v.record(v.string(), SiteRow), {}),
});
export type WatchSummary = v.InferOutput<typeof WatchSummary>;

export const WatchDocument = v.object({
  format: v.literal("tracelab-watch"),
  version: count,
  every: count,
  steps: v.array(count),
  series: v.array(SeriesRow),
  graph_steps: v.optional(v.array(count), []),
  failure_step: v.optional(v.nullable(count), null),
  graphs: v.optional(v.record(v.string(), v.unknown()), {}),
  failure: v.optional(v.unknown(), null),
  course: v.optional(v.nullable(WatchSummary), null),
  failure_payload: v.optional(v.nullable(v.string()), null),
});
export type WatchDocument = v.InferOutput<typeof WatchDocument>;

/** Asks for the children of a node. */
export const OpenRequest = v.object({
  type: v.literal("open"),
  node: v.string(),
});
export type OpenRequest = v.InferOutput<typeof OpenRequest>;

/** Asks for the nodes that lead down to a record, or to the op of a turn. */
export const RevealRequest = v.object({
  type: v.literal("reveal"),
  kind: v.picklist(["call", "event", "op", "turn"]),
  index: count,
});
export type RevealRequest = v.InferOutput<typeof RevealRequest>;

/** Asks for the nodes of a stretch of module calls. */
export const CallsRequest = v.object({
  type: v.literal("calls"),
  start: count,
  end: count,
});
export type CallsRequest = v.InferOutput<typeof CallsRequest>;

/** Asks for the statistics of deferred values. */
export const StatsRequest = v.object({
  type: v.literal("stats"),
  values: v.array(whole),
});
export type StatsRequest = v.InferOutput<typeof StatsRequest>;

export const SearchRequest = v.object({
  type: v.literal("search"),
  text: v.string(),
});
export type SearchRequest = v.InferOutput<typeof SearchRequest>;

/** The tensor that a request is about. */
export const SubjectRow = v.object({
  value: whole,
  call: v.optional(v.nullable(count), null),
  attention: v.optional(v.array(count), []),
});
export type SubjectRow = v.InferOutput<typeof SubjectRow>;

/** Asks for a box of a tensor's elements, with `axes` first. */
export const SliceRequest = v.object({
  type: v.literal("slice"),
  subject: SubjectRow,
  starts: v.array(count),
  counts: v.array(count),
  axes: v.array(count),
});
export type SliceRequest = v.InferOutput<typeof SliceRequest>;

/** Asks for the first NaN or else inf, or for the first of the largest or smallest numbers. */
export const FindRequest = v.object({
  type: v.literal("find"),
  subject: SubjectRow,
  wanted: v.picklist(["largest", "non-finite", "smallest"]),
  is_complex: v.optional(v.boolean(), false),
});
export type FindRequest = v.InferOutput<typeof FindRequest>;

/** Asks for Python code that gives a tensor. */
export const ExpressionRequest = v.object({
  type: v.literal("expression"),
  subject: SubjectRow,
});
export type ExpressionRequest = v.InferOutput<typeof ExpressionRequest>;

/** Asks a watch for the document of a step. */
export const GraphRequest = v.object({
  type: v.literal("graph"),
});
export type GraphRequest = v.InferOutput<typeof GraphRequest>;

/** Asks for the experiments to be run. The output then shows their findings. */
export const DiagnoseRequest = v.object({
  type: v.literal("diagnose"),
});
export type DiagnoseRequest = v.InferOutput<typeof DiagnoseRequest>;

/** A change to a box of a tensor's elements. With no `counts` it is the whole tensor. */
export const EditRow = v.object({
  subject: SubjectRow,
  kind: v.picklist(["mean", "noise", "patch", "scale", "zero"]),
  amount: v.optional(v.number(), 1.0),
  source: v.optional(count, 0),
  starts: v.optional(v.array(count), []),
  counts: v.optional(v.array(count), []),
});
export type EditRow = v.InferOutput<typeof EditRow>;

/** Asks for a rerun with one edit. */
export const EditRequest = v.object({
  type: v.literal("edit"),
  edit: EditRow,
});
export type EditRequest = v.InferOutput<typeof EditRequest>;

/** Asks for Python code that makes the same rerun. */
export const EditCodeRequest = v.object({
  type: v.literal("edit-code"),
  edit: EditRow,
});
export type EditCodeRequest = v.InferOutput<typeof EditCodeRequest>;

/** Asks which edits of a tensor can be made. */
export const OffersRequest = v.object({
  type: v.literal("offers"),
  subject: SubjectRow,
});
export type OffersRequest = v.InferOutput<typeof OffersRequest>;

/** Asks for each value's gradient × activation, for one element of a value. */
export const AttributionRequest = v.object({
  type: v.literal("attribution"),
  value: whole,
  index: v.array(count),
});
export type AttributionRequest = v.InferOutput<typeof AttributionRequest>;

/** Asks for the terms of the loss that a scalar goes into, or else of the first loss. */
export const LossRequest = v.object({
  type: v.literal("loss"),
  value: v.nullable(count),
});
export type LossRequest = v.InferOutput<typeof LossRequest>;

/** Asks for some samples of one term of a loss, counting from the worst. */
export const SamplesRequest = v.object({
  type: v.literal("samples"),
  value: count,
  term: count,
  start: count,
  count: count,
});
export type SamplesRequest = v.InferOutput<typeof SamplesRequest>;

/** Asks for the formulas of a value, with these modules open. */
export const HistoryRequest = v.object({
  type: v.literal("history"),
  value: count,
  open: v.array(v.string()),
  lines: count,
});
export type HistoryRequest = v.InferOutput<typeof HistoryRequest>;

/** A request as it travels. */
export const Question = v.object({
  id: v.string(),
  request: v.union([OpenRequest, RevealRequest, CallsRequest, StatsRequest, SearchRequest, SliceRequest, FindRequest, ExpressionRequest, GraphRequest, DiagnoseRequest, EditRequest, EditCodeRequest, OffersRequest, AttributionRequest, LossRequest, SamplesRequest, HistoryRequest]),
  step: v.optional(v.nullable(count), null),
});
export type Question = v.InferOutput<typeof Question>;

/** A reply as it travels. It has `error` if the request failed. */
export const Answer = v.object({
  id: v.string(),
  reply: v.optional(v.unknown(), null),
  error: v.optional(v.nullable(v.string()), null),
});
export type Answer = v.InferOutput<typeof Answer>;

export const Tables = v.object({
  files: v.optional(v.record(v.string(), FileRow), {}),
  sites: v.optional(v.record(v.string(), SiteRow), {}),
  stacks: v.optional(v.record(v.string(), StackRow), {}),
  modules: v.optional(v.record(v.string(), ModuleView), {}),
  calls: v.optional(v.record(v.string(), CallView), {}),
  ops: v.optional(v.record(v.string(), OpView), {}),
  events: v.optional(v.record(v.string(), EventView), {}),
  values: v.optional(v.record(v.string(), ValueView), {}),
  dimensions: v.optional(v.record(v.string(), DimensionView), {}),
  turns: v.optional(v.record(v.string(), count), {}),
  nodes: v.optional(v.record(v.string(), NodeView), {}),
});
export type Tables = v.InferOutput<typeof Tables>;

export const SearchReply = v.object({
  tables: Tables,
  count: count,
});
export type SearchReply = v.InferOutput<typeof SearchReply>;

/** The elements travel beside it, in a buffer of float64. */
export const SliceReply = v.object({
  shape: v.array(count),
});
export type SliceReply = v.InferOutput<typeof SliceReply>;

export const FindReply = v.object({
  index: v.nullable(v.array(count)),
});
export type FindReply = v.InferOutput<typeof FindReply>;

export const ExpressionReply = v.object({
  text: v.string(),
});
export type ExpressionReply = v.InferOutput<typeof ExpressionReply>;

export const GraphReply = v.object({
  payload: v.string(),
});
export type GraphReply = v.InferOutput<typeof GraphReply>;

export const DiagnoseReply = v.object({
  added: count,
});
export type DiagnoseReply = v.InferOutput<typeof DiagnoseReply>;

export const EditReply = v.object({
  payload: v.string(),
  number: count,
  description: v.string(),
});
export type EditReply = v.InferOutput<typeof EditReply>;

export const PatchSource = v.object({
  number: count,
  title: v.string(),
});
export type PatchSource = v.InferOutput<typeof PatchSource>;

export const OffersReply = v.object({
  kinds: v.optional(v.array(v.picklist(["mean", "noise", "patch", "scale", "zero"])), []),
  sources: v.optional(v.array(PatchSource), []),
  reason: v.optional(v.string(), ""),
});
export type OffersReply = v.InferOutput<typeof OffersReply>;

export const AttributionReply = v.object({
  scores: v.record(v.string(), real),
});
export type AttributionReply = v.InferOutput<typeof AttributionReply>;

export const TermView = v.object({
  text: v.string(),
  weight: v.nullable(real),
  value: v.nullable(real),
  gradient_share: v.nullable(real),
  shared_at: v.optional(v.string(), ""),
  op: v.optional(v.nullable(count), null),
  has_samples: v.optional(v.boolean(), false),
  place: v.optional(v.string(), ""),
});
export type TermView = v.InferOutput<typeof TermView>;

/** One loss of a run, with its first terms. */
export const LossView = v.object({
  value: count,
  text: v.string(),
  number: v.nullable(real),
  terms: v.array(TermView),
  more_terms: v.optional(count, 0),
});
export type LossView = v.InferOutput<typeof LossView>;

export const LossesView = v.object({
  loss: v.optional(v.nullable(LossView), null),
  losses: v.optional(v.array(count), []),
});
export type LossesView = v.InferOutput<typeof LossesView>;

/** Grey or RGB bytes in base64, row by row. They span the sample's own range. */
export const PictureView = v.object({
  width: count,
  height: count,
  pixels: v.string(),
});
export type PictureView = v.InferOutput<typeof PictureView>;

/** An input, the label or the prediction of one sample. */
export const SampleItem = v.object({
  name: v.string(),
  text: v.string(),
  picture: v.optional(v.nullable(PictureView), null),
});
export type SampleItem = v.InferOutput<typeof SampleItem>;

/** One sample, position by position. A list is empty if it is not known. */
export const TokenRows = v.object({
  tokens: v.optional(v.array(v.string()), []),
  mask_name: v.optional(v.string(), ""),
  mask: v.optional(v.array(v.string()), []),
  labels: v.optional(v.array(v.nullable(v.string())), []),
  predictions: v.optional(v.array(v.nullable(v.string())), []),
  losses: v.optional(v.array(v.nullable(real)), []),
});
export type TokenRows = v.InferOutput<typeof TokenRows>;

export const SampleView = v.object({
  index: count,
  loss: real,
  share: real,
  items: v.optional(v.array(SampleItem), []),
  tokens: v.optional(v.nullable(TokenRows), null),
});
export type SampleView = v.InferOutput<typeof SampleView>;

/** Some samples of a term, the worst first. */
export const SamplesView = v.object({
  count: count,
  samples: v.optional(v.array(SampleView), []),
  remarks: v.optional(v.array(v.string()), []),
});
export type SamplesView = v.InferOutput<typeof SamplesView>;

/** A stretch of a formula, with the op or the module call that it stands for. */
export const FormulaPart = v.object({
  text: v.string(),
  op: v.optional(v.nullable(count), null),
  call: v.optional(v.nullable(count), null),
});
export type FormulaPart = v.InferOutput<typeof FormulaPart>;

export const FormulaLine = v.object({
  name: v.string(),
  shape: v.string(),
  parts: v.array(FormulaPart),
  remark: v.string(),
  value: count,
  is_cut: v.optional(v.boolean(), false),
  op: v.optional(v.nullable(count), null),
  place: v.optional(v.string(), ""),
});
export type FormulaLine = v.InferOutput<typeof FormulaLine>;

export const HistoryView = v.object({
  lines: v.array(FormulaLine),
  closed: v.optional(v.array(v.string()), []),
});
export type HistoryView = v.InferOutput<typeof HistoryView>;

export type Request = OpenRequest | RevealRequest | CallsRequest | StatsRequest | SearchRequest | SliceRequest | FindRequest | ExpressionRequest | GraphRequest | DiagnoseRequest | EditRequest | EditCodeRequest | OffersRequest | AttributionRequest | LossRequest | SamplesRequest | HistoryRequest;

export const REPLIES = {
  "open": Tables,
  "reveal": Tables,
  "calls": Tables,
  "stats": Tables,
  "search": SearchReply,
  "slice": SliceReply,
  "find": FindReply,
  "expression": ExpressionReply,
  "graph": GraphReply,
  "diagnose": DiagnoseReply,
  "edit": EditReply,
  "edit-code": ExpressionReply,
  "offers": OffersReply,
  "attribution": AttributionReply,
  "loss": LossesView,
  "samples": SamplesView,
  "history": HistoryView,
};
