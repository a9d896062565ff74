"""The private names through which collectives between ranks start and end."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_C: Any = torch._C


# The methods of a process group through which every collective goes, by the names that users know.
COLLECTIVES = {
    **{name: name for name in ("broadcast", "reduce", "gather", "scatter", "send", "recv")},
    "recv_anysource": "recv",
    **dict.fromkeys(("allreduce", "allreduce_coalesced"), "all_reduce"),
    **dict.fromkeys(("alltoall", "alltoall_base", "all_to_all_single"), "all_to_all"),
    **dict.fromkeys(("allgather", "allgather_coalesced", "_allgather_base"), "all_gather"),
    **dict.fromkeys(("allgather_into_tensor_coalesced", "all_gather_single"), "all_gather"),
    "all_gather_single_coalesced": "all_gather",
    **dict.fromkeys(("reduce_scatter", "_reduce_scatter_base"), "reduce_scatter"),
    **dict.fromkeys(("reduce_scatter_tensor_coalesced", "reduce_scatter_single"), "reduce_scatter"),
    "reduce_scatter_single_coalesced": "reduce_scatter",
}
SET_DEFAULT_GROUP = "_update_default_pg"  # In `distributed_c10d`. `init_process_group` calls it.
# The starts of qualified names: of `dist.all_reduce` and its like, and of functional collectives.
COLLECTIVE_FUNCTIONS = "torch.distributed.distributed_c10d."
COLLECTIVE_OPERATORS = ("_c10d_functional.", "_c10d_functional_autograd.", "c10d_functional.")


def is_arriving(tensor: Tensor) -> bool:
    """Whether it holds the result of a functional collective that nobody has waited for."""
    inner: Any = getattr(tensor, "_local_tensor", tensor)
    return type(inner).__name__ == "AsyncCollectiveTensor" and not inner.completed


def are_functional_collectives_done() -> bool:
    return not _C._distributed_c10d._get_work_registry_size()
