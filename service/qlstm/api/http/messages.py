"""Requests and responses in JSON, msgpack or plain bytes, within the limits on size and memory."""

import asyncio
from collections.abc import Awaitable, Mapping
from functools import cached_property
from typing import Any, TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from qlstm import wire
from qlstm.api.access import ANONYMOUS, OWNER, Unauthorized
from qlstm.api.codec import Raw
from qlstm.api.schemas import R
from qlstm.api.service import PASSING_STATUSES, Service, error_fields
from qlstm.api.transport.memory import SMALL_BYTES, Account
from qlstm.api.transport.peers import PEER, Peer, TooManyConnections
from qlstm.errors import InvalidInput, QlstmError
from qlstm.sessions.errors import OverLimit, Overloaded

T = TypeVar("T")

BINARY = "application/octet-stream"
ACCOUNT = "qlstm.account"  # In the ASGI scope of a request that holds memory
MODEL = "qlstm.model"  # In the ASGI scope: the name of the served model that a request runs
_CHUNK_BYTES = 1 << 18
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


class Abandoned(QlstmError):
    """The client left before its reply. Only the metrics see this error."""

    status = 400
    code = "abandoned"


def body_type(headers: Mapping[bytes, bytes]) -> str | None:
    return _MEDIA_TYPES.get(headers.get(b"content-type", b"").partition(b";")[0].strip().lower())


def reply_type(headers: Mapping[bytes, bytes]) -> str:
    """The reply's media type is the request's or, if the request has none, the one in `Accept`."""
    return body_type(headers) or (wire.MSGPACK if b"msgpack" in headers.get(b"accept", b"") else wire.JSON)


def error_reply(error: QlstmError, media_type: str, *headers: tuple[bytes, bytes]) -> Raw:
    if isinstance(error, TooManyConnections):
        headers += ((b"connection", b"close"),)
    if error.status in PASSING_STATUSES:
        headers += ((b"retry-after", b"1"),)
    elif isinstance(error, Unauthorized):
        headers += ((b"www-authenticate", b"Bearer"),)
    return Raw(wire.encode_body(error_fields(error), media_type), media_type, headers=headers)


class RawResponse(Response):
    """Sends a large reply in chunks, so that a slow reader holds its request back and fills no buffer."""

    def __init__(self, reply: Raw, status_code: int = 200) -> None:
        self._reply, self._size = reply, len(reply.body) + len(reply.tail)
        self.status_code, self.background = status_code, None
        kind, length = (b"content-type", reply.media_type.encode()), (b"content-length", b"%d" % self._size)
        self.raw_headers = [kind, length, *reply.headers]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        parts = self._reply.body, self._reply.tail
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        if self._size <= SMALL_BYTES:
            return await send({"type": "http.response.body", "body": b"".join(parts)})
        for part in parts:
            for start in range(0, len(part), _CHUNK_BYTES):
                chunk = bytes(part[start : start + _CHUNK_BYTES])
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
        await send({"type": "http.response.body", "body": b""})  # This waits until the last chunk is sent.


class WireRequest(Request):
    """The request that the path operations get."""

    decoded: Any = None  # The body as its pydantic model

    @property
    def service(self) -> Service:
        service: Service = self.scope["state"]["service"]
        return service

    @cached_property
    def raw_headers(self) -> dict[bytes, bytes]:
        return dict(self.scope["headers"])

    @property
    def owner(self) -> str:
        owner: str = self.scope.get(OWNER, ANONYMOUS)
        return owner

    def admit(self) -> str:
        """Checks the key, counts the connection for the key's owner, and gives that owner."""
        if OWNER not in self.scope:
            self.scope[OWNER] = self.service.access.admit(self.raw_headers)
            self.service.peers.admit(self.scope[PEER], self.owner)
        return self.owner

    async def body(self) -> Any:
        """FastAPI reads a body with this or `json`, and passes a model on as it is."""
        return self.decoded

    json = body

    async def read_fields(self, schema: type[R]) -> R:
        if self.scope["query_string"]:
            raise InvalidInput("this route takes no query; expected its fields in the body", code="invalid_field")
        body, headers = await self.read_bytes(), self.raw_headers
        # Any site's page can make a browser POST with another content type. The browser then sends Origin.
        if body_type(headers) is None and (body or b"origin" in headers):
            found = headers.get(b"content-type", b"missing").decode("latin-1")[:60]
            raise UnsupportedMediaType(
                f"Content-Type is {found}; expected {wire.JSON} or {wire.MSGPACK} "
                f"(with curl, add -H 'Content-Type: {wire.JSON}')"
            )
        return await self.service.codec.decode(schema, body or b"{}", reply_type(headers) if body else wire.JSON)

    async def read_bytes(self) -> bytes:
        declared = int(self.raw_headers.get(b"content-length", 0))
        self._check_size(declared)
        if not declared and b"transfer-encoding" not in self.raw_headers:
            return b""
        if self.raw_headers.get(b"content-encoding", b"identity").lower() != b"identity":
            raise UnsupportedMediaType("the body has a Content-Encoding; expected it uncompressed")
        chunks: list[bytes] = []
        size, more = 0, True
        while more:
            message = await self.receive()
            if message["type"] != "http.request":
                raise wire.MalformedBody("the connection closed before the body's end")
            chunk, more = message.get("body", b""), message.get("more_body", False)
            size += len(chunk)
            self._check_size(size)
            self.hold(len(chunk))
            chunks.append(chunk)
        return b"".join(chunks) if size < _INLINE_JOIN_BYTES else await asyncio.to_thread(b"".join, chunks)

    async def reply(self, fields: dict[str, Any]) -> RawResponse:
        return RawResponse(await self.service.codec.encode(fields, reply_type(self.raw_headers)))

    def hold(self, size: int) -> None:
        """Counts memory that this request takes until its reply has been sent."""
        bodies = self.service.bodies
        account = self.scope[ACCOUNT] = self.scope.get(ACCOUNT) or Account(bodies, self.owner)
        if account.held + size > (limit := bodies.shares.most(self.owner)):
            message = f"this request and its reply take more than the limit of {limit} bytes (--max-queue-bytes)"
            raise OverLimit(f"{message}; send the input in parts")
        if not account.has_room(size):
            raise Overloaded("the server holds too many large bodies; nothing was applied, so try again shortly")
        account.add(size)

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

    def _check_size(self, size: int) -> None:
        if size > (limit := self.service.limits.max_body_bytes):
            raise OverLimit(f"the body has more than the limit of {limit} bytes (--max-body-bytes); send it in parts")
