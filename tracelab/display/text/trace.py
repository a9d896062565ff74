"""A trace as plain text, for terminals, logs and notebook previews."""

from __future__ import annotations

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


def report(run: Run, tree: Hierarchy | None = None) -> str:
    """The module tree, then the findings."""
    lines = tree_lines(tree or Hierarchy(run))
    return "\n".join([headline(run), *lines, *finding_paragraphs(run)])


def brief(run: Run) -> str:
    """The headline, then the findings."""
    return "\n".join([headline(run), *finding_paragraphs(run)])
