"""An output shows and saves its newest state, however late or incomplete its messages come."""

import base64
import gzip
import json

import nbformat
import pytest
from cells import LOAD, MODEL, WATCH
from playwright.sync_api import expect

from tracelab.display.widget import MIME

# anywidget gives a widget's code two seconds to load, and after that drops all of its messages.
LOAD_SLOWLY = """
const RealBlob = Blob;
window.Blob = class extends RealBlob {
  constructor(parts, options) {
    const isLoader = String(parts?.[0]).includes("tracelabRegistry");
    if (isLoader) window.Blob = RealBlob;
    const wait = "await new Promise((go) => setTimeout(go, 2100));";
    super(isLoader ? [wait, ...parts] : parts, options);
  }
};"""
# A server that limits the rate of messages drops some, and so does a page that reloads.
LOSE_MESSAGES = """
const kernel = panel.sessionContext.session.kernel, handle = kernel._handleMessage;
kernel._handleMessage = async (message) => {
  const isUpdate = argument != "comm_msg" || message.content.data?.method == "update";
  if (message.header.msg_type != argument || !isUpdate) await handle.call(kernel, message);
};"""


@pytest.mark.parametrize(
    ("script", "lost"),
    [
        pytest.param(LOAD_SLOWLY, None, id="a slow browser", marks=pytest.mark.matrix),
        pytest.param(LOSE_MESSAGES, "comm_msg", id="the widget's updates are lost"),
        pytest.param(LOSE_MESSAGES, "update_display_data", id="the output's updates are lost"),
    ],
)
def test_a_finished_watch_shows_and_saves_its_end(open_notebook, script, lost):
    nb = open_notebook([f"{LOAD}\n{MODEL}", WATCH])
    nb.evaluate(script, lost)
    nb.run(0, 1)
    key = nb.outputs(1)[0]["data"][MIME]["key"]
    nb.page.wait_for_function("key => globalThis.tracelabRegistry3.connections.has(key)", arg=key)
    root = nb.cell(1).locator("[data-tracelab]")
    root.locator('[data-chart="loss"]').click(position={"x": 2, "y": 20})
    expect(root.locator(".tl-opened-step")).to_contain_text("step 0")  # The kernel has answered.
    expect(root.locator("[data-outcome]")).to_contain_text("in 30 steps")

    nb.save()
    (saved,) = nbformat.read(nb.path, 4).cells[1].outputs
    assert "in 30 steps" in saved.data["text/plain"]
    assert "in 30 steps" in saved.data["text/html"]
    document = json.loads(gzip.decompress(base64.b64decode(saved.data[MIME]["payload"])))
    assert document["course"]["step_count"] == 30
