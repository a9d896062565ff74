"""Numbers, values and worked rules as the explorer shows them."""

from __future__ import annotations

import math
from typing import Any

from tracelab.facts.describe import dtype_text, variable_of
from tracelab.facts.worked_rules import agrees_with_autograd, work_out
from tracelab.ops.derivatives import rule_for
from tracelab.records import OpRecord, Run, ValueRecord
from tracelab.storage.schema.common import Real, to_real
from tracelab.storage.schema.view import NumberArray, RuleView, ValueView
from tracelab.storage.values import absence_of, stats_row
from tracelab.tensors.raw import RAW_DTYPES

_TINY_GRAPH, _TINY_TENSOR, _WORKED_TENSOR = 60, 16, 64


def rounded(number: float) -> Real:
    """Seven digits are more than the explorer prints, and pack better than seventeen."""
    if isinstance(number, int) or not number:
        return number
    return float(f"{number:.7g}") if math.isfinite(number) else to_real(number)


def own_gradient(run: Run, value: ValueRecord) -> ValueRecord | None:
    """A value's gradient in the pass of the op that made it."""
    if value.index < 0:
        return None
    if value.producer is None or value.same_as:
        return run.grad(value)
    return run.grad(value, run.gradients.pass_of_op(value.producer))


def value_view(run: Run, value: ValueRecord, with_numbers: bool, is_exact: bool) -> ValueView:
    grad = own_gradient(run, value)
    view = ValueView(
        shape=list(value.shape),
        dtype=dtype_text(value.dtype),
        device=str(value.device),
        role=value.role,
        name=variable_of(run, value),
        requires_grad=value.requires_grad,
        producer=value.producer,
        grad=grad and grad.index,
        same_as=value.same_as and value.same_as.index,
    )
    if value.shard:
        view.device += f", {value.shard}"
    if value.contents and value.contents.is_deferred():
        view.deferred = True  # Even to say whether it has changed would take a scan.
        return view
    view.absence = absence_of(value)
    if stats := value.stats:
        view.stats = stats_row(stats, to_real if is_exact else rounded)
        view.histogram = stats._histogram
    if not with_numbers:
        return view
    if value.role == "number" and value.producer is not None:
        if isinstance(number := run.ops[value.producer].result, int | float):
            view.data = [rounded(number + 0)]  # Adding makes a number of a bool.
    elif len(run.ops) <= _TINY_GRAPH and value.numel <= _TINY_TENSOR:
        view.data = _elements(value.tensor)
    return view


def rule_view(run: Run, op: OpRecord, with_numbers: bool) -> RuleView | None:
    """None if the op has no rule, or if autograd gave other numbers than the rule does."""
    rule = rule_for(op)
    if not rule or not rule.backward:
        return None
    values = {k: v for k, v in rule.operands.items() if isinstance(v, ValueRecord)}
    names = {letter: variable_of(run, value) for letter, value in values.items()}
    view = RuleView(rule.forward, names, rule.backward)
    if not with_numbers or len(run.ops) > _TINY_GRAPH:
        return view
    is_small = all(value.numel <= _WORKED_TENSOR for value in [*values.values(), *op.outputs])
    if is_small and (worked := work_out(run, op, rule)):
        agrees = agrees_with_autograd(run, op, rule, worked)
        if agrees is False:
            return None
        if agrees:
            view.numbers = {name: _array(each) for name, each in worked.numbers.items()}
            view.results = {name: _array(each) for name, each in worked.gradients.items()}
    return view


def _array(number: Any) -> NumberArray:
    if isinstance(number, int | float):
        return NumberArray([], [rounded(float(number))])
    return NumberArray(list(number.shape), _elements(number) or [])


def _elements(tensor: Any) -> list[Real] | None:
    if tensor is None or str(tensor.layout) != "torch.strided" or tensor.is_nested:
        return None
    if tensor.is_complex() or tensor.is_quantized or type(tensor).__name__ != "Tensor":
        return None
    if tensor.dtype in RAW_DTYPES:
        return None
    return [rounded(float(number)) for number in tensor.flatten().tolist()]
