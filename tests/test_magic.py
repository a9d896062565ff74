"""%trace in a real kernel, with no browser."""

import json
import os
import subprocess

import pytest
from forking import forked_python
from IPython.core.error import UsageError
from kernel import running_kernel

from tracelab.display.widget import MIME
from tracelab.magic.options import parse_options

EARLY = """

import torch
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(2, 2), nn.Tanh())
    def forward(self, x):
        hidden = self.body(x)
        return "é" and hidden * 2
model, x = Net(), torch.ones(3, 2)
"""


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    with running_kernel(tmp_path_factory.mktemp("ipython")) as kernel:
        kernel.run(EARLY, "early")
        kernel.run("%load_ext tracelab\n%colors nocolor\nimport json, tracelab")
        yield kernel


@pytest.fixture(autouse=True)
def no_earlier_trace_in_the_kernel(kernel):
    kernel.run("tracelab.clear()")


def contents(messages, kind):
    return [content for name, content in messages if name == kind]


def test_one_output_has_every_form_and_out_holds_nothing(kernel):
    messages = kernel.run("%trace model(x)")
    (output,) = contents(messages, "display_data")
    forms = {MIME, "application/vnd.jupyter.widget-view+json", "text/html", "text/plain"}
    assert set(output["data"]) == forms
    assert not contents(messages, "execute_result") and not contents(messages, "stream")
    assert len(json.dumps(output)) < 50_000
    opened = [c["data"]["state"] for c in contents(kernel.run("%trace model(x)"), "comm_open")]
    assert len(json.dumps(opened)) < 20_000  # The bundle does not travel again.


@pytest.mark.parametrize(
    ("cell", "position"),
    [
        ("%trace model(x) + 1", [1, 7]),
        ("\n\n# é\nt = %trace -o --keep stats 'é' and model(x) + 1", [4, 35]),
        ("for _ in range(1):\n    %trace y = model(x) + 1", [2, 15]),
        ("def f(x):\n    %trace model(x) + 1\nf(x)", [2, 11]),
        ("%%trace --no-backward\n\n!true\nif True:\n  y = model(x) + 1", [5, 6]),
        ("\n%%trace\n    y = model(x) + 1", [3, 8]),
        ("\n  t = tracelab.trace(lambda: model(x) + 1)", [2, 29]),
        ("%%capture\n%%trace\ny = model(x) + 1", [3, 4]),
        ("\n%%capture out\n\n%trace model(x) + 1", [4, 7]),
        ("%%capture\ny = model(x) + 1\nwith tracelab.record():\n  y = model(x) + 1", [4, 6]),
        ("%%time\n%%trace\ny = model(x) + 1", [3, 4]),
        ("%%time\n%trace model(x) + 1\n%trace model(x) + 1", [3, 7]),
        ("%%capture\n%%time\n\nwith tracelab.record():\n  model(x) + 1", [5, 2]),
        ("%%time\ndef f():\n  return model(x) + 1\n%trace f()", [3, 9]),
        ("%%trace\n%%time\ny = 1\ny = model(x) + 1", [4, 4]),
        ("%%trace\ny = 1\n%time y = model(x) + 1", [3, 10]),
        ("%time %trace model(x) + 1", [1, 13]),
        ("import asyncio\n%trace await asyncio.sleep(0.001) or model(x) + 1", [2, 37]),
        ("%%trace\nimport asyncio\nawait asyncio.sleep(0.001)\nmodel(x) + 1", [4, 0]),
    ],
)
def test_positions_are_those_in_the_cell(kernel, cell, position):
    assert not contents(kernel.run(cell, "the-cell"), "error")
    found = kernel.value("[(s := tracelab.last().ops[-1].source).text, s.cell_id, s.line, s.col]")
    assert found == ["model(x) + 1", "the-cell", *position]


@pytest.mark.parametrize(
    "cell",
    [
        "%trace model(x) + 1",
        "%%trace\nmodel(x) + 1",
        "tracelab.trace(lambda: model(x) + 1);",
        "with tracelab.record():\n    model(x) + 1\n\n",
        "%%capture\n%%trace\nmodel(x) + 1",
        "%%time\nwith tracelab.record():\n    model(x) + 1",
    ],
)
def test_a_cell_has_the_number_that_the_front_end_shows(kernel, cell):
    for _ in range(2):
        (shown,) = contents(kernel.run(cell), "execute_input")
        name = kernel.value("tracelab.last().ops[-1].source.file")
        assert name == f"In[{shown['execution_count']}]"


def test_a_cell_that_has_lost_its_capture_has_its_own_lines(kernel):
    kernel.run("%%capture\n%trace x + 9")
    kernel.run("%trace x + 9")
    assert kernel.value("tracelab.last().ops[0].source.line") == 1


def test_a_magic_in_a_function_has_the_number_of_its_own_cell(kernel):
    (shown,) = contents(kernel.run("def g(x):\n    %trace x + 1"), "execute_input")
    kernel.run("g(x)")
    assert kernel.value("tracelab.last().ops[0].source.file") == f"In[{shown['execution_count']}]"


def test_cells_that_ran_before_the_extension_was_loaded(kernel):
    kernel.run("t = %trace -o model(x)")
    found = kernel.value("[(s := t.ops[-1].source).text, s.line, s.col, s.file, t.inputs[0].name]")
    assert found == ["hidden * 2", 11, 23, "In[1]", "x"]
    assert kernel.value("[c.definition.text for c in t.calls]") == [
        *["Net()", "nn.Sequential(nn.Linear(2, 2), nn.Tanh())", "nn.Linear(2, 2)", "nn.Tanh()"]
    ]


def test_code_reaches_python_untouched_and_assignments_stay(kernel):
    kernel.run("%trace --meta lr=0.1 --meta 'who=a b' y = {'$x': -x.sum()}['$x']  # {x}")
    found = kernel.value("[y.item(), (t := tracelab.last()).output is y, t.metadata['lr']]")
    assert found == [-6, True, 0.1] and kernel.value("t.metadata['who']") == "a b"


@pytest.mark.parametrize(
    ("line", "options", "code"),
    [
        ("-x.sum()", {}, "-x.sum()"),
        ("-x + y", {}, "-x + y"),
        ("-o.sum()", {}, "-o.sum()"),
        ("-- -o + 1", {}, "-o + 1"),
        ("--keep=a.*,b f('--keep all')", {"keep": ["a.*", "b"]}, "f('--keep all')"),
        ("--no-backward --symbolic f()", {"backward": False, "symbolic": True}, "f()"),
        (
            "--break nan --ignore dead,unused f()",
            {"break_on": "nan", "ignore": ["dead", "unused"]},
            "f()",
        ),
        (
            '--meta a=007 --meta b="x=é y" --meta c=1e-3 f',
            {"metadata": {"a": "007", "b": "x=é y", "c": "1e-3"}},
            "f",
        ),
    ],
)
def test_options_come_off_the_front_only(line, options, code):
    assert parse_options(line) == (options, False, code)


def test_a_short_option_that_is_not_python_is_unknown():
    with pytest.raises(UsageError, match="no option -q"):
        parse_options("-q model(x)")


@pytest.mark.parametrize(
    ("cell", "message"),
    [
        ("%trace", "needs code"),
        ("%%trace\n# nothing", "needs code"),
        ("%trace --no-backwards model(x)", "Did you mean '--no-backward'"),
        ("%trace --keep stat model(x)", "keep must be"),
        ("%trace --keep", "needs a value"),
        ("%trace --meta oops model(x)", "key=value"),
        ("%trace model(x", "SyntaxError"),
        ("%%trace\nx\nx +", "SyntaxError on line 3"),
        ("%%trace model(x)\nx", "only options"),
        ("%%trace\n%trace model(x)", "cannot be nested"),
        ("%trace --profile await f()", "cannot time code that awaits"),
        ("get_ipython().run_line_magic(name := 'trace', 'await f()')", "has `await`"),
    ],
)
def test_bad_input_gets_one_line(kernel, cell, message):
    (line,) = kernel.text(cell, raises="UsageError").splitlines()
    assert message in line


def test_an_exception_shows_the_graph_and_debug_still_works(kernel):
    messages = kernel.run("%trace model(torch.ones(3, 5))", raises="RuntimeError")
    (output,), (error,) = contents(messages, "display_data"), contents(messages, "error")
    assert "dimension 1 of the output of ones is 5" in output["data"]["text/plain"]
    assert error["ename"] == "RuntimeError" and "tracelab/" not in "".join(error["traceback"])
    assert "torch.Size([3, 5])" in kernel.text("%debug", answers=["p input.shape", "q"])


@pytest.mark.parametrize(
    "cell",
    [
        "%trace model(wide)",
        "tracelab.trace(model, wide)",
        "%%trace\nimport asyncio\nawait asyncio.sleep(0.001)\nmodel(wide)",
    ],
)
def test_the_cause_follows_the_traceback_and_the_exception_is_unchanged(kernel, cell):
    kernel.run("import sys; wide = torch.ones(3, 5)")
    (untraced,) = contents(kernel.run("model(wide)", raises="RuntimeError"), "error")
    messages = kernel.run(cell, raises="RuntimeError")
    # The kernel may send one `print` in several pieces.
    error, *pieces = [content for kind, content in messages if kind in ("error", "stream")]
    cause = "".join(piece["text"] for piece in pieces)
    assert error["evalue"] == untraced["evalue"] and kernel.value("vars(sys.last_value)") == {}
    assert "tracelab/" not in "".join(error["traceback"])
    assert cause.count(kernel.text("print(tracelab.last().findings[0])")) == 1
    assert "torch.Size([3, 5])" in kernel.text("%debug", answers=["p input.shape", "q"])
    assert not contents(kernel.run("1 / 0", raises="ZeroDivisionError"), "stream")


def test_ast_transformers_apply_as_they_do_in_time(kernel):
    kernel.run(
        "import ast\n"
        "class Swap(ast.NodeTransformer):\n"
        "    def visit_Constant(self, node):\n"
        "        return ast.Constant(42) if node.value == 41 else node\n"
        "get_ipython().ast_transformers.append(Swap())"
    )
    kernel.run("%time a = x * 41\n%trace b = x * 41\nget_ipython().ast_transformers.pop()")
    assert kernel.value("[a.max().item(), b.max().item()]") == [42, 42]
    assert kernel.value("tracelab.last().ops[0].source.text") == "x * 41"


TASKS = """import asyncio
queue = asyncio.Queue()
async def serve():
    return (await queue.get()).cos()
async def start():
    global server
    server = asyncio.create_task(serve())
await start()"""


def test_awaited_code_runs_on_the_loop_of_the_other_cells(kernel):
    kernel.run(TASKS)
    kernel.run("t = %trace -o queue.put_nowait(x.sin()); y = (await server).exp()")
    assert kernel.value("[[each.text for each in op.stack] for op in t.ops]") == [
        *[["x.sin()"], ["(await queue.get()).cos()"], ["(await server).exp()"]]
    ]
    assert kernel.value("t.output is y and torch.equal(y, x.sin().cos().exp())")
    assert "cannot run again" in kernel.text("t.rerun({t.ops[0]: 0})", raises="RuntimeError")


def test_what_an_earlier_output_asks_during_an_await_is_not_recorded(kernel):
    (output,) = contents(kernel.run("%trace torch.ones(300, 300).exp()"), "display_data")
    widget = output["data"]["application/vnd.jupyter.widget-view+json"]["model_id"]
    kernel.run(f"import asyncio\ncomm = get_ipython().kernel.comm_manager.get_comm({widget!r})")
    line = kernel.value("comm._msg_callback.__self__.line")
    box = {"starts": [0, 0], "counts": [2, 2], "axes": [0, 1]}
    request = {"type": "slice", "subject": {"value": 1}, **box}
    data = {"method": "custom", "content": {"id": "asked", "request": request}}
    client, cell = (
        kernel.client,
        "%trace print('waiting', flush=True); await asyncio.sleep(0.3); x.neg()",
    )
    client.execute(cell)
    while client.get_iopub_msg(timeout=60)["msg_type"] != "stream":
        pass
    client.shell_channel.send(client.session.msg("comm_msg", {"comm_id": line, "data": data}))
    while "asked" not in str(answer := client.get_iopub_msg(timeout=60)["content"]):
        pass
    client.get_shell_msg(timeout=60)
    assert "[2, 2]" in str(answer)
    assert kernel.value("[op.name for op in tracelab.last().ops]") == ["neg"]


def test_await_in_a_terminal_and_ctrl_c_in_it(tmp_path):
    cells = [
        "%load_ext tracelab\nimport os, signal, torch, tracelab\nx = torch.ones(2)",
        TASKS,
        "%trace queue.put_nowait(x.sin()); y = await server",
        "first = [op.name for op in tracelab.last().ops]",
        "%%trace\nx.neg()\n"
        "asyncio.get_running_loop().call_later(0.01, os.kill, os.getpid(), signal.SIGINT)\n"
        "await asyncio.sleep(60)",
        "x.abs(); second = [op.name for op in tracelab.last().ops]",
        "%trace x.exp()",
        "print('seen', first, second, tracelab.last().ops[0].name)",
    ]
    script = (
        "from IPython.terminal.interactiveshell import TerminalInteractiveShell as Shell\n"
        f"for cell in {cells!r}:\n    Shell.instance().run_cell(cell, store_history=True)"
    )
    environment = os.environ | {"IPYTHONDIR": str(tmp_path)}
    command = [*forked_python(), "-c", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=100)
    assert "seen ['sin', 'cos'] ['neg'] exp" in done.stdout, done.stdout + done.stderr


def test_a_nan_of_the_trial_pass_stops_at_its_op_with_the_variables_of_then(kernel):
    kernel.run(
        "def root(x, scale=3):\n    x = x * 0\n    x = x.sqrt() + 7\n    return x * scale\n"
        "w = torch.ones(2, requires_grad=True)"
    )
    questions = ["p x.tolist(), scale, op.grad_input[0].stats.inf", "c"]
    printed = kernel.text("%trace --break nan root(w)", answers=questions)
    assert "> 3     x = x.sqrt() + 7" in printed and "([0.0, 0.0], 3, 2)" in printed
    assert "IPython" not in printed
    printed = kernel.text("%trace --break nan (w - 1).sqrt()", answers=["p w.tolist()", "q"])
    assert "> 1 %trace --break nan (w" in printed and "[1.0, 1.0]" in printed


def test_break_enters_the_debugger_in_the_users_frame(kernel):
    printed = kernel.text("%trace --break body.1 model(x)", answers=["p sorted(locals())", "c"])
    assert "stopped after tanh in body.1" in printed and "['self', 'x']" in printed
    assert kernel.value("[op.name for op in tracelab.last().ops]") == ["linear", "tanh", "mul"]


def test_running_a_cell_again_lets_go_of_its_old_traces(kernel):
    kernel.run("import gc, weakref; runs = []")
    for _ in range(12):
        kernel.run("%trace model(x)\nruns.append(weakref.ref(tracelab.last()._run))", "again")
    assert kernel.value("gc.collect() * 0 + sum(run() is not None for run in runs)") == 1


@pytest.mark.parametrize(
    ("code", "match"),
    [
        ("%trace --no", "--no-backward"),
        ("%trace -o --keep st", "stats"),
        ("%trace --break body.", "body.1"),
        ("%%trace --ignore dead,unu", "unused"),
        ('t["bo', "body.0"),
    ],
)
def test_tab_completes_options_and_module_paths(kernel, code, match):
    kernel.run("t = tracelab.trace(model, x)")
    reply = kernel.client.complete(code, reply=True, timeout=60)["content"]
    completed = [code[: reply["cursor_start"]] + each for each in reply["matches"]]
    assert any(text.endswith(match) and text.startswith(code) for text in completed), completed


def test_help_names_every_option(kernel):
    text = kernel.client.inspect("%trace", reply=True, timeout=60)["content"]["data"]["text/plain"]
    for option in (
        "-o",
        "--no-backward",
        "--keep",
        "--break",
        "--ignore",
        "--meta",
        "--symbolic",
        "--diagnose",
    ):
        assert option in text


def test_stepping_in_the_debugger_is_quiet_and_quitting_is_no_finding(kernel):
    printed = kernel.text(
        "%trace --break body.1 model(x)", answers=["n", "n", "q"], raises="BdbQuit"
    )
    assert "ignored module" not in printed
    assert "exception" not in kernel.value("[f.kind for f in tracelab.last().findings]")


@pytest.mark.parametrize(
    ("option", "width", "is_found"),
    [("", 4, True), ("--no-diagnose", 4, False), ("", 5000, False), ("--diagnose", 5000, True)],
)
def test_the_magic_runs_the_experiments_on_a_small_model(kernel, option, width, is_found):
    kernel.run(f"mixing = nn.Sequential(nn.Linear({width}, {width}), nn.Softmax(0))")
    kernel.run(f"%trace --no-backward {option} mixing(torch.randn(3, {width}))")
    assert kernel.value("[f.kind for f in tracelab.last().findings]") == ["samples-mix"] * is_found


@pytest.mark.parametrize(
    ("line", "places"),
    [
        ("%trace x.neg() + \\\n    x.abs()", [[2, "x.neg()"], [3, "x.abs()"]]),
        ("%trace --no-backward \\\n  x.neg() \\\n + x.abs()", [[3, "x.neg()"], [4, "x.abs()"]]),
    ],
)
def test_a_line_that_is_continued_with_a_backslash_keeps_its_places(kernel, line, places):
    kernel.run(f"unrelated = 1\n{line}")
    assert (
        kernel.value("[[op.source.line, op.source.text] for op in tracelab.last().ops[:2]]")
        == places
    )
