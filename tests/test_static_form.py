"""What the static form of an output says, and what its picture marks."""

import base64
import html
import re
from xml.etree import ElementTree

import pytest
import torch
from kernel import running_kernel
from torch import nn

import tracelab
from tracelab.display.widget import MIME

SVG = "{http://www.w3.org/2000/svg}"
X = torch.ones(3, 2)


def form_of(shown):
    return shown._view().content().static


def picture_in(form):
    return base64.b64decode(re.search(r'base64,([^"]*)', form)[1]).decode()


def marks_in(form):
    marks = re.findall(r"<mark.*?>(.*?)</mark>", form)
    return [html.unescape(re.sub("<.*?>", "", each)) for each in marks]


def outlined_in(form):
    groups = ElementTree.fromstring(picture_in(form)).iter(f"{SVG}g")
    red = (group for group in groups if group.find("*[@stroke='#c5221f']") is not None)
    return [group.find(f"{SVG}text").text.split()[0] for group in red]


def test_a_finding_is_marked_in_the_code_and_in_the_graph():
    def code(x):
        scaled = x * 2
        return torch.log(
            scaled - len("<i>&amp;\x1b"),
        ).sum()

    form = form_of(tracelab.trace(code, X))
    assert marks_in(form) == ["torch.log(", 'scaled - len("<i>&amp;\\x1b"),', ")"]
    assert outlined_in(form) == ["log"]
    assert form.index("[non-finite]") < form.index("<img") and "<i>" not in form


def test_a_healthy_trace_says_so_and_marks_nothing():
    form = form_of(tracelab.trace(nn.Linear(2, 2), X))
    assert "Nothing found" in form and not marks_in(form) and not outlined_in(form)


def test_a_diff_marks_where_the_runs_part():
    first = tracelab.trace(lambda x: x.exp().add(1).sin(), X)
    form = form_of(first.diff(tracelab.trace(lambda x: x.exp().add(2).sin(), X)))
    assert marks_in(form) == ["x.exp().add(1)", "x.exp().add(2)"]
    assert outlined_in(form) == ["add"]


@pytest.mark.parametrize("factors", [[1.0], [3.0, 1.0, 2.0], [1e-3, 1e6], [1.0, torch.inf, 2.0]])
def test_a_watch_plots_the_range_of_its_loss(factors):
    model, losses = nn.Linear(2, 1), []
    optimiser = torch.optim.SGD(model.parameters(), 0.0)
    with tracelab.watch(model) as w:
        for factor in factors:
            optimiser.zero_grad()
            (loss := model(X).square().mean() * factor).backward()
            optimiser.step()
            losses.append(loss.detach())
    texts = set(ElementTree.fromstring(picture_in(form_of(w))).itertext())
    finite = [loss.item() for loss in losses if loss.isfinite()]
    assert {f"{min(finite):.3g}", f"{max(finite):.3g}"} <= texts
    assert ("NaN or inf, first at step 1" in texts) == (torch.inf in factors)


def test_a_sweep_names_the_edit_that_moves_the_metric_most():
    x = torch.tensor([1.0, -5.0, 2.0])
    t = tracelab.trace(lambda x: x.sin() + x.abs(), x)
    form = t.sweep(t.ops[:2], 0.0, torch.sum, dim=0)._repr_mimebundle_()["text/html"]
    whole = (x.sin() + x.abs()).sum()
    assert f"abs #1 at 1 moves the metric most, from {whole:.4g} to {whole - 5:.4g}" in form
    assert marks_in(form) == ["x.abs()"]


def test_each_output_of_a_watch_ends_at_its_last_step(tmp_path):
    code = """import torch, tracelab
model = torch.nn.Linear(2, 1)
optimiser = torch.optim.SGD(model.parameters(), 0.01)
with tracelab.watch(model) as w:
    display(w)
    for _ in range(3):
        optimiser.zero_grad()
        model(torch.ones(2)).square().backward()
        optimiser.step()"""
    with running_kernel(tmp_path) as kernel:
        shown = [c["data"] for kind, c in kernel.run(code) if kind.endswith("display_data")]
    newest = {data[MIME]["key"]: data["text/html"] for data in shown}
    assert len(newest) == 2 and all("in 3 steps" in form for form in newest.values())
