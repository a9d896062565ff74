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

from tracelab.capture.forward.stacks import is_hidden
from tracelab.capture.values.tracker import Tracker
from tracelab.config import settings
from tracelab.records import Args, Kwargs, Stack, ValueRecord
from tracelab.tensors.references import TensorReference, reference_to

AUTOGRAD_STATE = frozenset({"requires_grad", "grad_fn", "is_leaf", "grad"})
_LARGEST_ARRAY = 2**16  # In bytes. A checksum of more would slow the op down.
_SMALL_BYTES = 1024


class Obstacle(NamedTuple):
    """Why no frozen program can be right. `reason` follows the word "it"."""

    reason: str
    stack: Stack


class TensorHook(NamedTuple):
    """The traced code has put a hook on a tensor."""

    before: int  # The index of the next op.
    value: ValueRecord | None  # None if no op had used the tensor by then.
    hook: Callable[[Tensor], Any] | None  # None for `retain_grad`.
    stack: Stack


class TensorRead(NamedTuple):
    """Python has read a size, a flag or the like, so what follows may hold for `result` alone."""

    before: int  # The index of the next op.
    subject: ValueRecord | TensorReference  # A reference if no op had used the tensor by then.
    func: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    result: Any
    stack: Stack


class GuardLog:
    """The sizes and flags that Python read, and the hooks that it added. `to_fx` guards those."""

    def __init__(self, tracker: Tracker) -> None:
        self.tracker = tracker
        self.writer = tracker.writer
        self.obstacle: Obstacle | None = None  # Only the first obstacle is kept.
        self.reads: list[TensorRead] = []
        self.hooks: list[TensorHook] = []
        # The unpack hooks of saved tensors, for as long as the graph holds them.
        self.unpack_hooks: list[weakref.ref[Any]] = []
        self.has_read_node = False  # If set, the code may have put hooks on autograd's nodes.
        self._data_bytes = 0
        self._asked: dict[tuple[int, Any], ValueRecord | TensorReference] = {}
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
            # torch reads these to choose a kernel or to warn, which needs no guard.
            if _is_asked_by_library():
                return
            result = without_graph(result)
        if not args:
            args, kwargs = tuple(kwargs.values()), {}
        entry = self.tracker.find(args[0])
        self.note_read(entry.value if entry else args[0], func, args[1:], kwargs, result)

    def note_read(
        self, subject: ValueRecord | Tensor, func: Any, args: Args, kwargs: Kwargs, result: Any
    ) -> None:
        """The frozen program must check that this call on the subject still gives `result`."""
        if len(self.reads) >= self.writer.max_ops and not self.obstacle:
            self.refuse("read more sizes than tracelab.settings.max_ops allows")
        # A value never changes, so one guard serves for all reads of the same thing.
        question = id(subject), func
        known = self._asked.get(question)
        is_known = known is subject or (type(known) is weakref.ref and known() is subject)
        if self.obstacle or (is_known and not args and not kwargs):
            return
        held = reference_to(subject) if isinstance(subject, Tensor) else subject
        self._asked[question], before = held, len(self.writer.run.ops)
        self.reads.append(TensorRead(before, held, func, args, kwargs, result, self._stack()))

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
