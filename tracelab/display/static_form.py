"""An output as HTML with no script: the verdict, the marked expressions, and then a picture.

Hosts strip style sheets and inline SVG from a notebook that they do not trust, and some strip every
style. So meaning lies in plain tags, text takes the host's colours, and a picture is an image with
a background of its own.
"""

from __future__ import annotations

import base64
import html
from collections import Counter
from collections.abc import Sequence

from tracelab.checks.runner import checked_text, findings_of
from tracelab.differ.outcome import Outcome
from tracelab.display.curve_plot import curve_plot
from tracelab.display.sweep_plot import SweepPlot
from tracelab.display.text import diff as diff_text
from tracelab.display.text import profile as profile_text
from tracelab.display.text import trace as trace_text
from tracelab.display.text import watch as watch_text
from tracelab.display.text.encoding import visible
from tracelab.facts.describe import count_text, listing
from tracelab.facts.loop.history import History
from tracelab.records import FindingRecord, Run, SourceRange, one_line, source_of

_MOST_FINDINGS, _MOST_LINES = 5, 4
_MOST_MARKED, _MOST_AROUND = 160, 60  # Characters of a line.
_COLOURS = {"error": "#e5342b", "warning": "#e08a00", "note": "#8a8f98"}
_GRAPH = "The graph of the trace"


def of_trace(run: Run, picture: str, report: str) -> str:
    """`report` stands in for a picture that is empty."""
    findings = findings_of(run)
    headline = (profile_text if run.profile else trace_text).headline(run)
    parts = [_paragraph(_bold(headline)), *_findings(findings)]
    if run.profile:
        parts.append(_preformatted(_text(profile_text.figures(run))))
    elif run.ops and all(finding.severity == "note" for finding in findings):
        parts.append(_paragraph(_bold("Nothing found."), _text(checked_text(run))))
    return _whole(*parts, _image(picture, _GRAPH) or _folded(report))


def of_diff(a: Run, b: Run, outcome: Outcome, picture: str, report: str) -> str:
    outputs = _bold(diff_text.outputs_sentence(outcome))
    parts = [_paragraph(outputs, _text(diff_text.agreement_sentence(a, outcome)))]
    if parting := outcome.parting:
        lines = [_paragraph(_bold(one_line(diff_text.parting_sentence(outcome, parting), 800)))]
        places = diff_text.places_of(a, b, parting)
        for which, (title, stack) in zip(("First", "Second"), places, strict=True):
            lines.append(_excerpt(source_of(stack), f"{which}: {one_line(title, _MOST_MARKED)}"))
        parts.append(_card("warning", lines))
    else:
        parts.append(_paragraph(_text(f"There is {diff_text.agreement_text(outcome)}.")))
    parts += [_paragraph(_text(note)) for note in outcome.notes]
    return _whole(*parts, _folded(report), _image(picture, "The graph of the first trace"))


def of_watch(history: History, report: str) -> str:
    findings = [watch_text.with_step(each.record, each.step) for each in history.findings]
    headline = _paragraph(_bold(watch_text.headline(history)))
    picture = _image(curve_plot(history), "The course of the training")
    return _whole(headline, *_findings(findings), picture, _folded(report))


def of_sweep(plot: SweepPlot) -> str:
    verdict, source = plot.verdict()
    picture = _image(plot.svg(), "The metric of each edited run")
    return _whole(_paragraph(_bold(verdict)), _excerpt(source), picture)


def _findings(findings: Sequence[FindingRecord]) -> list[str]:
    cards = list(map(_finding, findings[:_MOST_FINDINGS]))
    if rest := Counter(finding.severity for finding in findings[_MOST_FINDINGS:]):
        counts = listing([count_text(count, f"more {name}") for name, count in rest.items()])
        cards.append(_paragraph(f"Not shown: {counts}. <code>.findings</code> has them all."))
    return cards


def _finding(finding: FindingRecord) -> str:
    label = _bold(f"{finding.severity} [{finding.kind}]")
    parts = [_paragraph(label, _text(finding.headline)), _excerpt(finding.source)]
    parts += [_paragraph(_text(finding.evidence))] * bool(finding.evidence)
    for source, name in finding.places:
        code = f"<code>{_text(one_line(source.text))}</code>"
        parts.append(_paragraph(_text(f"See {name or 'also'} at {source}:"), code))
    parts += [_paragraph(_bold("Fix:"), _text(finding.fix))] * bool(finding.fix)
    return _card(finding.severity, parts)


def _excerpt(source: SourceRange | None, title: str = "") -> str:
    """The lines of an expression, with it marked. It is bold too, for a host that drops marks."""
    if source is None:
        return _paragraph(_text(title)) * bool(title)
    lines, rows = source._document.lines, []
    indent = len(first := lines.get(source.line, "")) - len(first.lstrip())
    for number in range(source.line, source.end_line + 1)[:_MOST_LINES]:
        line = lines.get(number, "")
        blank = len(line) - len(line.lstrip())
        start = source.col if number == source.line else blank
        end = source.end_col if number == source.end_line else len(line)
        before, marked, after = line[min(indent, blank) : start], line[start:end], line[end:]
        before = before if len(before) <= _MOST_AROUND else f"…{before[-_MOST_AROUND:]}"
        marked = _bold(_cut(marked, _MOST_MARKED))
        mark = f'<mark style="background-color:#ffe08a;color:#000">{marked}</mark>'
        rows.append(_text(before) + mark + _text(_cut(after, _MOST_AROUND)))
    rows += ["…"] * (source.end_line - source.line >= _MOST_LINES)
    place = ", ".join(filter(None, [title, str(source)]))
    return _paragraph(f"<small>{_text(place)}</small>") + _preformatted("\n".join(rows))


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}…"


def _text(text: str) -> str:
    """A dollar sign has a tag to itself, since Jupyter would typeset what lies between two."""
    return html.escape(visible(text, "\n\t"), quote=False).replace("$", "<span>$</span>")


def _bold(text: str) -> str:
    return f"<b>{_text(text)}</b>"


def _paragraph(*parts: str) -> str:
    return f'<p style="margin:4px 0">{" ".join(parts).strip()}</p>'


def _preformatted(content: str) -> str:
    return f'<pre style="margin:4px 0;overflow-x:auto">{content}</pre>'


def _card(severity: str, parts: list[str]) -> str:
    style = f"margin:8px 0;padding-left:10px;border-left:3px solid {_COLOURS[severity]}"
    return f'<div style="{style}">{"".join(parts)}</div>'


def _whole(*parts: str) -> str:
    return f'<div class="tracelab-static">{"".join(parts)}</div>'


def _folded(report: str) -> str:
    return f"<details><summary>The whole report</summary>{_preformatted(_text(report))}</details>"


def _image(picture: str, name: str) -> str:
    if not picture:
        return ""
    source = f"data:image/svg+xml;base64,{base64.b64encode(picture.encode()).decode()}"
    return _paragraph(f'<img alt="{name}" style="max-width:100%" src="{source}">')
