"""Whether two ops, one of each run, stand for the same step of the work."""

from __future__ import annotations

from typing import Any

from tracelab.differ.numbers import in_order
from tracelab.differ.side import ComparedRun
from tracelab.ops import Tag, data_inputs, has_tag, spec_of
from tracelab.ops.catalogue import arguments_of, draws_numbers
from tracelab.records import OpRecord, ValueRecord, leaves

ABOUT_AXES = ("dim", "keepdim", "normalized_shape", "size", "shape")
_WITHOUT_EFFECT = (
    "inplace",
    "_stacklevel",
    "dtype",
    "device",
    "cudnn_enabled",
    "momentum",
    "enable_gqa",
)
_KINDS = (Tag.MATRIX_PRODUCT, Tag.CONVOLUTION, Tag.NORMALISES, Tag.ACTIVATION, Tag.POOLING)


def is_same_function(p: OpRecord, q: OpRecord) -> bool:
    first, second = (spec_of(op).name or op.name.rstrip("_") for op in (p, q))
    return first == second


def is_same_kind(p: OpRecord, q: OpRecord) -> bool:
    return is_same_function(p, q) or any(has_tag(p, tag) and has_tag(q, tag) for tag in _KINDS)


def likeness(side: ComparedRun, p: OpRecord, q: OpRecord) -> float:
    """More is likelier. `p` belongs to `side`."""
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


def only_copies(op: OpRecord) -> bool:
    """Whether each number in its result is one of its inputs', up to its sign, or a constant."""
    return has_tag(op, Tag.KEEPS_NUMBERS, Tag.SELECTS, Tag.JOINS, Tag.DETACHES, Tag.COPIES)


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
