"""What a watch learns of a training run."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tracelab.records.findings import FindingRecord
from tracelab.records.forward import ModuleRecord
from tracelab.records.run import Run
from tracelab.records.source import SourceRange
from tracelab.records.values import ValueRecord

STEPS_TO_CLEAR = 3


class StepNumbers(NamedTuple):
    """What is read at every step, sampled or not."""

    step: int
    loss: float | None
    learning_rate: float | None  # The largest among the optimizer's groups.
    memory: int | None = None  # Bytes, of the process and its devices. It is read now and then.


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


@dataclass(slots=True)
class Progress:
    """Facts about the run so far."""

    steps: int = 0
    updates: int = 0
    passes: int = 0
    wasted_steps: int = 0  # The loop cleared their gradients, and made no update.
    first_wasted_step: int = 0
    stale_updates: int = 0  # Among the first `STEPS_TO_CLEAR`: they read the gradients of the last.
    has_several_optimizers: bool = False
    new_optimizers_in_a_row: int = 0  # Each with a state, and for the same weights.
    unchanged: list[str] = field(default_factory=list)  # Modules that get gradients, by path.
    kept_graphs: KeptGraphs | None = None


class WatchFinding(NamedTuple):
    step: int  # Where it began.
    record: FindingRecord
    traced_step: int | None = None  # The step to whose trace the record's indices refer.
