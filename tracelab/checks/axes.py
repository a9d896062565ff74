"""Ops that run over an axis of size 1."""

from __future__ import annotations

from tracelab.checks.registry import check
from tracelab.checks.report import Findings, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.ops import Tag, argument, has_tag, is_op, operand, spec_of
from tracelab.records import OpRecord, ValueRecord


@check(
    "single-element-axis",
    rank=230,
    explains=["dead", "double-softmax", "loss-input", "loss-target"],
)
def single_element_axis(flow: Dataflow) -> Findings:
    """Such an op gives a constant, whatever goes in."""
    run = flow.run
    for op in flow.tagged(Tag.RELATIVE):
        given = operand(op)
        if given is None or not given.shape or (axis := _lone_axis(op, given)) is None:
            continue
        producer = flow.producer(given, through=(Tag.KEEPS_NUMBERS, Tag.ELEMENTWISE, Tag.DROPOUT))
        # One key to attend to, or one expert, depends on the batch. One output of a layer does not.
        is_by_design = is_op(producer, "linear", "topk") or has_tag(producer, Tag.CONVOLUTION)
        has_one_output = (
            producer
            and producer.outputs[0].shape[1 if has_tag(producer, Tag.CONVOLUTION) else -1] == 1
            if is_by_design
            else False
        )
        if (
            has_tag(op, Tag.NORMALISES, Tag.LOSS)
            or is_op(op, "cosine_similarity")
            or (is_by_design and (has_one_output or axis == 0))
        ):
            fix = "Give it the axis that holds the alternatives or the features."
            if has_one_output and given.numel == given.shape[0] and not has_tag(op, Tag.NORMALISES):
                fix = (
                    "With one score for each sample, use sigmoid and "
                    "binary_cross_entropy_with_logits, or give the layer two outputs."
                )
            yield report(
                run,
                "single-element-axis",
                op,
                f"{op.name} runs over an axis of size 1, so it always gives "
                f"{spec_of(op).lone_result}.",
                f"That is axis {axis} of {sized(run, given)}. "
                "Nothing before it can learn through it.",
                fix,
            )


def _lone_axis(op: OpRecord, given: ValueRecord) -> int | None:
    rank = len(given.shape)
    if is_op(op, "layer_norm", "rms_norm"):
        shape = argument(op, "normalized_shape")
        return rank - 1 if isinstance(shape, tuple | list) and list(shape) == [1] else None
    dim = argument(
        op, "dim", 1 if is_op(op, "cross_entropy", "cosine_similarity") and rank > 1 else None
    )
    if not isinstance(dim, int) or any(
        v.shape[dim:][:1] not in ((1,), ()) for v in op.inputs[:2] if len(v.shape) == rank
    ):
        return None
    return dim % rank


@check("softmax-axis", rank=240, explains=["samples-mix", "future-leak", "padding"])
def softmax_axis(flow: Dataflow) -> Findings:
    """`weights @ values` sums along the last axis of the weights, so they must sum to 1 there."""
    for softmax in flow.named("softmax"):
        weights, dim = softmax.outputs[0], argument(softmax, "dim")
        if (
            not isinstance(dim, int)
            or len(weights.shape) < 2
            or dim in (-1, len(weights.shape) - 1)
        ):
            continue
        scores = flow.producer(
            softmax.inputs[0], through=(Tag.KEEPS_NUMBERS, Tag.ARITHMETIC, Tag.MASKS)
        )
        if (
            not scores
            or not is_op(scores, "matmul", "bmm", "mm")
            or not all(v in flow.from_data and v.producer is not None for v in scores.inputs)
        ):
            continue
        consumers = flow.consumers(weights, through=Tag.DROPOUT)
        if len(consumers) != 1 or not is_op(consumers[0], "matmul", "bmm", "mm"):
            continue
        if flow.producer(weights := consumers[0].inputs[0], through=Tag.DROPOUT) is softmax:
            yield report(
                flow.run,
                "softmax-axis",
                softmax,
                f"softmax runs over axis {dim % len(weights.shape)} of the attention scores, not "
                "over the keys.",
                f"{consumers[0].name} then sums along the last axis of {sized(flow.run, weights)}, "
                "where the weights do not sum to 1.",
                "Pass dim=-1.",
                see=[("the weighted sum", consumers[0])],
            )
