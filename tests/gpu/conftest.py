"""`pytest tests/gpu` needs CUDA. `--device=cpu` and `--device=sim` try the tests themselves."""

import os

import pytest
import torch

# Without this, cuBLAS may give other bits for the same inputs once a second stream is in use.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="cuda, mps, cpu, or sim for the simulation")


@pytest.fixture
def device(request, monkeypatch):
    name = request.config.getoption("--device", "cuda")
    if name == "sim":
        monkeypatch.syspath_prepend(request.config.rootpath / "tests" / "simulated_gpu")
        import backend  # noqa: F401
    if not torch.get_device_module(name).is_available():
        pytest.skip(f"There is no {name} device.")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return torch.device(name)
