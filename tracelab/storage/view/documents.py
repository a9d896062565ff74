"""Assembles a document: all of a run, or a summary that is small enough to save in a notebook."""

from __future__ import annotations

import math
import re
from collections import deque
from collections.abc import Callable

from msgspec import structs

from tracelab.checks.runner import checked_text, findings_of
from tracelab.compat.collector import without_collector
from tracelab.config import check_metadata
from tracelab.facts.loop.steps import steps_of
from tracelab.facts.losses.terms import has_loss
from tracelab.facts.modules import parameter_count
from tracelab.hierarchy.nodes import Node
from tracelab.hierarchy.picture import worth_opening
from tracelab.records import CallRecord, PassRecord, Run
from tracelab.storage import codec
from tracelab.storage.encode import ValueRows
from tracelab.storage.profile import profile_view
from tracelab.storage.schema.common import TRACE_FORMAT, VERSION, Real, to_real
from tracelab.storage.schema.view import DepthPoint, Totals, TraceDocument
from tracelab.storage.view.index import RunIndex
from tracelab.storage.view.line_shapes import line_shape, line_values
from tracelab.storage.view.numbers import rounded
from tracelab.storage.view.tables import TableBuilder
from tracelab.tensors.snapshots import prepare_stats

MOST_POINTS = 300

# Adds to a document, and to its builder's tables, before the values are filled in.
Extend = Callable[[TableBuilder, TraceDocument], None]
SUMMARY_BYTES = 220_000
SUMMARY_NODES = 800
_MOST_FINDINGS = 50
_REVEALED_FINDINGS = 8


@without_collector()
def whole_document(
    index: RunIndex, values: ValueRows | None = None, with_numbers: bool = True
) -> TraceDocument:
    """Its statistics are not rounded. `values` has their rows, if a file has made them already."""
    builder = TableBuilder(index, with_numbers)
    document = _fill(builder, math.inf)
    document.values = builder.finish(known=values, real=to_real).values
    return document


@without_collector()
def packed_summary(
    index: RunIndex, extend: Extend | None = None, most_nodes: int = SUMMARY_NODES
) -> str:
    """As many nodes as fit in `SUMMARY_BYTES`. The first picture is there whatever its size."""
    lines = line_values(index.run)
    while True:
        builder = TableBuilder(index)
        document = _fill(builder, most_nodes)
        document.line_shapes = [line_shape(builder, source, values) for source, values in lines]
        if extend:
            extend(builder, document)
        document.values = builder.finish().values
        packed = codec.pack(document)
        if len(packed) <= SUMMARY_BYTES or not most_nodes:
            return packed
        most_nodes = int(min(most_nodes, len(document.nodes)) * 0.85 * SUMMARY_BYTES / len(packed))


def _fill(builder: TableBuilder, most_nodes: float) -> TraceDocument:
    """A document that shares the builder's tables."""
    run, findings = builder.run, findings_of(builder.run)
    listed = findings if most_nodes == math.inf else findings[:_MOST_FINDINGS]
    for finding in listed[:_REVEALED_FINDINGS]:
        if finding.op is not None:
            builder.reveal("op", finding.op)
        elif finding.call is not None:
            builder.reveal("call", finding.call)
        elif finding.event is not None:
            builder.reveal("event", finding.event)
    opened = [node.id for node in worth_opening(builder.tree)]
    complete = _add_nodes(builder, set(opened), most_nodes)
    return TraceDocument(
        **structs.asdict(builder.tables),
        format=TRACE_FORMAT,
        version=VERSION,
        title=run.title,
        complete=complete,
        totals=_totals_of(run),
        passes=builder.index.backward.passes,
        findings=[builder.sources.finding(finding) for finding in listed],
        more_findings=len(findings) - len(listed),
        checked=checked_text(run),
        has_loss=has_loss(run) and not run.profile,
        profile=profile_view(run.profile, builder.sources) if run.profile else None,
        losses=_loss_curve(run),
        open=opened,
        depth=_gradient_flow(run),
        labels=list(run.labels),
        metadata=check_metadata(run.metadata),
    )


def _add_nodes(builder: TableBuilder, opened: set[str], most_nodes: float) -> bool:
    """Add nodes in the order of their worth to a reader, and say whether all went in.

    First comes the first picture. Then comes one call of every module, and then the other calls,
    with the later iterations of repeats last. The ops inside the innermost modules, groups and
    events take what room is left.
    """
    tree = builder.tree
    shown, around_calls, detail = deque([tree.root]), deque[Node](), deque[Node]()
    # For each of the two kinds of node: the repeats that have more iterations, with the next one.
    later_calls, later_detail = deque[tuple[Node, int]](), deque[tuple[Node, int]]()

    firsts = deque(_first_calls(builder.run) if most_nodes < math.inf else ())

    def has_calls(node: Node) -> bool:
        return len(node.calls) > (node.kind == "call")

    def next_iteration(repeats: deque[tuple[Node, int]]) -> Node:
        repeat, number = repeats.popleft()
        if number + 1 < repeat.times:
            repeats.append((repeat, number + 1))
        return tree.iteration(repeat, number)

    while shown or around_calls or later_calls or detail or later_detail:
        is_shown = bool(shown)
        if not is_shown and len(builder.tables.nodes) >= most_nodes:
            return False
        if firsts and not is_shown:
            builder.reveal("call", firsts.popleft().index)
            continue
        if shown or around_calls:
            node = (shown or around_calls).popleft()
        elif later_calls:
            node = next_iteration(later_calls)
        else:
            node = detail.popleft() if detail else next_iteration(later_detail)
        if node.kind == "repeat":
            (later_calls if has_calls(node) else later_detail).append((node, 1))
        for child in filter(tree.is_container, builder.open(node)):
            if is_shown and (child.id in opened or child.kind == "iteration"):
                shown.append(child)
            else:
                (around_calls if has_calls(child) else detail).append(child)
    return True


def _first_calls(run: Run) -> list[CallRecord]:
    """Of each module, the outer ones first. One block comes whole before the likes of it."""
    firsts: dict[str, CallRecord] = {}
    for call in run.calls:
        firsts.setdefault(call.module.path, call)
    models: dict[tuple[str, str], CallRecord] = {}
    for path, call in firsts.items():
        models.setdefault((re.sub(r"\d+", "", path), call.module.type), call)
    leading = set(models.values())
    return sorted(
        firsts.values(), key=lambda call: (call not in leading, call.module.path.count("."))
    )


def _totals_of(run: Run) -> Totals:
    frozen = 0
    for module in run.modules:
        fixed = (v.numel for name, v in module.parameters.items() if name not in module.trainable)
        frozen += sum(fixed) if module.trainable else module.parameter_count
    frozen += sum(v.numel for v in run.inputs if v.role == "parameter" and not v.requires_grad)
    count = parameter_count(run)
    return Totals(len(run.ops), len(run.calls), count, min(frozen, count), len(steps_of(run)))


def _loss_curve(run: Run) -> list[Real]:
    """The scalars that the user's backward passes started from. The last is always among them."""
    losses = [value for value in run.losses if value.numel == 1]
    losses = losses[:: -(len(losses) // MOST_POINTS + 1)][::-1]
    prepare_stats(losses)
    return [
        "nan" if stats.nan else "inf" if stats.mean is None else rounded(stats.mean)
        for loss in losses
        if (stats := loss.stats)
    ]


def _gradient_flow(run: Run) -> list[DepthPoint]:
    """The gradient's norm at each innermost module, or if there are no modules, at each op.

    It covers one step, so that a loop does not read as a deeper model.
    """
    if not run.gradients.passes:
        return []
    passes, parents = _passes_of_one_step(run), {call.parent for call in run.calls}
    found = [
        (DepthPoint("call", call.index, call.module.path or call.module.type, 0), grad)
        for call in run.calls
        if call.index not in parents and run.gradients.pass_of_call(call.index) in passes
        if (grad := run.boundary_grad(call, "out", 0))
    ]
    if len(found) < 2:
        found = [
            (DepthPoint("op", op.index, op.name, 0), grad)
            for op in run.ops[:: len(run.ops) // (4 * MOST_POINTS) + 1]
            if op.outputs and run.gradients.pass_of_op(op.index) in passes
            if (grad := run.grad_output(op, op.outputs[0]))
        ]
    found = found[:: len(found) // MOST_POINTS + 1]
    prepare_stats(grad for _, grad in found)
    points = []
    for point, grad in found:
        if (stats := grad.stats) and math.isfinite(stats.norm):
            point.number = "nan" if stats.nan + stats.inf else rounded(stats.norm)
            points.append(point)
    return points


def _passes_of_one_step(run: Run) -> set[PassRecord]:
    """In a loop that is only the first pass, because the first picture shows the first step."""
    passes = run.gradients.passes
    return {passes[0]} if sum(each.position is not None for each in passes) > 1 else set(passes)
