"""The parts that a state is made of. Each can be read, and written back, without the user's code.

A subclass may override `items`, `__setattr__` or `__eq__` to do anything. So every access here goes
through the methods of the built-in base class, and contents are compared by identity.
"""

from __future__ import annotations

import array
import ctypes
import gc
import pickle
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from operator import is_
from types import CellType, MemberDescriptorType
from typing import Any, NamedTuple

import numpy
import torch

PartState = tuple[Any, ...]
MISSING: Any = object()


class Access(NamedTuple):
    """How to read one kind of contents from an object, and how to put them back."""

    read: Callable[[Any], PartState]
    write: Callable[[Any, PartState], None] | None  # None if a change cannot be undone.
    is_by_value: bool = False  # Otherwise the contents are objects, which code can go on to reach.


class Part(NamedTuple):
    """What one object held at one moment."""

    owner: Any
    access: Access
    contents: PartState

    @staticmethod
    def of(owner: Any, access: Access) -> Part:
        """What it holds now."""
        return Part(owner, access, access.read(owner))

    def has_changed(self) -> bool:
        owner, access, before = self
        now = access.read(owner)
        if access.is_by_value:
            return now != before
        return len(now) != len(before) or not all(map(is_, now, before))

    def restore(self) -> None:
        if self.access.write and self.has_changed():
            self.access.write(self.owner, self.contents)


class Variable(NamedTuple):
    """One name in a namespace. The rest of the namespace is not in reach through it."""

    namespace: dict[str, Any]
    name: str


def _read_variable(variable: Variable) -> PartState:
    return (variable.namespace.get(variable.name, MISSING),)


def _write_variable(variable: Variable, contents: PartState) -> None:
    if contents[0] is MISSING:
        del variable.namespace[variable.name]
    else:
        variable.namespace[variable.name] = contents[0]


def _mapping(base: Any) -> Access:
    def read(mapping: Any) -> PartState:
        return (*base.keys(mapping), *base.values(mapping)) if base.__len__(mapping) else ()

    def write(mapping: Any, contents: PartState) -> None:
        """Another thread may read it, so it is emptied only if its keys have another order."""
        before = _as_dict(contents)
        for key in base.keys(mapping) - before.keys():
            base.__delitem__(mapping, key)
        if not all(map(is_, base.keys(mapping), before)):
            base.clear(mapping)
        for key, item in before.items():
            base.__setitem__(mapping, key, item)

    return Access(read, write)


def _as_dict(contents: PartState) -> dict[Any, Any]:
    count = len(contents) // 2
    return dict(zip(contents[:count], contents[count:], strict=True))


def _collection(base: Any, fill: Any, is_by_value: bool = False) -> Access:
    def write(collection: Any, contents: PartState) -> None:
        base.clear(collection)
        fill(collection, contents)

    return Access(lambda collection: tuple(base.__iter__(collection)), write, is_by_value)


def _read_class(kind: type) -> PartState:
    """Python itself caches things under names with two underscores, such as `__slotnames__`."""
    members = {k: v for k, v in vars(kind).items() if k[:2] != "__" or callable(v)}
    return (*members, *members.values())


def _write_class(kind: type, contents: PartState) -> None:
    before, now = _as_dict(contents), _as_dict(_read_class(kind))
    for name in now.keys() - before.keys():
        type.__delattr__(kind, name)
    for name, item in before.items():
        if now.get(name, MISSING) is not item:
            type.__setattr__(kind, name, item)


def _read_cell(cell: CellType) -> PartState:
    try:
        return (cell.cell_contents,)
    except ValueError:
        return ()


def _write_cell(cell: CellType, contents: PartState) -> None:
    if contents:
        cell.cell_contents = contents[0]
    else:
        del cell.cell_contents


def _read_context_variable(variable: ContextVar[Any]) -> PartState:
    try:
        return (variable.get(),)
    except LookupError:
        return ()


def _write_context_variable(variable: ContextVar[Any], contents: PartState) -> None:
    if contents:  # Only the code that first set it has the token to unset it.
        variable.set(contents[0])


def instance_access(kind: type) -> Access:
    """An object's class and its slots. Its `__dict__` is a part of its own."""
    slots = [
        member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for member in vars(base).values()
        if type(member) is MemberDescriptorType
    ]

    def read(obj: Any) -> PartState:
        return (type(obj), *[_read_slot(slot, obj) for slot in slots]) if slots else (type(obj),)

    def write(obj: Any, contents: PartState) -> None:
        if type(obj) is not contents[0]:  # A lazy module changes its class at its first call.
            object.__setattr__(obj, "__class__", contents[0])
        for slot, item in zip(slots, contents[1:], strict=True):
            if item is not MISSING:
                slot.__set__(obj, item)
            elif _read_slot(slot, obj) is not MISSING:
                slot.__delete__(obj)

    return Access(read, write)


def _read_slot(slot: MemberDescriptorType, obj: Any) -> Any:
    try:
        return slot.__get__(obj)
    except AttributeError:
        return MISSING


def _pickled(get: Callable[[Any], Any], put: Callable[[Any, Any], Any]) -> Access:
    """For a state with arrays in it, which `==` cannot compare."""
    return Access(
        lambda owner: (pickle.dumps(get(owner)),),
        lambda owner, contents: put(owner, pickle.loads(contents[0])),
        is_by_value=True,
    )


def _random_bytes(state: torch.Tensor) -> PartState:
    return (ctypes.string_at(state.data_ptr(), state.nbytes),)


def _random_tensor(contents: PartState) -> torch.Tensor:
    return torch.frombuffer(bytearray(contents[0]), dtype=torch.uint8)


def _read_device_generator(device: torch.device) -> PartState:
    return _random_bytes(torch.get_device_module(device).get_rng_state(device).cpu())


def _write_device_generator(device: torch.device, contents: PartState) -> None:
    torch.get_device_module(device).set_rng_state(_random_tensor(contents), device)


def _read_array(numbers: numpy.ndarray[Any, Any]) -> PartState:
    return numbers.shape, numpy.ndarray.tobytes(numbers)


def _write_array(numbers: numpy.ndarray[Any, Any], contents: PartState) -> None:
    shape, data = contents
    if numbers.shape == shape:
        numpy.copyto(numpy.asarray(numbers), numpy.frombuffer(data, numbers.dtype).reshape(shape))


def _read_iterator(iterator: Any) -> PartState:
    """Where an iterator stands. One that is written in C shows that only in its own memory."""
    header = object.__basicsize__
    position = ctypes.string_at(id(iterator) + header, type(iterator).__basicsize__ - header)
    held = gc.get_referents(iterator)
    with suppress(AttributeError):
        held += object.__getattribute__(iterator, "__dict__").values()
    return position, *map(id, held)


def inner_iterators(iterator: Any) -> Iterator[Any]:
    """Those that `map`, `zip` and their like draw from."""
    for held in gc.get_referents(iterator):
        yield from (each for each in (held if type(held) is tuple else [held]) if is_iterator(each))


def is_iterator(obj: Any) -> bool:
    return hasattr(type(obj), "__next__")


VARIABLE = Access(_read_variable, _write_variable)
CLASS = Access(_read_class, _write_class)
ARRAY = Access(_read_array, _write_array, is_by_value=True)
ITERATOR = Access(_read_iterator, None, is_by_value=True)
DEVICE_GENERATOR = Access(_read_device_generator, _write_device_generator, is_by_value=True)
# It is quicker to read than a generator's bytes, but always counts as changed.
GENERATOR_COPY = Access(lambda each: (each.get_state(),), lambda each, old: each.set_state(*old))
DEFAULT_DTYPE = Access(
    lambda _: (torch.get_default_dtype(),), lambda _, old: torch.set_default_dtype(old[0]), True
)
# The first base class that fits says how to get at an object's contents.
BY_BASE: dict[type, Access] = {
    OrderedDict: _mapping(OrderedDict),
    dict: _mapping(dict),
    list: _collection(list, list.extend),
    set: _collection(set, set.update),
    deque: _collection(deque, deque.extend),
    bytearray: _collection(bytearray, bytearray.extend, is_by_value=True),
    array.array: Access(
        lambda numbers: (numbers.tobytes(),),
        lambda numbers, old: numbers.__setitem__(slice(None), array.array(numbers.typecode, *old)),
        is_by_value=True,
    ),
    CellType: Access(_read_cell, _write_cell),
    ContextVar: Access(_read_context_variable, _write_context_variable),
    random.Random: Access(random.Random.getstate, random.Random.setstate, is_by_value=True),
    numpy.random.RandomState: _pickled(
        partial(numpy.random.RandomState.get_state, legacy=False),
        numpy.random.RandomState.set_state,
    ),
    numpy.random.Generator: _pickled(
        lambda generator: generator.bit_generator.state,
        lambda generator, state: setattr(generator.bit_generator, "state", state),
    ),
    torch.Generator: Access(
        lambda generator: _random_bytes(generator.get_state()),
        lambda generator, contents: generator.set_state(_random_tensor(contents)),
        is_by_value=True,
    ),
}
