"""The edits that the explorer offers, each as a function and as the Python that does the same."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.storage.schema.protocol import EditRow

_NOISE = "torch.randn(part.shape, generator=torch.Generator().manual_seed(0)).to(x)"


class _Offer(NamedTuple):
    """`x` is the whole tensor, and `part` is what the edit changes."""

    verb: str
    code: str
    compute: Callable[[Tensor, Tensor, Any], Any]  # From `x`, `part`, and the amount or the patch.


def _with_noise(x: Tensor, part: Tensor, amount: float) -> Tensor:
    noise = torch.randn(part.shape, generator=torch.Generator().manual_seed(0)).to(x)
    return part + amount * x.detach().std(correction=0) * noise


_OFFERS = {
    "zero": _Offer("Zero {}", "0", lambda x, part, _: 0),
    "mean": _Offer("Set {} to its mean", "part.mean()", lambda x, part, _: part.mean()),
    "scale": _Offer("Scale {} by {given}", "{given} * part", lambda x, part, by: by * part),
    "noise": _Offer(
        "Add noise of {given} std to {}",
        f"part + {{given}} * x.detach().std(correction=0) * {_NOISE}",
        _with_noise,
    ),
    "patch": _Offer("Patch {} from {given}", "{given}", lambda x, part, patch: patch.to(x.device)),
}


def function_of(edit: EditRow, patch: Tensor | None) -> Callable[[Tensor], Tensor]:
    box = tuple(
        slice(start, start + count) for start, count in zip(edit.starts, edit.counts, strict=True)
    )
    given = edit.amount if patch is None else patch[box]

    def function(x: Tensor) -> Tensor:
        x[box or ...] = _OFFERS[edit.kind].compute(x, x[box].clone(), given)
        return x

    function.__name__ = edit.kind
    return function


def description_of(edit: EditRow, name: str, source: str) -> str:
    target = name + (_index_text(edit) if edit.counts else "")
    return _OFFERS[edit.kind].verb.format(target, given=source or f"{edit.amount:g}")


def code_of(edit: EditRow, trace: str, target: str, patch: str | None) -> str:
    """The last three are Python expressions."""
    index = _index_text(edit)
    given = repr(edit.amount) if patch is None else f"{patch}.tensor{index}"
    new = _OFFERS[edit.kind].code.format(given=given)
    lines = [f"    part = x{index}.clone()"] if "part" in _OFFERS[edit.kind].code else []
    lines = ["def edit(x):", *lines, f"    x{index} = {new}", "    return x", ""]
    return "\n".join([*lines, f"edited = {trace}.rerun({{{target}: edit}})"])


def _index_text(edit: EditRow) -> str:
    ranges = (
        f"{start}:{start + count}" for start, count in zip(edit.starts, edit.counts, strict=True)
    )
    return f"[{', '.join(ranges) or '...'}]"
