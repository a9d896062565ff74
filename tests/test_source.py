"""Every op and call knows its exact expression, and every module where it was made."""

import importlib.util
import json
import subprocess
from collections import OrderedDict

import pytest
import torch
from forking import forked_python
from torch import nn

import tracelab
from tracelab.facts.describe import variable_of


def texts(t):
    return [op.source.text for op in t.ops]


def test_each_op_of_a_line_has_its_own_range():
    def function(x):
        größe = "日本語🙂"; y = (x * 2).sum() + -x[0]  # fmt: skip  # noqa: E702
        return y, größe

    t = tracelab.trace(function, torch.ones(2))
    assert texts(t) == ["x * 2", "(x * 2).sum()", "x[0]", "-x[0]", "(x * 2).sum() + -x[0]"]
    with open(__file__, encoding="utf-8") as file:
        lines = file.read().split("\n")
    for source in (op.source for op in t.ops):
        assert lines[source.line - 1][source.col : source.end_col] == source.text


def test_a_method_chain_over_several_lines_starts_at_its_start():
    def function(x):
        return (
            x.abs()
            .sum(
                0,
            )
            .T
        )  # fmt: skip

    found = ["".join(text.split()) for text in texts(tracelab.trace(function, torch.ones(2, 2, 2)))]
    assert found == ["x.abs()", "x.abs().sum(0,)", "x.abs().sum(0,).T"]


def test_statements_that_are_ops():
    def function(x):
        y = x.clone()
        y[0] = 5
        y += 1
        first, second = y
        return [row.exp() for row in (first, second)][0]  # noqa: RUF015

    expected = ["x.clone()", "y[0]", "y += 1", "first, second", "row.exp()", "row.exp()"]
    assert texts(tracelab.trace(function, torch.ones(2))) == expected


def test_results_are_named_after_their_variables():
    """Each Python compiles these stores in a way of its own."""

    def function(x, flag=True):
        one = x.sin(); two = one.cos()  # fmt: skip  # noqa: E702
        left, right = x.chunk(2)
        _, _, last = x.split(2)
        either = x.exp() if flag else x.log()
        closed = x.neg()
        two += 1
        return [closed.abs() for _ in range(1)], left, right, last, either

    run = tracelab.trace(function, torch.ones(6))._run
    assert [[variable_of(run, value) for value in op.outputs] for op in run.ops] == [
        *[["one"], ["two"], ["left", "right"], [None, None, "last"]],
        *[["either"], ["closed"], ["two"], [None]],
    ]


def test_each_item_of_a_tuple_has_its_own_target():
    def function(x, holder):
        a, b = x.sin(), x.cos()
        q, k, v = x @ x, x.neg().exp(), torch.add(x, other=2)
        c, _, n, e = x.abs(), x.log(), len("ab"), x.tan()
        holder.item, f = x.sqrt(), x.sinh()
        pair = x.cosh(), x.tanh()
        g, h = x.relu() + 1, (x.floor()
            .ceil())  # fmt: skip
        return a, b, q, k, v, c, n, e, f, pair, g, h

    run = tracelab.trace(function, (torch.ones(2), nn.Module()))._run
    names = {op.name: variable_of(run, op.outputs[0]) for op in run.ops if op.name != "add"}
    assert {op: name for op, name in names.items() if name and op != "sinh"} == {
        **{"sin": "a", "cos": "b", "matmul": "q", "exp": "k"},
        **{"abs": "c", "tan": "e", "ceil": "h"},
    }
    assert [variable_of(run, op.outputs[0]) for op in run.ops if op.name == "add"] == ["v", "g"]


def test_code_that_pytest_rewrote_keeps_its_ranges():
    x = torch.ones(2)
    with tracelab.record() as t:
        y = x.sin()
        assert y is not None
        y.cos()
    assert texts(t) == ["x.sin()", "y.cos()"]


class Block(nn.Module):
    def __init__(self, wide=True):
        super().__init__()
        self.norm, self.act = nn.LayerNorm(4), nn.GELU() if wide else nn.Tanh()
        self.mlp = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 4))
        self.heads = nn.ModuleList([nn.Linear(4, 4, bias=False) for _ in range(2)])
        self.named = nn.Sequential(OrderedDict([("a", nn.Linear(4, 5)), ("b", nn.Linear(5, 4))]))
        layers = []
        for _ in range(2):
            layers += [nn.Dropout(0.1), nn.SiLU()]
        self.built = nn.Sequential(*layers)

    def forward(self, x):
        h = self.mlp(self.act(self.norm(x)))
        return self.built(self.named(self.heads[1](h)))


def test_calls_have_a_source_a_stack_and_a_definition():
    model = Block().eval()
    t = tracelab.trace(model, torch.ones(4))
    assert t["norm"].source.text == t.ops[0].source.text == "self.norm(x)"
    assert t["mlp.2"].source.text == "self.mlp(self.act(self.norm(x)))"
    assert [s.text for s in t.ops[0].stack] == [
        "tracelab.trace(model, torch.ones(4))",
        "self.norm(x)",
    ]
    expected = {
        "": "Block()",
        "norm": "nn.LayerNorm(4)",
        "act": "nn.GELU()",
        "mlp.0": "nn.Linear(4, 8)",
        "mlp.2": "nn.Linear(8, 4)",
        "heads.1": "nn.Linear(4, 4, bias=False)",
        "named.b": "nn.Linear(5, 4)",
        "built.3": "nn.SiLU()",
    }
    assert {path: t[path].definition.text for path in expected} == expected


def test_a_replaced_module_is_not_blamed_on_the_old_line():
    model = Block()
    model.mlp[1] = nn.Sigmoid()
    assert tracelab.trace(model, torch.ones(4))["mlp.1"].definition.text == "nn.Sigmoid()"


def load_module(path, data):
    path.write_bytes(data)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


CODE = "def f(x):\n    é = 'é'; return (x + 1).exp()\n"


@pytest.mark.parametrize(
    "data",
    [
        CODE.replace("\n", "\r\n").encode(),
        CODE.replace("    ", "\t").encode("utf-8-sig"),
        f"# coding: latin-1\n{CODE}".encode("latin-1"),
        f"# a \x0c form feed and a \u2028 separator\n{CODE.rstrip()}".encode(),
    ],
)
def test_files_as_editors_save_them(tmp_path, data):
    module = load_module(tmp_path / "saved.py", data)
    assert texts(tracelab.trace(module.f, torch.ones(1))) == ["x + 1", "(x + 1).exp()"]


def test_the_text_stays_as_it_ran_and_is_never_guessed(tmp_path):
    traced = load_module(tmp_path / "traced.py", CODE.encode())
    edited = load_module(tmp_path / "edited.py", CODE.encode())
    t = tracelab.trace(traced.f, torch.ones(1))
    for module in (traced, edited):
        with open(module.__file__, "w") as file:
            file.write("def f(x):\n    return some_other_function_that_is_long(x)\n")
    assert texts(t) == ["x + 1", "(x + 1).exp()"]
    assert texts(tracelab.trace(traced.f, torch.ones(1))) == ["x + 1", "(x + 1).exp()"]
    assert [op.source for op in tracelab.trace(edited.f, torch.ones(1)).ops] == [None, None]
    assert tracelab.trace(eval("lambda x: x + 1"), torch.ones(1)).ops[0].source is None


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("torch.sinh(x)", "torch.relu(x)"),
        ("x * 2", "x * 3"),
        ("x * 1.0", "x * 1  "),
        ("x * 0.0", "x * -0.0"),
        ("x + x", "x - x"),
        ("x - y", "y - x"),
        ("x.sum(axis=0)", "x.sum(dim =0)"),
        ("(x if FLAG else y).sin()", "(x if not FLAG else y).sin()"),
        ("(x if FLAG is None else y).sin()", "(x if FLAG is not None else y).sin()"),
        ("(x.sin()\n  .cos()\n  .exp())", "(x.sin()\n # .cos()\n  .exp())"),
        ("x.sin()", "x.sin().cos()"),
        ("torch.stack([r * 2 for r in x])", "torch.stack([r * 3 for r in x])"),
        ("x.add(len(str(lambda: 1)) * 0)", "x.add(len(str(lambda: 2)) * 0)"),
        ("x.sin()", "x.sin() +"),
        ("x.sin(); assert x.any()", "x.sin(); assert x.all()"),
    ],
)
@pytest.mark.parametrize("folder", ["project", "site-packages"])
def test_a_file_that_changed_after_its_import_is_not_shown(tmp_path, folder, before, after):
    text = "import torch\nFLAG = True\ndef f(x, y):\n    z = {}\n"
    (path := tmp_path / folder / "model.py").parent.mkdir()
    module = load_module(path, text.format(before).encode())
    path.write_text(text.format(after) + "# An upgrade changes the size or the time.\n")
    t = tracelab.trace(module.f, (torch.ones(2), torch.ones(2)))
    assert {op.source for op in t.ops} == {None}


def test_a_constructor_that_changed_after_its_import_is_not_shown(tmp_path):
    text = (
        "from torch import nn\n"
        "class Net(nn.Module):\n"
        "    def __init__(self):\n"
        "        super().__init__()\n"
        "        self.layer = nn.Linear(2, {})\n"
        "    def forward(self, x):\n"
        "        return self.layer(x)\n"
    )
    module = load_module(tmp_path / "net.py", text.format(3).encode())
    (tmp_path / "net.py").write_text(text.format(4))
    layer = tracelab.trace(module.Net(), torch.ones(2))["layer"]
    assert (layer.source.text, layer.definition) == ("self.layer(x)", None)


MARIMO_NOTEBOOK = """
import marimo

app = marimo.App()


@app.cell
def _():
    import json, torch, tracelab
    return json, torch, tracelab


@app.cell
def _(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 2)

        def forward(self, x):
            return torch.sin(self.layer(x))

    model = Net()
    return (model,)


@app.cell
def _(json, model, torch, tracelab):
    _x = torch.ones(2)
    with tracelab.record() as _t:
        model(_x + 1).sum()
    _texts = [_op.source.text for _op in _t.ops]
    _texts += [_t["layer"].definition.text, _t.ops[0].inputs[0].name]
    with open("out", "w") as _file:
        json.dump(_texts, _file)
    return


if __name__ == "__main__":
    app.run()
"""


@pytest.mark.parametrize("command", [[], ["-m", "marimo", "export", "html", "-o", "page.html"]])
def test_marimo_cells_run_as_a_script_and_in_a_kernel(tmp_path, command):
    pytest.importorskip("marimo")
    (tmp_path / "notebook.py").write_text(MARIMO_NOTEBOOK)
    subprocess.run([*forked_python(), *command, "notebook.py"], cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "out").read_text()) == [
        *["_x + 1", "self.layer(x)", "torch.sin(self.layer(x))", "model(_x + 1).sum()"],
        *["torch.nn.Linear(2, 2)", "_x"],
    ]
