"""`tracelab check`: records the first steps of a script that knows nothing of tracelab."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn

from tracelab.api.traces import Trace
from tracelab.api.tracing import Recording
from tracelab.capture import patches
from tracelab.capture.patches import Wrap
from tracelab.capture.recorder import listening, running_recorder
from tracelab.capture.tracebacks import hide_own_frames
from tracelab.compat import torch_internals as internals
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
            Wrap(torch.optim.Optimizer, "__init__", self._make_optimizer),
            Wrap(nn.Module, "load_state_dict", self._load),
            Wrap(nn.Module, "__call__", self._call_first),
            Wrap(torch.Tensor, "backward", self._backward_first),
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
        # These lie over the recorder's patches, so that it records nothing of the next step.
        starts = [
            (nn.Module, "__call__"),
            (internals.DataLoaderIterator, "__next__"),
            (torch.Tensor, "backward"),
        ]
        patches.hold(self, *(Wrap(owner, name, self._stop_if_done) for owner, name in starts))
        return True

    def _make_optimizer(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        __tracebackhide__ = True
        original(*args, **kwargs)
        self._has_optimizer = True
        self._begin()

    def _load(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Only a load that is not strict can fail in silence."""
        __tracebackhide__ = True
        if not (args[1] if len(args) > 1 else kwargs.get("strict", True)) and self._begin():
            return nn.Module.load_state_dict(module, *args, **kwargs)
        return original(module, *args, **kwargs)

    def _call_first(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self.trace and next(module.parameters(), None) is not None and self._begin():
            return nn.Module.__call__(module, *args, **kwargs)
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
