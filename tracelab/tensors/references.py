"""Weak references to tensors that do not get in the way of `model.to(...)`."""

from __future__ import annotations

import weakref

from torch import Tensor


class TensorReference(weakref.ref[Tensor]):
    """Every weak reference of tracelab's to a tensor is one of these, so they can be told apart."""

    __slots__ = ()
