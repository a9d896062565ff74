"""Where torch keeps the user's hooks."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

_C: Any = torch._C


def tables_of(tensor: Tensor) -> tuple[Any, Any]:
    """The tables of a tensor's gradient hooks and post-accumulate hooks. Each may be None."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def global_tables() -> list[dict[Any, Any]]:
    """The hooks for all modules."""
    return [
        table
        for name, table in vars(nn.modules.module).items()
        if name.startswith("_global_") and table
    ]


def has_backward_hooks(module: nn.Module) -> bool:
    everywhere = nn.modules.module
    own = module._backward_hooks or module._backward_pre_hooks
    return bool(own or everywhere._global_backward_hooks or everywhere._global_backward_pre_hooks)


def on_node(node: Any) -> list[Any]:
    """The Python hooks of an autograd node. Only a handle leads to their table."""
    found = []
    for register in (node.register_prehook, node.register_hook):
        with register(_do_nothing) as handle:
            found += [hook for hook in handle.hooks_dict_ref().values() if hook is not _do_nothing]
    return found


def _do_nothing(*_: object) -> None:
    pass


def ambient_unpack_hook() -> Any:
    """The unpack hook of the enclosing `saved_tensors_hooks` block. None before torch 2.8."""
    ask = getattr(_C._autograd, "_top_saved_tensors_default_hooks", None)
    pair = ask and ask(True)
    return pair and pair[1]


def has_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks or nn.modules.module._global_forward_pre_hooks)


def has_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks)
