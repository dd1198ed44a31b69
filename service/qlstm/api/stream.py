"""WebSocket /v1/stream: takes frames while there is room for them, and sends their replies in order."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from prometheus_client import Gauge
from starlette.types import Message, Receive, Scope, Send

from qlstm import wire
from qlstm.api import stream_frames
from qlstm.api.access import OWNER, Forbidden
from qlstm.api.endpoint import Service, error_fields
from qlstm.api.stream_progress import Progress
from qlstm.api.stream_uses import FIRST_OPERATIONS, MAX_IN_FLIGHT, Fields, Pending, Use
from qlstm.errors import InvalidInput, QlstmError

STALL_SECONDS = 60  # A peer that takes no reply, or sends no first frame, must not hold memory for ever.
STOPPING = "qlstm.stopping"  # The type of the message by which the server says that it shuts down
_POLICY_VIOLATION = 1008
_RESTARTING = 1012
_TRY_AGAIN = 1013


class StreamEndpoint:
    """The ASGI application of /v1/stream."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.held_bytes = 0  # Of all connections
        registry = service.sessions.metrics.registry
        self._connections = Gauge("qlstm_stream_connections", "Open stream connections", registry=registry)
        held = Gauge("qlstm_stream_bytes", "Frames taken and not yet answered, and their replies", registry=registry)
        held.set_function(lambda: self.held_bytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await receive()
        try:
            self.service.access.check_site(dict(scope["headers"]))
        except Forbidden as error:
            self.service.report(error)
            return await send({"type": "websocket.close"})
        # Sending raises an OSError once the peer has gone, and a stall raises TimeoutError, which is one too.
        with self._connections.track_inprogress(), suppress(OSError):
            await send({"type": "websocket.accept"})
            await _Connection(self, scope, receive, send).serve()


class _Taken(NamedTuple):
    """A frame that awaits its reply."""

    answer: Pending | QlstmError
    size: int


class _Connection:
    def __init__(self, endpoint: StreamEndpoint, scope: Scope, receive: Receive, send: Send) -> None:
        self._endpoint, self._service = endpoint, endpoint.service
        self._receive, self._send = receive, send
        self._scope = scope
        self._taken: asyncio.Queue[_Taken] = asyncio.Queue()
        self._in_flight = self._held_bytes = 0
        self._answered = asyncio.Event()
        self._stopping = False

    async def serve(self) -> None:
        use = await self._greet()
        if use is None:
            return
        progress = use.progress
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
            self._endpoint.held_bytes -= self._held_bytes
            while not self._taken.empty():
                if isinstance(answer := self._taken.get_nowait().answer, Pending):
                    _discard(answer)
        if reason is not None or self._stopping:
            code = _RESTARTING if self._stopping else _TRY_AGAIN
            async with asyncio.timeout(STALL_SECONDS):
                await self._send({"type": "websocket.close", "code": code, "reason": reason or ""})

    async def _greet(self) -> Use | None:
        async with asyncio.timeout(STALL_SECONDS):
            message = await self._receive()
        if message["type"] != "websocket.receive":
            return None
        try:
            operation, fields = stream_frames.decode(message, FIRST_OPERATIONS)
            owner = self._service.access.admit(dict(self._scope["headers"]), fields.pop("key", None))
            self._scope[OWNER] = owner
            if (ack := fields.pop("ack", None)) is not None and (type(ack) is not int or ack):
                raise InvalidInput("the first frame's ack is not 0; expected 0, or none", code="invalid_field")
            use = await FIRST_OPERATIONS[operation](self._service, owner, fields, ack is not None)
        except Exception as error:
            await self._reply(error_fields(self._service.report(error)))
            await self._send({"type": "websocket.close", "code": _POLICY_VIOLATION})
            return None
        try:
            await self._reply(use.greeting() | {"durable": 0})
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
        if message["type"] != "websocket.receive":
            self._stopping = message["type"] == STOPPING
            while self._stopping and self._in_flight:
                self._answered.clear()
                await self._answered.wait()
            return False
        size = len(message.get("bytes") or b"")
        answer: Pending | QlstmError
        use.progress.taken += 1
        try:
            operation, fields = stream_frames.decode(message, use.operations)
            if (ack := fields.pop("ack", None)) is not None:
                use.progress.acknowledge(ack)
            answer = await use.operations[operation](use, fields)
            size += answer.reply_bytes
        except Exception as error:
            answer = self._service.report(error)
        self._hold(1, size)
        self._taken.put_nowait(_Taken(answer, size))
        while isinstance(answer, Pending) and answer.alone and self._in_flight:
            self._answered.clear()
            await self._answered.wait()
        return True

    async def _write(self, progress: Progress) -> None:
        while True:
            await self._answer(await self._taken.get(), progress)

    async def _answer(self, taken: _Taken, progress: Progress) -> None:
        answer: Pending | Fields | QlstmError = taken.answer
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
        await self._reply(answer)
        self._hold(-1, -taken.size)
        self._answered.set()

    async def _reply(self, fields: Fields) -> None:
        async with asyncio.timeout(STALL_SECONDS):
            await self._send({"type": "websocket.send", "bytes": wire.encode_body(fields, wire.MSGPACK)})

    def _has_room(self) -> bool:
        """One frame always has room, so that stalled connections cannot stop the others."""
        limits = self._service.sessions.limits
        return not self._in_flight or (
            self._in_flight < MAX_IN_FLIGHT
            and self._held_bytes < limits.max_body_bytes
            and self._endpoint.held_bytes < limits.max_queue_bytes
        )

    def _hold(self, frames: int, size: int) -> None:
        self._in_flight += frames
        self._held_bytes += size
        self._endpoint.held_bytes += size


def _discard(pending: Pending) -> None:
    """The work still applies."""
    if not pending.work.cancel() and not pending.work.cancelled():
        pending.work.exception()  # Or asyncio would log it as never seen
