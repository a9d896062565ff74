"""Gradient clipping at the wrong moment of a step."""

from __future__ import annotations

from tracelab.checks.non_finite import has_infinite_argument
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.usage import usage_of
from tracelab.records import EventKind, EventRecord, Run


@check("clip-order", rank=150, explains=["update-too-large", "update-too-small"])
def clip_order(flow: Dataflow) -> Findings:
    run, usage = flow.run, flow.shared(usage_of)
    for clip in usage.clips if usage.held else ():
        ops = run.ops[clip.event.start : clip.event.end]
        if not any(map(has_infinite_argument, ops)):  # With no limit it only measures.
            has_fresh = not usage.held.isdisjoint(clip.unread)
            yield from _misplaced_clip(run, clip.event, clip.after, has_fresh, clip.is_scaled)


def _misplaced_clip(
    run: Run, clip: EventRecord, newest: EventRecord | None, has_fresh: bool, scaled: bool
) -> Findings:
    saw_gradients = any(op.inputs for op in run.ops[clip.start : clip.end])
    later = (e for e in run.events[clip.index :] if e.kind == EventKind.BACKWARD or e.update)
    following, fix = next(later, None), "Clip between backward() and the optimizer's step."
    if has_fresh and not saw_gradients:
        headline = f"{clip.name} finds no gradient to clip, although there are some."
        fix = (
            "Pass it model.parameters() anew in each step: "
            "a generator is empty after its first use."
        )
    elif has_fresh and scaled:
        headline = (
            f"{clip.name} runs on scaled gradients, so its limit is thousands of times too low."
        )
        fix = "Call scaler.unscale_(optimizer) before it."
    elif has_fresh:
        return
    elif (
        newest
        and newest.update
        and saw_gradients
        and run.events[clip.index - 1].kind != EventKind.ZERO_GRAD
    ):
        headline = f"{clip.name} comes after {newest.name}, which has used the gradients unclipped."
    elif following and following.kind == EventKind.BACKWARD:
        headline = (
            f"{clip.name} comes before backward(), so it clips nothing that the update will use."
        )
    else:
        return
    see = [(each.name, each) for each in (newest, following) if each]
    yield report(run, "clip-order", clip, headline, fix=fix, see=see)
