"""Records each call of a custom `autograd.Function` as one op.

Usually the call passes through a patched `apply`. From torch 2.14, a name that was bound before
the trace (`f = Fn.apply`) leads straight into C++. That call is noticed when torch makes its `ctx`,
and is recorded from inside `forward`. Its results get their autograd node only after `forward` has
returned, so the record is finished just before the next thing that the recorder does.
"""

from __future__ import annotations

import sys
import threading
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tracelab.capture.forward.recorder import Recorder, listening, running_recorder
from tracelab.capture.patching import hub, patches
from tracelab.capture.patching.patches import Level, Patch, Subscription, Wrap
from tracelab.capture.values.writes import those_made
from tracelab.compat import engine
from tracelab.compat import torch_internals as internals
from tracelab.ops import Kind, OpInfo
from tracelab.ops.writes import every_argument
from tracelab.records import Args, OpRecord
from tracelab.tensors.nesting import tensors_in


class _Announced(NamedTuple):
    """A call whose `forward` torch is about to run."""

    context: Any
    grad_enabled: bool  # In the caller. Inside `forward` it is always off.


_announced: dict[int, _Announced] = {}  # By thread.


def _info(function: type) -> OpInfo:
    return OpInfo(function.__name__, Kind.COMPUTE, None, every_argument, opaque="function")


def _apply(original: Any, function: type, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    recorder, apply = listening(), partial(original, function)
    if recorder is None:
        return apply(*args, **kwargs)
    if handler := recorder.handlers.get(function):
        return handler(recorder, _info(function), apply, args, kwargs)
    return recorder.record(_info(function), apply, args, kwargs, sys._getframe(1))


def _make_context(original: Any, context: Any, /) -> None:
    original(context)
    function = engine.function_of(context)
    if (recorder := listening()) and function not in recorder.handlers:
        with recorder.writer:
            held = recorder.function_patches
            if function not in held:
                held[function] = _patches_for(function)
                patches.hold(recorder, *held[function])
            _announced[threading.get_ident()] = _Announced(context, torch.is_grad_enabled())


def _patches_for(function: Any) -> list[Patch]:
    """torch calls these methods too, if they are overridden, and they are part of the op."""
    base = torch.autograd.Function
    others = [n for n in ("setup_context", "jvp") if getattr(function, n) is not getattr(base, n)]
    handlers = {"forward": _forward} | dict.fromkeys(others, _unrecorded)
    return [
        Subscription(Wrap(function, name, "staticmethod"), handler, Level.RECORDER)
        for name, handler in handlers.items()
    ]


def _unrecorded(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if (recorder := running_recorder()) is None:
        return original(*args, **kwargs)
    with recorder.suspension:
        return original(*args, **kwargs)


def _forward(original: Any, /, *given: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    announced, recorder = _announced.pop(threading.get_ident(), None), listening()
    if announced is None or recorder is None:
        return original(*given, **kwargs)
    context, frame = announced.context, sys._getframe(1)
    function = engine.function_of(context)
    info, args = _info(function), given[1:] if given and given[0] is context else given
    with torch.set_grad_enabled(announced.grad_enabled):
        begun = recorder.begin_op(info, engine.unpatched_apply(function), args, kwargs, frame)
    if begun is None:
        return original(*given, **kwargs)
    op, writes = begun
    result = recorder.run_op(op, writes, original, given, kwargs)

    def finish() -> None:
        __tracebackhide__ = True
        outputs = result
        with recorder.writer, internals.no_torch_function():
            written = [write.tensor for write in those_made(writes)]
            outputs = _with_stand_ins(
                result, [t for t in tensors_in(args) if not _is_in(t, written)]
            )
        recorder.finish_op(info, op, writes, args, outputs, frame)
        with recorder.writer, internals.no_torch_function():
            _expect_views(recorder, op, context, _parts(result), _parts(outputs))

    recorder.writer.deferred = finish
    return result


def _with_stand_ins(result: Any, inputs: list[Tensor]) -> Any:
    """Where `forward` returns an input, the caller gets a new view of it, which we cannot reach."""
    parts = tuple(part.detach() if _is_in(part, inputs) else part for part in _parts(result))
    return parts if isinstance(result, tuple) else parts[0]


def _expect_views(
    recorder: Recorder, op: OpRecord, node: Any, returned: Args, recorded: Args
) -> None:
    """Put each stand-in's value on the edge of the real view, and wait for that view to be used."""
    has_node = op.grad_enabled and any(value.requires_grad for value in op.inputs)
    for output_nr, (original, stand_in) in enumerate(zip(returned, recorded, strict=True)):
        if stand_in is not original and (entry := recorder.tracker.find(stand_in)):
            if has_node and (stand_in.is_floating_point() or stand_in.is_complex()):
                entry.edge = recorder.tracker.notes.note_on(node, op.index).edge(output_nr)
                entry.edge.values.append(entry.value.index)
                entry.value.requires_grad = True
            recorder.origins.expect_view_of(stand_in)


def _parts(result: Any) -> Args:
    return result if isinstance(result, tuple) else (result,)


def _is_in(item: Any, tensors: list[Tensor]) -> bool:
    return any(item is tensor for tensor in tensors)


PATCHES = [*hub.FUNCTION_APPLY.to(_apply), *hub.FUNCTION_CONTEXT.to(_make_context)]
