"""Numbers the steps of a loop while it runs.

As in a trace, a new step has begun when the same weights are updated again. A step that the loop
skips has no update. It shows because the call that opens a step comes round once too often.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

Weights = frozenset[int]  # The `id` of each watched parameter that one update holds.


class Call(NamedTuple):
    """A call of a model with gradients enabled."""

    site: Hashable  # The same at each turn of the loop: the module, its mode and the stack.
    serial: int  # It counts the calls.


@dataclass(slots=True)
class Step:
    calls: Counter[Hashable] = field(default_factory=Counter)  # By site, up to the first update.
    opening: Hashable = None  # The site of the first call that fed its newest backward pass.
    passes: int = 0
    updates: set[Weights] = field(default_factory=set)


class _Skip(NamedTuple):
    """The counter took a step for skipped. The next backward pass shows whether that was right."""

    number: int
    next_serial: int
    had_passes: bool


class StepCounter:
    """`number` is that of the running step. The owner calls `end_step` where a method says so."""

    def __init__(self) -> None:
        self.number = 0
        self.step = Step()
        self.before = Step()  # The last step that had an update.
        self._most_calls: dict[Hashable, float] = {}  # In one step, by site.
        self._skip: _Skip | None = None
        self._skipped_at: Hashable = None
        self._is_steady = False  # The last two steps had the same updates.
        self._has_late_updates = False

    def begins_step(
        self, call: Call, has_gradients: Callable[[], bool], has_failed: Callable[[], bool]
    ) -> bool:
        """Whether the running step has ended before this call."""
        step, site = self.step, call.site
        if not step.calls[site] or step.updates:
            return step.calls[site] > 0
        if self.before.updates:
            is_skipped = site == self.before.opening and step.calls[site] >= self._most_calls[site]
        else:
            is_skipped = not has_gradients() if site == step.opening else has_failed()
        if is_skipped:
            self._skipped_at = site
            self._skip = self._skip or _Skip(self.number, call.serial, step.passes > 0)
        return is_skipped

    def add_call(self, call: Call) -> None:
        if not self.step.updates:
            self.step.calls[call.site] += 1

    def add_pass(self, fed_by: Sequence[Call], has_gradients: Callable[[], bool]) -> None:
        """A backward pass is about to start from a loss that these calls made, oldest first."""
        step, skip, self._skip = self.step, self._skip, None
        is_joined = skip and fed_by and fed_by[0].serial < skip.next_serial
        if skip and (is_joined or (skip.had_passes and has_gradients())):
            # Nothing was skipped: the step is longer than those before, as a longer sequence is.
            self.number = skip.number
            self._most_calls[self._skipped_at] = math.inf
        sites = [call.site for call in fed_by if call.site in step.calls]
        if sites and not step.updates:
            step.opening = sites[0]
            turns, rest = divmod(step.calls[sites[0]], sites.count(sites[0]))
            if turns and not (rest or self.before.updates or step.passes):
                # With no whole step to compare with, the first ones show as skipped only now.
                self.number += turns - 1
                step.calls[sites[0]] //= turns
        step.passes += 1

    def add_update(self, weights: Weights) -> bool:
        """False if the update belongs to the step before, as a generator's after its critic's."""
        step, before = self.step, self.before
        is_third = self.number == 1 and len(before.updates) > 1 and weights not in before.updates
        is_other = is_third or all(map(weights.isdisjoint, before.updates))
        if before.updates and not step.updates and is_other:
            before.updates.add(weights)
            self.step, self._has_late_updates = Step(), True
            return False
        if not before.updates and self._skipped_at not in (None, step.opening):
            self.number = 0  # An inner loop made and cleared those gradients, as an attack does.
        self._skipped_at = self._skipped_at if before.updates else None
        step.updates.add(weights)
        return True

    def is_complete(self, trainable: Weights) -> bool:
        """Whether no further update is to be expected in the running step."""
        updates = self.step.updates
        if self._is_steady and not self._has_late_updates and updates == self.before.updates:
            return True
        return bool(updates) and trainable <= frozenset().union(*updates)

    def end_step(self) -> None:
        step, self.step = self.step, Step()
        self.number += 1
        if step.updates:
            self._is_steady, self.before, self._skip = (
                step.updates == self.before.updates,
                step,
                None,
            )
            most = self._most_calls.get(step.opening, 0)
            self._most_calls[step.opening] = max(most, step.calls[step.opening])
