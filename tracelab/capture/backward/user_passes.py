"""`backward` and `autograd.grad`, when the traced code calls them."""

from __future__ import annotations

import sys
from typing import Any

from tracelab.capture.backward.listener import Announcement, Listener
from tracelab.capture.forward.recorder import Recorder
from tracelab.compat import torch_internals as internals
from tracelab.ops import Kind, OpInfo
from tracelab.records import Args, EventKind, Kwargs, ValueRecord
from tracelab.tensors.nesting import tensors_in


class UserPasses:
    """Hooks the graph just before each pass, and records where it started and whether it raised."""

    def __init__(self, listener: Listener) -> None:
        self.listener = listener
        self.error: BaseException | None = None  # Of the newest pass that raised.

    def run(self, recorder: Recorder, info: OpInfo, func: Any, args: Args, kwargs: Kwargs) -> Any:
        __tracebackhide__ = True
        listener, writer = self.listener, recorder.writer
        # With create_graph, `grad` is a step of the forward pass, as in a gradient penalty.
        is_inner = info.kind is Kind.GRAD and bool(kwargs.get("create_graph"))
        is_inner |= internals.in_transform()
        roots = []
        with writer, internals.no_torch_function():
            if not is_inner:
                recorder.events.end()
            roots = tensors_in(args[0])
            losses = [recorder.origins.entry(root).value for root in roots]
            listener.hook([internals.unwrapped(root).grad_fn for root in roots])
            recorder.origins.forget_grads()
            if not is_inner:
                event = _add_event(recorder, losses) if info.kind is Kind.BACKWARD else None
                listener.context.positions.append(len(writer.run.ops))
                listener.announced = Announcement(len(writer.run.ops), event, losses)
                writer.add_losses(losses)
        listener.is_muted = is_inner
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
                    self.error = error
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
    call = recorder.stacks.scopes[-1].call
    event = recorder.writer.add_event(EventKind.BACKWARD, "backward", call, stack)
    event.values = losses
    return event.index
