"""What a diff or an edit says of an expression, a box or a prediction is true of just that."""

import base64
import copy
import gzip
import json
import re
from types import SimpleNamespace

import pytest
import torch
from asking import Asker
from torch import nn

import tracelab
from tracelab.cli import main
from tracelab.storage.schema.protocol import EditRequest, EditRow, SubjectRow


def document_in(payload):
    return json.loads(gzip.decompress(base64.b64decode(payload)), object_hook=Fields)


class Fields(dict):
    __getattr__ = dict.get


def test_a_block_that_reads_one_tensor_less_pairs_the_others():
    data = SimpleNamespace(a=torch.randn(8, 3), b=torch.randn(8, 1), c=torch.randn(8))
    weights = torch.randn(8, 2)

    def run(reads_all):
        with tracelab.record() as t:
            for _ in range(2):
                data.a[:4].sum()
                reads_all and data.b[:4]
                data.c[:4].sum()
                weights[:4].sum()
        return t

    changes = run(True).diff(run(False)).changes
    assert [each.reason for each in changes] == ["op", "op"]
    assert all("`data.b[:4]`" in each.message for each in changes)


def test_a_shape_of_another_expression_is_named_as_that():
    x = torch.randn(4, 3)
    a, b = tracelab.trace(lambda x: x[:2], x), tracelab.trace(lambda x: x[:3], x)
    assert a.diff(b).first.message.endswith("(2, 3) against (3, 3) of `x[:3]`")


def test_ops_without_a_partner_are_counted_unless_one_run_only_adds_some():
    model, x = nn.Sequential(*(nn.BatchNorm1d(3) for _ in range(4))), torch.randn(4, 3)
    frozen, trained = tracelab.trace(copy.deepcopy(model).eval(), x), tracelab.trace(model, x)
    assert "match=" not in str(frozen.diff(trained)) + str(trained.diff(frozen))
    a = tracelab.trace(lambda x: x.neg().sigmoid().square(), x)
    b = tracelab.trace(lambda x: x.neg().neg().exp().add(1).pow(-2), x)
    assert "no partner: 2 of 3 in the first run, and 4 of 5 in the second" in str(a.diff(b))


class Halves(nn.Module):
    def forward(self, x):
        return x.chunk(2, -1)[0]


def test_a_box_has_the_error_of_its_output():
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    other, x = copy.deepcopy(model := nn.Sequential(layer, Halves()).eval()), torch.randn(2, 5, 16)
    other[0].norm1.eps = 0.01
    a, b = tracelab.trace(model, x), tracelab.trace(other, x)
    nodes = document_in(a.diff(b)._view().content().payload).nodes.values()
    boxes = [node for node in nodes if node.opens and len(node.outputs or ()) == 1]
    assert {"0", "1"} <= {node.label for node in boxes}
    for node in boxes:
        p, q = (t._run.value(node.outputs[0]).tensor.double() for t in (a, b))
        assert node.error == pytest.approx(float((p - q).norm() / max(p.norm(), q.norm())))


def test_an_edit_counts_the_changed_predictions_and_shows_one():
    model, x = nn.Sequential(nn.Tanh(), nn.Linear(6, 6, bias=False)), torch.eye(6).view(2, 3, 6)
    nn.init.eye_(model[1].weight)
    t = tracelab.trace(model, x)
    subject = SubjectRow(t["0"]._record.outputs[0].index)
    edit = EditRow(subject, "zero", starts=[0, 0, 0], counts=[1, 3, 6])
    diff = (document := document_in(Asker(t)(EditRequest(edit)).row.payload)).diff
    errors = [node.error for node in document.nodes.values() if node.kind == "call"]
    assert errors == pytest.approx([0.5**0.5] * len(errors)) and len(errors) >= 2
    assert "2 of 6" in diff.verdict
    rows = [(c.label, c.before, c.after) for c in diff.output_changes if "argmax" in c.label]
    assert rows == [("output[0, 2].argmax()", 2, 0), ("output[0, 1].argmax()", 1, 0)]


def test_the_command_lists_all_changes_on_request(tmp_path, capsys):
    model = nn.Sequential(*(nn.Tanh() for _ in range(80)))
    paths = [str(tracelab.trace(model, torch.randn(3)).save(tmp_path / name)) for name in "ab"]
    main(["diff", *paths])
    assert "... and 74 more" in capsys.readouterr().out
    main(["diff", "--all", *paths])
    text = capsys.readouterr().out
    assert len(re.findall(r"\[value\] tanh", text)) == 79 and "more" not in text
