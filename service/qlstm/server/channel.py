"""Messages between the engine process and one worker.

They are pickled, and go in order over a socket pair that no other process has. Large arrays do not go with them: the
sender lends them in its arena, and the receiver reads them there and returns the loan when it has dropped them.
"""

import asyncio
import io
import itertools
import pickle
import struct
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from qlstm.server.arena import Arena, SharedMemory

LENT_BYTES = 1 << 14  # A smaller array is cheaper to send than to lend
_RETURN_SECONDS = 0.1
_HEAD = struct.Struct("<QII")  # The pickle's bytes, the loans that it refers to, and the loans that are returned

Reducer = Callable[[Any], tuple[Any, ...]]
_resolver: ContextVar[Callable[..., object]] = ContextVar("resolver")


def resolve_here(*reference: object) -> object:
    """What a reducer names for an object of which each process has its own. The receiver's `resolve` finds that."""
    return _resolver.get()(*reference)


def uncopied(view: memoryview) -> pickle.PickleBuffer:
    """CPython crashes if it collects a cycle that holds a PickleBuffer of a memoryview. An array in between is safe."""
    array: Any = np.frombuffer(view, np.uint8)
    return pickle.PickleBuffer(array)


class Channel(asyncio.Protocol):
    """`reducers` say how objects of some classes cross, as in a pickler's dispatch table."""

    def __init__(
        self,
        own_arena: int,
        peer_arena: int,
        receive: Callable[..., None],
        lost: Callable[[], None],
        reducers: Mapping[type, Reducer],
        resolve: Callable[..., object],
    ) -> None:
        self.arena = Arena(own_arena)
        self._peer_memory = SharedMemory(peer_arena, 0)
        self._receive, self._lost, self._resolve = receive, lost, resolve
        self._transport: asyncio.WriteTransport | None = None
        self._unread = bytearray()
        self._numbers = itertools.count()
        self._lent: dict[int, NDArray[np.uint8]] = {}
        self._borrowed: dict[int, weakref.ref[NDArray[np.uint8]]] = {}
        self._dropped: deque[int] = deque()  # Any thread may drop what was borrowed.
        self._loans: list[tuple[int, NDArray[np.uint8]]] = []  # Of the message being pickled
        self._reducers: dict[type, Reducer] = {np.ndarray: _reduce_array, memoryview: _reduce_view, **reducers}

    def send(self, *message: object) -> None:
        """The peer's `receive` gets the same arguments. What lies in the arena must not change afterwards."""
        if self._transport is None or self._transport.is_closing():
            return
        pickled, loans = io.BytesIO(), self._loans
        pickler = pickle.Pickler(pickled, 5, buffer_callback=self._lend)
        pickler.dispatch_table = self._reducers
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
        """Memory that `send` need not copy, if it is worth it and there is any."""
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
            _resolver.set(self._resolve)
            if message := pickle.loads(pickled, buffers=buffers):
                self._receive(*message)

    def _lend(self, buffer: pickle.PickleBuffer) -> bool:
        """Says whether the bytes must go in the message after all, as they also do when the arena is full."""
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
        """For a quiet channel. On a busy one, they go back with the messages."""
        if self._transport is not None:
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, self._return_loans)
            self.arena.trim()
            if self._dropped:
                self.send()


def _reduce_array(array: NDArray[Any]) -> tuple[Any, ...]:
    """Several times faster than NumPy's own way, which pickles the type as an object."""
    if array.dtype.kind not in "biuf" or not array.size:
        return cast(tuple[Any, ...], array.__reduce__())
    data: Any = np.ascontiguousarray(array)
    return np.ndarray, (array.shape, array.dtype.str, pickle.PickleBuffer(data))


def _reduce_view(view: memoryview) -> tuple[Any, ...]:
    return memoryview, (uncopied(view),)
