"""What a call depends on apart from its arguments and weights, saved cheaply at every step."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from tracelab.capture.backup import GlobalRandom
from tracelab.compat import torch_internals as internals
from tracelab.tensors.layouts import is_plain, version_or_none
from tracelab.tensors.store import BORROW_ABOVE


class Holdings:
    """Where a module and its children keep state. It is worked out once for many steps."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module  # Held, so that no other module gets its `id`.
        self.dicts: list[dict[str, Any]] = []
        self.generators: list[Any] = []
        # Those with a tensor that no loop trains.
        self.slots: list[tuple[dict[str, Any], str]] = []
        # From the generator of Python or of NumPy. Those are slow to save, so the first call tells.
        self.draws_globally: bool | None = None
        self._large_versions: dict[int, int] = {}
        for each in module.modules():
            buffers, parameters = internals.own_buffers(each), internals.own_parameters(each)
            self.dicts.append(vars(each))
            self.dicts += [buffers] if type(buffers) is dict and buffers else []
            for registry in (vars(each), buffers, parameters):
                for name, item in registry.items() if type(registry) is dict else ():
                    if isinstance(item, torch.Generator | numpy.random.Generator):
                        self.generators.append(item)
                    elif _is_state(item):
                        self.slots.append((registry, name))
                        self._large_versions[id(item)] = version_or_none(item)

    def tensors(self) -> list[Tensor]:
        """A large one counts only once it has been written to. Most are constants, as a mask is."""
        found = (registry.get(name) for registry, name in self.slots)
        return [
            tensor
            for tensor in found
            if isinstance(tensor, Tensor)
            and (
                tensor.numel() <= BORROW_ABOVE
                or self._large_versions.get(id(tensor)) not in (None, version_or_none(tensor))
            )
        ]


class State:
    """The state before one call or op. `restore` brings it back, for a second run to match."""

    __slots__ = ("attributes", "devices", "generators", "global_random", "tensors")

    def __init__(self, devices: Iterable[torch.device], holdings: Holdings | None = None) -> None:
        self.devices = [(device, _random_state(device)) for device in devices]
        self.generators: list[tuple[Any, Any]] = [(torch.default_generator, torch.get_rng_state())]
        self.attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self.tensors: list[tuple[Tensor, Tensor]] = []
        self.global_random: GlobalRandom | None = None
        if holdings:
            self.generators += [(each, _state_of(each)) for each in holdings.generators]
            self.attributes = [(each, each.copy()) for each in holdings.dicts]
            self.tensors = [(each, each.detach().clone()) for each in holdings.tensors()]
            if holdings.draws_globally is not False:
                self.global_random = GlobalRandom()

    def restore(self) -> None:
        for device, state in self.devices:
            torch.get_device_module(device).set_rng_state(state, device)
        for generator, state in self.generators:
            if isinstance(generator, torch.Generator):
                generator.set_state(state)
            else:
                generator.bit_generator.state = state
        for attributes, before in self.attributes:
            attributes.clear()
            attributes.update(before)
        for tensor, contents in self.tensors:
            if tensor.shape == contents.shape and 0 not in tensor.stride():
                tensor.data.copy_(contents)
        if self.global_random:
            self.global_random.restore()


def _is_state(item: Any) -> bool:
    is_tensor = type(item) in (Tensor, nn.Parameter) and not item.requires_grad
    return is_tensor and is_plain(item.detach()) and not item.is_inference()


def _state_of(generator: Any) -> Any:
    is_torchs = isinstance(generator, torch.Generator)
    return generator.get_state() if is_torchs else generator.bit_generator.state


def _random_state(device: torch.device) -> Tensor:
    return torch.get_device_module(device).get_rng_state(device)  # type: ignore[no-any-return]
