"""A call on a WebSocket: audio in binary messages, and JSON in text ones."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from time import perf_counter

import msgspec
from websockets.frames import CloseCode

from qlstm.api.access import Unauthorized
from qlstm.api.audio.call import Call
from qlstm.api.audio.formats import FILE_HEADER
from qlstm.api.audio.query import AudioQuery
from qlstm.api.service import Service, error_fields
from qlstm.api.timing import Pace
from qlstm.api.transport.peers import RequestTimeout
from qlstm.api.transport.websocket import Payload, WebSocket
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model.turns import Event
from qlstm.sessions.errors import OverLimit, Unavailable
from qlstm.sessions.messages import SHORT_STEPS

MOST_MESSAGE_BYTES = 16 << 20
_MOST_UNANSWERED = 64
_FLAT_OUT_STEPS = 64  # In a row of a call that is not live
_HEADER_BYTES = 12


class CallSocket:
    """`answer` finishes the handshake: with None once the call is open, or else with the reason that it is refused."""

    def __init__(
        self,
        service: Service,
        socket: WebSocket,
        owner: str,
        query: AudioQuery,
        answer: Callable[[Exception | None], None],
    ) -> None:
        self._service, self._socket, self._call = service, socket, Call(service, owner, query, self)
        self._frames, _ = socket.admit(service.frames, service.replies, owner, self)
        self._pace, self._owner = Pace(self.on_progress), owner
        self._models: list[str] = []  # Once the call is open
        self._has_filter, self._byte_seconds = query.filter is not None, 1 / (self._call.rate * self._call.frame_bytes)
        self._unanswered: deque[tuple[int, float]] = deque()  # Each message's size, and when it was due
        self._head: bytes | None = b""  # The audio's first bytes, until it is clear that they are no file's header
        self._has_ended = False  # The caller has sent `end`.
        socket.hold()
        self._opening: asyncio.Task[None] | None = asyncio.create_task(self._open(query, answer))

    async def _open(self, query: AudioQuery, answer: Callable[[Exception | None], None]) -> None:
        call = self._call
        try:
            await call.open(is_live=True)
        except Exception as error:
            return answer(error)
        finally:
            self._opening = None
        answer(None)
        self._models = [name for name in (query.filter, query.detect, query.transcribe) if name is not None]
        self._observe = self._service.model_seconds["frame", self._models[0]].observe
        self._pace.least_period = call.period
        self._pace.sessions, self._service.live.paces[call.number] = call.sessions, self._pace
        self.on_event(
            {"type": "ready", "id": self._socket.peer.request_id.decode(), "delay": call.delay, "window": call.window}
        )
        self._socket.release()

    def on_message(self, message: Payload | str, size: int) -> None:
        if self._has_ended or isinstance(message, str):
            self._frames.add(-size)
            return self._obey(message) if isinstance(message, str) and not self._has_ended else None
        call, pace, unanswered = self._call, self._pace, self._unanswered
        unanswered.append((size, pace.arrive(perf_counter(), size * self._byte_seconds, not unanswered)))
        call.most_steps = _FLAT_OUT_STEPS if pace.is_flat_out else SHORT_STEPS
        try:
            if self._head is not None:
                self._check_head(self._head + message[:_HEADER_BYTES])
            call.feed(message)
        except InvalidInput as error:
            return self.fail(error)
        self.on_progress()

    def on_progress(self) -> None:
        call, socket, pace, unanswered = self._call, self._socket, self._pace, self._unanswered
        while unanswered and socket.writable and (reply := call.take(unanswered[0][0])) is not None:
            size, due = unanswered.popleft()
            if self._has_filter:
                socket.send(reply)
            pace.answered_at, pace.answered_due = perf_counter(), due
            self._observe(pace.delay)
            self._frames.add(-size)
        if self._has_ended:
            if not unanswered and socket.writable and call.has_heard_all:
                self.on_event({"type": "done", "clipped": call.clipped} if call.clipped else {"type": "done"})
                socket.close(CloseCode.NORMAL_CLOSURE)
        elif call.has_room and socket.writable and len(unanswered) < _MOST_UNANSWERED and not pace.must_wait:
            if socket.is_held:
                socket.release()
        else:
            socket.hold()

    def on_event(self, event: Event) -> None:
        self._socket.send_text(msgspec.json.encode(event))

    def fail(self, error: QlstmError) -> None:
        if self._opening is not None:  # There is no WebSocket yet.
            return self._socket.evict()
        self._tell_error(error)
        if isinstance(error, InvalidInput | OverLimit | Unauthorized):
            self._socket.close(CloseCode.POLICY_VIOLATION, error.code)
        else:
            self._socket.close(
                CloseCode.SERVICE_RESTART if self._service.draining else CloseCode.TRY_AGAIN_LATER, error.code
            )

    def on_writable(self) -> None:
        if self._opening is None:
            self.on_progress()

    def on_stall(self) -> None:
        self._service.report(RequestTimeout("a call stalled"), self._socket.peer)

    def on_stop(self) -> None:
        self.fail(Unavailable("the server is shutting down; call again"))

    def on_end(self) -> None:
        if self._opening is not None:
            self._opening.cancel()
        self._service.live.paces.pop(self._call.number, None)
        del self._pace.resume  # The two refer to each other.
        self._call.close()
        if self._models:
            self._service.log_end("call", self._socket, self._owner, self._models)

    def _obey(self, text: str) -> None:
        """Carriers send text of their own, which is ignored."""
        fields = None
        with suppress(msgspec.DecodeError, RecursionError):
            fields = msgspec.json.decode(text)
        kind = fields.get("type") if isinstance(fields, dict) else None
        if kind == "end":
            self._has_ended = True
            self._unanswered.append((size := self._call.end(), perf_counter()))
            self._frames.add(size)
        elif kind == "set" and isinstance(fields, dict):
            strength = fields.get("strength")
            if (
                fields.keys() == {"type", "strength"}
                and type(strength) in (int, float)
                and 0 <= fields["strength"] <= 1
            ):
                self._call.strength = fields["strength"]
            else:
                self._tell_error(
                    InvalidInput("set has changed nothing; expected only a strength from 0 to 1", code="invalid_field")
                )
        self.on_progress()

    def _tell_error(self, error: QlstmError) -> None:
        self.on_event({"type": "error", **error_fields(self._service.report(error, self._socket.peer))})

    def _check_head(self, head: bytes) -> None:
        self._head = head if len(head) < _HEADER_BYTES else None
        if FILE_HEADER.match(head):
            remedy = "expected samples alone. Leave the header out, or POST the file to /v1/audio"
            raise InvalidInput(f"the audio starts with the header of a WAV or other file; {remedy}", code="wrong_type")
