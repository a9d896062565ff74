"""Writes in place that reach further than the code meant."""

from __future__ import annotations

from itertools import pairwise

from tracelab.checks.dropped import feeding_a_result
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, first_and_last, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import module_text, variable_of
from tracelab.ops import Tag, has_tag, is_op
from tracelab.records import CallRecord, OpRecord, ValueRecord, site_of, sites_of


@check("input-overwritten", rank=610)
def input_overwritten(flow: Dataflow) -> Findings:
    """A module changes its argument in place, and other code reads that as if it had not."""
    run = flow.run
    for op in flow.tagged(Tag.ELEMENTWISE, Tag.DROPOUT):
        if not op.writes or op.call is None or (new := op.outputs[0]).earlier is None:
            continue
        old = run.values[new.earlier]
        if old.role in ("parameter", "buffer") or not (old.requires_grad or old in flow.from_data):
            continue
        for call in run.enclosing(op.call):
            if not any(value.original is old.original for value in call.inputs):
                break
            if consumer := _unaware_consumer(flow, call, op, new):
                is_inside = consumer.index < call.end
                yield report(
                    run,
                    "input-overwritten",
                    op,
                    f"{op.name} changes the input of {module_text(call.module)} in place.",
                    f"{'Its own' if is_inside else 'Later,'} {consumer.name} reads "
                    f"{sized(run, old)} too, and gets the changed numbers.",
                    "Use the out-of-place form here: inplace=False, or x = x + y.",
                    see=[("the other use", consumer)],
                )
                break


def _unaware_consumer(
    flow: Dataflow, call: CallRecord, write: OpRecord, new: ValueRecord
) -> OpRecord | None:
    if any(value.storage == new.storage for value in call.outputs):
        return None  # The caller gets the changed tensor as the result.
    consumers = flow.consumers(new)
    if not call.outputs or not consumers:
        return None  # To change it was all that the module is for.
    if after := next(
        (op for op in consumers if op.index >= call.end and not flow.event_of(op)), None
    ):
        return after
    return _skip_connection(flow, call, write, consumers)


def _skip_connection(
    flow: Dataflow, call: CallRecord, write: OpRecord, consumers: list[OpRecord]
) -> OpRecord | None:
    """Within the module: `out = relu_(x)`, and then a sum that reads `x` or a third name for it."""
    places: list[OpRecord | CallRecord] = [write, *flow.run.enclosing(write.call)]
    line = next((each for each, around in pairwise(places) if around is call), None)
    site = site_of(line.stack) if line and line.stack != call.stack else None
    if site is None or not set(site.assigned).isdisjoint(call.input_names):
        return None  # In `x = relu_(x)` the old name means the new numbers.
    if line is write and not has_tag(write, Tag.ACTIVATION, Tag.DROPOUT):
        return None
    for op in consumers[1:]:
        if is_op(op, "add") and op.call == call.index and (joining := site_of(op.stack)):
            names = set(joining.reads) - set(joining.assigned)
            if names & set(call.input_names) or (names and names.isdisjoint(site.assigned)):
                return op
    return None


@check("input-overwritten")
def two_names(flow: Dataflow) -> Findings:
    """After `noisy = add_noise_(clean)` both names mean one tensor, and the code reads `clean`."""
    run = flow.run
    for write in first_and_last(
        op for op in flow.tagged(Tag.ELEMENTWISE, Tag.DROPOUT) if op.writes
    ):
        new = write.outputs[0]
        if new.earlier is None or new.role in ("parameter", "buffer") or not write.grad_enabled:
            continue
        old = run.values[new.earlier]
        name = variable_of(run, old)
        consumers = [
            op
            for op in flow.consumers(new)
            if not flow.shared(feeding_a_result).isdisjoint(op.outputs)
        ]
        for consumer in consumers if name and old in flow.from_data else ():
            if name and (other := _other_name(flow, write, consumer, name)):
                yield report(
                    run,
                    "input-overwritten",
                    write,
                    f"{write.name} works in place, so {name} and {other} are one and the "
                    "same tensor.",
                    f"Later, {consumer.name} reads it under its old name, and gets the changed "
                    "numbers.",
                    "Use the out-of-place form here, or work on a clone().",
                    see=[("the other use", consumer)],
                )
                break


def _other_name(flow: Dataflow, write: OpRecord, consumer: OpRecord, name: str) -> str | None:
    """The name that the write's result got, if `consumer` still reads the tensor as `name`."""
    using = {site.code: site for site in sites_of(consumer.stack)}
    writing = next((site for site in sites_of(write.stack) if site.code in using), None)
    if writing is None or writing == using[writing.code] or len(writing.assigned) != 1:
        return None
    (new_name,), reads = writing.assigned, using[writing.code].reads
    if name not in writing.reads or name not in reads:
        return None
    if new_name == name:  # As in `skip = x; x += f(x); x + skip`.
        others = set(reads) - {name}
        return (
            others.pop() if len(others) == 1 and consumer.inputs == [write.outputs[0]] * 2 else None
        )
    between = (
        site for op in flow.run.ops[write.index + 1 : consumer.index] for site in sites_of(op.stack)
    )
    if any(site.code is writing.code and name in site.assigned for site in between):
        return None
    # In `out.view(x.size(0), -1)` the old name gives only a size.
    return None if new_name in reads and len(consumer.inputs) < 2 else new_name
