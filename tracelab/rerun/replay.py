"""`t(*args, **kwargs)`: runs the real code once, and stops it where it leaves the recorded path.

The result is what the code itself returns, so nothing that has changed since can make it stale.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NoReturn

from torch import Tensor, nn

from tracelab.capture.forward.recorder import Recorder, running_recorder
from tracelab.capture.observers import OpObserver
from tracelab.capture.options import Options
from tracelab.capture.repeat.recipe import Statements
from tracelab.capture.repeat.results import replace_tensors
from tracelab.capture.session import Session
from tracelab.capture.tracebacks import hide_own_frames
from tracelab.errors import ReplayError
from tracelab.facts.describe import op_text
from tracelab.ops import Kind, spec_of
from tracelab.records import Args, Kwargs, OpRecord, Run
from tracelab.rerun.edits import expression_of
from tracelab.rerun.fx import replay_inputs
from tracelab.rerun.guards import where
from tracelab.tensors.nesting import flatten

# These pick their kernels by the grad mode and by their inputs. That is no other path.
_CHOOSING = {
    k.__name__ for k in (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
}
_FROZEN = "t.to_fx() gives the recorded ops as a program."


def replay(session: Session, args: Args, kwargs: Kwargs) -> Any:
    __tracebackhide__ = True
    recipe = session.recipe
    if session.conditions.template is None:
        raise ReplayError("This trace cannot be replayed: its recording did not reach the end.")
    if recipe and recipe.edits:
        raise ReplayError(f"The code does not make this trace's edits by itself. {_FROZEN}")
    if recipe and not recipe.statements:
        return _follow(_PathCheck(session.run), partial(recipe.function, *args, **kwargs))
    statements = recipe.statements if recipe else session.block and session.block.statements()
    if not statements:
        raise ReplayError(f"This trace has no code that could run by itself any more. {_FROZEN}")
    path = _PathCheck(session.run, _inputs_of(session, args, kwargs))
    return _follow(path, partial(statements, _with_inputs(statements, path.inputs)))


def _follow(path: _PathCheck, code: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    session = None
    if (recorder := running_recorder()) is None or recorder.is_background:
        session = Session("", Options(False, "shapes", is_partial=True), sys._getframe(), None, [])
        recorder = session.recorder
    call = partial(path.follow, recorder, code)
    try:
        return session.record(call, (), {}) if session else call()
    except BaseException as error:
        hide_own_frames(error)
        raise


class _PathCheck(OpObserver):
    """The recorded ops, which `follow` expects in turn. Their shapes and arguments may differ."""

    def __init__(self, run: Run, inputs: dict[str, tuple[Tensor, Tensor]] | None = None) -> None:
        """Statements have `inputs`: by name, the tensor in the trace and the one in its place."""
        self.inputs = inputs or {}
        self._takes_last = inputs is not None
        self._run = run
        events = (event for event in run.events if not event.is_inferred)
        inside = {index for event in events for index in range(event.start, event.end)}
        self._expected = iter([op for op in run.ops if op.index not in inside and _counts(run, op)])
        self._error: ReplayError | None = None

    def follow(self, recorder: Recorder, code: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        self._recorder = recorder
        recorder.op_observers.append(self)
        try:
            result = code()
            recorder.writer.run_deferred()
        finally:
            recorder.op_observers.remove(self)
        if self._error:  # The code has caught it.
            raise self._error
        if (expected := next(self._expected, None)) and not recorder.writer.run.truncated:
            self._depart(expected, f"the code ended, where the trace has {expected.name}")
        self._check_inputs()
        return recorder.newest_result.result if result is None and self._takes_last else result

    def op_ended(self, op: OpRecord, frame: FrameType) -> None:
        __tracebackhide__ = True
        run = self._recorder.writer.run
        # An optimizer's first step differs from its second, and a loader's batches from each other.
        if self._error or self._recorder.events.open or not _counts(run, op):
            return
        expected = next(self._expected, None)
        if expected is None:
            self._depart(op, f"it runs {op.name}, where the trace has ended")
        is_same_place = expression_of(expected.stack) in (None, expression_of(op.stack))
        if op.qualified != expected.qualified or not is_same_place:
            now, then = op_text(run, op), op_text(self._run, expected)
            self._depart(op if op.stack else expected, f"it runs {now}, where the trace has {then}")

    def _check_inputs(self) -> None:
        used = set(map(id, self._recorder.tracker.externals.values()))
        given = {id(new) for _, new in self.inputs.values()}
        for name, (old, new) in self.inputs.items():
            if id(new) not in used or id(old) in used - given:
                raise ReplayError(
                    f"The code does not take {name} from a variable that could hold another "
                    f"tensor in its place. {_FROZEN}"
                )

    def _depart(self, op: OpRecord, reason: str) -> NoReturn:
        __tracebackhide__ = True
        place = where(op.stack)
        self._error = ReplayError(f"The code leaves the recorded path at {place}: {reason}.")
        raise self._error


def _counts(run: Run, op: OpRecord) -> bool:
    """Whether an op is a part of the path that must repeat. One that only reads a number is not."""
    if op.func is None or op.error or op.opaque == "inlined" or not op.qualified:
        return False
    if op.call is not None and op.stack == run.calls[op.call].stack:
        if any(call.module.type in _CHOOSING for call in run.enclosing(op.call)):
            return False
    return spec_of(op).kind is not Kind.EXTRACT


def _inputs_of(session: Session, args: Args, kwargs: Kwargs) -> dict[str, tuple[Tensor, Tensor]]:
    """Statements have no signature, so they take their inputs in order or by their names."""
    values, names = replay_inputs(session.conditions)
    tensors: list[Tensor] = []
    given: list[str] = []
    nesting = [flatten(item, "", tensors, []) for item in args]
    count = len(tensors)
    nesting += [flatten(item, name, tensors, given) for name, item in kwargs.items()]
    if count > len(names) or sorted(given) != sorted(names[count:]) or None in nesting:
        raise ReplayError(f"This trace takes the tensors ({', '.join(names)}), and nothing else.")
    tensors[count:] = [tensors[count + given.index(name)] for name in names[count:]]
    olds = (session.conditions.externals[value.index] for value in values)
    labels = (
        f"{name} (input {at})" if names.count(name) > 1 else name for at, name in enumerate(names)
    )
    return dict(zip(labels, zip(olds, tensors, strict=True), strict=True))


def _with_inputs(
    statements: Statements, inputs: dict[str, tuple[Tensor, Tensor]]
) -> dict[str, Any]:
    """The variables as they are now, but those that held an input hold the new one in its place."""
    new_for = {id(old): new for old, new in inputs.values()}
    shared = {n: statements.namespace[n] for n in statements.shared if n in statements.namespace}
    variables = statements.variables_now()
    for name, held in (shared | statements.variables).items():
        changed = replace_tensors(held, lambda old: new_for.get(id(old)))
        if changed is not held or id(held) in new_for:
            variables[name] = changed
    return variables
