"""Which tensors a call writes to. The recorder must know before the call runs."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from tracelab.compat.operators import Schema
from tracelab.ops import entries  # noqa: F401  (The rules below attach to its ops.)
from tracelab.ops.catalogue import CatalogueEntry, find_argument, rule
from tracelab.ops.tags import Tag
from tracelab.records import Args, Kwargs
from tracelab.tensors.nesting import tensors_in

Finder = Callable[[Args, Kwargs], list[Tensor]]
Slot = tuple[str, int | None]  # The name and the position of a parameter.


def first_argument(args: Args, kwargs: Kwargs) -> list[Tensor]:
    first = args[0] if args else next(iter(kwargs.values()), None)
    return [first] if isinstance(first, Tensor) else tensors_in(first)


def every_argument(args: Args, kwargs: Kwargs) -> list[Tensor]:
    return tensors_in([args, kwargs])


def arguments_for(parameters: Iterable[Slot], args: Args, kwargs: Kwargs) -> list[Tensor]:
    given = [
        args[at]
        if at is not None and at < len(args)
        else kwargs.get(name, kwargs.get("input") if name == "self" else None)
        for name, at in parameters
    ]
    return tensors_in(given)


def by_schema(overloads: list[Schema]) -> tuple[list[Slot], list[Slot]]:
    """The parameters that a call writes to, and those that only some of its overloads write to.

    They come in the schema's order, which is then that of an op's outputs in every process.
    """
    every = [each for overload in overloads for each in overload.arguments]
    written = dict.fromkeys((each.name, each.position) for each in every if each.is_written)
    names = {each.name for each in every if not each.is_written}
    positions = {each.position for each in every if not each.is_written} - {None}
    sure = [(name, at) for name, at in written if name not in names and at not in positions]
    return sure, [slot for slot in written if slot not in sure]


def written_by_keyword(entry: CatalogueEntry, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """What `inplace=True` or `out=` writes to."""
    if kwargs.get("inplace"):
        is_idle = Tag.DROPOUT in entry.spec.tags and not all(
            find_argument(entry, args, kwargs, name) for name in ("training", "p")
        )
        return [] if is_idle else first_argument(args, kwargs)
    return tensors_in(kwargs["out"]) if "out" in kwargs else []


rule("writes", "setitem set_data")(lambda _, args, kwargs: first_argument(args, kwargs))


@rule("writes", "batch_norm instance_norm")
def _running_statistics(entry: CatalogueEntry, args: Args, kwargs: Kwargs) -> list[Tensor]:
    def find(*names: str) -> list[Any]:
        return [find_argument(entry, args, kwargs, name) for name in names]

    is_updating = any(flag is True for flag in find("training", "use_input_stats"))
    return tensors_in(find("running_mean", "running_var")) if is_updating else []


@rule("writes", "embedding embedding_bag")
def _renormalised_weight(entry: CatalogueEntry, args: Args, kwargs: Kwargs) -> list[Tensor]:
    if find_argument(entry, args, kwargs, "max_norm") is None:
        return []
    return [find_argument(entry, args, kwargs, "weight")]
