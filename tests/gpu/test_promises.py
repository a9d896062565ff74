"""What the README promises, on a device. Each test compares with an untraced twin."""

from contextlib import nullcontext

import pytest
import torch
from oracle import assert_bit_equal, assert_same_sum
from torch import nn
from torch.utils.data import DataLoader

import tracelab

WIDTH = 600  # Weights this wide are sealed and not copied, and their gradients are lent.


def only_on(device, *kinds):
    if device.type not in kinds:
        pytest.skip(f"It needs one of: {', '.join(kinds)}.")


def build(device):
    """The same model, input and random state each time."""
    torch.manual_seed(0)
    layers = [nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Dropout(0.2)]
    model = nn.Sequential(*layers, nn.Linear(WIDTH, 4))
    return model.to(device), torch.randn(16, WIDTH).to(device)


def on_host(tensors):
    return [tensor.detach().cpu() for tensor in tensors if tensor is not None]


def state(model, device):
    """Weights, buffers, gradients, and the next random numbers of the host and of the device."""
    grads = [parameter.grad for parameter in model.parameters()]
    draws = [torch.rand(4), torch.rand(4, device=device)]
    return on_host([*model.state_dict().values(), *grads, *draws])


def train(model, batches, spoiled=None):
    optimizer = torch.optim.Adam(model.parameters(), 1e-4)
    for step, x in enumerate(batches):
        optimizer.zero_grad()
        loss = (model(x) / (0 if step == spoiled else 1)).square().mean()
        if loss.isfinite():
            loss.backward()
            optimizer.step()


def alarms(subject):
    return [finding for finding in subject.findings if finding.severity != "note"]


def test_a_trace_with_its_trial_pass_changes_nothing(device):
    twin, x = build(device)
    expected = on_host([twin(x)]), state(twin, device)
    model, x = build(device)
    t = tracelab.trace(model, x)
    assert_bit_equal((on_host([t.output]), state(model, device)), expected)
    assert t.gradients == "probe" and not alarms(t)
    assert_bit_equal(on_host([t["4"].outputs[0].tensor]), expected[0])


@pytest.mark.parametrize("is_watch", [False, True])
def test_training_is_bit_equal(device, is_watch):
    twin, x = build(device)
    train(twin, [x] * 3)
    expected = state(twin, device)
    model, x = build(device)
    with tracelab.watch(model, every=2) if is_watch else tracelab.record() as subject:
        train(model, [x] * 3)
    assert_bit_equal(state(model, device), expected)
    assert len(subject.steps) == (2 if is_watch else 3) and not alarms(subject)


def test_module_gradients_are_those_of_hooks(device):
    seen = {}
    twin, x = build(device)
    for path, module in twin.named_children():
        module.register_full_backward_hook(lambda _, *grads, path=path: seen.update({path: grads}))
    twin(x.requires_grad_()).square().sum().backward()
    model, x = build(device)
    with tracelab.record() as t:
        model(x.requires_grad_()).square().sum().backward()
    assert len(seen) == len(model)
    for path, (grad_input, grad_output) in seen.items():
        assert_same_sum(t[path].grad_input[0].tensor.cpu(), grad_input[0].cpu(), path)
        assert_same_sum(t[path].grad_output[0].tensor.cpu(), grad_output[0].cpu(), path)


def test_a_weight_is_what_it_was_or_none(device):
    model, x = build(device)
    t = tracelab.trace(model, x)
    weight = t["0"].parameters["weight"]
    assert_bit_equal(on_host([weight.tensor]), on_host([model[0].weight]))
    model[0].weight.data[7, :2].neg_()
    assert weight.tensor is None


def lstm(device):
    only_on(device, "cuda", "cpu")
    torch.manual_seed(0)
    return nn.LSTM(8, 16, num_layers=2, dropout=0.5).to(device), torch.randn(5, 3, 8).to(device)


def test_the_dropout_of_an_lstm_goes_on_as_it_would(device):
    """cuDNN keeps a random state of its own for it, and seeds that anew if torch's is set."""
    twin, x = lstm(device)
    expected = on_host([twin(x)[0] for _ in range(3)])
    model, x = lstm(device)
    outputs = [model(x)[0], tracelab.trace(model, x).output[0], model(x)[0]]
    assert_bit_equal(on_host(outputs), expected)
    assert tracelab.last().gradients == "probe"


def test_an_lstm_in_eval_mode_is_no_cause_for_a_warning(device):
    """cuDNN has no backward pass for it."""
    model, x = lstm(device)
    t = tracelab.trace(model.eval(), x)
    assert_bit_equal(on_host([t.output[0]]), on_host([model(x)[0]]))
    assert not alarms(t) and (t.gradients == "probe" or t.findings)
    assert (t.gradients is None) == (device.type == "cuda" and torch.backends.cudnn.enabled)


@pytest.mark.parametrize("keep", ["auto", "stats"])
@pytest.mark.parametrize("size", [4, 2048])
def test_a_value_from_a_side_stream_is_read_when_it_is_complete(device, keep, size):
    only_on(device, "cuda", "sim")
    backend, x = torch.get_device_module(device), torch.ones(size, size).to(device)
    side = backend.Stream()

    def run():
        side.wait_stream(backend.current_stream())
        with backend.stream(side):
            if device.type == "cuda":
                torch.cuda._sleep(10**8)
            result = x * 3
        return result, result[1]  # The caller may wait for the side stream later.

    t = tracelab.trace(run, keep=keep)
    values = [op.outputs[0] for op in t.ops if op.name in ("mul", "getitem")]
    assert [(v.stats.min, v.stats.max, v.stats.nan) for v in values] == [(3, 3, 0)] * 2


@pytest.mark.parametrize("is_watch", [False, True])
def test_a_graph_can_be_captured(device, is_watch):
    only_on(device, "cuda", "sim")
    backend, (model, x) = torch.get_device_module(device), build(device)
    graph, side = backend.CUDAGraph(), backend.Stream()
    with tracelab.watch(model, every=1) if is_watch else tracelab.record() as subject:
        train(model, [x] * 2)
        model.eval()
        side.wait_stream(backend.current_stream())
        with torch.no_grad():
            with backend.stream(side):  # A capture needs a run before it, on a side stream.
                model(x)
            backend.current_stream().wait_stream(side)
            with backend.graph(graph):
                result = model(x)
            graph.replay()
            torch.testing.assert_close(result.cpu(), model(x).cpu())
    assert not alarms(subject) and not any(f.kind == "internal" for f in subject.findings)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_watch_lets_a_loader_fork_its_workers(device):
    states = []
    for is_watched in (False, True):
        model, x = build(device)
        rows = list(x.cpu())
        loader = DataLoader(rows, 8, shuffle=True, num_workers=1, multiprocessing_context="fork")
        with tracelab.watch(model, every=1) if is_watched else nullcontext() as w:
            train(model, (batch.to(device) for _ in range(2) for batch in loader))
        states.append(state(model, device))
    assert_bit_equal(*states)
    assert w.steps == [0, 1, 2, 3]


def test_a_watch_explains_a_step_that_is_not_finite_and_changes_nothing(device):
    twin, x = build(device)
    train(twin, [x] * 6, spoiled=3)
    expected = state(twin, device)
    model, x = build(device)
    with tracelab.watch(model, every=2) as w:
        train(model, [x] * 6, spoiled=3)
    assert_bit_equal(state(model, device), expected)
    assert w.failure_step == 3
    assert w.findings[0].source.text == "model(x) / (0 if step == spoiled else 1)"


def halved(device):
    """The twin's output with the ReLU's halved, from the random state that `build` leaves."""
    twin, x = build(device)
    twin[2].register_forward_hook(lambda _, args, output: output / 2)
    return twin(x).detach().cpu()


def test_a_rerun_and_a_sweep_equal_a_hook_and_leave_no_mark(device):
    edited = halved(device)
    twin, x = build(device)
    twin(x)
    expected = state(twin, device)
    model, x = build(device)
    t = tracelab.trace(model, x)
    assert_bit_equal(on_host([t.rerun({}).output]), on_host([t.output]))
    assert_bit_equal(on_host([t.rerun({t["2"]: lambda h: h / 2}).output]), [edited])
    sweep = t.sweep([t["2"]], lambda h: h / 2, lambda output: output[0, 0].item())
    assert sweep.values.tolist() == [edited[0, 0].item()]
    assert_bit_equal(state(model, device), expected)


def test_a_replay_is_eagers(device):
    model, x = build(device)
    t = tracelab.trace(model.eval(), x)
    other = torch.randn(3, WIDTH).to(device)
    assert_bit_equal(on_host([t(other), t.to_fx()(other)]), on_host([model(other)] * 2))


def test_a_file_holds_the_devices_numbers(device, tmp_path):
    model, x = build(device)
    t = tracelab.trace(model, x)
    loaded = tracelab.load(t.save(tmp_path / "run.tracelab"))
    assert_bit_equal(loaded["4"].outputs[0].tensor, t.output.detach().cpu())
    assert t.diff(loaded).first is None
