import os

import pytest
import torch

import tracelab
from tracelab.checks import registry

# A fault in tracelab must fail a test, not become a note. Kernels and subprocesses inherit this.
os.environ["TRACELAB_STRICT"] = "1"


@pytest.fixture(autouse=True)
def repeatable():
    """TorchScript optimises a graph on its second run, which would make twins differ."""
    torch.manual_seed(0)
    before = {name: getattr(tracelab.settings, name) for name in tracelab.settings.__slots__}
    with torch.jit.optimized_execution(False):
        yield
    for name, value in before.items():
        setattr(tracelab.settings, name, value)


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    """A check that one test registers must not run in the next."""
    monkeypatch.setattr(registry, "CHECKS", dict(registry.CHECKS))


@pytest.fixture(autouse=True)
def no_earlier_trace():
    """`tracelab.last()` must never give a test the trace of another."""
    tracelab.clear()
