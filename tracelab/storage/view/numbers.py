"""Numbers, values and worked rules as the explorer shows them."""

from __future__ import annotations

import math
from operator import attrgetter
from typing import Any

from tracelab.checks.failures.non_finite import carriers_and_masks
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import variable_of
from tracelab.facts.worked_rules import agrees_with_autograd, work_out
from tracelab.ops import Tag, has_tag
from tracelab.ops.derivatives import DerivativeRule, rule_for
from tracelab.records import OpRecord, Run, ValueRecord
from tracelab.storage.schema.common import Real, ValueFields, to_real
from tracelab.storage.schema.file import ValueRow
from tracelab.storage.schema.view import NumberArray, RuleView, ValueView
from tracelab.tensors.layouts import is_plain
from tracelab.tensors.raw import RAW_DTYPES

TINY_GRAPH, _TINY_TENSOR, _WORKED_TENSOR = 60, 16, 64
_shared_fields = attrgetter(*ValueFields.__struct_fields__)


def rounded(number: float | None) -> Any:
    """Seven digits are more than the explorer prints, and pack better than seventeen."""
    if not number or isinstance(number, int):
        return number
    return float(f"{number:.7g}") if math.isfinite(number) else to_real(number)


def own_gradient(run: Run, value: ValueRecord) -> ValueRecord | None:
    """A value's gradient in the pass of the op that made it."""
    if value.index < 0:
        return None
    if value.producer is None or value.same_as:
        return run.grad(value)
    return run.grad(value, run.gradients.pass_of_op(value.producer))


def value_view(run: Run, value: ValueRecord, row: ValueRow, with_numbers: bool) -> ValueView:
    view, grad = ValueView(*_shared_fields(row)), own_gradient(run, value)
    view.grad = grad and grad.index
    view.deferred = not row.stats and value.contents is not None and value.contents.is_deferred()
    if value.shard:
        view.device += f", {value.shard}"
    if view.deferred or not with_numbers:
        return view
    if value.role == "number" and value.producer is not None:
        if isinstance(number := run.ops[value.producer].result, int | float):
            view.data = [rounded(number + 0)]  # Adding makes a number of a bool.
    elif len(run.ops) <= TINY_GRAPH and value.numel <= _TINY_TENSOR:
        view.data = _elements(value.tensor)
    return view


def rule_view(run: Run, op: OpRecord, with_numbers: bool) -> RuleView | None:
    """None if the op has no rule, or if autograd gave other numbers than the rule does."""
    rule = rule_for(op)
    if not rule or not rule.backward:
        return None
    values = {k: v for k, v in rule.operands.items() if isinstance(v, ValueRecord)}
    view = RuleView(rule.forward, rule.backward, _symbols(run, op, rule), dict(rule.steps))
    if not with_numbers or len(run.ops) > TINY_GRAPH:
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


def _symbols(run: Run, op: OpRecord, rule: DerivativeRule) -> dict[str, str]:
    """The user's names, or else those of the inspector's rows. A prime tells namesakes apart."""
    symbols: dict[str, str] = {}
    taken: dict[object, str] = {}

    def name(letter: str, owner: object, wanted: str) -> None:
        while owner not in taken and wanted in taken.values():
            wanted += "′"
        symbols[letter] = taken.setdefault(owner, wanted)

    for letter, given in {**rule.operands, "y": op.outputs[0]}.items():
        if not isinstance(given, ValueRecord):
            symbols[letter] = f"{given:.4g}" if isinstance(given, float) else str(given)
        elif letter == "y":
            name(letter, letter, variable_of(run, given) or "output")
        else:
            place = op.inputs.index(given) if len(op.inputs) > 1 else ""
            name(letter, given, variable_of(run, given) or f"input{place}")
    for letter in ("g", *(letter for letter, _ in rule.steps)):
        name(letter, letter, letter)
    return symbols


def masked_among(run: Run, infinite: list[ValueRecord]) -> set[ValueRecord]:
    """The values whose every inf is a mask's. A loss that a mask has made infinite is none."""
    forward = [value for value in infinite if value.index >= 0 and value.numel > 1]
    forward = [value for value in forward if not has_tag(run.producer(value), Tag.LOSS)]
    return carriers_and_masks(Dataflow(run), forward)[1].intersection(forward)


def _array(number: Any) -> NumberArray:
    if isinstance(number, int | float):
        return NumberArray([], [rounded(float(number))])
    return NumberArray(list(number.shape), _elements(number) or [])


def _elements(tensor: Any) -> list[Real] | None:
    if tensor is None or not is_plain(tensor) or tensor.dtype in RAW_DTYPES:
        return None
    if tensor.is_complex() or tensor.is_quantized:
        return None
    return [rounded(float(number)) for number in tensor.flatten().tolist()]
