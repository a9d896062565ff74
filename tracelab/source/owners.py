"""Finds the function, in a module's namespace, that a code object belongs to.

Two methods or comprehensions of a file can have the same bytecode. Their owners tell them apart.
"""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from itertools import chain
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from tracelab.source.names import closure_of
from tracelab.source.texts import code_within


class OuterFunction(NamedTuple):
    """A function or method that is nested in no other function."""

    qualname: str  # As its file has it. Autoreload leaves the class out of `code.co_qualname`.
    code: CodeType


def owner_of(code: CodeType, namespace: Mapping[str, Any]) -> OuterFunction | None:
    """The owner whose code is `code` or holds it. None if that was replaced or has no name."""
    *classes, name = code.co_qualname.partition(".<locals>.")[0].split(".")
    if not name.isidentifier():
        return None
    # Only a function that is not where its name says takes a search of the whole namespace.
    named = namespace
    for each in classes:
        named = vars(named[each]) if issubclass(type(named.get(each)), type) else {}
    first = "".join(f"{each}." for each in classes), named
    for prefix, scope in chain([first], _scopes(namespace, namespace.get("__name__"), "", set())):
        for function in _functions_behind(scope.get(name), set()):
            outer = function.__code__
            if outer.co_name == name and id(code) in _ids_within(outer, id(outer)):
                return OuterFunction(prefix + name, outer)
    return None


@lru_cache(maxsize=64)
def _ids_within(code: CodeType, identity: int) -> set[int]:
    """`identity` tells equal code objects apart."""
    return set(map(id, code_within(code)))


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
