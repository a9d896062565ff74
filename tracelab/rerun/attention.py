"""Edits the weights inside a fused attention op, by doing the op's later steps again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from tracelab.facts.sequences.fused import open_keys, project_heads
from tracelab.ops import Tag
from tracelab.ops.catalogue import entry_of, find_argument
from tracelab.records import Args, Kwargs

# From weights to the tensors that the op returns.
Remainder = Callable[[Tensor], list[Tensor]]
ArgumentLookup = Callable[[str], Any]


class FusedCall(NamedTuple):
    """What an op got, and the state of the CPU's generator before it ran."""

    args: Args
    kwargs: Kwargs
    random_state: Tensor


def with_other_weights(
    qualified: str, call: FusedCall, results: list[Tensor], change: Callable[[Tensor], Tensor]
) -> list[Tensor]:
    """The results of a call of the op with this name, had it used `change(weights)`.

    An element that the change does not reach keeps the fused kernel's own round-off.
    """
    entry = entry_of(qualified)
    argument = partial(find_argument, entry, call.args, call.kwargs)
    is_plain = Tag.ATTENTION in entry.spec.tags
    weights, rest = _of_plain_op(argument, call) if is_plain else _of_layer(argument)
    edited = []
    for fused, old, new in zip(results, rest(weights), rest(change(weights)), strict=False):
        numbers, old = fused.detach(), old.detach()
        room = 2 * torch.finfo(fused.dtype).eps ** 0.5 * numbers.nan_to_num(0, 0, 0).abs().max()
        if ((old - numbers).abs() > room).any():
            raise RuntimeError(
                f"The steps of {entry.spec.name}, done one by one, do not give its result. "
                "So its weights cannot be edited."
            )
        numbers = torch.where(new == old, numbers, new.detach())
        edited.append(fused.clone().copy_(numbers + (new - new.detach()).nan_to_num(0, 0, 0)))
    return edited


def _weights(query: Tensor, key: Tensor, mask: Tensor | None, **options: Any) -> Tensor:
    """With the identity for values, torch's own op gives its weights."""
    count = key.size(-2)
    identity = torch.eye(count, dtype=key.dtype, device=key.device).expand(*key.shape[:-1], count)
    return F.scaled_dot_product_attention(query, key, identity, mask, **options)


def _of_plain_op(argument: ArgumentLookup, call: FusedCall) -> tuple[Tensor, Remainder]:
    options = {name: argument(name) for name in ("is_causal", "scale", "enable_gqa")}
    weights = _weights(argument("query"), argument("key"), argument("attn_mask"), **options)
    values = argument("value")
    if options["enable_gqa"] and values.dim() > 2:
        values = values.repeat_interleave(weights.size(-3) // values.size(-3), -3)
    kept = torch.ones_like(weights)
    if share := argument("dropout_p"):
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(call.random_state)
            kept = F.dropout(kept, share)
    return weights, lambda weights: [(weights * kept) @ values]


def _of_layer(argument: ArgumentLookup) -> tuple[Tensor, Remainder]:
    """nn.MultiheadAttention, or nn.TransformerEncoderLayer, at inference."""
    given, is_encoder = argument("input"), argument("key") is None

    def linear(x: Tensor, weight: str, bias: str) -> Tensor:
        return F.linear(x, argument(weight), argument(bias))

    def norm(x: Tensor, number: int, is_before: bool) -> Tensor:
        if not is_encoder or argument("norm_first") != is_before:
            return x
        gain, shift = argument(f"norm_weight_{number}"), argument(f"norm_bias_{number}")
        return F.layer_norm(x, x.shape[-1:], gain, shift, argument("eps"))

    sources = [given, argument("key"), argument("value")]
    query, key, values = project_heads(
        [norm(given, 1, True)] * 3 if is_encoder else sources,
        *map(argument, ("qkv_weight", "qkv_bias", "num_heads")),
    )

    def rest(weights: Tensor) -> list[Tensor]:
        x = linear((weights @ values).transpose(-2, -3).flatten(-2), "proj_weight", "proj_bias")
        if not is_encoder:
            return [x, weights.mean(-3) if argument("average_attn_weights") else weights]
        x = norm(given + x, 1, False)
        hidden = linear(norm(x, 2, True), "ffn_weight_1", "ffn_bias_1")
        hidden = F.gelu(hidden) if argument("use_gelu") else F.relu(hidden)
        return [norm(x + linear(hidden, "ffn_weight_2", "ffn_bias_2"), 2, False)]

    return _weights(query, key, open_keys(argument("mask"), argument("mask_type"))), rest
