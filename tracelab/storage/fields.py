"""Copies between a record and its row, which give the same names to the same things."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")
Converters = Mapping[str, Callable[[Any], Any]]  # By the name of a field. None is never converted.


def copy_fields(convert: Converters, kind: type[T], source: object, /, **given: Any) -> T:
    """A new `kind`, with the `given` fields and all others that `source` has too."""
    for name in _shared_fields(kind, type(source)):  # type: ignore[arg-type]
        if name not in given:
            item = getattr(source, name)
            given[name] = item if item is None or name not in convert else convert[name](item)
    return kind(**given)


@cache
def _shared_fields(kind: type, other: type) -> list[str]:
    others = inspect.signature(other).parameters
    return [name for name in inspect.signature(kind).parameters if name in others]
