"""Rewrites a manifest of format version 1 as one of today's version.

It works on parsed JSON, and checks nothing: the result goes through the same checks as any file.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from tracelab.ops.catalogue import entry_of
from tracelab.ops.signatures import FUNCTIONAL, METHOD
from tracelab.storage.archive import Manifest
from tracelab.storage.schema.common import VERSION


def upgrade_watch(old: Manifest) -> Manifest:
    return old | {
        "version": VERSION,
        "series": [{"path": path, "metrics": metrics} for path, metrics in old["series"]],
        "graphs": {str(step): upgrade_trace(graph) for step, graph in old["graphs"]},
        "failure": old["failure"] and upgrade_trace(old["failure"]),
    }


def upgrade_trace(old: Manifest) -> Manifest:
    title, rest, table = old["title"], old["run"], old["values"]
    values = [table[str(index)] for index in range(sum(key[:1] != "-" for key in table))]
    gradients = [table[str(~index)] for index in range(len(table) - len(values))]
    ops, calls = _listed(old["ops"]), _listed(old["calls"])
    new: Manifest = rest | {
        "format": old["format"],
        "version": VERSION,
        "title": title,
        "metadata": old["metadata"],
        **{name: _listed(old[name]) for name in ("files", "sites", "stacks")},
        "values": values,
        "modules": [
            row | {"parameters": dict(row["parameters"])} for row in _listed(old["modules"])
        ],
        "ops": [_op(row, values) for row in ops],
        "calls": [_call(row) for row in calls],
        "failures": [
            dict(zip(("type", "message", "op", "site", "during"), row, strict=True))
            for row in rest["failures"]
        ],
        "findings": [
            row | {"headline": row["message"], "related_ops": row["related"]}
            for row in old["findings"]
        ],
    }
    if old["gradients"]:
        new["passes"] = [_only_pass(old, values, ops, calls) | {"values": gradients}]
    return new


def _listed(table: Manifest) -> list[Any]:
    return [table[str(index)] for index in range(len(table))]


def _op(row: Manifest, values: list[Manifest]) -> Manifest:
    gives_tensor = any(values[index]["role"] != "number" for index in row["outputs"])
    is_custom = row["opaque"] in ("function", "script", "compiled")
    return row | {
        "qualified": "" if is_custom else _qualified(row["name"], gives_tensor),
        "args": [_argument(item) for item in row["args"]["tuple"]],
        "kwargs": _keywords(row["kwargs"]),
    }


def _qualified(name: str, gives_tensor: bool) -> str:
    """Version 1 has only the short name. `float` is `x.float()` if it gave a tensor."""
    dunder = f"{METHOD}.__{name}__"
    if not gives_tensor and entry_of(dunder).spec.name:
        return dunder
    homes = ("tracelab", FUNCTIONAL, "torch", METHOD, "aten")
    spellings = [*(f"{home}.{name}" for home in homes), dunder]
    return next((spelling for spelling in spellings if entry_of(spelling).spec.name), "")


def _call(row: Manifest) -> Manifest:
    args, kwargs, result = row["nesting"]
    return row | {
        "args": [_argument(item) for item in args["tuple"]],
        "kwargs": _keywords(kwargs),
        "result": [_argument(item) for item in result["tuple"]],
        "parameters": dict(row["parameters"]),
    }


def _keywords(item: Any) -> Manifest | None:
    return None if item is None else {key: _argument(each) for key, each in item["dict"]}


def _argument(item: Any) -> Any:
    match item:
        case list():
            return ["sequence", "list", [_argument(each) for each in item]]
        case {"value": index}:
            return ["value", index]
        case {"tuple": items}:
            return ["sequence", "tuple", [_argument(each) for each in items]]
        case {"slice": parts}:
            return ["sequence", "slice", [_argument(each) for each in parts]]
        case {"dict": pairs}:
            return ["dict", [_argument(k) for k, _ in pairs], [_argument(v) for _, v in pairs]]
        case {"float": text}:
            return ["named", "float", text]
        case {"text": "..."}:
            return ["named", "ellipsis", "..."]
        case {"text": str(text)} if text.startswith("device(type='") and "index" not in text:
            return ["named", "device", text.split("'")[1]]
        case {"text": str(text)} if text.startswith("torch."):
            return ["named", "torch", text.removeprefix("torch.")]
        case {"text": text}:
            return ["named", "text", text]
    return item


def _only_pass(
    old: Manifest, values: list[Manifest], ops: list[Manifest], calls: list[Manifest]
) -> Manifest:
    """Version 1 has one pass, and calls its autograd nodes "steps"."""
    nodes = _listed(old["steps"])
    grads = {
        row.get("same_as", index): row["grad"]
        for index, row in enumerate(values)
        if row["grad"] is not None
    }
    return {
        **old["gradients"],
        "losses": old["run"]["losses"],
        "nodes": [[n["op"], n["node"], n["incoming"], n["outgoing"], n["after"]] for n in nodes],
        "grads": {str(value): grad for value, grad in grads.items()},
        "shares": _certain_shares(grads, values, ops, {node["op"] for node in nodes}, old["run"]),
        "boundaries": [
            [index, side, position, grad]
            for index, call in enumerate(calls)
            for side, key in (("in", "grad_inputs"), ("out", "grad_outputs"))
            for position, grad in enumerate(call[key])
            if grad is not None
        ],
        "fed_by": {str(leaf): feeders for leaf, feeders in old["run"]["fed_by"]},
    }


def _certain_shares(
    grads: dict[int, int], values: list[Manifest], ops: list[Manifest], ran: set[int], run: Manifest
) -> Manifest:
    """An op's share is the whole gradient, if nothing else can have sent any to that value.

    That takes a value with one consumer, which is no result of the run, and whose memory no op
    wrote to: a write makes new versions of other values, which the gradient passes through.
    """

    def original(index: int) -> int:
        return int(values[index].get("same_as", index))

    reads = {(original(value), index) for index, op in enumerate(ops) for value in op["inputs"]}
    consumers = Counter(value for value, _ in reads)
    results = {original(value) for value in (*run["outputs"], *run["losses"])}
    written = {storage for op in ops for storage in op["writes"]}
    return {
        str(value): {str(op): grads[value]}
        for value, op in sorted(reads)
        if value in grads and op in ran and consumers[value] == 1
        if value not in results and values[value]["storage"] not in written
    }
