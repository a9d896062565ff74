"""Whether torch itself is recording the running code. tracelab's own work must stay out of that."""

from __future__ import annotations

from typing import Any

import torch
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

_C: Any = torch._C
is_jit_tracing = _C._is_tracing
_CUDA: Any = torch.cuda
_TORCH = vars(torch)


class OwnMode(TorchFunctionMode):
    """A mode of tracelab's. Code that picks a kernel must not notice it."""


def is_torch_tracing() -> bool:
    """In `jit.trace`, in the compiler and in the capture of a CUDA graph. Each op asks this."""
    if is_compiling() or is_jit_tracing():
        return True
    if _CUDA._initialized:
        return bool(_CUDA.is_current_stream_capturing())
    backend = _TORCH.get(_C._get_privateuse1_backend_name())
    return backend is not None and getattr(backend, "is_current_stream_capturing", bool)()
