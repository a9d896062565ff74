"""Finds what the user's code calls a tensor or a module."""

from __future__ import annotations

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from tracelab.compat.compiler import uncompiled
from tracelab.compat.marimo import variable_as_written
from tracelab.compat.python import locals_of
from tracelab.compat.torch_internals import MODULE_TABLES
from tracelab.tensors.nesting import accessor, children

_DEPTH = 4
_MOST_OBJECTS = 20_000
_IPYTHON_HISTORY = ("In", "Out", "_oh", "_ih", "_dh", "exit", "quit")


def index_names(namespace: Mapping[str, Any], depth: int = _DEPTH) -> dict[int, str]:
    """The shortest expression for each tensor and module near a namespace, by `id`."""
    visible = [item for item in namespace.items() if item[0] not in _IPYTHON_HISTORY]
    visible.sort(key=lambda item: str(item[0]).startswith("_"))
    named = ((variable_as_written(str(name)), obj) for name, obj in visible)
    waiting = deque((name, obj, 0) for name, obj in named if not name.startswith("__"))
    names: dict[int, str] = {}
    seen: set[int] = set()
    while waiting and len(seen) < _MOST_OBJECTS:
        name, obj, level = waiting.popleft()
        if id(obj) in seen:
            continue
        seen.add(id(obj))
        if issubclass(type(obj), Tensor | nn.Module):
            names[id(obj)] = name
        if level < depth:
            waiting += ((name + step, item, level + 1) for step, item in _members(obj))
    return names


def _members(obj: Any) -> Iterable[tuple[str, Any]]:
    """What an object holds, read without running any of its code."""
    kind = type(obj)
    if issubclass(kind, Tensor | type | ModuleType | FunctionType | str | int | float):
        return ()
    if str(kind.__module__).startswith("tracelab."):  # An earlier trace holds tensors too.
        return ()
    if issubclass(kind, list | tuple | dict):
        items = islice(children(obj) or (), _MOST_OBJECTS // 4)
        return [(accessor(obj, key), item) for key, item in items]
    try:
        attributes = dict(object.__getattribute__(obj, "__dict__"))
    except (AttributeError, TypeError):
        return ()
    if issubclass(kind, nn.Module):
        for table in MODULE_TABLES:
            attributes.update(attributes.pop(table, {}))
    if issubclass(kind, Mapping) and type(data := attributes.get("data")) is dict:
        return _members(data)  # A UserDict, such as a tokenizer's output.
    return [(f".{key}", item) for key, item in attributes.items()]


def variable_name(
    obj: object, frames: Iterable[FrameType], depths: Iterable[int] = (0, 2)
) -> str | None:
    """The variable that holds `obj`, in the innermost frame that has one."""
    frames = list(frames)
    namespaces = [locals_of(frame) for frame in frames] + [frame.f_globals for frame in frames[:1]]
    for depth in depths:
        for namespace in namespaces:
            near = namespace if depth else {k: v for k, v in namespace.items() if v is obj}
            name = index_names(near, depth).get(id(obj))
            if name and name != "self":
                return name
    return None


def closure_of(function: Any) -> dict[str, Any]:
    """A function's closure variables by name, with `self` for a bound method."""
    found = {"self": function.__self__} if inspect.ismethod(function) else {}
    function = getattr(function, "__func__", function)
    if inspect.isfunction(function):
        cells = function.__closure__ or ()
        for name, cell in zip(function.__code__.co_freevars, cells, strict=True):
            with suppress(ValueError):  # The variable may have no value yet.
                found[name] = cell.cell_contents
    return found


def closures_in(namespace: Mapping[str, Any], depth: int = 2) -> Iterator[dict[str, Any]]:
    """The variables that a namespace's functions close over, and those of functions in them."""
    for obj in namespace.values():
        if type(obj) in (FunctionType, MethodType) and (variables := closure_of(obj)):
            yield variables
            yield from closures_in(variables, depth - 1) if depth > 1 else ()


def positional_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the parameters that take the first `count` arguments."""
    module = getattr(function, "__self__", None) if inspect.ismethod(function) else function
    while isinstance(module, nn.Module) and (inner := uncompiled(module)) is not None:
        function = module = inner
    if isinstance(function, nn.Module):
        function = function.forward
    plain = getattr(function, "__func__", None)
    fixed, rest = _signatures.get(plain) or _read_signature(function)
    if plain is not None and len(_signatures) < 4096:
        _signatures[plain] = fixed, rest
    if not fixed and count == 1 and rest == "input":
        return [rest]
    return [*fixed[:count], *(f"{rest}[{i}]" for i in range(count - len(fixed)))]


_signatures: dict[Any, tuple[list[str], str]] = {}


def _read_signature(function: Callable[..., Any]) -> tuple[list[str], str]:
    if schema := getattr(function, "schema", None):  # TorchScript
        return [a.name for a in schema.arguments if a.name != "self"], "input"
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return [], "input"
    fixed = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return fixed, next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), "input")
