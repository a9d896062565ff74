"""Remembers a training step cheaply, so that it can run again under a trace if it goes wrong.

The tape has an entry for each call of a watched module, and for each op between those calls and
`backward`: the loss. As in autograd's own graph, an entry lives only while a tensor depends on it.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn

from tracelab.capture.observers import Args, Kwargs
from tracelab.capture.operations import autocast_state
from tracelab.capture.recorder import OwnMode
from tracelab.capture.results import Template
from tracelab.capture.stacks import is_hidden_code
from tracelab.capture.watch.counter import Call
from tracelab.capture.watch.state import Holdings, State
from tracelab.compat import torch_internals as internals
from tracelab.compat.allocator import Trimmer
from tracelab.ops import Kind, OpInfo, Tag, describe
from tracelab.ops.catalogue import entry_of
from tracelab.ops.writes import written_by_keyword
from tracelab.tensors.layouts import version_or_none
from tracelab.tensors.nesting import ATOMS, result_tensors, tensors_in
from tracelab.tensors.snapshots import storage_bytes

_TAPED = (Kind.COMPUTE, Kind.OPEN, Kind.GRAD)
_DRAWING = (Tag.RANDOM, Tag.ATTENTION, Tag.RECURRENT)
_LONGEST = 20_000


class Position(NamedTuple):
    """An instruction in the user's code."""

    code: CodeType
    namespace: dict[str, Any]
    offset: int

    @staticmethod
    def of(frame: FrameType) -> Position:
        while frame.f_back and is_hidden_code(frame.f_code):
            frame = frame.f_back
        return Position(frame.f_code, frame.f_globals, frame.f_lasti)


class Place(NamedTuple):
    """A tensor as the result of an entry."""

    entry: Entry
    number: int | None  # Among its results. Those of a compiled function are not seen.
    written_by: Entry | None = None  # The last that wrote to it through a view.
    likeness: Tensor | None = None  # Without a number, this tells the result from the others.


@dataclass(eq=False, slots=True)
class Entry:
    serial: int
    func: Callable[..., Any]
    arguments: Callable[[list[Tensor]], tuple[Args, Kwargs]]  # From a tensor for each source.
    sources: list[Place | Tensor]  # A tensor is one from outside the tape.
    autocast: dict[str, torch.dtype | None]  # By type of device.
    position: Position
    state: State | None = None
    call: Call | None = None


class Raised(NamedTuple):
    entry: Entry
    error: BaseException


class Tape(OwnMode):
    """As a mode it adds the ops whose results need gradients. `call` adds a call of a module."""

    def __init__(self) -> None:
        self.is_on = False
        self.devices: set[torch.device] = set()  # The accelerators that the models are on.
        self.running: Entry | None = None  # A call that has not returned.
        self.compiled: Entry | None = None  # The newest call of a compiled function.
        self.raised: Raised | None = None
        self.newest: Entry | None = None
        self.unused_result: Tensor | None = None  # The newest, until a backward pass comes.
        self.serial = self._first_serial = 0
        self._places: dict[int, tuple[weakref.ref[Tensor], Place]] = {}
        self._holdings: dict[int, Holdings] = {}
        self._saved: set[int] = set()  # The modules whose state an entry of this pass holds.
        # Inputs are copied in the first step, and from then on only if a model writes to them.
        self._copies_inputs, self._has_written_inputs = True, False
        self._trimmer = Trimmer()

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        info, kwargs = describe(func), kwargs or {}
        if info.kind not in _TAPED or not is_grad_enabled():
            return func(*args, **kwargs)
        tags = entry_of(info.qualified).spec.tags
        state = None if tags.isdisjoint(_DRAWING) else State(self.devices)
        written = _written_by(info, args, kwargs) if info.written or kwargs else []
        frame, entry = sys._getframe(1), None
        with internals.no_torch_function():
            if written and any(t.requires_grad for t in tensors_in([args, kwargs])):
                entry = self._entry(func, args, kwargs, frame, copied=written)
        try:
            result = func(*args, **kwargs)
        except Exception as error:
            self.raised = Raised(entry or self._entry(func, args, kwargs, frame), error)
            raise
        with internals.no_torch_function():
            results = [result] if type(result) is Tensor else tensors_in(result)
            if entry or any(tensor.requires_grad for tensor in results):
                entry = entry or self._entry(func, args, kwargs, frame)
                entry.state = state
                self._place_results(entry, results, written)
        return result

    def switch(self, is_on: bool) -> None:
        """Put the mode on torch's stack, or take it off."""
        if is_on and not self.is_on:
            self.is_on = True
            internals.push_mode_below(self)
        elif self.is_on and not is_on:
            internals.remove_mode(self)
            self.is_on = False

    def call(
        self, run: Callable[[], Any], module: nn.Module, args: Args, kwargs: Kwargs, call: Call
    ) -> Any:
        """`run` makes the call. A second run calls `module`, which is never a compiled one."""
        __tracebackhide__ = True
        with internals.no_torch_function():
            inputs = [(t, version_or_none(t)) for t in tensors_in([args, kwargs])]
            copied = [tensor for tensor, _ in inputs] if self._copies_inputs else []
            entry = self.running = self._entry(module, args, kwargs, sys._getframe(), copied)
            holdings = self._holdings_once(module)
            entry.call, entry.state = call, State(self.devices, holdings)
        try:
            result = run()
        except Exception as error:
            self.raised = Raised(entry, error)
            raise
        finally:
            self.running = None
        with internals.no_torch_function():
            if any(version_or_none(t) != old and not t.requires_grad for t, old in inputs):
                self._copies_inputs = self._has_written_inputs = True
            if holdings and holdings.draws_globally is None and entry.state.global_random:
                holdings.draws_globally = entry.state.global_random.has_changed()
            self._place_results(entry, result_tensors(result), [])
        return result

    def begin_compiled(self, function: Any, args: Args, kwargs: Kwargs, call: Call | None) -> None:
        """The results of this call cannot be seen. A tensor that no entry made may be one."""
        entry = self._entry(function, args, kwargs, sys._getframe())
        entry.call, entry.state = call, State(self.devices)
        self.running = self.compiled = self.newest = entry

    def note_raised(self, module: nn.Module, args: Args, kwargs: Kwargs, error: Exception) -> None:
        """For a call that is not on the tape, since it ran without gradients."""
        entry = self._entry(torch.no_grad()(module), args, kwargs, sys._getframe())
        self.raised = Raised(entry, error)

    def place_of(self, tensor: Tensor) -> Place | None:
        found = self._places.get(id(tensor))
        if found and found[0]() is tensor:
            return found[1]
        if self.compiled and internals.node_of(tensor) is not None:
            return Place(self.compiled, None, likeness=tensor.detach())
        return None

    def end_pass(self) -> None:
        self.unused_result = None
        self._saved.clear()

    def live_results(self) -> list[tuple[weakref.ref[Tensor], Entry]]:
        return [(reference, place.entry) for reference, place in list(self._places.values())]

    def forget_models(self) -> None:
        """Look for their state anew. A model can gain parts as it runs."""
        self._holdings.clear()

    def clear(self) -> None:
        self.end_pass()
        self._places.clear()
        self._first_serial, self._copies_inputs = self.serial, self._has_written_inputs
        self.compiled = self.raised = self.newest = None

    def _holdings_once(self, module: nn.Module) -> Holdings | None:
        """A cell that is called again goes on from the state that its first call left."""
        if id(module) in self._saved:
            return None
        self._saved.add(id(module))
        if id(module) not in self._holdings:
            self._holdings[id(module)] = Holdings(module)
        return self._holdings[id(module)]

    def _source(self, tensor: Tensor, copied: Iterable[Tensor]) -> Place | Tensor:
        if place := self.place_of(tensor):
            return place
        if tensor.requires_grad or not any(tensor is other for other in copied):
            return tensor
        self._trimmer.note_short_lived(storage_bytes(tensor))
        return tensor.clone()

    def _entry(
        self, func: Any, args: Args, kwargs: Kwargs, frame: FrameType, copied: Iterable[Tensor] = ()
    ) -> Entry:
        if self.serial - self._first_serial > _LONGEST:
            self.clear()
        tensors: list[Tensor] = []

        def note(obj: Any) -> Any:
            if not isinstance(obj, Tensor):
                return None
            tensors.append(obj)
            return True

        arguments: Any
        if ATOMS.issuperset(map(type, kwargs.values())) and all(map(note, args)):
            arguments = partial(_positional, kwargs)  # The usual case, and it is quick.
        else:
            tensors.clear()
            arguments = Template((args, kwargs), note).build
        autocast = {}
        if internals.any_autocast():
            kinds = {"cpu", *(d.type for d in [*self.devices, *(t.device for t in tensors)])}
            autocast = {kind: (state := autocast_state(kind)) and state[1] for kind in kinds}
        with internals.no_torch_function():
            sources = [self._source(tensor, copied) for tensor in tensors]
        self.serial += 1
        return Entry(self.serial, func, arguments, sources, autocast, Position.of(frame))

    def _place_results(self, entry: Entry, results: list[Tensor], written: list[Tensor]) -> None:
        """An entry's results are what it returns, and then what it writes to."""
        for tensor in written:
            base = internals.base_of(tensor)
            if base is not None and (place := self.place_of(base)):
                self._put(base, place._replace(written_by=entry))
        for number, tensor in enumerate([*results, *written]):
            if tensor.requires_grad and not tensor.is_leaf:
                self._put(tensor, Place(entry, number))
                self.newest, self.unused_result = entry, tensor.detach()

    def _put(self, tensor: Tensor, place: Place) -> None:
        forget = partial(self._places.pop, id(tensor))  # Its second argument is the default.
        self._places[id(tensor)] = weakref.ref(tensor, forget), place


def ancestors(entries: Iterable[Entry]) -> list[Entry]:
    """These entries and all that they depend on, oldest first."""
    found, waiting = set(), list(entries)
    while waiting:
        if (entry := waiting.pop()) not in found:
            found.add(entry)
            for place in entry.sources:
                if isinstance(place, Place):
                    waiting += filter(None, (place.entry, place.written_by))
    return sorted(found, key=lambda entry: entry.serial)


def results_of(func: Any, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """Run an entry's function. The list is numbered as the places of its results are."""
    is_op = not isinstance(func, nn.Module)
    written = _written_by(describe(func), args, kwargs) if is_op else []
    return [*result_tensors(func(*args, **kwargs)), *written]


def _written_by(info: OpInfo, args: Args, kwargs: Kwargs) -> list[Tensor]:
    written = info.written(args, kwargs) if info.written else []
    return written or written_by_keyword(entry_of(info.qualified), args, kwargs)


def _positional(kwargs: Kwargs, tensors: list[Tensor]) -> tuple[Args, Kwargs]:
    return tuple(tensors), kwargs
