"""Finds the calls, events and ops that match a search, by the rules of the explorer's own."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from tracelab.facts.describe import variable_of
from tracelab.hierarchy.nodes import RecordKind
from tracelab.records import Run, Stack, ValueRecord, source_of

_SHAPE = re.compile(r"[(\[]?[\d,x×]+[)\]]?")


def matches(run: Run, text: str) -> Iterator[tuple[RecordKind, int]]:
    """By name, class, variable, shape or source. `3x4`, `3×4` and `(3, 4)` are the same shape."""
    wanted = _squeezed(text)
    sizes = re.findall(r"\d+", wanted) if _SHAPE.fullmatch(wanted) else []
    shape = f",{','.join(sizes)}," if sizes else None
    in_source: dict[tuple[int, int], bool] = {}

    def source_matches(stack: Stack) -> bool:
        if stack is None:
            return False
        if (key := (id(stack[0]), stack[1])) not in in_source:
            source = source_of(stack)
            in_source[key] = source is not None and wanted in _squeezed(source.text)
        return in_source[key]

    def is_match(names: list[str], stack: Stack, outputs: Sequence[ValueRecord]) -> bool:
        if any(wanted in _squeezed(name) for name in names) or source_matches(stack):
            return True
        if shape:
            return any(shape in f",{','.join(map(str, value.shape))}," for value in outputs)
        return any(wanted in _squeezed(variable_of(run, value) or "") for value in outputs)

    for call in run.calls:
        if is_match([call.module.path, call.module.type], call.stack, call.outputs):
            yield "call", call.index
    for event in run.events:
        if is_match([event.name], event.stack, ()):
            yield "event", event.index
    for op in run.ops:
        if is_match([op.name], op.stack, op.outputs):
            yield "op", op.index


def _squeezed(text: str) -> str:
    return "".join(text.lower().split())
