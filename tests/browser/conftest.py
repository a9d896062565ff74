"""Opening a page and loading JupyterLab take longer than most tests, so the tests share pages.

`open_notebook` gives a test a new notebook in JupyterLab, on its file's kernel with the variables
and traces removed. `page` is a blank page, and `export` shows a trace there with no Jupyter at all.
"""

from contextlib import contextmanager

import pytest
from kernel import forked_kernels
from lab import TIMEOUT_MS, Notebook, Server, chromium, settle

LAPTOP = {"width": 1366, "height": 768}
FORGET = "[__import__('tracelab').clear(), get_ipython().run_line_magic('reset', '-f')]"
CLOSE_ALL = """() => {
    const { shell } = window.jupyterapp;
    for (const widget of [...shell.widgets("main")]) widget.dispose();
    shell.collapseLeft();
    shell.collapseRight();
}"""


@contextmanager
def checked_page(browser):
    """Yields a page, and the list of tracelab's errors and of requests to other machines in it."""
    permissions, problems = ["clipboard-read", "clipboard-write"], []

    def on_error(error):
        if "tracelab" in (error.stack or "") or "blob:" in (error.stack or ""):
            problems.append(error.stack)

    def on_request(request):
        if request.url.startswith("http") and not request.url.startswith("http://127.0.0.1:"):
            problems.append(request.url)

    with browser.new_context(viewport=LAPTOP, permissions=permissions) as context:
        page = context.new_page()
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", on_error)
        page.on("request", on_request)
        yield page, problems


def assert_no_problem(problems):
    """Empties the list, so that the next test is not blamed too."""
    found, problems[:] = problems.copy(), []
    assert not found


class SharedLab:
    """A page that keeps JupyterLab loaded from test to test, and the kernel that they share.

    It loads again where its settings differ from the server's, and after a test that failed.
    """

    def __init__(self, page, problems, server):
        self.page, self.problems, self.server = page, problems, server
        self.loaded_settings = self.kernel = None

    def open(self, cells=None, name=None, own_kernel=False, app="lab"):
        """Ask for your own kernel to stop or interrupt it, or to have one that has run nothing."""
        nb = Notebook(self.page, self.server, name or self.server.write_notebook(cells))
        is_used = self.kernel and not own_kernel
        session = {"path": nb.name, "name": nb.name, "type": "notebook"}
        session["kernel"] = {"id": self.kernel} if is_used else {"name": "python3"}
        kernel = self.server.api("sessions", "POST", session)["kernel"]["id"]
        if not own_kernel:
            self.kernel = kernel
        if app == "lab" and self.is_current():
            self.page.evaluate(CLOSE_ALL)
            nb.open()
        else:
            nb.load(app)
            self.loaded_settings = self.server.settings()
        if is_used:
            nb.ask(FORGET)
        return nb

    def is_current(self):
        is_lab = self.page.url.startswith(f"{self.server.url}lab/")
        return is_lab and self.loaded_settings == self.server.settings()

    def end_test(self, has_failed):
        if has_failed or not self.is_current():
            self.page.goto("about:blank")
        else:
            self.page.evaluate(CLOSE_ALL)
        if has_failed:
            self.kernel = None  # It may still be busy.
        self.page.set_viewport_size(LAPTOP)
        self.server.stop_kernels(but=self.kernel)
        self.server.reset_settings()


@pytest.fixture(scope="session")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jupyter")
    with Server(folder, environment=forked_kernels(folder)) as started:
        yield started


@pytest.fixture(scope="session")
def lab_of_session(browser, server):
    with checked_page(browser) as (page, problems):
        yield SharedLab(page, problems, server)


@pytest.fixture(scope="module")
def lab_of_file(lab_of_session, server):
    yield lab_of_session
    lab_of_session.kernel = None
    server.stop_kernels()


@pytest.fixture
def open_notebook(lab_of_file, request):
    failures = request.session.testsfailed
    yield lab_of_file.open
    lab_of_file.end_test(has_failed=request.session.testsfailed > failures)
    assert_no_problem(lab_of_file.problems)


@pytest.fixture(scope="session")
def page_of_session(browser):
    with checked_page(browser) as opened:
        yield opened


@pytest.fixture
def page(page_of_session):
    page, problems = page_of_session
    yield page
    page.goto("about:blank")
    page.set_viewport_size(LAPTOP)
    page.context.set_offline(False)
    page.context.clear_cookies()
    assert_no_problem(problems)


@pytest.fixture
def export(page, tmp_path):
    """Opens a trace as the page that `to_html` writes, and returns its explorer."""

    def show(t):
        page.goto(t.to_html(tmp_path / "trace.html").as_uri())
        settle(root := page.locator("[data-tracelab]"))
        return root

    return show
