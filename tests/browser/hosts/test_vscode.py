"""The real VS Code, as code-server serves it, with the widget manager of its Jupyter extension.

The rest of that extension is not to be had here, so the small one in `vscode/` stands in for it.
"""

import shutil

import nbformat
from hosting import (
    HERE,
    assert_has_theme,
    assert_trace_is_live,
    assert_watch_is_live,
    build,
    code_server,
)
from kernel import running_kernel
from lab import TIMEOUT_MS, settle
from playwright.sync_api import expect
from static_forms import assert_static_forms, saved_notebook

SCRIPTS = {
    "vscode/controller.js": ["--platform=node", "--external:vscode"],
    "vscode/renderer.js": ["--format=esm"],
}
# VS Code draws only the cells in sight, and an output cannot scroll them.
TALL = {"width": 1366, "height": 6000}


def test_a_saved_notebook_is_static_and_goes_live_when_it_runs(browser, server, tmp_path):
    build(SCRIPTS, extension := tmp_path / "extensions/widgets", server)
    shutil.copy(HERE / "vscode/package.json", extension)
    (folder := tmp_path / "work").mkdir()
    with running_kernel(tmp_path) as kernel:
        nbformat.write(saved_notebook(kernel), folder / "saved.ipynb")

    with code_server(tmp_path) as (url, password), browser.new_context(viewport=TALL) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.request.post(f"{url}login", form={"password": password})
        page.goto(f"{url}?folder={folder}")
        outputs = page.frame_locator("iframe.webview").frame_locator("#active-frame")

        def each_theme():
            for theme in ("dark", "light"):
                page.emulate_media(color_scheme=theme)
                expect(outputs.locator(f"body.vscode-{theme}")).to_be_attached()
                yield theme

        for theme in each_theme():
            assert_static_forms(outputs, theme)

        page.get_by_label("Run All").first.click()
        watch = outputs.locator("[data-tracelab]:has(.tl-watch)")
        assert_watch_is_live(watch)
        expect(watch).to_contain_text("Step 0 is open below")
        expect(outputs.locator("[data-tracelab]")).to_have_count(4)
        expect(outputs.locator(".tracelab-static")).to_have_count(1)  # A sweep has no widget.
        settle(outputs.locator("[data-tracelab]", has_text="They part here"))
        assert_trace_is_live(trace := outputs.locator("[data-tracelab]", has_text="broadcast"))
        for theme in each_theme():
            assert_has_theme(trace, theme)
        for wrapper in outputs.locator(".cell-output-ipywidget-background:has(.tl)").all():
            expect(wrapper).to_have_css("background-color", "rgba(0, 0, 0, 0)")
