"""The experiments: they find the op where a leak begins, and leave no mark."""

import copy
import random
import threading

import pytest
import torch
from corpus import alarms
from oracle import assert_bit_equal
from torch import nn
from torch.nn import functional as F

import tracelab
from tracelab.rerun.interpreter import RunInterpreter

# Each takes and gives (batch, time, width), with whether it mixes samples and sees the future.
LAYERS = {
    "lstm": (lambda m, h: m.lstm(h)[0], False, False),
    "causal": (lambda m, h: F.scaled_dot_product_attention(h, h, h, is_causal=True), False, False),
    "residual": (lambda m, h: h + m.linear(F.layer_norm(h, h.shape[-1:])).relu_(), False, False),
    "dropout": (lambda m, h: F.dropout(h, 0.1), False, False),
    "running sum": (lambda m, h: h.cumsum(1), False, False),
    "all keys": (lambda m, h: h + F.scaled_dot_product_attention(h, h, h), False, True),
    "mean of time": (lambda m, h: h - h.mean(1, keepdim=True), False, True),
    "time first": (lambda m, h: h + m.time_first(h)[0], True, False),
    "batch softmax": (lambda m, h: h * h.softmax(0), True, False),
}
SAFE = [name for name, (_, mixes, leaks) in LAYERS.items() if not mixes and not leaks]


class Stack(nn.Module):
    def __init__(self, names, width):
        super().__init__()
        self.names, self.words, self.head = names, nn.Embedding(30, width), nn.Linear(width, 30)
        self.lstm, self.time_first = nn.LSTM(width, width, batch_first=True), nn.GRU(width, width)
        self.linear = nn.Linear(width, width)

    def forward(self, ids):
        h = self.words(ids)
        for name in self.names:
            h = LAYERS[name][0](self, h.tanh())
        return self.head(h)


def next_token_step(model, ids):
    opt = torch.optim.SGD(model.parameters(), lr=0.01)
    F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
    opt.step()


@pytest.mark.parametrize("seed", range(40))
def test_a_leak_among_safe_layers_is_blamed_on_its_own_line(seed):
    rng = random.Random(seed)
    names, planted = rng.choices(SAFE, k=rng.randint(1, 4)), rng.choice(list(LAYERS))
    names.insert(rng.randint(0, len(names)), planted)
    batch, length, width = (rng.choice(sizes) for sizes in ([3, 4, 8], [5, 8], [6, 8, 16]))
    model, ids = Stack(names, width), torch.randint(30, (batch, length + 1))
    t = tracelab.trace(lambda: next_token_step(model, ids), diagnose=True, ignore="unused")
    layer, mixes, leaks = LAYERS[planted]
    assert [f.kind for f in alarms(t)] == ["samples-mix"] * mixes + ["future-leak"] * leaks
    assert all(f.source.line == layer.__code__.co_firstlineno for f in alarms(t))
    assert "whether a position sees its future" in str(t) or mixes or leaks


def test_they_run_no_hook_and_change_nothing():
    def build():
        layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(), nn.ReLU(True), nn.Softmax(0)
        return nn.Sequential(*layers)

    def run(model, diagnose):
        calls = []
        model.register_forward_hook(lambda *_: calls.append("forward"))
        model[0].weight.register_hook(lambda _: calls.append("backward"))
        torch.manual_seed(1)
        x = torch.randn(5, 4)
        t = tracelab.trace(lambda: model(x).square().sum().backward(), diagnose=diagnose)
        kept = [value.tensor for op in t.ops for value in op.outputs]
        grads = [p.grad for p in model.parameters()]
        return t, calls, [model.state_dict(), grads, x, kept, torch.get_rng_state()]

    model = build()
    plain, plain_calls, expected = run(copy.deepcopy(model), False)
    t, calls, found = run(model, True)
    assert_bit_equal(found, expected)
    assert calls == plain_calls == ["forward", "backward"]
    assert (plain.findings, [f.kind for f in t.findings]) == ([], ["samples-mix"])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
@pytest.mark.parametrize("mask", ["right", "inverted", "missing"])
def test_a_padding_mask_also_on_the_fused_path(mode, mask):
    words = nn.Embedding(20, 8, padding_idx=0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    ids = torch.tensor([[4, 9, 2, 0, 0, 0], [7, 3, 3, 11, 5, 0], [1, 2, 3, 4, 0, 0]])

    def run():
        hidden = {"right": ids == 0, "inverted": ids != 0, "missing": None}[mask]
        with mode():
            return layer(words(ids), src_key_padding_mask=hidden)[:, 0]

    found = alarms(tracelab.trace(run, diagnose=True))
    assert [(f.kind, "wrong way" in f.message) for f in found] == (
        [] if mask == "right" else [("padding", mask == "inverted")]
    )


def test_positions_that_are_laid_along_the_batch():
    class Positions(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.randn(50, 1, 8))
            self.head = nn.Linear(8, 2)

        def forward(self, x):
            return self.head((x + self.table[: x.size(0)]).mean(1))

    (finding,) = tracelab.trace(Positions(), torch.randn(4, 6, 8), diagnose=True).findings
    assert (finding.kind, finding.source.text) == ("batch-position", "x + self.table[: x.size(0)]")


def test_what_stops_them_is_said():
    tracelab.settings.memory_budget = 0
    t = tracelab.trace(nn.Linear(2, 2), torch.ones(3, 2), diagnose=True)
    assert [f.kind for f in t.findings] == ["experiment"] and "budget" in t.findings[0].message
    assert "what a prediction depends on" in str(t).partition("Not checked")[2]
    with pytest.raises(ValueError, match="need the tensors"):
        tracelab.trace(torch.neg, torch.ones(1), keep="stats", diagnose=True)


def test_the_interpreter_runs_a_traces_ops_on_other_inputs():
    layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU(True), nn.GLU()
    model, x = nn.Sequential(*layers), torch.randn(7, 4)
    run = tracelab.trace(lambda x: model(x).max(1)[0], torch.randn(3, 4))._run
    before = copy.deepcopy(model)
    interpreter = RunInterpreter(run, {run.inputs[0]: x})
    interpreter.run_ops(run.ops)
    assert torch.equal(model[1].running_mean, before[1].running_mean)
    assert torch.equal(interpreter.fetch(run.outputs[0]), before(x).max(1)[0])


def test_a_view_of_a_tensor_that_is_written_to_does_not_crash_them():
    def fill(x, layer):
        h = layer(x).new_zeros(3, 4)
        part = h[:, :2]
        h[:, 0] = layer(x)[:, 0]
        part[:, 1] = layer(x)[:, 1]
        return h * 2

    layer = nn.Linear(4, 4)
    t = tracelab.trace(lambda x: fill(x, layer), torch.rand(3, 4), diagnose=True)
    assert "whether samples mix" in str(t)


def test_what_another_thread_draws_during_the_experiments_stays_drawn(monkeypatch):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.RReLU(), nn.Dropout()), torch.ones(3, 4)
    drawn, store = [], RunInterpreter.store

    def draw():
        drawn.append((random.random(), torch.rand(()).item()))

    def between_two_ops(*args):
        (other := threading.Thread(target=draw)).start()
        other.join()
        store(*args)

    monkeypatch.setattr(RunInterpreter, "store", between_two_ops)
    random.seed(0), torch.manual_seed(0)
    tracelab.trace(model, x, diagnose=True)
    draw()
    found, drawn[:] = list(drawn), []
    random.seed(0), torch.manual_seed(0)
    model(x)
    for _ in found:
        draw()
    assert len(found) > 1 and found == drawn
