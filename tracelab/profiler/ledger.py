"""Each block of memory with its birth and its death, from the allocator's own reports."""

from __future__ import annotations

import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch

from tracelab.compat import profiler
from tracelab.compat.profiler import MemoryEvent
from tracelab.compat.torch_internals import has_no_numbers, no_torch_function
from tracelab.profiler.census import (
    BlockAddress,
    Census,
    Holding,
    live_storages,
    storages_of,
)
from tracelab.profiler.moments import Moment, StepFollower
from tracelab.profiler.references import roots_of
from tracelab.records import Args
from tracelab.tensors.nesting import tensors_in

_LASTING = ("weight", "buffer", "gradient", "optimizer state")


class StepPosition(NamedTuple):
    """A moment, and in a backward pass the number of the autograd node that is running."""

    moment: int
    node: int | None = None


@dataclass(eq=False, slots=True)
class Allocation:
    """One block. It is alive in the entries from `born` up to, and without, `died`."""

    address: BlockAddress
    bytes: int
    born: int  # It is -1 for a block from before the ledger.
    origin: StepPosition | None = None
    has_graph: bool = False
    died: int = sys.maxsize
    freed_at: StepPosition | None = None
    holding: Holding | None = None


class Ledger(StepFollower):
    """Follows some steps under torch's profiler. Its lists are filled when it has ended.

    `entries` has each change of the memory, with the place at which it happened. `look_at` is the
    moment of the last step at which to ask who holds what. With `is_estimate` it counts the
    tensors off the host by itself.
    """

    def __init__(self, step: object, stop: FrameType | None, is_estimate: bool = False) -> None:
        super().__init__(True)
        self.blocks: list[Allocation] = []
        self.entries: list[tuple[StepPosition, Allocation]] = []
        self.step_starts: list[int] = []  # The first moment of each.
        self.look_at: int | None = None
        self.is_estimate = is_estimate
        self.devices: set[str] = set()  # Those that ops have worked on.
        self.last_census: Census | None = None
        self._step, self._actions = step, list[Callable[[], None]]()
        self._stop = stop  # The frame above the step's code.
        self._live: dict[BlockAddress, Allocation] = {}
        self._position = StepPosition(0)
        self._watched: dict[BlockAddress, weakref.ref[Any]] = {}
        self._awaits_gradients = False

    @contextmanager
    def running(self, names_holders: bool = True) -> Iterator[None]:
        self._names_holders = names_holders
        for address, storage in live_storages().items():
            self._add(block := Allocation(address, storage.nbytes(), -1))
            self._watch(block, storage)
        storage = None  # type: ignore[assignment]
        with profiler.memory_events() as events:
            try:
                self._take_census(sys._getframe(), True)
                with (
                    self.following(),
                    _UnreportedAllocations(self) if self.is_estimate else nullcontext(),
                ):
                    yield
                self.last_census = self._take_census(sys._getframe(), True)
            finally:
                self._watched.clear()
                self._step = self._stop = None
        self._replay(events)

    @property
    def needs_estimate(self) -> bool:
        """Whether ops worked on a device for which no allocator reports, as with meta tensors."""
        reported = {block.address[0] for block in self.blocks if block.born >= 0}
        return bool(self.devices - reported - {"cpu"})

    def begin_step(self, look_at: int | None = None) -> None:
        self.step_starts.append(len(self.moments))
        self.calls.append(Counter())
        self.look_at = None if look_at is None else len(self.moments) + look_at
        self.pause()

    def reach(self, moment: Moment, frame: FrameType | None, args: Args = ()) -> None:
        at = len(self.moments)
        self.moments.append(moment)
        self._later(partial(setattr, self, "_position", StepPosition(at)))
        with no_torch_function():
            for tensor in (each for each in args if isinstance(each, torch.Tensor)):
                self.devices.add("meta" if has_no_numbers(tensor) else str(tensor.device))
        if at == self.look_at:
            self._take_census(sys._getframe(), False)
        # The gradients may be gone by the end of the step, so they are looked for at the update.
        if moment.phase == "update" and self._awaits_gradients:
            self._take_census(sys._getframe(), True)
        if moment.phase in ("backward", "update"):
            self._awaits_gradients = moment.phase == "backward" and self.look_at is not None

    def end_op(self) -> None:
        """Nothing is allocated between two ops."""

    def add_unreported(self, address: BlockAddress, storage: torch.UntypedStorage) -> None:
        if address not in self._watched:
            block = Allocation(address, storage.nbytes(), 0)
            self._watch(block, storage)
            self._later(partial(self._allocate, block))

    def _later(self, action: Callable[[], None]) -> None:
        """Do something at this very place among the allocations, when they are replayed."""
        profiler.mark(len(self._actions))
        self._actions.append(action)

    def _watch(self, block: Allocation, storage: torch.UntypedStorage) -> None:
        """The CPU's allocator does not report freeing a block that is older than the profiler."""

        def note_death(_: object) -> None:
            self._watched.pop(block.address, None)
            self._later(partial(self._free, block))

        self._watched[block.address] = weakref.ref(storage, note_death)

    def _take_census(self, frame: FrameType, is_aside: bool) -> Census | None:
        """Of one that is taken aside from the peak, only the lasting kinds overrule another."""
        if not self._names_holders:
            return None
        census = Census(
            [
                *roots_of(frame, self._stop, self._step, self.namespaces.values()),
                [("<DataLoader>", each) for each in self.loaders],
            ]
        )

        def label() -> None:
            for address, holding in census.holdings.items():
                if block := self._live.get(address):
                    is_settled = block.holding and block.holding.kind in _LASTING
                    if not is_settled and (
                        holding.kind in _LASTING or not is_aside or not block.holding
                    ):
                        block.holding = holding

        self._later(label)
        return census

    def _replay(self, events: list[MemoryEvent]) -> None:
        outer: list[int | None] = []
        for kind, number, size, device, has_graph, total in events:
            if kind == "mark":
                self._actions[number]()
            elif kind == "node":
                outer.append(self._position.node)
                # A checkpoint's inner nodes are made during the pass, so they count for its own.
                self._position = self._position._replace(node=outer[1] if outer[1:] else number)
            elif kind == "node ends":
                self._position = self._position._replace(node=outer.pop() if outer else None)
            elif size > 0:
                self._allocate(Allocation((device, number), size, 0, has_graph=has_graph))
                self._add_unseen(device, total)
            elif block := self._live.get((device, number)):
                self._free(block)
        self._actions.clear()

    def _add(self, block: Allocation) -> None:
        self._live[block.address] = block
        self.blocks.append(block)

    def _allocate(self, block: Allocation) -> None:
        if old := self._live.get(block.address):  # It was freed on another thread.
            self._free(old)
        block.born, block.origin = len(self.entries), self._position
        self._add(block)
        self.entries.append((self._position, block))

    def _free(self, block: Allocation) -> None:
        if self._live.get(block.address) is block:
            del self._live[block.address]
            block.died, block.freed_at = len(self.entries), self._position
            self.entries.append((self._position, block))

    def _add_unseen(self, device: str, total: int) -> None:
        """CUDA's allocator tells its total, which includes the workspaces of cuBLAS."""
        if device.startswith("cuda") and (device, 0) not in self._live:
            known = sum(each.bytes for each in self._live.values() if each.address[0] == device)
            holding = Holding("unseen", "libraries such as cuBLAS, and the allocator's rounding")
            self._add(Allocation((device, 0), max(total - known, 0), -1, holding=holding))


class _UnreportedAllocations(profiler.DispatchMode):
    """Takes each new storage for an allocation. It cannot see the workspace of a kernel."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ledger = ledger

    def __torch_dispatch__(self, func: Any, types: Any, args: Args = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        with no_torch_function():
            for tensor in (t for t in tensors_in(result) if has_no_numbers(t) or not t.is_cpu):
                for address, storage in storages_of(tensor).items():
                    self._ledger.add_unreported(address, storage)
        return result
