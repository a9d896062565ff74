"""Does a position see what it is to predict: the next token, or the next value of a series?"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.checks.experiments.dependence import Dependence, Support
from tracelab.checks.experiments.subjects import (
    Subject,
    along_time,
    attention_mask,
    attention_softmax,
    is_attention,
    where_it_spreads,
)
from tracelab.checks.report import Findings, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.objectives import Objective
from tracelab.facts.sequences import dense, first_position
from tracelab.ops import Tag, argument, has_tag
from tracelab.records import OpRecord, ValueRecord


class FutureQuestion(NamedTuple):
    """One prediction whose answer stands at the next position of the input."""

    sources: list[ValueRecord]  # Each holds that input.
    time_axis: int
    position: int
    chosen: Tensor  # Marks it in the prediction.


def choose_question(flow: Dataflow, subject: Subject) -> FutureQuestion | None:
    objective = subject.objective
    if objective is None or (target := dense(objective.target)) is None:
        return None
    if subject.shifts:
        return _next_token(flow, subject, objective, target)
    found = (_next_value(flow, objective, source, target) for source in subject.sources)
    return next(filter(None, found), None) if objective.is_regression else None


def _next_token(
    flow: Dataflow, subject: Subject, objective: Objective, labels: Tensor
) -> FutureQuestion | None:
    """One from the middle, whose label counts."""
    shift, counted = subject.shifts[-1], labels.flatten() != objective.ignored
    weights = dense(flow.run.grad(objective.op.outputs[0]))
    if weights is not None and weights.numel() == labels.numel():  # The code weighs them itself.
        counted &= weights.flatten() != 0
    length = shift.tokens.shape[shift.time_axis] or 0
    places = shift.places[len(shift.places) // 2, : length - shift.start - 1]
    if not len(candidates := counted[places].nonzero()):
        return None
    at, shape = int(candidates[len(candidates) // 2]), [n or 0 for n in objective.prediction.shape]
    shape[objective.class_axis or 0] = 1
    chosen = torch.zeros(shape, dtype=torch.bool, device="cpu")
    chosen.view(-1)[int(places[at])] = True
    sources = [each.lookup.outputs[0] for each in subject.shifts]
    return FutureQuestion(sources, shift.time_axis, at + shift.start, chosen)


def _next_value(
    flow: Dataflow, objective: Objective, source: ValueRecord, target: Tensor
) -> FutureQuestion | None:
    """The target is the input itself, one step on along some axis."""
    series = dense(source)
    if series is None or series.dim() != target.dim() or target.shape != objective.prediction.shape:
        return None
    for axis, length in enumerate(series.shape):
        if length < 3 or target.shape[axis] not in (length, length - 1):
            continue
        wanted, seen = target.narrow(axis, 0, length - 1), series.narrow(axis, 1, length - 1)
        is_moving = not torch.equal(seen, series.narrow(axis, 0, length - 1))
        # A matrix may also be windows that slide over one series, with one row for each.
        if not (torch.equal(wanted, seen) and is_moving and (axis or series.dim() > 2)):
            continue
        if first_position(flow, objective.prediction, length) == 0:
            position, batch_axis = (length - 1) // 2, int(axis == 0)
            chosen = torch.zeros(target.shape, dtype=torch.bool, device="cpu")
            by_sample = chosen.movedim((batch_axis, axis), (0, 1))
            by_sample[len(by_sample) // 2, position] = True
            question = FutureQuestion([source], axis, position, chosen)
            return None if _is_sliding(series, axis) else question
    return None


def _is_sliding(series: Tensor, axis: int) -> bool:
    """Windows of one series, in order: the next row is the next step, but it is another sample."""
    return axis == 0 and series.shape[1] > 1 and torch.equal(series[1:, :-1], series[:-1, 1:])


def future_leak(
    dependence: Dependence,
    subject: Subject,
    question: FutureQuestion,
    supports: dict[ValueRecord, Support],
) -> Findings:
    flow, position = dependence.flow, question.position
    # An encoder may see the whole text, as long as the decoder does not.
    for source in question.sources:
        if source not in supports or position + 1 not in supports[source].along[question.time_axis]:
            return
    loss = subject.objective.op if subject.objective else None
    found = where_it_spreads(dependence, supports, partial(_is_after, flow, question))
    op = found[0] if found else None
    fix, blamed = _fix(flow, op) if op else "", op or loss
    if op and (masking := attention_mask(flow, op)) and 1 not in (1, 1, *masking[1].shape)[-2:]:
        blamed = masking[0]
        fix = "This mask leaves a later key open. Check its diagonal, and which way round it is."
    yield report(
        blamed,
        "A position sees what it is to predict, so the loss falls without learning.",
        f"The prediction at position {position} depends on the input at position {position + 1}, "
        "which is its target.",
        fix,
        see=[
            ("where the future comes in", op),
            ("the softmax", op and attention_softmax(flow, op)),
            ("the loss", loss),
        ],
        is_sure=not (op and _is_a_summary(dependence, op)),
    )


def _is_after(
    flow: Dataflow, question: FutureQuestion, value: ValueRecord, support: Support
) -> bool | None:
    """Whether the gradient lies beyond the position, on every axis that could be time."""
    axes = along_time(flow, question.sources[-1], question.time_axis, value, support)
    return all(indices and indices[-1] > question.position for indices in axes) if axes else None


def _is_a_summary(dependence: Dependence, op: OpRecord) -> bool:
    """An autoencoder hands its decoder an encoder's last state, or a code drawn from the text."""
    if has_tag(op, Tag.RECURRENT):
        return not argument(op, "bidirectional")
    flow = dependence.flow
    later = (each for each in dependence.ops if each.index > op.index)
    producers = (flow.producer(value) for each in later for value in each.inputs)
    draws = (p for p in producers if p and p.index > op.index and has_tag(p, Tag.RANDOM))
    is_drawn = any(not has_tag(each, Tag.DROPOUT) for each in draws)
    return is_drawn and has_tag(op, Tag.REDUCTION, Tag.SELECTS)


def _fix(flow: Dataflow, op: OpRecord) -> str:
    if is_attention(flow, op):
        return "Hide every later key with a causal mask, or pass is_causal=True."
    if has_tag(op, Tag.RECURRENT):
        return (
            "Let no state that has read later positions reach an earlier one, as "
            "bidirectional=True does."
        )
    if has_tag(op, Tag.CONVOLUTION):
        return "Pad on the left only, by kernel_size - 1."
    return "Let this op work on each position alone, or on earlier ones only."
