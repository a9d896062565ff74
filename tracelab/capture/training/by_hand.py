"""Finds updates that use no optimizer, as in `w -= lr * w.grad`, once the run has ended."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterator
from itertools import groupby

from tracelab.ops import Kind, spec_of
from tracelab.records import (
    EventKind,
    EventRecord,
    OpRecord,
    ParameterUpdate,
    Run,
    RunOrder,
    UpdateRecord,
    ValueRecord,
)
from tracelab.tensors.stats import has_nonzero, rough_norms


def updates_by_hand(run: Run) -> list[EventRecord]:
    """An update is a stretch of bare ops that writes to weights what it computed from gradients."""
    weights = _weights_without_optimizer(run)
    if not weights or not any(weights.keys() & op.writes for op in run.ops):
        return []
    from_gradients = _ops_fed_by_gradients(run, weights)
    call_starts = [call.start for call in run.calls]
    events = []
    for stretch in _stretches(run):
        writes = [op for op in stretch if op in from_gradients and weights.keys() & op.writes]
        if not writes:
            continue
        fed = [op for op in stretch if op in from_gradients]
        start, end = fed[0].index, max(op.index for op in fed if op.writes) + 1
        while start > stretch[0].index and any(
            v.storage in weights for v in run.ops[start - 1].outputs
        ):
            start -= 1  # As the `p.data` in `p.data.add_(p.grad)`.
        stack, calls_before = writes[0].stack, bisect_right(call_starts, start)
        event = EventRecord(0, EventKind.UPDATE, "update", None, stack, start, end, calls_before)
        last_writes = {storage: op for op in writes for storage in op.writes if storage in weights}
        parameters = [_describe(run, weights[storage], op) for storage, op in last_writes.items()]
        event.update = UpdateRecord(None, parameters=parameters)
        event.summary = f"{len(parameters)} tensor{'s' * (len(parameters) != 1)}, by hand"
        events.append(event)
    return events


def _weights_without_optimizer(run: Run) -> dict[int, ValueRecord]:
    """By storage. With an optimizer only parameters count, since an attack updates its input."""
    updates = [event.update for event in run.events if event.update]
    held = {each.value.storage for update in updates for each in update.parameters if each.value}
    leaves = (run.values[leaf] for each in run.gradients.passes for leaf in each.fed_by)
    return {
        leaf.storage: leaf
        for leaf in leaves
        if leaf.storage not in held and (leaf.role == "parameter" or not updates)
    }


def _ops_fed_by_gradients(run: Run, weights: dict[int, ValueRecord]) -> set[OpRecord]:
    ops: set[OpRecord] = set()
    values: set[ValueRecord] = set()
    for op in run.ops:
        if spec_of(op).kind in (Kind.GET_GRAD, Kind.GRAD) or not values.isdisjoint(op.inputs):
            ops.add(op)
            is_update = bool(weights.keys() & op.writes)
            values.update(() if is_update else op.outputs)
    return ops


def _stretches(run: Run) -> Iterator[list[OpRecord]]:
    """The bare ops at the top level, cut at each call, event and `autograd.grad`."""

    def is_bare(action: object) -> bool:
        return isinstance(action, OpRecord) and spec_of(action).kind is not Kind.GRAD

    for _, actions in groupby(RunOrder(run).inside(None), is_bare):
        yield [op for op in actions if isinstance(op, OpRecord) and is_bare(op)]


def _describe(run: Run, weight: ValueRecord, write: OpRecord) -> ParameterUpdate:
    """Where the tensors were not kept, the write alone says that the weight moved."""
    for after in write.outputs:
        before = None if after.earlier is None else run.values[after.earlier]
        if before and before.storage == weight.storage and before.shape == after.shape:
            old, new = before.tensor, after.tensor
            if old is not None and new is not None:
                moved, (change, size) = has_nonzero(new - old), rough_norms([new - old, old])
                relative = change / size if size else None
                return ParameterUpdate(weight, "nonzero" if moved else "zero", moved, relative)
    return ParameterUpdate(weight, "nonzero", moved=True)
