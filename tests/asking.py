"""Puts the explorer's requests to a live trace, without a browser."""

import numpy
import torch

from tracelab.storage.schema import protocol
from tracelab.storage.view.documents import whole_document
from tracelab.storage.view.index import RunIndex


class Asker:
    """Call it with a request. `document` is all that the explorer can come to hold."""

    def __init__(self, t):
        self.view, self.document = t._view(), whole_document(RunIndex(t._run))

    def __call__(self, request, step=None):
        return self.view.answer(protocol.Question("", request, step))

    def attentions_of(self, path):
        modules, calls = self.document.modules, self.document.calls
        nodes = (node for node in self.document.nodes.values() if node.kind == "call")
        return next(n for n in nodes if modules[calls[n.ref].module].path == path).attentions

    def subjects(self):
        """All that has a What if: each value, each output of a module, and attention weights."""
        document = self.document
        found = {(value, None, ()) for value in document.values if value >= 0}
        found |= {(v, call, ()) for call, row in document.calls.items() for v in row.outputs}
        attentions = (each for node in document.nodes.values() for each in node.attentions)
        found |= {(each.value, None, tuple(each.ops)) for each in attentions}
        return [protocol.SubjectRow(v, call, list(ops)) for v, call, ops in sorted(found, key=str)]

    def tensor(self, subject, shape, step=None):
        request = protocol.SliceRequest(subject, [0] * len(shape), list(shape), [])
        (data,) = self(request, step).buffers
        return torch.tensor(numpy.frombuffer(data)).reshape(shape).float()

    def edited_output(self, edit):
        """The first output of the rerun that the explorer shows."""
        number = self(protocol.EditRequest(edit)).row.number
        return self.view._what_if.answers_for(number).run.outputs[0].tensor
