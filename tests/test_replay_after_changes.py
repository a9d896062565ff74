"""After a change to the model, its surroundings or the modes, a replay is eager's or is refused."""

import argparse
import collections
import contextlib
import copy
import random
from functools import partial

import numpy as np
import pytest
import torch
from torch import is_grad_enabled, manual_seed, nn
from torch.nn import functional as F

import tracelab
from tracelab import ReplayError

X = torch.arange(12.0).view(3, 4) / 7 - 1
OFFSET = 1.0


def refused(cause):
    """A ReplayError that names this cause, and a line of this file."""
    return pytest.raises(ReplayError, match=rf"pinned by .*after_changes\.py:\d+.*{cause}")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4, bias=False)
        self.second.weight = self.first.weight
        self.layers = nn.Sequential(nn.LeakyReLU(), nn.Softmax(-1))
        self.register_buffer("bank", torch.ones(4))
        self.register_buffer("marks", torch.ones(2))
        self.config = argparse.Namespace(scale=2, unused=0)
        self.masks = [torch.ones(4)]
        self.calls, self.log, self.last = 0, [], None

    def forward(self, x):
        count = len(self.bank) + len(self.marks)
        self.calls += 1
        self.last = self.layers(self.second(self.first(x)))
        self.log.append(self.last.detach())
        y = self.last * self.config.scale * self.masks[0] + self.bank.sum() / count
        return y + OFFSET if self.first.weight.requires_grad else y


def put(path, value):
    def change(model):
        *owners, name = path.split(".")
        for owner in owners:
            model = getattr(model, owner)
        setattr(model, name, value())

    return change


def reverse_layers(model):
    first = model.layers[0]
    delattr(model.layers, "0")
    model.layers.add_module("0", first)


NOTICED = {
    "hooks of first": lambda m: m.first.register_forward_hook(lambda m, i, o: o * 0),
    "hooks of layers": lambda m: m.layers.register_forward_pre_hook(lambda m, i: -i[0]),
    "hooks of second": lambda m: m.second.register_full_backward_pre_hook(lambda m, g: None),
    "first.bias was a tensor": put("first.bias", lambda: None),
    "second.bias was None": put("second.bias", lambda: nn.Parameter(torch.ones(4))),
    "same tensor as first.weight": put("second.weight", lambda: nn.Parameter(torch.eye(4))),
    "len that it read was 4": put("bank", lambda: torch.ones(8)),
    "len that it read was 2": put("marks", lambda: torch.ones(3)),
    "negative_slope was 0.01": put("layers.0.negative_slope", lambda: 0.5),
    "config.scale was 2": put("config.scale", lambda: 3),
    "first.forward was missing": put("first.forward", lambda: torch.neg),
    "masks.0. is another tensor": put("masks", lambda: [torch.zeros(4)]),
    "layers of layers": reverse_layers,
    "class of layers.0": put("layers.0.__class__", lambda: nn.Tanh),
    "requires_grad that it read": lambda m: m.requires_grad_(False),
}
HARMLESS = {
    "weights": lambda m: m.first.weight.data.mul_(2),
    "new bias": put("first.bias", lambda: nn.Parameter(torch.ones(4))),
    "new buffer": put("bank", lambda: torch.rand(4)),
    "unread setting": put("config.unused", lambda: 1),
    "new attribute": put("nickname", lambda: "net"),
    "eager call": lambda m: m(X),
    "emptied log": put("log", list),
    "passing hook": lambda m: m.first.register_forward_hook(print).remove(),
}


@pytest.mark.parametrize("cause", NOTICED)
def test_a_change_to_the_model_is_named(cause):
    t = tracelab.trace(model := Net(), X)
    assert torch.equal(t(X), model(X))
    NOTICED[cause](model)
    with refused(cause):
        t(X)


@pytest.mark.parametrize("name", HARMLESS)
def test_a_change_that_the_graph_follows_or_never_read(name):
    t = tracelab.trace(model := Net(), X)
    HARMLESS[name](model)
    assert torch.equal(t(X * 2), model(X * 2))


def test_a_hook_for_all_modules():
    t = tracelab.trace(Net(), X)
    with nn.modules.module.register_module_forward_hook(lambda m, i, o: -o), refused("hooks"):
        t(X)


def test_globals_and_closures(monkeypatch):
    scale, shift = {"by": 2}, torch.ones(4)
    t = tracelab.trace(lambda x: x * scale["by"] + shift + OFFSET, X)
    shift += 1
    assert torch.equal(t(X), X * 2 + 2 + 1)
    with monkeypatch.context() as patch, refused("OFFSET was 1.0, and now is 2.0"):
        patch.setitem(globals(), "OFFSET", 2.0)
        t(X)
    with monkeypatch.context() as patch, refused(r"scale\['by'\] was 2"):
        patch.setitem(scale, "by", 3)
        t(X)
    shift = torch.zeros(4)
    with refused("shift is another tensor"):
        t(X)


def test_an_argument_that_the_code_also_reaches_another_way():
    reference, model = X.clone(), Net()
    t = tracelab.trace(lambda x: x - reference, reference)
    assert not t(reference).any()
    with refused("x was the same tensor as reference"):
        t(X * 2)
    with refused("x was the same tensor as bank"):
        tracelab.trace(model, model.bank)(X[0])


def test_an_argument_that_is_changed_in_place():
    options = argparse.Namespace(sizes=[2])
    t = tracelab.trace(lambda x, options: x * options.sizes[0], (X, options))
    assert torch.equal(t(X, copy.deepcopy(options)), X * 2)
    options.sizes[0] = 3
    with pytest.raises(ReplayError, match=r"options\.sizes\[0\] was 2, and now is 3"):
        t(X, options)


def test_arguments_that_a_replay_is_not_given_again():
    def program(x, array, options):
        return x * torch.tensor(array) * options["scale"]

    array, options = np.ones(4, "float32"), {"scale": 2}
    t = tracelab.trace(partial(program, options=options), (X, array))
    assert torch.equal(t(X, array.copy()), X * 2)
    options["scale"] = 3
    with pytest.raises(ReplayError, match=r"options\['scale'\] was 2"):
        t(X, array)
    array[0] = 5
    with pytest.raises(ReplayError, match="array has changed"):
        t(X, np.ones(4, "float32"))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (put("second.weight", lambda: nn.Parameter(torch.eye(4))), "weight is another tensor"),
        (put("config.scale", lambda: 3), "scale was 2"),
        (put("layers", nn.Tanh), "layers of model"),
        (nn.Module.eval, "mode"),
    ],
)
def test_a_module_that_is_used_and_never_called(change, cause):
    def program(x):
        return model.layers(x @ model.second.weight) * model.config.scale + model.training

    model = Net()
    t = tracelab.trace(program, X)
    assert torch.equal(t(X * 2), program(X * 2))
    change(model)
    with refused(cause):
        t(X)


def test_a_size_that_is_read_before_any_op_takes_the_tensor():
    x = X.clone()
    with tracelab.record() as t:
        count = len(x)
        x.sum() / count
    with refused("len that it read was 3"):
        t(X[:2])


class Remembering(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.h, self.n, self.past, self.cache = step, None, 0, [], {}

    def forward(self, x):
        return self.step(self, x)


def from_none(self, x):
    self.h = x if self.h is None else self.h + x
    return self.h * 1


def counting(self, x):
    self.n += 1
    return x * self.n


def growing(self, x):
    self.past.append(x)
    return torch.cat(self.past)


def caching(self, x):
    if "mean" not in self.cache:
        self.cache["mean"] = x.mean()
    return x - self.cache["mean"]


@pytest.mark.parametrize("step", [from_none, counting, growing, caching])
def test_state_that_the_next_call_would_read(step):
    with refused("and then changed it"):
        tracelab.trace(Remembering(step), X)(X)


def test_a_cache_that_is_filled_already():
    (model := Remembering(caching))(X)
    assert torch.equal(tracelab.trace(model, X)(X * 2), model(X * 2))


def test_what_one_function_leaves_for_another_in_the_same_call():
    def noting(self, x):
        self.h = x.square().mean()
        return x + 1

    def program(x):
        return model(x) * model.h + features["out"]

    model, features = Remembering(noting), {}
    model.register_forward_hook(lambda m, i, out: features.update(out=out))
    for _ in range(2):
        assert torch.equal(tracelab.trace(program, X)(X * 2), program(X * 2))


def rewrite_array(x):
    array = np.ones(4, dtype="float32")
    first = torch.tensor(array)
    array[0] = 2
    return x * first


NUMPY, PYTHON = np.random.default_rng(0), random.Random(0)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x * NUMPY.random(), "outside torch"),
        (lambda x: x * PYTHON.random(), "outside torch"),
        (lambda x: x * np.random.default_rng().random(), "outside torch"),
        (lambda x: x * np.random.rand(), "outside torch"),
        (lambda x: manual_seed(0) and torch.rand_like(x), "random state"),
        (lambda x: torch.default_generator.manual_seed(1) and torch.rand_like(x), "random state"),
        (lambda x: torch.random.set_rng_state(torch.get_rng_state()) or x + 1, "random state"),
        (rewrite_array, "NumPy array"),
    ],
)
def test_numbers_that_a_replay_cannot_repeat(function, cause):
    manual_seed(0)
    with refused(cause):
        tracelab.trace(function, X)(X)


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        (lambda x: x * (1 + torch.is_grad_enabled()), torch.no_grad),
        (lambda x: x * (1 + is_grad_enabled()), torch.no_grad),
        (lambda x: torch.set_grad_enabled(True) and x * 2, torch.no_grad),
        (lambda x: x * (1 + torch.is_autocast_enabled("cpu")), lambda: torch.autocast("cpu")),
    ],
)
def test_code_that_depends_on_its_callers_mode(function, mode):
    before = dict(vars(torch))
    t = tracelab.trace(function, X)
    assert all(vars(torch)[name] is item for name, item in before.items())
    assert torch.equal(t(X), function(X))
    with mode(), refused("depends on"):
        t(X)


def test_a_block_that_may_take_its_dtype_from_the_caller():
    t = tracelab.trace(torch.autocast("cpu")(lambda x: x @ x.T), X)
    with torch.autocast("cpu", torch.float16), refused("depends on autocast"):
        t(X)


def test_a_hook_on_a_tensor_is_run_if_it_only_looks():
    def program(x, hook):
        y = x * 2
        y.register_hook(hook)
        return y.sum()

    x, seen = X.clone().requires_grad_(), []
    for hook, cause in [(lambda g: seen.append(g), None), (torch.neg, "changes a gradient")]:
        loss = tracelab.trace(program, (x, hook), backward=False)(x, hook)
        assert torch.equal(loss, (X * 2).sum())
        with refused(cause) if cause else contextlib.nullcontext():
            loss.backward()
    assert len(seen) == 1 and x.grad.eq(2).all()
    with refused("hook on an input"):
        tracelab.trace(lambda x: x.register_hook(torch.neg) and x * 2, x)(x)


def test_a_modules_backward_hook_allows_only_the_forward_pass():
    model, x = nn.Linear(4, 4), X.clone().requires_grad_()
    model.register_full_backward_hook(lambda m, given, _: (-given[0],))
    result = tracelab.trace(model, x)(x)
    assert torch.equal(result, model(x))
    with refused("has a backward hook"):
        result.sum().backward()


def test_a_copy_with_other_strides_is_refused_only_where_they_matter():
    def masked(x):
        return x.contiguous() + F.dropout(x)

    def flat(x):
        return F.dropout(x.contiguous().view(-1), training=False) * 2

    other = X.T.contiguous().T
    assert torch.equal(tracelab.trace(flat, X)(other), flat(other))
    with refused("returned its input"):
        tracelab.trace(masked, X)(other)


MODES = [
    contextlib.nullcontext,
    torch.no_grad,
    torch.enable_grad,
    lambda: torch.set_grad_enabled(False),
    lambda: torch.autocast("cpu"),
    lambda: torch.autocast("cpu", enabled=False),
]
STEPS = [
    lambda model, x: model(x),
    lambda model, x: model.first(x),
    lambda model, x: x * 2 if x.requires_grad else x * 3,
    lambda model, x: F.dropout(x) + x.contiguous(),
    lambda model, x: x / model.bank.numel(),
    lambda model, x: x.tanh(),
]


def outcome(function, model, x):
    """The result, and the gradient of the first layer's weight."""
    manual_seed(1)
    y = function(x)
    weight = model.first.weight
    if not (y.requires_grad and weight.requires_grad):
        return y, y.requires_grad, None
    return y, True, torch.autograd.grad(y, weight, torch.ones_like(y), allow_unused=True)[0]


def replays_after_random_changes(seed):
    """Whether the replay ran. If it did, it must have been right."""
    rng = random.Random(seed)
    manual_seed(seed)
    model, plan = Net(), [(*rng.choices(MODES, k=2), rng.choice(STEPS)) for _ in range(3)]

    def program(x):
        total = model.first(x).float()
        for outer, inner, step in plan:
            with outer(), inner():
                x = step(model, x.float())
            total = total + x
        return total

    with rng.choice(MODES)():
        t = tracelab.trace(program, X, backward=False)
    for change in rng.sample([*HARMLESS.values()], 2) + rng.sample([*NOTICED.values()], seed % 2):
        change(model)
    x = rng.choice([torch.randn(3, 4), torch.randn(5, 4), torch.randn(4, 3).T])
    x.requires_grad_(rng.random() < 0.2)
    mode = rng.choice(MODES)
    try:
        with mode():
            found = outcome(t, model, x)
    except ReplayError:
        return False
    torch.clear_autocast_cache()
    with mode():
        expected = outcome(program, model, x)
    torch.testing.assert_close(found[:2], expected[:2], rtol=0, atol=0, msg=f"seed {seed}")
    # Autocast casts a weight once for each block, so its gradient is rounded in other places.
    torch.testing.assert_close(found[2], expected[2], rtol=0.02, atol=0.2, msg=f"seed {seed}")
    return True


@pytest.mark.parametrize("first", range(0, 160, 40))
def test_random_programs_after_random_changes(first):
    ran = [replays_after_random_changes(seed) for seed in range(first, first + 40)]
    assert 8 <= sum(ran) < len(ran)


FACTOR, FACTORS = 2.0, {"scale": 2.0}


class Scaler:
    def __init__(self):
        self.scale = 2.0

    def __call__(self, module, args, output):
        return output * self.scale

    def number(self):
        return self.scale

    @staticmethod
    def factor():
        return FACTOR


class Wrapped:
    def __init__(self):
        self._items = {"scale": 2.0}

    def __getattr__(self, name):
        return self._items[name]


class MadeInside:
    def __init__(self):
        self.scale = FACTOR


def helper():
    return 2.0


def scaled_by(table, module, args, output):
    return output * table["scale"]


def set_global(name, value):
    return lambda held, monkeypatch: monkeypatch.setitem(globals(), name, value)


def rescale(held, monkeypatch):
    held.scale = 3.0


def rescale_item(held, monkeypatch):
    held["scale"] = 3.0


class Holding(nn.Module):
    def __init__(self, held, number):
        super().__init__()
        self.held, self.number = held, number

    def forward(self, x):
        return x * self.number(self)


def hooked(hook):
    model = nn.Tanh()
    model.register_forward_hook(hook)
    return model


def holding(number):
    return lambda held: Holding(held, number)


def an_optimizer():
    return torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=2.0)


# What is held, the model that depends on it, and the change.
ROUNDABOUT = {
    "a hook object": (Scaler, hooked, rescale),
    "a hook that is a method": (Scaler, lambda held: hooked(held.__call__), rescale),
    "a partial hook": (FACTORS.copy, lambda held: hooked(partial(scaled_by, held)), rescale_item),
    "a hook's global": (
        list,
        lambda _: hooked(lambda m, i, o: o * FACTOR),
        set_global("FACTOR", 3),
    ),
    "a hook's dict": (
        list,
        lambda _: hooked(lambda m, i, o: o * FACTORS["scale"]),
        lambda _, monkeypatch: monkeypatch.setitem(FACTORS, "scale", 3),
    ),
    "__getattr__": (
        Wrapped,
        holding(lambda m: m.held.scale),
        lambda h, _: h._items.update(scale=3),
    ),
    "a UserDict": (
        lambda: collections.UserDict(FACTORS),
        holding(lambda m: m.held["scale"]),
        rescale_item,
    ),
    "vars": (Scaler, holding(lambda m: sum(vars(m.held).values())), rescale),
    "a method's owner": (Scaler, lambda h: Holding(h.number, lambda m: m.held()), rescale),
    "a static method": (list, holding(lambda m: Scaler.factor()), set_global("FACTOR", 3)),
    "a constructor": (list, holding(lambda m: MadeInside().scale), set_global("FACTOR", 3)),
    "a new helper": (list, holding(lambda m: helper()), set_global("helper", lambda: 3)),
    "a learning rate": (
        an_optimizer,
        holding(lambda m: m.held.param_groups[0]["lr"]),
        lambda held, _: held.param_groups[0].update(lr=3),
    ),
    "a distribution": (
        lambda: torch.distributions.Normal(torch.ones(4), 1),
        holding(lambda m: m.held.mean),
        lambda held, _: setattr(held, "loc", torch.zeros(4)),
    ),
    "an order": (
        lambda: collections.OrderedDict(a=2, b=3),
        holding(lambda m: next(iter(m.held.values()))),
        lambda held, _: held.move_to_end("a"),
    ),
    "one more buffer": (
        nn.Identity,
        holding(lambda m: 2 + len(list(m.buffers()))),
        lambda held, _: held.register_buffer("extra", torch.ones(1)),
    ),
}


@pytest.mark.parametrize("name", ROUNDABOUT)
def test_a_change_that_the_code_reads_in_a_roundabout_way(name, monkeypatch):
    make, build, change = ROUNDABOUT[name]
    t = tracelab.trace(model := build(held := make()), X)
    assert torch.equal(model(X), t(X))
    change(held, monkeypatch)
    assert not torch.equal(model(X), t.output)
    with pytest.raises(ReplayError, match="pinned by"):
        t(X)
