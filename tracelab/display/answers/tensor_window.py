"""Cuts the part of a tensor that the viewer shows. Nothing else is copied or converted."""

from __future__ import annotations

from collections.abc import Iterator

import numpy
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
    tensor = _real(tensor.to_dense() if tensor.is_sparse else tensor)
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
        for start, part in _chunks(tensor):
            if (hits := test(part)).any():
                return _index_of(start + int(hits.byte().argmax()), tensor)
    return None


def extreme(tensor: Tensor, is_largest: bool) -> list[int] | None:
    """The index of the first of the largest, or smallest, finite numbers that a window shows."""
    if tensor.is_sparse:
        return _extreme_of_sparse(tensor, is_largest)
    best, found = None, None
    for start, part in _chunks(tensor):
        numbers = _real(part).cpu()
        # A float64 cannot tell large integers apart.
        numbers = numbers if numbers.dtype == torch.int64 else numbers.double()
        (places,) = numbers.isfinite().nonzero(as_tuple=True)
        if len(places):
            at = int(places[numbers[places].argmax() if is_largest else numbers[places].argmin()])
            number = numbers[at].item() * (1 if is_largest else -1)
            if best is None or number > best:
                best, found = number, _index_of(start + at, tensor)
    return found


def _extreme_of_sparse(tensor: Tensor, is_largest: bool) -> list[int] | None:
    """Of the zeros that it leaves out, the first stands for all."""
    stored = tensor.coalesce()
    rows = stored.indices().mT.cpu().numpy()
    outer = tuple(tensor.shape[: stored.sparse_dim()])
    places = numpy.ravel_multi_index(tuple(rows.T), outer)
    gap, values = int((places == numpy.arange(len(places))).sum()), stored.values()
    if gap < numpy.prod(outer):
        rows = numpy.insert(rows, gap, numpy.unravel_index(gap, outer), 0)
        values = torch.cat([values[:gap], values.new_zeros(1, *values.shape[1:]), values[gap:]])
    found = extreme(values, is_largest)
    return found and [*rows[found[0]].tolist(), *found[1:]]


def _real(tensor: Tensor) -> Tensor:
    tensor = as_integers(tensor) if tensor.dtype in RAW_DTYPES else tensor
    tensor = tensor.dequantize() if tensor.is_quantized else tensor
    return tensor.abs() if tensor.is_complex() else tensor


def _chunks(tensor: Tensor, start: int = 0) -> Iterator[tuple[int, Tensor]]:
    """Flat stretches of its elements, each with its offset. No large tensor is copied whole."""
    if tensor.numel() <= _CHUNK:
        yield start, tensor.flatten()
        return
    size = tensor.numel() // len(tensor)
    rows = max(1, _CHUNK // size)
    for at in range(0, len(tensor), rows):
        yield from _chunks(tensor[at] if rows == 1 else tensor[at : at + rows], start + at * size)


def _index_of(offset: int, tensor: Tensor) -> list[int]:
    return [int(at) for at in numpy.unravel_index(offset, tensor.shape)]
