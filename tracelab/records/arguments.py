"""The one walk over an op's arguments, which torch nests in lists, tuples, dicts and slices."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import UnionType
from typing import Any

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def map_arguments(nested: Any, convert: Callable[[Any], Any], of: type | UnionType = object) -> Any:
    """A copy of the nesting, with `convert(leaf)` in place of each leaf of the class `of`.

    An instance of a container's subclass, such as a `torch.Size` or a named tuple, is a leaf,
    because there is no general way to build another.
    """
    kind = type(nested)
    if kind is tuple or kind is list:
        return kind([map_arguments(item, convert, of) for item in nested])
    if kind is dict:
        return {key: map_arguments(item, convert, of) for key, item in nested.items()}
    if kind is slice:
        return slice(*map_arguments((nested.start, nested.stop, nested.step), convert, of))
    return convert(nested) if isinstance(nested, of) else nested


def leaves(nested: Any, of: type | UnionType = object) -> Iterator[Any]:
    """The leaves of the class `of`, in order. It builds nothing, so it enters subclasses too."""
    waiting = [nested]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list | tuple | dict):
            waiting += reversed(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, slice):
            waiting += [item.step, item.stop, item.start]
        elif isinstance(item, of):
            yield item
