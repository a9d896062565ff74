"""Keeps a view's gradient whole when a write makes autograd go round the view's node.

After any write to a storage, autograd links each view of it straight to the base. The nodes that
made the view, and the views that it was taken from, then miss the gradient of all later uses. It
can still be read off the base's gradient, and these functions leave the notes that say where.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import takewhile

from torch import Tensor

from tracelab.capture.backward.graph import OUTSIDE, Bypass, Edge, GradFn, GraphNotes, NodeNote
from tracelab.compat.engine import is_early, node_of, number_as_new
from tracelab.compat.torch_internals import base_of
from tracelab.records import ValueRecord
from tracelab.tensors.layouts import layout_of
from tracelab.tensors.references import TensorReference


class EarlyNodes(dict[ValueRecord, tuple[GradFn, TensorReference]]):
    """The nodes of views that tracelab has asked for before autograd needed them.

    Each gets its place in autograd's order when the code first uses its view. See `node_of`.
    """

    def note(self, view: Tensor, value: ValueRecord) -> None:
        if is_early(node := node_of(view)):
            forget = partial(_forget, weakref.ref(self), value.original)
            self[value.original] = node, weakref.ref(view, forget)

    def use(self, values: Iterable[ValueRecord]) -> None:
        for value in values:
            if found := self.pop(value.original, None):
                number_as_new(found[0])


def _forget(table: weakref.ref[EarlyNodes], value: ValueRecord, _: object) -> None:
    """A node must not outlive its view, since it keeps the graph behind it alive."""
    if nodes := table():
        nodes.pop(value, None)


def note_hidden_base(notes: GraphNotes, view: Tensor, edge: Edge) -> NodeNote | None:
    """The op that made a view may have made its base too, as `linear` does in 3-D.

    Call this while the base's node is still that op's. Returns the node's note.
    """
    *_, top = _ancestry(edge)
    node = base_of(view).grad_fn
    return None if node is None else notes.note_on(node, top.op)


def note_write_through(notes: GraphNotes, view: Tensor, edge: Edge | None, op: int) -> None:
    """`op` has written to `view`, whose edge was `edge`, and so gave the base a new node."""
    node = base_of(view).grad_fn
    if node is not None and not notes.find(node):
        skipped = list(_ancestry(edge))
        _add_bypasses(notes.note_on(node, op), view, skipped, op)
        for each in skipped:
            each.is_bypassed = True


def note_same_history(notes: GraphNotes, view: Tensor, edge: Edge, has_new_base: bool) -> None:
    """A write that autograd did not see, or one to other elements, may have renewed a view's node.

    `has_new_base` says that the write was differentiable, and so gave the base a new node.
    """
    node = node_of(view)
    if node is None or notes.find(node):
        return
    note = notes.note_on(node, edge.op)
    note.edge(view.output_nr).stands_for = edge
    if not has_new_base:
        note_hidden_base(notes, view, edge)
    # The new node of a base already sends a bypassed view all that reaches that node.
    parents = takewhile(lambda each: not each.is_bypassed, _ancestry(edge.parent))
    _add_bypasses(note, view, list(parents), edge.op)
    if has_new_base:
        edge.parent = note.base_sender = None


def note_sole_view(notes: GraphNotes, view: Tensor, edge: Edge) -> None:
    """Prepare for writes after the trace to a view that is all that anybody has of its base."""
    base = layout_of(base_of(view))
    note = note_hidden_base(notes, view, edge)
    if note and base and note.op == edge.op and not note.has_values() and _is_readable(edge, view):
        note.sole_view = Bypass(edge, edge.op, base)


def _add_bypasses(note: NodeNote, view: Tensor, skipped: list[Edge], sender: int) -> None:
    base = layout_of(base_of(view))
    for edge in skipped:
        if base and _is_readable(edge, view):
            note.bypasses += (Bypass(edge, sender, base),)
        if edge.op != OUTSIDE:
            sender = edge.op  # Had nothing been written, this view's op would pass it on.
    note.base_sender = sender


def _is_readable(edge: Edge, view: Tensor) -> bool:
    """Whether each element of the view on `edge` is one element of the base, and no other's."""
    layout, element_size = edge.layout, base_of(view).element_size()
    return layout is not None and layout.element_size == element_size and not layout.is_expanded


def _ancestry(edge: Edge | None) -> Iterator[Edge]:
    while edge is not None:
        yield edge
        edge = edge.parent
