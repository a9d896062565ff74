"""One version of a tensor: what it looks like, and where its numbers are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeAlias, final

Role: TypeAlias = Literal["input", "parameter", "buffer", "result", "gradient", "number", "inlined"]


@final
@dataclass(frozen=True, slots=True, repr=False)
class Stats:
    """The statistics of a tensor. For a complex one they are of the magnitudes.

    The first five describe the finite elements, and are None where there are too few. The last
    three are counts.
    """

    min: float | None
    max: float | None
    mean: float | None
    std: float | None
    norm: float
    nan: int
    inf: int
    zeros: int
    _histogram: tuple[int, ...] = ()
    _shard: str | None = None

    def __repr__(self) -> str:
        numbers = {"min": self.min, "max": self.max, "mean": self.mean, "std": self.std}
        parts = [f"{key}={n:.4g}" for key, n in numbers.items() if n is not None]
        parts += [f"norm={self.norm:.4g}", f"nan={self.nan}", f"inf={self.inf}"]
        about = f", of {self._shard}" if self._shard else ""
        return f"Stats({', '.join(parts)}, zeros={self.zeros}{about})"


class Contents(Protocol):
    """The numbers of a value: in memory for a live trace, in the file for a loaded one."""

    def stats(self) -> Stats | None: ...

    def tensor(self) -> Any:
        """The kept tensor itself, which callers must not write to, or None."""

    def absence(self) -> str | None:
        """Why `tensor` is None."""

    def is_deferred(self) -> bool:
        """Whether `stats` would have to scan a large parameter."""


@final
@dataclass(eq=False, slots=True)
class ValueRecord:
    """One version of one tensor. A write makes a new record, whose `earlier` is the old one."""

    index: int  # Gradients count down from -1.
    shape: tuple[int | None, ...]  # None is a ragged dimension.
    dtype: Any
    device: Any
    requires_grad: bool = False
    producer: int | None = None
    storage: int = -1  # Values that share memory share this number.
    contents: Contents | None = None
    role: Role = "result"
    name: str | None = None
    same_as: ValueRecord | None = None  # Set where an op returned its input untouched.
    earlier: int | None = None  # The version of this tensor that a write replaced.
    shard: str | None = None  # For a DTensor, describes the shard that its statistics cover.

    @property
    def original(self) -> ValueRecord:
        return self.same_as or self

    @property
    def numel(self) -> int:
        count = 1
        for size in self.shape:
            count *= size or 0
        return count

    @property
    def stats(self) -> Stats | None:
        return self.contents.stats() if self.contents else None

    @property
    def tensor(self) -> Any:
        return self.contents.tensor() if self.contents else None
