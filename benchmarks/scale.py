"""How costs grow, and what stays bounded: python benchmarks/scale.py [NAME ...]"""

import gc
import itertools
import statistics
import sys
import tempfile
import time
from contextlib import nullcontext
from functools import partial

import torch
from harness import describe_machine, peak_megabytes, resident_megabytes, timed, tiny_ops
from torch import nn

import tracelab
from tracelab.display.answers import tensor_window


def ten_times_the_ops():
    tracelab.trace(*tiny_ops(10))  # The first trace loads the library.
    for ops in (10_000, 100_000):
        model, x = tiny_ops(ops)
        tracelab.clear()
        seconds = timed(partial(tracelab.trace, model, x))[0]
        print(f"{ops:,} ops with a probe: {seconds:.2f} s")


def memory_of_an_op(ops=30_000):
    """What the process holds beyond an eager run's graph. All results stay, so none is reused."""
    tracelab.trace(*tiny_ops(10))
    model, x = tiny_ops(ops)
    results = []

    def growth(run):
        gc.collect()
        before = resident_megabytes()
        results.append(run())
        gc.collect()
        return (resident_megabytes() - before) * 2**20 / ops

    graph = growth(partial(model, x))
    forward = growth(partial(tracelab.trace, model, x, backward=False)) - graph
    records = growth(partial(list, results[-1]._run.ops))
    probed = growth(partial(tracelab.trace, model, x)) - graph
    print(f"bytes an op: eager {graph:.0f}, a trace {forward:.0f} more, with a probe {probed:.0f}")
    print(f"to read every op's record adds {records:.0f}")


def fifty_runs():
    model, x = nn.Sequential(*(nn.Linear(512, 512) for _ in range(8))), torch.randn(512, 512)
    sizes = []
    for _ in range(50):
        tracelab.trace(model, x)
        sizes.append(resident_megabytes())
    print(f"peak of runs 1-10 and 41-50: {max(sizes[:10]):.0f} and {max(sizes[40:]):.0f} MB")


def torchscript():
    def nested(depth):
        return nn.Sequential(*(nested(depth - 1) for _ in range(10))) if depth else nn.Tanh()

    for depth in (3, 4):
        model, x = torch.jit.script(nested(depth)), torch.ones(2)
        with torch.jit.optimized_execution(False):
            model(x)
            seconds, t = timed(lambda: tracelab.trace(model, x))  # noqa: B023
        print(f"{len(t.calls):,} scripted modules: {seconds:.2f} s")


def large_tensor():
    t = tracelab.trace(torch.zeros, [(125, 1024, 1024)], keep="all")
    tensor = tensor_window.readable(t._run.ops[0].outputs[0])
    seconds, _ = timed(lambda: tensor_window.window(tensor, [60, 0, 0], [4, 256, 256], [0, 1, 2]))
    print(f"a window of a 500 MB tensor: {seconds * 1e3:.1f} ms")
    with tempfile.TemporaryDirectory() as folder:
        saving, path = timed(lambda: t.save(f"{folder}/large"))
        print(f"saving it: {saving:.1f} s, loading: {timed(lambda: tracelab.load(path))[0]:.3f} s")


def trainer(model, x):
    optimiser, y = torch.optim.Adam(model.parameters()), torch.randint(10, (len(x),))

    def train(steps, every=None):
        with tracelab.watch(model, every) if every else nullcontext() as w:
            for _ in range(steps):
                optimiser.zero_grad()
                nn.functional.cross_entropy(model(x), y).backward()
                optimiser.step()
                yield w

    return train


def step_times(steps):
    """The seconds of each step, and then those of the loop's end."""
    moments = [time.perf_counter(), *(time.perf_counter() for _ in steps), time.perf_counter()]
    return [after - before for before, after in itertools.pairwise(moments)]


def watch_overhead():
    blocks = [(nn.Conv2d(a, 32, 3), nn.BatchNorm2d(32), nn.ReLU()) for a in (3, 32, 32)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    wide = nn.Linear(784, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 10)
    layers = (nn.TransformerEncoderLayer(128, 4, 512, batch_first=True) for _ in range(2))
    encoder = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * 128, 10))
    for name, model, x in [
        ("transformer", encoder, torch.randn(6, 32, 128)),
        ("small CNN", nn.Sequential(*sum(blocks, ()), *head), torch.randn(24, 3, 24, 24)),
        ("MLP", nn.Sequential(*wide), torch.randn(256, 784)),
        (
            "tiny MLP",
            nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 10)),
            torch.randn(8, 8),
        ),
    ]:
        train = trainer(model, x)
        rounds = [{every: step_times(train(100, every)) for every in (None, 50)} for _ in range(11)]
        # A whole run is long enough to meet a stall of the machine, so each step gets a median.
        times = {
            every: sum(map(statistics.median, zip(*(each[every] for each in rounds), strict=True)))
            for every in (None, 50)
        }
        print(
            f"watch, {name}, {times[None] * 10:.1f} ms a step: {times[50] / times[None] - 1:+.1%}"
        )


def watch_memory():
    for step, w in enumerate(trainer(nn.Linear(8, 10), torch.randn(8, 8))(100_000, 50), 1):
        if step in (10_000, 100_000):
            print(f"watch, step {step:,}: {resident_megabytes():.0f} MB, {len(w.steps)} samples")


def watch_validation():
    """Validation without `no_grad`, before the first step: the watch must let go of each batch."""
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    tracelab.trace(lambda: None)
    for batches in (60, 600):
        peaks = []
        with peak_megabytes(peaks), tracelab.watch(model):
            for _ in range(batches):
                model(torch.ones(8, 3, 224, 224)).argmax(1).sum().item()
            model(torch.ones(8, 3, 224, 224)).sum().backward()
        print(f"watch, {batches} validation batches of 4.6 MB: a peak of {peaks[0]:.0f} MB")


if __name__ == "__main__":
    describe_machine()
    everything = [
        memory_of_an_op,
        ten_times_the_ops,
        fifty_runs,
        torchscript,
        large_tensor,
        watch_overhead,
        watch_memory,
        watch_validation,
    ]
    for benchmark in everything:
        if benchmark.__name__ in sys.argv or len(sys.argv) == 1:
            benchmark()
