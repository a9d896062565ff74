/** The tensors that the inspector lists for a node, with their gradients. */
import { lookup, type Doc, type Node, type Value } from "../../document/document";
import { callOf, eventOf, opOf } from "../../graph/tree";

export interface Row {
  name: string;
  id: number | null | undefined;
  /** The module call whose output it is. An edit of it is for that call's users alone. */
  call?: number;
  /** Why there is no tensor, or what to know about it. */
  remark?: string;
}

export interface Rows {
  inputs: Row[];
  outputs: Row[];
  parameters: Row[];
  gradOutputs: Row[];
  gradInputs: Row[];
  /** For an op: the inputs that other ops use too, with the gradient over all uses. */
  wholeGrads: Row[];
  parameterGrads: Row[];
}

type Ids = (number | null | undefined)[];

const SHARED =
  "The same tensor fills several positions here, and autograd does not split its gradient, so each shows the whole.";
const RETURNED =
  "The module returns this tensor as it is, so this is the whole gradient that later code sends to it.";
const WHOLE = "This is the whole gradient, over all uses of the tensor.";

export function rowsOf(doc: Doc, node: Node): Rows {
  const [op, call, event] = [opOf(doc, node), callOf(doc, node), eventOf(doc, node)];
  const named = (ids: number[], fallback: string, names: string[] = []): Row[] =>
    ids.map((id, at) => {
      const own = names[at] ?? lookup(doc.values, id)?.name;
      return { id, name: own ?? (ids.length > 1 ? `${fallback} ${at}` : fallback) };
    });
  const isTerminal = node.kind === "input" || node.kind === "output";
  const given = op?.inputs ?? call?.inputs ?? (isTerminal ? [] : node.reads);
  const inputs = named(given, event?.kind === "backward" ? "loss" : "input", call?.input_names);
  const batch = event?.kind === "fetch" ? event.values : undefined;
  const outputs = named(op?.outputs ?? call?.outputs ?? batch ?? node.outputs, "output");
  if (call) for (const row of outputs) row.call = node.calls?.start;
  const parameters = call?.parameters.map(({ name, value }) => ({ name, id: value })) ?? [];

  const identity = ({ id }: Row) => lookup(doc.values, id)?.same_as ?? id;
  const gradients = (rows: Row[], ids: Ids, remarkOn: (row: Row) => string | undefined) =>
    rows.map((row, at): Row => {
      const id = ids[at];
      const why = whyMissing(doc, lookup(doc.values, row.id), rows === inputs);
      return { name: row.name, id, remark: typeof id === "number" ? remarkOn(row) : why };
    });
  const ifShared = (rows: Row[]) => (row: Row) =>
    rows.filter((other) => identity(other) === identity(row)).length > 1 ? SHARED : undefined;
  const ifReturned = (row: Row) =>
    call && outputs.some((other) => identity(other) === identity(row)) ? RETURNED : undefined;
  const wholeOf = (rows: Row[]) => rows.map(({ id }) => lookup(doc.values, id)?.grad);

  // A group has no shares of its own, and neither has an op in a trace of format version 1.
  const shares = call?.grad_inputs ?? (op?.grad_inputs.length ? op.grad_inputs : undefined);
  const wholes = op ? op.whole_grads : wholeOf(inputs);
  return {
    inputs,
    outputs,
    parameters,
    gradOutputs: gradients(
      outputs,
      (op ?? call)?.grad_outputs ?? wholeOf(outputs),
      ifShared(outputs),
    ),
    gradInputs: gradients(inputs, shares ?? wholes, (row) =>
      shares ? (ifShared(inputs)(row) ?? ifReturned(row)) : WHOLE,
    ),
    wholeGrads: inputs.flatMap(({ name }, at) => {
      const id = wholes[at];
      return op && shares && typeof id === "number" && id !== shares[at] ? { name, id } : [];
    }),
    parameterGrads: gradients(parameters, call?.parameters.map(({ grad }) => grad) ?? [], () => ""),
  };
}

function whyMissing(doc: Doc, value: Value | undefined, isInput: boolean): string {
  if (!value) return "";
  if (!/float|complex/.test(value.dtype) || value.role === "number")
    return `A value of type ${value.dtype} has no gradient.`;
  if (!value.requires_grad) {
    if (value.role === "parameter") return "It is frozen: requires_grad is False.";
    if (value.producer === null)
      return "It does not require grad. To see its gradient, call requires_grad_() on it first.";
    if (doc.ops[value.producer]?.grad_enabled === false)
      return "It was made with gradients disabled, as under no_grad.";
    return "It does not require grad: it was detached, or nothing before it requires grad.";
  }
  if (!doc.passes.length) return "No backward pass has run.";
  return isInput
    ? "No gradient came to it this way."
    : "No gradient reached it: the backward pass did not come this way.";
}
