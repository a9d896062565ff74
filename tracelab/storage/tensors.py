"""Tensors in a trace file: one safetensors member each, read when they are asked for."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from tracelab.compat.torch_internals import is_wrapper
from tracelab.records import Stats, ValueRecord
from tracelab.storage.archive import blaming
from tracelab.storage.members import Members
from tracelab.tensors.raw import PLAIN_DTYPES, as_bytes, is_in_host_memory, to_bytes
from tracelab.tensors.snapshots import SmallCopy

_LAYOUTS = ("sparse_coo", "sparse_csr", "sparse_csc")
_SMALL_BYTES = 2**16 if sys.byteorder == "little" else 0  # Up to this, bytes are copied as is.


def member_name(value: ValueRecord) -> str:
    return f"tensors/{value.original.index}.safetensors"


def member_of(value: ValueRecord) -> bytes | None:
    """The contents of a value's member. None if a file cannot hold its tensor."""
    if _SMALL_BYTES and type(value.contents) is SmallCopy and (packed := value.contents.packed()):
        return _header(value.shape, value.dtype) + packed
    if (tensor := value.tensor) is None:
        return None
    if is_in_host_memory(tensor, _SMALL_BYTES) and tensor.is_contiguous():
        return _header(tensor.shape, tensor.dtype) + to_bytes(tensor)[0]
    return _serialised(tensor) if _is_storable(tensor) else None


def _is_storable(tensor: Tensor) -> bool:
    layout = str(tensor.layout).removeprefix("torch.")
    if tensor.is_nested:  # It is stored by rows, which do not say that it was transposed.
        is_transposed = layout == "jagged" and type(tensor.shape[1]) is int
        return not is_transposed and tensor.size(0) > 0
    if layout in ("sparse_csr", "sparse_csc") and tensor.dim() > 2:
        return False
    return not is_wrapper(tensor) and layout in ("strided", *_LAYOUTS) and not tensor.is_quantized


def _serialised(tensor: Tensor) -> bytes:
    layout = str(tensor.layout).removeprefix("torch.")
    if tensor.is_nested:
        parts = {f"{layout}.{row}": part for row, part in enumerate(tensor.unbind())}
    elif layout in _LAYOUTS:
        coo = tensor.to_sparse().coalesce()
        parts = {"indices": coo.indices(), layout: coo.values()}
    else:
        parts = {"tensor": tensor}
    for name, part in parts.items():
        part = part.as_subclass(Tensor).cpu().resolve_conj().resolve_neg()
        part = torch.view_as_real(part) if part.is_complex() else part
        # Every release of safetensors reads the plain dtypes. Any other is stored as its bytes.
        part = part if part.dtype in PLAIN_DTYPES else as_bytes(part)
        parts[name] = part.clone() if len(parts) > 1 and part.is_contiguous() else part.contiguous()
    return safetensors.torch.save(parts)


@lru_cache(1024)
def _header(shape: tuple[int, ...], dtype: torch.dtype) -> bytes:
    """What safetensors writes before the elements. Making it costs more than a small tensor."""
    example = torch.zeros(shape, dtype=dtype, device="cpu")
    whole = safetensors.torch.save({"tensor": example})
    return whole[: len(whole) - example.nbytes]


def _from_bytes(data: bytes, value: ValueRecord) -> Tensor:
    try:
        parts = safetensors.torch.load(data)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    indices = parts.pop("indices", None)
    if value.dtype not in PLAIN_DTYPES and not value.dtype.is_complex:
        parts = {name: _with_dtype(part, value.dtype) for name, part in parts.items()}
    if value.dtype.is_complex:
        parts = {name: torch.view_as_complex(part) for name, part in parts.items()}
    name, first = next(iter(parts.items()))
    kind = name.partition(".")[0]
    layout: Any = getattr(torch, kind) if kind in ("strided", "jagged", *_LAYOUTS) else None
    if "." in name:
        rows = [parts[f"{kind}.{row}"] for row in range(len(parts))]
        return torch.nested.nested_tensor(rows, layout=layout)
    if indices is not None:
        shape: Any = value.shape
        coo = torch.sparse_coo_tensor(indices, first, shape, check_invariants=True)
        return coo.coalesce().to_sparse(layout=layout)
    if (first.shape, first.dtype) != (value.shape, value.dtype):
        raise ValueError(f"{member_name(value)} does not match its description")
    return first


def _with_dtype(part: Tensor, dtype: torch.dtype) -> Tensor:
    """Undoes `as_bytes`. Older files hold `uint16`, `float8_e5m2` and their like as they are."""
    if part.dtype != torch.uint8 or part.shape[-1:] != (dtype.itemsize,):
        return part
    return part.flatten().view(dtype).view(part.shape[:-1])


class StoredContents:
    """The contents of a loaded value. Its tensor is read from the file each time.

    A read raises ValueError if the member is damaged, or if the file no longer has it.
    """

    def __init__(
        self, members: Members, value: ValueRecord, stats: Stats | None, absence: str | None
    ) -> None:
        self._members = members
        # A copy without contents, so that the record and this object form no cycle.
        self._value = ValueRecord(value.original.index, value.shape, value.dtype, value.device)
        self._stats = stats
        self._absence = absence
        if absence is None and not isinstance(value.dtype, torch.dtype):
            self._absence = f"This version of torch has no dtype {value.dtype}."
        if absence is None:
            entry = members.entries[member_name(value)]
            # The rows of a nested tensor are not described, so those must not be compressed.
            most = value.numel * (8 * len(value.shape) + 16) + 4096
            if entry.file_size > max(most, entry.compress_size):
                raise ValueError(f"{entry.filename} is past the limit for a tensor of its shape")
            members.reserve(entry.filename)

    def stats(self) -> Stats | None:
        return self._stats

    def tensor(self) -> Tensor | None:
        if self._absence is not None:
            return None
        with blaming(self._members.path):
            return _from_bytes(self._members.read(member_name(self._value)), self._value)

    def absence(self) -> str | None:
        return self._absence

    def is_deferred(self) -> bool:
        return False
