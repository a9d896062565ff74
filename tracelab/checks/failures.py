"""Exceptions in the forward pass."""

from __future__ import annotations

import re
from dataclasses import replace
from functools import partial

from tracelab.checks.clashes import clash_of
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, first_and_last, report, sized
from tracelab.facts.costs import new_bytes
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import (
    is_float,
    listing,
    module_text,
    op_text,
    origin_text,
    shape_text,
)
from tracelab.ops import Tag, argument, has_tag, is_op
from tracelab.records import EventKind, Failure, FindingRecord, OpRecord, Run, ValueRecord, one_line

_MOST_SUSPECTS = 5
_DEBUG = "In a notebook, %debug opens the failing frame."


@check("exception", rank=10, explains=["graph-kept"])
def exception(flow: Dataflow) -> Findings:
    for failure in flow.run.failures:
        if failure.during != "forward":
            continue
        if flow.run.failed_devices:
            yield on_failed_device(flow, failure)
        elif failure.op is not None:
            yield _in_op(flow, failure, flow.run.ops[failure.op])
        else:
            yield _in_python(flow, failure)


def said(failure: Failure) -> str:
    """The exception in its own words, on one line."""
    first_line = failure.message.strip().split("\n")[0]
    if failure.during != "forward":  # Autograd goes on with advice that seldom fits the case.
        first_line = re.split(r"\. (?=Saved intermediate|Hint)", first_line)[0]
    first_line = one_line(first_line, 240).rstrip(".")
    return f"{failure.type}: {first_line}." if first_line else f"{failure.type}."


def is_out_of_memory(failure: Failure) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory")
    return "MemoryError" in failure.type or any(each in failure.message for each in words)


def without_gradient(run: Run) -> bool:
    """Whether the run ended as it called backward() on a tensor that has no graph."""
    last = run.events[-1] if run.events and run.failures else None
    if last is None or last.kind != EventKind.BACKWARD or last.start < len(run.ops):
        return False
    return not all(value.requires_grad for value in last.values)


def on_failed_device(flow: Dataflow, failure: Failure) -> FindingRecord:
    """A kernel runs some time after its op has returned, and its error shows at a later one."""
    run = flow.run
    picking = flow.tagged(Tag.EMBEDDING, Tag.SELECTS, Tag.LOSS) + flow.named(
        "setitem", "scatter", "one_hot"
    )
    picking += [] if failure.op is None else [run.ops[failure.op]]
    suspects = [op for op in picking if any(not is_float(value) for value in op.inputs)]
    suspects = first_and_last(sorted(set(suspects), key=lambda op: -op.index))[:_MOST_SUSPECTS]
    evidence = "A device reports errors late, so an earlier op may be at fault."
    if suspects:
        evidence += (
            " These took indices: "
            f"{listing([op_text(run, op) for op in suspects], _MOST_SUSPECTS)}."
        )
    found = report(
        run,
        "exception",
        None if failure.op is None else run.ops[failure.op],
        f"{listing(run.failed_devices)} failed with {said(failure)}",
        evidence,
        "Restart the kernel, and trace this once on the CPU, where the error names its op.",
        see=[("an op that took indices", op) for op in suspects],
        severity="error",
    )
    return replace(found, source=failure.source)


def _in_op(flow: Dataflow, failure: Failure, op: OpRecord) -> FindingRecord:
    run = flow.run
    if is_out_of_memory(failure):
        return _out_of_memory(flow, failure, op)
    clash = clash_of(run, op)
    operands = clash.operands if clash else op.inputs[:3]
    if squeezed := _lost_batch_axis(flow, failure, operands):
        return replace(squeezed, related_ops=(op.index,))
    headline = f"{op.name} failed: {clash.text}." if clash else f"{op.name} raised {said(failure)}"
    evidence = f"{_origins(run, operands)} {said(failure) if clash else ''}".strip()
    see = [("an operand", flow.producer(value)) for value in operands]
    fix = clash.fix if clash else _DEBUG
    return report(run, "exception", op, headline, evidence, fix, see=see, severity="error")


def _in_python(flow: Dataflow, failure: Failure) -> FindingRecord:
    run = flow.run
    call = None if failure.call is None else run.calls[failure.call]
    headline, evidence, fix = said(failure), "", _DEBUG
    inputs = call.inputs[:3] if call else []
    if call and call.start == call.end and (squeezed := _lost_batch_axis(flow, failure, inputs)):
        return squeezed
    if without_gradient(run):
        evidence = "Nothing that the loss was computed from requires a gradient."
        fix = "Compute the loss outside torch.no_grad(), from weights that are not frozen."
    elif call:
        headline, evidence = f"{module_text(call.module)} raised {headline}", _origins(run, inputs)
    see = [("an input", flow.producer(value)) for value in inputs]
    found = report(run, "exception", call, headline, evidence, fix, see=see, severity="error")
    return replace(found, source=failure.source)


def _origins(run: Run, values: list[ValueRecord]) -> str:
    origins = [f"{sized(run, value)} {origin_text(run, value)}" for value in values]
    return f"Here {listing(origins)}." if origins else ""


def _lost_batch_axis(
    flow: Dataflow, failure: Failure, values: list[ValueRecord]
) -> FindingRecord | None:
    """A `squeeze()` with no axis, on a batch of one, whose rank is handed on to the failure."""
    if not any(word in failure.message.lower() for word in ("dim", "size", "shape", "d input")):
        return None
    for value in values:
        op = flow.producer(value, through=partial(_hands_on_rank, len(value.shape)))
        if not op or not is_op(op, "squeeze") or argument(op, "dim") is not None:
            continue
        before, after = op.inputs[0].shape, op.outputs[0].shape
        # If the batch axis is the only one of size 1, the call was meant to drop it.
        if before[:1] == (1,) and before.count(1) > 1:
            return report(
                flow.run,
                "exception",
                op,
                "squeeze() also drops the batch axis, since this batch has one sample.",
                f"It turns {shape_text(before)} into {shape_text(after)}, and later code fails "
                f"with {said(failure)}",
                "Name the axes to drop, as in .squeeze(-1), or use .flatten(1).",
                severity="error",
            )
    return None


def _hands_on_rank(rank: int, op: OpRecord) -> bool:
    return len(op.inputs[0].shape) == rank and not has_tag(op, Tag.RESHAPES)


def _out_of_memory(flow: Dataflow, failure: Failure, op: OpRecord) -> FindingRecord:
    run = flow.run
    largest = max(run.ops, key=new_bytes)
    evidence = f"{said(failure)} {_origins(run, op.inputs[:3])}".strip()
    if size := new_bytes(largest):
        evidence += (
            f" The largest result before it is {size / 2**20:,.1f} MB, of {op_text(run, largest)}."
        )
    fix = (
        "Check that the shapes are the ones you meant. Then use a smaller batch, or "
        "torch.no_grad() if this is inference. With keep='stats', tracelab itself holds little."
    )
    return report(
        run, "exception", op, f"{op.name} ran out of memory.", evidence, fix, severity="error"
    )
