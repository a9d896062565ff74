"""A fault in tracelab, or Ctrl-C at any moment, never harms the user's code or torch."""

import gc
import itertools
import sys
import traceback
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest
import torch
from oracle import assert_bit_equal
from torch import nn
from torch.utils.checkpoint import checkpoint

import tracelab
from tracelab.capture.backward.shares import Pass
from tracelab.capture.forward.calls import Calls
from tracelab.capture.forward.modules import Modules
from tracelab.capture.forward.stacks import Stacks
from tracelab.capture.patching import patches
from tracelab.capture.values.origins import Origins
from tracelab.capture.values.tracker import Tracker
from tracelab.checks.registry import check
from tracelab.errors import InternalFault
from tracelab.tensors.store import Store

PACKAGE = str(Path(tracelab.__file__).parent)
# The code that leaves any `@contextmanager` block.
BLOCK_ENDS = contextmanager(iter)([]).__exit__.__code__


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 1))


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        x = torch.ones(2, 4, requires_grad=True)
        (model(x) + checkpoint(model, x, use_reentrant=True)).sum().backward()
        optimizer.step()
    return list(model.parameters())


def break_at_call(monkeypatch, owner, name, number):
    original, count = getattr(owner, name), itertools.count()

    def broken(*args, **kwargs):
        if next(count) == number:
            raise KeyError("planted")
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, broken)


PLACES = [
    (Tracker, "add"),
    (Tracker, "log_write"),
    (Store, "hold"),
    (Stacks, "read"),
    (Modules, "read"),
    (Origins, "explain"),
    (Calls, "_set_outputs"),
    (Pass, "visit"),
    (Pass, "finish"),
]


@pytest.fixture
def lenient(monkeypatch):
    monkeypatch.delenv("TRACELAB_STRICT")


@pytest.mark.parametrize("number", [0, 1])
@pytest.mark.parametrize(("owner", "name"), PLACES)
def test_a_fault_becomes_a_note(lenient, monkeypatch, tmp_path, owner, name, number):
    expected, before = train(mlp()), torch_state()
    break_at_call(monkeypatch, owner, name, number)
    t = tracelab.trace(train, (mlp(),))
    assert_bit_equal(t.output, expected)
    assert torch_state() == before and t.error is None
    (note,) = [finding for finding in t.findings if finding.kind == "internal"]
    assert "KeyError: 'planted'" in note.message and "no fault of your code" in note.message
    t.check()
    assert "tracelab itself failed" in str(tracelab.load(t.save(tmp_path / "t.tracelab")))


def test_a_fault_does_not_replace_the_users_exception(lenient, monkeypatch):
    break_at_call(monkeypatch, Calls, "_set_outputs", 0)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        tracelab.trace(mlp(), torch.ones(5))
    assert [finding.kind for finding in tracelab.last().findings] == ["exception", "internal"]


def test_a_fault_in_a_check_costs_only_that_check(lenient, monkeypatch):
    check("dead")(lambda flow: [][0])
    t = tracelab.trace(torch.log, -torch.ones(1))
    assert [finding.kind for finding in t.findings] == ["non-finite", "internal"]


def test_strict_mode_raises(monkeypatch):
    before = torch_state()
    break_at_call(monkeypatch, Tracker, "add", 1)
    with pytest.raises(InternalFault) as caught:
        tracelab.trace(mlp(), torch.ones(4))
    assert isinstance(caught.value.__cause__, KeyError) and torch_state() == before


def test_a_gan_step_with_spectral_norm():
    def step():
        torch.manual_seed(0)
        critic = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 16))
        optimizer = torch.optim.Adam(critic.parameters())
        for _ in range(2):
            critic(torch.randn(8, 2)).mean().backward()
            optimizer.step()
        return list(critic.state_dict().values())

    assert_bit_equal(tracelab.trace(step).output, step())


def torch_state():
    owners = [nn.Module, nn.Sequential, torch.autograd.Function, torch._C.ScriptMethod]
    owners += [*torch.autograd.Function.__mro__[1:2], torch.autograd.function.BackwardCFunction]
    owners += [torch.optim.Optimizer, torch.amp.GradScaler, torch.utils.data.DataLoader]
    owners += [torch.no_grad, torch.set_grad_enabled, torch.autocast]
    functions = [torch.from_numpy, torch.compile, torch.overrides.has_torch_function]
    functions += [vars(torch).get("is_grad_enabled"), torch.__getattr__]
    modes = torch._C._len_torch_function_stack()
    settings = [sys.getprofile(), gc.get_threshold(), torch.is_grad_enabled(), modes]
    settings.append(sys.getrecursionlimit())
    return [[dict(vars(owner)) for owner in owners], functions, settings]


def interrupted(body, at, is_wanted):
    """Raise KeyboardInterrupt as a function of tracelab's starts, at the first call from one place.

    Returns the places that were reached.
    """
    places = {}

    def tracer(frame, event, _):
        if frame.f_code.co_filename.startswith(PACKAGE) and is_wanted(frame):
            place = frame.f_back.f_code, frame.f_back.f_lasti, frame.f_code
            places[place] = True
            if place == at:
                raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        sys.settrace(tracer)
        try:
            body()
        finally:
            sys.settrace(None)
    return list(places)


def assert_ctrl_c_is_harmless(body, model, is_wanted=lambda frame: True):
    body()
    before, places = torch_state(), interrupted(body, None, is_wanted)
    assert places
    for at in places:
        interrupted(body, at, is_wanted)
        assert torch_state() == before, at
        assert not patches._holders and not model._forward_pre_hooks, at
    assert len(tracelab.trace(model, torch.ones(4)).ops) == 3


def as_function(model):
    tracelab.trace(model, torch.ones(4))


def as_block(model):
    with tracelab.record():
        model.forward(torch.ones(4)).backward()


def as_step(model):
    with tracelab.record():
        model.zero_grad()
        model(torch.ones(4)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        torch.optim.SGD(model.parameters(), 0).step()


def as_watch(model):
    with tracelab.watch(model):
        model(torch.ones(4)).backward()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("use", [as_function, as_block, as_step, as_watch])
def test_ctrl_c_at_any_moment_leaves_torch_as_it_was(use):
    model = mlp()
    assert_ctrl_c_is_harmless(partial(use, model), model)


def changes_torch(frame):
    return frame.f_globals["__name__"].startswith(
        ("tracelab.capture.patching", "tracelab.compat.torch_internals")
    )


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_leaves_the_users_own_mode_on():
    with torch.overrides.BaseTorchFunctionMode():
        assert_ctrl_c_is_harmless(partial(as_watch, model := mlp()), model, changes_torch)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_in_a_rerun_leaves_torch_as_it_was():
    t = tracelab.trace(model := mlp(), torch.ones(4))
    assert_ctrl_c_is_harmless(partial(t.rerun, {t.ops[0]: 0}), model, changes_torch)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_as_a_profiled_step_ends_leaves_torch_as_it_was():
    def is_cleanup(frame):
        callers = (each.f_code for each, _ in traceback.walk_stack(frame))
        return changes_torch(frame) and any(code is BLOCK_ENDS for code in callers)

    model = mlp()
    profile = partial(tracelab.profile, lambda: model(torch.ones(4)).backward())
    assert_ctrl_c_is_harmless(profile, model, is_cleanup)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_as_a_sampled_step_ends_is_no_fault():
    model, watches = mlp(), []
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def train():
        with tracelab.watch(model) as w:
            watches.append(w)
            for _ in range(2):
                optimizer.zero_grad()
                model(torch.ones(4)).backward()
                optimizer.step()

    def tracer(frame, event, _):
        if frame.f_code.co_name == "_conclude":
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sys.settrace(tracer)
        try:
            train()
        finally:
            sys.settrace(None)
    assert [each for each in watches[0].findings if each.kind == "internal"] == []


def test_ctrl_c_inside_torchs_own_switch_of_modes():
    def tracer(frame, event, _):
        generator = getattr(frame.f_locals.get("self"), "gen", None)
        if frame.f_code.co_name == "__exit__" and "_pop_mode" in repr(generator):
            raise KeyboardInterrupt

    before = torch_state()
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(tracer)
        try:
            tracelab.trace(nn.functional.relu, torch.ones(1))
        finally:
            sys.settrace(None)
    tracelab.trace(lambda: None)
    gc.collect()
    assert torch_state() == before


@pytest.mark.filterwarnings("ignore:The watch saw no training step")
def test_watches_may_end_in_any_order():
    before = torch_state()
    first, second = tracelab.watch(mlp()), tracelab.watch(mlp())
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert torch_state() != before
    second.__exit__(None, None, None)
    assert torch_state() == before


@pytest.mark.filterwarnings("ignore:The watch saw no training step")
@pytest.mark.parametrize("count", range(4))
def test_a_watch_that_is_ended_by_hand_needs_no_exception_details(count):
    before = torch_state()
    watch = tracelab.watch(mlp())
    watch.__enter__()
    watch.__exit__(*[None] * count)
    assert torch_state() == before


def test_a_wrapper_that_other_code_put_on_top_stays():
    original, calls = torch.from_numpy, []
    try:
        with tracelab.record():
            ours = torch.from_numpy
            torch.from_numpy = theirs = lambda array: (calls.append(1), ours(array))[1]
        assert torch.from_numpy is theirs
        assert torch.from_numpy(torch.ones(1).numpy()).item() == len(calls) == 1
        torch.from_numpy = ours
        tracelab.trace(lambda: None)
        assert torch.from_numpy is original
    finally:
        torch.from_numpy = original


def test_a_finalizer_may_release_its_patch_in_the_middle_of_another_release():
    early, late, values = object(), object(), {"early": 0, "late": 0}

    def write(name, value):
        values[name] = value
        if (name, value) == ("late", 0):
            patches.release(early)

    for name, holder in (("early", early), ("late", late)):
        setting = patches.Setting(partial(values.get, name), partial(write, name), lambda _: 1)
        patches.hold(holder, setting)
    assert values == {"early": 1, "late": 1}
    patches.release(late)
    assert values == {"early": 0, "late": 0}
