"""Tells whether memory that other code can write to still holds what it held.

A version counter misses writes through `.data`, NumPy or a pointer, and those of fused kernels.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from torch import Tensor

from tracelab.compat.torch_internals import unobserved
from tracelab.tensors.checksums import are_equal, checksum
from tracelab.tensors.layouts import is_plain


class Seal(NamedTuple):
    """The checksum of a tensor. It fits the tensor itself, and any copy of it."""

    checksum: Tensor
    strides: tuple[int, ...] | None  # The elements were read in this order, which needs no copy.


Memo = dict[Any, tuple[Tensor, Tensor]]  # The tensor is held so that its address is not reused.


class _Verified(NamedTuple):
    """The checksums and the results that one `reading_once` block has computed."""

    memo: Memo
    results: dict[int, tuple[Seal, bool]]  # By the seal's `id`.


_reading: ContextVar[_Verified | None] = ContextVar("reading", default=None)


@contextmanager
def reading_once() -> Iterator[None]:
    """Within this block each tensor is verified once. Nothing may write to them meanwhile."""
    token = _reading.set(_reading.get() or _Verified({}, {}))
    try:
        yield
    finally:
        _reading.reset(token)


@unobserved
def seal_of(tensor: Tensor, memo: Memo | None = None) -> Seal:
    """With a `memo`, a transpose or a reshape takes the checksum of its base from there."""
    strides = tensor.stride() if is_plain(tensor) and not tensor.is_quantized else None
    return Seal(_checksum(tensor, strides, {} if memo is None else memo), strides)


@unobserved
def are_intact(sealed: Sequence[tuple[Tensor, Seal]]) -> list[bool]:
    """Whether each tensor still matches its seal. It takes one transfer from each device."""
    memo, results = _reading.get() or _Verified({}, {})
    if new := [(data, seal) for data, seal in sealed if id(seal) not in results]:
        pairs = [(_checksum(data, seal.strides, memo), seal.checksum) for data, seal in new]
        for (_, seal), is_intact in zip(new, are_equal(pairs), strict=True):
            results[id(seal)] = seal, is_intact
    return [results[id(seal)][1] for _, seal in sealed]


@unobserved
def memo_of(tensor: Tensor | None, seal: Seal | None) -> Memo:
    """A memo that knows one checksum."""
    if tensor is None or seal is None:
        return {}
    key, ordered = _in_order(tensor, seal.strides)
    return {key: (ordered, seal.checksum)}


def _checksum(tensor: Tensor, strides: tuple[int, ...] | None, memo: Memo) -> Tensor:
    key, ordered = _in_order(tensor, strides)
    if key not in memo:
        memo[key] = ordered, checksum(ordered)
    return memo[key][1]


def _in_order(tensor: Tensor, strides: tuple[int, ...] | None) -> tuple[object, Tensor]:
    """A view with its axes in the order of `strides`, and a key for the elements that it reads."""
    if strides is None:
        return id(tensor), tensor
    if 0 in strides:  # The repeats of an expanded tensor add nothing.
        tensor = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    if list(strides) != sorted(strides, reverse=True):
        tensor = tensor.permute(sorted(range(len(strides)), key=lambda axis: -strides[axis]))
    extent = tensor.numel() if tensor.is_contiguous() else (tensor.shape, tensor.stride())
    reading = tensor.dtype, tensor.is_conj(), tensor.is_neg()
    return (tensor.device, tensor.data_ptr(), extent, reading), tensor
