"""The one place where a running trace gains records, and where recording is paused or stopped."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from types import TracebackType
from typing import Any

import torch

from tracelab.capture.log import Log
from tracelab.config import settings
from tracelab.errors import fault_note
from tracelab.records import (
    CallRecord,
    EventRecord,
    Failure,
    FindingRecord,
    Gradients,
    ModuleRecord,
    OpRecord,
    PassRecord,
    Run,
    SourceRange,
    Stack,
    ValueRecord,
    source_of,
)
from tracelab.tensors.store import give_up_failed_devices

STILL_RUNNING = 2**62  # The `end` of a call that has not returned. It is later than any op.
_OF_LATER_PASSES = {"gradients", "failures", "notes", "failed_devices", "truncated"}
_OF_LATER_PASSES |= {"labels", "vocabulary"}  # Words can be given once the code has run.


class Suspension:
    """While `depth` is above 0, torch calls on the recorded thread pass through unrecorded.

    Use it as `with suspension:`. It nests. `begin` and `end` serve where no one block fits.
    """

    __slots__ = ("depth",)

    def __init__(self) -> None:
        self.depth = 0

    def begin(self) -> None:
        self.depth += 1

    def end(self, *_: object) -> None:
        self.depth -= 1

    __enter__, __exit__ = begin, end


class Writer:
    """Builds a Run, and numbers its records. Nothing else changes a Run.

    It also keeps tracelab's own faults from the user. Bookkeeping runs in `with writer:`, and an
    exception there ends the recording with a note, while the user's code runs on.
    """

    def __init__(self, empty: Run) -> None:
        """`empty` has the title and the like. `run` is a copy of it that gains the records."""
        self.log = Log()
        # Records are appended to these. The run reads the same lists until it is frozen.
        self.calls: list[CallRecord] = []
        self.events: list[EventRecord] = []
        self.modules: list[ModuleRecord] = []
        self.inputs: list[ValueRecord] = []
        self.losses: list[ValueRecord] = []
        self.checkpoints: list[range] = []
        self.graphless_checkpoints: list[range] = []
        self.run = replace(empty)
        self._is_frozen = False
        lists = {name: item for name, item in vars(self).items() if isinstance(item, list)}
        self.set(ops=self.log.ops, values=self.log.values, **lists)
        self.suspension = Suspension()
        self.max_ops = settings.max_ops
        # Work on the newest op that must wait until torch has finished with its results.
        self.deferred: Callable[[], None] | None = None

    def set(self, **fields: Any) -> None:
        assert not self._is_frozen or fields.keys() <= _OF_LATER_PASSES
        vars(self.run).update(fields, revision=self.run.revision + 1)

    def freeze(self) -> None:
        self.set()
        self.run.freeze()
        self._is_frozen = True

    def add_op(
        self, name: str, call: CallRecord | None, stack: Stack, inputs: list[ValueRecord]
    ) -> OpRecord:
        ops = self.log.ops.items
        op = OpRecord(len(ops), name, call and call.index, stack, inputs, [])
        ops.append(op)
        return op

    def drop_newest_op(self) -> None:
        """Take back a call that turned out to make and change no tensor."""
        self.log.ops.items.pop()

    def add_value(
        self,
        shape: tuple[int | None, ...],
        dtype: Any,
        device: Any,
        requires_grad: bool,
        producer: int | None,
        storage: int = -1,
    ) -> ValueRecord:
        values = self.log.values.items
        value = ValueRecord(len(values), shape, dtype, device, requires_grad, producer, storage)
        values.append(value)
        return value

    def add_call(
        self, module: ModuleRecord, parent: CallRecord | None, stack: Stack, training: bool
    ) -> CallRecord:
        calls, start = self.calls, len(self.run.ops)
        around = parent and parent.index
        call = CallRecord(len(calls), module, around, stack, start, STILL_RUNNING, training)
        calls.append(call)
        return call

    def add_event(self, kind: str, name: str, call: CallRecord | None, stack: Stack) -> EventRecord:
        at, around = len(self.run.ops), call and call.index
        event = EventRecord(len(self.events), kind, name, around, stack, at, at, len(self.calls))
        self.events.append(event)
        return event

    def drop_newest_event(self) -> None:
        self.events.pop()

    def merge_newest_events(self) -> None:
        """Extend the newest event back over the one before it, which is removed."""
        before, newest = self.run.events[-2:]
        newest.index, newest.start = before.index, before.start
        if newest.seconds is not None:
            newest.seconds += before.seconds or 0.0
        self.events[-2:] = [newest]

    def insert_events(self, inferred: list[EventRecord]) -> None:
        """Add events that were inferred after the recording. Each must hold an op."""
        run, old = self.run, list(self.run.events)
        self.events[:] = sorted([*old, *inferred], key=lambda event: event.start)
        for index, event in enumerate(run.events):
            event.index = index
        for each in run.gradients.passes:
            each.event = None if each.event is None else old[each.event].index

    def note_unseen_update(self) -> None:
        self.set(has_unseen_updates=True)
        self.note(
            "unseen", "An optimizer steps inside the backward pass, where updates are not recorded."
        )

    def add_pass(self, new: PassRecord, replaced: list[PassRecord]) -> None:
        run = self.run
        if replaced:
            kept = [old for old in run.gradients.passes if old not in replaced]
            self.set(gradients=Gradients())
            for old in kept:
                run.gradients.add(old, run.calls)
        run.gradients.add(new, run.calls)
        self.forget_backward_failures()

    def add_failure(self, failure: Failure) -> None:
        self.set(failures=(*self.run.failures, failure))

    def fail_pass(self, failure: Failure) -> None:
        """Only the newest backward pass can have a failure."""
        self.forget_backward_failures()
        self.add_failure(failure)

    def forget_backward_failures(self) -> None:
        self.set(failures=tuple(f for f in self.run.failures if f.during == "forward"))

    def note(
        self, kind: str, message: str, fix: str = "", source: SourceRange | None = None
    ) -> None:
        self.add_note(FindingRecord(kind, "note", message, fix, source=source))

    def add_note(self, note: FindingRecord) -> None:
        """Say something that the ops do not show. The same note is kept once."""
        if note not in self.run.notes[-100:]:
            self.set(notes=(*self.run.notes, note))

    def run_deferred(self) -> None:
        deferred, self.deferred = self.deferred, None
        if deferred:
            deferred()

    def stop(self, message: str = "", fix: str = "", source: SourceRange | None = None) -> None:
        """Record nothing more. A message becomes a note."""
        self.suspension.begin()  # Nothing ends this suspension.
        self.set(truncated=True)
        if message:
            self.note("truncated", message, fix, source)

    def stop_at_limit(self) -> None:
        ops = self.run.ops
        message = f"Recording stopped after {len(ops):,} ops, and the code ran on."
        fix = "Raise tracelab.settings.max_ops, or trace less."
        self.stop(message, fix, source_of(ops[-1].stack) if ops else None)

    def stop_at_fault(self, error: Exception) -> None:
        self.stop()
        consequence = f"Recording stopped after {len(self.run.ops):,} ops, and your code ran on."
        self.note_fault(error, consequence)

    def note_fault(self, error: Exception, consequence: str) -> None:
        """tracelab's own work has failed. The cause may be a device that is full or has failed."""
        if isinstance(error, torch.OutOfMemoryError):
            fix = "Trace with backward=False (%trace --no-backward), or with keep='shapes'."
            self.note(
                "truncated", f"The device had no room for tracelab's own work. {consequence}", fix
            )
        elif not (isinstance(error, RuntimeError) and self.note_failed_devices()):
            self.add_note(fault_note(error, consequence))

    def note_failed_devices(self) -> bool:
        """An asynchronous error shows at the next use of the device, which may be tracelab's."""
        self.set(failed_devices=tuple(map(str, give_up_failed_devices())))
        return bool(self.run.failed_devices)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.stop_at_fault(error)
        return isinstance(error, Exception)
