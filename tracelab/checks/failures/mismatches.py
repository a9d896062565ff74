"""Works out which sizes, dtypes, devices or indices made an op fail.

A cause is named only if the operands show it. PyTorch's message alone is not enough.
"""

from __future__ import annotations

import math
import re
from itertools import combinations
from typing import NamedTuple

import torch

from tracelab.facts.describe import dtype_text, is_float, shape_text, value_text
from tracelab.ops import Tag, argument, has_tag, is_op, operand
from tracelab.ops.catalogue import index_parts
from tracelab.ops.shapes import Axis, disagreement
from tracelab.records import OpRecord, Run, ValueRecord, leaves

_ABOUT_DTYPES = re.compile(r"dtype|scalar type|\btype\b", re.IGNORECASE)
_ABOUT_RANGE = re.compile(r"out of (range|bounds)|must be smaller|non-negative", re.IGNORECASE)


class Mismatch(NamedTuple):
    """What does not fit among the operands of an op that raised."""

    text: str
    fix: str
    operands: list[ValueRecord]


def mismatch_of(run: Run, op: OpRecord) -> Mismatch | None:
    message = (op.error or "").partition(": ")[2]
    if "overflow" in message:
        return _overflow(op)
    if "device" in message and (found := _unlike(run, "device", op.inputs)):
        return found
    if _ABOUT_RANGE.search(message):
        return _index_range(run, op)
    if _ABOUT_DTYPES.search(message):
        # A loss or a lookup takes integers beside floats by design.
        is_mixed = has_tag(op, Tag.LOSS, Tag.EMBEDDING, Tag.SELECTS, Tag.MASKS)
        is_mixed |= is_op(op, "setitem")
        return _unlike(run, "dtype", [v for v in op.inputs if is_float(v) or not is_mixed])
    if is_op(op, "view", "reshape"):
        return _element_count(run, op)
    if pair := disagreement(op):
        text = f"{_dimension(run, pair.a)}, but {_dimension(run, pair.b)}"
        fix = pair.fix.format(a=pair.a.size, b=pair.b.size)
        return Mismatch(text, fix, [pair.a.value, pair.b.value])
    return None


def _dimension(run: Run, axis: Axis) -> str:
    dim = axis.dim % len(axis.value.shape)
    return f"dimension {dim} of {value_text(run, axis.value)} is {axis.size}"


def _unlike(run: Run, attribute: str, values: list[ValueRecord]) -> Mismatch | None:
    for a, b in combinations(values[:4], 2):
        first, second = (dtype_text(getattr(value, attribute)) for value in (a, b))
        if first != second:
            names = value_text(run, a), value_text(run, b)
            text = f"{names[0]} has {attribute} {first}, but {names[1]} has {second}"
            fix = f"Bring both to one {attribute} with .to(...)."
            if attribute == "dtype" and a.dtype is torch.float64 and b.role == "parameter":
                fix = "Convert the data with .float(). NumPy and pandas make float64 by default."
            return Mismatch(text, fix, [a, b])
    return None


def _overflow(op: OpRecord) -> Mismatch | None:
    for value in (value for value in op.inputs if value.dtype is not torch.bool):
        info = torch.finfo if is_float(value) else torch.iinfo
        limit, dtype = info(value.dtype).max, dtype_text(value.dtype)
        for number in leaves([op.args, op.kwargs], int | float):
            if limit < abs(number) < math.inf:
                text = f"{number:g} overflows {dtype}, whose largest number is {limit:g}"
                bound = f"torch.{info.__name__}(x.dtype).{'min' if number < 0 else 'max'}"
                return Mismatch(text, f"Take the constant from the dtype: {bound}.", [value])
    return None


def _element_count(run: Run, op: OpRecord) -> Mismatch | None:
    value = op.inputs[0]
    sizes = list(leaves(op.args[1:], int))
    wanted = math.prod(size for size in sizes if size != -1)
    fits = wanted and value.numel % wanted == 0 if -1 in sizes else wanted == value.numel
    if not sizes or fits:
        return None
    text = f"the {value.numel} elements of {value_text(run, value)} do not fill {shape_text(sizes)}"
    return Mismatch(text, "Take the sizes from the tensor, as in x.flatten(1).", [value])


def _indexed_axes(op: OpRecord) -> list[tuple[ValueRecord | None, Axis]]:
    """Each tensor of indices, with the axis that it picks from."""
    if has_tag(op, Tag.EMBEDDING):
        return [(operand(op), Axis(argument(op, "weight"), 0))]
    if not (table := operand(op)):
        return []
    if has_tag(op, Tag.CLASSIFICATION):
        return [(operand(op, "target"), Axis(table, min(1, len(table.shape) - 1)))]
    if is_op(op, "getitem", "setitem"):
        parts = index_parts(op)
        is_mask = any(getattr(part, "dtype", None) is torch.bool for part in parts)
        if is_mask or any(part is None or part is ... for part in parts):
            return []
        return [(p, Axis(table, dim)) for dim, p in enumerate(parts) if isinstance(p, ValueRecord)]
    dim = argument(op, "dim")
    return [(operand(op, "index"), Axis(table, dim))] if isinstance(dim, int) else []


def _index_range(run: Run, op: OpRecord) -> Mismatch | None:
    for indices, axis in _indexed_axes(op):
        stats = indices.stats if indices and axis.exists else None
        if not indices or not stats or stats.min is None or stats.max is None or axis.size is None:
            continue
        lowest = -axis.size if is_op(op, "getitem", "setitem") else 0
        is_below = stats.min < lowest and stats.min != argument(op, "ignore_index")
        if stats.max >= axis.size or is_below:
            noun = "classes" if has_tag(op, Tag.LOSS) else "entries"
            text = (
                f"{value_text(run, indices)} runs from {stats.min:g} to {stats.max:g}, "
                f"but {value_text(run, axis.value)} has only {axis.size} {noun}"
            )
            fix = f"Indices must be 0 or more, and below {axis.size}."
            if has_tag(op, Tag.LOSS):
                fix = (
                    f"Map the labels to the classes 0 to {axis.size - 1}, or give the model more "
                    "outputs."
                )
            return Mismatch(text, fix, [indices, axis.value])
    return None
