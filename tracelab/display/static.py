"""The first picture as SVG, for places where no JavaScript runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import graphviz

from tracelab.export.dot import draw
from tracelab.hierarchy.picture import first_open
from tracelab.hierarchy.tree import Hierarchy
from tracelab.records import one_line


class NoPictureError(Exception):
    """Graphviz is missing or has failed. The message is a sentence for the user."""


def static_picture(tree: Hierarchy) -> str:
    """Lay out with pygraphviz, or else with the `dot` program. Without either, NoPictureError."""
    opened = first_open(tree)
    graph = draw(tree, lambda node: node.id in opened)
    problems = []
    for name, lay_out in (("pygraphviz", _with_pygraphviz), ("Graphviz's dot", _with_dot)):
        try:
            svg = lay_out(graph).decode()
            return " ".join(svg[svg.index("<svg") :].splitlines())
        except (ModuleNotFoundError, graphviz.ExecutableNotFound):
            problems.append(f"{name} is not installed")
        except Exception as error:  # The output must show, even with no picture.
            problems.append(f"{name} failed ({type(error).__name__}: {one_line(str(error), 100)})")
    raise NoPictureError(f"There is no static picture: {', and '.join(problems)}.")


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
