"""The first picture as SVG, for places where no JavaScript runs."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

import pygraphviz

from tracelab.analysis.hierarchy import Hierarchy
from tracelab.analysis.picture import first_open
from tracelab.export.dot import draw


def static_picture(tree: Hierarchy) -> str:
    opened = first_open(tree)
    dot = draw(tree, lambda node: node.id in opened).source
    with _without_stderr():
        svg: str = pygraphviz.AGraph(string=dot).draw(format="svg", prog="dot").decode()
    return " ".join(svg[svg.index("<svg") :].split("\n"))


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
