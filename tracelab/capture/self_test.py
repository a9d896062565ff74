"""On a version of torch that tracelab was not tested with, checks once that gradients are right."""

from __future__ import annotations

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tracelab.capture.options import Options
from tracelab.capture.session import Session
from tracelab.errors import message_of
from tracelab.records import FindingRecord, one_line

TESTED = ((2, 6), (2, 14))  # The oldest and the newest version of torch.


@cache
def doubt() -> FindingRecord | None:
    """A note for every trace if the test fails, which also warns once. Else None."""
    version = tuple(int(part) for part in torch.__version__.split(".")[:2])
    if TESTED[0] <= version <= TESTED[1]:
        return None
    # A new thread has none of the caller's state: no_grad, autocast, modes or a default device.
    with ThreadPoolExecutor(1) as pool:
        error = pool.submit(compare_with_hooks).exception()
    if error is None:
        return None
    newest = ".".join(map(str, TESTED[1]))
    message = (
        f"tracelab was not tested with torch {torch.__version__}, and its self-test fails there: "
        f"{one_line(message_of(error), 200)} Do not trust the gradients that it shows."
    )
    fix = f"Upgrade tracelab, or use torch {newest}."
    warnings.warn(f"{message} {fix}", RuntimeWarning, stacklevel=2)
    return FindingRecord("internal", "note", message, fix)


def compare_with_hooks() -> None:
    """Raises AssertionError unless a small model's trace agrees with PyTorch's backward hooks."""
    x = torch.linspace(-1, 2, 6).view(2, 3)
    expected: dict[str, tuple[Tensor, Tensor]] = {}

    def remember(path: str, _: nn.Module, grad_input: Any, grad_output: Any) -> None:
        expected[path] = grad_input[0], grad_output[0]

    twin = _Model()
    for path, module in twin.named_children():
        module.register_full_backward_hook(partial(remember, path))
    twin(x.clone().requires_grad_()).backward()

    model, session = _Model(), Session("", Options(keep="all"), sys._getframe(), None, [])
    session.record(lambda x: model(x).backward(), (x.clone().requires_grad_(),), {})
    run = session.run
    if [op.name for op in run.ops].count("_Round") != 2:
        raise AssertionError("A custom autograd.Function is not recorded.")
    calls = {call.module.path: call for call in run.calls}
    for path, (grad_input, grad_output) in expected.items():
        found = run.boundary_grad(calls[path], "in", 0), run.boundary_grad(calls[path], "out", 0)
        for value, tensor in zip(found, (grad_input, grad_output), strict=True):
            if value is None or not torch.allclose(value.tensor, tensor):
                raise AssertionError("A module's gradient differs from that of PyTorch's hook.")


class _Round(torch.autograd.Function):
    """Rounds, with a gradient that autograd could not have derived."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad * 3


_round: Any = _Round.apply  # A name that is bound before the trace goes another way in torch.


class _Layer(nn.Module):
    """Its weights are not drawn at random, so the user's random state stays as it is."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.linspace(-1, 1.5, 9).view(3, 3))

    def forward(self, x: Tensor) -> Tensor:
        hidden = x @ self.weight
        hidden[:, :2].mul_(2)
        return hidden.sin() + x


class _Model(nn.Module):
    """Uses a custom Function, a write through a view and a reentrant checkpoint."""

    def __init__(self) -> None:
        super().__init__()
        self.first, self.second, self.checkpointed = _Layer(), _Layer(), _Layer()

    def forward(self, x: Tensor) -> Tensor:
        hidden = _Round.apply(self.first(x))  # type: ignore[no-untyped-call]
        hidden = _round(hidden + self.second(hidden))
        hidden = checkpoint(self.checkpointed, hidden, use_reentrant=True, preserve_rng_state=False)
        return hidden.square().sum()  # type: ignore[no-any-return]
