"""Runs tracelab's own arithmetic on the calling thread alone.

Each parallel op of torch ends by waiting for all of its threads. If another process has one of
their cores, that wait is a whole time slice, and a thousand small reductions take seconds.

`torch.set_num_threads` would also change the count for every thread that starts meanwhile, and
empty oneDNN's cache. OpenMP and MKL keep a count for each thread, so those are set directly.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
T = TypeVar("T")


def _setter(name: str) -> Callable[[int], int]:
    """A function of a library that torch links to. Where there is none, one that does nothing."""
    try:
        return getattr(ctypes.PyDLL(torch._C.__file__), name)  # type: ignore[no-any-return]
    except (OSError, AttributeError):
        return lambda count: 0


_set_openmp_threads = _setter("omp_set_num_threads")
_swap_mkl_threads = _setter("MKL_Set_Num_Threads_Local")  # It returns the previous count.


def on_one_thread(function: Callable[P, T]) -> Callable[P, T]:
    """A decorator. It restores this thread's count afterwards, and never changes another's."""

    @wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> T:
        openmp = mkl = torch.get_num_threads()
        if openmp == 1:
            return function(*args, **kwargs)
        try:
            mkl = _swap_mkl_threads(1)
            _set_openmp_threads(1)
            return function(*args, **kwargs)
        finally:
            _set_openmp_threads(openmp)
            _swap_mkl_threads(mkl)

    return wrapper
