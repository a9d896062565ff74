"""What an output shows of a trace, a diff or a watch, whichever notebook it is in."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

from tracelab.checks.experiments.runner import can_diagnose, diagnose
from tracelab.checks.runner import findings_of
from tracelab.differ.outcome import Counterparts, Outcome
from tracelab.display import static_form
from tracelab.display.answers.diff import DiffAnswers
from tracelab.display.answers.trace import Answers, Reply
from tracelab.display.answers.what_if import TraceLookup, WhatIf
from tracelab.display.static import blamed_ops, static_picture
from tracelab.display.text import diff as diff_text
from tracelab.display.text import trace as trace_text
from tracelab.display.text import watch as watch_text
from tracelab.facts.loop.history import History
from tracelab.records import Run
from tracelab.storage import codec
from tracelab.storage import history as history_format
from tracelab.storage.schema import protocol
from tracelab.storage.schema.protocol import Question
from tracelab.storage.schema.view import TraceDocument
from tracelab.storage.view.documents import SUMMARY_NODES
from tracelab.storage.view.tables import TableBuilder
from tracelab.tensors.seals import reading_once

_MOST_WATCH_NUMBERS = 20_000
_PREVIEW_ABOVE = 2**25  # Bytes of results. The statistics of fewer delay no picture noticeably.


class OutputForms(NamedTuple):
    """One state of an output, in each of its forms."""

    payload: str  # The packed document that the explorer draws.
    report: str  # All of it as plain text.
    static: str  # HTML with no script.


class View(ABC):
    """The kernel's side of one output. It is not thread-safe: its widget takes care of that."""

    @abstractmethod
    def content(self) -> OutputForms:
        """What to show now. It is asked again after a change."""

    def preview(self) -> OutputForms | None:
        """The first picture alone, to show while `content` is made. None if that is quick."""
        return None

    @abstractmethod
    def answer(self, question: Question) -> Reply:
        """Reply to a request from the explorer, or raise an error that the explorer shows."""

    def must_wait_for_cell(self, question: Question) -> bool:
        """Whether the answer reads tensors or records that a running cell could be changing."""
        return True

    def on_change(self, observer: Callable[[], None]) -> None:  # noqa: B027
        """Have `observer` called when the view changes. That may be from inside autograd."""


class TraceView(View):
    """Shows one run, and makes the reruns and experiments that the explorer asks for.

    It does not hold the Trace, so an old output keeps neither the model nor autograd's graph alive.
    """

    def __init__(self, run: Run, traces: TraceLookup) -> None:
        session = traces.session_of(run)
        self._listener = session and session.listener  # None if no later pass can change the run.
        self._answers = Answers(run, partial(traces.trace_of, run))
        self._can_rerun = session is not None
        self._what_if = WhatIf(run, traces)
        self._observers: list[Callable[[], None]] = []
        self._draw = lru_cache(1)(partial(static_picture, self._answers.index.tree))

    def preview(self) -> OutputForms | None:
        index = self._answers.index
        is_large = index.costs.between(index.tree.root.ops).bytes > _PREVIEW_ABOVE
        return self.content(most_nodes=0) if is_large else None

    @reading_once()
    def content(self, most_nodes: int = SUMMARY_NODES) -> OutputForms:
        run, payload = self._answers.run, self._answers.summary(most_nodes, self._add_offers)
        picture = self._draw(blamed_ops(run))
        report = picture.explain(trace_text.report(run, self._answers.index.tree).text)
        return OutputForms(payload, report, static_form.of_trace(run, picture.svg, report))

    def answer(self, question: Question) -> Reply:
        if question.step is not None:
            return self._what_if.answers_for(question.step).answer(question.request)
        if not isinstance(question.request, protocol.DiagnoseRequest):
            return self._what_if.answer(question.request) or self._answers.answer(question.request)
        run = self._answers.run
        before = set(findings_of(run))
        diagnose(run)
        for observer in self._observers:
            observer()
        return Reply(protocol.DiagnoseReply(len(set(findings_of(run)) - before)))

    def on_change(self, observer: Callable[[], None]) -> None:
        self._observers.append(observer)
        if self._listener:
            self._listener.observers.append(observer)

    def _add_offers(self, builder: TableBuilder, document: TraceDocument) -> None:
        document.can_diagnose, document.can_rerun = can_diagnose(builder.run), self._can_rerun


class DiffView(View):
    """The comparisons of two runs, laid over the graph of the first."""

    def __init__(self, a: Run, b: Run, get_trace: Callable[[], object], outcome: Outcome) -> None:
        self._answers = DiffAnswers(a, b, get_trace, outcome)
        op = outcome.parting and Counterparts(a, b, outcome).of(outcome.parting)[0]
        picture = static_picture(self._answers.index.tree, [op.index] if op else [])
        self._report = picture.explain(diff_text.report(a, b, outcome))
        self._static = static_form.of_diff(a, b, outcome, picture.svg, self._report)

    def content(self) -> OutputForms:
        return OutputForms(self._answers.summary(), self._report, self._static)

    def answer(self, question: Question) -> Reply:
        return self._answers.answer(question.request)


class WatchView(View):
    """A training run's history. Each question names the step that it is about."""

    def __init__(self, history: History, get_trace: Callable[[Run], object]) -> None:
        self._history = history
        self._get_trace = get_trace
        self._opened: dict[Run, Answers] = {}  # At most one step.
        self._payloads: dict[Run, str] = {}  # Of the steps that a saved notebook can open.

    def content(self) -> OutputForms:
        history = self._history
        stride = len(history.steps) * len(history.series) * 6 // _MOST_WATCH_NUMBERS + 1
        document = history_format.document_of(history, stride)
        warnings = (each for each in history.findings if each.record.severity == "warning")
        step = next((each.traced_step for each in warnings if each.record.kind == "spike"), None)
        runs = filter(None, [history.failure, spike := history.run_at(step)])
        self._payloads = {r: self._payloads.get(r) or self._answers(r).summary() for r in runs}
        document.failure_payload = history.failure and self._payloads[history.failure]
        if spike and step is not None:
            document.graphs[step] = self._payloads[spike]
        report = watch_text.report(history)
        return OutputForms(codec.pack(document), report, static_form.of_watch(history, report))

    def answer(self, question: Question) -> Reply:
        if (run := self._history.run_at(question.step)) is None:
            raise ValueError(f"The watch has no trace of step {question.step}.")
        if isinstance(question.request, protocol.GraphRequest):
            return Reply(protocol.GraphReply(self._answers(run).summary()))
        return self._answers(run).answer(question.request)

    def must_wait_for_cell(self, question: Question) -> bool:
        # A sampled step is finished and keeps no tensors, so it opens while the training goes on.
        history = self._history
        is_failure = history.failure is not None and question.step == history.failure_step
        return is_failure or question.step in history.spike_runs()

    def _answers(self, run: Run) -> Answers:
        if run not in self._opened:
            self._opened = {run: Answers(run, partial(self._get_trace, run))}
        return self._opened[run]


def throttled(redraw: Callable[[bool], object]) -> Callable[[bool], None]:
    """Wrap `redraw(is_important)` so that unimportant redraws take at most 1% of the time."""
    next_draw = 0.0

    def changed(is_important: bool) -> None:
        nonlocal next_draw
        now = time.monotonic()
        if is_important or now >= next_draw:
            redraw(is_important)
            next_draw = now + max(0.5, 100 * (time.monotonic() - now))

    return changed
