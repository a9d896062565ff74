"""Follows each weight's `.grad`: which passes filled it, and which updates read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from tracelab.facts.dataflow import Dataflow
from tracelab.records import EventKind, EventRecord, PassRecord, Run, ValueRecord


class Use(NamedTuple):
    """An update has read one weight's gradient."""

    update: EventRecord
    weight: ValueRecord  # Its first version.
    passes: list[PassRecord]  # Those whose gradients had added up.
    earlier: EventRecord | None  # An update that had read a part of this gradient already.


@dataclass
class Usage:
    """Weights are given as their first versions, and passes are those of `backward` events."""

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
    filled_by: dict[ValueRecord, list[PassRecord]] = {}
    read_by: dict[ValueRecord, EventRecord] = {}
    for event in run.events:
        if backward := usage.passes.get(event):
            for weight, leaf in weights_of(run, backward).items():
                if leaf.index not in backward.accumulated:
                    usage.cleared.update(filled_by.pop(weight, ()))
                    read_by.pop(weight, None)
                filled_by.setdefault(weight, []).append(backward)
        elif event.update:
            for each in (each for each in event.update.parameters if each.value):
                usage.held.add(weight := run.first_version(each.value))  # type: ignore[arg-type]
                if each.gradient != "nonzero":
                    usage.cleared.update(filled_by.pop(weight, ()))
                    read_by.pop(weight, None)
                elif passes := filled_by.get(weight):
                    # Those from before the last update were credited to it already.
                    usage.uses.append(Use(event, weight, passes, read_by.get(weight)))
                    for backward in passes:
                        usage.trained.setdefault(backward, set()).add(weight)
                    filled_by[weight], read_by[weight] = [], event
        elif event.kind == EventKind.UPDATE:  # LBFGS reads the gradients between its closures.
            for weight, passes in filled_by.items():
                for backward in passes[-1:]:
                    usage.trained.setdefault(backward, set()).add(weight)
    return usage
