"""The traced code's result: which it is, and how `to_fx` can put one like it together."""

from __future__ import annotations

import copy
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from tracelab.records import ValueRecord
from tracelab.tensors.nesting import ATOMS, SEQUENCES, tensors_in

Build = Callable[[Sequence[Any]], Any]
T = TypeVar("T")
_DEEPEST = 12


class TreeSpec(Generic[T]):
    """`build(tensors)` makes an object again, with these in the places of `values`.

    `values` has what `value_of` gave for the items of the object, where that was not None.
    """

    def __init__(self, result: Any, value_of: Callable[[Any], T | None]) -> None:
        self.values: list[T] = []
        self.build: Build = self._builder(result, value_of, ()) or (lambda _: result)
        self.is_bare = isinstance(result, Tensor)

    def _builder(self, obj: Any, value_of: Any, around: tuple[int, ...]) -> Build | None:
        """None where nothing in `obj` comes from the run."""
        if type(obj) in ATOMS:
            return None
        if (value := value_of(obj)) is not None:
            self.values.append(value)
            place = len(self.values) - 1
            return lambda tensors: tensors[place]
        opaque = isinstance(obj, Tensor | nn.Module | type | ModuleType | FunctionType)
        if opaque or id(obj) in around or len(around) > _DEEPEST:
            return None

        def builders(items: Any) -> dict[Any, Build]:
            found = ((k, self._builder(item, value_of, (*around, id(obj)))) for k, item in items)
            return {key: build for key, build in found if build}

        is_sequence = isinstance(obj, SEQUENCES)
        items = builders(
            enumerate(obj) if is_sequence else obj.items() if isinstance(obj, dict) else ()
        )
        names = [*getattr(obj, "__dict__", ()), *getattr(type(obj), "__slots__", ())]
        fields = builders(
            (n, getattr(obj, n, None)) for n in names if not is_sequence and n[:2] != "__"
        )
        if not items and not fields:
            return None

        def build(tensors: Sequence[Any]) -> Any:
            made: Any = list(obj) if isinstance(obj, tuple) else copy.copy(obj)
            for key, item in items.items():
                made[key] = item(tensors)
            for name, item in fields.items():
                object.__setattr__(made, name, item(tensors))
            if isinstance(obj, tuple):
                return getattr(obj, "_make", obj.__class__)(made)
            return made

        return build


def replace_tensors(obj: Any, replacement: Callable[[Tensor], Tensor | None]) -> Any:
    """A copy of what holds a tensor that has a replacement, at any depth. The rest is shared."""
    template = TreeSpec(obj, lambda item: replacement(item) if isinstance(item, Tensor) else None)
    return template.build(template.values)


class NewestResult:
    """The last result that the code computed at its top level. One with a graph is preferred."""

    def __init__(self) -> None:
        self.result: Any = None
        self._has_graph = False

    def release_graph(self) -> bool:
        """Let go of a result whose graph may fill a device. True if that freed the result."""
        held = next(iter(tensors_in(self.result)), None) if self._has_graph else None
        if held is None or held.is_cpu:
            return False
        reference, self.result, self._has_graph = weakref.ref(held), None, False
        del held
        return reference() is None

    def offer(self, result: Any, values: list[ValueRecord]) -> None:
        if values and result is not None and values[0].role == "result":
            self.consider(result, any(value.requires_grad for value in values))

    def consider(self, result: Any, has_graph: bool) -> None:
        if has_graph or not self._has_graph:
            self.result, self._has_graph = result, has_graph
