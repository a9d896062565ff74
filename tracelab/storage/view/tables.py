"""Fills the tables of a view with nodes, and with every record that those refer to."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

from tracelab.compat.threads import on_one_thread
from tracelab.config import check_metadata
from tracelab.facts.costs import backward_costs
from tracelab.facts.describe import argument_text, listing, variable_of
from tracelab.facts.modules import boundary_grads, parameters_of
from tracelab.facts.sequences.attentions import attentions_of
from tracelab.hierarchy.nodes import Node, RecordKind
from tracelab.ops import Tag, has_tag, is_op
from tracelab.records import CallRecord, EventRecord, ModuleRecord, OpRecord, Run, ValueRecord
from tracelab.storage.encode import ValueRows, value_row
from tracelab.storage.schema import view as rows
from tracelab.storage.schema.common import Real, Span
from tracelab.storage.sources import SourceTables
from tracelab.storage.view.attention import attention_view
from tracelab.storage.view.dimensions import DimensionViews
from tracelab.storage.view.index import RunIndex
from tracelab.storage.view.numbers import (
    TINY_GRAPH,
    masked_among,
    own_gradient,
    rounded,
    rule_view,
    value_view,
)
from tracelab.tensors.seals import reading_once
from tracelab.tensors.snapshots import prepare_stats

_MOST_LISTED = 64  # Of the inputs or outputs of one op or call.
_MOST_DRAWN = 4  # Of the outputs of one node.
_MOST_UPDATED = 24
_MOST_ATTENTIONS = 3  # A block offers its own. A whole model leaves that to its blocks.


class TableBuilder:
    """Builds one document or one piece: add nodes with `open` and `reveal`, then `finish`."""

    def __init__(self, index: RunIndex, with_numbers: bool = True) -> None:
        """`with_numbers` allows the elements of tiny tensors."""
        self.index = index
        self.run = index.run
        self.tree = index.tree
        self.sources = sources = SourceTables(index.source_numbers)
        self.tables = rows.Tables(sources.files, sources.sites, sources.stacks)
        self.dimensions = DimensionViews(self.run, index.dimension_numbers, self.tables.dimensions)
        self._backward = backward_costs(self.run)
        self._attentions = attentions_of(self.run)
        self._with_numbers = with_numbers
        self._rules: dict[object, rows.RuleView | None] = {}
        self._values: set[ValueRecord] = set()

    @reading_once()
    @on_one_thread
    def finish(
        self,
        scan: Iterable[ValueRecord] = (),
        known: ValueRows | None = None,
        real: Callable[[Any], Real] = rounded,
    ) -> rows.Tables:
        """Add the values and their gradients. A large parameter is read only if it is in `scan`."""
        run = self.run
        grads = filter(None, map(partial(own_gradient, run), self._values))
        values = sorted(self._values.union(grads), key=attrgetter("index"))
        if known is None:
            cheap = [v for v in values if not (v.contents and v.contents.is_deferred())]
            prepare_stats([*cheap, *scan])
            known = {value.index: value_row(run, value, real) for value in values}
        self.tables.values = {}
        for value in values:
            view = value_view(run, value, known[value.index], self._with_numbers)
            view.axes = self.dimensions.of(value)
            self.tables.values[value.index] = view
        infinite = [v for v in values if (stats := known[v.index].stats) and stats.inf]
        for value in masked_among(run, infinite):
            self.tables.values[value.index].is_masked = True
        return self.tables

    def open(self, node: Node) -> list[Node]:
        """Add a node with its children, which are returned. A repeat has its first iteration."""
        row = self._node(node)
        if node.kind == "repeat":
            return [self.tree.iteration(node, 0)]
        children = self.tree.children(node)
        if row.children is None:
            row.children = [child.id for child in children]
            for child in children:
                self._node(child)
        return children

    def reveal(self, kind: RecordKind, index: int) -> None:
        """Open every node around a record."""
        for node in self.tree.path_to(kind, index)[:-1]:
            self.open(node)

    def values(self, values: Sequence[ValueRecord | None]) -> list[Any]:
        """The indices of the first of these, which `finish` will add. None stays None."""
        indices = []
        for value in values[:_MOST_LISTED]:
            indices.append(value and value.index)
            if value:
                self._values.add(value)
        return indices

    def _node(self, node: Node) -> rows.NodeView:
        if known := self.tables.nodes.get(node.id):
            return known
        run, tree = self.run, self.tree
        row = self.tables.nodes[node.id] = rows.NodeView(
            node.kind,
            node.label,
            Span(node.ops.start, node.ops.stop),
            Span(node.calls.start, node.calls.stop) if node.calls else None,
            Span(node.events.start, node.events.stop) if node.events else None,
            node.ref,
            reads=self.values(tree.flow.reads(node)),
            idle=tree.flow.is_idle(node),
            cost=self._cost(node),
        )
        if node.kind in ("op", "call", "group"):
            found = self._attentions.within(node.ops, _MOST_ATTENTIONS)
            row.attentions = [attention_view(run, self.dimensions, ops) for ops in found]
            self._values.update(run.values[each.value] for each in row.attentions)
        if node.kind == "op":
            row.outputs = self._op(op := tree.ops[node.ops.start]).outputs[:_MOST_DRAWN]
            row.minor = has_tag(op, Tag.KEEPS_NUMBERS)
            for value in op.outputs:
                row.minor = row.minor or value.same_as is not None or value.role == "number"
            return row
        row.opens = tree.is_container(node)
        row.outputs = self.values(tree.flow.outputs(node)[:_MOST_DRAWN])
        if node.kind == "call":
            self._call(call := run.calls[node.calls.start])
            row.feeds = None if node.ops else tree.flow.detours.fed_by(call)
        elif node.kind == "event":
            self._event(run.events[node.events.start])
        elif node.kind == "repeat":
            row.times = node.times
            if node.events:  # Only events make one iteration longer than another.
                kinds: tuple[RecordKind, ...] = ("op", "call", "event")
                row.starts = rows.IterationStarts(*(list(tree.starts(node, k)) for k in kinds))
            self._node(tree.iteration(node, 0))
        elif node.kind == "iteration":
            row.carries = self.values(self._carried_from(node))
        return row

    def _carried_from(self, iteration: Node) -> list[ValueRecord]:
        repeat = self.tree.nodes[iteration.id.rpartition("/")[0]]
        following = (iteration.ref or 0) + 1
        if following == repeat.times:
            return []
        reads = self.tree.flow.reads(self.tree.iteration(repeat, following))
        return [v for v in reads if v.producer is not None and v.producer in iteration.ops]

    def _cost(self, node: Node) -> rows.CostView:
        cost, backward = self.index.costs.between(node.ops, node.events), self._backward
        backward_seconds = backward.seconds(node.ops)
        return rows.CostView(
            _few_digits(cost.seconds),
            cost.bytes,
            cost.flops,
            self._parameters(node),
            backward_seconds and _few_digits(backward_seconds),
            backward.held_bytes(node.ops, node.events),
        )

    def _parameters(self, node: Node) -> int:
        ops = self.tree.ops[node.ops.start : node.ops.stop]
        used = {v.name: v.numel for op in ops for v in op.inputs if v.role == "parameter"}
        return sum(used.values())

    def _op(self, op: OpRecord) -> rows.OpView:
        run = self.run
        arguments = [argument_text(run, argument) for argument in op.args[:12]]
        for name, argument in op.kwargs.items() if op.kwargs else ():
            if argument is not None and name[:1] != "_":
                arguments.append(f"{name}={argument_text(run, argument)}")
        row = self.tables.ops[op.index] = rows.OpView(
            op.name,
            self.values(op.inputs),
            self.values(op.outputs),
            ", ".join(arguments),
            op.call,
            self.sources.stack(op.stack),
            more_inputs=max(len(op.inputs) - _MOST_LISTED, 0),
            more_outputs=max(len(op.outputs) - _MOST_LISTED, 0),
            grad_enabled=op.grad_enabled,
            opaque=op.opaque,
            error=op.error,
            is_edit=is_op(op, "edit"),
        )
        if run.gradients.passes:
            self._add_backward(op, row)
        return row

    def _add_backward(self, op: OpRecord, row: rows.OpView) -> None:
        run, order = self.run, self.index.backward
        inputs, outputs = op.inputs[:_MOST_LISTED], op.outputs[:_MOST_LISTED]
        row.grad_outputs = self.values([run.grad_output(op, value) for value in outputs])
        if own := run.gradients.pass_of_op(op.index):
            row.grad_inputs = self.values([run.grad_input(op, value) for value in inputs])
            row.whole_grads = self.values([run.grad(value, own) for value in inputs])
        if nodes := order.nodes.get(op.index):
            row.turn = turn = order.turns[op.index]
            self.tables.turns[turn] = op.index
            row.rule = self._rule(op, row.arguments)
            row.autograd = [
                rows.AutogradNodeView(
                    node.name, self.values(node.incoming), self.values(node.outgoing)
                )
                for node in nodes[:_MOST_LISTED]
            ]

    def _rule(self, op: OpRecord, arguments: str) -> rows.RuleView | None:
        """Without numbers, a rule is the same each time that a loop comes round."""
        if self._with_numbers and len(self.run.ops) <= TINY_GRAPH:
            return rule_view(self.run, op, with_numbers=True)
        operands = [(v.shape, v.dtype, v.requires_grad, op.inputs.index(v)) for v in op.inputs[:8]]
        results = [variable_of(self.run, value) for value in op.outputs[:1]]
        key = op.qualified, op.opaque, arguments, len(op.outputs), *operands, *results
        if key not in self._rules:
            self._rules[key] = rule_view(self.run, op, with_numbers=False)
        return self._rules[key]

    def _call(self, call: CallRecord) -> None:
        run = self.run
        own = run.gradients.pass_of_call(call.index)
        parameters = []
        for name, value in list(parameters_of(run, call).items())[:_MOST_LISTED]:
            indices = self.values([value, own and run.grad(value, own)])
            parameters.append(rows.ParameterView(name, *indices))
        self.tables.calls[call.index] = rows.CallView(
            module=self._module(call.module),
            ops=Span(call.start, call.end),
            training=call.training,
            nth=self.index.nth[call.index],
            of=self.index.call_counts[call.module],
            inputs=self.values(call.inputs),
            input_names=call.input_names[:_MOST_LISTED],
            outputs=self.values(call.outputs),
            grad_inputs=self.values(boundary_grads(run, call, "in")),
            grad_outputs=self.values(boundary_grads(run, call, "out")),
            parent=call.parent,
            stack=self.sources.stack(call.stack),
            parameters=parameters,
            metadata=check_metadata(call.metadata),
        )

    def _module(self, module: ModuleRecord) -> int:
        index = self.index.modules[module]
        if index not in self.tables.modules:
            definition = self.sources.site(module.definition)
            self.tables.modules[index] = rows.ModuleView(module.path, module.type, definition)
        return index

    def _event(self, event: EventRecord) -> None:
        stack, values = self.sources.stack(event.stack), self.values(event.values)
        self.tables.events[event.index] = _event_view(self.run, event, stack, values)


def _few_digits(seconds: float) -> float:
    """They pack well, and this is quicker than `round`."""
    return (seconds * 1e7 + 0.5) // 1 / 1e7


def _event_view(
    run: Run, event: EventRecord, stack: int | None, values: list[int]
) -> rows.EventView:
    view = rows.EventView(event.kind, event.name, event.summary, event.call, stack, values)
    view.is_timed = event.seconds is not None
    if keys := event.keys:
        view.facts["loaded"] = str(keys.loaded)
        view.facts["missing"] = listing(keys.missing, 8) or "none"
        view.facts["unexpected"] = listing(keys.unexpected, 8) or "none"
    if update := event.update:
        view.facts["optimizer"] = update.optimizer or "none: the code changes the weights itself"
        if update.learning_rates:
            view.facts["learning rate"] = ", ".join(f"{rate:g}" for rate in update.learning_rates)
        if update.skipped:
            view.facts["skipped"] = "The GradScaler found inf or NaN among the gradients."
        moved = sum(each.moved for each in update.parameters)
        view.facts["moved"] = f"{moved:,} of {len(update.parameters):,} tensors"
        # Those that did not move come first, since they are the ones to look into.
        for each in sorted(update.parameters, key=lambda each: each.moved)[:_MOST_UPDATED]:
            name = variable_of(run, each.value) if each.value else "a tensor that no op used"
            change = rounded(each.relative_change)
            view.updated.append(
                rows.UpdatedView(name or "tensor", each.gradient, each.moved, change)
            )
        view.more_updated = len(update.parameters) - len(view.updated)
    return view
