"""What the explorer's What if offers can be done, and does what a forward hook does."""

import sys

import pytest
import torch
from asking import Asker
from awkward_models import CASES
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracelab
from tracelab.storage.schema.protocol import (
    EditCodeRequest,
    EditRequest,
    EditRow,
    OffersRequest,
    SubjectRow,
)


class Residual(nn.Module):
    def __init__(self, shortcut):
        super().__init__()
        self.before, self.branch, self.shortcut = nn.Linear(3, 3), nn.Linear(3, 3), shortcut

    def forward(self, x):
        x = self.before(x)
        return self.shortcut(x) + self.branch(x) + self.shortcut(x) * x


@pytest.mark.parametrize("shortcut", [nn.Identity(), nn.Dropout(), nn.Flatten(), nn.Sequential()])
def test_a_module_that_returns_its_input_is_edited_for_its_own_users(shortcut, monkeypatch):
    model, x = Residual(shortcut).eval(), torch.randn(2, 3)
    t = tracelab.trace(model, x)
    monkeypatch.setattr(sys.modules["__main__"], "t", t, raising=False)
    ask, call = Asker(t), t["shortcut", 1]._record
    edit = EditRow(SubjectRow(call.outputs[0].index, call.index), "zero")
    shown, names = ask.edited_output(edit), {"t": t}
    exec(ask(EditCodeRequest(edit)).row.text, names)
    factors = iter([1, 0])
    with shortcut.register_forward_hook(lambda module, args, result: result * next(factors)):
        expected = model(x)
    assert torch.equal(shown, expected) and torch.equal(names["edited"].output, expected)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.skip = nn.Embedding(5, 2), nn.Identity()

    def forward(self, ids, unused):
        x = self.skip(self.table(ids)) * torch.FloatTensor([1, 2])
        return x.masked_fill((ids == 1)[:, None], -torch.inf).softmax(0)


def tagger():
    return Tagger(), (torch.tensor([4, 1, 3]), torch.ones(1)), {}


def trained_in_a_checkpoint():
    layer = nn.Linear(2, 2, bias=False)

    def step(x):
        checkpoint(layer, x.exp(), use_reentrant=False).sum().backward()

    step(torch.ones(2))  # In torch 2.6 the first checkpoint imports modules that run ops.
    return step, (torch.ones(2),), {}


AWKWARD = "writes_through_views scripted_submodule sparse_input scalar_and_empty_tensors"


@pytest.mark.parametrize(
    "make", [tagger, trained_in_a_checkpoint, *map(CASES.get, AWKWARD.split())]
)
def test_every_offered_edit_runs(make):
    model, args, kwargs = make()
    t, other = (tracelab.trace(model, args, kwargs, backward=False) for _ in range(2))
    ask, made, withheld = Asker(t), set(), 0
    for turn, subject in enumerate(ask.subjects()):
        offers = ask(OffersRequest(subject)).row
        assert bool(offers.kinds) != bool(offers.reason)
        withheld += not offers.kinds
        # The kinds differ by dtype and not by place, so on all but one model they take turns.
        for kind in offers.kinds if make is tagger else (offers.kinds * 99)[turn : turn + 1]:
            ask(EditRequest(EditRow(subject, kind, 2, id(other._run))))
            made.add(kind)
    assert len(made) > 1 and withheld


def test_what_is_offered_goes_by_what_the_numbers_are():
    model, args, _ = tagger()
    ask = Asker(t := tracelab.trace(model, args))

    def kinds(value):
        offered = ask(OffersRequest(SubjectRow(value._record.index))).row.kinds
        return [kind for kind in offered if kind != "patch"]

    results = {op.name: op.outputs[0] for op in t.ops}
    assert kinds(t.inputs[0]) == kinds(results["eq"]) == ["zero"]
    assert kinds(results["masked_fill"]) == ["zero", "scale"]
    assert kinds(results["softmax"]) == ["zero", "mean", "scale", "noise"]


def test_code_that_cannot_run_again_gets_a_reason_and_no_edit():
    layer = nn.Linear(2, 1)
    optimizer = torch.optim.SGD(layer.parameters(), 0.1)
    t = tracelab.trace(lambda x: (layer(x).sum().backward(), optimizer.step()), torch.ones(2))
    offers = Asker(t)(OffersRequest(SubjectRow(0))).row
    assert not offers.kinds and "updates the weights" in offers.reason
