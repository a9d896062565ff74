"""A rerun gives what a forward hook with the same edit gives, and leaves no mark."""

import copy
import random
from xml.etree import ElementTree

import numpy as np
import ports
import pytest
import torch
from oracle import assert_bit_equal
from torch import nn
from torch.nn import functional as F
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

import tracelab
from tracelab import trace
from tracelab.rerun.what_if import attribute

pytestmark = pytest.mark.filterwarnings("error:The weights have changed")
X = torch.linspace(-2, 2, 24).view(6, 4)


def build():
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 2))


def state_of(model):
    grads = [parameter.grad for parameter in model.parameters()]
    return copy.deepcopy(
        [model.state_dict(), grads, torch.get_rng_state(), random.random.__self__.getstate()]
    )


def zero_a_column(x):
    x[:, 1] = 0


EDITS = {
    "a function": (lambda x: x * 2 + 1, lambda x: x * 2 + 1),
    "one in place": (zero_a_column, lambda x: x.index_fill(1, torch.tensor([1]), 0)),
    "zeros": (torch.zeros_like, lambda x: x * 0),
    "a number": (0.5, lambda x: x * 0 + 0.5),
    "a tensor": (X.repeat(1, 2), lambda x: x * 0 + X.repeat(1, 2)),
}


@pytest.mark.parametrize("layer", range(6))
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_equals_a_forward_hook(name, layer):
    (edit, in_hook), twin = EDITS[name], build()
    twin[layer].register_forward_hook(lambda module, args, output: in_hook(output))
    (expected := twin(X).square().sum()).backward()

    model = build()
    t = trace(lambda x: model(x).square().sum(), X)
    torch.rand(3)
    before = state_of(model)
    edited = t.rerun({t[str(layer)].outputs[0]: edit})
    swept = t.sweep([t[str(layer)].outputs[0]], edit, metric=float)
    assert_bit_equal(state_of(model), before)
    assert torch.equal(edited.output, expected) and swept.values.tolist() == [expected.item()]
    for path in ("0", "6"):
        found = edited[path].parameters["weight"].grad.tensor
        torch.testing.assert_close(found, twin[int(path)].weight.grad)
    assert tracelab.last() is t and not [f for f in edited.findings if f.kind == "internal"]


def test_with_no_edit_it_is_bit_equal_whatever_has_happened_since():
    model, x = build(), X.clone()

    def run(x):
        x += random.random() + np.random.rand()
        model(x).sum().backward()
        return x, model(x)

    with torch.autocast("cpu"):
        t = trace(run, x)
    expected = [each.detach().clone() for each in t.output]
    model.eval()
    x.zero_()
    before = state_of(model)
    again = t.rerun({})
    assert_bit_equal(again.output, tuple(expected))
    assert_bit_equal(state_of(model), before)
    assert t.diff(again).first is None and not model.training and not x.any()


def test_an_input_a_parameter_and_an_unnamed_expression(tmp_path):
    weight = nn.Parameter(torch.randn(4, 4))

    def run(x, weight=weight):
        first, second = (x @ weight).tanh().chunk(2, 1)
        return first * second + x[:, :2] @ weight[:2, :2]

    t = trace(run, X)
    product, chunk = t.ops[0], t.ops[2]
    assert torch.equal(t.rerun({t.inputs[0]: torch.neg}).output, run(-X))
    assert torch.equal(t.rerun({product.inputs[1]: torch.exp}).output, run(X, weight.exp()))
    expected = run(X) - (X @ weight).tanh()[:, :2] * (X @ weight).tanh()[:, 2:]
    for target in (product, chunk.outputs[1]):
        torch.testing.assert_close((edited := t.rerun({target: 0})).output, expected)
    loaded = tracelab.load(edited.save(tmp_path / "edited"))
    assert (loaded.ops[3].name, loaded.ops[3].source.text) == ("edit", chunk.source.text)
    targets = [t.inputs[0], product.inputs[1], product, chunk.outputs[1]]
    by_reruns = [t.rerun({each: torch.sin}).output.sum() for each in targets]
    assert torch.equal(t.sweep(targets, torch.sin, torch.sum).values, torch.stack(by_reruns))


def test_writes_whose_result_the_code_does_not_use():
    def run(x):
        h = x * 2
        h.add_(1)
        h[0].mul_(3)
        return h

    t = trace(run, X)
    whole, row = (op.outputs[0] for op in t.ops if op.name in ("add_", "mul_"))
    assert t.rerun({whole: 1}).output.tolist() == [[3] * 4] + [[1] * 4] * 5
    assert torch.equal(t.rerun({row: 0}).output, run(X).index_fill(0, torch.tensor(0), 0))


def test_a_view_that_the_code_writes_through_stays_a_view():
    def run(x):
        h = x * 2
        h[:, :2][0].add_(1)
        return h

    t = trace(run, X)
    assert torch.equal(t.rerun({t.ops[1]: lambda view: view}).output, t.output)
    expected = run(X.index_fill(1, torch.arange(2), 0))
    assert torch.equal(t.rerun({t.ops[1]: 0}).output, expected)
    assert t.sweep([t.ops[1]], 0, torch.sum).values[0] == expected.sum()


def test_a_module_that_passes_its_input_on_is_edited_for_its_own_users():
    model = nn.ModuleDict({"layer": nn.Linear(4, 4), "skip": nn.Identity()})

    def run(x):
        h = model.skip(x).exp()
        return model.layer(h) + model.skip(h)

    t = trace(run, X)
    second, expected = t.calls[-1], model.layer(X.exp())
    edited = t.rerun({second: 0})
    assert torch.equal(edited.output, expected)
    assert [op.name for op in edited.ops] == ["exp", "linear", "edit", "add"]
    assert not edited.calls[-1].outputs[0].tensor.any()
    assert t.sweep([second], 0, torch.sum).values[0] == expected.sum()


@pytest.mark.parametrize("by_hand", [False, True])
def test_an_edit_that_leads_to_an_update_is_refused_and_leaves_no_mark(by_hand):
    model = build()
    optimizer = torch.optim.Adam(model.parameters())
    model(X).sum().backward()

    def run(x):
        if (loss := model(x).sum()) > 500:
            loss.backward()
            model[0].weight.data.sub_(1) if by_hand else optimizer.step()
        return loss

    t, before = trace(run, X), state_of(model)
    with pytest.raises(RuntimeError, match=r"branch.*updates the weights"):
        t.rerun({t["6"]: 100})
    with pytest.raises(RuntimeError, match=r"branch.*updates the weights"):
        t.sweep([t["6"]], 100, float)
    assert_bit_equal(state_of(model), before)
    assert not optimizer.state


def test_flags_and_the_gradient_of_an_edit_s_own_tensor_stay_as_they_were():
    model, gain = build(), torch.ones((), requires_grad=True)
    t = trace(lambda x: (model(x).sum().backward(), model.requires_grad_(False)), X)
    model.requires_grad_(True)
    t.rerun({t["0"]: lambda h: h * gain})
    t.sweep([t["0"]], lambda h: h * gain, lambda _: 0)
    assert gain.grad is None and model[0].weight.requires_grad


def test_state_that_the_code_makes_or_rebinds():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("mean", torch.zeros(4))
            self.count = 0

        def forward(self, x):
            self.count += 1
            self.mean = self.mean + x.mean(0)
            return nn.Linear(4, 2)(x - self.mean / self.count)

    t = trace(model := Centre(), X)
    assert torch.equal(t.rerun({}).output, t.output)
    assert model.count == 1 and torch.equal(model.mean, X.mean(0))


def test_the_baseline_has_the_weights_as_they_are_now():
    t = trace(model := build().eval(), X)
    model[6].bias.data += 1
    with pytest.warns(UserWarning, match="weights have changed since the trace: 6.bias"):
        swept = t.sweep([t["0"]], lambda h: h, torch.sum)
    assert swept.baseline == swept.values[0] == model(X).sum()


def test_the_error_of_an_edit_gets_past_an_operator():
    t = trace(lambda x: x @ x.T, X)
    with pytest.raises(TypeError, match="gave a str"):
        t.rerun({t.ops[-1]: str})
    with pytest.raises(TypeError, match="gave a str"):
        t.sweep([t.ops[-1]], str, torch.sum)


def test_branches_follow_the_new_values():
    def run(x):
        h = x.exp()
        return h.log() if h.sum() > 0 else h.abs()

    t = trace(run, X)
    assert torch.equal(t.rerun({t.ops[0]: torch.neg}).output, X.exp())
    with pytest.raises(RuntimeError, match=r"edit of log.*never reached"):
        t.rerun({t.ops[0]: torch.neg, t.ops[-1]: 0})


def test_a_rerun_of_a_rerun_keeps_the_earlier_edits():
    t = trace(lambda x: x.sin().cos(), X)
    first = t.rerun({t.ops[0]: torch.neg})
    assert torch.equal(first.rerun({}).output, first.output)
    assert torch.equal(first.rerun({first.ops[1]: torch.exp}).output, (-X.sin()).exp().cos())
    assert first.sweep([first.ops[2]], torch.neg, torch.sum).values[0] == -first.output.sum()


def test_patching_by_layer_and_position():
    model, (clean, spoiled) = ports.gpt2(), torch.randint(97, (2, 1, 5))
    labels = ["<b>", "a&b", "\n", "\x00", "é"]
    source, t = trace(model, clean), trace(model, spoiled, labels=labels)
    blocks = [call.outputs[0] for call in t.find("transformer.h.?")]

    def metric(output):
        return output.logits[0, -1, 7]

    expected = torch.empty(3, 5)
    for layer, position in np.ndindex(3, 5):
        patch = source[f"transformer.h.{layer}"].outputs[0].tensor[:, position]
        hook = model.transformer.h[layer].register_forward_hook(
            lambda m, a, out, at=position, patch=patch: out.select_scatter(patch, 1, at)
        )
        expected[layer, position] = metric(model(spoiled)).detach()
        hook.remove()
    swept = t.sweep(blocks, source, metric, dim=1)
    assert torch.equal(swept.values, expected) and swept.baseline == metric(t.output)
    picture = ElementTree.fromstring(swept._plot.svg())
    assert {"<b>", "a&b", "transformer.h.2"} <= set(picture.itertext())
    patched = t.rerun({blocks[1]: source["transformer.h.1"].outputs[0]})
    assert torch.equal(patched.output.logits, source.output.logits)


def test_a_sweep_records_nothing_and_keeps_what_is_done(monkeypatch):
    attention = nn.MultiheadAttention(4, 2)
    t, calls = trace(lambda x: attention(x, x, x)[0].tanh(), X), []
    targets = [op for op in t.ops if op.name in ("softmax", "tanh", "linear")]
    expected = [t.rerun({op: 0.25}).output.sum().item() for op in targets[:2]]
    monkeypatch.delattr(tracelab.rerun.sweep, "recorded")

    def metric(output):
        if len(calls) == 3:
            raise KeyboardInterrupt
        calls.append(output)
        return output.sum()

    with pytest.warns(UserWarning, match="interrupted after 2 of 6"):
        swept = t.sweep(targets, 0.25, metric)
    assert swept.values[:2].tolist() == expected and swept.values[2:].isnan().all()
    assert not swept.is_complete and not torch._C._len_torch_function_stack()


SEEN, COUNT = [], 0


def test_variables_keep_what_they_held():
    def run(x):
        global COUNT
        COUNT += 1
        SEEN.append(x)
        return x * 2

    t = trace(run, X)
    t.rerun({t.ops[0]: 0})
    assert (COUNT, len(SEEN)) == (1, 1)


def test_an_edit_in_a_checkpoint_gives_no_wrong_gradients():
    layer = nn.Linear(4, 4)
    t = trace(lambda x: checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=False), X)
    edited = t.rerun({next(op for op in t.ops if op.name == "linear"): 0.5})
    assert torch.equal(edited.output, torch.full((6, 4), 0.5).tanh())
    assert edited.gradients is None and "checkpointed block" in edited.findings[0].message


def test_gradient_times_activation():
    model = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2))
    with torch.no_grad():
        t = trace(model, X)
    hidden = model[1](before := model[0](X))
    grads = torch.autograd.grad(model[2](hidden)[4, 1], [before, hidden])
    scores = attribute(t._session, t._run.outputs[0], [4, 1])
    expected = [(g * x).sum().item() for g, x in zip(grads, (before, hidden))]
    found = [scores[op.outputs[0].index] for op in t._run.ops]
    assert found == pytest.approx([*expected, t.output[4, 1].item()], rel=1e-5)


def test_clear_errors(tmp_path):
    t, other = trace(model := build(), X), trace(torch.neg, torch.arange(3))
    value = t["0"].outputs[0]
    for error, text, edits in [
        (ValueError, r"linear in module 0.*shape \(1, 8\).*has \(6, 8\)", {value: lambda x: x[:1]}),
        (ValueError, "of another trace", {other.inputs[0]: 0}),
        (ValueError, "gradient cannot be edited", {value.grad: 0}),
        (TypeError, "must be a Value", {"0": 0}),
        (TypeError, "must be a function, a number", {value: "zero"}),
        (TypeError, "gave a list", {value: torch.Tensor.tolist}),
        (TypeError, "needs a dict", [value]),
    ]:
        with pytest.raises(error, match=text):
            t.rerun(edits)
    with pytest.raises(TypeError, match="float32, which its int64 cannot hold"):
        other.rerun({other.inputs[0]: 0.5})
    with pytest.raises(TypeError, match=r"one number.*\(6, 2\)"):
        t.sweep([value], 0, torch.neg)
    with pytest.raises(ValueError, match="has no dim 2"):
        t.sweep([value], 0, torch.sum, dim=2)
    with pytest.raises(RuntimeError, match="loaded trace"):
        tracelab.load(t.save(tmp_path / "run")).rerun({})
    with tracelab.record() as block:
        model(X)
    with pytest.raises(RuntimeError, match="block cannot run again"):
        block.rerun({})
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for update in (optimizer.step, lambda: model[0].bias.data.zero_()):
        with pytest.raises(RuntimeError, match="it updates the weights"):
            trace(lambda update: (model(X).sum().backward(), update()), [update]).rerun({})


@pytest.mark.parametrize("family", [ports.gpt2, ports.llama])
@pytest.mark.parametrize("is_padded", [False, True])
def test_derived_attention_equals_eager_attention(family, is_padded):
    ids, mask = torch.randint(97, (2, 6)), torch.ones(2, 6).long()
    mask[1, 4:] = int(not is_padded)
    t = trace(model := family(), ids, {"attention_mask": mask})
    model.set_attn_implementation("eager")
    expected = model(ids, attention_mask=mask, output_attentions=True).attentions
    found = [op.attention() for op in t.ops if op.name == "scaled_dot_product_attention"]
    torch.testing.assert_close(found, list(expected))
    with pytest.raises(ValueError, match="no fused attention"):
        t.ops[0].attention()


def test_attention_with_a_scale_grouped_heads_and_a_blind_query():
    q, k, mask = torch.randn(2, 4, 5, 3), torch.randn(2, 2, 7, 3), torch.rand(5, 7) > 0.3
    mask[2] = False
    identity = torch.eye(7).expand(2, 2, 7, 7)
    t = trace(
        F.scaled_dot_product_attention, (q, k, identity, mask), {"scale": 2.0, "enable_gqa": True}
    )
    torch.testing.assert_close(t.ops[0].attention(), t.output)


@pytest.mark.parametrize("make_mask", [causal_lower_right, causal_upper_left])
def test_attention_with_a_mask_that_holds_no_data(make_mask):
    q, k, identity = torch.randn(1, 1, 2, 8), torch.randn(1, 1, 4, 8), torch.eye(4)[None, None]
    t = trace(F.scaled_dot_product_attention, (q, k, identity, make_mask(2, 4)))
    with pytest.raises(ValueError, match="do not give this op's result"):
        t.ops[-1].attention()


@pytest.mark.parametrize("norm_first", [False, True])
def test_attention_inside_a_fused_layer(norm_first):
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 8), torch.arange(5) >= torch.tensor([[5], [3]])
    h = layer.norm1(x) if norm_first else x
    expected = layer.self_attn(h, h, h, padding, average_attn_weights=False)[1]
    with torch.no_grad():
        whole = trace(layer, x, {"src_key_padding_mask": padding})
        part = trace(layer.self_attn, (h, h, h, padding))
    for t in (whole, part):
        torch.testing.assert_close(t.ops[-1].attention(), expected)


def test_labels_are_checked_and_saved(tmp_path):
    t = trace(torch.neg, X, labels=[["a", "\ud83d", 3]])
    assert tracelab.load(t.save(tmp_path / "run"))._run.labels == ("a", "?", "3")
    with pytest.raises(TypeError, match="a string for each position"):
        trace(torch.neg, X, labels="the cat")


class Constrained(nn.Module):
    """Its forward pass writes to its weight, and then uses that."""

    def __init__(self, constrain):
        super().__init__()
        torch.manual_seed(0)
        self.constrain, self.mask = constrain, torch.rand(6, 4) > 0.5
        self.table = nn.Embedding(6, 4, max_norm=None if constrain else 0.5)
        self.act = nn.Tanh()

    def forward(self, ids):
        if self.constrain:
            self.constrain(self.table.weight, self.mask)
        return self.act(self.table(ids)).sum(1)


def mask_in_place(weight, mask):
    weight.data *= mask


CONSTRAINTS = {
    "max_norm": None,
    "a mask": mask_in_place,
    "a mask into new memory": lambda weight, mask: setattr(weight, "data", weight.data * mask),
    "a decay": lambda weight, _: weight.data.mul_(0.9),
}


@pytest.mark.parametrize("name", CONSTRAINTS)
def test_a_forward_pass_that_writes_to_its_weights(name):
    model, twin, ids = (*(Constrained(CONSTRAINTS[name]) for _ in range(2)), torch.arange(4))
    twin.act.register_forward_hook(lambda module, args, output: output.exp())
    t, expected = trace(model, ids), twin(ids)
    before = state_of(model)
    assert torch.equal(t.rerun({t["act"]: torch.exp}).output, expected)
    assert t.sweep([t["act"]], torch.exp, torch.sum).values[0] == expected.sum()
    assert_bit_equal(state_of(model), before)

    for each in (model, twin):
        each.table.weight.data += 1
    with pytest.warns(UserWarning, match="weights have changed since the trace: table.weight"):
        assert torch.equal(t.rerun({t["act"]: torch.exp}).output, twin(ids))


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return doubled(x)

    @staticmethod
    def backward(ctx, grad):
        return grad * 2


def doubled(x):
    return x * 2


class Doubling(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return doubled(self.inner.forward(x).sin() if self.inner else x)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: doubled(Twice.apply(x).sin()),
        lambda x: torch.jit.script(doubled)(x).sin() * x,
        Doubling(Doubling(Doubling())),
        nn.Sequential(nn.Linear(4, 4), nn.ReLU(True), Doubling(), nn.Flatten(0), Doubling()),
    ],
)
def test_a_sweep_edits_the_same_op_as_a_rerun(function):
    t = trace(function, X)
    targets = [*t.inputs, *(op for op in t.ops if op.outputs[0].shape is not None)]
    by_reruns = [t.rerun({each: torch.cos}) for each in targets]
    for target, edited in zip(targets[1:], by_reruns[1:]):
        assert edited.ops[t.ops.index(target) + 1].name == "edit"
    swept = t.sweep(targets, torch.cos, torch.sum)
    assert swept.values.tolist() == [each.output.sum().item() for each in by_reruns]
