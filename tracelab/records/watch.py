"""What a watch learns of a training run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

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
    gradient_norm: float | None = None  # Of all watched weights, before any clipping.
    # The rest only serves to say why two runs part. See watcher/fingerprints.py.
    inputs: float | None = None  # A checksum of the data that the model was called with.
    targets: float | None = None  # One of the other data that the loss read, such as labels.
    random: float | None = None  # One of torch's generators, as the model was called.
    draws: float | None = None  # 1 if they were drawn from between that call and the pass.
    weights: float | None = None  # A sum over a few elements of one weight, before the update.
    all_weights: float | None = None  # The norm of all of them. Only sampled steps read it.
    rates: float | None = None  # The sum of the learning rates of all groups.
    states: float | None = None  # For how many weights the optimizers had a state.
    updates: float | None = None  # How many updates that state had counted.
    clip: float | None = None  # The limit that `clip_grad_*` was given. It is inf with no call.


class Spike(NamedTuple):
    """A step whose loss or gradient stood far above those around it."""

    quantity: Literal["loss", "gradient"]
    value: float  # In the one backward pass that spiked.
    run: Run | None  # None if the step could not be played again.
    nbytes: int = 0  # Roughly what the run takes.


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
