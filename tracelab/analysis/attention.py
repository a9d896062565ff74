"""The steps inside a fused attention op, computed from its kept inputs."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.compat.torch_internals import unobserved
from tracelab.ops import Tag, argument, has_tag, operand
from tracelab.records import OpRecord


class Attention(NamedTuple):
    """Each has the axes (..., heads, queries, keys), and at least single precision."""

    products: Tensor
    scaled: Tensor
    masked: Tensor
    weights: Tensor  # Before dropout.


@unobserved
def attention_of(op: OpRecord) -> Attention:
    """Raises ValueError for another op, or if an input was not kept."""
    if not has_tag(op, Tag.ATTENTION):
        raise ValueError(
            f"{op.name} is no fused attention. Only scaled_dot_product_attention hides its weights."
        )
    query, key, mask = (_kept(op, name) for name in ("query", "key", "attn_mask"))
    assert query is not None and key is not None
    if op.autocast and query.dtype != torch.float64:
        query, key = query.to(op.autocast[1]), key.to(op.autocast[1])
    dtype = torch.promote_types(query.dtype, torch.float32)
    query, key = query.to(dtype), key.to(dtype)
    if argument(op, "enable_gqa") and query.dim() > 2:
        key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)
    scale = argument(op, "scale")
    with torch.autocast("cpu", enabled=False):
        products = query @ key.mT
    masked = scaled = products * (1 / math.sqrt(query.size(-1)) if scale is None else scale)
    if argument(op, "is_causal"):
        is_later = torch.ones(scaled.shape[-2:], dtype=torch.bool, device="cpu").triu(1)
        masked = masked.masked_fill(is_later, -math.inf)
    if mask is not None:
        masked = masked.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else masked + mask
    # torch gives zeros, not NaN, to a query that may see no key.
    is_blind = (masked == -math.inf).all(-1, keepdim=True)
    return Attention(products, scaled, masked, masked.softmax(-1).masked_fill(is_blind, 0))


def _kept(op: OpRecord, name: str) -> Tensor | None:
    if (value := operand(op, name)) is None:
        return None
    if (tensor := value.tensor) is None:
        why = value.contents.absence() if value.contents else "The trace kept only shapes."
        raise ValueError(f"The attention weights need the {name}, which is not there. {why}")
    if tensor.is_nested:
        raise ValueError("The attention weights of nested tensors have no one shape.")
    return tensor.cpu()  # type: ignore[no-any-return]
