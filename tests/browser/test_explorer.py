"""The main job: from graph to source to gradients."""

import runpy
from pathlib import Path

import pytest
import torch
from cells import DIFF, EXTRA_OP, LOAD, MODEL, SPIKES, TRACE, TRAINING, WATCH
from lab import settle
from playwright.sync_api import expect

import tracelab

AXE = Path(__file__).parents[2] / "labextension/node_modules/axe-core/axe.min.js"


def module(root, path):
    return root.locator(f'[data-module="{path}"]')


def shown_norm(root, card=0):
    norm = root.locator('[data-panel="gradients"] [data-stat="norm"]').nth(card)
    return float(norm.inner_text().split()[1])


@pytest.mark.matrix
def test_from_graph_to_source_to_gradients(open_notebook):
    nb = open_notebook([MODEL, LOAD, TRACE, "(t.output * 5).sum().backward()"], own_kernel=True)
    nb.run(0, 1, 2)
    root = nb.explorer(2)
    marked, highlight = (
        root.locator('[data-panel="source"] mark'),
        nb.page.locator(".tracelab-highlight"),
    )
    expect(module(root, "head")).to_contain_text("head Linear 3×2")

    root.evaluate("element => element.scrollIntoView()")
    root.locator('[data-op="3"]').click()
    top = root.bounding_box()["y"]
    expect(marked).to_have_text("hidden.view(-1, 8) * 2")
    module(root, "body.1").click()
    expect(marked).to_have_text("nn.ReLU(inplace=True)")
    module(root, "head").click()
    expect(marked).to_have_text("self.head(scaled)")
    assert root.bounding_box()["y"] == top

    gradients = root.locator('[data-panel="gradients"]')
    expect(gradients).to_contain_text("From a trial backward pass")
    assert shown_norm(root, 1) == pytest.approx(nb.ask("t['head'].grad_input[0].stats.norm"), 1e-3)
    nb.run(3)
    expect(gradients).to_contain_text("From your own backward pass")
    assert shown_norm(root) == pytest.approx(5 * 6**0.5, 1e-3)
    module(root, "body").click()
    expect(gradients).to_contain_text("It does not require grad")

    # The model's cell ran before the extension was loaded.
    root.locator('[data-op="3"]').click()
    root.get_by_role("button", name="Go to source").click()
    expect(highlight).to_have_text("hidden.view(-1, 8) * 2")
    expect(highlight).to_be_in_viewport()
    nb.set_source(0, f"# edited\n{MODEL}")
    expect(highlight).to_have_count(0)
    expect(root.locator('[data-panel="source"]')).to_contain_text("edited since it ran")
    expect(marked).to_have_text("hidden.view(-1, 8) * 2")


def test_opening_panning_and_zooming_in_a_notebook_that_scrolls(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRACE, "\n" * 40])
    nb.run(0, 1)
    root = nb.explorer(1)

    def middle_top(node):
        box = node.locator("rect").bounding_box()
        return pytest.approx([box["x"] + box["width"] / 2, box["y"]], abs=2)

    module(root, "head").scroll_into_view_if_needed()
    before = middle_top(module(root, "head"))
    module(root, "head").dblclick()
    expect(root.locator('[data-op="4"]')).to_be_visible()
    assert middle_top(module(root, "head")).expected == before
    module(root, "body").dblclick()
    expect(module(root, "body.0")).to_have_count(0)
    settle(root)

    before, pane = (
        middle_top(module(root, "head")).expected,
        root.locator(".tl-pane").bounding_box(),
    )
    nb.page.mouse.move(pane["x"] + 20, pane["y"] + 200)
    nb.page.mouse.down()
    nb.page.mouse.move(pane["x"] + 70, pane["y"] + 230, steps=3)
    nb.page.mouse.up()
    assert [before[0] + 50, before[1] + 30] == middle_top(module(root, "head"))
    top = root.bounding_box()["y"]
    nb.page.mouse.wheel(0, 120)
    nb.page.wait_for_function(
        f"document.querySelector('[data-tracelab]').getBoundingClientRect().y < {top}"
    )
    width = module(root, "head").bounding_box()["width"]
    root.get_by_role("button", name="Zoom in").click()
    assert module(root, "head").bounding_box()["width"] == pytest.approx(1.25 * width, 0.03)
    root.get_by_role("button", name="Fit").click()

    root.get_by_role("button", name="Full size").click()
    expect(root.locator(".tl-explorer")).to_have_js_property("offsetWidth", 1366)


def test_colouring_searching_and_exporting(export, page, tmp_path):
    (script := tmp_path / "model.py").write_text(MODEL)
    names = runpy.run_path(str(script))
    root = export(tracelab.trace(names["model"], names["x"]))
    root.get_by_label("Colour by").select_option("gradient")
    expect(root.locator("[data-legend]")).to_contain_text("gradient norm")
    root.get_by_role("button", name="Verdict").click()
    root.locator('[data-depth="body.0"]').click()
    expect(module(root, "body.0")).to_have_attribute("aria-current", "true")
    root.get_by_role("button", name="Selection").click()
    root.get_by_role("button", name="Downstream").click()
    expect(root.locator(".tl-node.tl-dim")).to_have_count(1)  # Only the input.
    for query, hit in [("relu", "body.1"), ("(3, 2)", "Net"), ("8) * 2", "mul")]:
        root.get_by_role("combobox", name="Search").fill(query)
        page.keyboard.press("Enter")
        expect(root.locator("h3")).to_have_text(hit)
    root.get_by_label("Fold views").check()
    expect(root.locator('[data-op="2"]')).to_have_count(0)

    for kind, start in [("svg", b"<svg"), ("png", b"\x89PNG")]:
        with page.expect_download() as download:
            root.get_by_label("Export").select_option(kind)
        assert download.value.path().read_bytes().startswith(start)
        assert kind == "png" or "gradient norm, log scale" in download.value.path().read_text()
    root.get_by_role("button", name="Table").click()
    root.get_by_role("button", name="parameters").click()
    expect(root.locator("tbody tr td:first-child")).to_have_text(
        ["Net", "body", "body.0", "head", "body.1"]
    )


def test_stepping_and_the_keyboard(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRACE])
    nb.run(0, 1)
    root = nb.explorer(1)
    position = root.locator("[data-position]")
    module(root, "body").click()
    for key, text in [
        ("s", "forward 1 of 5: linear"),
        ("Shift+S", "forward 1 of 5: linear"),
        ("n", "forward 2 of 5: body.1"),
        ("r", "forward 3 of 5: view"),
        ("Shift+N", "forward 1 of 5: body"),
        ("ArrowDown", "forward 1 of 5: body.0"),
        ("b", "forward 1 of 5: body.0"),
        ("End", "forward 5 of 5: output"),
    ]:
        nb.page.keyboard.press(key)
        expect(position).to_have_text(text)
        settle(root)
    assert nb.evaluate("return panel.model.cells.length") == 2
    root.get_by_label("Moment in the run").fill("5")
    expect(position).to_have_text("backward 1 of 5: linear")
    expect(root.locator('[data-panel="rule"]')).to_contain_text("∂L/∂head.weight = g.mT @ scaled")
    expect(root.locator('[data-panel="autograd"]')).to_contain_text("AddmmBackward0")
    expect(root.locator('[data-panel="source"] mark')).to_have_text("self.head(scaled)")
    expect(module(root, "head")).to_have_attribute("aria-expanded", "false")
    for text in ("2 of 5: mul", "3 of 5: view", "4 of 5: body"):
        root.get_by_role("button", name="Step over").click()
        expect(position).to_have_text(f"backward {text}")
    nb.page.keyboard.press("Shift+S")
    expect(position).to_have_text("backward 3 of 5: view")
    root.get_by_role("button", name="Play").click()
    expect(position).to_have_text("backward 5 of 5: linear")
    root.get_by_role("button", name="Play").click()  # At the end, it starts again.
    expect(position).to_contain_text("forward")
    root.get_by_role("button", name="Pause").click()

    module(root, "head").click()
    root.get_by_role("button", name="View output").click()
    root.get_by_role("button", name="Close").click()
    nb.page.keyboard.press("Shift+S")
    expect(position).to_have_text("forward 4 of 5: mul")
    root.get_by_role("button", name="Fit").click()
    settle(root)
    nb.page.keyboard.press("ArrowUp")
    expect(position).to_have_text("forward 3 of 5: view")


def test_a_training_loop_folds_into_one_step_with_its_own_gradients(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRAINING, "t = tracelab.last()"])
    nb.run(0, 1, 2)
    root = nb.explorer(1)
    names = ["step ×3", "batch", "Adam.zero_grad", "Net", "head", "loss", "backward", "Adam.step"]
    expect(root.locator(".tl-name")).to_contain_text(names)
    assert root.locator(".tl-order").count() >= 3
    expect(root.locator('[data-panel="verdict"]')).to_contain_text("Nothing found")
    expect(root.locator('[data-panel="figures"]')).to_contain_text("58 trainable, 0 frozen")

    root.locator('[data-event="update"]').click()
    expect(root.locator('[data-panel="source"] mark')).to_have_text("optimiser.step()")
    expect(root.locator('[data-panel="event"]')).to_contain_text("4 of 4 tensors")
    root.locator('[data-event="update"]').dblclick()
    expect(root.locator('[data-event="update"]')).to_have_attribute("aria-expanded", "true")
    root.locator('[data-event="update"]').dblclick()
    settle(root)

    def copied_from(button):
        root.get_by_role("button", name=button, exact=True).first.click()
        expect(root.locator('[data-panel="tensor"] b')).to_contain_text("gradient of")
        root.get_by_role("button", name="Copy expression").click()
        expect(root.locator('[data-panel="tensor"]')).to_contain_text("Copied")
        nb.page.keyboard.press("Escape")
        return nb.page.evaluate("navigator.clipboard.readText()")

    module(root, "head").dispatch_event("click")
    for step in range(3):
        expect(root.locator(".tl-subtitle")).to_contain_text(f"call {step + 1} of 3")
        weight = f"t['head', {step}].parameters['weight'].grad"
        assert shown_norm(root, 2) == pytest.approx(nb.ask(f"{weight}.stats.norm"), 1e-3)
        assert nb.ask(f"{copied_from('View gradient of weight')}.equal({weight}.tensor)")
        nb.page.keyboard.press("]")
    nb.page.keyboard.press("s")
    expect(root.locator("h3")).to_have_text("linear")
    share = "t['head', 2].ops[0].grad_input[0]"
    assert shown_norm(root, 1) == pytest.approx(nb.ask(f"{share}.stats.norm"), 1e-3)
    assert nb.ask(f"{copied_from('View gradient of scaled')}.equal({share}.tensor)")


def test_a_tiny_graph_shows_its_numbers_and_rules(export):
    a, b = (torch.tensor(n, requires_grad=True) for n in (2.0, -3.0))
    root = export(tracelab.trace(lambda: (a * b) ** 2))
    expect(root.locator('[data-op="0"]')).to_contain_text("= -6 grad -12")
    root.locator('[data-op="0"]').click()
    expect(root.locator('[data-panel="rule"]')).to_contain_text("∂L/∂a = g * b = (-12) * (-3) = 36")


BROKEN = """%%trace
big = torch.ones(2, 3, 400, 300)
big[1, 2, 350, 290] = -0.1
out = model(x).sum() + big.log().sum()"""


def test_a_finding_opens_at_its_op_and_the_viewer_finds_the_nan(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", BROKEN])
    nb.run(0, 1)
    root = nb.explorer(1)
    expect(root.locator('[data-panel="findings"]')).to_contain_text("log makes 1 NaN")
    expect(root.locator('[data-panel="source"] mark')).to_have_text("big.log()")
    expect(root.locator(".tl-node.tl-lit")).to_have_count(3)
    nb.page.locator(".tracelab-error").hover()
    expect(nb.page.locator(".tracelab-tooltip")).to_contain_text("log makes 1 NaN")

    root.locator("[data-finding]").click()
    expect(root.locator(".tl-example del")).to_be_hidden()
    root.get_by_text("An example of this mistake").click()
    expect(root.locator(".tl-example del")).to_be_visible()
    root.get_by_role("button", name="View output").click()
    viewer = root.locator('[data-panel="tensor"]')
    expect(viewer.locator("canvas")).to_have_count(2)
    viewer.get_by_role("button", name="First NaN").click()
    expect(viewer.locator("[data-readout]")).to_have_text("[1, 2, 350, 290] = NaN")
    viewer.get_by_label("side by side").select_option("1")
    expect(viewer.locator("canvas")).to_have_count(3)
    viewer.get_by_label("A scale for each panel").check()
    expect(viewer.locator("figcaption").first).to_contain_text("±")
    viewer.get_by_role("button", name="Copy expression").click()
    expect(viewer.get_by_role("status")).to_contain_text("Copied")
    copied = nb.page.evaluate("navigator.clipboard.readText()")
    assert nb.ask(f"{copied}.isnan().nonzero().tolist()") == [[1, 2, 350, 290]]

    module(root, "head").dispatch_event("click")
    root.get_by_role("button", name="View weight").first.click()
    viewer.locator(".tl-cells span").nth(9).hover()
    index, number = viewer.locator("[data-readout]").inner_text().split(" = ")
    assert index == "[1, 1]" and nb.ask(f"bool(model.head.weight[1, 1] == {number})")


def test_the_notebook_and_the_graph_point_at_each_other(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRACE])
    nb.run(0, 1)
    root = nb.explorer(1)
    shapes = nb.page.locator(".tracelab-shape")
    nb.cell(0).locator(".cm-line").get_by_text("view").click()
    expect(root.locator("h3")).to_have_text("view")
    expect(shapes).to_have_count(4)
    assert [each.get_attribute("data-shape") for each in shapes.all()] == [
        "batch 3 × feat 8",
        "batch 3 × feat 8",
        "batch 3 × feat 2",
        "batch 3 × feat 2",
    ]
    box = root.locator(".tl-code").bounding_box()
    root.locator(".tl-code").click(position={"x": 130, "y": box["height"] - 12})
    expect(root.locator("h3")).to_have_text("head")

    nb.command("tracelab:toggle-annotations")
    expect(shapes).to_have_count(0)
    nb.command("tracelab:toggle-annotations")
    expect(shapes).to_have_count(4)
    nb.set_source(0, "edited")
    expect(shapes).to_have_count(1)
    nb.command("tracelab:open-side-panel")
    module(nb.page.locator("#tracelab-side-panel"), "head").click()
    expect(
        nb.page.locator("#tracelab-side-panel").get_by_role("button", name="View weight").first
    ).to_be_visible()


LOOP = """%%trace
h = x.abs()
for step in range(3000):
    h = (h + 1).sqrt() * (1 if step != 2500 else torch.inf * 0)
h = model(h)"""


def test_a_loop_folds_and_any_iteration_can_be_reached(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", LOOP])
    nb.run(0, 1)
    root = nb.explorer(1)
    picker = root.get_by_label("Iteration of loop")
    expect(picker).to_have_value("2500")
    expect(root.locator(".tl-title.tl-error")).to_contain_text("loop ×3,000")
    assert root.locator(".tl-node").count() < 30
    picker.fill("1700")
    picker.press("Enter")
    expect(root.locator('[data-op="5103"]')).to_have_attribute("aria-current", "true")
    root.get_by_role("button", name="Next iteration").click()
    expect(root.locator('[data-op="5104"]')).to_be_visible()


def test_a_diff_and_a_watch(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", DIFF, WATCH, EXTRA_OP])
    nb.run(0, 1)
    root = nb.explorer(1)
    expect(root.locator('[data-panel="diff"]')).to_contain_text("the parameter head.bias differs")
    expect(root.locator('[data-panel="diff"] mark')).to_have_text(["self.head(scaled)"] * 2)
    expect(root.locator("[data-legend]")).to_contain_text("relative error")
    expect(root.locator('[data-panel="depth"]')).to_contain_text("Error by depth")
    expect(root.locator('[data-panel="diff"] h3')).to_contain_text("The outputs differ")
    nb.run(3)
    root = nb.explorer(3)
    expect(root.locator("[data-legend]")).to_have_text("relative error NaN or inf")
    expect(root.locator('[data-panel="diff"] h4')).to_contain_text(
        ["no op here", "Second run: add"]
    )
    expect(root.locator('[data-panel="structure"]')).to_contain_text("the second add")
    root.locator('[data-op="5"]').click()
    panel = root.locator('[data-panel="diff"]')
    expect(panel.locator("h4")).to_contain_text(["First run: relu", "Second run: relu"])
    expect(panel).to_contain_text("Only the second runs add before this")
    nb.run(2)
    nb.evaluate("void panel.content.scrollToItem(2, 'start')")
    root = nb.cell(2).locator("[data-tracelab]")
    expect(root).to_contain_text("6 samples")
    expect(root.locator("[data-outcome]")).to_contain_text("1 error")
    expect(root.locator("[data-watch-finding]").first).to_contain_text("At step 27: div makes")
    expect(root.locator('[data-panel="watch-findings"] mark')).to_have_text(
        "model(x) / (step - 27)"
    )
    root.locator('[data-chart="loss"]').hover(position={"x": 1, "y": 20})
    shown = float(root.locator('[data-curve-readout="loss"]').inner_text().split()[-1])
    assert shown == pytest.approx(nb.ask("w.losses[0]"), 1e-3)
    root.locator('[data-chart="a heatmap"]').click(position={"x": 100, "y": 140})
    expect(root.locator(".tl-explorer .tl-heading code")).to_have_text("step 5")
    shown = float(root.locator("[data-readout]").inner_text().split()[-1])
    assert shown == pytest.approx(nb.ask("w.history['head']['grad_output'][1]"), 1e-3)
    root.get_by_role("button", name="Open the failing step, 27").click()
    expect(root.locator(".tl-explorer mark")).to_have_text("model(x) / (step - 27)")


def test_a_click_on_a_spike_opens_its_step(open_notebook):
    nb = open_notebook([LOAD, SPIKES])
    nb.run(0, 1)
    root = nb.cell(1).locator("[data-tracelab]")
    expect(root.locator("[data-watch-finding]").first).to_contain_text("At step 523: The loss")
    expect(root.locator('[data-panel="watch-findings"]')).to_contain_text("Sample 5 of 16")
    for chart, step in (("loss", 523), ("gradient", 301)):
        mark = root.locator(f'[data-chart="{chart}"] [data-spike="{step}"]')
        root.locator(f'[data-chart="{chart}"]').scroll_into_view_if_needed()
        box = mark.bounding_box()
        nb.page.mouse.click(box["x"] + box["width"] / 2 - 4, box["y"] + box["height"] / 2 + 3)
        expect(root.locator(".tl-explorer .tl-heading code")).to_have_text(f"step {step}")


def test_it_passes_axe_in_both_themes(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", LOOP.replace("3000", "20").replace("2500", "9"), WATCH])
    nb.run(0, 1, 2)
    root = nb.explorer(1)
    nb.page.add_script_tag(path=AXE)

    def check():
        found = nb.page.evaluate("axe.run('[data-tracelab]')")["violations"]
        assert not [(v["id"], n["html"], n["failureSummary"]) for v in found for n in v["nodes"]]

    for theme in ("Dark", "Light"):
        nb.set_theme(theme)
        root.locator("[data-finding]").click()
        root.get_by_label("Colour by").select_option("time")
        root.get_by_role("combobox", name="Search").fill("sqrt")
        check()
        nb.page.keyboard.press("Enter")
        root.get_by_role("button", name="View output").first.click()
        expect(root.locator(".tl-cells")).to_be_visible()
        check()
        root.get_by_role("button", name="Table").click()
        check()
