"""The memory of the process: how large it is, and handing back what the C library would keep."""

from __future__ import annotations

import ctypes
import mmap
import sys
from contextlib import suppress
from typing import NamedTuple

_STEP_BYTES = 8 * 2**20
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class ProcessSize(NamedTuple):
    """In bytes."""

    address_space: int
    resident: int


def process_size() -> ProcessSize | None:
    """None where the system has no `/proc`."""
    with suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        address_space, resident, *_ = file.read(64).split()
        return ProcessSize(int(address_space) * mmap.PAGESIZE, int(resident) * mmap.PAGESIZE)
    return None


class Trimmer:
    """Keeps the process from growing while tracelab lets go of one large tensor after another.

    A tensor's memory is aligned, so glibc looks for a block a little larger than the tensor. With
    small records on both sides, the block of a freed tensor is too small for the next one of its
    size, and the heap grows by a tensor each time. `malloc_trim` releases the pages of such blocks.

    Released pages are slow to use again, so it trims only when the address space reaches a new
    peak. It does nothing without glibc.
    """

    def __init__(self) -> None:
        self._unchecked_bytes = 0
        self._peak: int | None = None

    def note_short_lived(self, nbytes: int) -> None:
        """So many bytes of tensors have just been freed, or soon will be."""
        self._unchecked_bytes += nbytes
        if _malloc_trim is None or self._unchecked_bytes < _STEP_BYTES:
            return
        self._unchecked_bytes, size = 0, _address_space_bytes()
        if self._peak is None:
            self._peak = size
        elif size >= self._peak + _STEP_BYTES:
            self._peak = size
            _malloc_trim(ctypes.c_size_t(0))


def _address_space_bytes() -> int:
    size = process_size()
    return size.address_space if size else 0
