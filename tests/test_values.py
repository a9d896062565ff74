"""Values: their producers, their contents at that moment, their statistics, and their memory."""

import math
import random
import subprocess

import numpy as np
import pytest
import torch
from forking import forked_python
from oracle import assert_unchanged_by_tracing
from torch import nn

import tracelab


def producers_of_last_inputs(function, *args):
    t = tracelab.trace(function, args)
    return [value.producer and value.producer.name for value in t.ops[-1].inputs]


def test_a_value_has_its_true_producer_through_writes():
    def function(x):
        base = x.clone()
        left, right, column = base[:, :2], base[:, 2:], base[:, 1]
        left.mul_(2)
        out = torch.empty(2)
        torch.sum(x, 1, out=out)
        alias = x.clone()
        alias.data.zero_()
        return torch.broadcast_tensors(base[:, :1], right, column, out, alias[0, 0])[0], base + 0

    t = tracelab.trace(function, torch.ones(2, 4))
    (gathering,) = [op for op in t.ops if op.name == "broadcast_tensors"]
    assert [v.producer.name for v in gathering.inputs[1:4]] == ["getitem", "mul_", "sum"]
    assert gathering.inputs[4].producer.inputs[0].producer.name == "zero_"
    assert t.ops[-1].inputs[0].producer.name == "mul_"
    assert t.ops[0].outputs[0].tensor.tolist() == [[1] * 4] * 2
    assert t.ops[-1].inputs[0].tensor.tolist() == [[2, 2, 1, 1]] * 2


def test_contents_are_those_of_that_moment_whatever_happens_later():
    array, norm = np.ones((4, 3), "float32"), nn.BatchNorm1d(3)
    kept = []

    def function(x):
        hidden = x * 2
        hidden.detach().numpy()[:] = 7
        kept.append(x + 1)
        return norm(kept[0])

    t = tracelab.trace(function, torch.from_numpy(array))
    output = t.output.detach().clone()
    array[:] = 9
    kept[0].data.zero_()
    t.output.data.fill_(5)
    norm.weight.data.mul_(3)
    t.inputs[0].tensor.zero_()
    assert t.inputs[0].tensor.unique().tolist() == [1]
    assert t.ops[0].outputs[0].stats.max == 2
    assert t[""].inputs[0].stats.mean == 2
    assert torch.equal(t[""].outputs[0].tensor, output)
    assert t[""].parameters["weight"].tensor.tolist() == [1, 1, 1]
    assert t.ops[-1].inputs[1].tensor.tolist() == [0, 0, 0]  # The running mean, before its update.


@pytest.mark.parametrize("through_data", [False, True])
def test_a_large_parameter_is_borrowed_and_never_shown_changed(through_data):
    layer = nn.Linear(200, 200)
    weight = tracelab.trace(layer, torch.ones(200))[""].parameters["weight"]
    assert weight._record.contents.is_deferred()
    assert torch.equal(weight.tensor, layer.weight)
    (layer.weight.data if through_data else layer.weight.detach()).add_(1)
    assert weight.tensor is None and weight.stats is None


def samples():
    yield from (torch.randn(size) for size in (2, 2048, 5000, 300_001))
    yield torch.randn(700, 9).T[1::2]
    yield torch.randn(5000) * 1e-30
    yield torch.randn(5000) * 1e30
    yield torch.randn(5000) * 1e-3 + 1000
    yield torch.randn(5000).relu().half() * 200
    yield torch.randn(5000).double() * 1e-3 + 1e6
    yield torch.zeros(5000)
    yield torch.randn(9).bfloat16()
    yield torch.randint(-5, 5, (5000,))
    yield torch.rand(40) > 0.5
    yield torch.randn(30, dtype=torch.cfloat)
    yield torch.eye(5).to_sparse()
    yield torch.eye(5).to_sparse_csr()
    yield torch.randn(1).expand(3000)
    for size in (10, 300_000):
        spoiled = torch.randn(size)
        spoiled[[1, -1, 3, 4]] = torch.tensor([math.nan, math.inf, -math.inf, 0])
        yield spoiled


@pytest.mark.parametrize("keep", ["auto", "stats"])
def test_statistics_are_torchs(keep):
    tensors = list(samples())
    t = tracelab.trace(lambda *tensors: None, tensors, keep=keep)
    for value, tensor in zip(t.inputs, tensors, strict=True):
        exact = (tensor.abs() if tensor.is_complex() else tensor.to_dense()).double()
        finite, stats = exact[exact.isfinite()], value.stats
        assert (stats.min, stats.max) == (finite.min(), finite.max())
        assert stats.mean == pytest.approx(finite.mean().item(), abs=1e-6 * stats.norm)
        assert stats.std == pytest.approx(finite.std().item(), rel=1e-4, abs=1e-12 * stats.norm)
        assert stats.norm == pytest.approx(finite.norm().item(), rel=1e-5, abs=0)
        counts = [test.sum() for test in (exact.isnan(), exact.isinf(), exact == 0)]
        assert [stats.nan, stats.inf, stats.zeros] == counts
        assert (value.tensor is None) == (keep == "stats")


def test_keep_levels():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2)), torch.randn(2)

    def kept(keep):
        t = tracelab.trace(model, x, keep=keep)
        values = [v for path in "012" for v in (t[path].outputs[0], t[path].grad_output[0])]
        return "".join("T" if v.tensor is not None else "s" if v.stats else "-" for v in values)

    assert [kept(keep) for keep in ("shapes", "stats", "all")] == ["------", "ssssss", "TTTTTT"]
    assert kept(["1"]) == "TTTTss"  # What goes into the module, and what comes out of it.
    assert "Did you mean" in tracelab.trace(model, x, keep=["1x"]).findings[0].message


def test_the_budget_spans_all_live_traces_and_the_oldest_go_first(monkeypatch):
    def chain(x):
        for _ in range(6):
            x = x + 1

    monkeypatch.setattr("tracelab.tensors.store._stores", [])  # Other tests' traces may be alive.
    tracelab.settings.memory_budget = 10 * 4096
    old, new = (tracelab.trace(chain, torch.zeros(1024)) for _ in range(2))
    values = [op.outputs[0] for t in (old, new) for op in t.ops]
    kept = [value.tensor is not None for value in values]
    assert kept == sorted(kept) and 6 <= sum(kept) <= 10
    assert [value.stats.mean for value in values] == [1, 2, 3, 4, 5, 6] * 2
    assert "memory budget" in values[0]._record.contents.absence()


def test_recording_stops_at_the_limit_and_the_code_runs_on():
    tracelab.settings.max_ops = 5
    model, x = nn.Sequential(*(nn.Linear(2, 2) for _ in range(9))), torch.ones(2)
    t = tracelab.trace(model, x)
    assert len(t.ops) == 5 and torch.equal(t.output, model(x))
    assert [(f.kind, f.severity) for f in t.findings] == [("truncated", "note")]
    assert t.to_graphviz().source


def test_a_long_chain_meets_no_recursion_limit(tmp_path):
    def chain(x):
        for _ in range(5000):
            x = x * 1.0001
        return x

    t = tracelab.trace(chain, torch.ones(2, requires_grad=True))
    loaded = tracelab.load(t.save(tmp_path / "long.tracelab", tensors=False))
    assert loaded.inputs[0].grad.stats.norm == t.inputs[0].grad.stats.norm > 0
    assert "5000 times" in str(t)


def test_a_long_graph_is_freed_without_overflowing_the_stack():
    code = """if True:
        import torch, tracelab
        x = torch.ones(1, requires_grad=True)
        tracelab.trace(lambda: sum([x] * 80_000), keep="shapes")
        tracelab.trace(lambda: None)
    """
    assert subprocess.run([*forked_python(), "-c", code]).returncode == 0


class Tagged(torch.Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls += 1
        return super().__torch_function__(func, types, args, kwargs)


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64, torch.cfloat])
def test_dtypes(dtype):
    t, _, _ = assert_unchanged_by_tracing(
        lambda: (nn.Linear(4, 4, dtype=dtype), (torch.randn(3, 4, dtype=dtype),), {})
    )
    assert t[""].grad_output[0].dtype == dtype


def test_a_subclass_sees_no_extra_calls():
    model, x = small(), torch.randn(3, 4).as_subclass(Tagged)
    Tagged.calls = 0
    model(x)
    eager, Tagged.calls = Tagged.calls, 0
    t = tracelab.trace(model, x, backward=False)
    assert type(t.output) is Tagged and t["0"].outputs[0].stats.norm > 0
    assert Tagged.calls == eager
    t.backward()
    assert t["0"].grad_output[0].stats.norm > 0


def test_meta_tensors_have_shapes_and_gradients_but_no_contents():
    with torch.device("meta"):
        model, x = small(), torch.randn(3, 4)
    t = tracelab.trace(model, x)
    grad = t["0"].grad_output[0]
    assert (grad.shape, grad.stats, grad.tensor, t.findings) == ((3, 4), None, None, [])


def test_inference_mode():
    model, x = small(), torch.randn(3, 4)
    with torch.inference_mode():
        t = tracelab.trace(model, x)
        assert torch.equal(t["0"].outputs[0].tensor, model[0](x))
    assert t.gradients is None and not t.findings


@pytest.mark.parametrize("transform", [torch.func.jacrev, torch.func.jacfwd, torch.func.hessian])
def test_torch_func(transform):
    model, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(4)
    t = tracelab.trace(transform(model), x)
    assert torch.equal(t.output, transform(model)(x))
    assert {f.kind for f in t.findings} == {"unseen"}


def test_compiled_code_runs_eagerly_and_says_so():
    model, x, compiled_graphs = small(), torch.randn(3, 4), []

    def backend(graph, inputs):
        compiled_graphs.append(graph)
        return graph

    compiled = torch.compile(model, backend=backend)
    t = tracelab.trace(compiled, x)
    assert [op.name for op in t.ops] == ["linear", "relu_", "linear"] and not compiled_graphs
    assert [(f.kind, f.severity) for f in t.findings] == [("fast-path", "note")]
    assert t.inputs[0].name == "input"
    compiled(x)
    assert compiled_graphs


def test_torch_cond_keeps_its_backward():
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 2,)).sum()

    x = torch.ones(2, requires_grad=True)
    t = tracelab.trace(function, x)
    t.output.backward()
    assert torch.equal(x.grad, 2 * (2 * x).cos()) and torch.equal(t.inputs[0].grad.tensor, x.grad)
    t.check()


@pytest.mark.parametrize("size", [2, 2**15])
def test_work_that_no_mode_sees_is_never_a_silent_gap(size):
    def function(x):
        hidden = x * 2
        with torch._C.DisableTorchFunction():  # As a C++ extension would.
            linked, loose = hidden.exp(), hidden.detach() + 1
            hidden.add_(1)
        return linked * loose * hidden

    t = tracelab.trace(function, torch.ones(size, requires_grad=True))
    assert [op.name for op in t.ops] == ["mul", "unseen", "mul", "unseen write", "mul"]
    assert t.ops[1].inputs == t.ops[0].outputs
    overwritten = t.ops[0].outputs[0].tensor  # Only a small tensor was copied in time.
    assert overwritten.tolist() == [2, 2] if size == 2 else overwritten is None
    assert any("No recorded op made loose" in finding.message for finding in t.findings)


def test_a_write_through_numpy_during_the_trace_makes_a_new_version():
    array = torch.ones(2).numpy()

    def function(x):
        first = x * 2
        array[:] = 5
        return first + x * 2

    t = tracelab.trace(function, torch.from_numpy(array))
    products = [op for op in t.ops if op.name == "mul"]
    assert [op.inputs[0].tensor.tolist() for op in products] == [[1, 1], [5, 5]]
    assert "NumPy" in t.findings[0].message


@pytest.mark.parametrize("seed", range(12))
def test_a_view_follows_from_the_last_write_to_each_of_its_elements(seed):
    """So many writes that the log answers from its map. A tensor of op numbers is the oracle."""
    choose = random.Random(seed)

    def span():
        start = choose.randrange(6)
        return slice(start, choose.randint(start + 1, 6), choose.randint(1, 2))

    written, read = ([(span(), span()) for _ in range(count)] for count in (40, 6))
    last_write = torch.full((6, 6), -1)

    def run(x):
        targets, views = [x[place] for place in written], [x[place] for place in read]
        for number, target in enumerate(targets):
            target.fill_(number)
        return [view.sum() for view in views]

    for number, place in enumerate(written):
        last_write[place] = number
    t = tracelab.trace(run, torch.full((6, 6), -1))
    fills = [op for op in t.ops if op.name == "fill_"]
    for place, op in zip(read, t.ops[-6:], strict=True):
        assert torch.equal(op.inputs[0].tensor, last_write[place])
        numbers = [number for number in last_write[place].unique().tolist() if number >= 0]
        assert op.inputs[0].producer is (
            fills[numbers[-1]] if numbers else t.ops[40 + read.index(place)]
        )
        assert all(fills[n].outputs[0] in op.inputs[0].producer.inputs for n in numbers[:-1])
