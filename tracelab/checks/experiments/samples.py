"""Does one sample's prediction depend on the other samples, or on its place in the batch?"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch

from tracelab.checks.experiments.dependence import Dependence, Support
from tracelab.checks.experiments.subjects import Subject, is_attention, where_it_spreads
from tracelab.checks.report import Findings, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.sequences import declared_padding, dense, padded_ends
from tracelab.ops import Tag, argument, has_tag, is_op
from tracelab.records import EventKind, OpRecord, Severity, ValueRecord

Supports = dict[ValueRecord, Support]


class Batch(NamedTuple):
    """The batch, as one source shows it."""

    source: ValueRecord
    size: int
    is_mixed: bool
    sample: int | None = None  # The one whose prediction was followed back, if that is known.


def find_batch(flow: Dataflow, subject: Subject, supports: Supports) -> Batch | None:
    """None where the evidence does not say which axis holds the samples.

    `supports` come from one sample's prediction, at one position if it has several.
    """
    batches = (_batch_of(flow, subject, s, supports[s]) for s in subject.sources if s in supports)
    return max(filter(None, batches), key=lambda batch: batch.is_mixed, default=None)


def _batch_of(
    flow: Dataflow, subject: Subject, source: ValueRecord, support: Support
) -> Batch | None:
    first, second = (size or 0 for size in source.shape[:2])
    rows, columns, output = support.along[0], support.along[1], subject.output.shape
    chosen = chosen_place(output)[0]
    if first < 2 or not rows:
        return None
    by_rows = Batch(source, first, len(rows) > 1, chosen if output[0] == first else None)
    if len(source.shape) != 3:
        # A matrix may also be one sequence of tokens, or one graph with its adjacency.
        is_graph = any(v.shape == (first, first) and v is not source for v in subject.data)
        is_whole = is_graph or has_tag(flow.producer(source), Tag.EMBEDDING)
        return by_rows if output[0] == first and not is_whole else None
    if len(rows) == 1:
        is_known = len(columns) > 1 or (output[0] == first != second and len(output) <= 2)
        return by_rows if is_known else None
    if len(output) <= 2 and output[0] == second and columns == [chosen]:
        return Batch(source, second, False)  # Time comes first, with one prediction a sample.
    has_row_each = len(output) <= 2 and output[0] == first and second > 1
    if has_row_each and (output[1:] != (second,) or len(columns) > 1):
        return by_rows
    has_both = output[0] in (first, first * second)
    if has_both and (len(columns) > 1 or _is_batch_first(flow, subject, source)):
        return by_rows
    if len(columns) > 1:
        return Batch(source, second, True, chosen) if output[0] == second else None
    return Batch(source, second, False) if second > 1 else None


def chosen_place(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    """The prediction to follow back. It lies in the middle, so a one-sided dependence shows too.

    Its two indices differ where they can, so that axes of one size can be told apart.
    """
    sample = (shape[0] or 0) // 2
    return (sample, ((shape[1] or 0) - 1) // 2) if len(shape) == 3 else (sample,)


def _is_batch_first(flow: Dataflow, subject: Subject, source: ValueRecord) -> bool:
    lookup = flow.producer(source)
    if lookup and has_tag(lookup, Tag.EMBEDDING):
        if any(shift.lookup is lookup and shift.time_axis == 1 for shift in subject.shifts):
            return True
        padded = declared_padding(lookup)
        if padded is not None and padded.sum() > 2 and padded_ends(padded.T) is None:
            return True
        source = argument(lookup, "input")
    # A loader stacks its samples along the first axis.
    stack = flow.producer(source.original)
    event = flow.event_of(stack)
    return bool(event and event.kind == EventKind.FETCH and is_op(stack, "stack"))


def _spans_samples(batch: Batch, value: ValueRecord, support: Support) -> bool:
    """Whether no axis keeps the gradient within one sample. The batch may be merged with heads."""
    size = batch.size
    if not support.cells.any():
        return False
    if axes := [support.along[axis] for axis, n in enumerate(value.shape) if n == size]:
        return all(len(at) > 1 or batch.sample not in (None, at[0]) for at in axes)
    for length, indices in zip(value.shape[:2], support.along, strict=False):
        if length and length % size == 0:
            as_outer = {at // (length // size) for at in indices}
            if len(as_outer) == 1 or len({at % size for at in indices}) == 1:
                return False
    return True


def samples_mix(dependence: Dependence, batch: Batch, supports: Supports) -> Findings:
    flow = dependence.flow
    if (found := where_it_spreads(dependence, supports, partial(_spans_samples, batch))) is None:
        return
    op, value = found
    if has_tag(op, Tag.ELEMENTWISE):  # It only hands out what a reduction has gathered.
        while batch.size not in value.shape and (producer := flow.producer(value)):
            given = [each for each in producer.inputs if each in supports]
            op, value = producer, given[0] if given else batch.source
    severity, fix = _intent(flow, op, value, batch)
    if severity:
        yield report(
            op,
            f"{op.name} mixes the samples of a batch, so one sample's prediction depends on "
            "the others.",
            "The gradient of one prediction reaches other samples of "
            f"{sized(flow.run, batch.source)}, and first spreads here.",
            fix,
            is_sure=severity == "warning",
        )


def _intent(
    flow: Dataflow, op: OpRecord, given: ValueRecord, batch: Batch
) -> tuple[Severity | None, str]:
    """Products, gathers and scatters mix on purpose: in contrastive losses, graphs and mixup."""
    is_sequence = len(batch.source.shape) > 2
    if is_attention(flow, op) or has_tag(op, Tag.RECURRENT):
        fix = "Pass batch_first=True, or transpose the input to the layout that the layer expects."
        return "warning" if is_sequence else "note", fix
    if has_tag(op, Tag.RESHAPES):
        return "warning", "Move the batch axis with .transpose or .permute, and only then reshape."
    if has_tag(op, Tag.PROBABILITIES, Tag.LOG_PROBABILITIES, Tag.NORMALISES) or is_op(op, "cumsum"):
        producer = flow.producer(given, through=(Tag.KEEPS_NUMBERS, Tag.ARITHMETIC))
        is_similarity = given.shape.count(batch.size) > 1 and is_op(
            producer, "matmul", "mm", "einsum"
        )
        fix = "Give it the dim of the classes, keys or features, not that of the batch."
        return None if is_similarity else "warning", fix
    if has_tag(op, Tag.REDUCTION):
        is_eval = op.call is not None and not flow.run.calls[op.call].training
        # A batch norm by hand keeps an axis of features, and a quantiser takes the largest number.
        is_extreme = is_op(op, "max", "min", "amax", "amin")
        is_sure = (is_eval or op.outputs[0].numel == 1) and not is_extreme
        summaries = (v for v in flow.downstream(op.outputs) if v.numel < given.numel)
        is_feature = any(has_tag(each, Tag.JOINS) for v in summaries for each in flow.consumers(v))
        fix = "Reduce over each sample's own axes, with dim=... and keepdim=True."
        return "warning" if is_sure and not is_feature else "note", fix
    return None, ""


def batch_position(dependence: Dependence, batch: Batch, supports: Supports) -> Findings:
    """A table of the model's own, such as its positions, is laid along the batch axis."""
    flow = dependence.flow
    for op in dependence.ops:
        result = op.outputs[0]
        if not has_tag(op, Tag.ARITHMETIC) or result not in supports:
            continue
        if result.shape.count(batch.size) != 1 or len(result.shape) != len(batch.source.shape):
            continue
        axis = result.shape.index(batch.size)
        if axis > 1 or len(supports[result].along[axis]) != 1:
            continue
        for table in (value for value in op.inputs if value not in flow.from_data):
            at, numbers = axis - len(result.shape), dense(table)
            if numbers is None or numbers.dim() < -at or numbers.shape[at] != batch.size:
                continue
            behind = (value for value in flow.upstream([table]) if value.role == "result")
            is_drawn = any(has_tag(flow.producer(value), Tag.RANDOM) for value in behind)
            if not is_drawn and not torch.equal(numbers.select(at, 0), numbers.select(at, -1)):
                yield report(
                    op,
                    "A sample's prediction depends on its place in the batch.",
                    f"{op.name} lays {sized(flow.run, table)} along axis {axis} of its input, "
                    "which holds the samples.",
                    "Lay the table along the axis of the positions. "
                    "Code for (time, batch, …) needs a change for (batch, time, …).",
                    see=[("the table", flow.producer(table))],
                    kind="batch-position",
                )
                return
