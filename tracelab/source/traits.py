"""Tells from a module itself which expressions cannot have made it."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from typing import Any, NamedTuple

from torch import nn

from tracelab.source.scopes import callee_of
from tracelab.source.sightings import Look, Sighting


class Traits(NamedTuple):
    """What a module itself tells of its constructor. It does not hold the module."""

    cls: type
    settings: dict[str, Any]  # For a layer of torch's, the arguments that it keeps.
    sighting: Sighting

    @staticmethod
    def of(module: nn.Module, look: Look) -> Traits:
        cls, own = type(module), vars(module)
        names = getattr(cls, "__constants__", ()) if cls.__module__.startswith("torch.nn.") else ()
        return Traits(cls, {name: own[name] for name in names if name in own}, look.at(module))

    def fits(self, node: ast.expr) -> bool:
        """False if the expression makes another class, or has other numbers than the module."""
        if not isinstance(node, ast.Call):
            return True
        name = callee_of(node)
        if name == self.cls.__name__:
            return not self.settings or all(self._agreements(node))
        if name.removeprefix("Lazy") in (base.__name__ for base in self.cls.__mro__):
            return True
        is_torchs = ast.unparse(node.func).removeprefix("torch.") == f"nn.{name}"
        return not is_torchs and not (name[:1].isupper() and _is_module_class(name))

    def _agreements(self, call: ast.Call) -> Iterator[bool]:
        placed = takewhile(lambda item: not isinstance(item, ast.Starred), call.args)
        given = dict(zip(_parameters_of(self.cls), placed, strict=False))
        for name, node in (given | {each.arg or "": each.value for each in call.keywords}).items():
            kept = self.settings.get(name)
            if isinstance(node, ast.Constant) and type(node.value) in (int, float, bool):
                # torch keeps a kernel size of 3 as (3, 3).
                numbers = kept if isinstance(kept, tuple) else (kept,)
                yield all(n == node.value for n in numbers if type(n) in (int, float, bool))


@lru_cache(maxsize=256)
def _parameters_of(cls: type) -> list[str]:
    return list(inspect.signature(cls).parameters)


def _is_module_class(name: str) -> bool:
    classes: list[type] = [nn.Module]
    for cls in classes:
        if cls.__name__ == name:
            return True
        classes += type.__subclasses__(cls)
    return False
