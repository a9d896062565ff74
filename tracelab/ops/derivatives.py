"""The local rule of backpropagation for common ops, for people who are learning it.

A rule is one expression. It is both what the explorer prints and what is evaluated,
so the two cannot disagree. `g` is the incoming gradient, and `y` is the op's result.

An op may come from an untrusted file, so nothing but whole numbers may go from it into a formula.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from tracelab.ops import entries  # noqa: F401  (The rules below attach to its ops.)
from tracelab.ops.catalogue import argument, operand, rule, spec_of
from tracelab.records import OpRecord, ValueRecord


class DerivativeRule(NamedTuple):
    """The formulas of one op and of its gradients, as Python expressions."""

    forward: str
    operands: dict[str, Any]  # Values and plain numbers, by the names that the formulas use.
    backward: dict[str, str]  # For each operand, its gradient.
    steps: tuple[tuple[str, str], ...] = ()  # Letters for results on the way, with their formulas.


def rule_for(op: OpRecord) -> DerivativeRule | None:
    """The rule, with a formula for each operand that needs a gradient."""
    make = spec_of(op).derivative
    if make is None or op.opaque or not op.outputs or not op.inputs:
        return None
    if any("complex" in str(value.dtype) or None in value.shape for value in op.inputs):
        return None
    try:
        found: DerivativeRule | None = make(op)
    except (AttributeError, LookupError, TypeError):
        return None  # The arguments of a loaded op can be anything.
    if not found or not all(
        isinstance(o, ValueRecord | int | float) for o in found.operands.values()
    ):
        return None
    needed = {
        name: formula
        for name, formula in found.backward.items()
        if isinstance(given := found.operands.get(name), ValueRecord) and given.requires_grad
    }
    return found._replace(backward=needed)


def _binary(name: str, forward: str, for_u: str, for_v: str) -> None:
    @rule("derivative", name)
    def make(op: OpRecord) -> DerivativeRule | None:
        if len(op.args) != 2 or op.kwargs:
            return None  # alpha= and rounding_mode= change the rule.
        return DerivativeRule(forward, {"u": op.args[0], "v": op.args[1]}, {"u": for_u, "v": for_v})


def _unary(name: str, forward: str, gradient: str) -> None:
    rule("derivative", name)(
        lambda op: DerivativeRule(forward, {"x": op.inputs[0]}, {"x": gradient})
    )


_binary("add", "u + v", "g", "g")
_binary("sub", "u - v", "g", "-g")
_binary("rsub", "v - u", "-g", "g")
_binary("mul", "u * v", "g * v", "g * u")
_binary("div", "u / v", "g / v", "-g * u / v**2")
_binary("rdiv", "v / u", "-g * v / u**2", "g / u")
_binary("pow", "u ** v", "g * v * u ** (v - 1)", "g * y * log(u)")
_binary("rpow", "v ** u", "g * y * log(v)", "g * u * v ** (u - 1)")
_unary("neg", "-x", "-g")
_unary("abs", "abs(x)", "g * sign(x)")
_unary("square", "x**2", "g * 2 * x")
_unary("sqrt", "sqrt(x)", "g / (2 * y)")
_unary("reciprocal", "1 / x", "-g * y**2")
_unary("relu", "max(x, 0)", "g * (x > 0)")
_unary("tanh", "tanh(x)", "g * (1 - y**2)")
_unary("sigmoid", "1 / (1 + exp(-x))", "g * y * (1 - y)")
_unary("exp", "exp(x)", "g * y")
_unary("log", "log(x)", "g / x")
_unary("sin", "sin(x)", "g * cos(x)")
_unary("cos", "cos(x)", "-g * sin(x)")


@rule("derivative", "matmul mm bmm mv dot")
def _matmul(op: OpRecord) -> DerivativeRule | None:
    u, v = operand(op), operand(op, "other")
    if not u or not v:
        return None
    for_u, for_v = {
        (False, False): ("g * v", "g * u"),
        (True, False): ("g[..., None] * v", "g[..., None] * u"),
        (False, True): ("(v @ g[..., None])[..., 0]", "u[:, None] * g[..., None, :]"),
        (True, True): ("g @ v.mT", "u.mT @ g"),
    }[len(u.shape) > 1, len(v.shape) > 1]
    return DerivativeRule("u @ v", {"u": u, "v": v}, {"u": for_u, "v": for_v})


@rule("derivative", "linear")
def _linear(op: OpRecord) -> DerivativeRule | None:
    x, weight, bias = (argument(op, name) for name in ("input", "weight", "bias"))
    if len(weight.shape) != 2:
        return None
    for_weight = "g[:, None] * x" if len(x.shape) == 1 else "g.mT @ x"
    return DerivativeRule(
        "x @ W.T + b" if bias else "x @ W.T",
        {"x": x, "W": weight, **({"b": bias} if bias else {})},
        {"x": "g @ W", "W": for_weight, "b": "g"},
    )


@rule("derivative", "sum mean")
def _reduction(op: OpRecord) -> DerivativeRule | None:
    x, dim, name = op.inputs[0], argument(op, "dim"), spec_of(op).name
    dims = [dim] if isinstance(dim, int) else dim or range(len(x.shape))
    if not all(isinstance(each, int) for each in dims):
        return None
    reduced = {d % max(len(x.shape), 1) for d in dims}
    kept = [1 if d in reduced else size for d, size in enumerate(x.shape)]
    spread = f"g{'' if len(reduced) >= len(x.shape) else f'.reshape({kept})'} * ones_like(x)"
    forward = f"x.{name}({'' if dim is None else dim})"
    if name == "sum":
        return DerivativeRule(forward, {"x": x}, {"x": spread})
    count = x.numel // max(op.outputs[0].numel, 1)
    return DerivativeRule(forward, {"x": x, "n": count}, {"x": f"{spread} / n"})


@rule("derivative", "softmax")
def _softmax(op: OpRecord) -> DerivativeRule | None:
    if not isinstance(dim := argument(op, "dim"), int):
        return None
    gradient = f"y * (g - (g * y).sum({dim}, keepdim=True))"
    return DerivativeRule(f"x.softmax({dim})", {"x": op.inputs[0]}, {"x": gradient})


@rule("derivative", "masked_fill")
def _masked_fill(op: OpRecord) -> DerivativeRule:
    operands = {"x": op.inputs[0], "m": argument(op, "mask"), "c": argument(op, "value")}
    backward = {"x": "g.masked_fill(m, 0)", "c": "g.masked_fill(~m, 0)"}
    return DerivativeRule("x.masked_fill(m, c)", operands, backward)


@rule("derivative", "where")
def _where(op: OpRecord) -> DerivativeRule:
    names = {"m": "condition", "u": "input", "v": "other"}
    operands = {letter: argument(op, name) for letter, name in names.items()}
    backward = {"u": "g.masked_fill(~m, 0)", "v": "g.masked_fill(m, 0)"}
    return DerivativeRule("where(m, u, v)", operands, backward)


@rule("derivative", "scaled_dot_product_attention")
def _attention(op: OpRecord) -> DerivativeRule | None:
    """`P` are the weights, `D` is their gradient, and `E` that of the scores."""
    q, k, v, mask = (argument(op, name) for name in ("query", "key", "value", "attn_mask"))
    is_grouped = argument(op, "enable_gqa") and not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
    if argument(op, "dropout_p") or is_grouped or not q.shape[-1]:
        return None  # Its random mask is not kept, and shared heads need a sum of their own.
    scale = argument(op, "scale")
    operands = {"q": q, "k": k, "v": v, "c": q.shape[-1] ** -0.5 if scale is None else scale}
    scores = "S"
    if argument(op, "is_causal"):
        scores += ".masked_fill(ones_like(S).tril() == 0, -inf)"
    if mask is not None:
        operands["m"] = mask
        is_boolean = str(mask.dtype) == "torch.bool"
        scores = f"{scores}.masked_fill(~m, -inf)" if is_boolean else f"({scores} + m)"
    steps = (
        ("S", "q @ k.mT * c"),
        ("P", f"{scores}.softmax(-1)"),
        ("D", "g @ v.mT"),
        ("E", "P * (D - (D * P).sum(-1, keepdim=True))"),
    )
    backward = {"q": "E @ k * c", "k": "E.mT @ q * c", "v": "P.mT @ g", "m": "E"}
    return DerivativeRule("P @ v", operands, backward, steps)


def _reduction_of(loss: OpRecord) -> str | None:
    """None where the older flags, size_average and reduce, overrule it."""
    is_plain = argument(loss, "size_average") is None and argument(loss, "reduce") is None
    return argument(loss, "reduction") if is_plain else None  # type: ignore[no-any-return]


@rule("derivative", "mse_loss")
def _mse_loss(op: OpRecord) -> DerivativeRule | None:
    if len(op.inputs) != 2 or _reduction_of(op) not in ("mean", "sum", "none"):
        return None
    x, target = argument(op, "input"), argument(op, "target")
    if tuple(x.shape) != tuple(target.shape):
        return None
    forward, by = {
        "mean": ("((x - t)**2).mean()", " / n"),
        "sum": ("((x - t)**2).sum()", ""),
        "none": ("(x - t)**2", ""),
    }[argument(op, "reduction")]
    backward = {"x": f"g * 2 * (x - t){by}", "t": f"g * 2 * (t - x){by}"}
    return DerivativeRule(forward, {"x": x, "t": target, "n": x.numel}, backward)


@rule("derivative", "cross_entropy")
def _cross_entropy(op: OpRecord) -> DerivativeRule | None:
    x, target, reduction = argument(op, "input"), argument(op, "target"), _reduction_of(op)
    is_plain = len(op.inputs) == 2 and reduction and not argument(op, "label_smoothing")
    if not is_plain or len(x.shape) != 2 or len(target.shape) != 1:
        return None
    if not target.stats or (target.stats.min or 0) < 0 or argument(op, "ignore_index", -100) >= 0:
        return None  # Ignored rows change the count.
    error = f"(x.softmax(1) - one_hot(t, {x.shape[1]}))"
    gradient = {"mean": f"g * {error} / n", "sum": f"g * {error}", "none": f"g[:, None] * {error}"}
    operands = {"x": x, "t": target, "n": x.shape[0]}
    return DerivativeRule("cross_entropy(x, t)", operands, {"x": gradient[str(reduction)]})
