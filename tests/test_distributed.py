"""Two real processes, on gloo over loopback."""

import os
import subprocess
import sys

import pytest
import ranks

import tracelab
from tracelab.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    processes = [
        subprocess.Popen([sys.executable, ranks.__file__, folder, rank], env=environment)
        for rank in "01"
    ]
    try:
        assert [process.wait(200) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    return folder


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_rank_diffs_against_a_single_process(folder, wrapper, capsys):
    model, x = ranks.build(), ranks.batch(0)
    with tracelab.record() as single:
        model(x).square().sum().backward()
    paths = [str(folder / f"{wrapper}-{rank}.tracelab") for rank in (0, 1)]
    rank0, rank1 = map(tracelab.load, paths)
    assert [(c.path, c.type) for c in rank0.calls] == [(c.path, c.type) for c in single.calls]
    assert rank0.diff(single).changes == []
    assert rank1.metadata["rank"] == 1
    assert main(["diff", *paths]) == 1
    assert "first [input]" in capsys.readouterr().out
