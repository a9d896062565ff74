"""Renews docs/images from real JupyterLab: .venv/bin/python docs/screenshots.py"""

import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).parent
sys.path.append(str(DOCS.parent / "tests"))

from lab import Notebook, Server, chromium, settle  # noqa: E402

SETUP = """%load_ext tracelab
import torch, tracelab, transformers
from torch import nn
import torch.nn.functional as F
torch.manual_seed(0)
x, y = torch.randn(32, 8), torch.randint(3, (32,))"""
MODEL = """class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(16), nn.Linear(16, 64), nn.Linear(64, 16)
    def forward(self, x):
        hidden = self.up(self.norm(x)).relu()
        return x + self.down(hidden)

model = nn.Sequential(nn.Linear(8, 16), Block(), nn.Linear(16, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
%trace model(x)"""
BROKEN = """%%trace
scores = 25 * x @ x.T / 3
weights = scores.exp() / scores.exp().sum(-1, keepdim=True)
loss = model(weights @ x).square().mean()"""
SILENT = """%%trace
for step in range(3):
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()"""
DIFF = """def port(x, block=model[1]):
    hidden = F.gelu(block.norm(x) @ block.up.weight.T + block.up.bias)
    return x + hidden @ block.down.weight.T + block.down.bias

h = torch.randn(32, 16)
tracelab.trace(model[1], h).diff(tracelab.trace(port, h), match="values")"""
WATCH = """deep = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(8, 8), nn.Tanh())))
optimizer = torch.optim.Adam(deep.parameters(), 0.02)
schedule = torch.optim.lr_scheduler.StepLR(optimizer, step_size=10, gamma=0.5)
with tracelab.watch(deep, every=10):
    for step in range(500):
        optimizer.zero_grad()
        (deep(x) - (x > 0).float()).square().mean().backward()
        optimizer.step()
        schedule.step()"""

TEXT = """\
gpt = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
ids = torch.tensor([[464, 3797, 3332, 319, 262, 2603]])
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
texts = ["The cat sat on the mat.", "It rained all day, so we stayed in."]
batch = tokenizer(texts, padding=True, return_tensors="pt")
labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
%trace --labels tokenizer gpt(**batch, labels=labels).loss"""
NOISE = """%%trace
mu, logvar = model[0](x).chunk(2, 1)
z = mu + torch.rand_like(mu) * (logvar / 2).exp()
kl = 0.5 * (mu**2 + logvar.exp() - logvar - 1).sum(1).mean()
loss = F.mse_loss(z, x) + 0.1 * kl"""
COST = """%%trace --profile
model.zero_grad()
hidden = model[1](model[0](x.repeat(500, 1)))
F.cross_entropy(model[2](hidden), y.repeat(500)).backward()"""
CELLS = [SETUP, MODEL, BROKEN, DIFF, SILENT, WATCH, TEXT, NOISE, "%trace gpt(ids)", COST]


def take_all(nb):
    def take(index, name, part=None):
        nb.page.mouse.move(0, 0)
        (part or nb.cell(index)).screenshot(path=DOCS / "images" / f"{name}.png")

    nb.run(0, 1)
    nb.explorer(1).locator('[data-module="1.up"]').click()
    nb.page.wait_for_selector(".tracelab-highlight")
    take(1, "explorer")

    root = nb.explorer(1)
    root.get_by_role("button", name="What if…").click()
    root.get_by_role("button", name="Run again").click()
    root.locator(".tl-edit").wait_for()
    settle(root)
    take(1, "what-if", root)

    nb.run(2)
    root = nb.explorer(2)
    root.locator("[data-finding]").first.click()
    root.get_by_role("button", name="View output").click()
    root.get_by_role("button", name="First inf").click()
    root.locator(".tl-cursor").wait_for()
    take(2, "finding")

    for index, name in ((3, "diff"), (4, "silent-bug")):
        nb.run(index)
        nb.explorer(index).locator("mark").first.wait_for()
        take(index, name)

    nb.run(5)
    nb.cell(5).get_by_text("in 500 steps").wait_for()
    take(5, "watch")

    nb.ask("tracelab.clear()")
    nb.run(9)
    nb.explorer(9).locator(".tl-costs button").first.click()
    take(9, "profile")

    for index in (6, 7):
        nb.run(index)
        root = nb.explorer(index)
        root.get_by_role("button", name="Look at the loss").click()
        root.locator("[data-sample]").first.wait_for()
    take(6, "loss", nb.explorer(6))
    root.locator('[data-panel="loss"]').get_by_role("button", name="Formulas").click()
    root.get_by_role("link", name="rand_like(").click()
    take(7, "formulas")

    nb.set_theme("Dark")
    nb.run(8)
    root = nb.explorer(8)
    root.get_by_label("Fold views").check()
    root.get_by_label("Colour by").select_option("gradient")
    settle(root)
    root.get_by_role("combobox", name="Search").fill("transformer.h.0.attn")
    nb.page.keyboard.press("Enter")
    settle(root)
    root.get_by_role("button", name="Fit").click()
    take(8, "distilgpt2")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, chromium() as browser:
        server = Server(folder)
        try:
            page = browser.new_page(viewport={"width": 1250, "height": 1100})
            take_all(Notebook(page, server, server.write_notebook(CELLS)).load())
        finally:
            server.stop()
