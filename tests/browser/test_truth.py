"""The explorer shows nothing false or stale, and says what it leaves out."""

import nbformat
import torch
from cells import LOAD, MODEL, TRACE
from lab import settle, wait_until
from playwright.sync_api import expect

import tracelab
from tracelab.display.widget import MIME

WRONG = """%%trace
h = model.body(x)
out = model.head(h[:, :5])"""
RIGHT = """%%trace
h = model.body(x)
out = model.head(h)
out.sum().backward()
torch.optim.SGD(model.parameters(), 0.1).step()
print(out.mean())"""


def shapes_in(cell):
    return [each.get_attribute("data-shape") for each in cell.locator(".tracelab-shape").all()]


def test_shapes_and_the_side_panel_follow_the_cell(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", WRONG])
    nb.run(0)
    nb.run(1, raises="RuntimeError")
    nb.explorer(1)
    expect(nb.cell(1).locator(".tracelab-error")).to_have_count(1)
    assert shapes_in(nb.cell(1)) == ["batch 3 × feat 8"]
    nb.command("tracelab:open-side-panel")
    panel = nb.page.locator("#tracelab-side-panel")
    expect(panel.locator("[data-finding]")).to_have_count(1)
    expect(panel).to_contain_text(nb.name)

    nb.set_source(1, RIGHT)
    nb.run(1)
    expect(panel).to_contain_text("Nothing found")
    expect(nb.page.locator(".tracelab-error, .tracelab-highlight")).to_have_count(0)
    nb.explorer(1)
    expect(nb.cell(1).locator(".tracelab-shape")).to_have_count(2)
    assert shapes_in(nb.cell(1)) == ["batch 3 × feat 8", "batch 3 × feat 2"]
    panel.get_by_role("button", name="Close panel").click()
    expect(panel).to_have_count(0)
    nb.command("tracelab:open-side-panel")
    expect(panel).to_be_visible()
    nb.evaluate("panel.dispose()")
    expect(panel).to_have_count(0)


def test_links_hold_through_moves_undos_and_a_reload(open_notebook):
    broken = "%trace model(x.double())"
    cells = [LOAD, MODEL, TRACE, broken, "(t.output * 5).sum().backward()"]
    nb = open_notebook(cells)
    nb.page.set_viewport_size({"width": 1366, "height": 2400})
    nb.run(0, 1)
    nb.run(3, raises="RuntimeError")
    nb.run(2)
    model_cell = nb.page.locator(".jp-Cell", has_text="class Net")

    def assert_linked(word, name):
        root = nb.explorer(2)
        expect(model_cell.locator(".tracelab-shape")).to_have_count(3)
        expect(model_cell.locator(".tracelab-error")).to_have_count(0)
        model_cell.locator(".cm-line").get_by_text(word, exact=True).last.click()
        expect(root.locator("h3")).to_have_text(name)

    assert_linked("view", "view")
    nb.command("notebook:move-cell-up")
    assert_linked("head", "head")
    nb.command("notebook:delete-cell")
    nb.command("notebook:undo-cell-action")
    assert_linked("view", "view")
    nb.page.keyboard.type("z")
    expect(model_cell.locator(".tracelab-shape")).to_have_count(0)
    nb.page.keyboard.press("Control+z")
    assert_linked("head", "head")

    nb.save()
    nb.load()
    expect(nb.explorer(2).locator(".tl-tag")).to_have_count(0)  # It is live again.
    assert_linked("view", "view")
    before = nbformat.read(nb.path, 4).cells[2].outputs[0].data[MIME]["payload"]
    nb.run(4)
    expect(nb.explorer(2).locator('[data-panel="gradients"]')).to_contain_text("your own backward")
    nb.save()
    assert nbformat.read(nb.path, 4).cells[2].outputs[0].data[MIME]["payload"] != before


def test_a_file_shows_its_tensors_and_is_read_again_on_reload(open_notebook, server):
    def save(number):
        x = torch.tensor([[number, 1], [torch.nan, 3]], dtype=torch.bfloat16)
        tracelab.trace(lambda x: x * 2, x).save(server.root / "again.tracelab")

    def assert_shows(first):
        settle(root)
        root.locator('[data-op="0"]').click()
        root.get_by_role("button", name="View output").click()
        expect(root.locator(".tl-cells span")).to_have_text([first, "2", "NaN", "6"])
        root.get_by_role("button", name="First NaN").click()
        expect(root.locator("[data-readout]")).to_have_text("[1, 0] = NaN")

    save(-0.75)
    nb = open_notebook([""])
    nb.command("docmanager:open", {"path": "again.tracelab"})
    root = nb.page.locator("[data-tracelab]")
    assert_shows("-1.5")
    save(20.0)
    nb.evaluate("await panel.context.revert()")
    expect(root.locator('[data-panel="tensor"]')).to_have_count(0)
    assert_shows("40")
    saved = (server.root / "again.tracelab").read_bytes()
    nb.command("docmanager:save")
    expect(nb.page.locator(".jp-Dialog")).to_have_count(0)
    assert (server.root / "again.tracelab").read_bytes() == saved


DEEP = """import random
from torch import nn
random.seed(0)
kinds = [nn.Tanh, nn.Softsign, nn.ELU, nn.Identity]
deep = nn.Sequential(*(random.choice(kinds)() for _ in range(1500)), nn.Linear(4, 37))
%trace --no-backward deep(x)"""
ENDLESS = """%%trace
h = model(x)
open("started", "w").close()
while True:
    __import__("time").sleep(0.05)"""


def test_a_big_trace_a_busy_kernel_and_an_interrupt(open_notebook, server):
    nb = open_notebook([f"{LOAD}\n{MODEL}", DEEP, ENDLESS], own_kernel=True)
    nb.run(0, 1)
    root = nb.explorer(1)
    nb.save()
    search = root.get_by_role("combobox", name="Search")
    search.fill("3x37")
    expect(root.locator("[data-tally]")).to_have_text("4 matches")
    search.fill("1499")
    nb.page.keyboard.press("Enter")  # The kernel has not been asked yet.
    expect(root.locator("h3")).to_have_text("1499")
    root.get_by_role("button", name="Table").click()
    expect(root.locator('[data-panel="table"]')).to_contain_text("500 of 1,502 rows")
    root.get_by_role("button", name="parameters").click()
    expect(root.locator("tbody tr").nth(1)).to_contain_text("1500")
    root.get_by_role("button", name="Table").click()

    nb.start(2)
    wait_until((server.root / "started").exists)
    nb.explorer(1).get_by_role("button", name="View output").click()
    expect(root.locator("[data-waiting]")).to_contain_text("Waiting for the kernel")
    nb.evaluate("await panel.sessionContext.session.kernel.interrupt()")
    expect(root.locator(".tl-cells")).to_be_visible()
    expect(nb.explorer(2).locator('[data-module="head"]')).to_be_attached()

    nb.evaluate("await panel.sessionContext.shutdown()")
    root = nb.load().explorer(1)
    root.get_by_role("combobox", name="Search").fill("1499")
    expect(root.locator("[data-tally]")).to_contain_text("1 match in the saved summary")
    root.get_by_role("button", name="Table").click()
    expect(root.locator('[data-panel="table"]')).to_contain_text("of 1,502 module calls")


LIBRARY = """from torch import nn
class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.layer = nn.Linear(4, 4), nn.Linear(4, 4)
    def forward(self, x):
        return self.layer(self.first(x).softmax(0))
"""


def test_experiments_a_continued_magic_and_a_source_file(open_notebook, server):
    (server.root / "mixer.py").write_text(LIBRARY)
    setup = f"{LOAD}\nimport torch, mixer\nmodel = mixer.Mixer()"
    setup += "\nx, y = torch.randn(6, 4), torch.randint(4, (6,))"
    traced = "%trace --no-diagnose torch.nn.functional.cross_entropy(model(x), \\\n  y)"
    nb = open_notebook([setup, traced])
    nb.run(0, 1)
    root = nb.explorer(1)
    expect(root.locator('[data-panel="verdict"]')).to_contain_text("Checked:")
    before = nb.outputs(1)[0]["data"]
    root.get_by_role("button", name="Run experiments").click()
    expect(root.locator('[data-panel="verdict"]')).to_contain_text("added 1 finding")
    expect(root.locator('[data-panel="finding"] mark')).to_have_text("self.first(x).softmax(0)")
    expect(root.get_by_role("button", name="Run experiments")).to_have_count(0)
    wait_until(lambda: nb.outputs(1)[0]["data"]["text/plain"] != before["text/plain"])

    root.locator(".tl-op", has_text="cross_entropy").click()
    expect(root.locator("mark")).to_contain_text("cross_entropy")
    expect(root.locator('[data-panel="source"]')).not_to_contain_text("edited")
    root.locator(".tl-op", has_text="softmax").click()
    root.get_by_role("button", name="Go to source").click()
    nb.page.wait_for_function("getSelection().toString() == 'self.first(x).softmax(0)'")
    assert nb.evaluate("return panel.context.path") == "mixer.py"


def test_a_training_loop_explains_its_marks(export):
    net = torch.nn.Linear(4, 1)
    opt = torch.optim.SGD(net.parameters(), 0.05)
    with tracelab.record() as t:
        rows = list(zip(torch.randn(32, 4), torch.randn(32)))
        for xb, yb in torch.utils.data.DataLoader(rows, 8):
            loss = ((net(xb) - yb) ** 2).mean()
            loss.backward()
            opt.step()
    root = export(t)
    inspector = root.locator('[data-panel="inspector"]')
    expect(inspector).to_contain_text("not cleared")
    expect(inspector.locator(".tl-headline")).to_contain_text("a tensor of the batch")

    root.locator(".tl-node", has_text="backward").click()
    expect(inspector.locator(".tl-headline")).to_contain_text("not cleared")
    root.locator('[data-event="fetch"]').click()
    expect(inspector.locator("mark")).to_contain_text(["torch.utils.data.DataLoader"])
    expect(inspector.locator("mark", has_text="backward")).to_have_count(0)
    root.locator(".tl-node", has_text="SGD.step").click()
    names, values = (inspector.locator(f".tl-facts {tag}").all() for tag in ("dt", "dd"))
    assert len(names) == 3
    assert [n.bounding_box()["y"] for n in names] == [v.bounding_box()["y"] for v in values]


DESCENT = """%%trace
w = torch.tensor(-2.0, requires_grad=True)
for _ in range(12):
    loss = (w + 1) ** 2 - 5
    loss.backward()
    with torch.no_grad():
        w -= 0.1 * w.grad
    w.grad.zero_()"""


def test_the_output_of_a_cell_that_trains_comes_last_with_its_number(open_notebook):
    nb = open_notebook([f"{LOAD}\nimport torch", DESCENT])
    nb.run(0, 1)
    root = nb.explorer(1)
    boxes = {
        node.text_content(): node.bounding_box()["y"] for node in root.locator(".tl-node").all()
    }
    assert "output" in max(boxes, key=boxes.get)
    root.locator(".tl-node", has_text="output").click()
    expect(root.locator('[data-panel="forward"] .tl-data')).to_contain_text("-1.06")
