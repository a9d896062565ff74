"""A trace, a watch and `tracelab check` count the steps of a loop alike, and as the loop does."""

import random

import pytest
import torch
from test_check_command import check  # noqa: F401

import tracelab

HEAD = """
import torch
from torch import nn

nets = [nn.Sequential(nn.Linear(3, 3), nn.Tanh()) for _ in range({models})]
optimizers = [{optimizer} for net in nets]
scaler = torch.amp.GradScaler("cpu", init_scale={scale}, enabled={is_scaled})
losses = []

def gradients(number):
    if {clears}:
        nets[number].zero_grad(set_to_none={to_none})
    total = 0
    for _ in range({parts}):
        x = torch.randn(4, 3)
        for net in nets if {is_chained} else [nets[number]]:
            x = net(x)
        loss = (x - 1).square().mean()
        scaler.scale(loss).backward()
        total += loss.item()
    return total

def plain(number):
    losses.append(gradients(number))
    scaler.step(optimizers[number])
    scaler.update()

def closure(number):
    losses.append(optimizers[number].step(lambda: gradients(number)))

def by_hand(number):
    losses.append(gradients(number))
    for weight in nets[number].parameters():
        weight.data -= 0.01 * weight.grad

def bare(number):
    losses.append(None)
    optimizers[number].step()

def train(steps):
    for step in range(steps):
        for number in {order}:
            {style}(number)
        yield losses[-1]
        if {validates}:
            with torch.no_grad():
                nets[0](torch.ones(1, 3))
"""


def random_loop(rng):
    style = rng.choice(["plain", "plain", "plain", "closure", "by_hand", "bare"])
    critic = rng.randint(2, 4)
    orders = [
        (1, "[0]"),
        (2, "[0, 1]"),
        (3, "[0, 1, 2]"),
        (2, f"[1] * {critic} + [0]"),
        (2, f"[0] + [1] * {critic}"),
        (2, f"[1] * ({critic} if step else 1) + [0]"),
        (2, f"[1] * (1 + (step + 1) % {critic + 1}) + [0]"),
        (3, f"[2] * {critic} + [0, 1]"),
    ]
    # A watch sees an update by hand only at the next call, too late for a critic's changing count.
    # And where no model is called, `check` cannot know that a generator's turn is still to come.
    models, order = rng.choice(orders[: {"by_hand": 5, "bare": 3}.get(style)])
    is_scaled = style == "plain" and rng.random() < 0.3
    kind = rng.choice(["SGD", "Adam"])
    return HEAD.format(
        models=models,
        order=order,
        style=style,
        optimizer=None if style == "by_hand" else f"torch.optim.{kind}(net.parameters(), 0.01)",
        is_scaled=is_scaled,
        scale=rng.choice([2.0, 2.0**127]),
        clears=is_scaled or rng.random() < 0.7,
        to_none=rng.random() < 0.7,
        parts=rng.choice([1, 1, 2]),
        is_chained=rng.random() < 0.5 or "*" in order,  # A critic gets its inputs from the others.
        validates=rng.random() < 0.3,
    )


@pytest.mark.parametrize("seed", range(20))
def test_all_three_count_the_loops_own_steps(seed, check, tmp_path):  # noqa: F811
    rng = random.Random(seed)
    text, steps = random_loop(rng), rng.randint(2, 5)

    exec(text, loop := {})
    with tracelab.record() as t:
        losses = list(loop["train"](steps))
    assert len(t.steps) == steps, text
    assert [step.loss for step in t.steps] == pytest.approx(losses), text

    loaded = tracelab.load(t.save(tmp_path / "run"))
    assert [step._record for step in loaded.steps] == [step._record for step in t.steps]

    exec(text, loop := {})
    with tracelab.watch(loop["nets"], every=1) as w:
        losses = list(loop["train"](steps))
    assert w._history.step_count == steps, text
    assert w.steps == list(range(steps)), text
    assert w.losses == pytest.approx(losses), text

    _, output = check(f"{text}\nfor _ in train(50):\n    print('one step')", steps=steps)
    assert output.count("one step") == steps, text + output
    assert f"{steps} training steps" in output or f"in {steps} steps" in output, output


@pytest.mark.parametrize(("joins_at", "bad_turn"), [(1, 0), (2, 1), (3, 3), (31, 0), (32, 1)])
def test_a_model_that_joins_late_is_no_generator(joins_at, bad_turn):
    def train(nets, bad_turn=None):
        optimizers = [torch.optim.SGD(net.parameters(), 0.01) for net in nets]
        for turn in range(joins_at + 4):
            trained = optimizers[: 1 + (turn >= joins_at)]
            nets.zero_grad()
            (nets(torch.ones(1, 2)) / (turn != bad_turn)).sum().backward()
            for optimizer in trained:
                optimizer.step()

    nets = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    t = tracelab.trace(train, (nets,))
    assert [len(step.updates) for step in t.steps] == [1] * joins_at + [2] * 4
    every = 1 + joins_at // 4
    with tracelab.watch(nets, every=every) as w:
        train(nets, joins_at + bad_turn)
    assert (w.failure_step, w._history.step_count) == (joins_at + bad_turn, joins_at + 4)
    assert set(range(0, joins_at, every)) <= set(w.steps)


@pytest.mark.parametrize("critic_updates", [1, 3])
def test_a_gan_that_is_updated_by_hand_raises_no_alarm_in_a_watch(critic_updates):
    generator, critic, x = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1), torch.randn(16, 4)

    def update(model, loss):
        model.zero_grad()
        loss.backward()
        for weight in model.parameters():
            weight.data -= 0.01 * weight.grad

    with tracelab.watch([generator, critic], every=5) as w:
        for _ in range(12):
            for _ in range(critic_updates):
                update(critic, critic(generator(x).detach()).tanh().mean() - critic(x).mean())
            update(generator, -critic(generator(x)).mean())
    assert w.steps == [0, 5, 10]
    w.check()


def steps_of(order):
    """The steps of a trace in which the models with these letters are updated in turn."""
    weights = {letter: torch.ones(1, requires_grad=True) for letter in order}
    optimizers = {letter: torch.optim.SGD([weight]) for letter, weight in weights.items()}
    with tracelab.record() as t:
        for letter in order:
            weights[letter].sum().backward()
            optimizers[letter].step()
    letters = iter(order)
    return " ".join("".join(next(letters) for _ in step.updates) for step in t.steps)


@pytest.mark.parametrize(
    "steps",
    [
        "DDDG",
        "GDDD",
        "DG DDDG DDDG DD",
        "DG DDGG DG",
        "A A B B",
        "A A B B A A B B",
        "AB AB C C",
        "AB AB CD CD CD",
        "A A DDG DDG",
        "TA TB TA TB",
        "AB ABC AB AB",
        "A A A AB AB AB",
        "A A ABC ABC",
        "D DG DG DDG DG",
        "DG DDDG DDDG",
        "A " * 39 + "AB A A",
    ],
)
def test_which_updates_are_one_step(steps):
    assert steps_of(steps.replace(" ", "")) == steps
