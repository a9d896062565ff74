"""The arguments of ops and calls as rows, and back. Each container keeps its type."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from tracelab.facts.describe import argument_text
from tracelab.records import Run, ValueRecord
from tracelab.storage.schema.file import (
    Argument,
    DictArgument,
    NamedArgument,
    SequenceArgument,
    TensorArgument,
)

_TORCH_CONSTANTS = (torch.dtype, torch.layout, torch.memory_format)
_SEQUENCES: dict[str, Callable[[list[Any]], Any]] = {
    "list": list,
    "tuple": tuple,
    "size": torch.Size,
    "slice": lambda parts: slice(*parts),
    "complex": lambda parts: complex(*parts),
}


@dataclass(frozen=True, repr=False)
class DescribedArgument:
    """An argument of which the file holds only a description."""

    _text: str

    def __repr__(self) -> str:
        return self._text


def to_row(run: Run, item: Any) -> Argument:
    if type(item) is ValueRecord:
        return TensorArgument(item.index)
    if item is None or isinstance(item, (bool, str)):
        return item

    def rows(items: Any) -> list[Argument]:
        return [to_row(run, each) for each in items]

    match item:
        case int():
            return int(item)
        case float():
            return float(item) if math.isfinite(item) else NamedArgument("float", str(float(item)))
        case torch.Size():
            return SequenceArgument("size", rows(item))
        case list() | tuple():
            return SequenceArgument("list" if isinstance(item, list) else "tuple", rows(item))
        case dict():
            return DictArgument(rows(item), rows(item.values()))
        case slice():
            return SequenceArgument("slice", rows([item.start, item.stop, item.step]))
        case complex():
            return SequenceArgument("complex", rows([item.real, item.imag]))
        case torch.device():
            return NamedArgument("device", str(item))
    if isinstance(item, _TORCH_CONSTANTS):
        return NamedArgument("torch", str(item).removeprefix("torch."))
    return NamedArgument("ellipsis" if item is ... else "text", argument_text(run, item))


def from_row(row: Argument, value_at: Callable[[int], ValueRecord]) -> Any:
    def items(rows: list[Argument]) -> list[Any]:
        return [from_row(each, value_at) for each in rows]

    match row:
        case TensorArgument():
            return value_at(row.value)
        case SequenceArgument():
            return _SEQUENCES[row.kind](items(row.items))
        case DictArgument():
            return dict(zip(items(row.keys), items(row.items), strict=True))
        case NamedArgument(kind="float"):
            return float(row.name)
        case NamedArgument(kind="ellipsis"):
            return ...
        case NamedArgument(kind="device"):
            return device_named(row.name)
        case NamedArgument(kind="torch"):  # It may be of a newer torch.
            if isinstance(found := vars(torch).get(row.name), _TORCH_CONSTANTS):
                return found
            return DescribedArgument(f"torch.{row.name}")
        case NamedArgument():
            return DescribedArgument(row.name)
    return row


def device_named(name: str) -> torch.device | DescribedArgument:
    """A file may come from a machine with a backend that this one does not know."""
    try:
        return torch.device(name)
    except RuntimeError:
        return DescribedArgument(name)
