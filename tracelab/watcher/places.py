"""Knows which entry of the tape made each live tensor, and which entries wrote to it since."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor, is_grad_enabled
from torch.nn import Parameter

from tracelab.capture.repeat.results import TreeSpec
from tracelab.compat.compiler import is_torch_tracing
from tracelab.compat.engine import FunctionContext, detached, is_leaf, node_of
from tracelab.compat.torch_internals import no_torch_function, unobserved
from tracelab.records import map_arguments
from tracelab.tensors.layouts import address_of, version_or_none
from tracelab.tensors.nesting import ATOMS, tensors_in
from tracelab.tensors.raw import copy_of
from tracelab.tensors.snapshots import storage_bytes
from tracelab.watcher.entries import (
    Ancestry,
    CompiledResult,
    ExternalTensor,
    FunctionResult,
    NestedArgument,
    TapeEntry,
    TensorPlace,
)

PLAIN = frozenset({Tensor, Parameter})
_TORCH_LITERALS = {torch.dtype, torch.device, torch.Size, torch.memory_format, torch.layout}
LITERALS = ATOMS | {complex, type(...), *_TORCH_LITERALS}
_SMALL_BYTES = 2**20
_HELD_BYTES = 16 * 2**20
_COPIED_BYTES = 64 * 2**20  # In one step.
_MOST_ENTRIES = 200_000  # Between two sweeps.


class PlaceIndex:
    """Maps tensors to places. It holds results weakly, and external tensors for at most one step.

    A running total, as in `correct += hits.sum()`, depends on every batch so far. So whenever
    enough bytes have come from outside, the oldest places without a graph are forgotten. To forget
    is always safe: such a tensor then counts as one from outside.
    """

    def __init__(self) -> None:
        self.serial = 0  # That of the newest entry.
        self.is_in_model = False
        self.clear()

    def clear(self) -> None:
        self.known: dict[int, TensorPlace] = {}  # By the `id` of a tensor, which may be gone.
        self.writes: dict[int | None, list[TapeEntry]] = defaultdict(list)
        self.spoiled: dict[int | None, int] = {}  # By address: when a write was left off the tape.
        self.compiled: TapeEntry | None = None  # The newest call of a compiled function.
        self._externals: dict[int | None, list[ExternalTensor]] = defaultdict(
            list
        )  # Not yet copied.
        self._held_bytes, self._copied_bytes, self._last_sweep = 0, 0, self.serial

    def find(self, tensor: Tensor) -> TensorPlace | None:
        place = self.known.get(id(tensor))
        if place is None or place.reference() is not tensor:
            return None
        is_spoiled = self.spoiled and self.spoiled.get(place.address, -1) >= place.serial
        return None if is_spoiled else place

    def of(self, tensor: Tensor) -> TensorPlace:
        """The place of any tensor."""
        place = self.find(tensor) if id(tensor) in self.known else None
        if place is not None and place.is_simple:
            return place
        with no_torch_function():
            if place is None:
                place = (self.compiled and self.compiled_result(tensor)) or self.external(tensor)
            elif tensor.requires_grad and isinstance(node_of(tensor), FunctionContext):
                place = FunctionResult(tensor, place.entry, place.number, place.serial)
                place.is_simple = True
        self.known[id(tensor)] = place
        return place

    def compiled_result(self, tensor: Tensor) -> CompiledResult | None:
        """A tensor with a graph that no entry made may come from the newest compiled call."""
        if self.compiled is None or self.is_in_model or is_leaf(tensor):
            return None
        place = CompiledResult(tensor, self.compiled, None, self.next_serial())
        place.likeness = detached(tensor)
        return place

    def external(self, tensor: Tensor) -> ExternalTensor:
        """Holds the tensor, unless it is an activation inside a model, which would cost memory."""
        self.serial += 1
        place = ExternalTensor(tensor, None, 0, self.serial)
        place.tensor, place.version, place.copy = tensor, version_or_none(tensor), None
        if type(tensor) is not Parameter:
            if tensor.requires_grad and not is_leaf(tensor):
                place.tensor = None if self.is_in_model else detached(tensor).requires_grad_()
            self._held_bytes += 0 if place.tensor is None else storage_bytes(tensor)
        self._externals[place.address].append(place)
        return place

    def taped(self, items: Iterable[Any], others: list[Any], holds_data: bool = False) -> list[Any]:
        """A copy of some arguments, with a TensorPlace for each tensor. Every op comes here.

        others: gets the generators, the functions, and the tensors whose class runs their ops.
        holds_data: a tensor without a graph is held itself, and not as the ops that made it.
        """
        known, taped = self.known, []
        for item in items:
            kind = type(item)
            if kind in PLAIN and not holds_data:
                place = known.get(id(item))
                is_current = place and place.reference() is item and place.is_simple
                item = place if is_current and not self.spoiled else self.of(item)
            elif kind not in LITERALS:
                if kind is not tuple or not LITERALS.issuperset(map(type, item)):
                    item = map_arguments(item, partial(self._taped_leaf, others, holds_data))
            taped.append(item)
        return taped

    def _taped_leaf(self, others: list[Any], holds_data: bool, obj: Any) -> Any:
        kind = type(obj)
        if kind in LITERALS:
            return obj
        if isinstance(obj, Tensor):
            if kind not in PLAIN:
                others.append(obj)
            return self.external(obj) if holds_data and not obj.requires_grad else self.of(obj)
        if kind is numpy.ndarray:
            return obj.copy()
        if kind is torch.Generator or callable(obj):
            others.append(obj)
        if not (found := set(map(id, tensors_in(obj)))):
            return obj
        template = TreeSpec(obj, lambda item: item if id(item) in found else None)
        return NestedArgument(template.build, self.taped(template.values, others, holds_data))

    @unobserved
    def keep_before_writes(self, written: list[Tensor], is_in_call: bool) -> bool:
        """Copy what came from outside. False if that would cost too much, or cannot be done now.

        The loop's own writes are mostly to weights, gradients and large stores of data. So outside
        the call of a model, only small data is copied.
        """
        may_copy = (is_in_call or is_grad_enabled()) and not is_torch_tracing()
        for tensor in written:
            address, original = address_of(tensor), None
            for each in self._externals.get(address, ()):
                if each.tensor is not None and original is not None and each.tensor is not original:
                    return False  # Two views of one storage would not stay such in their copies.
                original = original if each.tensor is None else each.tensor
            if original is None:
                continue
            size = storage_bytes(tensor)
            is_data = is_in_call or (size <= _SMALL_BYTES and not isinstance(original, Parameter))
            if not (may_copy and is_data and self._copied_bytes + size <= _COPIED_BYTES):
                return False
            self._copied_bytes += size
            copy = copy_of(original.detach() if original.requires_grad else original)
            for each in self._externals.pop(address):
                each.copy = copy
        return True

    def spoil(self, written: Tensor) -> None:
        """A write is left off the tape. From now on this memory counts as from outside."""
        self.spoiled[address := address_of(written)] = self.next_serial()
        for each in self._externals.pop(address, ()):
            each.tensor = None

    def forget_weights(self) -> None:
        """After an update every weight needs a new place. A fused optimizer changes no version."""
        self.known = {
            key: each for key, each in self.known.items() if type(each) is not ExternalTensor
        }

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
        self.writes, self._externals = defaultdict(list), defaultdict(list)
        for address, writers in writes.items():
            self.writes[address] = [entry for entry in writers if entry in entries]
        for each in needed.externals:
            self._externals[each.address] += [each] * (each.copy is None)
        self._held_bytes, self._last_sweep = 0, self.serial

    def next_serial(self) -> int:
        self.serial += 1
        return self.serial
