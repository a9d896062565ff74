"""`backward` and `autograd.grad`, when the traced code calls them."""

from __future__ import annotations

import sys
from typing import Any

from tracelab.capture.backward import hook_writes
from tracelab.capture.backward.listener import Listener
from tracelab.capture.forward.recorder import Recorder
from tracelab.capture.holders import note_holders
from tracelab.capture.patching import patches
from tracelab.compat import torch_internals as internals
from tracelab.ops import Kind, OpInfo
from tracelab.records import Args, EventKind, Kwargs, PassRecord, ValueRecord
from tracelab.tensors.nesting import tensors_in


def run_user_pass(
    listener: Listener, recorder: Recorder, info: OpInfo, func: Any, args: Args, kwargs: Kwargs
) -> Any:
    """Hook the graph just before the pass, and record where it started and whether it raised."""
    __tracebackhide__ = True
    writer = recorder.writer
    # With create_graph, `grad` is a step of the forward pass, as in a gradient penalty.
    is_inner = info.kind is Kind.GRAD and bool(kwargs.get("create_graph"))
    is_inner |= internals.in_transform()
    roots = []
    with writer, internals.no_torch_function():
        if not is_inner:
            recorder.events.end()
        if not recorder.is_background:  # A watch's pass may run compiled code.
            patches.hold(recorder, *hook_writes.PATCHES)
        roots = tensors_in(args[0])
        losses = [recorder.origins.entry(root).value for root in roots]
        listener.hook([internals.unwrapped(root).grad_fn for root in roots])
        recorder.origins.forget_grads()
        if not is_inner:
            event = _add_event(recorder, losses) if info.kind is Kind.BACKWARD else None
            at = len(writer.run.ops)
            listener.context.positions.append(at)
            listener.announced = PassRecord("backward", position=at, event=event, losses=losses)
            writer.losses.extend(losses)
    listener.is_muted = is_inner
    listener.meter.reset()
    try:
        if info.kind is Kind.GRAD:
            as_op = info._replace(kind=Kind.COMPUTE)
            result = recorder.record(as_op, func, args, kwargs, sys._getframe())
        else:
            with recorder.suspension:
                result = func(*args, **kwargs)
    except Exception as error:
        with writer, internals.no_torch_function():
            if not is_inner and all(root.requires_grad for root in roots):
                listener.fail(error, roots)
                listener.user_error = error
                note_holders(recorder, error)
        raise
    finally:
        listener.is_muted, listener.announced = False, None
        recorder.calls.choose_what_to_keep()
    for observer in () if is_inner else recorder.op_observers:
        observer.backward_ended(sys._getframe())
    return result


def _add_event(recorder: Recorder, losses: list[ValueRecord]) -> int:
    """A pass records no ops, so its event ends where it begins."""
    stack = recorder.stack_at(sys._getframe())
    event = recorder.events.add(EventKind.BACKWARD, "backward", stack)
    event.values = losses
    return event.index
