"""`tracelab check` on plain training scripts."""

import sys

import pytest
import torch

from tracelab.cli import main

SCRIPT = """
import sys, torch
from torch.utils.data import DataLoader, TensorDataset
model = torch.nn.Linear(4, 1)
opt = torch.optim.SGD(model.parameters(), lr=0.01)
loader = DataLoader(TensorDataset(torch.randn(40, 4), torch.randn(40, 1)), batch_size=8)
for epoch in range(10**9):
    for x, y in loader:
        if "clear" in sys.argv:
            opt.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        if "step" in sys.argv:
            opt.step()
        print("one step")
"""


@pytest.fixture
def check(tmp_path, monkeypatch, capsys):
    def run(text, *words):
        monkeypatch.setattr(sys, "argv", [])
        monkeypatch.setattr(sys, "path", list(sys.path))
        (script := tmp_path / "train.py").write_text(text)
        call = torch.nn.Module.__call__
        code = main(["check", str(script), *words])
        assert torch.nn.Module.__call__ is call
        return code, "".join(capsys.readouterr())

    return run


@pytest.mark.parametrize(("options", "steps"), [((), 3), (("--steps", "7"), 7)])
def test_a_healthy_script_is_stopped_after_its_first_updates(check, options, steps):
    code, output = check(SCRIPT, *options, "--", "clear", "step")
    assert (code, output.count("one step")) == (0, steps)
    assert "nothing wrong found" in output and f"{steps} training steps" in output


@pytest.mark.parametrize(
    ("word", "kind"), [("step", "gradients-not-cleared"), ("clear", "gradients-unused")]
)
def test_a_bug_is_printed_as_a_compiler_would(check, word, kind):
    code, output = check(SCRIPT, "--", word)
    assert code == 1 and f"warning [{kind}]" in output
    assert "train.py:11\n" in output and "^" * 52 in output and "1 warning" in output


def test_a_kind_can_be_ignored(check):
    code, output = check(SCRIPT, "--ignore", "dead,gradients-not-cleared", "--", "step")
    assert code == 0 and "nothing wrong found" in output
    code, output = check(SCRIPT, "--ignore", "gradients-not-clear", "--", "step")
    assert code == 2 and "Did you mean 'gradients-not-cleared'" in output
    assert "one step" not in output


def test_an_update_by_hand_counts(check):
    text = SCRIPT.replace("opt = ", "# ").replace("opt.zero_grad()", "model.zero_grad()")
    text = text.replace("opt.step()", "[p.data.sub_(0.01 * p.grad) for p in model.parameters()]")
    code, output = check(text, "--", "clear", "step")
    assert (code, output.count("one step")) == (0, 3) and "3 training steps" in output


@pytest.mark.parametrize(
    ("text", "expected", "said"),
    [
        ("print(1)", 2, "never trained"),
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(2))", 2, "never trained"),
        ("import no_such_module", 2, "ModuleNotFoundError"),
        ("raise SystemExit(4)", 2, "exited with 4"),
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(3))", 1, "error [exception]"),
    ],
)
def test_a_script_that_does_not_train(check, text, expected, said):
    code, output = check(text)
    assert code == expected and said in output


@pytest.mark.parametrize("words", [("--steps", "0"), ("--steps", "x"), ("--epochs", "2")])
def test_bad_use(check, words):
    with pytest.raises(SystemExit) as raised:
        check(SCRIPT, *words)
    assert raised.value.code == 2


def test_a_script_with_bare_tensors_is_checked_and_its_saved_model_stays(check, tmp_path):
    (saved := tmp_path / "model.pt").write_text("trained")
    text = f"""
import torch
w = torch.ones(2, requires_grad=True)
try:
    while True:
        w.square().sum().backward()
        with torch.no_grad():
            w -= 0.01 * w.grad
finally:
    torch.save(w, {str(saved)!r})
"""
    code, output = check(text)
    assert code == 1 and "[gradients-not-cleared]" in output and saved.read_text() == "trained"
