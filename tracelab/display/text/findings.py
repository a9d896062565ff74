"""Findings as plain text, in the manner of a compiler."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence

from tracelab.records import FindingRecord, SourceRange, one_line

_MOST_FINDINGS = 10


def finding_paragraphs(findings: Sequence[FindingRecord], variable: str) -> list[str]:
    """The first few. `variable` is what the manual calls the object that has the rest."""
    paragraphs = list(map(finding_text, findings[:_MOST_FINDINGS]))
    if len(findings) > _MOST_FINDINGS:
        paragraphs.append(f"... and {len(findings) - _MOST_FINDINGS} more in {variable}.findings")
    return paragraphs


def finding_text(finding: FindingRecord) -> str:
    """The headline, the marked expression, the evidence, related places, and the fix."""
    details = [marked_line(finding.source)] if finding.source else []
    details += [finding.evidence] if finding.evidence else []
    for source, label in finding.places:
        details.append(f"See {label or 'also'} at {source}: {one_line(source.text)}")
    details += [f"Fix: {finding.fix}"] if finding.fix else []
    headline = f"{finding.severity} [{finding.kind}] {finding.headline}"
    return "\n".join([headline, *(textwrap.indent(detail, "  ") for detail in details)])


def marked_line(source: SourceRange) -> str:
    """The first line of an expression, with carets under it."""
    line = source._document.lines.get(source.line, "")
    indent = len(line) - len(line.lstrip())
    end = source.end_col if source.end_line == source.line else len(line)
    carets = " " * (source.col - indent) + "^" * (end - source.col)
    return f"{source}\n  {line[indent:]}\n  {carets}"
