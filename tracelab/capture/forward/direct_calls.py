"""Records a `forward` that is called directly, as in `layer.forward(x)`, as a module call."""

from __future__ import annotations

import inspect
import sys
from types import FrameType
from typing import Any

from torch import nn

from tracelab.capture.forward.calls import Calls, OpenCall


class DirectCalls:
    """The open direct calls. Each passes no wrapper, so it is found on the stack at its first op.

    A profile function then waits for its return. That is set only while one of them is open.
    """

    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self._running: dict[FrameType, OpenCall] = {}

    def open(self, frame: FrameType, module: nn.Module) -> bool:
        """Open a call for a `forward` that is already running, if that can be done."""
        calls, caller = self.calls, frame.f_back
        if caller is None or id(module) in calls.modules.wrappers:
            return False
        if not self._running and sys.getprofile() is not None:
            calls.writer.note(
                "unseen",
                f"{type(module).__name__}.forward was called directly while a profiler ran, "
                "so its ops show in the calling module.",
            )
            return False
        stack = calls.stacks.read(caller, self.open)
        call = calls.begin(module, caller, stack, *_arguments_of(frame))
        if call is None:
            return False
        calls.stacks.scopes[-1].forwards = (frame,)
        self._running[frame] = call
        sys.setprofile(self._notice_return)
        return True

    def stop(self) -> None:
        if sys.getprofile() == self._notice_return:
            sys.setprofile(None)
        self._running.clear()

    def _notice_return(self, frame: FrameType, event: str, result: Any) -> None:
        if event == "return" and (call := self._running.pop(frame, None)):
            self.calls.end(call, result)
            if not self._running:
                self.stop()


def _arguments_of(frame: FrameType) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The positional and keyword arguments of a running method, without `self`."""
    spec, count = inspect.getargvalues(frame), frame.f_code.co_argcount
    args = tuple(spec.locals.get(name) for name in spec.args[1:count])
    args += tuple(spec.locals.get(spec.varargs or "") or ())
    kwargs = {name: spec.locals.get(name) for name in spec.args[count:]}
    return args, kwargs | (spec.locals.get(spec.keywords or "") or {})
