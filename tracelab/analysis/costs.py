"""Time, memory and arithmetic, for any stretch of ops."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from torch.utils import flop_counter

from tracelab.analysis.dataflow import argument
from tracelab.records import OpRecord, Run


def _product(a: Any, b: Any, out: Any, /) -> int:
    """Any matrix product is one `mm` whose rows are the elements of the result."""
    return int(flop_counter.mm_flop((math.prod(out), a[-1]), (a[-1], 1)))


def _convolution(transposed: bool) -> Callable[..., int]:
    def count(x: Any, weight: Any, out: Any) -> int:
        batch = (1,) * (len(weight) - len(x))
        return int(
            flop_counter.conv_flop_count([*batch, *x], list(weight), [*batch, *out], transposed)
        )

    return count


def _attention(query: Any, key: Any, out: Any, /) -> int:
    heads = math.prod(query[:-2])
    shapes = [query[-2:], key[-2:], (key[-2], out[-1])]
    return int(flop_counter.sdpa_flop_count(*((1, heads, *shape) for shape in shapes)))


_FORMULAS: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["linear", "matmul", "mm", "bmm", "addmm", "baddbmm"], _product),
    **dict.fromkeys(["conv1d", "conv2d", "conv3d"], _convolution(False)),
    **dict.fromkeys([f"conv_transpose{n}d" for n in "123"], _convolution(True)),
    "scaled_dot_product_attention": _attention,
}


def flops(op: OpRecord) -> int:
    """By torch's formulas, which count matrix products, convolutions and attention."""
    if op.name not in _FORMULAS or not op.outputs or len(op.inputs) < 2 or op.opaque:
        return 0
    first = int(op.name in ("addmm", "baddbmm"))
    operands = [argument(op, first + i, "") for i in (0, 1)]
    a, b = operands if all(operands) else op.inputs[first:][:2]
    shapes = [a.shape, b.shape, op.outputs[0].shape]
    return 0 if any(None in shape for shape in shapes) else _FORMULAS[op.name](*shapes)


def new_bytes(op: OpRecord) -> int:
    """The memory that the op's results take. A view or an in-place result takes none."""
    total = 0
    for value in op.outputs:
        if value.storage == value.index:
            total += value.numel * getattr(value.dtype, "itemsize", 0)
    return total


def running_totals(run: Run) -> dict[str, list[float]]:
    """Subtract two entries to get the cost of the ops between them."""
    measures: dict[str, Callable[[OpRecord], float]] = {
        "seconds": lambda op: op.seconds,
        "bytes": new_bytes,
        "flops": flops,
    }
    return {name: [0, *accumulate(map(measure, run.ops))] for name, measure in measures.items()}
