"""Two real processes under torchrun, on gloo over loopback."""

import os
import subprocess
import sys

import pytest
import ranks
from forking import forked_python

import tracelab
from tracelab.cli import main


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1",  # The ranks meet through files.
    }
    meeting = [
        "--rdzv-backend=c10d",
        "--rdzv-conf=store_type=file",
        f"--rdzv-endpoint={folder}/meet",
    ]
    torchrun = [*forked_python(), "-m", "torch.distributed.run", "--local-addr=127.0.0.1", *meeting]
    command = [*torchrun, "--nproc-per-node=2", ranks.__file__, folder]
    subprocess.run(command, env=environment, check=True, timeout=300)
    return folder


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_rank_diffs_against_a_single_process(folder, wrapper, capsys):
    if wrapper == "fsdp" and not ranks.HAS_FSDP:
        pytest.skip("This torch cannot run FSDP on the CPU.")
    model, x = ranks.build(), ranks.batch(0)
    with tracelab.record() as single:
        model(x).square().sum().backward()
    paths = [str(folder / f"{wrapper}-{rank}.tracelab") for rank in (0, 1)]
    rank0, rank1 = map(tracelab.load, paths)
    assert [(c.path, c.type) for c in rank0.calls] == [(c.path, c.type) for c in single.calls]
    assert rank0.diff(single).changes == []
    assert rank1.metadata["rank"] == 1
    assert main(["diff", *paths]) == 1
    assert "They part here: the input differs" in capsys.readouterr().out
