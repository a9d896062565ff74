"""The circumstances in which a trace ran. To run it again takes them, beside the ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.observations import Obstacle, OutsideRead, TensorHook
from tracelab.capture.operations import autocast_state
from tracelab.capture.recorder import Recorder
from tracelab.capture.results import Template
from tracelab.records import Run, ValueRecord

GRAD = "grad"  # The key of the grad mode in `Modes`. The other keys are device types.
Modes = dict[str, Any]  # For a device type: the dtype of autocast, or None where it is off.
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


class Conditions:
    """Made when a trace starts, and completed by `read` when it ends. It holds the live model."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.modes = ambient_modes()
        self.template: Template | None = None  # None if the code did not reach its end.
        self.modules: dict[str, nn.Module] = {}  # By path.
        self.externals: dict[int, Tensor] = {}  # The tensors from outside, by value.
        self.outside_reads: list[OutsideRead] = []
        self.hooks: list[TensorHook] = []
        self.obstacle: Obstacle | None = None

    def read(self, recorder: Recorder) -> None:
        modules, observations = recorder.modules, recorder.operations.observations
        self.modules = {modules.records[key].path: each for key, each in modules.live.items()}
        self.externals = recorder.tracker.externals
        self.outside_reads, self.hooks = observations.outside_reads, observations.hooks
        self.obstacle = observations.obstacle or observations.rewritten_array()
        if not self.obstacle and recorder.tracker.has_visitors:
            self.obstacle = Obstacle("brought offloaded weights to the device", None)

    def live_tensor(self, value: ValueRecord) -> Tensor:
        """What the model holds under this name now. `model.double()` replaces its buffers."""
        path, _, name = (value.name or "").rpartition(".")
        owner = None if value in self.run.inputs else self.modules.get(path)
        held = None if owner is None else getattr(owner, name, None)
        return held if isinstance(held, Tensor) else self.externals[value.index]


def ambient_modes() -> Modes:
    """The grad mode, and the dtype of autocast for each type of device on which it is on."""
    states = map(autocast_state, _DEVICE_TYPES)
    return {GRAD: torch.is_grad_enabled(), **dict(filter(None, states))}
