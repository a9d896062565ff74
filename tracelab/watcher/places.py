"""Knows which entry of the tape made each live tensor, and which entries wrote to it since."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, nn

from tracelab.capture.results import Template
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import no_torch_function, unobserved
from tracelab.compat.tracers import is_torch_tracing
from tracelab.tensors.layouts import address_of, version_or_none
from tracelab.tensors.leaves import detached, is_leaf
from tracelab.tensors.nesting import ATOMS, tensors_in
from tracelab.tensors.raw import copy_of
from tracelab.tensors.snapshots import storage_bytes
from tracelab.watcher.entries import Alike, Ancestry, Cut, Entry, Nested, Outside, Place

PLAIN = frozenset({Tensor, nn.Parameter})
LITERALS = ATOMS | {
    complex,
    type(...),
    torch.dtype,
    torch.device,
    torch.Size,
    torch.memory_format,
    torch.layout,
}
_HELD_BYTES = 16 * 2**20
_COPIED_BYTES = 64 * 2**20  # In one step.
_MOST_ENTRIES = 200_000  # Between two sweeps.


class Oddities(NamedTuple):
    """What `Places.taped` has met in the arguments of one call, beside tensors and numbers."""

    generators: list[torch.Generator]
    code: list[Any]  # Functions, and tensors whose class runs their ops.


class Places:
    """It holds results weakly. What came from outside it holds for one step, up to a limit.

    A running total, as in `correct += hits.sum()`, depends on every batch so far. So whenever
    enough bytes have come from outside, the oldest places without a graph are forgotten. To forget
    is always safe: such a tensor then counts as one from outside.
    """

    def __init__(self) -> None:
        self.known: dict[int, Place] = {}  # By the `id` of the tensor. That may be gone.
        self.writes: dict[int | None, list[Entry]] = defaultdict(list)
        self.spoiled: dict[int | None, int] = {}  # By address: when a write was left off the tape.
        self.serial = 0  # Of the newest entry.
        self.is_in_model = False
        self.compiled: Entry | None = None  # The newest call of a compiled function.
        self._outsides: dict[int | None, list[Outside]] = defaultdict(list)  # Not yet copied.
        self._held_bytes = self._copied_bytes = self._last_sweep = 0

    def find(self, tensor: Tensor) -> Place | None:
        place = self.known.get(id(tensor))
        if place is None or place.reference() is not tensor:
            return None
        return None if self.spoiled.get(place.address, -1) >= place.serial else place

    def of(self, tensor: Tensor) -> Place:
        """The place of any tensor."""
        place = self.find(tensor)
        if place is not None and place.is_simple:
            return place
        with no_torch_function():
            if place is None:
                place = self.compiled_result(tensor) or self.outside(tensor)
            elif tensor.requires_grad and isinstance(
                internals.node_of(tensor), internals.FunctionContext
            ):
                place = Cut(tensor, place.entry, place.number, place.serial)
                place.is_simple = True
        self.known[id(tensor)] = place
        return place

    def compiled_result(self, tensor: Tensor) -> Alike | None:
        """A tensor with a graph that no entry made may come from the newest compiled call."""
        if self.compiled is None or self.is_in_model or is_leaf(tensor):
            return None
        place = Alike(tensor, self.compiled, None, self._next())
        place.likeness = detached(tensor)
        return place

    def outside(self, tensor: Tensor) -> Outside:
        """Inside a model a tensor with a graph is an activation. To hold it would cost memory."""
        place = Outside(tensor, None, 0, self._next())
        place.tensor, place.version, place.copy = tensor, version_or_none(tensor), None
        if type(tensor) is not nn.Parameter:
            if not is_leaf(tensor):
                place.tensor = None if self.is_in_model else detached(tensor).requires_grad_()
            self._held_bytes += 0 if place.tensor is None else storage_bytes(tensor)
        self._outsides[place.address].append(place)
        return place

    def taped(self, obj: Any, odd: Oddities, holds_data: bool = False) -> Any:
        """A copy of some arguments, with a Place for each tensor.

        holds_data: a tensor without a graph is held itself, and not as the ops that made it.
        """
        kind = type(obj)
        if kind is tuple or kind is list:
            if LITERALS.issuperset(map(type, obj)):
                return obj[:]
            return kind([i if type(i) in LITERALS else self.taped(i, odd, holds_data) for i in obj])
        if isinstance(obj, Tensor):
            if kind not in PLAIN:
                odd.code.append(obj)
            return self.outside(obj) if holds_data and not obj.requires_grad else self.of(obj)
        if kind is dict:
            return dict(zip(obj, self.taped([*obj.values()], odd, holds_data), strict=True))
        if kind is slice:
            return slice(*self.taped([obj.start, obj.stop, obj.step], odd))
        if kind is numpy.ndarray:
            return obj.copy()
        if kind is torch.Generator:
            odd.generators.append(obj)
        elif callable(obj):
            odd.code.append(obj)
        if not (found := set(map(id, tensors_in(obj)))):
            return obj
        template = Template(obj, lambda item: item if id(item) in found else None)
        return Nested(template.build, self.taped(list(template.values), odd, holds_data))

    def outside_of(self, written: Tensor) -> list[Outside]:
        """The tensors from outside whose numbers a write to this one would destroy."""
        return self._outsides.get(address_of(written), [])

    @unobserved
    def keep_before_write(self, written: Tensor, most_bytes: float) -> bool:
        """Copy what came from outside. False if that would cost too much, or cannot be done now."""
        outsides = [each for each in self.outside_of(written) if each.tensor is not None]
        if not outsides:
            return True
        size = storage_bytes(written)
        # Two views of one storage would not stay such in their copies.
        is_one = len({id(each.tensor) for each in outsides}) == 1
        if (
            not is_one
            or size > min(most_bytes, _COPIED_BYTES - self._copied_bytes)
            or is_torch_tracing()
        ):
            return False
        self._copied_bytes += size
        copy = copy_of(outsides[0].tensor.detach())  # type: ignore[union-attr]
        for each in self._outsides.pop(address_of(written)):
            each.copy = copy
        return True

    def spoil(self, written: Tensor) -> None:
        """A write is left off the tape. From now on this memory counts as from outside."""
        self.spoiled[address := address_of(written)] = self._next()
        for each in self._outsides.pop(address, ()):
            each.tensor = None

    def forget_weights(self) -> None:
        """An optimizer has changed some. Their versions tell which, unless it is a fused one."""
        for key, place in list(self.known.items()):
            if type(place) is Outside:
                del self.known[key]

    def sweep_if_due(self) -> None:
        if self._held_bytes < _HELD_BYTES and self.serial - self._last_sweep < _MOST_ENTRIES:
            return
        alive = ((key, place, place.reference()) for key, place in self.known.items())
        with no_torch_function():
            self.known = {
                key: place
                for key, place, tensor in alive
                if tensor is not None
                and (
                    tensor.requires_grad
                    or (place.entry.oldest if place.entry else place.serial) >= self._last_sweep
                )
            }
        needed = Ancestry(self.known.values(), self.writes, opens_calls=True)
        writes, entries = self.writes, set(needed.entries)
        self.writes, self._outsides = defaultdict(list), defaultdict(list)
        for address, writers in writes.items():
            self.writes[address] = [entry for entry in writers if entry in entries]
        for each in needed.outsides:
            self._outsides[each.address] += [each] * (each.copy is None)
        self._held_bytes, self._last_sweep = 0, self.serial

    def clear(self) -> None:
        self.known, self.writes, self.spoiled = {}, defaultdict(list), {}
        self._outsides, self.compiled = defaultdict(list), None
        self._held_bytes, self._copied_bytes, self._last_sweep = 0, 0, self.serial

    def _next(self) -> int:
        self.serial += 1
        return self.serial
