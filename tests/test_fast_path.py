"""The fast path must give the records that the general path gives, and leave next to no objects."""

import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from awkward_models import CASES
from oracle import dense
from test_random_programs import build
from torch import nn

import tracelab
from tracelab.records import ValueRecord, sources_of


def described(item):
    """All that a record says, with no identities in it."""
    if isinstance(item, ValueRecord):
        tensor = item.tensor
        return (
            *(item.index, tuple(item.shape), item.dtype, item.device, item.requires_grad),
            *(item.producer, item.storage, item.role, item.name, item.earlier),
            item.same_as and item.same_as.index,
            None if tensor is None else repr(dense(tensor).tolist()),
        )
    if isinstance(item, list | tuple):
        return [described(each) for each in item]
    if isinstance(item, dict):
        return {key: described(each) for key, each in item.items()}
    return item if isinstance(item, int | float | str | None | torch.dtype) else type(item)


def records_of(make, **options):
    torch.manual_seed(0)
    run = tracelab.trace(*make(), **options)._run
    ops = [
        [op.index, op.name, op.qualified, op.call, op.grad_enabled, op.writes, op.opaque]
        + [op.inputs, op.outputs, op.args, op.kwargs, op.unpacked]
        + [[(each.line, each.col) for each in sources_of(op.stack) if each]]
        for op in run.ops
    ]
    passes = [
        [each.grads, each.shares, each.boundaries, each.handed_on]
        + [(node.op, node.name, node.incoming, node.outgoing, node.after) for node in each.nodes]
        for each in run.gradients.passes
    ]
    calls = [(call.start, call.end, call.inputs, call.outputs) for call in run.calls]
    return described([ops, calls, passes, run.inputs, run.outputs, sorted(run.held)])


def assert_both_paths_agree(make):
    # An observer must see each op's record at once, so with one there is no fast path.
    fast, general = (records_of(make, break_on=stop) for stop in (None, lambda op: False))
    assert fast == general


@pytest.mark.parametrize("seed", range(25))
def test_both_paths_agree_on_a_random_program(seed):
    assert_both_paths_agree(lambda: build(seed))


@pytest.mark.parametrize("name", CASES)
def test_both_paths_agree_on_an_awkward_model(name):
    records_of(CASES[name])  # The first call may fill one of torch's caches.
    assert_both_paths_agree(CASES[name])


def through_data(x):
    y = x * 2
    z = y + 1
    y.data.mul_(3)
    return y * z


def through_a_parameter(x):
    y = x.detach() * 2
    nn.Parameter(y, requires_grad=False).add_(1)
    return x * y


def in_inference_mode(x):
    with torch.inference_mode():
        y = x * 2
        y.view(-1).add_(1)
        return y + 1


def with_rare_results(x):
    y = x * 2
    rare = [y.to_sparse(), y[:0] + 1, y.to(torch.cfloat), y.T * 2, y.contiguous(), y.detach()]
    rare += [torch.zeros(2, requires_grad=True), torch.linalg.svdvals(y), y.sum((0, 1))]
    return sum(dense(each).real.sum() for each in rare)


@pytest.mark.parametrize(
    "function", [through_data, through_a_parameter, in_inference_mode, with_rare_results]
)
def test_both_paths_agree_where_one_hands_over_to_the_other(function):
    assert_both_paths_agree(lambda: (function, torch.randn(3, 3, requires_grad=True)))


def chain(x, length=1000):
    for _ in range(length // 2):
        x = torch.tanh(x * 2)
    return x


def test_an_op_becomes_objects_only_when_it_is_read():
    x = torch.ones(4)
    tracelab.trace(chain, x)
    tracelab.clear()
    gc.collect()
    before = len(gc.get_objects())
    t = tracelab.trace(chain, x)
    gc.collect()
    assert len(gc.get_objects()) - before < 300
    assert [op.name for op in t.ops] == ["mul", "tanh"] * 500
    assert torch.equal(t.ops[499].outputs[0].tensor, chain(x, 500))


def test_threads_that_read_at_once_get_the_same_records():
    ops = tracelab.trace(chain, (torch.ones(4), 6000))._run.ops
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(lambda _: [(op, op.outputs[0]) for op in ops], range(4))
    assert all(other == first for other in others)
    assert all(value.tensor is not None for _, value in first)


def test_nodes_of_another_thread_are_not_taken_for_the_traces_own():
    """Two new threads that run the same code give their nodes the same sequence numbers."""

    def on_a_new_thread(function, *args):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(function, *args).result()

    def program(x):
        return on_a_new_thread(chain, chain(x, 4), 4).sum()

    x = torch.full((3,), 0.1, requires_grad=True)
    t = on_a_new_thread(tracelab.trace, program, x)
    values = [x]
    for _ in range(4):
        values += [doubled := values[-1] * 2, doubled.tanh()]
    expected = torch.autograd.grad(values[-1].sum(), values[1:5])
    assert all(torch.equal(op.outputs[0].grad.tensor, g) for op, g in zip(t.ops, expected))


def test_an_op_that_raises_is_recorded_with_its_inputs():
    with pytest.raises(RuntimeError, match="size") as caught:
        tracelab.trace(lambda x: (x + x) + x.new_ones(3), torch.ones(2))
    t = tracelab.last()
    assert t.error is caught.value and t.findings[0].source.text == "(x + x) + x.new_ones(3)"
    assert t.ops[-1].inputs == [t.ops[0].outputs[0], t.ops[1].outputs[0]]


def test_the_logs_copies_count_against_the_budget(monkeypatch):
    monkeypatch.setattr("tracelab.tensors.store._stores", [])
    tracelab.settings.memory_budget = 2**20
    x = torch.ones(2**12)
    values = [op.outputs[0] for op in tracelab.trace(chain, (x, 200)).ops]
    assert 48 <= sum(value.tensor is not None for value in values) <= 64
    assert values[0].tensor is None and values[0].stats.mean == 2
    assert torch.equal(values[-1].tensor, chain(x, 200))
