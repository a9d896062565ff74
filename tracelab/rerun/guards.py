"""The checks inside a replay. Each stops it where eager code might have gone another way."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor

from tracelab.capture.repeat.guard_log import AUTOGRAD_STATE, without_graph
from tracelab.compat.torch_internals import version_of
from tracelab.errors import ReplayError
from tracelab.ops import describe
from tracelab.records import Stack, one_line, source_of
from tracelab.tensors.layouts import layout_of
from tracelab.tensors.nesting import tensors_in

SYMBOLIC = (
    "Trace with symbolic=True (%trace --symbolic) to follow it, or trace again with this input."
)
AGAIN = "Trace again with this input."


def where(stack: Stack) -> str:
    source = source_of(stack)
    if source is None:
        return "code whose source is unknown"
    return f"{source}, `{one_line(source._document.lines.get(source.line, source.text), 100)}`"


def refuse(where: str, reason: str, fix: str) -> NoReturn:
    raise ReplayError(f"The recorded ops depend on {where}: {reason}. {fix}".rstrip())


def expect(found: Any, recorded: Any, what: str, where: str, fix: str) -> None:
    if found != recorded and repr(found) != repr(recorded):  # NaN is not equal to itself.
        refuse(where, f"{what} was {recorded!r:.80}, and now is {found!r:.80}", fix)


def read_labels(func: Any, stack: Stack) -> tuple[str, str, str]:
    """The last three arguments of `expect_read`."""
    name = describe(func).name
    fix = SYMBOLIC if name in ("size", "shape", "numel", "nelement") else AGAIN
    if name == "len":
        fix = "Write x.size(0), and trace with symbolic=True (%trace --symbolic)."
    return name, where(stack), fix


def expect_read(found: Any, recorded: Any, name: str, where: str, fix: str) -> None:
    found = without_graph(found) if name in AUTOGRAD_STATE else found
    expect(found, recorded, f"the {name} that it read", where, fix)


def unpack(result: Any, count: int, where: str) -> list[Tensor]:
    tensors = tensors_in(result)
    expect(len(tensors), count, "the number of results", where, AGAIN)
    return tensors


def expect_untouched(
    result: Tensor, given: Tensor, written_later: bool, strides_matter: bool, where: str
) -> None:
    """The op returned its input, so the trace cannot tell which of the two later code used."""
    if result is given:
        return
    alike = (result.shape, result.dtype, result.device) == (given.shape, given.dtype, given.device)
    alike = alike and result.layout == given.layout
    if written_later or not alike or (strides_matter and layout_of(result) != layout_of(given)):
        refuse(where, "it returned its input as it was, and now makes a new tensor", AGAIN)


def expect_no_gradient(where: str) -> None:
    """A hook on a tensor from outside would outlive the replay, so a replay puts none there."""
    if torch.is_grad_enabled():
        reason = (
            "it puts a hook on an input or a parameter, which the program of to_fx cannot repeat"
        )
        refuse(where, reason, "Replay under torch.no_grad(), or register the hook outside.")


def watch_hook(tensor: Tensor, hook: Callable[[Tensor], Any], where: str) -> None:
    """Repeat a hook that only looks. One that acts may close over tensors of the traced run."""
    if tensor.requires_grad:
        tensor.register_hook(partial(_run_hook, hook, where))  # type: ignore[no-untyped-call]


def _run_hook(hook: Callable[[Tensor], Any], where: str, grad: Tensor | None) -> None:
    if grad is not None:
        version, result = version_of(grad), hook(grad)
        if (result is not None and result is not grad) or version_of(grad) != version:
            reason = "its hook changes a gradient, which the program of to_fx cannot repeat"
            refuse(where, reason, "Run the code itself to get gradients.")


def retain_grad(tensor: Tensor) -> None:
    if tensor.requires_grad:
        tensor.retain_grad()


def forbid_backward(tensor: Tensor, module: str, where: str) -> None:
    def hook(_: Tensor) -> None:
        reason = f"{module} has a backward hook, which the program of to_fx does not run"
        refuse(where, reason, "Run the code itself to get gradients.")

    if tensor.grad_fn is not None:
        tensor.register_hook(hook)  # type: ignore[no-untyped-call]


def expect_same(first: Tensor, second: Tensor, names: str) -> None:
    if first is not second:
        reason = f"{names} were one tensor, so the trace cannot tell them apart"
        refuse("its call", reason, "Trace again with separate tensors.")
