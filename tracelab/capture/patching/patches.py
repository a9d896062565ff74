"""How a change to global state is made and taken back. `hub.py` lists the changes.

A patch is applied while at least one holder (a trace, a watch, a probe) holds it. Applying and
undoing can be cut short by Ctrl-C at any line, and calling `release` again finishes the work.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import IntEnum
from functools import partial, update_wrapper
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

T = TypeVar("T")
Handler = Callable[..., Any]
Binding = Literal["function", "classmethod", "staticmethod", "property"]


class Patch(Protocol):
    """One change. Both methods may be called again, also after either was interrupted."""

    def apply(self) -> None: ...

    def undo(self) -> None: ...


_holders: dict[Patch, set[int]] = {}
_lock = threading.RLock()


def hold(holder: object, *patches: Patch) -> None:
    """Keep these patches applied until `release(holder)`."""
    with _lock:
        for patch in patches:
            if holders := _holders.get(patch):
                holders.add(id(holder))
            else:
                _holders[patch] = {id(holder)}
                patch.apply()


def release(holder: object) -> None:
    """Undo each patch that nobody else holds.

    A finalizer may call this in the middle of another call, so it touches no other holder's patch.
    """
    with _lock:
        for patch, holders in reversed(list(_holders.items())):
            if holders == {id(holder)}:
                patch.undo()
                del _holders[patch]
            holders.discard(id(holder))


def lift(*holders: object) -> Callable[[], None]:
    """Release what these hold. The function that is returned holds it again, in the same order."""
    with _lock:
        held = [(h, patch) for patch, ids in _holders.items() for h in holders if id(h) in ids]
        for holder in reversed(holders):
            release(holder)

    def put_back() -> None:
        for holder, patch in held:
            hold(holder, patch)

    return put_back


def without_any(function: Callable[[], T]) -> T:
    """Call a function with every patch undone."""
    __tracebackhide__ = True
    lifted = list(_holders)
    try:
        with _lock:
            for patch in reversed(lifted):
                patch.undo()
        return function()
    finally:
        with _lock:
            for patch in filter(_holders.__contains__, lifted):
                patch.apply()


class Level(IntEnum):
    """The order in which subscribers hear of a call. Each can start or end those after it."""

    SCRIPT = 0
    WATCH = 1
    RERUN = 2
    RECORDER = 3


class Subscription(NamedTuple):
    """A patch that sends the calls at one point to a handler, as `hub.py` describes."""

    point: PatchPoint
    handler: Handler
    level: Level

    def apply(self) -> None:
        self.point.subscriptions[self] = None
        self.point.refresh()

    def undo(self) -> None:
        self.point.subscriptions.pop(self, None)
        self.point.refresh()


class PatchPoint(ABC):
    """A place in torch where calls can be intercepted. It is patched while it has subscriptions."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner, self.name = owner, name
        self.subscriptions: dict[Subscription, None] = {}

    @abstractmethod
    def refresh(self) -> None:
        """Make torch agree with `subscriptions`. It is harmless to call this again."""


class _Chain:
    """Leads a call through the handlers, level by level, and then to the original function."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.entries = [original] * (len(Level) + 1)  # Where a call enters each level.

    def link(self, subscriptions: Iterable[Subscription]) -> None:
        entries = [self.entries[-1]] * len(self.entries)
        for _, handler, level in sorted(subscriptions, key=lambda each: -each.level):
            proceed = entries[level]
            if proceed is entries[level + 1] and level is not Level.RECORDER:
                proceed = partial(_enter, self.entries, level + 1)
            entries[: level + 1] = [partial(handler, proceed)] * (level + 1)
        self.entries[:] = entries

    @property
    def is_empty(self) -> bool:
        return self.entries[0] is self.entries[-1]


def _enter(entries: list[Any], level: int, /, *args: Any, **kwargs: Any) -> Any:
    """The level is looked up only now, since the handler before it may have subscribed to it."""
    __tracebackhide__ = True
    return entries[level](*args, **kwargs)


def shared_code() -> list[CodeType]:
    """The code that runs between a patched call and its handlers."""
    inner = Wrap._make_layer.__code__.co_consts
    return [_enter.__code__, *(each for each in inner if isinstance(each, CodeType))]


@dataclass(eq=False)
class _WrapperLayer:
    """One installed wrapper, with the attribute that it replaced."""

    below: Any  # None if the owner only inherits the attribute.
    chain: _Chain
    wrapper: Any = None


class Wrap(PatchPoint):
    """Replaces the attribute `owner.name` with a wrapper.

    If other code has put its own wrapper on top, undoing leaves that in place, and this one only
    passes calls on. It is taken out later, when it is on top again.
    """

    def __init__(self, owner: Any, name: str, binding: Binding = "function") -> None:
        super().__init__(owner, name)
        self.binding = binding
        self._layer: _WrapperLayer | None = None

    def refresh(self) -> None:
        if self.subscriptions and (self._layer is None or self._layer.chain.is_empty):
            self._remove_idle_layers()
            below = self._current()
            # The same wrapper revives methods that were bound to it in an earlier trace.
            if self._layer is None or self._layer.below is not below:
                self._layer = self._make_layer(below)
            _layers.setdefault((id(self.owner), self.name), set()).add(self._layer)
            setattr(self.owner, self.name, self._layer.wrapper)
        if self._layer:
            self._layer.chain.link(list(self.subscriptions))
        if not self.subscriptions:
            self._remove_idle_layers()

    def _current(self) -> Any:
        if isinstance(self.owner, CellType):
            return self.owner.cell_contents
        return vars(self.owner).get(self.name)

    def _remove_idle_layers(self) -> None:
        key = id(self.owner), self.name
        layers = _layers.get(key, set())
        while top := next((each for each in layers if each.wrapper is self._current()), None):
            if not top.chain.is_empty:
                return
            if top.below is None:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, top.below)
            layers.remove(top)
        if not layers:
            _layers.pop(key, None)

    def _make_layer(self, below: Any) -> _WrapperLayer:
        layer = _WrapperLayer(below, _Chain(self._original(below)))
        entries = layer.chain.entries

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            return entries[0](*args, **kwargs)

        update_wrapper(wrapper, getattr(self.owner, self.name), updated=())
        bind: Any = _DESCRIPTORS.get(self.binding)
        if isinstance(below, BuiltinFunctionType):
            bind = partial(_BuiltinWrapper.around, below)
        layer.wrapper = bind(wrapper) if bind else wrapper
        return layer

    def _original(self, below: Any) -> Callable[..., Any]:
        """What was there before, as a plain function that takes any `self` or `cls` first."""
        owner, name, binding = self.owner, self.name, self.binding
        if binding == "staticmethod" or (binding == "function" and below is not None):
            return getattr(owner, name)  # type: ignore[no-any-return]

        def original(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if below is None:  # Looked up each time, since a base class may be patched later.
                found = getattr(super(owner, first), name)
            else:
                found = below.__get__(*((None, first) if binding == "classmethod" else (first,)))
            return found if binding == "property" else found(*args, **kwargs)

        return original


class _BuiltinWrapper(partial[Any]):
    """It pickles as the function that it wraps, so a data set can take it to a spawned worker."""

    __wrapped__: Any

    @classmethod
    def around(cls, builtin: Any, wrapper: Any) -> Any:
        return update_wrapper(cls(wrapper), builtin, updated=())

    def __reduce__(self) -> Any:
        return self.__wrapped__.__reduce__()


class WrapBody(PatchPoint):
    """As `Wrap`, but it changes the function itself, and so reaches every name that this has."""

    def __init__(self, function: Any) -> None:
        super().__init__(function, "__code__")
        self._own = function.__code__, function.__kwdefaults__
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        self._chain = _Chain(original)

    def refresh(self) -> None:
        self._chain.link(list(self.subscriptions))
        if self.subscriptions:
            self.owner.__kwdefaults__ = {**(self._own[1] or {}), "chain_": self._chain}
            self.owner.__code__ = _call_chain.__code__
        else:
            self.owner.__code__, self.owner.__kwdefaults__ = self._own


def _call_chain(*args: Any, chain_: _Chain, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return chain_.entries[0](*args, **kwargs)


class Hook(PatchPoint):
    """One of torch's public global hooks. It stays registered while subscribers come and go,
    which they may do inside the hook, where torch's table of hooks must not change."""

    def __init__(self, register: Callable[[Any], Any]) -> None:
        super().__init__(register, register.__name__)
        self._chain, self._handle = _Chain(_do_nothing), None

    def refresh(self) -> None:
        if self.subscriptions and self._handle is None:
            # Ctrl-C may strike before the handle is stored. That hook's chain then stays empty.
            self._chain = _Chain(_do_nothing)
            self._handle = self.owner(partial(_enter, self._chain.entries, 0))
        self._chain.link(list(self.subscriptions))
        if self._handle and not self.subscriptions:
            self._handle.remove()
            self._handle = None


def _do_nothing(*_: object) -> None:
    pass


_DESCRIPTORS = {"classmethod": classmethod, "staticmethod": staticmethod, "property": property}
_layers: dict[tuple[int, str], set[_WrapperLayer]] = {}  # The wrappers of each attribute.


@dataclass(eq=False)
class Setting:
    """A patch that changes a setting. It puts the old value back unless other code has set one."""

    read: Callable[[], Any]
    write: Callable[[Any], Any]
    change: Callable[[Any], Any]
    reason: str = ""
    _before: Any = None

    def apply(self) -> None:
        self._before = self.read()
        self.write(self.change(self._before))

    def undo(self) -> None:
        if self._before is not None and self.read() == self.change(self._before):
            self.write(self._before)
        self._before = None
