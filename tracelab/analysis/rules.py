"""The local rule of backpropagation for common ops, for people who are learning it.

A rule is one expression. It is both what the explorer prints and what is evaluated,
so the two cannot disagree. `g` is the incoming gradient, and `y` is the op's result.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.analysis.dataflow import argument
from tracelab.records import OpRecord, Run, ValueRecord


class Rule(NamedTuple):
    forward: str
    operands: dict[str, Any]  # Values and plain numbers, by the names that the formulas use.
    backward: dict[str, str]  # For each operand, its gradient.


class Worked(NamedTuple):
    rule: Rule
    numbers: dict[str, Any]  # The operands, g and y.
    gradients: dict[str, Tensor]


def _binary(forward: str, for_u: str, for_v: str) -> Callable[[OpRecord], Rule | None]:
    def rule(op: OpRecord) -> Rule | None:
        operands = {"u": argument(op, 0, "input"), "v": argument(op, 1, "other")}
        if len(op.args) != 2 or op.kwargs:
            return None  # alpha= and rounding_mode= change the rule.
        return Rule(forward, operands, {"u": for_u, "v": for_v})

    return rule


def _unary(forward: str, gradient: str) -> Callable[[OpRecord], Rule]:
    return lambda op: Rule(forward, {"x": op.inputs[0]}, {"x": gradient})


def _matmul(op: OpRecord) -> Rule:
    u, v = op.inputs[:2]
    for_u, for_v = {
        (False, False): ("g * v", "g * u"),
        (True, False): ("g[..., None] * v", "g[..., None] * u"),
        (False, True): ("(v @ g[..., None])[..., 0]", "u[:, None] * g[..., None, :]"),
        (True, True): ("g @ v.mT", "u.mT @ g"),
    }[len(u.shape) > 1, len(v.shape) > 1]
    return Rule("u @ v", {"u": u, "v": v}, {"u": for_u, "v": for_v})


def _linear(op: OpRecord) -> Rule | None:
    x, weight = argument(op, 0, "input"), argument(op, 1, "weight")
    bias = argument(op, 2, "bias")
    if len(weight.shape) != 2:
        return None
    for_weight = "g[:, None] * x" if len(x.shape) == 1 else "g.mT @ x"
    return Rule(
        "x @ W.T + b" if bias else "x @ W.T",
        {"x": x, "W": weight, **({"b": bias} if bias else {})},
        {"x": "g @ W", "W": for_weight, "b": "g"},
    )


def _reduction(op: OpRecord) -> Rule:
    x, dim = op.inputs[0], argument(op, 1, "dim", (op.kwargs or {}).get("axis"))
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    reduced = {d % max(len(x.shape), 1) for d in dims}
    kept = [1 if d in reduced else size for d, size in enumerate(x.shape)]
    spread = "g.expand_as(x)" if len(reduced) >= len(x.shape) else f"g.reshape({kept}).expand_as(x)"
    forward = f"x.{op.name}({'' if dim is None else dim})"
    if op.name == "sum":
        return Rule(forward, {"x": x}, {"x": spread})
    count = x.numel // max(op.outputs[0].numel, 1)
    return Rule(forward, {"x": x, "n": count}, {"x": f"{spread} / n"})


def _softmax(op: OpRecord) -> Rule | None:
    dim = argument(op, 1, "dim")
    if dim is None:
        return None
    gradient = f"y * (g - (g * y).sum({dim}, keepdim=True))"
    return Rule(f"x.softmax({dim})", {"x": op.inputs[0]}, {"x": gradient})


def _cross_entropy(op: OpRecord) -> Rule | None:
    x, target = op.inputs[:2]
    options = op.kwargs or {}
    plain = len(op.inputs) == 2 and not options.get("label_smoothing")
    if not plain or len(x.shape) != 2 or len(target.shape) != 1:
        return None
    if not target.stats or not 0 <= (target.stats.min or 0) or options["ignore_index"] >= 0:
        return None  # Ignored rows change the count.
    error = f"(x.softmax(1) - one_hot(t, {x.shape[1]}))"
    gradient = {"mean": f"g * {error} / n", "sum": f"g * {error}", "none": f"g[:, None] * {error}"}
    operands = {"x": x, "t": target, "n": x.shape[0]}
    return Rule("cross_entropy(x, t)", operands, {"x": gradient[options["reduction"]]})


_RULES: dict[str, Callable[[OpRecord], Rule | None]] = {
    "add": _binary("u + v", "g", "g"),
    "sub": _binary("u - v", "g", "-g"),
    "rsub": _binary("v - u", "-g", "g"),
    "mul": _binary("u * v", "g * v", "g * u"),
    "div": _binary("u / v", "g / v", "-g * u / v**2"),
    "pow": _binary("u ** v", "g * v * u ** (v - 1)", "g * y * log(u)"),
    "neg": _unary("-x", "-g"),
    "relu": _unary("max(x, 0)", "g * (x > 0)"),
    "tanh": _unary("tanh(x)", "g * (1 - y**2)"),
    "sigmoid": _unary("1 / (1 + exp(-x))", "g * y * (1 - y)"),
    "exp": _unary("exp(x)", "g * y"),
    "log": _unary("log(x)", "g / x"),
    **dict.fromkeys(["matmul", "mm", "bmm", "mv", "dot"], _matmul),
    "linear": _linear,
    "sum": _reduction,
    "mean": _reduction,
    "softmax": _softmax,
    "cross_entropy": _cross_entropy,
}
_FUNCTIONS = {
    "__builtins__": {},
    "one_hot": torch.nn.functional.one_hot,
    "log": lambda a: torch.as_tensor(a).log(),
}


def rule_for(op: OpRecord) -> Rule | None:
    """The rule, with a formula for each operand that needs a gradient."""
    make = _RULES.get(op.name.removesuffix("_"))
    # A loaded op has no `func`. Its rules come from the file as text, and are never evaluated.
    if make is None or op.func is None or not op.outputs or not op.inputs:
        return None
    if any("complex" in str(value.dtype) or None in value.shape for value in op.inputs):
        return None
    rule = make(op)
    if rule is None or not all(
        isinstance(o, ValueRecord | int | float) for o in rule.operands.values()
    ):
        return None
    needed = {
        name: formula
        for name, formula in rule.backward.items()
        if isinstance(operand := rule.operands.get(name), ValueRecord) and operand.requires_grad
    }
    return rule._replace(backward=needed)


def work_out(run: Run, op: OpRecord, rule: Rule) -> Worked | None:
    """Apply a rule to the kept tensors. None if one that it needs was not kept."""
    sources = {**rule.operands, "g": run.grad(op.outputs[0]), "y": op.outputs[0]}
    used = set(re.findall(r"\b\w\b", " ".join(rule.backward.values()))) | {"g"}
    numbers = {
        name: source.tensor if isinstance(source, ValueRecord) else source
        for name, source in sources.items()
        if name in used
    }
    if any(
        n is None or getattr(n, "layout", torch.strided) != torch.strided for n in numbers.values()
    ):
        return None
    try:
        gradients = {
            # An operand that was broadcast gets the sum over the copies that were made of it.
            name: eval(formula, _FUNCTIONS, numbers).sum_to_size(rule.operands[name].shape)
            for name, formula in rule.backward.items()
        }
    except RuntimeError:  # Under autocast the operands have dtypes that do not mix.
        return None
    return Worked(rule, numbers, gradients)
