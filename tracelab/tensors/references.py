"""Weak references to tensors that can be told from other people's, as a swap of tensors needs.

A subclass of `weakref.ref` would be the plain way. But CPython can crash if one that has no
callback is being freed just as its tensor is. So the mark is a callback, which does nothing.
"""

from __future__ import annotations

import weakref
from typing import Any, TypeAlias

from torch import Tensor

TensorReference: TypeAlias = weakref.ref[Tensor]
MARK: Any = object().__eq__


def reference_to(tensor: Tensor) -> TensorReference:
    return weakref.ref(tensor, MARK)


def references_of_others(tensor: Tensor) -> list[Any]:
    found = weakref.getweakrefs(tensor)
    return [
        each for each in found if type(each) in weakref.ProxyTypes or each.__callback__ is not MARK
    ]
