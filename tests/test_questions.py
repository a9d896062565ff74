"""What users can ask of a trace, live or loaded, and the checks that they add."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import tracelab
from tracelab.checks import registry


@pytest.fixture(params=["live", "loaded"])
def reopen(request, tmp_path):
    return lambda t: t if request.param == "live" else tracelab.load(t.save(tmp_path / "run"))


def blocks():
    return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(3)))


def test_arguments_are_as_called(reopen):
    def f(x, y):
        joined = torch.cat([x, x[..., 1:]], dim=-1).to(torch.float64)
        return F.cross_entropy(joined, y, ignore_index=7)

    t = reopen(tracelab.trace(f, (torch.randn(2, 3), torch.tensor([0, 1]))))
    part, cat, cast, loss = t.ops
    x = t.inputs[0]
    assert part.args == (x, (..., slice(1, None))) and part.kwargs == {}
    assert cat.args == ([x, part.outputs[0]],) and cat.kwargs == {"dim": -1}
    assert cast.args[1] is torch.float64 and loss.kwargs["ignore_index"] == 7
    assert x.consumers == [part, cat] and loss.outputs[0].consumers == []


@pytest.mark.parametrize("seed", range(8))
def test_an_ops_gradients_are_its_own_share(reopen, seed):
    rng = random.Random(seed)
    choices = [torch.mul, torch.sub, torch.matmul, F.linear, lambda a, b: torch.lerp(a, b, 0.3)]
    program = [(rng.choice(choices), *rng.sample(range(n + 2), 2)) for n in range(6)]
    start = [torch.randn(3, 3, dtype=torch.double, requires_grad=True) for _ in range(2)]

    def run(operand, seen):
        values = list(start)
        for function, a, b in program:
            seen.append([operand(values[a]), operand(values[b])])
            values.append(function(*seen[-1]))
            seen[-1].append(values[-1])
        return torch.stack(values).sin().sum()

    t = reopen(tracelab.trace(lambda: run(lambda x: x, [])))
    loss = run(torch.clone, seen := [])
    for op, tensors in zip(t.ops, seen):
        found = [value.tensor for value in (*op.grad_input[:2], *op.grad_output)]
        torch.testing.assert_close(
            found, list(torch.autograd.grad(loss, tensors, retain_graph=True))
        )


def test_an_op_that_passes_no_gradient_has_none(reopen):
    def f(x):
        return (torch.cat([x * 2, x.detach()]) * torch.add(x, other=x * 5)[0]).sum()

    t = reopen(tracelab.trace(f, torch.ones(1, requires_grad=True)))
    ops = {op.name: op for op in t.ops}
    assert ops["detach"].grad_input == ops["detach"].grad_output == (None,)
    assert [each and each.tensor.item() for each in ops["cat"].grad_input[0]] == [6, None]
    assert ops["add"].grad_kwargs["other"].tensor.item() == 3


def test_find_costs_and_tables(reopen):
    model, x = blocks(), torch.randn(5, 4)
    t = reopen(tracelab.trace(model, x))
    assert [call.path for call in t.find("*.0")] == ["0.0", "1.0", "2.0"]
    assert t.find("nothing") == [] and t.find("") == [t[""]]
    with FlopCounterMode(display=False) as counter:
        output = model(x)
    assert t[""].flops == counter.get_total_flops() == 3 * t["0"].flops
    assert t[""].seconds == sum(op.seconds for op in t.ops) > 0
    calls, ops = t.to_pandas(), t.to_pandas("ops")
    assert list(calls.path) == [call.path for call in t.calls]
    assert calls["mean"][0] == pytest.approx(output.mean().item()) and calls.parameters.sum() == 60
    assert list(ops.name) == ["linear", "tanh"] * 3 and ops["shape"][0] == (5, 4)
    assert ops.grad_output_norm[0] == t["0.0"].grad_output[0].stats.norm
    with pytest.raises(ValueError, match="not 'modules'"):
        t.to_pandas("modules")


def test_steps_survive_a_file(reopen):
    model = blocks()
    opt = torch.optim.SGD(model.parameters(), lr=0.5)
    with tracelab.record() as t:
        for _ in range(2):
            opt.zero_grad()
            (loss := model(torch.ones(4)).sum()).backward()
            opt.step()
    step = reopen(t).steps[1]
    assert (step.loss, step.updates[0].learning_rate) == (loss.item(), 0.5)
    assert len(step.updates[0].moved) == 6 and step.ops[0].name == "ones"


def no_exp(t):
    for op in t.ops:
        if op.name == "exp":
            yield tracelab.Finding(
                "no-exp", "warning", "Avoid exp.", op=op, fix="Use expm1.", related=[t.ops[0]]
            )


def exponential():
    return tracelab.trace(lambda x: x.sin().exp(), torch.ones(2))


def test_a_users_finding_shows_saves_and_fails_the_check(tmp_path):
    before = tracelab.load(exponential().save(tmp_path / "before"))
    assert before.findings == []
    assert tracelab.register_check(no_exp) is tracelab.register_check(no_exp) is no_exp
    saved = exponential().save(tmp_path / "run")

    def assert_found(t):
        (finding,) = t.findings
        assert (finding.message, finding.fix) == ("Avoid exp. Use expm1.", "Use expm1.")
        assert finding.op is t.ops[1] and finding.source.text == "x.sin().exp()"
        assert [each.text for each in finding.related] == ["x.sin()"] and "no-exp" in str(t)
        with pytest.raises(AssertionError, match="Avoid exp"):
            t.check()
        t.check(ignore="no-exp")

    for t in (exponential(), before, tracelab.load(saved)):
        assert_found(t)
    assert tracelab.trace(torch.exp, torch.ones(1), ignore="no-exp").findings == []
    registry.CHECKS.popitem()
    assert_found(tracelab.load(saved))


@pytest.mark.parametrize(
    ("check", "said"),
    [
        (lambda t: 1 / 0, "ZeroDivisionError"),
        (lambda t: ["bad"], "not a tracelab.Finding"),
        (lambda t: tracelab.Finding("k", "fatal", "m"), "severity must be"),
        (lambda t: tracelab.Finding("k", "note", "m", op=3), "an Op or a Call"),
    ],
)
def test_a_check_that_raises_becomes_a_note(tmp_path, check, said):
    tracelab.register_check(check)
    t = exponential()
    (finding,) = t.findings
    assert finding.severity == "note" and said in finding.message and said in str(t)
    t.check()
    assert len(tracelab.load(t.save(tmp_path / "run")).findings) == 1


def test_a_check_may_read_the_trace_and_its_findings():
    @tracelab.register_check
    def count(t):
        yield tracelab.Finding(
            "count", "note", f"{len(t.findings)} {t.output.numel()} {bool(str(t))}"
        )

    t = tracelab.trace(torch.log, -torch.ones(2))
    assert [f.message for f in t.findings[1:]] == ["1 2 True"]
