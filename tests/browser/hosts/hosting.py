"""Builds the hosts' scripts, starts code-server, and has the checks that both hosts share."""

import json
import os
import re
import secrets
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import anywidget
from lab import settle, wait_until
from playwright.sync_api import expect
from static_forms import brightness

HERE = Path(__file__).parent
TOOLS = Path(os.environ["HOST_TOOLS"])
ESBUILD = HERE.parents[2] / "labextension/node_modules/.bin/esbuild"
SETTINGS = {
    "workbench.editorAssociations": {"*.ipynb": "jupyter-notebook"},
    "workbench.startupEditor": "none",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "window.autoDetectColorScheme": True,
    "files.autoSave": "off",
    "telemetry.telemetryLevel": "off",
    "update.mode": "none",
    "extensions.autoCheckUpdates": False,
    "extensions.autoUpdate": False,
    "chat.disableAIFeatures": True,
    "git.enabled": False,
    "remote.autoForwardPorts": False,
}


def build(entries, folder, server):
    """Bundle scripts into `folder`, for a new kernel of the Jupyter server."""
    kernel = server.api("kernels", "POST", {"name": "python3"})["id"]
    constants = {
        "JUPYTER": {"url": server.url, "token": server.token, "kernel": kernel},
        "ANYWIDGET": (Path(anywidget.__file__).parent / "nbextension/index.js").read_text(),
        "REQUIREJS": (TOOLS / "node_modules/requirejs/require.js").read_text(),
    }
    folder.mkdir(parents=True, exist_ok=True)
    exports = (f"export const {name} = {json.dumps(value)};" for name, value in constants.items())
    (folder / "constants.js").write_text("\n".join(exports))
    for entry, flags in entries.items():
        command = [ESBUILD, HERE / entry, "--bundle", "--log-level=error", "--loader:.css=text"]
        command += [f"--inject:{folder / 'constants.js'}", f"--outdir={folder}", *flags]
        subprocess.run(command, env=os.environ | {"NODE_PATH": TOOLS / "node_modules"}, check=True)


@contextmanager
def code_server(home):
    """Yields its address and its password. Its extensions are those in `home / "extensions"`."""
    (user := home / "data/User").mkdir(parents=True)
    (user / "settings.json").write_text(json.dumps(SETTINGS))
    password, log = secrets.token_hex(16), home / "code-server.log"
    flags = ["telemetry", "update-check", "workspace-trust", "proxy"]
    process = subprocess.Popen(
        [
            *(TOOLS / "bin/code-server", "--bind-addr", "127.0.0.1:0"),
            *("--user-data-dir", "data", "--extensions-dir", "extensions"),
            *(f"--disable-{flag}" for flag in flags),
        ],
        cwd=home,
        env={
            "PATH": f"{TOOLS / 'bin'}:{os.defpath}",
            "HOME": home,
            "PASSWORD": password,
            "EXTENSIONS_GALLERY": "{}",
        },
        stdout=log.open("w"),
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )

    def own_url():
        assert process.poll() is None, log.read_text()
        return re.search(r"listening on (http://127\.0\.0\.1:\d+/)", log.read_text())

    try:
        yield wait_until(own_url)[1], password
    finally:
        os.killpg(process.pid, signal.SIGKILL)  # The group has its extension host too.
        process.wait()


def assert_has_theme(root, theme):
    text, ground = brightness(root, "color"), brightness(root, "backgroundColor")
    code = root.locator(".tl-heading code").first
    assert brightness(code, "color") == text
    expect(code).to_have_css("background-color", "rgba(0, 0, 0, 0)")
    assert (ground < 0.3 < 0.7 < text) if theme == "dark" else (text < 0.3 < 0.7 < ground)


def assert_trace_is_live(root):
    settle(root)
    expect(root.get_by_role("button", name="Full size")).to_be_hidden()
    assert root.bounding_box()["height"] < 620  # What the notebook has of a laptop's screen.
    expect(root.locator("[data-finding]").first).to_contain_text("broadcast")
    root.locator('[data-module="head"]').click()
    root.get_by_role("button", name="View weight").first.click()
    expect(root.locator(".tl-cells")).to_be_visible()  # Its numbers come from the kernel.
    root.get_by_role("button", name="Close").click()


def assert_watch_is_live(root):
    expect(root.locator("[data-outcome]")).to_contain_text("in 30 steps")
    root.locator('[data-chart="loss"]').click(position={"x": 2, "y": 20})
    expect(root.locator(".tl-explorer .tl-heading code")).to_have_text("step 0")
    settle(root)
