"""Each kind of finding, with planted bugs and with healthy look-alikes."""

import math
import subprocess

import numpy as np
import pytest
import torch
from corpus import traced
from forking import forked_python
from torch import nn
from torch.nn import functional as F

import tracelab


class Net(nn.Module):
    """Two layers, a target for each loss, and a forward that the test supplies."""

    def __init__(self, forward, **extra):
        super().__init__()
        self.a, self.b, self.run = nn.Linear(4, 4), nn.Linear(4, 4), forward
        for name, value in extra.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.run(self, x)


CLASSES, TARGETS = torch.tensor([0, 1, 2, 3, 0, 1]), torch.linspace(0, 1, 6)
CAUSAL = torch.ones(6, 4, dtype=torch.bool).triu(1)


def alarms(model, x=None, **options):
    t = traced(model, torch.randn(6, 4) if x is None else x, **options)
    return [finding for finding in t.findings if finding.severity != "note"]


def both(m, x):
    return m.b(m.a(x))


def without_grad(m, x):
    with torch.no_grad():
        h = m.a(x)
    return m.b(h)


def overwrite(m, x):
    h = m.a(x).sigmoid()
    h += 1
    return m.b(h)


def overwrite_view(m, x):
    h = m.a(x)
    y = m.b(h)
    h[:, 0] = 0
    return y


def harmless_write(m, x):
    h = m.a(x)
    h += 1
    return m.b(h.relu_())


def naive_softmax(m, x):
    e = (both(m, x) * 1000).exp()
    return e / e.sum(-1, keepdim=True)


def straight_through(m, x):
    h = m.a(x)
    nearest = m.codes(torch.cdist(h, m.codes.weight).argmin(-1))
    return m.b(h + (nearest - h).detach())


def routed(m, x):
    h = both(m, x)
    return m.experts[int(h.sum().sign().clamp(0, 1).item())](h)


def test_freezing_inside_a_trace_is_no_cut():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    t = tracelab.trace(lambda x: model[1](model[0].requires_grad_(False)(x)), torch.ones(4))
    assert t.findings == []


def experts():
    return nn.ModuleList(nn.Linear(4, 4) for _ in range(3))


# fmt: off
PLANTED = [
    ("non-finite", "(both(m, x) * 1000).exp()", lambda: Net(naive_softmax)),
    ("non-finite", "both(m, x).log()", lambda: Net(lambda m, x: both(m, x).log().sum())),
    ("non-finite", "both(m, x).relu().log()",
     lambda: Net(lambda m, x: (both(m, x).relu().log() * 0).mean())),
    ("non-finite", "both(m, x).masked_fill(~CAUSAL, -math.inf).softmax(-1)",
     lambda: Net(lambda m, x: both(m, x).masked_fill(~CAUSAL, -math.inf).softmax(-1) @ x.T)),
    ("non-finite", "both(m, x).sqrt()",
     lambda: Net(lambda m, x: x.log().nan_to_num() + both(m, x).sqrt())),
    ("non-finite-gradient", "(m.a(x) * 0).sqrt()", lambda: Net(lambda m, x: m.b((m.a(x) * 0).sqrt()))),
    ("non-finite-gradient", "h.sqrt()",
     lambda: Net(lambda m, x: m.b(torch.where((h := m.a(x)) > 0, h.sqrt(), h)))),
    ("gradient-cut", "m.a(x).detach()", lambda: Net(lambda m, x: m.b(m.a(x).detach()))),
    ("gradient-cut", "m.a(x).data", lambda: Net(lambda m, x: m.b(m.a(x).data))),
    ("gradient-cut", "both(m, x).detach()", lambda: Net(lambda m, x: both(m, x).detach())),
    ("gradient-cut", "m.a(x).argmax(-1)",
     lambda: Net(lambda m, x: m.b(F.one_hot(m.a(x).argmax(-1), 4).float()))),
    ("gradient-cut", "torch.tensor(m.a(x))", lambda: Net(lambda m, x: m.b(torch.tensor(m.a(x))))),
    ("gradient-cut", "m.a(x).tolist()", lambda: Net(lambda m, x: m.b(torch.tensor(m.a(x).tolist())))),
    ("gradient-cut", "m.a(x).sum().item()", lambda: Net(lambda m, x: m.b(x) * m.a(x).sum().item())),
    ("gradient-cut", "m.a(x).detach()",
     lambda: Net(lambda m, x: m.b(torch.from_numpy(np.tanh(m.a(x).detach().numpy()))))),
    ("gradient-cut", "m.a(x)", lambda: Net(without_grad)),
    ("gradient-cut", "m.a(x).max(1)[0].detach()", lambda: Net(lambda m, x: m.b(x).T * m.a(x).max(1)[0].detach())),
    ("unused", "m.a(x)", lambda: Net(lambda m, x: (m.a(x), m.b(x))[1])),
    ("unregistered", "both(m, x) * m.gain", lambda: Net(lambda m, x: both(m, x) * m.gain, gain=nn.Parameter(torch.ones(4).double()).float())),
    ("exploding", "m.a(x * 9)", lambda: Net(lambda m, x: m.b([x := m.a(x * 9) for _ in range(20)][-1]))),
    ("overwritten", "h += 1", lambda: Net(overwrite)),
    ("overwritten", "h[:, 0]", lambda: Net(overwrite_view)),
    ("unused", "nn.Linear(4, 4)", lambda: Net(lambda m, x: m.a(m.a(x)))),
    ("unregistered", "m.more[0](both(m, x))",
     lambda: Net(lambda m, x: m.more[0](both(m, x)), more=[nn.Linear(4, 4)])),
    ("unregistered", "both(m, x) * m.gain",
     lambda: Net(lambda m, x: both(m, x) * m.gain, gain=torch.ones(4, requires_grad=True))),
    ("unregistered", "nn.Linear(4, 2)(both(m, x))", lambda: Net(lambda m, x: nn.Linear(4, 2)(both(m, x)))),
    ("broadcast", "both(m, x)[:, :1] - TARGETS",
     lambda: Net(lambda m, x: (both(m, x)[:, :1] - TARGETS).square().mean())),
    ("broadcast", "F.mse_loss(both(m, x)[:, :1], TARGETS)",
     lambda: Net(lambda m, x: F.mse_loss(both(m, x)[:, :1], TARGETS))),
    ("double-softmax", "both(m, x).softmax(-1)",
     lambda: Net(lambda m, x: F.cross_entropy(both(m, x).softmax(-1).view(-1, 4), CLASSES))),
    ("double-softmax", "both(m, x).sigmoid()",
     lambda: Net(lambda m, x: nn.BCEWithLogitsLoss()(both(m, x).sigmoid()[:, 0], TARGETS))),
    ("dropout-in-eval", "F.dropout(both(m, x))", lambda: Net(lambda m, x: F.dropout(both(m, x))).eval()),
    ("dropout-in-eval", "nn.Dropout()(both(m, x))",
     lambda: Net(lambda m, x: nn.Dropout()(both(m, x))).eval()),
    ("dead", "(m.a(x) - 100).relu()", lambda: Net(lambda m, x: m.b((m.a(x) - 100).relu()))),
    ("dead", "(m.a(x) + 100).tanh()", lambda: Net(lambda m, x: m.b((m.a(x) + 100).tanh()))),
    ("dead", "(m.a(x) - 100).relu()",
     lambda: Net(lambda m, x: m.b(((m.a(x) - 100).relu() * 2).relu()))),
]
HEALTHY = {
    "mask": lambda: Net(lambda m, x: both(m, x).masked_fill(CAUSAL, -math.inf).softmax(-1)),
    "masked logits": lambda: Net(lambda m, x: both(m, x).masked_fill(CAUSAL, -math.inf)),
    "cleaned NaN": lambda: Net(lambda m, x: both(m, x.log().nan_to_num())),
    "safe root": lambda: Net(lambda m, x: m.b((m.a(x).relu() + 1e-6).sqrt())),
    "frozen": lambda: Net(without_grad, a=nn.Linear(4, 4).requires_grad_(False)),
    "teacher": lambda: Net(without_grad, a=nn.Linear(4, 4).eval()),
    "straight-through": lambda: Net(straight_through, codes=nn.Embedding(5, 4)),
    "detached statistic": lambda: Net(lambda m, x: m.b((h := m.a(x)) - h.max().detach())),
    "inference": lambda: torch.no_grad()(Net(both)),
    "prediction": lambda: Net(lambda m, x: both(m, x).argmax(-1)),
    "accuracy": lambda: lambda x, net=Net(both): (net(x).argmax(-1) == CLASSES).float().mean(),
    "read out": lambda: lambda x, net=Net(both): net(x).detach().cpu(),
    "GAN": lambda: lambda x, g=Net(both), d=Net(both): d(g(x).detach()).mean(),
    "result kept for later": lambda: Net(lambda m, x: setattr(m, "side", m.a(x)) or m.b(x)),
    "MAML": lambda: lambda x, net=Net(both): net(x) + torch.func.functional_call(net, {k: v * 2 for k, v in net.named_parameters()}, x),
    "harmless write": lambda: Net(harmless_write),
    "frozen and unused": lambda: Net(both, spare=nn.Linear(4, 4).requires_grad_(False)),
    "one unused parameter": lambda: Net(both, mask_token=nn.Parameter(torch.ones(4))),
    "experts": lambda: Net(routed, experts=experts()),
    "functional use": lambda: Net(lambda m, x: F.linear(m.a(x), m.b.weight)),
    "plain list without weights": lambda: Net(lambda m, x: m.more[0](both(m, x)), more=[nn.Tanh()]),
    "all pairs": lambda: Net(lambda m, x: both(m, x)[:, 0][:, None] - TARGETS[None, :]),
    "all pairs, short": lambda: Net(lambda m, x: both(m, x)[:, 0][:, None] - TARGETS),
    "log-softmax": lambda: Net(lambda m, x: F.cross_entropy(both(m, x).log_softmax(-1), CLASSES)),
    "soft labels": lambda: Net(lambda m, x: F.cross_entropy(both(m, x), x.softmax(-1))),
    "dropout in training": lambda: Net(lambda m, x: F.dropout(both(m, x))),
    "idle dropout": lambda: Net(lambda m, x: F.dropout(both(m, x), training=m.training)).eval(),
    "sparse activation": lambda: Net(lambda m, x: m.b(((h := m.a(x)) - h.max().item() + 0.01).relu())),
    "relative shift": lambda: Net(lambda m, x: F.pad(both(m, x), (1, 0)).view(5, 6)[1:]),
    "deep and normalised": lambda: stack(24, lambda: nn.Sequential(nn.LayerNorm(16), nn.ReLU())),
    "long recurrence": lambda: Net(lambda m, x: m.b([x := m.a(x).tanh() for _ in range(60)][-1])),
}
# fmt: on


def stack(depth, activation, gain=1):
    layers = [nn.Linear(16 if n else 4, 16) for n in range(depth)]
    for layer in layers:
        layer.weight.data *= gain
    return nn.Sequential(*(each for layer in layers for each in (layer, activation())))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("kind", "text", "make"), PLANTED, ids=[row[0] for row in PLANTED])
def test_a_planted_bug_is_reported_once_at_its_expression(kind, text, make):
    assert [(f.kind, f.source.text) for f in alarms(make())] == [(kind, text)]


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_look_alike_raises_no_alarm(name):
    assert alarms(HEALTHY[name]()) == []


@pytest.mark.parametrize(
    ("kind", "make"),
    [
        ("vanishing", lambda: stack(8, nn.Sigmoid)),
        ("vanishing", lambda: stack(20, nn.ReLU)),
        ("exploding", lambda: stack(12, nn.ReLU, gain=8)),
    ],
)
def test_gradients_that_change_steadily_with_depth(kind, make):
    (finding,) = alarms(make())
    assert (finding.kind, finding.module) == (kind, "0")
    assert f"{tracelab.last()['0'].grad_output[0].stats.norm:.3g}" in finding.message


def test_nan_in_an_input_or_a_parameter_blames_it():
    model, x = Net(both), torch.ones(6, 4)
    x[2, 1] = math.nan
    assert "The input x (6, 4) already holds 1 NaN" in alarms(model, x)[0].message
    model.b.bias.data[0] = math.inf
    (finding,) = alarms(model)
    assert "The parameter b.bias" in finding.message and finding.module == "b"


@pytest.mark.parametrize(
    ("forward", "text"),
    [
        (
            lambda m, x: m.b(m.a(x).T),
            "dimension 1 of the output of T is 6, but dimension 1 of b.weight is 4",
        ),
        (
            lambda m, x: m.a(x) + TARGETS,
            "dimension 1 of the output of a is 4, but dimension 0 of TARGETS is 6",
        ),
        (lambda m, x: m.a(x) @ x, "dimension 1 of the output of a is 4, but dimension 0 of x is 6"),
        (
            lambda m, x: torch.cat([x, x.T]),
            "dimension 1 of x is 4, but dimension 1 of the output of T is 6",
        ),
        (lambda m, x: m.a(x).view(5, -1), "the 24 elements of the output of a do not fill (5, -1)"),
        (lambda m, x: m.a(x.double()), "has dtype float64, but a.weight has float32"),
        (
            lambda m, x: F.cross_entropy(x, CLASSES + 1),
            "runs from 1 to 4, but x has only 4 classes",
        ),
        (lambda m, x: F.conv1d(x[None], torch.ones(1, 2, 1)), "is 6, but dimension 1 of"),
    ],
)
def test_an_exception_names_what_clashes(forward, text):
    (finding,) = alarms(Net(forward), raises=IndexError if "classes" in text else RuntimeError)
    assert (finding.kind, finding.op) == ("exception", tracelab.last().ops[-1])
    assert text in finding.message


def test_overwritten_names_the_saver_also_when_the_users_backward_raises():
    model = Net(overwrite)
    with pytest.raises(RuntimeError, match="inplace"), tracelab.record() as t:
        model(torch.ones(4)).sum().backward()
    assert [f.kind for f in t.findings] == ["overwritten"]
    assert "m.a(x).sigmoid()" in t.findings[0].message


def test_the_most_serious_comes_first_and_a_kind_can_be_silenced():
    model = Net(lambda m, x: m.a(x).log())
    assert [f.kind for f in alarms(model)] == ["non-finite", "unused"]
    with pytest.raises(AssertionError, match=r"(?s)m\.a\(x\)\.log\(\).*\^{12}.*never ran"):
        tracelab.last().check()
    tracelab.last().check(ignore=["non-finite", "unused"])
    assert [f.kind for f in alarms(model, ignore="unused")] == ["non-finite"]
    tracelab.settings.ignore = ["non-finite"]
    assert [f.kind for f in alarms(model)] == ["unused"]


SCRIPT = """
import torch, tracelab
class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Tanh()
    def forward(self, x):
        place = "before"
        y = self.layer(x)
        place = "middle"
        z = (y - 2).log()
        place = "after"
        return z + 1
t = tracelab.trace(Model(), torch.ones(2), break_on={})
print("ran", len(t.ops), "ops")
"""


@pytest.mark.parametrize(
    ("condition", "commands", "printed"),
    [
        ("'nan'", "p place\nc\n", "'middle'"),
        ("'lay*'", "p place\nc\n", "'before'"),
        ("lambda op: op.name == 'add'", "p place\nc\n", "'after'"),
        ("'nan'", "n\np z.isnan().all()\nc\n", "tensor(True)"),
    ],
)
def test_break_enters_pdb_in_the_users_frame(tmp_path, condition, commands, printed):
    (script := tmp_path / "script.py").write_text(SCRIPT.format(condition))
    output = subprocess.check_output([*forked_python(), script], input=commands, text=True)
    assert output.count("tracelab stopped after") == 1
    assert f"(Pdb) {printed}" in output and "ran 4 ops" in output


@pytest.mark.parametrize(
    "pick",
    [
        lambda scores: scores.argmax(-1),
        lambda scores: scores.max(-1).indices,
        lambda scores: scores.softmax(-1).topk(2).indices,
        lambda scores: scores.argsort(-1)[:, 0],
    ],
)
def test_nan_scores_are_found_although_the_picked_index_hides_them(pick):
    def alarms_of(model, x):
        t = tracelab.trace(lambda: pick(model(x)), backward=False)
        return [(f.kind, f.op.name) for f in t.findings if f.severity != "note"]

    layer, x = nn.Linear(4, 6), torch.randn(3, 4)
    assert alarms_of(lambda x: layer(x).sqrt(), x) == [("non-finite", "sqrt")]
    assert alarms_of(lambda x: layer(x).masked_fill(torch.eye(3, 6) > 0, -math.inf), x) == []
    assert alarms_of(lambda x: x, x.masked_fill(x > 1, math.nan)) == []
