"""Weights whose tensor is replaced while the model runs.

`model.to(...)` swaps the contents of weights such as FSDP2's and torchao's with new tensors. torch
refuses that for a tensor with a weak reference, or one that a graph has saved. So tracelab's own
references and graphs are left out of that test. accelerate's offloading brings each module's
weights to the device for one call.
"""

from __future__ import annotations

import weakref
from collections.abc import Collection
from contextlib import nullcontext
from types import FunctionType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.forward.modules import join
from tracelab.capture.forward.recorder import listening, running_recorder
from tracelab.capture.patching import hub, patches
from tracelab.capture.patching.patches import Subscription
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import is_wrapper, no_torch_function
from tracelab.tensors.references import references_of_others

_SWAP = torch.utils.swap_tensors
_swap = FunctionType(
    _SWAP.__code__,
    _SWAP.__globals__ | {"weakref": SimpleNamespace(getweakrefs=references_of_others)},
)
# For each finished trace, the `id` of each tensor from outside, which its graph may have saved.
_traced: weakref.WeakKeyDictionary[object, set[int]] = weakref.WeakKeyDictionary()


def _swap_tensors(original: Any, /, t1: Tensor, t2: Tensor) -> None:
    __tracebackhide__ = True
    if recorder := running_recorder():
        recorder.newest_result.result = None  # Its graph may have saved the weight.
        for tensor in (t1, t2):  # Each is a new value from here on.
            recorder.tracker.forget(tensor)
    is_traced = any(id(t1) in weights for weights in list(_traced.values()))
    with no_torch_function(), internals.as_if_in_no_graph(t1, t2) if is_traced else nullcontext():
        _swap(t1, t2)


def allow_while_alive(holder: object, weights: Collection[Tensor]) -> None:
    """A finished trace still refers to its weights, so the patch stays if torch swaps those."""
    if torch.__future__.get_swap_module_params_on_conversion() or any(map(is_wrapper, weights)):
        key, _traced[holder] = object(), set(map(id, weights))
        weakref.finalize(holder, patches.release, key).atexit = False
        patches.hold(key, *ALLOW_SWAPS)


ALLOW_SWAPS = hub.SWAP_TENSORS.to(_swap_tensors)


def offload_patches() -> list[Subscription]:
    """None unless the user's code has imported accelerate."""
    return hub.OFFLOAD.to(_swap_in)


def _swap_in(original: Any, module: nn.Module, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """The new tensor is the module's weight, and the trace keeps the host's copy in its place."""
    __tracebackhide__ = True
    if (recorder := listening()) is None:
        return original(module, name, *args, **kwargs)
    with recorder.suspension:
        result = original(module, name, *args, **kwargs)
    with recorder.writer, internals.no_torch_function():
        path, _, own_name = name.rpartition(".")
        owner = module.get_submodule(path)
        weight, on_host = getattr(owner, own_name), kwargs.get("value")
        record = recorder.modules.records.get(id(owner))
        if record and isinstance(on_host, Tensor) and not weight.is_meta:
            is_parameter = isinstance(weight, nn.Parameter)
            full_name = join(record.path, own_name)
            role = "parameter" if is_parameter else "buffer"
            value = recorder.tracker.add_offloaded(weight, on_host, role, full_name)  # type: ignore[arg-type]
            if is_parameter:
                record.parameters[own_name] = value
    return result
