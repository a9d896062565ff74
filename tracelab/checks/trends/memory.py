"""Memory that grows with each step."""

from __future__ import annotations

from dataclasses import replace
from itertools import pairwise

from tracelab.checks.registry import check
from tracelab.checks.report import capital, sized
from tracelab.checks.trends.course import Course, Point, Trends, level
from tracelab.facts.dataflow import Dataflow

_FEWEST_STEPS = 20
_LEAST_GROWTH = 64 * 2**20


@check("graph-kept", stage="watch")
def graphs_kept(course: Course) -> Trends:
    sample, kept = course.newest, course.progress.kept_graphs
    if sample.carried:
        users = Dataflow(sample.run).consumers(sample.carried)
        yield course.finding(
            1,
            "graph-kept",
            next((op for op in users if any(v.requires_grad for v in op.outputs)), None),
            f"{capital(sized(sample.run, sample.carried))} is carried from step to step with "
            "its graph.",
            "So the graphs of all earlier steps stay alive, and memory grows with each one.",
            "Add up plain numbers, as in total += loss.item(), or cut the graph with .detach().",
        )
    elif kept and kept.steps >= _FEWEST_STEPS:
        found = course.finding(
            kept.first_step,
            "graph-kept",
            None,
            "This result is kept from each step, with its graph.",
            f"Those of at least {kept.steps:,} steps are still held, so memory grows with "
            "each one.",
            "Keep loss.item() or tensor.detach(), not the tensor itself.",
        )
        yield found._replace(record=replace(found.record, source=kept.source))


@check("memory-grows", rank=820, stage="watch")
def memory_grows(course: Course) -> Trends:
    """An allocator grows at first, and then in jumps. A leak grows in every part of the run."""
    points = [Point(p.step, p.memory) for p in course.history.curve.points if p.memory is not None]
    points = points[len(points) // 6 :]
    if len(points) < 5:
        return
    parts = [points[len(points) * n // 5 : len(points) * (n + 1) // 5] for n in range(5)]
    levels = [level(part) for part in parts]
    growth = levels[-1] - levels[0]
    if growth > _LEAST_GROWTH and all(b - a > growth / 8 for a, b in pairwise(levels)):
        steps = parts[-1][len(parts[-1]) // 2].step - parts[0][len(parts[0]) // 2].step
        yield course.finding(
            0,
            "memory-grows",
            None,
            "Memory grows with each step.",
            f"It has grown by {growth / 2**20:,.0f} MB in {steps:,} steps, and steadily.",
            "Look for a list or a cache that keeps tensors from every step. "
            "A replay buffer that is still filling grows like this too.",
        )
