"""The engine process accepts each connection and hands it to the worker that has the least to do.

The kernel's own ways, a shared socket or SO_REUSEPORT, would often put two of a few heavy streams on one worker.
"""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from qlstm.api.transport.board import Counted

log = logging.getLogger(__name__)

_STREAM_WEIGHT = 4  # A stream counts as so many connections, since most of those are idle.
_ACCEPTS_PER_TURN = 32
_PAUSE_SECONDS = 0.01
_HEARTBEAT_SECONDS = 0.2


class Acceptor:
    """Accepts connections in the engine process. While no worker can take one, they wait in the backlog."""

    def __init__(self, listener: socket.socket, board: NDArray[np.int64], most_sockets: int) -> None:
        self._listener, self._counts, self._most_sockets = listener, board[:, :, -1], most_sockets
        self._loop = asyncio.get_running_loop()
        self._workers: dict[int, socket.socket] = {}  # In the order in which they last got a connection
        self._handed = np.zeros(len(board), np.int64)
        self.hung: set[int] = set()  # These get no connection.
        self._waiting: socket.socket | None = None
        self._pause: asyncio.TimerHandle | None = None

    def __len__(self) -> int:
        return len(self._workers)

    def add(self, worker: int, handover: socket.socket) -> None:
        handover.setblocking(False)
        self._workers[worker], self._handed[worker] = handover, 0

    def remove(self, worker: int) -> None:
        self._workers.pop(worker, None)
        self.hung.discard(worker)

    def start(self) -> None:
        self._listener.setblocking(False)
        self._loop.add_reader(self._listener.fileno(), self._accept)
        self._accept()

    def close(self) -> None:
        if self._pause is not None:
            self._pause.cancel()
        if self._waiting is not None:
            self._waiting.close()
        if self._listener.fileno() >= 0:
            self._loop.remove_reader(self._listener.fileno())
            self._listener.close()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                self._waiting = self._waiting or self._listener.accept()[0]
            except (BlockingIOError, ConnectionAbortedError):
                return
            except OSError as error:
                log.warning("Cannot accept a connection: %s", error)
                return self._wait(1)
            if not self._hand_over(self._waiting):
                return self._wait(_PAUSE_SECONDS)
            self._waiting.close()
            self._waiting = None

    def _wait(self, seconds: float) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._pause = self._loop.call_later(seconds, self.start)

    def _hand_over(self, connection: socket.socket) -> bool:
        counts = self._counts
        sockets = counts[:, Counted.SOCKETS] + self._handed - counts[:, Counted.RECEIVED]
        loads = (sockets + _STREAM_WEIGHT * counts[:, Counted.STREAMS]).tolist()
        # When the server is full, a worker closes its oldest connection that has shown no key. So workers take turns.
        is_full = sockets.sum() >= self._most_sockets
        working = [worker for worker in self._workers if worker not in self.hung]
        for worker in working if is_full else sorted(working, key=loads.__getitem__):
            with suppress(OSError):  # The worker is far behind, or has just died.
                socket.send_fds(self._workers[worker], [b"c"], [connection.fileno()])
                self._handed[worker] += 1
                self._workers[worker] = self._workers.pop(worker)
                return True
        return False


class Receiver:
    """Takes connections from the engine process. In a worker, it stands in for a listening server."""

    def __init__(
        self, handover: socket.socket, counts: NDArray[np.int64], protocol: Callable[[], asyncio.Protocol]
    ) -> None:
        self._handover, self._counts, self._protocol = handover, counts, protocol
        self._loop = asyncio.get_running_loop()
        self._connecting: set[asyncio.Task[None]] = set()
        handover.setblocking(False)
        self._loop.add_reader(handover.fileno(), self._receive)
        self._beat()

    def close(self) -> None:
        if self._handover.fileno() >= 0:
            self._loop.remove_reader(self._handover.fileno())
            self._handover.close()

    async def wait_closed(self) -> None:
        await asyncio.gather(*self._connecting)

    def _beat(self) -> None:
        self._counts[Counted.HEARTBEATS, -1] += 1
        self._loop.call_later(_HEARTBEAT_SECONDS, self._beat)

    def _receive(self) -> None:
        with suppress(BlockingIOError):
            for _ in range(_ACCEPTS_PER_TURN):
                message, descriptors, _, _ = socket.recv_fds(self._handover, 1, 1)
                if not message:
                    return self.close()
                self._connecting.add(task := self._loop.create_task(self._connect(descriptors)))
                task.add_done_callback(self._connecting.discard)

    async def _connect(self, descriptors: list[int]) -> None:
        for descriptor in descriptors:  # There is none if this process may open no more files.
            connection = socket.socket(fileno=descriptor)
            try:
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._loop.connect_accepted_socket(self._protocol, connection)
            except OSError:
                connection.close()
        self._counts[Counted.RECEIVED, -1] += 1
