"""While the training goes on, a watch traces a failing step from its ops, and runs no user code."""

import gc
import math
import weakref

import pytest
import torch
from oracle import assert_bit_equal
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracelab

X = torch.linspace(-2, 2, 24).view(6, 4)


def mlp():
    return nn.Sequential(
        nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(True), nn.Dropout(), nn.Linear(8, 1)
    )


def train(model, loss_at, steps=6):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(steps):
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        if loss.isfinite() and all(p.grad.isfinite().all() for p in model.parameters()):
            optimizer.step()


def marked(w):
    return [(f.step, f.source and f.source.text) for f in w.findings if f.severity == "error"]


def test_no_code_of_the_users_runs_again(capsys):
    model = mlp()
    model[0].register_forward_hook(lambda *_: print("forward"))
    model[0].weight.register_hook(lambda _: print("backward"))
    with tracelab.watch(model) as w:
        train(model, lambda step: (model(X) * (step != 3)).square().sum().sqrt())
    assert capsys.readouterr().out.split() == ["forward", "backward"] * 6
    assert marked(w) == [(3, "(model(X) * (step != 3)).square().sum().sqrt()")]


def test_the_trace_has_the_steps_own_modules_and_numbers():
    model, seen = mlp(), []
    for layer in model:
        layer.register_forward_hook(lambda m, given, out: seen.append(out.detach().clone()))
    with tracelab.watch(model) as w:
        train(model, lambda step: model(X + step).sum() / (step != 3), steps=4)
    assert [call.path for call in w.failure.calls] == ["", "0", "1", "2", "3", "4"]
    assert_bit_equal([call.outputs[0].tensor for call in w.failure.calls[1:]], seen[-5:])
    norm = next(op for op in w.failure.ops if op.name == "batch_norm")
    assert "1.running_mean" in [value.name for value in norm.inputs]
    assert w.failure["0"].parameters["weight"].grad.stats.nan


def before_the_model(model, step):
    mask = torch.ones(6, 1) * (step != 3)
    weights = mask / mask.sum()
    return (model(X).square() * weights).sum()


def under_no_grad(model, step):
    with torch.no_grad():
        target = (X[:, :1] * (step != 3)).abs().log()
    return (model(X) - target).square().mean()


def through_a_view(model, step):
    x = X.clone()
    x[:, 0].div_(step != 3)
    return model(x).sum()


def in_a_checkpoint(model, step):
    return checkpoint(lambda x: model(x).div(step != 3).sum(), X, use_reentrant=False)


class Root(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(root := x.sqrt())
        return root

    @staticmethod
    def backward(ctx, grad):
        return grad / ctx.saved_tensors[0] / 2


def in_a_function(model, step):
    return Root.apply(model(X).abs() + 1 - 9 * (step == 3)).sum()


@pytest.mark.parametrize(
    ("loss", "text"),
    [
        (before_the_model, "mask / mask.sum()"),
        (under_no_grad, "(X[:, :1] * (step != 3)).abs().log()"),
        (through_a_view, "x[:, 0].div_(step != 3)"),
        (in_a_checkpoint, "model(x).div(step != 3)"),
        (in_a_function, "x.sqrt()"),
    ],
)
def test_a_nan_is_marked_where_it_began_at_once(loss, text):
    model = mlp()
    with tracelab.watch(model) as w:
        train(model, lambda step: loss(model, step))
        assert marked(w) == [(3, text)]


class Rooted(nn.Linear):
    calls = 0

    def forward(self, x, is_bad):
        self.calls += 1
        return Root.apply(super().forward(x).square() * (not is_bad))


@pytest.mark.parametrize("is_asked", [False, True])
def test_what_ops_cannot_show_waits_until_the_end_or_until_it_is_asked_for(is_asked):
    model, weights = Rooted(4, 5000), []

    def loss_at(step):
        weights.append(model.weight.detach().clone())
        return model(X, step == 3).sum()

    with tracelab.watch(model) as w:
        train(model, loss_at)
        last = model.weight.detach().clone()
        assert marked(w) == [(3, None)] and "when the watch has ended" in w.findings[0].message
        if is_asked:
            assert w.failure is not None
        model.eval()
    assert marked(w) == [(3, "Root.apply(super().forward(x).square() * (not is_bad))")]
    assert torch.equal(w.failure[""].parameters["weight"].tensor, weights[3])
    assert torch.equal(model.weight, last) and model.calls == 6 and not model.training


def test_a_step_that_its_ops_do_not_repeat_gets_no_trace_with_other_numbers():
    model = nn.Linear(4, 1)

    def loss_at(step):
        scale = torch.ones(1)
        scale.numpy()[0] = math.nan if step == 3 else 1
        return (model(X) * scale).sum()

    with tracelab.watch(model) as w:
        train(model, loss_at)
    assert marked(w) == [(3, None)] and w.failure is None
    assert "gave another loss" in w.findings[0].message


def test_a_running_total_does_not_keep_every_batch():
    model, batches, total = nn.Linear(1024, 1), [], torch.zeros(())
    with tracelab.watch(model):
        train(model, lambda _: model(torch.ones(1024)).sum(), steps=2)
        for _ in range(40):
            batches.append(weakref.ref(x := torch.from_numpy(torch.ones(1024, 1024).numpy())))
            total = total + model(x).detach().sum() + x.mean()
        gc.collect()
        assert sum(batch() is not None for batch in batches) <= 12


def test_an_error_that_the_loop_catches_keeps_no_activation_alive():
    """As a loop that tries a smaller batch after it has run out of memory needs."""
    model, held = mlp(), []

    def run():
        held.append(weakref.ref(h := model(X)))
        return h @ h

    with tracelab.watch(model):
        train(model, lambda _: model(X).sum(), steps=2)
        with pytest.raises(RuntimeError):
            run()
        gc.collect()
        assert held[0]() is None


def skipping(optimizer, loss):
    if loss.isfinite():
        loss.backward()
        optimizer.step()


def with_a_step_anyway(model, optimizer, divisor):
    if not math.isinf((loss := model(X).sum() / divisor).item()):
        loss.backward()
    optimizer.step()


def in_a_closure(model, optimizer, divisor):
    def closure():
        if (loss := model(X).sum() / divisor).detach().isfinite().all():
            loss.backward()

    optimizer.step(closure)


def one_of_three_batches(model, optimizer, divisor):
    for each in (1, divisor, 1):
        if (loss := model(X).sum() / each).isfinite():
            loss.backward()
    optimizer.step()


def beside_a_teacher(model, optimizer, divisor):
    target = nn.Linear(4, 1)(X).detach()
    skipping(optimizer, (model(X) - target).sum() / divisor)


def after_another_gradient(model, optimizer, divisor):
    torch.autograd.grad(model(X).sum(), model[0].weight)
    skipping(optimizer, model(X).sum() / divisor)


@pytest.mark.parametrize(
    "step",
    [
        with_a_step_anyway,
        in_a_closure,
        one_of_three_batches,
        beside_a_teacher,
        after_another_gradient,
    ],
)
def test_a_loss_that_the_loop_skips(step):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracelab.watch(model, every=5) as w:
        for number in range(6):
            optimizer.zero_grad()
            step(model, optimizer, float(number != 3))
    ((number, text),) = marked(w)
    assert number == 3 and ".sum() / " in text


def test_a_metric_that_overflows_is_no_skipped_loss():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracelab.watch(model, every=5) as w:
        for _ in range(4):
            optimizer.zero_grad()
            loss = model(X).square().mean() + 100
            assert math.isinf(loss.exp().item())
            loss.backward()
            assert math.isinf(loss.exp().item())
            optimizer.step()
    assert w.failure_step is None


def test_a_model_inside_nested_transforms():
    model = nn.Sequential(nn.Linear(4, 1), nn.Tanh())
    jacobians = torch.func.vmap(torch.func.jacrev(model))
    with tracelab.watch(model) as w:
        train(model, lambda step: jacobians(X).sum() / (step != 3))
    assert marked(w) == [(3, "jacobians(X).sum() / (step != 3)")]


@pytest.mark.parametrize("set_to_none", [False, True])
def test_gradients_cleared_between_the_loss_and_its_pass(set_to_none):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracelab.watch(model) as w:
        for step in range(5):
            output = model(X)
            optimizer.zero_grad(set_to_none)
            (output / (step - 3)).sum().backward()
            optimizer.step()
    assert marked(w) == [(3, "output / (step - 3)")]
