"""Findings as plain text, in the manner of a compiler."""

from __future__ import annotations

import textwrap

from tracelab.checks.runner import checked_text, findings_of
from tracelab.records import FindingRecord, Run, SourceRange, one_line

_MOST_FINDINGS = 10


def finding_paragraphs(run: Run) -> list[str]:
    findings = findings_of(run)
    paragraphs = [f"\n{finding_text(finding)}" for finding in findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        paragraphs.append(f"\n... and {len(findings) - _MOST_FINDINGS} more in t.findings")
    if run.ops and all(finding.severity == "note" for finding in findings):
        paragraphs.append(f"\nNothing wrong found. {checked_text(run)}")
    return paragraphs


def finding_text(finding: FindingRecord) -> str:
    """The headline, the marked expression, the evidence, related places, and the fix."""
    details = [excerpt(finding.source)] if finding.source else []
    details += [finding.evidence] if finding.evidence else []
    for source, label in finding.places:
        details.append(f"See {label or 'also'} at {source}: {one_line(source.text)}")
    details += [f"Fix: {finding.fix}"] if finding.fix else []
    headline = f"{finding.severity} [{finding.kind}] {finding.headline}"
    return "\n".join([headline, *(textwrap.indent(detail, "  ") for detail in details)])


def excerpt(source: SourceRange) -> str:
    """The first line of an expression, with carets under it."""
    line = source._document.lines.get(source.line, "")
    indent = len(line) - len(line.lstrip())
    end = source.end_col if source.end_line == source.line else len(line)
    carets = " " * (source.col - indent) + "^" * (end - source.col)
    return f"{source}\n  {line[indent:]}\n  {carets}"
