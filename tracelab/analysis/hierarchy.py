"""Arranges a run as a tree of nodes that are few enough, at each level, to read.

A node covers a stretch of ops and a stretch of calls. Children are made when they are asked for.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

from tracelab.analysis.repeats import stretches
from tracelab.records import CallRecord, OpRecord, Run, ValueRecord

Kind = Literal["root", "input", "output", "op", "call", "repeat", "pass", "group"]
_MOST_CHILDREN = 40
_MOST_TERMINALS = 8  # Input nodes, and output nodes.
_MOST_READS = 32


@dataclass(eq=False, slots=True)
class Node:
    id: str
    kind: Kind
    start: int
    end: int
    first_call: int = 0
    end_call: int = 0
    ref: int | None = None  # Its op, call or value; for a pass, its number.
    label: str = ""
    items: Sequence[Any] = ()  # What its children are made from.
    times: int = 0


Item = OpRecord | CallRecord | Node


class Hierarchy:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.root = Node("root", "root", 0, len(run.ops), 0, len(run.calls), label=run.title)
        self.nodes = {"root": self.root}
        self._inputs = set(run.inputs)
        self._children: dict[str, list[Node]] = {}
        self._inner_calls: dict[int | None, list[CallRecord]] = {}
        self._call_ends = list(range(1, len(run.calls) + 1))
        for call in run.calls:
            self._inner_calls.setdefault(call.parent, []).append(call)
        self._keys: dict[Any, int] = {}
        self._call_keys = [0] * len(run.calls)
        self._node_keys: dict[Node, int] = {}
        for call in reversed(run.calls):
            if call.parent is not None:
                ends = self._call_ends
                ends[call.parent] = max(ends[call.parent], ends[call.index])
            inside = tuple(map(self._key, self._items(call)))
            name = re.sub(r"\d+", "", call.module.path.rpartition(".")[2])
            self._call_keys[call.index] = self._intern(
                (name, call.module.type, _site(call), inside)
            )

    def is_container(self, node: Node) -> bool:
        if node.kind == "call":
            return node.end > node.start or node.end_call > node.first_call + 1
        return node.kind == "root" or bool(node.items)

    def children(self, node: Node) -> list[Node]:
        """For a repeat, see `iteration`."""
        if node.id not in self._children:
            self._children[node.id] = made = self._make_children(node)
            self.nodes.update((child.id, child) for child in made)
        return self._children[node.id]

    def iteration(self, repeat: Node, number: int) -> Node:
        key = f"{repeat.id}/{number}"
        if key not in self.nodes:
            period = len(repeat.items) // repeat.times
            items = repeat.items[number * period : (number + 1) * period]
            self.nodes[key] = self._span(key, "pass", items)
            self.nodes[key].ref = number
        return self.nodes[key]

    def path_to(self, op: int | None = None, call: int | None = None) -> list[Node]:
        """The nodes from the root down to an op's or a call's own."""
        wanted = op if call is None else call
        assert wanted is not None

        def span(node: Node) -> range:
            return (
                range(node.start, node.end)
                if call is None
                else range(node.first_call, node.end_call)
            )

        path = [self.root]
        while ((node := path[-1]).kind, node.ref) not in (("op", op), ("call", call)):
            if node.kind == "repeat":
                number = span(node).index(wanted) * node.times // len(span(node))
                path.append(self.iteration(node, number))
            else:
                path.append(next(child for child in self.children(node) if wanted in span(child)))
        return path

    def reads(self, node: Node) -> list[ValueRecord]:
        """The tensors that a node takes from outside itself, apart from the model's own."""
        run = self.run
        if node.kind == "output":
            values = [run.values[node.ref or 0]]
        elif node.kind == "call" and node.start == node.end:
            values = run.calls[node.ref or 0].inputs
        else:
            values = [value for op in run.ops[node.start : node.end] for value in op.inputs]
            if node.kind == "op" and run.ops[node.start].opaque == "script":
                values = [value for value in values if value.role == "inlined"] or values
        outside = [
            value
            for value in dict.fromkeys(values)
            if (value in self._inputs if value.producer is None else value.producer < node.start)
        ]
        if len(outside) > _MOST_READS:
            return outside[: _MOST_READS // 2] + outside[-_MOST_READS // 2 :]
        return outside

    def outputs(self, node: Node) -> list[ValueRecord]:
        if node.kind in ("input", "output"):
            return [self.run.values[node.ref or 0]]
        if node.kind == "call":
            return self.run.calls[node.ref or 0].outputs
        return self.run.ops[node.end - 1].outputs if node.end > node.start else []

    def _make_children(self, node: Node) -> list[Node]:
        if node.kind == "repeat" or not self.is_container(node):
            return []
        if node.kind == "group":
            return self._split(node.items)
        call = self.run.calls[node.ref or 0] if node.kind == "call" else None
        items = node.items if node.kind == "pass" else self._items(call)
        nodes = self._split(self._gather_loose_ops(self._fold(items)))
        if node.kind != "root":
            return nodes
        run, end = self.run, node.end
        inputs = [
            Node(f"v{v.index}", "input", 0, 0, ref=v.index, label=v.name or "input")
            for v in run.inputs[:_MOST_TERMINALS]
        ]
        outputs = [
            Node(f"out{i}", "output", end, end, ref=v.index, label=name)
            for i, (v, name) in enumerate(
                zip(run.outputs[:_MOST_TERMINALS], run.output_names, strict=False)
            )
        ]
        return inputs + nodes + outputs

    def _items(self, call: CallRecord | None) -> list[Item]:
        """A call's own ops and the calls that it made, in run order."""
        ops = self.run.ops
        at, end = (call.start, call.end) if call else (0, len(ops))
        items: list[Item] = []
        for inner in self._inner_calls.get(call.index if call else None, ()):
            items += ops[at : inner.start]
            items.append(inner)
            at = inner.end
        return items + ops[at:end]

    def _intern(self, key: Any) -> int:
        return self._keys.setdefault(key, len(self._keys))

    def _key(self, item: Item) -> int:
        """Equal for items that ran the same code in the same way."""
        if isinstance(item, OpRecord):
            return self._intern((item.name, _site(item)))
        return self._node_keys[item] if isinstance(item, Node) else self._call_keys[item.index]

    def _fold(self, items: Sequence[Item]) -> Sequence[Item]:
        """Fold repeats, and then repeats of repeats."""
        for _ in range(4):
            keys = [self._key(item) for item in items]
            folded: list[Item] = []
            at = 0
            for start, period, times in stretches(keys):
                stop = start + period * times
                node = self._span("", "repeat", items[start:stop])
                if stop - start >= 12 or node.end - node.start >= 36:
                    node.id = f"r{node.start}-{node.end}-{node.first_call}-{node.end_call}x{times}"
                    node.times, node.label = times, self._types_in(items[start : start + period])
                    self._node_keys[node] = self._intern(
                        (tuple(keys[start : start + period]), times)
                    )
                    folded += [*items[at:start], node]
                    at = stop
            if not folded:
                break
            items = folded + list(items[at:])
        return items

    def _types_in(self, items: Sequence[Item]) -> str:
        types = [
            item.module.type if isinstance(item, CallRecord) else item.label
            for item in items
            if not isinstance(item, OpRecord)
        ]
        return ", ".join(list(dict.fromkeys(types))[:3]) or "loop"

    def _gather_loose_ops(self, items: Sequence[Item]) -> Sequence[Item]:
        """Among modules, a long run of bare ops is detail: masks, positions and the like."""
        if len(items) <= 12 or all(isinstance(item, OpRecord) for item in items):
            return items
        gathered: list[Item] = []
        for is_op, group in groupby(items, lambda item: isinstance(item, OpRecord)):
            members = list(group)
            gathered += [self._group(members)] if is_op and len(members) >= 5 else members
        return gathered

    def _split(self, items: Sequence[Item]) -> list[Node]:
        if len(items) <= _MOST_CHILDREN:
            return [self._node(item) for item in items]
        size = max(16, math.ceil(len(items) / 16))
        return [self._group(items[at : at + size]) for at in range(0, len(items), size)]

    def _group(self, items: Sequence[Item]) -> Node:
        if len(items) == 1:
            return self._node(items[0])
        first, last = self._node(items[0]), self._node(items[-1])
        group = self._span(f"g{first.id}~{last.id}", "group", items)
        group.label = f"{first.label.split(' … ')[0]} … {last.label.split(' … ')[-1]}"
        return group

    def _span(self, key: str, kind: Kind, items: Sequence[Item]) -> Node:
        first, last = self._node(items[0]), self._node(items[-1])
        with_calls = [i for i in items if not isinstance(i, OpRecord) and self._has_calls(i)]
        calls = (
            (self._node(with_calls[0]).first_call, self._node(with_calls[-1]).end_call)
            if with_calls
            else (0, 0)
        )
        label = self._node(with_calls[0]).label if with_calls else first.label
        return Node(key, kind, first.start, last.end, *calls, label=label, items=items)

    @staticmethod
    def _has_calls(item: Item) -> bool:
        return not isinstance(item, Node) or item.end_call > item.first_call

    def _node(self, item: Item) -> Node:
        if isinstance(item, Node):
            return item
        index = item.index
        if isinstance(item, OpRecord):
            return Node(f"o{index}", "op", index, index + 1, ref=index, label=item.name)
        around = self.run.calls[item.parent].module.path if item.parent is not None else ""
        path = item.module.path
        label = path.removeprefix(f"{around}.") if around else path
        end_call = self._call_ends[index]
        return Node(
            f"c{index}",
            "call",
            item.start,
            item.end,
            index,
            end_call,
            index,
            label or item.module.type,
        )


def _site(record: OpRecord | CallRecord) -> tuple[int, int] | None:
    return record.stack and (id(record.stack[0]), record.stack[1])
