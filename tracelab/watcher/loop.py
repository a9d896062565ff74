"""Hears what a training loop does: calls of the models, backward passes and updates.

One `Loop` serves all the watches of a thread. It fills the tape at every step, starts and ends the
sampler between steps, and has a step traced if that goes wrong.
"""

from __future__ import annotations

import math
import sys
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType, TracebackType
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled, nn
from torch.optim import Optimizer

from tracelab.capture.forward.modules import is_training
from tracelab.capture.forward.recorder import is_traced_by_user
from tracelab.capture.integrations.wrappers import innermost
from tracelab.compat import compiler, engine
from tracelab.compat import torch_internals as internals
from tracelab.compat.compiler import is_torch_tracing
from tracelab.errors import fault_note
from tracelab.facts.counter import ModelCall
from tracelab.records import Args, Kwargs
from tracelab.tensors.stats import are_finite
from tracelab.watcher.entries import TensorPlace, calls_behind, results_of
from tracelab.watcher.failure import FailedStep
from tracelab.watcher.follower import Follower
from tracelab.watcher.sampler import Sampler
from tracelab.watcher.tape import Raised, Tape

T = TypeVar("T")
_MOST_SKIPS = 20  # A GradScaler halves its scale at each skip, so so many in a row are a fault.
_REMEMBERED_STEPS = 8


class Loop:
    """`hooks.py` calls its methods. They hand the user's code just what torch gives it.

    Bookkeeping runs in `with self:`. A fault there ends the watching with a note.
    """

    def __init__(self, stop: FrameType | None) -> None:
        """`stop` is the frame above the loop."""
        self.followers: list[Follower] = []
        self.tape = Tape(self.give_up)
        self.sampler: Sampler | None = None
        self.is_broken = False
        self.depth = 0  # Above 0 in a call of a model, in a backward pass, and in the loop's work.
        self.is_in_pass = False
        self.is_in_scaler = False
        self.closure_passes: int | None = None  # Those of the optimizer's step that is running.
        self.unscaled: tuple[Tensor, Tensor] | None = None  # A scaled loss, and the loss itself.
        self._skipped_updates = 0  # In a row, by a GradScaler.
        self._stop = stop
        self._step_starts: deque[int] = deque(maxlen=_REMEMBERED_STEPS)
        self._ended_since_clear: set[Follower] = set()
        self._losses: list[TensorPlace] = []  # Of the newest pass.
        self._unused_calls: set[int] = set()  # No pass has run through these, by serial.
        self._bad_losses = 0  # In a row, under a GradScaler.
        self._calls_models = False  # Else the loop uses their parameters itself.
        self._is_late = False  # The next sampler misses the start of its step.
        self._needs_new_sampler = self._is_checked = False

    def add(self, follower: Follower) -> None:
        self.followers.append(follower)
        with self:
            self._needs_new_sampler = True
            self.settle()

    def is_watched(self, module: nn.Module) -> bool:
        key = id(module)
        return any(key in follower.weights.paths for follower in self.followers)

    @property
    def is_listening(self) -> bool:
        """False while a trace of the user's own runs, or one of torch's."""
        return not (self.is_broken or is_traced_by_user() or is_torch_tracing())

    def call_module(self, original: Any, module: nn.Module, args: Args, kwargs: Kwargs) -> Any:
        """An outermost call of a watched module, or of its compiled form."""
        __tracebackhide__ = True
        inner = innermost(module) if compiler.uncompiled(module) is not None else module
        call, sampler, result, raised = None, self.sampler, None, None
        with self:
            if is_grad_enabled():
                call = self.begin_call(inner, is_training(inner))
            elif sampler and not sampler.has_training_call:
                # It may be validation. The sample starts anew with the next call that trains.
                self._end_sampler(is_offered=False)
                self._is_late = True
            if self.sampler and inner is not module:
                self.sampler.note_compiled_module(module, inner)
            if call and not internals.in_transform():
                self.tape.begin_model(inner, args, kwargs, call)
            # Validation and rollouts are not worth the tape's time.
            self._set_taping(call is not None)
        self.depth += 1
        try:
            if self.tape.is_on:
                result = self.tape.call_module(original, module, args, kwargs)
            else:
                result = original(module, *args, **kwargs)
            return result
        except Exception as error:
            raised = error
            raise
        finally:
            self.depth -= 1
            with self:
                if call:
                    self.tape.end_model(result, raised)
                elif raised:
                    entry = self.tape.code_entry(inner, args, kwargs, None)
                    self.tape.raised = Raised(entry, (id(raised), type(raised)))
            del raised  # It refers back to this frame.
            self.end_call(is_taping=True)

    def begin_call(self, callee: Any, is_in_training: bool) -> ModelCall:
        """A call with gradients is about to run. A new step may begin with it."""
        offsets, frame = [], sys._getframe(1)
        while frame is not None:
            if "__tracebackhide__" not in frame.f_code.co_varnames:
                offsets.append((id(frame.f_code), frame.f_lasti))
            frame = frame.f_back  # type: ignore[assignment]
        call = ModelCall((id(callee), is_in_training, *offsets), self.tape.places.serial + 1)
        owners = [each for each in self.followers if id(callee) in each.weights.paths]
        owners = owners or self.followers  # A compiled function may call any of the models.
        self._check_skipped_loss()
        if not self.closure_passes:
            for follower in owners:
                follower.before_call(call, self._has_bad_unused_loss)
                if follower.has_ended and not follower.counter.step.updates:
                    self._check_skipped_loss(follower)
            self._needs_new_sampler |= bool(self.sampler and self.sampler.is_wasted)
            self.settle()
        for follower in owners:
            follower.counter.add_call(call)
        if self.sampler:
            self.sampler.note_training_call()
        self._calls_models = True
        self._unused_calls.add(call.serial)
        return call

    def end_call(self, is_taping: bool) -> None:
        with self:
            if any(follower.has_ended for follower in self.followers):
                self.settle()
            elif is_taping:
                self._set_taping(True)

    def backward(
        self, run: Callable[[], Any], roots: list[Tensor], factor: Any, is_kept: bool
    ) -> Any:
        """`factor` is the gradient that the pass starts from. `is_kept`: the graph is retained."""
        __tracebackhide__ = True
        unscaled, self.unscaled = self.unscaled, None
        is_scaled = bool(unscaled and roots and roots[0] is unscaled[0])
        losses = [unscaled[1]] if unscaled and is_scaled else roots
        with self, internals.no_torch_function():
            self._before_pass(losses)
        self.tape.switch(False)
        self.depth, self.is_in_pass = self.depth + 1, True
        try:
            result = run()
        finally:
            self.depth, self.is_in_pass = self.depth - 1, False
        with self:
            with internals.no_torch_function():
                self._after_pass(losses, factor, is_scaled)
            # What follows a closure's pass is the optimizer's own work.
            is_over = self.closure_passes is not None and self._calls_models
            self.end_call(not is_over or is_kept or bool(self._unused_calls))
        return result

    def after_grad(self, losses: list[Tensor], inputs: Args, gradients: list[Tensor]) -> None:
        """`autograd.grad` has returned. With a graph, its results are only a part of a loss."""
        with self, internals.no_torch_function():
            if len(losses) != 1 or any(gradient.requires_grad for gradient in gradients):
                return
            for follower in self.followers:
                if any(id(each) in follower.weights.weights for each in inputs):
                    follower.after_grad(_number(losses[0]))
                    if not follower.has_failed and not are_finite([*losses, *gradients]):
                        self._fail(
                            follower, [*filter(None, map(self.tape.place_of, losses))], losses
                        )

    def before_update(self, optimizer: Optimizer, has_closure: bool) -> None:
        with self:
            self._check_skipped_loss()
            for follower in self.followers:
                follower.before_update(optimizer)
            # A closure calls the model inside the update, which is too late to start a sampler.
            self._needs_new_sampler |= bool(has_closure and self.sampler and self.sampler.is_wasted)
            if has_closure or any(follower.has_ended for follower in self.followers):
                self.settle()
            if not (has_closure or self._is_checked or self.is_in_scaler or self.is_in_pass):
                # No pass was heard, so the gradients come from `autograd.grad`.
                self._check([], self.newest_places(), [])
            self._set_taping(has_closure and not self._calls_models)
        self.closure_passes = 0

    def scaler_step(self, run: Callable[[], T], optimizer: Optimizer) -> T:
        """An update that a GradScaler skips still counts. No sampler begins or ends inside."""
        __tracebackhide__ = True
        with self:
            for follower in self.followers:
                follower.before_update(optimizer)
        self.end_call(is_taping=False)
        self.is_in_scaler, self._skipped_updates = True, self._skipped_updates + 1
        try:
            result = run()
            if self._skipped_updates:
                self.before_update(optimizer, has_closure=False)
                self.after_update(optimizer, is_skipped=True)
        finally:
            self.is_in_scaler = False
        with self:
            self.settle()
        return result

    def after_update(self, optimizer: Optimizer, is_skipped: bool = False) -> None:
        self._skipped_updates = self._skipped_updates if is_skipped else 0
        self.closure_passes, self._is_checked = None, False
        with self:
            self._check_skipped_loss()  # A closure may have given up.
            self.tape.places.forget_weights()
            for follower in self.followers:
                self._needs_new_sampler |= not follower.after_update(optimizer)
            self.settle()

    def settle(self) -> None:
        """End the steps that are over, and start a sampler if one is due.

        Inside a call or a pass that has to wait, and the loop comes back here afterwards.
        """
        if self.depth or self.is_in_scaler or not self.is_listening:
            return
        ended = [follower for follower in self.followers if follower.has_ended]
        if self._needs_new_sampler and not ended:
            self._end_sampler(is_offered=False)
        elif ended:
            self._end_sampler()
            for follower in ended:
                self._end_step(follower)
        self._needs_new_sampler = False
        if not self.sampler and any(follower.is_sampling for follower in self.followers):
            self._start_sampler()
        self._set_taping(True)

    def finish(self, follower: Follower, error: BaseException | None) -> None:
        """The `with` block of one watch ends."""
        if self.is_broken:
            return
        with self:
            self._set_taping(False)
            self.depth, self.is_in_pass, self.is_in_scaler = 0, False, False
            follower.look_for_update_by_hand()
            step = follower.counter.step
            is_error = isinstance(error, Exception)
            sampler = self.sampler
            # Ctrl-C may have struck in the middle of a record.
            is_whole = not isinstance(error, KeyboardInterrupt)
            self._end_sampler(is_whole, error if is_error else None)
            self._check_skipped_loss(None if step.updates else follower)
            if error is not None and is_error:
                self._report_error(follower, error, sampler)
            if follower.is_worth_a_step:
                self._end_step(follower)
            follower.end_loop()

    def abandon(self) -> None:
        """Leave torch as it was. It is harmless to call this again."""
        self.tape.switch(False)
        if self.sampler:
            self.sampler.session.undo.run()
        self.sampler = None
        self.tape.clear()
        self._losses = []

    def newest_places(self) -> list[TensorPlace]:
        entry = self.tape.running or self.tape.newest
        return [results_of(entry)] if entry else []

    def _before_pass(self, losses: list[Tensor]) -> None:
        for follower in self.followers:
            follower.look_for_update_by_hand()
        self._set_taping(False)
        if any(follower.has_ended for follower in self.followers):
            self.settle()
        places = [] if self.tape.running else list(filter(None, map(self.tape.place_of, losses)))
        self._losses = places or self.newest_places()
        calls = calls_behind(self._losses, self.tape.places.writes)
        self._unused_calls.difference_update(call.serial for call in calls)
        for follower in self.followers:
            follower.before_pass(calls, bool(self.closure_passes))
            self.tape.devices |= follower.weights.devices
        if self.sampler:
            self.sampler.note_training_call()

    def _after_pass(self, losses: list[Tensor], factor: Any, is_scaled: bool) -> None:
        loss = _number(losses[0]) if len(losses) == 1 else None
        if loss is not None and factor is not None:
            loss = None if (weight := _number(factor)) is None else loss * weight
        for follower in self.followers:
            follower.after_pass(loss)
        if self.closure_passes is not None:
            self.closure_passes += 1
        detached = [] if loss is not None and math.isfinite(loss) else [e.detach() for e in losses]
        if is_scaled:
            self._bad_losses = 0 if are_finite(detached) else self._bad_losses + 1
        if (
            not is_scaled
            or self._bad_losses > _MOST_SKIPS
            or self._skipped_updates > 2 * _MOST_SKIPS
        ):
            self._check(detached, self._losses, losses)
        self._is_checked = True
        self.tape.end_pass()

    def _check(self, doubtful: list[Tensor], ends: list[TensorPlace], losses: list[Tensor]) -> None:
        """A failing step is traced now, before the optimizer spoils the weights."""
        for follower in self.followers:
            if not follower.has_failed and not are_finite(
                [*doubtful, *follower.weights.gradients()]
            ):
                self._fail(follower, ends, losses)

    def _check_skipped_loss(self, leaving: Follower | None = None) -> None:
        """The loop goes on without a backward pass through a loss that is not finite.

        That shows where it has looked at the loss, or where `leaving` has come to its step's end.
        """
        tape, suspects = self.tape, []
        if tape.has_read and tape.examined and self._unused_calls:
            suspects = [(place, loss, self.followers) for place, loss in reversed(tape.examined)]
            tape.has_read = False
            tape.examined.clear()
        if leaving and tape.newest and tape.unused_result is not None:
            leaving.note_unused_loss(_number(tape.unused_result))
            suspects.append((results_of(tape.newest), tape.unused_result, [leaving]))
        for place, loss, followers in (each for each in suspects if _is_bad(each[1])):
            calls = calls_behind([place], tape.places.writes)
            if loss is tape.unused_result or any(c.serial in self._unused_calls for c in calls):
                for follower in (each for each in followers if not each.has_failed):
                    follower.note_unused_loss(_number(loss))
                    self._fail(follower, [place], [loss])

    def _has_bad_unused_loss(self) -> bool:
        return not math.isfinite(_number(self.tape.unused_result) or 0)

    def _report_error(
        self, follower: Follower, error: BaseException, sampler: Sampler | None
    ) -> None:
        raised, number = self.tape.raised, follower.counter.number
        if follower.has_failed:
            follower.log.failed(number, None, error)
        elif raised and raised.is_behind(error):
            self._fail(follower, [results_of(raised.entry)], [], error)
        elif self.tape.newest:
            is_after_pass = self.tape.unused_result is None
            self._fail(follower, self._losses if is_after_pass else self.newest_places(), [], error)
        else:
            failed = FailedStep("", {}, [], {}, [], error)
            failed.session = sampler.session if sampler and sampler.session.run.ops else None
            follower.log.failed(number, failed, error)

    def _fail(
        self,
        follower: Follower,
        ends: list[TensorPlace],
        losses: list[Any],
        error: BaseException | None = None,
    ) -> None:
        number, models = follower.counter.number, follower.weights.models
        follower.failed_at = number
        writes = self.tape.places.writes
        failed = self.aside(
            partial(FailedStep, f"step {number}", models, ends, writes, losses, error)
        )
        with internals.no_torch_function():
            follower.log.failed(number, failed, error)

    def aside(self, work: Callable[[], T]) -> T:
        """Do some work of which the loop hears nothing."""
        __tracebackhide__ = True
        was_taping, was_in_pass = self.tape.is_on, self.is_in_pass
        self.depth, self.is_in_pass = self.depth + 1, True
        try:
            self.tape.switch(False)
            return work()
        finally:
            self.depth, self.is_in_pass = self.depth - 1, was_in_pass
            self.tape.switch(was_taping and not self.is_broken)

    def _end_step(self, follower: Follower) -> None:
        if follower.counter.step.updates or follower.has_failed:
            follower.survivors.add(self.tape, follower.counter.number)
            # Another watch may still need the tape, as a generator's does after its critic's step.
            ended = self._ended_since_clear
            if follower in ended or len(ended) + 1 >= len(self.followers):
                ended.clear()
                self._losses = []
                self.tape.clear()
                self._step_starts.append(engine.next_node_number())
            else:
                ended.add(follower)
        self._unused_calls.clear()
        self.tape.end_pass()
        with internals.no_torch_function():
            follower.end_step()

    def _start_sampler(self) -> None:
        models: dict[str, nn.Module] = {}
        for follower in sorted(self.followers, key=lambda each: not each.is_sampling):
            for name, model in follower.weights.models.items():
                models[f"{name}#{len(models) + 1}" if name in models else name] = model
            self.tape.devices |= follower.weights.devices
        self.sampler = Sampler(models, self._stop, self._is_late)
        self._is_late = False
        self.sampler.session.start()

    def _end_sampler(self, is_offered: bool = True, error: BaseException | None = None) -> None:
        if (sampler := self.sampler) is None:
            return
        self._is_late = sampler.is_wasted
        is_offered = is_offered and not sampler.is_wasted
        self.tape.switch(False)
        recording = sampler.end(self._step_starts, error)
        self.sampler = None
        for follower in self.followers if is_offered else ():
            follower.offer(recording)

    def _set_taping(self, is_on: bool) -> None:
        self.tape.switch(is_on and not self.depth and not self.is_broken)

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if isinstance(error, Exception):
            self.give_up(error)
        return isinstance(error, Exception)

    def give_up(self, error: Exception) -> None:
        """tracelab's own work has failed."""
        if self.is_broken:
            return
        self.is_broken = True
        self.abandon()
        note = fault_note(error, "The watch stopped here, and the training went on.")
        for follower in self.followers:
            with suppress(Exception):  # The fault may lie in the display.
                follower.log.noted(follower.counter.number, note)


@internals.unobserved
def _is_bad(result: Tensor) -> bool:
    """Masked scores are meant to hold -inf, so only a loss counts as bad for an inf."""
    return not are_finite([result]) and (result.numel() == 1 or bool(result.isnan().any()))


@internals.unobserved
def _number(tensor: Any) -> float | None:
    is_scalar = isinstance(tensor, Tensor) and not tensor.is_nested and tensor.numel() == 1
    if not is_scalar or tensor.is_complex() or tensor.is_meta:
        return None
    return float(internals.stored_elements(tensor.detach()))
