"""Runs a patched function of torch as one event."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from tracelab.capture.forward.recorder import Recorder, listening
from tracelab.capture.training.events import Label
from tracelab.compat import torch_internals as internals
from tracelab.records import EventRecord

T = TypeVar("T")
Complete = Callable[[Recorder, EventRecord, Any], None]


def run_as_event(
    kind: str,
    name: str,
    body: Callable[[], T],
    complete: Complete | None = None,
    label: Label | None = None,
) -> T:
    """Call `body`. Then `complete` gets its result, or None if it raised, to add facts."""
    __tracebackhide__ = True
    recorder, event, result = listening(), None, None
    if recorder is not None:
        with recorder.writer:
            frame = sys._getframe()
            event = recorder.events.begin(kind, name, frame, recorder.stack_at(frame))
            del frame  # A frame that holds itself would outlive this call.
    if recorder is None or event is None:
        return body()
    event.label = label
    try:
        result = body()
        return result
    finally:
        with recorder.writer, internals.no_torch_function():
            recorder.writer.run_deferred()
            if recorder.events.open is event and not recorder.writer.run.truncated:
                if complete:
                    complete(recorder, event.record, result)
                recorder.events.end()
        del event
