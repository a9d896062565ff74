"""Axes in the explorer: their names, pointing at one, and the tensor viewer's use of them."""

import re

import torch
from cells import LOAD
from playwright.sync_api import expect
from torch import nn

import tracelab

# Every size is 4, so that only dataflow can tell the axes apart.
ATTENTION = """import torch
x = torch.randn(4, 4, 4, 4, requires_grad=True)
words = ["the", "cat", "sat", "down"]"""
STEPS = """%%trace --labels words
B, H, T, D = x.shape
mixed = torch.nn.functional.scaled_dot_product_attention(x, x, x)
rest = mixed.transpose(1, 2)[:, 1:]
pooled = rest.mean(1)"""


class Pooling(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(4, 4, batch_first=True), nn.Linear(4, 4)

    def forward(self, x):
        rows = self.rnn(x)[0].flatten(0, 1)
        return self.head(rows.unflatten(0, (4, 4)).mean(1))


def lit_nodes(root):
    return root.locator(".tl-node.tl-on-axis .tl-name")


def test_pointing_at_an_axis_lights_it_and_no_other_of_its_size(page, export):
    root = export(tracelab.trace(Pooling(), torch.randn(4, 4, 4)))
    expect(root.locator(".tl-edge text", has_text="*")).to_have_text("batch*seq 16 × feat 4")
    root.locator(".tl-op", has_text="unflatten").click()
    shape = root.locator('[data-panel="forward"] .tl-named-shape')
    expect(shape).to_have_text("batch 4 × sequence 4 × features 4")
    expect(root.locator('[data-panel="gradients"]')).to_contain_text("batch*sequence 16")

    shape.get_by_text("sequence 4").hover()
    expect(lit_nodes(root)).to_have_text(["x", "gru", "flatten", "unflatten"])
    expect(root.locator(".tl-edge.tl-on-axis")).to_have_count(4)
    expect(root.locator('[data-panel="inputs"] .tl-on-axis')).to_have_text("batch*sequence 16")
    page.mouse.move(0, 0)
    expect(root.locator(".tl-on-axis")).to_have_count(0)

    shape.get_by_text("sequence 4").focus()
    page.keyboard.press("Shift+Tab")
    expect(root.locator('[data-module="head"].tl-on-axis')).to_be_visible()
    page.keyboard.press("Shift+Tab")
    expect(root.locator(".tl-on-axis")).to_have_count(0)

    root.get_by_role("button", name="Table").click()
    expect(root.locator("tbody tr", has_text="GRU")).to_contain_text("batch 4 × seq 4 × feat 4")


def test_the_cell_and_the_viewer_use_the_names_and_the_labels(open_notebook):
    nb = open_notebook([f"{LOAD}\n{ATTENTION}", STEPS])
    nb.run(0, 1)
    root = nb.explorer(1)
    pointed = nb.cell(1).locator('.tracelab-axes [data-text="T 4"]')
    expect(pointed).to_have_attribute("title", "dim 2: T 4 (sequence)")
    pointed.hover()
    expect(lit_nodes(root).last).to_have_text("getitem")
    expect(nb.cell(1).locator(".tracelab-on-axis")).to_have_count(2)

    root.locator(".tl-op", has_text="getitem").click()
    root.get_by_role("button", name="View rest", exact=True).click()
    viewer = root.locator('[data-panel="tensor"]')
    expect(viewer.get_by_label("rows")).to_have_value("1")
    expect(viewer.get_by_label("columns")).to_have_value("3")
    expect(viewer.get_by_role("slider")).to_have_accessible_name(re.compile("^B"))
    expect(viewer.locator("figcaption")).to_have_text([f"H = {head}" for head in range(4)])
    expect(viewer.locator('[data-labels="rows"]').first).to_have_text("catsatdown")
    expect(viewer.locator('[data-labels="columns"]').first).to_be_empty()
