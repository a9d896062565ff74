"""The widget where the extension is absent and the explorer's code cannot come, or cannot run."""

from cells import DIFF, LOAD, MODEL, WATCH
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


def test_when_the_bundle_is_lost(page, tmp_path):
    close_bundle = """from tracelab.display import notebook
notebook._shared_bundle().close()"""
    with Server(tmp_path, disable_extension=True) as server:
        nb = Notebook(page, server, [f"{LOAD}\n{MODEL}", BROKEN, close_bundle, "%trace model(x)"])
        nb.run(0, 1)
        nb.explorer(1)
        nb.run(2)
        nb.save()
        nb = Notebook(page, server, name=nb.name)
        assert_shows_picture_and_finding(fallback(nb, 1))
        nb.run(3)  # The kernel sends the bundle anew.
        settle(nb.cell(3).locator("[data-tracelab]"))


def test_on_a_page_that_forbids_workers(page, tmp_path):
    with Server(tmp_path, disable_extension=True, options=[NO_WORKERS]) as server:
        printed = f"%trace torch.log(-torch.ones(len({HOSTILE!r})))"
        nb = Notebook(page, server, [f"{LOAD}\n{MODEL}", BROKEN, DIFF, WATCH, printed])
        nb.run(0, 1, 2, 3, 4)
        assert_shows_picture_and_finding(fallback(nb, 1))
        expect(fallback(nb, 2)).to_contain_text("the parameter head.bias differs")
        expect(fallback(nb, 3)).to_contain_text("At step 27: div makes 6 inf")
        expect(fallback(nb, 4)).to_contain_text(HOSTILE)
        expect(fallback(nb, 4).locator("img")).to_have_count(1)
        assert page.evaluate("window.hacked") is None
