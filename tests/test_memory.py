"""What a trace holds, and when it lets go."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from kernel import running_kernel
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tracelab
from tracelab.capture.backward.shares import Pass

MB = 2**20


def wide(depth=6):
    """Each weight takes 1 MB."""
    return nn.Sequential(*(nn.Linear(512, 512) for _ in range(depth))), torch.randn(2, 512)


def test_the_probe_reduces_each_large_gradient_as_it_arrives(monkeypatch):
    model, x = wide()
    tracelab.settings.memory_budget = MB
    gradients, alive, visit = [], [], Pass.visit

    def count_alive(self, note, name, outgoing, incoming):
        if name == "AddmmBackward0":
            gradients.append(StorageWeakRef(outgoing[2].untyped_storage()))
            alive.append(sum(not each.expired() for each in gradients))
        visit(self, note, name, outgoing, incoming)

    monkeypatch.setattr(Pass, "visit", count_alive)
    t = tracelab.trace(lambda: model(x).square().sum())
    assert len(gradients) == 6 and max(alive) <= 2
    expected = torch.autograd.grad(model(x).square().sum(), [layer.weight for layer in model])
    norms = [call.parameters["weight"].grad.stats.norm for call in t.calls[1:]]
    torch.testing.assert_close(
        torch.tensor(norms), torch.stack([each.double().norm().float() for each in expected])
    )


def test_small_results_leave_no_tensor_objects_behind():
    """Between large blocks that were freed, they would keep the C heap from using those again."""

    def count():
        gc.collect()
        return sum(type(each) is torch.Tensor for each in gc.get_objects())

    x, before = torch.ones(4, 4), count()
    t = tracelab.trace(lambda: [(x * 2).t()[:2].expand(3, 2, 4).sum().item() for _ in range(50)])
    assert len(t._run.ops) == 300 and count() - before < 10


def test_a_weight_that_is_used_twice_gets_the_sum_from_the_probe():
    layer, x = nn.Linear(512, 512), torch.randn(2, 512)
    t = tracelab.trace(lambda: layer(layer(x)).sum())
    (expected,) = torch.autograd.grad(layer(layer(x)).sum(), layer.weight)
    assert torch.equal(t.calls[0].parameters["weight"].grad.tensor, expected)


def test_a_new_traces_gradients_do_not_evict_an_old_traces_activations():
    model, x = wide()
    tracelab.settings.memory_budget = 4 * MB
    first, second = tracelab.trace(model, x), tracelab.trace(model, x + 1)
    assert all(op.outputs[0].tensor is not None for op in first.ops + second.ops)


def test_clear_lets_go_of_the_model_and_leaves_the_users_traces():
    model, x = wide(1)
    kept, weight = tracelab.trace(torch.neg, x), weakref.ref(model[0].weight)
    tracelab.trace(model, x)
    del model
    gc.collect()
    assert weight() is not None
    tracelab.clear()
    gc.collect()
    assert weight() is None and tracelab.last() is None
    assert torch.equal(kept.ops[0].outputs[0].tensor, -x)


def test_an_older_output_holds_neither_its_model_nor_its_graph(tmp_path):
    with running_kernel(tmp_path) as kernel:
        kernel.run("import gc, json, weakref, torch, tracelab\n%load_ext tracelab")
        kernel.run("model = torch.nn.Linear(300, 300)\nweight = weakref.ref(model.weight)")
        kernel.run("%trace model(torch.ones(2, 300))", cell_id="first")
        kernel.run("del model\n%trace torch.ones(2).neg()", cell_id="second")
        kernel.run("gc.collect()\nfrom tracelab.display.notebook import _Output")
        assert kernel.value("[len(_Output.live), weight() is None]") == [2, True]
        kernel.run("tracelab.clear()")
        assert kernel.value("len(_Output.live)") == 0


def test_the_probe_does_not_rewind_what_another_thread_draws(monkeypatch):
    draws, x = [], torch.ones(2, requires_grad=True)
    may_draw, has_drawn = threading.Event(), threading.Event()

    def draw():
        may_draw.wait()
        draws.append(torch.rand(()))
        has_drawn.set()

    def in_the_probe(*_):
        may_draw.set()
        has_drawn.wait()

    monkeypatch.setattr(Pass, "visit", in_the_probe)
    thread = threading.Thread(target=draw, daemon=True)
    thread.start()
    tracelab.trace(lambda: (x * 2).sum())
    thread.join(10)
    assert len(draws) == 1 and torch.rand(()) != draws[0]


@pytest.mark.parametrize("keep", ["auto", "shapes"])
def test_the_budget_bounds_arrays_and_lists(keep, monkeypatch):
    monkeypatch.setattr(tracelab.settings, "memory_budget", 2**20)
    arrays = []

    def run():
        for _ in range(20):
            arrays.append(weakref.ref(array := np.ones(2**13)))
            torch.tensor(torch.from_numpy(array).tolist()) + torch.tensor(array)

    t = tracelab.trace(run, keep=keep)
    assert sum(array() is not None for array in arrays) <= 2
    assert not any(isinstance(data, list) for op in t._run.ops for data in (op.result, *op.args))
    with pytest.raises(tracelab.ReplayError):
        t.to_fx()
