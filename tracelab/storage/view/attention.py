"""Attention weights as the explorer shows them: with the heads on an axis of their own."""

from __future__ import annotations

from itertools import groupby
from math import prod
from operator import attrgetter

from tracelab.facts.axes import axes_of
from tracelab.facts.sequences.attentions import is_fused, shape_of_weights
from tracelab.records import Dimension, OpRecord, Run
from tracelab.storage.schema.view import AttentionView
from tracelab.storage.view.dimensions import DimensionViews


def attention_view(run: Run, dimensions: DimensionViews, ops: tuple[int, ...]) -> AttentionView:
    """Several `ops` are heads that were computed one by one."""
    op = run.ops[ops[0]]
    if is_fused(op):
        axes = list(dimensions.of_attention(op))
    else:
        axes = []
        for key, parts in zip(dimensions.of(op.outputs[0]), _parts_of(run, op), strict=True):
            axes += [dimensions.number(part, None) for part in parts] or [key]
    shape = shown_shape(run, op)
    if len(ops) > 1:
        dim = max(len(shape) - 2, 0)
        shape.insert(dim, len(ops))
        axes.insert(dim, dimensions.number(Dimension("heads"), None))
    path = run.path_of(op) or ""
    return AttentionView(list(ops), op.outputs[0].index, shape, axes, is_fused(op), path)


def shown_shape(run: Run, op: OpRecord) -> list[int]:
    if is_fused(op):
        return shape_of_weights(op)
    shape = []
    for size, parts in zip(shape_of_weights(op), _parts_of(run, op), strict=True):
        shape += [prod(factor.size for factor in part.factors) for part in parts] or [size]
    return shape


def _parts_of(run: Run, softmax: OpRecord) -> list[list[Dimension]]:
    """For each dimension, the axes that it merges, if one of them is the heads."""
    found = []
    for dimension in axes_of(run).of(softmax.outputs[0]):
        factors = (factor for factor in dimension.factors if factor.size > 1)
        parts = [
            Dimension(role, tuple(each)) for role, each in groupby(factors, attrgetter("role"))
        ]
        found.append(parts if len(parts) > 1 and dimension.holds("heads") else [])
    return found
