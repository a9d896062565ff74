"""Which instrument each run of the step gets. What is measured so far is always a whole profile."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import perf_counter
from types import FrameType
from typing import Any

import torch

from tracelab.capture.forward.recorder import is_traced_by_user
from tracelab.capture.options import Options
from tracelab.capture.patching import compiled, patches
from tracelab.capture.patching.undo import Undo
from tracelab.capture.session import Session
from tracelab.checks.costs.compilation import compile_findings
from tracelab.checks.runner import profile_findings
from tracelab.compat import engine
from tracelab.compat.dynamo_log import EarlierCode, compilations
from tracelab.compat.profiler import is_profiling
from tracelab.profiler.clock import StepClock
from tracelab.profiler.leaks import leaks_in
from tracelab.profiler.ledger import Ledger
from tracelab.profiler.peak import Levels, add_memory
from tracelab.profiler.timing import add_times
from tracelab.records import Args, Kwargs, Run
from tracelab.records.profile import CallCounts, ProfileRecord
from tracelab.tensors.nesting import tensors_in

_LEAK_STEPS = 3
_FEWEST_ROUNDS, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 7, 0.5
_OF_ESTIMATES = (
    "No allocator reports on these tensors, so the bytes are an estimate, without the workspaces "
    "of kernels. In place of meta or fake tensors, a real device also picks other kernels."
)
USUAL_RUNS = 3 + 2 * _FEWEST_ROUNDS + _LEAK_STEPS


def refuse_if_observed() -> None:
    if is_profiling():
        raise RuntimeError(
            "Another profiler is running, and a second would empty it. Profile outside that one."
        )
    if is_traced_by_user():
        raise RuntimeError("A trace is running, and would distort the figures. Profile outside it.")


class Schedule:
    """`turns` yields once for each run of the step. Close it to stop early, and then ask `result`.

    `step` is only searched for tensors. `stop` is the frame above the step's code.
    """

    def __init__(
        self, title: str, step: object, stop: FrameType | None, ignore: frozenset[str]
    ) -> None:
        self._step, self._stop, self._run = step, stop, Run(title, ignore=ignore)
        self._first_nodes: list[int] = []
        self._levels: Levels | None = None
        self._calls: list[CallCounts] = []
        self._plain: list[StepClock] = []
        self._clocked: list[StepClock] = []
        self._compilations: list[Any] = []
        self.runs, self.is_complete = 0, False

    @property
    def has_figures(self) -> bool:
        return self._levels is not None

    def turns(self, report: Callable[[int], object]) -> Generator[None, None, None]:
        """`report` gets the number of new runs, at times when no instrument would see its work."""
        refuse_if_observed()
        with compilations() as self._compilations, ExitStack() as stack:
            compiled.listen(earlier := EarlierCode(self._compilations))
            stack.callback(compiled.forget, earlier)
            for stage in self._stages():
                before = self.runs
                yield from stage
                if self.runs > before:
                    report(self.runs - before)
        self.is_complete = True

    def result(self) -> Run:
        profile, run = ProfileRecord(self.runs, calls=list(self._calls)), self._run
        if not self.is_complete:
            missing = "Leaks" if self._plain else "Times and leaks" if self._levels else "Its costs"
            ending = f"It ended after {self.runs} of about {USUAL_RUNS} runs."
            profile.remarks.append(f"{ending} {missing} were not measured.")
        if levels := self._levels:
            add_memory(profile, run, levels)
            if len(levels.ledger.step_starts) == _LEAK_STEPS:
                profile.leaks = list(leaks_in(run, levels, self._first_nodes))
        if self._plain:
            add_times(profile, run, self._plain, self._clocked)
        if profile.is_estimate:
            profile.remarks.append(_OF_ESTIMATES)
        run = replace(run, profile=profile)
        return replace(
            run, findings=profile_findings(run, compile_findings(self._compilations, run))
        )

    def _stages(self) -> Iterator[Iterator[None]]:
        """The most telling come first, for a script that ends early."""
        yield self._turn()  # The first run makes the optimizer's state, and compiles.
        yield self._memory(False, [None])
        if is_estimate := bool(self._levels and self._levels.ledger.needs_estimate):
            yield self._memory(True, [None])
        levels = self._levels
        assert levels is not None
        device, began = torch.device(levels.device), perf_counter()
        for turn in range(_MOST_ROUNDS):
            if device.type != "meta" and (
                turn < _FEWEST_ROUNDS or perf_counter() - began < _ENOUGH_SECONDS
            ):
                yield self._time(device)
            if turn == 0:
                yield self._trace()
        peak = levels.position(levels.peak).moment - levels.start
        yield self._memory(is_estimate, [*[None] * (_LEAK_STEPS - 1), peak])

    def _turn(self) -> Iterator[None]:
        self._first_nodes.append(engine.next_node_number())
        yield
        self.runs += 1

    def _memory(self, is_estimate: bool, looks: list[int | None]) -> Iterator[None]:
        ledger = Ledger(self._step, self._stop, is_estimate)
        if self._levels:  # The first census comes before any op, so it needs those seen so far.
            ledger.namespaces |= self._levels.ledger.namespaces
        with ledger.running():
            for look_at in looks:
                ledger.begin_step(look_at)
                yield from self._turn()
        self._levels = Levels(ledger)
        self._calls += ledger.calls

    def _time(self, device: torch.device) -> Iterator[None]:
        """Plain and clocked steps take turns, so that a drift in the machine hits both alike."""
        for clocks in (self._plain, self._clocked):
            clock = StepClock(device, sees_ops=clocks is self._clocked)
            with clock.running():
                yield from self._turn()
            clocks.append(clock)

    def _trace(self) -> Iterator[None]:
        with _TracedStep(self._run, self._stop).running() as run:
            yield from self._turn()
        self._run = run


class _TracedStep:
    """Records the graph of one step, with shapes only. Compiled code stays compiled."""

    def __init__(self, like: Run, stop: FrameType | None) -> None:
        options = Options(False, "shapes", ignore=like.ignore, is_partial=True, is_background=True)
        self._session, self._aside = Session(like.title, options, stop, None, []), Undo()

    @contextmanager
    def running(self) -> Iterator[Run]:
        session = self._session
        try:
            with Undo() as undo:
                undo.push(session.undo.run)
                undo.push(compiled.forget, self)
                undo.push(self._aside.run)
                session.start()
                compiled.listen(self)
                yield session.run
        finally:
            session.end(None, None)
            session.probe = None  # It would hold the step's graph.

    def begin_compiled(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        self._aside.push(self._session.pause_for_compiled(tensors_in([args, kwargs])))
        self._aside.push(patches.lift(self._session.recorder))

    def end_compiled(self) -> None:
        self._aside.run()
