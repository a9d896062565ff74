"""Tensors that a collective is still filling. They are read only when it has finished.

tracelab never waits for one: the other ranks may be waiting for what this rank does next.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from tracelab.capture.values.entries import Entry
from tracelab.compat import collectives
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import unobserved
from tracelab.records import OpRecord, ValueRecord
from tracelab.tensors.layouts import NO_VERSION, address_of, version_or_none
from tracelab.tensors.snapshots import Snapshot
from tracelab.tensors.store import Store

_UNFINISHED = "A collective was still writing to it."


@dataclass(eq=False)
class _Transfer:
    """The collectives that write to one storage, and the values that wait for them."""

    works: list[Any] = field(default_factory=list)  # torch's handles, until `wait` returns.
    is_functional: bool = False  # Such a collective gives out no handle.
    waiting: list[tuple[Tensor, Entry, ValueRecord]] = field(default_factory=list)

    def is_done(self) -> bool:
        if self.is_functional and not collectives.are_functional_collectives_done():
            return False
        return all(work.is_completed() for work in self.works)


class Transfers:
    """A value in such a tensor has no contents at first. It gets them once they are complete."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.running: dict[int | None, _Transfer] = {}  # By the address of the storage.

    def begin(self, op: OpRecord, tensors: list[Tensor], result: Any) -> None:
        """`op` has started to fill these tensors, or has waited for them."""
        is_functional = op.qualified.startswith(collectives.COLLECTIVE_OPERATORS)
        for address in {address for tensor in tensors for address in _addresses(tensor)}:
            transfer = self.running.setdefault(address, _Transfer())
            if is_functional:
                transfer.is_functional = op.name != "wait_tensor"
            elif result is not None:
                transfer.works.append(result)
            if is_functional and not transfer.is_functional:
                self._finish_if_done(address)

    def note_subclass(self, tensor: Tensor) -> None:
        """A DTensor starts its collectives inside its own ops, where they do not show."""
        if collectives.is_arriving(tensor) and not collectives.are_functional_collectives_done():
            for address in _addresses(tensor):
                self.running.setdefault(address, _Transfer()).is_functional = True

    @unobserved
    def postpone(self, tensor: Tensor, entry: Entry) -> bool:
        """If the tensor is being filled, let its new value wait for that."""
        transfer = next(filter(None, map(self.running.get, _addresses(tensor))), None)
        if transfer:
            transfer.waiting.append((tensor.detach(), entry, entry.value))
            entry.value.contents = Snapshot(None, NO_VERSION, _UNFINISHED)
            entry.version = NO_VERSION  # The backend's own thread may bump it.
        return transfer is not None

    def is_filling(self, tensor: Tensor) -> bool:
        return bool(self.running) and not self.running.keys().isdisjoint(_addresses(tensor))

    def note_wait(self, work: Any) -> None:
        """The code has waited for `work`. Even on a GPU, any later read comes after it."""
        for address, transfer in list(self.running.items()):
            if any(each is work for each in transfer.works):
                transfer.works = [each for each in transfer.works if each is not work]
                self._finish_if_done(address)

    def poll(self, tensor: Tensor) -> None:
        """Look for finished collectives. The code may have waited unseen, as on a future."""
        for address in _addresses(tensor):
            self._finish_if_done(address)

    def before_write(self, tensor: Tensor) -> None:
        """Values that still wait get no contents, since the write will replace them."""
        for address in _addresses(tensor):
            self._finish_if_done(address)
            if transfer := self.running.get(address):
                transfer.waiting.clear()

    def end(self) -> None:
        for address in list(self.running):
            self._finish_if_done(address)
        self.running.clear()

    @unobserved
    def _finish_if_done(self, address: int | None) -> None:
        if (transfer := self.running.get(address)) and transfer.is_done():
            del self.running[address]
            for tensor, entry, value in transfer.waiting:
                entry.version, entry.storage.stream = version_or_none(tensor), None
                value.contents = self.store.hold(tensor, entry.storage, entry.version)
                entry.value.contents = value.contents  # An op may have returned it untouched.
                if entry.storage.open_to:
                    self.store.preserve(entry.storage)


@unobserved
def _addresses(tensor: Tensor) -> list[int | None]:
    return [address_of(part) for part in internals.plain_parts(tensor)]
