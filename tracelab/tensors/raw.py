"""The elements of a tensor as bits.

Some dtypes, such as `bits8` and `uint4`, are nothing else to torch. It can hold and view them. It
cannot convert or compare them, and some it cannot even copy.
"""

from __future__ import annotations

import ctypes
import re
import sys
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.compat.torch_internals import (
    is_sharded,
    on_shards,
    outside_inference_mode,
    unobserved,
)
from tracelab.tensors.layouts import is_plain

Strides = tuple[int, ...] | None  # None stands for those of a contiguous tensor.
RAW_DTYPES = frozenset(
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and re.fullmatch(r"bits.*|u?int[1-7]|float4.*", name)
)
# The process's memory. `MEMORY[p:q]` are the bytes from address p on, in a third of the time that
# `ctypes.string_at` takes. `Tensor.numpy` would not do: it forbids resizing the tensor ever after.
MEMORY: Any = (ctypes.c_char * (sys.maxsize // 2)).from_address(0)
PLAIN_DTYPES = frozenset(
    {torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool}
    | {torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8}
)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the same bits, in a dtype that every kernel takes."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def as_bytes(tensor: Tensor) -> Tensor:
    """A copy as uint8, with one more dimension for the bytes of each element."""
    flat = as_integers(tensor).clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).view(*tensor.shape, tensor.element_size())


def is_in_host_memory(tensor: Tensor, most: int) -> bool:
    """Whether it has from 1 to `most` bytes of plain numbers, which `MEMORY` shows as they are."""
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.is_nested:
        return False
    try:
        if not 0 < tensor.nbytes <= most or tensor.dtype not in PLAIN_DTYPES or tensor.is_neg():
            return False
        # FSDP resizes a storage to 0 while its tensor keeps its shape.
        return tensor.untyped_storage().nbytes() > 0 and tensor.data_ptr() != 0
    except RuntimeError:  # It has no storage.
        return False


def to_bytes(tensor: Tensor) -> tuple[bytes, Strides]:
    """The elements of a tensor that `is_in_host_memory`, and their strides in those bytes."""
    if tensor.is_contiguous():
        pointer = tensor.data_ptr()
        return MEMORY[pointer : pointer + tensor.nbytes], None
    copy = compact_copy(tensor)
    pointer = copy.data_ptr()
    return MEMORY[pointer : pointer + copy.untyped_storage().nbytes()], copy.stride()


@unobserved
def from_bytes(
    contents: bytes, strides: Strides, shape: tuple[int, ...], dtype: torch.dtype
) -> Tensor:
    """Undoes `to_bytes`. torch allocates the result, since rounding can depend on alignment."""
    with outside_inference_mode():
        if strides is None:
            tensor = torch.empty(shape, dtype=dtype, device="cpu")
        else:
            tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    ctypes.memmove(tensor.data_ptr(), contents, len(contents))
    return tensor


@unobserved
def compact_copy(tensor: Tensor) -> Tensor:
    """A copy that does not write out the repeats of an expanded tensor."""
    tensor = tensor.detach()
    if is_plain(tensor):
        strides = tensor.stride()
        if 0 in strides:
            core = tuple(slice(None if stride else 1) for stride in strides)
            return copy_of(tensor[core]).expand(tensor.shape)
    return copy_of(tensor)


def copy_of(tensor: Tensor) -> Tensor:
    """`clone()`, for any dtype, and with no collective for a DTensor."""
    if is_sharded(tensor) and (copy := on_shards(copy_of, tensor)) is not None:
        return copy
    if tensor.dtype in RAW_DTYPES:
        return as_integers(tensor).clone().view(tensor.dtype)
    return tensor.clone()
