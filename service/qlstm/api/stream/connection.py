"""WebSocket /v1/stream: takes frames while there is room for them, and sends their replies in order."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import Gauge
from starlette.types import Message, Receive, Scope, Send

from qlstm import wire
from qlstm.api.access import Forbidden
from qlstm.api.service import Service, error_fields
from qlstm.api.stream import frames as stream_frames
from qlstm.api.stream.progress import Progress
from qlstm.api.stream.uses import FIRST_OPERATIONS, MAX_IN_FLIGHT, Fields, Pending, Use
from qlstm.api.transport.link import LINK, OVERSIZED, SIZE, STOPPING, Link
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.transport.peers import PEER, TooManyConnections
from qlstm.errors import InvalidInput, QlstmError
from qlstm.sessions.errors import OverLimit

_POLICY_VIOLATION = 1008
_RESTARTING = 1012
_TRY_AGAIN = 1013


class StreamEndpoint:
    """The ASGI application of /v1/stream."""

    def __init__(self, service: Service) -> None:
        self.service = service
        registry = service.sessions.metrics.registry
        self._connections = Gauge("qlstm_stream_connections", "Open stream connections", registry=registry)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self.service.access.check_site(dict(scope["headers"]))
        except Forbidden as error:
            self.service.report(error)
            return await send({"type": "websocket.close"})
        # Sending raises an OSError once the peer has gone. The transport ends a peer that stalls.
        with self._connections.track_inprogress(), suppress(OSError):
            await send({"type": "websocket.accept"})
            await _Connection(self.service, scope, receive, send).serve()


class _Taken(NamedTuple):
    """A frame that awaits its reply."""

    answer: Pending | QlstmError
    frame_bytes: int
    reply_bytes: int


class _Connection:
    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service = service
        self._receive, self._send = receive, send
        self._scope = scope
        self._taken: asyncio.Queue[_Taken] = asyncio.Queue()
        self._link: Link = scope[LINK]
        self._in_flight = self._taken_bytes = 0
        self._reply_bytes = 0  # Of the frame being taken
        self._answered = asyncio.Event()
        self._stopping = False

    async def serve(self) -> None:
        use = await self._greet()
        if use is None:
            return
        progress, use.make_room = use.progress, self._make_room
        tasks = [asyncio.create_task(each) for each in (self._read(use), self._write(progress), progress.keep_saving())]
        reason = None
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        except QlstmError as error:
            reason = error.code
        finally:
            for task in tasks:
                task.cancel()
            progress.end()
            await asyncio.gather(*tasks, return_exceptions=True)
            while not self._taken.empty():
                if isinstance(answer := self._taken.get_nowait().answer, Pending):
                    _discard(answer)
        if reason is not None or self._stopping:
            code = _RESTARTING if self._stopping else _TRY_AGAIN
            await self._send({"type": "websocket.close", "code": code, "reason": reason or ""})

    async def _greet(self) -> Use | None:
        message = await self._receive()
        if message["type"] not in ("websocket.receive", OVERSIZED):
            return None
        try:
            if message["type"] == OVERSIZED:
                raise OverLimit(f"the first frame has more than {SMALL_BYTES} bytes; expected only attach or hello")
            operation, fields = stream_frames.decode(message, FIRST_OPERATIONS)
            owner = self._service.access.admit(dict(self._scope["headers"]), fields.pop("key", None))
            self._service.peers.admit(self._scope[PEER], owner)
            self._link.open(owner)
            if (ack := fields.pop("ack", None)) is not None and (type(ack) is not int or ack):
                raise InvalidInput("the first frame's ack is not 0; expected 0, or none", code="invalid_field")
            use = await FIRST_OPERATIONS[operation](self._service, owner, fields, ack is not None)
        except Exception as error:
            await self._send(_message(error_fields(self._service.report(error))))
            code = _TRY_AGAIN if isinstance(error, TooManyConnections) else _POLICY_VIOLATION
            await self._send({"type": "websocket.close", "code": code})
            return None
        try:
            await self._send(_message(use.greeting() | {"durable": 0}))
        except BaseException:
            use.progress.end()
            raise
        return use

    async def _read(self, use: Use) -> None:
        while await self._take(use, await self._receive()):
            while not self._has_room():
                self._answered.clear()
                await self._answered.wait()

    async def _take(self, use: Use, message: Message) -> bool:
        if message["type"] == OVERSIZED:
            raise OverLimit("the message has too many fragments")
        if message["type"] != "websocket.receive":
            self._stopping = message["type"] == STOPPING
            while self._stopping and self._in_flight:
                self._answered.clear()
                await self._answered.wait()
            return False
        self._reply_bytes = 0
        answer: Pending | QlstmError
        use.progress.taken += 1
        try:
            operation, fields = stream_frames.decode(message, use.operations)
            if (ack := fields.pop("ack", None)) is not None:
                use.progress.acknowledge(ack)
            answer = await use.operations[operation](use, fields)
        except Exception as error:
            answer = self._service.report(error)
        self._in_flight += 1
        self._taken_bytes += message[SIZE]
        self._taken.put_nowait(_Taken(answer, message[SIZE], self._reply_bytes))
        while isinstance(answer, Pending) and answer.alone and self._in_flight:
            self._answered.clear()
            await self._answered.wait()
        return True

    async def _make_room(self, reply_bytes: int) -> None:
        if (wait := self._link.replies.take(reply_bytes)) is not None:
            await wait
        self._reply_bytes += reply_bytes

    async def _write(self, progress: Progress) -> None:
        while True:
            answer, frame_bytes, reply_bytes = await self._taken.get()
            message = _message(await self._finish(answer, progress))
            del answer  # Or a peer that does not read would keep the outputs here too
            self._link.frames.add(-frame_bytes)
            self._taken_bytes -= frame_bytes
            await self._send(message)
            self._link.replies.add(-reply_bytes)
            self._in_flight -= 1
            self._answered.set()

    async def _finish(self, answer: Pending | Fields | QlstmError, progress: Progress) -> Fields:
        if isinstance(answer, Pending):
            try:
                answer = await answer.reply(await answer.work)
            except Exception as error:
                answer = self._service.report(error)
        progress.check_held()
        if isinstance(answer, QlstmError):
            if answer.status == 503 and progress.acknowledges:
                raise answer
            answer = error_fields(answer)
        answer["durable"] = progress.durable
        progress.note_answered()
        return answer

    def _has_room(self) -> bool:
        """With nothing in flight there is, so that stalled connections cannot stop the others."""
        frames, replies = self._link.frames, self._link.replies
        return not self._in_flight or (
            self._in_flight < MAX_IN_FLIGHT
            and self._taken_bytes + replies.held < self._service.sessions.limits.max_body_bytes
            and frames.has_room(1)
        )


def _message(fields: Fields) -> Message:
    return {"type": "websocket.send", "bytes": wire.encode_body(fields, wire.MSGPACK)}


def _discard(pending: Pending) -> None:
    """The work still applies."""
    if not pending.work.cancel() and not pending.work.cancelled():
        pending.work.exception()  # Or asyncio would log it as never seen
