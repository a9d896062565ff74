"""The floating-point operations of an op's forward pass.

As in `torch.utils.flop_counter`, only products, convolutions and attention count, and a multiply
with its add counts as two. Torch's counter runs on meta tensors, whose first use loads the
compiler. That takes a second, so the ops that most models have are counted by formulas.
"""

from __future__ import annotations

import math
from typing import Any

import torch

from tracelab.compat.operators import count_flops
from tracelab.ops import entries  # noqa: F401  (The rules below attach to its ops.)
from tracelab.ops.catalogue import argument, arguments_of, rule, spec_of
from tracelab.ops.signatures import function_named
from tracelab.records import OpRecord, ValueRecord, leaves, map_arguments

_MOST_REMEMBERED = 1024
_counted: dict[str, int] = {}


def flops_of(op: OpRecord) -> int:
    count = spec_of(op).flops
    if count is None or not op.outputs or op.opaque == "inlined":
        return 0
    try:
        return 0 if any(None in value.shape for value in op.inputs) else int(count(op))
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return 0  # The arguments of a loaded op can be anything.


@rule(
    "flops",
    "tensordot inner multi_dot chain_matmul __rmatmul__ matrix_power "
    "convolution _convolution _convolution_mode _scaled_dot_product_attention_math",
)
def _by_torchs_counter(op: OpRecord) -> int:
    def on_meta(value: ValueRecord) -> torch.Tensor:
        return torch.empty([size or 0 for size in value.shape], device="meta")

    def call() -> None:
        args, kwargs = map_arguments([op.args, op.kwargs or {}], on_meta, ValueRecord)
        function_named(op.qualified)(*args, **kwargs)

    shapes = map_arguments([op.args, op.kwargs], lambda value: {"shape": value.shape}, ValueRecord)
    if (key := f"{op.qualified}{shapes}") not in _counted:
        if len(_counted) >= _MOST_REMEMBERED:
            _counted.clear()
        _counted[key] = count_flops(call)
    return _counted[key]


def factors_of(op: OpRecord) -> tuple[ValueRecord, ValueRecord]:
    """The two operands of a matrix product, without the term that it may add."""
    given = arguments_of(op)
    left = given.get("mat1") or given.get("batch1") or given["input"]
    return left, given.get("other") or given["weight"]


def _shape(op: OpRecord, name: str) -> Any:
    return argument(op, name).shape


@rule("flops", "linear matmul mm bmm mv dot addmm baddbmm")
def _product(op: OpRecord) -> int:
    """Each element of the result is one dot product."""
    return 2 * op.outputs[0].numel * (factors_of(op)[0].shape[-1] or 0)


@rule("flops", "cov corrcoef")
def _covariance(op: OpRecord) -> int:
    return int(2 * op.outputs[0].numel * _shape(op, "input")[-1])


@rule("flops", "conv1d conv2d conv3d")
def _convolution(op: OpRecord) -> int:
    return int(2 * op.outputs[0].numel * math.prod(_shape(op, "weight")[1:]))


@rule("flops", "conv_transpose1d conv_transpose2d conv_transpose3d")
def _transposed_convolution(op: OpRecord) -> int:
    return int(2 * argument(op, "input").numel * math.prod(_shape(op, "weight")[1:]))


@rule("flops", "scaled_dot_product_attention")
def _attention(op: OpRecord) -> int:
    query, key, value = (_shape(op, name) for name in ("query", "key", "value"))
    scores = math.prod(op.outputs[0].shape[:-1]) * key[-2]  # type: ignore[arg-type]
    return int(2 * scores * (query[-1] + value[-1]))


@rule("flops", "lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell")
def _recurrent(op: OpRecord) -> int:
    """Each weight matrix is applied once to each position of each sequence."""
    weights = leaves([argument(op, name) for name in ("params", "w_ih", "w_hh")], ValueRecord)
    positions = math.prod(_shape(op, "input")[:-1])
    return int(2 * positions * sum(weight.numel for weight in weights if len(weight.shape) == 2))


@rule("flops", "einsum")
def _einsum(op: OpRecord) -> int:
    """With more than two operands, the count depends on the order that torch picks."""
    equation = op.args[0]
    if not isinstance(equation, str) or len(op.inputs) != 2:
        return _by_torchs_counter(op) if len(op.inputs) > 1 else 0
    given, arrow, kept = equation.replace(" ", "").partition("->")
    terms = given.split(",")
    summed: dict[str, Any] = {}
    for term, value in zip(terms, op.inputs, strict=True):
        before, _, after = term.partition("...")
        sizes = [*zip(before, value.shape, strict=False)]
        sizes += zip(after[::-1], value.shape[::-1], strict=False)
        for letter, size in sizes:
            if all(letter in each for each in terms) and not (arrow and letter in kept):
                summed[letter] = max(size or 1, summed.get(letter, 1))
    return int(2 * op.outputs[0].numel * math.prod(summed.values())) if summed else 0
