"""Training on several ranks: FSDP's gathered parameters, and when a probe would hang."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from tracelab.capture.backward.graph import GraphNotes
from tracelab.capture.integrations.wrappers import is_sharded
from tracelab.capture.observers import CallObserver
from tracelab.capture.values.origins import Origins
from tracelab.records import CallRecord, FindingRecord, Run
from tracelab.tensors.layouts import address_of

# Parts of the names of ops and autograd Functions whose backward pass talks to other ranks.
# Libraries bring their own, so no list of whole names could be complete.
_COLLECTIVES = (
    *("AllReduce", "AllGather", "AllToAll", "AlltoAll", "ReduceScatter", "Broadcast"),
    *("all_reduce", "all_gather", "all_to_all", "reduce_scatter"),
    *("Redistribute", "SyncBatchNorm", "DDPSink"),
)


class ShardedModules(CallObserver):
    """FSDP's pre-hook swaps in whole parameters, and wraps each input to learn of its gradient."""

    def __init__(self, origins: Origins) -> None:
        self.origins = origins

    def hides_pre_hooks(self, module: nn.Module) -> bool:
        return is_sharded(module)

    def pre_hooks_ended(
        self, call: CallRecord, module: nn.Module, given: list[Tensor], received: list[Tensor]
    ) -> None:
        if not is_sharded(module):
            return
        origins = self.origins
        for inner in module.modules():
            if id(inner) in origins.modules.records:
                origins.modules.read(inner)
        origins.read_parameters(call, module)
        for old, new in zip(given, received, strict=False):
            if new is not old and address_of(new) == address_of(old):
                origins.tracker.add_stand_in(new, origins.entry(old))


def why_no_probe(run: Run, notes: GraphNotes, modules: list[nn.Module]) -> FindingRecord | None:
    """A probe runs on this rank alone, so it must not wait for the others."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return None
    names = {op.name for op in run.ops}
    if (
        notes.has_nested_passes  # Such a pass runs DDP's hooks on the parameters.
        or any(map(is_sharded, modules))
        or any(type(leaf).__name__ == "DTensor" for leaf in notes.live_leaves())
        or any(word in name for name in names for word in _COLLECTIVES)
    ):
        message = "No trial backward pass ran: it would have to communicate with other ranks."
        return FindingRecord("probe", "note", message, "Call loss.backward() on every rank.")
    return None
