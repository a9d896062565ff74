"""Tensors whose elements torch knows only as bits, such as `bits8` and `uint4`.

It can hold and view them. It cannot convert or compare them, and some it cannot even copy.
"""

from __future__ import annotations

import re

import torch
from torch import Tensor

from tracelab.compat.torch_internals import is_sharded, on_shards

RAW_DTYPES = frozenset(
    dtype
    for name, dtype in vars(torch).items()
    if isinstance(dtype, torch.dtype) and re.fullmatch(r"bits.*|u?int[1-7]|float4.*", name)
)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_integers(tensor: Tensor) -> Tensor:
    """A view of the same bits, in a dtype that every kernel takes."""
    return tensor.detach().view(_INTEGERS[tensor.element_size()])


def as_bytes(tensor: Tensor) -> Tensor:
    """A copy as uint8, with one more dimension for the bytes of each element."""
    flat = as_integers(tensor).clone(memory_format=torch.contiguous_format).view(-1)
    return flat.view(torch.uint8).view(*tensor.shape, tensor.element_size())


def copy_of(tensor: Tensor) -> Tensor:
    """`clone()`, for any dtype, and with no collective for a DTensor."""
    if is_sharded(tensor) and (copy := on_shards(copy_of, tensor)) is not None:
        return copy
    if tensor.dtype in RAW_DTYPES:
        return as_integers(tensor).clone().view(tensor.dtype)
    return tensor.clone()
