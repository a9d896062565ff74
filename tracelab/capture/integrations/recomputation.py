"""Pairs the records of a checkpointed block's second run with those of its first.

The runs match if they made the same module calls, and in each the same ops. Some libraries pick
other ops when gradients are on. That is accepted if the block's results are the same, and then
only the ops that differ go without gradients.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import groupby, takewhile, zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.capture.forward.recorder import Recorder
from tracelab.records import OpRecord
from tracelab.tensors.stats import flat_elements

_SAMPLE_SIZE = 256


class OpOutline(NamedTuple):
    """Enough to recognise an op again. It holds no tensor, since the graph keeps it alive."""

    number: int
    name: str
    call: int | None  # The innermost call, if it began inside the block.
    module: object  # Stands for the innermost module that was running.
    site: tuple[Any, int] | None  # The code object and the offset of the user's expression.
    inputs: list[int]
    outputs: list[int]
    shapes: list[tuple[int | None, ...]]


class Outline(NamedTuple):
    """One run of a block."""

    span: range
    ops: list[OpOutline]
    calls: dict[object, list[int]]  # For each module, its calls in order.
    results: list[Tensor | None]  # A sample of the elements of each result.


@dataclass
class Numbering:
    """For the ops, calls and values of a second run, the numbers of their counterparts."""

    ops: list[int] = field(default_factory=list)  # It has one more entry, for the end.
    calls: dict[int, int] = field(default_factory=dict)
    values: dict[int, int] = field(default_factory=dict)
    # Ops with no counterpart. In `ops`, a neighbour in the same module call stands for each.
    unpaired: set[int] = field(default_factory=set)
    difference: Difference | None = None  # The first difference, if any op is unpaired.

    def then(self, outer: Numbering) -> Numbering:
        """Where the first run was itself part of a second run: the numbers in the trace."""
        return Numbering(
            [outer.ops[op] for op in self.ops],
            {new: outer.calls[old] for new, old in self.calls.items() if old in outer.calls},
            {new: outer.values[old] for new, old in self.values.items() if old in outer.values},
            self.unpaired | {new for new, old in enumerate(self.ops) if old in outer.unpaired},
            self.difference and self.difference._replace(op=outer.ops[self.difference.op]),
        )


class Difference(NamedTuple):
    """Where the second run of a block first differs from the first run, and how."""

    op: int  # In the first run.
    text: str


class MismatchError(Exception):
    """The two runs did different things. The message says what."""


def outline(recorder: Recorder, first_op: int, first_call: int, results: list[Tensor]) -> Outline:
    """What has been recorded since these numbers."""
    run, modules = recorder.writer.run, recorder.modules
    # A module with no parameters may be made anew in each run, so only its class counts.
    keys = {
        record: id(module) if next(module.parameters(), None) is not None else type(module)
        for module, record in modules.with_records()
    }
    calls: dict[object, list[int]] = defaultdict(list)
    for call in run.calls[first_call:]:
        calls[keys[call.module]].append(call.index)

    def describe(op: OpRecord) -> OpOutline:
        # A write's other views get their versions only when they are next used.
        outputs = op.outputs[:1] if op.writes else op.outputs
        return OpOutline(
            op.index,
            op.name,
            op.call if op.call is not None and op.call >= first_call else None,
            None if op.call is None else keys[run.calls[op.call].module],
            op.stack and (getattr(op.stack[0], "code", None), op.stack[1]),
            [value.original.index for value in op.inputs],
            [value.original.index for value in outputs],
            [value.shape for value in outputs],
        )

    # An op with no function was inferred, not seen. Which of those arise depends on what the
    # recorder already knows, so they differ between the runs.
    ops = [describe(op) for op in run.ops[first_op:] if op.func is not None]
    return Outline(range(first_op, len(run.ops)), ops, dict(calls), list(map(_sample, results)))


def match(first: Outline, second: Outline) -> Numbering:
    """Raises MismatchError if the second run is not the first one again."""
    numbering = Numbering()
    made = {value for op in first.ops for value in op.outputs}
    none: list[OpOutline] = []
    for olds, news in zip_longest(_stretches(first), _stretches(second), fillvalue=none):
        if not olds or not news or not _is_same_module(olds[0], news[0]):
            raise MismatchError(_difference(olds, news))
        before = _count_same(olds, news)
        after = _count_same(olds[before:][::-1], news[before:][::-1])
        if before < max(len(olds), len(news)) and not numbering.difference:
            place = olds[min(before, len(olds) - 1)].number
            numbering.difference = Difference(place, _difference(olds[before:], news[before:]))
        for at, new in enumerate(news):
            is_unpaired = before <= at < len(news) - after
            old = olds[min(at, before, len(olds) - 1) if at < len(news) - after else at - len(news)]
            numbering.ops += [old.number] * (new.number + 1 - len(numbering.ops))
            if is_unpaired:
                numbering.unpaired.add(new.number)
            else:
                _pair_values(old, new, made, numbering)
    if numbering.difference and not _are_close(first.results, second.results):
        raise MismatchError(numbering.difference.text)
    numbering.ops += [first.span.stop] * (second.span.stop + 1 - len(numbering.ops))
    for module, calls in second.calls.items():
        if len(calls) == len(first.calls.get(module, ())):
            numbering.calls.update(zip(calls, first.calls[module], strict=True))
    return numbering


def _stretches(run: Outline) -> list[list[OpOutline]]:
    """The ops, cut wherever a module call begins or ends."""
    return [list(ops) for _, ops in groupby(run.ops, lambda op: op.call)]


def _is_same_module(old: OpOutline, new: OpOutline) -> bool:
    """The backward pass calls the block alone, without the module around it."""
    return new.module == old.module or (new.module is None and old.call is None)


def _count_same(olds: list[OpOutline], news: list[OpOutline]) -> int:
    same = (
        (old.name, old.shapes) == (new.name, new.shapes) and new.site in (None, old.site)
        for old, new in zip(olds, news, strict=False)
    )
    return sum(takewhile(bool, same))


def _pair_values(old: OpOutline, new: OpOutline, made: set[int], numbering: Numbering) -> None:
    inputs = zip(old.inputs, new.inputs, strict=False)
    if any(a in made and numbering.values.get(b, a) != a for a, b in inputs):
        if not numbering.difference:
            numbering.difference = Difference(old.number, f"its {new.name} had other inputs")
        numbering.unpaired.add(new.number)
        return
    for value, counterpart in zip(new.outputs, old.outputs, strict=True):
        if value not in new.inputs:  # Else the op returned its input untouched.
            numbering.values[value] = counterpart


def _difference(olds: list[OpOutline], news: list[OpOutline]) -> str:
    was, now = (ops[0].name if ops else "nothing" for ops in (olds, news))
    if was == now:
        return f"its {now} came from another place in the code, or gave another shape"
    return f"it ran {now} where the first run had {was}"


def _sample(tensor: Tensor) -> Tensor | None:
    flat = flat_elements(tensor.detach())
    return None if flat is None else flat[:: len(flat) // _SAMPLE_SIZE | 1].clone()


def _are_close(first: list[Tensor | None], second: list[Tensor | None]) -> bool:
    """Within the rounding that another order of the same sums can cause."""

    def is_close(a: Tensor | None, b: Tensor | None) -> bool:
        if a is None or b is None or (a.shape, a.dtype) != (b.shape, b.dtype):
            return False
        if not a.is_floating_point():
            return torch.equal(a, b)
        error, size = (a.float() - b.float()).norm(), a.float().norm()
        return bool(error <= 16 * torch.finfo(a.dtype).eps * size)

    return all(is_close(a, b) for a, b in zip_longest(first, second))
