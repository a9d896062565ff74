"""Results that go nowhere."""

from __future__ import annotations

from tracelab.checks.registry import check
from tracelab.checks.report import Findings, first_and_last, is_whole, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.ops import Kind, Tag, has_tag, spec_of
from tracelab.records import OpRecord, Run, ValueRecord, site_of


@check("dropped-result", rank=605, explains=["future-leak", "padding"])
def dropped_result(flow: Dataflow) -> Findings:
    """`x.masked_fill(...)` as a statement of its own, after which the code goes on with `x`."""
    run = flow.run
    if not is_whole(run):
        return
    # The last op of each expression gives its result.
    lasts = (
        op
        for op, after in zip(flow.ops, [*flow.ops[1:], None], strict=False)
        if not after or after.stack != op.stack
    )
    for op in first_and_last(op for op in lasts if _is_unread(flow, op)):
        if not (site := site_of(op.stack)) or not site.is_dropped or _is_made_by_torch(run, op):
            continue
        if _is_used_later(flow, op.inputs[0], op):
            name = op.name
            yield report(
                run,
                "dropped-result",
                op,
                f"The result of {name} is thrown away.",
                f"{name} returns a tensor and leaves {sized(run, op.inputs[0])} as it was, which "
                "the code goes on to use.",
                f"Assign the result, as in x = x.{name}(...).",
            )


def _is_unread(flow: Dataflow, op: OpRecord) -> bool:
    """An op that returns its input untouched seems to be read, since later code reads that."""
    if op.writes or op.opaque or not op.inputs or not op.outputs:
        return False
    is_read = any(flow.consumers(value) or value in flow.run.outputs for value in op.outputs)
    return (not is_read or bool(op.outputs[0].same_as)) and spec_of(op).kind is Kind.COMPUTE


def _is_made_by_torch(run: Run, op: OpRecord) -> bool:
    """The statement called a module or a function of torch, such as `model.to(device)`."""
    if op.call is not None and run.calls[op.call].stack == op.stack:
        return True
    is_state = op.inputs[0].role in ("parameter", "buffer") or (
        op.inputs[0].producer is None and op.inputs[0] not in run.inputs
    )
    return is_state and has_tag(op, Tag.KEEPS_NUMBERS, Tag.DETACHES)


def _is_used_later(flow: Dataflow, value: ValueRecord, op: OpRecord) -> bool:
    """By an op that matters. Lines that only try ops out, one after another, are no mistake."""
    run = flow.run
    wanted = flow.shared(feeding_a_result)
    if value in run.outputs or (op.call is not None and value in run.calls[op.call].outputs):
        return True
    later = (
        each
        for each in run.ops[op.index + 1 :]
        if any(v.storage == value.storage for v in each.inputs)
    )
    has_model = bool(flow.parameter_uses or op.call is not None)
    return has_model and any(
        not wanted.isdisjoint(each.outputs) or flow.event_of(each) for each in later
    )


def feeding_a_result(flow: Dataflow) -> set[ValueRecord]:
    return flow.upstream([*flow.run.losses, *flow.run.outputs], lambda op, _: op.inputs)
