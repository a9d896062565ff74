"""Terms of a loss that give no gradient."""

from __future__ import annotations

from collections.abc import Iterator

from tracelab.checks.cuts import find_cuts, is_straight_through, python_scalars
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, first_and_last, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import is_float
from tracelab.ops import Tag, argument, data_inputs, has_tag, is_op
from tracelab.records import EventKind, OpRecord, ValueRecord


@check("constant-term", rank=650)
def constant_term(flow: Dataflow) -> Findings:
    """A term that is added to the loss, depends on the weights, and has been cut from them."""
    run = flow.run
    events = first_and_last(event for event in run.events if event.kind == EventKind.BACKWARD)
    losses = [loss for event in events for loss in event.values] if events else run.outputs
    for loss in losses:
        if loss.numel != 1 or not loss.requires_grad:
            continue
        for total, term in _constant_terms(flow, loss):
            cut = (
                _cut_behind(flow, term)
                if isinstance(term, ValueRecord)
                else _item_behind(flow, total, term)
            )
            if cut and not is_straight_through(flow, cut):
                yield report(
                    run,
                    "constant-term",
                    cut,
                    "One term of the loss has no gradient, so it changes the number but not the "
                    "training.",
                    f"{cut.name} cuts it off the graph"
                    f"{'' if cut.grad_enabled else ', since gradients are disabled here'}.",
                    "Compute the term from tensors that keep their graph, or leave it out of "
                    "the loss.",
                    see=[("where it is added", total)],
                )


def _constant_terms(flow: Dataflow, loss: ValueRecord) -> Iterator[tuple[OpRecord, object]]:
    """Each summand that needs no gradient, with the op that adds it."""
    waiting, seen = [loss], set()
    while waiting:
        op = flow.producer(waiting.pop(), through=Tag.KEEPS_NUMBERS)
        if (
            op is None
            or op in seen
            or (any(value.numel != 1 for value in op.inputs) and not is_op(op, "sum", "mean"))
        ):
            continue
        seen.add(op)
        live = [value for value in op.inputs if value.requires_grad]
        if is_op(op, "add", "sub", "rsub", "stack"):
            terms = (
                op.inputs if is_op(op, "stack") else [argument(op, "input"), argument(op, "other")]
            )
            # In `x - x.detach()` the two are meant to cancel.
            storages = {value.storage for value in live}
            yield from (
                (op, t)
                for t in terms
                if t not in live and getattr(t, "storage", None) not in storages
            )
            waiting += live
        elif is_op(op, "mul", "div", "neg", "sum", "mean") and len(live) == 1:
            waiting += live


def _cut_behind(flow: Dataflow, term: ValueRecord) -> OpRecord | None:
    """A cut from weights that do learn. A teacher's entropy is a constant by design."""
    run, cuts, scalars = flow.run, flow.shared(find_cuts), flow.shared(python_scalars)

    def within_term(op: OpRecord, _: ValueRecord) -> list[ValueRecord]:
        return [v for v in data_inputs(op) if is_float(v) and not v.requires_grad]

    ops = {flow.producer(value) for value in flow.upstream([term], within_term)}
    read = {value for op in ops if op for value in scalars.get(op, ())}
    ops |= {op for value in read for op in flow.consumers(value) if has_tag(op, Tag.READS_OUT)}
    for op in sorted((op for op in ops if op and op in cuts), key=lambda op: op.index):
        is_same_step = flow.step_of(op.index) == flow.step_of(term.producer or 0)
        if is_same_step and any(
            run.grad(value) or value.role == "result" for value in op.inputs if value.requires_grad
        ):
            return op
    return None


def _item_behind(flow: Dataflow, total: OpRecord, term: object) -> OpRecord | None:
    """The `item()` whose number this is, perhaps times a weight that a person would type."""
    if not isinstance(term, float) or float(f"{term:.4g}") == term:
        return None
    for op in reversed(flow.named("item", "__float__")):
        if op.index < total.index and op.inputs[0].requires_grad and op.result:
            factor = term / op.result
            if abs(float(f"{factor:.3g}") / factor - 1) < 1e-12:
                return op
    return None
