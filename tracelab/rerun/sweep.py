"""One run for each of many edits, with a number for each, and no recording."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tracelab.capture.session import Session
from tracelab.capture.undo import Undo
from tracelab.records import FindingRecord, ValueRecord
from tracelab.rerun.editors import QuickEditor
from tracelab.rerun.edits import Addresses, Edit
from tracelab.rerun.start import Start
from tracelab.rerun.what_if import control_run, recorded

Metric = Callable[[Any], Any]


class Sweeper:
    """Call `baseline` first, and then `measure` for each edit."""

    def __init__(self, session: Session, metric: Metric) -> None:
        self.session, self.metric = session, metric
        self.start = Start(session)
        self.addresses = Addresses(session.conditions)
        self.note: FindingRecord | None = None  # Set if the weights have changed since the trace.
        self._need_recording: set[ValueRecord] = set()

    def baseline(self) -> Tensor | None:
        """From the control run. None if the code raises without an edit, as it did in the trace."""
        __tracebackhide__ = True
        with control_run(self.start, "stats") as control:
            self.note = control.note
            return None if control.error else self._number(control.result)

    def measure(self, value: ValueRecord, edit: Edit) -> Tensor:
        __tracebackhide__ = True
        op = self.session.run.producer(value)
        is_special = edit.is_in_place or (op and (op.writes or op.opaque))
        if not (self.start.recipe.edits or is_special or value in self._need_recording):
            if (found := self._quickly(value, edit)) is not None:
                return found
            self._need_recording.add(value)
        with recorded(self.start, [edit], "shapes") as done:  # Only a recording sees every op.
            if done.error:
                raise done.error
            return self._number(done.result)

    def _call(self, edit: Edit) -> Any:
        __tracebackhide__ = True
        recipe, undo, editor = self.start.recipe, Undo(), QuickEditor(self.addresses, [edit])
        editor.progress.substitute_all(self.start.stand_ins())
        return undo.after(partial(editor.call, recipe.function, recipe.args, recipe.kwargs, undo))

    def _number(self, output: Any) -> Tensor:
        found = self.metric(output)
        if not isinstance(found, Tensor | int | float) or torch.as_tensor(found).numel() != 1:
            what = (
                f"the shape {tuple(found.shape)}"
                if hasattr(found, "shape")
                else f"a {type(found).__name__}"
            )
            raise TypeError(f"metric must give one number for the run's output, not {what}.")
        return torch.as_tensor(found).detach().cpu().reshape(()).clone()

    def _quickly(self, value: ValueRecord, edit: Edit) -> Tensor | None:
        """None if the edit met another tensor than the trace has, or none."""
        __tracebackhide__ = True
        is_right = False

        def checked(tensor: Tensor) -> Tensor:
            nonlocal is_right
            is_right = _is_like(tensor, value)
            return edit.apply(tensor) if is_right else tensor

        with self.start.prepared():
            result = self._call(replace(edit, replacement=checked))
            return self._number(result) if is_right else None


def along(edit: Edit, dim: int, index: int) -> Edit:
    """The edit, for one slice. The rest of the tensor stays as it is."""

    def sliced(tensor: Tensor) -> Tensor:
        edited = edit.apply(tensor).select(dim, index)
        return tensor.select_scatter(edited, dim, index)

    return replace(edit, replacement=sliced)


def _is_like(tensor: Tensor, value: ValueRecord) -> bool:
    kept = value.tensor
    if tensor.shape != value.shape or kept is None or tensor.layout != torch.strided:
        return tuple(tensor.shape) == tuple(value.shape)
    kept = kept.to(tensor.device)
    return torch.equal(tensor, kept) or torch.allclose(tensor, kept, equal_nan=True)


def sizes_along(values: Sequence[ValueRecord], dim: int) -> list[int]:
    for value in values:
        if not -len(value.shape) <= dim < len(value.shape):
            raise ValueError(f"A value of the shape {tuple(value.shape)} has no dim {dim}.")
    return [value.shape[dim] or 0 for value in values]
