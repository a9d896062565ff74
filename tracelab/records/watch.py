"""What a watch learns of a training run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracelab.records.findings import FindingRecord
from tracelab.records.forward import ModuleRecord
from tracelab.records.run import Run
from tracelab.records.source import SourceRange
from tracelab.records.values import ValueRecord


class StepNumbers(NamedTuple):
    """What is read at every step, sampled or not."""

    step: int
    loss: float | None
    learning_rate: float | None  # The largest among the optimizer's groups.
    memory: int | None = None  # Bytes, of the process and its devices. Only some steps read it.


class SilentUnits(NamedTuple):
    """The units of one ReLU that gave 0 for a whole batch."""

    op: int
    silent: frozenset[int]
    count: int  # type: ignore[assignment]


@dataclass(slots=True)
class Sample:
    """A step that was traced."""

    numbers: StepNumbers
    run: Run
    paths: dict[ModuleRecord, str]  # The watched modules, by the watch's names for them.
    update_ratios: dict[str, float]  # By path: the norm of the change over that of the weights.
    matrix_change: float | None  # The median of that ratio over the matrices that moved.
    silent_units: list[SilentUnits]
    carried: ValueRecord | None  # An input whose graph reaches back through many steps.
    has_compiled_code: bool
    is_late: bool  # It begins with a call of the model, and lacks what made the inputs.


class KeptGraphs(NamedTuple):
    """Tensors that still have the graph of their step, long after it."""

    steps: int
    first_step: int
    source: SourceRange | None


class ModelState(NamedTuple):
    """What a watch finds in the live model, and no sample shows."""

    unchanged: Sequence[str] = ()  # By path: the modules that get gradients and never move.
    kept_graphs: KeptGraphs | None = None


class WatchFinding(NamedTuple):
    """A finding, with the training step at which it arose."""

    step: int  # Where it began.
    record: FindingRecord
    traced_step: int | None = None  # The step to whose trace the record's indices refer.
