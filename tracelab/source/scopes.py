"""What the text of one function or file assigns, calls and lists."""

from __future__ import annotations

import ast
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import takewhile
from operator import attrgetter
from typing import NamedTuple

from tracelab.source.rewirings import Rewiring, assigned_in, rewirings_in
from tracelab.source.texts import span_of

LAST_LINE = 10**9  # A line after every other.


class ScopeIndex:
    """The assignments and calls of one scope in source order, without those of inner functions."""

    def __init__(self, scope: ast.AST) -> None:
        self.assigned: dict[str, list[ast.expr]] = defaultdict(list)  # By the text of the target.
        self.calls: dict[str, list[ast.Call]] = defaultdict(list)  # By the name of the callee.
        self.handed_on: set[str] = set()  # The variables that are passed, listed or assigned.
        self.rewirings: list[Rewiring] = []
        waiting = list(ast.iter_child_nodes(scope))[::-1]
        while waiting:
            node = waiting.pop()
            if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                self._add(node)
                waiting += list(ast.iter_child_nodes(node))[::-1]

    def is_kept_elsewhere(self, call: ast.expr, names: set[str]) -> bool:
        """Whether what a call makes is assigned, and stays under a name that is none of these."""
        span, assigned = span_of(call), self.assigned.items()
        targets = [t for t, nodes in assigned if any(span_of(n).contains(span) for n in nodes)]
        is_own = (last_name(t) in names or t.partition("[")[0] in self.handed_on for t in targets)
        return bool(targets) and not any(is_own)

    def _add(self, node: ast.AST) -> None:
        for child in () if isinstance(node, ast.Attribute) else ast.iter_child_nodes(node):
            if isinstance(child, ast.Name) and isinstance(child.ctx, ast.Load):
                self.handed_on |= set() if child is getattr(node, "func", None) else {child.id}
        if isinstance(node, ast.Call):
            self.calls[callee_of(node)].append(node)
        for target, right in assigned_in(node):
            self.assigned[ast.unparse(target)].append(right)
        self.rewirings += rewirings_in(node)
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner), method), [ast.Constant(key), module]):
                if method in ("add_module", "register_module"):
                    self.assigned[f"{owner}.{key!s}"].append(module)


index_of = lru_cache(maxsize=1024)(ScopeIndex)


def assignments(scope: ast.AST, target: str, last_line: int = LAST_LINE) -> Iterator[ast.expr]:
    """What a scope assigns to a target, or registers under its name, from `last_line` upwards."""
    nodes = index_of(scope).assigned.get(target, [])
    count = bisect_right(nodes, last_line, key=attrgetter("lineno"))
    return (nodes[place] for place in reversed(range(count)))


class ListedChildren(NamedTuple):
    """The arguments of a container's constructor."""

    by_name: dict[object, ast.expr]  # By the name of the child that each became.
    for_all: ast.expr | None = None  # The element of a comprehension, which made them all.
    size: int | None = None  # How many children it began with, if the text shows that.


@lru_cache(maxsize=256)
def children_in(call: ast.Call) -> ListedChildren:
    items: list[ast.expr] = call.args
    holds_all = callee_of(call) in ("ModuleList", "ModuleDict")  # Whether one item is all children.
    while len(items) == 1:
        match items[0]:
            case ast.Starred(value):
                items, holds_all = [value], True
            case ast.Tuple([ast.Constant(), *_]):  # It is one pair of a name and a module.
                break
            case ast.List(elements) | ast.Tuple(elements):
                items, holds_all = elements, False
            case ast.Call(args=[inner]) if callee_of(items[0]) in ("OrderedDict", "dict", "list"):
                items, holds_all = [inner], True
            case ast.Call(keywords=keywords) if callee_of(items[0]) in ("OrderedDict", "dict"):
                return ListedChildren({keyword.arg: keyword.value for keyword in keywords})
            case ast.ListComp(element) | ast.GeneratorExp(element) | ast.DictComp(_, element):
                return ListedChildren({}, element)
            case ast.Dict(keys, values):
                names = (getattr(key, "value", None) for key in keys)
                return ListedChildren(dict(zip(names, values, strict=True)))
            case _ if holds_all:
                return ListedChildren({})
            case _:
                break
    placed = list(takewhile(lambda item: not isinstance(item, ast.Starred), items))
    children: dict[object, ast.expr] = {str(place): item for place, item in enumerate(placed)}
    for item in items:
        match item:
            case ast.Tuple([ast.Constant(name), *_, module]):
                children[name] = module
    # One variable may hold an OrderedDict.
    is_open = len(items) == 1 and not isinstance(items[0], ast.Call)
    return ListedChildren(children, None, len(items) if placed == items and not is_open else None)


def last_name(target: str) -> str:
    return target.partition("[")[0].rpartition(".")[2]


def callee_of(node: ast.AST) -> str:
    function = getattr(node, "func", None)
    return str(getattr(function, "attr", None) or getattr(function, "id", ""))


def unchained(node: ast.expr) -> ast.expr:
    """`Net().to(device).eval()` is `Net()`."""
    fluent = ("to", "eval", "train", "cpu", "cuda", "float", "double", "half", "bfloat16", "apply")
    while isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        if node.func.attr not in (*fluent, "requires_grad_"):
            break
        node = node.func.value
    return node
