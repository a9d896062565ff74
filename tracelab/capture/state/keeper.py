"""Saves all that some code can change, and puts it back."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy
import torch
from torch import Tensor

from tracelab.capture.patching.undo import Undo
from tracelab.capture.state import parts
from tracelab.capture.state.parts import Part, Variable
from tracelab.capture.state.reach import Reach
from tracelab.capture.state.tensors import SavedTensors, copy_on_host, grad_and_flag
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import unobserved
from tracelab.config import settings
from tracelab.tensors.layouts import is_plain

# Every trace saves its start, so that must be quick also with a whole data set in reach.
_START_ARRAY_BYTES = 2**20


class State:
    """The contents of all objects in reach of `roots`, and the random state, at one moment.

    `restore` writes only to what has changed, and can be called any number of times. A large tensor
    is copied just before a write, so code that may write to one must run under a `WriteBarrier`.
    """

    @unobserved
    def __init__(self, roots: Iterable[Any] = ()) -> None:
        reach = Reach([*_global_generators(), *roots])
        self.parts = reach.parts + _array_parts(reach, math.inf) + _torch_parts()
        self.tensors = SavedTensors(reach.tensors, room=settings.memory_budget / 8)
        self._empty = reach.empty
        self._has_arrays = bool(reach.arrays)

    @unobserved
    def restore(self) -> None:
        """It goes on to the end also after Ctrl-C."""
        undo = Undo()
        undo.push(self.tensors.restore)
        undo.push(lambda: _restore_all(self.parts + _filled(self._empty)))
        undo.after(lambda: None)

    @unobserved
    def rewind(
        self, changes: StateChanges, more: list[Part], numbers: list[tuple[Tensor, Tensor]]
    ) -> None:
        """Go back to before `changes`, until `restore`. `numbers` has tensors with old copies."""
        changes.rewind()
        for tensor, old in numbers:
            self.tensors.overwrite(tensor, old)
        changes.rewind()  # A tensor may lie in an array that the code wrote to first.
        _restore_all(more)

    @unobserved
    def spared(self, item: Any) -> Any:
        """`item`, or a copy of it if it is a tensor that `restore` could write to."""
        if not isinstance(item, Tensor):
            return item
        may_be_array = (
            self._has_arrays and is_plain(item) and not item.untyped_storage().resizable()
        )
        return item.clone() if may_be_array or self.tensors.will_restore(item) else item

    def irreversible(self) -> str | None:
        """The name of an iterator in reach. Once that has been advanced, nothing can rewind it."""
        found = next((part for part in self.parts if part.access.write is None), None)
        return found and _name_of(found.owner, self.parts)


class StateChanges:
    """What one run of some code has changed. Make it before the run, and call `end` afterwards.

    `rewind` then puts those things as they were before the run. The numbers in tensors are left
    out, since a trace records them. So is what lies in a very large container: whoever rewinds must
    test that the code then does what it did.
    """

    @unobserved
    def __init__(self, roots: Iterable[Any]) -> None:
        reach = Reach([*_global_generators(), *roots], is_quick=True)
        self.parts = reach.parts + _array_parts(reach, _START_ARRAY_BYTES) + _torch_parts()
        self.parts += [part for tensor in reach.tensors for part in grad_and_flag(tensor)]
        self._empty = reach.empty
        self.advanced: str | None = None  # The name of an iterator that the run drew from.

    @unobserved
    def end(self) -> None:
        everything, self.parts = self.parts, [part for part in self.parts if part.has_changed()]
        self.parts, self._empty = self.parts + _filled(self._empty), []
        if lost := next((part for part in self.parts if part.access.write is None), None):
            self.advanced = _name_of(lost.owner, everything)

    @unobserved
    def copy_to_host(self, tensors: Iterable[Tensor], room: float) -> bool:
        """Have `rewind` bring back the numbers of these tensors too. False if they need more room.

        Those that are trained come first. A large frozen one is most likely to stay as it is.
        """
        distinct = {id(tensor): tensor for tensor in tensors}.values()
        for tensor in sorted(distinct, key=lambda t: (not t.requires_grad, t.numel())):
            if is_plain(tensor.detach()) and not tensor.is_inference() and tensor.nbytes <= room:
                room -= tensor.nbytes
                self.parts.append(copy_on_host(tensor))
            elif tensor.requires_grad:
                return False
        return True

    @unobserved
    def rewind(self) -> None:
        _restore_all(self.parts + _filled(self._empty))

    def objects(self) -> list[Any]:
        """All that `rewind` writes to, or brings back into reach."""
        held = (
            item for part in self.parts for item in part.contents if not part.access.is_by_value
        )
        return [*(part.owner for part in self.parts), *self._empty, *held]


def _filled(once_empty: list[Any]) -> list[Part]:
    return [Part(each, parts.BY_BASE[type(each)], ()) for each in once_empty if each]


def _restore_all(saved: list[Part]) -> None:
    """One part that fails does not keep the others from being restored."""
    errors = []
    for part in saved:
        try:
            part.restore()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


def _global_generators() -> list[Any]:
    return [random.random, numpy.random.mtrand.random.__self__]  # type: ignore[attr-defined]


def random_state(devices: Iterable[torch.device], given: Iterable[Any] = ()) -> list[Part]:
    """Of torch's default generators and of any among `given`. It is quick enough for each op."""
    found = [Part.of(torch.default_generator, parts.GENERATOR_COPY)]
    for each in given:
        if type(each) is torch.Generator:
            found.append(Part.of(each, parts.GENERATOR_COPY))
    return found + _device_generators(devices) if devices else found


@unobserved
def _device_generators(devices: Iterable[torch.device]) -> list[Part]:
    return [Part.of(device, parts.DEVICE_GENERATOR) for device in devices]


def _torch_parts() -> list[Part]:
    on_host = Part.of(torch.default_generator, parts.BY_BASE[torch.Generator])
    return [Part.of(None, parts.DEFAULT_DTYPE), on_host, *_device_generators(devices_in_use())]


def devices_in_use() -> list[torch.device]:
    """The accelerators that have a generator. Unused backends are skipped, so none is started."""
    found = []
    for kind in ("cuda", "xpu", "mps", internals.custom_backend_name()):
        backend = getattr(torch, kind, None)
        ask = partial(getattr, backend)
        if hasattr(backend, "get_rng_state") and ask("is_initialized", ask("is_available"))():
            found += [torch.device(kind, index) for index in range(ask("device_count")())]
    return found


def _array_parts(reach: Reach, room: float) -> list[Part]:
    """Copies of the arrays that fit in `room`, smallest first. Mapped files are left out."""
    found = []
    for numbers in sorted(reach.arrays, key=lambda each: each.nbytes):
        is_plain = numbers.flags.writeable and not numbers.dtype.hasobject
        if is_plain and not isinstance(numbers, numpy.memmap) and numbers.nbytes <= room:
            room -= numbers.nbytes
            found.append(Part.of(numbers, parts.ARRAY))
    return found


def _name_of(iterator: Any, among: list[Part]) -> str:
    """Its type, and the variable or the attribute that holds it."""
    kind = type(iterator).__name__
    for owner, access, contents in among:
        for at in (at for at, item in enumerate(contents) if item is iterator):
            if type(owner) is Variable:
                return f"the {kind} `{owner.name}`"
            if isinstance(owner, dict) and not access.is_by_value:
                return f"the {kind} `{contents[at - len(contents) // 2]!s:.40}`"
    return f"an iterator ({kind})"
