"""Answers the explorer's requests about one run."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from tracelab.compat.collector import without_collector
from tracelab.display.answers import search, tensor_window
from tracelab.display.answers.reading import reading
from tracelab.display.answers.subjects import ViewedTensor
from tracelab.facts.dataflow import Dataflow
from tracelab.records import Run
from tracelab.storage.schema import protocol
from tracelab.storage.schema.common import Row
from tracelab.storage.schema.view import Tables, TraceDocument
from tracelab.storage.view.documents import SUMMARY_NODES, Extend, packed_summary
from tracelab.storage.view.index import RunIndex
from tracelab.storage.view.tables import TableBuilder

_MOST_HITS = 30  # Of each kind of record.


class Reply(NamedTuple):
    """What a request gets: a row, and the binary data that travels beside it."""

    row: Row  # Of the type that `protocol.REPLIES` names for the request.
    buffers: tuple[bytes, ...] = ()


class Answers:
    """Serves one run. `get_trace` gives the object that a copied expression starts from."""

    @without_collector()
    def __init__(self, run: Run, get_trace: Callable[[], object]) -> None:
        self.run = run
        self._get_trace = get_trace
        self.index, self._flow = RunIndex(run), Dataflow(run)

    def summary(self, most_nodes: int = SUMMARY_NODES, extend: Extend | None = None) -> str:
        """The packed document that the explorer starts with. It always has the first picture."""
        self.index.forget_gradients()
        self._flow = Dataflow(self.run)  # A later backward pass adds a loss.
        return packed_summary(self.index, extend or self.extend_document, most_nodes)

    def extend_document(self, builder: TableBuilder, document: TraceDocument) -> None:
        """A subclass adds to the summary here."""

    def extend_tables(self, builder: TableBuilder) -> None:
        """A subclass adds to the rows of a piece here."""

    @without_collector()
    def answer(self, request: protocol.Request) -> Reply:
        run = self.run
        match request:
            case protocol.SliceRequest(subject=row, starts=starts, counts=counts, axes=axes):
                tensor = ViewedTensor.of(run, row).tensor()
                shape, data = tensor_window.window(tensor, starts, counts, axes)
                return Reply(protocol.SliceReply(shape), (data,))
            case protocol.FindRequest(subject=row, wanted=wanted):
                tensor = ViewedTensor.of(run, row).tensor()
                if wanted == "non-finite":
                    return Reply(protocol.FindReply(tensor_window.first_non_finite(tensor)))
                return Reply(protocol.FindReply(tensor_window.extreme(tensor, wanted == "largest")))
            case protocol.ExpressionRequest(subject=row):
                text = ViewedTensor.of(run, row).expression(self._get_trace())
                return Reply(protocol.ExpressionReply(text))
            case protocol.SearchRequest(text=text):
                return Reply(self._search(text))
        if isinstance(request, protocol.ReadingRequest):
            return Reply(reading(self._flow, request))
        return Reply(self._piece(request))

    def _piece(self, request: protocol.Request) -> Tables:
        builder, tree, scan = TableBuilder(self.index), self.index.tree, []
        match request:
            case protocol.OpenRequest(node=key):
                repeat, _, number = key.rpartition("/")
                outer = tree.nodes[repeat or key]
                node = tree.iteration(outer, int(number)) if repeat else outer
                for child in builder.open(node):
                    if child.kind == "iteration":
                        builder.open(child)
            case protocol.RevealRequest(kind=kind, index=index):
                if kind == "turn":
                    builder.reveal("op", self.index.backward.ops[index])
                else:
                    builder.reveal(kind, index)
            case protocol.CallsRequest(start=start, end=end):
                for call in self.run.calls[start:end]:
                    builder.reveal("call", call.index)
            case protocol.StatsRequest(values=indices):
                scan = [self.run.value(index) for index in indices]
                builder.values(scan)
            case _:
                raise ValueError(f"This output cannot answer a {type(request).__name__}.")
        self.extend_tables(builder)
        return builder.finish(scan)

    def _search(self, text: str) -> protocol.SearchReply:
        """Send the first matches. The explorer ranks them together with those that it holds."""
        builder, counts = TableBuilder(self.index), Counter[str]()
        for kind, index in search.matches(self.run, text):
            counts[kind] += 1
            if counts[kind] <= _MOST_HITS:
                builder.reveal(kind, index)
        self.extend_tables(builder)
        return protocol.SearchReply(builder.finish(), counts.total())
