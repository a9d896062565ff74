"""Make edits while code runs: one editor inside a recording, and a quicker one without."""

from __future__ import annotations

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any

from torch import Tensor, nn

from tracelab.capture import hub, patches
from tracelab.capture.observers import Args, Kwargs
from tracelab.capture.recorder import OwnMode, Recorder
from tracelab.capture.results import Template
from tracelab.capture.stacks import user_frames
from tracelab.capture.undo import Undo
from tracelab.compat import torch_internals as internals
from tracelab.ops import Kind, OpInfo, describe
from tracelab.records import OpRecord
from tracelab.rerun.edits import Address, Addresses, Edit, Site, expression_at, expression_of
from tracelab.tensors.nesting import tensors_in

_EDIT = OpInfo("edit", Kind.COMPUTE, qualified="tracelab.edit")
Apply = Callable[[Edit, Tensor], Tensor]


class Progress:
    """Which of some edits are due at an op, and which are still to come."""

    def __init__(self, edits: Sequence[Edit]) -> None:
        self.waiting = list(edits)
        self.qualified = {e.target.site.qualified for e in edits if isinstance(e.target, Address)}
        self._outside: dict[int, list[Edit]] = defaultdict(list)
        for edit in edits:
            if isinstance(edit.target, Tensor):
                self._outside[id(edit.target)].append(edit)
        self._seen = Counter[Site]()
        # By `id`: a tensor that the code still holds, and the edited one that ops get for it.
        self._substitutes: dict[int, tuple[Tensor, Tensor]] = {}
        self._error: Exception | None = None

    @contextmanager
    def raising_errors(self) -> Iterator[None]:
        """An edit's error may not get out: in `a @ b`, torch takes a TypeError as a refusal."""
        __tracebackhide__ = True
        try:
            yield
        finally:
            if self._error:
                raise self._error from None

    def due_at(self, site: Site) -> list[tuple[Edit, int]]:
        """Call it once for each op that made a tensor. Each edit comes with its output."""
        nth = self._seen[site]
        self._seen[site] += 1
        targets = ((edit, edit.target) for edit in self.waiting)
        return [
            (e, t.output) for e, t in targets if isinstance(t, Address) and t[:2] == (site, nth)
        ]

    def make(self, edits: Sequence[Edit], tensor: Tensor, apply: Apply) -> Tensor:
        for edit in edits:
            self.waiting.remove(edit)
            try:
                tensor = apply(edit, tensor)
            except Exception as error:
                self._error = self._error or error
                raise
        return tensor

    def substitute(self, old: Tensor, new: Tensor) -> None:
        earlier = [held for held, edited in self._substitutes.values() if edited is old]
        self._substitutes |= {id(each): (each, new) for each in (old, *earlier)}

    def substitute_all(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> None:
        for old, new in pairs:
            self.substitute(old, new)

    def with_substitutes(self, obj: Any, apply: Apply) -> Any:
        """An input or a parameter is edited when it is first used."""
        if not (self._outside or self._substitutes):
            return obj
        for tensor in tensors_in(obj):
            if edits := self._outside.pop(id(tensor), None):
                self.substitute(tensor, self.make(edits, tensor, apply))
            if known := self._substitutes.get(id(tensor)):
                obj = replaced(obj, *known)
        return obj


def replaced(obj: Any, old: Tensor, new: Tensor) -> Any:
    if obj is old:
        return new
    template = Template(obj, lambda item: item is old or None)  # type: ignore[arg-type,return-value]
    return template.build([new] * len(template.values))


class RecordedEditor:
    """Each edit is recorded as an op."""

    def __init__(self, recorder: Recorder, addresses: Addresses, edits: Sequence[Edit]) -> None:
        self.progress = Progress(edits)
        self.made_at: dict[Edit, int] = {}  # The index of its op.
        self.is_in_checkpoint = False
        self._recorder, self._addresses = recorder, addresses

    def before_op(self, args: Args, kwargs: Kwargs, frame: FrameType) -> tuple[Args, Kwargs]:
        return self.progress.with_substitutes((args, kwargs), partial(self.apply, frame))  # type: ignore[no-any-return]

    def after_op(self, op: OpRecord, result: Any, written: list[Tensor], frame: FrameType) -> Any:
        progress, recorder = self.progress, self._recorder
        if op.qualified not in progress.qualified or not op.outputs:
            return result
        running = (scope.module for scope in reversed(recorder.stacks.scopes))
        due = progress.due_at(
            Site(op.qualified, expression_of(op.stack), self._addresses.innermost(running))
        )
        for tensor in [*tensors_in(result), *written] if due else ():
            entry = recorder.tracker.find(tensor)
            edits = [e for e, at in due if entry and op.outputs[at : at + 1] == [entry.value]]
            if not (edits := [edit for edit in edits if edit in progress.waiting]):
                continue
            is_written = any(tensor is each for each in written)
            # Later code may read a view through its base.
            if (is_written and internals.is_view(tensor)) or edits[0].is_in_place:
                tensor = progress.make(edits, tensor, partial(self._apply_in_place, frame))
                continue
            new = progress.make(edits, tensor, partial(self.apply, frame))
            if is_written:  # After `x.add_(1)` the code goes on with `x`, and not with the result.
                progress.substitute(tensor, new)
            result = replaced(result, tensor, new)
        return result

    def after_call(self, module: nn.Module, result: Any, frame: FrameType) -> Any:
        for edit, at in self.progress.due_at(Site.of_return(module)):
            old = tensors_in(result)[at]
            new = self.progress.make([edit], old, partial(self.apply, frame))
            result = replaced(result, old, new)
        return result

    def apply(self, frame: FrameType, edit: Edit, tensor: Tensor) -> Tensor:
        return self._record(_EDIT, lambda given, _: edit.apply(given), frame, edit, tensor)

    def _apply_in_place(self, frame: FrameType, edit: Edit, tensor: Tensor) -> Tensor:
        info = _EDIT._replace(written=describe(Tensor.copy_).written)
        return self._record(
            info, lambda given, _: given.copy_(edit.apply(given)), frame, edit, tensor
        )

    def _record(
        self, info: OpInfo, func: Any, frame: FrameType, edit: Edit, tensor: Tensor
    ) -> Tensor:
        __tracebackhide__ = True
        recorder = self._recorder
        self.is_in_checkpoint |= _is_in_checkpoint(frame)
        recorder.editor = None
        try:
            new: Tensor = recorder.record(info, func, (tensor, edit.summary), {}, frame)
        finally:
            recorder.editor = self
        self.made_at[edit] = len(recorder.writer.run.ops) - 1
        return new


class QuickEditor(OwnMode):
    """Records nothing, and sees only the ops that a mode sees. It runs inside `Start.prepared`."""

    def __init__(self, addresses: Addresses, edits: Sequence[Edit]) -> None:
        self.progress = Progress(edits)
        self._addresses = addresses
        self._running: list[nn.Module] = []
        self._stop: FrameType | None = None

    def call(self, function: Callable[..., Any], args: Args, kwargs: Kwargs, undo: Undo) -> Any:
        __tracebackhide__ = True
        undo.push(patches.release, self)
        patches.hold(self, *hub.MODULE_CALL.to(self._call_module, patches.Level.RERUN))
        undo.push(setattr, self, "_stop", None)
        undo.push(internals.remove_mode, self)
        self._stop = sys._getframe()
        internals.push_mode(self)
        with self.progress.raising_errors():
            return self.progress.with_substitutes(function(*args, **kwargs), self._apply)

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        info, kwargs, progress = describe(func), kwargs or {}, self.progress
        if info.kind is Kind.OPEN:
            with self:
                return internals.call_past_modes(func, types, args, kwargs)
        if info.kind < Kind.IGNORE:
            args, kwargs = progress.with_substitutes((args, kwargs), self._apply)
        result = func(*args, **kwargs)
        if (
            progress.waiting
            and info.qualified in progress.qualified
            and (made := tensors_in(result))
        ):
            frame = next(user_frames(sys._getframe(1), self._stop), None)
            expression = frame and expression_at(frame.f_code, frame.f_lasti)
            module = self._addresses.innermost(reversed(self._running))
            for edit, at in progress.due_at(Site(info.qualified, expression, module)):
                old, made[at] = made[at], progress.make([edit], made[at], self._apply)
                result = replaced(result, old, made[at])
        return result

    def _apply(self, edit: Edit, tensor: Tensor) -> Tensor:
        with internals.no_torch_function():
            return edit.apply(tensor)

    def _call_module(self, original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        self._running.append(module)
        try:
            return original(module, *args, **kwargs)
        finally:
            self._running.pop()


def _is_in_checkpoint(frame: FrameType | None) -> bool:
    while frame and not internals.is_in_checkpoint(frame.f_globals):
        frame = frame.f_back
    return frame is not None
