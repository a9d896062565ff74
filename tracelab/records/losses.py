"""The losses from which a run's backward passes started."""

from __future__ import annotations

from tracelab.records.run import Run
from tracelab.records.training import EventKind, EventRecord
from tracelab.records.values import ValueRecord


def losses_of(run: Run, backward: EventRecord) -> list[ValueRecord]:
    """Where a backward pass started, before any GradScaler multiplied that."""
    before = run.events[backward.index - 1] if backward.index else None
    scaling = (
        run.ops[before.start : before.end] if before and before.kind == EventKind.SCALE else []
    )
    unscaled = {op.outputs[0]: op.inputs[0] for op in scaling if op.inputs and op.outputs}
    return [unscaled.get(value, value) for value in backward.values]


def number_in(value: ValueRecord) -> float | None:
    """The one number of a scalar, if it was kept."""
    stats = value.stats if value.numel == 1 else None
    if stats is None or stats.mean is not None:
        return stats and stats.mean
    tensor = value.tensor
    return float("nan" if stats.nan else "inf") if tensor is None else float(tensor)
