"""The explorer's requests on another thread, while a cell runs. `./dev matrix middle` runs this."""

from importlib.metadata import version

import nbformat
import pytest
from cells import LOAD, MODEL, TRACE
from lab import wait_until
from packaging.specifiers import SpecifierSet
from playwright.sync_api import expect

needs_comm_thread = pytest.mark.skipif(
    version("jupyterlab") not in SpecifierSet(">=4.4")
    or version("ipykernel") not in SpecifierSet(">=7,<7.4"),
    reason="Only JupyterLab 4.4 or newer with ipykernel 7.0 to 7.3 serves widgets on a thread.",
)
pytestmark = [pytest.mark.matrix, needs_comm_thread]

BUTTONS = """import ipywidgets, threading
clicked = threading.Event()
ping, go_on = ipywidgets.Button(description="Ping"), ipywidgets.Button(description="Go on")
ping.on_click(lambda _: setattr(ping, "description", "Pong"))
go_on.on_click(lambda _: clicked.set())
ipywidgets.HBox([ping, go_on])"""
PAUSE = 'print("paused")\nclicked.wait()'
TRAIN = """with tracelab.watch(model, every=1) as w:
    for step in range(3):
        model.zero_grad()
        model(x).sum().backward()
    print("paused")
    clicked.wait()"""


@pytest.fixture(autouse=True)
def comms_on_a_thread(server):
    plugin = "@jupyterlab/apputils-extension:kernels-settings"
    server.set_settings(plugin, {"commsOverSubshells": "perCommTarget"})


@pytest.mark.parametrize("first", ["", "%run other.ipynb"], ids=["plain", "after a nested cell"])
def test_a_request_waits_for_the_cell_and_blocks_no_widget(open_notebook, server, first):
    other = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("pass")])
    nbformat.write(other, server.root / "other.ipynb")
    nb = open_notebook([f"{LOAD}\n{MODEL}", TRACE, BUTTONS, f"{first}\n{PAUSE}"])
    nb.run(0, 1, 2)
    root = nb.explorer(1)
    root.locator('[data-module="head"]').click()
    nb.start(3)
    wait_until(lambda: "paused" in str(nb.outputs(3)))

    root.get_by_role("button", name="View weight").first.click()
    expect(root.get_by_role("button", name="Close")).to_be_focused()
    # One thread serves all widgets in order, so a reply that was not put off comes before "Pong".
    nb.page.get_by_role("button", name="Ping").click()
    expect(nb.page.get_by_role("button", name="Pong")).to_be_visible()
    numbers = root.locator(".tl-cells span")
    assert numbers.count() == 0

    nb.page.get_by_role("button", name="Go on").click()
    numbers.nth(9).hover()
    index, number = root.locator("[data-readout]").inner_text().split(" = ")
    assert nb.ask(f"bool(model.head.weight{index} == {number})")


def test_a_sampled_step_opens_while_the_training_goes_on(open_notebook):
    nb = open_notebook([f"{LOAD}\n{MODEL}", BUTTONS, TRAIN])
    nb.run(0, 1)
    nb.start(2)
    wait_until(lambda: "paused" in str(nb.outputs(2)))
    root = nb.cell(2).locator("[data-tracelab]")
    root.locator('[data-chart="a heatmap"]').click(position={"x": 10, "y": 10})
    expect(root.locator(".tl-explorer .tl-heading code")).to_have_text("step 0")
    nb.page.get_by_role("button", name="Go on").click()
    expect(root).to_contain_text("3 samples")
