"""Memory that one process fills and another reads."""

import asyncio
import mmap
import time
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.limits import MIB

ARENA_BYTES = 256 * MIB
_KEPT_BYTES = 32 * MIB  # Pages beyond these go back to the system once they are out of use
_UNUSED_SECONDS = 1  # Not at once: a worker that is behind would fall further behind, faulting them in again.


class SharedMemory(mmap.mmap):
    """Either side's view of an arena."""

    @property
    def address(self) -> int:
        return int(np.frombuffer(self, np.uint8).ctypes.data)

    async def pin(self, pin: Callable[[int, int], object]) -> None:
        """Only the pages that stay. What `pin` gives is dropped with the last array that lies here."""
        # Bringing the pages in takes most of the time. A read does that too, and holds neither the loop nor the driver.
        await asyncio.to_thread(np.frombuffer(self, np.uint8)[: _KEPT_BYTES : mmap.PAGESIZE].max)
        self._pinned = pin(self.address, min(len(self), _KEPT_BYTES))


class Arena:
    """The writer's side. A block's place is free again once nothing refers to the block or to a view of it."""

    def __init__(self, descriptor: int) -> None:
        self.memory = SharedMemory(descriptor, 0)
        self._address = self.memory.address
        self._free = [(0, len(self.memory))]  # Starts and ends, in order
        self._blocks: dict[int, weakref.ref[NDArray[np.uint8]]] = {}
        self._dropped: deque[tuple[int, int]] = deque()  # Any thread may drop a block.
        self._overflowed_at: float | None = None  # When a block past the kept pages was last dropped

    def allocate(self, size: int) -> NDArray[np.uint8] | None:
        """The lowest place that fits, so that few pages are ever touched. None if there is none."""
        self._reclaim()
        rounded = -(-max(size, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
        for index, (start, end) in enumerate(self._free):
            if (stop := start + rounded) <= end:
                self._free[index : index + 1] = [(stop, end)] if stop < end else []
                return self._block(start, stop, size)
        return None

    def offset_of(self, data: NDArray[np.uint8]) -> int | None:
        """Where these bytes lie in the arena, if they do."""
        offset: int = data.__array_interface__["data"][0] - self._address
        return offset if 0 <= offset < len(self.memory) else None

    def trim(self) -> None:
        self._reclaim()
        if self._overflowed_at is not None and time.monotonic() >= self._overflowed_at + _UNUSED_SECONDS:
            self._overflowed_at = None
            for start, end in self._free:
                if end > (first := max(start, _KEPT_BYTES)):
                    self.memory.madvise(mmap.MADV_REMOVE, first, end - first)

    def _reclaim(self) -> None:
        free = self._free
        while self._dropped:
            start, end = self._dropped.popleft()
            del self._blocks[start]
            if end > _KEPT_BYTES:
                self._overflowed_at = time.monotonic()
            index = bisect(free, (start, end))
            if index < len(free) and free[index][0] == end:
                end = free.pop(index)[1]
            if index and free[index - 1][1] == start:
                index -= 1
                start = free.pop(index)[0]
            free.insert(index, (start, end))

    def _block(self, start: int, end: int, size: int) -> NDArray[np.uint8]:
        block, dropped = np.frombuffer(self.memory, np.uint8, size, start), self._dropped
        self._blocks[start] = weakref.ref(block, lambda _: dropped.append((start, end)))
        return block
