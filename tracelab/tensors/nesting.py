"""Finds the tensors and numbers in nested lists, tuples, dicts and dataclasses."""

from __future__ import annotations

import dataclasses
import json
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy
from torch import Tensor

ATOMS = frozenset({int, float, bool, str, bytes, type(None)})
SEQUENCES = (list, tuple, deque)
MOST_NUMBERS = 1000  # A run records no more of the Python numbers that it returns.
CHECKSUM = "#"


def children(obj: Any) -> Iterable[tuple[Any, Any]] | None:
    """The keys and items of a container, or None for anything else."""
    if type(obj) in ATOMS:
        return None
    if isinstance(obj, SEQUENCES):
        return enumerate(obj)
    if isinstance(obj, Mapping):
        return obj.items()
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return [(f.name, getattr(obj, f.name, None)) for f in dataclasses.fields(obj)]
    return None


def accessor(container: Any, key: Any) -> str:
    """How Python code would reach the item: `[0]`, `["image"]` or `.logits`."""
    if fields := getattr(type(container), "_fields", None):
        return f".{fields[key]}"
    if isinstance(container, (*SEQUENCES, Mapping)):
        return f"[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"
    return f".{key}"


def flatten(
    obj: Any, name: str, tensors: list[Tensor], names: list[str], around: tuple[int, ...] = ()
) -> Any:
    """Append the tensors in `obj` and their names. Return its nesting, with their places.

    A container with no tensor in it becomes None, and a dataclass becomes a dict.
    """
    if isinstance(obj, Tensor):
        tensors.append(obj)
        names.append(name)
        return len(tensors) - 1
    items = children(obj)
    if items is None or id(obj) in around:
        return None
    before, around = len(tensors), (*around, id(obj))
    nesting = {
        key: None
        if type(item) in ATOMS
        else flatten(item, name + accessor(obj, key), tensors, names, around)
        for key, item in items
    }
    if len(tensors) == before:
        return None
    if isinstance(obj, SEQUENCES):
        return (tuple if isinstance(obj, tuple) else list)(nesting.values())
    return nesting


def tensors_in(obj: Any) -> list[Tensor]:
    if isinstance(obj, Tensor):
        return [obj]
    tensors: list[Tensor] = []
    _collect(obj, tensors, ())
    return tensors


def _collect(obj: Any, tensors: list[Tensor], around: tuple[int, ...]) -> None:
    """As `flatten`, without the names and the nesting."""
    for _, item in (id(obj) not in around and children(obj)) or ():
        if isinstance(item, Tensor):
            tensors.append(item)
        elif type(item) not in ATOMS:
            _collect(item, tensors, (*around, id(obj)))


def result_tensors(result: Any) -> list[Tensor]:
    """As `tensors_in`, but also looks into a plain object, such as a distribution."""
    return tensors_in(result) or tensors_in(getattr(result, "__dict__", None))


def numbers_in(obj: Any, name: str, around: tuple[int, ...] = ()) -> Iterator[tuple[str, str]]:
    """The name and the text of each Python or NumPy number. Any file can hold those.

    A string or an array gives `CHECKSUM` and the checksum of its contents.
    """
    obj = obj.item() if isinstance(obj, numpy.number | numpy.bool_) else obj
    if type(obj) in (bool, float) or (type(obj) is int and obj.bit_length() < 1024):
        yield name, repr(obj)
    elif isinstance(obj, str | bytes | numpy.ndarray):
        yield name, f"{CHECKSUM}{zlib.crc32(_bytes_of(obj))}"
    for key, item in (id(obj) not in around and children(obj)) or ():
        if not isinstance(item, Tensor):
            yield from numbers_in(item, name + accessor(obj, key), (*around, id(obj)))


def _bytes_of(obj: str | bytes | numpy.ndarray[Any, Any]) -> bytes:
    if isinstance(obj, numpy.ndarray):
        return f"{obj.dtype}{obj.shape}".encode() + numpy.ndarray.tobytes(obj)
    return str.encode(obj, errors="surrogatepass") if isinstance(obj, str) else obj
