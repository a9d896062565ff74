"""What the tracker knows of each live tensor, and of the memory that it lies in."""

from __future__ import annotations

import weakref
from typing import NamedTuple

from torch import Tensor

from tracelab.capture.backward.graph import Edge
from tracelab.capture.values.write_log import LoggedWrite, WriteLog
from tracelab.records import ValueRecord
from tracelab.tensors.store import PRIVATE, Sharing, Storage

_NO_WRITES = WriteLog()  # Most storages are never written to, and share this one.


class TrackedStorage(Storage):
    """A storage, with every write that the trace has seen to it."""

    __slots__ = ("host_address", "open_to", "tensors", "writes")

    def __init__(self, number: int, sharing: Sharing = PRIVATE) -> None:
        self.number, self.sharing, self.snapshots, self.charged = number, sharing, [], 0
        self.is_counted, self.stream = False, None
        self.host_address = 0  # Set if it is plain memory on the CPU.
        self.writes = _NO_WRITES
        self.tensors: list[int] = []  # The `id` of each that has lived in it.
        # What can write to it unseen: "numpy", or "unknown" for whatever has its address.
        self.open_to: str | None = None

    def log(self, write: LoggedWrite) -> None:
        if self.writes is _NO_WRITES:
            self.writes = WriteLog()
        self.writes.append(write)


class Entry(weakref.ref[Tensor]):
    """A weak reference to a tracked tensor, with the state in which it was last seen."""

    __slots__ = ("edge", "storage", "value", "version", "writes_seen")
    edge: Edge | None
    storage: TrackedStorage
    value: ValueRecord
    version: int
    writes_seen: int


class Unlinked(weakref.ref[Tensor]):
    """A weak reference to a result of the fast path. It gets an `Entry` when one is asked for."""

    __slots__ = ("address", "index", "version")
    address: int  # Of its storage.
    index: int  # Of its value.
    version: int


class Alias(NamedTuple):
    """An op returned this tensor untouched. Until then it was the value `before`."""

    entry: Entry
    before: ValueRecord
