"""A watch's loss over the steps, as SVG."""

from __future__ import annotations

import math
from itertools import groupby

from tracelab.display import svg
from tracelab.facts.loop.history import History, is_finite

_LEFT, _TOP, _WIDTH, _HEIGHT = 76, 28, 520, 130
_LINE, _BAD, _SPIKE = "#1a63c8", "#c5221f", "#b06000"


def curve_plot(history: History) -> str:
    """Without a loss it is of the gradient's norm, and without either it is empty."""
    points = history.plotted()
    name, known = "loss", {p.step: p.loss for p in points if p.loss is not None}
    if not known:
        name = "gradient norm"
        known = {p.step: p.gradient_norm for p in points if p.gradient_norm is not None}
    if not known:
        return ""
    finite = list(filter(is_finite, known.values()))
    low, high = min(finite, default=0.0), max(finite, default=0.0)
    is_log = 0 < 50 * low < high
    last = max(history.step_count - 1, history.failure_step or 0, 1)

    def warp(number: float) -> float:
        return math.log(number) if is_log else number / 2  # The range of halves cannot overflow.

    def x(step: int) -> int:
        return round(_LEFT + _WIDTH * step / last)

    def y(number: float) -> int:
        span = warp(high) - warp(low)
        return round(_TOP + _HEIGHT * ((warp(high) - warp(number)) / span if span else 0.5))

    root, bottom = svg.canvas(), _TOP + _HEIGHT
    svg.add(root, "text", name + ", log scale" * is_log, x=8, y=16, font_weight="bold")
    line: list[str] = []
    keys: list[tuple[str, str]] = []  # The legend's texts, with their colours.
    for is_drawn, stretch in groupby(known, lambda step: is_finite(known[step])):
        steps = list(stretch)
        if is_drawn:  # With round ends, a point between two gaps shows as a dot.
            corners = dict.fromkeys(f"{x(step)} {y(known[step])}" for step in steps)
            line.append(f"M{' '.join(corners)}h0")
        else:
            band = {"x": x(steps[0]) - 1, "width": x(steps[-1]) - x(steps[0]) + 2}
            svg.add(root, "rect", y=_TOP, height=_HEIGHT, fill=_BAD, opacity=0.2, **band)
            keys = keys or [(f"NaN or inf, first at step {steps[0]}", _BAD)]
    svg.add(root, "path", d=f"M{_LEFT} {_TOP}V{bottom}h{_WIDTH}", fill="none", stroke="#999")
    pen = {"stroke_width": 1.5, "stroke_linecap": "round", "stroke_linejoin": "round"}
    svg.add(root, "path", d="".join(line), fill="none", stroke=_LINE, **pen)
    if (failure := history.failure_step) is not None:
        svg.add(root, "path", d=f"M{x(failure)} {_TOP}V{bottom}", stroke=_BAD)
        keys.append((f"| step {failure} failed", _BAD))
    spikes = [step for step in history.spikes if is_finite(known.get(step))]
    for step in spikes:
        svg.add(root, "circle", cx=x(step), cy=y(known[step]), r=3, fill=_SPIKE)
    keys += [("● spike", _SPIKE)] * bool(spikes)
    for number in dict.fromkeys([low, high] if finite else []):
        svg.add(root, "text", f"{number:.3g}", x=_LEFT - 6, y=y(number) + 4, text_anchor="end")
    svg.add(root, "text", "step 0", x=_LEFT, y=bottom + 16)
    svg.add(root, "text", str(last), x=_LEFT + _WIDTH, y=bottom + 16, text_anchor="end")
    legend = svg.add(root, "text", x=_LEFT + _WIDTH, y=16, text_anchor="end")
    for text, colour in keys:
        svg.add(legend, "tspan", text, fill=colour, dx=12)
    return svg.finished(root, _LEFT + _WIDTH + 16, bottom + 26)
