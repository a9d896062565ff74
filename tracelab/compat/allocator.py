"""How much memory the process has."""

from __future__ import annotations

import mmap
from contextlib import suppress
from typing import NamedTuple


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
