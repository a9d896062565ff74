"""What the updates do to the weights: too much, nothing, or without the optimizer's memory."""

from __future__ import annotations

import math
from collections.abc import Iterable
from itertools import pairwise

import torch

from tracelab.checks.failures.keys import renaming_of
from tracelab.checks.registry import check
from tracelab.checks.report import Findings, report
from tracelab.checks.training.loops import (
    LoopFacts,
    Point,
    StepFindings,
    UpdateSeries,
    has_learned,
    last_level,
    level,
    loop_check,
)
from tracelab.facts.dataflow import Dataflow
from tracelab.facts.describe import dtype_text, listing
from tracelab.facts.loop.training import updates_by_line
from tracelab.records import EventKind, EventRecord, Run, Stats, ValueRecord

# Relative changes of the weights in one update. A healthy one is near 0.001, and up to 0.1.
_TINY, _LARGE, _TOO_LARGE, _VERY_LARGE, _ABSURD = 1e-5, 0.05, 0.1, 1.0, 3.0
_USUAL_RATE = 1e-3
_FEW_ELEMENTS = 0.1
_FLAT = 1e-3  # With no larger gradient, a model may have converged.
_GROWTH = 3  # A loss that grows by this factor has not just met a harder batch.
FEWEST_UPDATES = 20  # Fewer are too few to blame a loop for a lack of progress.


def _rate_text(rates: Iterable[float]) -> str:
    rate = max(rates, default=None)
    return "" if rate is None else f" with a learning rate of {rate:g}"


def _size_text(series: UpdateSeries, change: Point) -> str:
    rates = [rate for step, rate in series.rates if step <= change.step][-1:]
    size = f"{change.value:.2g} times their own size"
    return f"It moves the weights by about {size}{_rate_text(rates)}."


def _name_of(series: UpdateSeries) -> str:
    return series.update.name if series.update else "The update"


@loop_check(
    "update-too-large",
    rank=160,
    explains=["non-finite", "non-finite-gradient", "dead", "exploding", "vanishing"],
    example="""
    -opt = torch.optim.Adam(model.parameters(), lr=3)
    +opt = torch.optim.Adam(model.parameters(), lr=3e-3)
     for _ in range(3):
         opt.zero_grad()
         F.cross_entropy(model(x), y).backward()
         opt.step()
    """,
)
def too_large(loop: LoopFacts) -> StepFindings:
    """A loss that has fallen shows that the size is good enough, whatever it is."""
    for series in (each for each in loop.series if not has_learned(each.losses)):
        if found := _sudden_excess(series) or (len(loop.series) == 1 and _lasting_excess(series)):
            change, effect = found
            # A test of learning rates raises the rate until the loss runs away, and then goes back.
            rates = [rate for _, rate in series.rates]
            is_raised = len(rates) > 2 and all(b > 1.01 * a for a, b in pairwise(rates))
            if is_raised and any(e.kind == EventKind.LOAD for e in loop.run.events[-3:]):
                continue
            yield loop.finding(
                change.step,
                series.update,
                f"{_name_of(series)} makes far too large a change.",
                _size_text(series, change) + effect,
                "Lower the learning rate, or the weight decay if that is large. If the inputs or "
                "targets are far from 1 in size, standardise them.",
            )


def _sudden_excess(series: UpdateSeries) -> tuple[Point, str] | None:
    """The first change after which the loss runs away, and what the loss does, in words."""
    for change in (each for each in series.changes if each.value >= _LARGE):
        losses = [loss for step, loss in series.losses if step >= change.step][:6]
        has_fallen = len(losses) > 1 and losses[-1] < losses[0]
        is_absurd = change.value > _ABSURD and series.has_several_matrices and not has_fallen
        if is_absurd or _diverges(losses, change.value):
            numbers = " -> ".join(f"{loss:.3g}" for loss in losses)
            return change, f" The loss then goes {numbers}." if len(losses) > 1 else ""
    return None


def _lasting_excess(series: UpdateSeries) -> tuple[Point, str] | None:
    """The first of many large changes, under which the loss does not fall."""
    changes, losses = series.changes, series.losses
    if len(changes) < 2 or len(losses) < FEWEST_UPDATES or level(changes[1:]) <= _TOO_LARGE:
        return None
    if losses[0].value - last_level(losses) >= 0.1 * (abs(losses[0].value) or 1):
        return None
    first = next(each for each in changes if each.value > _TOO_LARGE)
    return first, " Later ones are large too, and the loss does not fall. 0.001 is usual."


def _diverges(losses: list[float], change: float) -> bool:
    finite = [loss for loss in losses if math.isfinite(loss)]
    if len(finite) < 2 or min(finite) <= 0 or finite[-1] < _GROWTH * finite[0]:
        return False
    rises = [b > _GROWTH * a for a, b in pairwise(finite)]
    is_steady = any(a and b for a, b in pairwise(rises)) and finite[-1] > 100 * finite[0]
    return change > _VERY_LARGE or is_steady or finite[-1] > 1e4 * finite[0] > 1


@loop_check(
    "update-too-small",
    rank=170,
    follows=["vanishing", "dead", "dying-units"],
    example="""
    -opt = torch.optim.SGD(model.parameters(), lr=1e-12)
    +opt = torch.optim.SGD(model.parameters(), lr=1e-2)
     for _ in range(3):
         opt.zero_grad()
         F.cross_entropy(model(x), y).backward()
         opt.step()
    """,
)
def too_small(loop: LoopFacts) -> StepFindings:
    """The updates are small in a warm-up too, and in a model that has converged."""
    for series in loop.series:
        changes, rates = series.changes, [rate for _, rate in series.rates] or [0.0]
        if len(changes) < 2 or len(series.losses) < FEWEST_UPDATES or has_learned(series.losses):
            continue
        is_warming_up = rates[-1] > max(rates[: len(rates) * 3 // 4], default=0)
        has_far_to_go = (loop.against_chance or 0) > 0.9 or 0 < max(rates) < 1e-6
        if max(each.value for each in changes) < _TINY and has_far_to_go and not is_warming_up:
            yield loop.finding(
                0,
                series.update,
                f"{_name_of(series)} makes far too small a change to learn from.",
                f"{_size_text(series, changes[-1])} 0.001 is usual.",
                "Raise the learning rate."
                if max(rates) < _USUAL_RATE
                else "That learning rate is a usual one, so first mend what makes the gradients "
                "so small.",
            )


@check("update-too-small")
def without_effect(flow: Dataflow) -> Findings:
    run = flow.run
    scheduled = {event.optimizer for event in run.events if event.kind == EventKind.SCHEDULE}
    for events in updates_by_line(run):
        updates = [event.update for event in events if event.update and event.update.optimizer]
        wanted = [p for update in updates for p in update.parameters if p.gradient == "nonzero"]
        rates = {update.learning_rates for update in updates}
        if not wanted or len(rates) > 1 or not wanted[0].value or any(p.moved for p in wanted):
            continue
        rate = max(updates[0].learning_rates, default=None)
        # A warm-up starts from 0, or from next to it.
        if rate is None or (len(updates) < 2 and (events[0].optimizer in scheduled or rate < 1e-7)):
            continue
        weights = [p.value for p in wanted if p.value]
        slope = max(_largest(grad and grad.stats) for grad in map(run.grad, weights))
        evidence, fix, is_sure = "", "Check the settings of the optimizer.", True
        if rate == 0:
            evidence = "Its learning rate is 0 in every update of this run."
            fix = "Check the learning rate, any schedule for it, and that its step() is called."
        elif not _writes_to(run, events[-1], weights):
            # An optimizer may rightly return at once, as LBFGS does when it has converged.
            evidence = f"It writes to none of them. Their largest gradient is {slope:.2g}."
            fix, is_sure = "Make its step() write in place.", len(updates) > 1 and slope > _FLAT
        elif any(_is_below_resolution(rate * min(slope, 1), weight) for weight in weights):
            dtype = weights[0].dtype
            evidence = (
                f"With a learning rate of {rate:g}, every change is lost in the rounding of "
                f"{dtype_text(dtype)}."
            )
            is_half = torch.finfo(dtype).bits < 32
            fix = f"Raise the learning rate{', or keep the weights in float32' * is_half}."
        headline = f"{events[0].name} changes no weight."
        yield report(events[0], headline, evidence, fix, is_sure=is_sure)


def _largest(stats: Stats | None) -> float:
    return max(-(stats.min or 0), stats.max or 0) if stats else 0


def _writes_to(run: Run, event: EventRecord, weights: list[ValueRecord]) -> bool:
    """The event of an optimizer with a closure holds only the last stretch of its work."""
    stretches = (e for e in run.events if e.kind == event.kind and e.optimizer == event.optimizer)
    written = {each for e in stretches for op in run.ops[e.start : e.end] for each in op.writes}
    return any(weight.storage in written for weight in weights)


def _is_below_resolution(step: float, weight: ValueRecord) -> bool:
    return step < torch.finfo(weight.dtype).eps * _largest(weight.stats)


@check("update-too-small")
def lost_in_rounding(flow: Dataflow) -> Findings:
    """Half precision has 3 or 4 digits, so a small step rounds back to the old weight."""
    run = flow.run
    scheduled = {event.optimizer for event in run.events if event.kind == EventKind.SCHEDULE}
    for events in updates_by_line(run):
        # In a small matrix, one update may well change no element at all.
        moving = (e for e in events if e.update and any(p.moved for p in e.update.parameters))
        event = max(moving, key=lambda each: each.index, default=None)
        if event is None or event.update is None:
            continue
        wanted = (p for p in event.update.parameters if p.gradient == "nonzero")
        matrices = [p for p in wanted if p.value and len(p.value.shape) > 1]
        measured = (p for p in matrices if p.changed_share is not None)
        shares = [(p.changed_share or 0) / _share_with_gradient(run, p.value) for p in measured]
        if shares and matrices[0].value and 0 < max(shares) < _FEW_ELEMENTS:
            is_sure = event.optimizer not in scheduled  # A warm-up may be on its way up.
            yield report(
                event,
                f"Most of the change that {event.name} makes is lost in the rounding of "
                f"{dtype_text(matrices[0].value.dtype)}.",
                f"At most {max(*shares, 0.01):.0%} of a matrix's elements that have a gradient "
                f"change{_rate_text(event.update.learning_rates)}.",
                "Keep the weights in float32, and use autocast.",
                severity="warning" if is_sure else "note",
            )


def _share_with_gradient(run: Run, weight: ValueRecord | None) -> float:
    """Most rows of an embedding have none, and stay as they are without any rounding."""
    grad = weight and run.grad(weight)
    return (1 - grad.stats.zeros / grad.numel or 1) if grad and grad.stats else 1


@loop_check(
    "optimizer-reset",
    rank=180,
    example="""
     for _ in range(3):
    -    opt = torch.optim.Adam(model.parameters())
         opt.zero_grad()
         F.cross_entropy(model(x), y).backward()
         opt.step()
    """,
)
def optimizer_reset(loop: LoopFacts) -> StepFindings:
    """Two optimizers may be about to take turns. A watch sees later steps, so it waits for more."""
    for step, first, count in loop.training.remade.values():
        if count >= (3 if loop.is_watch else 2):
            event = first or loop.update
            name = (event and event.update and event.update.optimizer) or "optimizer"
            yield loop.finding(
                step,
                event,
                f"A new {name} is made for each step, so it forgets its running averages.",
                f"{count:,} optimizers each take one step on the same weights.",
                "Make the optimizer once, before the loop.",
            )


@check(
    "weights-not-loaded",
    rank=110,
    example="""
     saved = {f"module.{name}": tensor.clone() for name, tensor in model.state_dict().items()}
    +saved = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
    -model.load_state_dict(saved, strict=False)
    +model.load_state_dict(saved, strict=True)
     model(x)
    """,
)
def weights_not_loaded(flow: Dataflow) -> Findings:
    """To leave out a head is usual. To match no key, or to miss keys by a prefix, is not."""
    for event in flow.run.events:
        if not (keys := event.keys) or not keys.missing:
            continue
        found = renaming_of(keys.missing, keys.unexpected)
        # Beside keys that fit, one name in place of another is likely to be a new head.
        alike = 0 if keys.loaded and found.is_swap else len(found.pairs)
        if keys.loaded and alike <= 2:
            continue
        total = keys.loaded + len(keys.missing)
        evidence = f"strict=False hides that {listing(keys.missing)} keep their old values."
        fix = (
            "Compare the checkpoint's keys with model.state_dict().keys(), and load with "
            "strict=True."
        )
        if alike > 2 or 2 * alike > len(keys.missing):
            evidence, fix = f"{evidence} {found.evidence}", f"{found.fix} Then use strict=True."
        headline = f"load_state_dict loads {keys.loaded or 'none'} of the model's {total} tensors."
        yield report(event, headline, evidence, fix)
