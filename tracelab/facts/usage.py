"""Feeds a finished trace to a `Training`, and keeps what became of each gradient."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tracelab.facts.dataflow import Dataflow
from tracelab.facts.steps import Groups
from tracelab.facts.training import Training, Use
from tracelab.records import EventKind, EventRecord, PassRecord, Run, Stack, ValueRecord


class Clip(NamedTuple):
    """The gradients as a clipping event found them."""

    event: EventRecord
    after: EventRecord | None  # The last backward pass or update.
    unread: set[object]  # The weights whose gradient no update has read yet.
    is_scaled: bool


@dataclass
class Usage:
    """Weights are given as their first versions, and passes are those of `backward` events."""

    training: Training = field(default_factory=Training)
    clips: list[Clip] = field(default_factory=list)
    passes: dict[EventRecord, PassRecord] = field(default_factory=dict)
    uses: list[Use] = field(default_factory=list)
    held: set[ValueRecord] = field(default_factory=set)  # The weights that any update held.
    trained: dict[PassRecord, set[ValueRecord]] = field(default_factory=dict)
    cleared: set[PassRecord] = field(default_factory=set)  # `.grad` was emptied after these.


def weights_of(run: Run, backward: PassRecord) -> dict[ValueRecord, ValueRecord]:
    """The leaves that a pass reached: for each first version, the version in this pass."""
    return {run.first_version(run.values[leaf]): run.values[leaf] for leaf in backward.fed_by}


def is_scaled(run: Run, backward: PassRecord) -> bool:
    """Whether a GradScaler multiplied the loss of this pass."""
    return bool(backward.event) and run.events[(backward.event or 0) - 1].kind == EventKind.SCALE


def usage_of(flow: Dataflow) -> Usage:
    run, usage = flow.run, Usage()
    usage.passes = {run.events[p.event]: p for p in run.gradients.passes if p.event is not None}
    training, groups, stepped, newest = usage.training, Groups(run), set(), None
    for event in run.events:
        if backward := usage.passes.get(event):
            weights = weights_of(run, backward)
            for weight, leaf in weights.items():
                if leaf.index not in backward.accumulated:
                    usage.cleared.update(training.clear(weight))
                elif run.follows_update:
                    training.assume_read(weight)
            training.fill(backward, weights, is_scaled(run, backward))
            newest = event
        elif update := event.update:
            held = {run.first_version(p.value): p.gradient for p in update.parameters if p.value}
            usage.held.update(held)
            for weight in (weight for weight, state in held.items() if state != "nonzero"):
                usage.cleared.update(training.clear(weight))
            has_new_state = update.has_state and event.optimizer not in stepped
            stepped.add(event.optimizer)
            uses = training.update(event, groups.of(event), held, has_new_state)
            usage.uses += uses
            for use in uses:
                _credit(usage, use.weight, use.passes)
            newest = event
        elif event.kind == EventKind.UPDATE:  # LBFGS reads the gradients between its closures.
            for key, passes in training.unread().items():
                _credit(usage, key, passes[-1:])
        elif event.kind == EventKind.UNSCALE:
            training.is_scaled = False
        elif event.kind == EventKind.CLIP:
            usage.clips.append(Clip(event, newest, set(training.unread()), training.is_scaled))
    return usage


def _credit(usage: Usage, weight: Any, passes: list[PassRecord]) -> None:
    for backward in passes:
        usage.trained.setdefault(backward, set()).add(weight)


def updates_by_line(run: Run) -> list[list[EventRecord]]:
    """The updates that each line made of one group of weights, without those that were skipped."""
    groups, lines = Groups(run), dict[tuple[Stack, object], list[EventRecord]]()
    for event in run.events:
        if event.update and not event.update.skipped:
            lines.setdefault((event.stack, groups.of(event)), []).append(event)
    return list(lines.values())
