"""One run for each of many edits, with a number for each, and no recording."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from tracelab.capture.session import Session
from tracelab.ops import Kind, spec_of
from tracelab.records import FindingRecord, ValueRecord
from tracelab.rerun.edits import Edit
from tracelab.rerun.start import Rewinder
from tracelab.rerun.what_if import control_run, recorded

Metric = Callable[[Any], Any]


class Sweeper:
    """Measures a metric of edited runs. Call `baseline` first, and then `measure` for each edit."""

    def __init__(self, session: Session, metric: Metric) -> None:
        self.metric, self.rewinder = metric, Rewinder(session)
        self.note: FindingRecord | None = None  # Set if the weights have changed since the trace.
        # Only a recording sees these ops, and sees none of the ops inside them.
        self._needs_recording = bool(self.rewinder.recipe.edits) or any(
            op.opaque or spec_of(op).kind is Kind.IMPORT for op in session.run.ops
        )

    def baseline(self) -> Tensor | None:
        """From the control run. None if the code raises without an edit, as it did in the trace."""
        __tracebackhide__ = True
        with control_run(self.rewinder, "stats") as control:
            self.note = control.note
            return None if control.error else self._number(control.result)

    def measure(self, value: ValueRecord, edit: Edit) -> Tensor:
        __tracebackhide__ = True
        rewinder, op = self.rewinder, self.rewinder.session.run.producer(value)
        if self._needs_recording or (op and (op.writes or spec_of(op).kind is Kind.FLAG)):
            with recorded(rewinder, [edit], "shapes") as done:
                if done.error:
                    raise done.error
                return self._number(done.result)
        with rewinder.prepared():
            editor, recipe = rewinder.editor([edit]), rewinder.recipe
            result = editor.call(recipe.function, *recipe.args, **recipe.kwargs)
            editor.require_all_made()
            return self._number(result)

    def _number(self, output: Any) -> Tensor:
        self.rewinder.keep_later_files()
        found = self.metric(output)
        if not isinstance(found, Tensor | int | float) or torch.as_tensor(found).numel() != 1:
            shape = getattr(found, "shape", None)
            what = f"a {type(found).__name__}" if shape is None else f"the shape {tuple(shape)}"
            raise TypeError(f"metric must give one number for the run's output, not {what}.")
        return torch.as_tensor(found).detach().cpu().reshape(()).clone()


def along(edit: Edit, dim: int, index: int) -> Edit:
    """The edit, for one slice. The rest of the tensor stays as it is."""

    def sliced(tensor: Tensor) -> Tensor:
        edited = edit.apply(tensor).select(dim, index)
        return tensor.select_scatter(edited, dim, index)

    return replace(edit, replacement=sliced)


def sizes_along(values: Sequence[ValueRecord], dim: int) -> list[int]:
    for value in values:
        if not -len(value.shape) <= dim < len(value.shape):
            raise ValueError(f"A value of the shape {tuple(value.shape)} has no dim {dim}.")
    return [value.shape[dim] or 0 for value in values]
