"""Which names the traced code uses. No mode sees Python read an attribute, but bytecode shows it.

The answers go by name alone, and cover branches that did not run. So they can refuse a replay that
would have been right. They are worked out only when a replay has found a change.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import CodeType, FunctionType
from typing import Any

from torch import nn

from tracelab.capture.conditions import Conditions
from tracelab.capture.source.ranges import LiveCode
from tracelab.capture.stacks import is_hidden_code
from tracelab.capture.variables import plain_function
from tracelab.compat import torch_internals as internals
from tracelab.compat.accesses import Access, Use, accesses_in
from tracelab.records import Stack

_DEPTH = 3  # How many calls deep helpers are followed, from the code that is known to have run.
_READING = (Use.READS, Use.PROBES)
# Python calls these without their names in the code.
_IMPLICIT_METHODS = ("__getitem__", "__getattr__", "__call__", "__iter__", "__len__")


class Mentions:
    def __init__(self, conditions: Conditions) -> None:
        self._conditions = conditions

    def read_of(self, name: str, is_attribute: bool, *uses: Use) -> Access | None:
        """A place that reads this name, in the user's code if there is one."""
        found = self._by_name.get(name, ())
        wanted = uses or _READING
        return next((a for a in found if a.is_attribute == is_attribute and a.use in wanted), None)

    def own_read_of(self, names: Iterable[str]) -> Access | None:
        """A place outside torch that reads one of these names, as a variable or an attribute."""
        found = (access for name in names for access in self._by_name.get(name, ()))
        return next((access for access in found if not is_hidden_code(access.code)), None)

    def carried(self, name: str, is_attribute: bool) -> Access | None:
        """A read of what an earlier call left under this name.

        A name that one function sets and another reads, such as a layer's extra loss, is taken to
        be set first.
        """
        for code in self._codes:
            own = [
                access
                for access in self._with_helpers(code)
                if access.name == name and access.is_attribute == is_attribute
            ]
            first = next((access for access in own if access.use is not Use.UPDATES), None)
            if first and first.use in _READING and any(a.use not in _READING for a in own):
                return first
            if first is None and own and not self.read_of(name, is_attribute, Use.SETS):
                if read := self.read_of(name, is_attribute):
                    return read
        return None

    def stack_of(self, access: Access | None) -> Stack:
        if access is None or is_hidden_code(access.code):
            return None
        namespace = self._codes.get(access.code) or next(
            namespace
            for code, namespace in self._codes.items()
            if code.co_filename == access.code.co_filename
        )
        return LiveCode(access.code, namespace), access.offset, None

    def _with_helpers(self, code: CodeType) -> Iterator[Access]:
        """The accesses of some code, with those of each method that it names in their place."""
        for access in accesses_in(code):
            yield access
            if access.is_attribute and access.name not in ("forward", code.co_name):
                for method in self._methods.get(access.name, ()):
                    yield from accesses_in(method.__code__)

    @cached_property
    def _by_name(self) -> dict[str, list[Access]]:
        found = defaultdict(list)
        for code in sorted(self._codes, key=is_hidden_code):
            for access in accesses_in(code):
                found[access.name].append(access)
        return found

    @cached_property
    def _methods(self) -> dict[str, list[FunctionType]]:
        conditions = self._conditions
        kinds = {state.structure.kind for state in conditions.modules.values()} | conditions.classes
        found = defaultdict(list)
        for base in {base for kind in kinds for base in kind.__mro__} - {nn.Module}:
            for name, member in vars(base).items():
                if function := plain_function(member):
                    found[name].append(function)
        return found

    @cached_property
    def _codes(self) -> dict[CodeType, Mapping[str, Any]]:
        """The code that ran, and the methods and global functions that it names, with globals."""
        conditions = self._conditions
        called = [conditions.modules.get(call.module.path) for call in conditions.run.calls]
        modules = {id(state.module): state.module for state in called if state}.values()
        entries = [
            *conditions.functions,
            *(vars(base).get("forward") for m in modules for base in type(m).__mro__),
            *(hook for module in modules for hook in internals.forward_hooks(module)),
            *(method for name in _IMPLICIT_METHODS for method in self._methods.get(name, ())),
        ]
        newest = dict(conditions.codes) | _with_globals(entries)
        codes = dict(newest)
        for _ in range(_DEPTH):
            named = [each for item in newest.items() for each in self._named_by(*item)]
            newest = {
                code: held for code, held in _with_globals(named).items() if code not in codes
            }
            codes |= newest
        return codes

    def _named_by(self, code: CodeType, namespace: Mapping[str, Any]) -> Iterator[Any]:
        for access in accesses_in(code):
            if access.is_attribute:
                if access.name not in ("forward", "__init__"):
                    yield from self._methods.get(access.name, ())
            elif function := plain_function(namespace.get(access.name)):
                if not is_hidden_code(function.__code__):
                    yield function


def _with_globals(callables: Iterable[Any]) -> dict[CodeType, Mapping[str, Any]]:
    functions = filter(None, map(plain_function, callables))
    return {function.__code__: function.__globals__ for function in functions}
