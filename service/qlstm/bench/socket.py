"""A bare connection to /v1/stream. The Python client, which keeps every frame for replay, costs too much here."""

import asyncio
from collections.abc import Callable

import msgpack
import picows

from qlstm import wire
from qlstm.client.calls import Fields
from qlstm.client.errors import AT_CAPACITY, error_from
from qlstm.client.plans import Settings

_BINARY, _CONTINUATION, _CLOSE = picows.WSMsgType.BINARY, picows.WSMsgType.CONTINUATION, picows.WSMsgType.CLOSE
_LARGEST_REPLY = 1 << 30


class Socket(picows.WSListener):
    def __init__(self) -> None:
        self.on_reply: Callable[[Fields], None] = lambda reply: None
        self.ack = -1  # The number of the last frame that was answered
        self.lost: str | None = None  # Why the connection ended
        self.ended_for_capacity = False
        self._asked: asyncio.Future[Fields] | None = None
        self._parts: list[bytes] = []

    @classmethod
    async def connect(cls, settings: Settings) -> "Socket":
        await (socket := cls()).open(settings, "/v1/stream")
        return socket

    async def open(self, settings: Settings, path: str) -> None:
        await picows.ws_connect(
            lambda: self,
            settings.socket_options["uri"].removesuffix("/v1/stream") + path,
            ssl_context=settings.tls,
            extra_headers=settings.headers,
            websocket_handshake_timeout=settings.timeout,
            max_frame_size=_LARGEST_REPLY,
        )

    def send(self, message: bytes | bytearray) -> None:
        self._transport.send(_BINARY, message)

    async def ask(self, **fields: object) -> Fields:
        """One frame and its reply, while no other is in flight."""
        if self.lost:
            raise ConnectionResetError(self.lost)
        self._asked = asyncio.get_running_loop().create_future()
        self.send(wire.encode_body({**fields, "ack": max(self.ack, 0)}, wire.MSGPACK))
        reply = await self._asked
        if "error" in reply:
            raise error_from(None, reply)
        return reply

    def close(self) -> None:
        self.on_reply = lambda reply: None
        self._transport.disconnect(graceful=False)

    def on_ws_connected(self, transport: picows.WSTransport) -> None:
        self._transport = transport

    def pause_writing(self) -> None:
        """The frames in flight are bounded already. Without these two methods, picows logs a warning."""

    def resume_writing(self) -> None:
        pass

    def on_ws_frame(self, transport: picows.WSTransport, frame: picows.WSFrame) -> None:
        kind = frame.msg_type
        if kind == _BINARY and frame.fin:
            self._take(msgpack.unpackb(frame.get_payload_as_memoryview()))
        elif kind in (_BINARY, _CONTINUATION):
            self._parts.append(frame.get_payload_as_bytes())
            if frame.fin:
                whole, self._parts = b"".join(self._parts), []
                self._take(msgpack.unpackb(whole))
        elif kind == _CLOSE:
            self.lost = f"the server closed a stream: {frame.get_close_code()} {frame.get_close_reason()}"
            self.ended_for_capacity = frame.get_close_reason() == AT_CAPACITY
            transport.disconnect()

    def on_ws_disconnected(self, transport: picows.WSTransport) -> None:
        self.lost = self.lost or "a stream's connection was lost"
        if self._asked and not self._asked.done():
            self._asked.set_exception(ConnectionResetError(self.lost))

    def _take(self, reply: Fields) -> None:
        self.ack += 1
        if self._asked is None:
            return self.on_reply(reply)
        asked, self._asked = self._asked, None
        if not asked.done():
            asked.set_result(reply)
