"""Follows the instructions of the quick start and the lessons, in their own cells."""

import re
from pathlib import Path

import nbformat
from lab import settle
from playwright.sync_api import expect

FOLDER = Path(__file__).parents[2] / "notebooks"


class Lesson:
    """Adds a lesson's cells to an open notebook. The lessons share one kernel, to save time."""

    def __init__(self, nb, start):
        (path,) = FOLDER.glob(f"{start}*.ipynb")
        self.nb, self.cells = nb, {cell.id: cell.source for cell in nbformat.read(path, 4).cells}
        self.index = self.root = None
        self.run("setup")

    def run(self, *ids):
        add = "const cells = panel.model.sharedModel;"
        add += "cells.addCell({cell_type: 'code', source: argument}); return cells.cells.length - 1"
        for each in ids:
            self.index = self.nb.evaluate(add, self.cells[each])
            self.nb.run(self.index)

    def show(self, *ids):
        self.run(*ids)
        self.root = self.nb.explorer(self.index)

    def says(self, *instructions):
        """So a lesson cannot change its words and leave this test behind."""
        for instruction in instructions:
            assert instruction in "\n".join(self.cells.values())

    def node(self, name):
        title = self.nb.page.get_by_text(re.compile(rf"^{name}\b"))
        return self.root.locator(".tl-node, .tl-title").filter(has=title).first

    def module(self, path):
        return self.root.locator(f'[data-module="{path}"]').first

    def open(self, path):
        self.module(path).dblclick()
        settle(self.root)

    def panel(self, name):
        return self.root.locator(f'[data-panel="{name}"]').first

    def press(self, button):
        self.root.get_by_role("button", name=button).first.click()

    def colour_by(self, label):
        self.root.get_by_label("Colour by").select_option(label=label)
        expect(self.root.locator("[data-legend]")).to_contain_text(label)

    def view_output(self):
        self.root.get_by_role("button", name=re.compile("^View (?!attention)")).first.click()
        expect(self.panel("tensor").locator("canvas, .tl-cells").first).to_be_visible()
        self.nb.page.keyboard.press("Escape")
        expect(self.panel("tensor")).to_have_count(0)


def follow_the_quick_start(lesson):
    lesson.show("model", "trace")
    lesson.says("**Click** the `tanh` node", "**Go to source**", "**View**", "**Play**")
    lesson.node("tanh").click()
    expect(lesson.panel("source").locator("mark")).to_have_text("torch.tanh(mixed)")
    expect(lesson.root.get_by_role("button", name="Go to source")).to_be_visible()
    expect(lesson.panel("gradients")).to_contain_text(re.compile("grad_output.*grad_input"))
    lesson.says("such as `batch 12`")
    lesson.panel("forward").get_by_text("batch 12").hover()
    expect(lesson.module("head")).to_have_class(re.compile("tl-on-axis"))
    lesson.view_output()
    lesson.press("Play")
    lesson.press("Pause")
    lesson.show("bug-trace")
    lesson.says("Click **An example of this mistake**")
    lesson.root.get_by_text("An example of this mistake").click()
    expect(lesson.root.locator(".tl-example ins")).to_contain_text("zero_grad()")
    lesson.show("train", "loss-trace")
    lesson.says("Click **Look at the loss**", "Sample 7 has the label `owl`", "says `dog`")
    lesson.press("Look at the loss")
    worst = lesson.root.locator("[data-sample]").first
    expect(worst).to_contain_text(re.compile("sample 7.*label.*owl.*prediction.*dog"))
    lesson.show("memory-trace")
    lesson.says("Click **Memory**", "Click a row")
    lesson.press("Memory:")
    lesson.root.locator(".tl-costs tr", has_text="saved for backward").locator(
        "button"
    ).first.click()
    expect(lesson.panel("source").locator("mark")).to_contain_text("(")


def follow_the_graph(lesson):
    lesson.show("ops-trace")
    lesson.says("Click `add`", "Each node shows its value")
    lesson.node("add").click()
    expect(lesson.node("add")).to_contain_text("=")
    expect(lesson.panel("source").locator("mark")).to_have_text("a * b + a")
    lesson.show("net", "net-trace")
    lesson.says("Each node shows the shape", "Double-click `features` to close", "**parameters**")
    lesson.open("features")
    expect(lesson.module("features.0")).to_have_count(0)
    expect(lesson.module("features")).to_contain_text("5×4×5×5")
    lesson.module("head").click()
    expect(lesson.root.locator(".tl-inspector")).to_contain_text(
        re.compile("parameters.* 10 × .* 100")
    )
    lesson.show("loop-model", "loop-trace")
    lesson.says("a frame marked ×6")
    expect(lesson.root.locator(".tl-title", has_text="×6")).to_be_visible()
    lesson.show("trap-trace")
    lesson.says("Click `sub`, and **View** its output")
    lesson.node("sub").click()
    lesson.view_output()


def follow_backpropagation(lesson):
    lesson.show("scalars", "scalars-trace")
    lesson.says("press `s`", "**Local rule**", "Click each layer")
    lesson.node("pow").click()
    for _ in range(2):
        lesson.nb.page.keyboard.press("s")
    expect(lesson.panel("rule")).to_contain_text("= 10")
    lesson.show("tiny", "layers-trace")
    for path in ("hidden", "relu", "out"):
        lesson.module(path).click()
        expect(lesson.panel("gradients")).to_contain_text("grad_output")


def follow_vanishing(lesson):
    lesson.show("network-code", "vanish-trace")
    lesson.says("**Gradient flow** under **Verdict**", "iteration picker", "activation RMS")
    expect(lesson.panel("depth")).to_contain_text("Gradient flow")
    lesson.colour_by("gradient norm")
    lesson.colour_by("activation RMS")
    lesson.press("Next iteration")


def follow_the_clinic(lesson):
    lesson.show("crash-model")
    lesson.says("`cat` made `(10, 8)`", "Click `exp` and **View**", "Click each finding")
    expect(lesson.node("cat")).to_contain_text("10×8")
    lesson.show("overflow-trace")
    lesson.node("exp").click()
    lesson.view_output()
    lesson.show("frozen-model", "loop-model", "loop-trace")
    for kind in ("double-softmax", "gradients-not-cleared"):
        lesson.root.locator(f'[data-finding="{kind}"]').click()
        expect(lesson.panel("finding")).to_contain_text("Fix:")


def follow_resnet(lesson):
    lesson.show("photo-code", "trace")
    lesson.says("Choose parameters in **Colour by**", "Click `embedder`", "Double-click a stage")
    expect(lesson.panel("depth")).to_contain_text("Gradient flow")
    lesson.colour_by("parameters")
    lesson.module("resnet.embedder").click()
    lesson.view_output()
    lesson.open("resnet.encoder.stages.1")
    lesson.open("resnet.encoder.stages.1.layers.0")
    expect(lesson.module("resnet.encoder.stages.1.layers.0.layer")).to_be_visible()


def follow_gpt2(lesson):
    lesson.show("prompt-code", "trace")
    lesson.says("`wte`", "`wpe`", "`lm_head`", "find the two `add` nodes", "**What if…**")
    for path in ("transformer.wte", "transformer.wpe", "lm_head"):
        expect(lesson.module(path)).to_be_attached()
    sums = lesson.root.locator(".tl-node", has_text=re.compile("^add"))
    outside = sums.count()
    lesson.open("transformer.h.0")
    expect(sums).to_have_count(outside + 2)
    lesson.module("transformer.h.0.attn").click()
    expect(lesson.root.get_by_role("button", name="What if…")).to_be_visible()
    lesson.says("click `attn`, and then **View attention weights**", "Click the name of a head")
    lesson.press("View attention weights")
    expect(lesson.panel("tensor").locator("canvas")).to_have_count(12)
    lesson.panel("tensor").locator("figcaption button").nth(3).click()
    expect(lesson.root.locator('[data-labels="rows"]').first).to_contain_text("red fox blue")


def follow_the_port(lesson):
    lesson.show("original-model", "port-model", "diff-first")
    lesson.says("the original's norm, and the port's `var`", "They part at the attention")
    marks = ["self.norm(x)", "x.var(dim=-1, keepdim=True)"]
    expect(lesson.panel("diff").locator("mark")).to_have_text(marks)
    lesson.show("diff-second")
    expect(lesson.panel("diff").locator("mark").last).to_have_text("q @ k.mT / 4")
    lesson.show("diff-cache")
    expect(lesson.panel("diff").locator("mark")).to_contain_text(["is_causal=True"] * 2)


def test_what_the_lessons_name_is_on_the_screen(open_notebook):
    nb = open_notebook([""])
    follow_the_quick_start(Lesson(nb, "quickstart"))
    follow_the_graph(Lesson(nb, 1))
    follow_backpropagation(Lesson(nb, 2))
    follow_vanishing(Lesson(nb, 3))
    follow_the_clinic(Lesson(nb, 4))
    follow_resnet(Lesson(nb, 5))
    follow_gpt2(Lesson(nb, 6))
    follow_the_port(Lesson(nb, 7))
