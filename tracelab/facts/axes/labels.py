"""Which dimensions the user's `labels=` name: one sequence axis, and its slices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from tracelab.facts.axes import axes_of
from tracelab.facts.axes.contractions import contraction_of
from tracelab.facts.axes.positions import dims_after, offset_along
from tracelab.facts.cache import per_revision
from tracelab.facts.describe import is_float
from tracelab.facts.numbers import dense
from tracelab.ops import Tag, has_tag, is_op
from tracelab.ops.catalogue import index_parts
from tracelab.ops.patterns.pattern import dims_of, pattern_of
from tracelab.records import Dimension, OpRecord, Run, ValueRecord

# After these, a position along an axis can hold what was at another.
_MOVING = (
    "getitem",
    "narrow",
    "index_select",
    "gather",
    "take_along_dim",
    "flip",
    "roll",
    "pad",
    "sort",
)
AxisKey: TypeAlias = tuple[int, ...]  # The identities of a dimension's factors.
Stretches: TypeAlias = dict[AxisKey, range | None]  # The labels along each axis, by their indices.


class LabelledAxis:
    """The labels go on the first sequence that has their length.

    Where no axis is known to be a sequence, they go on an axis without a role, if it is the only
    one of that length. Otherwise they go nowhere, and `lengths` tells why.
    """

    def __init__(self, run: Run) -> None:
        self._axes, self._all = axes_of(run), range(len(run.labels))
        self._key: AxisKey | None = None
        self._stretches: dict[int | None, Stretches] = {}  # By the index of a value.
        self.lengths: list[int] = []  # Those of the run's sequences, in the order of their use.
        if not run.labels:
            return
        sequences = self._sizes_of("sequence", _worked_on(run))
        self.lengths = list(dict.fromkeys(sequences.values()))
        sizes = sequences or self._sizes_of(None, iter(run.values))
        fitting = [key for key, size in sizes.items() if size == len(run.labels)]
        if fitting and (sequences or len(fitting) == 1):
            self._key = fitting[0]
            for op in run.ops:
                self._follow(run, op)

    @property
    def is_found(self) -> bool:
        return self._key is not None

    def along(self, value: ValueRecord) -> list[range | None]:
        """For each dimension, the indices of the labels that name its positions."""
        if self._key is None:
            return [None] * len(value.shape)
        known = {self._key: self._all, **self._stretches.get(self._axes.primal(value), {})}
        found = [
            None if "*" in (d.role or "") and len(_key(d)) > 1 else known.get(_key(d))
            for d in self._axes.of(value)
        ]
        return [r if r and len(r) == n else None for r, n in zip(found, value.shape, strict=True)]

    def _sizes_of(self, role: str | None, values: Iterator[ValueRecord]) -> dict[AxisKey, int]:
        return {
            _key(dimension): size
            for value in values
            if value.role in ("input", "result")
            for dimension, size in zip(self._axes.of(value), value.shape, strict=True)
            if dimension.role == role and dimension.factors and size
        }

    def _follow(self, run: Run, op: OpRecord) -> None:
        """`x[:-1]` and `x[1:]` can be one axis to a loss, so each value has its own stretch."""
        carried: Stretches = {}
        for value in op.inputs:
            for key, stretch in self._stretches.get(value.index, {}).items():
                carried[key] = stretch if carried.get(key, stretch) == stretch else None
        mixed = filter(is_float, op.inputs)
        if self._key in carried and any(self._all in self.along(value) for value in mixed):
            del carried[self._key]  # A moved copy is mixed back into the sequence.
        if op.inputs and op.outputs and op.outputs[0].shape and is_op(op, *_MOVING):
            given, made = op.inputs[0], op.outputs[0]
            after = self._axes.of(made)
            for dim, whole in ((d, each) for d, each in enumerate(self.along(given)) if each):
                start = offset_along(op, given, dim, made)
                if dim in _reordered(op) or (start or 0) < 0:
                    carried[_key(after[min(dim, len(after) - 1)])] = None
                elif start is not None:
                    for at in dims_after(op, given, [dim], made):
                        carried[_key(after[at])] = whole[start : start + (made.shape[at] or 0)]
        for value in op.outputs if carried else ():
            own = {factor.identity for each in self._axes.of(value) for factor in each.factors}
            self._stretches[value.index] = {k: s for k, s in carried.items() if own.issuperset(k)}


labelled_axis = per_revision(LabelledAxis)


def _key(dimension: Dimension) -> AxisKey:
    counted = [factor for factor in dimension.factors if factor.size > 1] or dimension.factors
    return tuple(factor.identity for factor in counted)


def _worked_on(run: Run) -> Iterator[ValueRecord]:
    """What layers take, and the run's two ends. That leaves out a copy that a loss shifts."""
    for op in run.ops:
        is_layer = any(value.role == "parameter" for value in op.inputs)
        if is_layer or has_tag(op, Tag.ATTENTION) or contraction_of(run, op):
            yield from op.inputs
    yield from (*run.inputs, *run.outputs)


def _reordered(op: OpRecord) -> list[int]:
    """The dimensions of its operand that an op puts in another order."""
    rank = len(op.inputs[0].shape)
    if is_op(op, "flip", "roll", "sort"):
        dims = dims_of(op, rank, "dim" if is_op(op, "sort") else "dims") or list(range(rank))
    else:
        lookups = pattern.lookups if (pattern := pattern_of(op)) else ()
        sizes = op.inputs[0].shape
        dims = [at for v, at in lookups if isinstance(at, int) and not _counts_to(v, sizes[at])]
        if is_op(op, "getitem") and any(isinstance(p, list | tuple) for p in index_parts(op)):
            dims += [d for d in range(rank) if not dims_after(op, op.inputs[0], [d], op.outputs[0])]
    return [dim % rank for dim in dims]


def _counts_to(index: ValueRecord, size: int | None) -> bool:
    """Whether it is known to hold 0, 1, 2 and so on, and so leaves each position in its place."""
    numbers = dense(index) if index.numel == size else None
    return numbers is not None and numbers.flatten().tolist() == list(range(index.numel))
