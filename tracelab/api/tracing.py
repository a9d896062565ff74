"""The functions that start a trace, or fetch one."""

from __future__ import annotations

import inspect
import os
import sys
import warnings
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from types import FrameType, TracebackType
from typing import Any

from torch import Tensor, nn

from tracelab.api.breaking import Breaker, BreakOn
from tracelab.api.traces import Trace
from tracelab.capture import self_test
from tracelab.capture.options import Options
from tracelab.capture.patching.undo import ExitMethod, Undo
from tracelab.capture.repeat.recipe import Recipe, WithBlock
from tracelab.capture.repeat.symbols import plain
from tracelab.capture.session import Session
from tracelab.capture.state.keeper import StateChanges
from tracelab.capture.tracebacks import hide_own_frames
from tracelab.checks.experiments.runner import diagnose as run_experiments
from tracelab.checks.experiments.runner import is_quick
from tracelab.compat.python import locals_of
from tracelab.compat.torch_internals import unobserved
from tracelab.config import suggest
from tracelab.facts.axes.labels import labelled_axis
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import count_text
from tracelab.facts.endings import INTERRUPTS
from tracelab.facts.numbers import dense
from tracelab.facts.words import misfit, token_inputs, token_words
from tracelab.source.names import closure_of
from tracelab.source.ranges import is_decorating

Keep = str | list[str] | tuple[str, ...]
_newest: Trace | None = None


class Recording:
    """What `record` returns. It makes one Trace, and runs what the options ask for at its end."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._trace: Trace | None = None
        self._undo = Undo()

    def __enter__(self) -> Trace:
        frame = sys._getframe(1)
        trace = self._begin(
            "with tracelab.record()", frame.f_back, None, [locals_of(frame), frame.f_globals]
        )
        try:
            self._session.block = WithBlock(frame)
            self._session.start()
        except BaseException:
            self._undo.run()
            raise
        return trace

    @ExitMethod
    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._undo.after(partial(self._end, None, error))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError("record is not a decorator. Write: with tracelab.record() as t: ...")

    def _begin(
        self,
        title: str,
        stop: FrameType | None,
        caller: FrameType | None,
        namespaces: list[Mapping[str, Any]],
    ) -> Trace:
        global _newest
        doubt = self_test.doubt()
        self._session = Session(title, self._options, stop, caller, namespaces, self._undo)
        if doubt:
            self._session.writer.add_note(doubt)
        # This frees the trace before, whose memory the new one can then use.
        self._trace = _newest = Trace(self._session.run, self._session)
        if condition := self._options.break_on:
            self._session.recorder.op_observers.append(Breaker(self._trace._owner, condition))
        return self._trace

    def _run(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        recipe: Recipe | None = None,
    ) -> Any:
        """`recipe` says how to run the code again, if that takes more than the same call."""
        __tracebackhide__ = True
        self._keep(recipe or Recipe(function, args, kwargs))
        try:
            result = self._session.call(function, args, kwargs)
        except BaseException as error:
            self._end(None, error)
            raise
        self._end(result, None)
        return result

    async def _await(
        self, function: Callable[..., Awaitable[Any]], args: tuple[Any, ...], recipe: Recipe
    ) -> None:
        """As `_run`. What other tasks of this thread compute in the meantime is recorded too."""
        __tracebackhide__ = True
        self._keep(recipe)
        try:
            try:
                self._session.start()
                result = await function(*args)
            finally:
                self._undo.run()
        except BaseException as error:
            self._end(None, error)
            raise
        self._end(result, None)

    def _keep(self, recipe: Recipe) -> None:
        with self._session.writer:
            self._session.recipe = replace(recipe, changes=StateChanges(recipe.roots()))

    def _end(self, result: Any, error: BaseException | None) -> None:
        trace, session, options = self._trace, self._session, self._options
        assert trace is not None
        self._trace = None
        del self._session
        trace.output, trace.error = plain(result) if options.symbolic else result, error
        breakers = [each for each in session.recorder.op_observers if isinstance(each, Breaker)]
        with session.writer:
            if session.recipe and session.recipe.changes:
                session.recipe.changes.end()
        session.end(result, error)
        if error is not None:
            hide_own_frames(error)
        # The steps before an interrupt are worth the experiments too.
        if error is None or (isinstance(error, INTERRUPTS) and session.run.gradients.passes):
            if options.diagnose or (options.diagnose is None and is_quick(session.run)):
                run_experiments(session.run, is_asked_for=bool(options.diagnose))
        if error is not None:
            return
        session.note_unmatched()
        for breaker in breakers if session.run.gradients.kind == "probe" else ():
            breaker.trial_ended()
        if options.labels:
            _check_labels(session)
        elif options.vocabulary:
            with session.writer:
                _use_vocabulary(session, trace._owner.dataflow())


@unobserved
def _use_vocabulary(session: Session, flow: Dataflow) -> None:
    """The tokens of a batch of one also name the positions of its sequence."""
    if why := misfit(flow):
        return session.writer.note("empty", why, "Give the tokenizer that made the batch.")
    inputs, rows = token_inputs(flow)
    if inputs and (ids := dense(inputs[0])) is not None and ids.squeeze().dim() == 1:
        word = token_words(flow.run, inputs, rows)[0]
        if word is not str:
            session.writer.set(labels=list(map(word, ids.flatten().tolist())))


def _check_labels(session: Session) -> None:
    """Only the finished run tells how long its sequence is. The trace is whole by now."""
    __tracebackhide__ = True
    axis, count = labelled_axis(session.run), len(session.run.labels)
    if axis.is_found:
        return
    if not axis.lengths:
        message = (
            "The labels are not shown. Nothing tells which axis of this run is a sequence, and no "
            f"single axis without a role has their length, {count}."
        )
        return session.writer.note("empty", message)
    raise ValueError(
        f"There {'is' if count == 1 else 'are'} {count_text(count, 'label')}, but the sequence has "
        f"length {' or '.join(map(str, axis.lengths[:4]))}. Give one label for each position, "
        "special tokens and padding too. The code has run, and tracelab.last() has its trace."
    )


def trace(
    fn: Callable[..., Any] | None = None,
    args: Tensor | Iterable[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = True,
    keep: Keep = "auto",
    metadata: Mapping[str, Any] | None = None,
    symbolic: bool = False,
    break_on: BreakOn | None = None,
    ignore: str | Iterable[str] = (),
    diagnose: bool = False,
    labels: Any = None,
    **unknown: Any,
) -> Trace:
    """Run `fn(*args, **kwargs)` once, and return its Trace.

    args: one tensor, or any iterable of arguments.
    backward: run a trial backward pass, if the code runs none of its own.
    keep: "shapes", "stats", "auto" (tensors up to the memory budget), "all", or a list of globs
        for module paths.
    metadata: notes to show and to save with the trace.
    symbolic: trace sizes and `.item()` too, so that `to_fx` follows them.
    break_on: enter the debugger at "nan", at a module path glob, or at a predicate on an Op.
    ignore: kinds of finding to leave out.
    diagnose: also run the experiments: what does a prediction depend on, and does a cache agree?
    labels: a name for each position of a sequence, such as its tokens, for the viewer's axes.
        Or a tokenizer, or a dict from numbers to words, for the tokens and classes of a loss.

    Raises TypeError or ValueError for a bad option, before any code runs, and RuntimeError inside
    another trace. An exception from `fn` goes on up, and `last()` then has the trace so far. It
    also has the trace after the ValueError for labels that are not as long as the sequence.
    """
    __tracebackhide__ = True
    caller = sys._getframe(1)
    title = _check_call(fn, args, kwargs, unknown, caller)
    assert fn is not None
    arguments = (args,) if isinstance(args, Tensor) else tuple(args)
    keywords = dict(kwargs or {})
    recording = record(
        bool(backward),
        keep,
        metadata,
        symbolic=symbolic,
        break_on=break_on,
        ignore=ignore,
        diagnose=diagnose,
        labels=labels,
    )
    namespaces = [closure_of(fn), getattr(fn, "__globals__", caller.f_globals)]
    result = recording._begin(title, sys._getframe(), caller, namespaces)
    try:
        recording._session.read_arguments(fn, arguments, keywords)
        recording._run(fn, arguments, keywords)
    except BaseException as error:
        hide_own_frames(error)
        raise
    return result


def _check_call(fn: Any, args: Any, kwargs: Any, unknown: dict[str, Any], caller: FrameType) -> str:
    """Refuse the usual mistakes, each with its fix. Returns a title for the trace."""
    for name in unknown:
        options = [p for p in inspect.signature(trace).parameters if p != "unknown"]
        raise TypeError(
            f"trace() has no option {name!r}.{suggest(name, options)} "
            f"To pass it to the traced function, write kwargs={{{name!r}: ...}}."
        )
    if fn is None or is_decorating(caller, fn):
        raise TypeError(
            "trace is not a decorator: it runs a function once. Write tracelab.trace(fn, args)."
        )
    if not callable(fn):
        raise TypeError(
            f"trace() needs a function or a module, not a {type(fn).__name__}. "
            "Write tracelab.trace(model, x), not tracelab.trace(model(x))."
        )
    if isinstance(args, Mapping):
        raise TypeError(
            "args is a dict. For keyword arguments write kwargs=...; "
            "to pass the dict as one argument, write args=(batch,)."
        )
    if isinstance(args, str | bytes) or not isinstance(args, Tensor | Iterable):
        raise TypeError(f"args must be one tensor or an iterable. Write args=({args!r:.30},).")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError("kwargs must be a dict. Pass several arguments as trace(fn, (a, b)).")
    name = type(fn).__name__
    return name if isinstance(fn, nn.Module) else getattr(fn, "__name__", name)


def record(
    backward: bool = True,
    keep: Keep = "auto",
    metadata: Mapping[str, Any] | None = None,
    *,
    symbolic: bool = False,
    break_on: BreakOn | None = None,
    ignore: str | Iterable[str] = (),
    diagnose: bool = False,
    labels: Any = None,
) -> Recording:
    """`with tracelab.record() as t:` traces a block. Options and errors are as for `trace`."""
    if callable(backward):
        raise TypeError("record is not a decorator. Write: with tracelab.record() as t: ...")
    return Recording(
        Options.parse(
            keep,
            metadata,
            ignore,
            labels,
            backward=backward,
            symbolic=symbolic,
            break_on=break_on,
            diagnose=bool(diagnose),
        )
    )


def last() -> Trace | None:
    """The newest Trace, also one that ended in an exception. None before the first."""
    return _newest


def clear() -> None:
    """Let go of every trace that tracelab itself holds. Those in your own variables stay.

    Outputs in a notebook stay too, as snapshots.
    """
    global _newest
    _newest = None
    for name in ("notebook", "marimo_cell"):
        if display := sys.modules.get(f"tracelab.display.{name}"):
            display.release_all()


def load(path: str | os.PathLike[str]) -> Any:
    """Open a saved Trace, Watch or Profile. No code in the file is ever run.

    Raises OSError if the file cannot be read, and ValueError if it is damaged or too new.
    """
    from tracelab.api.profiles import Profile
    from tracelab.api.watching import Watch
    from tracelab.storage import archive, file

    target = archive.expand(path)
    zipped, manifest = archive.open_archive(target)
    with archive.blaming(target), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if manifest["format"] == "tracelab-watch":
            return Watch._load(manifest, zipped)
        run = file.decode(manifest, zipped)
        return Profile(run) if run.profile else Trace._load(run)
