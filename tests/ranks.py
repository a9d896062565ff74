"""What each rank runs in test_distributed.py."""

import os
import sys
from contextlib import nullcontext
from datetime import timedelta

import torch
import torch.distributed as dist
from oracle import assert_bit_equal
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import tracelab

HAS_FSDP = hasattr(torch.cpu.Stream, "record_event")  # torch 2.6 cannot run it on the CPU.


def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 200), nn.Tanh(), nn.Linear(200, 100), nn.Linear(100, 2))


def batch(rank):
    return torch.linspace(-1, 1 + rank, 12).view(3, 4)


def ddp():
    return nn.parallel.DistributedDataParallel(build())


def fsdp():
    model = build()
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return model


def train(model, rank, forward):
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(3):
        forward(model, batch(rank), step)
        optimiser.step()
        optimiser.zero_grad()
    return [getattr(p, "to_local", p.detach)() for p in model.parameters()]


def exchanges(rank, look):
    """Each `look` is at a tensor whose contents are settled."""
    other = 1 - rank
    for size in (2, 50_000):

        def new(count=1, size=size):
            look(made := torch.arange(count * size) + 10.0 * (rank + 1))
            return made

        for is_async in (False, True):
            for collective in (
                lambda x, **more: dist.all_reduce(x, **more),
                lambda x, **more: dist.all_reduce(x[1:], **more),
                lambda x, **more: dist.broadcast(x, 1, **more),
                lambda x, **more: dist.all_gather(list(x.chunk(2)), new() * 3, **more),
                lambda x, **more: dist.all_gather_into_tensor(x, new() * 3, **more),
                lambda x, **more: dist.reduce_scatter_tensor(x, new(4), **more),
                lambda x, **more: dist.all_to_all_single(x, new(2) * 3, **more),
            ):
                work = collective(x := new(2), async_op=is_async)
                part = x[1:]
                if is_async:
                    work.wait()
                look(x), look(part), look(x.mul_(2))
        # If tracelab waited for the first of these, both ranks would wait for ever.
        works = [dist.irecv(x := new(), other), dist.isend(new() * 5, other)]
        for work in works:
            work.wait()
        look(x)
        dist.all_reduce(x, async_op=True).get_future().wait()
        look(x)
        result = functional.all_reduce(x, "sum", dist.group.WORLD)
        look(result + 0), look(result.add_(1) + 0), look(x)
        look(functional.wait_tensor(torch.ops._c10d_functional.all_reduce(x, "sum", "0")))


def check_collectives(rank):
    expected = []
    exchanges(rank, lambda x: expected.append(x.clone()))
    t = tracelab.trace(exchanges, (rank, torch.signbit))
    assert_bit_equal([op.inputs[0].tensor for op in t.ops if op.name == "signbit"], expected)
    names = {
        "all_reduce",
        "broadcast",
        "all_gather",
        "reduce_scatter",
        "all_to_all",
        "recv",
        "send",
    }
    assert names <= {op.name for op in t.ops}
    first = next(op for op in t.ops if op.name == "all_reduce")
    assert first.inputs[0].tensor[0] == 10 * (rank + 1) and first.outputs[0].tensor[0] == 30
    assert {(f.kind, f.severity) for f in t.findings} == {("unseen", "note")}
    assert "unseen write" not in {op.name for op in t.ops}


def check_shards(folder, rank):
    """Only rank 0 traces and reads, so a collective of tracelab's would never end."""
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    local = torch.ones(2, 2)
    if rank == 0:
        x, whole = (DTensor.from_local(local, mesh, [place]) for place in (Shard(0), Replicate()))
        t = tracelab.trace(lambda: (local + 1, (x * 2).sum(), whole * 2, x.add_(1), local + 1))
        for trace in (t, tracelab.load(t.save(f"{folder}/shards"))):
            doubled, total, replicated = (op.outputs[0] for op in trace.ops[1:4])
            assert doubled.shape == (4, 2) and doubled.stats.norm == 4
            assert "rank 0's shard" in str(doubled) and "shard" in str(doubled.stats)
            assert "unreduced" in str(total) and "shard" not in str(replicated)
            assert [trace.ops[at].inputs[0].stats.max for at in (0, -1)] == [1, 2]


def check_tensor_parallel(rank):
    """Its gradients are partial sums, which most ops of a DTensor would first reduce."""
    mesh, counts = dist.device_mesh.init_device_mesh("cpu", (2,)), []
    for is_traced in (False, rank == 0):
        model = parallelize_module(build(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
        before = dist.group.WORLD._get_sequence_number_for_group()
        with tracelab.record() if is_traced else nullcontext() as t:
            x = DTensor.from_local(batch(0), mesh, [Replicate()]).requires_grad_()
            (model(x) + model(x * 2)).square().sum().backward()
            torch.optim.SGD(model.parameters(), 0.1, foreach=False).step()
        if is_traced:
            assert "shard" in str(t["0"].parameters["weight"].grad) and str(t)
            lost = {op.name for op in t.ops for value in op.outputs if value.tensor is None}
            assert lost <= {"Redistribute"}  # Its result may be passed on before it has arrived.
        counts.append(dist.group.WORLD._get_sequence_number_for_group() - before)
    assert counts[0] == counts[1] > 0


def main(folder, rank):
    def plain(model, x, step):
        model(x).square().sum().backward()

    def traced(model, x, step):
        if step == 0:
            with tracelab.record() as t:
                plain(model, x, step)
            t.save(f"{folder}/{wrap.__name__}-{{rank}}.tracelab")
            t.check()
        elif rank == 0:  # The other rank does not trace, so a collective in the probe would hang.
            t = tracelab.trace(model, x)
            assert t.gradients == ("probe" if wrap is ddp else None)
            t.output.square().sum().backward()
            assert t.gradients == "backward" and t["2"].grad_output[0].stats.norm > 0
        else:
            plain(model, x, step)

    store = f"file://{folder}/store"
    with tracelab.record() as t:
        dist.init_process_group("gloo", store, timedelta(seconds=60), world_size=2, rank=rank)
        dist.all_reduce(torch.ones(1))
    assert t.ops[-1].name == "all_reduce" and t.ops[-1].outputs[0].tensor == 2
    check_collectives(rank)
    check_shards(folder, rank)
    check_tensor_parallel(rank)
    for wrap in (ddp, fsdp) if HAS_FSDP else (ddp,):
        expected = train(wrap(), rank, plain)
        assert_bit_equal(train(wrap(), rank, traced), expected)
        with tracelab.watch(model := wrap(), every=2) as w:
            assert_bit_equal(train(model, rank, plain), expected)
        assert w.steps == [0, 2] and w.history["2"]["update_ratio"][0] > 0
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(os.environ["RANK"]))
