"""Two runs, compared."""

import copy
import math
import re
from collections import deque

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


MATCHES = pytest.mark.parametrize("match", ["structure", "values"])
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


def with_one(number, x=X):
    return x.flatten().index_fill(0, torch.tensor(3), number).view_as(x)


LARGE = torch.linspace(1, 2, 500_000)
UNEQUAL_RESULTS = {
    "swapped": (lambda p, q: (p, q), lambda p, q: (q, p), "as output[0], the first returns p"),
    "keys swapped": (lambda p, q: {"p": p, "q": q}, lambda p, q: {"q": p, "p": q}, "returns p"),
    "named and numbered": (lambda p, q: {"p": p, "q": q}, lambda p, q: (q, p), 'output["p"]'),
    "another": (lambda p, q: p, lambda p, q: q, "the first returns p, and the second q"),
    "twice": (lambda p, q: (p, p), lambda p, q: (p,), "returns output[1]"),
    "dropped": (lambda p, q: (p, q), lambda p, q: p, "number or their keys"),
    "nested": (lambda p, q: ((p, q), p), lambda p, q: (p, (q, p)), "number or their keys"),
    "key": (lambda p, q: {"p": p}, lambda p, q: {"q": p}, 'returns output["q"]'),
    "flat": (lambda p, q: p, lambda p, q: p.flatten(), "flatten"),
    "transposed": (lambda p, q: p, lambda p, q: p.t(), "differ in shape"),
    "empty": (lambda p, q: (p, q[:0]), lambda p, q: (p, q[:0, :2]), "differ in shape"),
    "NaN for 0": (lambda p, q: with_one(0), lambda p, q: with_one(math.nan), "NaN"),
    "NaN for inf": (lambda p, q: with_one(math.inf), lambda p, q: with_one(math.nan), "NaN"),
    "-inf for 0": (lambda p, q: with_one(0), lambda p, q: with_one(-math.inf), "NaN or inf"),
    "far below 0": (lambda p, q: p - 2e4, lambda p, q: p - 3e4, "outputs differ"),
    "one of many": (lambda p, q: with_one(1, LARGE), lambda p, q: with_one(2, LARGE), "differ"),
    "integers": (lambda p, q: p.long() + 2**60, lambda p, q: p.long() + (2**60 + 1), "differ"),
}


@MATCHES
@pytest.mark.parametrize("case", UNEQUAL_RESULTS)
def test_unequal_results_are_never_called_equal(case, match):
    def program(x, finish):
        p = x.sin()
        q = x.exp()
        return finish(p, q)

    *endings, words = UNEQUAL_RESULTS[case]
    a, b = (tracelab.trace(program, (X, finish)) for finish in endings)
    for diff in (b.diff(a, match=match), a.diff(b, match=match)):
        assert diff.first.reason != "gradient" and str(diff).startswith("The outputs differ")
    assert words in str(diff)


@MATCHES
def test_the_order_of_keys_is_no_difference(match):
    a = tracelab.trace(lambda x: {"p": x.sin(), "q": with_one(math.nan)}, X)
    b = tracelab.trace(lambda x: {"q": with_one(math.nan), "p": x.sin()}, X)
    assert a.diff(b, match=match).first is None


def test_a_run_that_raises_after_the_same_ops():
    def program(x, fails):
        y = x.sin()
        assert not fails
        return y

    with pytest.raises(AssertionError), tracelab.record() as failed:
        program(X, True)
    assert "raises AssertionError" in tracelab.trace(program, (X, False)).diff(failed).first.message


@MATCHES
@pytest.mark.parametrize("layer", [nn.Sigmoid, lambda: nn.Linear(8, 8)])
@pytest.mark.parametrize("at", [0, 3, 4, 5])
def test_a_layer_that_is_put_into_a_sequential(model, at, layer, match):
    longer = nn.Sequential(*model[:at], layer(), *model[at:])
    a, b = tracelab.trace(model, X), tracelab.trace(longer, X)
    inserted, removed = a.diff(b, match=match).first, b.diff(a, match=match).first
    assert inserted[1].module == removed[0].module == str(at)
    assert inserted.message.startswith(f"{inserted[1].name} in module {at}")
    assert inserted[0].index == removed[1].index == min(at, 4)


@MATCHES
def test_a_removed_block(match):
    blocks = [nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh()) for _ in range(4)]
    a, b = (tracelab.trace(nn.Sequential(*kept), X) for kept in (blocks, blocks[:1] + blocks[2:]))
    change = a.diff(b, match=match).first
    assert change[0].module.startswith("1.") and "the second nothing" in change.message


@MATCHES
@pytest.mark.parametrize("is_half", [False, True])
def test_a_replaced_layer_is_blamed_also_between_two_precisions(model, is_half, match):
    other = copy.deepcopy(model)
    other[1] = nn.Sigmoid()
    with torch.autocast("cpu", enabled=is_half):
        b = tracelab.trace(other, X)
    assert first(tracelab.trace(model, X), b, match=match) == ("op", "1", "1")


def test_another_last_op(model):
    diff = tracelab.trace(model, X).diff(tracelab.trace(nn.Sequential(*model[:4], nn.ReLU()), X))
    assert diff.first[1].name == "relu" and "forward passes" not in str(diff)


def test_a_harmless_rewrite_does_not_take_the_blame():
    a = tracelab.trace(lambda x: x.square().tanh().exp(), X)
    b = tracelab.trace(lambda x: (x * x).clone().sigmoid().exp(), X)
    diff = a.diff(b)
    assert [op.name for op in diff.first] == ["tanh", "sigmoid"]
    assert "square" in diff.changes[1].message
    tanh, sigmoid = X.square().tanh(), X.square().sigmoid()
    assert diff.first.error == pytest.approx(float((tanh - sigmoid).norm() / sigmoid.norm()))


def test_what_a_diff_cannot_tell_it_says():
    a, b = (tracelab.trace(lambda x, by: x.sum().item() + by, (X, by)) for by in (1, 2))
    assert a.diff(b).first.reason == "output"
    a._run.output_numbers.clear()  # As in a file that an older version wrote.
    assert "equal" not in str(a.diff(b)) and "Python numbers" in repr(a.diff(b))
    a, b = (tracelab.trace(torch.mul, (X, by)) for by in (1e-7, 2e-7))
    assert "atol=0" in str(a.diff(b)) and a.diff(b, atol=0).first


@pytest.mark.parametrize("match", ["structure", "values"])
@pytest.mark.parametrize(
    ("first", "second", "differ"),
    [
        (3, 4, True),
        (3, 3, False),
        (3, 3.0, False),
        (2**60, 2**60 + 1, True),
        (True, False, True),
        (0.0, -0.0, False),
        (0.5, 0.5 + 1e-7, False),
        (0.5, 0.501, True),
        (float("nan"), float("nan"), False),
        (float("nan"), 1.0, True),
        (float("inf"), -float("inf"), True),
        ({"steps": [1, 2]}, {"steps": [1, 3]}, True),
        (X.numpy().max(), X.numpy().min(), True),
    ],
)
def test_returned_python_numbers_are_compared(first, second, differ, match, tmp_path):
    a, b = (tracelab.trace(lambda x, n=n: (x.exp(), n), X) for n in (first, second))
    diff = a.diff(tracelab.load(b.save(tmp_path / "run")), match=match)
    assert [change.reason for change in diff.changes] == ["output"] * differ
    assert ("as output[1]" in str(diff)) == differ and "not compared" not in str(diff)


@pytest.mark.parametrize(
    ("first", "second"), [("cat", "dog"), (X.numpy(), -X.numpy()), (X.numpy(), X.numpy().ravel())]
)
def test_outputs_with_other_strings_or_arrays_are_not_called_equal(first, second):
    a, b, c = (tracelab.trace(lambda x, n=n: (x.exp(), n), X) for n in (first, first, second))
    assert "The outputs are equal" in str(a.diff(b))
    assert "The outputs are equal" not in str(a.diff(c)) and "differ: output[1]" in str(a.diff(c))


def test_a_number_that_was_read_out_blames_the_op_that_changed_it():
    a, b = (tracelab.trace(lambda x, by=by: (x * by).sum().item(), X) for by in (2, 3))
    assert a.diff(b).first[0].name == "mul" and "The outputs differ" in str(a.diff(b))
    assert "not compared" in str(a.diff(tracelab.trace(lambda x: (x * 2).sum(), X)))


def test_statistics_alone_never_say_equal():
    def diff(f, g, y=X):
        return tracelab.trace(f, X, keep="stats").diff(tracelab.trace(g, y, keep="stats"))

    unseen = diff(torch.abs, torch.abs, X.roll(1))
    assert unseen.first is None and "equal" not in str(unseen)
    assert str(unseen).startswith("The statistics of the outputs agree")
    assert "comparing statistics" in repr(unseen)
    assert "arguments" in diff(lambda x: x.flip(0), lambda x: x.flip(1)).first.message
    rewired = diff(lambda x: torch.cat([x, x.flip(0)]), lambda x: torch.cat([x.flip(0), x]))
    assert "another operand" in rewired.first.message
    assert diff(lambda x: (x, x.flip(0)), lambda x: (x.flip(0), x)).first.reason == "output"
    assert diff(lambda x: x + x.sin(), lambda x: x.sin() + x).first is None


@MATCHES
@pytest.mark.parametrize("is_saved", [False, True])
def test_a_large_weight_that_changed_after_the_trace_is_named(match, is_saved, tmp_path):
    model = nn.Sequential(nn.Linear(8, 256), nn.Linear(256, 256), nn.Tanh())
    a = tracelab.trace(model, X)
    model[1].weight.data[7] = 0
    a = tracelab.load(a.save(tmp_path / "a")) if is_saved else a
    change = a.diff(tracelab.trace(model, X), match=match).first
    assert change.reason == "parameter" and "1.weight" in change.message


def test_outputs_in_a_deque_are_compared():
    def run(which):
        return tracelab.trace(lambda x: (x * 2, deque([(x + 1, x + 2)[which]])), torch.ones(3))

    assert run(0).diff(run(0)).first is None
    assert "as output[1][0], the first returns" in str(run(0).diff(run(1)))
