"""`tracelab check`: records the first steps of a script that knows nothing of tracelab."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from tracelab.api.traces import Trace
from tracelab.api.tracing import Recording
from tracelab.capture import hub, patches
from tracelab.capture.patches import Level
from tracelab.capture.recorder import listening, running_recorder
from tracelab.capture.tracebacks import hide_own_frames
from tracelab.records import EventKind
from tracelab.scripts.as_main import Script

_MOST_PASSES = 100  # With an optimizer that never steps, the script would run to its end.


class FirstSteps:
    """Records a script from its first optimizer or model call, for a number of updates.

    It calls `finish` as the next step begins, so what follows an update is recorded too, or when
    the script has ended. `finish` calls `end`, and does not return.
    """

    def __init__(
        self, script: Script, updates: int, finish: Callable[[FirstSteps], NoReturn]
    ) -> None:
        self.script, self.updates, self._finish = script, updates, finish
        self.trace: Trace | None = None
        self.error: BaseException | None = None  # What ended the script, if not this object.
        self._recording: Recording | None = None
        self._has_optimizer = False
        self._process = os.getpid()  # A loader's workers are copies of it, and must go on.

    def run(self) -> None:
        patches.hold(
            self,
            *hub.NEW_OPTIMIZER.to(self._make_optimizer, Level.SCRIPT),
            *hub.LOAD.to(self._load, Level.SCRIPT),
            *hub.MODULE_CALL.to(self._call_first, Level.SCRIPT),
            *hub.TENSOR_BACKWARD.to(self._backward_first, Level.SCRIPT),
        )
        try:
            self.script.run()
        except BaseException as error:
            if os.getpid() != self._process:
                raise
            self.error = None if isinstance(error, SystemExit) and not error.code else error
        if os.getpid() == self._process:
            self._finish(self)

    def end(self) -> None:
        """Stop recording, and print the script's exception as Python would."""
        error = None if isinstance(self.error, SystemExit | KeyboardInterrupt) else self.error
        recording, self._recording = self._recording, None
        if recording:
            recording._end(None, error)
        patches.release(self)
        if error:
            hide_own_frames(error)
            traceback.print_exception(error)

    def _begin(self) -> bool:
        if self.trace or running_recorder():
            return False
        self._recording = Recording(diagnose=True)
        self.trace = self.script.begin(self._recording)
        for signal in (hub.MODULE_CALL, hub.FETCH, hub.TENSOR_BACKWARD):
            patches.hold(self, *signal.to(self._stop_if_done, Level.SCRIPT))
        return True

    def _make_optimizer(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(*args, **kwargs)
        self._has_optimizer = True
        self._begin()

    def _load(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Only a load that is not strict can fail in silence."""
        __tracebackhide__ = True
        if not (args[1] if len(args) > 1 else kwargs.get("strict", True)):
            self._begin()
        return original(module, *args, **kwargs)

    def _call_first(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self.trace and next(module.parameters(), None) is not None:
            self._begin()
        return original(module, *args, **kwargs)

    def _backward_first(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        """A script with bare tensors gives no earlier sign. Its next step is recorded whole."""
        __tracebackhide__ = True
        original(*args, **kwargs)
        self._begin()

    def _stop_if_done(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if os.getpid() == self._process and self._recording and self._is_done():
            self._finish(self)
        return original(*args, **kwargs)

    def _is_done(self) -> bool:
        if self.trace and self.trace._run.truncated:
            return True
        recorder = listening()
        if not recorder or recorder.calls.open or recorder.events.is_inside(sys._getframe()):
            return False
        events = recorder.writer.run.events
        updates = sum(event.update is not None for event in events)
        passes = sum(event.kind == EventKind.BACKWARD for event in events)
        most_passes = _MOST_PASSES * (updates + 1) if self._has_optimizer else self.updates
        return updates >= self.updates or passes >= most_passes
