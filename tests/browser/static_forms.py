"""A notebook with each kind of output, and what the static form of each must show."""

import re

import nbformat
from cells import DIFF, LOAD, MODEL, WATCH
from playwright.sync_api import expect

BROADCAST = "%trace (model(x)[:, :1] - x[:, 0]).square().mean()"
SWEEP = """t = tracelab.trace(model, x)
t.sweep([t.ops[1], t["head"]], 0.0, lambda y: (y - t.output).abs().sum())"""
PROFILE = """kept = []
def step():
    kept.append(torch.ones(100_000).exp())
tracelab.profile(step)"""
# A cell, a part of its verdict, and its marked expression.
CASES = [
    (BROADCAST, "warning [broadcast] sub broadcasts", "model(x)[:, :1] - x[:, 0]"),
    (DIFF, "They part here: the parameter head.bias differs", "self.head(scaled)"),
    (SWEEP, "the edit of head moves the metric most", "self.head(scaled)"),
    (PROFILE, "[leak] `kept` grows by", "kept.append(torch.ones(100_000).exp())"),
    (WATCH, "At step 27: div makes 6 inf", "model(x) / (step - 27)"),
]
SETUP = f"{LOAD}\n{MODEL}"


def saved_notebook(kernel):
    """The cases with their outputs, as a notebook that somebody ran and saved."""
    notebook = nbformat.v4.new_notebook(metadata={"language_info": {"name": "python"}})
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    for source in (SETUP, *(case[0] for case in CASES)):
        shown = [c["data"] for _, c in kernel.run(source) if "text/html" in c.get("data", ())]
        outputs = [nbformat.v4.new_output("display_data", data) for data in shown[-1:]]
        notebook.cells.append(nbformat.v4.new_code_cell(source, outputs=outputs))
    return notebook


def brightness(element, name):
    """Of a computed colour, from 0 to 1."""
    colour = element.evaluate("(e, name) => getComputedStyle(e)[name]", name)
    return sum(map(float, re.findall(r"[\d.]+", colour)[:3])) / 765


def assert_static_forms(around, theme):
    for _, verdict, expression in CASES:
        form = around.locator(".tracelab-static", has_text=verdict)
        sentence = form.locator("p", has_text=verdict)
        expect(sentence).to_be_visible()
        assert (brightness(sentence, "color") > 0.5) == (theme == "dark")
        expect(mark := form.locator("mark").first).to_have_text(expression)
        assert brightness(mark, "backgroundColor") - brightness(mark, "color") > 0.5
        picture = form.locator("img")
        assert picture.evaluate("async image => (await image.decode(), image.height)") > 50
