"""What the tape holds of a step: its ops, its module calls, and the tensors that came from outside.

Each entry refers to those that it depends on, and to no later one. So, as in autograd's own graph,
an entry lives only while a tensor depends on it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tracelab.capture.observers import Args, Kwargs
from tracelab.capture.stacks import is_hidden_code
from tracelab.capture.state.parts import Part
from tracelab.capture.watch.counter import Call
from tracelab.tensors.layouts import version_or_none


class Position(NamedTuple):
    """An instruction in the user's code."""

    code: CodeType
    namespace: dict[str, Any]
    offset: int

    @staticmethod
    def of(frame: FrameType) -> Position:
        while is_hidden_code(frame.f_code) and frame.f_back:
            frame = frame.f_back
        return Position(frame.f_code, frame.f_globals, frame.f_lasti)


class Outside:
    """A tensor that no entry made, with the numbers that it had when an entry first took it."""

    __slots__ = ("copy", "is_overwritten", "tensor", "version")

    def __init__(self, tensor: Tensor | None) -> None:
        self.tensor = tensor  # None for the result of unseen work inside a model.
        self.version = None if tensor is None else version_or_none(tensor)
        self.copy: Tensor | None = None  # Made just before a write.
        self.is_overwritten = False

    def is_lost(self) -> bool:
        if self.tensor is None:
            return True
        has_changed = self.is_overwritten or version_or_none(self.tensor) != self.version
        return has_changed and self.copy is None


@dataclass(eq=False, slots=True)
class Place:
    """A tensor as an entry took it: where it came from, and what had been written to it by then."""

    origin: Entry | Outside
    number: int | None = (
        0  # Among the entry's results. None for all, or for the one like `likeness`.
    )
    writer: Entry | None = None  # The last that wrote to its memory, perhaps through another view.
    is_cut: bool = False  # A custom Function returned it, so its gradient takes the user's code.
    likeness: Tensor | None = None


@dataclass(eq=False, slots=True)
class ModuleCall:
    """A call of a module, around some entries. Its arguments have a Place for each tensor."""

    module: nn.Module
    parent: ModuleCall | None
    args: Args
    kwargs: Kwargs
    sources: list[Place]
    position: Position
    # For each tensor that it returned, the serial of the entry and the number among its results.
    results: list[tuple[int, int | None]] | None = None


@dataclass(eq=False, slots=True)
class Entry:
    """One op. Or, if it `is_code`, a call of the user's code. Its arguments hold `sources`."""

    serial: int
    func: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    sources: list[Place]
    position: Position
    inside: ModuleCall | None
    grad_enabled: bool
    autocast: dict[str, torch.dtype | None] | None  # By type of device.
    oldest: int  # The lowest serial among all that it depends on.
    random: list[Part] | None = None  # The generators that it may draw from, as they were before.
    has_graph: bool = True  # A gradient can pass through it.
    is_code: bool = False
    call: Call | None = None  # Set if it is a call of a watched model.
    returned: list[Place] | None = None  # What such a call returned, if the tape saw its ops.


def ancestors(places: Iterable[Place], opens_calls: bool = False) -> list[Entry]:
    """All that these depend on, oldest first. With `opens_calls`, the ops inside the models too."""
    found: set[Entry] = set()
    calls: set[ModuleCall] = set()
    waiting = list(places)
    while waiting:
        place = waiting.pop()
        for entry in (place.origin, place.writer):
            if isinstance(entry, Entry) and entry not in found:
                found.add(entry)
                waiting += sources_of(entry, opens_calls)
                call = entry.inside
                while call and call not in calls:
                    calls.add(call)
                    waiting += call.sources
                    call = call.parent
    return sorted(found, key=lambda entry: entry.serial)


def calls_behind(places: Iterable[Place]) -> list[Call]:
    """The calls of watched models that a gradient from these places reaches, oldest first."""
    found: set[Entry] = set()
    waiting = list(places)
    while waiting:
        place = waiting.pop()
        for entry in (place.origin, place.writer):
            if isinstance(entry, Entry) and entry.has_graph and entry not in found:
                found.add(entry)
                waiting += entry.sources
    return sorted((entry.call for entry in found if entry.call), key=lambda call: call.serial)


def sources_of(entry: Entry, opens_calls: bool) -> list[Place]:
    return entry.returned if opens_calls and entry.returned is not None else entry.sources


def with_tensors(obj: Any, tensor_at: Callable[[Place], Any]) -> Any:
    """Arguments from the tape, with a tensor for each Place."""
    kind = type(obj)
    if kind is Place:
        return tensor_at(obj)
    if kind is tuple or kind is list:
        return kind([with_tensors(item, tensor_at) for item in obj])
    if kind is dict:
        return {key: with_tensors(item, tensor_at) for key, item in obj.items()}
    if kind is slice:
        return slice(*with_tensors((obj.start, obj.stop, obj.step), tensor_at))
    return obj.build(with_tensors(obj.places, tensor_at)) if kind is Nested else obj


class Nested(NamedTuple):
    """An argument of another type with tensors in it, such as a named tuple."""

    build: Callable[[list[Tensor]], Any]
    places: list[Place]
