"""Thirty models of the kinds that break tracers."""

import copy
import pickle

import pytest
import torch
from awkward_models import CASES
from oracle import (
    assert_bit_equal,
    assert_matches_hooks,
    assert_unchanged_by_tracing,
    dense,
    state_of,
    twins,
)

import tracelab
from tracelab.tensors.nesting import tensors_in

every_case = pytest.mark.parametrize("name", CASES)
# PyTorch's hooks raise on these, or cannot be put on them.
NO_HOOKS = {
    "inplace_activation",
    "scripted_submodule",
    "vmap_of_grad",
    "compiled_submodule",
    "child_on_worker_thread",
    "transformer_fast_path",
    "input_returned_unchanged",
}
NOT_FROZEN = {"numpy_round_trip", "vmap_of_grad", "child_on_worker_thread"}


@every_case
@pytest.mark.parametrize("keep", ["auto", "stats", "shapes"])
def test_run_is_unchanged(name, keep):
    t, model, _ = assert_unchanged_by_tracing(CASES[name], keep=keep)
    assert t.gradients == "backward"
    if name not in ("scripted_submodule", "compiled_submodule"):
        pickle.dumps(copy.deepcopy(model))


@every_case
def test_parameter_gradients_are_pytorchs(name):
    t, _, twin = assert_unchanged_by_tracing(CASES[name])
    expected = dict(twin.named_parameters(remove_duplicate=False))
    compared = 0
    for call in t.calls:
        for key, value in call.parameters.items():
            parameter = expected.get(f"{call.path}.{key}".lstrip("."))
            if parameter is not None and parameter.grad is not None:
                torch.testing.assert_close(dense(value.grad.tensor), dense(parameter.grad))
                compared += 1
    assert compared


@pytest.mark.parametrize("name", sorted(set(CASES) - NO_HOOKS))
def test_module_gradients_equal_hooks(name):
    # The hooks of a module that calls itself fire in an order that says nothing about the calls.
    assert assert_matches_hooks(CASES[name], skip=[""] if "recursion" in name else []) > 0


@every_case
def test_probe_runs_and_raises_no_alarm(name):
    t = tracelab.trace(*CASES[name]())
    assert t.gradients == "probe"
    t.check()


@every_case
def test_every_input_leads_to_the_output(name):
    t = tracelab.trace(*CASES[name]())
    reached, waiting = set(), list(t[""].outputs)
    while waiting:
        value = waiting.pop()
        if value not in reached:
            reached.add(value)
            waiting += value.producer.inputs if value.producer else []
    assert t.inputs
    assert reached >= set(t.inputs)


@every_case
def test_replay_gives_eagers_result(name):
    (model, args, kwargs), (twin, twin_args, twin_kwargs) = twins(CASES[name])
    torch.manual_seed(1)
    twin(*twin_args, **twin_kwargs)
    torch.manual_seed(1)
    t = tracelab.trace(model, args, kwargs)
    if name in NOT_FROZEN:
        with pytest.raises(tracelab.ReplayError, match="recorded ops depend on"):
            t.to_fx()
    torch.manual_seed(2)
    expected = twin(*twin_args, **twin_kwargs)
    torch.manual_seed(2)
    assert_bit_equal(t(*args, **kwargs), expected)
    assert_bit_equal(model.state_dict(), twin.state_dict())
    if name not in NOT_FROZEN:
        torch.manual_seed(3)
        expected = twin(*twin_args, **twin_kwargs)
        torch.manual_seed(3)
        assert_bit_equal(t.to_fx()(*tensors_in([args, kwargs])), expected)


@every_case
def test_a_rerun_repeats_it_and_leaves_no_mark(name):
    model, args, kwargs = CASES[name]()
    t = tracelab.trace(model, args, kwargs)
    expected = [dense(each).detach().clone() for each in tensors_in(t.output)]
    before = [each.detach().clone() for each in tensors_in(state_of(model, args, kwargs))]
    assert_bit_equal(t.rerun({}).output, expected)
    assert_bit_equal(state_of(model, args, kwargs), before)


@every_case
def test_every_output_format_takes_it(name, tmp_path):
    t = tracelab.trace(*CASES[name]())
    loaded = tracelab.load(t.save(tmp_path / "run.tracelab"))
    assert str(loaded) == str(t)
    assert loaded.to_graphviz(depth=9).source == t.to_graphviz(depth=9).source
    assert loaded.diff(t).first is None
    for ours, theirs in zip(loaded.ops, t.ops, strict=True):
        assert_bit_equal([v.tensor for v in ours.outputs], [v.tensor for v in theirs.outputs])
