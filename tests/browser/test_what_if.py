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
