"""Sessions' steps as requests over a pool of connections.

A general HTTP client costs more a request than the server does, so this one is bare.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import httptools
import httpx

from qlstm.bench.load import Pace, wait_until
from qlstm.bench.tally import Tally
from qlstm.client.plans import Settings

OnReply = Callable[[int, bytes], None]  # Takes the status and the body
LOST = 0  # The status of a request whose connection ended


class Connection(asyncio.Protocol):
    """Carries one request at a time."""

    def __init__(self, on_idle: Callable[["Connection"], None]) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._body, self._on_idle = b"", on_idle
        self._on_reply: OnReply | None = None

    def send(self, message: bytes, on_reply: OnReply) -> None:
        self._on_reply = on_reply
        self.transport.write(message)

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._answer(LOST, b"the connection was closed")

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        self._answer(self._parser.get_status_code(), body)
        self._on_idle(self)

    def _answer(self, status: int, body: bytes) -> None:
        on_reply, self._on_reply = self._on_reply, None
        if on_reply:
            on_reply(status, body)


class Pool:
    """Requests wait in order for a connection. One is made when none is idle, up to `size` of them."""

    def __init__(self, settings: Settings, size: int) -> None:
        self._url, self._settings, self._size = httpx.URL(settings.url), settings, size
        self._connections: set[Connection] = set()
        self._connecting: set[asyncio.Task[None]] = set()
        self._idle: deque[Connection] = deque()
        self._waiting: deque[tuple[bytes, OnReply]] = deque()

    def head(self, method: str, path: str, headers: dict[str, str]) -> bytes:
        """A request up to the value of its Content-Length."""
        headers = {"host": self._url.netloc.decode(), **self._settings.headers, **headers}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"{method} {self._url.raw_path.decode().rstrip('/')}{path} HTTP/1.1\r\n{lines}content-length: ".encode()

    def request(self, head: bytes, body: bytes, on_reply: OnReply) -> None:
        message = b"%b%d\r\n\r\n%b" % (head, len(body), body)
        while self._idle:
            if not (connection := self._idle.popleft()).transport.is_closing():
                return connection.send(message, on_reply)
            self._connections.discard(connection)
        self._waiting.append((message, on_reply))
        if len(self._connections) < self._size:
            self._connections.add(connection := Connection(self._use))
            self._connecting.add(task := asyncio.create_task(self._connect(connection)))
            task.add_done_callback(self._connecting.discard)

    async def all_of(self, requests: Iterable[tuple[bytes, bytes]]) -> list[tuple[int, bytes]]:
        """The replies, in the order in which they came."""
        replies, count = asyncio.Queue[tuple[int, bytes]](), 0
        for head, body in requests:
            self.request(head, body, lambda status, reply: replies.put_nowait((status, reply)))
            count += 1
        return [await replies.get() for _ in range(count)]

    def close(self) -> None:
        self._size = 0
        self._waiting.clear()
        for connection in self._idle:
            connection.transport.close()

    async def _connect(self, connection: Connection) -> None:
        tls, loop = self._settings.tls, asyncio.get_running_loop()
        try:
            await loop.create_connection(
                lambda: connection, self._url.host, self._url.port or (443 if tls else 80), ssl=tls
            )
        except OSError as error:
            self._connections.discard(connection)
            while self._waiting:
                self._waiting.popleft()[1](LOST, str(error).encode())
        else:
            self._use(connection)

    def _use(self, connection: Connection) -> None:
        if self._waiting:
            connection.send(*self._waiting.popleft())
        else:
            self._idle.append(connection)


class Dialect(Protocol):
    """How a server takes a step."""

    def request(self, session: int, step: int) -> tuple[bytes, bytes]:
        """Its head and its body."""

    def fault(self, session: int, step: int, status: int, body: bytes) -> str | None:
        """Reads its reply, and says what is wrong with it."""


class Stepper:
    """Each session has one request in flight at most, and stops at its first fault."""

    def __init__(self, pool: Pool, dialect: Dialect, tally: Tally, pace: Pace) -> None:
        self._pool, self._dialect, self._tally, self._pace = pool, dialect, tally, pace
        self._due = [deque[float]() for _ in range(pace.places)]
        self._on_reply = [partial(self._take, session) for session in range(pace.places)]
        self._last_send = pace.window.end + (pace.period or 0)
        self._in_flight = 0
        self.steps = [0] * pace.places

    async def run(self, patience: float) -> None:
        await self._pace.beat([partial(self._fall_due, session) for session in range(self._pace.places)])
        await wait_until(lambda: not self._in_flight, patience)
        for due in self._due:
            self._tally.miss(due)

    def _fall_due(self, session: int, due: float) -> None:
        self._due[session].append(due)
        if len(self._due[session]) == 1:
            self._send(session)

    def _send(self, session: int) -> None:
        self._in_flight += 1
        self._pool.request(*self._dialect.request(session, self.steps[session]), self._on_reply[session])

    def _take(self, session: int, status: int, body: bytes) -> None:
        self._in_flight -= 1
        now, due = time.monotonic(), self._due[session]
        if fault := self._dialect.fault(session, self.steps[session], status, body):
            return self._tally.fail(fault)
        self.steps[session] += 1
        self._tally.replies.extend((due.popleft(), now, 1, 1))
        if now < self._last_send:
            if self._pace.period is None:
                due.append(now)
            if due:
                self._send(session)
