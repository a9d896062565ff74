"""On programs with state, a trace, a rerun, a sweep and a watch equal an untraced twin."""

from contextlib import nullcontext

import pytest
import torch
from oracle import assert_bit_equal
from stateful import Program

import tracelab

seeds = pytest.mark.parametrize("seed", range(30))
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "error:The weights have")


@seeds
def test_a_trace_and_its_trial_pass(seed):
    def run(call):
        program = Program(seed)
        output = call(program.model, program.x)
        before = [each.clone() for each in program.model.state_dict().values()]
        output.square().sum().backward()
        return [output, before, program.state()]

    def traced(model, x):
        t = tracelab.trace(model, x)
        assert t.gradients == "probe"
        return t.output

    assert_bit_equal(run(traced), run(lambda model, x: model(x)))


@seeds
def test_a_rerun_and_a_sweep_after_the_program_has_gone_on(seed):
    twin = Program(seed)
    twin.model[1].linear.register_forward_hook(lambda m, given, out: out * 2, prepend=True)
    expected = twin.model(twin.x)

    def run(is_edited):
        program = Program(seed)
        if is_edited:
            t = tracelab.trace(program.model, program.x)
        else:
            program.model(program.x)
        program.model(program.x + 1)
        if is_edited:
            target = next(op for op in t.ops if op.module == "1.linear")
            assert torch.equal(t.rerun({target: lambda h: h * 2}).output, expected)
            swept = t.sweep([target] * 2, lambda h: h * 2, torch.sum)
            assert swept.values.tolist() == [expected.sum().item()] * 2
            assert swept.baseline == t.output.sum()
        return program.state()

    assert_bit_equal(run(True), run(False))


@seeds
def test_a_watch_with_a_step_that_fails_and_is_skipped(seed):
    def run(is_watched):
        program, outputs = Program(seed), []
        model, x = program.model, program.x
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with tracelab.watch(model, every=4) if is_watched else nullcontext() as w:
            for step in range(5):
                optimizer.zero_grad()
                outputs.append(model(x + step))
                loss = outputs[-1].square().mean() / (step != 2 + seed % 2)
                loss.backward()
                if loss.isfinite():
                    optimizer.step()
        return w, [outputs, program.state()]

    (w, found), (_, expected) = run(True), run(False)
    assert_bit_equal(found, expected)
    assert w.findings[0].source.text.endswith("/ (step != 2 + seed % 2)")
    assert torch.equal(w.failure[""].outputs[0].tensor, expected[0][w.failure_step])
