"""A connection to /v1/stream: takes frames while there is room for them, and sends their replies in order."""

import asyncio
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from time import perf_counter
from typing import Any, ClassVar

import msgspec
import numpy as np
from websockets.frames import CloseCode

from qlstm import wire
from qlstm.api.access import Unauthorized
from qlstm.api.ports import ReplyForm, check_sample_rate, join_inputs
from qlstm.api.schemas import check_one_input
from qlstm.api.service import PASSING_STATUSES, Service, error_fields
from qlstm.api.stream import frames
from qlstm.api.timing import Pace
from qlstm.api.transport.memory import SMALL_BYTES
from qlstm.api.transport.peers import RequestTimeout
from qlstm.api.transport.websocket import Payload, WebSocket
from qlstm.errors import InvalidInput, QlstmError
from qlstm.model import Array
from qlstm.sessions.errors import AtCapacity, OverLimit
from qlstm.sessions.messages import Integers, ModelView

Fields = dict[str, Any]

PROTOCOL = 1
MAX_IN_FLIGHT = 64
ROW_BYTES = 41  # A row's status, steps, offset, count and clipped values in a reply
_pack = msgspec.msgpack.Encoder(enc_hook=wire.pack_tensor).encode


class Reply:
    """A frame's place among the replies, and the memory that it holds until its reply is sent."""

    __slots__ = ("answer", "arrived", "due", "frame_bytes", "number", "received_at", "reply_bytes")

    def __init__(self, number: int, frame_bytes: int, received_at: float) -> None:
        self.number, self.frame_bytes, self.reply_bytes, self.received_at = number, frame_bytes, 0, received_at
        self.arrived = self.due = perf_counter()  # A live frame is due when its caller's clock made it.
        self.answer: Fields | QlstmError | None = None


class Stream(ABC):
    """What the simple and the packed use share. It listens to a WebSocket from its first frame on.

    Frames count from 0. A session's resume point is never before frame `durable`, nor after frame `acked`.
    """

    decoder: ClassVar[frames.Decoder[Any]]
    operations: ClassVar[dict[type[frames.Frame], Callable[[Any, Any, Reply], None]]]  # Each completes its reply later.
    view: ModelView  # It is there once the stream has begun.

    def __init__(self, service: Service, socket: WebSocket, owner: str, first: frames.First) -> None:
        self.service, self.engine, self.socket, self.owner = service, service.engine, socket, owner
        self.frames, self.replies = socket.admit(service.frames, service.replies, owner, self)
        self.number = 0  # The engine's name for it, once it has begun
        self.acknowledges = first.ack is not None
        self.taken = self.answered = self.acked = self.durable = 0
        self.changed = 0  # The last frame that may have changed a session
        self.pace = Pace(self._go_on)
        self.waiting: deque[Reply] = deque()
        self.has_ended = False
        self._most_bytes = service.limits.max_body_bytes
        self._leaving: Reply | None = None  # Sent, and still in the socket's buffer
        self._tasks: set[asyncio.Task[None]] = set()
        self._is_taking = False  # A task is still queueing the latest frame, and no other may be taken.
        self._progressed: asyncio.Event | None = None
        self._farewell: tuple[int, str] | None = None  # The close that follows the replies to the frames taken
        self.take_slowly(None, self._greet(first))

    @abstractmethod
    async def start(self, first: Any) -> Fields:
        """Calls `begin`, and gives this use's own part of the greeting."""

    def begin(self, view: ModelView, sample_rate: int | None) -> None:
        check_sample_rate(view.model, sample_rate)
        self.view, self.model = view, view.model
        self._observe = self.service.model_seconds["frame", view.name].observe
        self.number = self.engine.begin_stream(self, view, self.owner, self.acknowledges)
        self.service.live.paces[self.number] = self.pace

    @abstractmethod
    def leave(self) -> None:
        """The connection has ended. It calls `end` once the engine has all the frames that were taken."""

    def end(self, withheld: Integers) -> None:
        """`withheld` are sessions with unacknowledged steps. The client will replay those, so they are not saved."""
        self.engine.notify.end_stream(self.number, withheld)

    def fail(self, error: QlstmError) -> None:
        """A stream that is ended to make room first gets the replies to the frames that were taken."""
        if isinstance(error, AtCapacity):
            self._farewell, self.pace.sessions = self._farewell or (CloseCode.TRY_AGAIN_LATER, error.code), 0
            self._go_on()
        elif isinstance(error, Unauthorized):
            self.socket.close(CloseCode.POLICY_VIOLATION, self.report(error).code)
        else:
            self.socket.close(self._farewell[0] if self._farewell else CloseCode.TRY_AGAIN_LATER, error.code)

    def report(self, error: Exception) -> QlstmError:
        return self.service.report(error, self.socket.peer)

    # Frames

    def on_message(self, message: Payload | str, size: int) -> None:
        self.taken += 1
        self.waiting.append(reply := Reply(self.taken, size, self.socket.received_at))
        try:
            frame = self.decoder.decode(message)
            if (ack := frame.ack) is not None:
                if not 0 <= ack <= self.answered:
                    expected = f"the number of an answered frame, from 0 to {self.answered}"
                    raise InvalidInput(f"ack is {ack}; expected {expected}", code="invalid_field")
                if ack > self.acked:
                    self.acked = ack
            self.operations[type(frame)](self, frame, reply)
        except Exception as error:
            self.complete(reply, self.report(error))
        if self.pace.must_wait or (len(self.waiting) > 1 and not self.has_room()):
            self.socket.hold()

    def take_slowly(self, reply: Reply | None, work: Coroutine[Any, Any, None]) -> None:
        """No later frame is taken until `work` is done."""

        def go_on(_: object) -> None:
            self._is_taking = False
            self._go_on()

        self._is_taking = True
        self.socket.hold()
        self.follow(reply, work).add_done_callback(go_on)

    def follow(self, reply: Reply | None, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Runs `work` until the connection ends. What it raises is the reply."""

        def settle(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            if not task.cancelled() and isinstance(error := task.exception(), Exception) and reply is not None:
                self.complete(reply, self.report(error))

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(settle)
        return task

    async def wait_until(self, condition: Callable[[], bool]) -> None:
        """For the frame that is being taken. The condition is tested whenever a reply is complete."""
        while not condition():
            self._progressed = asyncio.Event()
            await self._progressed.wait()
        self._progressed = None

    def sync(self, frame: frames.Sync, reply: Reply) -> None:
        async def save() -> None:
            await self.wait_until(lambda: len(self.waiting) == 1)
            if self.changed > self.durable:
                await self.engine.call.sync(self.number)
            self.durable = reply.number
            self.complete(reply, {})

        self.note_ack()
        if self.acknowledges and self.acked < reply.number - 1:
            self.complete(reply, {})
        else:
            self.take_slowly(reply, save())

    def note_ack(self) -> None:
        """For a frame without rows, which would otherwise carry its `ack` to the engine."""
        self.engine.notify.note_ack(self.number, self.acked)

    async def read_input(self, frame: frames.Input, *, is_chunk: bool) -> Array:
        """All ports, as they were sent."""
        check_one_input(frame)
        if frame.input is not None:
            return frame.input.array("input")
        named = {name: each.array(f"inputs[{name[:40]!r}]") for name, each in (frame.inputs or {}).items()}
        return await join_inputs(self.service.codec, self.model, named, chunk=is_chunk)

    def reply_form(self, frame: frames.Input, values: Array) -> ReplyForm:
        check_sample_rate(self.model, frame.sample_rate)
        return ReplyForm(self.model, values, frame.output_dtype, frame.by_name, frame.inputs is not None)

    def reply_size(self, rows: int, length: int, form: ReplyForm) -> int:
        """The bytes of the reply to so many rows of `length` values."""
        steps, limits = rows * -(-length // self.model.input.size), self.service.limits
        size = form.count(steps) * form.itemsize + rows * ROW_BYTES
        if size > limits.max_body_bytes:
            message = f"the reply would take {size} bytes and the limit is {limits.max_body_bytes} (--max-body-bytes)"
            raise OverLimit(f"{message}; send the input in several frames")
        if steps > limits.max_steps:
            message = f"the input has {steps} steps and the limit is {limits.max_steps} (--max-steps)"
            raise OverLimit(f"{message}; send it in parts", code="too_many_steps")
        return size

    async def reserve(self, reply: Reply, size: int) -> None:
        """Waits for the memory of a reply."""
        granted: Awaitable[None] | None = self.replies.take(size)
        if granted is not None:
            await granted
        reply.reply_bytes = size

    def has_room(self) -> bool:
        return (
            len(self.waiting) < MAX_IN_FLIGHT
            and self.frames.held + self.replies.held < self._most_bytes
            and self.frames.has_room(1)
        )

    # Replies

    def complete(self, reply: Reply, answer: Fields | QlstmError) -> None:
        reply.answer = answer
        self.send_replies()

    def send_replies(self) -> None:
        waiting, socket = self.waiting, self.socket
        while waiting and (answer := waiting[0].answer) is not None and socket.writable and self._leaving is None:
            if isinstance(answer, QlstmError):
                if answer.status == 503 and self.acknowledges:  # Or the frames behind it would apply out of order
                    return self.fail(answer)
                answer = error_fields(answer)
                self.note_ack()
            reply, answer["durable"] = waiting.popleft(), self.durable
            if reply.reply_bytes > SMALL_BYTES and "output" in answer:
                socket.send(*wire.split_msgpack_body(answer, "output"))
            else:
                socket.send(_pack(answer))
            reply.answer, self.answered = None, reply.number
            if reply.reply_bytes:  # Only a step or a chunk has output.
                now = perf_counter()
                self._observe(now - reply.received_at)
                self.pace.answered_at, self.pace.answered_due = now, reply.due
            if not self.acknowledges:
                self.acked = reply.number
            self.frames.add(-reply.frame_bytes)
            if socket.writable:
                self.replies.add(-reply.reply_bytes)
            else:
                self._leaving = reply
        if self._progressed is not None:
            self._progressed.set()
        if socket.is_held:
            self._go_on()

    def on_writable(self) -> None:
        if self._leaving is not None:
            self.replies.add(-self._leaving.reply_bytes)
            self._leaving = None
        self.send_replies()

    def _go_on(self) -> None:
        """Takes the next frame if there is room for it, or closes a stream that is to end once all is answered."""
        if self._is_taking or self.has_ended:
            return
        is_idle = not self.waiting and self._leaving is None
        if self._farewell is not None and is_idle:
            self.socket.close(*self._farewell)
        # An idle stream always has room, so that stalled connections cannot stop it.
        elif self._farewell is None and not self.pace.must_wait and (is_idle or self.has_room()):
            self.socket.release()
        else:
            self.socket.hold()

    # The connection

    async def _greet(self, first: frames.First) -> None:
        try:
            own = await self.start(first)
        except Exception as error:
            return refuse(self.service, self.socket, error)
        model, view = self.model, self.view
        greeting = {
            "protocol": PROTOCOL,
            "model": view.name,
            "version": view.version,
            "input_size": model.input.size,
            "output_size": model.output.size,
            "inputs": [port.describe() for port in model.inputs],
            "outputs": [port.describe() for port in model.outputs],
            "sample_rate": model.sample_rate,
            "gives_audio": model.gives_audio,
            "gives_tokens": bool(model.tokens),
            "lag": model.lag,
            "max_rows": view.max_rows,
            "max_frame_bytes": self._most_bytes,
            "max_in_flight": MAX_IN_FLIGHT,
            "durable": 0,
        }
        self.socket.send(_pack(greeting | own))

    def on_stall(self) -> None:
        self.report(RequestTimeout("a stream stalled"))

    def on_stop(self) -> None:
        self._farewell = CloseCode.SERVICE_RESTART, ""
        self._go_on()

    def on_end(self) -> None:
        self.has_ended = True
        self.waiting.clear()
        del self.pace.resume  # The two refer to each other.
        for task in self._tasks:
            task.cancel()
        if self.number:
            del self.engine.streams[self.number], self.service.live.paces[self.number]
            self.leave()
            self.service.log_end("stream", self.socket, self.owner, [self.view.name])


def refuse(service: Service, socket: WebSocket, error: Exception) -> None:
    """Answers a first frame with an error, and closes."""
    shown = service.report(error, socket.peer)
    socket.send(_pack(error_fields(shown)))
    socket.close(CloseCode.TRY_AGAIN_LATER if shown.status in PASSING_STATUSES else CloseCode.POLICY_VIOLATION)


def wrong_shape(values: Array, expected: str) -> InvalidInput:
    return InvalidInput(f"input has shape {list(np.shape(values))}; expected {expected}", code="wrong_shape")
