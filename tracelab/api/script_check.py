"""`tracelab check`: records the first steps of a script that knows nothing of tracelab."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tracelab.api.script import begin_in_script, run_script
from tracelab.api.traces import Trace
from tracelab.api.tracing import Recording
from tracelab.capture import patches
from tracelab.capture.patches import Wrap
from tracelab.capture.recorder import listening, running_recorder
from tracelab.capture.tracebacks import hide_own_frames
from tracelab.compat import torch_internals as internals
from tracelab.records import EventKind

_MOST_PASSES = 100  # With an optimizer that never steps, the script would run to its end.
_MOST_STOPS = 10  # A script that catches every exception would never end.


class _Stop(BaseException):
    """Ends the script. It is no Exception, so that the script's own handlers let it pass."""


class FirstSteps:
    """Records a script from its first optimizer or model call, for a number of updates.

    It stops the script as the next step begins, so what follows an update is recorded too.
    """

    def __init__(
        self, updates: int, ignore: frozenset[str], on_stuck: Callable[[FirstSteps], int]
    ) -> None:
        self.updates, self.ignore, self.on_stuck = updates, ignore, on_stuck
        self.trace: Trace | None = None
        self.error: BaseException | None = None  # What ended the script, if not this object.
        self._recording: Recording | None = None
        self._has_optimizer = False
        self._stops = 0

    def run(self, script: Path, arguments: list[str]) -> None:
        try:
            patches.hold(
                self,
                Wrap(torch.optim.Optimizer, "__init__", self._make_optimizer),
                Wrap(nn.Module, "load_state_dict", self._load),
                Wrap(nn.Module, "__call__", self._call_first),
                Wrap(torch.Tensor, "backward", self._backward_first),
                Wrap(torch, "save", self._save),
            )
            run_script(script, arguments)
        except _Stop:
            pass
        except SystemExit as error:
            self.error = error if error.code else None
        except Exception as error:
            self.error = None if self._stops else error
        finally:
            self._end(self.error if isinstance(self.error, Exception) else None)
            patches.release(self)
        if isinstance(self.error, Exception):
            hide_own_frames(self.error)
            traceback.print_exception(self.error)

    def _begin(self) -> bool:
        if self.trace or running_recorder():
            return False
        self._recording = Recording(ignore=self.ignore, diagnose=True)
        self.trace = begin_in_script(self._recording)
        # These lie over the recorder's patches, so that it records nothing of the next step.
        starts = [
            (nn.Module, "__call__"),
            (internals.DataLoaderIterator, "__next__"),
            (torch.Tensor, "backward"),
        ]
        patches.hold(self, *(Wrap(owner, name, self._stop_if_done) for owner, name in starts))
        return True

    def _end(self, error: BaseException | None) -> None:
        recording, self._recording = self._recording, None
        if recording:
            recording._end(None, error)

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

    def _save(self, original: Any, /, *args: Any, **kwargs: Any) -> None:
        """A `finally` block must not put a model of three steps in place of a trained one."""
        __tracebackhide__ = True
        if self._stops:
            print("tracelab: left out a torch.save, since the script was stopped.", file=sys.stderr)
        else:
            original(*args, **kwargs)

    def _stop_if_done(self, original: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if os.getpid() == _PROCESS and (self._stops or self._is_done()):
            self._end(None)
            self._stops += 1
            if self._stops > _MOST_STOPS:
                code = self.on_stuck(self)
                sys.stdout.flush()
                os._exit(code)
            raise _Stop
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


_PROCESS = os.getpid()  # A loader's workers are copies of it, and must go on.
