"""Which sizes of an op's operands must agree. They explain an op that raised."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import combinations
from typing import NamedTuple

from tracelab.ops import entries  # noqa: F401  (The rules below attach to its ops.)
from tracelab.ops.catalogue import argument, rule, spec_of
from tracelab.ops.flops import factors_of
from tracelab.ops.tags import Tag
from tracelab.records import OpRecord, ValueRecord

_BROADCAST = "Reshape one operand: from the right, sizes must be equal or 1."


class Axis(NamedTuple):
    """One dimension of an operand, which a failed op's operand may lack."""

    value: ValueRecord
    dim: int

    @property
    def exists(self) -> bool:
        return -len(self.value.shape) <= self.dim < len(self.value.shape)

    @property
    def size(self) -> int | None:
        return self.value.shape[self.dim]


class MustAgree(NamedTuple):
    """Two axes whose sizes must be equal. In `fix`, {a} and {b} stand for the two sizes."""

    a: Axis
    b: Axis
    fix: str
    factor: int = 1  # The first size must be this many times the second.


def disagreement(op: OpRecord) -> MustAgree | None:
    """The first pair of sizes that breaks the op's rule. None also if the op has no rule."""
    spec = spec_of(op)
    find = spec.shapes or (_elementwise if Tag.ELEMENTWISE in spec.tags else None)
    for pair in find(op) if find and len(op.inputs) > 1 else ():
        if pair.a.exists and pair.b.exists and pair.a.size != (pair.b.size or 0) * pair.factor:
            return pair
    return None


def _broadcast(values: list[ValueRecord], skipped: int = 0) -> Iterator[MustAgree]:
    for a, b in combinations(values[:4], 2):
        for dim in range(-1 - skipped, -1 - min(len(a.shape), len(b.shape)), -1):
            if 1 not in (a.shape[dim], b.shape[dim]):
                yield MustAgree(Axis(a, dim), Axis(b, dim), _BROADCAST)


@rule("shapes", "mse_loss l1_loss smooth_l1_loss huber_loss kl_div cosine_similarity")
def _elementwise(op: OpRecord) -> Iterator[MustAgree]:
    return _broadcast(op.inputs)


@rule("shapes", "linear")
def _linear(op: OpRecord) -> Iterator[MustAgree]:
    x, weight = argument(op, "input"), argument(op, "weight")
    wanted, fix = weight.shape[-1], "Give the layer in_features={a}, or give it {b} features."
    features = 1
    if wanted in x.shape[1:-1]:
        fix = "Move the axis of size {b} to the end, with .transpose or .permute."
    for dim in reversed(range(1, len(x.shape))):
        features *= x.shape[dim]
        if features == wanted:
            fix = f"Flatten the input first: .flatten({dim}) gives the {wanted} features."
    yield MustAgree(Axis(x, -1), Axis(weight, -1), fix)


@rule("shapes", "matmul mm bmm mv dot addmm baddbmm")
def _product(op: OpRecord) -> Iterator[MustAgree]:
    left, right = factors_of(op)
    fix = "The inner sizes must be equal. Transpose an operand, or resize a layer."
    yield MustAgree(Axis(left, -1), Axis(right, -min(2, len(right.shape) or 1)), fix)
    yield from _broadcast([left, right], skipped=2)


@rule("shapes", "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d")
def _convolution(op: OpRecord) -> Iterator[MustAgree]:
    x, weight = argument(op, "input"), argument(op, "weight")
    is_transposed = spec_of(op).name.startswith("conv_transpose")
    if (channels := len(x.shape) - len(weight.shape) + 1) in (0, 1):
        groups = 1 if is_transposed else argument(op, "groups", 1)
        fix = "Give the layer in_channels={a}."
        if x.shape[-1] == weight.shape[not is_transposed] * groups:
            fix = f"The channels are last. Move them with .movedim(-1, {channels})."
        yield MustAgree(Axis(x, channels), Axis(weight, int(not is_transposed)), fix, groups)


@rule("shapes", "layer_norm rms_norm")
def _layer_norm(op: OpRecord) -> Iterator[MustAgree]:
    yield MustAgree(Axis(op.inputs[0], -1), Axis(op.inputs[1], -1), "Size the layer for {a}.")


@rule("shapes", "batch_norm instance_norm group_norm")
def _channel_norm(op: OpRecord) -> Iterator[MustAgree]:
    yield MustAgree(
        Axis(op.inputs[0], 1), Axis(op.inputs[1], 0), "Give the layer num_features={a}."
    )


@rule("shapes", "cross_entropy nll_loss")
def _classification(op: OpRecord) -> Iterator[MustAgree]:
    scores, target = argument(op, "input"), argument(op, "target")
    fix = "Give one target for each row, with the classes in dimension 1."
    yield MustAgree(Axis(scores, 0), Axis(target, 0), fix)
    if len(target.shape) == len(scores.shape) - 1:
        for dim in range(1, len(target.shape)):
            yield MustAgree(Axis(scores, dim + 1), Axis(target, dim), fix)


@rule("shapes", "cat stack")
def _joined(op: OpRecord) -> Iterator[MustAgree]:
    first, *others = op.inputs
    along = argument(op, "dim", 0) if spec_of(op).name == "cat" else None
    fix = "Reshape one operand, so that each pair of sizes is equal."
    for other in (other for other in others if len(other.shape) == len(first.shape)):
        for dim in range(len(first.shape)):
            if along not in (dim, dim - len(first.shape)):
                yield MustAgree(Axis(first, dim), Axis(other, dim), fix)
