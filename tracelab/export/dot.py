"""The graph as Graphviz DOT."""

from __future__ import annotations

from collections.abc import Callable, Collection

import graphviz

from tracelab.facts.describe import shapes_text
from tracelab.hierarchy.nodes import Node
from tracelab.hierarchy.picture import contents_of, first_open, visible
from tracelab.hierarchy.tree import Hierarchy
from tracelab.records import Run, one_line

_FILLS = {"input": "#e3f1e6", "output": "#e3f1e6", "op": "#f4f4f5", "event": "#f1e9fb"}
_MARKED = {"color": "#c5221f", "penwidth": "2.5"}


def to_graphviz(run: Run, depth: int | None) -> graphviz.Digraph:
    tree = Hierarchy(run)
    if depth is None:
        opened = first_open(tree)
        return draw(tree, lambda node: node.id in opened)
    if isinstance(depth, bool) or not isinstance(depth, int) or depth < 0:
        raise ValueError(f"depth must be None, or a whole number that is 0 or more, not {depth!r}.")

    def is_open(node: Node) -> bool:
        if node.kind != "call":
            return node.kind in ("repeat", "group")
        return sum(1 for _ in run.enclosing(node.ref)) <= depth

    return draw(tree, is_open, with_idle=True)


def draw(
    tree: Hierarchy,
    is_open: Callable[[Node], bool],
    with_idle: bool = False,
    marked: Collection[int] = (),
) -> graphviz.Digraph:
    """The innermost box around each of the `marked` ops stands out."""

    def outline(node: Node, inner: list[Node]) -> dict[str, str]:
        own = (op for op in marked if op in node.ops and not any(op in n.ops for n in inner))
        return {} if next(own, None) is None else _MARKED

    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph(
        "trace",
        graph_attr=font | {"ranksep": "0.28", "nodesep": "0.25", "labeljust": "l", "nslimit": "4"},
        node_attr=font
        | {"shape": "box", "style": "rounded,filled", "height": "0.3", "color": "#8a8f98"},
        edge_attr={"color": "#6b7280", "arrowsize": "0.6"},
    )
    shown, links = visible(tree, is_open, with_idle)
    names = {node: f"n{number}" for number, node in enumerate(shown)}
    # Each entry is a subgraph being filled, and the nodes still to go into it.
    filling = [(graph, contents_of(tree, tree.root, with_idle)[::-1])]
    clusters = 0
    while filling:
        target, waiting = filling[-1]
        if not waiting:
            filling.pop()
            if filling:
                filling[-1][0].subgraph(target)
        elif (node := waiting.pop()) in names:
            shapes = shapes_text(tree.flow.outputs(node))
            label = _text(f"{_title(tree, node)}  {shapes}".strip())
            fill = _FILLS.get(node.kind, "#e4edfb")
            target.node(names[node], label, fillcolor=fill, **outline(node, []))
        else:
            clusters += 1
            style = {"label": _text(_title(tree, node)), "style": "rounded", "color": "#b4bac4"}
            inner = contents_of(tree, node, with_idle)
            style |= {"penwidth": "1"} | outline(node, inner)
            filling.append((graphviz.Digraph(f"cluster{clusters}", graph_attr=style), inner[::-1]))
    for link in links:
        graph.edge(names[link.source], names[link.target], style=None if link.value else "dashed")
    return graph


def _title(tree: Hierarchy, node: Node) -> str:
    if node.kind == "repeat":
        return f"{node.label} ×{node.times}"
    if node.kind == "call" and (kind := tree.run.calls[node.calls.start].module.type) != node.label:
        return f"{node.label}: {kind}"
    return tree.summary_of(node)


def _text(label: str) -> str:
    """Graphviz reads backslashes, entities and <...> as markup."""
    printable = "".join(c if c.isprintable() else " " for c in one_line(label, 80))
    return graphviz.escape(printable.replace("&", "&amp;"))  # type: ignore[no-any-return]
