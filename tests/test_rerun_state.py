"""A rerun or a sweep starts from the trace's state and leaves the present one, or it refuses."""

import functools
import itertools
import logging
import threading
import time

import ports
import pytest
import torch
from oracle import assert_bit_equal
from torch import nn
from transformers import T5Config, T5ForConditionalGeneration

from tracelab import last, trace
from tracelab.display.answers.what_if import _EditAnswers
from tracelab.rerun.edits import Addresses
from tracelab.rerun.what_if import rerun

pytestmark = pytest.mark.filterwarnings("error:The weights have", "ignore::FutureWarning")
X = torch.linspace(-2, 2, 24).view(6, 4)


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def assert_refused(t, cause):
    for again in (lambda: t.rerun({t.ops[-1]: 0}), lambda: t.sweep([t.ops[-1]], 0, torch.sum)):
        with pytest.raises(RuntimeError, match=cause):
            again()


@pytest.mark.parametrize("family", [ports.gpt2, ports.llama])
def test_a_cached_decoding_step_starts_from_the_cache_that_it_had(family):
    model, ids = family(), torch.randint(97, (1, 6))
    with torch.no_grad():
        out = model(ids[:, :4], use_cache=True)
    t = trace(lambda new: model(new, past_key_values=out.past_key_values), ids[:, 4:5])
    model(ids[:, 5:], past_key_values=out.past_key_values)
    keys, first = out.past_key_values.layers[0].keys, t.ops[0]
    swept = t.sweep([first] * 3, lambda h: h, lambda output: output.logits.sum())
    assert swept.values.tolist() == [t.output.logits.sum().item()] * 3
    edited = t.rerun({first: 0})
    assert edited.output.past_key_values.get_seq_length() == 5 and edited.control is t
    assert out.past_key_values.layers[0].keys is keys and keys.shape[2] == 6


def test_a_cache_of_caches_as_an_argument():
    sizes = {
        "num_layers": 1,
        "d_model": 16,
        "d_kv": 8,
        "d_ff": 16,
        "num_heads": 2,
        "vocab_size": 50,
    }
    model, source = T5ForConditionalGeneration(T5Config(**sizes)).eval(), torch.arange(6)[None]
    with torch.no_grad():
        cache = model(source, decoder_input_ids=source[:, :2]).past_key_values
    t = trace(model, source, {"decoder_input_ids": source[:, :1], "past_key_values": cache})
    t.rerun({t["encoder.final_layer_norm"]: 0})
    assert cache.get_seq_length() == 3


def test_what_a_hook_object_has_saved():
    class Saver:
        def __init__(self):
            self.outputs, self.lock = [], threading.Lock()

        def save(self, module, args, out):
            self.outputs.append(out.detach())

    model, saver = mlp(), Saver()
    model[1].register_forward_hook(saver.save)
    t = trace(model, X)
    t.rerun({t["0"]: 0})
    swept = t.sweep([t["0"]], 0, lambda _: saver.outputs[-1].abs().sum())
    assert len(saver.outputs) == 1 and saver.outputs[0].any() and swept.values[0] == 0


def test_the_strides_the_hooks_and_the_gradient_of_an_input():
    def saliency(x, w):
        x.t_()
        w.register_hook(lambda grad: grad * 2)
        (x @ w).sum().backward()
        return w.grad * 1

    t = trace(saliency, (x := X.clone(), w := torch.ones(6, requires_grad=True)))
    grad = w.grad
    assert torch.equal(t.rerun({}).output, t.output)
    assert torch.equal(x, X.T) and w.grad is grad and torch.equal(grad, t.output)
    assert len(w._backward_hooks) == 1


def test_an_input_with_a_graph_that_the_code_writes_to_keeps_that_graph():
    source = X.clone().requires_grad_()
    t = trace(lambda h: h.mul_(2) + 1, h := source * 1)
    assert torch.equal(t.rerun({t.inputs[0]: torch.neg}).output, 1 - 2 * X)
    assert t.sweep([t.ops[-1]], torch.neg, torch.sum).values[0] == -t.output.sum()
    h.sum().backward()
    assert source.grad.eq(2).all()


def test_a_tensor_that_is_too_large_to_copy_ahead_and_a_write_that_no_recorder_sees(monkeypatch):
    class Enqueue(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            if x.sum() == 0:
                bank.data[:6] = 7
            return x + 1

    bank = nn.Parameter(torch.zeros(10_000, 4), requires_grad=False)
    t = trace(lambda x: Enqueue.apply(x.exp()), X)
    assert t.rerun({t.ops[0]: 0}).output.eq(1).all() and not bank.any()


def test_a_lazy_modules_first_call():
    t = trace(model := nn.LazyLinear(2), X)
    assert torch.equal(t.rerun({t.inputs[0]: torch.neg}).output, model(-X))
    assert type(model) is nn.Linear and not model._forward_pre_hooks


def loader():
    return iter(torch.utils.data.DataLoader(X, 2))


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: (n for n in range(9)), lambda: map(abs, range(9)), loader]
)
def test_an_iterator_cannot_be_rewound_and_is_not_used_up(make):
    items, twin, idle = make(), make(), make()
    t = trace(lambda x: x.sum() + next(items) if idle else x, X)
    assert_refused(t, "draws from .*nothing can rewind")
    next(twin)
    assert torch.equal(torch.as_tensor(next(items)), torch.as_tensor(next(twin)))
    assert trace(lambda x: x * 2 if idle else x, X).rerun({}).output.equal(X * 2)


def test_what_no_keeper_can_rewind_is_named_by_the_control_run(tmp_path):
    assert_refused(trace(lambda x: x * time.perf_counter(), X), r"mul \(`x \* time.* gets \d")
    cached = functools.cache(lambda: torch.ones(4))
    assert_refused(trace(lambda x: x + cached(), X), "runs add.* where the trace has ones")
    (file := tmp_path / "shift").write_bytes(bytes(4))
    t = trace(lambda x: x + torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8), X)
    file.write_bytes(b"1234")
    assert_refused(t, "At add.* holds other numbers|gives other numbers")


def test_a_setting_or_a_hook_that_has_changed_since():
    model, options = mlp(), {"scale": 2, "order": torch.arange(6)}
    t = trace(lambda x: model(x)[options["order"]] * options["scale"], X)
    options["scale"] = 3
    assert_refused(t, "gets 3, and in the trace it got 2")
    options.update(scale=2, order=torch.arange(6).flip(0))
    assert_refused(t, "returns other numbers")
    model[0].weight.data += 1  # Changed weights do not excuse it.
    assert_refused(t, r"order.* holds other numbers")
    options.pop("order")
    assert_refused(t, "raises KeyError")


@pytest.mark.parametrize("keep", ["auto", "stats"])
@pytest.mark.parametrize("width", [8, 8000])
def test_after_training_an_edit_is_compared_with_a_control_run(keep, width):
    model = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 2))
    t = trace(lambda x: model(x) * 2 if model(x).sum() > -1e9 else x, X, keep=keep)
    model[0].weight.data[3] += 1
    with pytest.warns(UserWarning, match="weights have changed since the trace: 0.weight"):
        edited = t.rerun({t["1"]: lambda h: h * 1})
    assert_bit_equal([edited.output, edited.control.output], [model(X) * 2] * 2)
    assert "rerun-differs" in [finding.kind for finding in edited.findings]
    edit = Addresses(t._session.conditions).edit(t._run.ops[1].outputs[0], lambda h: h * 1)
    outcome = _EditAnswers(rerun(t._session, [edit]), t._run, print).outcome
    assert not outcome.outputs.differs and "weights have changed" in outcome.notes[0]


@pytest.mark.parametrize("has_stats", [False, True])
def test_one_row_of_a_large_weight_counts_as_a_change(has_stats):
    layer = nn.Linear(4, 100_000)
    t = trace(layer, X)
    assert not has_stats or t.calls[0].parameters["weight"].stats
    layer.weight.data[7] = 0
    with pytest.warns(UserWarning, match="weights have changed since the trace: weight"):
        assert_bit_equal(t.rerun({t.ops[0]: lambda h: h}).output, layer(X))


def test_changed_weights_may_take_another_branch():
    model = mlp()
    t = trace(lambda x: h.exp() if (h := model(x)).sum() < 100 else h.neg().abs(), X)
    model[2].bias.data += 100
    with pytest.warns(UserWarning, match="weights have changed"):
        assert torch.equal(t.rerun({t["0"]: lambda h: h}).output, model(X).abs())


def test_an_edit_can_mend_a_run_that_raised():
    def checked(x):
        assert x.min().abs() < 1
        return x

    with pytest.raises(AssertionError):
        trace(checked, X)
    t = last()
    assert torch.equal(t.rerun({t.ops[0]: 0}).output, X)


def test_another_threads_work_and_the_log_are_not_rewound(caplog):
    class Prefetcher:
        def __init__(self):
            self.ready, self.thread = [], threading.Thread()

    def run(x):
        logging.getLogger("mine").warning("ran")
        worker = threading.Thread(target=lambda: prefetcher.ready.append(1))
        worker.start()
        worker.join()
        return x * 2

    prefetcher = Prefetcher()
    trace(run, X).rerun({})
    assert len(prefetcher.ready) == len(caplog.records) == 2


def test_another_head_is_no_change_of_a_weight():
    class Heads(nn.ModuleDict):
        def forward(self, x):
            return self[self.task](x)

    model = Heads({"a": mlp(), "b": mlp()})
    model.task = "a"
    t = trace(model, X)
    model.task = "b"
    assert_refused(t, "takes the parameter b.0.weight, and in the trace it took a.0.weight")


def test_a_trace_under_inference_mode_runs_again_under_it():
    model = mlp()
    with torch.inference_mode():
        cache = torch.zeros(6, 2)
        t = trace(lambda x: cache.add_(model(x)) * 2, X)
    assert_bit_equal(t.rerun({t.ops[0]: lambda h: h}).output, t.output)
    assert_bit_equal(cache, model(X).detach())
