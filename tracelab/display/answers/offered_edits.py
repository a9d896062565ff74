"""The edits that the explorer offers, as functions and as Python for the user to copy."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from tracelab.display.answers.subjects import ViewedTensor
from tracelab.storage.schema.protocol import EditKind, EditRow, SubjectRow
from tracelab.tensors.layouts import is_plain

_STD = "x.detach().std(correction=0)"
_NOISE = "torch.randn(part.shape, generator=torch.Generator().manual_seed(0)).to(x)"
# For each kind: its description, and the expression that is both evaluated and shown as code.
# `x` is the whole tensor, `part` is what the edit changes, and `given` is the amount or the patch.
_EDITS: dict[EditKind, tuple[str, str]] = {
    "zero": ("Zero {}", "0"),
    "mean": ("Set {} to its mean", "part.mean()"),
    "scale": ("Scale {} by {given}", "given * part"),
    "noise": ("Add noise of {given} std to {}", f"part + given * {_STD} * {_NOISE}"),
    "patch": ("Patch {} from {given}", "given"),
}


def kinds_for(subject: ViewedTensor) -> list[EditKind]:
    """The edits that mean something for a tensor, and that torch can do with its dtype.

    Arithmetic on ids, labels or booleans gives none. The mean and the spread of a mask's -inf
    would spoil every element.
    """
    value, kept = subject.value, subject.value.tensor
    if None in value.shape or not value.numel or (kept is not None and not is_plain(kept)):
        return []
    kinds: list[EditKind] = ["zero", "patch"]
    if value.dtype.is_floating_point or value.dtype.is_complex:
        stats = None if value.contents and value.contents.is_deferred() else value.stats
        is_finite = subject.is_derived or not stats or not stats.nan + stats.inf
        kinds = list(_EDITS) if is_finite else ["zero", "scale", "patch"]
    possible = []
    for kind in kinds:
        with suppress(RuntimeError, TypeError):
            sample = torch.ones(2, dtype=value.dtype, device="cpu")
            patch = sample.clone() if kind == "patch" else None
            function_of(EditRow(SubjectRow(value.index), kind), patch)(sample)
            possible.append(kind)
    return possible


def function_of(
    edit: EditRow, patch: Tensor | None, shape: tuple[int, ...] | None = None
) -> Callable[[Tensor], Tensor]:
    """`shape` is the one that the box and the patch go by, if the tensor has another."""
    box = _box_of(edit)
    given = edit.amount if patch is None else patch[box]
    _, expression = _EDITS[edit.kind]

    def function(whole: Tensor) -> Tensor:
        x = whole.view(shape) if shape else whole
        names = {"x": x, "part": x[box].clone(), "given": given, "torch": torch}
        x[box or ...] = eval(expression, names)
        return whole

    function.__name__ = edit.kind
    return function


def description_of(edit: EditRow, name: str, source: str) -> str:
    target = name + (_index_text(edit) if edit.counts else "")
    return _EDITS[edit.kind][0].format(target, given=source or f"{edit.amount:g}")


def code_of(
    edit: EditRow, trace: str, target: str, patch: str | None, shape: tuple[int, ...] | None = None
) -> str:
    """`trace`, `target` and `patch` are Python expressions."""
    index = _index_text(edit)
    _, expression = _EDITS[edit.kind]
    new = expression.replace("given", repr(edit.amount) if patch is None else patch + index)
    whole = "whole" if shape else "x"
    lines = [f"def edit({whole}):"]
    lines += [f"    x = whole.view{shape}"] if shape else []
    lines += [f"    part = x{index}.clone()"] if "part" in expression else []
    lines += [f"    x{index} = {new}", f"    return {whole}", ""]
    return "\n".join([*lines, f"edited = {trace}.rerun({{{target}: edit}})"])


def _box_of(edit: EditRow) -> tuple[slice, ...]:
    return tuple(slice(at, at + count) for at, count in zip(edit.starts, edit.counts, strict=True))


def _index_text(edit: EditRow) -> str:
    return f"[{', '.join(f'{part.start}:{part.stop}' for part in _box_of(edit)) or '...'}]"
