"""The first picture as SVG, for places where no JavaScript runs."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import graphviz

from tracelab.checks.runner import findings_of
from tracelab.export.dot import draw
from tracelab.hierarchy.picture import first_open
from tracelab.hierarchy.tree import Hierarchy
from tracelab.records import Run, one_line


class Picture(NamedTuple):
    """A graph as SVG, or else a sentence that says why there is none."""

    svg: str
    why_none: str = ""

    def explain(self, report: str) -> str:
        return f"{report}\n\n{self.why_none}" if self.why_none else report


def static_picture(tree: Hierarchy, marked: Collection[int] = ()) -> Picture:
    """Lay out with pygraphviz, or else with the `dot` program. The `marked` ops stand out."""
    opened = first_open(tree)
    graph = draw(tree, lambda node: node.id in opened, marked=marked)
    problems = []
    for name, lay_out in (("pygraphviz", _with_pygraphviz), ("Graphviz's dot", _with_dot)):
        try:
            return Picture(_shrunk(lay_out(graph).decode()))
        except (ModuleNotFoundError, graphviz.ExecutableNotFound):
            problems.append(f"{name} is not installed")
        except Exception as error:  # The output must show, even with no picture.
            problems.append(f"{name} failed ({type(error).__name__}: {one_line(str(error), 100)})")
    return Picture("", f"There is no static picture: {', and '.join(problems)}.")


def blamed_ops(run: Run) -> frozenset[int]:
    """The ops that errors and warnings point at."""
    alarms = (finding for finding in findings_of(run) if finding.severity != "note")
    return frozenset(finding.op for finding in alarms if finding.op is not None)


def _shrunk(svg: str) -> str:
    """Every saved output holds the picture, so it loses what an image has no use for."""

    def shrunk_tag(tag: re.Match[str]) -> str:
        return re.sub(r' (id|class|xml:space|xmlns:xlink)="[^"]*"|(?<=\.\d)\d(?!\d)', "", tag[0])

    svg = re.sub(r"<!--.*?-->|<title>.*?</title>", "", svg[svg.index("<svg") :], flags=re.DOTALL)
    return re.sub(r">\s+<", "><", re.sub(r"<[^>]+>", shrunk_tag, svg)).replace("\n", " ")


def _with_pygraphviz(graph: graphviz.Digraph) -> bytes:
    with _without_stderr():
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=graph.source).draw(format="svg", prog="dot"))


def _with_dot(graph: graphviz.Digraph) -> bytes:
    return bytes(graph.pipe(format="svg", quiet=True))


@contextmanager
def _without_stderr() -> Iterator[None]:
    """The wheel's Fontconfig warns about the system's settings, and a kernel would show that."""
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)
