"""The thin layer between ASGI and a route's handler: bodies, media types, errors and request metrics.

Handlers bypass FastAPI's dependency and response machinery, which costs more than a step does.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.types import Receive, Scope, Send

from qlstm import wire
from qlstm.api.access import ANONYMOUS, OWNER, Unauthorized
from qlstm.api.codec import Raw
from qlstm.api.schemas import R, Request
from qlstm.api.service import Service, error_fields
from qlstm.api.transport.memory import SMALL_BYTES, Account
from qlstm.api.transport.peers import PEER, Peer, TooManyConnections
from qlstm.errors import InvalidInput, QlstmError
from qlstm.sessions.errors import OverLimit, Overloaded, Unavailable

log = logging.getLogger(__name__)

T = TypeVar("T")

BINARY = "application/octet-stream"
CHUNK_BYTES = 1 << 18
_INLINE_JOIN_BYTES = 1 << 20
_MEDIA_TYPES = {
    b"application/json": wire.JSON,
    b"application/msgpack": wire.MSGPACK,
    b"application/x-msgpack": wire.MSGPACK,
    b"application/vnd.msgpack": wire.MSGPACK,
}


class UnsupportedMediaType(QlstmError):
    status = 415
    code = "unsupported_media_type"


class MethodNotAllowed(QlstmError):
    status = 405
    code = "method_not_allowed"


class Abandoned(QlstmError):
    """Nobody receives it, but the metrics count it."""

    status = 400
    code = "abandoned"


Reply = dict[str, Any] | Raw


@dataclass(frozen=True)
class Action:
    """One method of one path. Its types are for OpenAPI, whose summary is the handler's docstring."""

    handler: Callable[["Call"], Awaitable[Reply]]
    reply: type[BaseModel] | str  # Its fields, or the media type of its bytes
    request: type[Request] | str | None = None
    query: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    media_types: tuple[str, ...] = (wire.JSON, wire.MSGPACK)  # Of bodies that have fields
    public: bool = False  # Answers without a key, under any Host, and beyond the limit on connections


class Call:
    """One HTTP request."""

    __slots__ = ("_memory", "_receive", "headers", "media_type", "owner", "path", "scope", "service", "sessions")

    def __init__(self, service: Service, scope: Scope, receive: Receive) -> None:
        self.service, self.sessions = service, service.sessions
        self.scope, self._receive = scope, receive
        self.path: dict[str, str] = scope.get("path_params", {})
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.owner = ANONYMOUS
        self._memory: Account | None = None
        content_type = self.headers.get(b"content-type", b"")
        self.media_type = _MEDIA_TYPES.get(content_type.partition(b";")[0].strip().lower())

    @property
    def reply_type(self) -> str:
        """That of the request or, where it has none, of `Accept`."""
        return self.media_type or (wire.MSGPACK if b"msgpack" in self.headers.get(b"accept", b"") else wire.JSON)

    def admit(self) -> None:
        """The verdict depends on the head alone, so it stays in the scope, which repeats of that head share."""
        scope = self.scope
        if OWNER not in scope:
            scope[OWNER] = self.service.access.admit(self.headers)
        self.owner = scope[OWNER]
        self.service.peers.admit(scope[PEER], self.owner)

    async def while_connected(self, work: Awaitable[T]) -> T:
        """Awaits work that changes nothing, and cancels it if the client goes."""
        peer: Peer = self.scope[PEER]
        try:
            async with asyncio.timeout(0 if peer.gone else None) as patience:
                peer.on_gone = lambda: patience.reschedule(0)
                return await work
        except TimeoutError:
            if not patience.expired():
                raise
            raise Abandoned("the connection closed before the reply") from None
        finally:
            peer.on_gone = None

    async def fields(self, schema: type[R]) -> R:
        if self.scope["query_string"]:
            raise InvalidInput("this route takes no query; expected its fields in the body", code="invalid_field")
        body = await self.body()
        # A page on any site can make a browser POST without these types, unasked. Browsers then send Origin.
        if self.media_type is None and (body or b"origin" in self.headers):
            found = self.headers.get(b"content-type", b"missing").decode("latin-1")[:60]
            raise UnsupportedMediaType(
                f"Content-Type is {found}; expected {wire.JSON} or {wire.MSGPACK} "
                f"(with curl, add -H 'Content-Type: {wire.JSON}')"
            )
        if not body:
            return await self.service.codec.decode(schema, b"{}", wire.JSON)
        return await self.service.codec.decode(schema, body, self.reply_type)

    async def body(self) -> bytes:
        declared = int(self.headers.get(b"content-length", 0))
        self._check_size(declared)
        if self.headers.get(b"transfer-encoding") is None and not declared:
            return b""
        if self.headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise UnsupportedMediaType("the body has a Content-Encoding; expected it uncompressed")
        chunk, more = await self._read()
        if not more:
            return chunk
        chunks = [chunk]
        while more:
            chunk, more = await self._read()
            chunks.append(chunk)
        return b"".join(chunks) if self.held_bytes < _INLINE_JOIN_BYTES else await asyncio.to_thread(b"".join, chunks)

    def hold(self, size: int) -> None:
        """Counts memory that this request takes until its reply has been sent."""
        memory = self._memory = self._memory or Account(self.service.bodies, self.owner)
        if memory.held + size > (limit := self.service.bodies.shares.most(self.owner)):
            message = f"this request and its reply take more than the limit of {limit} bytes (--max-queue-bytes)"
            raise OverLimit(f"{message}; send the input in parts")
        if not memory.has_room(size):
            raise Overloaded("the server holds too many large bodies; nothing was applied, so try again shortly")
        memory.add(size)

    @property
    def held_bytes(self) -> int:
        return self._memory.held if self._memory else 0

    def release(self) -> None:
        if self._memory is not None:
            self._memory.close()

    async def _read(self) -> tuple[bytes, bool]:
        message = await self._receive()
        if message["type"] != "http.request":
            raise wire.MalformedBody("the connection closed before the body's end")
        chunk = message.get("body", b"")
        self._check_size(self.held_bytes + len(chunk))
        self.hold(len(chunk))
        return chunk, message.get("more_body", False)

    def _check_size(self, size: int) -> None:
        if size > (limit := self.sessions.limits.max_body_bytes):
            raise OverLimit(f"the body has more than the limit of {limit} bytes (--max-body-bytes); send it in parts")


class Endpoint:
    """The ASGI application of one path."""

    def __init__(self, service: Service, path: str, actions: Mapping[str, Action]) -> None:
        self._service = service
        self._handlers = {method: action.handler for method, action in actions.items()}
        if "GET" in actions:
            self._handlers["HEAD"] = self._handlers["GET"]
        self._public = all(action.public for action in actions.values())
        self._seconds = service.seconds.labels(path)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started = time.perf_counter()
        call = Call(self._service, scope, receive)
        try:
            reply = await self._reply(call)
        except asyncio.CancelledError:
            if not self._service.draining:
                raise
            # The stop's time is up. uvicorn would answer 500, which no client retries.
            await send_error(call, send, Unavailable("the server stopped before it could answer"), [])
        except Exception as error:
            allow = [(b"allow", ", ".join(self._handlers).encode())] if isinstance(error, MethodNotAllowed) else []
            await send_error(call, send, error, allow)
        else:
            await _send(send, 200, reply, [])
        finally:
            call.release()
        self._seconds.observe(time.perf_counter() - started)

    async def _reply(self, call: Call) -> Raw:
        if not self._public:
            call.admit()
        method = call.scope["method"]
        if method not in self._handlers:
            raise MethodNotAllowed(f"this route does not take {method}; expected {', '.join(self._handlers)}")
        reply = await self._handlers[method](call)
        if isinstance(reply, Raw):
            return reply
        return await self._service.codec.encode(reply, call.reply_type)


async def send_error(call: Call, send: Send, error: Exception, headers: list[tuple[bytes, bytes]]) -> None:
    error = call.service.report(error)
    fields = error_fields(error)
    if isinstance(error, TooManyConnections):
        headers = [*headers, (b"connection", b"close")]
    if error.status in (429, 503):
        headers = [*headers, (b"retry-after", b"1")]
    elif isinstance(error, Unauthorized):
        headers = [*headers, (b"www-authenticate", b"Bearer")]
    await _send(send, error.status, Raw(wire.encode_body(fields, call.reply_type), call.reply_type), headers)


async def _send(send: Send, status: int, reply: Raw, headers: list[tuple[bytes, bytes]]) -> None:
    size = len(reply.body) + len(reply.tail)
    headers += [(b"content-type", reply.media_type.encode()), (b"content-length", b"%d" % size), *reply.headers]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    if size <= SMALL_BYTES:
        return await send({"type": "http.response.body", "body": b"".join((reply.body, reply.tail))})
    # In chunks, so that a slow reader holds its request back and fills no buffer.
    for part in (reply.body, reply.tail):
        for start in range(0, len(part), CHUNK_BYTES):
            chunk = bytes(part[start : start + CHUNK_BYTES])
            await send({"type": "http.response.body", "body": chunk, "more_body": True})
    await send({"type": "http.response.body", "body": b""})  # It waits until the last chunk has left.
