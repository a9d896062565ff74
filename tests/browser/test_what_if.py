"""Edits from the explorer, the attention viewer and its labels, in real JupyterLab."""

import pytest
from cells import LOAD, MODEL
from lab import settle
from playwright.sync_api import expect

TRACES = """other = tracelab.trace(model, x + 1)
t = %trace -o y = model(x)"""
ATTENTION = """tokens = ["<b>a</b>", " cat", "&", "sat", "."]
q = torch.randn(1, 2, 5, 4)
a = %trace -o --labels tokens nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)"""


def run_edit(nb, root, kind):
    """Checks what the explorer shows against the code that it offers."""
    root.get_by_label("Edit", exact=True).select_option(kind)
    if kind == "patch":
        root.get_by_label("Trace to patch from").select_option(label="other (Net)")
    if kind == "scale":
        root.get_by_label("Amount").clear()
        root.get_by_label("Amount").press_sequentially("-1.05")
    root.get_by_role("button", name="Run again").click()
    root.get_by_role("button", name="Copy as code").click()
    expect(root.locator('[data-panel="scenario"]')).to_contain_text("Copied")
    code = nb.page.evaluate("navigator.clipboard.readText()")
    nb.ask(f"exec({code!r}, globals())")
    cells = root.locator('[data-panel="outputs"] tr').nth(2).locator("td").all_inner_texts()
    expected = nb.ask(f"[t.{cells[0]}.item(), edited.{cells[0]}.item()]")
    assert [float(cell) for cell in cells[1:]] == pytest.approx(expected, 1e-3)
    expect(root.locator(".tl-edit")).to_be_visible()
    root.get_by_role("button", name="Back to the trace").click()
    settle(root)
    return code


def test_what_if_and_attention(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRACES, ATTENTION])
    nb.run(0, 1)
    root = nb.explorer(1)
    root.locator('[data-op="3"]').click()
    for kind in ("zero", "mean", "scale", "noise", "patch"):
        root.get_by_role("button", name="What if…").click()
        code = run_edit(nb, root, kind)
        assert ("-1.05" in code) == (kind == "scale")
    assert "other.ops[3]" in code and nb.ask("y is t.output")

    root.get_by_role("button", name="View scaled").click()
    viewer = root.locator('[data-panel="tensor"]')
    viewer.locator(".tl-cells span").nth(9).click()
    viewer.get_by_role("button", name="What if…").click()
    expect(viewer.get_by_label("Part to edit")).to_have_value("the clicked row")
    assert "x[1:2, 0:8] = 0" in run_edit(nb, root, "zero")

    root.get_by_label("Colour by").select_option("attribution")
    root.locator(".tl-cells span").nth(3).click()
    root.get_by_role("button", name="Colour by gradient × activation for [1, 1]").click()
    expect(root.locator("[data-legend]")).to_contain_text("for output[1, 1]")
    shown = float(root.locator('[data-op="3"] .tl-figure').text_content())
    assert shown == pytest.approx(nb.ask("(y[1, 1] - model.head.bias[1]).item()"), 1e-2)

    nb.run(2)
    root = nb.explorer(2)
    root.locator('[data-op="0"]').click()
    root.get_by_role("button", name="View attention weights").click()
    expect(root.locator('[data-panel="tensor"]')).to_contain_text("Derived")
    expect(root.locator('[data-labels="rows"]').first).to_have_text("<b>a</b> cat&sat.")
    root.locator(".tl-cells span").nth(5).hover()
    index, _, rest = root.locator("[data-readout]").text_content().partition(" = ")
    assert rest.endswith('" cat" → "<b>a</b>"')
    assert float(rest.split()[0]) == pytest.approx(nb.ask(f"a.ops[0].attention(){index}.item()"))


SHORTCUT = """import torch
from torch import nn
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.shortcut = nn.Embedding(9, 24), nn.Identity()
        self.attention = nn.MultiheadAttention(24, 12, batch_first=True)
    def forward(self, ids):
        x = self.table(ids)
        return self.shortcut(x) + self.attention(x, x, x)[0]
def hooked(module, hook):
    with module.register_forward_hook(hook):
        return block(ids)
block, ids = Block(), torch.randint(0, 9, (2, 20))"""


def test_a_shortcut_a_head_and_token_ids(open_notebook):
    nb = open_notebook([f"{LOAD}\n{SHORTCUT}", "t = %trace -o block(ids)"])
    nb.evaluate("app.shell.expandLeft()")
    nb.run(0, 1)
    root = nb.explorer(1)
    viewer, form = root.locator('[data-panel="tensor"]'), root.locator('[data-panel="what-if"]')

    def press(name, within=root):
        within.get_by_role("button", name=name).first.click()

    def copied(name):
        press(name)
        expect(root).to_contain_text("Copied")
        return nb.page.evaluate("navigator.clipboard.readText()")

    def run_and_repeat():
        press("Run again")
        nb.ask(f"exec({copied('Copy as code')!r}, globals())")
        press("Back to the trace")

    for is_in_viewer in (False, True):
        root.locator('[data-module="shortcut"]').first.dispatch_event("click")
        if is_in_viewer:
            root.locator('[data-panel="forward"]').get_by_text("View").click()
        press("What if…", viewer if is_in_viewer else root)
        run_and_repeat()
        assert nb.ask("edited.output.equal(hooked(block.shortcut, lambda m, a, y: 0 * y))")

    root.locator('[data-module="table"]').first.dispatch_event("click")
    press("View input")
    press("What if…", viewer)
    expect(form.get_by_label("Edit", exact=True).locator("option")).to_have_text(
        ["zero", "patch from"]
    )

    root.locator('[data-module="attention"]').first.dispatch_event("click")
    press("View attention weights")
    press("What if…", viewer)
    expect(form.get_by_label("Part to edit")).to_have_value("the whole tensor")
    expect(viewer.locator("canvas")).to_have_count(12)
    for each in (viewer, viewer.locator(".tl-panels")):
        assert (
            each.evaluate("e => e.scrollHeight + e.scrollWidth - e.clientHeight - e.clientWidth")
            == 0
        )
    head = viewer.locator("canvas").nth(7)
    head.hover()
    place = head.bounding_box()
    head.click()
    expect(form.get_by_label("Part to edit")).to_have_value("this head, in every sample")
    assert head.bounding_box() == place
    weights = "block.attention(*[block.table(ids)] * 3, average_attn_weights=False)[1]"
    assert nb.ask(f"{copied('Copy expression')}.equal({weights})")
    run_and_repeat()
    nb.ask("block.attention.out_proj.weight.data[:, 14:16].zero_().numel()")
    assert nb.ask("edited.output.allclose(block(ids), atol=1e-6)")
