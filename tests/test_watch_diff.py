"""`w.diff` names the step and the cause that were planted in one of two runs."""

import copy
import json
import random
import zipfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, lr_scheduler

import tracelab
from tracelab.facts.loop import history

FIXTURES = Path(__file__).parent / "fixtures"
PARTS = ("model", "optimizer", "scheduler", "random", "position")


class Job:
    """A training script that can stop and resume. `at` has, by step, something to do before it."""

    def __init__(self, seed=0, make=lambda groups: Adam(groups, 0.01), dropout=0.2):
        torch.manual_seed(0)
        self.x, self.y = torch.eye(8)[torch.randint(8, (20, 6))], torch.randint(3, (20, 6))
        torch.manual_seed(seed)
        self.model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Dropout(dropout), nn.Linear(8, 3))
        self.optimizer = make([{"params": self.model[at].parameters()} for at in (0, 3)])
        self.scheduler = lr_scheduler.LambdaLR(self.optimizer, lambda step: 0.9**step)
        self.position, self.factor, self.clears = 0, 1.0, True

    def run(self, steps=12, at=(), is_watched=True):
        with tracelab.watch(self.model) if is_watched else nullcontext() as w:
            for step in range(steps):
                step in at and at[step](self)
                self.clears and self.optimizer.zero_grad()
                x, y = self.x[self.position], self.y[self.position]
                (self.factor * F.cross_entropy(self.model(x), y)).backward()
                self.optimizer.step()
                self.scheduler.step()
                self.position += 1
        return w


def resumed(without=(), stop=5, steps=7):
    (first := Job()).run(stop, is_watched=False)
    random_state, job = torch.get_rng_state(), Job()
    for name in {*PARTS[:3]}.difference(without):
        getattr(job, name).load_state_dict(copy.deepcopy(getattr(first, name).state_dict()))
    if "optimizer" in without and "scheduler" not in without:
        set_rates(job, *first.scheduler.get_last_lr())
    if "random" not in without:
        torch.set_rng_state(random_state)
    job.position = 0 if "position" in without else first.position
    return job.run(steps)


def set_rates(job, *rates):
    for group, rate in zip(job.optimizer.param_groups, rates):
        group["lr"] = rate


@pytest.fixture(scope="module")
def whole():
    return Job().run()


@torch.no_grad()
def clip_from_now_on(job):
    job.optimizer.register_step_pre_hook(
        lambda *_: nn.utils.clip_grad_value_(job.model.parameters(), 1e-3)
    )


def halve_the_moments(job):
    for state in job.optimizer.state.values():
        state["exp_avg"] /= 2


# One-hot rows in another order have the same sum and the same norm.
CHANGES = {
    "other inputs": ("batch", "other inputs", lambda job: setattr(job, "x", job.x.roll(1, 2))),
    "other labels": ("batch", "labels", lambda job: setattr(job, "y", (job.y + 1) % 3)),
    "a draw": ("random state", "dropout", lambda job: torch.rand(1)),
    "a rate": ("learning rate", "is 0.5 against", lambda job: set_rates(job, 0.5, 0.5)),
    "one group's rate": ("learning rate", "groups", lambda job: set_rates(job, 1e-5)),
    "a reset": ("optimizer", "empty in the first", lambda job: job.optimizer.state.clear()),
    "other moments": ("update", "optimizer's state", halve_the_moments),
    "clipping": ("clipping", "Only the first run is seen to clip", clip_from_now_on),
    "no zero_grad": ("gradient", "zero_grad", lambda job: setattr(job, "clears", False)),
    "a factor": ("loss", "no cause shows", lambda job: setattr(job, "factor", 2.0)),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_at_some_step(name, whole):
    (reason, words, change), step = CHANGES[name], random.Random(name).randrange(1, 11)
    found = Job().run(at={step: change}).diff(whole)
    assert (found.step, found.other_step, found.reason) == (step, step, reason), found
    assert words in found.message and repr(found).startswith(f"The runs part at step {step}.")


def test_other_weights_and_other_settings(whole):
    assert ((found := whole.diff(Job(seed=1).run())).step, found.reason) == (0, "weights")
    (job := Job()).model[0].weight.data[3] *= 2
    assert ((found := whole.diff(job.run())).step, found.reason) == (0, "weights")
    found = whole.diff(Job(make=lambda groups: SGD(groups, 0.01)).run())
    assert (found.step, found.reason) == (0, "optimizer") and "Adam against SGD" in found.message
    found = whole.diff(Job(make=lambda groups: Adam(groups, 0.01, weight_decay=0.1)).run())
    assert (found.step, found.reason) == (0, "optimizer")
    assert "weight_decay is 0 against 0.1" in found.message


def test_a_limit_of_clipping_is_a_cause_only_where_the_gradient_exceeds_it(tmp_path):
    def clipped(limit, at=()):
        job = Job(make=lambda groups: Adam(groups, 5e-5))
        job.optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(job.model.parameters(), max_norm=limit) and None
        )
        return job.run(6, at)

    tight = tracelab.load(clipped(0.01).save(tmp_path / "w"))
    found = clipped(0.1).diff(tight)
    assert found.reason == "clipping" and "clipped to 0.1 against 0.01" in found.message
    loose = clipped(100)
    assert loose.diff(clipped(200)).step is None
    assert loose.diff(clipped(200, {3: halve_the_moments})).reason != "clipping"


def test_equal_runs_say_what_was_not_compared(whole):
    found = whole.diff(Job().run(8))
    assert (found.step, found.reason) == (None, None) and "over 8 steps" in found.message
    assert "Not compared: steps 8 to 11 of the first run." in repr(found)
    unused = Job(dropout=0).run(at={3: lambda job: torch.rand(1)})
    assert Job(dropout=0).run().diff(unused).step is None


@pytest.mark.parametrize("steps", [3, 7, 9])
def test_a_faithful_resume_has_no_difference(whole, steps):
    part = resumed(steps=steps)
    assert whole.diff(part).step is None and part.diff(whole).step is None
    assert "second run is taken to resume at step 5 of the first" in repr(whole.diff(part))
    assert whole.diff(part, offset=4).step == 4


@pytest.mark.parametrize(
    ("without", "step", "reason"),
    [
        (["model"], 5, "weights"),
        (["optimizer"], 5, "optimizer"),
        (["scheduler"], 6, "learning rate"),  # The optimizer has the rate of the first step.
        (["random"], 5, "random state"),
        (["position"], 5, "batch"),
        (PARTS[1:], 5, "batch"),
    ],
)
def test_what_a_resume_forgot(whole, without, step, reason, tmp_path):
    part = resumed(without)
    found = whole.diff(part)
    assert (found.step, found.other_step, found.reason) == (step, step - 5, reason), found
    assert (part.diff(whole).step, part.diff(whole).reason) == (step - 5, reason)
    a, b = (tracelab.load(w.save(tmp_path / name)) for w, name in ((whole, "a"), (part, "b")))
    assert repr(a.diff(b)) == repr(found) and a.diff(b)._row().offset == 5
    if len(without) > 1:
        for words in ("random state", "learning rate", "optimizer's state"):
            assert words in found.message


def test_round_off_hides_no_later_cause(whole):
    nudge = {2: lambda job: setattr(job, "factor", 1 + 3e-7)}
    drifting = Job().run(at=nudge)
    assert ((found := whole.diff(drifting)).step, found.reason) == (2, "round-off")
    assert whole.diff(drifting, rtol=1e-4).step is None
    found = whole.diff(Job().run(at=nudge | {9: CHANGES["other labels"][2]}))
    assert (found.step, found.reason) == (9, "batch") and "From step 2" in found.message


def test_a_long_run_keeps_its_start_and_its_end(monkeypatch):
    monkeypatch.setattr(history, "_MOST_ROWS", 10)
    a, b = Job().run(20), Job().run(20, {18: CHANGES["other inputs"][2]})
    assert len(list(a._history.ledger)) <= 10
    assert ((found := a.diff(b)).step, found.reason) == (18, "batch")


def with_manifest(w, folder, edit):
    with zipfile.ZipFile(w.save(folder / "w")) as zipped:
        edit(manifest := json.loads(zipped.read("trace.json")))
    with zipfile.ZipFile(folder / "edited", "w") as zipped:
        zipped.writestr("trace.json", json.dumps(manifest))
    return tracelab.load(folder / "edited")


@pytest.mark.parametrize("version", [1, 2])
def test_a_file_without_losses_opens_and_is_not_called_equal(version):
    old = tracelab.load(FIXTURES / f"v{version}-watch.tracelab")
    assert old.spikes == {} and "at step" in str(old)
    with pytest.raises(ValueError, match="no step in common"):
        old.diff(old)


def test_a_file_without_a_ledger_is_compared_by_its_curve(whole, tmp_path):
    old = with_manifest(whole, tmp_path, lambda manifest: manifest.pop("ledger"))
    assert "has not recorded it: a few of the weights, the batch" in repr(old.diff(whole))
    assert old.diff(Job().run(at={4: CHANGES["other labels"][2]})).step == 4


def test_bad_arguments(whole):
    with pytest.raises(ValueError, match="no step in common"):
        whole.diff(whole, offset=12)
    with pytest.raises(TypeError, match="another watch"):
        whole.diff("b.tracelab")


@pytest.mark.parametrize("column", ["", "AAAA", 3])
def test_a_damaged_ledger_is_refused(whole, column, tmp_path):
    with pytest.raises(ValueError, match="edited"):
        with_manifest(whole, tmp_path, lambda manifest: manifest["ledger"].update(loss=column))
