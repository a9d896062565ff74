"""Knows which entry of the tape made each live tensor, through views and writes."""

from __future__ import annotations

from functools import partial
from typing import Any

from torch import Tensor, nn

from tracelab.capture.watch.entries import Entry, Outside, Place
from tracelab.compat import torch_internals as internals
from tracelab.tensors.layouts import address_of, version_or_none
from tracelab.tensors.leaves import detached, is_leaf
from tracelab.tensors.raw import copy_of
from tracelab.tensors.references import TensorReference
from tracelab.tensors.snapshots import storage_bytes

_HELD_BYTES = 16 * 2**20
_COPIED_BYTES = 64 * 2**20  # In one step.


@internals.unobserved
def _copy_of(tensor: Tensor) -> Tensor:
    return copy_of(tensor.detach())


class Memory:
    """What the views of one storage have in common."""

    __slots__ = ("address", "is_stale", "outside", "writer")

    def __init__(self, address: int | None, outside: Outside | None = None) -> None:
        self.address = address
        self.outside = outside  # Set if the storage was there before the tape saw it.
        self.writer: Entry | None = None
        self.is_stale = False  # Something has written to it that is not on the tape.

    def spoil(self) -> None:
        self.is_stale = True
        if self.outside:
            self.outside.is_overwritten = True


class Known(TensorReference):
    """A live tensor that the tape has met."""

    __slots__ = ("memory", "oldest", "place")
    memory: Memory
    oldest: int
    place: Place


class Places:
    """It holds results weakly. What came from outside it holds up to a limit, for one step.

    A running total, as in `correct += hits.sum()`, depends on every batch so far. So whenever
    enough bytes have come from outside, the oldest places without a graph are forgotten. To forget
    is always safe: such a tensor then counts as one from outside.
    """

    def __init__(self) -> None:
        self.known: dict[int, Known] = {}  # By the `id` of the tensor.
        self.serial = 0  # Of the newest entry.
        self._held_bytes = self._copied_bytes = self._last_sweep = 0

    def find(self, tensor: Tensor) -> Known | None:
        known = self.known.get(id(tensor))
        if known is None or known() is not tensor or known.memory.is_stale:
            return None
        outside = known.memory.outside
        if outside and outside.copy is None and outside.tensor is tensor:
            return known if version_or_none(tensor) == outside.version else None
        return known

    def add_outside(self, tensor: Tensor, is_in_model: bool) -> Known:
        """Inside a model a tensor with a graph is an activation. To hold it would cost memory."""
        if is_leaf(tensor):
            outside = Outside(tensor)
        else:
            outside = Outside(None if is_in_model else detached(tensor).requires_grad_())
        if outside.tensor is not None and not isinstance(tensor, nn.Parameter):
            self._held_bytes += storage_bytes(tensor)
            if self._held_bytes > _HELD_BYTES:
                self._forget_old()
        return self.put(tensor, Place(outside), Memory(address_of(tensor), outside), self.serial)

    def put(self, tensor: Tensor, place: Place, memory: Memory, oldest: int) -> Known:
        forget: Any = partial(self.known.pop, id(tensor))  # Its second argument is the default.
        known = self.known[id(tensor)] = Known(tensor, forget)
        known.place, known.memory, known.oldest = place, memory, oldest
        return known

    def place_of(self, known: Known, tensor: Tensor) -> Place:
        """As an entry takes the tensor now."""
        place, origin = known.place, known.place.origin
        if (
            type(origin) is Entry
            and not origin.grad_enabled
            and not place.is_cut
            and tensor.requires_grad
        ):
            if isinstance(internals.node_of(tensor), internals.FunctionContext):
                place = Place(origin, place.number, place.writer, is_cut=True)
        if place.writer is not known.memory.writer:
            place = Place(origin, place.number, known.memory.writer, place.is_cut, place.likeness)
        known.place = place
        return place

    def keep_before_write(self, memory: Memory, most_bytes: float) -> bool:
        """Copy memory from outside. False if that would cost too much."""
        outside = memory.outside
        if outside is None or outside.tensor is None or outside.copy is not None:
            return True
        size = storage_bytes(outside.tensor)
        if size > most_bytes or self._copied_bytes + size > _COPIED_BYTES:
            return False
        self._copied_bytes += size
        outside.copy = _copy_of(outside.tensor)
        return True

    def forget_weights(self) -> None:
        """A fused optimizer changes them without a new version."""
        for known in list(self.known.values()):
            if (outside := known.memory.outside) and isinstance(outside.tensor, nn.Parameter):
                known.memory.is_stale = True

    def clear(self) -> None:
        self.known.clear()
        self._held_bytes = self._copied_bytes = 0

    def _forget_old(self) -> None:
        for key, known in list(self.known.items()):
            if known.oldest < self._last_sweep and (tensor := known()) is not None:
                if not tensor.requires_grad:
                    self.known.pop(key, None)
        self._held_bytes, self._last_sweep = 0, self.serial
