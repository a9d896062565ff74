"""Keeps what a watch learns: its history, its findings, its spikes and its failing step."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from tracelab.capture.integrations.distributed import has_other_ranks
from tracelab.capture.session import Session
from tracelab.capture.tracebacks import failure_in
from tracelab.checks.trends.findings import WatchFindings
from tracelab.compat.dynamo_log import CompileEvent
from tracelab.facts.loop.history import History
from tracelab.facts.loop.training import Training
from tracelab.records import FindingRecord, ModelState, Sample
from tracelab.tensors.store import keep_only_statistics
from tracelab.watcher.failure import FailedStep
from tracelab.watcher.spikes import SpikeKeeper


class WatchLog:
    """Puts what a Monitor learns into the history, has it judged, and tells the display."""

    def __init__(
        self, history: History, make_trace: Callable[[Session, BaseException | None], Any]
    ) -> None:
        self.history, self._make_trace = history, make_trace
        self.failure: Any = None  # What `make_trace` gave for the failing step.
        self.observers: list[Callable[[bool], None]] = []  # One for each output.
        self._failed: tuple[FailedStep | None, BaseException | None] = None, None
        self._findings = WatchFindings(history)
        self.spikes = SpikeKeeper()
        self.training, self._state = Training(), ModelState()

    def sampled(self, sample: Sample, state: ModelState) -> None:
        # A spike says nothing of the usual step. Step 0 has none, so the checks always get one.
        if not self.spikes.has(sample.numbers.step):
            self._findings.add_sample(sample)
        keep_only_statistics([*sample.run.values, *sample.run.gradients.values])
        self.history.add_sample(sample)
        self.renew(state)

    def passed(
        self,
        step: int,
        site: Hashable,
        loss: float | None,
        norm: float | None,
        play: Callable[[], FailedStep],
    ) -> None:
        """A backward pass has ended well. `play` makes its trace, in case it is a spike."""
        if self.spikes.add(step, site, loss, norm, play):
            self.renew(self._state)

    def rewound(self, step: int) -> None:
        """What was said of this step and of later ones does not hold."""
        self.history.forget_from(step)
        self._findings.forget_from(step)

    def move_failure(self, step: int) -> None:
        """The failing step has turned out to have this number."""
        self._findings.move_failure(self.history.failure_step, step)
        self.history.failure_step = step

    def failed(self, step: int, traced: FailedStep | None, error: BaseException | None) -> None:
        """Something was not finite, or `error` ended the run."""
        if traced and traced.is_waiting and error is not None and not has_other_ranks():
            traced.run_code()  # The run has ended.
        if self.history.failure_step is None:
            self.history.failure_step, self._failed = step, (traced, error)
            self._keep_trace()
        raised = None if error is None else failure_in(error)
        session = traced.session if traced else None
        self._findings.add_failure(
            step, session and session.run, raised, traced.why if traced else ""
        )
        self.renew(self._state)

    def run_failed_code(self) -> None:
        """Make the trace of the failing step, if that has had to wait."""
        (traced, error), step = self._failed, self.history.failure_step
        if traced and traced.is_waiting and step is not None:
            traced.run_code()
            self._keep_trace()
            if error is None:
                self.failed(step, traced, None)

    def _keep_trace(self) -> None:
        traced, error = self._failed
        if session := traced and traced.session:
            self.history.failure, self.failure = session.run, self._make_trace(session, error)
        if traced and not traced.is_waiting:
            self._failed = None, None

    def compiled(self, step: int, events: list[CompileEvent]) -> None:
        self._findings.add_compilations(step, events)
        self.renew(self._state)

    def noted(self, step: int, note: FindingRecord) -> None:
        self._findings.add_note(step, note)
        self.renew(self._state)

    def renew(self, state: ModelState, is_important: bool = False) -> None:
        """A new error or warning shows at once."""
        before = self._alarms()
        self._state = state
        self.history.spikes, of_spikes = self.spikes.results(self.history.failure_step)
        self._findings.renew(self.training, state, of_spikes)
        self.history.thin_graphs()
        for observer in self.observers:
            observer(is_important or not self._alarms() <= before)

    def _alarms(self) -> set[str]:
        return {f.record.kind for f in self.history.findings if f.record.severity != "note"}
