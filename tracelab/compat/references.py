"""Whether Python code holds a tensor, as opposed to autograd alone.

The answer lies in the reference count. What that count includes differs between versions of Python
and of torch, so it is measured on tensors whose holders are known.
"""

from __future__ import annotations

import sys
import weakref
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.compat.torch_internals import outside_inference_mode, storage_address, unobserved

_C: Any = torch._C
_TensorBase = _C.TensorBase


class _Counts(NamedTuple):
    """Who holds a tensor: how many Python references, and whether any C++ code."""

    references: int
    is_held_by_cpp: bool


def is_held_by_python(reference: weakref.ref[Tensor]) -> bool:
    """True also where this cannot be told, since the caller then makes a copy to be safe."""
    counts = _count(reference)
    if counts is None:
        return False
    unheld = _unheld_count()
    # A live tensor that C++ does not hold must be held by Python.
    return unheld is None or not counts.is_held_by_cpp or counts.references > unheld


def is_memory_shared(aliases: list[Tensor]) -> bool:
    """Whether anything but these tensors, which share a storage, has a hold on that storage."""
    if not hasattr(_C, "_storage_Use_Count"):  # torch 2.6 has it only in builds for CUDA.
        return True
    try:
        holders: int = _C._storage_Use_Count(storage_address(aliases[0]))
    except RuntimeError:  # A sparse tensor has no storage.
        return False
    # One more may be the storage's Python object, which torch keeps once it has been made.
    if holders != len(aliases) + 1:
        return holders > len(aliases)
    return _storage_counts(aliases) != _unshared_storage_counts()


def _storage_counts(aliases: list[Tensor]) -> tuple[int, int]:
    storage = aliases[0].untyped_storage()
    return _C._storage_Use_Count(storage._cdata) - len(aliases), sys.getrefcount(storage)


@cache
@unobserved
def _unshared_storage_counts() -> tuple[int, int]:
    return _storage_counts([torch.zeros(1, device="cpu")])


def _count(reference: weakref.ref[Tensor]) -> _Counts | None:
    tensor: Any = reference()
    if tensor is None:
        return None
    if hasattr(Tensor, "_fix_weakref"):
        # Before torch 2.10, C++ owns the Python object once no variable does. This takes it back.
        _TensorBase._fix_weakref(tensor)
    return _Counts(sys.getrefcount(tensor), _TensorBase._use_count(tensor) > 1)


@cache
@unobserved
def _unheld_count() -> int | None:
    """The count of a tensor that only C++ holds. None if one more holder does not add one."""
    with outside_inference_mode():
        holder = [torch.zeros(2, device="cpu")]
        view, reference = holder[0][1:], weakref.ref(holder[0])  # A view holds its base in C++.
        held = _count(reference)
        holder.clear()
        first, second = _count(reference), _count(reference)
    del view
    if held and first and first == second and held.is_held_by_cpp and first.is_held_by_cpp:
        return first.references if held.references == first.references + 1 else None
    return None
