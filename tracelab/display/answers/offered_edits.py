"""The edits that the explorer offers, as functions and as Python for the user to copy."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from tracelab.storage.schema.protocol import EditRow

_STD = "x.detach().std(correction=0)"
_NOISE = "torch.randn(part.shape, generator=torch.Generator().manual_seed(0)).to(x)"
# For each kind: its description, and the expression that is both evaluated and shown as code.
# `x` is the whole tensor, `part` is what the edit changes, and `given` is the amount or the patch.
_EDITS = {
    "zero": ("Zero {}", "0"),
    "mean": ("Set {} to its mean", "part.mean()"),
    "scale": ("Scale {} by {given}", "given * part"),
    "noise": ("Add noise of {given} std to {}", f"part + given * {_STD} * {_NOISE}"),
    "patch": ("Patch {} from {given}", "given"),
}


def function_of(edit: EditRow, patch: Tensor | None) -> Callable[[Tensor], Tensor]:
    box = _box_of(edit)
    given = edit.amount if patch is None else patch[box]
    _, expression = _EDITS[edit.kind]

    def function(x: Tensor) -> Tensor:
        names = {"x": x, "part": x[box].clone(), "given": given, "torch": torch}
        x[box or ...] = eval(expression, names)
        return x

    function.__name__ = edit.kind
    return function


def description_of(edit: EditRow, name: str, source: str) -> str:
    target = name + (_index_text(edit) if edit.counts else "")
    return _EDITS[edit.kind][0].format(target, given=source or f"{edit.amount:g}")


def code_of(edit: EditRow, trace: str, target: str, patch: str | None) -> str:
    """The last three are Python expressions."""
    index = _index_text(edit)
    given = repr(edit.amount) if patch is None else f"{patch}.tensor{index}"
    _, expression = _EDITS[edit.kind]
    new = expression.replace("given", given)
    lines = [f"    part = x{index}.clone()"] if "part" in expression else []
    lines = ["def edit(x):", *lines, f"    x{index} = {new}", "    return x", ""]
    return "\n".join([*lines, f"edited = {trace}.rerun({{{target}: edit}})"])


def _box_of(edit: EditRow) -> tuple[slice, ...]:
    return tuple(slice(at, at + count) for at, count in zip(edit.starts, edit.counts, strict=True))


def _index_text(edit: EditRow) -> str:
    return f"[{', '.join(f'{part.start}:{part.stop}' for part in _box_of(edit)) or '...'}]"
