"""Which values feed which."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from typing import Any

from tracelab.records import OpRecord, Run, ValueRecord

# Ops that pass their input's numbers on as they are.
BOOKKEEPING = frozenset(
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze permute transpose t T mT "
    "movedim swapaxes expand expand_as contiguous clone to type type_as float double half bfloat16 "
    "long int bool cpu cuda alias transform requires_grad_".split()
)
_SECOND_IS_A_PATTERN = frozenset({"type_as", "view_as", "expand_as", "reshape_as", "to"})
_FIRST_IS_REPLACED = frozenset({"copy_", "fill_", "zero_", "set_data", "uniform_", "normal_"})


def data_inputs(op: OpRecord) -> list[ValueRecord]:
    """The inputs whose numbers matter. `zeros_like(x)` reads only a shape."""
    if op.name in _SECOND_IS_A_PATTERN:
        return op.inputs[:1]
    if op.name.endswith("_like") or op.name.startswith("new_") or op.name in _FIRST_IS_REPLACED:
        return op.inputs[1:]
    return op.inputs


def argument(op: OpRecord, position: int, name: str, default: Any = None) -> Any:
    return op.args[position] if position < len(op.args) else (op.kwargs or {}).get(name, default)


def leaves(arguments: Any) -> Iterator[Any]:
    """Everything in nested arguments that is not itself a container."""
    waiting = [arguments]
    while waiting:
        item = waiting.pop()
        if isinstance(item, list | tuple | dict):
            waiting += reversed(item.values() if isinstance(item, dict) else item)
        elif isinstance(item, slice):
            waiting += [item.step, item.stop, item.start]
        else:
            yield item


class Dataflow:
    """Indexes over one run. Each is built when it is first needed."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def by_name(self) -> dict[str, list[OpRecord]]:
        ops = defaultdict(list)
        for op in self.run.ops:
            if op.opaque != "inlined":
                ops[op.name].append(op)
        return dict(ops)

    @cached_property
    def consumers(self) -> dict[ValueRecord, list[OpRecord]]:
        ops = defaultdict(list)
        for op in self.run.ops:
            for value in op.inputs:
                ops[value].append(op)
        return dict(ops)

    @cached_property
    def parameter_uses(self) -> dict[ValueRecord, list[OpRecord]]:
        uses = defaultdict(list)
        for op in self.run.ops:
            for value in op.inputs:
                if value.role == "parameter":
                    uses[value].append(op)
        return dict(uses)

    def named(self, names: Iterable[str]) -> list[OpRecord]:
        ops = [op for name in names for op in self.by_name.get(name, ())]
        return sorted(ops, key=lambda op: op.index)

    def producer(self, value: ValueRecord) -> OpRecord | None:
        return None if value.producer is None else self.run.ops[value.producer]

    def maker(self, value: ValueRecord, through: frozenset[str] = BOOKKEEPING) -> OpRecord | None:
        """The op that computed a value's numbers, behind any views and casts."""
        op = self.producer(value)
        while op and op.inputs and (op.name in through or op.outputs[0].same_as):
            op = self.producer(op.inputs[0])
        return op

    def upstream(
        self,
        values: Iterable[ValueRecord],
        follow: Callable[[OpRecord, ValueRecord], Iterable[ValueRecord]] | None = None,
    ) -> set[ValueRecord]:
        """`values` and all that feeds them. `follow` picks an op's inputs for one output."""
        found = set(values)
        waiting = list(found)
        while waiting:
            value = waiting.pop()
            if op := self.producer(value):
                for source in follow(op, value) if follow else data_inputs(op):
                    if source not in found:
                        found.add(source)
                        waiting.append(source)
        return found
