"""Hears each collective. Not every function of `torch.distributed` shows to a mode."""

from __future__ import annotations

from functools import partial

import torch

from tracelab.capture.patches import Handler, Patch, Wrap
from tracelab.compat import torch_internals as internals


def has_other_ranks() -> bool:
    ranks = torch.distributed
    return ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1


def on_collectives(handler: Handler, *more: str) -> list[Patch]:
    """`handler` gets the collective's name, and then what the handler of any `Wrap` gets."""
    group = getattr(torch.distributed, "ProcessGroup", object)
    methods = internals.COLLECTIVES | dict(zip(more, more, strict=True))
    return [
        Wrap(group, m, partial(handler, name)) for m, name in methods.items() if m in vars(group)
    ]
