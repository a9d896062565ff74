"""Applies an op's local rule to the kept tensors, for the explorer to show with numbers."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.ops.derivatives import DerivativeRule
from tracelab.records import OpRecord, Run, ValueRecord

_FUNCTIONS = {
    "__builtins__": {},
    "inf": torch.inf,
    "one_hot": torch.nn.functional.one_hot,
    "log": lambda a: torch.as_tensor(a).log(),
    **{name: getattr(torch, name) for name in ("sign", "sin", "cos", "ones_like")},
}


class WorkedRule(NamedTuple):
    """A rule's formulas, evaluated on the tensors of one op."""

    numbers: dict[str, Any]  # The operands, g and y.
    gradients: dict[str, Tensor]


def work_out(run: Run, op: OpRecord, rule: DerivativeRule) -> WorkedRule | None:
    """None if a tensor that the rule needs was not kept."""
    sources = {**rule.operands, "g": run.grad_output(op, op.outputs[0]), "y": op.outputs[0]}
    formulas = [*rule.backward.values(), *dict(rule.steps).values()]
    used = set(re.findall(r"\b\w\b", " ".join(formulas))) | {"g"}
    numbers = {
        name: source.tensor if isinstance(source, ValueRecord) else source
        for name, source in sources.items()
        if name in used
    }
    if not all(isinstance(n, int | float) or _is_dense(n) for n in numbers.values()):
        return None
    try:
        for letter, formula in rule.steps:
            numbers[letter] = eval(formula, _FUNCTIONS, numbers)
        gradients = {
            # An operand that was broadcast gets the sum over the copies that were made of it.
            name: eval(formula, _FUNCTIONS, numbers).sum_to_size(rule.operands[name].shape)
            for name, formula in rule.backward.items()
        }
    except (RuntimeError, IndexError, OverflowError):  # Such as dtypes that only autocast mixes.
        return None
    return WorkedRule(numbers, gradients)


def agrees_with_autograd(
    run: Run, op: OpRecord, rule: DerivativeRule, worked: WorkedRule
) -> bool | None:
    """Whether the rule gives the op's own share of each gradient. None if a share is not known.

    Autograd treats some edges apart from the formula, such as the slope of `x**0` at 0.
    """
    totals: dict[ValueRecord, Any] = {}  # One tensor can be several operands, as in `x * x`.
    for name, gradient in worked.gradients.items():
        value = rule.operands[name].original
        totals[value] = totals.get(value, 0) + gradient
    for value, total in totals.items():
        share = run.grad_input(op, value)
        expected: Any = share and share.tensor
        if not _is_dense(expected) or expected.shape != total.shape:
            return None
        tolerance = max(torch.finfo(expected.dtype).eps ** 0.5, 1e-6)
        expected, total = expected.cpu().double(), total.cpu().double()
        scale = expected.nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        if not torch.allclose(total, expected, tolerance, tolerance * scale + 1e-12, True):
            return False
    return True


def _is_dense(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and tensor.layout == torch.strided and not tensor.is_nested
