"""Hears of the writes that Python code makes inside a backward pass, where no op is recorded.

A hook may update a weight through `.data` or with a fused optimizer. Neither bumps its version.
"""

from __future__ import annotations

from typing import Any

from tracelab.capture.forward.recorder import running_recorder
from tracelab.capture.patching import hub
from tracelab.capture.patching.undo import Undo
from tracelab.capture.values.exposure import EXPOSING_CALLS
from tracelab.capture.values.tracker import Tracker
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import OwnMode
from tracelab.ops import describe
from tracelab.ops.functions import written_by
from tracelab.records import Args, Kwargs


class _HookWrites(OwnMode):
    """Tells the tracker of memory that a call may change, before it does. It records nothing."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        info, kwargs = describe(func), kwargs or {}
        if (is_exposing := func in EXPOSING_CALLS) or info.written or kwargs:
            with self._tracker.writer, internals.no_torch_function():
                for tensor in args[:1] if is_exposing else written_by(info, args, kwargs):
                    self._tracker.note_pointer(tensor)
        return func(*args, **kwargs)


def _run_pass(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Autograd hands the modes that are on here to each thread that runs a hook."""
    __tracebackhide__ = True
    recorder = running_recorder()
    if recorder is None or recorder.is_background:
        return original(*args, **kwargs)
    mode = _HookWrites(recorder.tracker)
    with Undo() as undo:
        undo.push(internals.remove_mode, mode)
        internals.push_mode(mode)
        return original(*args, **kwargs)


PATCHES = hub.ENGINE.to(_run_pass)
