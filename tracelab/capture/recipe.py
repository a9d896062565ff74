"""What it takes to run the traced code once more."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from tracelab.capture.observers import Args, Kwargs
from tracelab.compat import torch_internals as internals


@dataclass(frozen=True)
class Recipe:
    """Made just before the code runs. `function(*args, **kwargs)` runs it again."""

    function: Callable[..., Any]
    args: Args
    kwargs: Kwargs
    is_cell: bool = False
    variables: Mapping[str, Any] = field(default_factory=dict)  # Those that a cell names.
    backward: bool = True
    symbolic: bool = False
    edits: tuple[Any, ...] = ()  # Those that this run makes, if it is a rerun itself.
    random_states: Mapping[torch.device, Tensor] = field(default_factory=lambda: random_states())

    def restore_random_state(self) -> None:
        for device, state in self.random_states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)


def random_states() -> dict[torch.device, Tensor]:
    states = {torch.device("cpu"): torch.get_rng_state()}
    for kind in ("cuda", "xpu", "mps", internals.custom_backend_name()):
        backend = getattr(torch, kind, None)
        # To ask a backend that is not in use would start it.
        is_in_use = getattr(backend, "is_initialized", None) or getattr(
            backend, "is_available", bool
        )
        if backend and hasattr(backend, "get_rng_state") and is_in_use():
            for index in range(backend.device_count()):
                states[torch.device(kind, index)] = backend.get_rng_state(torch.device(kind, index))
    return states
