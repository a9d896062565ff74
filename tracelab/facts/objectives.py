"""Finds where a run compares a prediction with a target: in torch's losses, or by hand."""

from __future__ import annotations

from typing import NamedTuple

from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import is_float
from tracelab.ops import Tag, argument, has_tag, is_op, operand
from tracelab.records import OpRecord, ValueRecord


class Objective(NamedTuple):
    """An op that compares a prediction with a target."""

    op: OpRecord
    prediction: ValueRecord
    target: ValueRecord | None
    class_axis: int | None = None  # Set where the target holds the numbers of classes.
    is_regression: bool = False

    @property
    def ignored(self) -> int:
        """The label that does not count."""
        return int(argument(self.op, "ignore_index", -100))


def objectives_of(flow: Dataflow) -> list[Objective]:
    """In run order."""
    found = [_built_in(op) for op in flow.tagged(Tag.LOSS)]
    found += [_picked(flow, op) for op in flow.named("gather", "take_along_dim", "getitem", "mul")]
    found += [_difference(flow, op) for op in flow.named("sub")]
    return sorted(filter(None, found), key=lambda objective: objective.op.index)


def _built_in(op: OpRecord) -> Objective | None:
    prediction, target = operand(op), operand(op, "target")
    if prediction is None:
        return None
    has_classes = has_tag(op, Tag.CLASSIFICATION) and target and not is_float(target)
    axis = 1 if has_classes and len(prediction.shape) > 1 else None
    return Objective(op, prediction, target, axis, has_tag(op, Tag.REGRESSION))


def _picked(flow: Dataflow, op: OpRecord) -> Objective | None:
    """The log-probability of each label: by `gather`, by `[rows, labels]`, or times a one-hot."""
    if len(op.inputs) < 2:
        return None
    scores = next((v for v in op.inputs[:2] if _is_log_probability(flow, v)), None)
    if scores is None or len(scores.shape) < 2:
        return None
    labels, axis = op.inputs[-1], argument(op, "dim", -1)
    if not isinstance(axis, int):
        return None
    if is_op(op, "mul"):
        producers = (flow.producer(value, through=Tag.KEEPS_NUMBERS) for value in op.inputs)
        if (one_hot := next((each for each in producers if is_op(each, "one_hot")), None)) is None:
            return None
        labels = one_hot.inputs[0]
    if is_float(labels) or labels.numel * (scores.shape[axis] or 0) != scores.numel:
        return None
    return Objective(op, scores, labels, axis % len(scores.shape))


def _is_log_probability(flow: Dataflow, value: ValueRecord) -> bool:
    producer = flow.producer(value, through=(Tag.KEEPS_NUMBERS, Tag.SELECTS))
    is_log = has_tag(producer, Tag.LOG_PROBABILITIES) or is_op(producer, "log")
    return value.requires_grad and is_log


def _difference(flow: Dataflow, op: OpRecord) -> Objective | None:
    """As in `((model(x) - y) ** 2).mean()`."""
    if len(op.inputs) != 2 or op.inputs[0].requires_grad == op.inputs[1].requires_grad:
        return None
    target, prediction = sorted(op.inputs, key=lambda value: value.requires_grad)
    if target.shape != prediction.shape or prediction.role != "result":
        return None
    sizes = [each for each in flow.consumers(op.outputs[0]) if is_op(each, "pow", "square", "abs")]
    consumers = [each for size in sizes if size.outputs for each in flow.consumers(size.outputs[0])]
    is_reduced = any(is_op(each, "mean", "sum") for each in consumers)
    is_loss = is_reduced and len(sizes) == len(flow.consumers(op.outputs[0]))
    return Objective(op, prediction, target, is_regression=True) if is_loss else None
