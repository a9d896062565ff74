"""Connects a thread's `Loop` to torch. Nothing is put on the model, so its copies stay clean."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from functools import cache, partial
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from tracelab.capture.forward.recorder import is_traced_by_user, recorders
from tracelab.capture.integrations.distributed import on_collectives
from tracelab.capture.integrations.moved_weights import ALLOW_SWAPS
from tracelab.capture.integrations.wrappers import innermost
from tracelab.capture.interception import KEEP_FAST_PATHS, STAND_ASIDE
from tracelab.capture.patching import hub, patches
from tracelab.capture.patching.patches import Level, Patch
from tracelab.capture.patching.undo import Undo
from tracelab.compat import compiler
from tracelab.compat import torch_internals as internals
from tracelab.compat.compiler import is_torch_tracing
from tracelab.records import Args, Kwargs
from tracelab.tensors.nesting import tensors_in
from tracelab.watcher import compiled
from tracelab.watcher.follower import Follower
from tracelab.watcher.loop import Loop

_SEVERAL = (list, tuple, Iterator)
_loops: dict[int, Loop] = {}  # By thread.
_stepping: dict[Loop, FrameType] = {}  # The frame of the outermost optimizer's step.


def attach(follower: Follower, stop: FrameType | None, undo: Undo) -> Loop:
    """Tell `follower` of this thread's training, until `undo` runs."""
    thread = get_ident()
    loop = _loops.get(thread) or Loop(stop)
    undo.push(_detach, thread, loop, follower)
    _loops[thread] = loop
    patches.hold(loop, *_PATCHES)
    _listen_to_compiler(loop)
    loop.add(follower)
    return loop


def _detach(thread: int, loop: Loop, follower: Follower) -> None:
    loop.followers = [other for other in loop.followers if other is not follower]
    if loop.followers:
        with loop:
            loop.settle()
        return
    loop.abandon()
    compiled.forget()
    for holder in (_CompiledCall, loop, loop.tape):
        patches.release(holder)
    _stepping.pop(loop, None)
    _loops.pop(thread, None)


def _call_module(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if is_torch_tracing() or (loop := _loops.get(get_ident())) is None or loop.is_broken:
        return original(module, *args, **kwargs)
    if recorders and is_traced_by_user():
        return original(module, *args, **kwargs)
    if not loop.depth and (
        loop.is_watched(module)
        or (compiler.uncompiled(module) is not None and loop.is_watched(innermost(module)))
    ):
        return loop.call_module(original, module, args, kwargs)
    if loop.tape.is_on:
        return loop.tape.call_module(original, module, args, kwargs)
    return original(module, *args, **kwargs)


def _untaped(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Keeps off the tape what runs ops for every sample or weight, and cannot lead to a loss."""
    __tracebackhide__ = True
    if (loop := _loops.get(get_ident())) is None or not loop.tape.is_on:
        return original(*args, **kwargs)
    try:
        loop.tape.switch(False)
        return original(*args, **kwargs)
    finally:
        loop.tape.switch(not loop.is_broken)


def _collective(name: str, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One rank alone cannot repeat it, so what arrives counts as data."""
    __tracebackhide__ = True
    if (loop := _loops.get(get_ident())) and name != "send":
        with loop:
            for tensor in tensors_in(args[:1]):
                loop.tape.places.spoil(tensor)
    return original(group, *args, **kwargs)


def _stop_in_child() -> None:
    """A loader's worker is a copy of this process, and must not touch the device."""
    for loop in _loops.values():
        loop.is_broken, loop.tape.is_on = True, False


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_stop_in_child)


def _backward(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.backward` and `autograd.backward` take the same things, under other names."""
    __tracebackhide__ = True
    loop = _loops.get(get_ident())
    if loop is None or loop.is_in_pass or not loop.is_listening:
        return original(*args, **kwargs)
    given = dict(zip(("tensors", "gradient", "retain_graph", "create_graph"), args, strict=False))
    given |= kwargs
    factor = given.get("gradient", given.get("grad_tensors"))
    is_kept = bool(given.get("retain_graph") or given.get("create_graph"))
    run = partial(original, *args, **kwargs)
    return loop.backward(run, tensors_in(given.get("tensors")), factor, is_kept)


def _grad(original: Any, /, outputs: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
    """A loop that updates by hand may take its gradients from here, and never call `backward`."""
    __tracebackhide__ = True
    loop = _loops.get(get_ident())
    if loop is None or loop.depth or not loop.is_listening or not isinstance(inputs, _SEVERAL):
        return original(outputs, inputs, *args, **kwargs)
    inputs = tuple(inputs)  # It may be a generator.
    gradients = original(outputs, inputs, *args, **kwargs)
    loop.after_grad(tensors_in(outputs), inputs, tensors_in(gradients))
    return gradients


def _before_step(proceed: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> Any:
    if (loop := _loops.get(get_ident())) and not loop.is_broken and not is_torch_tracing():
        # An optimizer may hand the work to another, or to its base class. The outer one counts.
        frame: FrameType | None = hub.caller() if loop in _stepping else None
        while frame and frame is not _stepping[loop]:
            frame = frame.f_back
        if frame is None:
            _stepping[loop] = hub.caller()
            loop.before_update(optimizer, any(map(callable, [*args[1:], kwargs.get("closure")])))
    return proceed(optimizer, args, kwargs)


def _after_step(proceed: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    proceed(optimizer, args, kwargs)
    loop = _loops.get(get_ident())
    if loop and _stepping.get(loop) is hub.caller():
        del _stepping[loop]
        loop.after_update(optimizer)


def _scale(original: Any, scaler: GradScaler, /, outputs: Any) -> Any:
    __tracebackhide__ = True
    scaled = original(scaler, outputs)
    if (loop := _loops.get(get_ident())) and isinstance(outputs, Tensor) and scaled is not outputs:
        loop.unscaled = scaled, outputs
    return scaled


def _scaler_step(original: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    loop = _loops.get(get_ident())
    if loop is None or loop.is_in_scaler or loop.is_broken or not scaler.is_enabled():
        return original(scaler, optimizer, *args, **kwargs)
    return loop.scaler_step(partial(original, scaler, optimizer, *args, **kwargs), optimizer)


def _compile(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first call loads the compiler."""
    __tracebackhide__ = True
    result = original(*args, **kwargs)
    if loop := _loops.get(get_ident()):
        _listen_to_compiler(loop)
    return result


def _listen_to_compiler(loop: Loop) -> None:
    if compiler.is_compiler_loaded() and get_ident() not in compiled.observers:
        call = _CompiledCall(loop)
        compiled.observers[get_ident()] = compiled.Observer(call.begin, call.end)
        patches.hold(loop.tape, *compiled.patches())  # These stay when the loop's are lifted.


class _CompiledCall:
    """Takes every patch and mode away while compiled code runs, except one for `backward`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._undo = Undo()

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
            undo.push(patches.release, _CompiledCall)
            patches.hold(_CompiledCall, *_backward_in_compiled_code())

    def end(self) -> None:
        with self._loop:
            self._undo.run()

    def _end_outermost(self) -> None:
        """The function may have held the update."""
        self._loop.tape.running = None
        for follower in self._loop.followers:
            follower.look_for_update_by_hand()
        self._loop.end_call(is_taping=True)


@cache
def _backward_in_compiled_code() -> list[Patch]:
    return [*hub.TENSOR_BACKWARD.to(torch.compiler.disable(_backward), Level.WATCH)]


_PATCHES = (
    *hub.MODULE_CALL.to(_call_module, Level.WATCH),
    *hub.FETCH.to(_untaped, Level.WATCH),
    *hub.SCALE.to(_scale, Level.WATCH),
    *hub.TENSOR_BACKWARD.to(_backward, Level.WATCH),
    *hub.AUTOGRAD_BACKWARD.to(_backward, Level.WATCH),
    *hub.AUTOGRAD_GRAD.to(_grad, Level.WATCH),
    *hub.ZERO_GRAD.to(_untaped, Level.WATCH),
    *hub.CLIP.to(_untaped, Level.WATCH),
    *hub.SCALER_STEP.to(_scaler_step, Level.WATCH),
    *hub.BEFORE_UPDATE.to(_before_step, Level.WATCH),
    *hub.AFTER_UPDATE.to(_after_step, Level.WATCH),
    *hub.COMPILE.to(_compile, Level.WATCH),
    *on_collectives(_collective, level=Level.WATCH),
    *KEEP_FAST_PATHS,
    *STAND_ASIDE,
    *ALLOW_SWAPS,
)
