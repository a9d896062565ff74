"""Chooses what the experiments are about: one prediction, and the data that it was made from."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from tracelab.checks.experiments.dependence import Dependence, Support
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import is_float
from tracelab.facts.objectives import Objective, objectives_of
from tracelab.facts.sequences import Shift, dense, shifts_of
from tracelab.ops import Tag, has_tag, is_op, operand
from tracelab.records import OpRecord, ValueRecord

# Given a value and where it has a gradient: whether that is beyond bounds. None if it cannot tell.
SpreadTest = Callable[[ValueRecord, Support], bool | None]


class Subject(NamedTuple):
    """The prediction that the experiments test, and the data that it was made from."""

    prediction: ValueRecord  # What a loss was given, or else what the model returned.
    output: ValueRecord  # The same, before the code flattened or sliced it for the loss.
    objective: Objective | None
    data: list[ValueRecord]  # What the model was called with.
    sources: list[ValueRecord]  # The float data, and the embeddings of the rest.
    shifts: list[Shift]  # If the model predicts its own next token.


def choose_subject(flow: Dataflow) -> Subject | None:
    run = flow.run
    objectives = flow.shared(objectives_of)
    if objectives and dense(objectives[0].prediction) is None:
        objectives = objectives[::-1]  # The first step has given way to the budget.
    returned = [value for call in run.calls if call.parent is None for value in call.outputs]
    candidates = [
        *((each, each.prediction) for each in objectives),
        *((None, value) for value in [*run.outputs, *returned] if value.numel > 1),
    ]
    for objective, prediction in candidates[:20]:
        if not is_float(prediction) or prediction.numel < 2 or prediction not in flow.from_data:
            continue
        feeding = flow.upstream([prediction])
        data = _data_of(flow, feeding)
        if sources := _sources_of(flow, data, feeding):
            shifts = [s for s in shifts_of(flow, objective) if s.by == 1] if objective else []
            output = _before_views(flow, prediction)
            return Subject(prediction, output, objective, data, sources, shifts)
    return None


def _data_of(flow: Dataflow, feeding: set[ValueRecord]) -> list[ValueRecord]:
    """The inputs of the first models. Augmentation before them may mix samples on purpose."""
    run = flow.run
    outermost = (call for call in run.calls if call.parent is None)
    calls = [c for c in outermost if any(v.producer in range(c.start, c.end) for v in feeding)]
    if not calls:
        inputs = [value for value in run.inputs if value in feeding and value.role == "input"]
        return [value for value in inputs if not value.requires_grad] or inputs[:1]  # No weights.
    made = flow.downstream(value for call in calls for value in call.outputs)
    given = dict.fromkeys(value for call in calls for value in call.inputs)
    return [v for v in given if v in feeding and v not in made and v.role != "parameter"]


def _sources_of(
    flow: Dataflow, data: list[ValueRecord], feeding: set[ValueRecord]
) -> list[ValueRecord]:
    floats = [value for value in data if is_float(value) and len(value.shape) > 1 and value.numel]
    tokens = flow.downstream(value for value in data if not is_float(value))
    lookups = [
        op for op in flow.named("embedding") if op.outputs[0] in feeding and operand(op) in tokens
    ]
    embedded = [op.outputs[0] for op in lookups]
    # Codes that the model picks for itself, as in vector quantisation, are no data.
    inner = flow.downstream([*floats, *embedded])
    return floats + [op.outputs[0] for op in lookups if operand(op) not in inner]


def _before_views(flow: Dataflow, value: ValueRecord) -> ValueRecord:
    while (op := flow.producer(value)) and op.inputs:
        lost_axes = len(op.inputs[0].shape) - len(value.shape)
        is_slice = is_op(op, "getitem") and len(op.inputs) == 1 and not lost_axes
        if lost_axes < 0 or not (is_slice or has_tag(op, Tag.KEEPS_NUMBERS)):
            break
        value = op.inputs[0]
    return value


def along_time(
    flow: Dataflow, source: ValueRecord, time_axis: int, value: ValueRecord, support: Support
) -> list[list[int]]:
    """Where a value has a gradient, on each of its axes that could be the source's time."""
    batch_axis, last = int(time_axis == 0), len(value.shape) - 1
    axes = [axis for axis, size in enumerate(value.shape) if size == source.shape[time_axis]]
    producer = flow.producer(value)
    while producer and has_tag(producer, Tag.ELEMENTWISE, Tag.DROPOUT):
        producer = flow.producer(producer.inputs[0])
    beside = [producer, *flow.consumers(value)]
    takes_features = (is_op(op, "linear", "layer_norm", "embedding") for op in beside)
    if last in axes and (any(takes_features) or any(has_tag(op, Tag.RECURRENT) for op in beside)):
        axes.remove(last)  # Features that happen to be as many as the positions.
    if batch_axis in axes and value.shape[batch_axis] == source.shape[batch_axis]:
        axes.remove(batch_axis)
    return [support.along[axis] for axis in axes]


def where_it_spreads(
    dependence: Dependence, supports: dict[ValueRecord, Support], is_beyond: SpreadTest
) -> tuple[OpRecord, ValueRecord] | None:
    """Going back from the output, the first op that sends the gradient beyond bounds.

    It comes with the input that gets that. An op that only shares this input with one that does, as
    a residual sum does, is passed over.
    """
    beyond = {value: is_beyond(value, support) for value, support in supports.items()}
    flow = dependence.flow

    def has_spread(op: OpRecord) -> bool:
        return any(beyond.get(value) for value in op.outputs)

    suspects = [
        (op, value)
        for op in reversed(dependence.ops)
        if not has_spread(op) and any(output in supports for output in op.outputs)
        for value in op.inputs
        if beyond.get(value)
        if not any(map(has_spread, flow.consumers(value)))
    ]

    def can_mix(op: OpRecord, value: ValueRecord) -> bool:
        if has_tag(op, Tag.ELEMENTWISE):
            return value.shape != op.outputs[0].shape
        return has_tag(op, Tag.RESHAPES) or (
            not has_tag(op, Tag.KEEPS_NUMBERS, Tag.DROPOUT) and not is_op(op, "linear")
        )

    found = next((each for each in suspects if can_mix(*each)), next(iter(suspects), None))
    # Where an axis was in doubt, the spread shows only behind a transpose or the like.
    while found and has_tag(found[0], Tag.KEEPS_NUMBERS) and not can_mix(*found):
        value = found[0].outputs[0]
        found = next(((op, value) for op in flow.consumers(value) if op in dependence.ops), None)
    return found


def attention_softmax(flow: Dataflow, op: OpRecord) -> OpRecord | None:
    """If an op applies attention weights or computes their scores, the softmax between the two."""
    producers = [
        flow.producer(value, through=(Tag.KEEPS_NUMBERS, Tag.DROPOUT)) for value in op.inputs
    ]
    is_scores = is_op(op, "matmul", "bmm", "einsum") and all(v in flow.from_data for v in op.inputs)
    through = Tag.KEEPS_NUMBERS, Tag.ARITHMETIC, Tag.MASKS
    consumers = flow.consumers(op.outputs[0], through) if is_scores else []
    return next((each for each in [*producers, *consumers] if is_op(each, "softmax")), None)


def attention_mask(flow: Dataflow, op: OpRecord) -> tuple[OpRecord, ValueRecord] | None:
    """If an op applies weights that were masked by hand: the op that masked them, and the mask."""
    softmax = attention_softmax(flow, op)
    last = softmax and flow.producer(softmax.inputs[0], through=Tag.KEEPS_NUMBERS)
    if not last or not is_op(last, "masked_fill", "where", "add"):
        return None
    scores = last.outputs[0]
    fixed = (value for value in last.inputs if value.numel > 1 and not value.requires_grad)
    masks = (value for value in fixed if value.shape != scores.shape or not is_float(value))
    return next(((last, mask) for mask in masks), None)


def is_attention(flow: Dataflow, op: OpRecord) -> bool:
    is_product = has_tag(op, Tag.MATRIX_PRODUCT) and attention_softmax(flow, op) is not None
    return is_product or has_tag(op, Tag.ATTENTION, Tag.FUSED)
