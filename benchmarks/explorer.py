"""How soon the explorer answers, in JupyterLab and Chromium: python benchmarks/explorer.py

The kernel and the browser share this machine's clock. torchvista runs too, if it is installed.
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
sys.path.append(str(HERE.parent / "tests"))

from lab import Notebook, Server, chromium  # noqa: E402

SETUP = f"""%load_ext tracelab
import sys, time, torch, tracelab, transformers as hf
sys.path.append({str(HERE)!r})
from harness import tiny_ops"""
LLAMA = """config = hf.LlamaConfig(hidden_size=8192, intermediate_size=28672, num_hidden_layers=80,
                        num_attention_heads=64, num_key_value_heads=8, vocab_size=128256)
with torch.device("meta"):
    model, x = hf.LlamaForCausalLM(config), torch.zeros(1, 64, dtype=torch.long)"""
MODELS = {
    "distilgpt2": "model = hf.AutoModelForCausalLM.from_pretrained('distilbert/distilgpt2')\n"
    "x = torch.randint(50_000, (1, 64))",
    "resnet-50": "model = hf.ResNetForImageClassification.from_pretrained('microsoft/resnet-50')\n"
    "x = torch.randn(1, 3, 224, 224)",
    "10,000 ops": "model, x = tiny_ops(10_000)",
    "100,000 ops": "model, x = tiny_ops(100_000)",
    "70B Llama": LLAMA,
}
# `%trace` does just this, but would leave no place to read the clock.
TRACE = "t = None\nt = tracelab.trace(model, x)\nended = time.time()\nt"
# Its output is taken in the kernel, since drawing it can stall the page.
VISTA = """%%capture vista
import torchvista
started = time.time()
torchvista.trace_model(model, x)
took = time.time() - started"""

WAIT = """window.until = (test) => new Promise((resolve) => {
    const poll = () => (test() ? resolve(Date.now()) : requestAnimationFrame(poll));
    requestAnimationFrame(poll);
})"""
DRAWN = "void (window.drawn = until(() => document.querySelector('.tl-node')))"
CLICK = """async (kind) => {
    const closed = [...document.querySelectorAll('.tl-node[aria-expanded=false]:not([data-fold])')];
    const node = closed[closed.length >> 1] ?? document.querySelector('.tl-repeat, .tl-title');
    const count = document.querySelectorAll('.tl-node').length, started = Date.now();
    node.dispatchEvent(new MouseEvent(kind, {bubbles: true}));
    const isDone = kind == 'click' ? () => document.querySelector('[data-panel=gradients]')
                                   : () => document.querySelectorAll('.tl-node').length != count;
    return await until(isDone) - started;
}"""


def measure(nb, name, setup):
    page = nb.page
    nb.set_source(1, setup)
    nb.command("notebook:clear-all-cell-outputs")
    nb.run(1)
    nb.evaluate("panel.model.cells.get(1).clearExecution()")
    page.evaluate(DRAWN)
    nb.run(2)
    picture = page.evaluate("window.drawn") - nb.ask("ended") * 1000
    nodes = page.locator(".tl-node").count()
    click, opening = (page.evaluate(CLICK, kind) for kind in ("click", "dblclick"))
    size = len(json.dumps(nb.outputs(2))) // 1000
    print(
        f"{name}: {nb.ask('len(t.ops)'):,} ops, picture after {picture:.0f} ms with {nodes} nodes, "
        f"click {click} ms, open {opening} ms, {size} KB in the notebook",
        flush=True,
    )


def measure_torchvista(nb):
    """Only on distilgpt2, since it exceeds Python's recursion limit on the long loops."""
    nb.set_source(1, MODELS["distilgpt2"])
    nb.run(1, 3)
    size = nb.ask("sum(len(str(output.data)) for output in vista.outputs)") // 1000
    print(f"torchvista, distilgpt2: {nb.ask('took'):.1f} s before any drawing, {size} KB")


def main():
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        server = Server(folder)
        try:
            page = browser.new_page(viewport={"width": 1366, "height": 768})
            nb = Notebook(page, server, server.write_notebook([SETUP, "", TRACE, VISTA])).load()
            page.evaluate(f"() => {{ {WAIT} }}")
            nb.run(0)
            for name, setup in MODELS.items():
                measure(nb, name, setup)
            if importlib.util.find_spec("torchvista"):
                measure_torchvista(nb)
        finally:
            server.stop()


if __name__ == "__main__":
    main()
