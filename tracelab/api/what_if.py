"""Checks the edits that users give, and holds the result of a sweep."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from tracelab.api.handles import Call, Op, Value
from tracelab.capture.session import Session
from tracelab.differ.alignment import partners
from tracelab.display import static_form
from tracelab.display.sweep_plot import SweepPlot
from tracelab.display.text.encoding import for_stdout
from tracelab.facts.axes.labels import labelled_axis
from tracelab.facts.describe import absence_of, count_text, short_name
from tracelab.records import FindingRecord, Run, ValueRecord, source_of
from tracelab.rerun.edits import Addresses, Edit, Replacement
from tracelab.rerun.sweep import Sweeper, along, sizes_along


class Sweep:
    """The metric of each edited run. Get one from `t.sweep`. In a notebook it shows as a plot."""

    def __init__(self, values: Tensor, baseline: float, is_complete: bool, plot: SweepPlot) -> None:
        self.values: Tensor = values
        """One for each value, or with `dim` a row for each. It is NaN where no run was made."""
        self.baseline: float = baseline
        """The metric with no edit."""
        self.is_complete: bool = is_complete
        """False if you interrupted it."""
        self._plot = plot

    def __repr__(self) -> str:
        return for_stdout(f"<Sweep {self._plot.title}>")

    def __str__(self) -> str:
        return for_stdout(self._plot.text())

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        return {"text/html": static_form.of_sweep(self._plot), "text/plain": str(self)}


def edits_of(session: Session, given: Any) -> list[Edit]:
    if not isinstance(given, Mapping):
        raise TypeError(
            "rerun needs a dict from values to edits, as in {op.outputs[0]: torch.zeros_like}."
        )
    addresses = Addresses(session.conditions)
    return [_edit(addresses, key, _replacement(edit)) for key, edit in given.items()]


def sweep(
    session: Session,
    targets: Iterable[Any],
    edit: Any,
    metric: Callable[[Any], Any],
    dim: int | None,
) -> Sweep:
    __tracebackhide__ = True
    from tqdm.auto import tqdm

    if not callable(metric):
        raise TypeError("metric must be a function from the run's output to one number.")
    run, sweeper = session.run, Sweeper(session, metric)
    targets = [targets] if isinstance(targets, Value | Op | Call) else list(targets)
    values = [_target(run, each) for each in targets]
    if not values:
        raise ValueError("sweep needs at least one value to edit.")
    replacements = _replacements(run, values, edit)
    edits = list(map(partial(_edit, sweeper.rewinder.addresses), targets, replacements))
    sizes = [1] * len(values) if dim is None else sizes_along(values, dim)
    baseline = sweeper.baseline()
    dtype = baseline.dtype if baseline is not None and baseline.is_floating_point() else torch.float
    table = torch.full((len(values), max(sizes)), math.nan, dtype=dtype, device="cpu")
    cells, done = [(row, at) for row, size in enumerate(sizes) for at in range(size)], 0
    try:
        for row, at in tqdm(cells, "sweep", unit="run", delay=1, leave=False):
            one = edits[row] if dim is None else along(edits[row], dim, at)
            table[row, at], done = sweeper.measure(values[row], one), done + 1
    except KeyboardInterrupt:
        warnings.warn(f"The sweep was interrupted after {done} of {len(cells)} runs.", stacklevel=3)
    warn_of(sweeper.note)
    title = count_text(done, "run") + f" of {len(cells):,}, interrupted" * (done < len(cells))
    columns = None if dim is None else _labels_along(run, values, dim)
    level = math.nan if baseline is None else float(baseline)
    names = [short_name(run, value) for value in values]
    sources = [(op := run.producer(value)) and source_of(op.stack) for value in values]
    plot = SweepPlot(title, names, columns, table.tolist(), level, sources)
    return Sweep(table[:, 0] if dim is None else table, level, done == len(cells), plot)


def _labels_along(run: Run, values: list[ValueRecord], dim: int) -> list[str]:
    """The labels of a sweep's columns, if they are the same in every row."""
    first, *others = {labelled_axis(run).along(value)[dim] for value in values}
    return [run.labels[at] for at in first] if first and not others else []


def warn_of(note: FindingRecord | None) -> None:
    if note:
        warnings.warn(note.message, stacklevel=3)


def _edit(addresses: Addresses, target: Any, replacement: Replacement) -> Edit:
    if getattr(target, "__func__", None) is Op.attention:
        _target(addresses.run, op := target.__self__)
        return addresses.edit_of_weights(op._record, replacement)
    value = _target(addresses.run, target)
    if isinstance(target, Call):
        return addresses.edit_of_call(target._record, replacement)
    return addresses.edit(value, replacement)


def _target(run: Run, given: Any) -> ValueRecord:
    """An Op or a Call stands for its first output."""
    value = given.outputs[0] if isinstance(given, Op | Call) and given.outputs else given
    if not isinstance(value, Value):
        raise TypeError(
            f"A target must be a Value, such as t.ops[3].outputs[0], not {given!r:.60}."
        )
    if value._owner.run is not run:
        raise ValueError(f"{value!r} is of another trace. It can be an edit, but not a target.")
    return value._record


def _replacement(given: Any) -> Replacement:
    if isinstance(given, Value):
        return _patch(given._record)
    if not (callable(given) or isinstance(given, Tensor | Number)) or hasattr(given, "_run"):
        raise TypeError(
            f"An edit must be a function, a number, a tensor or a Value, not {given!r:.60}."
        )
    return given  # type: ignore[no-any-return]


def _replacements(run: Run, values: list[ValueRecord], given: Any) -> list[Replacement]:
    if isinstance(other := getattr(given, "_run", None), Run):
        return [_patch(each) for each in partners(run, other, values)]
    if not isinstance(given, list | tuple):
        return [_replacement(given)] * len(values)
    if len(given) != len(values):
        raise ValueError(f"There are {len(given)} edits for {count_text(len(values), 'value')}.")
    return [_replacement(each) for each in given]


def _patch(value: ValueRecord) -> Tensor:
    if (tensor := value.tensor) is None:
        raise ValueError(f"The Value to patch in has no tensor. {absence_of(value)}")
    return tensor  # type: ignore[no-any-return]
