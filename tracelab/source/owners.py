"""Finds the function, in a module's namespace, that a code object belongs to.

Two methods or comprehensions of a file can have the same bytecode. Their owners tell them apart.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from tracelab.source.matching import code_within
from tracelab.source.names import closure_of


class Owner(NamedTuple):
    """A function or method that is nested in no other function."""

    qualname: str  # As its file has it. Autoreload leaves the class out of `code.co_qualname`.
    code: CodeType


def owner_of(code: CodeType, namespace: Mapping[str, Any]) -> Owner | None:
    """The owner whose code is `code` or holds it. None if that was replaced or has no name."""
    name = code.co_qualname.partition(".<locals>.")[0].rpartition(".")[2]
    for prefix, scope in _scopes(namespace, namespace.get("__name__"), "", set()):
        for function in _functions_behind(scope.get(name), set()):
            if any(inner is code for inner in code_within(function.__code__)):
                if function.__code__.co_name == name:
                    return Owner(prefix + name, function.__code__)
    return None


def _scopes(
    scope: Mapping[str, Any], module: Any, prefix: str, seen: set[int]
) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """A namespace and its module's classes, each with the prefix of the names in it."""
    yield prefix, scope
    for item in list(scope.values()):
        if issubclass(type(item), type) and id(item) not in seen:
            seen.add(id(item))
            if vars(item).get("__module__") == module:
                yield from _scopes(vars(item), module, f"{prefix}{item.__name__}.", seen)


def _functions_behind(item: Any, seen: set[int]) -> Iterator[FunctionType]:
    """The functions that an attribute wraps, found without running any of their code."""
    if item is None or id(item) in seen:
        return
    seen.add(id(item))
    kind = type(item)
    if issubclass(kind, staticmethod | classmethod):
        wrapped = [item.__func__]
    elif issubclass(kind, property):
        wrapped = [item.fget, item.fset, item.fdel]
    elif issubclass(kind, cached_property):
        wrapped = [item.func]
    else:
        wrapped = [inspect.getattr_static(item, "__wrapped__", None)]
    if kind is FunctionType:
        yield item
        wrapped += closure_of(item).values()
    for each in wrapped:
        yield from _functions_behind(each, seen)
