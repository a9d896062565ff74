"""Masks around a softmax that do not do what a mask is for."""

from __future__ import annotations

import torch
from torch import Tensor

from tracelab.checks.registry import check
from tracelab.checks.report import Findings, first_and_last, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.sequences import dense
from tracelab.ops import Tag, argument, has_tag, is_op, operand
from tracelab.records import OpRecord, ValueRecord

_BEFORE = "Mask before the softmax, with masked_fill(hidden, -inf)."
_MOST_ELEMENTS = 2**22
_WEAKEST_FILL = -5  # A score that is set to this or more still gets a real weight.


def _zeros_and_ones(flow: Dataflow, value: ValueRecord | None) -> Tensor | None:
    """The tensor of a fixed mask that has both. Those of dropout and routers are not fixed."""
    if not value or value.requires_grad or not 1 < value.numel <= _MOST_ELEMENTS:
        return None
    mask = dense(value)
    if mask is None or not bool(((mask == 0) | (mask == 1)).all()) or mask.all() or not mask.any():
        return None
    producers = [
        flow.producer(each)
        for each in flow.upstream([value], lambda op, _: op.inputs if op.call is not None else ())
    ]
    is_chosen = any(
        op
        and op.call is not None
        and (has_tag(op, Tag.RANDOM) or any(v.role == "parameter" for v in op.inputs))
        for op in producers
    )
    return None if is_chosen else mask


def _weighs_values(flow: Dataflow, weights: ValueRecord) -> bool:
    """Whether these are used as attention weights are, and are not normalised once more."""
    consumers = flow.consumers(weights, through=(Tag.KEEPS_NUMBERS, Tag.DROPOUT))

    def is_weighted_sum(op: OpRecord) -> bool:
        is_product = is_op(op, "mul") and op.outputs[0].numel > weights.numel
        return has_tag(op, Tag.MATRIX_PRODUCT) or (
            is_product
            and any(
                is_op(r, "sum") for r in flow.consumers(op.outputs[0], through=Tag.KEEPS_NUMBERS)
            )
        )

    is_normalised = any(is_op(op, "div", "normalize", "sum") for op in consumers)
    return not is_normalised and any(map(is_weighted_sum, consumers))


def _only_scales(op: OpRecord) -> bool:
    """Whether it hands on its input's numbers, perhaps times a temperature."""
    return has_tag(op, Tag.KEEPS_NUMBERS) or (is_op(op, "mul", "div") and len(op.inputs) == 1)


@check("mask", rank=250, explains=["future-leak", "padding"])
def mask_after_softmax(flow: Dataflow) -> Findings:
    for softmax in first_and_last(flow.named("softmax")):
        weights, dim = softmax.outputs[0], argument(softmax, "dim")
        for op in flow.consumers(weights) if isinstance(dim, int) else ():
            if (
                not is_op(op, "mul", "masked_fill", "where")
                or op.error
                or op.outputs[0].shape != weights.shape
            ):
                continue
            others = [value for value in op.inputs if value is not weights]
            if (
                not others
                or not _weighs_values(flow, op.outputs[0])
                or _zeros_and_ones(flow, others[0]) is None
            ):
                continue
            masked = dense(op.outputs[0])
            sums = torch.zeros(1) if masked is None else masked.sum(dim).float()
            short = sums[(sums > 0) & (sums < 0.98)]  # To zero a whole row is to leave a query out.
            if len(short):
                yield report(
                    flow.run,
                    "mask",
                    op,
                    "The mask comes after the softmax, so the attention weights no longer "
                    "sum to 1.",
                    f"Some rows sum to only {float(short.min()):.2g}, and the hidden scores still "
                    "change the others.",
                    _BEFORE,
                    see=[("the softmax", softmax)],
                )


@check("mask")
def mask_hides_nothing(flow: Dataflow) -> Findings:
    """Before a softmax, a score of 0 is an ordinary score."""
    run = flow.run
    for op in first_and_last(flow.tagged(Tag.ATTENTION)):
        mask = operand(op, "attn_mask")
        if mask and mask.dtype.is_floating_point and _zeros_and_ones(flow, mask) is not None:
            headline = (
                "The attention mask holds 0 and 1 as floats, so it is added to the scores and "
                "hides nothing."
            )
            yield report(
                run,
                "mask",
                op,
                headline,
                fix="Pass it as a bool tensor, or with -inf at the hidden places.",
            )
    for softmax in first_and_last(flow.named("softmax")):
        last = flow.producer(softmax.inputs[0], through=_only_scales)
        if (
            not last
            or not is_op(last, "mul", "masked_fill", "add", "baddbmm")
            or not _weighs_values(flow, softmax.outputs[0])
        ):
            continue
        fill = argument(last, "value") if is_op(last, "masked_fill") else 0
        if not isinstance(fill, int | float) or fill < _WEAKEST_FILL:
            continue
        if any(_zeros_and_ones(flow, value) is not None for value in last.inputs):
            effect = (
                "Adding 0 or 1 to a score"
                if is_op(last, "add", "baddbmm")
                else f"A score of {fill:g}"
            )
            yield report(
                run,
                "mask",
                last,
                "This mask hides nothing from the softmax after it.",
                f"{effect} leaves it an ordinary weight.",
                "Set the hidden scores to -inf, with masked_fill or a bool mask.",
                see=[("the softmax", softmax)],
            )
