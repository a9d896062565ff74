"""One watch's side of a loop: its steps, its numbers and its samples."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import torch
from torch import nn

from tracelab.capture.training.updates import learning_rates
from tracelab.records import STEPS_TO_CLEAR, FindingRecord, Progress, Sample, StepNumbers
from tracelab.watcher.counter import Call, StepCounter, Weights
from tracelab.watcher.failure import FailedStep
from tracelab.watcher.memory import Survivors, memory_in_use
from tracelab.watcher.sampler import Recording
from tracelab.watcher.weights import WatchedWeights

_MEMORY_EVERY = 8


class Audience(Protocol):
    """Whoever keeps what a Follower learns."""

    def is_due(self, step: int) -> bool:
        """Whether this step should be sampled."""

    def step_ended(self, numbers: StepNumbers) -> None: ...

    def sampled(self, sample: Sample, progress: Progress) -> None: ...

    def rewound(self, step: int) -> None:
        """This step is still running. What was said of it and of later ones does not hold."""

    def failed(self, step: int, traced: FailedStep | None, error: BaseException | None) -> None:
        """Something was not finite, or `error` ended the run."""

    def noted(self, step: int, note: FindingRecord) -> None: ...


class Follower:
    """The `Loop` tells it what happens. When `has_ended` is set, the loop calls `end_step`."""

    def __init__(self, models: Mapping[str, nn.Module], audience: Audience) -> None:
        self.audience = audience
        self.weights = WatchedWeights(models)
        self.counter = StepCounter()
        self.survivors = Survivors()
        self.has_ended = False
        self.failed_at: int | None = None
        self.is_sampling = audience.is_due(0)
        self.recording: Recording | None = None  # Of the running step.
        self._progress = Progress()
        self._optimizers: dict[Weights, weakref.WeakSet[torch.optim.Optimizer]] = {}
        self._loss: float | None = None  # Behind the newest update, as `Step.loss` is.
        self._is_loss_used = True
        self._rate: float | None = None
        self._has_optimizer = self._follows_update = False
        self._has_stale_gradients = False  # Those of the last update. Only early steps look.

    @property
    def has_failed(self) -> bool:
        return self.failed_at is not None

    def before_call(self, call: Call, has_failed: Callable[[], bool]) -> None:
        self.look_for_update_by_hand()
        if not self.has_ended:
            self.has_ended = self.counter.begins_step(call, self.weights.have_gradients, has_failed)

    def before_pass(self, fed_by: Sequence[Call], is_repeat: bool) -> None:
        """`is_repeat`: an optimizer has called its closure again."""
        if not (self._is_loss_used or is_repeat or self.weights.have_gradients()):
            self._is_loss_used = True  # The earlier passes have left nothing for the update.
        counter, number = self.counter, self.counter.number
        self._has_stale_gradients = self._has_stale_gradients and self.weights.have_gradients(
            counter.before.updates
        )
        counter.add_pass(fed_by, self.weights.have_gradients)
        self._follow_renumbering(number)
        if self.is_sampling and counter.step.passes == 1:
            self.weights.read()
            self.weights.note_before_step()

    def after_pass(self, loss: float | None, is_repeat: bool) -> None:
        self._progress.passes += bool(self.counter.step.calls or self.weights.gradients())
        if self._is_loss_used:
            self._loss, self._is_loss_used = loss, False
        elif not is_repeat:
            self._loss = None if loss is None or self._loss is None else self._loss + loss
        if self.is_sampling:
            self.weights.note_gradients()
        if not self._has_optimizer:
            self.weights.set_sentinels()

    def after_grad(self, loss: float | None) -> None:
        """The loop has taken the weights' gradients from `autograd.grad`."""
        if not self.counter.step.passes:
            self._loss = loss
            if self.is_sampling:
                self.weights.note_before_step()
        if not self._has_optimizer:
            self.weights.set_sentinels()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        weights = self.weights.held_by(optimizer)
        if not self._has_optimizer and (not weights or self.counter.number == 0):
            self.weights.read()  # A trainer may have made or replaced the parameters.
            weights = self.weights.held_by(optimizer)
        if weights:
            if not self._has_optimizer and self.counter.number == 0:
                self.counter.step.updates.clear()  # That was a move on the way, as SAM makes.
                self._progress.updates = 0
            self._has_optimizer = True
            self.weights.drop_sentinels()
            self.has_ended |= weights in self.counter.step.updates
            if self.is_sampling and not self.counter.step.passes and not self.has_ended:
                self.weights.note_before_step()

    def after_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """False if it came after its step had been ended."""
        self._is_loss_used = True
        if not (weights := self.weights.held_by(optimizer)):
            return True
        progress, known = self._progress, self._optimizers.get(weights)
        is_new = known is not None and optimizer not in known and bool(optimizer.state)
        progress.new_optimizers_in_a_row = progress.new_optimizers_in_a_row + 1 if is_new else 0
        self._optimizers.setdefault(weights, weakref.WeakSet()).add(optimizer)
        self._count_stale_update()
        progress.has_several_optimizers = len(self._optimizers) > 1
        self._rate = max(learning_rates(optimizer), default=None)
        return self._add_update(weights)

    def look_for_update_by_hand(self) -> None:
        if self.weights.have_sentinels_moved():
            self._is_loss_used = True
            counter = self.counter
            counter.number += bool(counter.step.updates)
            self._count_stale_update()
            self._add_update(self.weights.trainable)
            # An optimizer may yet follow. So the first step ends when its call comes round again.
            self.has_ended &= bool(counter.number or not counter.step.calls)

    def offer(self, recording: Recording) -> None:
        """Another watch may cut a step into several recordings. The last with a pass is kept."""
        if self.is_sampling and (self.recording is None or recording.session.run.losses):
            recording.session.run.follows_update = self._follows_update
            self.recording = recording
        self._follows_update = False

    def end_step(self) -> None:
        counter, step = self.counter, self.counter.step
        self._progress.steps = counter.number + 1
        if step.passes and not step.updates:
            if not self._progress.wasted_steps:
                self._progress.first_wasted_step = counter.number
            self._progress.wasted_steps += 1
        is_read = counter.number % _MEMORY_EVERY == 0
        memory = memory_in_use(self.weights.devices) if is_read else None
        numbers = StepNumbers(counter.number, self._loss, self._rate, memory)
        self.audience.step_ended(numbers)
        if self.recording:
            self.audience.sampled(self._sample(self.recording, numbers), self.progress())
        self._follows_update = bool(step.updates)
        self._has_stale_gradients = len(step.updates) == 1 and counter.number < STEPS_TO_CLEAR
        counter.end_step()
        self.has_ended, self.recording, self._loss, self._is_loss_used = False, None, None, True
        self.is_sampling = self.audience.is_due(counter.number)

    @property
    def is_worth_a_step(self) -> bool:
        """At the watch's end. A last call without a backward pass is most likely validation."""
        counter, step = self.counter, self.counter.step
        if step.updates or (self._progress.passes and not self._is_loss_used):
            return True
        if step.passes and self._progress.passes and not self._progress.updates:
            return True
        return bool(step.calls) and counter.number in (0, self.failed_at)

    def note_unused_loss(self, loss: float | None) -> None:
        """The running step ends with a loss that no backward pass has started from."""
        if not self.counter.step.passes:
            self._loss = loss

    def progress(self) -> Progress:
        self._progress.unchanged = self.weights.unchanged()
        self._progress.kept_graphs = self.survivors.kept_graphs()
        return self._progress

    def _count_stale_update(self) -> None:
        self._progress.stale_updates += self._has_stale_gradients and self.counter.step.passes > 0
        self._has_stale_gradients = False

    def _add_update(self, weights: Weights) -> bool:
        counter, number = self.counter, self.counter.number
        self._progress.updates += 1
        is_in_time = counter.add_update(weights)
        self._follow_renumbering(number)
        self.has_ended = counter.is_complete(self.weights.trainable)
        if not is_in_time:
            self._loss, self.recording = None, None
        return is_in_time

    def _follow_renumbering(self, before: int) -> None:
        if self.counter.number < before:
            self._progress.wasted_steps = 0
            self.audience.rewound(self.counter.number)
            self.is_sampling = False  # Its start is not recorded. The next step stands in.

    def _sample(self, recording: Recording, numbers: StepNumbers) -> Sample:
        run = recording.session.run
        run.title = f"step {numbers.step}"
        # What a part of a step lacks must not count against the code.
        run.truncated |= not any(event.update for event in run.events) and len(run.steps) < 2
        known = self.weights.paths
        paths = {record: known[key] for key, record in recording.records.items() if key in known}
        changes = self.weights.changes_in_step()
        return Sample(
            numbers,
            run,
            paths,
            changes.by_module,
            changes.of_matrices,
            recording.silent_units,
            recording.carried,
            recording.has_compiled_code,
            recording.is_late,
        )
