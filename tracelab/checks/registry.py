"""The registry of checks, both built-in and the user's. It runs them, and orders the findings."""

from __future__ import annotations

import os
import traceback
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

from tracelab.checks import (
    axes,
    backward_failures,
    broadcasts,
    clipping,
    constant_terms,
    coverage,
    cuts,
    dead,
    depth,
    dropped,
    failures,
    in_place,
    input_scale,
    labels,
    losses,
    masks,
    modes,
    non_finite,
    old_graphs,
    optimizers,
    reshapes,
    step,
    targets,
    unused,
    updates,
)
from tracelab.checks.causes import without_consequences
from tracelab.compat.collector import without_collector
from tracelab.compat.torch_internals import unobserved
from tracelab.config import FINDING_KINDS, allow_own_kinds
from tracelab.errors import fault_note, message_of
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import count_text, listing
from tracelab.ops import Tag, has_tag
from tracelab.records import FindingRecord, Run, one_line
from tracelab.tensors.seals import reading_once


class Check(NamedTuple):
    name: str
    run: Callable[[Dataflow], Iterable[FindingRecord]]
    is_built_in: bool = True


class _Result(NamedTuple):
    """The findings of a run, with all that they were made from."""

    built_in: list[FindingRecord]
    checks: list[Check]
    findings: list[FindingRecord]


_BUILT_IN = (
    *(failures.exception, backward_failures.failed_backward, non_finite.first_non_finite),
    *(
        optimizers.not_optimized,
        step.not_cleared,
        step.gradients_unused,
        step.update_dropped,
        clipping.clip_order,
    ),
    *(
        updates.too_large,
        updates.too_small,
        updates.lost_in_rounding,
        updates.optimizer_reset,
        updates.weights_not_loaded,
    ),
    old_graphs.graph_kept,
    *(modes.dropout_in_eval, modes.training_in_eval, modes.inference_in_train),
    *(modes.frozen_statistics, input_scale.input_scale),
    *(losses.loss_inputs, losses.squashed_twice, losses.weighted_too_late),
    targets.targets_out_of_reach,
    *(labels.label_shift, labels.labels_ignored, labels.padding_in_loss),
    *(dropped.dropped_result, in_place.input_overwritten, in_place.two_names),
    *(broadcasts.broadcast, broadcasts.missing_keepdim),
    *(reshapes.scrambled_axes, axes.single_element_axis, axes.softmax_axis),
    *(masks.mask_after_softmax, masks.mask_hides_nothing),
    *(unused.unregistered, unused.unused, unused.discarded, unused.shared_layer),
    *(cuts.gradient_cut, constant_terms.constant_term, dead.dead, depth.vanishing_or_exploding),
    *(coverage.unseen, coverage.empty),
)
_SEVERITIES = ("error", "warning", "note")
_RANKS = {kind: place for place, kind in enumerate(FINDING_KINDS)}


CHECKS: dict[Hashable, Check] = {check: Check(check.__name__, check) for check in _BUILT_IN}
_results: weakref.WeakKeyDictionary[Run, _Result] = weakref.WeakKeyDictionary()


def register(key: Hashable, check: Check) -> None:
    """Add a check, in place of any that has this key."""
    CHECKS[key] = check
    allow_own_kinds()


def findings_of(run: Run) -> list[FindingRecord]:
    """The most serious first. They are worked out again when the run or the registry changes.

    `run.findings` has those of the built-in checks, or those that a loaded file came with.
    """
    flow, checks = Dataflow(run), list(CHECKS.values())
    if run.findings is None:
        found = [*run.notes, *_run_built_in(checks, flow), *run.experiments.findings]
        run.findings = without_consequences(_in_order(run, found))
    built_in, known = run.findings, _results.get(run)
    if known and known.built_in is built_in and known.checks == checks:
        return known.findings
    # A user's check may read `t.findings`, and must not start the checks again.
    _results[run] = _Result(built_in, checks, built_in)
    try:
        own = [f for check in checks if not check.is_built_in for f in _run(check, flow)]
    finally:
        del _results[run]
    findings = _in_order(run, [*built_in, *own]) if own else built_in
    _results[run] = _Result(built_in, checks, findings)
    return findings


def checked_text(run: Run) -> str:
    """One sentence on what the checks could look at in this run, and what they could not."""
    has_update = any(event.update for event in run.events)
    has_numbers = any(value.stats for value in run.outputs[:1] or run.losses[:1])
    done = ["NaN and inf"] * has_numbers + ["axes and broadcasts", "dataflow"]
    done += ["modes"] * bool(run.calls) + ["gradients"] * bool(run.gradients.passes)
    done += ["the loss"] * any(has_tag(op, Tag.LOSS) for op in run.ops)
    done += [count_text(len(run.steps), "training step")] * has_update + run.experiments.tested
    missing = (
        "" if has_update or not run.modules else " Trace a whole training step to check that too."
    )
    return f"Checked: {listing(done, len(done))}.{missing}"


@unobserved
@without_collector()
@reading_once()
def _run_built_in(checks: list[Check], flow: Dataflow) -> list[FindingRecord]:
    return [finding for check in checks if check.is_built_in for finding in _run(check, flow)]


def _in_order(run: Run, found: list[FindingRecord]) -> list[FindingRecord]:
    """A line that runs many times is reported once."""
    unique: dict[object, FindingRecord] = {}
    for finding in found:
        is_placed = finding.source and (finding.op, finding.call, finding.event) != (None,) * 3
        is_own = finding.kind not in FINDING_KINDS
        text = finding.message if is_own or not is_placed else None
        if finding.kind not in run.ignore:
            unique.setdefault((finding.kind, finding.severity, finding.source, text), finding)
    return sorted(unique.values(), key=rank_of)


def rank_of(finding: FindingRecord) -> tuple[int, int]:
    """The most serious has the lowest."""
    return _SEVERITIES.index(finding.severity), _RANKS.get(finding.kind, len(_RANKS))


def _run(check: Check, flow: Dataflow) -> list[FindingRecord]:
    """What a check found before it raised still counts."""
    found: list[FindingRecord] = []
    try:
        for finding in check.run(flow):
            found.append(finding)
    except Exception as error:
        if check.is_built_in:
            return [*found, fault_note(error, f"The check {check.name} was left out.")]
        said = f"{type(error).__name__}: {one_line(message_of(error), 200)}"
        place = traceback.extract_tb(error.__traceback__)[-1]
        headline = f"Your check {check.name} raised {said}"
        evidence = f"It stopped at {os.path.basename(place.filename)}:{place.lineno}."
        found.append(FindingRecord("check-failed", "note", headline, evidence=evidence))
    return found
