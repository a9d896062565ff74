"""What the updates do to the weights: too much, nothing, or without the optimizer's memory."""

from __future__ import annotations

import math
import statistics
from itertools import pairwise

from tracelab.capture.training.steps import losses_of, number_in
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import dtype_text, listing
from tracelab.facts.usage import usage_of
from tracelab.records import EventKind, EventRecord, Run, Stack, UpdateRecord

# Relative changes of the weights in one update. A healthy one is near 0.001, and up to 0.1.
_LARGE, _VERY_LARGE, _ABSURD = 0.05, 1.0, 3.0
_FEW_ELEMENTS = 0.1
_GROWTH = 3  # A loss that grows by this factor has not just met a harder batch.


def _by_line(run: Run) -> list[list[EventRecord]]:
    """The updates that each line made of one set of weights."""
    lines: dict[tuple[Stack, object], list[EventRecord]] = {}
    for event in run.events:
        if event.update and not event.update.skipped:
            first = next((p.value for p in event.update.parameters if p.value), None)
            lines.setdefault((event.stack, first and run.first_version(first)), []).append(event)
    return list(lines.values())


def _matrix_changes(update: UpdateRecord) -> list[float]:
    """A bias starts near 0, so its relative change says little."""
    matrices = (p for p in update.parameters if p.moved and p.value and len(p.value.shape) > 1)
    return [
        p.relative_change
        for p in matrices
        if p.relative_change is not None and not math.isnan(p.relative_change)
    ]


def _rate_text(update: UpdateRecord) -> str:
    return (
        f" with a learning rate of {max(update.learning_rates):g}" if update.learning_rates else ""
    )


@check(
    "update-too-large",
    rank=160,
    explains=["non-finite", "non-finite-gradient", "dead", "exploding", "vanishing"],
)
def too_large(flow: Dataflow) -> Findings:
    run, usage = flow.run, flow.shared(usage_of)
    fed_by = {use.update: use.passes[0] for use in usage.uses}
    for events in _by_line(run):
        for at, event in enumerate(events):
            assert event.update is not None
            changes = _matrix_changes(event.update)
            if not changes or (change := statistics.median(changes)) < _LARGE:
                continue
            passes = [run.events[fed_by[e].event or 0] for e in events[at : at + 6] if e in fed_by]
            numbers = [number_in(loss) for each in passes for loss in losses_of(run, each)[:1]]
            losses = [number for number in numbers if number is not None]
            has_learned = len(losses) > 1 and losses[-1] < losses[0]
            if _diverges(losses, change) or (
                change > _ABSURD and len(changes) > 1 and not has_learned
            ):
                evidence = (
                    f"It moves the weights by about {change:.2g} times their own "
                    f"size{_rate_text(event.update)}."
                )
                if len(losses) > 1:
                    evidence += (
                        f" The loss then goes {' -> '.join(f'{loss:.3g}' for loss in losses)}."
                    )
                fix = (
                    "Lower the learning rate. If the inputs or targets are far from 1 in size, "
                    "standardise them."
                )
                yield report(
                    run,
                    "update-too-large",
                    event,
                    f"{event.name} makes far too large a change.",
                    evidence,
                    fix,
                )
                break


def _diverges(losses: list[float], change: float) -> bool:
    finite = [loss for loss in losses if math.isfinite(loss)]
    if len(finite) < 2 or min(finite) <= 0 or finite[-1] < _GROWTH * finite[0]:
        return False
    rises = [b > _GROWTH * a for a, b in pairwise(finite)]
    is_steady = any(a and b for a, b in pairwise(rises)) and finite[-1] > 100 * finite[0]
    return change > _VERY_LARGE or is_steady or finite[-1] > 1e4 * finite[0] > 1


@check("update-too-small", rank=170)
def too_small(flow: Dataflow) -> Findings:
    run = flow.run
    scheduled = {event.optimizer for event in run.events if event.kind == EventKind.SCHEDULE}
    for events in _by_line(run):
        updates = [event.update for event in events if event.update and event.update.optimizer]
        wanted = [p for update in updates for p in update.parameters if p.gradient == "nonzero"]
        rates = {update.learning_rates for update in updates}
        if not wanted or len(rates) > 1 or not wanted[0].value or any(p.moved for p in wanted):
            continue
        rate = max(updates[0].learning_rates, default=None)
        # A warm-up starts from 0, or from next to it.
        if rate is None or (len(updates) < 2 and (events[0].optimizer in scheduled or rate < 1e-7)):
            continue
        dtype = dtype_text(wanted[0].value.dtype)
        evidence = (
            f"With a learning rate of {rate:g}, every change is lost in the rounding of {dtype}."
        )
        fix = "Raise the learning rate, or keep the weights in float32 and use autocast."
        if rate == 0:
            evidence, fix = (
                "Its learning rate is 0, and stays 0.",
                "Check the schedule, and that its step() is called.",
            )
        yield report(
            run,
            "update-too-small",
            events[0],
            f"{events[0].name} changes no weight.",
            evidence,
            fix,
        )


@check("update-too-small")
def lost_in_rounding(flow: Dataflow) -> Findings:
    """Half precision has 3 or 4 digits, so a small step rounds back to the old weight."""
    run = flow.run
    scheduled = {event.optimizer for event in run.events if event.kind == EventKind.SCHEDULE}
    for *_, event in _by_line(run):
        assert event.update is not None
        matrices = [
            p
            for p in event.update.parameters
            if p.gradient == "nonzero" and p.value and len(p.value.shape) > 1
        ]
        shares = [p.changed_share for p in matrices if p.changed_share is not None]
        if shares and matrices[0].value and 0 < max(shares) < _FEW_ELEMENTS:
            is_sure = event.optimizer not in scheduled  # A warm-up may be on its way up.
            yield report(
                run,
                "update-too-small",
                event,
                f"Most of the change that {event.name} makes is lost in the rounding of "
                f"{dtype_text(matrices[0].value.dtype)}.",
                f"At most {max(shares):.0%} of a matrix's elements "
                f"change{_rate_text(event.update)}.",
                "Keep the weights in float32, and use autocast.",
                severity="warning" if is_sure else "note",
            )


@check("optimizer-reset", rank=180)
def optimizer_reset(flow: Dataflow) -> Findings:
    for first, *others in _by_line(flow.run):
        is_new_each_time = len({event.optimizer for event in (first, *others)}) > max(
            1, len(others)
        )
        if is_new_each_time and first.update and first.update.has_state:
            yield report(
                flow.run,
                "optimizer-reset",
                first,
                f"A new {first.update.optimizer} is made for each step, so it forgets its running "
                "averages.",
                f"{len(others) + 1} optimizers each take one step on the same weights.",
                "Make the optimizer once, before the loop.",
            )


@check("weights-not-loaded", rank=110)
def weights_not_loaded(flow: Dataflow) -> Findings:
    """To leave out a head is usual. To match no key, or to miss keys by a prefix, is not."""
    for event in flow.run.events:
        if not (keys := event.keys) or not keys.missing:
            continue
        offered = {key.partition(".")[2]: key for key in keys.unexpected} | {
            key: key for key in keys.unexpected
        }
        alike = [
            (key, near)
            for key in keys.missing
            if (near := offered.get(key) or offered.get(key.partition(".")[2]))
        ]
        alike = [
            (key, near)
            for key, near in alike
            if key.endswith(f".{near}") or near.endswith(f".{key}")
        ]
        if keys.loaded and len(alike) <= 2:
            continue
        total = keys.loaded + len(keys.missing)
        evidence = f"strict=False hides that {listing(keys.missing)} keep their old values."
        fix = (
            "Compare the checkpoint's keys with model.state_dict().keys(), and load with "
            "strict=True."
        )
        if alike:
            evidence += f" The model has {alike[0][0]!r} where the checkpoint has {alike[0][1]!r}."
            fix = "Add or remove that prefix in the checkpoint's keys, and load with strict=True."
        headline = f"load_state_dict loads {keys.loaded or 'none'} of the model's {total} tensors."
        yield report(flow.run, "weights-not-loaded", event, headline, evidence, fix)
