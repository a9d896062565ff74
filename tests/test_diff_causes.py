"""A diff of two training runs names the cause in the user's words."""

import base64
import copy
import gzip
import json
import random
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from programs.run_pairs import PAIRS, mlp, recorded, table
from torch import nn, optim
from torch.utils.data import DataLoader

import tracelab

OPTIMIZERS = "SGD Adam AdamW Adamax Adagrad Adadelta NAdam RAdam RMSprop Rprop ASGD Adafactor"
FIXTURES = Path(__file__).parent / "fixtures"


def seeded(program, *args, **kwargs):
    torch.manual_seed(0)
    return program(*args, **kwargs)


def step_with(kind, keep="auto", steps=2, **settings):
    model = mlp(nn.Dropout())
    optimizer, (x, y) = kind(model.parameters(), **settings), table().tensors
    with tracelab.record(keep=keep) as t:
        for _ in range(steps):
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()
    return t


@pytest.mark.parametrize("name", PAIRS)
def test_a_planted_difference_is_named_and_twins_have_none(name, tmp_path):
    program, pattern = PAIRS[name]
    a, twin, b = (seeded(program, planted) for planted in (False, False, True))
    assert a.diff(twin).first is None
    message = a.diff(b).first.message
    assert re.search(pattern, message), message
    assert a.diff(tracelab.load(b.save(tmp_path / "b"))).first.message == message


def other_setting(value):
    if isinstance(value, bool):
        return not value
    if isinstance(value, tuple):
        return (value[0], other_setting(value[1]))
    return value * 1.0001 if value else 0.01


@pytest.mark.parametrize("seed", range(24))
def test_any_setting_of_any_optimizer_is_named(seed):
    chance = random.Random(seed)
    kind = getattr(optim, OPTIMIZERS.split()[seed % 12])
    defaults = kind(mlp().parameters()).defaults
    # These need a GPU, a graph or another setting, or the constructor does not take them.
    fixed = ("capturable", "differentiable", "nesterov", "decoupled_weight_decay")
    name = chance.choice([k for k, v in defaults.items() if v is not None and k not in fixed])
    options = {"keep": chance.choice(["auto", "stats", "shapes"]), "steps": chance.choice([1, 3])}
    a, twin = (seeded(step_with, kind, **options) for _ in range(2))
    b = seeded(step_with, kind, **options, **{name: other_setting(defaults[name])})
    assert a.diff(twin).first is None
    word = "the learning rate" if name == "lr" else name
    assert re.match(rf"{kind.__name__}\.step \(`optimizer.step\(\)`.*\): {word} is ", said(a, b))


def said(a, b):
    return a.diff(b).first.message


@pytest.mark.parametrize("kind", OPTIMIZERS.split()[1:])
def test_the_state_of_any_optimizer_is_named(kind):
    def resumed(edit):
        model = mlp()
        optimizer = getattr(optim, kind)(model.parameters())
        recorded(model, optimizer)
        edit(optimizer.state[model[2].bias])
        return recorded(model, optimizer)

    def double_the_last(state):
        [each for each in state.values() if each.any()][-1].mul_(2)

    a, b = seeded(resumed, lambda state: None), seeded(resumed, double_the_last)
    assert re.search(r"the optimizer's state differs: \w+ of 2\.bias", said(a, b))


def test_what_has_no_effect_gets_no_blame():
    """Nothing draws from the random state, and workers fetch the same batches."""

    def run(draws, workers, rate):
        model = mlp()
        torch.rand(draws)
        batches = DataLoader(table(), 4, num_workers=workers)
        return recorded(model, optim.SGD(model.parameters(), rate), batches)

    a = seeded(run, 0, 0, 0.1)
    assert a.diff(seeded(run, 3, 1, 0.1)).first is None
    assert said(a, seeded(run, 3, 0, 0.2)).endswith("the learning rate is 0.1 against 0.2")


def test_other_operands_of_a_draw_are_not_the_random_state():
    a, b = (seeded(tracelab.trace, nn.Dropout(), torch.full((9,), n)) for n in (1.0, 2.0))
    assert "random" not in str(a.diff(b))


def test_a_batch_from_a_worker_is_marked_in_the_users_loop():
    def run(order):
        rows = [{"x": torch.full((4,), float(at)), "label": at} for at in order]
        with tracelab.record() as t:
            list(DataLoader(rows, 3, num_workers=1))
        return t

    a = run([0, 1, 2])
    assert said(a, run([2, 1, 0])).endswith("batch 0 holds the same samples in another order")
    diff = a.diff(run([0, 1, 5]))
    assert 'batch 0 differs: its tensor ["x"]' in diff.first.message
    assert diff.first[0].source.file == __file__ and "multiprocessing" not in str(diff)


@pytest.mark.parametrize("steps", [1, 2])
def test_a_difference_of_the_backward_pass_is_not_blamed_on_the_optimizer(steps):
    class Scaling(torch.autograd.Function):
        factor = 1
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: grad * Scaling.factor)

    def run(factor):
        model, Scaling.factor = mlp(), factor
        model[1].register_forward_hook(lambda _, __, out: Scaling.apply(out))
        return recorded(model, optim.SGD(model.parameters(), 0.1), [table().tensors] * steps)

    first = seeded(run, 1).diff(seeded(run, 2)).first
    assert (first.reason, first[0].module) == ("gradient", "1"), first


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_older_files_diff(name):
    old = tracelab.load(FIXTURES / f"{name}.tracelab")
    assert old.diff(old).first is None
    assert old.diff(step_with(optim.Adam)).first and step_with(optim.Adam).diff(old).first


def test_a_file_with_no_settings_still_has_its_learning_rates(tmp_path):
    old = tracelab.load(seeded(step_with, optim.Adam).save(tmp_path / "old"))
    for event in old._run.events:
        event.settings = []
        if event.update:
            event.update.state = None
    assert old.diff(seeded(step_with, optim.Adam)).first is None
    assert "rate is 0.001 against 0.1" in said(old, seeded(step_with, optim.Adam, lr=0.1))
    assert "older file" in said(old, seeded(step_with, optim.Adam, betas=(0.5, 0.5)))


@pytest.mark.parametrize("match", ["structure", "values"])
def test_the_predictions_that_change_between_precisions(match):
    model, x = nn.Linear(16, 100), torch.randn(4, 16, 16)
    model.bias.data -= 70
    a, b = tracelab.trace(model, x), tracelab.trace(copy.deepcopy(model).bfloat16(), x.bfloat16())
    changed = int((a.output.argmax(-1) != b.output.argmax(-1)).sum())
    assert changed and f" {changed} of 64 " in str(a.diff(b, match=match)).splitlines()[0]
    other_input = str(a.diff(tracelab.trace(model, x + 1), match=match))
    assert " of 64 " not in other_input.splitlines()[0]


def test_the_predictions_of_a_training_step_under_autocast():
    model, x, y = nn.Linear(16, 100), torch.randn(64, 16), torch.zeros(64).long()
    model.bias.data -= 70

    def run(is_mixed):
        with tracelab.record() as t, torch.autocast("cpu", enabled=is_mixed):
            F.cross_entropy(scores := model(x), y).backward()
        return t, scores.argmax(1)

    (a, first), (b, second) = run(False), run(True)
    assert f" {int((first != second).sum())} of 64 predictions" in str(a.diff(b))


def test_the_text_is_bounded_and_says_what_it_left_out():
    def run(dtype, activation):
        layers = (nn.Sequential(nn.Linear(4, 4), activation()) for _ in range(30))
        model = nn.Sequential()
        for at, layer in enumerate(layers):
            model.add_module(f"{'long_name_' * 200}{at}", layer)
        return tracelab.trace(model.to(dtype), torch.ones(2, 4, dtype=dtype))

    text = str(run(torch.float, nn.Tanh).diff(run(torch.bfloat16, nn.ReLU)))
    assert len(text) <= 4_000 and re.search(r"\.\.\. and \d+ more", text) and "--all" in text


def test_a_second_cause_is_listed_before_what_follows_from_the_first():
    def run(limit, rate):
        model = mlp()
        optimizer = optim.SGD(model.parameters(), rate)
        clip = lambda: nn.utils.clip_grad_norm_(model.parameters(), limit)  # noqa: E731
        return recorded(model, optimizer, before=clip)

    text = str(seeded(run, 0.1, 0.1).diff(seeded(run, 0.2, 0.3)))
    assert "They part here: max_norm is 0.1 against 0.2." in text
    assert text.count("learning rate") == 1
    assert re.search(r"Other differences:\n.*the learning rate is 0.1 against 0.3", text)


def test_the_view_has_the_cause():
    diff = seeded(step_with, optim.Adam).diff(seeded(step_with, optim.Adam, lr=0.1))
    view = json.loads(gzip.decompress(base64.b64decode(diff._view().content().payload)))["diff"]
    assert "learning rate" in view["parting"] and view["sides"][0]["title"] == "Adam.step"
