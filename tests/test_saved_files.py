"""Code that tracelab runs once more leaves each old file as it was."""

import os
from pathlib import Path

import numpy
import pytest
import safetensors.torch
import torch
from IPython.core import interactiveshell
from torch import save

import tracelab


def with_open(open_file):
    def write(x, path):
        with open_file(path, mode="w") as file:
            file.write(str(x))

    return write


def through_a_new_file(x, path):
    torch.save(x, f"{path}.tmp")
    os.replace(f"{path}.tmp", path)


WRITERS = {
    "torch": save,
    "numpy": lambda x, path: numpy.save(path, x.detach().numpy()),
    "safetensors": lambda x, path: safetensors.torch.save_file({"x": x.contiguous()}, path),
    "pathlib": lambda x, path: Path(path).write_text(str(x)),
    "open": lambda x, path: with_open(open)(x, path),
    "a cell's open": with_open(getattr(interactiveshell, "_modified_open", Path.open)),
    "replace": through_a_new_file,
}


@pytest.mark.parametrize("name", WRITERS)
def test_the_trial_pass_and_a_rerun_overwrite_no_file(name, tmp_path):
    result, gradient = tmp_path / "result.npy", tmp_path / "gradient.npy"

    def run(x):
        WRITERS[name](y := x.sin(), result)
        y.register_hook(lambda grad: WRITERS[name](grad, gradient) and None)
        return y

    x = torch.ones(3, requires_grad=True)
    run(x).sum().backward()
    expected = result.read_bytes(), gradient.read_bytes(), gradient.stat().st_mtime_ns
    t = tracelab.trace(run, x)
    assert t.gradients == t.rerun({t.ops[0]: lambda y: y * 2}).gradients == "probe"
    assert (result.read_bytes(), gradient.read_bytes(), gradient.stat().st_mtime_ns) == expected


def test_what_a_metric_writes_stays(tmp_path):
    (path := tmp_path / "sum").write_text("old")
    t = tracelab.trace(torch.sin, torch.ones(3))
    t.sweep([t.ops[0]], 2, lambda y: path.write_text(str(y.sum().item())))
    assert path.read_text() == "6.0"


def test_an_old_file_that_the_code_moves_is_not_lost(tmp_path):
    log, older = tmp_path / "log", tmp_path / "log.1"
    log.write_text("newer"), older.write_text("older")

    def run(x):
        (y := x.sin()).register_hook(lambda _: os.rename(log, older))
        return y

    tracelab.trace(run, torch.ones(3, requires_grad=True))
    assert "newer" in [each.read_text() for each in tmp_path.iterdir()]


def test_a_dataset_that_numpy_maps_for_writing_is_not_rewritten(tmp_path):
    numpy.ones(4, "float32").tofile(path := tmp_path / "data.bin")
    t = tracelab.trace(lambda: torch.tensor(numpy.memmap(path, "float32").tolist()).sin())
    before = path.stat().st_ctime_ns
    t.rerun({t.ops[-1]: 0.0})
    assert path.stat().st_ctime_ns == before
