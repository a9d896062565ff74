"""`t(x)` gives eager's result whatever has changed, or names the line where the path departs."""

import contextlib
import random

import pytest
import torch
from IPython.core.interactiveshell import InteractiveShell
from oracle import assert_bit_equal
from torch import nn

import tracelab
from tracelab import ReplayError

X = torch.arange(12.0).view(3, 4) / 7 - 1
OFFSET = 1.0


def departs_at(line):
    return pytest.raises(
        ReplayError, match=rf"leaves the recorded path at .*test_replay\.py:\d+, `{line}"
    )


def make_net():
    class Net(nn.Module):
        temperature = 1.0

        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 4), nn.LeakyReLU()
            self.calls, self.options = 0, {"deep": [[[[[{"scale": 2}]]]]]}

        def activate(self, x):
            return self.last(x)

        def forward(self, x, shift=0):
            self.calls += 1
            h = self.activate(self.first(x.view(len(x), -1))) / self.temperature
            return h * self.options["deep"][0][0][0][0][0]["scale"] + OFFSET + shift + self.calls

    torch.manual_seed(0)
    return Net()


FOLLOWED = {
    "weights": lambda m, _: m.first.weight.data.mul_(2),
    "a new bias": lambda m, _: setattr(m.first, "bias", nn.Parameter(torch.ones(4))),
    "a class attribute": lambda m, _: setattr(type(m), "temperature", 2.0),
    "a layer's setting": lambda m, _: setattr(m.last, "negative_slope", 0.5),
    "an item deep inside": lambda m, _: m.options["deep"][0][0][0][0][0].update(scale=3),
    "a global": lambda _, patch: patch.setitem(globals(), "OFFSET", 5.0),
    "a default": lambda m, _: setattr(type(m).forward, "__defaults__", (7,)),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_change_on_the_same_path_is_followed(name, monkeypatch):
    model, twin, x = make_net(), make_net(), torch.randn(5, 2, 2)
    t, _ = tracelab.trace(model, X), twin(X)
    for each in (model, twin):
        FOLLOWED[name](each, monkeypatch)
    found, expected = t(x), twin(x)
    found.sum().backward()
    expected.sum().backward()
    assert_bit_equal([found, model.first.weight.grad], [expected, twin.first.weight.grad])
    assert model.calls == twin.calls == 2 and tracelab.last() is t


def test_another_layer_method_or_hook_is_named_at_its_line():
    t = tracelab.trace(model := make_net(), X)
    with model.first.register_forward_hook(lambda m, i, out: -out), departs_at("with model"):
        t(X)
    model.last = nn.Tanh()
    with departs_at(r"return self.last\(x\)`: it runs tanh .* has leaky_relu"):
        t(X)
    type(model).activate = lambda self, x: x.exp()
    with departs_at(r"type\(model\).activate"):
        t(X)


def branching(x):
    if x.sum() > 0:
        x = x * 2
    else:
        x = x * 3
    for row in x:
        x = x + row
    return x


def test_a_branch_and_a_loop_of_another_length():
    t = tracelab.trace(branching, X.abs())
    assert torch.equal(t(X + 9), branching(X + 9))
    with departs_at(r"x = x \* 3"):
        t(-X.abs())
    with departs_at(r"x = x \+ row`: the code ended"):
        t(X[:2].abs())
    with departs_at(r"x = x \+ row`: it runs add, where the trace has ended"):
        t(X.abs().repeat(2, 1))


def test_code_that_catches_the_error_does_not_hide_it():
    def careless(x):
        with contextlib.suppress(Exception):
            return branching(x)

    with departs_at(r"x = x \* 3"):
        tracelab.trace(careless, X.abs())(-X.abs())


def test_other_arguments_and_random_numbers_of_any_kind():
    def noisy(batch, scale):
        return batch["a"] * scale * random.random() + torch.rand(4, generator=torch.manual_seed(3))

    t = tracelab.trace(noisy, ({"a": X}, 2))
    random.seed(0)
    found = t(scale=3, batch={"a": -X, "b": None})
    random.seed(0)
    assert torch.equal(found, noisy({"a": -X}, 3))


@pytest.mark.parametrize("mode", [torch.no_grad, lambda: torch.autocast("cpu")])
def test_the_callers_mode_may_pick_other_kernels(mode):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()
    t = tracelab.trace(layer, X[None])
    with mode():
        assert torch.equal(t(X[None] * 2), layer(X[None] * 2))


def test_a_training_step_runs_whole():
    def train(run):
        model = make_net()
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()

        run(step)
        return model.state_dict()

    assert_bit_equal(train(lambda f: tracelab.trace(f, X)(-X)), train(lambda f: (f(X), f(-X))))


def test_inside_another_trace():
    t = tracelab.trace(branching, X.abs())
    outer = tracelab.trace(lambda x: t(x).neg(), X + 9)
    assert [op.name for op in outer.ops] == [*(op.name for op in t.ops), "neg"]


def test_a_cell_takes_its_inputs_and_reads_its_other_variables_as_they_are_now():
    shell = InteractiveShell.instance()
    for cell in (
        "%load_ext tracelab\nimport torch, tracelab\nk, bias = 2, torch.zeros(2)",
        "batch = {'x': torch.ones(2)}\ndef finish(): return h.view(len(h), -1) + bias.sum()",
        "%%trace\nh = batch['x'] * k\nfinish()",
        "t, k, batch = tracelab.last(), 7, None",
    ):
        shell.run_cell(cell, store_history=True).raise_error()
    names = shell.user_ns
    t, h, bias = names["t"], names["h"], names["bias"]
    assert t(torch.ones(3), bias=torch.ones(2)).tolist() == [[9]] * 3
    assert t.rerun({t.ops[0]: 5}).output.tolist() == [[5]] * 2
    assert t.sweep([t.ops[0]], 5, lambda out: out.sum()).values.tolist() == [10]
    assert names["h"] is h and names["bias"] is bias and names["batch"] is None
    with pytest.raises(ReplayError, match="takes the tensors"):
        t(torch.ones(3))


def test_a_block_runs_its_own_code_while_its_variables_are_there():
    def traced():
        layer, x, shift, k = nn.Linear(2, 2), torch.ones(2), torch.ones(2), 2
        with tracelab.record() as t:
            y = layer(x) * k + shift
        k, before = 3, y
        assert torch.equal(t(x * 2, shift=shift * 3), layer(x * 2) * 3 + 3) and y is before
        x = x + 1
        with pytest.raises(ReplayError, match="does not take input from a variable"):
            t(x * 2, shift)
        return t

    with pytest.raises(ReplayError, match=r"no code that could run.*to_fx"):
        traced()(X, X)


def test_traces_that_cannot_be_replayed():
    t = tracelab.trace(torch.neg, X)
    with pytest.raises(ReplayError, match="edits"):
        t.rerun({t.ops[0]: 0})(X)
    with pytest.raises(RuntimeError):
        tracelab.trace(lambda x: x @ x, X)
    with pytest.raises(ReplayError, match="did not reach the end"):
        tracelab.last()(X)
