"""Merges the findings of a watch: those of its failure, of its sampled steps, and of its trends."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import replace

from tracelab.checks.costs.compilation import first_findings
from tracelab.checks.failures.exceptions import error_text
from tracelab.checks.registry import built_in_checks, ordering
from tracelab.checks.report import completed
from tracelab.checks.runner import findings_of
from tracelab.checks.training.loops import has_learned
from tracelab.checks.trends.facts import SampleSummary, WatchFacts
from tracelab.compat.dynamo_log import CompileEvent
from tracelab.config import settings
from tracelab.facts.loop.history import History
from tracelab.facts.loop.training import Training
from tracelab.records import Failure, FindingRecord, ModelState, Run, Sample, WatchFinding

# One step can show these by chance, or at a stage that passes. They count while they last.
_WHILE_LASTING = ("dead", "vanishing", "exploding", "labels-ignored")
# And these count only if every sample has them. Another step may take another branch.
_IF_ALWAYS = ("unused", "update-too-small", "input-scale")
# A loss that has fallen shows that these did no harm.
_UNLESS_IT_LEARNS = ("update-too-large", "vanishing", "exploding", "input-scale")
_ABOUT_THE_SAMPLE = ("empty", "truncated", "fast-path", "dominant-sample")
# For a kind of trend, the kinds that say the same with a better cause.
_EXPLAINED_BY = {
    "never-changes": ("not-optimized", "update-too-small", "dead", "gradient-cut", "dying-units"),
    "gradients-unused": ("not-optimized",),
    "update-too-small": ("learning-rate",),
    "memory-grows": ("graph-kept",),
    "dead": ("dying-units",),
}
_MOST_FINDINGS = 50
_MOST_SUMMARIES = 128
_COMPILED = FindingRecord(
    "unseen",
    "note",
    "Compiled code stays compiled in a watch, so each call of it shows as one node.",
    "To check its inside, watch a few steps without torch.compile.",
    evidence="The watch sees the loss, and each weight's gradient and update. It does not see the "
    "activations and ops in there, except in a step that fails. That runs again eagerly, when "
    "the watch has ended.",
)


class WatchFindings:
    """Keeps `history.findings` up to date. A finding goes again if the run shows that it passed."""

    def __init__(self, history: History) -> None:
        self._history = history
        self._ignore = settings.ignore
        self._fixed: list[WatchFinding] = []  # Those of the failure, and the watch's own notes.
        self._unexplained: WatchFinding | None = None  # Of a failure that has no trace yet.
        self._seen: dict[Hashable, WatchFinding] = {}  # Those of samples, each as it first showed.
        self._summaries: list[SampleSummary] = []
        self._newest: Sample | None = None
        self._heard: list[tuple[int, CompileEvent]] = []  # Each with its step.
        self._of_compiler: list[WatchFinding] = []

    def add_sample(self, sample: Sample) -> None:
        step, found = sample.numbers.step, findings_of(sample.run)
        failed_at = self._history.failure_step
        is_spoiled = any(f.kind.startswith("non-finite") or f.kind == "exception" for f in found)
        if is_spoiled:  # A failure has its own trace, and what follows it is only its effect.
            found = [] if failed_at is not None else [f for f in found if f.severity == "error"]
        found = [*found, _COMPILED] if sample.has_compiled_code else found
        now = {_key(each): each for each in found if _is_about_the_code(each, sample)}
        is_whole = not is_spoiled and bool(sample.run.losses)
        for key, old in list(self._seen.items()) if is_whole else ():
            if key not in now and old.record.kind in (*_WHILE_LASTING, *_IF_ALWAYS):
                del self._seen[key]
        for key, record in now.items():
            is_too_late = record.kind in _IF_ALWAYS and self._summaries
            if not is_too_late and len(self._seen) < _MOST_FINDINGS:
                self._seen.setdefault(key, WatchFinding(step, record, step))
        if is_whole or not self._summaries:
            self._newest = sample
            self._summaries.append(SampleSummary.of(sample))
            if len(self._summaries) > _MOST_SUMMARIES:
                del self._summaries[1:-3:2]

    def add_failure(self, step: int, run: Run | None, raised: Failure | None, why: str) -> None:
        """`why` is for a step without a trace. It is added again once it has one."""
        if not raised:
            self._fixed = [each for each in self._fixed if each is not self._unexplained]
        errors = [f for f in findings_of(run) if f.severity == "error"] if run else []
        self._fixed += [WatchFinding(step, each, step) for each in errors]
        if raised and not errors:
            record = FindingRecord("exception", "error", error_text(raised), source=raised.source)
            self._fixed.append(WatchFinding(step, record))
        elif not errors:
            headline = "The loss or a gradient is not finite."
            record = FindingRecord("non-finite", "error", headline, evidence=why)
            self._unexplained = WatchFinding(step, record, step)
            self._fixed.append(self._unexplained)

    def move_failure(self, old: int | None, new: int) -> None:
        moved = {
            id(each): WatchFinding(new, each.record, None if each.traced_step is None else new)
            for each in self._fixed
            if each.step == old
        }
        self._fixed = [moved.get(id(each), each) for each in self._fixed]
        self._unexplained = moved.get(id(self._unexplained))

    def add_note(self, step: int, note: FindingRecord) -> None:
        self._fixed.append(WatchFinding(step, note))

    def add_compilations(self, step: int, events: list[CompileEvent]) -> None:
        self._heard += [(step, each) for each in events]
        found = first_findings([each for _, each in self._heard])
        self._of_compiler = [WatchFinding(self._heard[n][0], record) for n, record in found]

    def forget_from(self, step: int) -> None:
        if self._heard and self._heard[-1][0] > step:  # They did happen, but in an earlier step.
            self._heard = [(min(at, step), each) for at, each in self._heard]
            self.add_compilations(step, [])
        self._seen = {key: each for key, each in self._seen.items() if each.step < step}
        self._summaries = [each for each in self._summaries if each.step < step]

    def renew(self, training: Training, state: ModelState, of_spikes: list[WatchFinding]) -> None:
        seen, trends = list(self._seen.values()), []
        if (newest := self._newest) and self._summaries:
            watch = WatchFacts(self._history, training, state, self._summaries, newest)
            seen = [each for each in seen if _still_holds(each, watch)]
            # A sample's own finding of a kind has the better place.
            kinds = {each.record.kind for each in seen if each.record.severity != "note"}
            trends = [
                each._replace(record=completed(each.record, newest.run, check.kind))
                for check in built_in_checks("watch")
                for each in check.run(watch)
            ]
            starts = {each.record.kind: each.step for each in trends}
            seen = [f._replace(step=min(f.step, starts.get(f.record.kind, f.step))) for f in seen]
            trends = [each for each in trends if each.record.kind not in kinds]
        known = {_key(each.record) for each in self._fixed}
        found = [*self._fixed, *(each for each in seen if _key(each.record) not in known), *trends]
        # A spike's trace takes the place of its step's sample, and has other indices.
        taken = self._history.spike_runs()
        found = [
            WatchFinding(f.step, without_graph(f.record)) if f.traced_step in taken else f
            for f in found
        ]
        found += [*of_spikes, *self._of_compiler]
        alarms = {each.record.kind for each in found if each.record.severity != "note"}
        found = [f for f in found if alarms.isdisjoint(_EXPLAINED_BY.get(f.record.kind, ()))]
        found = [f for f in found if f.record.kind not in self._ignore]
        key = ordering(each.record for each in found)
        self._history.findings = sorted(found, key=lambda each: key(each.record))


def without_graph(record: FindingRecord) -> FindingRecord:
    """The finding without its indices, for a step whose trace is no longer kept."""
    return replace(record, op=None, call=None, event=None, related_ops=())


def _key(record: FindingRecord) -> Hashable:
    source = record.source
    where = source and (source.file, source.line, source.col, source.end_line, source.end_col)
    return record.kind, record.severity, where or re.sub(r"[\d.,]+", "", record.headline)


def _is_about_the_code(record: FindingRecord, sample: Sample) -> bool:
    if record.kind == "unseen" and record.op is not None:
        return sample.run.ops[record.op].opaque != "compiled"
    return record.kind not in _ABOUT_THE_SAMPLE


def _still_holds(finding: WatchFinding, watch: WatchFacts) -> bool:
    kind, first, last = finding.record.kind, watch.summaries[0].step, watch.summaries[-1].step
    if kind in _UNLESS_IT_LEARNS and has_learned(watch.losses):
        return False
    return kind not in _WHILE_LASTING or finding.step == first or finding.step < last
