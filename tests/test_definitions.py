"""A layer marks the constructor that made it, or none, whatever was done to its model since.

The oracle is the place from which each `nn.Module.__init__` was really called.
"""

import importlib.util
import inspect
import itertools
import sys

import pytest
import torch
from kernel import running_kernel
from test_edited_files import save
from torch import nn

import tracelab

PROGRAM = """
import torch, tracelab
from torch import nn
class Net(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.body = nn.Sequential({layers})
        self.list = nn.ModuleList([{layers}])
        self.head = nn.Linear(n, n)
    def forward(self, x):
        for layer in self.list:
            x = layer(x)
        return self.head(self.body(x))
    def reset(self, n):
        self.head = nn.Linear(n, n)
def put(holder, name, layer):
    setattr(holder, name, nn.Linear(n, n))
def make():
    return nn.Linear(n, n)
n = 4
model = {model}
{edit}
t = tracelab.trace(model, torch.ones(4), backward=False)
"""
LAYERS = [
    "nn.Linear(4, 4), nn.ReLU(), nn.Linear(n, n), nn.ReLU(), nn.Dropout(0.1)",
    "nn.Linear(n, n), nn.Tanh()",
]
HOLDERS = {"nn.Sequential({layers})": ["model"], "Net(n)": ["model.body", "model.list"]}
EDITS = [
    *("@[1] = nn.ReLU()", "@[0] = nn.Linear(n, n)", "@[-1] = nn.Dropout(0.5)", "@[0] = make()"),
    *("@.insert(0, nn.Linear(n, n))", "@.insert(1, nn.LeakyReLU())", "@.append(nn.Linear(n, n))"),
    *("del @[0]", "del @[:1]; @.append(nn.Linear(4, 4))", "@.pop(0)", "@ = @[1:]"),
    *("@.extend([nn.Tanh(), nn.ReLU()])", "@[0], @[-1] = @[-1], @[0]", "put(@, '0', None)"),
    *("setattr(@, '0', nn.Linear(n, n))", "@.add_module('0', nn.Linear(n, n))"),
    *("same = @; same[0] = nn.Linear(n, n)", "same = @; same.insert(0, nn.Linear(n, n))"),
    *("for i in (0, 1): @[i] = nn.Linear(n, n)", "@ = nn.Sequential(nn.Linear(n, n), *@)"),
]
OF_NET = ["model.head = nn.Linear(n, n)", "model.head = make()", "model.reset(n)"]
OF_NET += ["put(model, 'head', None)", "new = nn.Linear(n, n)\nmodel.head = new"]


@pytest.fixture
def marks(tmp_path, monkeypatch):
    """Runs a program, checks each mark against the oracle, and gives their texts by path."""
    real, names = nn.Module.__init__, itertools.count()

    def noting(module, *args, **kwargs):
        real(module, *args, **kwargs)
        frame, module.made_at = inspect.currentframe(), set()
        while frame := frame.f_back:
            if frame.f_code.co_filename.startswith(str(tmp_path)):
                line, _, col, _ = list(frame.f_code.co_positions())[frame.f_lasti // 2]
                module.made_at.add((line, col))

    monkeypatch.setattr(nn.Module, "__init__", noting)

    def run(model, edit, layers=LAYERS[0]):
        text = PROGRAM.format(model=model.format(layers=layers), edit=edit, layers=layers)
        (path := tmp_path / f"program{next(names)}.py").write_text(text)
        spec = importlib.util.spec_from_file_location(path.stem, path)
        spec.loader.exec_module(program := importlib.util.module_from_spec(spec))
        found = {call.path: call.definition for call in program.t.calls}
        for name, mark in found.items():
            made_at = program.model.get_submodule(name).made_at
            assert not mark or (mark.line, mark.col) in made_at, (edit, name, mark)
        return {name: mark and mark.text for name, mark in found.items()}

    return run


@pytest.mark.parametrize("layers", LAYERS)
def test_no_layer_marks_the_constructor_of_another(marks, layers):
    for model, holders in HOLDERS.items():
        assert all(marks(model, "", layers).values())
        for holder, edit in itertools.product(holders, EDITS):
            marks(model, edit.replace("@", holder), layers)
    for edit in OF_NET:
        assert marks("Net(n)", edit, layers)["body.1"]


def test_a_layer_keeps_its_mark_where_only_one_constructor_fits(marks):
    found = marks("Net(n)", "model.body.insert(0, nn.GELU())\nmodel.list[-1] = nn.Dropout(0.5)")
    assert [found[path] for path in ("body.0", "body.5", "list.3", "list.4")] == [
        *["nn.GELU()", "nn.Dropout(0.1)", "nn.ReLU()", "nn.Dropout(0.5)"]
    ]
    assert all(marks("Net(n)", "model.body.append(nn.ReLU())").values())


@pytest.mark.parametrize(
    "call", ["surgery.renew(model)", "from surgery import outer; outer(model)"]
)
def test_a_layer_that_a_function_in_another_file_put_in(marks, call, tmp_path, monkeypatch):
    (tmp_path / "surgery.py").write_text(
        "from torch import nn\n"
        "def renew(net): net.head = nn.Linear(4, 4)\n"
        "def outer(net): renew(net)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    try:
        assert marks("Net(n)", f"import surgery; {call}")["body.0"]
    finally:
        del sys.modules["surgery"]


def test_a_layer_that_unseen_code_put_in_after_a_trace_has_no_mark():
    model = nn.Sequential(nn.ReLU(), nn.Tanh())
    assert tracelab.trace(model, torch.ones(2))["0"].definition
    exec("model[0] = nn.ReLU()")
    assert [bool(c.definition) for c in tracelab.trace(model, torch.ones(2)).calls[1:]] == [0, 1]


NET = """from torch import nn
class Net(nn.Module):
    def __init__(self, n=2):
        super().__init__()
        self.layer = nn.Linear(n, n)
    def forward(self, x):
        return self.layer(x).sin()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("definitions")


@pytest.fixture(scope="module")
def kernel(folder):
    with running_kernel(folder) as kernel:
        kernel.run("import json, torch\n%load_ext tracelab\n%load_ext autoreload\n%autoreload 2")
        yield kernel


def seen(kernel):
    """The layer's mark, and whether the user is told to make the model again."""
    kernel.run("t = %trace -o --no-diagnose model(torch.ones(2))")
    return kernel.value("[(d := t['layer'].definition) and d.text, 'model again' in str(t)]")


def test_under_autoreload_a_constructor_that_never_ran_is_not_marked(kernel, folder):
    save(folder / "net.py", NET)
    kernel.run("import net\nmodel = net.Net()")
    save(folder / "net.py", "# Moved down.\n" + NET.replace("sin", "cos"))
    assert seen(kernel) == ["nn.Linear(n, n)", False]
    save(folder / "net.py", NET.replace("(n, n)", "(n, 2 * n)"))
    assert seen(kernel) == ["nn.Linear(n, n)", True]
    kernel.run("model = net.Net()")
    assert seen(kernel) == ["nn.Linear(n, 2 * n)", False]


def test_a_class_whose_cell_ran_again_and_a_layer_from_a_later_cell(kernel):
    kernel.run(NET + "model = Net()")
    kernel.run(NET + "# The same code.")
    assert seen(kernel) == ["nn.Linear(n, n)", False]
    kernel.run(NET.replace("sin", "cos"))
    assert seen(kernel) == ["nn.Linear(n, n)", True]
    kernel.run("model, k = Net(), 2")
    kernel.run("model.layer = nn.Linear(k, k)")
    assert seen(kernel) == ["nn.Linear(k, k)", False]
