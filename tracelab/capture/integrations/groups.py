"""Hears each collective. Not every function of `torch.distributed` shows to a mode."""

from __future__ import annotations

from functools import partial

import torch

from tracelab.capture.patching import hub
from tracelab.capture.patching.patches import Handler, Level, Patch, Subscription
from tracelab.compat import torch_internals as internals


def has_other_ranks() -> bool:
    ranks = torch.distributed
    return ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1


def on_collectives(handler: Handler, *more: str, level: Level = Level.RECORDER) -> list[Patch]:
    """`handler` gets the collective's name, and then what any handler gets."""
    names = internals.COLLECTIVES | dict(zip(more, more, strict=True))
    points = (point for point in hub.COLLECTIVE.points() if point.name in names)
    return [Subscription(point, partial(handler, names[point.name]), level) for point in points]
