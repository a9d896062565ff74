"""What a call does beside returning its result, for those who must know before it runs."""

from __future__ import annotations

from torch import Tensor

from tracelab.ops.catalogue import entry_of
from tracelab.ops.functions import OpInfo
from tracelab.ops.writes import Args, Kwargs, written_by_keyword


def written_by(info: OpInfo, args: Args, kwargs: Kwargs) -> list[Tensor]:
    """The tensors that it is sure to write to."""
    written = info.written(args, kwargs) if info.written else []
    return written or (written_by_keyword(entry_of(info.qualified), args, kwargs) if kwargs else [])
