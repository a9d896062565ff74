"""What a diff by values costs: python benchmarks/diff.py"""

import sys
from pathlib import Path

import torch
import transformers
from harness import describe_machine, medians, tiny_ops

import tracelab

sys.path.append(str(Path(__file__).parents[1] / "tests"))

from ports import NanoGPT


def diffing(a, b):
    return lambda: a.diff(b, match="values")


if __name__ == "__main__":
    describe_machine()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    ids = torch.randint(5000, (1, 64))
    original = tracelab.trace(model, ids)
    for fault in (None, "transposed"):
        runs = {"trace": lambda: tracelab.trace(model, ids, keep="stats")}
        port = tracelab.trace(NanoGPT(model, fault), ids)
        times = medians({"diff": diffing(original, port), **runs}, 3)
        ratio = times["diff"] / times["trace"]
        print(f"distilgpt2, fault {fault}: {times['diff']:.2f} s, {ratio:.1f} times a trace")

    runs = {}
    for ops in (1_000, 10_000):
        loop, x = tiny_ops(ops)
        runs[ops] = diffing(tracelab.trace(loop, x), tracelab.trace(loop, x))
    times = medians(runs, 1)
    print(f"10,000 tiny ops: {times[10_000]:.1f} s, {times[10_000] / times[1_000]:.1f} times 1,000")
