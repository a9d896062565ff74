"""A trace as plain text, for terminals, logs and notebook previews."""

from __future__ import annotations

from tracelab.checks.runner import checked_text, findings_of
from tracelab.display.text.findings import finding_paragraphs
from tracelab.display.text.tree import tree_lines
from tracelab.facts.describe import count_text
from tracelab.facts.modules import parameter_count
from tracelab.hierarchy.tree import Hierarchy
from tracelab.records import Run, one_line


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


def report(run: Run, tree: Hierarchy | None = None, with_tree: bool = True) -> str:
    """The headline, the module tree, and then the findings."""
    top = [headline(run), *(tree_lines(tree or Hierarchy(run)) if with_tree else ())]
    findings = findings_of(run)
    paragraphs = ["\n".join(top), *finding_paragraphs(findings, "t")]
    if run.ops and all(finding.severity == "note" for finding in findings):
        paragraphs.append(f"Nothing wrong found. {checked_text(run)}")
    return "\n\n".join(paragraphs)
