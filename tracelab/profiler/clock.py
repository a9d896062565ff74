"""Times one step: its phases alone, or each op and each node of its backward pass too."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import torch

from tracelab.capture.forward.stacks import is_hidden
from tracelab.capture.patching.undo import Undo
from tracelab.compat import engine
from tracelab.compat import torch_internals as internals
from tracelab.facts.graphs import reachable
from tracelab.profiler.moments import Moment, StepFollower
from tracelab.records import Args, Site
from tracelab.records.profile import Phase
from tracelab.source.texts import is_installed
from tracelab.tensors.devices import synchronize

_SAMPLE_SECONDS = 0.001


class StackSample(NamedTuple):
    """Where the step was at one time. It explains a long stretch without ops."""

    time: float
    site: Site
    line: int
    users_site: Site | None  # The innermost of the user's own code.
    phase: Phase  # By the stack alone.
    is_for_node: bool  # In a backward pass: it is a Function's backward, or a checkpoint.


class StepClock(StepFollower):
    """`times` has the start of each moment, and `turns` that of each node of a backward pass.

    On a device with timed events they are the device's, and the host waits only once, at the end.
    """

    def __init__(self, device: torch.device, sees_ops: bool) -> None:
        super().__init__(sees_ops)
        self.host_times: list[float] = []
        self.times: list[float] = []
        self.turns: list[tuple[int, int, float]] = []  # The node, the pass's moment, and the time.
        self.samples: list[StackSample] = []
        self.lead: list[Phase] = []  # For each moment before the model began: whose it is.
        self.own: set[int] = set()  # The moments in which only the clock worked.
        self.callers: dict[int, Site | None] = {}  # For a phase's moment: the user's call into it.
        self._around: set[Site | None] = set()  # The calls within which the step began.
        self._is_leading = sees_ops
        self._device = device
        self._tick: Any = perf_counter if device.type != "cuda" else partial(_event_on, device)

    @contextmanager
    def running(self) -> Iterator[None]:
        is_over = threading.Event()
        sampler = threading.Thread(target=self._sample, args=[is_over], daemon=True)
        self._wait()
        with self.following():
            try:
                if self._sees_ops:
                    self._around = set(map(self.site_at, _users_frames(sys._getframe())))
                    sampler.start()
                self.pause()
                yield
                if self._tick is perf_counter:
                    self._wait()
                self.pause()
            finally:
                is_over.set()
                if sampler.is_alive():
                    sampler.join()
        if self._tick is not perf_counter:
            self._wait()
            since: Any = self.times[0]
            self.times = [since.elapsed_time(each) / 1000 for each in self.times]
            self.turns = [(*rest, since.elapsed_time(each) / 1000) for *rest, each in self.turns]  # type: ignore[misc]
        if self._is_leading:  # With no module and no gradient, nothing tells where a model begins.
            self.lead.clear()

    def reach(self, moment: Moment, frame: FrameType | None, args: Args = ()) -> None:
        if self._is_leading:
            phase = _phase_by_stack(frame)
            if self.moments and moment.first_node > self.moments[0].first_node:
                del self.lead[-1:]  # That op has made the first autograd node.
                phase = "forward"
            self._is_leading = phase != "forward" and moment.name != "compiled"
            self.lead += [phase] * self._is_leading
        if moment.phase and self._sees_ops:
            caller = next(_users_frames(sys._getframe(1)), None)
            self.callers[len(self.moments)] = self.site_at(caller)
        self.moments.append(moment)
        self.host_times.append(perf_counter())
        self.times.append(self._tick())

    def before_backward(self, roots: list[Any], undo: Undo) -> None:
        """The time of adding to a `.grad` counts for the node before it."""
        if self._sees_ops:
            self.own.add(len(self.moments))
            self.pause()
            undo.push(self.pause)
            for node in reachable(filter(None, roots), engine.next_nodes):
                if type(node) is not engine.AccumulateGrad:
                    hook = partial(self._note_turn, engine.node_number(node), len(self.moments))
                    undo.push(node.register_prehook(hook).remove)
            self.own.add(len(self.moments) + 1)

    def _note_turn(self, node: int, moment: int, gradients: object) -> None:
        self.turns.append((node, moment, self._tick()))

    def _wait(self) -> None:
        if self._device.type != "cpu":
            synchronize(self._device)

    def _sample(self, is_over: threading.Event) -> None:
        """A sample is of the user's call into a library, unless that call runs the whole step.

        So in a trainer's `fit()` it is of the trainer's own line.
        """
        while not is_over.wait(_SAMPLE_SECONDS):
            if self._is_in_op:  # The frames would keep an op's arguments alive for no gain.
                continue
            now, frame = perf_counter(), sys._current_frames().get(self._thread)
            phase, users = _phase_by_stack(frame), next(_users_frames(frame), None)
            users_site = self.site_at(users)
            if users_site in self._around:
                while frame and is_hidden(frame):
                    frame = frame.f_back
            else:
                frame = users
            if frame and (site := self.site_at(frame)):
                self.samples.append(
                    StackSample(now, site, frame.f_lineno, users_site, phase, _is_for_node(frame))
                )
            del frame, users


def _users_frames(frame: FrameType | None) -> Iterator[FrameType]:
    """The innermost comes first."""
    while frame:
        if _is_the_users(frame):
            yield frame
        frame = frame.f_back


def _is_the_users(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return not (is_installed(file) or file.startswith("<frozen") or is_hidden(frame))


def _event_on(device: torch.device) -> Any:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    event.record(torch.cuda.current_stream(device))
    return event


def _is_for_node(frame: FrameType | None) -> bool:
    while frame and frame.f_globals.get("__name__") not in (
        "torch.autograd.function",
        "torch.utils.checkpoint",
    ):
        frame = frame.f_back
    return frame is not None


def _phase_by_stack(frame: FrameType | None) -> Phase:
    """Inside a module it is the model's work, and inside an iterator it is a loader's.

    An iterator counts if the user wrote it or draws from it, and not deep in a library.
    """
    while frame:
        code, caller = frame.f_code, frame.f_back
        if code is internals.MODULE_CALL_CODE:
            return "forward"
        is_generator = code.co_flags & inspect.CO_GENERATOR and not code.co_name.startswith("<")
        if (is_generator or code.co_name == "__next__") and any(
            map(_is_the_users, filter(None, (frame, caller)))
        ):
            return "loader"
        if code.co_name == "__getitem__" and _is_the_users(frame):
            return "loader"
        frame = caller
    return "other"
