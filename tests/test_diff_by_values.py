"""Two implementations, paired by their numbers. A correct port has no difference."""

import copy
import functools
import itertools

import ports
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracelab
from tracelab import trace

FAMILIES = {
    "gpt2": (ports.gpt2, ports.NanoGPT),
    "gpt2, eager": (lambda: ports.gpt2(attn_implementation="eager"), ports.NanoGPT),
    "llama": (ports.llama, ports.FusedLlama),
    "llama, eager": (lambda: ports.llama(attn_implementation="eager"), ports.FusedLlama),
    "resnet": (ports.resnet, ports.FoldedResNet),
}
# For each fault, words of its message. None where they depend on the kind of attention.
FAULTS = {
    ports.NanoGPT: {
        "key weights": "other weights: transformer.h.1.attn.c_attn.weight against layers.1.key",
        "transposed": "the same weights, transposed",
        "permuted": "the same weights in another order",
        "no bias": "only the first has a bias",
        "unbiased": "var is the first step whose numbers do not occur inside layer_norm",
        "eps": "eps is 1e-05 against 0.001",
        "norm": "eps is 1e-05 against 0.01",
        "heads": "another layout",
        "residual": "another operand",
        "exact gelu": "another function",
        "detach": "only in the first does a gradient reach",
        **dict.fromkeys(["scale", "mask", "softmax axis"]),
    },
    ports.FusedLlama: {
        "theta": "other numbers in an operand",
        "rms eps": "eps is 1e-06 against 0.001",
        "value weights": "other weights",
        "swapped": "another operand",
        "gelu": "the first runs silu, and the second gelu",
        **dict.fromkeys(["groups", "no mask"]),
    },
    ports.FoldedResNet: {
        "folded eps": "may have a norm folded",
        "kernel": "may have a norm folded",
        "leaky": "the first runs relu, and the second leaky_relu",
        "early relu": "another function",
    },
}


@functools.cache
def original(family):
    torch.manual_seed(0)
    model = FAMILIES[family][0]()
    x = torch.randn(2, 3, 32, 32) if family == "resnet" else torch.randint(97, (2, 7))
    return model, x, trace(model, x)


def by_values(a, b, **options):
    return a.diff(b, match="values", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_correct_port(family, tmp_path):
    model, x, a = original(family)
    b = trace(FAMILIES[family][1](model), x)
    torch.testing.assert_close(b.output, a.output.logits)
    for diff in (by_values(a, b), by_values(tracelab.load(b.save(tmp_path / "b")), a)):
        assert diff.first is None and diff.changes == [], str(diff)
        assert str(diff).startswith("The outputs agree") and "and their gradients" in str(diff)
    assert 'match="values"' in str(a.diff(b))


@pytest.mark.parametrize(
    ("family", "fault"), [(name, f) for name, (_, port) in FAMILIES.items() for f in FAULTS[port]]
)
def test_a_planted_fault_is_placed_at_its_line(family, fault):
    model, x, a = original(family)
    port = FAMILIES[family][1]
    b = trace(port(model, fault), x)
    diff = by_values(a, b)
    for theirs, ours in (diff.first, reversed(by_values(b, a).first)):
        assert ours.source.line in ports.fair_lines(fault), str(diff)
        assert ours.module.startswith("layers.1") and ".1" in theirs.module
    assert (FAULTS[port][fault] or "") in diff.first.message


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_fused_against_eager_attention(family):
    assert by_values(original(family)[2], original(f"{family}, eager")[2]).first is None


def last_token(x):
    return x[0, -1]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("position", [6, 0])
def test_a_cache_against_none(family, position):
    model, x, whole = original(family)

    def cached():
        cache = model(x[:, :-1], use_cache=True).past_key_values
        places = torch.full((2, 1), position)
        return model(x[:, -1:], past_key_values=cache, position_ids=places).logits

    diff = by_values(whole, b := trace(cached), select=last_token)
    if position == 6:
        assert diff.first is None and "select=" in str(by_values(whole, b))
    else:
        assert diff.first[1].index > len(b.ops) / 2 and "in an operand" in diff.first.message
        assert ("rotary_emb" if family == "llama" else "wpe") in diff.first.message


@pytest.mark.parametrize("is_masked", [True, False])
def test_one_sample_against_a_padded_batch(is_masked):
    attention, x = nn.Linear(8, 24), torch.randn(3, 9, 8)

    def attend(x, mask=None):
        return F.scaled_dot_product_attention(*attention(x)[:, None].chunk(3, -1), mask)[
            :, 0
        ].tanh()

    batch = trace(attend, (x, (torch.arange(9) < 5)[None] if is_masked else None))
    select = lambda x: x[0, :5], lambda x: x[2, :5]
    first = by_values(trace(attend, x[2:, :5]), batch, select=select).first
    assert first is None if is_masked else "the second has no mask" in first.message


@pytest.mark.parametrize("is_wrong", [False, True])
def test_a_fused_recurrence_against_a_loop(is_wrong):
    rnn, x = nn.RNN(5, 6, bias=False), torch.randn(7, 3, 5)

    def by_hand(x):
        states = [torch.zeros(3, 6)]
        for step, row in enumerate(x):
            mixed = row @ rnn.weight_ih_l0.T + states[-1] @ rnn.weight_hh_l0.T
            states.append(mixed.sin() if is_wrong and step == 4 else mixed.tanh())
        return torch.stack(states[1:])

    b = trace(by_hand, x)
    first = by_values(trace(lambda x: rnn(x)[0], x), b).first
    steps = [op.index for op in b.ops if op.name in ("tanh", "sin")]
    assert steps[3] < first[1].index <= steps[4] if is_wrong else first is None


def test_a_scale_before_a_product_against_one_after_it():
    q, k = torch.randn(2, 6, 4)
    a = trace(lambda q, k: ((q * 0.5) @ k.T).softmax(-1), (q, k))
    right, wrong = (trace(lambda q, k, by: (q @ k.T / by).softmax(-1), (q, k, by)) for by in (2, 4))
    assert by_values(a, right).first is None
    assert [op.name for op in by_values(a, wrong).first] == ["mul", "div"]


def test_a_fault_that_a_large_sum_hides():
    x = torch.randn(64, 8)
    a, b = (trace(lambda x, f: 1e4 * x + f(x), (x, f)) for f in (F.gelu, F.silu))
    diff = by_values(a, b, rtol=1e-4)
    assert str(diff).startswith("The outputs agree") and diff.first[1].name == "silu"


def test_an_output_in_another_order():
    x = torch.randn(4, 6)
    a = trace(lambda x: x.exp().view(2, 2, 6), x)
    assert by_values(a, trace(lambda x: x.T.exp(), x)).first is None
    first = by_values(a, trace(lambda x: x.exp().T.reshape(2, 2, 6), x)).first
    assert (first.reason, first[1].name) == ("layout", "reshape")


def test_an_epsilon_that_a_later_norm_hides():
    def run(x, eps):
        return F.layer_norm(F.layer_norm(x, [64], eps=eps), [64], eps=1e-12)

    x = torch.randn(4, 64) / 30
    diff = by_values(trace(run, (x, 1e-5)), trace(run, (x, 1e-12)))
    assert str(diff).startswith("The outputs agree") and "eps is 1e-05" in diff.first.message


def test_a_state_that_is_detached_in_a_loop():
    rnn, x = nn.RNN(5, 6, bias=False), torch.randn(7, 3, 5)

    def by_hand(x):
        states = [torch.zeros(3, 6)]
        for row in x:
            states.append(
                (row @ rnn.weight_ih_l0.T + states[-1].detach() @ rnn.weight_hh_l0.T).tanh()
            )
        return torch.stack(states[1:])

    first = by_values(trace(lambda x: rnn(x)[0], x), trace(by_hand, x)).first
    assert (first.reason, first[1].name) == ("gradient", "detach")


def test_grouped_heads_that_are_repeated_in_another_order():
    q, k, attend = torch.randn(1, 4, 5, 8), torch.randn(1, 2, 5, 8), F.scaled_dot_product_attention
    a = trace(attend, (q, k, k), {"enable_gqa": True, "scale": 8**-0.5})
    b = trace(lambda q, k: attend(q, *[k.repeat(1, 2, 1, 1)] * 2), (q, k))
    assert "not by repeat_interleave" in by_values(a, b).first.message


def test_a_wrong_backward_rule():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    first, second, x = nn.Linear(4, 4), nn.Linear(4, 4), torch.randn(5, 4)
    a, b = (trace(lambda x, f: second(f(first(x))), (x, f)) for f in (torch.square, Square.apply))
    change = by_values(a, b).first
    assert (change.reason, change[0].name, change[1].name) == ("gradient", "square", "Square")


@pytest.mark.parametrize("match", ["structure", "values"])
def test_ops_are_ranked_by_the_error_that_they_add(match):
    def normalise(x, layer):
        h = layer(x).tanh() + 20
        variance = h.square().mean(-1, keepdim=True) - h.mean(-1, keepdim=True).square()
        return (variance.abs() + 1).rsqrt() * x

    x, layer = torch.randn(32, 8), nn.Linear(8, 64)
    half = trace(normalise, (x.bfloat16(), copy.deepcopy(layer).bfloat16()))
    diff = trace(normalise, (x, layer)).diff(half, match=match)
    assert (diff.ranking[0].reason, diff.ranking[0][0].name) == ("precision", "sub")
    assert "first: sub" in str(diff)


@pytest.mark.parametrize("family", ["gpt2", "llama", "resnet"])
def test_half_precision_alone_is_no_difference(family):
    model, x, a = original(family)
    port = FAMILIES[family][1]
    with torch.autocast("cpu", torch.float16):
        halved = trace(model, x)
    assert by_values(a, halved).first is None
    assert by_values(trace(port(model), x), halved).first is None


@pytest.mark.parametrize("seed", range(12))
def test_random_networks_with_other_layouts(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(3, 40, (9,)).tolist()
    layers = [nn.Linear(*pair) for pair in itertools.pairwise(sizes)]
    functions = [(torch.tanh, F.softplus, F.gelu)[n] for n in torch.randint(3, (8,))]

    def rows(x):
        for layer, function in zip(layers, functions):
            x = F.layer_norm(function(layer(x)), [layer.out_features])
        return x

    def columns(x, faulty):
        x = x.T
        for number, (layer, function) in enumerate(zip(layers, functions)):
            x = function(layer.weight @ x + layer.bias[:, None] * (1.01 if number == faulty else 1))
            x = (x - x.mean(0)) / (x.var(0, unbiased=False) + 1e-5).sqrt()
        return x.T

    a = trace(rows, x := torch.randn(11, sizes[0]))
    assert by_values(a, trace(columns, (x, None))).first is None
    first = by_values(a, trace(columns, (x, seed % 8))).first
    assert (first[0].module, first[1].name) == (a.calls[seed % 8].path, "add")


def test_bad_arguments():
    a = trace(torch.exp, x := torch.randn(3))
    with pytest.raises(ValueError, match='"structure" or "values"'):
        a.diff(a, match="names")
    with pytest.raises(ValueError, match="select works with"):
        a.diff(a, select=last_token)
    with pytest.raises(TypeError, match="select must be a function"):
        by_values(a, a, select=0)
    with pytest.raises(ValueError, match=r"select does not fit.*\(3,\): too many indices"):
        by_values(a, a, select=last_token)
    with pytest.raises(ValueError, match="needs tensors"):
        by_values(a, trace(torch.exp, x, keep="stats"))


def test_a_causal_mask_over_a_cache_is_blamed_although_its_result_occurs_in_the_other_run():
    x, head = torch.randn(2, 5, 8), nn.Linear(16, 4)

    def attend(q):
        heads = F.scaled_dot_product_attention(q, x, x * 2, is_causal=True)
        return head(heads.transpose(0, 1).flatten(1))

    whole, cached = tracelab.trace(attend, x.clone()), tracelab.trace(attend, x[:, -1:].clone())
    first = whole.diff(cached, match="values", select=lambda rows: rows[-1]).first
    assert [op.name for op in first] == ["scaled_dot_product_attention"] * 2
    assert "the second has fewer queries than keys" in first.message


def test_a_port_may_use_another_container():
    model, x, _ = original("gpt2")
    port, a = ports.NanoGPT(model), trace(model, x, {"labels": x})

    def with_loss(x):
        logits = port(x)
        return logits, F.cross_entropy(logits[:, :-1].flatten(0, 1), x[:, 1:].flatten())

    assert by_values(a, trace(with_loss, x)).first is None
    for diff in (by_values(a, trace(port, x)), by_values(trace(lambda x: (port(x), None), x), a)):
        assert diff.first is None and str(diff).startswith("What was compared of the outputs")
        assert 'Not compared: output["loss"]' in str(diff)


def test_zeros_that_both_runs_compute_are_not_blamed():
    x, down, up = torch.randn(5, 4), torch.zeros(4, 4), torch.randn(4, 4)
    a = trace(lambda x: (F.linear(x, down) + F.linear(x, up)).tanh(), x)
    b = trace(lambda x: (x @ down.T + x @ up.T).sigmoid(), x)
    assert [op.name for op in by_values(a, b).first] == ["tanh", "sigmoid"]
