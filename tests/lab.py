"""Starts a real Jupyter server and a real Chromium, and drives a notebook in them."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = int(os.environ.get("BROWSER_TIMEOUT_MS", 90_000))
expect.set_options(timeout=TIMEOUT_MS)
PAGE_CONFIG = "config/labconfig/page_config.json"
SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/docmanager-extension:plugin": {"autosave": False},
}


@contextmanager
def chromium():
    names = [os.environ.get("CHROMIUM"), "chromium", "chromium-browser", "google-chrome"]
    path = next(filter(None, (shutil.which(name) for name in names if name)), None)
    with sync_playwright() as playwright:
        # Without a GPU, Chromium emulates one, which takes a fifth of the time of a page load.
        flags = ["--disable-gpu", "--disable-software-rasterizer"]
        browser = playwright.chromium.launch(executable_path=path, args=flags)
        yield browser
        browser.close()


def wait_until(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition was never met."
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Server:
    """JupyterLab at /lab and Notebook 7 at /notebooks, with settings of its own."""

    def __init__(self, folder, options=(), environment=None):
        self.root = Path(folder) / "files"
        self.root.mkdir(exist_ok=True)
        self.home = Path(folder) / "home"
        self.token = secrets.token_hex(16)
        self.reset_settings()
        folders = {
            "JUPYTER_CONFIG_DIR": "config",
            "JUPYTER_DATA_DIR": "data",
            "JUPYTER_RUNTIME_DIR": "runtime",
            "JUPYTERLAB_SETTINGS_DIR": "settings",
            "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
            "IPYTHONDIR": "ipython",
        }
        homes = {name: str(self.home / path) for name, path in folders.items()}
        self.process = subprocess.Popen(
            [
                *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
                "--ip=127.0.0.1",
                f"--port={free_port()}",
                f"--IdentityProvider.token={self.token}",
                f"--ServerApp.root_dir={self.root}",
                "--LabApp.expose_app_in_browser=True",
                "--JupyterNotebookApp.expose_app_in_browser=True",
                "--LabApp.extension_manager=readonly",
                *options,
            ],
            cwd=self.root,
            env=os.environ | homes | (environment or {}),
            stdout=(Path(folder) / "server.log").open("w"),
            stderr=subprocess.STDOUT,
        )
        try:
            self.url = wait_until(self._own_url)
        except BaseException:
            self.stop()
            raise

    def _own_url(self):
        """The server writes this file, named after its process, once it has its port."""
        assert self.process.poll() is None, "The server has ended. See server.log."
        try:
            info = self.home / "runtime" / f"jpserver-{self.process.pid}.json"
            self.url = json.loads(info.read_text())["url"]
            return self.api("status") and self.url
        except (OSError, ValueError):
            return None

    def _write(self, path, content):
        (self.home / path).parent.mkdir(parents=True, exist_ok=True)
        (self.home / path).write_text(json.dumps(content))

    def settings(self):
        """All that a page reads only as it loads, whether a test or the page has set it."""
        files = self.home.glob("settings/**/*.jupyterlab-settings")
        return {path: path.read_text() for path in [*files, self.home / PAGE_CONFIG]}

    def reset_settings(self):
        shutil.rmtree(self.home / "settings", ignore_errors=True)
        self._write(PAGE_CONFIG, {})
        for plugin, values in SETTINGS.items():
            self.set_settings(plugin, values)

    def set_settings(self, plugin, values):
        self._write(f"settings/{plugin.replace(':', '/')}.jupyterlab-settings", values)

    def disable_extension(self):
        self._write(PAGE_CONFIG, {"disabledExtensions": {"tracelab": True}})

    def api(self, path, method="GET", body=None):
        url, data = f"{self.url}api/{path}?token={self.token}", body and json.dumps(body).encode()
        request = urllib.request.Request(url, data, method=method)
        with urllib.request.urlopen(request) as response:
            return json.loads(response.read() or "null")

    def stop_kernels(self, but=None):
        for kernel in self.api("kernels"):
            if kernel["id"] != but:
                self.api(f"kernels/{kernel['id']}", "DELETE")

    def write_notebook(self, cells):
        """Returns its name."""
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, cells)])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.root / (name := f"{secrets.token_hex(4)}.ipynb"))
        return name

    def stop(self):
        self.process.terminate()
        self.process.wait(60)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.stop()


class Notebook:
    """Drives the notebook of this name, once `load` or `open` has put it in front."""

    def __init__(self, page, server, name):
        self.page, self.server, self.name, self.path = page, server, name, server.root / name
        page.set_default_timeout(TIMEOUT_MS)

    def load(self, app="lab"):
        """Load the whole application anew, with only this notebook open."""
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        self.page.goto(f"{self.server.url}{route}/{self.name}?token={self.server.token}")
        self.page.wait_for_selector(".jp-Notebook .jp-Cell")
        self.page.evaluate("window.jupyterapp.restored")
        if app == "lab":
            self.page.wait_for_selector("#jupyterlab-splash", state="detached")
            self.page.evaluate("window.jupyterapp.shell.collapseLeft()")
        self.wait_for_idle()
        return self

    def open(self):
        """Open it in the JupyterLab that the page has loaded."""
        self.command("docmanager:open", {"path": self.name})
        self.page.wait_for_selector(".jp-Notebook .jp-Cell")
        self.wait_for_idle()
        return self

    def wait_for_idle(self):
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )

    def evaluate(self, body, argument=None):
        """Run JavaScript with `app`, the notebook's `panel` and `argument` in scope."""
        return self.page.evaluate(
            "async argument => { const app = window.jupyterapp, panel = app.shell.currentWidget;"
            f"{body} }}",
            argument,
        )

    def command(self, name, arguments=None):
        self.evaluate("await app.commands.execute(...argument)", [name, arguments or {}])

    def activate(self, index):
        self.evaluate("panel.content.activeCellIndex = argument", index)

    def run(self, *indices, raises=None):
        """Run cells to their end. `raises` names the exception of each."""
        for index in indices:
            self.activate(index)
            self.command("notebook:run-cell")
            errors = [each for each in self.outputs(index) if each["output_type"] == "error"]
            assert [error["ename"] for error in errors] == [raises] * bool(raises), errors

    def start(self, index):
        """Run a cell, and do not wait for its end."""
        self.activate(index)
        self.evaluate("void app.commands.execute('notebook:run-cell')")

    def cell(self, index):
        return self.page.locator(f'.jp-Cell[data-windowed-list-index="{index}"]')

    def set_source(self, index, text):
        script = "panel.model.cells.get(argument[0]).sharedModel.setSource(argument[1])"
        self.evaluate(script, [index, text])

    def outputs(self, index):
        return self.evaluate("return panel.model.cells.get(argument).outputs.toJSON()", index)

    def explorer(self, index):
        """The explorer in a cell's output, once it has drawn its graph."""
        errors = [output for output in self.outputs(index) if output["output_type"] == "error"]
        assert len(errors) < max(len(self.outputs(index)), 1), "\n".join(errors[0]["traceback"])
        self.evaluate("void panel.content.scrollToItem(argument, 'start').catch(() => {})", index)
        root = self.cell(index).locator("[data-tracelab]")
        settle(root)
        return root

    def ask(self, expression):
        """The value of a Python expression in the notebook's kernel."""
        reply = self.evaluate(
            "const future = panel.sessionContext.session.kernel.requestExecute("
            "{code: '', silent: true, user_expressions: {it: argument}});"
            "return (await future.done).content.user_expressions.it",
            f"__import__('json').dumps({expression}).encode().hex()",
        )
        assert reply["status"] == "ok", reply
        return json.loads(bytes.fromhex(reply["data"]["text/plain"].strip("'")))

    def save(self):
        self.evaluate("await panel.context.save()")

    def set_theme(self, name):
        self.command("apputils:change-theme", {"theme": f"JupyterLab {name}"})
        self.page.wait_for_selector(
            f'body[data-jp-theme-name="JupyterLab {name}"]', state="attached"
        )
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


def settle(root):
    expect(root.locator('.tl-pane[aria-busy="false"]').first).to_be_attached()


# JupyterLab leaves an output this much of a screen of 1366×768, with its file browser open.
OUTPUT = {"width": 934, "height": 618}
UNREADABLE = """root => {
    const pane = root.querySelector('.tl-pane').getBoundingClientRect();
    const picture = root.querySelector('.tl-picture');
    const isCut = ({left, right, top, bottom}) => left < pane.left - 1 || right > pane.right + 1
        || top < pane.top - 1 || bottom > pane.bottom + 1;
    const size = (e) => parseFloat(getComputedStyle(e).fontSize) * picture.getScreenCTM().a;
    return [...picture.querySelectorAll('.tl-node, text, tspan')]
        .filter((each) => isCut(each.getBoundingClientRect()) || size(each) < 10)
        .map((each) => each.textContent);
}"""


def assert_reads_whole(root):
    """All of the picture lies in its pane, and no text is smaller than 10 pixels."""
    settle(root)
    assert root.locator(".tl-node").count() >= 3 and root.evaluate(UNREADABLE) == []
