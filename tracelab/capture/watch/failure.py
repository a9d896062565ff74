"""Runs the step on the tape again under a trace, and leaves the training as it was."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.integrations.wrappers import is_sharded
from tracelab.capture.isolation import Isolation
from tracelab.capture.observers import Args, Kwargs
from tracelab.capture.session import Session
from tracelab.capture.source.ranges import LiveCode
from tracelab.capture.tracebacks import failure_in
from tracelab.capture.undo import Undo
from tracelab.capture.watch.tape import Entry, Place, ancestors, results_of
from tracelab.compat import torch_internals as internals
from tracelab.ops import Kind
from tracelab.records import Run
from tracelab.tensors.nesting import tensors_in
from tracelab.tensors.snapshots import non_finite


class _ReachedBackward(BaseException):
    """Ends a call that holds a whole step. No handler of the user's may catch it."""


def trace_again(
    title: str, models: Sequence[nn.Module], ends: Sequence[Place], error: BaseException | None
) -> Session | None:
    """A trace of all that leads to `ends`. `error` is what the step raised, if it did.

    None where the forward pass would wait for other ranks.
    """
    modules = (module for model in models for module in model.modules())
    if not ends or any(is_sharded(m) or isinstance(m, nn.SyncBatchNorm) for m in modules):
        return None
    frame, undo = sys._getframe(), Undo()
    session = Session(Run(title), "auto", frame, frame, [])
    undo.after(partial(_record, session, models, ends, undo))
    run = session.run
    if error is None:
        run.losses = [value for value in run.outputs if value.numel == 1][: len(ends)]
    if error is not None and not run.failures:
        session.writer.add_failure(failure_in(error))
    if not run.failures and not non_finite([*run.outputs, *run.gradients.newest.values()]):
        message = "Run again, the step was finite: it depends on state outside the model."
        session.writer.note("unseen", message)
    return session


def _record(
    session: Session, models: Sequence[nn.Module], ends: Sequence[Place], undo: Undo
) -> None:
    entries = ancestors(each for end in ends for each in (end.entry, end.written_by) if each)
    isolation, recorder = Isolation(models, undo), session.recorder
    with internals.no_torch_function():
        for state in filter(None, (entry.state for entry in entries)):
            for tensor, _ in state.tensors:
                isolation.before_write(tensor)
    recorder.origins.is_quiet = True
    recorder.tracker.before_outside_write = isolation.before_write
    recorder.handlers[Kind.BACKWARD] = _stop_at_backward
    del recorder
    with suppress(Exception), torch.enable_grad():  # The trace holds the error.
        session.record(_Replay(session).run, (entries, ends), {}, probe=True)


def _stop_at_backward(recorder: Any, info: Any, func: Any, args: Args, kwargs: Kwargs) -> None:
    raise _ReachedBackward(tensors_in(args[0]))


class _Replay:
    """Runs entries, and keeps their results for the later ones."""

    def __init__(self, session: Session) -> None:
        self._top = session.recorder.stacks.scopes[0]
        self._results: dict[Entry, list[Tensor]] = {}
        self._leaves: dict[int, Tensor] = {}

    def run(self, entries: list[Entry], ends: Sequence[Place]) -> Any:
        try:
            for entry in entries:
                self._run_entry(entry)
        except _ReachedBackward as reached:
            found = reached.args[0]
        else:
            with internals.no_torch_function():
                found = [tensor for end in ends for tensor in self._candidates(end)]
        return found[0] if len(found) == 1 else found

    def _run_entry(self, entry: Entry) -> None:
        with internals.no_torch_function():
            args, kwargs = entry.arguments([self._tensor(source) for source in entry.sources])
            if entry.state:
                entry.state.restore()
        code, namespace, offset = entry.position
        self._top.stack = (LiveCode(code, namespace), offset, None)
        with ExitStack() as stack:
            for kind in filter(torch.amp.is_autocast_available, {"cpu", *entry.autocast}):
                dtype = entry.autocast.get(kind)
                stack.enter_context(torch.autocast(kind, dtype, bool(dtype), cache_enabled=False))
            self._results[entry] = results_of(entry.func, args, kwargs)

    def _tensor(self, source: Place | Tensor) -> Tensor:
        if isinstance(source, Place):
            return self._candidates(source)[0]
        if source.is_leaf:
            return source
        return self._leaves.setdefault(id(source), source.detach().requires_grad_())

    def _candidates(self, place: Place) -> list[Tensor]:
        results, wanted = self._results[place.entry], place.likeness
        if place.number is not None:
            return [results[place.number]]
        if wanted is None:
            return results
        alike = [
            each for each in results if (each.shape, each.dtype) == (wanted.shape, wanted.dtype)
        ]
        distance = partial(_distance, wanted)
        return [min(alike, key=distance)] if alike else [wanted.detach().requires_grad_()]


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first.nan_to_num(0, 0, 0) - second.detach().nan_to_num(0, 0, 0)).abs().sum())
