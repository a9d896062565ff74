"""A sweep as a picture or as text: bars, or with an axis a heatmap."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from xml.etree.ElementTree import Element

from tracelab.display.svg import CHARACTER, INK, add, canvas, clipped, finished
from tracelab.records import SourceRange

_ROW, _MOST_WIDTH, _TOP = 18, 560, 44
_LONGEST_NAME = 44
_LOWER, _HIGHER = (33, 102, 172), (202, 72, 24)


@dataclass(frozen=True)
class SweepPlot:
    """The metric of each edited run, drawn as its distance from that of a run with no edit."""

    title: str
    names: list[str]  # One for each row.
    columns: list[str] | None  # None for bars. Without names, they are numbered.
    rows: list[list[float]]
    baseline: float  # NaN if there is none.
    sources: list[SourceRange | None]  # For each row, the expression whose value was edited.

    def text(self) -> str:
        width = max(map(len, self.names))
        lines = [
            f"{name:<{width}} {' '.join(f'{number:>10.4g}' for number in row)}"
            for name, row in zip(self.names, self.rows, strict=True)
        ]
        return "\n".join([self._heading, *lines])

    def verdict(self) -> tuple[str, SourceRange | None]:
        """A sentence on the edit that moved the metric furthest, and its expression."""
        cells = [
            (abs(number - self._middle), row, at)
            for row, numbers in enumerate(self.rows)
            for at, number in enumerate(numbers)
            if not math.isnan(number)
        ]
        if not cells or not math.isfinite(self.baseline):
            return self._heading, None
        distance, row, at = max(cells, key=lambda cell: cell[0])
        is_whole = len(cells) == sum(map(len, self.rows))
        runs = self.title + ("" if is_whole else ". Of those that gave a number")
        if not distance:
            return f"{runs}: none moves the metric from {self.baseline:.4g}.", None
        column = "" if self.columns is None else f" at {self.columns[at] if self.columns else at}"
        move = f"from {self.baseline:.4g} to {self.rows[row][at]:.4g}"
        edit = f"the edit of {self.names[row]}{column}"
        return f"{runs}: {edit} moves the metric most, {move}.", self.sources[row]

    def svg(self) -> str:
        names = [clipped(name, _LONGEST_NAME) for name in self.names]
        left = 14 + CHARACTER * max(map(len, names))
        root = canvas()
        add(root, "text", self._heading, x=8, y=16)
        for row, name in enumerate(names):
            add(root, "text", name, x=left - 6, y=_TOP + _ROW * row + 13, text_anchor="end")
        below = self._bars(root, left) if self.columns is None else self._cells(root, left)
        return finished(root, left + _MOST_WIDTH + 16, _TOP + _ROW * len(names) + below)

    @property
    def _heading(self) -> str:
        return f"{self.title}. With no edit the metric is {self.baseline:.4g}."

    @property
    def _middle(self) -> float:
        return self.baseline if math.isfinite(self.baseline) else 0.0

    @cached_property
    def _reach(self) -> float:
        numbers = (n for row in self.rows for n in row if math.isfinite(n))
        return max((abs(number - self._middle) for number in numbers), default=0.0)

    def _share(self, number: float) -> float:
        """From -1 to 1: how far a number is from the middle, against the furthest."""
        return (number - self._middle) / (self._reach or 1)

    def _bars(self, root: Element, left: float) -> float:
        """Returns the room that it needs below the rows."""
        add(root, "text", "Each bar runs from there to the metric of one edited run.", x=8, y=32)
        zero, half = left + _MOST_WIDTH / 2, _MOST_WIDTH / 2 - 70
        for row, (number,) in enumerate(self.rows):
            share = self._share(number) if math.isfinite(number) else 0
            end, top = zero + half * share, _TOP + _ROW * row
            size, fill = {"width": abs(end - zero), "height": _ROW - 4}, math.copysign(1, share)
            add(root, "rect", x=min(zero, end), y=top + 2, fill=_colour(fill), **size)
            side = {"x": end - 4, "text_anchor": "end"} if share < 0 else {"x": end + 4}
            add(root, "text", f"{number:.4g}", y=top + 13, **side)
        add(root, "path", d=f"M{zero} {_TOP}v{_ROW * len(self.rows)}", stroke=INK)
        return 8

    def _cells(self, root: Element, left: float) -> float:
        count = len(self.rows[0])
        numbers = [n for row in self.rows for n in row if math.isfinite(n)] or [self._middle]
        key = f"From {min(numbers):.4g} to {max(numbers):.4g}. Blue is lower, and red higher."
        add(root, "text", f"{key} Grey has no number.", x=8, y=32)
        width = min(_MOST_WIDTH / count, 44)
        labels = [clipped(each, 16) for each in self.columns or map(str, range(count))]
        for row, numbers in enumerate(self.rows):
            for at, number in enumerate(numbers):
                fill = _colour(self._share(number)) if math.isfinite(number) else "#bbb"
                x, y = left + width * at, _TOP + _ROW * row
                cell = add(root, "rect", fill=fill, x=x, y=y, width=width, height=_ROW)
                add(cell, "title", clipped(f"{self.names[row]}, {labels[at]}: {number:.4g}", 120))
        for at in range(0, count, math.ceil(12 / width)):
            x, y = left + width * (at + 0.5) + 4, _TOP + _ROW * len(self.rows) + 6
            upright = f"translate({x} {y}) rotate(-90)"
            add(root, "text", labels[at], transform=upright, text_anchor="end")
        return 14 + CHARACTER * max(map(len, labels))


def _colour(share: float) -> str:
    channels = (255 + abs(share) * (each - 255) for each in (_LOWER if share < 0 else _HIGHER))
    return "rgb({:.0f},{:.0f},{:.0f})".format(*channels)
