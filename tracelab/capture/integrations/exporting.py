"""`torch.export` reads the code that it is given, and must meet nothing of tracelab's in it."""

from __future__ import annotations

import sys
from functools import partial
from typing import Any

from tracelab.capture.forward.recorder import listening
from tracelab.capture.patching import hub, patches
from tracelab.compat import torch_internals as internals
from tracelab.compat.tracers import OwnMode
from tracelab.records import source_of


def _export(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if (recorder := listening()) and not recorder.is_background:
        with recorder.writer:
            source = source_of(recorder.stack_at(sys._getframe()))
            recorder.writer.note("unseen", "What torch.export runs is not recorded.", source=source)
    export = partial(original, *args, **kwargs)
    return patches.without_any(partial(internals.without_modes, OwnMode, export))


STAND_ASIDE = hub.EXPORT.to(_export)
