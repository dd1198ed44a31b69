"""The WebSocket of a call to `/v1/audio`, for the client and the voice plugins. docs/audio.md is the protocol.

It hands each message to its receiver straight from the event loop, so that a frame costs no task and no queue.
"""

import asyncio
import json
from typing import Any, Literal, Protocol, TypedDict

from picows import WSCloseCode, WSFrame, WSHandshakeError, WSListener, WSMsgType, WSTransport, ws_connect

from qlstm.client.calls import Fields, refusal, with_query
from qlstm.client.encodings import Bytes
from qlstm.client.errors import UnexpectedReply, error_from
from qlstm.client.plans import Settings
from qlstm.errors import InvalidInput, QlstmError

MOST_MESSAGE_BYTES = 16 << 20
_BINARY, _TEXT = WSMsgType.BINARY, WSMsgType.TEXT


class FilterOptions(TypedDict, total=False):
    encoding: Literal["pcm", "float32", "mulaw", "alaw"]
    channels: int
    strength: float


class SpeechOptions(FilterOptions, total=False):
    filter: str | None
    threshold: float
    min_speech: float
    min_silence: float
    probabilities: bool


class TextOptions(SpeechOptions, total=False):
    detect: str | None


class CallOptions(TextOptions, total=False):
    transcribe: str | None


class Receiver(Protocol):
    def on_audio(self, audio: Bytes) -> None:
        """The memory is the socket's, and is used again after this returns."""

    def on_event(self, event: Fields) -> None: ...

    def on_end(self, error: QlstmError | None) -> None:
        """Called once for a call that was ready, unless its owner closes it. There is no error after `done`."""


def check_strength(strength: float) -> float:
    if not 0 <= strength <= 1:
        raise InvalidInput(f"strength is {strength}; expected a number from 0 to 1")
    return float(strength)


class CallSocket(WSListener):
    id: str
    delay: int  # In samples, as is `window`
    window: int
    _transport: WSTransport

    def __init__(self, settings: Settings, receiver: Receiver) -> None:
        self._settings, self._receiver = settings, receiver
        self.is_open = False
        self.writable = asyncio.Event()
        self.writable.set()
        self._ready: asyncio.Future[QlstmError | None] = asyncio.get_running_loop().create_future()
        self._fragments, self._fragments_kind = bytearray(), _BINARY

    @classmethod
    async def open(cls, settings: Settings, query: Fields, receiver: Receiver) -> "CallSocket":
        """One attempt, which ends when the server has said `ready`."""
        socket = cls(settings, receiver)
        try:
            async with asyncio.timeout(settings.timeout):
                await socket._connect(query)
                if error := await socket._ready:
                    raise error
        except BaseException as error:
            socket._ready.cancel()
            socket.close()
            if isinstance(error, QlstmError) or not isinstance(error, Exception):
                raise
            # The libraries for proxies, TLS and WebSockets share no class of error.
            raise _failure(settings, error) from error
        settings.reached = True
        return socket

    async def _connect(self, query: Fields) -> None:
        settings = self._settings
        options: dict[str, Any] = {}
        if settings.url.startswith("https"):  # Reading the authorities' certificates would stall the loop.
            options["ssl_context"] = await asyncio.to_thread(lambda: settings.tls)
        if seconds := settings.timeout:
            options |= {"enable_auto_ping": True, "auto_ping_idle_timeout": seconds, "auto_ping_reply_timeout": seconds}
        await ws_connect(
            lambda: self,
            settings.socket_url(with_query("/v1/audio", **query)),
            extra_headers=settings.headers,
            proxy=settings.proxy and settings.proxy.replace("socks5h:", "socks5:"),  # picows lets the proxy resolve.
            max_redirects=0,  # The key is for this server alone.
            max_frame_size=2 * MOST_MESSAGE_BYTES,
            websocket_handshake_timeout=settings.timeout,
            **options,
        )
        if not hasattr(self, "_transport"):
            raise ConnectionResetError("the connection was closed")

    def send(self, audio: Bytes) -> None:
        self._transport.send(_BINARY, audio)

    def tell(self, **fields: object) -> None:
        self._transport.send(_TEXT, json.dumps(fields))

    async def round_trip(self) -> float:
        """The seconds that a ping takes. Raises ConnectionFailed without an answer."""
        try:
            async with asyncio.timeout(self._settings.timeout):
                return (await self._transport.measure_roundtrip_time(1))[0]
        except OSError as error:
            raise self._settings.unreachable(error) from error

    def close(self) -> None:
        """Returns at once, even if the server is frozen."""
        self.is_open = False
        self.writable.set()
        if hasattr(self, "_transport"):
            self._transport.send_close(WSCloseCode.OK)
            self._transport.disconnect(graceful=False)

    # What picows calls

    def on_ws_connected(self, transport: WSTransport) -> None:
        self._transport, self.is_open = transport, True
        if self._ready.cancelled():
            self.close()

    def on_ws_frame(self, transport: WSTransport, frame: WSFrame) -> None:
        if not self.is_open:
            return
        kind = frame.msg_type
        if kind is _BINARY and frame.fin:
            self._receiver.on_audio(frame.get_payload_as_memoryview())
        elif kind is WSMsgType.CLOSE:
            self._end(self._settings.unreachable(ConnectionResetError("it closed the call")))
        elif kind in (_BINARY, _TEXT, WSMsgType.CONTINUATION):  # A proxy may cut a message into fragments.
            self._fragments += frame.get_payload_as_memoryview()
            if kind is not WSMsgType.CONTINUATION:
                self._fragments_kind = kind
            if frame.fin:
                message, self._fragments = self._fragments, bytearray()
                (self._receiver.on_audio if self._fragments_kind is _BINARY else self._read_event)(message)

    def on_ws_disconnected(self, transport: WSTransport) -> None:
        if self.is_open:
            self._end(self._settings.unreachable(ConnectionResetError("the connection was lost")))

    def pause_writing(self) -> None:
        self.writable.clear()

    def resume_writing(self) -> None:
        self.writable.set()

    def _read_event(self, message: Bytes) -> None:
        try:
            event = json.loads(bytes(message))
            kind = event["type"]
            if kind == "ready":
                self.id, self.delay, self.window = event["id"], event["delay"], event["window"]
        except (ValueError, KeyError, TypeError):
            return self._end(UnexpectedReply(f"a message is not a qlstm server's: {bytes(message[:200])!r}"))
        if kind == "error":  # A `set` is checked before it is sent, so an error is always the last message.
            self._end(error_from(None, event))
        elif kind == "done":
            self._end(None)
        elif not self._ready.done():
            self._ready.set_result(None)
        else:
            self._receiver.on_event(event)

    def _end(self, error: QlstmError | None) -> None:
        self.close()
        if self._ready.done():
            self._receiver.on_end(error)
        else:
            self._ready.set_result(error)


def _failure(settings: Settings, error: Exception) -> QlstmError:
    if isinstance(error, WSHandshakeError) and (response := error.response):
        return refusal(response.status, response.headers.get("content-type", ""), error.raw_body or b"")
    return settings.unreachable(error)
