"""Gradient clipping at the wrong moment of a step."""

from __future__ import annotations

from tracelab.checks.non_finite import has_infinite_argument
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.usage import is_scaled, usage_of, weights_of
from tracelab.records import EventKind, EventRecord, Run, ValueRecord


@check("clip-order", rank=150, explains=["update-too-large", "update-too-small"])
def clip_order(flow: Dataflow) -> Findings:
    run, usage = flow.run, flow.shared(usage_of)
    fresh: set[ValueRecord] = set()  # The weights whose gradient no update has used yet.
    newest: EventRecord | None = None  # The last backward pass or update.
    scaled = False
    for event in run.events:
        if backward := usage.passes.get(event):
            fresh |= weights_of(run, backward).keys() & usage.held
            newest, scaled = event, is_scaled(run, backward)
        elif event.update:
            fresh -= {run.first_version(p.value) for p in event.update.parameters if p.value}
            newest = event
        elif event.kind == EventKind.UNSCALE:
            scaled = False
        elif event.kind == EventKind.CLIP and usage.held:
            ops = run.ops[event.start : event.end]
            if not any(map(has_infinite_argument, ops)):  # With no limit it only measures.
                yield from _misplaced_clip(run, event, newest, bool(fresh), scaled)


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
