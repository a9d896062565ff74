"""Hears when compiled code begins and ends. The compiler must meet nothing of tracelab's in it.

It would trace the wrappers and modes that it finds, and compile anew whenever those change.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from threading import get_ident
from types import FrameType
from typing import Any

from torch import is_grad_enabled

from tracelab.capture.patching import hub, patches
from tracelab.capture.patching.patches import Level, Patch, shared_code
from tracelab.capture.patching.undo import Undo
from tracelab.compat import compiler
from tracelab.compat import torch_internals as internals
from tracelab.records import Args, Kwargs
from tracelab.tensors.nesting import tensors_in
from tracelab.watcher.loop import Loop


class CompiledCalls:
    """Takes a loop's patches and modes away while compiled code runs, and then puts them back.

    `kept` gives the patches that are held in their place.
    """

    def __init__(self, loop: Loop, kept: Callable[[], list[Patch]]) -> None:
        self._loop, self._kept, self._undo = loop, kept, Undo()
        self.frame: FrameType | None = None  # Of the wrapper of the outermost call that is running.
        self.switches = 0  # How often that wrapper has switched the compiler on or off.

    def begin(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        loop, undo = self._loop, self._undo
        with loop:
            is_outermost = not loop.depth and loop.is_listening
            is_taping = loop.tape.is_on
            if is_outermost and is_grad_enabled() and not loop.closure_passes:
                with internals.no_torch_function():
                    is_model = not any(t.requires_grad for t in tensors_in([args, kwargs]))
                call = loop.begin_call(function, True) if is_model else None
                loop.tape.begin_compiled(function, args, kwargs, call)
                undo.push(self._end_outermost)
            elif is_taping:
                undo.push(loop.tape.switch, True)
            loop.tape.switch(False)
            holders: list[object] = [loop]
            if sampler := loop.sampler:
                undo.push(sampler.pause_for_compiled(tensors_in([args, kwargs])))
                holders += [sampler.recorder]
            undo.push(setattr, loop, "depth", loop.depth)
            loop.depth += 1
            undo.push(patches.lift(*holders))
            undo.push(patches.release, CompiledCalls)
            patches.hold(CompiledCalls, *self._kept())

    def end(self) -> None:
        self.frame = None
        with self._loop:
            self._undo.run()

    def _end_outermost(self) -> None:
        """The compiled function may have updated the weights."""
        self._loop.tape.running = None
        for monitor in self._loop.monitors:
            monitor.look_for_update_by_hand()
        self._loop.end_call(is_taping=True)


_calls: dict[int, CompiledCalls] = {}  # By thread.


def _choose_callback(original: Any, callback: Any, /) -> Any:
    chosen, calls = original(callback), _calls.get(get_ident())
    if chosen is not None and calls and calls.frame is None:
        if compiler.is_compile_wrapper((frame := hub.caller()).f_code):
            calls.frame, calls.switches = frame, 0
            calls.begin(*compiler.compiled_call(frame))
    return chosen


def _switch_compiler(original: Any, callback: Any, /) -> Any:
    """The wrapper switches the compiler on before the call, and back when that has ended."""
    before, calls = original(callback), _calls.get(get_ident())
    if calls and calls.frame and calls.frame is hub.caller():
        calls.switches += 1
        if calls.switches == 2:
            calls.end()
    return before


def listen(loop: Loop, kept: Callable[[], list[Patch]]) -> None:
    """Hear this thread's compiled calls until `forget`, if the compiler is loaded."""
    if compiler.is_compiler_loaded() and get_ident() not in _calls:
        _calls[get_ident()] = CompiledCalls(loop, kept)
        patches.hold(loop.tape, *_patches())  # These stay when the loop's own are lifted.


def forget() -> None:
    patches.release(CompiledCalls)
    _calls.pop(get_ident(), None)


@cache
def _patches() -> tuple[Patch, ...]:
    found = (
        *hub.COMPILED_CALL.to(_choose_callback, Level.WATCH),
        *hub.COMPILER_SWITCH.to(_switch_compiler, Level.WATCH),
    )
    own = (each.__code__ for each in (_choose_callback, _switch_compiler, hub.caller))
    for code in (*own, *shared_code()):
        compiler.never_compile(code)
    return found
