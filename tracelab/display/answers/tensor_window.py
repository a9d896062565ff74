"""Cuts the part of a tensor that the viewer shows. Nothing else is copied or converted."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tracelab.compat.torch_internals import is_wrapper
from tracelab.facts.describe import absence_of
from tracelab.records import ValueRecord
from tracelab.tensors.raw import RAW_DTYPES, as_integers

_MOST_CELLS = 2**18
_CHUNK = 2**22


def readable(value: ValueRecord) -> Tensor:
    tensor = value.tensor
    if tensor is None:
        raise ValueError(absence_of(value))
    if tensor.is_nested or is_wrapper(tensor):
        raise ValueError(
            "The viewer cannot show a nested or a wrapped tensor. Copy its expression."
        )
    return tensor.as_subclass(Tensor) if tensor.layout == torch.strided else tensor.to_sparse()  # type: ignore[no-any-return]


def window(
    tensor: Tensor, starts: list[int], counts: list[int], axes: list[int]
) -> tuple[list[int], bytes]:
    """A box of elements as float64, with `axes` first. A complex tensor gives magnitudes."""
    tensor = as_integers(tensor) if tensor.dtype in RAW_DTYPES else tensor
    for dim, (start, count) in enumerate(zip(starts, counts, strict=True)):
        count = min(count, tensor.shape[dim] - start)
        narrow = torch.narrow_copy if tensor.is_sparse else torch.narrow
        tensor = narrow(tensor, dim, start, count)
    if tensor.numel() > _MOST_CELLS:
        raise ValueError(f"A window holds at most {_MOST_CELLS:,} elements.")
    tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    tensor = tensor.abs() if tensor.is_complex() else tensor
    tensor = tensor.permute([*axes, *(dim for dim in range(tensor.dim()) if dim not in axes)])
    # `numpy` makes a tensor unresizable, so it must get a copy and never the user's own memory.
    return list(tensor.shape), tensor.cpu().to(torch.float64, copy=True).numpy().tobytes()


def first_non_finite(tensor: Tensor) -> list[int] | None:
    """The index of the first NaN, or if there is none, of the first inf."""
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        found = first_non_finite(tensor.values())
        return found and [*tensor.indices()[:, found[0]].tolist(), *found[1:]]
    for test in (torch.isnan, torch.isinf):
        if (index := _first(tensor, test)) is not None:
            return index
    return None


def _first(tensor: Tensor, test: Any) -> list[int] | None:
    if tensor.numel() <= _CHUNK:
        hits = test(tensor)
        if not hits.any():
            return None
        return [int(i) for i in torch.unravel_index(hits.flatten().byte().argmax(), tensor.shape)]
    rows = max(1, _CHUNK * len(tensor) // tensor.numel())
    for start in range(0, len(tensor), rows):
        part = tensor[start] if rows == 1 else tensor[start : start + rows]
        if (index := _first(part, test)) is not None:
            return [start, *index] if rows == 1 else [start + index[0], *index[1:]]
    return None
