"""Runs a trace's own code again with some edits, under a new recording."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from tracelab.capture.repeat.symbols import plain
from tracelab.capture.session import Session
from tracelab.capture.state.barrier import Refusal
from tracelab.config import JsonDict
from tracelab.facts.describe import listing
from tracelab.records import FindingRecord, ValueRecord
from tracelab.rerun.control import changed_weights, seen_ops
from tracelab.rerun.editor import CodeEditor
from tracelab.rerun.edits import Addresses, Edit
from tracelab.rerun.start import Rewinder, lasting_change

_CAUSED_BY_EDITS = {"dead", "vanishing", "constant-term"}
_IN_CHECKPOINT = (
    "An edit lies in a checkpointed block, which the backward pass would run again without it."
)


@dataclass
class Rerun:
    """One more recorded run of a trace's code."""

    session: Session
    result: Any
    error: Exception | None  # What the code raised.
    first_edit: int | None = None  # The index of its op.
    note: FindingRecord | None = None  # Set if the weights have changed since the trace.
    control: Rerun | None = None  # In that case, the same run with no edit.


def rerun(
    original: Session, edits: Sequence[Edit], differentiate: Callable[[], Any] | None = None
) -> Rerun:
    """With `differentiate`, gradients are on, and the probe starts from what that returns."""
    __tracebackhide__ = True
    rewinder = Rewinder(original)
    with control_run(rewinder, "stats" if edits else None) as done:
        note, control = done.note, None
    if edits:
        if note and not done.error:
            title = f"{original.run.title}, with the present weights"
            with recorded(rewinder, [], title=title) as control:
                pass
        with recorded(rewinder, edits, differentiate and "auto", differentiate) as done:
            done.note, done.control = note, control
    if done.error:
        raise done.error
    if note:
        done.session.writer.add_note(note)
    return done


@contextmanager
def control_run(rewinder: Rewinder, keep: str | None) -> Iterator[Rerun]:
    """A run with no new edit. Raises RuntimeError if more than the weights make it differ."""
    __tracebackhide__ = True
    with recorded(rewinder, [], keep) as control:
        if control.error and not rewinder.session.run.failures:
            error = control.error
            raise RuntimeError(
                f"A run with no edit raises {type(error).__name__}, and the trace did not. "
                "Something has changed since. Trace again."
            ) from error
        if weights := changed_weights(rewinder.session, control.session, control.result):
            control.note = FindingRecord(
                "rerun-differs",
                "warning",
                f"The weights have changed since the trace: {listing(weights)}.",
                "Compare with `edited.control`, and not with the old trace. Or trace again.",
                evidence="So the edit is compared with a new run that has no edit.",
            )
        yield control


@contextmanager
def recorded(
    rewinder: Rewinder,
    edits: Sequence[Edit],
    keep: str | None = None,
    differentiate: Callable[[], Any] | None = None,
    title: str | None = None,
) -> Iterator[Rerun]:
    """The block runs before the state is restored. With `keep`, the run gets no trial pass."""
    __tracebackhide__ = True
    original, old = rewinder.session, rewinder.session.run
    recipe = replace(rewinder.recipe, edits=(*rewinder.recipe.edits, *edits))
    title = title or (old.title if not edits or rewinder.recipe.edits else f"{old.title}, edited")
    options = replace(
        original.options,
        keep=keep or original.options.keep,
        metadata=JsonDict({key: item for key, item in old.metadata.items() if key != "time"}),
        ignore=old.ignore | _CAUSED_BY_EDITS if edits else old.ignore,
        is_partial=True,
    )
    # To leave inference mode also turns gradients on.
    with rewinder.prepared(), torch.inference_mode(False) if differentiate else nullcontext():
        session = Session(title, options, sys._getframe(), None, recipe.namespaces())
        session.recipe, session.probes_at_end, recorder = recipe, False, session.recorder
        session.caller_stack = recorder.stacks.scopes[0].stack = original.caller_stack
        recorder.editor = editor = rewinder.editor(edits)
        if not recipe.statements:
            session.read_arguments(recipe.function, recipe.args, recipe.kwargs)
        del recorder

        def call() -> Any:
            __tracebackhide__ = True
            result = editor.call(recipe.function, *recipe.args, **recipe.kwargs)
            return differentiate() if differentiate and not editor.waiting else result

        try:
            result = session.record(call, (), {})
        except Refusal:
            raise
        except Exception as error:
            yield Rerun(session, None, error)
            return
        if reason := lasting_change(session.run):
            raise Refusal(reason)
        editor.require_all_made()
        _add_gradients(session, editor, bool(differentiate) or (options.backward and not keep))
        result = rewinder.spared(plain(result) if options.symbolic else result)
        yield Rerun(session, result, None, min((editor.made_at[e] for e in edits), default=None))


def why_not_made(session: Session, edit: Edit) -> str | None:
    """What the trace already tells of why a rerun would refuse an edit."""
    conditions = session.conditions
    if any(conditions.externals.get(index) is edit.target for index in conditions.unexplained):
        return f"tracelab did not see where {edit.name} comes from. Edit an op that takes it."
    has_own_pass = any(each.position is not None for each in session.run.gradients.passes)
    if has_own_pass and conditions.is_in_checkpoint(edit.stack):
        return f"{_IN_CHECKPOINT} Trace the forward pass alone."
    return None


def _add_gradients(session: Session, editor: CodeEditor, wants_probe: bool) -> None:
    has_own_pass = bool(session.listener.context.positions)
    if editor.is_in_checkpoint and has_own_pass:
        raise RuntimeError(f"{_IN_CHECKPOINT} Trace the forward pass alone.")
    if editor.is_in_checkpoint and session.probe:
        session.probe.obstacle = FindingRecord("probe", "note", _IN_CHECKPOINT)
    if wants_probe and session.probe and not has_own_pass:
        session.probe.run()
        session.store.drop_unwanted()
        session.store.leave_devices()


def attribute(session: Session, value: ValueRecord, index: Sequence[int]) -> dict[int, float]:
    """By the index of a value. It takes a rerun, so the trace's own gradients stay as they are."""
    caught: list[Tensor] = []
    edit = Addresses(session.conditions).edit(value, caught.append)
    done = rerun(session, [edit], lambda: caught[0][tuple(index)])
    if done.note:
        raise ValueError("The weights have changed since the trace. Trace again.")
    again = done.session.run
    if not again.gradients.passes:
        raise ValueError(
            "That element has no gradient. It must depend on something that requires grad."
        )
    pairs = list(zip(session.run.inputs, again.inputs, strict=False))
    repeated = (op for op in seen_ops(again) if op.index != done.first_edit)
    for old, new in zip(seen_ops(session.run), repeated, strict=False):
        if old.name == new.name:
            pairs += zip(old.outputs, new.outputs, strict=False)
    scores = {}
    for old_value, new_value in pairs:
        grad = again.grad(new_value, again.gradients.passes[-1])
        activation, slope = new_value.tensor, grad and grad.tensor
        if activation is not None and slope is not None and activation.layout == torch.strided:
            # A masked score is -inf, and has a gradient of 0.
            products = (activation.cpu() * slope.cpu()).masked_fill(slope.cpu() == 0, 0)
            scores[old_value.index] = float(products.real.sum(dtype=torch.float64))
    return scores
