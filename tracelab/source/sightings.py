"""Remembers each module as it was when tracelab first saw it, in a trace or after a cell.

Nothing sees a constructor run. But a layer that is seen later than its parent was put there
later, and autoreload cannot change which `__init__` a class had at the time.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from torch import nn

from tracelab.compat.torch_internals import own_children
from tracelab.source.matching import align
from tracelab.source.ranges import Listing, listing_of
from tracelab.source.texts import is_installed


class Body(NamedTuple):
    """A function as it was at one time. Autoreload changes the function itself."""

    code: CodeType
    defaults: tuple[Any, ...]  # Those that are plain numbers or text.
    function: weakref.ref[FunctionType]  # Weak, since its globals may hold the model.

    @staticmethod
    def of(function: FunctionType) -> Body:
        given = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        plain = tuple(repr(each) for each in given if type(each) in (int, float, bool, str))
        return Body(function.__code__, plain, weakref.ref(function))

    def listing(self) -> Listing:
        return listing_of(self.code, getattr(self.function(), "__globals__", {}))

    def does_as(self, other: Body) -> bool:
        is_same = self.code == other.code or align(self.code, other.code) is not None
        return is_same and self.defaults == other.defaults


class Sighting(NamedTuple):
    """When a module was first seen, and the `__init__` of each of its classes outside torch."""

    time: int
    class_name: str
    initialisers: tuple[Body, ...]


_first: dict[int, tuple[weakref.ref[nn.Module], Sighting]] = {}  # By the `id` of the module.


class Look:
    """One look at some modules. Those that it is the first to see are of one age."""

    _count = 0

    def __init__(self) -> None:
        self._time = Look._count = Look._count + 1
        self._now: dict[type, Sighting] = {}
        self._changes: dict[tuple[type, int], bool] = {}

    def at(self, module: nn.Module) -> Sighting:
        key = id(module)
        if key not in _first:
            _first[key] = weakref.ref(module, partial(_first.pop, key)), self._of(type(module))
        return _first[key][1]

    def at_all_in(self, variables: Iterable[Any]) -> None:
        waiting = [each for each in variables if issubclass(type(each), nn.Module)]
        seen = set()
        while waiting:
            if id(module := waiting.pop()) not in seen:
                seen.add(id(module))
                self.at(module)
                with suppress(AttributeError):  # Its `__init__` may not have run.
                    waiting += (each for each in own_children(module).values() if each is not None)

    def has_changed(self, module: nn.Module) -> bool:
        """Whether the module's class would now make or run something else than the module does."""
        cls, then = type(module), self.at(module)
        if then.class_name != cls.__qualname__:  # A library has given the module another class.
            return False
        if (cls, then.time) not in self._changes:
            old, new = (
                [body for body in each.initialisers if not is_installed(body.code.co_filename)]
                for each in (then, self._of(cls))
            )
            is_same = len(old) == len(new) and all(map(Body.does_as, old, new))
            self._changes[cls, then.time] = not is_same or any(map(_is_replaced, _own_bases(cls)))
        return self._changes[cls, then.time]

    def _of(self, cls: type) -> Sighting:
        if cls not in self._now:
            functions = (_function(vars(base).get("__init__")) for base in _own_bases(cls))
            bodies = tuple(map(Body.of, filter(None, functions)))
            for body in bodies:
                if not is_installed(body.code.co_filename):
                    body.listing()  # It reads the file, before any edit.
            self._now[cls] = Sighting(self._time, cls.__qualname__, bodies)
        return self._now[cls]


def _own_bases(cls: type) -> Iterator[type]:
    return (base for base in cls.__mro__[:-1] if not str(base.__module__).startswith("torch."))


def _function(item: Any) -> FunctionType | None:
    inner = inspect.unwrap(item) if inspect.isfunction(item) else None
    return inner if inspect.isfunction(inner) else None


def _methods(cls: type) -> dict[str, Body]:
    return {name: Body.of(f) for name, item in vars(cls).items() if (f := _function(item))}


def _is_replaced(cls: type) -> bool:
    """Whether its name now stands for a class with other code, as after an edit of its cell."""
    bodies = (f.__globals__ for item in vars(cls).values() if (f := _function(item)))
    home = next((each for each in bodies if cls.__qualname__ in each), {})
    newer = home.get(cls.__qualname__, cls)
    if newer is cls or not isinstance(newer, type) or newer.__module__ != cls.__module__:
        return False
    old, new = _methods(cls), _methods(newer)
    return old.keys() != new.keys() or not all(old[name].does_as(new[name]) for name in old)
