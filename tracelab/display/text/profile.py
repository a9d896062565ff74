"""A profile as plain text."""

from __future__ import annotations

import math
import os
from collections import Counter

from tracelab.checks.runner import findings_of
from tracelab.display.text.findings import finding_paragraphs
from tracelab.display.text.layout import Reader, table
from tracelab.facts.describe import bytes_text, count_text, listing, path_text, seconds_text
from tracelab.facts.profiles import grouped_blocks
from tracelab.records import Run, SourceRange, one_line
from tracelab.records.profile import ProfileRecord

_IN_PYTHON = Reader(
    findings="p.findings has them all", everything="p.blocks and p.expressions have them all"
)
_ROWS = 6


def headline(run: Run) -> str:
    profile = run.profile
    assert profile is not None
    facts = [f"{seconds_text(profile.seconds)} a step"] if profile.seconds else []
    if profile.peak_bytes is not None:
        about = "an estimate of " * profile.is_estimate
        facts.append(f"{about}{bytes_text(profile.peak_bytes)} at the peak on {profile.device}")
    facts.append(f"from {count_text(profile.runs, 'run')}")
    return f"{one_line(run.title, 50)}: {', '.join(facts)}"


def report(run: Run, reader: Reader = _IN_PYTHON) -> str:
    """The findings, the time, the memory, and what the figures leave out."""
    findings = finding_paragraphs(findings_of(run), reader.findings, 0.4 * reader.limit)
    return "\n\n".join(filter(None, [headline(run), *findings, figures(run, reader)]))


def figures(run: Run, reader: Reader = _IN_PYTHON) -> str:
    profile = run.profile
    assert profile is not None
    most = None if reader.limit == math.inf else _ROWS
    parts = [_time(profile, most), _memory(profile, most)]
    is_cut = most and max(len(profile.expressions), len(grouped_blocks(profile))) > most
    notes = [*profile.remarks, *[f"Smaller rows are left out. {reader.everything}."] * bool(is_cut)]
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def _time(profile: ProfileRecord, most: int | None) -> str:
    if not profile.seconds:
        return ""
    phases = (f"{name} {seconds_text(part)}" for name, part in profile.phases.items() if part)
    rows = [["forward", "backward", "calls", "op", "module", "expression"]]
    for each in profile.expressions[:most]:
        times = (
            "?" if s is None else seconds_text(s) if s else ""
            for s in (each.forward_seconds, each.backward_seconds)
        )
        rows.append(
            [
                *times,
                f"{each.calls:,}",
                each.name,
                one_line(each.module or "", 30),
                _place(each.source),
            ]
        )
    return "\n".join([f"Time: {', '.join(phases)}", *(table(rows, "  ") if rows[1:] else ())])


def _memory(profile: ProfileRecord, most: int | None) -> str:
    if not profile.blocks:
        return ""
    kinds = Counter[str]()
    for block in profile.blocks:
        kinds[block.kind] += block.bytes
    rows = [["bytes", "blocks", "kind", "held by", "made by"]]
    for block, count in grouped_blocks(profile)[:most]:
        made = " ".join(
            filter(None, [block.module and f"{one_line(block.module, 30)},", _place(block.source)])
        )
        rows.append(
            [bytes_text(block.bytes), f"{count:,}", block.kind, one_line(block.holder, 44), made]
        )
    parts = (f"{kind} {bytes_text(size)}" for kind, size in kinds.most_common())
    lines = [f"Memory at the peak: {', '.join(parts)}", *table(rows, "  ")]
    if modules := [
        f"{path_text(path)} ({bytes_text(size)})" for path, size in profile.checkpointing.items()
    ]:
        lines.append(f"A checkpoint would drop the most in {listing(modules[:3])}.")
    return "\n".join(lines)


def _place(source: SourceRange | None) -> str:
    return (
        f"{os.path.basename(source.file)}:{source.line} {one_line(source.text, 40)}"
        if source
        else ""
    )
