"""Follows a step from op to op, and from phase to phase. It holds no tensor."""

from __future__ import annotations

import sys
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import CodeType, FrameType
from typing import Any, NamedTuple
from weakref import WeakSet

from torch import Tensor

from tracelab.capture.forward.stacks import is_hidden
from tracelab.capture.interception import KEEP_FAST_PATHS
from tracelab.capture.patching import compiled, hub, patches
from tracelab.capture.patching.undo import Undo
from tracelab.compat import torch_internals as internals
from tracelab.compat.engine import next_node_number
from tracelab.ops import Kind, describe
from tracelab.records import Args, Code, Kwargs, Site, SourceRange
from tracelab.records.profile import CallCounts, Phase
from tracelab.source.ranges import listing_of
from tracelab.source.texts import is_installed


class Moment(NamedTuple):
    """The start of an op, or of a stretch between ops, which has no name."""

    phase: Phase | None  # None is the step's own code.
    name: str
    site: Site | None
    first_node: int  # The number of the next autograd node.

    @property
    def source(self) -> SourceRange | None:
        return self.site and self.site.code.locate(self.site.offset)


class StepFollower(internals.OwnMode):
    """Lists the moments of this thread while it is `following`. A subclass measures at each.

    The ops of a loader or an optimizer are no moments, and a compiled call is one op.
    """

    def __init__(self, sees_ops: bool) -> None:
        super().__init__()
        self.moments: list[Moment] = []
        self.loaders = WeakSet[Any]()  # A `for` loop holds its loader with no variable.
        self.namespaces: dict[int, dict[str, Any]] = {}  # The globals of the user's code that ran.
        self.calls: list[CallCounts] = []  # The last counts all ops, also those in a phase.
        self._sees_ops = sees_ops
        self._open: list[Moment] = []  # The phases that are running, innermost last.
        self._is_in_op = False
        self._thread = threading.get_ident()
        self._codes: dict[CodeType, Code | None] = {}
        self._aside = Undo()

    def reach(self, moment: Moment, frame: FrameType | None, args: Args = ()) -> None:
        self.moments.append(moment)

    def before_backward(self, roots: list[Any], undo: Undo) -> None:
        """`roots` are the nodes at which the pass starts. `undo` runs when it has ended."""

    @contextmanager
    def following(self) -> Iterator[None]:
        updating = hub.ZERO_GRAD, hub.CLIP, hub.SCHEDULE, hub.UNSCALE, hub.RESCALE
        held = [
            *hub.FETCH.to(self._fetch),
            *(
                each
                for signal in updating
                for each in signal.to(partial(self._run_phase, "update"))
            ),
            *hub.ENGINE.to(self._run_backward),
            *hub.BEFORE_UPDATE.to(self._before_update),
            *hub.AFTER_UPDATE.to(self._after_update),
            *([*KEEP_FAST_PATHS, *hub.FUNCTION_APPLY.to(self._apply)] * self._sees_ops),
        ]
        with Undo() as undo:
            undo.push(patches.release, self)
            undo.push(compiled.forget, self)
            undo.push(internals.remove_mode, self)
            undo.push(self._aside.run)
            patches.hold(self, *held)
            compiled.listen(self)
            if self._sees_ops:
                internals.push_mode_below(self)
            yield

    def pause(self) -> None:
        """Begin a stretch of whatever was running before."""
        phase, name, site, _ = self._open[-1] if self._open else (None, "", None, 0)
        self.reach(Moment(phase, name, site, next_node_number()), None)

    def maker_of(self, node: int) -> int | None:
        """The op that made an autograd node, or else the next one. None for an older node."""
        at = bisect_right(self.moments, node, key=lambda moment: moment.first_node) - 1
        later = range(at, min(at + 3, len(self.moments)) if at >= 0 else 0)
        return next((each for each in later if self.moments[each].site), None)

    def site_at(self, frame: FrameType | None) -> Site | None:
        while frame:
            if (code := self._codes.get(frame.f_code, self)) is self:
                code = None if is_hidden(frame) else listing_of(frame.f_code, frame.f_globals)
                self._codes[frame.f_code] = code
                if code and not is_installed(frame.f_code.co_filename):
                    self.namespaces[id(frame.f_globals)] = frame.f_globals
            if code:
                return Site(code, frame.f_lasti)  # type: ignore[arg-type]
            frame = frame.f_back
        return None

    def __torch_function__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        __tracebackhide__ = True
        if self.calls:
            self.calls[-1][self.site_at(sys._getframe(1)), describe(func).name] += 1
        if not self._is_in_op and not (self._open and self._open[-1].phase):
            info = describe(func)
            if info.kind < Kind.IGNORE:
                return self._run_op(info.name, func, args, kwargs or {}, sys._getframe(1))
            if info.kind is Kind.OPEN:
                with self:
                    return internals.call_past_modes(func, types, args, kwargs or {})
        return func(*args, **kwargs) if kwargs else func(*args)

    def _run_op(self, name: str, func: Any, args: Args, kwargs: Kwargs, frame: FrameType) -> Any:
        __tracebackhide__ = True
        self.reach(Moment(None, name, self.site_at(frame), next_node_number()), frame, args)
        self._is_in_op = True
        try:
            return func(*args, **kwargs)
        finally:
            self._is_in_op = False
            self.end_op()

    def end_op(self) -> None:
        self.pause()

    def _apply(self, proceed: Any, function: type, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._is_in_op or not self._may_begin():
            return proceed(function, *args, **kwargs)
        return self._run_op(
            function.__name__, partial(proceed, function), args, kwargs, hub.caller()
        )

    def begin_compiled(self, function: Callable[..., Any], args: Args, kwargs: Kwargs) -> None:
        if self._sees_ops and self._may_begin() and not self._is_in_op:
            frame = sys._getframe(1)  # Its own frame in a variable would be a cycle.
            self.reach(
                Moment(None, "compiled", self.site_at(frame), next_node_number()), frame, args
            )
            self._aside.push(self.end_op)
        if self in internals.modes():
            self._aside.push(internals.push_mode_below, self)
            internals.remove_mode(self)
        self._aside.push(patches.lift(self))

    def end_compiled(self) -> None:
        self._aside.run()

    def _may_begin(self) -> bool:
        return threading.get_ident() == self._thread and not (self._open and self._open[-1].phase)

    def _begin(self, phase: Phase | None, name: str) -> None:
        frame = sys._getframe(1)  # Its own frame in a variable would be a cycle.
        site = self.site_at(frame) if phase else None
        self._open.append(Moment(phase, name, site, next_node_number()))
        self.reach(self._open[-1], frame)

    def _end(self) -> None:
        self._open.pop()
        self.pause()

    def _run_phase(self, phase: Phase | None, proceed: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if phase and not self._may_begin():
            return proceed(*args, **kwargs)
        self._begin(phase, phase or "")
        try:
            return proceed(*args, **kwargs)
        finally:
            self._end()

    def _fetch(self, proceed: Any, source: Any, /) -> Any:
        __tracebackhide__ = True
        self.loaders.add(source)
        return self._run_phase("loader", proceed, source)

    def _run_backward(self, proceed: Any, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if not self._may_begin():
            return proceed(roots, *args, **kwargs)
        with internals.no_torch_function():
            nodes = [each.grad_fn if isinstance(each, Tensor) else each.node for each in roots]
        self.before_backward(nodes, undo := Undo())
        del nodes
        return undo.after(partial(self._run_phase, "backward", proceed, roots, *args, **kwargs))

    def _before_update(self, proceed: Any, optimizer: Any, args: Args, kwargs: Kwargs) -> Any:
        """A closure, as Lightning and LBFGS have, is the step's own code inside the update."""
        args, kwargs = proceed(optimizer, args, kwargs) or (args, kwargs)
        if self._may_begin():
            self._begin("update", f"{type(optimizer).__name__}.step")
            own = partial(partial, self._run_phase, None)
            args = (args[0], *(own(each) if callable(each) else each for each in args[1:]))
            kwargs = {key: own(each) if callable(each) else each for key, each in kwargs.items()}
        return args, kwargs

    def _after_update(self, proceed: Any, optimizer: Any, /, *others: Any) -> None:
        proceed(optimizer, *others)
        if self._open and self._open[-1].name == f"{type(optimizer).__name__}.step":
            self._end()


def phases_of(moments: list[Moment]) -> list[Phase]:
    """The step's own code is the forward pass, up to the last backward pass if there is one."""
    passes = [at for at, moment in enumerate(moments) if moment.phase == "backward"]
    last = passes[-1] if passes else len(moments)
    return [each.phase or ("forward" if at < last else "other") for at, each in enumerate(moments)]
