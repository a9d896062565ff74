"""Text that can be explored: `print`, `tracelab show`, and `--json`."""

import json
import random
import re
import shlex
import subprocess
import sys

import msgspec
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tracelab
from tracelab.cli import main
from tracelab.storage.schema.reports import CheckReport, DiffReport, Report, ShowReport


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.mix, self.drop = nn.LayerNorm(16), nn.Linear(16, 16), nn.Dropout(0.1)

    def forward(self, x):
        return x + self.drop(self.mix(self.norm(x)).tanh())


class Tower(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.h, self.head = nn.Sequential(*(Block() for _ in range(depth))), nn.Linear(16, 3)

    def forward(self, x):
        return self.head(self.h(x))


ODDITIES = {
    "1,0": lambda block: block.norm.weight.data.mul_(1000),
    "smaller": lambda block: [each.data.mul_(1e-3) for each in block.mix.parameters()],
    "all zeros": lambda block: block.norm.weight.data.zero_(),
    "eval mode": lambda block: block.eval(),
    "frozen": lambda block: block.mix.requires_grad_(False),
    "first with NaN": lambda block: block.mix.bias.data.fill_(torch.nan),
}


@pytest.mark.parametrize("seed", range(18))
def test_the_odd_block_is_never_folded_away(seed):
    rng, (word, spoil) = random.Random(seed), list(ODDITIES.items())[seed % len(ODDITIES)]
    model, x = Tower(depth := rng.choice([4, 9, 60])), torch.randn(8, 16)
    assert "unlike" not in str(tracelab.trace(model, x))
    spoil(model.h[at := rng.randrange(1, depth)])
    text = str(tracelab.trace(model, x))
    note = next(line for line in text.splitlines() if "unlike its siblings" in line)
    assert re.match(rf"h\.{at}\b", note) and word in note
    assert f"─ {at} (Block)" in text and len(text) <= 4000


def test_the_statistics_are_the_outputs_own():
    model, x = Tower(2).eval(), torch.randn(8, 16)
    t, y = tracelab.trace(model, x), model(x)
    row = next(line for line in str(t).splitlines() if "head (Linear)" in line)
    assert row.split()[-3:-1] == [f"{y.mean():.3g}", f"{y.std():.3g}"]
    lines = str(t["h.1"]).splitlines()
    assert [int(line.split()[0]) for line in lines[2:]] == [op.index for op in t["h.1"].ops]


@pytest.fixture
def show(tmp_path, monkeypatch, capsys):
    """Runs a command on a file with two steps of a deep model."""
    monkeypatch.chdir(tmp_path)
    model, x, y = Tower(30), torch.randn(40, 16), torch.randint(3, (40,))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    with tracelab.record() as t:
        for _ in range(2):
            scores = model(x)
            loss = F.cross_entropy(scores, y) + 0.01 * scores.square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    t.save("a run.tracelab")
    t.save("bare.tracelab", tensors=False)

    def run(words="", status=0, file="a run.tracelab"):
        assert main(["show", file, *shlex.split(words)]) == status
        out, err = capsys.readouterr()
        return err if status else out

    run.trace = t
    return run


def test_each_answer_is_bounded_and_its_hints_work(show, capsys):
    for words in ("", "--ops", "--module 'h.*'", "--loss", "--history loss --open '*'"):
        assert len(text := show(words)) <= 4100, words
        report = msgspec.json.decode(show(f"{words} --json"), type=ShowReport)
        assert all(row.label in text for row in report.rows)
    for command in re.findall(r"^(?:.*\. )?tracelab (show .*?) (?:lists|shows)", show(), re.M):
        assert main(shlex.split(command)) == 0 and capsys.readouterr().out
    assert command.startswith("show 'a run.tracelab'")
    assert "print(" not in show() + show("--loss") + show("--history loss")


def test_paging_through_the_ops_misses_none(show):
    seen, start = [], 0
    while start is not None:
        text = show(f"--module h --ops --step 1 --from {start}")
        seen += map(int, re.findall(r"^(\d+)  ", text, re.M))
        start = next(iter(re.findall(r"--from (\d+)", text)), None)
    assert seen == [op.index for op in show.trace["h", 1].ops]
    assert len(json.loads(show("--module h --ops --step 1 --all --json"))["rows"]) == len(seen)


def test_the_loss_and_the_history_of_a_step(show):
    report, terms = json.loads(show("--step 1 --term 1 --json")), show.trace.steps[1].terms
    assert [row["value"] for row in report["losses"][0]["terms"]] == [t.value for t in terms]
    assert report["samples"]["samples"][0]["index"] == terms[1].by_sample.sum(1).argmax()
    for what in ("scores", "head", str(show.trace["head"].ops[0].index)):
        assert re.search(
            r"^scores \[batch 40, classes 3\] = head\(", show(f"--history {what}"), re.M
        )


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("--module 'hh.*'", "No module that ran matches 'hh.*'."),
        ("--history scroes", "No variable and no module is called 'scroes'. Did you mean"),
        ("--step 2", "has steps 0 to 1, so there is no step 2."),
        ("--term 2", "The loss has terms 0 to 1"),
        ("--sample 40", "The term has samples 0 to 39"),
    ],
)
def test_a_question_with_no_answer_gets_one_line(show, capsys, words, line):
    assert line in (said := show(words, status=2)) and said.count("\n") == 1
    assert main(["show", "a run.tracelab", *shlex.split(words), "--json"]) == 2
    assert line in json.loads(capsys.readouterr().out)["error"]


def test_a_file_without_tensors_says_so(show):
    assert "The file was saved without tensors." in show("--loss", file="bare.tracelab")


def test_every_command_on_files_has_json(show, capsys):
    def report(*words):
        status = main([*words, "--json"])
        return status, capsys.readouterr().out

    status, out = report("diff", "a run.tracelab", "a run.tracelab")
    assert (status, msgspec.json.decode(out, type=DiffReport).differs) == (0, False)
    assert msgspec.json.decode(report("html", "bare.tracelab")[1], type=Report).files == [
        "bare.html"
    ]
    assert len(json.loads(report("tutorials", "course")[1])["files"]) > 1
    jsonschema, schema = pytest.importorskip("jsonschema"), json.loads(report("schema")[1])
    answer = json.loads(show("--ops --loss --history loss --json"))
    jsonschema.validate(answer, {"$ref": "#/$defs/ShowReport", "$defs": schema["$defs"]})


SCRIPT = """
import atexit, os, torch
atexit.register(print, "at exit")
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(4):
    model(torch.ones(3, 2)).square().mean().backward()
    optimizer.step()
    os.write(1, b"progress\\n")
    torch.save(model.state_dict(), "model.pt")
"""


@pytest.mark.parametrize("command", ["check", "run"])
def test_with_json_a_scripts_output_goes_to_stderr(command, tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    words = [sys.executable, "-m", "tracelab", command, "train.py", "--json", "--steps", "2"]
    done = subprocess.run([*words, "-o", "out"], cwd=tmp_path, capture_output=True, text=True)
    report = msgspec.json.decode(done.stdout, type=CheckReport)
    assert "progress" in done.stderr and report.files == [str(tmp_path / "out")]
    assert len(tracelab.load(tmp_path / "out").steps) == 2
    assert (tmp_path / "model.pt").exists() == (command == "run")
    if command == "check":
        (finding,) = report.findings
        assert (done.returncode, finding.kind) == (1, "gradients-not-cleared")
        assert (finding.source.file, finding.source.line) == (str(tmp_path / "train.py"), 7)


def test_check_saves_the_words_of_a_scripts_classes(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    loss = "torch.nn.functional.cross_entropy(model(torch.randn(3, 2)), torch.tensor([0, 1, 1]))"
    script = SCRIPT.replace("model(torch.ones(3, 2)).square().mean()", loss)
    (tmp_path / "train.py").write_text("names = ['cat', 'dog']" + script.replace("2, 1)", "2, 2)"))
    assert main("check train.py --labels names -o out".split()) == 1
    assert main("show out --loss".split()) == 0
    assert re.search(r"label\s+dog", capfd.readouterr().out)


def test_two_watch_files_and_one_step_of_a_watch(tmp_path, capsys):
    for name, rate in (("a", 0.1), ("b", 0.2)):
        torch.manual_seed(0)
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with tracelab.watch(model, every=2) as w:
            for step in range(6):
                optimizer.param_groups[0]["lr"] = rate if step >= 3 else 0.1
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
        w.save(tmp_path / name)
    a, b = str(tmp_path / "a"), str(tmp_path / "b")
    assert main(["diff", a, b, "--json"]) == 1
    (change,) = json.loads(capsys.readouterr().out)["changes"]
    assert (change["step"], change["reason"]) == (3, "learning rate")
    assert main(["diff", a, a]) == main(["show", a]) == 0 and main(["show", a, "--ops"]) == 2
    assert main(["show", a, "--step", "2", "--history", "loss"]) == 0
    assert "= mean(square(model(" in capsys.readouterr().out
