"""Hears when compiled code begins and ends. The compiler must meet nothing of tracelab's in it.

It would trace the wrappers and modes that it finds, and compile anew whenever those change.
"""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any, NamedTuple

from tracelab.capture.patching import hub
from tracelab.capture.patching.patches import Level, Patch, shared_code
from tracelab.compat import compiler
from tracelab.records import Args, Kwargs


class Observer(NamedTuple):
    """What to call before and after each outermost call of compiled code."""

    begins: Callable[[Any, Args, Kwargs], None]  # It gets the function as it was written.
    ends: Callable[[], None]


class _Region(threading.local):
    """The outermost compiled call that is running on this thread."""

    frame: FrameType | None = None  # That of the wrapper which `torch.compile` returned.
    switches = 0


observers: dict[int, Observer] = {}  # By thread.
_region = _Region()


def _choose_callback(original: Any, callback: Any, /) -> Any:
    chosen = original(callback)
    if chosen is not None and _region.frame is None:
        observer, frame = observers.get(threading.get_ident()), sys._getframe(2)
        if observer and compiler.is_compile_wrapper(frame.f_code):
            _region.frame, _region.switches = frame, 0
            observer.begins(*compiler.compiled_call(frame))
    return chosen


def _switch_compiler(original: Any, callback: Any, /) -> Any:
    """The wrapper switches the compiler on before the call, and back when that has ended."""
    before = original(callback)
    if _region.frame is sys._getframe(2):
        _region.switches += 1
        if _region.switches == 2:
            _region.frame = None
            if observer := observers.get(threading.get_ident()):
                observer.ends()
    return before


def forget() -> None:
    observers.pop(threading.get_ident(), None)
    _region.frame = None


@cache
def patches() -> tuple[Patch, ...]:
    """Call it only once the compiler is loaded."""
    found = (
        *hub.COMPILED_CALL.to(_choose_callback, Level.WATCH),
        *hub.COMPILER_SWITCH.to(_switch_compiler, Level.WATCH),
    )
    for code in (_choose_callback.__code__, _switch_compiler.__code__, *shared_code()):
        compiler.never_compile(code)
    return found
