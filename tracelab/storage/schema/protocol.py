"""What the explorer can ask of a live kernel, and what it gets back."""

# ruff: noqa: RUF012  (msgspec gives each row its own copy of an empty default.)

from __future__ import annotations

from typing import Literal, TypeAlias

from tracelab.storage.schema.common import Count, Real, Row, ValueId
from tracelab.storage.schema.reading import HistoryView, LossesView, SamplesView
from tracelab.storage.schema.view import Tables

EditKind: TypeAlias = Literal["zero", "mean", "scale", "noise", "patch"]


class OpenRequest(Row, tag="open"):
    """Asks for the children of a node."""

    node: str


class RevealRequest(Row, tag="reveal"):
    """Asks for the nodes that lead down to a record, or to the op of a turn."""

    kind: Literal["op", "call", "event", "turn"]
    index: Count


class CallsRequest(Row, tag="calls"):
    """Asks for the nodes of a stretch of module calls."""

    start: Count
    end: Count


class StatsRequest(Row, tag="stats"):
    """Asks for the statistics of deferred values."""

    values: list[ValueId]


class SearchRequest(Row, tag="search"):
    text: str


class SearchReply(Row):
    tables: Tables  # The first matches.
    count: Count  # How many ops and calls match in the whole run.


class SubjectRow(Row):
    """The tensor that a request is about."""

    value: ValueId
    call: Count | None = None  # The module call whose output it is meant as.
    attention: list[Count] = []  # The `ops` of an `AttentionView`, which then stands in for it.


class SliceRequest(Row, tag="slice"):
    """Asks for a box of a tensor's elements, with `axes` first."""

    subject: SubjectRow
    starts: list[Count]
    counts: list[Count]
    axes: list[Count]


class SliceReply(Row):
    """The elements travel beside it, in a buffer of float64."""

    shape: list[Count]


class FindRequest(Row, tag="find"):
    """Asks for the first NaN or else inf, or for the first of the largest or smallest numbers."""

    subject: SubjectRow
    wanted: Literal["non-finite", "largest", "smallest"]
    is_complex: bool = False  # A file has such a tensor as pairs of reals.


class FindReply(Row):
    index: list[Count] | None


class ExpressionRequest(Row, tag="expression"):
    """Asks for Python code that gives a tensor."""

    subject: SubjectRow


class ExpressionReply(Row):
    text: str


class GraphRequest(Row, tag="graph"):
    """Asks a watch for the document of a step."""


class GraphReply(Row):
    payload: str


class DiagnoseRequest(Row, tag="diagnose"):
    """Asks for the experiments to be run. The output then shows their findings."""


class DiagnoseReply(Row):
    added: Count  # How many findings are new.


class EditRow(Row):
    """A change to a box of a tensor's elements. With no `counts` it is the whole tensor."""

    subject: SubjectRow
    kind: EditKind
    amount: float = 1.0  # The factor, or the noise in standard deviations of the tensor.
    source: Count = 0  # For a patch: the number of a `PatchSource`.
    starts: list[Count] = []
    counts: list[Count] = []


class EditRequest(Row, tag="edit"):
    """Asks for a rerun with one edit."""

    edit: EditRow


class EditReply(Row):
    payload: str  # The edited run, with its differences from the original.
    number: Count  # Questions about the edited run give this as their `step`.
    description: str


class EditCodeRequest(Row, tag="edit-code"):
    """Asks for Python code that makes the same rerun."""

    edit: EditRow


class OffersRequest(Row, tag="offers"):
    """Asks which edits of a tensor can be made."""

    subject: SubjectRow


class PatchSource(Row):
    number: Count
    title: str


class OffersReply(Row):
    kinds: list[EditKind] = []
    sources: list[PatchSource] = []  # The other traces that have a tensor in its place.
    reason: str = ""  # Why there is no edit at all.


class AttributionRequest(Row, tag="attribution"):
    """Asks for each value's gradient × activation, for one element of a value."""

    value: ValueId
    index: list[Count]


class AttributionReply(Row):
    scores: dict[int, Real]


class LossRequest(Row, tag="loss"):
    """Asks for the terms of the loss that a scalar goes into, or else of the first loss."""

    value: Count | None


class SamplesRequest(Row, tag="samples"):
    """Asks for some samples of one term of a loss, counting from the worst."""

    value: Count
    term: Count
    start: Count
    count: Count


class HistoryRequest(Row, tag="history"):
    """Asks for the formulas of a value, with these modules open."""

    value: Count
    open: list[str]
    lines: Count


ReadingRequest: TypeAlias = LossRequest | SamplesRequest | HistoryRequest
Request: TypeAlias = (
    OpenRequest
    | RevealRequest
    | CallsRequest
    | StatsRequest
    | SearchRequest
    | SliceRequest
    | FindRequest
    | ExpressionRequest
    | GraphRequest
    | DiagnoseRequest
    | EditRequest
    | EditCodeRequest
    | OffersRequest
    | AttributionRequest
    | ReadingRequest
)
REPLIES: dict[type[Row], type[Row]] = {
    OpenRequest: Tables,
    RevealRequest: Tables,
    CallsRequest: Tables,
    StatsRequest: Tables,
    SearchRequest: SearchReply,
    SliceRequest: SliceReply,
    FindRequest: FindReply,
    ExpressionRequest: ExpressionReply,
    GraphRequest: GraphReply,
    DiagnoseRequest: DiagnoseReply,
    EditRequest: EditReply,
    EditCodeRequest: ExpressionReply,
    OffersRequest: OffersReply,
    AttributionRequest: AttributionReply,
    LossRequest: LossesView,
    SamplesRequest: SamplesView,
    HistoryRequest: HistoryView,
}


class Question(Row):
    """A request as it travels."""

    id: str
    request: Request
    step: Count | None = None  # The step of a watch, or the rerun of a trace, that it is about.


class Answer(Row):
    """A reply as it travels. It has `error` if the request failed."""

    id: str
    reply: object = None
    error: str | None = None
