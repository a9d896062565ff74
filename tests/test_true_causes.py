"""A finding names a cause only on evidence, and its fix works."""

import functools
import math
import re

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from test_check_command import check  # noqa: F401  (A fixture.)
from torch import nn
from torch.autograd import Variable
from torch.nn.utils import prune
from torch.utils.checkpoint import checkpoint

import tracelab

X, Y = torch.linspace(-1, 1, 24).view(6, 4).sin(), torch.arange(6) % 3


def alarms(t):
    return [each for each in t.findings if each.severity != "note"]


def mlp():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))


def trained(loss_of, optimizer, steps=3):
    with tracelab.record() as t:
        for step in range(steps):
            optimizer.zero_grad()
            loss_of(step).backward()
            optimizer.step()
    return t


def error_of(function, *args):
    with pytest.raises((RuntimeError, IndexError)):
        tracelab.trace(function, args)
    return tracelab.last().findings[0]


# NaN and inf.


@pytest.mark.parametrize(
    ("function", "x", "overflows"),
    [
        (torch.logdet, torch.ones(2, 2), False),
        (torch.lgamma, torch.zeros(2), False),
        (torch.erfinv, torch.ones(2), False),
        (lambda x: torch.xlogy(1.0, x), torch.zeros(2), False),
        (lambda x: 1.0 // x, torch.zeros(2), False),
        (lambda x: x**-2, torch.zeros(2), False),
        (lambda x: x.sum() + math.inf, torch.zeros(2), False),
        (lambda x: x @ x, torch.full((2, 2), 1e30), True),
        (lambda x: x**2, torch.full((2,), 1e30), True),
        (torch.sum, torch.full((2,), 3e38), True),
        (lambda x: x.half(), torch.full((2,), 1e6), True),
    ],
)
def test_an_overflow_is_what_float64_would_not_show(function, x, overflows):
    (finding,) = alarms(tracelab.trace(function, x))
    assert ("outgrown" in finding.message) == overflows
    wide = function(x.double())
    assert wide.dtype != torch.float64 or bool(wide.isfinite().all()) == overflows


@pytest.mark.parametrize(
    ("fill", "diagonal", "keep", "said"),
    [
        (math.inf, 1, "auto", "A row that holds +inf"),
        (-math.inf, 0, "auto", "masked everywhere has"),
        (math.inf, 1, "stats", "masked everywhere, or that holds +inf"),
    ],
)
def test_the_sign_of_inf_before_a_softmax(fill, diagonal, keep, said):
    hidden = torch.ones(6, 4).triu(diagonal).bool()
    t = tracelab.trace(lambda x: x.masked_fill(hidden, fill).softmax(-1), X, keep=keep)
    assert said in t.findings[0].message


@pytest.mark.parametrize("function", [torch.log, torch.rsqrt, torch.sqrt, lambda x: x**-0.5])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_the_clamp_for_a_negative_input_gives_finite_numbers(function, dtype):
    x = torch.tensor([-1e-3, 1.0], dtype=dtype)
    least = float(re.search(r"min=(.*)\)", tracelab.trace(function, x).findings[0].fix)[1])
    assert function(x.clamp(min=least)).isfinite().all()


@pytest.mark.parametrize(
    ("power", "numbers", "said"),
    [(2.0, [-2.0, 0.5, 0.0], "negative base"), (0.5, [2.0, 0.0], "infinite at 0")],
)
def test_a_learned_exponent(power, numbers, said):
    exponent, x = (torch.tensor(each, requires_grad=True) for each in (power, numbers))
    assert said in tracelab.trace(lambda: x.pow(exponent).sum()).findings[0].message


def test_nan_in_targets_that_are_masked_after_use():
    model, targets = nn.Linear(4, 1), X[:, :1].clone()
    targets[2] = math.nan
    known = ~targets.isnan()
    (finding,) = alarms(tracelab.trace(lambda: (model(X) - targets).square()[known].mean()))
    assert "NaN from targets" in finding.message and "pass is finite" not in finding.message
    assert not alarms(tracelab.trace(lambda: (model(X)[known] - targets[known]).square().mean()))


# Updates.


@pytest.mark.parametrize(("scale", "skipped"), [(2.0**24, True), (1.0, False)])
def test_a_scaler_skips_inside_a_fused_optimizer(scale, skipped):
    model, scaler = mlp(), torch.amp.GradScaler("cpu", scale)
    optimizer, before = torch.optim.AdamW(model.parameters(), fused=True), model[0].weight.clone()
    with tracelab.record() as t:
        for _ in range(2):
            optimizer.zero_grad()
            loss = (model(X).half() - 10).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert model[0].weight.equal(before) == skipped and not alarms(t)
    assert [update.skipped for step in t.steps for update in step.updates] == [skipped] * 2


@pytest.mark.parametrize("start", [0.0, 1.0])
def test_an_optimizer_that_has_converged_loses_nothing_in_rounding(start):
    weight = nn.Parameter(torch.full((2,), start + 1e-9, dtype=torch.float64))
    optimizer = torch.optim.LBFGS([weight])

    def closure():
        optimizer.zero_grad()
        (loss := (weight - start).square().sum()).backward()
        return loss

    with tracelab.record() as t:
        for _ in range(3):
            optimizer.step(closure)
    assert not alarms(t) and not any("rounding" in each.message for each in t.findings)


class Forgetful(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight = weight - 0.1 * weight.grad


@pytest.mark.parametrize(
    ("kind", "rate", "said"),
    [
        (Forgetful, 0.1, "writes to none"),
        (torch.optim.SGD, 1e-14, "rounding of float32"),
        (functools.partial(torch.optim.Adam, fused=True), 1e-14, "rounding of float32"),
        (torch.optim.SGD, 0.0, "rate is 0"),
    ],
)
def test_why_an_update_changes_nothing(kind, rate, said):
    model = mlp()
    t = trained(lambda _: F.cross_entropy(model(X), Y), kind(model.parameters(), rate))
    (finding,) = alarms(t)
    assert said in finding.message and "float32" not in finding.fix


def test_unused_rows_of_an_embedding_are_not_lost_in_rounding():
    table = nn.Embedding(200, 3).bfloat16()
    optimizer = torch.optim.SGD(table.parameters(), 1.0)
    assert not alarms(trained(lambda _: F.cross_entropy(table(Y), Y), optimizer))


@pytest.mark.parametrize(
    ("flat", "severity"), [({0}, "note"), ({2}, "note"), ({0, 1, 2}, "warning")]
)
def test_batches_without_advantage(flat, severity):
    policy, rewards = mlp(), [torch.ones(6) if step in flat else X[:, 0] for step in range(3)]

    def loss_of(step):
        return (-policy(X).log_softmax(1)[:, 0] * (rewards[step] - rewards[step].mean())).mean()

    t = trained(loss_of, torch.optim.Adam(policy.parameters()))
    assert [each.severity for each in t.findings if each.kind == "dead"] == [severity]


def test_one_discarded_pass_does_not_mean_that_nothing_learns():
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with tracelab.record() as t:
        for step in range(3):
            F.cross_entropy(model(X), Y).backward()
            if step == 1:
                optimizer.zero_grad()
            optimizer.step()
            optimizer.zero_grad()
    (finding,) = alarms(t)
    assert finding.kind == "gradients-unused" and "learns anything" not in finding.message


def test_an_eps_that_swamps_the_variance_is_named():
    def vanishing(eps):
        torch.manual_seed(0)
        model = nn.Sequential()
        for _ in range(8):
            model.extend([nn.Linear(16, 16), nn.BatchNorm1d(16, eps), nn.ReLU()])
            nn.init.normal_(model[-3].weight, std=0.05)
        t = tracelab.trace(model, torch.randn(32, 16))
        return [each for each in t.findings if each.kind == "vanishing"]

    (finding,) = vanishing(0.8)
    assert "eps=0.8" in finding.message and finding.op.name == "batch_norm"
    assert not vanishing(1e-5)


@pytest.mark.parametrize("way", ["next input", "difference", "sum", "list"])
def test_a_graph_is_kept_only_if_graphs_pile_up(way):
    model, losses, total = mlp(), [], 0
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracelab.record() as t:
        scores = model(X)
        for _ in range(4):
            optimizer.zero_grad()
            losses.append(F.cross_entropy(scores, Y))
            losses[-1].backward()
            optimizer.step()
            scores = model(X)
            if way == "sum":
                total = total + losses[-1]
            elif way == "difference" and losses[1:]:
                (losses[-1] - losses.pop(0)).item()
        if way == "list":
            torch.stack(losses).mean().item()
    assert [each.kind for each in alarms(t)] == ["graph-kept"] * (way in ("sum", "list"))


# Cuts.


def as_array(h):
    return h.detach().numpy()


def by_a_variable(h):
    squashed = np.tanh(as_array(h))
    return torch.Tensor(squashed)


@pytest.mark.parametrize(
    ("between", "marked"),
    [
        (lambda h: torch.FloatTensor(np.tanh(h.detach().numpy())), "h.detach()"),
        (lambda h: torch.FloatTensor(h.detach().numpy()), "h.detach()"),
        (by_a_variable, "h.detach()"),
        (lambda h: torch.Tensor(h.tolist()), "h.tolist()"),
        (lambda h: Variable(torch.Tensor(h.tolist()), requires_grad=True), "h.tolist()"),
        (lambda h: Variable(h, requires_grad=True), "Variable(h, requires_grad=True)"),
        (lambda h: Variable(h), "Variable(h)"),
        (lambda h: nn.Parameter(h), "nn.Parameter(h)"),
    ],
)
def test_a_cut_that_reaches_no_mode_is_marked_at_its_line(between, marked):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    t = trained(lambda _: F.cross_entropy(model[2](between(model[0](X))), Y), optimizer)
    assert model[0].weight.grad is None
    assert [each.source.text for each in alarms(t) if each.kind == "gradient-cut"] == [marked]


@pytest.mark.parametrize("make", [torch.from_numpy, torch.FloatTensor])
def test_a_log_in_numpy_is_no_part_of_the_next_batch(make):
    model, data, log = mlp(), X.numpy().copy(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracelab.record() as t:
        for _ in range(3):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(make(data.copy())), Y)
            loss.backward()
            optimizer.step()
            log.append(loss.detach().numpy())
    assert not t.findings


def test_data_that_comes_back_from_numpy_has_a_note():
    def function(x):
        return torch.from_numpy(x.numpy() ** 2)

    (note,) = tracelab.trace(function, X.clone()).findings
    assert (note.kind, note.source.text) == ("unseen", "x.numpy()")


def in_a_block(model):
    with torch.inference_mode():
        return model(X)


@torch.no_grad()
def decorated(model):
    return model(X)


def switched_off(model):
    torch.set_grad_enabled(False)
    scores = model(X)
    torch.set_grad_enabled(True)
    return scores


@pytest.mark.parametrize(
    ("run", "fix"),
    [
        (in_a_block, "Move it out of torch.inference_mode()."),
        (decorated, "Move it out of torch.no_grad()."),
        (switched_off, "Find what turns them off."),
    ],
)
def test_the_fix_names_what_turned_the_gradients_off(run, fix):
    model = mlp()
    assert error_of(lambda: run(model).sum().backward()).fix.startswith(fix)


@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_checkpoint_without_a_graph_is_marked():
    model = mlp()

    def block(x):
        return model(x) + 1

    finding = error_of(lambda: checkpoint(block, X, use_reentrant=True).sum().backward())
    assert finding.source.text == "checkpoint(block, X, use_reentrant=True)"


def test_a_frozen_model_is_not_told_to_leave_no_grad():
    model = mlp().requires_grad_(False)
    finding = error_of(lambda: model(X).sum().backward())
    assert "frozen" in finding.message and "no_grad" not in finding.fix


# Layers.


@pytest.mark.parametrize("utility", [prune.l1_unstructured, prune.random_unstructured])
def test_a_utility_of_torch_drops_no_result(utility):
    model = nn.Linear(4, 3)
    with tracelab.record() as t:
        utility(model, "weight", amount=0.5)
        model(X).sum().backward()
    assert not alarms(t)


class WithSpare(nn.Module):
    def __init__(self, make):
        super().__init__()
        self.used = nn.Sequential(nn.Linear(4, 4))
        setattr(self, "spare", make(4, 9))  # noqa: B010

    def forward(self, x):
        return self.used(x)


def test_an_unused_layer_does_not_take_the_line_of_another():
    (finding,) = alarms(tracelab.trace(WithSpare(nn.Linear), X))
    assert finding.kind == "unused" and finding.source is None


# Exceptions.


@pytest.mark.parametrize(("pick", "least"), [(torch.Tensor.__getitem__, -6), (F.embedding, 0)])
def test_the_range_of_an_index(pick, least):
    def look_up(indices):
        return pick(indices, X) if pick is F.embedding else pick(X, indices)

    assert f"{least} or more, and below 6" in error_of(look_up, torch.tensor([1, 7])).fix
    assert len(look_up(torch.tensor([least, 5]))) == 2


@pytest.mark.parametrize(
    ("saved", "wanted", "said"),
    [
        ("module.{}", "{}", "extra prefix 'module.'"),
        ("_orig_mod.module.{}", "{}", "extra prefix '_orig_mod.module.'"),
        ("{}", "module.{}", "lack 'module.'"),
        ("net.{}", "backbone.{}", "'net.' in place of 'backbone.'"),
        ("body._orig_mod.{}", "body.{}", "'_orig_mod.'"),
    ],
)
def test_the_fix_for_a_prefix_makes_the_load_work(saved, wanted, said):
    model = mlp()
    state = {saved.format(key): value for key, value in mlp().state_dict().items()}
    for name in wanted.split(".")[:-1]:
        model = nn.ModuleDict({name: model})
    finding = error_of(lambda: model.load_state_dict(state))
    assert said in finding.message and finding.source.text == "model.load_state_dict(state)"
    model.load_state_dict(eval(re.search(r"\{.*\}", finding.fix)[0], {"state": state}))


def test_other_keys_that_do_not_fit():
    model = mlp()
    whole = {"epoch": 3, "state_dict": model.state_dict()}
    assert error_of(lambda: model.load_state_dict(whole)).fix == "Load checkpoint['state_dict']."
    deeper = nn.Sequential(mlp()[0], nn.Tanh(), nn.Dropout(), nn.Linear(8, 8), nn.Linear(8, 3))
    finding = error_of(lambda: deeper.load_state_dict(model.state_dict()))
    assert "Missing key(s)" in finding.message and not finding.fix


def test_a_strict_load_before_the_first_optimizer(check):  # noqa: F811
    code, output = check(
        "import torch\nmodel = torch.nn.Linear(4, 1)\n"
        "model.load_state_dict(torch.nn.DataParallel(model).state_dict())\n"
    )
    assert code == 1 and "extra prefix 'module.'" in output and "train.py:3\n" in output


def test_a_script_is_not_sent_to_a_notebook(check):  # noqa: F811
    code, output = check("import torch\ntorch.nn.Linear(4, 1)(torch.ones(4)).sum()[0]\n")
    assert code == 1 and "%" not in output


class Branches(nn.Module):
    def __init__(self, runs_both):
        super().__init__()
        self.main, self.tied = nn.Linear(4, 3, bias=False), nn.Linear(4, 3, bias=False)
        self.tied.weight = self.main.weight
        self.aside = nn.Linear(4, 2)
        self.runs_both = runs_both

    def forward(self, x):
        return self.main(x), self.runs_both and self.aside(x)


@pytest.mark.parametrize(
    ("runs_both", "marked"), [(False, "nn.Linear(4, 2)"), (True, "self.aside(x)")]
)
def test_the_parameters_that_ddp_waits_for(runs_both, marked, tmp_path, monkeypatch):
    def two_steps(model):
        for _ in range(2):
            model(X)[0].sum().backward()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    try:
        finding = error_of(two_steps, nn.parallel.DistributedDataParallel(Branches(runs_both)))
        (mended := Branches(runs_both)).aside.requires_grad_(False)
        two_steps(nn.parallel.DistributedDataParallel(mended))
    finally:
        dist.destroy_process_group()
    assert "since aside.weight and aside.bias got no gradient" in finding.message
    assert finding.source.text == marked


@pytest.mark.parametrize(
    ("way", "said", "fix"),
    [
        ("same", "second backward pass from first", "retain_graph"),
        ("grad", "second backward pass from first", "retain_graph"),
        ("other", "Two backward passes", "Add the losses"),
        ("update", "Two backward passes", "forward pass again"),
    ],
)
def test_a_second_backward_pass_is_marked(way, said, fix):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def twice():
        scores = model(X)
        first = scores.square().mean()
        second = first if way in ("same", "grad") else scores.exp().mean()
        torch.autograd.grad(first, model[0].weight) if way == "grad" else first.backward()
        if way == "update":
            optimizer.step()
        second.backward()

    finding = error_of(twice)
    assert said in finding.message and fix in finding.fix
    assert finding.source.text == "second.backward()"


class Stopped(nn.Module):
    def __init__(self, error, at, dim):
        super().__init__()
        self.first, self.last = nn.Linear(4, 8), nn.Linear(8, 3)
        self.error, self.calls_left, self.dim = error, at, dim

    def forward(self, x):
        h = self.first(x).softmax(self.dim)
        if (left := self.calls_left) == 0:
            raise self.error
        self.calls_left = left - 1
        return self.last(h)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
@pytest.mark.parametrize(
    ("at", "dim", "steps", "expected"),
    [
        (0, 1, True, []),
        (3, 1, True, []),
        (3, 0, True, ["samples-mix"]),
        (3, 1, False, ["gradients-unused"]),
    ],
)
def test_the_steps_before_an_interrupt_are_checked(error, at, dim, steps, expected):
    model = Stopped(error, at, dim)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with pytest.raises(error), tracelab.record(diagnose=True) as t:
        while True:
            optimizer.zero_grad()
            F.cross_entropy(model(X), Y).backward()
            if steps:
                optimizer.step()
    assert [each.kind for each in alarms(t)] == expected
    (note,) = (each for each in t.findings if each.severity == "note")
    assert error.__name__ in note.message and note.source.text == "raise self.error"


@pytest.mark.parametrize("error", ["KeyboardInterrupt", "SystemExit(3)"])
@pytest.mark.parametrize(("at", "is_found"), [(0, False), (2, True)])
def test_a_script_that_is_stopped(check, error, at, is_found):  # noqa: F811
    code, output = check(f"""
import torch
model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Softmax(0), torch.nn.Linear(4, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
def stop(*_):
    if step == {at}:
        raise {error}
model[0].register_forward_hook(stop)
for step in range(9):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(torch.randn(6, 4)), torch.arange(6) % 3).backward()
    optimizer.step()
""")
    assert (code == 1) == ("samples-mix" in output) == is_found
    assert not re.search(r"Traceback|\[exception\]|\[unused\]", output)


def refuse_nan(p):
    assert not p.isnan().any()


@pytest.mark.parametrize(
    "use",
    [
        # The first torch.compile in a process turns validation off by default.
        lambda p: torch.distributions.Categorical(logits=p, validate_args=True),
        lambda p: torch.distributions.Normal(p, 1.0, validate_args=True),
        lambda p: torch.multinomial(p, 1),
        lambda p: F.binary_cross_entropy(p, torch.ones_like(p)),
        refuse_nan,
    ],
)
def test_a_nan_that_makes_the_code_raise_is_marked_where_it_began(use):
    with pytest.raises((ValueError, RuntimeError, AssertionError)):
        tracelab.trace(lambda x: use((x.sqrt() + 1).sigmoid()), torch.randn(8, 4))
    raised, began = tracelab.last().findings
    assert (began.kind, began.source.text) == ("non-finite", "x.sqrt()")
    assert "sqrt makes" in raised.message and [r.text for r in raised.related] == ["x.sqrt()"]


def test_a_nan_that_was_handled_is_not_blamed_for_a_later_exception():
    def run(x):
        if (root := x.sqrt()).isnan().any():
            root = root.nan_to_num()
        return {}["missing"]

    with pytest.raises(KeyError):
        tracelab.trace(run, torch.randn(8, 4))
    assert [finding.kind for finding in tracelab.last().findings] == ["exception"]
