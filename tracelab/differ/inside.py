"""The intermediate results that a fused op hides, and that a version by hand would show.

With them, a fault in the version by hand is placed at its own step, and not at the first.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from torch import Tensor

from tracelab.facts.attention import attention_of
from tracelab.ops import Tag, argument, has_tag, is_op, operand
from tracelab.records import OpRecord


def hides_steps(op: OpRecord) -> bool:
    return has_tag(op, Tag.ATTENTION) or is_op(op, "layer_norm", "rms_norm")


def steps_inside(op: OpRecord) -> Iterator[Tensor]:
    if has_tag(op, Tag.ATTENTION):
        with suppress(ValueError):
            yield from attention_of(op)
    elif is_op(op, "layer_norm", "rms_norm") and (given := _tensor(op, "input")) is not None:
        yield from _normalising(op, given)
    elif is_op(op, "linear", "addmm") or has_tag(op, Tag.CONVOLUTION):
        result, bias = op.outputs[0].tensor if op.outputs else None, _tensor(op, "bias")
        if result is not None and bias is not None:
            spatial = len(op.inputs[1].shape) - 2 if has_tag(op, Tag.CONVOLUTION) else 0
            yield result.cpu() - bias.view(*bias.shape, *[1] * spatial)


def _normalising(op: OpRecord, given: Tensor) -> Iterator[Tensor]:
    shape = argument(op, "normalized_shape")
    axes = tuple(range(-len(shape), 0)) if isinstance(shape, list | tuple) else (-1,)
    if is_op(op, "layer_norm"):
        yield (mean := given.mean(axes, keepdim=True))
        yield (given := given - mean)
    yield (squares := given.square())
    yield (variance := squares.mean(axes, keepdim=True))
    yield (variance := variance + (argument(op, "eps", 1e-5) or 0))
    yield variance.sqrt()
    yield variance.rsqrt()
    yield (given := given * variance.rsqrt())
    if (weight := _tensor(op, "weight")) is not None:
        yield given * weight


def _tensor(op: OpRecord, name: str) -> Tensor | None:
    value = operand(op, name)
    tensor = value.tensor if value else None
    return None if tensor is None else tensor.cpu()
