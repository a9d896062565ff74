"""A stand-in for Colab, whose page is not public. `colab/` says what it takes from the real one."""

from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
from cells import WATCH
from hosting import assert_has_theme, assert_trace_is_live, assert_watch_is_live, build
from playwright.sync_api import expect
from static_forms import BROADCAST, SETUP, brightness

SCRIPTS = {f"colab/{name}.js": ["--format=esm"] for name in ("notebook", "output")}
PAGE = """<!doctype html><style>
html { --colab-primary-surface-color: #fff; --colab-primary-text-color: #212121 }
[theme=dark] { --colab-primary-surface-color: #383838; --colab-primary-text-color: #d5d5d5 }
body { margin: 0; display: flow-root; color: var(--colab-primary-text-color) }
body { background: var(--colab-primary-surface-color) }
</style><body>"""
CLOSE_BUNDLE = "from tracelab.display import notebook\nnotebook._shared_bundle().close()"


@pytest.fixture(scope="module")
def site(server, tmp_path_factory):
    build(SCRIPTS, folder := tmp_path_factory.mktemp("colab"), server)
    for name in ("notebook", "output"):
        (folder / f"{name}.html").write_text(
            f'{PAGE}<script type="module" src="{name}.js"></script>'
        )
    handler = partial(SimpleHTTPRequestHandler, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        Thread(target=files.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{files.server_port}/"
        files.shutdown()
    server.stop_kernels()


@pytest.mark.parametrize("theme", ["light", "dark"])
def test_each_output_is_live_in_an_iframe_of_its_own(page, site, theme):
    page.goto(f"{site}notebook.html")
    page.evaluate("theme => document.documentElement.setAttribute('theme', theme)", theme)

    def run(code):
        page.evaluate("code => void run(code)", code)
        reply = page.wait_for_function("window.reply").json_value()
        assert reply["status"] == "ok", reply

    for code in (SETUP, BROADCAST, WATCH):
        run(code)
    trace, watch = (page.frame_locator(f"iframe >> nth={at}") for at in range(2))
    assert_trace_is_live(trace.locator("[data-tracelab]"))
    assert_watch_is_live(watch.locator("[data-tracelab]"))
    assert_has_theme(trace.locator("[data-tracelab]"), theme)

    # Without the explorer's code, as in a notebook that was saved, the static form shows.
    run(CLOSE_BUNDLE)
    page.evaluate("document.querySelector('iframe').contentWindow.location.reload()")
    expect(mark := trace.locator("[data-tracelab-fallback] mark")).to_be_visible()
    assert (brightness(mark.locator(".."), "color") > 0.5) == (theme == "dark")
