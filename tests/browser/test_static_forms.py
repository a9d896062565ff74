"""Each output's static form, in a JupyterLab that has no extension and does not trust it."""

import nbformat
from kernel import running_kernel
from playwright.sync_api import expect
from static_forms import assert_static_forms, saved_notebook

HOSTILE = "<img src=x onerror=alert(1)> costs $1 or $2"


def test_an_untrusted_notebook_without_the_extension(open_notebook, server, tmp_path):
    with running_kernel(tmp_path) as kernel:
        notebook = saved_notebook(kernel)
        messages = kernel.run(f"%trace torch.log(-torch.ones(len({HOSTILE!r})))")
    (data,) = (content["data"] for kind, content in messages if kind == "display_data")
    notebook.cells[-1].outputs.append(nbformat.v4.new_output("display_data", data))
    for cell in notebook.cells[1:]:
        assert all(len(output.data["text/html"]) < 15_000 for output in cell.outputs)
    nbformat.write(notebook, server.root / "static.ipynb")

    server.disable_extension()
    server.set_settings("@jupyterlab/notebook-extension:tracker", {"windowingMode": "none"})
    nb = open_notebook(name="static.ipynb")
    assert not nb.evaluate("return panel.model.cells.get(1).trusted")
    assert_static_forms(nb.page, "light")
    nb.set_theme("Dark")
    assert_static_forms(nb.page, "dark")
    expect(nb.page.locator(".tracelab-static mark").last).to_contain_text(HOSTILE)
    expect(nb.page.locator(".tracelab-static").last.locator("img")).to_have_count(1)
