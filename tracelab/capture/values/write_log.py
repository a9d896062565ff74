"""The writes to one storage, and which of them a view of that storage has missed."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy
from numpy.lib.stride_tricks import as_strided

from tracelab.tensors.layouts import Layout, overlap

_FEW_WRITES = 16  # Up to this many are compared with a view one by one.
_MOST_MAPPED = 2**24  # Elements. The map takes four bytes for each.


class LoggedWrite(NamedTuple):
    """One op's write to a storage. `layout` is None where the elements are not known."""

    op: int
    layout: Layout | None
    base: int | None  # If autograd saw the write: the `id` of the tensor that got a new node.


class WriteLog(list[LoggedWrite]):
    """Writes in order. Only `append` may change it.

    In `for row in x: row.mul_(2)` each row has missed all the writes before its own. So a long log
    keeps a map from each element to its last write, and a question costs only the view's size.
    """

    _last_write: Any = None  # By element: the write's place in the log, or -1.
    _mapped = 0  # How many writes the map includes.
    _element_size = 0
    _is_irregular = False  # Some write has no layout that the map could hold.

    def overlapping(self, layout: Layout | None, start: int) -> list[LoggedWrite]:
        """Those from `start` on that wrote to a view. Overwritten ones may be left out."""
        if len(self) - start > _FEW_WRITES and layout and self._update_map(layout):
            places = numpy.unique(self._elements(layout))
            return [self[place] for place in places[places >= start]]
        return [write for write in self[start:] if overlap(layout, write.layout)]

    def has_write_to(self, base: int, start: int) -> bool:
        """Whether a write from `start` on gave this tensor a new autograd node."""
        return any(self[place].base == base for place in range(len(self) - 1, start - 1, -1))

    def _update_map(self, asked: Layout) -> bool:
        """False if the map cannot answer for this view."""
        while self._mapped < len(self) and not self._is_irregular:
            layout = self[self._mapped].layout
            if layout and 0 in layout.size:
                self._mapped += 1
            elif layout and self._make_room_for(layout):
                self._elements(layout)[...] = self._mapped
                self._mapped += 1
            else:
                self._is_irregular, self._last_write = True, None
        return not self._is_irregular and 0 not in asked.size and self._make_room_for(asked)

    def _make_room_for(self, layout: Layout) -> bool:
        self._element_size = self._element_size or layout.element_size
        if layout.element_size != self._element_size or layout.end > _MOST_MAPPED:
            return False
        old = () if self._last_write is None else self._last_write
        if layout.end > len(old):
            self._last_write = numpy.full(min(2 * layout.end, _MOST_MAPPED), -1, numpy.int32)
            self._last_write[: len(old)] = old
        return True

    def _elements(self, layout: Layout) -> Any:
        strides = [stride * self._last_write.itemsize for stride in layout.stride]
        return as_strided(self._last_write[layout.offset :], tuple(layout.size), strides)
