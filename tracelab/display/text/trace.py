"""A trace as plain text, for terminals, logs and notebook previews."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import count, islice
from typing import NamedTuple

from tracelab.checks.runner import checked_text, findings_of
from tracelab.display.text import profile as profile_text
from tracelab.display.text.findings import finding_paragraphs
from tracelab.display.text.layout import IN_PYTHON, Reader, fitting, number_text, table
from tracelab.facts.describe import count_text, module_text
from tracelab.facts.losses.terms import has_loss
from tracelab.facts.modules import parameter_count
from tracelab.facts.siblings import odd_calls
from tracelab.hierarchy.nodes import Node
from tracelab.hierarchy.tree import Hierarchy
from tracelab.records import CallRecord, OpRecord, Run, one_line
from tracelab.storage.schema.reading import OutlineRow
from tracelab.storage.view.outline import TreeOutline, op_row

_MOST_ODD = 3
_SHORTEST_ROW = 30  # Characters. It bounds how many rows are worth measuring.
_ROOM_FOR_NOTES = 300


class Printout(NamedTuple):
    """A text, with the rows of its table and the count of those that did not fit."""

    text: str
    rows: list[OutlineRow]
    left_out: int = 0


def headline(run: Run) -> str:
    facts = [count_text(len(run.ops), "op")]
    if run.calls:
        facts += [count_text(len(run.calls), "module call")]
    if parameters := parameter_count(run):
        facts += [count_text(parameters, "parameter")]
    if kind := run.gradients.kind:
        facts += ["gradients from " + ("a trial pass" if kind == "probe" else "backward()")]
    elif run.ops:
        facts += ["no gradients"]
    return f"{one_line(run.title, 50)}: {', '.join(facts)}"


def verdict(run: Run, reader: Reader = IN_PYTHON) -> str:
    """The findings, or else what was checked."""
    findings = findings_of(run)
    paragraphs = finding_paragraphs(findings, reader.findings, 0.6 * reader.limit)
    if run.ops and all(finding.severity == "note" for finding in findings):
        paragraphs.append(f"Nothing found. {checked_text(run)}")
    return "\n\n".join(paragraphs)


def report(run: Run, tree: Hierarchy | None = None, reader: Reader = IN_PYTHON) -> Printout:
    """The headline, the module tree, and then the findings."""
    if run.profile:
        return Printout(profile_text.report(run), [])
    tree, top, end = tree or Hierarchy(run), headline(run), verdict(run, reader)
    if has_loss(run):
        end += f"\n{reader.loss.format()}."
    listing = module_tree(tree, [tree.root], reader._replace(limit=reader.limit - len(top + end)))
    return listing._replace(text=f"{top}\n{listing.text}".strip() + f"\n\n{end}".rstrip())


def module_tree(tree: Hierarchy, tops: Sequence[Node], reader: Reader) -> Printout:
    """These nodes, as deep as they can go within the limit. An odd module always has its row."""
    inside = (each for each in odd_calls(tree.run) if any(each.call.index in t.calls for t in tops))
    odd = list(islice(inside, _MOST_ODD))
    notes = [f"{module_text(call.module)} is unlike its siblings: {text}." for call, text in odd]
    outline = TreeOutline(tree, [each.call for each in odd])
    room = reader.limit - _ROOM_FOR_NOTES - len("".join(notes))
    rows, left_out, is_whole = _deepest_rows(outline, tops, room)
    if left_out:
        notes.append(f"{count_text(left_out, 'more row')} did not fit. {reader.everything}.")
    if paths := [row.module for row in rows if row.module]:
        path = odd[0].call.module.path if odd else paths[len(paths) // 2]
        how = reader.module.format(reader.quote(path))
        notes.append("Deeper modules are left out. " * (not is_whole) + f"{how}.")
    return Printout("\n".join([*_tree_lines(rows), *notes]), rows, left_out)


def _deepest_rows(
    outline: TreeOutline, tops: Sequence[Node], room: float
) -> tuple[list[OutlineRow], int, bool]:
    """The rows, how many of the first level are left out, and whether none lies deeper."""

    def fits(rows: list[OutlineRow]) -> bool:
        return len("\n".join(_tree_lines(rows))) <= room

    most, entries = int(min(max(room, 0) / _SHORTEST_ROW, 2**31)), list(outline.entries(tops, 1))
    rows = [
        outline.row(e) for at, e in enumerate(entries) if at <= most or outline.holds_odd(e.first)
    ]
    while not fits(rows) and (plain := [row for row in rows[1:] if not row.is_odd]):
        rows = [row for row in rows if row is not plain[-1]]
    if len(rows) < len(entries):
        return rows, len(entries) - len(rows), False
    for depth in count(2):
        deeper = list(islice(outline.entries(tops, depth), most + 1))
        if len(deeper) > most or len(deeper) == len(rows):
            break
        if not fits(more := list(map(outline.row, deeper))):
            break
        rows = more
    return rows, 0, len(deeper) == len(rows)


def op_list(run: Run, ops: Sequence[OpRecord], reader: Reader, within: str = "") -> Printout:
    """As many of the first as fit."""
    most = int(min(len(ops), reader.limit / _SHORTEST_ROW))
    rows = [op_row(run, op, within) for op in ops[:most]]
    # The widths of the columns depend on the rows, so the table is laid out again.
    del rows[max(fitting(_op_lines(rows), reader.limit - _ROOM_FOR_NOTES) - 1, 1) :]
    lines = _op_lines(rows)
    if left_out := len(ops) - len(rows):
        how = reader.ops_from.format(ops[len(rows)].index)
        lines.append(f"{count_text(left_out, 'more op')} did not fit. {how}.")
    return Printout("\n".join(lines), rows, left_out)


def call_text(run: Run, call: CallRecord) -> str:
    ops = run.ops[call.start : call.end]
    listing = op_list(run, ops, IN_PYTHON, call.module.path)
    return f"{module_text(call.module)}: {count_text(len(ops), 'op')}\n{listing.text}".strip()


def _op_lines(rows: list[OutlineRow]) -> list[str]:
    cells, file = [], ""
    for row in rows:
        before, (file, _, line) = file, row.place.rpartition(":")
        place = f":{line}" if file and file == before else row.place
        cells.append([str(row.op), row.label, *_numbers(row), f"{place} {row.expression}".strip()])
    return table([["op", "", *_HEADINGS, "source"], *cells]) if rows else []


def _tree_lines(rows: list[OutlineRow]) -> list[str]:
    cells, open_levels = [], set[int]()  # The levels at which a later row has the same parent.
    for row in reversed(rows):
        trunks = "".join("│  " if at in open_levels else "   " for at in range(1, row.level))
        branch = ("├─ " if row.level in open_levels else "└─ ") * bool(row.level)
        cells.append([trunks + branch + row.label, *_numbers(row)])
        open_levels = {at for at in open_levels if at < row.level} | {row.level}
    return table([["", *_HEADINGS], *reversed(cells)]) if rows else []


_HEADINGS = ("output", "mean", "std", "|grad_output|")


def _numbers(row: OutlineRow) -> list[str]:
    mean = "non-finite" if row.non_finite else number_text(row.mean)
    grad = "non-finite" if row.grad_norm == "nan" else number_text(row.grad_norm)
    return [row.shapes, mean, number_text(row.std), grad]
