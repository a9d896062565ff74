"""Where the user lands: in a file that was edited, and below a trace that failed."""

import pytest
from cells import LOAD
from cells import MODEL as SMALL_MODEL
from lab import settle
from playwright.sync_api import expect

MODEL = """import torch
class Left(torch.nn.Module):
    def forward(self, x):
        x = x.neg()
        return x.sin()
class Net(torch.nn.Module):
    def forward(self, x):
        x = x.neg()
        x = x.cos()
        x = x.neg()
        return x.sin()
"""
SELECTION = """const view = panel.content.editor.editor, { from, to } = view.state.selection.main;
return [view.state.doc.lineAt(from).number, view.state.sliceDoc(from, to)]"""
# Each edit, and where the first `neg` then stands.
EDITS = [
    (MODEL, 8),
    ("# One.\n\n" + MODEL.replace("    ", "  "), 10),
    (MODEL.replace("x = x.neg()\n        x = x.cos()", "x = x.abs()\n        x = x.cos()"), None),
    (MODEL.replace("        x = x.neg()\n        x = x.cos()\n", ""), None),
]


def test_go_to_source_selects_the_text_that_ran_or_none(open_notebook, server):
    (server.root / "edited_net.py").write_text(MODEL)
    cell = "%load_ext tracelab\nimport torch, edited_net\n%trace edited_net.Net()(torch.ones(2))"
    nb = open_notebook([cell])
    nb.run(0)
    explorer = nb.explorer(0)
    explorer.locator('[data-op="1"]').click()
    for text, line in EDITS:
        (server.root / "edited_net.py").write_text(text)
        explorer.get_by_role("button", name="Go to source").click()
        expect(nb.page.locator(".jp-FileEditor .cm-focused")).to_be_visible()
        at, selected = nb.evaluate(SELECTION)
        assert [at, selected] == [line, "x.neg()"] if line else not selected
        if not line:
            expect(nb.page.get_by_text("edited_net.py was edited").first).to_be_visible()
        nb.evaluate("const { context } = panel; panel.dispose(); context.dispose()")


def test_after_shift_enter_on_a_failing_trace_the_cause_is_in_sight(open_notebook):
    setup = (
        "%load_ext tracelab\nimport torch\nfrom torch import nn\n"
        "model = nn.Sequential(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(9, 2)))"
    )
    nb = open_notebook([setup, "%trace model(torch.ones(3, 4))"])
    nb.evaluate("app.shell.expandLeft()")
    nb.run(0)
    nb.cell(1).locator(".cm-content").click()
    nb.page.keyboard.press("Shift+Enter")
    cause = nb.cell(1).locator(".jp-OutputArea-child", has_text="tracelab: error [exception]")
    expect(cause).to_contain_text("nn.Linear(9, 2)")
    nb.page.keyboard.type("x")  # JupyterLab then scrolls past the traceback, to the next cell.
    expect(cause).to_be_in_viewport(ratio=0.9)


@pytest.mark.matrix
def test_after_shift_enter_on_a_silent_bug_the_finding_is_in_sight(open_notebook):
    bug = "%%trace\n" + "#\n" * 20 + "(model(x)[:, :1] - x[:, 0]).square().mean()"
    nb = open_notebook([f"{LOAD}\n{SMALL_MODEL}", bug, *["1"] * 12])
    nb.run(0)
    nb.activate(1)
    nb.command("notebook:run-cell-and-select-next")
    settle(root := nb.cell(1).locator("[data-tracelab]"))
    for part in ("[data-finding]", '[data-panel="finding"] mark', ".tl-pane"):
        expect(root.locator(part).first).to_be_in_viewport(ratio=1)
