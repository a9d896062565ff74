"""The weights that an attention module offers, and edits of them, against PyTorch's own."""

import sys
from unittest.mock import patch

import pytest
import torch
import transformers as hf
from asking import Asker
from torch import nn
from torch.nn import functional as F

import tracelab
from tracelab.storage.schema import protocol

B, H, T, C = 2, 4, 3, 8
PADDING = torch.tensor([[False] * T, [False] * (T - 1) + [True]])
close = torch.testing.assert_close


def subject_of(attention):
    return protocol.SubjectRow(attention.value, None, attention.ops)


def without_head_1(weights):
    return weights * (torch.arange(H) != 1)[:, None, None]


class Wrapped(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, x):
        return self.call(self.inner, x)


def multi_head(**options):
    def call(inner, x):
        return inner(x, x, x, key_padding_mask=PADDING, **options)[0]

    return Wrapped(nn.MultiheadAttention(C, H, 0.3, batch_first=True), call)


def encoder(**options):
    layer = nn.TransformerEncoderLayer(C, H, 4, 0.3, batch_first=True, **options)
    return Wrapped(layer, lambda inner, x: inner(x, src_key_padding_mask=PADDING))


def llama(implementation):
    config = hf.LlamaConfig(
        **{"vocab_size": 3, "hidden_size": C, "intermediate_size": 4, "num_hidden_layers": 1},
        **{"num_attention_heads": H, "num_key_value_heads": 2, "initializer_range": 1.0},
        attn_implementation=implementation,
    )
    return Wrapped(hf.LlamaModel(config), lambda inner, x: inner(inputs_embeds=x)[0])


def by_hand(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    k, v = (each.repeat_interleave(H // each.size(1), 1) for each in (k, v))
    scores = q @ k.mT * (scale or q.size(-1) ** -0.5) + (0 if attn_mask is None else attn_mask)
    if is_causal:
        scores = scores.masked_fill(torch.ones(T, T).triu(1).bool(), -torch.inf)
    return F.dropout(F.softmax(scores, -1), dropout_p) @ v


def oracle(model, x):
    """The weights, and the output without head 1, from an untraced run that has a softmax."""
    seen, softmax = [], F.softmax

    def ablated(*args, **kwargs):
        seen.append(weights := softmax(*args, **kwargs))
        return without_head_1(weights.view(B, H, T, T)).view_as(weights)

    torch.manual_seed(0)
    with (
        patch.object(F, "softmax", ablated),
        patch.object(F, "scaled_dot_product_attention", by_hand),
    ):
        output = model(x)
    return seen[0].view(B, H, T, T), output


@pytest.mark.parametrize(
    ("model", "mode", "op"),
    [
        (multi_head, "train", "softmax"),
        (lambda: multi_head(need_weights=False), "train", "scaled_dot_product_attention"),
        (multi_head, "inference", "_native_multi_head_attention"),
        (encoder, "inference", "_transformer_encoder_layer_fwd"),
        (
            lambda: encoder(norm_first=True, activation="gelu"),
            "inference",
            "_transformer_encoder_layer_fwd",
        ),
        (lambda: llama("eager"), "eval", "softmax"),
        (lambda: llama("sdpa"), "eval", "scaled_dot_product_attention"),
    ],
)
def test_weights_their_expression_and_an_edit_of_one_head(model, mode, op, monkeypatch):
    model, x = model().train(mode == "train"), torch.randn(B, T, C)
    weights, ablated = oracle(model, x)
    with torch.set_grad_enabled(mode != "inference"):
        other = tracelab.trace(model, x + 1)
        torch.manual_seed(0)
        t = tracelab.trace(model, x)
    names = {"t": t, "other": other, "torch": torch}
    for name in ("t", "other"):
        monkeypatch.setattr(sys.modules["__main__"], name, names[name], raising=False)
    ask = Asker(t)
    (attention,) = ask.attentions_of("inner")
    subject = subject_of(attention)
    assert [t.ops[index].name for index in attention.ops] == [op]
    assert ask.document.dimensions[attention.axes[1]].role == "heads"
    close(ask.tensor(subject, attention.shape), weights)
    close(eval(ask(protocol.ExpressionRequest(subject)).row.text, names), weights)

    assert len(ask(protocol.OffersRequest(subject)).row.kinds) == 5
    for kind in ("zero", "patch"):
        edit = protocol.EditRow(subject, kind, 1, id(other._run), [0, 1, 0, 0], [B, 1, T, T])
        exec(ask(protocol.EditCodeRequest(edit)).row.text, names)
        assert torch.equal(shown := ask.edited_output(edit), names["edited"].output)
        assert torch.allclose(shown, ablated, atol=1e-5) == (kind == "zero")
    assert torch.equal(ask.edited_output(protocol.EditRow(subject, "scale", 1)), t.output)


def test_gradients_pass_through_edited_fused_weights_and_a_later_edit_keeps_the_first():
    qkv = [torch.randn(B, H, T, C, requires_grad=True) for _ in range(3)]
    t = tracelab.trace(lambda *qkv: F.scaled_dot_product_attention(*qkv).square().sum(), qkv)
    once = t.rerun({t.ops[0].attention: without_head_1})
    twice = once.rerun({once.ops[0].attention: lambda weights: 2 * weights})
    q, k, v = qkv
    expected = (2 * without_head_1((q @ k.mT / C**0.5).softmax(-1)) @ v).square().sum()
    close(twice.output, expected)
    close([value.grad.tensor for value in twice.inputs], torch.autograd.grad(expected, qkv))
    with pytest.raises(ValueError, match="no attention weights"):
        t.rerun({t.ops[1].attention: 0})


def test_a_batch_of_one_has_its_labels():
    x = torch.randn(1, T, C)
    model = nn.MultiheadAttention(C, H, batch_first=True)
    ask = Asker(tracelab.trace(model, (x, x, x), labels=list("abc")))
    (attention,) = ask.attentions_of("")
    assert [ask.document.dimensions[key].first_label for key in attention.axes] == [None, 0, 0]


def head(x):
    return (x @ x.mT).softmax(-1) @ x


def heads_last(_, x):
    q = x.view(B, T, H, -1)
    e = torch.einsum("bihd,bjhd->bijh", q, q).exp()
    return torch.einsum("bijh,bjhd->bihd", e / e.sum(2, keepdim=True), q)


def steps(_, x):
    first = head(x)
    return torch.cat([first, head(first)], -1)


def experts(gate, x):
    return (gate(x).softmax(-1)[..., None] * torch.stack([x] * C, -2)).sum(-2)


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (heads_last, [[B, T, T, H]]),
        (lambda _, x: (x @ x.mT).softmax(-2) @ x, [[B, T, T]]),
        (lambda score, x: (score(x).tanh().sum(-1, True).softmax(1) * x).sum(1), [[B, T, 1]]),
        (steps, [[B, T, T]] * 2),
        (experts, []),
        (lambda layer, x: layer(x).softmax(-1), []),
    ],
)
def test_attention_is_found_by_what_it_does(call, shapes):
    t = tracelab.trace(Wrapped(nn.Linear(C, C), call), torch.randn(B, T, C))
    assert [each.shape for each in Asker(t).attentions_of("")] == shapes


def test_heads_that_are_computed_one_by_one_show_together(monkeypatch):
    model = Wrapped(None, lambda _, x: torch.cat([head(x * n) for n in range(H)], -1))
    t = tracelab.trace(model, x := torch.randn(B, T, C))
    monkeypatch.setattr(sys.modules["__main__"], "t", t, raising=False)
    ask = Asker(t)
    (attention,) = ask.attentions_of("")
    expected = torch.stack([(n * n * x @ x.mT).softmax(-1) for n in range(H)], 1)
    close(ask.tensor(subject_of(attention), attention.shape), expected)
    close(eval(ask(protocol.ExpressionRequest(subject_of(attention))).row.text), expected)
