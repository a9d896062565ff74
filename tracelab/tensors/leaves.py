"""Looks at a tensor's place in the graph in ways that change nothing, and that no mode sees."""

from __future__ import annotations

from torch import Tensor

from tracelab.compat.torch_internals import base_of, is_view, unobserved

detached = unobserved(Tensor.detach)


def is_leaf(tensor: Tensor) -> bool:
    """After a write, `tensor.is_leaf` would give a view a new autograd node, or raise."""
    if not tensor.requires_grad:
        return True
    return not base_of(tensor).requires_grad if is_view(tensor) else tensor.is_leaf
