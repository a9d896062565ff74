"""The graph for TensorBoard's Graphs page."""

from __future__ import annotations

import os
import re
import time
from collections import Counter
from typing import Any

from tracelab.facts.describe import dtype_text, local_name
from tracelab.records import Run, ValueRecord, one_line, source_of


def write_graph(run: Run, logdir: str | os.PathLike[str]) -> None:
    try:
        from tensorboard.compat.proto import event_pb2, graph_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter
    except ImportError as error:
        raise ImportError("to_tensorboard needs TensorBoard: pip install tensorboard") from error
    graph = graph_pb2.GraphDef()
    graph.versions.producer = 22
    _GraphFiller(run, graph).fill()
    writer = EventFileWriter(os.fspath(logdir))
    writer.add_event(event_pb2.Event(wall_time=time.time(), graph_def=graph.SerializeToString()))
    writer.close()


class _GraphFiller:
    """Adds a node to a `GraphDef` for each op, under the scope of its module call."""

    def __init__(self, run: Run, graph: Any) -> None:
        self.run = run
        self.graph = graph
        self.taken: Counter[str] = Counter()
        self.tensors: dict[ValueRecord, str] = {}

    def fill(self) -> None:
        run = self.run
        scopes: list[str] = []
        for call in run.calls:
            name = local_name(run, call)

            outer = "" if call.parent is None else scopes[call.parent]
            scopes.append(self._unique(outer, name) + "/")
        for value in run.inputs:
            self._add("input/", value.name or "input", "Input", [], [value])
        for op in run.ops:
            scope = "" if op.call is None else scopes[op.call]
            for value in op.inputs:
                if value not in self.tensors:
                    name = (value.name or "tensor").rpartition(".")[2]
                    self._add(scope, name, value.role.title(), [], [value])
            node = self._add(scope, op.name, op.name, op.inputs, op.outputs)
            if source := source_of(op.stack):
                node.attr["source"].s = f"{source}: {one_line(source.text)}".encode()
        for name, value in zip(run.output_names, run.outputs, strict=False):
            known = self.tensors.get(value)
            self._add("output/", name, "Output", [value] if known else [], [value])
            self.tensors[value] = known or self.tensors[value]

    def _unique(self, scope: str, name: str) -> str:
        # TensorBoard gives / : and ^ meanings of their own.
        base = candidate = scope + (re.sub(r"[^\w.-]+", "_", name).strip("_") or "unnamed")
        while self.taken[candidate]:
            self.taken[base] += 1
            candidate = f"{base}_{self.taken[base]}"
        self.taken[candidate] += 1
        return candidate

    def _add(
        self,
        scope: str,
        name: str,
        kind: str,
        inputs: list[ValueRecord],
        outputs: list[ValueRecord],
    ) -> Any:
        sources = [self.tensors[value] for value in inputs]
        node = self.graph.node.add(name=self._unique(scope, name), op=kind, input=sources)
        for place, value in enumerate(outputs):
            self.tensors[value] = f"{node.name}:{place}" if place else node.name
            shape = node.attr["_output_shapes"].list.shape.add()
            shape.unknown_rank = value.role == "inlined"
            for size in value.shape:
                shape.dim.add(size=-1 if size is None else size)
            node.attr["dtype"].s = dtype_text(value.dtype).encode()
        return node
