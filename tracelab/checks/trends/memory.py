"""Memory that grows with each step."""

from __future__ import annotations

from itertools import pairwise

from tracelab.checks.loops import Point, StepFindings, level
from tracelab.checks.registry import check
from tracelab.checks.trends.facts import WatchFacts

_LEAST_GROWTH = 64 * 2**20


@check("memory-grows", rank=820, stage="watch")
def memory_grows(watch: WatchFacts) -> StepFindings:
    """An allocator grows at first, and then in jumps. A leak grows in every part of the run."""
    points = [Point(p.step, p.memory) for p in watch.history.curve.points if p.memory is not None]
    points = points[len(points) // 6 :]
    if len(points) < 5:
        return
    parts = [points[len(points) * n // 5 : len(points) * (n + 1) // 5] for n in range(5)]
    levels = [level(part) for part in parts]
    growth = levels[-1] - levels[0]
    if growth > _LEAST_GROWTH and all(b - a > growth / 8 for a, b in pairwise(levels)):
        steps = parts[-1][len(parts[-1]) // 2].step - parts[0][len(parts[0]) // 2].step
        yield watch.finding(
            0,
            "memory-grows",
            None,
            "Memory grows with each step.",
            f"It has grown by {growth / 2**20:,.0f} MB in {steps:,} steps, and steadily.",
            "Look for a list or a cache that keeps tensors from every step. "
            "A replay buffer that is still filling grows like this too.",
        )
