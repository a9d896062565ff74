"""accelerate's offloading, which brings each module's weights to the device for one call."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn

from tracelab.capture.forward.modules import join
from tracelab.capture.forward.recorder import listening
from tracelab.capture.patching import hub
from tracelab.capture.patching.patches import Subscription
from tracelab.compat import torch_internals as internals


def patches() -> list[Subscription]:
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
            value = recorder.tracker.add_visitor(weight, on_host, role, full_name)  # type: ignore[arg-type]
            if is_parameter:
                record.parameters[own_name] = value
    return result
