"""An output survives a Graphviz that is missing or broken. Each case has a kernel of its own."""

import shutil

import nbformat
import pytest
from kernel import forked_kernels
from nbclient import NotebookClient
from test_static_form import picture_in

from tracelab.display.widget import MIME

DOT = shutil.which("dot")
WITHOUT_PYGRAPHVIZ = "import sys\nsys.modules['pygraphviz'] = None"
TRACE = "%load_ext tracelab\nimport torch\n%trace torch.ones(2).exp()"


@pytest.fixture
def run_cells(tmp_path, monkeypatch):
    """Runs cells in `tmp_path`, with no `dot` on the path, and returns the last one's outputs."""
    for name, value in forked_kernels(tmp_path).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PATH", str(tmp_path))

    def run(*sources):
        notebook = nbformat.v4.new_notebook(cells=[*map(nbformat.v4.new_code_cell, sources)])
        NotebookClient(notebook, kernel_name="python3").execute(cwd=str(tmp_path))
        return notebook.cells[-1].outputs

    return run


def test_pygraphviz_is_imported_only_to_draw(run_cells):
    before = "import sys, tracelab.display.notebook\nassert 'pygraphviz' not in sys.modules"
    (output,) = run_cells(before, TRACE)
    assert ">exp" in picture_in(output.data["text/html"])
    assert "no static picture" not in output.data["text/plain"]


def test_without_pygraphviz(run_cells):
    (output,) = run_cells(WITHOUT_PYGRAPHVIZ, TRACE)
    assert MIME in output.data and "<img" not in output.data["text/html"]
    assert output.data["text/plain"].endswith(
        "There is no static picture: pygraphviz is not installed, "
        "and Graphviz's dot is not installed."
    )


@pytest.mark.skipif(not DOT, reason="It needs Graphviz, which `./dev matrix newest` has.")
def test_the_dot_program_stands_in_for_pygraphviz(run_cells, tmp_path):
    (tmp_path / "dot").symlink_to(DOT)
    (output,) = run_cells(WITHOUT_PYGRAPHVIZ, TRACE)
    assert ">exp" in picture_in(output.data["text/html"])


def test_with_a_pygraphviz_that_cannot_load(run_cells, tmp_path):
    (tmp_path / "pygraphviz.py").write_text("raise OSError('libgvc.so.6: no such file')")
    (output,) = run_cells(f"import sys\nsys.path.insert(0, {str(tmp_path)!r})", TRACE)
    assert MIME in output.data and "<img" not in output.data["text/html"]
    assert "pygraphviz failed (OSError: libgvc.so.6: no such file)" in output.data["text/plain"]
