"""What the numbers say about a batch of sequences: where it is padded, and what it predicts."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.facts.dataflow import Dataflow
from tracelab.facts.objectives import Objective
from tracelab.ops import Tag, argument, has_tag, is_op, operand
from tracelab.ops.catalogue import index_parts
from tracelab.ops.signatures import FUNCTIONAL
from tracelab.records import OpRecord, ValueRecord
from tracelab.tensors.layouts import is_plain

# A tensor of this many elements is copied to the host, to be comparable with those kept there.
_MOST_TO_FETCH = 2**20
_SHIFTS = (1, 0, 2, -1)
_CONVINCING_BITS = 18  # Labels agree with tokens by chance about once in 2 ** this many times.


class Shift(NamedTuple):
    """The labels of a loss are the model's own tokens, `by` places on from each prediction."""

    lookup: OpRecord  # The embedding that took the tokens.
    tokens: ValueRecord
    time_axis: int
    by: int
    start: int  # The position of the first prediction.
    places: Tensor  # For each sequence and prediction, the place of its label in the flat target.


def dense(value: ValueRecord | None) -> Tensor | None:
    """A value's tensor, if it was kept and is an ordinary one."""
    tensor = value.tensor if value else None
    if tensor is None or not is_plain(tensor) or tensor.is_complex():
        return None
    return tensor.cpu() if tensor.numel() <= _MOST_TO_FETCH else tensor  # type: ignore[no-any-return]


def shifts_of(flow: Dataflow, objective: Objective) -> list[Shift]:
    """One for each embedding whose tokens the labels repeat."""
    loss, scores, target = objective.op, objective.prediction, objective.target
    if objective.class_axis is None:
        return []
    lookups = [op for op in flow.named("embedding") if op.index < loss.index]
    if not lookups or (labels := dense(target)) is None:
        return []
    feeding, found = flow.upstream([scores]), []
    for lookup in lookups:
        tokens = operand(lookup)
        if tokens and len(tokens.shape) == 2 and lookup.outputs[0] in feeding:
            found += list(_matches(flow, objective, lookup, tokens, labels.flatten()))[:1]
    return found


def _matches(
    flow: Dataflow, objective: Objective, lookup: OpRecord, tokens: ValueRecord, labels: Tensor
) -> Iterator[Shift]:
    if (given := dense(tokens)) is None or not given.numel():
        return
    for time_axis in (1, 0):
        rows = given if time_axis else given.T
        count, rest = divmod(len(labels), len(rows))
        start = first_position(flow, objective.prediction, rows.shape[1])
        if rest or start is None or not 0 <= rows.shape[1] - count <= 2:
            continue
        places = torch.arange(len(labels), device=labels.device)
        places = places.view(len(rows), count) if time_axis else places.view(count, len(rows)).T
        for by in _SHIFTS:
            first, last = max(0, -start - by), min(count, rows.shape[1] - start - by)
            wanted = labels[places[:, first:last]]
            seen = rows[:, first + start + by : last + start + by].to(labels.device)
            counted = wanted != objective.ignored
            if last > first and torch.equal(wanted[counted], seen[counted].to(wanted.dtype)):
                bits = int(counted.sum()) * math.log2(len(wanted[counted].unique()) or 1)
                if bits >= _CONVINCING_BITS:
                    yield Shift(lookup, tokens, time_axis, by, start, places)


def first_position(flow: Dataflow, scores: ValueRecord, length: int) -> int | None:
    """How many positions a slice has dropped from the front of the scores. None if unclear."""
    through = (Tag.KEEPS_NUMBERS, Tag.LOG_PROBABILITIES)
    start, op = 0, flow.producer(scores, through)
    while op and is_op(op, "getitem"):
        index = index_parts(op)
        if not all(part is ... or isinstance(part, slice) for part in index):
            return None
        starts = [part.start for part in index if part is not ... and part.start]
        if starts and (starts not in ([1], [2]) or length not in op.inputs[0].shape):
            return None
        start, op = start + sum(starts), flow.producer(op.inputs[0], through)
    return start


def ops_between(flow: Dataflow, shift: Shift, scores: ValueRecord) -> list[OpRecord]:
    """The model's ops from the tokens to the scores, without the slices that follow those."""
    last = flow.producer(scores, through=(Tag.KEEPS_NUMBERS, Tag.LOG_PROBABILITIES, Tag.SELECTS))
    values = flow.upstream(last.outputs if last else ()) & flow.downstream(shift.lookup.outputs)
    ops = {flow.run.ops[value.producer] for value in values if value.producer is not None}
    return sorted(ops, key=lambda op: op.index)


def may_move_positions(op: OpRecord, length: int) -> bool:
    """Whether an op could shift a sequence, as a start token that is joined on does."""
    if has_tag(op, Tag.DISPLACES, Tag.CONVOLUTION) or op.opaque:
        return True
    if has_tag(op, Tag.ADDS_AXIS):  # One summary of the text, repeated for every position.
        return op.inputs[0].shape.count(length) < op.outputs[0].shape.count(length)
    if not has_tag(op, Tag.JOINS, Tag.SELECTS) or not op.outputs:
        return False
    before = max(value.shape.count(length) for value in op.inputs)
    return before != op.outputs[0].shape.count(length)


def padded_ends(marked: Tensor) -> Tensor | None:
    """`marked` itself, if in each row it is a run at one and the same end, and leaves a token."""
    if marked.dim() != 2 or not marked.any() or marked.all(1).any():
        return None
    steps = marked.int().diff(dim=1)
    return marked if (steps >= 0).all() or (steps <= 0).all() else None


def declared_padding(lookup: OpRecord, time_axis: int = 1) -> Tensor | None:
    """Where an embedding's tokens are its `padding_idx`, if those end each sequence.

    The result has a row for each sequence.
    """
    tokens, padding = dense(operand(lookup)), argument(lookup, "padding_idx")
    # The operator takes -1 for no padding, where F.embedding takes it for the last row.
    if tokens is None or padding is None or (padding < 0 and FUNCTIONAL not in lookup.qualified):
        return None
    marked = tokens == padding % argument(lookup, "weight").shape[0]
    return padded_ends(marked if time_axis or marked.dim() != 2 else marked.T)
