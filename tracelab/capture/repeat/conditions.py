"""The circumstances in which a trace ran. To run it again takes them, beside the ops."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.forward.operations import autocast_state
from tracelab.capture.forward.recorder import Recorder
from tracelab.capture.repeat.guard_log import Obstacle, TensorHook, TensorRead
from tracelab.capture.repeat.results import TreeSpec
from tracelab.compat import torch_internals as internals
from tracelab.ops import Tag, has_tag
from tracelab.records import Run, Stack, ValueRecord

GRAD = "grad"  # The key of the grad mode in `Modes`. The other keys are device types.
Modes = dict[str, Any]  # For a device type: the dtype of autocast, or None where it is off.
_DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")


class RunConditions:
    """The modes, live modules and outside tensors of a trace. `read` completes it at the end."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.modes = ambient_modes()
        self.is_inference = torch.is_inference_mode_enabled()
        self.template: TreeSpec[ValueRecord] | None = None  # Set if the code reached its end.
        self.modules: dict[str, nn.Module] = {}  # By path.
        self.externals: dict[int, Tensor] = {}  # The tensors from outside, by value.
        self.unexplained: set[int] = set()  # Those of them that nothing was seen to hold or make.
        self.reads: list[TensorRead] = []
        self.hooks: list[TensorHook] = []
        self.obstacle: Obstacle | None = None
        # The tensors that a module holds itself, unlike those that `functional_call` lends it.
        self._owned: set[ValueRecord] = set()
        self._checkpoint_calls: set[Any] = set()

    def read(self, recorder: Recorder) -> None:
        modules, guard_log = recorder.modules, recorder.operations.guard_log
        self.modules = {modules.records[key].path: each for key, each in modules.live.items()}
        self.externals = recorder.tracker.externals
        self.unexplained = recorder.origins.unexplained
        self._checkpoint_calls = recorder.stacks.checkpoint_calls
        self.reads, self.hooks = guard_log.reads, guard_log.hooks
        self.obstacle = guard_log.obstacle or guard_log.rewritten_array()
        if not self.obstacle and recorder.tracker.has_offloaded_weights:
            self.obstacle = Obstacle("brought offloaded weights to the device", None)
        inputs = set(self.run.inputs)
        for index, tensor in self.externals.items():
            value = self.run.values[index]
            held = None if value in inputs else self._held_as(value)
            if held is tensor:
                self._owned.add(value)
            elif held is not None and (entry := recorder.tracker.find(held)):
                self.obstacle = self.obstacle or self._reassignment(value, entry.value)

    def live_tensor(self, value: ValueRecord) -> Tensor:
        """What the model holds under this name now. `model.double()` replaces its buffers."""
        held = self._held_as(value) if value in self._owned else None
        return self.externals[value.index] if held is None else held

    def is_in_checkpoint(self, stack: Stack) -> bool:
        while stack and stack[:2] not in self._checkpoint_calls:
            stack = stack[2]
        return stack is not None

    def _held_as(self, value: ValueRecord) -> Tensor | None:
        path, _, name = (value.name or "").rpartition(".")
        if (owner := self.modules.get(path)) is None:
            return None
        # `getattr` could run a property or a parametrization.
        tables = (internals.own_parameters(owner), internals.own_buffers(owner), vars(owner))
        held = next((table[name] for table in tables if name in table), None)
        return held if isinstance(held, Tensor) else None

    def _reassignment(self, old: ValueRecord, new: ValueRecord) -> Obstacle | None:
        """A module now holds `new` in the place of `old`. Its next call would read that."""
        first = self.run.first_version(new)
        op = self.run.producer(first)
        if op is None and first.role != "input":
            return None
        if op and has_tag(op, Tag.KEEPS_NUMBERS, Tag.DETACHES) and list(op.inputs) == [old]:
            return None
        return Obstacle(f"assigned a new tensor to {old.name}", op and op.stack)


def ambient_modes() -> Modes:
    """The grad mode, and the dtype of autocast for each type of device on which it is on."""
    states = map(autocast_state, _DEVICE_TYPES)
    return {GRAD: torch.is_grad_enabled(), **dict(filter(None, states))}


@contextmanager
def entered(modes: Modes, caches_casts: bool = False) -> Iterator[None]:
    """Set these modes for a block. Those that it does not name stay as they are."""
    with ExitStack() as stack:
        for key, setting in modes.items():
            if key == GRAD:
                stack.enter_context(torch.set_grad_enabled(setting))
            elif setting or autocast_state(key):
                stack.enter_context(torch.autocast(key, setting, bool(setting), caches_casts))
        yield


def exactly(modes: Modes) -> Modes:
    """These modes, with autocast off for each other type of device on which it is on now."""
    return dict.fromkeys(ambient_modes()) | modes
