"""Modules that only wrap a model, for parallel training or for checkpointing."""

from __future__ import annotations

import sys

from torch import jit, nn

from tracelab.compat import compiler
from tracelab.compat import torch_internals as internals

_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)


def wrapped_by(module: nn.Module) -> nn.Module | None:
    """The model inside a wrapper. Paths leave the wrapper out."""
    return module.module if isinstance(module, _PARALLEL) else internals.wrapped_child(module)


def is_sharded(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)


def type_name(module: nn.Module) -> str:
    """The name of the class that the user wrote. TorchScript and FSDP swap in their own."""
    if isinstance(module, jit.ScriptModule):
        return str(module.original_name)
    return type(module).__name__.removeprefix("FSDP" if is_sharded(module) else "")


def innermost(module: nn.Module) -> nn.Module:
    """The model inside all wrappers, that of `torch.compile` too."""
    for inner in (wrapped_by(module), compiler.uncompiled(module)):
        if inner is not None:
            return innermost(inner)
    return module
