"""A Trace, a Diff and a Watch in real marimo, which puts each widget in a shadow root."""

from cells import MODEL, WATCH
from lab import settle
from marimo_server import serve_marimo
from playwright.sync_api import expect

SETUP = f"import marimo as mo\nimport tracelab\n{MODEL}"
TRACE = "t = tracelab.trace(model, x)\nt"
BUTTON = "button = mo.ui.run_button(label='Run backward')\nbutton"
BACKWARD = "if button.value:\n    (t.output * 5).sum().backward()"
DIFF = "tracelab.trace(model, x).diff(tracelab.trace(model, x + 1))"


def test_a_trace_is_live_in_the_editor(page, tmp_path):
    with serve_marimo(tmp_path, [SETUP, TRACE, BUTTON, BACKWARD]) as url:
        page.goto(url)
        settle(root := page.locator("[data-tracelab]"))
        expect(root).to_have_css("font-size", "12px")
        output = page.locator(".output-area", has=root)
        assert output.evaluate("area => area.scrollHeight <= area.clientHeight")
        root.locator('[data-module="head"]').click()
        expect(root.locator('[data-panel="source"] mark')).to_have_text("self.head(scaled)")

        root.get_by_role("button", name="View weight").first.click()
        expect(root.locator(".tl-cells span").first).to_be_visible()
        root.get_by_role("button", name="Copy expression").click()
        expect(root.get_by_role("status").filter(has_text="Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == "t.ops[4].inputs[1].tensor"
        root.get_by_role("button", name="Close").click()

        root.locator('[data-op="2"]').click()
        expect(root.locator("h3")).to_have_text("view")
        root.locator(".tl-code").click(position={"x": 130, "y": 46})
        expect(root.locator("h3")).to_have_text("head")
        root.locator('[data-module="body"]').click()
        for key, text in [("s", "linear"), ("n", "body.1"), ("r", "view")]:
            page.keyboard.press(key)
            expect(root.locator("[data-position]")).to_contain_text(text)
            settle(root)

        gradients = root.locator('[data-panel="gradients"]')
        expect(gradients).to_contain_text("From a trial backward pass")
        page.get_by_role("button", name="Run backward").click()
        expect(gradients).to_contain_text("From your own backward pass")


def test_a_diff_and_a_watch_in_an_app(page, tmp_path):
    with serve_marimo(tmp_path, [SETUP, DIFF, WATCH], "run") as url:
        page.goto(url)
        diff, watch = (page.locator("[data-tracelab]").nth(index) for index in (0, 1))
        expect(diff.locator('[data-panel="diff"]')).to_contain_text("the input x differs")
        expect(watch).to_contain_text("6 samples")
        watch.get_by_role("button", name="Open the failing step, 27").click()
        expect(watch.locator("[data-finding]")).to_contain_text("div makes 6 inf")


RERUN = """button
runs.append(weakref.ref((again := tracelab.trace(model, x))._run))
again"""
COUNT = """again, gc.collect()
mo.md(f"{sum(run() is not None for run in runs)} of {len(runs)} traces are held")"""


def test_running_a_cell_again_lets_go_of_its_old_trace(page, tmp_path):
    setup = f"{SETUP}\nimport gc, weakref\nruns = []"
    button = "button = mo.ui.button(label='Again', value=0, on_click=lambda n: n + 1)\nbutton"
    with serve_marimo(tmp_path, [setup, button, RERUN, COUNT]) as url:
        page.goto(url)
        for count in range(1, 4):
            expect(page.get_by_text(f"1 of {count} traces are held")).to_be_attached()
            page.get_by_role("button", name="Again", exact=True).click()
        settle(page.locator("[data-tracelab]"))
