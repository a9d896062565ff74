"""A finding names the true cause, and its advice fits the case."""

import math
import re
import subprocess

import pytest
import torch
from corpus import alarms, traced
from forking import forked_python
from torch import nn
from torch.nn import functional as F

import tracelab

X, CLASSES = torch.linspace(-1, 1, 12).view(3, 4), torch.tensor([0, 1, 2])


def only_alarm(function, *args, raises=None):
    (finding,) = alarms(traced(function, args, raises=raises))
    return finding


def stateful(layer, steps=2, update=False, **backward):
    opt, state = torch.optim.SGD(layer.parameters(), lr=0.01), X
    for _ in range(steps):
        opt.zero_grad()
        state = layer(state).tanh()
        state.sum().backward(**backward)
        if update:
            opt.step()


def update_between_passes(layer):
    opt, loss = torch.optim.SGD(layer.parameters(), lr=0.01), layer(layer(X)).sum()
    loss.backward(retain_graph=True)
    opt.step()
    loss.backward()


def nan_in_first_step(layer):
    opt = torch.optim.Adam(layer.parameters())
    for _ in range(3):
        opt.zero_grad()
        h = layer(X)
        (h[:, None] - h[None]).square().sum(-1).sqrt().mean().backward()
        opt.step()


def harmless_comparison(layer):
    h = layer(X)
    keep = h.detach() > 0
    return (h.tanh().detach() * keep * layer.bias).sum()


# fmt: off
CASES = [
    (lambda m: X[torch.tensor([1, 20])], "runs from 1 to 20", "shapes"),
    (lambda m: X.half().masked_fill(X > 0, -1e9), "overflows float16", "one dtype"),
    (lambda m: F.cross_entropy(m(torch.full((3, 4), math.inf)), CLASSES), "full makes", "learning rate"),
    (lambda m: F.cross_entropy(m(X), torch.full((3,), -100)), "Every label is the ignored", "epsilon"),
    (lambda m: F.cross_entropy(m(X), torch.full((3,), -100), reduction="sum"), "Every label", "epsilon"),
    (lambda m: m(X[..., None, None]), "flatten(1)", "in_features=1"),
    (lambda m: m(X)[X > 9].mean(), "mean of nothing", "domain"),
    (lambda m: (m(X) * (X > 9)).sum() / (X > 9).sum(), "selects nothing", "epsilon"),
    (lambda m: m(X).masked_fill(X < 0, -math.inf).softmax(-1), "masked everywhere", "domain"),
    (lambda m: F.mse_loss(m(X), X.log()), "through its target", "weights"),
    (lambda m: nn.BatchNorm2d(4)(m(X)), "(3, 4) comes from linear", "operands"),
    (lambda m: torch.empty(2**50), "ran out of memory", "Check the operands"),
    (lambda m: stateful(m), ".detach() between steps", "Specify retain_graph"),
    (lambda m: stateful(m, update=True, retain_graph=True), "memory grows", "out-of-place"),
    (update_between_passes, "before the update", "out-of-place"),
    (nan_in_first_step, "slope is infinite at 0", "Adam"),
    (harmless_comparison, "detach cuts the output of tanh", "gt cuts"),
    (lambda m: torch.tensor(m(X), requires_grad=True).sum(), "tensor cuts", "no_grad"),
    (lambda m: m(X).sum() + 0.1 * m.weight.norm().item(), "One term of the loss", "no_grad"),
]
# fmt: on
# The cases that end in an exception, by what is said of them.
RAISES = {
    "runs from 1 to 20": IndexError,
    "overflows float16": RuntimeError,
    "flatten(1)": RuntimeError,
    "(3, 4) comes from linear": ValueError,
    "ran out of memory": RuntimeError,
    ".detach() between steps": RuntimeError,
    "before the update": RuntimeError,
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("function", "said", "not_said"), CASES, ids=[case[1] for case in CASES])
def test_the_cause_and_the_advice(function, said, not_said):
    finding = only_alarm(function, nn.Linear(4, 4), raises=RAISES.get(said))
    assert said in finding.message and not_said not in finding.message
    assert finding.message.endswith(finding.fix)


def test_an_infinite_input_is_blamed_and_not_the_layer():
    finding = only_alarm(nn.Linear(4, 4), torch.full((3, 4), math.inf))
    assert finding.message.startswith("The input (3, 4) already holds 12 inf")


def test_idle_layers_are_one_finding():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4)) for _ in range(3)))
    for block in model:
        block[0].spare = nn.Linear(4, 4)
    assert "0.0.spare (Linear), 1.0.spare (Linear) and 2.0.spare" in only_alarm(model, X).message


def test_labels_from_before_the_trace_get_no_note():
    def make_step(model, x, y):
        return lambda: F.cross_entropy(model(x), y).backward()

    step = make_step(nn.Linear(4, 3), X.clone(), CLASSES.clone())
    with tracelab.record() as t:
        step()
    assert t.findings == [] and "y" in [value.name for value in t.inputs]


@pytest.mark.parametrize("probe", [True, False])
@pytest.mark.parametrize("fault", ["overwritten", "twice", "nan"])
def test_a_later_backward_pass_that_goes_wrong_is_a_finding(probe, fault):
    layer = nn.Linear(4, 4)
    t = tracelab.trace(lambda x: layer(x).sigmoid(), X, backward=probe)
    assert t.findings == []
    if fault == "nan":
        (t.output * 0).sqrt().sum().backward()
    else:
        t.output.sum().backward() if fault == "twice" else t.output.detach().add_(1)
        with pytest.raises(RuntimeError):
            t.output.sum().backward()
    (finding,) = t.findings
    assert (finding.severity, finding.source.text) == ("error", "layer(x).sigmoid()")
    assert {"overwritten": "inplace", "twice": "second time", "nan": "NaN"}[
        fault
    ] in finding.message


SCRIPT = """
import bdb, torch, tracelab
w = torch.zeros(2, requires_grad=True)
def run():
    place = "in the loop"
    loss = w.sqrt().sum()
    {}
place = "at the top"
try:
    tracelab.trace(run, break_on="nan")
except bdb.BdbQuit:
    pass
print([f.kind for f in tracelab.last().findings])
"""


@pytest.mark.parametrize("ending", ["loss.backward()", "return loss"])
def test_break_stops_at_a_nan_from_the_backward_pass(tmp_path, ending):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(ending))
    output = subprocess.check_output([*forked_python(), script], input="p place\nq\n", text=True)
    assert "in which sqrt (`w.sqrt()`" in output and "'in the loop'" in output
    assert "non-finite-gradient" in output and "exception" not in output


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("function", [torch.log, torch.sqrt, torch.reciprocal])
def test_the_advised_epsilon_does_not_round_to_zero(function, dtype):
    x = torch.tensor([0.0, 1.0], dtype=dtype, requires_grad=True)
    (epsilon,) = re.findall(r"1e-\d+", only_alarm(function, x).fix)
    assert (x + float(epsilon)).all() and function(x + float(epsilon)).isfinite().all()
