"""Tells in which way two layers' weights differ."""

from __future__ import annotations

from typing import NamedTuple

from tracelab.differ.numbers import Array, Numbers, distance
from tracelab.differ.side import ComparedRun
from tracelab.ops import is_op, operand
from tracelab.records import OpRecord, ValueRecord

REORDERED = "the same weights in another order"


class Matrix(NamedTuple):
    """The weights of a product, whichever way round they are stored."""

    value: ValueRecord
    numbers: Numbers
    is_transposed: bool

    def array(self) -> Array:
        """With a row for each input, and a column for each output."""
        return self.numbers.array().T if self.is_transposed else self.numbers.array()


def matrix_of(side: ComparedRun, op: OpRecord) -> Matrix | None:
    is_linear = is_op(op, "linear")
    if not is_linear and not is_op(op, "matmul", "mm", "addmm"):
        return None
    value = operand(op, "weight" if is_linear else "other")
    if (
        value is None
        or len(value.shape) != 2
        or (side.origin(value).role == "result" and value in side.activations)
    ):
        return None
    return Matrix(value, numbers, is_linear) if (numbers := side.whole(value)) else None


def compare_weights(first: Matrix | Numbers, second: Matrix | Numbers, limit: float) -> str | None:
    """None if they are the same, or if they have sizes that cannot be compared."""

    def are_same(x: Array, y: Array) -> bool:
        return distance(x.reshape(-1), y.reshape(-1)).typical <= limit

    narrow, wide = sorted((first.array().squeeze(), second.array().squeeze()), key=lambda x: x.size)
    if wide.size == narrow.size:
        blocks = [wide]
    elif narrow.ndim and narrow.shape[:-1] == wide.shape[:-1] and narrow.ndim == wide.ndim:
        width, total = narrow.shape[-1], wide.shape[-1]  # One of them is a fused projection.
        starts = {*range(0, total - width + 1, width), *range(total - width, -1, -width)}
        blocks = [wide[..., start : start + width] for start in sorted(starts)]
    else:
        return None
    if any(block.shape == narrow.shape and are_same(block, narrow) for block in blocks):
        return None
    if any(
        block.shape == narrow.T.shape == narrow.shape and are_same(block.T, narrow)
        for block in blocks
    ):
        return "the same weights, transposed"
    ordered = narrow.flatten()
    ordered.sort()
    for block in blocks:
        (other := block.flatten()).sort()
        if are_same(other, ordered):
            return REORDERED if block.shape == narrow.shape else None
    return "other weights"
