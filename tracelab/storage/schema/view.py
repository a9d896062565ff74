"""The rows that the explorer draws. Python writes them, and never reads them back.

Tables are keyed by index and may be sparse. So the same rows serve a whole trace, a summary of
bounded size, and a piece that the explorer asks for later.
"""

# ruff: noqa: RUF012  (msgspec gives each row its own copy of an empty default.)

from __future__ import annotations

from typing import Literal

from tracelab.hierarchy.nodes import NodeKind
from tracelab.records import PassKind
from tracelab.storage.schema.common import (
    Compact,
    Count,
    FileRow,
    FindingRow,
    MetadataRow,
    Real,
    Row,
    SiteRow,
    Span,
    StackRow,
    ValueFields,
    ValueId,
)
from tracelab.storage.schema.profile import ProfileRow


class DimensionView(Compact):
    """What a dimension means. Pointing at it lights those that share a family with it."""

    role: str | None
    name: str | None  # The user's own.
    short: str  # What stands before its size where there is little room.
    families: tuple[Count, ...]
    first_label: Count | None  # If the document's labels name its positions: that of position 0.


class ValueView(ValueFields):
    grad: ValueId | None = None  # In its producer's pass, or else in the newest that reached it.
    deferred: bool = False  # A large parameter, whose statistics come on request.
    data: list[Real] | None = None  # The elements of a tiny tensor.
    is_masked: bool = False  # It holds inf, and all of that was put there on purpose.


class NumberArray(Row):
    shape: list[Count]
    data: list[Real]


class RuleView(Row):
    """An op's local rule of backpropagation. The dictionaries are keyed by an operand's letter."""

    forward: str
    backward: dict[str, str]
    symbols: dict[str, str] = {}  # What is printed for each letter: a name, or a constant.
    steps: dict[str, str] = {}  # What the formulas need on the way.
    numbers: dict[str, NumberArray] | None = None
    results: dict[str, NumberArray] | None = None


class AutogradNodeView(Compact):
    name: str
    incoming: list[ValueId | None]
    outgoing: list[ValueId | None]


class DiffSide(Row):
    """An op of either run."""

    title: str
    site: Count | None


class OpDiff(Row):
    """How an op compares with its partner in a second run."""

    other: str | None
    site: Count | None
    reason: str | None
    message: str
    basis: str
    error: Real | None
    grad_error: Real | None
    extra: DiffSide | None = None  # An op that only the second run has, just before this one.


class OpView(Row):
    """An op, with the gradients of its own pass."""

    name: str
    inputs: list[ValueId]
    outputs: list[ValueId]
    arguments: str
    call: Count | None = None
    stack: Count | None = None
    grad_inputs: list[ValueId | None] = []  # This op's share for each input.
    whole_grads: list[ValueId | None] = []  # Each input's gradient over all its uses.
    grad_outputs: list[ValueId | None] = []
    autograd: list[AutogradNodeView] = []
    turn: Count | None = None  # Its place in `turns`.
    more_inputs: Count = 0  # How many are not listed.
    more_outputs: Count = 0
    grad_enabled: bool = True
    opaque: str | None = None
    error: str | None = None
    rule: RuleView | None = None
    is_edit: bool = False
    diff: OpDiff | None = None


class ParameterView(Compact):
    name: str
    value: ValueId
    grad: ValueId | None


class CallView(Row):
    """A module call, with the gradients of its own pass."""

    module: Count
    ops: Span
    training: bool
    nth: Count  # How many calls of its module came before.
    of: Count  # How many there are in all.
    inputs: list[ValueId]
    input_names: list[str]
    outputs: list[ValueId]
    grad_inputs: list[ValueId | None]
    grad_outputs: list[ValueId | None]
    parent: Count | None = None
    stack: Count | None = None
    parameters: list[ParameterView] = []
    metadata: MetadataRow = {}


class ModuleView(Row):
    path: str
    type: str
    definition: Count | None = None


class UpdatedView(Row):
    """What an update did to one tensor."""

    name: str
    gradient: str
    moved: bool
    relative_change: Real | None = None


class EventView(Row):
    kind: str
    name: str
    summary: str = ""
    call: Count | None = None
    stack: Count | None = None
    values: list[ValueId] = []
    facts: dict[str, str] = {}
    updated: list[UpdatedView] = []
    more_updated: Count = 0  # How many are not listed.
    is_timed: bool = False  # If not, its node's time is only that inside its ops.


class CostView(Compact):
    seconds: Real
    bytes: Real  # Of all new results. Only older explorers show it.
    flops: Real
    parameters: Real
    backward_seconds: Real | None = None
    held_bytes: Real | None = None


class IterationStarts(Row):
    """The first op, call and event of each iteration of a repeat."""

    ops: list[Count]
    calls: list[Count]
    events: list[Count]


class AttentionView(Row):
    """The weights of one attention. Several `ops` are its heads, computed one by one."""

    ops: list[Count]
    value: ValueId  # The result of the first of them.
    shape: list[Count]
    axes: list[Count]
    is_derived: bool = False  # A fused op keeps no weights.
    path: str = ""  # Of its module.


class NodeView(Row):
    """A node of the hierarchy. Iteration n of a repeat has the id `<the repeat's id>/<n>`."""

    kind: NodeKind
    label: str
    ops: Span
    calls: Span | None = None
    events: Span | None = None
    ref: int | None = None  # Its op, call, event or value. For an iteration, its number.
    opens: bool = False
    children: list[str] | None = None  # None until they have been sent.
    reads: list[ValueId] = []
    outputs: list[ValueId] = []
    feeds: list[Count] | None = None  # Of a call with no ops: the ops that take its result.
    carries: list[ValueId] = []  # What an iteration hands to the next.
    times: Count = 0
    starts: IterationStarts | None = None  # None if all iterations have the same length.
    minor: bool = False  # It only rearranges numbers.
    idle: bool = False  # It feeds nothing.
    cost: CostView | None = None
    error: Real | None = None  # In a diff: the relative error of its outputs.
    attentions: list[AttentionView] = []


class Tables(Row):
    files: dict[int, FileRow] = {}
    sites: dict[int, SiteRow] = {}
    stacks: dict[int, StackRow] = {}
    modules: dict[int, ModuleView] = {}
    calls: dict[int, CallView] = {}
    ops: dict[int, OpView] = {}
    events: dict[int, EventView] = {}
    values: dict[int, ValueView] = {}
    dimensions: dict[int, DimensionView] = {}
    turns: dict[int, Count] = {}  # The ops in the order in which backward passes reached them.
    nodes: dict[str, NodeView] = {}


class Totals(Row):
    ops: Count
    calls: Count
    parameters: Count
    frozen: Count | None = None
    steps: Count = 0


class PassView(Row):
    kind: PassKind
    position: Count  # How many ops had run.
    turns: Count  # How many ops belong to it.
    seed: str = ""


class DepthPoint(Compact):
    kind: Literal["op", "call"]
    index: Count
    label: str
    number: Real


class ShapeView(Compact):
    shape: tuple[Count | None, ...]
    axes: tuple[Count, ...]
    with_names: bool


class LineShape(Compact):
    """The shape that a line of a notebook cell gave."""

    site: Count
    text: str
    shapes: list[ShapeView] = []  # Those that the text lists.


class DiffEntry(Row):
    text: str
    op: Count | None  # In the first run.


class OutputChange(Row):
    """One number of an output, without and with an edit."""

    label: str
    before: Real
    after: Real


class DiffSummary(Row):
    verdict: str
    first: Count | None  # The first op that differs.
    outputs: str = ""  # A sentence on whether they agree.
    outputs_differ: bool = False
    agreement: DiffEntry | None = None  # The last point of it.
    parting: str = ""
    sides: list[DiffSide] = []  # The two ops at which the runs part.
    notes: list[str] = []
    ranking: list[DiffEntry] = []
    structure: list[DiffEntry] = []
    more_structure: Count = 0
    output_changes: list[OutputChange] | None = None  # Only for an edit.


class TraceDocument(Tables, kw_only=True):
    format: Literal["tracelab"]
    version: Count
    title: str
    complete: bool  # Whether the tables hold the whole run.
    totals: Totals
    passes: list[PassView] = []
    findings: list[FindingRow] = []
    more_findings: Count = 0  # How many are not listed.
    checked: str = ""  # A sentence on what the checks looked at.
    can_diagnose: bool = False
    has_loss: bool = False
    profile: ProfileRow | None = None
    losses: list[Real] = []  # In a long run, of evenly spaced passes.
    open: list[str] = []  # The nodes that the first picture may open, the best first.
    depth: list[DepthPoint] = []
    line_shapes: list[LineShape] = []
    labels: list[str] = []  # Names for the positions of a sequence.
    can_rerun: bool = False
    metadata: MetadataRow = {}
    diff: DiffSummary | None = None
