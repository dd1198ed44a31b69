"""A short way from the socket to an Endpoint. With a request a step, the web stack costs more than the model does."""

from functools import lru_cache
from http import HTTPStatus
from typing import Any, ClassVar, NamedTuple

from fastapi import FastAPI
from starlette.routing import Route
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from qlstm.api.endpoint import SMALL_BYTES, Endpoint

MAX_HEADS = 4096
MAX_HEAD_BYTES = 1024
_ENDPOINT = "qlstm.endpoint"


class DirectApp(FastAPI):
    """Calls an Endpoint without FastAPI's built-in middleware, whose error handling it has itself.

    Once any middleware is added, requests take the usual way, so that none is skipped.
    """

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and not self.user_middleware:
            for route in self.router.routes:
                if type(route) is Route and (match := route.path_regex.match(scope["path"])):
                    if type(route.app) is not Endpoint:
                        break
                    scope["path_params"], scope[_ENDPOINT] = match.groupdict(), route.app
                    return await route.app(scope, receive, send)
        await super().__call__(scope, receive, send)


@lru_cache(256)
def _reply_head(status: int, *headers: tuple[bytes, bytes]) -> bytes:
    lines = b"".join(b"%b: %b\r\n" % header for header in headers)
    return b"HTTP/1.1 %d %b\r\n%b\r\n" % (status, HTTPStatus(status).phrase.encode(), lines)


class _Head(NamedTuple):
    scope: Any
    request_bytes: int


class RepeatProtocol(HttpToolsProtocol):
    """Steps repeat their request line and headers byte for byte, so those are parsed and routed only once.

    A small POST that arrives whole, on an idle connection, with a head that uvicorn has accepted before, goes straight
    to the same Endpoint, which checks it like any other. All else is left to uvicorn.
    """

    _heads: ClassVar[dict[bytes, _Head]] = {}
    _parsing = False  # The parser is inside a request
    _messages = 0
    _body: bytes | None = None  # Of the request now on the short way
    _backlog = b""  # What came in meanwhile
    _reply_head = b""
    _used = False  # Since the keep-alive timer was set
    _closing = False

    def data_received(self, data: bytes) -> None:
        if self._body is not None:
            self._backlog += data
            return self.flow.pause_reading()
        idle = not self._parsing and (self.cycle is None or self.cycle.response_complete)
        head = data[: data.find(b"\r\n\r\n", 0, MAX_HEAD_BYTES) + 4]
        known = self._heads.get(head)
        if idle and known and known.request_bytes == len(data) and _ENDPOINT in known.scope and self._messages:
            self._body, self._used = data[len(head) :], True
            self._task = self.loop.create_task(self._serve({**known.scope, "client": self.client}))
            return self.tasks.add(self._task)
        messages = self._messages
        self.parse(data)
        if idle and not self._parsing and self._messages == messages + 1:
            self._learn(head, len(data))

    def parse(self, data: bytes) -> None:
        super().data_received(data)

    def on_message_begin(self) -> None:
        self._parsing = True
        super().on_message_begin()

    def on_message_complete(self) -> None:
        self._parsing = False
        self._messages += 1
        super().on_message_complete()

    def timeout_keep_alive_handler(self) -> None:
        if self._used or self._body is not None:
            self._used = False
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        else:
            super().timeout_keep_alive_handler()

    def shutdown(self) -> None:
        self._closing = True
        if self._body is None:
            super().shutdown()

    def _learn(self, head: bytes, request_bytes: int) -> None:
        cycle, headers, body_bytes = self.cycle, dict(self.headers), request_bytes - len(head)
        if (
            cycle is not None
            and cycle.scope is self.scope
            and cycle.keep_alive
            and head.startswith(b"POST ")
            and head.endswith(b"\r\n\r\n")
            and body_bytes <= SMALL_BYTES
            and headers.get(b"content-length") == b"%d" % body_bytes
            and headers.keys().isdisjoint((b"transfer-encoding", b"expect", b"upgrade"))
        ):
            if len(self._heads) >= MAX_HEADS:
                self._heads.clear()
            self._heads.setdefault(head, _Head(self.scope, request_bytes))

    async def _serve(self, scope: Scope) -> None:
        try:
            await scope[_ENDPOINT](scope, self._receive, self._send)
        except BaseException:
            self.transport.close()
            raise
        finally:
            self.tasks.discard(self._task)
        self._body = None
        if self._closing:
            self.transport.close()
        elif self._backlog and not self.transport.is_closing():
            backlog, self._backlog = self._backlog, b""
            self.flow.resume_reading()
            self.data_received(backlog)

    async def _receive(self) -> Message:
        return {"type": "http.request", "body": self._body}

    async def _send(self, message: Message) -> None:
        if "status" in message:
            # Held until the body comes: two writes would be two packets and two wake-ups.
            self._reply_head = _reply_head(message["status"], *self.server_state.default_headers, *message["headers"])
            return
        if self.flow.write_paused and not self.transport.is_closing():
            await self.flow.drain()
        if not self.transport.is_closing():
            self.transport.write(self._reply_head + message["body"])
        self._reply_head = b""
