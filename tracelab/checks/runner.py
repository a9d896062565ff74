"""Runs the checks on a trace, both the built-in ones and the user's, and orders the findings."""

from __future__ import annotations

import os
import traceback
import weakref
from typing import NamedTuple

from tracelab.checks.registry import (
    KINDS,
    Check,
    built_in_checks,
    own_checks,
    rank_of,
    without_consequences,
)
from tracelab.compat.collector import without_collector
from tracelab.compat.threads import on_one_thread
from tracelab.compat.torch_internals import unobserved
from tracelab.errors import fault_note, message_of
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import count_text, listing
from tracelab.facts.steps import steps_of
from tracelab.ops import Tag, has_tag
from tracelab.records import Experiments, FindingRecord, Run, one_line
from tracelab.tensors.seals import reading_once


class _Result(NamedTuple):
    """The findings of a run, with all that they were made from."""

    revision: int
    built_in: list[FindingRecord]
    checks: list[Check]
    findings: list[FindingRecord]


_results: weakref.WeakKeyDictionary[Run, _Result] = weakref.WeakKeyDictionary()
_experiments: weakref.WeakKeyDictionary[Run, Experiments] = weakref.WeakKeyDictionary()


def experiments_of(run: Run) -> Experiments:
    return _experiments.get(run, run.experiments)


def add_experiments(run: Run, results: Experiments) -> None:
    _experiments[run] = results
    _results.pop(run, None)


def findings_of(run: Run) -> list[FindingRecord]:
    """The most serious first. They are worked out again when the run or the registry changes.

    A loaded run has those that its file came with, in place of the built-in checks' own.
    """
    flow, checks, known, revision = Dataflow(run), own_checks(), _results.get(run), run.revision
    if known and known.revision == revision:
        if known.checks == checks:
            return known.findings
        built_in = known.built_in
    elif run.findings is None:
        found = [*run.notes, *_run_built_in(flow), *experiments_of(run).findings]
        built_in = without_consequences(_in_order(run, found))
    else:
        built_in = list(run.findings)
    # A user's check may read `t.findings`, and must not start the checks again.
    _results[run] = _Result(revision, built_in, checks, built_in)
    try:
        own = [f for check in checks for f in _run(check, flow)]
    finally:
        _results[run] = _Result(revision, built_in, [], built_in)
    findings = _in_order(run, [*built_in, *own]) if own else built_in
    _results[run] = _Result(revision, built_in, checks, findings)
    return findings


def checked_text(run: Run) -> str:
    """One sentence on what the checks could look at in this run, and what they could not."""
    has_update = any(event.update for event in run.events)
    has_numbers = any(value.stats for value in run.outputs[:1] or run.losses[:1])
    done = ["NaN and inf"] * has_numbers + ["axes and broadcasts", "dataflow"]
    done += ["modes"] * bool(run.calls) + ["gradients"] * bool(run.gradients.passes)
    done += ["the loss"] * any(has_tag(op, Tag.LOSS) for op in run.ops)
    done += [count_text(len(steps_of(run)), "training step")] * has_update
    done += experiments_of(run).tested
    missing = (
        "" if has_update or not run.modules else " Trace a whole training step to check that too."
    )
    return f"Checked: {listing(done, len(done))}.{missing}"


@unobserved
@on_one_thread
@without_collector()
@reading_once()
def _run_built_in(flow: Dataflow) -> list[FindingRecord]:
    return [finding for check in built_in_checks("trace") for finding in _run(check, flow)]


def _in_order(run: Run, found: list[FindingRecord]) -> list[FindingRecord]:
    """A line that runs many times is reported once."""
    unique: dict[object, FindingRecord] = {}
    for finding in found:
        is_placed = finding.source and (finding.op, finding.call, finding.event) != (None,) * 3
        is_own = finding.kind not in KINDS
        text = finding.message if is_own or not is_placed else None
        if finding.kind not in run.ignore:
            unique.setdefault((finding.kind, finding.severity, finding.source, text), finding)
    return sorted(unique.values(), key=rank_of)


def _run(check: Check, flow: Dataflow) -> list[FindingRecord]:
    """What a check found before it raised still counts."""
    found: list[FindingRecord] = []
    try:
        for finding in check.run(flow):
            found.append(finding)
    except Exception as error:
        if check.kind:
            return [*found, fault_note(error, f"The check {check.name} was left out.")]
        said = f"{type(error).__name__}: {one_line(message_of(error), 200)}"
        place = traceback.extract_tb(error.__traceback__)[-1]
        headline = f"Your check {check.name} raised {said}"
        evidence = f"It stopped at {os.path.basename(place.filename)}:{place.lineno}."
        found.append(FindingRecord("check-failed", "note", headline, evidence=evidence))
    return found
