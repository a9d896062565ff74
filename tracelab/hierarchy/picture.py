"""Which nodes and edges show, given which nodes are open."""

from __future__ import annotations

import heapq
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple

from tracelab.hierarchy.nodes import Node
from tracelab.hierarchy.tree import Hierarchy
from tracelab.records import ValueRecord

_MOST_NODES = 30
_MOST_ROWS = 16  # What fits the height of a laptop's screen, at a size that can be read.
_MOST_OFFERED, _MOST_INSIDE = 16, 90  # Nodes to open, and the nodes that they hold.


class Link(NamedTuple):
    """An edge between two nodes that show."""

    source: Node
    target: Node
    value: ValueRecord | None  # None where it only says that the target ran next.


def contents_of(tree: Hierarchy, node: Node, with_idle: bool = False) -> list[Node]:
    """What an open node shows. A repeat shows its first iteration."""
    children = tree.children(tree.iteration(node, 0) if node.kind == "repeat" else node)
    if with_idle:
        return children
    return [child for child in children if not tree.flow.is_idle(child)] or children


def visible(
    tree: Hierarchy, is_open: Callable[[Node], bool], with_idle: bool = False
) -> tuple[list[Node], list[Link]]:
    """The closed nodes in run order, and the edges between them."""
    shown, repeats = [], []
    waiting = [tree.root]
    while waiting:
        node = waiting.pop()
        if node is tree.root or (tree.is_container(node) and is_open(node)):
            waiting += reversed(contents_of(tree, node, with_idle))
            repeats += [node] * (node.kind == "repeat")
        else:
            shown.append(node)
    links: dict[tuple[Node, Node], Link] = {}
    for link in (*_data_links(tree, shown, repeats), *_order_links(shown)):
        links.setdefault((link.source, link.target), link)
    places = {node: place for place, node in enumerate(shown)}
    return shown, sorted(links.values(), key=lambda link: places[link.target])


def _data_links(tree: Hierarchy, shown: list[Node], repeats: list[Node]) -> Iterator[Link]:
    working = [node for node in shown if node.ops]
    starts = [node.ops.start for node in working]
    givers: dict[ValueRecord, Node] = {}  # For the tensors that no op made.
    for target in shown:
        for value in tree.flow.reads(target):
            if value.producer is None:
                source = givers.get(value)
            else:
                op = _in_first_iterations(tree, repeats, value.producer)
                source = working[bisect_right(starts, op) - 1] if working else None
                source = source if source and op in source.ops else None
            if source and source is not target:
                yield Link(source, target, value)
        if target.kind in ("input", "event"):
            givers |= dict.fromkeys(tree.flow.outputs(target), target)


def _in_first_iterations(tree: Hierarchy, repeats: list[Node], op: int) -> int:
    """What a later iteration made is drawn from the same place in the first."""
    for repeat in repeats:
        if op in repeat.ops:
            starts = tree.starts(repeat, "op")
            offset = op - starts[bisect_right(starts, op) - 1]
            op = min(starts[0] + offset, starts[1] - 1)
    return op


def _order_links(shown: list[Node]) -> Iterator[Link]:
    """Most events pass no tensor on, so each is tied to what ran before and after it."""
    for before, after in pairwise(n for n in shown if n.kind not in ("input", "output")):
        if "event" in (before.kind, after.kind):
            yield Link(before, after, None)


def worth_opening(tree: Hierarchy) -> list[Node]:
    """The nodes that a first picture may open, the best first, and each after its parent.

    The best holds the most modules that have not run before, so a model precedes its repeats.
    """
    firsts = sorted({call.module: call.index for call in reversed(tree.run.calls)}.values())
    queue: list[tuple[int, int, str]] = []
    found: list[Node] = []
    node, inside = tree.root, 0
    while True:
        inside += len(children := contents_of(tree, node))
        for child in children:
            is_leaf_module = len(child.ops) <= 1 and len(child.calls) <= 1 and not child.events
            if tree.is_container(child) and not is_leaf_module and not child.stays_closed:
                new = bisect_left(firsts, child.calls.stop) - bisect_left(firsts, child.calls.start)
                heapq.heappush(queue, (-new, -len(child.ops), child.id))
        if not queue or inside >= _MOST_INSIDE or len(found) == _MOST_OFFERED:
            return found
        found.append(node := tree.nodes[heapq.heappop(queue)[2]])


def first_open(tree: Hierarchy) -> set[str]:
    """What a static picture opens. The explorer chooses by itself, since it knows its pane."""
    opened: set[str] = set()
    shown = set(contents_of(tree, tree.root))
    all_ops = _ops_outside_events(tree, tree.root)
    for node in worth_opening(tree):
        if node not in shown:
            continue
        trial = opened | {node.id}
        boxes, links = visible(tree, lambda each: each.id in trial)  # noqa: B023
        rows: dict[Node, int] = {}
        for link in links:
            rows[link.target] = max(rows.get(link.target, 1), rows.get(link.source, 1) + 1)
        height = max(rows.values(), default=1) + len(trial) // 2  # Titles take room too.
        fits = len(boxes) <= _MOST_NODES and height <= _MOST_ROWS
        is_main = _ops_outside_events(tree, node) == all_ops or _is_loop_or_its_model(tree, node)
        if fits or is_main:
            opened, shown = trial, set(boxes)
    return opened


def _ops_outside_events(tree: Hierarchy, node: Node) -> int:
    events = tree.run.events[node.events.start : node.events.stop]
    return len(node.ops) - sum(event.end - event.start for event in events)


def _is_loop_or_its_model(tree: Hierarchy, node: Node) -> bool:
    """A training loop always shows its step, and the layers of the first model that it calls."""
    if node.kind == "repeat":
        return bool(node.events and node.calls) and node.calls.start == 0
    return node.kind == "call" and node.ref == 0 and len(node.calls) > 1 and bool(tree.run.events)
