"""Records each step of an optimizer, through the hooks that torch runs around every one."""

from __future__ import annotations

import gc
import sys
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from tracelab.capture.forward.recorder import Recorder, listening, running_recorder
from tracelab.capture.patching import hub
from tracelab.capture.training.events import Label
from tracelab.compat import engine
from tracelab.compat import torch_internals as internals
from tracelab.records import (
    Args,
    EventKind,
    EventRecord,
    GradientState,
    Kwargs,
    ParameterUpdate,
    Stack,
    StateEntry,
    UpdateRecord,
)
from tracelab.tensors.changes import Baseline, changes_since
from tracelab.tensors.layouts import blocks_of
from tracelab.tensors.nesting import tensors_in
from tracelab.tensors.stats import has_nonzero

SKIPPED = "skipped, since a gradient is not finite"
_MEMBERS = ("params", "param_names")  # The keys of a group that are no settings.
_STATE = Label("buffer", "optimizer state")


class _Watched(NamedTuple):
    """A parameter as an update found it."""

    record: ParameterUpdate
    baseline: Baseline


@dataclass(eq=False)
class _RunningUpdate:
    """A step of an optimizer, from its first hook to its second."""

    optimizer: Optimizer
    frame: FrameType  # That of torch's wrapper, which calls both hooks.
    parameters: list[_Watched] = field(default_factory=list)
    # The optimizer's state as the step began: the place of a parameter, a name and what it held.
    state: list[tuple[int, str, float | Tensor]] = field(default_factory=list)
    has_run_closure: bool = False
    is_hiding_ops: bool = False


class Updates:
    """The optimizers of one recording, and the update that is running."""

    def __init__(self) -> None:
        self.optimizers: list[Optimizer] = []
        self.running: _RunningUpdate | None = None

    def number_of(self, optimizer: Optimizer) -> int:
        for number in reversed(range(len(self.optimizers))):
            if self.optimizers[number] is optimizer:
                return number
        self.optimizers.append(optimizer)
        return len(self.optimizers) - 1


_updates: weakref.WeakKeyDictionary[Recorder, Updates] = weakref.WeakKeyDictionary()


def updates_of(recorder: Recorder) -> Updates:
    return _updates.setdefault(recorder, Updates())


_origins: weakref.WeakKeyDictionary[Optimizer, Stack] = weakref.WeakKeyDictionary()


def note_origin(optimizer: Optimizer) -> None:
    """Call it while the optimizer is being made."""
    if recorder := listening():
        with recorder.writer:
            _origins[optimizer] = recorder.stacks.read(sys._getframe(1))


def forget(recorder: Recorder) -> None:
    """An update that raised has left its frame here, and that refers back to the recorder."""
    _updates.pop(recorder, None)


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def state_of(optimizer: Optimizer) -> list[Tensor]:
    return tensors_in(list(optimizer.state.values()))


def all_optimizers() -> list[Optimizer]:
    """Those that are alive, whether or not the trace has met them. It walks all objects."""
    found = gc.get_referrers(*hub.family(Optimizer))
    return [o for o in found if issubclass(type(o), Optimizer) and "param_groups" in vars(o)]


def learning_rates(optimizer: Optimizer) -> tuple[float, ...]:
    rates = (group.get("lr") for group in optimizer.param_groups)
    return tuple(float(rate) for rate in rates if rate is not None)


def rates_text(optimizer: Optimizer) -> str:
    rates = sorted(set(learning_rates(optimizer)))
    return "lr " + " to ".join(f"{r:.4g}" for r in rates[:1] + rates[1:][-1:]) if rates else ""


def plain_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those that are numbers, words or switches, as text. Equal numbers have equal texts."""

    def text(item: Any) -> str | None:
        if isinstance(item, bool | str | None):
            return repr(item)
        if isinstance(item, list | tuple):
            texts = list(map(text, item))
            return None if None in texts else f"({', '.join(map(str, texts))})"
        return None if (number := _as_number(item)) is None else f"{number:.12g}"

    texts = ((name, text(item)) for name, item in settings.items() if name not in _MEMBERS)
    return {str(name): each for name, each in texts if each is not None}


def group_settings(optimizer: Optimizer) -> list[dict[str, str]]:
    return list(map(plain_settings, optimizer.param_groups))


def _as_number(item: Any) -> float | None:
    """A tensor on an accelerator is not read, since that would wait for the device."""
    if type(item) is Tensor:
        is_number = item.is_cpu and not item.ndim and item.is_floating_point()
        return item.item() if is_number and not internals.is_wrapped(item) else None
    return float(item) if isinstance(item, float | Real) else None


def describe_parameter(recorder: Recorder, parameter: Tensor) -> ParameterUpdate:
    """A parameter as an update finds it."""
    entry, grad = recorder.tracker.current(parameter), parameter.grad
    state: GradientState = "none"
    if grad is not None:  # Without numbers, nothing says that a gradient is zero.
        state = "nonzero" if internals.has_no_numbers(grad) or has_nonzero(grad) else "zero"
    return ParameterUpdate(entry.value.original if entry else None, state, moved=False)


def _before_step(
    _: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs
) -> tuple[Args, Kwargs] | None:
    if (recorder := listening()) is None:
        if (paused := running_recorder()) and engine.graph_task() != -1:
            paused.writer.note_unseen_update()
        return None
    with recorder.writer, internals.no_torch_function():
        running = _RunningUpdate(optimizer, hub.caller())
        # An optimizer may hand the work to another, or to its base class. The outer one counts.
        if not _begin_event(recorder, running):
            return None
        updates_of(recorder).running = running
        _read_parameters(recorder, running)
        if not recorder.is_background:
            _read_state(running)
        _hand_over(recorder, running)
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(_run_closure, running, closure)}
        if len(args) == 2 and callable(args[1]):
            return (args[0], partial(_run_closure, running, args[1])), kwargs
    return None


def _begin_event(recorder: Recorder, running: _RunningUpdate) -> EventRecord | None:
    name, frame = f"{type(running.optimizer).__name__}.step", running.frame
    event = recorder.events.begin(EventKind.UPDATE, name, frame, recorder.stack_at(frame))
    if event is None:
        return None
    event.label, event.record.optimizer = _STATE, updates_of(recorder).number_of(running.optimizer)
    event.record.settings = group_settings(running.optimizer)
    return event.record


def _read_parameters(recorder: Recorder, running: _RunningUpdate) -> None:
    parameters = parameters_of(running.optimizer)
    running.parameters = [
        _Watched(describe_parameter(recorder, p), Baseline(p)) for p in parameters
    ]


def _read_state(running: _RunningUpdate) -> None:
    for at, parameter in enumerate(parameters_of(running.optimizer)):
        state = running.optimizer.state.get(parameter)
        for name, item in state.items() if isinstance(state, dict) else ():
            if (number := _as_number(item)) is not None or isinstance(item, Tensor):
                running.state.append((at, str(name), item if number is None else number))


def _describe_state(recorder: Recorder, running: _RunningUpdate) -> list[StateEntry]:
    """Only after the step does the trace know the tensors of the state."""
    entries = []
    for at, name, item in running.state:
        if isinstance(item, Tensor):
            entry = recorder.tracker.find(item)
            entries.append(StateEntry(at, name, None, entry.value.original if entry else None))
        else:
            entries.append(StateEntry(at, name, item, None))
    return entries


def _hand_over(recorder: Recorder, running: _RunningUpdate) -> None:
    """The optimizer's own work begins."""
    if event := recorder.events.open:
        event.start_clock()
    # Each of an optimizer's ops would cost a watch a scan of a tensor as large as the weights.
    if recorder.is_background:
        running.is_hiding_ops = True
        recorder.suspension.begin()


def _show_ops() -> Recorder | None:
    """Undoes `_hand_over`. Returns the recorder, if it listens."""
    recorder = running_recorder()
    running = recorder and updates_of(recorder).running
    if recorder and running and running.is_hiding_ops:
        running.is_hiding_ops = False
        recorder.suspension.end()
    return listening()


def _add_hidden_ops(recorder: Recorder, running: _RunningUpdate) -> None:
    """One op that writes to the weights stands for them all."""
    if recorder.is_background:
        stepped = [p for p in parameters_of(running.optimizer) if p.grad is not None]
        recorder.tracker.add_past_write("step", stepped, None)


def _measure_changes(recorder: Recorder, running: _RunningUpdate) -> None:
    """An optimizer in a C++ extension, such as apex's, moves the weights with no op at all."""
    changes = changes_since([each.baseline for each in running.parameters])
    unseen = []
    for (record, baseline), change in zip(running.parameters, changes, strict=True):
        record.moved, record.relative_change = change.moved, change.relative
        record.changed_share = change.share
        entry = recorder.tracker.current(baseline.parameter)
        if change.moved and entry and entry.value.original is record.value:
            if baseline.has_numbers:
                unseen.append(baseline.parameter)
            else:
                record.moved = False
    if unseen and not (recorder.is_background or recorder.writer.run.truncated):
        written = [*unseen, *state_of(running.optimizer)]
        recorder.tracker.add_past_write("unseen write", written, "unknown")


def _run_closure(
    running: _RunningUpdate, closure: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """A closure runs the model and its backward pass. Those are no part of the update."""
    __tracebackhide__ = True
    recorder = _show_ops()
    if recorder and (paused := recorder.events.open):
        paused.stop_clock()
        with recorder.writer, internals.no_torch_function():
            if running.has_run_closure:
                _add_hidden_ops(recorder, running)
            recorder.events.end()
            if paused.record.start == paused.record.end:
                recorder.writer.drop_newest_event()
    result = closure(*args, **kwargs)
    if recorder := listening():
        with recorder.writer, internals.no_torch_function():
            recorder.events.end()
            _begin_event(recorder, running)
            updates_of(recorder).running = running
            if not running.has_run_closure:  # Only now are there gradients.
                running.has_run_closure = True
                _read_parameters(recorder, running)
            _hand_over(recorder, running)
    return result


def _after_step(_: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    recorder = running_recorder()
    running = recorder and updates_of(recorder).running
    if not recorder or not running or running.frame is not hub.caller() or not _show_ops():
        return
    with recorder.writer, internals.no_torch_function():
        updates_of(recorder).running = None
        is_open = recorder.events.is_inside(running.frame)
        if timed := recorder.events.open:
            timed.stop_clock()
        event = recorder.writer.run.events[-1] if is_open else _begin_event(recorder, running)
        assert event is not None
        _add_hidden_ops(recorder, running)
        records = [each.record for each in running.parameters]
        _measure_changes(recorder, running)
        event.update = UpdateRecord(type(optimizer).__name__, learning_rates(optimizer), records)
        event.update.made_at = _origins.get(optimizer)
        event.update.state = None if recorder.is_background else _describe_state(recorder, running)
        states = (state for state in optimizer.state.values() if isinstance(state, dict))
        event.update.has_state = any(isinstance(v, Tensor) for s in states for v in s.values())
        blocks = {at: n for each in state_of(optimizer) for at, n in blocks_of(each).items()}
        event.update.state_bytes = sum(blocks.values())
        count = sum(record.gradient != "none" for record in records)
        facts = [f"{count} tensor{'s' * (count != 1)}", rates_text(optimizer)]
        event.summary = ", ".join(filter(None, facts))
        # A GradScaler leaves it to a fused optimizer to skip the step, and tells it so here.
        if getattr(optimizer, "found_inf", False):
            event.update.skipped, event.summary = True, SKIPPED
        recorder.events.end()


PATCHES = (*hub.BEFORE_UPDATE.to(_before_step), *hub.AFTER_UPDATE.to(_after_step))
