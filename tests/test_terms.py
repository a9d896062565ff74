"""The terms of a loss, with autograd as the oracle for their weights and their reach."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import tracelab

N = 4


@pytest.fixture(params=["live", "loaded"])
def reopen(request, tmp_path):
    return lambda t: t if request.param == "live" else tracelab.load(t.save(tmp_path / "run"))


def names(values):
    return {value.name for value in values}


class Layers(nn.ModuleList):
    def __init__(self, run):
        super().__init__(nn.Linear(N, N, bias=False) for _ in range(4))
        self.run = run

    def forward(self, x):
        return self.run(self, x)


def without_grad(layer, h):
    with torch.no_grad():
        return layer(h)


def added_in_place(a, b):
    total = a.clone()
    total += b
    return total


STAGES = [
    lambda layer, h: layer(h).tanh(),
    lambda layer, h: h + layer(h),
    lambda layer, h: layer(h.detach()),
    lambda layer, h: h * layer(h).data,
    lambda layer, h: h + torch.ones_like(layer(h)),
    lambda layer, h: torch.broadcast_tensors(h, layer(h)[0])[0],
    lambda layer, h: h.type_as(layer(h)),
    lambda layer, h: h * layer(h).square().mean().item(),
    without_grad,
]
SUMS = [
    lambda a, b: a + b,
    lambda a, b: a - 0.3 * b,
    lambda a, b: -a / 4 + b * torch.tensor(2.5),
    lambda a, b: torch.add(a, b, alpha=3),
    lambda a, b: torch.rsub(-a, 0.0, alpha=2) - b,
    lambda a, b: sum([a, b]),
    lambda a, b: torch.stack([a, b]).mean(),
    lambda a, b: torch.cat([a.view(1), b.unsqueeze(0) * 2]).sum(),
    lambda a, b: (torch.stack([a, b]) * torch.tensor([0.5, 7])).sum(),
    lambda a, b: (a.double() + b).float().mean(),
    lambda a, b: a + b / torch.tensor([True, True]).sum() + a,
    lambda a, b: F.dropout(a + b, training=False)[None][0][...],
    added_in_place,
]


@pytest.mark.parametrize("seed", range(30))
def test_random_sums_against_autograd(seed, tmp_path):
    rng = random.Random(seed)
    count = rng.randint(1, 5)
    plans = [[(rng.choice(STAGES), at) for at in rng.sample(range(4), 3)] for _ in range(count)]
    joins = [(rng.randrange(left), rng.choice(SUMS)) for left in range(count - 1, 0, -1)]

    def terms_of(layers, x):
        found = []
        for plan in plans:
            h = x
            for stage, at in plan:
                h = stage(layers[at], h)
            found.append(h.square().mean())
        return found

    def total_of(terms):
        terms = list(terms)
        for at, join in joins:
            terms[at : at + 2] = [join(*terms[at : at + 2])]
        return terms[0]

    model, x = Layers(lambda layers, x: total_of(terms_of(layers, x))), torch.randn(N, N)
    weights = dict(model.named_parameters())
    t = tracelab.trace(lambda: torch.autograd.backward(model(x) + 0 * model[0].weight.sum()))
    t = tracelab.load(t.save(tmp_path / "run")) if seed % 3 == 0 else t
    *found, _ = t.steps[0].terms
    expected = terms_of(model, x)
    leaves = [term.detach().requires_grad_() for term in expected]
    factors = torch.autograd.grad(total_of(leaves), leaves)
    assert [term.value for term in found] == pytest.approx([each.item() for each in expected])
    assert [term.weight for term in found] == pytest.approx([each.item() for each in factors])
    for at, (term, tensor) in enumerate(zip(found, expected, strict=True)):
        grads = [None] * 4
        if tensor.requires_grad:
            grads = torch.autograd.grad(tensor, list(weights.values()), allow_unused=True)
        assert names(term.reaches) == {n for n, g in zip(weights, grads) if g is not None}
        for name, weight in weights.items():
            before = weight.data.clone()
            weight.data += 0.5
            assert (terms_of(model, x)[at] != tensor) == (name in names(term.fed_by))
            weight.data = before


def test_a_step_with_accumulation_and_a_scaler(reopen):
    model, x, y = nn.Linear(N, N), torch.randn(N, N), torch.randint(N, (N,))
    opt, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
    with tracelab.record() as t:
        for _ in range(2):
            opt.zero_grad()
            for _ in range(2):
                loss = F.cross_entropy(model(x), y) + 0.5 * (1 - model.weight.norm())
                scaler.scale(loss / 2).backward()
            scaler.step(opt)
            scaler.update()
    t = reopen(t)
    for step in t.steps:
        assert [term.weight for term in step.terms] == [0.5, 0.25, -0.25] * 2
        assert sum(term.weight * term.value for term in step.terms) == pytest.approx(step.loss)
        fit, one, norm = step.terms[:3]
        assert fit.source.text == "F.cross_entropy(model(x), y)" and norm.op.name == "norm"
        assert [names(each.reaches) for each in (fit, one, norm)] == [
            {"weight", "bias"},
            set(),
            {"weight"},
        ]
        assert one.by_sample is norm.by_sample is None
    assert len(t.terms) == 12 and repr(t.terms[1]) == "<Term 0.25 * 1: 1 - model.weight.norm()>"


def test_the_seed_of_a_pass_counts_and_a_step_has_its_last_loss():
    first, second, x = nn.Linear(N, 1), nn.Linear(N, 1), torch.randn(N, N)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (first, second)]
    with tracelab.record() as t:
        for model, opt, seed in zip((first, second), optimizers, (1.0, -1.0)):
            model(x).mean().backward(torch.tensor(seed))
            opt.step()
    assert [term.weight for term in t.terms] == [1, -1]
    (last,) = t.steps[-1].terms
    assert last.weight * last.value == t.steps[-1].loss


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_a_returned_loss_has_terms_and_its_parts_and_metrics_have_none(reopen, mode):
    model, x, y = nn.Linear(N, N), torch.randn(N, N), torch.randint(N, (N,))

    def run():
        with mode():
            fit = F.cross_entropy(scores := model(x), y)
            return fit, fit + 2 * scores.abs().mean(), (scores.argmax(1) == y).float().mean()

    t = reopen(tracelab.trace(run))
    assert t.steps == [] and [term.weight for term in t.terms] == [1, 2]
    assert tracelab.trace(model, x).terms == []


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("spelling", ["flat", "transposed", "by hand", "masked"])
def test_by_sample_is_batch_by_sequence(reopen, batch_first, spelling):
    words, head = nn.Embedding(N, N), nn.Linear(N, N)
    gru = nn.GRU(N, N, batch_first=batch_first)
    ids, labels = torch.randint(N, (2, N, N))

    def scores():
        return head(gru(words(ids))[0])

    def each():
        return -scores().log_softmax(-1).gather(-1, labels[..., None]).squeeze(-1)

    run = {
        "flat": lambda: F.cross_entropy(scores().view(-1, N), labels.view(-1)),
        "transposed": lambda: nn.CrossEntropyLoss(reduction="sum")(scores().mT, labels),
        "by hand": lambda: each().flatten().mean(),
        "masked": lambda: (each() * (labels >= 0)).sum() / (labels >= 0).sum(),
    }[spelling]
    (term,) = reopen(tracelab.trace(run)).terms
    torch.testing.assert_close(term.by_sample, each() if batch_first else each().T)


def test_by_sample_under_autocast_and_without_tensors():
    model, x, y = nn.Linear(N, N), torch.randn(N, N), torch.randint(N, (N,))

    def run(reduction="mean"):
        with torch.autocast("cpu"):
            return F.cross_entropy(model(x), y, reduction=reduction) * torch.tensor(3.0)

    assert torch.equal(tracelab.trace(run).terms[0].by_sample * 3, run("none"))
    (term,) = tracelab.trace(run, keep="shapes").terms
    assert (term.value, term.weight, term.by_sample, len(term.reaches)) == (None, None, None, 2)


@pytest.mark.parametrize("reduce", [torch.mean, torch.sum])
def test_losses_that_are_added_before_their_reduction(reduce):
    model, x = nn.Linear(N, N), torch.randn(3, N)

    def run():
        h = model(x)
        return reduce((h - x).square().sum(1) - 0.5 * (1 + h - h.exp()).sum(1))

    t = tracelab.trace(run)
    assert [term.weight for term in t.terms] == [1, -0.5]
    assert sum(term.weight * term.value for term in t.terms) == pytest.approx(t.output.item())
    assert all(reduce(term.by_sample).item() == pytest.approx(term.value) for term in t.terms)


def test_a_gradient_reaches_through_a_checkpoint_and_not_through_a_buffer():
    model = nn.Sequential(nn.Linear(N, N), nn.BatchNorm1d(N), nn.Linear(N, N))
    x = torch.randn(N, N)
    with tracelab.record() as t:
        h = checkpoint(model[2], model[1](model[0](x)), use_reentrant=True)
        (h.sum() + model[1].running_mean.sum()).backward()
    first, second = t.terms
    assert len(first.reaches) == 6 and second.fed_by == []


def test_a_long_or_shared_sum_is_no_trouble():
    def run(x):
        total = x.sum()
        for _ in range(1200):
            total = (total + total) / 2
        return total

    (term,) = tracelab.trace(run, torch.ones(2, requires_grad=True), backward=False).terms
    assert term.weight == 1


def test_a_loss_that_warns_does_so_only_for_the_users_own_call():
    weight = torch.ones(4, 1, requires_grad=True)
    with pytest.warns(UserWarning, match="target size") as shown:
        t = tracelab.trace(lambda: torch.nn.functional.mse_loss(weight * 2, torch.zeros(4)))
        assert t.terms[0].by_sample is not None
    assert len(shown) == 1
