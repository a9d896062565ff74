"""Where a profiled step spends its time. Slow is not wrong, so most of these are notes."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import replace
from statistics import median_low

from tracelab.checks.registry import check
from tracelab.checks.report import Findings, report
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import count_text, seconds_text
from tracelab.ops import Tag, argument, has_tag, is_op
from tracelab.ops.catalogue import index_parts
from tracelab.records import (
    EventKind,
    FindingRecord,
    OpRecord,
    Place,
    ValueRecord,
    site_of,
    source_of,
)
from tracelab.records.profile import ExpressionRecord, ProfileRecord

_LEAST_SECONDS = 0.005  # Less than this is worth no word, whatever its share.
_MANY_CALLS, _TINY_SECONDS, _MANY_SYNCS = 32, 50e-6, 8


def _profile_of(flow: Dataflow) -> ProfileRecord:
    assert flow.run.profile is not None
    return flow.run.profile


@check(
    "slow-loader",
    rank=850,
    stage="profile",
    example="""
     import time
     def batches():
         while True:
    -        time.sleep(0.05)
             yield x
     loader = batches()
     t = tracelab.profile(lambda: model(next(loader)).sum().backward())
    """,
)
def slow_loader(flow: Dataflow) -> Findings:
    profile = _profile_of(flow)
    waited, whole = profile.phases.get("loader", 0), profile.seconds or 0
    if waited < max(_LEAST_SECONDS, whole / 3):
        return
    fetch = next((each for each in flow.run.events if each.kind == EventKind.FETCH), None)
    found = report(
        fetch,
        f"The model waits for its data for {waited / whole:.0%} of the step.",
        f"That is {seconds_text(waited)} of {seconds_text(whole)}.",
        "Prepare the samples once, ahead of training, or in the background, as a DataLoader does "
        "with num_workers.",
        severity="warning" if waited > max(whole / 2, 4 * _LEAST_SECONDS) else "note",
    )
    lines = [
        each.source for each in profile.loading if each.source and each.share * whole > waited / 3
    ]
    if lines and lines[0] != found.source:
        places = [Place(found.source, "where the model waits")] if found.source else []
        found = replace(found, source=lines[0], places=tuple(places))
    yield found


@check(
    "slow-expression",
    rank=852,
    stage="profile",
    example="""
     table = nn.Parameter(torch.randn(20_000, 128))
     def step():
    -    rows = torch.stack([table[i] for i in range(24)])
    +    rows = F.embedding(torch.arange(24), table, sparse=True)
         rows.sum().backward()
         table.grad = None
     t = tracelab.profile(step)
    """,
)
def slow_expression(flow: Dataflow) -> Findings:
    profile = _profile_of(flow)
    for each in profile.expressions[:1]:
        if (
            each.share < 0.5
            or each.share * (profile.seconds or 0) < _LEAST_SECONDS
            or _is_tiny(each, profile)
        ):
            return
        ways = {"forward": each.forward_seconds, "backward": each.backward_seconds}
        parts = " and ".join(f"{seconds_text(part)} {way}" for way, part in ways.items() if part)
        what = {"Python": "line", "compiled": "compiled code"}.get(each.name, each.name)
        headline, fix = f"This {what} takes {each.share:.0%} of the step.", ""
        evidence = f"That is {parts}, in {count_text(each.calls, 'call')}." * (
            None not in ways.values()
        )
        if each.name == "Python":
            evidence = f"That is {seconds_text(each.share * (profile.seconds or 0))}."
        elif _is_nearly_all_backward(each, profile):
            headline = f"{headline[:-1]}, nearly all of it in the backward pass."
            if (
                each.calls > 1
                and each.op is not None
                and has_tag(flow.run.ops[each.op], Tag.SELECTS)
            ):
                evidence += " The backward of each makes a gradient as large as the whole tensor."
                fix = "Take all the parts in one call, with a tensor of indices or with unbind()."
        yield _at(each, headline, evidence.strip(), fix)


def _is_nearly_all_backward(each: ExpressionRecord, profile: ProfileRecord) -> bool:
    """Where its forward time is unknown, the plain step's time outside backward bounds it."""
    seconds, forward = profile.seconds or 0, each.forward_seconds
    if forward is None:
        forward = seconds - profile.phases.get("backward", 0)
    return forward < 0.1 * each.share * seconds


@check(
    "tiny-ops",
    rank=854,
    stage="profile",
    example="""
     rows = torch.randn(3000, 4)
     def step():
    -    torch.stack([row.square().sum() for row in rows])
    +    rows.square().sum(1)
     t = tracelab.profile(step)
    """,
)
def tiny_ops(flow: Dataflow) -> Findings:
    """The layers of a deep model also run one line many times, but each in a module of its own."""
    profile, run = _profile_of(flow), flow.run
    counts = Counter((site_of(op.stack), op.name, run.path_of(op)) for op in flow.ops)
    looped = []
    for each in (e for e in profile.expressions if e.op is not None and _is_tiny(e, profile)):
        op = run.ops[each.op or 0]
        looped += [each] * (counts[site_of(op.stack), op.name, run.path_of(op)] >= _MANY_CALLS)
    share = sum(each.share for each in looped)
    if share >= 0.4 and share * (profile.seconds or 0) >= _LEAST_SECONDS / 5:
        yield _at(
            looped[0],
            f"A Python loop runs {sum(each.calls for each in looped):,} tiny ops a step.",
            f"This one runs {looped[0].calls:,} times. The calls cost more than their work.",
            "Work on whole tensors, use a fused layer such as nn.GRU, or compile the loop.",
        )


@check(
    "host-sync",
    rank=856,
    stage="profile",
    example="""
     def step():
         hits = model(x).argmax(1) == y
    -    return sum(hit.item() for hit in hits)
    +    return hits.sum().item()
     t = tracelab.profile(step)
    """,
)
def host_sync(flow: Dataflow) -> Findings:
    """On the CPU nothing waits, so there it is a note of what would on a GPU.

    The traced step may be a rare one, so the other steps must call the expression often too.
    """
    profile, by_place = _profile_of(flow), defaultdict(list)
    for op in filter(_waits_for_device, flow.ops):
        if any(str(value.device) == profile.device for value in op.inputs):
            by_place[source_of(op.stack)].append(op)
    steps = [Counter((site_of(op.stack), op.name) for op in flow.ops), *profile.calls]
    on_cpu = profile.device == "cpu"
    for ops in sorted(by_place.values(), key=len, reverse=True):
        keys = {(site_of(op.stack), op.name) for op in ops}
        calls = [sum(step[key] for key in keys) for step in steps]
        if min(len(ops), median_low(calls)) < _MANY_SYNCS:
            continue
        waits = "On a GPU the host would wait" if on_cpu else "The host waits"
        varies = min(calls) < max(calls)
        which = "one" if varies else "each"
        yield report(
            ops[0],
            f"{waits} for the device here, {len(ops):,} times in {which} step.",
            f"In {len(calls)} steps it ran from {min(calls):,} to {max(calls):,} times each. "
            * varies
            + "Python needs the result or its size, so no more work can be queued meanwhile.",
            "Keep the numbers in a tensor, and read them once after the loop.",
            severity="note" if on_cpu else "warning",
        )


def _waits_for_device(op: OpRecord) -> bool:
    """It hands numbers to Python, or the size of its result depends on them."""
    if has_tag(op, Tag.READS_OUT) or is_op(
        op,
        "nonzero",
        "argwhere",
        "masked_select",
        "unique_consecutive",
        "bincount",
        "cpu",
    ):
        return True
    if op.name == "unique":  # It is written in Python, so the catalogue does not know it.
        return True
    if is_op(op, "getitem"):
        parts = (part for part in index_parts(op) if isinstance(part, ValueRecord))
        return any("bool" in str(part.dtype) or not part.shape for part in parts)
    if is_op(op, "repeat_interleave"):
        return len(op.inputs) > 1 and argument(op, "output_size") is None
    moves = is_op(op, "to") and not argument(op, "non_blocking") and op.outputs
    return bool(moves) and str(op.outputs[0].device) == "cpu" != str(op.inputs[0].device)


def _is_tiny(each: ExpressionRecord, profile: ProfileRecord) -> bool:
    return (
        each.calls >= _MANY_CALLS
        and each.share * (profile.seconds or 0) < each.calls * _TINY_SECONDS
    )


def _at(each: ExpressionRecord, headline: str, evidence: str, fix: str) -> FindingRecord:
    return FindingRecord("", "note", headline, fix, each.op, None, each.source, evidence.strip())
