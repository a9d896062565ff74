"""The Watch: a training run, followed from outside the loop."""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from tracelab.api.diff import check_limits
from tracelab.api.findings import Finding, raise_for
from tracelab.api.handles import Displayed
from tracelab.api.traces import Trace, trace_of
from tracelab.capture import self_test
from tracelab.capture.integrations.distributed import has_other_ranks
from tracelab.capture.integrations.wrappers import innermost
from tracelab.capture.patching.undo import ExitMethod, Undo
from tracelab.capture.session import Session
from tracelab.capture.tracebacks import hide_own_frames
from tracelab.checks.trends.findings import without_graph
from tracelab.compat.ipython import ipython_shell
from tracelab.compat.python import caller_of_with
from tracelab.differ.watches import Parting, compare_watches
from tracelab.display.text import watch as watch_text
from tracelab.display.text.encoding import for_stdout
from tracelab.facts.loop.history import History
from tracelab.records import Run
from tracelab.source.names import variable_name
from tracelab.watcher import hooks
from tracelab.watcher.log import WatchLog
from tracelab.watcher.loop import Loop
from tracelab.watcher.monitor import Monitor

if TYPE_CHECKING:
    from tracelab.display.views import View
    from tracelab.storage.members import Members
    from tracelab.storage.schema.watch import WatchDiffView


class WatchDiff:
    """Where two watched runs part. Get one from `w.diff(other)`."""

    def __init__(self, parting: Parting) -> None:
        self._offset = parting.offset
        self.step: int | None = parting.step
        """The first step that differs, as `w` counts. None if no difference was found."""
        self.other_step: int | None = None if parting.step is None else parting.step - self._offset
        """The same step as `other` counts it. The two differ for a resumed run."""
        self.reason: str | None = parting.reason
        """One of "weights", "batch", "random state", "learning rate", "optimizer" and "clipping".

        Where no cause shows, it is the effect: "loss", "gradient", "update" or "round-off".
        """
        self.message: str = parting.message
        """The step and all causes that show there, in words."""
        self.notes: list[str] = parting.notes
        """How the runs were lined up, and what was not compared."""

    def _row(self) -> WatchDiffView:
        from tracelab.storage.schema.watch import WatchDiffView

        steps = self.step, self.other_step
        return WatchDiffView(*steps, self.reason, self.message, self._offset, self.notes)

    def __repr__(self) -> str:
        return for_stdout("\n".join([self.message, *self.notes]))


class Watch(Displayed):
    """A training run's history. Get one from `with tracelab.watch(model) as w:`, or from `load`."""

    def __init__(self, models: Mapping[str, nn.Module], history: History) -> None:
        self._models = models
        self._history = history
        self._log = WatchLog(history, _failed_trace)
        self._running: tuple[Loop, Monitor] | None = None
        self._undo = Undo()

    @property
    def steps(self) -> list[int]:
        """The steps that were sampled. Steps count from 0."""
        return list(self._history.steps)

    @property
    def losses(self) -> list[float | None]:
        """The loss at each of `steps`, as `Step.loss` counts it. None if it was no scalar."""
        return list(self._history.losses)

    @property
    def history(self) -> dict[str, dict[str, list[float | None]]]:
        """`history[path][metric]` has one number for each of `steps`.

        It has the innermost modules, and those with parameters of their own.
        The metrics are mean, std, zeros, grad_output, grad_input and update_ratio.
        """
        rows = self._history.series.items()
        return {
            path: {metric: list(numbers) for metric, numbers in row.items()} for path, row in rows
        }

    @property
    def findings(self) -> list[Finding]:
        """What is wrong, the most serious first. Each has the `step` where it began."""
        found = []
        for step, record, traced_step in self._history.findings:
            run = self._history.run_at(traced_step)
            owner = trace_of(run or Run())._owner
            found.append(Finding._from_step(owner, record if run else without_graph(record), step))
        return found

    @property
    def failure(self) -> Trace | None:
        """A full trace of the first step that was not finite, or that raised an exception.

        Where recorded ops cannot show it, as in compiled code, to read this runs that step's code.
        """
        if self._running:
            self._running[0].aside(self._log.run_failed_code)
        else:
            self._log.run_failed_code()
        return cast(Trace | None, self._log.failure)

    @property
    def failure_step(self) -> int | None:
        """The number of that step."""
        return self._history.failure_step

    @property
    def spikes(self) -> dict[int, Trace | None]:
        """By step, the largest spikes of the loss or of the gradient's norm.

        Each has a trace with its batch, or None if its ops cannot run alone, as in compiled code.
        """
        return {
            step: each.run and trace_of(each.run) for step, each in self._history.spikes.items()
        }

    def diff(
        self, other: Watch, *, rtol: float | None = None, offset: int | None = None
    ) -> WatchDiff:
        """The first step at which two watched runs part, and why.

        rtol: a relative difference up to this is none. By default every difference counts.
        offset: `other`'s step 0 is this step of this run. By default a resumed run is found by
        its weights, and may be either of the two.

        Raises TypeError for what is no Watch, and ValueError if no step can be compared.
        """
        if not isinstance(other, Watch):
            raise TypeError(
                f"A watch can be compared with another watch, not with a {type(other).__name__}."
            )
        check_limits(rtol, None)
        offset = None if offset is None else operator.index(offset)
        return WatchDiff(compare_watches(self._history, other._history, rtol or 0, offset))

    def check(self, ignore: str | Iterable[str] = ()) -> None:
        """Raise AssertionError if there is an error or a warning. For use in tests."""
        __tracebackhide__ = True
        raise_for(self.findings, ignore)

    def __getitem__(self, step: int) -> Trace:
        """The trace of a spike, or that of a sampled step, which has statistics but no tensors.

        Raises KeyError for a step that has kept no trace.
        """
        runs = self._history.graphs | self._history.spike_runs()
        if step not in runs:
            raise KeyError(f"Step {step} has no trace. These have: {sorted(runs)}.")
        return trace_of(runs[step])

    __iter__ = None

    def save(self, path: str | os.PathLike[str]) -> Path:
        """Write the history, findings, graphs, spikes and failure to one file, for `tracelab.load`.

        Raises OSError if it cannot be written.
        """
        from tracelab.storage import archive, history

        history.save(target := archive.expand(path), self._history)
        return target

    @classmethod
    def _load(cls, manifest: Any, members: Members) -> Watch:
        from tracelab.storage.history import decode

        loaded = cls({}, history := decode(manifest, members))
        loaded._log.failure = history.failure and Trace._load(history.failure)
        return loaded

    def __enter__(self) -> Watch:
        if not self._models:
            raise RuntimeError("A Watch runs once. Start another with tracelab.watch(model).")
        self_test.doubt()
        monitor, self._models = Monitor(self._models, self._log), {}
        if getattr(ipython_shell(), "kernel", None):
            self._ipython_display_()
        elif (marimo := sys.modules.get("marimo")) and marimo.running_in_notebook():
            marimo.output.append(self)
        try:
            loop = hooks.attach(monitor, caller_of_with(sys._getframe(1)), self._undo)
            self._running = loop, monitor
        except BaseException:
            self._undo.run()
            raise
        return self

    @ExitMethod
    def __exit__(self, kind: object = None, error: BaseException | None = None, *_: object) -> None:
        if self._running is None:
            return
        (loop, monitor), self._running = self._running, None
        self._undo.after(partial(loop.finish, monitor, error))
        with loop:
            if not has_other_ranks():  # The code might wait for ranks that are elsewhere by now.
                loop.aside(self._log.run_failed_code)
            self._log.renew(monitor.model_state(), is_important=True)
        if error is not None:
            hide_own_frames(error)
        elif not self._history.step_count and not loop.is_broken:
            warnings.warn(
                "The watch saw no training step. Watch the model that the loop trains, "
                "on the thread that trains it.",
                stacklevel=2,
            )

    def __repr__(self) -> str:
        return for_stdout(f"<Watch: {watch_text.headline(self._history)}>")

    def __str__(self) -> str:
        return for_stdout(watch_text.report(self._history))

    def _view(self) -> View:
        from tracelab.display.views import WatchView

        return WatchView(self._history, trace_of)

    def _follow(self, redraw: Callable[[bool], object]) -> None:
        from tracelab.display.views import throttled

        self._log.observers.append(throttled(redraw))


def _failed_trace(session: Session, error: BaseException | None) -> Trace:
    trace = Trace(session.run, session)
    trace.error, trace.output = error, session.probe and session.probe.result
    return trace


def watch(
    model: nn.Module | Sequence[nn.Module] | Mapping[str, nn.Module], every: int = 50
) -> Watch:
    """`with tracelab.watch(model) as w:` goes around a training loop, and says what is wrong.

    model: the model that the loop trains, or several in a list or a dict.
    every: trace and check one step in so many. The loss and the gradients are read at every step.

    Raises TypeError for what is no module, and ValueError unless `every` is 1 or more.
    """
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise ValueError(f"every must be a whole number of steps, 1 or more, not {every!r}.")
    return Watch(_named(model, sys._getframe(1)), History(every))


def _named(given: Any, caller: FrameType) -> dict[str, nn.Module]:
    """Each model by its key in a dict, or else by the variable that holds it."""
    models = list(given.values()) if isinstance(given, Mapping) else given
    models = list(models) if isinstance(models, list | tuple) else [models]
    for each in models or [given]:
        if not isinstance(each, nn.Module):
            held = getattr(each, "__dict__", {})
            parts = [name for name, item in held.items() if isinstance(item, nn.Module)]
            hint = f" Try its .{parts[0]}." if parts else ""
            raise TypeError(
                "watch needs the nn.Module that the loop trains, or a list of them, "
                f"not {'a' if models else 'an empty'} {type(each).__name__}.{hint}"
            )
    keys = list(given) if isinstance(given, Mapping) else [None] * len(models)
    named: dict[str, nn.Module] = {}
    for key, model in zip(keys, models, strict=True):
        name = str(key or variable_name(model, [caller], (0,)) or type(model).__name__.lower())
        named[f"{name}#{len(named) + 1}" if name in named else name] = innermost(model)
    return named
