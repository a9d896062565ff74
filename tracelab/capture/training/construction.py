"""The events that set a model up: its construction, and the loading of its weights."""

from __future__ import annotations

import sys
import weakref
from functools import partial
from types import FrameType
from typing import Any

from torch import nn

from tracelab.capture.forward.recorder import Recorder, listening
from tracelab.capture.patching import hub
from tracelab.capture.training.events import Events, Label
from tracelab.capture.training.loop import run_as_event
from tracelab.compat.python import locals_of
from tracelab.records import EventKind, EventRecord, LoadedKeys

_CHECKPOINT = Label("input", "checkpoint")
# For each recording, the module that each of its construction events made.
_made: weakref.WeakKeyDictionary[Events, dict[EventRecord, weakref.ref[nn.Module]]]
_made = weakref.WeakKeyDictionary()


def _construct(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Handles `Module.__init__`. The event lasts until the outermost constructor returns."""
    __tracebackhide__ = True
    original(module, *args, **kwargs)
    if recorder := listening():
        with recorder.writer:
            events, caller = recorder.events, sys._getframe(1)
            if events.is_inside(caller):
                return
            if frame := _outermost_constructor(module, caller, recorder.stacks.scopes[-1].frame):
                name, stack = f"{type(module).__name__}.__init__", recorder.stack_at(frame.f_back)
                if event := events.begin(EventKind.CONSTRUCT, name, frame, stack):
                    event.on_end = partial(_end_construction, events, module)


def _outermost_constructor(
    module: nn.Module, frame: FrameType | None, stop: FrameType | None
) -> FrameType | None:
    found = None
    while frame is not None and frame is not stop:
        code = frame.f_code
        if code.co_name in ("__init__", "__post_init__") and code.co_argcount:
            found = frame if locals_of(frame).get(code.co_varnames[0]) is module else found
        frame = frame.f_back
    return found


def _end_construction(events: Events, module: nn.Module, event: EventRecord) -> None:
    """In `nn.Sequential(nn.Linear(4, 4), ...)` the parts are made first, and then the whole."""
    made, parts = _made.setdefault(events, {}), {id(part) for part in module.modules()}
    while (before := events.just_before(event)) in made and before and id(made[before]()) in parts:
        events.writer.merge_newest_events()
    if event.start == event.end:  # An activation or a loss has nothing to set up.
        events.writer.drop_newest_event()
        return
    made[event] = weakref.ref(module)
    sizes = (p.numel() for p in module.parameters() if not nn.parameter.is_lazy(p))
    event.summary = f"{sum(sizes):,} parameters"


def _load(original: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True

    def complete(_: Recorder, event: EventRecord, result: Any) -> None:
        if hasattr(result, "missing_keys"):
            offered = len(args[0] if args else kwargs["state_dict"])
            missing, unexpected = tuple(result.missing_keys), tuple(result.unexpected_keys)
            event.keys = LoadedKeys(offered - len(unexpected), missing, unexpected)
            event.summary = f"{event.keys.loaded} of {event.keys.loaded + len(missing)} tensors"

    name = f"{type(module).__name__}.load_state_dict"
    body = partial(original, module, *args, **kwargs)
    return run_as_event(EventKind.LOAD, name, body, complete, _CHECKPOINT)


PATCHES = (*hub.CONSTRUCT.to(_construct), *hub.LOAD.to(_load))
