"""Runs entries of the tape again, inside a recording."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor, nn

from tracelab.capture.forward.calls import OpenCall
from tracelab.capture.forward.recorder import Recorder
from tracelab.capture.repeat.conditions import GRAD, Modes, exactly
from tracelab.compat.torch_internals import no_torch_function
from tracelab.ops import Kind, Tag, describe
from tracelab.ops.catalogue import entry_of
from tracelab.records import Args, Kwargs, Stack
from tracelab.rerun.interpreter import Interpreter
from tracelab.source.ranges import listing_of
from tracelab.tensors.nesting import result_tensors, tensors_in
from tracelab.watcher.entries import (
    CodeEntry,
    CodePosition,
    CompiledResult,
    ExternalTensor,
    FunctionResult,
    ModuleCall,
    NestedArgument,
    TapeEntry,
    TensorPlace,
)


class _ReachedBackward(BaseException):
    """Ends a call that holds a whole step. No handler of the user's may catch it."""


def _stop_at_backward(recorder: Any, info: Any, func: Any, args: Args, kwargs: Kwargs) -> None:
    raise _ReachedBackward(tensors_in(args[0]))


class Playback(Interpreter[TapeEntry, Any]):
    """Plays entries once, and tells the recorder of the module calls around them.

    With `opens_calls` a model's call is played as its ops. Otherwise the model itself is called.
    """

    value_type = TensorPlace | NestedArgument

    def __init__(self, recorder: Recorder, opens_calls: bool) -> None:
        self._recorder, self._opens_calls = recorder, opens_calls
        self._results: dict[int, list[Tensor]] = {}  # By serial.
        self._stand_ins: dict[object, Tensor] = {}
        self._open: list[tuple[ModuleCall, OpenCall | None]] = []
        recorder.handlers[Kind.BACKWARD] = _stop_at_backward

    def play(self, entries: list[TapeEntry], ends: Sequence[TensorPlace]) -> Any:
        """Returns the tensors at `ends`."""
        self._frame = sys._getframe()
        try:
            self.run_ops(entries)
            self._go_into(None)
            found = [tensor for end in ends for tensor in self._candidates(end)]
        except _ReachedBackward as reached:
            found = reached.args[0]
        finally:
            del self._frame, self._recorder, self._results, self._stand_ins
        return found[0] if len(found) == 1 else found

    def run_op(self, op: TapeEntry) -> None:
        self._go_into(op.inside)
        if self._opens_calls and isinstance(op, CodeEntry) and op.returned is not None:
            return self.store(op, self.fetch_all(op.returned))
        with no_torch_function():
            for part in op.random or ():
                part.restore()
        scope = self._recorder.stacks.scopes[-1]
        around, scope.stack = scope.stack, _stack_at(op.position, scope.stack)
        try:
            super().run_op(op)
        finally:
            scope.stack = around

    def modes_of(self, op: TapeEntry) -> Modes:
        return exactly({GRAD: op.grad_enabled, **(op.autocast or {})})

    def fetch(self, value: TensorPlace | NestedArgument) -> Any:
        if isinstance(value, NestedArgument):
            return value.build(self.fetch_all(value.places))
        tensor = self._candidates(value)[0]
        if isinstance(value, FunctionResult) and value not in self._stand_ins:
            self._stand_ins[value] = tensor.detach().requires_grad_()
        return self._stand_ins[value] if isinstance(value, FunctionResult) else tensor

    def store(self, op: TapeEntry, result: Any) -> None:
        results = self._results[op.serial] = result_tensors(result)
        if not op.is_code and Tag.UNINITIALISED in entry_of(describe(op.func).qualified).spec.tags:
            # A kernel that no mode sees may have filled it. Garbage must not pass for its NaN.
            with no_torch_function():
                results[0].data.zero_()

    def _go_into(self, wanted: ModuleCall | None) -> None:
        """End the calls that are over, and begin those around the next entry."""
        chain: list[ModuleCall] = []
        while wanted:
            chain.insert(0, wanted)
            wanted = wanted.parent
        calls = self._recorder.calls
        while [each for each, _ in self._open] != chain[: len(self._open)]:
            ended, call = self._open.pop()
            results = [self._results[s][n or 0] for s, n in ended.results if s in self._results]
            if call:
                calls.end(call, results[0] if len(results) == 1 else tuple(results))
        for each in chain[len(self._open) :]:
            stack = _stack_at(each.position, self._recorder.stacks.scopes[-1].stack)
            args, kwargs = self.fetch_all((each.args, each.kwargs))
            self._open.append((each, calls.begin(each.module, self._frame, stack, args, kwargs)))

    def _candidates(self, place: TensorPlace) -> list[Tensor]:
        if isinstance(place, ExternalTensor):
            return [self._external_tensor(place)]
        assert place.entry is not None
        results = self._results[place.entry.serial]
        if not isinstance(place, CompiledResult):
            return results if place.number is None else [results[place.number]]
        with no_torch_function():
            wanted = place.likeness
            alike = [t for t in results if (t.shape, t.dtype) == (wanted.shape, wanted.dtype)]
            nearest = min(alike, key=partial(_distance, wanted), default=None)
            return [wanted.detach().requires_grad_() if nearest is None else nearest]

    def _external_tensor(self, external: ExternalTensor) -> Tensor:
        """A tensor that the step wrote to is played on a copy, which goes by the same name."""
        tensor = external.tensor
        assert tensor is not None
        if external.copy is not None and external not in self._stand_ins:
            with no_torch_function():
                copy = external.copy.clone().requires_grad_(tensor.requires_grad)
                if isinstance(tensor, nn.Parameter):
                    copy = nn.Parameter(copy, copy.requires_grad)
            self._stand_ins[external], owners = copy, self._recorder.modules.owners
            if id(tensor) in owners:
                owners[id(copy)] = owners[id(tensor)]._replace(tensor=copy)
        return self._stand_ins.get(external, tensor)


def _stack_at(position: CodePosition | None, around: Stack) -> Stack:
    """An op in one of torch's own layers has the position of the layer's call."""
    if position is None:
        return around
    code, namespace, offset = position
    if around and getattr(around[0], "code", None) is code and around[1] == offset:
        return around
    return listing_of(code, namespace), offset, around


def _distance(first: Tensor, second: Tensor) -> float:
    return float((first.nan_to_num(0, 0, 0) - second.detach().nan_to_num(0, 0, 0)).abs().sum())
