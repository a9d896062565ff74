"""The trial backward pass leaves no mark. Where it would, it does not run, and a note says why."""

import itertools
import weakref
from functools import partial

import pytest
import torch
from oracle import assert_bit_equal, assert_unchanged_by_tracing
from torch import nn
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import tracelab
from tracelab.capture.state import keeper, parts

X = torch.linspace(-2, 2, 12).view(3, 4)


def mlp(width=8):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 1))


def assert_skipped(t, why):
    assert t.gradients is None
    assert [(f.kind, f.severity) for f in t.findings] == [("probe", "note")]
    assert why in t.findings[0].message


@pytest.mark.parametrize("is_detached", [False, True])
def test_beside_a_reentrant_checkpoint_no_grad_is_set(is_detached):
    stem, backbone, head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 1)
    head.bias.grad = old = torch.ones(1)

    def run(x):
        h = checkpoint(backbone, stem(x), use_reentrant=True)
        return head(h.detach() if is_detached else h)

    assert tracelab.trace(run, X).gradients == "probe"
    assert head.weight.grad is backbone.weight.grad is stem.weight.grad is None
    assert head.bias.grad is old and old == 1


def test_selective_checkpointing_still_has_its_one_pass():
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])

    def build():
        model = mlp()
        inner = model.forward
        model.forward = lambda x: checkpoint(inner, x, use_reentrant=False, context_fn=contexts)
        return model, (X,), {}

    assert_unchanged_by_tracing(build)


def test_hooks_on_saved_tensors_that_hand_each_out_once():
    held, model, twin = {}, mlp(), mlp()
    twin.load_state_dict(model.state_dict())

    def pack(tensor):
        held[key := len(held)] = tensor.detach()
        return key

    def run(x):
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda key: held.pop(key)):
            return model(x).sum()

    t = tracelab.trace(run, X)
    assert t.gradients == "probe"
    t.output.backward()
    twin(X).sum().backward()
    assert_bit_equal(model[0].weight.grad, twin[0].weight.grad)


@pytest.mark.parametrize("width", [8, 8000])
def test_a_hook_that_updates_its_weight(width):
    model = mlp(width)
    weight, before = model[0].weight, model[0].weight.detach().clone()
    weight.register_hook(lambda grad: weight.data.sub_(grad) is None or None)
    assert tracelab.trace(model, X).gradients == "probe" and torch.equal(weight, before)


def test_a_hook_that_is_added_after_the_trace():
    t, seen = tracelab.trace(mlp(), X, backward=False), []
    t.output.grad_fn.register_hook(lambda *_: seen.append(1))
    t.backward()
    assert t.gradients == "probe" and not seen
    t.output.sum().backward()
    assert seen == [1]


def test_a_hook_that_steps_an_optimizer_stops_it():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    model[0].weight.register_hook(lambda _: optimizer.step())
    assert_skipped(tracelab.trace(model, X), "updates the weights (Adam.step)")
    assert not optimizer.state


def test_code_that_can_draw_from_an_iterator_stops_it():
    layer, counter = nn.Linear(4, 4), itertools.count(1)
    block = partial(checkpoint, lambda x: layer(x).sin() * next(counter), use_reentrant=False)
    assert_skipped(tracelab.trace(block, X), "can draw from")
    assert next(counter) == 2


def test_a_random_state_is_set_only_if_it_has_changed(monkeypatch):
    """On CUDA, to set it reseeds the dropout of cuDNN's RNNs."""
    writes, access = [], parts.BY_BASE[torch.Generator]
    monkeypatch.setattr(keeper.parts, "BY_BASE", dict(parts.BY_BASE))
    parts.BY_BASE[torch.Generator] = access._replace(write=lambda *given: writes.append(given))
    for hook, count in ((torch.neg, 0), (torch.rand_like, 1)):
        model = mlp()
        model[0].weight.register_hook(hook)
        tracelab.trace(model, X)
        assert len(writes) == count


def test_the_users_dispatch_mode_sees_nothing_of_it():
    model = mlp()
    with FlopCounterMode(display=False) as plain:
        model(X)
    with FlopCounterMode(display=False) as traced:
        t = tracelab.trace(model, X)
    assert traced.get_total_flops() == plain.get_total_flops() and t.gradients == "probe"


def test_a_custom_function_that_saves_a_weight_of_a_subclass():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(weight)
            return x @ weight.a

        @staticmethod
        def backward(ctx, grad):
            return grad @ ctx.saved_tensors[0].a.T, None

    weight = TwoTensor(torch.ones(4, 4), torch.zeros(4, 4))
    t = tracelab.trace(lambda x: Product.apply(x, weight), X.clone().requires_grad_())
    assert t.gradients == "probe" and not t.findings


def test_an_rnn_whose_kernel_has_no_backward_in_eval_mode_is_a_note():
    class LikeCudnn(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, grad):
            raise RuntimeError("cudnn RNN backward can only be called in training mode")

    assert_skipped(tracelab.trace(LikeCudnn.apply, X.clone().requires_grad_()), "training mode")


def test_a_hook_that_removes_itself_is_still_there_for_the_real_pass():
    layer = nn.Linear(4, 4)

    def run(x):
        def once(grad):
            handle.remove()
            return grad * 0

        handle = (h := layer(x)).register_hook(once)
        return h.sum()

    t = tracelab.trace(run, X)
    assert t.gradients == "probe"
    t.output.backward()
    assert not layer.bias.grad.any()


def test_a_weak_proxy_in_reach_is_no_iterator():
    model = mlp()
    owner = weakref.proxy(model)
    model[0].weight.register_hook(lambda grad: grad * len(owner))
    assert tracelab.trace(model, X).gradients == "probe"
