"""Answers the explorer's requests that run a trace's code again."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy
import torch

from tracelab.capture.session import Session
from tracelab.differ.alignment import is_one_op
from tracelab.differ.gaps import measure
from tracelab.differ.outcome import Outcome, results_of
from tracelab.differ.predictions import count_predictions
from tracelab.differ.structure import compare_structure
from tracelab.display.answers import offered_edits
from tracelab.display.answers.diff import MOST_STRUCTURE, DiffAnswers
from tracelab.display.answers.expressions import variable_for, variable_holding
from tracelab.display.answers.subjects import ViewedTensor
from tracelab.display.answers.trace import Answers, Reply
from tracelab.display.text import diff as diff_text
from tracelab.facts.describe import count_text
from tracelab.records import Run, ValueRecord
from tracelab.rerun.edits import Addresses, Edit, Replacement
from tracelab.rerun.start import why_not_again
from tracelab.rerun.what_if import Rerun, attribute, rerun, why_not_made
from tracelab.storage.schema import protocol
from tracelab.storage.schema.common import to_real
from tracelab.storage.schema.view import DiffSummary, OutputChange, TraceDocument
from tracelab.storage.view.tables import TableBuilder
from tracelab.tensors.layouts import is_plain

_MOST_SOURCES = 12
_MOST_OUTPUTS, _MOST_NUMBERS, _MOST_WINNERS = 3, 4, 3


class TraceLookup(NamedTuple):
    """How a view reaches the traces of this process, without holding any."""

    trace_of: Callable[[Run], object]
    session_of: Callable[[Run], Session | None]
    live_runs: Callable[[], list[Run]]  # Oldest first.


class WhatIf:
    """Answers the requests that rerun one run. It keeps only the newest rerun."""

    def __init__(self, run: Run, traces: TraceLookup) -> None:
        self.run, self.traces = run, traces
        self._count = 0
        self._newest: Answers | None = None

    def answers_for(self, number: int) -> Answers:
        if self._newest is None or number != self._count:
            raise ValueError("A newer rerun has replaced this one.")
        return self._newest

    def answer(self, request: protocol.Request) -> Reply | None:
        """None for a request of another kind."""
        match request:
            case protocol.EditRequest(edit=edit):
                return Reply(self._rerun(edit))
            case protocol.EditCodeRequest(edit=edit):
                return Reply(protocol.ExpressionReply(self._code(edit)))
            case protocol.OffersRequest(subject=row):
                return Reply(self._offers(ViewedTensor.of(self.run, row)))
            case protocol.AttributionRequest(value=index, index=element):
                scores = attribute(self._session(), self.run.value(index), element)
                return Reply(protocol.AttributionReply({k: to_real(n) for k, n in scores.items()}))
        return None

    def _offers(self, subject: ViewedTensor) -> protocol.OffersReply:
        try:
            self._edit(subject, torch.clone)
        except ValueError as refusal:
            return protocol.OffersReply(reason=str(refusal))
        kinds = offered_edits.kinds_for(subject)
        sources = self._sources(subject) if "patch" in kinds else []
        kinds = [kind for kind in kinds if kind != "patch" or sources]
        reason = "" if kinds else "The explorer edits only dense tensors that have elements."
        return protocol.OffersReply(kinds, sources, reason)

    def _edit(self, subject: ViewedTensor, function: Replacement) -> Edit:
        """An offer and its rerun both come this way, so what is offered is not refused."""
        session = self._session()
        if reason := why_not_again(session):
            raise ValueError(reason)
        edit = subject.edit(Addresses(session.conditions), function)
        if reason := why_not_made(session, edit):
            raise ValueError(reason)
        return edit

    def _rerun(self, row: protocol.EditRow) -> protocol.EditReply:
        session, subject = self._session(), ViewedTensor.of(self.run, row.subject)
        source = self._source(row)
        patch = subject.partner(source).tensor() if source else None
        edit = self._edit(subject, offered_edits.function_of(row, patch, subject.other_shape))
        self._newest = None
        done = rerun(session, [edit])
        self._newest = _EditAnswers(done, self.run, partial(self.traces.trace_of, done.session.run))
        self._count += 1
        title = self._title(source) if source else ""
        description = offered_edits.description_of(row, subject.name, title)
        return protocol.EditReply(self._newest.summary(), self._count, description)

    def _code(self, row: protocol.EditRow) -> str:
        trace, subject = self.traces.trace_of(self.run), ViewedTensor.of(self.run, row.subject)
        source = self._source(row)
        patch = source and subject.partner(source).expression(self.traces.trace_of(source))
        target, shape = subject.target(trace), subject.other_shape
        return offered_edits.code_of(row, variable_for(trace), target, patch, shape)

    def _sources(self, subject: ViewedTensor) -> list[protocol.PatchSource]:
        found = []
        others = [run for run in reversed(self.traces.live_runs()) if run is not self.run]
        for run in others[:_MOST_SOURCES]:
            with suppress(ValueError):
                patch = subject.partner(run).tensor()
                if is_plain(patch) and torch.can_cast(patch.dtype, subject.value.dtype):
                    found.append(protocol.PatchSource(id(run), self._title(run)))
        return found

    def _source(self, row: protocol.EditRow) -> Run | None:
        if row.kind != "patch":
            return None
        for run in self.traces.live_runs():
            if id(run) == row.source:
                return run
        raise ValueError("The trace to patch from is gone.")

    def _title(self, run: Run) -> str:
        name = variable_holding(self.traces.trace_of(run))
        return f"{name} ({run.title})" if name else run.title

    def _session(self) -> Session:
        if (session := self.traces.session_of(self.run)) is None:
            raise ValueError(
                "This older trace has let go of its model. Run the cell again, "
                "or keep the trace in a variable: t = %trace -o …"
            )
        return session


class _EditAnswers(DiffAnswers):
    """The edited run, laid against the same run without the edit."""

    def __init__(self, done: Rerun, original: Run, get_trace: Callable[[], object]) -> None:
        run = done.session.run
        control = done.control.session.run if done.control else original
        outcome = compare_structure(run, control, 0, 0)
        outcome.backward, outcome.notes = [], [done.note.message] if done.note else []
        pairs = {name: (old, new, name) for new, old, (name, _) in outcome.output_pairs}
        outcome.predictions = found = count_predictions(control, pairs.values())
        self._winners = _winners(*pairs[found.name], found.axis) if found else []
        super().__init__(run, control, get_trace, outcome)
        self._edit_op = done.first_edit

    def _value_error(self, value: ValueRecord) -> float | None:
        """An edit has no partner. Its result stands against what is read in its place."""
        if not ((op := self.run.producer(value)) and op.index == self._edit_op):
            return super()._value_error(value)
        places = [(new, old) for new, old, _ in self.outcome.output_pairs]
        for p, q, *_ in self.outcome.forward:
            places += zip(p.inputs, q.inputs, strict=False) if p and q and is_one_op(p, q) else ()
        old = next((old for new, old in places if new.original is value.original), None)
        return old and measure(value, old, 0, 0).error

    def _diff_summary(self, builder: TableBuilder) -> DiffSummary:
        changed = count_text(sum(each.gap.differs for each in self.outcome.forward), "op")
        outputs = _outputs_sentence(self.outcome)
        summary = DiffSummary(f"{outputs} The edit changes {changed}.", self._edit_op, outputs)
        summary.outputs_differ, summary.notes = True, self.outcome.notes
        structure = (c for c in self.outcome.forward if diff_text.is_structural(c))
        others = [each for each in structure if not each.a or each.a.index != self._edit_op]
        summary.structure = list(map(self._entry, others[:MOST_STRUCTURE]))
        pairs = zip(results_of(self.other), results_of(self.run), strict=False)
        names = [*self.other.output_names, *["loss"] * _MOST_OUTPUTS]
        summary.output_changes = self._winners + [
            change
            for (old, new), name in list(zip(pairs, names, strict=False))[:_MOST_OUTPUTS]
            for change in _changes(name, old, new)
        ]
        return summary

    def extend_document(self, builder: TableBuilder, document: TraceDocument) -> None:
        super().extend_document(builder, document)
        document.findings = [each for each in document.findings if each.severity == "error"]


def _outputs_sentence(outcome: Outcome) -> str:
    differs, error, _ = outcome.outputs
    if error is None:
        return diff_text.outputs_sentence(outcome)
    change = f"change by a relative {error:.2g}" if differs else "do not change"
    predictions = diff_text.predictions_text(outcome) if differs else ""
    return f"The outputs {change}{predictions and ', and '}{predictions}."


def _winners(old: ValueRecord, new: ValueRecord, name: str, axis: int) -> list[OutputChange]:
    """Rows whose argmax changes, or else the last row. A sequence's next token comes first."""
    before, after = (value.tensor.argmax(axis).cpu() for value in (old, new))
    changed = (before != after).nonzero()
    if before.dim() > 1:
        changed = changed[changed[:, -1].argsort(descending=True, stable=True)]
    found = []
    for row in changed[:_MOST_WINNERS].tolist() or [[-1] * before.dim()]:
        index = [*map(str, row[:axis]), *[":"] * (axis < len(row)), *map(str, row[axis:])]
        place = f"[{', '.join(index)}]" if index else ""
        winners = int(before[tuple(row)]), int(after[tuple(row)])
        found.append(OutputChange(f"{name}{place}.argmax()", *winners))
    return found


def _changes(name: str, old: ValueRecord, new: ValueRecord) -> list[OutputChange]:
    """The elements that change most."""
    before, after = old.tensor, new.tensor
    if before is None or after is None or old.shape != new.shape or not old.numel:
        return []
    if not is_plain(before) or before.is_complex():
        return []
    before, after = before.cpu().double(), after.cpu().double()
    moved = (after - before).abs().nan_to_num(torch.inf).flatten()
    places = range(old.numel) if old.numel <= _MOST_NUMBERS else moved.topk(_MOST_NUMBERS).indices
    changes = []
    for place in places:
        index = tuple(map(int, numpy.unravel_index(int(place), before.shape)))
        numbers = to_real(float(before[index])), to_real(float(after[index]))
        changes.append(OutputChange(f"{name}{list(index) or ''}", *numbers))
    return changes
