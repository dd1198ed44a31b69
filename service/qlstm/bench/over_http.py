"""A request for each step. A general HTTP client costs more a request than the server does, so this one is bare."""

import asyncio
import time
from collections import deque
from typing import Any

import httptools
import httpx
import msgpack

from qlstm import wire
from qlstm.bench.load import CHECKED_STEPS, Share, Tally, Window, sleep_until
from qlstm.client import calls
from qlstm.client.plans import Settings


class Connection(asyncio.Protocol):
    """Carries one request at a time."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._body = b""
        self._reply: asyncio.Future[bytes] | None = None

    def request(self, message: bytes) -> "asyncio.Future[bytes]":
        if self.transport.is_closing():
            raise ConnectionResetError("the connection was closed")
        self._reply = asyncio.get_running_loop().create_future()
        self.transport.write(message)
        return self._reply

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        if self._reply and not self._reply.done():
            self._reply.set_exception(error or ConnectionResetError("the connection was closed"))

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_body(self, part: bytes) -> None:
        self._body += part

    def on_message_complete(self) -> None:
        body, self._body = self._body, b""
        if self._reply is None or self._reply.done():
            return
        if (status := self._parser.get_status_code()) == 200:
            self._reply.set_result(body)
        else:
            self._reply.set_exception(calls.refusal(status, wire.MSGPACK, body))


class Pool:
    def __init__(self, settings: Settings, size: int) -> None:
        self._url = httpx.URL(settings.url)
        self._tls = settings.tls
        headers = {"host": self._url.netloc.decode(), "content-type": wire.MSGPACK, **settings.headers}
        self._headers = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self._turns = asyncio.Semaphore(size)
        self._idle: deque[Connection] = deque()

    def head(self, method: str, path: str) -> bytes:
        """A request up to the value of its Content-Length."""
        base = self._url.raw_path.decode().rstrip("/")
        return f"{method} {base}{path} HTTP/1.1\r\n{self._headers}content-length: ".encode()

    async def request(self, head: bytes, body: bytes) -> bytes:
        async with self._turns:
            connection = await self._take()
            try:
                reply = await connection.request(b"%b%d\r\n\r\n%b" % (head, len(body), body))
            except BaseException:
                connection.transport.abort()
                raise
            self._idle.append(connection)
            return reply

    async def _take(self) -> Connection:
        while self._idle:
            if not (connection := self._idle.popleft()).transport.is_closing():
                return connection
        port = self._url.port or (443 if self._tls else 80)
        return (await asyncio.get_running_loop().create_connection(Connection, self._url.host, port, ssl=self._tls))[1]

    async def for_each(self, method: str, ids: list[str], body: bytes) -> list[bytes | BaseException]:
        requests = (self.request(self.head(method, calls.session_path(session)), body) for session in ids)
        return await asyncio.gather(*requests, return_exceptions=True)

    def close(self) -> None:
        for connection in self._idle:
            connection.transport.close()


class HttpLoad:
    def __init__(self, share: Share) -> None:
        self._share, self._ids = share, share.ids
        self._pool = Pool(share.settings, share.load.connections)
        inputs = share.inputs()
        self._tally = share.new_tally(inputs)
        # The step number comes last, and replaces this one-byte 0.
        self._bodies = [[wire.encode_body({"input": x, "step": 0}, wire.MSGPACK)[:-1] for x in row] for row in inputs]

    async def open(self) -> None:
        fields = {"model": self._share.load.model, "version": self._share.described["version"]}
        for reply in await self._pool.for_each("PUT", self._ids, wire.encode_body(fields, wire.MSGPACK)):
            if isinstance(reply, BaseException):
                raise reply

    async def run(self, window: Window) -> Tally:
        async with asyncio.TaskGroup() as sessions:
            for session in range(len(self._ids)):
                sessions.create_task(self._run_session(session, window))
        return self._tally

    async def close(self) -> None:
        await self._pool.for_each("DELETE", self._ids, b"")
        self._pool.close()

    async def _run_session(self, session: int, window: Window) -> None:
        head = self._pool.head("POST", f"{calls.session_path(self._ids[session])}/step")
        bodies, sample = self._bodies[session], self._tally.samples.get(session)
        paced = self._share.load.period is not None
        schedule = deque(self._share.due_times(window, session, len(self._ids)) if paced else ())
        number = msgpack.Packer(buf_size=16).pack
        step, now = 0, time.monotonic()
        while now < window.end + (self._share.load.period or 0) and (schedule or not paced):
            due = schedule.popleft() if paced else now
            await sleep_until(due)
            reply = await self._pool.request(head, bodies[step % len(bodies)] + number(step))
            now = time.monotonic()
            self._tally.answers.append((due, now, 1))
            if sample and step < CHECKED_STEPS:
                sample.outputs.append(calls.output_of(msgpack.unpackb(reply)))
            step += 1
        self._tally.missed += [(due, 1) for due in schedule]
