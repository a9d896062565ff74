"""The one editor of the user's code. It makes edits while that code runs."""

from __future__ import annotations

import sys
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial, reduce
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from tracelab.capture.forward.recorder import Recorder, running_recorder
from tracelab.capture.forward.stacks import user_frames
from tracelab.capture.patching.undo import Undo
from tracelab.capture.repeat.results import replace_tensors
from tracelab.compat import engine
from tracelab.compat import torch_internals as internals
from tracelab.compat.torch_internals import OwnMode
from tracelab.ops import Kind, OpInfo, describe
from tracelab.records import Args, Kwargs, OpRecord
from tracelab.rerun.attention import FusedCall, with_other_weights
from tracelab.rerun.edits import WEIGHTS, Address, Addresses, Edit, OpSite, expression_at
from tracelab.tensors.nesting import tensors_in

_EDIT = OpInfo("edit", Kind.COMPUTE, qualified="tracelab.edit")
_EDIT_IN_PLACE = _EDIT._replace(written=describe(Tensor.copy_).written)


class NotReachedError(RuntimeError):
    """The code ended without the op that an edit was for."""


class CodeEditor(OwnMode):
    """Makes each of some edits once, in one `call` of the user's code.

    In a recording it hears of each op from the recorder, and each edit is recorded as an op.
    Otherwise it is a function mode, which does not hear of opaque ops, and cannot edit a write.
    """

    def __init__(
        self, addresses: Addresses, edits: Sequence[Edit], copies: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        """Of each pair in `copies`, the ops get the second tensor in the place of the first."""
        self.waiting = list(edits)
        self.made_at: dict[Edit, int] = {}  # In a recording, the index of each edit's op.
        self.is_in_checkpoint = False
        self._addresses, self._thread = addresses, threading.get_ident()
        self._sites = {edit.target.site for edit in edits if isinstance(edit.target, Address)}
        self._qualified = {site.qualified for site in self._sites}
        self._outside: dict[int, list[Edit]] = defaultdict(list)  # By the `id` of their tensor.
        for edit in edits:
            if isinstance(edit.target, Tensor):
                self._outside[id(edit.target)].append(edit)
        self._seen = Counter[OpSite]()
        self._edits_weights = any(edit.is_of_weights for edit in edits)
        self._newest: FusedCall | None = None  # Kept only for an edit of weights.
        # By `id`: a tensor that the code still holds, and the one that ops get in its place.
        self._substitutes = {id(old): (old, new) for old, new in copies}
        self._error: Exception | None = None
        self._recorder: Recorder | None = None
        self._top: FrameType | None = None

    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        undo, recorder = Undo(), running_recorder()

        def edited() -> Any:
            __tracebackhide__ = True
            undo.push(vars(self).update, {"_top": None, "_recorder": None, "_newest": None})
            undo.push(internals.remove_mode, self)
            self._top = sys._getframe()
            for module in self._addresses.conditions.modules.values():
                if OpSite.of_return(module) in self._sites:
                    undo.push(module.register_forward_hook(self._after_call).remove)
            if recorder and recorder.editor is self:
                self._recorder = recorder
            else:
                internals.push_mode(self)
            return self._substituted(function(*args, **kwargs), self._top)

        try:
            return undo.after(edited)
        finally:
            # In `a @ b`, torch takes the TypeError of an edit as a refusal, and hides it.
            if self._error:
                raise self._error from None

    def require_all_made(self) -> None:
        for edit in self.waiting:
            raise NotReachedError(
                f"The edit of {edit.name} was never reached. An earlier edit may have sent the "
                "code down another branch, or the code has changed since the trace."
            )

    def __torch_function__(
        self, func: Any, types: Any, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        info, kwargs, frame = describe(func), kwargs or {}, sys._getframe(1)
        if info.kind is Kind.OPEN:
            with self:
                return internals.call_past_modes(func, types, args, kwargs)
        if info.kind < Kind.IGNORE:
            args, kwargs = self.before_op(args, kwargs, frame)
        result = func(*args, **kwargs)
        if self.waiting and info.qualified in self._qualified and tensors_in(result):
            due = self._due(self._site(info.qualified, frame))
            result = self._edit_weights(due.pop(WEIGHTS, []), result, frame)
            made = tensors_in(result)
            for at, edits in due.items():
                result = self._edit_result(edits, made[at], result, False, frame)
        return result

    def before_op(self, args: Args, kwargs: Kwargs, frame: FrameType) -> tuple[Args, Kwargs]:
        args, kwargs = self._substituted((args, kwargs), frame)
        if self._edits_weights and self.waiting:
            self._newest = FusedCall(args, kwargs, torch.get_rng_state())
        return args, kwargs

    def after_op(self, op: OpRecord, result: Any, written: list[Tensor], frame: FrameType) -> Any:
        if self._recorder and self.waiting and op.qualified in self._qualified and op.outputs:
            due = self._due(self._site(op.qualified, frame))
            values = list(map(self._recorder.value_of, [*tensors_in(result), *written]))
            result = self._edit_weights(due.pop(WEIGHTS, []), result, frame)
            for at, edits in due.items():
                for tensor, value in zip([*tensors_in(result), *written], values, strict=True):
                    if value in op.outputs[at : at + 1]:
                        is_written = any(tensor is each for each in written)
                        result = self._edit_result(edits, tensor, result, is_written, frame)
                        break
        return result

    def _after_call(self, module: nn.Module, args: Args, result: Any) -> Any:
        if threading.get_ident() == self._thread:
            for at, edits in self._due(OpSite.of_return(module)).items():
                tensor = tensors_in(result)[at]
                result = self._edit_result(edits, tensor, result, False, sys._getframe())
        return result

    def _site(self, qualified: str, frame: FrameType) -> OpSite:
        user = next(user_frames(frame, self._top), None)
        running = (id(module) for module in _running_modules(frame, self._top))
        return OpSite(
            qualified,
            user and expression_at(user.f_code, user.f_lasti),
            next(filter(self._addresses.modules.__contains__, running), None),
        )

    def _due(self, site: OpSite) -> dict[int, list[Edit]]:
        """Counts one more op at a site. Gives the edits that are for that op, by their output."""
        due: dict[int, list[Edit]] = defaultdict(list)
        for edit in self.waiting:
            if isinstance(edit.target, Address) and edit.target[:2] == (site, self._seen[site]):
                due[edit.target.output].append(edit)
        self._seen[site] += 1
        return due

    def _edit_result(
        self, edits: list[Edit], tensor: Tensor, result: Any, is_written: bool, frame: FrameType
    ) -> Any:
        # Later code may read a view through its base.
        in_place = edits[0].is_in_place or (is_written and internals.is_view(tensor))
        new = self._make(edits, tensor, frame, in_place)
        if is_written and not in_place:  # After `x.add_(1)` the code goes on with `x` itself.
            self._substitute(tensor, new)
        return replace_tensors(result, lambda each: new if each is tensor else None)

    def _edit_weights(self, edits: list[Edit], result: Any, frame: FrameType) -> Any:
        """All the edits of one op's weights are one step, which also takes the op's operands."""
        __tracebackhide__ = True
        call, made = self._newest, tensors_in(result)
        if not edits or call is None:
            return result
        target = edits[0].target
        assert isinstance(target, Address)

        def change(weights: Tensor) -> Tensor:
            return reduce(lambda tensor, edit: edit.apply(tensor), edits, weights)

        def apply(*_: object) -> list[Tensor]:
            return with_other_weights(target.site.qualified, call, made, change)

        summary = f"{', '.join(edit.summary for edit in edits)}, on the weights"
        operands = [*made, summary, *tensors_in([call.args, call.kwargs])]
        new = dict(zip(map(id, made), self._run(edits, _EDIT, apply, operands, frame), strict=True))
        return replace_tensors(result, lambda old: new.get(id(old)))

    def _substitute(self, old: Tensor, new: Tensor) -> None:
        earlier = [held for held, edited in self._substitutes.values() if edited is old]
        self._substitutes |= {id(each): (each, new) for each in (old, *earlier)}

    def _substituted(self, nested: Any, frame: FrameType) -> Any:
        """An input or a parameter is edited when it is first used."""
        if not (self._outside or self._substitutes):
            return nested
        found = {}
        for tensor in tensors_in(nested):
            if edits := self._outside.pop(id(tensor), None):
                self._substitute(tensor, self._make(edits, tensor, frame))
            if id(tensor) in self._substitutes:
                _, found[id(tensor)] = self._substitutes[id(tensor)]
        return replace_tensors(nested, lambda old: found.get(id(old))) if found else nested

    def _make(
        self, edits: list[Edit], tensor: Tensor, frame: FrameType, in_place: bool = False
    ) -> Tensor:
        __tracebackhide__ = True
        info = _EDIT_IN_PLACE if in_place else _EDIT
        for edit in edits:
            apply = partial(_apply, edit, in_place)
            tensor = self._run([edit], info, apply, [tensor, edit.summary], frame)
        return tensor

    def _run(
        self, edits: list[Edit], info: OpInfo, apply: Any, operands: list[Any], frame: FrameType
    ) -> Any:
        """Call `apply(*operands)`, which makes these edits. In a recording that is one op."""
        __tracebackhide__ = True
        self.is_in_checkpoint |= any(
            engine.is_in_checkpoint(each.f_globals) for each in _frames(frame, self._top)
        )
        self.waiting = [edit for edit in self.waiting if edit not in edits]
        recorder = self._recorder
        try:
            if recorder is None:
                return internals.without_modes(CodeEditor, partial(apply, *operands))
            recorder.editor = None
            new = recorder.record(info, apply, tuple(operands), {}, frame)
            self.made_at |= dict.fromkeys(edits, len(recorder.writer.run.ops) - 1)
            return new
        except Exception as error:
            self._error = self._error or error
            raise
        finally:
            if recorder:
                recorder.editor = self


def _apply(edit: Edit, in_place: bool, tensor: Tensor, summary: str) -> Tensor:
    """`summary` is there only to be shown among the op's arguments."""
    return tensor.copy_(edit.apply(tensor)) if in_place else edit.apply(tensor)


def _frames(frame: FrameType | None, stop: FrameType | None) -> Iterator[FrameType]:
    while frame is not None and frame is not stop:
        yield frame
        frame = frame.f_back


def _running_modules(innermost: FrameType, stop: FrameType | None) -> Iterator[object]:
    """Only the stack also shows a `forward` that was called directly, which a trace counts too."""
    for frame in _frames(innermost, stop):
        code = frame.f_code
        if code is internals.MODULE_CALL_CODE or (code.co_name == "forward" and code.co_argcount):
            yield frame.f_locals.get(code.co_varnames[0])
