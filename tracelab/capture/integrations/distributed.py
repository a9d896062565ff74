"""Training on several ranks: collectives, and when a probe would hang."""

from __future__ import annotations

import sys
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from tracelab.capture.backward.graph import GraphNotes
from tracelab.capture.forward.recorder import listening, running_recorder
from tracelab.capture.integrations.wrappers import is_sharded
from tracelab.capture.patching import hub
from tracelab.capture.patching.patches import Handler, Level, Patch, Subscription, hold
from tracelab.compat import collectives
from tracelab.ops import Kind, OpInfo
from tracelab.ops.writes import first_argument
from tracelab.records import FindingRecord, Run

# Parts of the names of ops and autograd Functions whose backward pass talks to other ranks.
# Libraries bring their own, so no list of whole names could be complete.
_COLLECTIVES = (
    *("AllReduce", "AllGather", "AllToAll", "AlltoAll", "ReduceScatter", "Broadcast"),
    *("all_reduce", "all_gather", "all_to_all", "reduce_scatter"),
    *("Redistribute", "SyncBatchNorm", "DDPSink"),
)


def patches() -> list[Patch]:
    if not torch.distributed.is_available():
        return []
    is_ready = torch.distributed.is_initialized()
    return _group_patches() if is_ready else [*hub.NEW_PROCESS_GROUP.to(_start)]


@cache
def _group_patches() -> list[Patch]:
    return [*on_collectives(_collective), *hub.WAIT.to(_wait)]


def _start(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if recorder := running_recorder():
        hold(recorder, *_group_patches())
    return original(*args, **kwargs)


def _collective(name: str, original: Any, group: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record a collective as an op that writes to its first argument, unless it is `send`."""
    __tracebackhide__ = True
    if (recorder := listening()) is None:
        return original(group, *args, **kwargs)
    written = None if name == "send" else first_argument
    info = OpInfo(name, Kind.COMPUTE, written, None, "collective", f"torch.distributed.{name}")
    return recorder.record(info, partial(original, group), args, kwargs, sys._getframe(1))


def _wait(original: Any, work: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = original(work, *args, **kwargs)
    if recorder := listening():
        with recorder.writer:
            recorder.tracker.transfers.note_wait(work)
    return result


def why_no_probe(run: Run, notes: GraphNotes, modules: list[nn.Module]) -> FindingRecord | None:
    """A probe runs on this rank alone, so it must not wait for the others."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    # Autograd does not see the functions of `torch.distributed`.
    names = {op.name for op in run.ops if not op.qualified.startswith("torch.distributed.")}
    leaves = (leaf() for note in notes.leaves.values() if (leaf := note.edge(0).leaf))
    if (
        notes.has_nested_passes  # Such a pass runs DDP's hooks on the parameters.
        or any(map(is_sharded, modules))
        or any(type(leaf).__name__ == "DTensor" for leaf in leaves)
        or any(word in name for name in names for word in _COLLECTIVES)
    ):
        message = "No trial backward pass ran: it would have to communicate with other ranks."
        return FindingRecord("probe", "note", message, "Call loss.backward() on every rank.")
    return None


def has_other_ranks() -> bool:
    ranks = torch.distributed
    return ranks.is_available() and ranks.is_initialized() and ranks.get_world_size() > 1


def on_collectives(handler: Handler, *more: str, level: Level = Level.RECORDER) -> list[Patch]:
    """`handler` gets the collective's name, and then what any handler gets."""
    names = collectives.COLLECTIVES | dict(zip(more, more, strict=True))
    points = (point for point in hub.COLLECTIVE.points() if point.name in names)
    return [Subscription(point, partial(handler, names[point.name]), level) for point in points]
