"""Which nodes and edges show, given which nodes are open."""

from __future__ import annotations

import heapq
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from tracelab.analysis.hierarchy import Hierarchy, Node
from tracelab.records import ValueRecord

_MOST_NODES = 30
_MOST_ROWS = 18  # What fits the explorer's height at a size that can be read.


class Link(NamedTuple):
    source: Node
    target: Node
    value: ValueRecord


def contents_of(tree: Hierarchy, node: Node) -> list[Node]:
    """What an open node shows. A repeat shows its first pass."""
    return tree.children(tree.iteration(node, 0) if node.kind == "repeat" else node)


def visible(tree: Hierarchy, is_open: Callable[[Node], bool]) -> tuple[list[Node], list[Link]]:
    """The closed nodes in run order, and the edges between them."""
    shown, repeats = [], []
    waiting = [tree.root]
    while waiting:
        node = waiting.pop()
        if node is tree.root or (tree.is_container(node) and is_open(node)):
            waiting += reversed(contents_of(tree, node))
            repeats += [node] * (node.kind == "repeat")
        else:
            shown.append(node)
    inputs = {node.ref: node for node in shown if node.kind == "input"}
    working = [node for node in shown if node.end > node.start]
    starts = [node.start for node in working]
    links: dict[tuple[Node, Node], Link] = {}
    for target in shown:
        for value in tree.reads(target):
            if (position := value.producer) is None:
                source = inputs.get(value.index)
            else:
                for repeat in repeats:  # What a later pass made is drawn from the first.
                    if repeat.start <= position < repeat.end:
                        length = (repeat.end - repeat.start) // repeat.times
                        position = repeat.start + (position - repeat.start) % length
                source = working[bisect_right(starts, position) - 1]
            if source and source is not target:
                links.setdefault((source, target), Link(source, target, value))
    return shown, list(links.values())


def first_open(tree: Hierarchy) -> set[str]:
    """Open the biggest nodes first, for as long as the picture stays readable."""
    opened: set[str] = set()
    queue: list[tuple[int, str]] = []

    def offer(parent: Node) -> None:
        for node in contents_of(tree, parent):
            is_leaf_module = node.end - node.start <= 1 and node.end_call - node.first_call <= 1
            if tree.is_container(node) and not is_leaf_module:
                heapq.heappush(queue, (node.start - node.end, node.id))

    offer(tree.root)
    for _ in range(2 * _MOST_NODES):
        if not queue:
            break
        node = tree.nodes[heapq.heappop(queue)[1]]
        trial = opened | {node.id}
        shown, links = visible(tree, lambda each: each.id in trial)  # noqa: B023
        rows: dict[Node, int] = {}
        for link in links:
            rows[link.target] = max(rows.get(link.target, 1), rows.get(link.source, 1) + 1)
        height = max(rows.values(), default=1) + len(trial) // 2  # Titles take room too.
        is_whole_run = node.end - node.start == tree.root.end
        if is_whole_run or (len(shown) <= _MOST_NODES and height <= _MOST_ROWS):
            opened = trial
            offer(node)
    return opened
