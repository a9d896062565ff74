"""What a trace costs, as times eager: python benchmarks/overhead.py [--peers]

With --peers, TorchLens, torchvista, torchview and TensorBoard run too, where they are installed.
"""

import contextlib
import importlib.util
import io
import subprocess
import sys
import tempfile
import time

import torch
from harness import (
    describe_machine,
    gpt2,
    medians,
    peak_megabytes,
    resnet50,
    timed,
    tiny_gpt2,
    tiny_ops,
)

import tracelab
from tracelab.tensors.checksums import checksum
from tracelab.tensors.seals import reading_once
from tracelab.tensors.store import BORROW_ABOVE


def torchlens(model, x):
    import torchlens

    (getattr(torchlens, "trace", None) or torchlens.log_forward_pass)(model, x)


def torchvista(model, x):
    import torchvista

    torchvista.trace_model(model, x)


def torchview(model, x):
    import torchview

    torchview.draw_graph(model, x, depth=99)


def tensorboard(model, x):
    from torch.utils.tensorboard import SummaryWriter

    class Logits(torch.nn.Module):
        """add_graph needs a result that is made of tensors."""

        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, x):
            output = self.model(x)
            return getattr(output, "logits", output)

    with tempfile.TemporaryDirectory() as folder, SummaryWriter(folder) as writer:
        writer.add_graph(Logits().train(model.training), x)


def loss_of(output):
    return getattr(output, "logits", output).square().mean()


@reading_once()
def pictures_of(t):
    """The kernel's seconds until an output shows, and until it has its whole snapshot too."""
    started = time.perf_counter()
    view = t._view()
    preview = view.preview()
    if preview is None:
        view.content()
    first = time.perf_counter() - started
    if preview is not None:
        view.content()
    return first, time.perf_counter() - started


@contextlib.contextmanager
def one_busy_core():
    process = subprocess.Popen([sys.executable, "-c", "while True: pass"])
    try:
        yield
    finally:
        process.kill()
        process.wait()


def measure_pictures(model, x, eager):
    """`eager` is the time of a forward pass on an idle machine."""
    figures = {}
    for name, load in (("", contextlib.nullcontext), (", one core busy", one_busy_core)):
        rounds = []
        for _ in range(5):
            t = tracelab.trace(model, x)
            with load():
                t.findings  # noqa: B018  (They have a row of their own.)
                rounds.append(pictures_of(t))
        first, whole = (sorted(each)[2] for each in zip(*rounds))
        figures[f"first picture{name}"] = f"{first / eager:.2f}x"
        figures[f"with the saved snapshot{name}"] = f"{whole / eager:.2f}x"
    return figures


def measure(model, x):
    def eager_step():
        model.zero_grad()
        loss_of(model(x)).backward()

    def traced_step():
        with tracelab.record():
            eager_step()

    def without_grad(run):
        return torch.no_grad()(run)

    def traced():
        return tracelab.trace(model, x, backward=False)

    def checksums():
        return [checksum(p) for p in model.parameters() if p.numel() > BORROW_ABOVE]

    forward = medians({"eager": lambda: model(x), "traced": traced, "checksums": checksums}, 9)
    inference = medians(
        {"eager": without_grad(lambda: model(x)), "traced": without_grad(traced)}, 5
    )
    contenders = {"eager": eager_step, "backward": traced_step}
    step = medians(contenders | {"probe": lambda: tracelab.trace(model, x)}, 5)
    findings = []
    for _ in range(5):
        t = tracelab.trace(model, x)
        findings.append(timed(lambda: t.findings)[0])  # noqa: B023
    t = None
    peaks = []
    for run in (eager_step, lambda: tracelab.trace(model, x)):
        model.zero_grad()
        tracelab.clear()
        with peak_megabytes(peaks):
            run()
    return {
        "eager forward": f"{forward['eager'] * 1e3:.1f} ms",
        "forward": f"{forward['traced'] / forward['eager']:.2f}x",
        "of which checksums of weights": f"{forward['checksums'] / forward['eager']:.2f}x",
        "forward under no_grad": f"{inference['traced'] / inference['eager']:.2f}x",
        "with a probe": f"{step['probe'] / step['eager']:.2f}x",
        "with your own backward": f"{step['backward'] / step['eager']:.2f}x",
        "peak of an eager step, and of a probe": f"{peaks[0]:.0f} MB, {peaks[1]:.0f} MB",
        "findings add": f"{sorted(findings)[2] / step['probe']:.0%}",
        **measure_pictures(model, x, forward["eager"]),
    }


def measure_peer(peer, model, x):
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            times = medians({"eager": lambda: model(x), "peer": lambda: peer(model, x)}, 2)
    except Exception as error:
        return f"fails with {type(error).__name__}"
    return f"{times['peer'] / times['eager']:.1f}x"


def import_seconds():
    code = "import time, torch; t = time.time(); import tracelab; print(time.time() - t)"
    return sorted(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))[2]


if __name__ == "__main__":
    describe_machine()
    for work in (tiny_ops, tiny_gpt2, resnet50, gpt2):
        print(work.__name__, measure(*work()), flush=True)
    print(f"import tracelab adds {import_seconds() * 1e3:.0f} ms")
    # The peers come last, because some leave torch wrapped.
    for peer in (tensorboard, torchview, torchvista, torchlens) if "--peers" in sys.argv else ():
        if importlib.util.find_spec(peer.__name__):
            for work in (tiny_ops, tiny_gpt2, resnet50, gpt2):
                print(peer.__name__, work.__name__, measure_peer(peer, *work()), flush=True)
