"""The one table of changes that tracelab makes to global state.

A patch is applied while at least one holder (a trace, a watch, a probe) holds it. Applying and
undoing can be cut short by Ctrl-C at any line, and calling `release` again finishes the work.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import BuiltinFunctionType, CellType, CodeType, FunctionType
from typing import Any, Literal, TypeVar

T = TypeVar("T")
Handler = Callable[..., Any]
Binding = Literal["function", "classmethod", "staticmethod", "property"]


class Patch(ABC):
    """One change. Both methods may be called again, also after either was interrupted."""

    @abstractmethod
    def apply(self) -> None: ...

    @abstractmethod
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


@dataclass(eq=False)
class _Layer:
    """One wrapper, and what it lies over."""

    below: Any  # None if the owner only inherits the attribute.
    wrapper: Any = None
    is_active: bool = False


class Wrap(Patch):
    """Sends the calls of `owner.name` to `handler`, which gets the original as its first argument.

    If other code has put its own wrapper on top, undoing leaves that in place, and this one only
    passes calls on. It is taken out later, when it is on top again.
    """

    def __init__(
        self, owner: Any, name: str, handler: Handler, binding: Binding = "function"
    ) -> None:
        self.owner, self.name, self.handler, self.binding = owner, name, handler, binding
        self._layer: _Layer | None = None

    def apply(self) -> None:
        self._remove_idle_layers()
        below = self._current()
        # Using the same wrapper again revives methods that were bound to it in an earlier trace.
        if self._layer is None or self._layer.below is not below:
            self._layer = self._make_layer(below)
        _layers.setdefault((id(self.owner), self.name), set()).add(self._layer)
        self._layer.is_active = True
        setattr(self.owner, self.name, self._layer.wrapper)

    def undo(self) -> None:
        if self._layer:
            self._layer.is_active = False
        self._remove_idle_layers()

    @staticmethod
    def wrapper_code() -> CodeType:
        """The code that all wrappers share."""
        return next(c for c in Wrap._make_layer.__code__.co_consts if isinstance(c, CodeType))

    def _current(self) -> Any:
        if isinstance(self.owner, CellType):
            return self.owner.cell_contents
        return vars(self.owner).get(self.name)

    def _remove_idle_layers(self) -> None:
        key = id(self.owner), self.name
        layers = _layers.get(key, set())
        while top := next((each for each in layers if each.wrapper is self._current()), None):
            if top.is_active:
                return
            if top.below is None:
                delattr(self.owner, self.name)
            else:
                setattr(self.owner, self.name, top.below)
            layers.remove(top)
        if not layers:
            _layers.pop(key, None)

    def _make_layer(self, below: Any) -> _Layer:
        layer, handler, original = _Layer(below), self.handler, self._original(below)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            __tracebackhide__ = True
            if layer.is_active:
                return handler(original, *args, **kwargs)
            return original(*args, **kwargs)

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


class WrapBody(Patch):
    """As `Wrap`, but it changes the function itself, and so reaches every name that this has."""

    def __init__(self, function: Any, handler: Handler) -> None:
        self.function = function
        self._own = function.__code__, function.__kwdefaults__
        original = FunctionType(
            function.__code__, function.__globals__, None, function.__defaults__
        )
        original.__kwdefaults__ = function.__kwdefaults__
        self._handler = partial(handler, original)

    def apply(self) -> None:
        self.function.__kwdefaults__ = {**(self._own[1] or {}), "handler_": self._handler}
        self.function.__code__ = _call_handler.__code__

    def undo(self) -> None:
        self.function.__code__, self.function.__kwdefaults__ = self._own


def _call_handler(*args: Any, handler_: Handler, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    return handler_(*args, **kwargs)


_DESCRIPTORS = {"classmethod": classmethod, "staticmethod": staticmethod, "property": property}
_layers: dict[tuple[int, str], set[_Layer]] = {}  # The wrappers that lie on each attribute.


class Setting(Patch):
    """Changes a setting, and puts the old value back unless other code has set its own since."""

    def __init__(
        self, read: Callable[[], Any], write: Callable[[Any], Any], change: Callable[[Any], Any]
    ) -> None:
        self.read, self.write, self.change = read, write, change
        self._before: Any = None

    def apply(self) -> None:
        self._before = self.read()
        self.write(self.change(self._before))

    def undo(self) -> None:
        if self._before is not None and self.read() == self.change(self._before):
            self.write(self._before)
        self._before = None


class Item(Patch):
    """Puts an item into one of torch's registries, such as its table of hooks."""

    def __init__(self, registry: dict[Any, Any], value: Any) -> None:
        self.registry, self.value = registry, value

    def apply(self) -> None:
        self.registry[self] = self.value

    def undo(self) -> None:
        self.registry.pop(self, None)
