"""Holds a loss's targets to the range that it takes, and that the model can reach."""

from __future__ import annotations

from tracelab.checks.registry import check
from tracelab.checks.report import Findings, capital, first_and_last, range_text, report, sized
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import is_float
from tracelab.facts.objectives import objectives_of
from tracelab.facts.sequences import dense
from tracelab.ops import Tag, argument, has_tag, is_op, operand, spec_of
from tracelab.records import FindingRecord, OpRecord, ValueRecord

TOLERANCE = 0.02  # Of a sum of probabilities. bfloat16 is this coarse.


def bad_target(flow: Dataflow, loss: OpRecord, given: ValueRecord) -> FindingRecord | None:
    run, target = flow.run, operand(loss, "target")
    is_soft = is_op(loss, "cross_entropy", "kl_div") and target and is_float(target)
    if not target or has_tag(loss, Tag.REGRESSION):
        return None
    if (has_tag(loss, Tag.CLASSIFICATION) or is_op(loss, "ctc_loss")) and not is_soft:
        return None
    if not (stats := target.stats) or stats.min is None or stats.max is None:
        return None
    evidence = f"{capital(sized(run, target))} runs from {range_text(target)}."
    if has_tag(loss, Tag.TAKES_SIGNS):
        if not stats.zeros or stats.min < 0:
            return None
        wanted, fix = "1 or -1", "Map the labels with 2 * y - 1."
    elif is_op(loss, "kl_div") and (loss.kwargs or {}).get("log_target"):
        if stats.max <= TOLERANCE:
            return None
        wanted, fix = (
            "log-probabilities, since log_target=True",
            "Use log_softmax, or pass log_target=False.",
        )
    elif is_soft or is_op(loss, "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"):
        if stats.min >= -TOLERANCE and stats.max <= 1 + TOLERANCE:
            return _one_row(flow, loss, given) if is_op(loss, "cross_entropy") else None
        wanted, fix = "between 0 and 1", "Scale or map the targets to that range."
        if is_op(loss, "kl_div"):
            fix = "Pass softmax(...) as the target, or log-probabilities with log_target=True."
        elif is_op(loss, "cross_entropy"):
            fix = "Pass class numbers as integers, with .long(). Floats are read as probabilities."
    else:
        return None
    headline = f"{loss.name} expects targets that are {wanted}."
    return report(
        run,
        "loss-target",
        loss,
        headline,
        evidence,
        fix,
        see=[("where they were made", flow.producer(target, through=Tag.KEEPS_NUMBERS))],
    )


def _one_row(flow: Dataflow, loss: OpRecord, given: ValueRecord) -> FindingRecord | None:
    """One score for each sample, with float labels, reads as one sample with many classes."""
    target = argument(loss, "target")
    if (
        len(given.shape) != 1
        or not (stats := target.stats)
        or (stats.mean or 0) * target.numel < 1.5
    ):
        return None
    headline = (
        f"cross_entropy takes {sized(flow.run, given)} as one sample with {given.numel} classes."
    )
    evidence = (
        f"But its targets sum to {(stats.mean or 0) * target.numel:.3g}, as the labels of many "
        "samples would."
    )
    fix = "For two classes with one score each, use binary_cross_entropy_with_logits."
    return report(flow.run, "loss-input", loss, headline, evidence, fix)


@check("loss-target", rank=330)
def targets_out_of_reach(flow: Dataflow) -> Findings:
    regressions = {each.op: each for each in flow.shared(objectives_of) if each.is_regression}
    for op in first_and_last(regressions):
        prediction, target = regressions[op].prediction, regressions[op].target
        if target and (found := _out_of_reach(flow, op, prediction, target)):
            yield found


def _out_of_reach(
    flow: Dataflow, loss: OpRecord, given: ValueRecord, target: ValueRecord
) -> FindingRecord | None:
    last = flow.producer(given, through=Tag.KEEPS_NUMBERS)
    bounds = last and spec_of(last).bounds
    if not last or not bounds or target.requires_grad or (numbers := dense(target)) is None:
        return None
    low, high = bounds
    numbers = numbers.flatten()[: 2**16]
    outside = (numbers < low - 0.1) | (numbers > high + 0.1) if high else numbers < low - 0.1
    if not numbers.numel() or (share := float(outside.float().mean())) < 0.1:
        return None
    return report(
        flow.run,
        "loss-target",
        last,
        f"The model ends in {last.name}, so it cannot reach {share:.0%} of its targets.",
        f"They run from {range_text(target)}, and {last.name} gives "
        f"{f'{low} to {high}' if high else f'{low} or more'}.",
        f"Remove the {last.name}, or scale the targets to its range.",
        see=[("the loss", loss)],
    )
