"""Lets the probe run a custom `autograd.Function`'s backward without using it up.

Such a backward is written to run once. To save memory it may write to what its forward saved, or
delete it, and the user's own backward pass would then get other numbers.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Parameter

from tracelab.capture.backward.graph import GradFn
from tracelab.capture.patching import hub, patches
from tracelab.capture.patching.undo import Undo
from tracelab.capture.state.keeper import State
from tracelab.capture.state.tensors import SavedTensors
from tracelab.compat import engine

_protected: dict[int, State] = {}  # By node: the state of the probe that is running through it.
_active = threading.local()  # Its `running` are the backward functions on this thread.


def protect(nodes: Iterable[GradFn], state: State, undo: Undo) -> None:
    """`state` has what these nodes hold as attributes. This looks after what they have saved."""
    if found := dict.fromkeys(map(id, nodes), state):
        undo.push(lambda: [_protected.pop(key, None) for key in found])
        undo.push(patches.release, undo)
        _protected.update(found)
        patches.hold(undo, *_PATCHES)


class _RunningBackward(NamedTuple):
    """A custom backward that is running, with copies of the saved tensors that it has read."""

    context: Any
    saved: list[SavedTensors]


def _running() -> list[_RunningBackward]:
    return vars(_active).setdefault("running", [])  # type: ignore[no-any-return]


def _run_backward(original: Any, context: Any, *grads: Any) -> Any:
    __tracebackhide__ = True
    if (state := _protected.get(id(context))) is None:
        return original(context, *grads)
    _running().append(running := _RunningBackward(context, []))

    def spared(item: Any) -> Any:
        """Copy a gradient that lies in memory which is about to be restored."""
        is_saved = isinstance(item, Tensor) and any(s.will_restore(item) for s in running.saved)
        return item.clone() if is_saved else state.spared(item)

    try:
        result = original(context, *grads)
        return tuple(map(spared, result)) if type(result) is tuple else spared(result)
    finally:
        _running().pop()
        for saved in reversed(running.saved):
            saved.restore()


def _read_saved_tensors(original: Any, context: Any) -> Any:
    """Copy saved tensors as the backward reads them. A checkpoint unpacks each only once."""
    __tracebackhide__ = True
    tensors = original(context)
    for running in _running()[-1:]:
        if running.context is context:
            present = [tensor for tensor in tensors if tensor is not None]
            running.saved.append(SavedTensors(present, room=math.inf))
            _protected[id(context)].tensors.add_all(t for t in present if isinstance(t, Parameter))
    return tensors


def _run_nested_pass(original: Any, *args: Any, **kwargs: Any) -> Any:
    """A backward may differentiate a graph that its forward built, and that must stay whole."""
    __tracebackhide__ = True
    return original(*(engine.retaining_graph(args) if _running() else args), **kwargs)


_PATCHES = [
    *hub.FUNCTION_BACKWARD.to(_run_backward),
    *hub.SAVED_TENSORS.to(_read_saved_tensors),
    *hub.ENGINE.to(_run_nested_pass),
]
