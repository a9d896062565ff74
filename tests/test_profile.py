"""A profile's bytes against the allocator's own, and planted leaks and slow lines."""

import collections
import contextlib
import functools
import gc
import json
import runpy
import subprocess
import sys
import time

import pytest
import torch
from programs import costly_steps
from programs.costly_steps import allocator_peak, mlp, training
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import tracelab
from tracelab.profiler import schedule
from tracelab.profiler.census import live_storages


@pytest.fixture(autouse=True)
def little_to_do(monkeypatch):
    """What other tests have left is then neither counted nor searched."""
    gc.collect()
    gc.freeze()
    monkeypatch.setattr(schedule, "_MOST_ROUNDS", 3)


def other_bytes():
    return sum(storage.nbytes() for storage in live_storages().values())


def alarms(p):
    return [finding for finding in p.findings if finding.severity != "note"]


@pytest.mark.parametrize("build", costly_steps.STEPS)
def test_the_peak_is_the_allocators_at_this_size_and_at_eight_times_it(build):
    peaks, others = [allocator_peak(lambda n=n: build(n)) for n in (8, 64)], other_bytes()
    p = tracelab.profile(build(8))
    assert p.peak_bytes - others == pytest.approx(peaks[0], rel=0.002)
    assert sum(block.bytes for block in p.blocks) == p.peak_bytes and not alarms(p)
    unexplained = [b for b in p.blocks if b.kind == "unseen" or not (b.source or b.holder)]
    assert sum(block.bytes for block in unexplained) <= others
    model = tracelab.predict_memory(costly_steps.at_any_size(build))
    assert model.peak_bytes(64) - others == pytest.approx(peaks[1], rel=0.03)
    assert model.largest_size(model.peak_bytes(64)) == 64 and model.largest_size(1) == 0


def test_each_kind_of_block_has_the_bytes_that_torch_gives_it():
    model, x = nn.Sequential(mlp(32, 2), nn.BatchNorm1d(32)), torch.randn(4000, 32)
    optimizer, saved = torch.optim.Adam(model.parameters()), {}

    def step():
        hidden = model(x).exp()
        spare = torch.ones(10**6)
        hidden.sum().backward()
        optimizer.step()
        return spare

    p, kinds = tracelab.profile(step), collections.Counter()
    for block in p.blocks:
        kinds[block.kind] += block.bytes
    weights = sum(each.nbytes for each in model.parameters())
    assert (kinds["weight"], kinds["gradient"]) == (weights, weights)
    assert kinds["buffer"] == sum(each.nbytes for each in model.buffers())
    assert kinds["optimizer state"] == 2 * weights + 4 * len(list(model.parameters()))
    largest = p.blocks[0]
    assert (largest.kind, largest.holder) == ("held by a name", "spare")
    assert largest.source.text == "torch.ones(10**6)"
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: saved.setdefault(t.data_ptr(), t), id
    )
    with hooks:
        model[0](x)
    inner = sum(each.nbytes for each in saved.values() if each.shape == x.shape) - x.nbytes
    assert p.checkpointing["0"] == inner
    assert {b.module for b in p.blocks if "backward of gelu" in b.holder} == {"0.0", "0.2"}


def test_the_module_that_saves_most_is_the_one_whose_checkpoint_helps_most():
    def build(wrapped=None):
        model, x = (
            nn.Sequential(mlp(16, 2), mlp(16, 6), mlp(16, 3), mlp(16, 4)),
            torch.randn(999, 16),
        )
        if wrapped:
            inner = model[int(wrapped)].forward
            model[int(wrapped)].forward = lambda h: checkpoint(inner, h, use_reentrant=False)
        return training(model, lambda: model(x).sum())

    ranking = list(tracelab.profile(build()).checkpointing)
    assert ranking[0] == min("0123", key=lambda path: allocator_peak(lambda: build(path))) == "1"


def test_it_leaves_the_steps_as_they_would_be_and_holds_no_tensor():
    def run(with_profile):
        torch.manual_seed(0)
        model, losses = nn.Sequential(mlp(8), nn.Dropout()), []
        inner = training(model, lambda: model(torch.randn(4, 8)).square().mean())
        step = lambda: (inner(), losses.append(float(model[0][0].bias.detach().sum())))  # noqa: E731
        return losses, tracelab.profile(step) if with_profile else [step() for _ in range(12)]

    before, call = other_bytes(), nn.Module.__call__
    losses, p = run(True)
    assert losses == run(False)[0] and nn.Module.__call__ is call
    assert other_bytes() == before and p.peak_bytes


class Parts:
    def __init__(self):
        self.model, self.x, self.y = mlp(32, 1), torch.randn(64, 32), torch.randint(32, (64,))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.01)
        self.kept, self.log, self.total = [], collections.defaultdict(list), 0
        self.window, self.state = collections.deque(maxlen=50), torch.zeros(64, 32)

    def loss(self):
        return F.cross_entropy(self.model(self.x), self.y)

    def trained(self):
        self.optimizer.zero_grad()
        (loss := self.loss()).backward()
        self.optimizer.step()
        return loss


def keeps_losses(s):
    loss = s.trained()
    s.kept.append(loss)


def adds_losses(s):
    s.total += s.trained()


def evaluates_with_a_graph(s):
    s.log["scores"].append(s.model(s.x).softmax(1))


def keeps_a_view(s):
    with torch.no_grad():
        s.kept.extend([s.model(s.x)[0, :2]])


def carries_a_state(s):
    s.state = torch.tanh(s.model(s.x) + s.state)


def caches_by_number(s):
    s.log[len(s.log)] = s.model(s.x)


LEAKS = {
    keeps_losses: ("s.kept.append(loss)", ".kept"),
    adds_losses: ("s.total += s.trained()", ".total"),
    evaluates_with_a_graph: ('s.log["scores"].append(s.model(s.x).softmax(1))', ".log['scores']"),
    keeps_a_view: ("s.kept.extend([s.model(s.x)[0, :2]])", ".kept"),
    carries_a_state: ("torch.tanh(s.model(s.x) + s.state)", ".state"),
    caches_by_number: ("s.log[len(s.log)] = s.model(s.x)", ".log"),
}


@pytest.mark.parametrize("step", LEAKS)
def test_a_leak_has_its_line_and_its_holder(step):
    parts, (line, holder) = Parts(), LEAKS[step]
    (finding,) = alarms(p := tracelab.profile(lambda: step(parts)))
    assert (finding.kind, finding.source.text) == ("leak", line) and p.findings[0] is finding
    assert finding.message.startswith(f"`parts{holder}`")
    if step is keeps_a_view:
        assert "The view has 8 B, but all 8 KB" in finding.message


@pytest.mark.parametrize(
    "step",
    [
        lambda s: s.kept.append(s.trained().item()),
        lambda s: s.kept.append(s.trained().detach()),
        lambda s: s.loss().backward(),
        lambda s: s.window.append(s.trained()),
        lambda s: setattr(s, "kept", [*s.kept[-3:], s.loss()]),
        lambda s: setattr(s, "state", torch.tanh(s.model(s.x) + s.state.detach())),
    ],
)
def test_what_is_bounded_or_has_no_graph_is_no_leak(step):
    parts = Parts()
    assert not [f for f in tracelab.profile(lambda: step(parts)).findings if f.kind == "leak"]


def test_the_compilers_tensors_with_symbolic_sizes_take_no_memory():
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    before = tracelab.profile(lambda: torch.ones(2)).peak_bytes
    left_over = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.ones(80, 90))
    assert isinstance(left_over.shape[0], torch.SymInt)
    assert tracelab.profile(lambda: torch.ones(2)).peak_bytes <= before


class Shared:
    rows = []  # noqa: RUF012


def joins(s):
    s.state = torch.cat([s.state, s.x])


def hooks(s):
    noise = s.x.clone()
    s.model[0].weight.register_hook(lambda gradient: gradient + noise[0])


def caches(s):
    s.cached(s.x + 1)


def keeps_rows(s):
    s.kept += list(s.x * 2)


@pytest.mark.parametrize(
    ("step", "holder"),
    [
        (joins, "parts.state"),
        (hooks, "parts.model.0.weight"),
        (caches, "parts.cached"),
        (keeps_rows, "parts.kept"),
        (lambda s: s.kept.append(s.x.exp().numpy()), "parts.kept"),
        (lambda s: Shared.rows.append(s.x.exp()), "Shared.rows"),
    ],
)
def test_whatever_grows_is_a_note_with_its_holder(step, holder):
    parts = Parts()
    parts.cached = functools.cache(len)
    first = tracelab.profile(lambda: step(parts)).findings[0]
    Shared.rows.clear()
    assert first.severity == "note" and first.message.startswith(f"`{holder}")
    assert "grows by 8 KB with each step" in first.message


def test_a_global_of_another_module_is_named(tmp_path):
    (file := tmp_path / "other.py").write_text("kept = []\ndef keep(x): kept.append(x.exp())")
    keep, x = runpy.run_path(str(file))["keep"], torch.ones(9, requires_grad=True)
    (finding,) = alarms(tracelab.profile(lambda: keep(x)))
    assert finding.message.startswith("`kept` keeps") and finding.source.line == 2


def pause():
    time.sleep(0.04)


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, gradient):
        pause()
        return gradient


class SlowData(torch.utils.data.Dataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        time.sleep(0.041)
        return torch.ones(32)


def hooked(tensor):
    tensor.register_hook(lambda _: time.sleep(0.043))
    return tensor


def slow_batches():
    while True:
        time.sleep(0.042)
        yield torch.ones(1, 32)


# A sleep is the planted cost. It dwarfs the rest, so no test depends on the machine's speed.
SLOW = {
    "time.sleep(0.04)": ("forward", lambda s, _: (s.loss() + (pause() or 0)).backward()),
    "SlowBackward.apply(s.loss())": (
        "backward",
        lambda s, _: SlowBackward.apply(s.loss()).backward(),
    ),
    "time.sleep(0.043)": ("backward", lambda s, _: hooked(s.loss() * 2).mul(2).backward()),
    "time.sleep(0.044)": (
        "other",
        lambda s, _: (
            s.model.state_dict(),
            json.dumps({0}, indent=1, default=lambda _: time.sleep(0.044)),
            s.trained(),
        ),
    ),
    "time.sleep(0.041)": ("loader", lambda s, _: s.model(*DataLoader(SlowData())).sum().backward()),
    "time.sleep(0.042)": ("loader", lambda s, batches: s.model(next(batches)).sum().backward()),
}


@pytest.mark.parametrize("line", SLOW)
def test_a_slow_line_is_named_first_in_its_phase(line):
    (phase, step), parts, batches = SLOW[line], Parts(), slow_batches()
    p = tracelab.profile(lambda: step(parts, batches))
    assert p.findings[0].source.text == line and max(p.phases, key=p.phases.get) == phase
    assert p.findings[0].kind == ("slow-loader" if phase == "loader" else "slow-expression")
    assert sum(p.phases.values()) == pytest.approx(p.seconds) and p.seconds > 0.04


def test_loops_are_counted_by_line():
    rows = torch.randn(300, 4)
    p = tracelab.profile(lambda: [row.sum().item() for row in rows])
    assert {e.source.text: e.calls for e in p.expressions}["row.sum().item()"] == 300
    sync = next(finding for finding in p.findings if finding.kind == "host-sync")
    assert sync.source.text == "row.sum().item()" and "300 times" in sync.message


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """A trainer that is installed, so none of its lines is the user's."""
    (folder := tmp_path_factory.mktemp("env") / "site-packages").mkdir()
    (folder / "trainer.py").write_text(
        "import time\n"
        "def backward(loss): loss.backward()\n"
        "def update(optimizer): optimizer.step()\n"
        "def log(): time.sleep(0.03)\n"
    )
    return runpy.run_path(str(folder / "trainer.py"))


def test_backward_and_update_through_a_library_are_not_the_callers_python(library):
    model, x = nn.Linear(1024, 1024), torch.randn(256, 1024)
    optimizer = torch.optim.Adam(model.parameters())

    def step():
        library["backward"](model(x).sum())
        library["update"](optimizer)

    p = tracelab.profile(step)
    linear = next(each for each in p.expressions if each.name == "linear")
    assert linear.share * p.seconds > (p.phases["forward"] + p.phases["backward"]) * 0.7
    assert "Python" not in {each.name for each in p.expressions}


def test_a_call_that_runs_the_whole_step_is_not_its_slow_line(library):
    assert tracelab.profile(library["log"]).findings[0].source.text == "time.sleep(0.03)"


@pytest.mark.parametrize(
    ("count", "said"),
    [
        (lambda step: 50 * (step == 4), None),
        (lambda step: 50 if step in (3, 4) else 2, None),
        (lambda step: 10 + step, "14 times in one step. In 5 steps it ran from 11 to 21 times"),
    ],
)
def test_a_count_of_one_step_is_not_given_for_each(count, said):
    x, steps = torch.ones(()), iter(range(12))
    p = tracelab.profile(lambda: [x.item() for _ in range(count(next(steps)))])
    syncs = [" ".join(each.message.split()) for each in p.findings if each.kind == "host-sync"]
    assert [said in each for each in syncs] == [True] * bool(said)
    assert [each.calls for each in p.expressions] == [count(6)] * bool(count(6))


def test_what_grows_in_every_other_step_does_not_grow_with_each():
    kept, steps = [], iter(range(12))
    p = tracelab.profile(lambda: next(steps) % 2 and kept.append(torch.ones(2048)))
    assert "grows by 8 KB with some steps" in p.findings[0].message


@pytest.mark.parametrize("fake", [False, True])
def test_meta_and_fake_tensors_give_an_estimate_that_says_so(fake):
    truth = allocator_peak(lambda: costly_steps.perceptron(2000))
    with (mode := torch._subclasses.FakeTensorMode() if fake else torch.device("meta")):
        step = costly_steps.perceptron(2000)
    with mode if fake else contextlib.nullcontext():
        p = tracelab.profile(step)
    assert p.is_estimate and p.seconds is None and "an estimate of" in str(p)
    assert p.peak_bytes == pytest.approx(truth, rel=0.05)


def test_it_refuses_inside_another_profiler_and_leaves_that_whole(capfd):
    with torch.profiler.profile() as outer:
        torch.ones(2).sin()
        for call in (tracelab.profile, tracelab.predict_memory):
            with pytest.raises(RuntimeError, match="Another profiler is running"):
                call(lambda *_: torch.ones(2).tan())
        torch.ones(2).cos()
    assert {"aten::sin", "aten::cos"} <= {event.name for event in outer.events()}
    capfd.readouterr()
    tracelab.profile(costly_steps.perceptron(2))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("last", [0, 1, 2, 3, 4, 10])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_ctrl_c_keeps_what_it_has_and_an_error_goes_on_up(last, error):
    inner, turns, call = costly_steps.perceptron(2), iter(range(99)), nn.Module.__call__

    def step():
        inner()
        if next(turns) == last:
            raise error

    with contextlib.suppress(ZeroDivisionError):
        p = tracelab.profile(step)
        assert error is KeyboardInterrupt and f"It ended after {last} of" in str(p)
        assert (bool(p.peak_bytes), bool(p.seconds)) == (last > 1, last > 2)
    assert nn.Module.__call__ is call and not torch._C._len_torch_function_stack()
    assert not torch._C._autograd._profiler_enabled()


@pytest.mark.parametrize(
    ("step_at", "reason"),
    [
        (lambda n: torch.ones(2**n, 99).exp(), "does not grow evenly"),
        (lambda n: torch.ones(9999).exp(), "Does the step use its argument"),
    ],
)
def test_a_prediction_that_fails_its_own_test_is_refused(step_at, reason):
    with pytest.raises(RuntimeError, match=reason):
        tracelab.predict_memory(step_at)


def test_a_saved_profile_is_the_same(tmp_path):
    parts = Parts()
    p = tracelab.profile(lambda: keeps_losses(parts))
    loaded = tracelab.load(p.save(tmp_path / "step.tracelab"))
    assert isinstance(loaded, tracelab.Profile) and str(loaded) == str(p) and len(str(p)) <= 4000
    assert (loaded.blocks, loaded.expressions) == (p.blocks, p.expressions)


SCRIPT = """
import torch
model, losses = torch.nn.Linear(64, 64), []
{optimizer}
for step in range(1000):
    loss = model(torch.ones(500, 64)).square().mean()
    {training}
    losses.append(loss)
    print(step)
    torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.parametrize(
    ("optimizer", "training"),
    [("sgd = torch.optim.SGD(model.parameters(), 0.1)", "loss.backward(); sgd.step()"), ("", "")],
)
def test_the_command_profiles_a_script_and_keeps_its_files(optimizer, training, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT.format(optimizer=optimizer, training=training))
    (tmp_path / "model.pt").write_text("precious")
    words = [sys.executable, "-m", "tracelab", "profile", "train.py", "--json", "-o", "out"]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(done.stdout)
    assert done.returncode == 1 and (tmp_path / "model.pt").read_text() == "precious"
    assert report["findings"][0]["source"]["text"] == "losses.append(loss)"
    assert report["peak_bytes"] == tracelab.load(tmp_path / "out").peak_bytes > 500 * 64 * 4
    assert "12 to 20 of its steps" in done.stderr


def test_compiled_code_stays_compiled_and_its_break_is_heard_once():
    graphs, runs, x = [], [], torch.ones(4)

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *args: (runs.append(graph), graph(*args))[1]

    @torch.compile(backend=backend)
    def branch(x):
        return x.cos() if x.sin().sum() > 0 else x

    first, second = (tracelab.profile(lambda: branch(x)) for _ in range(2))
    assert len(graphs) == 2 and len(runs) == 2 * 24
    assert [each.kind for each in first.findings] == ["graph-break"]
    assert "torch.compiler.reset()" in second.findings[0].message
