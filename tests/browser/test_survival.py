"""The explorer without a kernel, without trust, without the extension, and in files."""

import dataclasses
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nbformat
import pytest
import torch
from cells import LOAD, MODEL, SPIKES, TRACE, WATCH
from kernel import forked_kernels
from lab import Notebook, settle
from playwright.sync_api import expect
from torch import nn

import tracelab
from tracelab.display.widget import MIME
from tracelab.storage import codec
from tracelab.storage.view.documents import whole_document
from tracelab.storage.view.index import RunIndex

FIXTURES = Path(__file__).parents[1] / "fixtures"
HOSTILE = [
    '<img src=x onerror="window.hacked=1">',
    'a"];b',
    "</script><script>window.hacked=1</script>",
]


def assert_works(root, is_live, path="head", text="self.head(scaled)"):
    root.locator(f'[data-module="{path}"]').click()
    expect(root.locator('[data-panel="source"] mark')).to_have_text(text)
    expect(root.locator('[data-panel="gradients"] [data-stat="norm"]').first).to_be_attached()
    if is_live:
        root.get_by_role("button", name="View weight").first.click()
        expect(root.locator(".tl-cells")).to_be_visible()
        root.get_by_role("button", name="Close").click()
    else:
        expect(root).to_contain_text("Tensor contents need a re-run")


def test_a_saved_notebook_after_a_reload_a_restart_and_without_trust(open_notebook, server):
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRACE, WATCH], own_kernel=True)
    nb.run(0, 1, 2)
    assert_works(nb.explorer(1), is_live=True)
    nb.save()
    assert nb.path.stat().st_size < 70_000
    nb.load()
    assert_works(nb.explorer(1), is_live=True)
    nb.evaluate("await panel.sessionContext.restartKernel()")
    assert_works(nb.explorer(1), is_live=False)

    saved = nbformat.read(nb.path, 4)
    saved.cells[0].source += "\n# From a stranger, so that its signature does not match."
    nbformat.write(saved, server.root / "stranger.ipynb")
    nb = Notebook(nb.page, server, "stranger.ipynb").load()
    nb.evaluate("await panel.sessionContext.shutdown()")
    assert not nb.evaluate("return panel.model.cells.get(1).trusted")
    assert_works(nb.explorer(1), is_live=False)

    nb.evaluate("void panel.content.scrollToItem(2, 'start')")
    watch = nb.cell(2).locator("[data-tracelab]")
    expect(watch.locator("mark")).to_have_text("model(x) / (step - 27)")
    watch.get_by_role("button", name="Show it in the graph of step 27").click()
    watch.locator('[data-module="head"]').click()
    expect(watch.locator('[data-panel="source"] mark')).to_have_text("self.head(scaled)")


@pytest.mark.parametrize("name", ["v1.ipynb", "v2.ipynb"])
def test_the_notebook_fixture_of_each_format_version(open_notebook, server, name):
    shutil.copy(FIXTURES / name, server.root)
    assert_works(open_notebook(name=name).explorer(1), is_live=False)


def test_notebook_7(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRACE], app="notebook")
    nb.run(0, 1)
    assert_works(nb.explorer(1), is_live=True)
    expect(nb.page.locator(".tracelab-highlight")).to_have_text("self.head(scaled)")


@pytest.mark.matrix
def test_without_the_extension_and_while_the_kernel_is_busy(open_notebook, server):
    server.disable_extension()
    nb = open_notebook([f"{LOAD}\n{MODEL}", f"{TRACE}\n_ = input()"], own_kernel=True)
    nb.run(0)
    nb.start(1)
    settle(root := nb.cell(1).locator("[data-tracelab]"))
    nb.page.locator(".jp-Stdin-input").press("Enter")
    assert_works(root, is_live=True)
    expect(nb.page.locator(".tracelab-highlight")).to_have_count(0)


def hostile_trace():
    model = nn.Sequential()
    for name in HOSTILE:
        model.add_module(name.replace(".", "_"), nn.Linear(2, 2))
    return tracelab.trace(
        lambda x: model(x) * len("<img src=x onerror='window.hacked=1'></script>"),
        torch.ones(2),
        metadata=dict(zip(HOSTILE, HOSTILE)),
    )


def assert_text_stays_text(root):
    settle(root)
    expect(root.locator('[data-panel="metadata"]')).to_contain_text(HOSTILE[2])
    expect(root.locator(".tl-picture")).to_contain_text('a"];b')
    root.locator('[data-op="3"]').click()
    expect(root.locator("mark")).to_contain_text("<img src=x onerror=")
    root.get_by_role("button", name="Table").click()
    assert root.locator("img, script").count() == 0
    assert root.page.evaluate("window.hacked") is None


def test_one_html_file_works_offline(page, export):
    t = tracelab.Trace(dataclasses.replace(hostile_trace()._run, title=HOSTILE[2]))
    page.context.set_offline(True)
    assert_text_stays_text(export(t))


def test_a_double_click_opens_a_trace_file(open_notebook, server):
    hostile_trace().save(server.root / "run.tracelab")
    for name in ("v1.tracelab", "v1-watch.tracelab", "v2.tracelab", "v2-watch.tracelab"):
        shutil.copy(FIXTURES / name, server.root)
    exec(SPIKES, variables := {})
    variables["w"].save(server.root / "spikes.tracelab")
    (server.root / "cut.tracelab").write_bytes((server.root / "run.tracelab").read_bytes()[:300])
    nb = open_notebook([""])
    nb.command("filebrowser:activate")
    nb.command("filebrowser:refresh")

    def double_click(name):
        nb.page.locator(".jp-DirListing-itemText", has_text=name).dblclick()
        return nb.page.get_by_role("tabpanel", name=name, exact=True)

    shown = double_click("run.tracelab")
    assert_text_stays_text(shown.locator("[data-tracelab]"))
    for version, path in (("v1", "body.0"), ("v2", "0")):
        shown = double_click(f"{version}.tracelab")
        shown.locator(f'[data-module="{path}"]').click()
        shown.get_by_role("button", name="View gradient of weight").click()
        expect(shown.locator(".tl-cells")).to_be_visible()
        shown = double_click(f"{version}-watch.tracelab")
        shown.get_by_role("button", name="Open the failing step, 3").click()
        expect(shown.locator("[data-finding]").first).to_contain_text("log makes")
    shown = double_click("spikes.tracelab")
    shown.get_by_role("button", name="Show it in the graph of step 523").click()
    shown.locator('[data-module=""]').click()
    shown.get_by_role("button", name="View gradient of weight").click()
    expect(shown.locator(".tl-cells")).to_be_visible()
    shown = double_click("cut.tracelab")
    expect(shown.get_by_role("alert")).to_contain_text("cut.tracelab: it is cut short")


def test_a_damaged_snapshot_gets_a_clear_message(open_notebook, server):
    good = codec.to_builtins(whole_document(RunIndex(hostile_trace()._run)))
    payloads = {
        "cut short": codec.pack(good)[:200],
        "from a newer tracelab": codec.pack(good | {"version": 3}),
        "totals.ops is not": codec.pack(good | {"totals": {"ops": HOSTILE[0]}}),
        "not a tree": codec.pack(
            good | {"nodes": {"root": good["nodes"]["root"] | {"children": ["root"]}}}
        ),
    }
    outputs = [
        nbformat.v4.new_output("display_data", {MIME: {"payload": payload}})
        for payload in [*payloads.values(), codec.pack(good)]
    ]
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=outputs)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, server.root / "damaged.ipynb")
    nb = open_notebook(name="damaged.ipynb")
    expect(nb.page.locator(".tl-damaged")).to_contain_text(list(payloads))
    assert_text_stays_text(nb.page.locator("[data-tracelab]").last)


@pytest.mark.parametrize(
    "execute", [[], ["--execute", "--ExecutePreprocessor.store_widget_state=False"]]
)
def test_nbconvert_shows_a_static_picture(page, tmp_path, execute):
    shutil.copy(FIXTURES / "v1.ipynb", tmp_path)
    command = [sys.executable, "-m", "nbconvert", "--to", "html", "--template", "basic", *execute]
    environment = os.environ | forked_kernels(tmp_path)
    subprocess.run([*command, "v1.ipynb"], cwd=tmp_path, env=environment, check=True)
    page.goto((tmp_path / "v1.html").as_uri())
    assert page.locator("img").evaluate("image => image.naturalHeight") > 100
