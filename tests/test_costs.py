"""The time and the memory that an ordinary trace shows. The tests move the clock themselves."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

import tracelab
from tracelab.capture.backward import listener, meter, shares
from tracelab.capture.forward import fast_path, operations, recorder
from tracelab.capture.training import events
from tracelab.compat.engine import SHOWS_SAVED
from tracelab.storage.view.index import RunIndex
from tracelab.storage.view.tables import TableBuilder

needs_saved = pytest.mark.skipif(not SHOWS_SAVED, reason="This torch hides what a node has saved.")


@pytest.fixture
def spend(monkeypatch):
    """Moves the clock. tracelab's own work takes 100 s for each op and each node."""
    now = [0.0]

    def spend(seconds):
        now[0] += seconds

    def slowed(method):
        return lambda *args: (spend(100), method(*args))[1]

    for module in (listener, meter, fast_path, recorder, events):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(shares.Pass, "visit", slowed(shares.Pass.visit))
    monkeypatch.setattr(operations.Operations, "begin", slowed(operations.Operations.begin))
    return spend


def slow_backward(spend, tensor, seconds):
    tensor.grad_fn.register_hook(lambda *_: spend(seconds))
    return tensor


def costs_by_label(t):
    builder = TableBuilder(RunIndex(t._run))
    waiting = [builder.tree.root]
    while waiting:
        node = waiting.pop()
        if builder.tree.is_container(node):
            waiting += builder.open(node)
    return [(node.kind, node.label, node.cost) for node in builder.tables.nodes.values()]


def test_events_have_their_wall_time_without_tracelabs_own(spend, tmp_path):
    def collate(rows):
        spend(0.16)
        return torch.stack(rows) + 1

    class Slow(torch.optim.SGD):
        def step(self):
            spend(0.25)
            super().step()

    model = nn.Linear(4, 1)
    optimizer = Slow(model.parameters(), 0.1)
    with tracelab.record() as live:
        for x in DataLoader(torch.ones(2, 4), 2, collate_fn=collate):
            slow_backward(spend, model(x), 2).sum().backward()
            optimizer.step()
    for t in (live, tracelab.load(live.save(tmp_path / "t"))):
        frame = t.to_pandas("events")
        assert list(frame.kind) == ["fetch", "backward", "update"] and set(frame.step) == {0}
        assert list(frame.seconds) == pytest.approx([0.16, 2, 0.25])
        assert t.steps[0].updates[0].seconds == pytest.approx(0.25)
        assert "batch [160 ms]" in str(t) and "lr 0.1 [250 ms]" in str(t)
        shown = [cost.seconds for kind, _, cost in costs_by_label(t) if kind in ("root", "event")]
        assert shown == pytest.approx([2.41, 0.16, 2, 0.25])


@pytest.mark.parametrize("width", [4, 2**17])
@pytest.mark.parametrize("when", ["inside", "probe", "later"])
def test_backward_time_shows_at_the_op_that_caused_it(spend, width, when):
    class Lookup(nn.Module):
        def forward(self, table):
            return slow_backward(spend, table[0], 3).tanh()

    def run():
        loss = Lookup()(table).sum() + table.detach().sum()
        return loss.backward() if when == "inside" else loss

    table = torch.ones(2, width, requires_grad=True)
    t = tracelab.trace(run, backward=when == "probe")
    if when == "later":
        assert t.ops[0].backward_seconds is None
        spend(50)
        t.output.backward()
    assert [op.backward_seconds for op in t.ops] == [3, 0, 0, None, None, 0]
    assert t.calls[0].backward_seconds == t.to_pandas("ops").backward_seconds.sum() == 3


def test_adding_up_large_gradients_counts_for_the_op_that_sent_them(spend):
    class Sums(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            spend(func.overloadpacket in (torch.ops.aten.add, torch.ops.aten.add_))
            return func(*args, **kwargs or {})

    table, h = torch.ones(3, 2**16, requires_grad=True), torch.ones(2**16)
    with tracelab.record() as t:
        for row in range(3):
            h = (h * table[row]).tanh()
        loss = h.sum()
        with Sums():
            loss.backward()
    seconds = t.to_pandas("ops").groupby("name").backward_seconds.sum()
    assert seconds["getitem"] == seconds.sum() == 2


def saved_bytes(model, x):
    """By torch's own hooks: the storages that a forward pass makes and saves."""
    saved, older = [], {t.untyped_storage().data_ptr() for t in (x, *model.state_dict().values())}
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        model(x)
    sizes = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in saved}
    return sum(size for at, size in sizes.items() if at not in older and size > 8)


class Square(nn.Module):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(2 * x, None)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    def forward(self, x):
        return self.Function.apply(x)


MODELS = {
    "mlp": lambda: nn.Sequential(nn.Linear(16, 64), nn.ReLU(True), nn.Linear(64, 8), Square()),
    "conv": lambda: nn.Sequential(nn.Conv1d(8, 6, 3), nn.BatchNorm1d(6), nn.MaxPool1d(2)),
    "encoder": lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
    "fused": lambda: nn.TransformerEncoderLayer(16, 2, 32, dropout=0),
    "lstm": lambda: nn.LSTM(16, 16, 2),
    "gru": lambda: nn.GRU(16, 16),
}


@needs_saved
@pytest.mark.parametrize("name", MODELS)
def test_held_bytes_are_what_torch_saves(name, tmp_path):
    model, x = MODELS[name](), torch.randn(4, 8, 16)
    live = tracelab.trace(model, x)
    for t in (live, tracelab.load(live.save(tmp_path / "t"))):
        assert t[""].held_bytes == t.to_pandas("ops").held_bytes.sum() == saved_bytes(model, x) > 0
    assert tracelab.trace(model, x, backward=False)[""].held_bytes is None


@needs_saved
def test_a_tensor_counts_once_for_the_first_op_that_saved_it():
    x = torch.ones(100, requires_grad=True)
    with tracelab.record() as t:
        h = x + 1
        for loss in [h[:10].sin().sum(), h.cos().sum()]:
            loss.backward(retain_graph=True)
        x.exp().sin().sum().backward()
    assert {op.name: op.held_bytes for op in t.ops[:-2] if op.held_bytes} == {
        "sin": 400,
        "exp": 400,
    }
    assert t.ops[-2].held_bytes == 0


@needs_saved
def test_what_a_function_keeps_as_an_attribute_counts_as_held():
    class Exp(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.exp()
            return x.exp()

        @staticmethod
        def backward(ctx, grad):
            return ctx.slope * grad

    x = torch.ones(100, requires_grad=True)
    assert tracelab.trace(Exp.apply, x).ops[0].held_bytes == x.nbytes


@needs_saved
@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_checkpointed_block_holds_none_of_its_own_results(is_reentrant):
    block, x = MODELS["mlp"](), torch.ones(4, 16, requires_grad=True)
    t = tracelab.trace(lambda: checkpoint(block, x, use_reentrant=is_reentrant).sum().backward())
    assert t.calls[0].held_bytes == is_reentrant * torch.get_rng_state().nbytes


@needs_saved
def test_steps_do_not_add_up_and_an_update_holds_its_state():
    model, x = MODELS["encoder"](), torch.randn(16, 8, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    with tracelab.record() as t:
        for _ in range(3):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
    state = sum(each.nbytes for state in optimizer.state.values() for each in state.values())
    assert [step.updates[0].held_bytes for step in t.steps] == [state] * 3
    held = {(kind, label): cost.held_bytes for kind, label, cost in costs_by_label(t) if cost}
    assert held["event", "AdamW.step"] == state
    assert held["repeat", "step"] == max(filter(None, held.values())) == saved_bytes(model, x)


@pytest.mark.parametrize("name", ["v1", "v2"])
def test_an_older_file_has_no_such_figures(name):
    t = tracelab.load(Path(__file__).with_name("fixtures") / f"{name}.tracelab")
    assert t.gradients and t.to_pandas("ops")[["backward_seconds", "held_bytes"]].isna().all(
        axis=None
    )
    assert t.to_pandas("events")[["seconds", "held_bytes"]].isna().all(axis=None)


@pytest.mark.parametrize(("mode", "device"), [(FakeTensorMode, "cpu"), (nullcontext, "meta")])
def test_steps_without_numbers(mode, device, tmp_path):
    def steps(device):
        model = nn.Sequential(nn.Embedding(90, 64, device=device), nn.Linear(64, 90, device=device))
        optimizer = torch.optim.AdamW(model.parameters())
        ids, target = torch.randint(90, (8,), device=device), torch.ones(8, 90, device=device)
        with tracelab.record() as t:
            for _ in range(3):
                optimizer.zero_grad()
                F.mse_loss(model(ids), target).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1)
                optimizer.step()
        return t

    real = steps("cpu")
    with mode():
        t = steps(device)
    assert t.findings == [] and t.calls[0].outputs[0].tensor is None
    assert t.calls[0].held_bytes == real.calls[0].held_bytes
    update, real_update = (each.steps[-1].updates[0] for each in (t, real))
    assert (update.moved, update.held_bytes) == (real_update.moved, real_update.held_bytes)
    assert str(tracelab.load(t.save(tmp_path / "t"))) == str(t)


@needs_saved
def test_running_out_of_memory_lists_the_largest_holders():
    model = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(64, 64), nn.Tanh())))
    optimizer, x = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), torch.ones(1024, 64)
    model(x).sum().backward()
    optimizer.step()

    def run():
        kept = x.repeat(3, 1)
        return model(x), kept, torch.empty(2**50)

    with pytest.raises(RuntimeError):
        tracelab.trace(run)
    (finding,) = tracelab.last().findings
    assert (
        "saved for backward 1 MB, other results 768 KB, inputs 256 KB, weights 65 KB, "
        "gradients 65 KB, optimizer state 65 KB. Of that, 1 MB was saved by tanh in module 1 "
    ) in finding.message
    assert "and 3 more like it; 768 KB was made by repeat" in finding.message
    assert [each.text for each in finding.related] == ["model(x)", "x.repeat(3, 1)"]
    assert "tracelab.profile" in finding.fix


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_frozen_weight_does_not_move_without_numbers_either(device):
    layer = nn.Linear(4, 4, device=device)
    layer.weight.requires_grad_(False)
    with tracelab.record() as t:
        layer(torch.ones(4, device=device)).sum().backward()
        torch.optim.SGD(layer.parameters()).step()
    assert t.steps[0].updates[0].moved == ["bias"]
