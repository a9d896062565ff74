"""Whether two ops, one of each run, do the same step of the work with the same weights."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy

from tracelab.differ.values.compared_run import ComparedRun
from tracelab.differ.values.numbers import Array, Numbers, distance, in_order
from tracelab.ops import Tag, data_inputs, has_tag, is_op, operand, spec_of
from tracelab.ops.catalogue import arguments_of, draws_numbers
from tracelab.records import OpRecord, ValueRecord, leaves

ABOUT_AXES = ("dim", "keepdim", "normalized_shape", "size", "shape")
# These arguments change no number of the result.
_WITHOUT_EFFECT = "inplace _stacklevel dtype device cudnn_enabled momentum enable_gqa".split()
_KINDS = (Tag.MATRIX_PRODUCT, Tag.CONVOLUTION, Tag.NORMALISES, Tag.ACTIVATION, Tag.POOLING)
REORDERED = "the same weights in another order"


def is_same_function(p: OpRecord, q: OpRecord) -> bool:
    first, second = (spec_of(op).name or op.name.rstrip("_") for op in (p, q))
    return first == second


def is_same_kind(p: OpRecord, q: OpRecord) -> bool:
    return is_same_function(p, q) or any(has_tag(p, tag) and has_tag(q, tag) for tag in _KINDS)


def likeness(side: ComparedRun, p: OpRecord, q: OpRecord) -> float:
    """A score for how likely two ops are the same step. `p` belongs to `side`."""
    match = side.matches.get(p.outputs[0]) if p.outputs else None
    is_near = bool(match and match.other in q.outputs)
    has_same_size = [v.numel for v in p.outputs] == [v.numel for v in q.outputs]
    return 2 * is_same_kind(p, q) + is_near + has_same_size / 2


def is_same_work(a: ComparedRun, p: OpRecord, b: ComparedRun, q: OpRecord) -> bool:
    """Whether they are one function, with the same operands and arguments."""
    if not is_same_function(p, q) or p.opaque or draws_numbers(p) or len(p.inputs) != len(q.inputs):
        return False
    if settings_of(p) != settings_of(q):
        return False
    for x, y in zip(data_inputs(p), data_inputs(q), strict=True):
        first, second = a.numbers(x), b.numbers(y)
        if not first or not second or x.shape != y.shape:
            return False
        limit = 2 * a.matches[a.origin(x)].distance.typical if a.agrees(x) else 0
        if in_order(first, second).typical > limit:
            return False
    return True


def holds_tensor(given: Any) -> bool:
    return any(leaves(given, ValueRecord))


def settings_of(op: OpRecord) -> dict[str, Any]:
    """The arguments that are no tensors, in a form that two spellings of one call share."""
    found = {}
    for name, given in arguments_of(op).items():
        if name in _WITHOUT_EFFECT or holds_tensor(given):
            continue
        if isinstance(given, list | tuple):
            is_repeated = given and all(each == given[0] for each in given)
            given = given[0] if is_repeated and name not in ABOUT_AXES else tuple(given)
        if name == "dim" and isinstance(given, int) and given >= 0 and op.inputs:
            given -= len(op.inputs[0].shape)
        if isinstance(given, int | float | str | tuple | slice):
            found[name] = given
    return found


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
    if value is None or len(value.shape) != 2:
        return None
    if side.origin(value).role == "result" and value in side.activations:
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
    squares = (block for block in blocks if block.shape == narrow.T.shape == narrow.shape)
    if any(are_same(block.T, narrow) for block in squares):
        return "the same weights, transposed"
    ordered = numpy.sort(narrow, axis=None)
    for block in blocks:
        if are_same(numpy.sort(block, axis=None), ordered):
            return REORDERED if block.shape == narrow.shape else None
    return "other weights"
