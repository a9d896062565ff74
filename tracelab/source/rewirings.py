"""Finds the statements that may put a layer into a module that exists, or move its layers."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import Literal, NamedTuple

ANY = "*"  # An index or a name that is computed.
Steps = tuple[str, ...]  # A variable, and then attributes and indices: `a.b[0]` is a, b, 0.


class Rewiring(NamedTuple):
    """One change to what `holder` holds. Nothing here says that `holder` is a module."""

    holder: Steps
    # An "attribute" or an "item" is set. A "shift" moves the other items, and an "append" does not.
    kind: Literal["attribute", "item", "shift", "append"]
    key: str = ANY
    value: ast.expr | None = None


def rewirings_in(node: ast.AST) -> Iterator[Rewiring]:
    """Those that the node makes itself, without those of the nodes inside it."""
    match node:
        case ast.Delete(targets):
            items = (each for each in targets if isinstance(each, ast.Subscript))
            yield from (Rewiring(steps_of(each.value), "shift") for each in items)
        case ast.AugAssign(target, ast.Add(), value):
            yield from (Rewiring(steps_of(target), "append", ANY, e) for e in _elements(value))
        case ast.Call(ast.Name("setattr"), [holder, key, value]):
            yield Rewiring(steps_of(holder), "attribute", _key(key), value)
        case ast.Call(ast.Attribute(holder, method), arguments):
            yield from _of_method(steps_of(holder), method, arguments)
    for left, right in assigned_in(node):
        if isinstance(left, ast.Attribute):
            yield Rewiring(steps_of(left.value), "attribute", left.attr, right)
        elif isinstance(left, ast.Subscript):
            yield Rewiring(steps_of(left.value), "item", _key(left.slice), right)


def assigned_in(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Each target of an assignment, with its value."""
    if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
        for left in node.targets if isinstance(node, ast.Assign) else [node.target]:
            if isinstance(left, ast.Tuple) and isinstance(node.value, ast.Tuple):
                yield from zip(left.elts, node.value.elts, strict=False)
            else:
                yield left, node.value


def _of_method(holder: Steps, method: str, arguments: list[ast.expr]) -> Iterator[Rewiring]:
    match method, arguments:
        case ("add_module" | "register_module" | "set_submodule", [key, value, *_]):
            *inner, name = _key(key).split(".")
            yield Rewiring((*holder, *inner), "attribute", name, value)
        case "insert", [_, value]:
            yield Rewiring(holder, "shift", ANY, value)
        case "pop", _:
            yield Rewiring(holder, "shift")
        case "append", [value]:
            yield Rewiring(holder, "append", ANY, value)
        case "extend", [values]:
            yield from (Rewiring(holder, "append", ANY, each) for each in _elements(values))
        case "update", [ast.Dict(keys, values)]:
            yield from (
                Rewiring(holder, "item", _key(k), v) for k, v in zip(keys, values, strict=True)
            )


def _elements(node: ast.expr) -> list[ast.expr]:
    if isinstance(node, ast.List | ast.Tuple):
        return node.elts
    return [node.elt] if isinstance(node, ast.ListComp | ast.GeneratorExp) else []


def _key(node: ast.expr | None) -> str:
    match node:
        case ast.Constant(str() | int() as key):
            return str(key)
        case ast.UnaryOp(ast.USub(), ast.Constant(int() as key)):
            return f"-{key}"
    return ANY


def steps_of(node: ast.expr) -> Steps:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(holder, name):
            return steps_of(holder) if name == "_modules" else (*steps_of(holder), name)
        case ast.Subscript(holder, index):
            return (*steps_of(holder), _key(index))
    return (ANY,)


def may_lead_to(written: Steps, path: Steps) -> bool:
    """Whether these steps can be that path."""
    pairs = zip(written, path, strict=False)
    is_open = (step in (name, ANY) or (step[:1] == "-" and name.isdigit()) for step, name in pairs)
    return len(written) == len(path) and all(is_open)
