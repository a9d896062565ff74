"""One watch's side of a loop: its steps, its numbers and its samples."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from tracelab.capture.training.updates import learning_rates
from tracelab.facts.loop.counter import ModelCall
from tracelab.facts.loop.steps import StepLoss, steps_of
from tracelab.records import ModelState, ModuleRecord, Sample, StepNumbers
from tracelab.watcher.entries import TapeEntry
from tracelab.watcher.fingerprints import Fingerprint, settings_of
from tracelab.watcher.log import WatchLog
from tracelab.watcher.memory import RetainedResults, memory_in_use
from tracelab.watcher.weights import WatchedWeights, WeightIds

_MEMORY_EVERY = 8
# To see that gradients are zero takes a scan of them all, so after these steps only samples look.
_STEPS_WITH_SCAN = 3
_MOST_OPTIMIZERS = 4


class Monitor:
    """Feeds one watch's `Training` with what the `Loop` hears.

    When `has_ended` is set, the loop calls `end_step` as soon as it can.
    """

    def __init__(self, models: Mapping[str, nn.Module], log: WatchLog) -> None:
        self.log, self.training, self.counter = log, log.training, log.training.counter
        self.weights = WatchedWeights(models)
        self.retained = RetainedResults()
        self.has_ended = False
        self.failed_at: int | None = None
        self.is_sampling = log.history.is_due(0)
        self._sample: Sample | None = None  # That of the running step.
        # The watched weights of each optimizer that has stepped.
        self._groups = weakref.WeakKeyDictionary[torch.optim.Optimizer, WeightIds]()
        self._loss = StepLoss()
        self._update_loss: float | None = None  # The loss behind the newest update.
        self._rate: float | None = None
        self._norm: float | None = None  # That of the gradients after the newest pass.
        self._update_norm: float | None = None
        self._fingerprint = Fingerprint()
        self._ended: StepNumbers | None = None  # The numbers of the step before.
        self._has_optimizer = self._follows_update = False

    @property
    def has_failed(self) -> bool:
        return self.failed_at is not None

    def before_call(self, call: ModelCall, has_failed: Callable[[], bool]) -> None:
        self.look_for_update_by_hand()
        if not self.has_ended:
            self.has_ended = self.counter.begins_step(call, self.weights.have_gradients, has_failed)

    def before_pass(self, fed_by: Sequence[ModelCall], is_in_closure: bool) -> None:
        """`is_in_closure`: the running update's closure has run a pass already."""
        counter, number = self.counter, self.counter.number
        have_gradients = self.weights.have_gradients
        if not (self._loss.is_spent or have_gradients()):
            self._loss.is_spent, self._loss.is_repeat = True, is_in_closure
        for group in self._followed():
            if not have_gradients(group):
                self.training.clear(group)
        counter.add_pass(fed_by, have_gradients)
        if counter.number < number:
            self._rewind(number, is_from_start=False)
        if self.is_sampling and counter.step.passes == 1:
            self.weights.read()
            self.weights.note_before_step()

    def after_pass(self, loss: float | None) -> None:
        if self.counter.step.calls or self.weights.gradients():
            self.training.fill(None, self._followed())
        self._loss.add(loss)
        if self.is_sampling:
            self.weights.note_gradients()
        if not self._has_optimizer:
            self.weights.set_sentinels()

    def note_data(self, behind: Sequence[TapeEntry]) -> None:
        """A pass is about to run through these entries."""
        self._fingerprint.add_data(behind)

    def note_norm(self, norm: float | None) -> None:
        """A pass has left gradients with this norm."""
        self._norm = norm
        self._fingerprint.read(self.weights, self.is_sampling)

    def after_grad(self, loss: float | None) -> None:
        """The loop has taken the weights' gradients from `autograd.grad`."""
        self.note_unused_loss(loss)
        if self.is_sampling and not self.counter.step.passes:
            self.weights.note_before_step()
        if not self._has_optimizer:
            self.weights.set_sentinels()

    def before_update(self, optimizer: torch.optim.Optimizer) -> None:
        counter, group = self.counter, self._group_of(optimizer)
        if not self._has_optimizer and (not group or counter.number == 0):
            self.weights.read()  # A trainer may have made or replaced the parameters.
            group = self._group_of(optimizer)
        if not group:
            return
        if not self._has_optimizer:
            self._has_optimizer = True
            self.weights.drop_sentinels()
            # The weights changed before the optimizer's step, as in SAM. That was no update.
            self.training.forget_updates()
        self._fingerprint.note_state(optimizer)
        self.has_ended |= bool(counter.step.updates) and not counter.joins(group)
        if not counter.step.passes and not self.has_ended:  # The gradients were set by hand.
            self._fingerprint.read(self.weights, self.is_sampling)
            if self.is_sampling:
                self.weights.note_before_step()

    def after_update(self, optimizer: torch.optim.Optimizer) -> bool:
        """Returns False if the update belongs to a step that was taken to have ended."""
        self._loss.is_spent, self._loss.is_repeat = True, False
        if not (group := self._group_of(optimizer)):
            return True
        has_new_state = optimizer not in self._groups and bool(optimizer.state)
        if optimizer not in self._groups and len(self.log.history.optimizers) < _MOST_OPTIMIZERS:
            self.log.history.optimizers.append(settings_of(optimizer))
        self._groups[optimizer] = group
        self._rate = max(rates := learning_rates(optimizer), default=None)
        self._fingerprint.add_update(rates)
        return self._add_update(group, has_new_state)

    def note_clipping(self, limit: float) -> None:
        self._fingerprint.clip = min(limit, self._fingerprint.clip)

    def look_for_update_by_hand(self) -> None:
        if moved := self.weights.moved_by_hand():
            self._loss.is_spent = True
            self._add_update(
                next((known for known in self.training.groups if known & moved), moved), False
            )
            # An optimizer may yet follow. So the first step ends when its call comes round again.
            self.has_ended &= bool(self.counter.number or not self.counter.step.calls)

    def offer(self, sample: Sample, records: Mapping[int, ModuleRecord]) -> None:
        """Another watch may cut a step into several samples. The last with a pass is kept."""
        if self.is_sampling and (self._sample is None or sample.run.losses):
            known = self.weights.paths
            run = replace(sample.run, follows_update=self._follows_update)
            paths = {record: known[key] for key, record in records.items() if key in known}
            self._sample = replace(sample, run=run, paths=paths)
        self._follows_update = False

    def end_step(self) -> None:
        counter = self.counter
        is_read = counter.number % _MEMORY_EVERY == 0
        memory = memory_in_use(self.weights.devices) if is_read else None
        loss = self._update_loss if counter.step.updates else self._loss.value
        norm = self._update_norm if counter.step.updates else self._norm
        numbers = StepNumbers(counter.number, loss, self._rate, memory, norm)
        self._ended = numbers = self._fingerprint.added_to(numbers)
        self.log.history.add_step(numbers)
        self._follows_update = bool(counter.step.updates)
        counter.end_step()
        if self._sample:
            self.log.sampled(self._completed(self._sample, numbers), self.model_state())
        if self._loss.is_spent or not self._follows_update:  # Or its passes began the next step.
            self._loss, self._norm, self._fingerprint = StepLoss(), None, Fingerprint()
        self.has_ended, self._sample = False, None
        self.is_sampling = self.log.history.is_due(counter.number)

    def end_loop(self) -> None:
        number = self.counter.number
        self.counter.end_loop()
        if self.counter.number < number:
            self._rewind(number, is_from_start=True)

    @property
    def is_worth_a_step(self) -> bool:
        """Whether what ran last counts as a step. A call with no pass is most likely validation."""
        training, counter, step = self.training, self.counter, self.counter.step
        if step.updates or (training.passes and not self._loss.is_spent):
            return True
        if step.passes and training.passes and not training.updates:
            return True
        return bool(step.calls) and counter.number in (0, self.failed_at)

    def note_unused_loss(self, loss: float | None) -> None:
        """The running step has a loss that no backward pass has started from."""
        if not self.counter.step.passes:
            self._loss.value = loss

    def model_state(self) -> ModelState:
        return ModelState(self.weights.unchanged(), self.retained.kept_graphs())

    def _group_of(self, optimizer: torch.optim.Optimizer) -> WeightIds:
        return self._groups.get(optimizer) or self.weights.held_by(optimizer)

    def _followed(self) -> Collection[Any]:
        """The groups whose gradients are followed. With several, a pass may reach only some."""
        groups = self.training.groups
        return groups if len(groups) == 1 and self.counter.number <= _STEPS_WITH_SCAN else ()

    def _add_update(self, group: Any, has_new_state: bool) -> bool:
        counter, number, training = self.counter, self.counter.number, self.training
        is_first, is_late = not training.updates, counter.joins(group) and not counter.step.updates
        is_new, self._update_loss = group not in training.groups, self._loss.value
        self._update_norm = self._norm
        training.update(None, group, {group}.intersection(self._followed()), has_new_state)
        if is_first:
            training.assume_read(group)
        if is_late:
            self.log.rewound(counter.number + 1)
            self.log.spikes.renumber(lambda step: min(step, counter.number))
            self.is_sampling, self._sample = False, None
        elif counter.number < number:
            self._rewind(number, is_from_start=not is_first)
        # The first round has none before it to compare with. It ends once all weights are updated.
        is_all = is_new and not self.weights.trainable.difference(*training.groups)
        self.has_ended = is_all or counter.is_complete
        return not is_late

    def _rewind(self, old: int, is_from_start: bool) -> None:
        """The running step had the number `old`, and has a lower one now.

        `is_from_start`: it began where it seemed to, and only earlier steps were merged.
        """
        number = self.counter.number
        self.log.rewound(number)

        def number_of(step: int) -> int:
            return step if step < number else number - (is_from_start and step < old)

        self.log.spikes.renumber(number_of)
        if self.failed_at is not None and self.failed_at >= number:
            self.failed_at = number_of(self.failed_at)
            self.log.move_failure(self.failed_at)
        if is_from_start and self._ended:
            self.log.history.add_step(self._ended._replace(step=number - 1))
        # If the start of this step is not recorded, the next step is sampled in its place.
        self.is_sampling &= is_from_start and self.log.history.is_due(number)

    def _completed(self, sample: Sample, numbers: StepNumbers) -> Sample:
        run = sample.run
        # If only a part of the step is recorded, checks must not blame the code for what it lacks.
        is_part = not any(event.update for event in run.events) and len(steps_of(run)) < 2
        run = replace(run, title=f"step {numbers.step}", truncated=run.truncated or is_part)
        ratios, median = self.weights.update_ratios()
        return replace(sample, numbers=numbers, run=run, update_ratios=ratios, matrix_change=median)
