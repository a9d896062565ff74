"""Copies of the user's state, so that running some code once more leaves no mark."""

from __future__ import annotations

import math
import random
from collections import OrderedDict, defaultdict, deque
from types import ModuleType
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from tracelab.capture.undo import Undo
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import unobserved
from tracelab.tensors.layouts import address_of

_DEEPEST = 4
_REFILLED = (dict, list, set, deque, OrderedDict, defaultdict)
_LARGEST_ARRAY = 2**24  # In bytes.


class Backup:
    """Add what some code may change, run that code, and call `restore`."""

    def __init__(self, largest_copy: float = math.inf) -> None:
        """`add` leaves out a tensor with more elements than `largest_copy`."""
        self._largest_copy = largest_copy
        self._undo = Undo()
        self._seen: set[int] = set()
        self._addresses: set[int | None] = set()
        self._has_arrays = False

    def add_items(self, container: Any) -> None:
        """Which objects a container holds, but not what is in those."""
        self._undo.push(_refill, container, container.copy())

    @unobserved
    def add_tensor(self, tensor: Tensor) -> None:
        """Its contents and its version."""
        if tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_inference():
            self._addresses.add(address_of(tensor))
            version = internals.version_of(tensor)
            self._undo.push(_put_back, tensor, tensor.data, tensor.detach().clone(), version)

    def add_module(self, module: nn.Module) -> None:
        """Its own attributes and buffers, and the parameters that nothing trains."""
        for registry in (vars(module), *internals.registries(module)):
            if type(registry) is dict:
                self.add_items(registry)
        for item in internals.own_state(module).values():
            if not (isinstance(item, nn.Parameter) and item.requires_grad):
                self.add(item, 1)

    def add(self, obj: Any, depth: int = 0) -> None:
        """An object with all that it holds, a few levels deep."""
        if id(obj) in self._seen or depth > _DEEPEST:
            return
        self._seen.add(id(obj))
        if isinstance(obj, Tensor):
            if not nn.parameter.is_lazy(obj) and obj.numel() <= self._largest_copy:
                self.add_tensor(obj)
                self.add_grad(obj)
        elif isinstance(obj, numpy.ndarray):
            if obj.flags.writeable and (
                obj.nbytes <= _LARGEST_ARRAY or self._largest_copy == math.inf
            ):
                self._has_arrays = True
                self._undo.push(numpy.copyto, obj, obj.copy())
        elif type(obj) is random.Random:
            self._undo.push(obj.setstate, obj.getstate())
        elif isinstance(obj, numpy.random.RandomState):
            self._undo.push(obj.set_state, obj.get_state(legacy=False))
        elif isinstance(obj, torch.Generator):
            self._undo.push(obj.set_state, obj.get_state())
        elif isinstance(obj, numpy.random.Generator):
            self._undo.push(setattr, obj.bit_generator, "state", obj.bit_generator.state)
        elif isinstance(obj, dict | list | tuple | set | deque):
            if type(obj) in _REFILLED:
                self.add_items(obj)
            for item in obj.values() if isinstance(obj, dict) else obj:
                self.add(item, depth + 1)
        elif hasattr(obj, "__dict__") and not callable(obj) and not isinstance(obj, ModuleType):
            self.add(vars(obj), depth + 1)

    @unobserved
    def spared(self, item: Any) -> Any:
        """`item`, or a copy of it if `restore` could change it."""
        if isinstance(item, Tensor) and (self._has_arrays or address_of(item) in self._addresses):
            return item.clone()
        return item

    @unobserved
    def restore(self) -> None:
        self._undo.run()

    @unobserved
    def add_grad(self, tensor: Tensor) -> None:
        if tensor.is_leaf and tensor.requires_grad:
            grad = tensor.grad
            self._undo.push(setattr, tensor, "grad", grad)
            tensor.grad = None if grad is None else grad.clone()


class GlobalRandom:
    """The state of the generators behind `random.random` and `numpy.random.rand`."""

    def __init__(self) -> None:
        self._python = random.getstate()
        self._numpy: Any = numpy.random.get_state()

    def has_changed(self) -> bool:
        now = GlobalRandom()
        is_same = now._python == self._python and now._numpy[2:] == self._numpy[2:]
        return not (is_same and numpy.array_equal(now._numpy[1], self._numpy[1]))

    def restore(self) -> None:
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)


def _refill(container: Any, items: Any) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _put_back(tensor: Tensor, memory: Tensor, before: Tensor, version: int) -> None:
    """A kernel may have written to it without a change of version, so compare the contents."""
    if address_of(tensor) != address_of(memory):
        tensor.data = memory
    if not memory.is_meta and 0 not in memory.stride() and not torch.equal(memory, before):
        memory.copy_(before)
    if internals.version_of(tensor) != version:
        internals.set_version(tensor, version)


def save_random_state(devices: set[torch.device], undo: Undo) -> None:
    undo.push(torch.default_generator.set_state, torch.default_generator.get_state())
    for device in devices:
        if device.type not in ("cpu", "meta"):
            backend = torch.get_device_module(device)
            undo.push(backend.set_rng_state, backend.get_rng_state(device), device)
