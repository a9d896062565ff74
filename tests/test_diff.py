"""Two runs, compared."""

import copy
import re

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracelab


@pytest.fixture
def model():
    return nn.Sequential(
        nn.Linear(8, 8), nn.Tanh(), nn.Dropout(), nn.Linear(8, 8), nn.Tanh()
    ).eval()


X = torch.linspace(-1, 1, 32).view(4, 8)


def first(a, b, **options):
    change = a.diff(b, **options).first
    return change and (change.reason, change[0].module, change[1].module)


def test_equal_runs(model):
    diff = tracelab.trace(model, X).diff(tracelab.trace(torch.compile(model), X.clone()))
    assert diff.first is None and diff.changes == []
    assert "no difference in 5 ops, comparing tensors" in repr(diff)
    assert "compiled code of the second run never ran" in str(diff)


@pytest.mark.parametrize(("keep", "basis"), [("auto", "tensors"), ("stats", "statistics")])
def test_one_changed_weight(model, keep, basis, tmp_path):
    a = tracelab.trace(model, X, keep=keep)
    model[3].weight.data[0, 0] += 0.5
    b = tracelab.load(tracelab.trace(model, X, keep=keep).save(tmp_path / "b"))
    diff = a.diff(b)
    assert tuple(diff.first) == (a.ops[3], b.ops[3])
    assert (diff.first.reason, diff.first.basis) == ("parameter", basis)
    assert "3.weight" in diff.first.message
    assert [change.reason for change in diff.changes[:3]] == ["parameter", "value", "gradient"]
    assert a.diff(b, atol=10).first is None


def test_dtype_shape_input_and_mode(model):
    a = tracelab.trace(model, X)
    halved = tracelab.trace(copy.deepcopy(model).bfloat16(), X.bfloat16())
    assert first(a, halved) == ("dtype", "0", "0")
    expected = (a.ops[0].outputs[0].tensor - halved.ops[0].outputs[0].tensor).norm().item()
    assert a.diff(halved).first.error == pytest.approx(
        expected / a.ops[0].outputs[0].stats.norm, rel=0.01
    )
    assert first(a, tracelab.trace(model, X[:2])) == ("shape", "0", "0")
    assert first(a, tracelab.trace(model, X + 1)) == ("input", "0", "0")
    training = tracelab.trace(model.train(), X)
    assert first(a, training) == ("value", "2", "2")
    assert "training=True" in a.diff(training).first.message


class Attention(nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend

    def forward(self, x):
        return self.attend(x, x, x)


def test_a_written_out_attention_against_torchs(model):
    def written_out(scale):
        return lambda q, k, v: (q @ k.mT * scale).softmax(-1) @ v

    fused, right, wrong = (
        tracelab.trace(nn.Sequential(model[0], Attention(attend), model[3]), X[None])
        for attend in (F.scaled_dot_product_attention, written_out(8**-0.5), written_out(1.0))
    )
    assert first(fused, right) == first(right, fused) == ("op", "1", "1")
    assert {change.reason for change in fused.diff(right).changes} == {"op"}
    assert "2" in {change[0].module for change in fused.diff(wrong).changes}
    assert right.diff(wrong).first[0].name == "mul"


def test_independent_ops_line_up_in_any_order():
    def one(x):
        a, b = x.sin() * 2, x.cos() * 3
        return a + b

    def other(x):
        b, a = x.cos() * 3, x.sin() * 2
        return a + b

    assert tracelab.trace(one, X).diff(tracelab.trace(other, X)).first is None


def test_uninitialised_memory_is_no_difference():
    def filled(scale, garbage):
        result = torch.empty(4, 8)
        result.numpy()[:] = garbage
        result[:2] = X[:2]
        result[2:] = X[2:] * scale
        return result

    a, b, c = (tracelab.trace(filled, arguments) for arguments in [(1, 5), (1, 6), (2, 5)])
    assert a.diff(b).first is None
    assert [change[0].name for change in a.diff(c).changes] == ["mul", "setitem"]


def test_gradients_alone_can_differ(model):
    a, b = (tracelab.trace(model, X) for _ in range(2))
    a.output.sum().backward()
    b.output.mean().backward()
    assert first(a, b) == ("gradient", "4", "4")


def test_bad_arguments(model):
    a = tracelab.trace(model, X)
    with pytest.raises(TypeError, match="load it first"):
        a.diff("b.tracelab")
    with pytest.raises(ValueError, match="0 or more"):
        a.diff(a, rtol=-1)


def test_the_report_leads_with_the_answer(model):
    a = tracelab.trace(model, X)
    model[3].bias.data += 1
    lines = str(a.diff(tracelab.trace(nn.Sequential(*model, nn.ReLU()), X))).splitlines()
    assert lines[0].startswith("The outputs differ, with a relative error of")
    assert "They agree up to dropout in module 2" in lines[0]
    assert lines[1].startswith("They part here: the parameter 3.bias differs")
    assert lines[2].startswith("  first: linear in module 3")
    assert lines[-2] == "Differences of structure:" and "the second relu" in lines[-1]


@pytest.mark.parametrize("seed", range(20))
def test_statistics_give_a_true_bound_and_a_warning(seed):
    torch.manual_seed(seed)
    x = torch.randn(3000) ** (seed % 4 + 1)
    y = [
        x * 1.01,
        x + 0.01,
        x + 0.01 * torch.randn(3000),
        x.index_fill(0, x.argmax(), 0),
        x.flip(0) * 2,
    ][seed % 5]
    exact, rough = (
        tracelab.trace(torch.neg, x, keep=keep).diff(tracelab.trace(torch.neg, y, keep=keep))
        for keep in ("all", "stats")
    )
    printed = float(re.search(r"at least (\S+)", rough.first.message)[1])
    assert 0 < printed <= rough.first.error <= exact.first.error
    assert "may be wrong" in str(rough) and "may be wrong" not in str(exact)


def test_doubles_whose_difference_overflows():
    x = torch.tensor([1.7e308], dtype=torch.float64)
    assert tracelab.trace(torch.neg, x).diff(tracelab.trace(torch.neg, -x)).first.error == 2
