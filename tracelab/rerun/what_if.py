"""Runs a trace's own code again with some edits, under a new recording."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch

from tracelab.analysis.describe import op_text
from tracelab.analysis.diff.structure import first_difference
from tracelab.capture.session import Session
from tracelab.capture.symbols import Symbols, plain
from tracelab.records import FindingRecord, Run, source_of
from tracelab.rerun.editors import RecordedEditor
from tracelab.rerun.edits import Addresses, Edit
from tracelab.rerun.start import Start, lasting_change, refuse_branch, spared

_IN_CHECKPOINT = (
    "An edit lies in a checkpointed block, which the backward pass would run again without it."
)


class NotReachedError(RuntimeError):
    """The code ended without the op that an edit was for."""


class Rerun(NamedTuple):
    session: Session
    result: Any
    first_edit: int | None  # The index of its op.
    difference: FindingRecord | None  # From the original, before the first edit.


def rerun(
    original: Session,
    edits: Sequence[Edit],
    keep: str | tuple[str, ...] | None = None,
    differentiate: Callable[[], Any] | None = None,
) -> Rerun:
    """With `differentiate`, gradients are on, and the probe starts from what that returns."""
    __tracebackhide__ = True
    start, old = Start(original), original.run
    recipe = replace(start.recipe, edits=(*start.recipe.edits, *edits))
    title = old.title if not edits or start.recipe.edits else f"{old.title}, edited"
    run = Run(title, ignore=old.ignore, labels=old.labels, metadata=dict(old.metadata))
    run.metadata.pop("time", None)
    if edits:
        run.ignore |= {"dead", "vanishing", "constant-term"}  # An edit may well cause these.
    with start.prepared() as isolation, torch.enable_grad() if differentiate else nullcontext():
        namespaces = [recipe.variables, *original.conditions.codes.values()]
        session = Session(run, keep or original.store.keep, sys._getframe(), None, namespaces)
        session.recipe, recorder = recipe, session.recorder
        session.caller_stack = recorder.stacks.scopes[0].stack = original.caller_stack
        recorder.origins.is_quiet = True
        recorder.tracker.before_outside_write = isolation.before_write
        recorder.editor = editor = RecordedEditor(
            recorder, Addresses(original.conditions), recipe.edits
        )
        if recipe.symbolic:
            Symbols().join(recorder)
        if not recipe.is_cell:
            session.read_arguments(recipe.function, recipe.args, recipe.kwargs)
        del recorder
        call = partial(_call, recipe.function, editor, differentiate)
        result = session.record(call, recipe.args, recipe.kwargs, probe=False)
        if reason := lasting_change(run):
            refuse_branch(reason)
        for edit in editor.progress.waiting:
            raise NotReachedError(
                f"The edit of {edit.name} was never reached. An earlier edit may have sent the "
                "code down another branch, or the code has changed since the trace."
            )
        _add_gradients(session, editor, bool(differentiate) or (recipe.backward and not keep))
        result = spared(plain(result) if recipe.symbolic else result, isolation)
    first = min((editor.made_at[edit] for edit in edits), default=None)
    if difference := None if differentiate else _difference(old, run, first):
        session.writer.add_note(difference)
    return Rerun(session, result, first, difference)


def _call(
    function: Any, editor: RecordedEditor, differentiate: Any, /, *args: Any, **kwargs: Any
) -> Any:
    __tracebackhide__ = True
    with editor.progress.raising_errors():
        result = function(*args, **kwargs)
    result = editor.progress.with_substitutes(result, partial(editor.apply, sys._getframe()))
    return differentiate() if differentiate and not editor.progress.waiting else result


def _add_gradients(session: Session, editor: RecordedEditor, wants_probe: bool) -> None:
    has_own_pass = bool(session.listener.context.positions)
    if editor.is_in_checkpoint and has_own_pass:
        raise RuntimeError(f"{_IN_CHECKPOINT} Trace the forward pass alone.")
    if editor.is_in_checkpoint and session.probe:
        session.probe.obstacle = FindingRecord("probe", "note", _IN_CHECKPOINT)
    if wants_probe and session.probe and not has_own_pass:
        session.probe.run()
        session.store.drop_unwanted()
        session.store.leave_devices()


def _difference(old: Run, new: Run, first_edit: int | None) -> FindingRecord | None:
    if (found := first_difference(old, new, first_edit)) is None:
        return None
    op = found.b or (new.ops[-1] if new.ops else None)
    where = f" at {op_text(new, op)}" if op else ""
    return FindingRecord(
        "rerun-differs",
        "warning",
        f"The rerun differs from the original before any edit{where}.",
        "Make caches and other state inside the traced code. After changing weights, trace again.",
        evidence=f"There {found.message}. So not all that follows is an effect of the edits.",
        op=op and op.index,
        source=op and source_of(op.stack),
    )
