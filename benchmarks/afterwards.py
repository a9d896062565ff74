"""What the work on a finished trace costs, as times the trace: python benchmarks/afterwards.py"""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from harness import describe_machine, peak_megabytes, timed, tiny_ops

import tracelab


def one_round(model, x, path):
    """A trace works out its statistics once, so each task gets a new one."""

    def trace():
        return tracelab.trace(model, x)

    tracelab.clear()
    yield "trace", trace
    t = trace()
    yield "save", lambda: t.save(path)
    yield "load", lambda: tracelab.load(path)
    t = trace()
    yield "to_html", lambda: t.to_html(path.with_suffix(".html"))
    t, other = trace(), trace()
    yield "diff", lambda: t.diff(other)


def measure(model, x):
    seconds, megabytes = defaultdict(list), defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(3):
            for name, task in one_round(model, x, Path(folder, "run.tracelab")):
                with peak_megabytes(megabytes[name]):
                    seconds[name].append(timed(task)[0])
    unit = statistics.median(seconds["trace"])
    print(f"30,000 tiny ops with a probe take {unit:.1f} s")
    for name, each in seconds.items():
        peak = statistics.median(megabytes[name])
        took = statistics.median(each)
        print(f"{name}: {took:.1f} s, {took / unit:.2f}x, peak +{peak:.0f} MB", flush=True)


def write_to_rows(x):
    for row in x:
        row.mul_(2)


if __name__ == "__main__":
    describe_machine()
    measure(*tiny_ops(30_000))
    for rows in (1000, 4000):
        took = timed(lambda: tracelab.trace(write_to_rows, torch.ones(rows, 4)))[0]  # noqa: B023
        print(f"writes to {rows} rows: {took:.2f} s")
