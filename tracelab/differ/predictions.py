"""Counts the predictions that change between two runs whose scores are close."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

from tracelab.compat.torch_internals import unobserved
from tracelab.differ.alignment import is_one_op
from tracelab.differ.outcome import ChangedPredictions, Outcome
from tracelab.differ.precision import mixed_epsilon
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import op_text
from tracelab.facts.kinds.meaning import LOG_PROBABILITIES, PROBABILITIES, SCORES
from tracelab.ops import Tag, has_tag
from tracelab.records import Run, ValueRecord

_CHUNK = 2**22
_FLOATS = (torch.bfloat16, torch.half, torch.float, torch.double)
_SPACE = ("height", "width", "depth")


@unobserved
def changed_predictions(a: Run, b: Run, outcome: Outcome) -> ChangedPredictions | None:
    """Of the output with the most changes. Known scores over classes come before other outputs.

    None for outputs that are equal, and for those that differ in runs of one precision.
    """
    is_mixed = mixed_epsilon(a, b) is not None
    if not (is_mixed or (outcome.outputs.error and not outcome.outputs.differs)):
        return None
    pairs = [(x, y, name) for x, y, (name, _) in outcome.output_pairs]
    if is_mixed and not a.signature:  # A block of code has only its losses for outputs.
        losses = (
            c for c in outcome.forward if has_tag(c.a, Tag.CLASSIFICATION) and is_one_op(c.a, c.b)
        )
        pairs += [(p.inputs[0], q.inputs[0], op_text(a, p)) for p, q, *_ in losses if p and q]
    most = count_predictions(a, pairs)
    return most if most and (most.changed or is_mixed) else None


@unobserved
def count_predictions(
    run: Run, pairs: Iterable[tuple[ValueRecord, ValueRecord, str]]
) -> ChangedPredictions | None:
    """Each pair has a value of `run`, its partner and a name. None if no pair holds scores."""
    flow, found = Dataflow(run), []
    for x, y, name in pairs:
        if tuple(x.shape) != tuple(y.shape) or not (_is_plain(x.tensor) and _is_plain(y.tensor)):
            continue
        axis, has_classes = _class_axis(flow, x)
        if axis is not None and x.tensor.shape[axis] > 1:
            counts = _count(x.tensor.movedim(axis, -1), y.tensor.movedim(axis, -1))
            rows = x.numel // x.tensor.shape[axis]
            found.append(ChangedPredictions(name, axis, has_classes, rows, *counts.tolist()))
    return max(found, key=lambda each: (each.has_classes, each.changed), default=None)


def _is_plain(tensor: Tensor | None) -> bool:
    if tensor is None or tensor.is_nested or tensor.layout != torch.strided:
        return False
    return tensor.dtype in _FLOATS and tensor.ndim > 0 and tensor.numel() > 0


def _class_axis(flow: Dataflow, value: ValueRecord) -> tuple[int | None, bool]:
    """The axis, and whether it is known to be of classes. None if the value is something else."""
    roles, kind = flow.axes.roles(value), flow.kinds.of(value)
    if "classes" in roles:
        return roles.index("classes"), True
    if kind.name in (SCORES, PROBABILITIES, LOG_PROBABILITIES) and len(kind.dims) == 1:
        (axis,) = kind.dims
        return (axis, True) if roles[axis] in (None, "features", "channels") else (None, False)
    if (
        kind.name
        or flow.axes.holding(value, *_SPACE, "heads")
        or roles[-1] not in (None, "features")
    ):
        return None, False
    takers = flow.consumers(value, through=Tag.KEEPS_NUMBERS)
    if any(has_tag(op, Tag.REGRESSION, Tag.MATRIX_PRODUCT, Tag.NORMALISES) for op in takers):
        return None, False
    # Scores come out of a projection. Features that a norm or a sum gives are hidden states.
    is_projected = has_tag(flow.run.producer(flow.kinds.source(value)[0]), Tag.MATRIX_PRODUCT)
    is_open = is_projected or (roles[-1] is None and len(roles) > 1)
    return (len(roles) - 1 if is_open else None), False


def _count(first: Tensor, second: Tensor) -> Tensor:
    """How many rows change, change at a tie, and hold NaN. Of tied scores the first counts."""
    if first.ndim > 1 and first.numel() > _CHUNK:
        size = _CHUNK * len(first) // first.numel()
        parts = (each.split(size) if size else each.unbind() for each in (first, second))
        return torch.stack(list(map(_count, *parts))).sum(0)
    second = second.to(first.device)
    (top_a, at_a), (top_b, at_b) = first.max(-1, keepdim=True), second.max(-1, keepdim=True)
    nan_a, nan_b = top_a.isnan(), top_b.isnan()
    moved = (at_a != at_b) & ~nan_a & ~nan_b
    tied = moved & ((first.gather(-1, at_b) == top_a) | (second.gather(-1, at_a) == top_b))
    return torch.stack([(moved | (nan_a ^ nan_b)).sum(), tied.sum(), (nan_a | nan_b).sum()])
