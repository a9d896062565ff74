"""Connects a thread's `Loop` to torch. Nothing is put on the model, so its copies stay clean."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache, partial
from threading import get_ident
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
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
from tracelab.compat.compiler import is_torch_tracing
from tracelab.records import Args, Kwargs
from tracelab.tensors.nesting import tensors_in
from tracelab.watcher import compiled
from tracelab.watcher.loop import Loop
from tracelab.watcher.monitor import Monitor

_SEVERAL = (list, tuple, Iterator)
_loops: dict[int, Loop] = {}  # By thread.


def attach(monitor: Monitor, stop: FrameType | None, undo: Undo) -> Loop:
    """Tell `monitor` of this thread's training, until `undo` runs."""
    thread = get_ident()
    loop = _loops.get(thread) or Loop(stop)
    undo.push(_detach, thread, loop, monitor)
    _loops[thread] = loop
    patches.hold(loop, *_PATCHES)
    compiled.listen(loop, _backward_in_compiled_code)
    loop.add(monitor)
    return loop


def _detach(thread: int, loop: Loop, monitor: Monitor) -> None:
    loop.monitors[:] = [other for other in loop.monitors if other is not monitor]
    if loop.monitors:
        with loop:
            loop.settle()
        return
    loop.abandon()
    compiled.forget()
    patches.release(loop)
    patches.release(loop.tape)
    _loops.pop(thread, None)


def _call_module(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    loop = None if is_torch_tracing() else _loops.get(get_ident())
    if loop is None or loop.is_broken or (recorders and is_traced_by_user()):
        return original(module, *args, **kwargs)
    if not loop.depth and (
        loop.is_watched(module)
        or (compiler.uncompiled(module) is not None and loop.is_watched(innermost(module)))
    ):
        return loop.call_module(original, module, args, kwargs)
    return loop.tape.call_module(original, module, args, kwargs)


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


def _clip(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    limit = args[1] if len(args) > 1 else kwargs.get("max_norm", kwargs.get("clip_value"))
    if isinstance(limit, int | float) and not is_torch_tracing():
        for monitor in loop.monitors if (loop := _loops.get(get_ident())) else ():
            monitor.note_clipping(float(limit))
    return _untaped(original, *args, **kwargs)


def _collective(name: str, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """One rank alone cannot repeat a collective, so what arrives counts as data."""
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
        frame = hub.caller() if loop.stepping else None
        while frame and frame is not loop.stepping:
            frame = frame.f_back
        if frame is None:
            loop.stepping = hub.caller()
            loop.before_update(optimizer, any(map(callable, [*args[1:], kwargs.get("closure")])))
    return proceed(optimizer, args, kwargs)


def _after_step(proceed: Any, optimizer: Optimizer, args: Args, kwargs: Kwargs) -> None:
    proceed(optimizer, args, kwargs)
    loop = _loops.get(get_ident())
    if loop and loop.stepping is hub.caller():
        loop.stepping = None
        loop.after_update(optimizer)


def _scale(original: Any, scaler: GradScaler, /, outputs: Any) -> Any:
    __tracebackhide__ = True
    scaled = original(scaler, outputs)
    if (loop := _loops.get(get_ident())) and isinstance(outputs, Tensor) and scaled is not outputs:
        loop.unscaled = scaled, outputs, scaler
    return scaled


def _scaler_step(original: Any, scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    loop = _loops.get(get_ident())
    if loop is None or loop.is_in_scaler or loop.is_broken or not scaler.is_enabled():
        return original(scaler, optimizer, *args, **kwargs)
    return loop.scaler_step(partial(original, scaler, optimizer, *args, **kwargs), optimizer)


def _compile(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The first call of `torch.compile` loads the compiler, which can be heard only from then."""
    __tracebackhide__ = True
    result = original(*args, **kwargs)
    if loop := _loops.get(get_ident()):
        compiled.listen(loop, _backward_in_compiled_code)
    return result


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
    *hub.CLIP.to(_clip, Level.WATCH),
    *hub.SCALER_STEP.to(_scaler_step, Level.WATCH),
    *hub.BEFORE_UPDATE.to(_before_step, Level.WATCH),
    *hub.AFTER_UPDATE.to(_after_step, Level.WATCH),
    *hub.COMPILE.to(_compile, Level.WATCH),
    *on_collectives(_collective, level=Level.WATCH),
    *KEEP_FAST_PATHS,
    *STAND_ASIDE,
    *ALLOW_SWAPS,
)
