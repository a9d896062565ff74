"""The widget where the extension is absent and the explorer's code cannot come, or cannot run."""

from cells import DIFF, LOAD, MODEL, WATCH
from kernel import forked_kernels
from lab import Notebook, Server, settle
from playwright.sync_api import expect

HOSTILE = "<img src=x onerror='window.hacked=1'>"
BROKEN = "%trace (model(x) - 9).log()"
HEADERS = {"Content-Security-Policy": "worker-src 'none'"}
NO_WORKERS = f"--ServerApp.tornado_settings={ {'headers': HEADERS} }"


def fallback(nb, index):
    nb.evaluate("void panel.content.scrollToItem(argument, 'start').catch(() => {})", index)
    return nb.cell(index).locator("[data-tracelab-fallback]")


def assert_shows_picture_and_finding(shown):
    expect(shown).to_contain_text("this is a static view")
    expect(shown).to_contain_text("log makes 6 NaN")
    picture = shown.locator("img")
    expect(picture).to_have_count(1)
    assert picture.evaluate("async image => (await image.decode(), image.naturalHeight)") > 100


def test_when_the_bundle_is_lost(open_notebook, server):
    close_bundle = """from tracelab.display import notebook
notebook._shared_bundle().close()"""
    server.disable_extension()
    nb = open_notebook([f"{LOAD}\n{MODEL}", BROKEN, close_bundle, "%trace model(x)"])
    nb.run(0, 1)
    nb.explorer(1)
    nb.run(2)
    nb.save()
    nb.load()
    assert_shows_picture_and_finding(fallback(nb, 1))
    nb.run(3)  # The kernel sends the bundle anew.
    settle(nb.cell(3).locator("[data-tracelab]"))


def test_on_a_page_that_forbids_workers(page, tmp_path):
    with Server(tmp_path, [NO_WORKERS], forked_kernels(tmp_path)) as server:
        server.disable_extension()
        printed = f"%trace torch.log(-torch.ones(len({HOSTILE!r})))"
        name = server.write_notebook([f"{LOAD}\n{MODEL}", BROKEN, DIFF, WATCH, printed])
        nb = Notebook(page, server, name).load()
        nb.run(0, 1, 2, 3, 4)
        assert_shows_picture_and_finding(fallback(nb, 1))
        expect(fallback(nb, 2)).to_contain_text("the parameter head.bias differs")
        expect(fallback(nb, 3)).to_contain_text("At step 27: div makes 6 inf")
        expect(fallback(nb, 3).locator("mark")).to_have_text("model(x) / (step - 27)")
        expect(fallback(nb, 4)).to_contain_text(HOSTILE)
        expect(fallback(nb, 4).locator("img")).to_have_count(1)
        assert page.evaluate("window.hacked") is None
