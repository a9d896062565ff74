"""The hierarchy of a run as lines of text."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from tracelab.facts.describe import shapes_text
from tracelab.hierarchy.nodes import Node
from tracelab.hierarchy.picture import contents_of
from tracelab.hierarchy.tree import Hierarchy
from tracelab.records import ValueRecord, one_line

_MOST_ROWS = 60
_FEW_OPS = 40


def tree_lines(tree: Hierarchy) -> list[str]:
    """A table of the nodes, as deep as it can go and stay short."""
    nodes = list(_outline(tree, tree.root, 1))
    for depth in range(2, 12):
        deeper = list(islice(_outline(tree, tree.root, depth), _MOST_ROWS + 1))
        if len(deeper) > _MOST_ROWS or len(deeper) == len(nodes):
            break
        nodes = deeper
    if not nodes:
        return []
    rows = [("", "output", "|grad_output|" if tree.run.gradients.kind else "")]
    rows += [_columns(tree, node, branch) for branch, node in nodes]
    # An event's line has no other columns, so it may run on past the first.
    names = max(len(name) for name, output, norm in rows if output or norm)
    outputs = max(len(output) for _, output, _ in rows)
    return [f"{name:{names}}  {output:{outputs}}  {norm}".rstrip() for name, output, norm in rows]


def _outline(
    tree: Hierarchy, parent: Node, depth: int, indent: str = ""
) -> Iterator[tuple[str, Node]]:
    """The nodes below `parent` that get a row, each with the branches drawn to its left."""
    is_top = parent is tree.root
    nodes = _worth_a_row(tree, parent)
    for node in nodes:
        is_last = node is nodes[-1]
        yield indent + ("" if is_top else "└─ " if is_last else "├─ "), node
        left = depth - (node.kind != "repeat")  # A repeat's row is only a heading.
        if left and tree.is_container(node) and not node.stays_closed:
            below = indent + ("" if is_top else "   " if is_last else "│  ")
            yield from _outline(tree, node, left, below)


def _worth_a_row(tree: Hierarchy, parent: Node) -> list[Node]:
    run = tree.run
    nodes = [node for node in contents_of(tree, parent) if node.kind not in ("input", "output")]
    if parent is tree.root or not run.calls or any(node.kind == "event" for node in nodes):
        return nodes
    # The one op of a Linear says nothing new, and in a big model bare ops bury the modules.
    if any(node.calls for node in nodes) and len(run.ops) <= _FEW_OPS:
        return nodes
    return [node for node in nodes if node.calls or node.events]


def _columns(tree: Hierarchy, node: Node, branch: str) -> tuple[str, str, str]:
    """The node's name, its output, and the norm of that output's gradient."""
    run, label, outputs = tree.run, tree.summary_of(node), tree.flow.outputs(node)
    grad = None
    if node.kind == "repeat":
        noun = "steps" if label == "step" else "times"
        return f"{branch}{node.times} {noun}, the first:", "", ""
    if node.kind == "call":
        call = run.calls[node.calls.start]
        label = f"{label} ({call.module.type})" if call.module.path else label
        grad = run.boundary_grad(call, "out", 0)
    elif outputs and node.kind != "event":
        grad = run.grad_output(run.ops[node.ops[-1]], outputs[0])
    return branch + one_line(label, 60), shapes_text(outputs), _norm_text(grad)


def _norm_text(grad: ValueRecord | None) -> str:
    stats = grad and grad.stats
    return "" if not stats else "non-finite" if stats.nan + stats.inf else f"{stats.norm:.3g}"
