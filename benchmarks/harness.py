"""What the benchmarks share: the workloads, and a fair way to time them."""

import contextlib
import ctypes
import gc
import platform
import statistics
import time
from pathlib import Path

import torch
from torch import nn

from tracelab.compat.linux import process_size


def medians(contenders, rounds):
    """The median seconds of each. They take turns, so that drift in the machine hits all alike.

    Each runs twice in its turn, and the second run is timed: memory that one contender leaves
    for the allocator to reuse, or takes from it, must not count for the next.
    """
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, run in contenders.items():
            run()
            started = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - started)
    return {name: statistics.median(each) for name, each in times.items()}


def timed(run):
    started = time.perf_counter()
    result = run()
    return time.perf_counter() - started, result


def resident_megabytes():
    """It needs Linux."""
    return process_size().resident / 2**20


@contextlib.contextmanager
def peak_megabytes(results):
    """Appends how far the block took the process above what it held before. It needs Linux."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    before = resident_megabytes()
    yield
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    results.append(int(status["VmHWM"].split()[0]) / 1024 - before)


def describe_machine():
    threads = torch.get_num_threads()
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {threads} threads\n")


def gpt2():
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False))
    return model.eval(), torch.randint(50_000, (1, 64))


def resnet50():
    import transformers

    model = transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000))
    return model.eval(), torch.randn(1, 3, 224, 224)


def tiny_gpt2():
    """Small ops as real code has them: among views, module calls and weights that are used once."""
    import transformers

    config = transformers.GPT2Config(
        vocab_size=64, n_embd=32, n_head=4, use_cache=False, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval(), torch.randint(64, (2, 8))


class Loop(nn.Module):
    def __init__(self, ops):
        super().__init__()
        self.rounds = ops // 2
        self.shift = nn.Parameter(torch.zeros(8))

    def forward(self, x):
        for _ in range(self.rounds):
            x = torch.tanh(x + self.shift)
        return x


def tiny_ops(ops=2000):
    return Loop(ops), torch.randn(8)
