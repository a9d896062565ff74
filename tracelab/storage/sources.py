"""Files, sites, stacks and findings as rows. A trace file and a view write them alike."""

from __future__ import annotations

from dataclasses import dataclass, field

from tracelab.records import Document, FindingRecord, SourceRange, Stack, source_of
from tracelab.storage.fields import copy_fields
from tracelab.storage.schema.common import FileRow, FindingRow, PlaceRow, SiteRow, StackRow

_CONTEXT_LINES = 5


@dataclass
class SourceNumbers:
    """The index of each file, site and stack. All pieces of one view share them."""

    files: dict[Document, int] = field(default_factory=dict)
    sites: dict[tuple[Document, int, int, int, int], int] = field(default_factory=dict)
    stacks: dict[tuple[int | None, int | None], int] = field(default_factory=dict)


class SourceTables:
    """Each method adds the rows that its argument needs, and returns the row or its index."""

    def __init__(self, numbers: SourceNumbers) -> None:
        self.files: dict[int, FileRow] = {}
        self.sites: dict[int, SiteRow] = {}
        self.stacks: dict[int, StackRow] = {}
        self._numbers = numbers
        self._frames: dict[tuple[int, int, int | None], int] = {}  # By code, offset and caller.
        # By the `id` of a stack. The entry holds the stack, so that no other can get that `id`.
        self._known: dict[int, tuple[Stack, int]] = {}

    def stack(self, stack: Stack) -> int | None:
        """Only the frames that no earlier stack shares are looked at."""
        if stack and (caller := self._known.get(id(stack[2]))):  # Most ops of a loop end here.
            if (index := self._frames.get((id(stack[0]), stack[1], caller[1]))) is not None:
                return index
        frames = []
        while stack and id(stack) not in self._known:
            frames.append(stack)
            stack = stack[2]
        outer, numbers = stack and self._known[id(stack)][1], self._numbers.stacks
        for frame in reversed(frames):
            key = id(frame[0]), frame[1], outer
            if (index := self._frames.get(key)) is None:
                site = self.site(source_of(frame))
                index = self._frames[key] = numbers.setdefault((site, outer), len(numbers))
                self.stacks[index] = StackRow(site, outer)
            self._known[id(frame)], outer = (frame, index), index
        return outer

    def site(self, source: SourceRange | None) -> int | None:
        return self.known_site(source) if source else None

    def known_site(self, source: SourceRange) -> int:
        span = source.line, source.col, source.end_line, source.end_col
        numbers = self._numbers.sites
        index = numbers.setdefault((source._document, *span), len(numbers))
        if index not in self.sites:
            self.sites[index] = SiteRow(self._file(source), *span, source._function)
        return index

    def _file(self, source: SourceRange) -> int:
        document, numbers = source._document, self._numbers.files
        index = numbers.setdefault(document, len(numbers))
        if index not in self.files:
            lines = dict(document.lines) if document.is_cell else {}
            self.files[index] = copy_fields({}, FileRow, document, lines=lines)
        around = range(source.line - _CONTEXT_LINES, source.end_line + _CONTEXT_LINES + 1)
        self.files[index].lines.update(
            (number, document.lines[number]) for number in around if number in document.lines
        )
        return index

    def finding(self, finding: FindingRecord) -> FindingRow:
        places = [PlaceRow(self.known_site(source), label) for source, label in finding.places]
        return copy_fields({}, FindingRow, finding, site=self.site(finding.source), places=places)
