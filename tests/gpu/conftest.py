"""`pytest tests/gpu` needs CUDA. `--device=cpu` and `--device=sim` try the tests themselves."""

import importlib
import os
import sys

import pytest
import torch

# Without this, cuBLAS may give other bits for the same inputs once a second stream is in use.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", help="cuda, mps, cpu, or sim for the simulation")


def pytest_configure(config):
    """Autograd counts the devices once, at its first pass."""
    if config.getoption("--device", "cuda") == "sim":
        sys.path.insert(0, str(config.rootpath / "tests" / "simulated_gpu"))
        importlib.import_module("backend")


@pytest.fixture
def device(request, monkeypatch):
    name = request.config.getoption("--device", "cuda")
    if name == "sim":
        monkeypatch.setattr("tracelab.compat.compiler._CUDA", torch.sim)
    if not torch.get_device_module(name).is_available():
        pytest.skip(f"There is no {name} device.")
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    return torch.device(name)
