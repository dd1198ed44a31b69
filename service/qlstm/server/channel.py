"""Messages between the engine process and one worker.

They are pickled, and go in order over a socket pair that no other process has. Large arrays do not go with them: the
sender lends them in its arena, and the receiver reads them there and returns the loan when it has dropped them.
"""

import asyncio
import io
import itertools
import mmap
import pickle
import struct
import time
import weakref
from bisect import bisect
from collections import deque
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.limits import MIB

LENT_BYTES = 1 << 14  # A smaller array is cheaper to send than to lend
_RETURN_SECONDS = 0.1
_HEAD = struct.Struct("<QII")  # The pickle's bytes, the loans that it refers to, and the loans that are returned
ARENA_BYTES = 256 * MIB
_KEPT_BYTES = 32 * MIB  # Pages beyond these go back to the system once they are out of use
_UNUSED_SECONDS = 1  # Freeing them sooner would make a worker that is behind fault them in again.


class SharedMemory(mmap.mmap):
    """An arena's memory, as either process maps it."""

    @property
    def address(self) -> int:
        return int(np.frombuffer(self, np.uint8).ctypes.data)

    async def pin(self, pin: Callable[[int, int], object]) -> None:
        """Pins the first _KEPT_BYTES. The result of `pin` lives as long as any array in this memory."""
        # Faulting the pages in takes most of the time, so a thread reads them first and blocks nothing.
        await asyncio.to_thread(np.frombuffer(self, np.uint8)[: _KEPT_BYTES : mmap.PAGESIZE].max)
        self._pinned = pin(self.address, min(len(self), _KEPT_BYTES))


class Arena:
    """Allocates blocks of shared memory. A block is free again once nothing refers to it or to a view of it."""

    def __init__(self, descriptor: int) -> None:
        self.memory = SharedMemory(descriptor, 0)
        self._address = self.memory.address
        self._free = [(0, len(self.memory))]  # Starts and ends, in order
        self._blocks: dict[int, weakref.ref[NDArray[np.uint8]]] = {}
        self._dropped: deque[tuple[int, int]] = deque()  # Any thread may drop a block.
        self._overflowed_at: float | None = None  # When a block past the kept pages was last dropped

    def allocate(self, size: int) -> NDArray[np.uint8] | None:
        """Takes the lowest place that fits, so that few pages are ever touched. Returns None if none fits."""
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


def uncopied(view: memoryview) -> pickle.PickleBuffer:
    """CPython crashes if it collects a cycle that holds a PickleBuffer of a memoryview. An array in between is safe."""
    array: Any = np.frombuffer(view, np.uint8)
    return pickle.PickleBuffer(array)


class Channel(asyncio.Protocol):
    def __init__(self, own_arena: int, peer_arena: int, receive: Callable[..., None], lost: Callable[[], None]) -> None:
        self.arena = Arena(own_arena)
        self._peer_memory = SharedMemory(peer_arena, 0)
        self._receive, self._lost = receive, lost
        self._transport: asyncio.WriteTransport | None = None
        self._unread = bytearray()
        self._numbers = itertools.count()
        self._lent: dict[int, NDArray[np.uint8]] = {}
        self._borrowed: dict[int, weakref.ref[NDArray[np.uint8]]] = {}
        self._dropped: deque[int] = deque()  # Any thread may drop what was borrowed.
        self._loans: list[tuple[int, NDArray[np.uint8]]] = []  # Of the message being pickled

    def send(self, *message: object) -> None:
        """The peer's `receive` gets the same arguments. What lies in the arena must not change afterwards."""
        if self._transport is None or self._transport.is_closing():
            return
        pickled, loans = io.BytesIO(), self._loans
        pickler = pickle.Pickler(pickled, 5, buffer_callback=self._lend)
        pickler.dispatch_table = _REDUCERS
        try:
            pickler.dump(message)
            numbers: list[int] = []
            for offset, data in loans:
                self._lent[number := next(self._numbers)] = data
                numbers += (number, offset, len(data))
        finally:
            loans.clear()
        returned = [self._dropped.popleft() for _ in range(len(self._dropped))]
        for number in returned:
            del self._borrowed[number]
        head = _HEAD.pack(pickled.tell(), len(numbers) // 3, len(returned))
        tail = struct.pack(f"<{len(numbers) + len(returned)}q", *numbers, *returned)
        self._transport.write(b"".join((head, pickled.getbuffer(), tail)))

    def buffer(self, size: int) -> NDArray[np.uint8]:
        """Allocates an array that `send` need not copy, unless it is small or the arena is full."""
        block = self.arena.allocate(size) if size >= LENT_BYTES and self._transport is not None else None
        return np.empty(size, np.uint8) if block is None else block

    async def pin(self, pin: Callable[[int, int], object]) -> None:
        if self._transport is not None:
            for memory in (self.arena.memory, self._peer_memory):
                await memory.pin(pin)

    def close(self) -> None:
        if self._transport is not None:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.WriteTransport, transport)
        self._return_loans()

    def connection_lost(self, error: Exception | None) -> None:
        self._transport = None
        self._lent.clear()
        self._lost()
        del self.arena, self._peer_memory  # Or they would stay mapped until the next full garbage collection.

    def data_received(self, data: bytes) -> None:
        unread = self._unread
        unread += data
        while len(unread) >= _HEAD.size:
            size, loans, returned = _HEAD.unpack_from(unread)
            middle, count = _HEAD.size + size, 3 * loans + returned
            if len(unread) < middle + 8 * count:
                break
            numbers = struct.unpack_from(f"<{count}q", unread, middle)
            pickled = unread[_HEAD.size : middle]
            del unread[: middle + 8 * count]
            for number in numbers[3 * loans :]:
                del self._lent[number]
            buffers = [self._borrow(*numbers[at : at + 3]) for at in range(0, 3 * loans, 3)]
            if message := pickle.loads(pickled, buffers=buffers):
                self._receive(*message)

    def _lend(self, buffer: pickle.PickleBuffer) -> bool:
        """Lends a large buffer through the arena. Returns True if the bytes must go in the message instead."""
        if (raw := buffer.raw()).nbytes < LENT_BYTES:
            return True
        data = np.frombuffer(raw, np.uint8)
        if (offset := self.arena.offset_of(data)) is None:
            if (block := self.arena.allocate(len(data))) is None:
                return True
            block[:] = data
            data, offset = block, cast(int, self.arena.offset_of(block))
        self._loans.append((offset, data))
        return False

    def _borrow(self, number: int, offset: int, size: int) -> NDArray[np.uint8]:
        block, dropped = np.frombuffer(self._peer_memory, np.uint8, size, offset), self._dropped
        self._borrowed[number] = weakref.ref(block, lambda _: dropped.append(number))
        return block

    def _return_loans(self) -> None:
        """Returns the loans of a quiet channel. On a busy one, they go back with the messages."""
        if self._transport is not None:
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, self._return_loans)
            self.arena.trim()
            if self._dropped:
                self.send()


def _reduce_array(array: NDArray[Any]) -> tuple[Any, ...]:
    """Pickles an array several times faster than NumPy, which pickles the dtype as an object."""
    if array.dtype.kind not in "biuf" or not array.size:
        return cast(tuple[Any, ...], array.__reduce__())
    data: Any = np.ascontiguousarray(array)
    return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(data))


def _reduce_view(view: memoryview) -> tuple[Any, ...]:
    return memoryview, (uncopied(view),)


_REDUCERS: dict[type, Callable[[Any], tuple[Any, ...]]] = {np.ndarray: _reduce_array, memoryview: _reduce_view}
