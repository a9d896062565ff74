"""What differs between accelerators: streams, and whether there is float64."""

from __future__ import annotations

from typing import Any

import torch

Stream = Any  # Each kind of device has a class of its own.


def current_stream(device: torch.device) -> Stream | None:
    """None on a device whose work all runs in order."""
    ask = getattr(torch.get_device_module(device), "current_stream", None)
    return ask(device) if ask else None


def wait_for(stream: Stream | None, device: torch.device) -> None:
    """Make the work that is queued next wait for that on `stream`. The host does not wait."""
    if stream is not None and (current := current_stream(device)) != stream:
        current.wait_stream(stream)  # type: ignore[union-attr]


def synchronize(device: torch.device) -> None:
    """Wait for all streams of a device that has them."""
    if current_stream(device) is not None:
        torch.get_device_module(device).synchronize(device)


def has_float64(device: torch.device) -> bool:
    """Whether the device computes in double precision. Apple's MPS does not."""
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except TypeError:
        return False
    return True
