"""What the traced code does beside its ops, as far as `to_fx` and the probe depend on it."""

from __future__ import annotations

import sys
import weakref
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy
from torch import Tensor

from tracelab.capture.observers import Args, Kwargs
from tracelab.capture.stacks import is_hidden
from tracelab.capture.values.tracker import Tracker
from tracelab.config import settings
from tracelab.records import SizeRead, Stack, ValueRecord
from tracelab.tensors.references import TensorReference, reference_to

AUTOGRAD_STATE = frozenset({"requires_grad", "grad_fn", "is_leaf", "grad"})
_LARGEST_ARRAY = 2**16  # In bytes. A checksum of more would slow the op down.
_SMALL_BYTES = 1024


class Obstacle(NamedTuple):
    """Why no frozen program can be right. `reason` follows the word "it"."""

    reason: str
    stack: Stack


class TensorHook(NamedTuple):
    before: int
    value: ValueRecord | None  # None if no op had used the tensor by then.
    hook: Callable[[Tensor], Any] | None  # None for `retain_grad`.
    stack: Stack


class OutsideRead(NamedTuple):
    """A read from a tensor that no op had used by then."""

    tensor: TensorReference
    before: int
    func: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    result: Any
    stack: Stack

    def of(self, value: ValueRecord) -> SizeRead:
        return SizeRead(
            self.before, value, self.func, self.args, self.kwargs, self.result, self.stack
        )


class Observations:
    """Notes reads and hooks. An ordinary op never comes here."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.writer = tracker.writer
        self.obstacle: Obstacle | None = None  # The first one.
        self.outside_reads: list[OutsideRead] = []
        self.hooks: list[TensorHook] = []
        self.unpack_hooks: list[weakref.ref[Any]] = []  # Of saved tensors. The graph holds them.
        self.has_read_node = False  # So there may be hooks on autograd's nodes.
        self._outside: dict[int, TensorReference] = {}  # By the `id` of the tensor.
        self._data_bytes = 0
        self._asked: set[tuple[Any, ...]] = set()
        self._arrays: list[tuple[weakref.ref[Any], int, Stack]] = []

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or Obstacle(reason, self._stack())

    def may_keep(self, nbytes: int) -> bool:
        """Whether there is room for a list or an array that only `to_fx` would need."""
        if nbytes <= _SMALL_BYTES:
            return True
        self._data_bytes += nbytes
        has_room = self._data_bytes <= settings.memory_budget / 8
        if not has_room:
            self.refuse("passed more data through lists or NumPy than the memory budget allows")
        return has_room

    def note_query(self, name: str, func: Any, args: Args, kwargs: Kwargs, result: Any) -> None:
        """Python has read a size, a flag or the like from the tensor `args[0]`."""
        if name in AUTOGRAD_STATE:
            self.has_read_node |= name == "grad_fn"
            # torch reads these to choose a kernel or to warn, and tracelab to keep its books.
            if _is_asked_by_library():
                return
            result = without_graph(result)
        if not args:
            args, kwargs = tuple(kwargs.values()), {}
        if entry := self.tracker.find(args[0]):
            self.note_read(entry.value, func, args[1:], kwargs, result)
        elif self._has_room(self.outside_reads):
            known = self._outside.get(id(args[0]))
            if known is None or known() is not args[0]:
                known = self._outside[id(args[0])] = reference_to(args[0])
            if len(args) > 1 or kwargs or self._is_new((id(known), func)):
                before = len(self.writer.run.ops)
                read = OutsideRead(known, before, func, args[1:], kwargs, result, self._stack())
                self.outside_reads.append(read)

    def note_read(
        self, value: ValueRecord, func: Any, args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        """The frozen program must check that this call on the value still gives `result`."""
        run = self.writer.run
        if (args or kwargs or self._is_new((value, func))) and self._has_room(run.size_reads):
            read = SizeRead(len(run.ops), value, func, args, kwargs, result, self._stack())
            self.writer.add_size_read(read)

    def note_hook(self, tensor: Tensor, hook: Callable[[Tensor], Any] | None) -> None:
        entry = self.tracker.find(tensor)
        value = entry.value if entry else None
        self.hooks.append(TensorHook(len(self.writer.run.ops), value, hook, self._stack()))

    def note_unpack_hook(self, hook: Any) -> None:
        with suppress(TypeError):  # A built-in function takes no weak reference, and has no state.
            self.unpack_hooks.append(weakref.ref(hook))

    def note_array(self, array: Any) -> None:
        """An op's record holds the array itself, so the code must not write to it afterwards."""
        if type(array) is numpy.ndarray and array.nbytes <= _LARGEST_ARRAY:
            self._arrays.append((weakref.ref(array), zlib.crc32(array.tobytes()), self._stack()))

    def rewritten_array(self) -> Obstacle | None:
        for ref, checksum, stack in self._arrays:
            if (array := ref()) is not None and zlib.crc32(array.tobytes()) != checksum:
                return Obstacle("wrote to a NumPy array after this op had read it", stack)
        return None

    def _is_new(self, question: tuple[Any, ...]) -> bool:
        """A Value never changes, so one guard serves for all reads of the same thing."""
        is_new = question not in self._asked
        self._asked.add(question)
        return is_new

    def _has_room(self, reads: list[Any]) -> bool:
        if len(reads) >= self.writer.max_ops and not self.obstacle:
            self.refuse("read more sizes than tracelab.settings.max_ops allows")
        return not self.obstacle

    def _stack(self) -> Stack:
        return self.tracker.stacks.read(sys._getframe(1))


def without_graph(answer: Any) -> Any:
    """What can be compared between runs of `grad`, `grad_fn` or a flag."""
    if answer is None or isinstance(answer, bool):
        return answer
    return "a tensor" if isinstance(answer, Tensor) else type(answer).__name__


def _is_asked_by_library() -> bool:
    """Whether the code that called into the recorder's mode is torch's or tracelab's."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_name != "__torch_function__":
        frame = frame.f_back
    while frame.f_back and frame.f_code.co_name == "__torch_function__":
        frame = frame.f_back
    return is_hidden(frame)
