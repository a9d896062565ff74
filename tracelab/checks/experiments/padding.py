"""Does padding change the prediction for the real tokens?"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from tracelab.checks.experiments.dependence import Dependence, Support
from tracelab.checks.experiments.subjects import (
    Subject,
    along_time,
    attention_mask,
    is_attention,
    where_it_spreads,
)
from tracelab.checks.report import Findings, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.sequences import declared_padding, dense, padded_ends
from tracelab.ops import Tag, has_tag, is_op, operand
from tracelab.records import OpRecord, Severity, ValueRecord


class Padding(NamedTuple):
    """The padded positions in one source of a prediction."""

    source: ValueRecord
    places: Tensor  # For each sequence and position, whether it is padding.
    is_masked: bool  # The code has a mask for it, and so means to leave it out.
    time_axis: int  # In the source.


def find_paddings(flow: Dataflow, subject: Subject) -> list[Padding]:
    """The paddings of the sources that are padded along one axis, and have one batch size."""
    sequences = [source for source in subject.sources if len(source.shape) == 3]
    # Sequences that are sorted by length look padded along both axes, so the output decides.
    count = subject.output.shape[0]
    is_time_first = any(each.shape[0] != count == each.shape[1] for each in sequences)
    for time_axis in (0, 1) if is_time_first else (1, 0):
        if found := list(filter(None, (_padding_of(flow, s, time_axis) for s in sequences))):
            return [each for each in found if len(each.places) == len(found[0].places)]
    return []


def _padding_of(flow: Dataflow, source: ValueRecord, time_axis: int) -> Padding | None:
    lookup = op if has_tag(op := flow.producer(source), Tag.EMBEDDING) else None
    declared = declared_padding(lookup, time_axis) if lookup else None
    if (contents := dense(operand(lookup) if lookup else source)) is None:
        return None
    contents = contents.movedim(time_axis, 1)
    for places in _masked_ends(flow, *contents.shape[:2]):
        # Token types and the mask of a prompt look the same, but lie over real tokens.
        filler = contents[places.to(contents.device)]
        is_filler = len(filler) > 1 and bool((filler == filler[0]).all())
        # Padded features may hold anything. The longest sequence shows which end is meant.
        is_tail = not lookup and time_axis == 1 and not places.any(1).all() and places[:, -1].any()
        if is_filler or is_tail or (declared is not None and torch.equal(places, declared.cpu())):
            return Padding(source, places, True, time_axis)
    if declared is not None and declared.sum() > 1:
        return Padding(source, declared.cpu(), False, time_axis)
    return None


def _masked_ends(flow: Dataflow, count: int, length: int) -> Iterator[Tensor]:
    """The ends of the sequences that any mask in the run marks, or leaves unmarked."""
    alike = (v for v in flow.run.values if v.numel == count * length and v.shape[:1] == (count,))
    for value in islice((v for v in alike if not v.requires_grad and v in flow.from_data), 20):
        mask = dense(value)
        if mask is not None and ((mask == 0) | (mask == 1)).all():
            marked = mask.bool().reshape(count, length).cpu()
            yield from (places for places in (marked, ~marked) if padded_ends(places) is not None)


def choose_real(subject: Subject, paddings: list[Padding], sequence: int) -> Tensor | None:
    """Marks one sequence's predictions in the output, without those at padded positions."""
    shape, count = subject.output.shape, len(paddings[0].places)
    for padding in paddings:
        same = [each.places for each in paddings if each.places.shape == padding.places.shape]
        real = torch.zeros_like(padding.places)
        real[sequence] = ~torch.stack(same).any(0)[sequence]
        real = real if padding.time_axis else real.T
        for leading in (real, real.flatten()):
            if tuple(shape[: leading.dim()]) == leading.shape:
                return leading.reshape(*leading.shape, *[1] * (len(shape) - leading.dim()))
    lengths = {each.places.shape[1] - lost for each in paddings for lost in (0, 1)}
    if shape[0] != count or (len(shape) > 2 and not lengths.isdisjoint(shape[1:])):
        return None
    return (torch.arange(count, device="cpu") == sequence).view(-1, *[1] * (len(shape) - 1))


def padding_matters(
    dependence: Dependence, padding: Padding, sequence: int, supports: dict[ValueRecord, Support]
) -> Findings:
    flow, padded = dependence.flow, padding.places[sequence]
    if padding.source not in supports:
        return
    cells = supports[padding.source].cells.movedim(padding.time_axis, 1)
    # If other sequences are reached, the samples mix, or the output is laid out in another way.
    if not cells[sequence][padded].any() or cells.any(1).sum() > 1:
        return
    pads = set(padded.nonzero().flatten().tolist())
    along = partial(along_time, flow, padding.source, padding.time_axis)

    def touches_padding(value: ValueRecord, support: Support) -> bool | None:
        axes = along(value, support)
        return all(not pads.isdisjoint(indices) for indices in axes) if axes else None

    found = where_it_spreads(dependence, supports, touches_padding)
    if found is None or not (severity := _severity(*found, padding)):
        return
    op, given = found
    axes = along(given, supports[given])
    headline = (
        f"{op.name} takes in the padding, so a prediction depends on how much of it there is."
    )
    fix = _fix(flow, op)
    sees_only_padding = any(pads.issuperset(indices) for indices in axes)
    if padding.is_masked and (sees_only_padding or _fused_mask_hides_real(op, padding)):
        headline = (
            f"The mask is the wrong way round: {op.name} sees only the padding, and no real token."
        )
        fix = (
            "Invert it. In nn.MultiheadAttention and masked_fill True means hide, and in "
            "scaled_dot_product_attention it means keep."
        )
    masking = attention_mask(flow, op) if padding.is_masked else None
    if masking and masking[1].shape[-1] == 1:
        fix = "This mask lies along the queries. Lay it along the keys, which are the last axis."
    blamed = masking[0] if masking and masking[1] in flow.from_data else op
    evidence = (
        f"Sequence {sequence} has {len(pads)} padded of {len(padded)} positions, and the gradient "
        "of its prediction reaches them."
    )
    see = [("where it comes in", op)]
    yield report(blamed, headline, evidence, fix, see=see, is_sure=severity == "warning")


def _fused_mask_hides_real(op: OpRecord, padding: Padding) -> bool:
    """A fused layer's residual also reaches the real tokens, so only its mask can tell."""
    masks = (dense(value) for value in op.inputs if value.shape == padding.places.shape)
    hidden = (mask.cpu() != 0 for mask in masks if mask is not None)
    return has_tag(op, Tag.FUSED) and any(torch.equal(each, ~padding.places) for each in hidden)


def _severity(op: OpRecord, given: ValueRecord, padding: Padding) -> Severity | None:
    numbers = dense(given)
    if numbers is not None and (is_op(op, "sum") or has_tag(op, Tag.CONVOLUTION, Tag.RESHAPES)):
        rows = numbers if numbers.shape[:2] == padding.places.shape else numbers.transpose(1, -1)
        places = padding.places.to(rows.device)
        if rows.shape[:2] == places.shape and not rows[places].any():
            return None  # The padding is zero, and adds nothing.
    # A convolution's edge and a maximum change little, and most code lets them be.
    is_mild = has_tag(op, Tag.CONVOLUTION, Tag.POOLING) or is_op(op, "max", "amax")
    return "note" if is_mild and not (padding.is_masked and is_op(op, "max", "amax")) else "warning"


def _fix(flow: Dataflow, op: OpRecord) -> str:
    if is_attention(flow, op):
        return "Hide the padded keys from this attention with a mask."
    if has_tag(op, Tag.RECURRENT):
        return "Pack the batch with pack_padded_sequence, or take each sequence's last real output."
    if has_tag(op, Tag.SELECTS):
        return "Take each sequence's last real position, at its length - 1."
    return "Leave the padded positions out, as in (h * mask).sum(1) / mask.sum(1)."
