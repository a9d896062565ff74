"""Remembers the ops of a training step cheaply, so that they can run again if the step goes wrong.

The tape keeps no activation. It keeps what each op was given, with a `Place` for each tensor.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor, is_grad_enabled, nn

from tracelab.capture.observers import Args, Kwargs
from tracelab.capture.operations import autocast_state
from tracelab.capture.recorder import OwnMode, is_traced_by_user
from tracelab.capture.results import Template
from tracelab.capture.state.keeper import random_state
from tracelab.capture.watch.counter import Call
from tracelab.capture.watch.entries import Entry, ModuleCall, Nested, Outside, Place, Position
from tracelab.capture.watch.places import Known, Memory, Places
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import no_torch_function
from tracelab.compat.tracers import is_torch_tracing
from tracelab.ops import Kind, OpInfo, Tag, describe
from tracelab.ops.catalogue import entry_of
from tracelab.ops.effects import written_by
from tracelab.tensors.layouts import address_of
from tracelab.tensors.leaves import detached, is_leaf
from tracelab.tensors.nesting import ATOMS, result_tensors, tensors_in

_TAPED = frozenset({Kind.COMPUTE, Kind.OPEN, Kind.GRAD, Kind.FLAG, Kind.IMPORT})
_DRAWING = (Tag.RANDOM, Tag.DROPOUT, Tag.ATTENTION, Tag.RECURRENT)
_LITERALS = ATOMS | {
    complex,
    type(...),
    torch.dtype,
    torch.device,
    torch.Size,
    torch.memory_format,
    torch.layout,
}
_PLAIN = (Tensor, nn.Parameter)
_LONGEST = 200_000
_SMALL_BYTES = 2**20


class Raised(NamedTuple):
    """It does not hold the exception, whose frames may hold all that filled a device."""

    entry: Entry
    error: tuple[int, type]

    def is_behind(self, error: BaseException) -> bool:
        return any(
            self.error == (id(e), type(e)) for e in (error, error.__cause__, error.__context__)
        )


class _Taken:
    """What `Tape._taped` has found in some arguments."""

    __slots__ = ("has_code", "knowns", "random", "sources")

    def __init__(self) -> None:
        self.sources: list[Place] = []
        self.knowns: list[Known] = []
        self.random: list[Any] = []  # Generators.
        self.has_code = False


class Tape(OwnMode):
    """As a mode it adds an entry for each op. `call_model` and `call_module` add the calls."""

    def __init__(self, on_fault: Callable[[Exception], None]) -> None:
        self.is_on = False
        self.places = Places()
        self.devices: set[torch.device] = set()  # The accelerators that the models are on.
        self.running: Entry | None = None  # A call of a model that has not returned.
        self.compiled: Entry | None = None  # The newest call of a compiled function.
        self.raised: Raised | None = None
        self.newest: Entry | None = None  # The newest outside the models that made a graph.
        self.unused_result: Tensor | None = None  # Its result, until a backward pass comes.
        self._on_fault = on_fault
        self._inside: ModuleCall | None = None
        self._last: Entry | None = None  # In the running call.
        self._first_serial = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        if is_torch_tracing() or (info := describe(func)).kind not in _TAPED:
            return func(*args, **kwargs) if kwargs else func(*args)
        kwargs, begun = kwargs or {}, None
        try:
            if self.is_on and not internals.in_transform() and not is_traced_by_user():
                with no_torch_function():
                    begun = self._begin_op(info, func, args, kwargs, sys._getframe(1))
        except Exception as error:
            self._on_fault(error)
        if begun is None:
            return func(*args, **kwargs)
        try:
            result = func(*args, **kwargs) if kwargs else func(*args)
        except Exception as error:
            self.raised = Raised(begun[0], (id(error), type(error)))
            raise
        try:
            with no_torch_function():
                self._finish_op(*begun, [result] if type(result) is Tensor else tensors_in(result))
        except Exception as error:
            self._on_fault(error)
        return result

    def switch(self, is_on: bool) -> None:
        """Put the mode on torch's stack, or take it off."""
        if is_on and not self.is_on:
            self.is_on = True
            internals.push_mode_below(self)
        elif self.is_on and not is_on:
            internals.remove_mode(self)
            self.is_on = False

    def begin_code(self, function: Any, args: Args, kwargs: Kwargs, call: Call | None) -> Entry:
        """An entry for a call of the user's code as a whole. It holds the inputs themselves."""
        with no_torch_function():
            taken = _Taken()
            args, kwargs = self._taped((args, kwargs), taken, holds_data=True)
            entry = self._entry(function, args, kwargs, taken, sys._getframe())
        entry.is_code, entry.call, entry.random = (
            True,
            call,
            random_state(self.devices, taken.random),
        )
        return entry

    def begin_model(self, model: nn.Module, args: Args, kwargs: Kwargs, call: Call) -> None:
        self.running, self._last = self.begin_code(model, args, kwargs, call), None

    def end_model(self, result: Any, error: Exception | None) -> None:
        entry, last, self.running, self._last = self.running, self._last, None, None
        if entry is None:
            return
        if error is not None:
            if not (self.raised and self.raised.is_behind(error)):
                self.raised = Raised(last or entry, (id(error), type(error)))
            return
        with no_torch_function():
            tensors = result_tensors(result)
            knowns = [self.places.find(t) or self.places.add_outside(t, True) for t in tensors]
            entry.returned = list(map(self.places.place_of, knowns, tensors))
            entry.serial = self.places.serial = self.places.serial + 1  # It follows its ops.
            for number, (tensor, known) in enumerate(zip(tensors, knowns, strict=True)):
                memory = Memory(known.memory.address, known.memory.outside)
                self._put(tensor, entry, number, memory)

    def begin_compiled(self, function: Any, args: Args, kwargs: Kwargs, call: Call | None) -> None:
        """The results of this call cannot be seen. A tensor that no entry made may be one."""
        self.running = self.compiled = self.newest = self.begin_code(function, args, kwargs, call)

    def call_module(self, original: Any, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """Run any module, and note which entries lie inside it."""
        __tracebackhide__ = True
        parent, call = self._inside, None
        if parent and parent.module is module:  # It has come through a second wrapper.
            return original(module, *args, **kwargs)
        try:
            with no_torch_function():
                taken = _Taken()
                given, named = self._taped((args, kwargs), taken, is_for_show=True)
            call = ModuleCall(
                module, parent, given, named, taken.sources, Position.of(sys._getframe(2))
            )
        except Exception as error:
            self._on_fault(error)
        try:
            self._inside = call
            result = original(module, *args, **kwargs)
        finally:
            self._inside = parent
        if call:
            tensors = [result] if type(result) is Tensor else tensors_in(result)
            places = [known.place for t in tensors if (known := self.places.known.get(id(t)))]
            call.results = [(p.origin.serial, p.number) for p in places if type(p.origin) is Entry]
        return result

    def note_untaped_write(self, written: Any) -> None:
        """From now on these tensors count as ones from outside."""
        with no_torch_function():
            for known in filter(None, map(self.places.find, tensors_in(written))):
                known.memory.spoil()

    def place_of(self, tensor: Tensor) -> Place | None:
        """Where a tensor with a graph comes from, if the tape knows."""
        if (known := self.places.find(tensor)) and type(known.place.origin) is Entry:
            return self.places.place_of(known, tensor)
        if self.compiled and not self.running and not is_leaf(tensor):
            return Place(self.compiled, None, likeness=detached(tensor))
        return None

    def live_results(self) -> list[tuple[Tensor, Entry]]:
        """Those with a graph that the loop itself has got."""
        found = ((known(), known.place.origin) for known in list(self.places.known.values()))
        with no_torch_function():
            return [
                (tensor, origin)
                for tensor, origin in found
                if type(origin) is Entry and tensor is not None and not is_leaf(tensor)
            ]

    def end_pass(self) -> None:
        self.unused_result = None

    def clear(self) -> None:
        self.end_pass()
        self.places.clear()
        self._first_serial = self.places.serial
        self.compiled = self.raised = self.newest = None

    def _begin_op(
        self, info: OpInfo, func: Any, args: Args, kwargs: Kwargs, frame: FrameType
    ) -> tuple[Entry, list[Known], list[Memory]] | None:
        """None for a call that is not worth an entry. Its results then count as from outside."""
        if info.kind is Kind.FLAG or info.kind is Kind.IMPORT or info.name == "tensor":
            is_made = args and isinstance(args[0], Tensor) and self.place_of(args[0])
            if not is_made:
                return None
        taken, traits, written = _Taken(), _traits_of(info.qualified), []
        taped_args = self._taped(args, taken)
        taped_kwargs = self._taped(kwargs, taken) if kwargs else kwargs
        is_code = taken.has_code or traits.is_code
        if info.written or kwargs:
            written = [self._known(tensor).memory for tensor in written_by(info, args, kwargs)]
            if info.opaque == "collective" or not all(map(self._may_tape_write, written)):
                for memory in written:
                    memory.spoil()
                return None
        entry = self._entry(func, taped_args, taped_kwargs, taken, frame)
        entry.is_code = is_code
        if traits.may_draw or taken.random:
            entry.random = random_state(self.devices, taken.random)
        return entry, taken.knowns, written

    def _may_tape_write(self, memory: Memory) -> bool:
        """The loop's own writes are mostly to weights, gradients and large stores of data."""
        if self.running or memory.outside is None:
            return self.places.keep_before_write(memory, math.inf)
        is_data = is_grad_enabled() and not isinstance(memory.outside.tensor, nn.Parameter)
        return self.places.keep_before_write(memory, _SMALL_BYTES if is_data else -1)

    def _finish_op(
        self, entry: Entry, knowns: list[Known], written: list[Memory], results: list[Tensor]
    ) -> None:
        for memory in written:
            memory.writer = entry
        entry.has_graph = entry.grad_enabled and (
            not results or any(t.requires_grad for t in results)
        )
        if entry.is_code and not entry.has_graph:
            return  # Its results are as good as data.
        if self.running:
            self._last = entry
        for number, tensor in enumerate(results):
            address = address_of(tensor)
            for known in knowns:
                if known.memory.address == address and (address or known() is tensor):
                    self._put(tensor, entry, number, known.memory)
                    break
            else:
                self._put(tensor, entry, number, Memory(address))

    def _put(self, tensor: Tensor, entry: Entry, number: int, memory: Memory) -> None:
        self.places.put(tensor, Place(entry, number, memory.writer), memory, entry.oldest)
        if not self.running and entry.has_graph and not is_leaf(tensor):
            self.newest, self.unused_result = entry, detached(tensor)

    def _known(self, tensor: Tensor) -> Known:
        if known := self.places.find(tensor):
            return known
        if self.compiled and (place := self.place_of(tensor)):
            return self.places.put(tensor, place, Memory(address_of(tensor)), self.places.serial)
        return self.places.add_outside(tensor, self.running is not None)

    def _taped(
        self, obj: Any, taken: _Taken, holds_data: bool = False, is_for_show: bool = False
    ) -> Any:
        """A copy of some arguments, with a Place for each tensor.

        holds_data: a tensor without a graph is held itself, and not as the ops that made it.
        is_for_show: no code will get these arguments, so other objects are left out.
        """
        kind = type(obj)
        if kind is tuple or kind is list:
            items = [
                item
                if type(item) in _LITERALS
                else self._taped(item, taken, holds_data, is_for_show)
                for item in obj
            ]
            return items if kind is list else tuple(items)
        if kind in _PLAIN or isinstance(obj, Tensor):
            taken.has_code |= kind not in _PLAIN
            if holds_data and not obj.requires_grad:
                place = Place(Outside(obj))
            else:
                taken.knowns.append(known := self._known(obj))
                place = self.places.place_of(known, obj)
            taken.sources.append(place)
            return place
        if kind is dict:
            return dict(
                zip(obj, self._taped([*obj.values()], taken, holds_data, is_for_show), strict=True)
            )
        if kind is slice:
            return slice(*self._taped([obj.start, obj.stop, obj.step], taken))
        if is_for_show:
            return self._taped(tensors_in(obj), taken) or None
        if kind is torch.Generator:
            taken.random.append(obj)
        taken.has_code |= callable(obj)
        if kind is numpy.ndarray:
            return obj.copy()
        if not (tensors := tensors_in(obj)):
            return obj
        found = set(map(id, tensors))
        template = Template(obj, lambda item: item if id(item) in found else None)
        return Nested(template.build, self._taped(list(template.values), taken, holds_data))

    def _entry(
        self, func: Any, args: Args, kwargs: Kwargs, taken: _Taken, frame: FrameType
    ) -> Entry:
        places = self.places
        if places.serial - self._first_serial > _LONGEST:
            self.clear()
        autocast = None
        if internals.any_autocast():
            kinds = {"cpu", *(device.type for device in self.devices)}
            autocast = {kind: (state := autocast_state(kind)) and state[1] for kind in kinds}
        oldest = places.serial = places.serial + 1
        for known in taken.knowns:
            if known.oldest < oldest and type(known.place.origin) is Entry:
                oldest = known.oldest
        return Entry(
            places.serial,
            func,
            args,
            kwargs,
            taken.sources,
            Position.of(frame),
            self._inside,
            is_grad_enabled(),
            autocast,
            oldest,
        )


class _Traits(NamedTuple):
    may_draw: bool
    is_code: bool  # To run it again would run code of the user's, or wait for other ranks.


@cache
def _traits_of(qualified: str) -> _Traits:
    spec = entry_of(qualified).spec
    is_torchs = qualified.startswith(("torch.", "aten.")) and "distributed" not in qualified
    may_draw = not spec.name or spec.kind is Kind.OPEN or not spec.tags.isdisjoint(_DRAWING)
    return _Traits(may_draw, not is_torchs)
