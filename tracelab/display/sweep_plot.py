"""A sweep as a picture or as text: bars, or with an axis a heatmap."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from xml.etree import ElementTree

_ROW, _CHARACTER, _MOST_WIDTH, _TOP = 18, 6.7, 560, 44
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

    def text(self) -> str:
        width = max(map(len, self.names))
        lines = [
            f"{name:<{width}} {' '.join(f'{number:>10.4g}' for number in row)}"
            for name, row in zip(self.names, self.rows, strict=True)
        ]
        return "\n".join([self._heading, *lines])

    def svg(self) -> str:
        """It has its own background, since a notebook shows it as an image in either theme."""
        names = [_clipped(name, _LONGEST_NAME) for name in self.names]
        left = 14 + _CHARACTER * max(map(len, names))
        root = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        root.attrib |= {"font-family": "monospace", "font-size": "11", "fill": "#222"}
        _add(root, "rect", width="100%", height="100%", fill="white")
        _add(root, "text", self._heading, x=8, y=16)
        for row, name in enumerate(names):
            _add(root, "text", name, x=left - 6, y=_TOP + _ROW * row + 13, text_anchor="end")
        below = self._bars(root, left) if self.columns is None else self._cells(root, left)
        root.set("width", f"{left + _MOST_WIDTH + 16:g}")
        root.set("height", f"{_TOP + _ROW * len(names) + below:g}")
        return ElementTree.tostring(root, "unicode")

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

    def _bars(self, root: ElementTree.Element, left: float) -> float:
        """Returns the room that it needs below the rows."""
        _add(root, "text", "Each bar runs from there to the metric of one edited run.", x=8, y=32)
        zero, half = left + _MOST_WIDTH / 2, _MOST_WIDTH / 2 - 70
        for row, (number,) in enumerate(self.rows):
            share = self._share(number) if math.isfinite(number) else 0
            end, top = zero + half * share, _TOP + _ROW * row
            size, fill = {"width": abs(end - zero), "height": _ROW - 4}, math.copysign(1, share)
            _add(root, "rect", x=min(zero, end), y=top + 2, fill=_colour(fill), **size)
            side = {"x": end - 4, "text_anchor": "end"} if share < 0 else {"x": end + 4}
            _add(root, "text", f"{number:.4g}", y=top + 13, **side)
        _add(root, "path", d=f"M{zero} {_TOP}v{_ROW * len(self.rows)}", stroke="#222")
        return 8

    def _cells(self, root: ElementTree.Element, left: float) -> float:
        count = len(self.rows[0])
        numbers = [n for row in self.rows for n in row if math.isfinite(n)] or [self._middle]
        key = f"From {min(numbers):.4g} to {max(numbers):.4g}. Blue is lower, and red higher."
        _add(root, "text", f"{key} Grey has no number.", x=8, y=32)
        width = min(_MOST_WIDTH / count, 44)
        labels = [_clipped(each, 16) for each in self.columns or map(str, range(count))]
        for row, numbers in enumerate(self.rows):
            for at, number in enumerate(numbers):
                fill = _colour(self._share(number)) if math.isfinite(number) else "#bbb"
                x, y = left + width * at, _TOP + _ROW * row
                cell = _add(root, "rect", fill=fill, x=x, y=y, width=width, height=_ROW)
                _add(cell, "title", _clipped(f"{self.names[row]}, {labels[at]}: {number:.4g}", 120))
        for at in range(0, count, math.ceil(12 / width)):
            x, y = left + width * (at + 0.5) + 4, _TOP + _ROW * len(self.rows) + 6
            upright = f"translate({x} {y}) rotate(-90)"
            _add(root, "text", labels[at], transform=upright, text_anchor="end")
        return 14 + _CHARACTER * max(map(len, labels))


def _add(
    parent: ElementTree.Element, tag: str, text: str = "", /, **attributes: object
) -> ElementTree.Element:
    named = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
    element = ElementTree.SubElement(parent, tag, named)
    element.text = text
    return element


def _colour(share: float) -> str:
    channels = (255 + abs(share) * (each - 255) for each in (_LOWER if share < 0 else _HIGHER))
    return "rgb({:.0f},{:.0f},{:.0f})".format(*channels)


def _clipped(text: str, most: int) -> str:
    """XML cannot hold control characters, and a token may well be one."""
    text = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    return text if len(text) <= most else f"…{text[1 - most :]}"
