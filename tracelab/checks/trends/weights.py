"""Weights that stay as they are, or that move far too much or too little."""

from __future__ import annotations

import statistics

from tracelab.checks.registry import check
from tracelab.checks.trends.course import Course, Trends
from tracelab.facts.describe import count_text, listing, path_text
from tracelab.records import STEPS_TO_CLEAR

# Relative changes of the weights in one update. A healthy one is near 0.001.
_TOO_LARGE, _TOO_SMALL = 0.1, 1e-5
_FEWEST_UPDATES = 20
_NOTHING = 5e-5  # Of the highest learning rate. Four steps down by a tenth are still a schedule.


@check("gradients-unused", stage="watch")
def never_updated(course: Course) -> Trends:
    progress = course.progress
    if (
        not progress.updates
        and progress.passes > 2
        and (progress.steps > 2 or progress.passes > 64)
    ):
        yield course.finding(
            0,
            "gradients-unused",
            course.backward,
            "No update comes, so the weights never change.",
            f"backward() runs {count_text(progress.passes, 'time')}, and nothing moves a weight.",
            "Call optimizer.step() after backward(), with an optimizer that holds these weights.",
        )
    elif progress.updates > 2 and progress.wasted_steps >= progress.updates:
        yield course.finding(
            progress.first_wasted_step,
            "gradients-unused",
            course.backward,
            "Most gradients are cleared before an update has used them.",
            f"That is so in {progress.wasted_steps:,} of {progress.steps:,} steps.",
            "To accumulate gradients, clear them only right after the update.",
        )


@check("gradients-not-cleared", stage="watch")
def never_cleared(course: Course) -> Trends:
    """The first sample cannot show this, and the second may be far away."""
    if course.progress.stale_updates >= STEPS_TO_CLEAR:
        yield course.finding(
            1,
            "gradients-not-cleared",
            course.backward,
            "The gradients are never cleared, so each update also uses those of all earlier steps.",
            f"In steps 1 to {STEPS_TO_CLEAR}, backward() added to those of the step before.",
            "Call optimizer.zero_grad() once in each step.",
        )


@check("never-changes", rank=720, stage="watch")
def never_changes(course: Course) -> Trends:
    progress, sample = course.progress, course.newest
    if progress.unchanged and progress.updates >= _FEWEST_UPDATES:
        calls = (c for c in sample.run.calls if sample.paths.get(c.module) == progress.unchanged[0])
        is_one = len(progress.unchanged) == 1
        names = listing([path_text(path) for path in progress.unchanged])
        yield course.finding(
            0,
            "never-changes",
            next(calls, course.update),
            f"The weights of {names} never change.",
            f"{'It gets' if is_one else 'They get'} gradients, and "
            f"{count_text(progress.updates, 'update')} have left no mark.",
            "Check that an optimizer holds them, with a learning rate above 0. "
            "To keep them fixed, call requires_grad_(False).",
        )


@check("optimizer-reset", stage="watch")
def optimizer_reset(course: Course) -> Trends:
    if (count := course.progress.new_optimizers_in_a_row) >= 3:
        yield course.finding(
            max(course.progress.steps - count - 1, 0),
            "optimizer-reset",
            course.update,
            "A new optimizer is made for each step, so it forgets its running averages.",
            f"{count + 1:,} optimizers each take one step on the same weights.",
            "Make the optimizer once, before the loop.",
        )


@check("update-too-large", stage="watch")
@check("update-too-small", stage="watch")
def update_size(course: Course) -> Trends:
    """A loss that has fallen shows that the size is good enough, whatever it is."""
    changes = [(r.step, r.matrix_change) for r in course.readings if r.matrix_change is not None]
    if len(changes) < 2 or len(course.losses) < 10 or course.has_learned:
        return
    rate = course.learning_rate
    with_rate = "" if rate is None else f", with a learning rate of {rate:g}"
    typical = statistics.median(change for _, change in changes[1:])
    fall = (course.first_loss - course.last_loss) / (abs(course.first_loss) or 1)
    if typical > _TOO_LARGE and fall < 0.1:
        yield course.finding(
            next(step for step, change in changes if change > _TOO_LARGE),
            "update-too-large",
            course.update,
            "The updates are far too large, and the loss does not fall.",
            f"Each moves the weights by about {typical:.2g} times their own size{with_rate}. "
            "A change near 0.001 is usual.",
            "Lower the learning rate, or the weight decay if that is large.",
        )
    elif max(change for _, change in changes) < _TOO_SMALL and _could_be_too_small(course):
        yield course.finding(
            0,
            "update-too-small",
            course.update,
            "The updates are far too small to learn from.",
            f"Each moves the weights by about {typical:.1g} of their own size{with_rate}. "
            "A change near 0.001 is usual.",
            "Raise the learning rate.",
        )


def _could_be_too_small(course: Course) -> bool:
    """The updates are small in a warm-up too, and in a model that has converged."""
    rates = [point.learning_rate or 0 for point in course.history.curve.points]
    is_warming_up = rates[-1] > max(rates[: len(rates) * 3 // 4])
    has_far_to_go = (course.against_chance or 0) > 0.9 or 0 < max(rates) < 1e-6
    return course.progress.updates >= _FEWEST_UPDATES and has_far_to_go and not is_warming_up


@check("learning-rate", rank=710, stage="watch")
def learning_rate_gone(course: Course) -> Trends:
    """A schedule that ends at 0 spends only its last few steps there."""
    points = [
        (p.step, r) for p in course.history.curve.points if (r := p.learning_rate) is not None
    ]
    peak = max((rate for _, rate in points), default=0)
    if not peak or course.progress.has_several_optimizers:
        return
    last_alive = max(at for at, (_, rate) in enumerate(points) if rate > _NOTHING * peak)
    if not (gone := points[last_alive + 1 :]):
        return
    since, (now, rate) = gone[0][0], gone[-1]
    if now - since + 1 >= max(10, now / 5):
        has_converged = bool(course.losses) and course.last_loss < course.first_loss / 100
        yield course.finding(
            since,
            "learning-rate",
            course.update,
            "The learning rate has fallen to nothing, and the training goes on.",
            f"It was {peak:.3g}, and is {rate:.2g} at step {now:,}.",
            "Check the schedule's length, and whether it should step once an epoch, "
            "not once a batch.",
            "note" if has_converged else "warning",
        )
