"""Remembers what Python objects held at one moment, and tells later what has changed in them."""

from __future__ import annotations

import random
import weakref
import zlib
from collections import OrderedDict, deque
from collections.abc import Iterator
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy
from torch import Tensor, nn
from torch.distributions import Distribution
from torch.optim import Optimizer

from tracelab.compat import torch_internals as internals
from tracelab.tensors.nesting import ATOMS

GENERATORS = (random.Random, numpy.random.Generator, numpy.random.RandomState)
MISSING: Any = type("Missing", (), {"__repr__": lambda _: "missing"})()
_UNSEEN = object()  # It lies too deep, or in too large a container, and matches anything.
_DEPTH = 4
_WIDTH = 256
_MOST_PARTS = 4096  # Below one object, and besides those that it shares with an earlier one.
_LARGEST_ARRAY = 2**16  # In bytes.
_BY_IDENTITY = (nn.Module, type, ModuleType, FunctionType)
_LIBRARIES = ("torch", "tracelab", "logging", "threading", "enum", "pathlib")


class Step(NamedTuple):
    """From an object to one of its parts."""

    key: Any
    is_attribute: bool

    def __str__(self) -> str:
        return f".{self.key}" if self.is_attribute else f"[{self.key!r}]"


Path = tuple[Step, ...]


class HeldTensor(NamedTuple):
    ref: weakref.ref[Tensor]


class Digest(NamedTuple):
    """The state of an array, a set or a generator of random numbers."""

    kind: type
    state: Any


class Parts(NamedTuple):
    kind: type
    parts: dict[Any, Any]  # A portrait of each attribute or item.
    are_attributes: bool
    length: int | None = None  # Of a sequence, or of a dict with too many items to hold.


class Change(NamedTuple):
    path: Path
    old: Any  # A portrait, or MISSING.
    new: Any  # The object itself, or MISSING.

    @property
    def is_draw(self) -> bool:
        return isinstance(self.old, Digest) and issubclass(self.old.kind, GENERATORS)


class Painter:
    """Makes portraits. A portrait keeps no tensor alive, and making one runs no code of the user's.

    That of a number, a function or a module is the object itself.
    """

    def __init__(self) -> None:
        self.classes: set[type] = set()  # Of the objects whose attributes were read.
        self.modules: list[nn.Module] = []  # Those that were met, and not looked into.
        self.functions: list[FunctionType] = []  # Likewise.
        # It holds each object, so that the `id` stays its own.
        self._painted: dict[int, tuple[Any, Any]] = {}
        self._room = 0

    def paint(self, obj: Any) -> Any:
        self._room = _MOST_PARTS
        return self._paint(obj, _DEPTH)

    def paint_module(self, module: nn.Module) -> Parts:
        """Its attributes, parameters and buffers. A child counts only as a plain attribute."""
        self._room = _MOST_PARTS
        return Parts(nn.Module, self._paint_all(internals.own_state(module), _DEPTH), True)

    def _paint_all(self, parts: dict[Any, Any], depth: int) -> dict[Any, Any]:
        for key, part in parts.items():
            if type(part) not in ATOMS:
                parts[key] = self._paint(part, depth)
        return parts

    def _paint(self, obj: Any, depth: int) -> Any:
        kind = type(obj)
        if kind in ATOMS or (kind is tuple and len(obj) <= _WIDTH and _are_atoms(obj)):
            return obj
        if issubclass(kind, Tensor):
            return HeldTensor(weakref.ref(obj))
        if issubclass(kind, nn.Module):
            self.modules.append(obj)
        elif kind is FunctionType:
            self.functions.append(obj)
        if issubclass(kind, _BY_IDENTITY):
            return obj
        if id(obj) in self._painted:
            return self._painted[id(obj)][1]
        if not depth or self._room <= 0:
            return _UNSEEN
        portrait = _digest(obj) or _open(obj)
        if isinstance(portrait, Parts):
            self._room -= len(portrait.parts)
            self._paint_all(portrait.parts, depth - 1)
            if portrait.are_attributes:
                self.classes.add(kind)
        self._painted[id(obj)] = obj, portrait or obj
        return portrait or obj


def changes(portrait: Any, obj: Any, path: Path = ()) -> Iterator[Change]:
    """Each outermost place at which `obj` differs from the portrait."""
    if portrait is obj or portrait is _UNSEEN:
        return
    kind = type(portrait)
    if kind is Parts:
        yield from _changed_parts(portrait, obj, path)
    elif kind is HeldTensor:
        if obj is None or portrait.ref() is not obj:
            yield Change(path, portrait, obj)
    elif not (portrait == _digest(obj) if kind is Digest else _is_equal(portrait, obj)):
        yield Change(path, portrait, obj)


def tensors_of(portrait: Any, path: Path = ()) -> Iterator[tuple[Path, weakref.ref[Tensor]]]:
    if type(portrait) is HeldTensor:
        yield path, portrait.ref
    elif type(portrait) is Parts:
        for key, part in portrait.parts.items():
            if type(part) not in ATOMS:
                yield from tensors_of(part, (*path, Step(key, portrait.are_attributes)))


def _changed_parts(old: Parts, obj: Any, path: Path) -> Iterator[Change]:
    if old.kind is nn.Module:
        new = Parts(nn.Module, internals.own_state(obj), True)
    elif type(obj) is old.kind and (opened := _open(obj)) and opened.length == old.length:
        new = opened
    else:
        yield Change(path, old, obj)
        return
    is_reordered = old.parts.keys() == new.parts.keys() and list(old.parts) != list(new.parts)
    if is_reordered and not old.are_attributes:
        yield Change(path, old, obj)
    for key, part in old.parts.items():
        if part is not (now := new.parts.get(key, MISSING)):
            yield from changes(part, now, (*path, Step(key, old.are_attributes)))
    for key in new.parts.keys() - old.parts.keys():
        yield Change((*path, Step(key, old.are_attributes)), MISSING, new.parts[key])


def _open(obj: Any) -> Parts | None:
    """An object with its parts themselves in the places of their portraits."""
    kind = type(obj)
    for sequence in (list, tuple, deque):
        if issubclass(kind, sequence):
            length = sequence.__len__(obj)
            items = list(sequence.__iter__(obj)) if length <= _WIDTH else ()
            return Parts(kind, dict(enumerate(items)), False, length)
    if issubclass(kind, dict):
        if dict.__len__(obj) > _WIDTH:
            return Parts(kind, {}, False, dict.__len__(obj))
        base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
        return Parts(kind, dict(base.items(obj)), False)
    if kind is MethodType:
        return Parts(kind, {"__self__": obj.__self__, "__func__": obj.__func__}, True)
    if kind is partial:
        return Parts(
            kind, {"function": obj.func, **dict(enumerate(obj.args)), **obj.keywords}, False
        )
    if issubclass(kind, Optimizer):
        return Parts(kind, {"param_groups": vars(obj).get("param_groups")}, True)
    if str(kind.__module__).partition(".")[0] in _LIBRARIES and not issubclass(kind, Distribution):
        return None
    attributes = {}
    slots = [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())]
    for name in ("__dict__", *slots):
        try:
            attributes[name] = object.__getattribute__(obj, name)
        except AttributeError:
            continue
    attributes.pop("__weakref__", None)
    if not attributes:
        return None
    return Parts(kind, dict(attributes.pop("__dict__", ())) | attributes, True)


def _digest(obj: Any) -> Digest | None:
    kind = type(obj)
    if kind is numpy.ndarray:
        is_small = obj.nbytes <= _LARGEST_ARRAY
        sample = obj if is_small else obj.flat[:: obj.nbytes // _LARGEST_ARRAY | 1]
        return Digest(kind, (obj.shape, obj.dtype, zlib.crc32(sample.tobytes())))
    if kind is set:
        return Digest(kind, frozenset(obj) if len(obj) <= _WIDTH else len(obj))
    if issubclass(kind, random.SystemRandom) or not issubclass(kind, GENERATORS):
        return None
    if isinstance(obj, random.Random):
        return Digest(kind, hash(obj.getstate()))
    is_legacy = isinstance(obj, numpy.random.RandomState)
    return Digest(kind, _frozen(obj.get_state(False) if is_legacy else obj.bit_generator.state))


def _frozen(state: Any) -> Any:
    if isinstance(state, dict):
        return [_frozen(part) for part in state.values()]
    return state.tobytes() if isinstance(state, numpy.ndarray) else state


def _are_atoms(items: tuple[Any, ...]) -> bool:
    return ATOMS.issuperset(map(type, items))


def _is_equal(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if type(old) is float:
        return repr(old) == repr(new)  # NaN is itself, and -0.0 is not 0.0.
    try:
        return bool(old == new)
    except Exception:  # An object may refuse to be compared, or answer with an array.
        return False
