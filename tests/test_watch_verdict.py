"""What a watch says of a whole run: each fault is found, and its healthy twin raises no alarm."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler

import tracelab


def network(bias=True):
    return nn.Sequential(
        nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32, bias), nn.ReLU(), nn.Linear(32, 4)
    )


def data():
    x = torch.randn(64, 8)
    return x, x[:, :4].argmax(1)


def train(
    make_optimizer=lambda model: Adam(model.parameters(), 0.01),
    schedule=None,
    loss_of=F.cross_entropy,
    data=data,
    after=lambda model, loss, step: None,
    steps=60,
    clears=True,
    is_new_each_step=False,
    every=None,
):
    torch.manual_seed(0)
    model = network()
    optimizer = make_optimizer(model)
    scheduler = schedule and schedule(optimizer)
    with tracelab.watch(model, every=every or steps // 6) as w:
        for step in range(steps):
            optimizer = make_optimizer(model) if is_new_each_step else optimizer
            x, labels = data()
            clears and model.zero_grad()
            loss = loss_of(model(x), labels)
            loss.backward()
            optimizer.step()
            scheduler and scheduler.step()
            after(model, loss, step)
    return w


def with_rate(rate, kind=Adam):
    return lambda model: kind(model.parameters(), rate)


def one_group_at_rest(model):
    groups = [{"params": model[0].parameters(), "lr": 0}, {"params": model[1:].parameters()}]
    return Adam(groups, 0.01)


@torch.no_grad()
def lower_a_bias(model, loss, step):
    if step == 25:
        model[2].bias[2:] -= 100


@torch.no_grad()
def spoil_the_head(model, loss, step):
    if step >= 45:
        model[4].weight.zero_()
        model[4].bias[0] = 6


def keeping(what):
    kept = []
    return lambda model, loss, step: kept.append(what(loss))


def adding_up():
    total = [0]
    return lambda model, loss, step: total.append(total.pop() + loss)


def one_batch():
    torch.manual_seed(1)
    return data()


FAULTS = {
    "no zero_grad": ("gradients-not-cleared", 1, {"clears": False}),
    "double softmax": (
        "double-softmax",
        0,
        {"loss_of": lambda y, t: F.cross_entropy(y.softmax(1), t)},
    ),
    "a layer left out": (
        "not-optimized",
        0,
        {"make_optimizer": lambda m: Adam(m[1:].parameters())},
    ),
    "another model's optimizer": (
        "not-optimized",
        0,
        {"make_optimizer": lambda _: Adam(network().parameters())},
    ),
    "a group at rest": ("never-changes", 0, {"make_optimizer": one_group_at_rest}),
    "a new optimizer": ("optimizer-reset", 0, {"is_new_each_step": True}),
    "wrong sign": (
        "loss-diverges",
        None,
        {"loss_of": lambda y, t: 2 * (v := F.cross_entropy(y, t)).detach() - v},
    ),
    "a jump": ("loss-diverges", 46, {"after": spoil_the_head, "steps": 120}),
    "no lower bound": (
        "loss-diverges",
        None,
        {"loss_of": lambda y, t: -F.cross_entropy(y, t), "make_optimizer": with_rate(0.1)},
    ),
    "labels at random": ("loss-stuck", 0, {"data": lambda: (data()[0], data()[1]), "steps": 240}),
    "a fixed loss": ("loss-stuck", 0, {"data": one_batch, "make_optimizer": with_rate(1e-7)}),
    "a huge rate": ("update-too-large", 0, {"make_optimizer": with_rate(3)}),
    "a tiny rate": ("update-too-small", 0, {"make_optimizer": with_rate(1e-5, SGD)}),
    "units die": ("dying-units", 30, {"after": lower_a_bias}),
    "a schedule by the batch": (
        "learning-rate",
        15,
        {"schedule": lambda o: lr_scheduler.StepLR(o, 3)},
    ),
    "losses in a list": ("graph-kept", 0, {"after": keeping(lambda loss: loss)}),
    "a total with its graph": ("graph-kept", 1, {"after": adding_up()}),
    "a growing cache": ("memory-grows", 0, {"after": keeping(lambda _: torch.ones(2**20))}),
}
HEALTHY = {
    "adam": {"steps": 240},
    "sgd": {"make_optimizer": with_rate(0.01, SGD)},
    "one batch, learned by heart": {"data": one_batch, "steps": 240},
    "cosine": {"schedule": lambda o: lr_scheduler.CosineAnnealingLR(o, 60)},
    "linear to 0": {"schedule": lambda o: lr_scheduler.LambdaLR(o, lambda step: 1 - step / 60)},
    "a long warm-up": {"schedule": lambda o: lr_scheduler.LambdaLR(o, lambda step: step / 1e6)},
    "three steps down": {"schedule": lambda o: lr_scheduler.StepLR(o, 15)},
    "one cycle": {"schedule": lambda o: lr_scheduler.OneCycleLR(o, 0.05, 60)},
    "numbers in a list": {"after": keeping(lambda loss: loss.detach())},
    "a loss below 0": {"loss_of": lambda y, t: F.cross_entropy(y, t) - 1},
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found(name, trimmed_heap):
    kind, step, options = FAULTS[name]
    w = train(**options)
    found = [f for f in w.findings if f.kind == kind and f.severity != "note"]
    assert found and step in (None, found[0].step), str(w)
    assert f"step {found[0].step}: " in found[0].message and found[0].fix
    with pytest.raises(AssertionError, match=kind):
        w.check()
    w.check(ignore=[finding.kind for finding in w.findings])


def test_a_cause_comes_before_the_small_updates_that_it_makes():
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Sigmoid()) for _ in range(20)]
    model, (x, labels) = nn.Sequential(*blocks, nn.Linear(8, 4)), data()
    optimizer = SGD(model.parameters(), 0.05)
    with tracelab.watch(model, every=10) as w:
        for _ in range(30):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
    assert [finding.kind for finding in w.findings] == ["vanishing", "update-too-small"]
    assert "Raise the learning rate" not in str(w)
    assert "Raise the learning rate" in str(train(with_rate(1e-5, SGD)))


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_run_has_no_finding(name):
    w = train(**HEALTHY[name])
    assert not w.findings, str(w)
    w.check()


@pytest.mark.parametrize("clears", [True, False])
def test_a_loop_without_an_update(clears):
    optimizer = SGD((model := network()).parameters(), 0.1)
    with tracelab.watch(model) as w:
        for _ in range(10):
            clears and optimizer.zero_grad()
            F.cross_entropy(model(data()[0]), data()[1]).backward()
    assert [finding.kind for finding in w.findings] == ["gradients-unused"]


@pytest.mark.parametrize(("skipped", "kinds"), [({4}, []), (range(6), ["gradients-unused"])])
def test_one_sample_without_a_backward_pass_is_no_loop_without_one(skipped, kinds):
    optimizer = SGD((model := network()).parameters(), 0.1)
    with tracelab.watch(model, every=2) as w:
        for step in range(6):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data()[0]), data()[1])
            step in skipped or loss.backward()
            optimizer.step()
    assert [finding.kind for finding in w.findings] == kinds


def test_gradients_that_are_cleared_while_they_accumulate():
    optimizer = SGD((model := network()).parameters(), 0.1)
    with tracelab.watch(model) as w:
        for batch in range(24):
            optimizer.zero_grad()
            F.cross_entropy(model(data()[0]), data()[1]).backward()
            batch % 4 == 3 and optimizer.step()
    assert [finding.kind for finding in w.findings] == ["gradients-unused"]


def test_two_optimizers_that_take_turns_are_not_made_anew():
    optimizers = itertools.cycle(
        [Adam((model := network()).parameters()), Adam(model.parameters())]
    )
    with tracelab.watch(model) as w:
        for optimizer in itertools.islice(optimizers, 10):
            optimizer.zero_grad()
            F.cross_entropy(model(data()[0]), data()[1]).backward()
            optimizer.step()
    assert not w.findings


def test_the_report_leads_with_the_verdict_and_survives_in_a_file(tmp_path):
    w = train(after=lower_a_bias)
    assert str(w).startswith("1 warning in 60 steps.\n\nwarning [dying-units] From step 30: 3")
    assert w.findings[0].op.name == "relu" and w.findings[0].module == "3"
    loaded = tracelab.load(w.save(tmp_path / "run.tracelab"))
    assert (str(loaded), loaded.losses) == (str(w), w.losses)
    assert loaded.findings[0].op.index == w.findings[0].op.index


@pytest.mark.parametrize("name", ["no zero_grad", "a new optimizer"])
def test_a_trace_and_a_watch_word_a_finding_alike(name, monkeypatch):
    kind, _, options = FAULTS[name]
    (watched,) = (f for f in train(**options, steps=6, every=50).findings if f.kind == kind)
    monkeypatch.setattr(tracelab, "watch", lambda *_, **__: tracelab.record())
    (traced,) = (f for f in train(**options, steps=6).findings if f.kind == kind)
    assert (watched.source, watched.fix) == (traced.source, traced.fix)
    assert watched._record.headline.endswith(traced._record.headline)


def test_a_finding_shows_while_the_loop_runs():
    optimizer, seen = SGD((model := network()).parameters(), 0.1), []
    with tracelab.watch(model, every=2) as w:
        for _ in range(4):
            F.cross_entropy(model(data()[0]), data()[1]).backward()
            optimizer.step()
            seen.append(len(w.findings))
    assert seen == [0, 0, 1, 1]


def test_a_lucky_start_of_a_trained_model_is_no_divergence():
    torch.manual_seed(0)
    model = nn.Linear(8, 4)
    with torch.no_grad():
        model.weight.copy_(20 * torch.eye(4, 8))
    optimizer = Adam(model.parameters(), 0.01)
    with tracelab.watch(model, every=10) as w:
        for step in range(60):
            x, labels = data()
            x = x + F.one_hot(labels, 8) * 0.5 * (step < 5)
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()
    assert "loss-diverges" not in [each.kind for each in w.findings]
