"""Finds the globals and the closed-over variables that traced code can read."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from tracelab.capture.portraits import MISSING
from tracelab.capture.stacks import is_hidden_code

_DEPTH = 2  # How many calls deep the helpers of the traced function are followed.


class Variable(NamedTuple):
    name: str
    home: Mapping[str, Any] | CellType

    @property
    def key(self) -> tuple[str, int]:
        return self.name, id(self.home)

    def read(self) -> Any:
        """What it holds now, or MISSING."""
        if not isinstance(self.home, CellType):
            return self.home.get(self.name, MISSING)
        try:
            return self.home.cell_contents
        except ValueError:
            return MISSING


def plain_function(obj: Any) -> FunctionType | None:
    """The Python function behind a method, a partial or a property."""
    while issubclass(type(obj), partial):
        obj = obj.func
    if type(obj) is property:
        obj = obj.fget
    if inspect.ismethod(obj) or type(obj) in (staticmethod, classmethod):
        obj = obj.__func__
    return obj if type(obj) is FunctionType else None


def functions_of(traced: Any) -> list[FunctionType]:
    """The traced function, and the user's functions that it names."""
    start = plain_function(traced.forward if isinstance(traced, nn.Module) else traced)
    found = newest = [start] if start and not is_hidden_code(start.__code__) else []
    for _ in range(_DEPTH):
        named = (plain_function(each.read()) for outer in newest for each in variables_of(outer))
        newest = [
            function
            for function in dict.fromkeys(named)
            if function and function not in found and not is_hidden_code(function.__code__)
        ]
        found = found + newest
    return found


def helpers_of(
    codes: Mapping[CodeType, Mapping[str, Any]], classes: Iterable[type]
) -> list[FunctionType]:
    """The user's functions that some code names: globals, constructors and these classes' methods.

    One that runs no op shows on no stack, and yet its result can decide an op's argument.
    """
    members = [vars(base) for base in {base for kind in classes for base in kind.__mro__[:-1]}]
    members = [each for each in members if not str(each.get("__module__")).startswith("torch.")]
    found: dict[CodeType, FunctionType] = {}
    for _ in range(_DEPTH):
        named = (each for item in codes.items() for each in _named_by(*item, members))
        newest = {f.__code__: f for f in users_functions(named) if f.__code__ not in found}
        found |= newest
        codes = {code: function.__globals__ for code, function in newest.items()}
    return list(found.values())


def users_functions(callables: Iterable[Any]) -> list[FunctionType]:
    functions = filter(None, map(plain_function, callables))
    return [each for each in dict.fromkeys(functions) if not is_hidden_code(each.__code__)]


def _named_by(code: CodeType, namespace: Mapping[str, Any], members: list[Any]) -> Iterator[Any]:
    names = set(code.co_names) - {"forward", "__init__"}
    for name in names & namespace.keys():
        yield (item := namespace[name])
        if issubclass(type(item), type) and not issubclass(item, nn.Module):
            yield from map(vars(item).get, [*names, "__init__", "__post_init__"])
    for each in members:
        yield from map(each.get, names & each.keys())


def variables_of(function: FunctionType) -> Iterator[Variable]:
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    yield from (Variable(name, cell) for name, cell in cells)
    yield from globals_of(function.__code__, function.__globals__)


def globals_of(code: CodeType, namespace: Mapping[str, Any]) -> Iterator[Variable]:
    """Each global whose name the code mentions, if only as the name of an attribute."""
    for name in code.co_names:
        if name in namespace and type(namespace[name]) is not ModuleType:
            yield Variable(name, namespace)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from globals_of(constant, namespace)
