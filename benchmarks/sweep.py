"""What one run of a sweep costs, against eager: python benchmarks/sweep.py"""

import torch
import transformers
from harness import describe_machine, medians

import tracelab


def contenders(model, ids):
    t = tracelab.trace(model, ids)
    values = [call.outputs[0] for call in t.find("transformer.h.?.mlp")]

    def metric(output):
        return output.logits[0, -1, 0]

    # A sweep makes one more run for its baseline, so the others make as many.
    runs = [values[0], *values]
    return {
        "eager": lambda: [metric(model(ids)).item() for _ in runs],
        "sweep": lambda: t.sweep(values, torch.zeros_like, metric),
        "rerun": lambda: [t.rerun({value: torch.zeros_like}).output is None for value in runs],
    }


if __name__ == "__main__":
    describe_machine()
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    for tokens in (8, 64):
        times = medians(contenders(model, torch.randint(5000, (1, tokens))), 3)
        ratios = (f"{name} {times[name] / times['eager']:.2f}" for name in ("sweep", "rerun"))
        print(f"{tokens} tokens, eager {times['eager'] / 7 * 1e3:.0f} ms: {', '.join(ratios)}")
