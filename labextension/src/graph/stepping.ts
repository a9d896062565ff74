/**
 * Moves along the run. A moment is an op of the forward pass, or, counting on from there,
 * a step of the backward pass.
 */
import { lookup, type Doc, type Node } from "../schema";
import { callOf, callsAround, opOf, type Target } from "./tree";

export type Move = "into" | "over" | "out";

export const lengthOf = (doc: Doc) => doc.totals.ops + doc.totals.steps;

/** Undefined for a step that the document does not hold yet. */
export function opAt(doc: Doc, moment: number): number | undefined {
  return moment < doc.totals.ops ? moment : doc.steps[moment - doc.totals.ops]?.op;
}

/** The next moment, going forwards (1) or back (-1), or undefined at the end of the run. */
export function nextMoment(
  doc: Doc,
  from: Node | undefined,
  moment: number,
  move: Move,
  direction: 1 | -1,
): number | undefined {
  if (!from) return direction > 0 && lengthOf(doc) ? 0 : undefined;
  const around = lookup(doc.calls, opOf(doc, from)?.call ?? callOf(doc, from)?.parent);
  const entering = move === "into" && from.kind !== "op" && from.ops[1] > from.ops[0];
  if (entering) return moment;
  const [start, end] = move === "out" ? (around?.ops ?? [0, doc.totals.ops]) : from.ops;
  const isBackward = moment >= doc.totals.ops;
  let next = isBackward || move === "into" ? moment + direction : direction > 0 ? end : start - 1;
  if (from.ops[0] === from.ops[1] && !isBackward && direction > 0) next = from.ops[0];
  const isInside = (op = -1) => start <= op && op < end;
  while (isBackward && move !== "into" && next >= doc.totals.ops && isInside(opAt(doc, next)))
    next += direction;
  return next >= 0 && next < lengthOf(doc) ? next : undefined;
}

/** What to select at an op: stepping over stops at the outermost module that it would enter. */
export function landing(doc: Doc, from: Node | undefined, op: number, move: Move): Target {
  const calls = callsAround(doc, doc.ops[op]?.call);
  const own = from && (opOf(doc, from)?.call ?? callOf(doc, from)?.parent);
  const entered = new Set(callsAround(doc, own));
  const call = move === "into" ? undefined : calls.find((each) => !entered.has(each));
  return call === undefined ? { op } : { call };
}
