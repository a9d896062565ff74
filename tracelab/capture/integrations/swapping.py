"""`model.to(...)` swaps the contents of weights such as FSDP2's and torchao's with new tensors.

torch refuses that for a tensor with a weak reference, since its holder might be misled. tracelab's
own references are left out of that test, and the recorder is told instead.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from tracelab.capture.forward.recorder import running_recorder
from tracelab.capture.patching import hub, patches
from tracelab.compat.torch_internals import is_wrapper, no_torch_function
from tracelab.tensors.references import references_of_others

_SWAP = torch.utils.swap_tensors
_swap = FunctionType(
    _SWAP.__code__,
    _SWAP.__globals__ | {"weakref": SimpleNamespace(getweakrefs=references_of_others)},
)


def _swap_tensors(original: Any, /, t1: Tensor, t2: Tensor) -> None:
    __tracebackhide__ = True
    if recorder := running_recorder():
        recorder.newest_result.result = None  # Its graph may have saved the weight.
        for tensor in (t1, t2):  # Each is a new value from here on.
            recorder.tracker.forget(tensor)
    with no_torch_function():
        _swap(t1, t2)


def allow_while_alive(holder: object, weights: Iterable[Tensor]) -> None:
    """A finished trace still refers to its weights, so the patch stays if torch swaps those."""
    if torch.__future__.get_swap_module_params_on_conversion() or any(map(is_wrapper, weights)):
        key = object()
        weakref.finalize(holder, patches.release, key).atexit = False
        patches.hold(key, *ALLOW_SWAPS)


ALLOW_SWAPS = hub.SWAP_TENSORS.to(_swap_tensors)
