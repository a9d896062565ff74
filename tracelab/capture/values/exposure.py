"""Memory that NumPy or a raw pointer can write to, with no op and no new version to show it."""

from __future__ import annotations

from torch import Tensor

from tracelab.capture.values.entries import Entry, TrackedStorage
from tracelab.records import ValueRecord
from tracelab.tensors.checksums import are_equal, checksum
from tracelab.tensors.devices import wait_for
from tracelab.tensors.store import Sharing, Store

# The calls that give a way to write to a tensor and leave its version counter as it is.
EXPOSING_CALLS = (
    Tensor.data.__get__,  # type: ignore[attr-defined]
    *(Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage),
)


class Exposure:
    """Copies the values in such a storage at once, and compares them at each later use."""

    def __init__(self, store: Store, entries: dict[int, Entry]) -> None:
        self._store, self._entries = store, entries
        self._checksums: dict[ValueRecord, Tensor] = {}

    def open(self, storage: TrackedStorage, writer: str) -> None:
        """`writer` is "numpy", or "unknown" for whatever has the address."""
        if storage.open_to or storage.sharing is Sharing.BORROWED:  # A large weight has its seal.
            return
        storage.open_to = writer
        for entry in map(self._entries.get, set(storage.tensors)):
            if entry and entry.storage is storage and (tensor := entry()) is not None:
                self.remember(tensor, entry)
        self._store.preserve(storage)

    def remember(self, tensor: Tensor, entry: Entry) -> None:
        if entry.value.contents:
            wait_for(entry.storage.stream, tensor.device)
            self._checksums[entry.value.original] = checksum(tensor)

    def has_changed(self, tensor: Tensor, entry: Entry) -> bool:
        if (before := self._checksums.get(entry.value.original)) is None:
            return False
        wait_for(entry.storage.stream, tensor.device)
        return not are_equal([(before, checksum(tensor))])[0]
