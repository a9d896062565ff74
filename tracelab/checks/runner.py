"""Runs the checks on a trace, both the built-in ones and the user's, and orders the findings."""

from __future__ import annotations

import os
import traceback
import weakref

from tracelab.checks.registry import (
    KINDS,
    Check,
    built_in_checks,
    ordering,
    own_checks,
    rank_of,
    without_consequences,
)
from tracelab.checks.report import completed
from tracelab.checks.scope import Topics, scope_text, topics_of
from tracelab.compat.collector import without_collector
from tracelab.compat.threads import on_one_thread
from tracelab.compat.torch_internals import unobserved
from tracelab.errors import fault_note, message_of
from tracelab.facts.cache import per_revision
from tracelab.facts.dataflow import Dataflow
from tracelab.records import Experiments, FindingRecord, Run, one_line
from tracelab.tensors.seals import reading_once

_OF_A_PROFILE = (
    "Checked: leaks, the loader, slow lines, host syncs and compilation. Not checked: whether the "
    "step is right (trace it for that)."
)
_experiments: weakref.WeakKeyDictionary[Run, Experiments] = weakref.WeakKeyDictionary()


def experiments_of(run: Run) -> Experiments:
    return _experiments.get(run, run.experiments)


def add_experiments(run: Run, results: Experiments) -> None:
    _experiments[run] = results


def findings_of(run: Run) -> list[FindingRecord]:
    """The most serious first. They are worked out again when the run or the registry changes.

    A loaded run has those that its file came with, in place of the built-in checks' own.
    """
    known, checks, experiments = _orderings(run), own_checks(), experiments_of(run)
    if (key := (experiments.have_run, *checks)) not in known:
        if run.findings is None:
            found = [*run.notes, *_run_built_in(run)[0], *experiments.findings]
            built_in = without_consequences(_in_order(run, found))
        else:
            built_in = list(run.findings)
        known[key] = built_in  # A user's check may read `t.findings`, and must not start itself.
        try:
            own = [finding for check in checks for finding in _run(check, Dataflow(run))]
        finally:
            del known[key]
        known[key] = _in_order(run, [*built_in, *own]) if own else built_in
    return known[key]


@per_revision
def _orderings(run: Run) -> dict[object, list[FindingRecord]]:
    """A run's findings, by whether its experiments had run and by the user's checks."""
    return {}


@per_revision
@unobserved
@on_one_thread
@without_collector()
@reading_once()
def _run_built_in(run: Run) -> tuple[list[FindingRecord], Topics]:
    """The findings, and what they could look at. A loaded run has its findings already."""
    flow, checks = Dataflow(run), built_in_checks("trace") if run.findings is None else []
    found = [finding for check in checks for finding in _run(check, flow)]
    try:
        return found, topics_of(flow)
    except Exception as error:  # The ops of a loaded run can have any arguments at all.
        return [*found, fault_note(error, "")] if checks else found, {}


def profile_findings(run: Run, heard: list[FindingRecord]) -> list[FindingRecord]:
    """`heard` are those of the compiler. Among equals in severity, the dearest comes first."""
    profile = run.profile
    assert profile is not None
    flow, shares = Dataflow(run), {each.source: each.share for each in profile.expressions[::-1]}
    found = [finding for check in built_in_checks("profile") for finding in _run(check, flow)]

    def cost(finding: FindingRecord) -> float:
        if finding.kind in ("leak", "slow-loader"):  # A leak ends the run.
            return (
                profile.phases["loader"] / (profile.seconds or 1) if finding.kind != "leak" else 2
            )
        # A loop of tiny ops is dearer than its one marked expression.
        return shares.get(finding.source, 0) + 0.4 * (finding.kind == "tiny-ops")

    return sorted(
        _in_order(run, [*found, *heard]), key=lambda each: (rank_of(each)[0], -cost(each))
    )


def checked_text(run: Run) -> str:
    if run.profile:
        return _OF_A_PROFILE
    return scope_text(_run_built_in(run)[1], experiments_of(run), bool(run.calls))


def _in_order(run: Run, found: list[FindingRecord]) -> list[FindingRecord]:
    """A line that runs many times is reported once."""
    unique: dict[object, FindingRecord] = {}
    for finding in found:
        is_placed = finding.source and (finding.op, finding.call, finding.event) != (None,) * 3
        is_own = finding.kind not in KINDS
        text = finding.message if is_own or not is_placed else None
        if finding.kind not in run.ignore:
            unique.setdefault((finding.kind, finding.severity, finding.source, text), finding)
    return sorted(unique.values(), key=ordering(unique.values()))


def _run(check: Check, flow: Dataflow) -> list[FindingRecord]:
    """What a check found before it raised still counts."""
    found: list[FindingRecord] = []
    try:
        for finding in check.run(flow):
            found.append(completed(finding, flow.run, check.kind) if check.kind else finding)
    except Exception as error:
        if check.kind:
            return [*found, fault_note(error, f"The check {check.name} was left out.")]
        said = f"{type(error).__name__}: {one_line(message_of(error), 200)}"
        place = traceback.extract_tb(error.__traceback__)[-1]
        headline = f"Your check {check.name} raised {said}"
        evidence = f"It stopped at {os.path.basename(place.filename)}:{place.lineno}."
        found.append(FindingRecord("check-failed", "note", headline, evidence=evidence))
    return found
