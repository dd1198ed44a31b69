"""One connection to /v1/stream: takes frames while there is room for them, and sends their replies in order."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

import msgpack
from websockets.frames import CloseCode

from qlstm import wire
from qlstm.api.service import Service, error_fields
from qlstm.api.stopping import FINISH_SECONDS
from qlstm.api.stream import frames
from qlstm.api.stream.conversation import MAX_IN_FLIGHT, Conversation, Fields, Reply
from qlstm.api.stream.packed import Packed
from qlstm.api.stream.progress import Progress
from qlstm.api.stream.simple import Simple
from qlstm.api.transport.memory import SMALL_BYTES, Account
from qlstm.api.transport.peers import Peer, RequestTimeout
from qlstm.api.transport.websocket import Payload, WebSocket
from qlstm.errors import InvalidInput, QlstmError
from qlstm.sessions.errors import OverLimit
from qlstm.sessions.messages import ModelView

if TYPE_CHECKING:
    from qlstm.api.stream.streams import Streams

T = TypeVar("T")
P = TypeVar("P", bound=Progress)

_FIRST_OPERATIONS: dict[str, Callable[["Connection", str, Fields], Awaitable[Conversation]]] = {
    "attach": Simple.attach,
    "hello": Packed.hello,
}
_PASSING_REFUSALS = ("too_many_connections", "at_capacity", "model_building")
# While a simple stream is far behind, its frames wait in the socket, and are taken in bursts.
_MOST_AHEAD, _LEAST_AHEAD = 16, 2
_pack = msgpack.Packer(default=wire.pack_tensor).pack


class Connection:
    """A usual frame goes from `on_message` to the Gatherer, and its reply from `complete` to the socket.

    Any other frame has a task, and no later frame is taken until that task has queued its work.
    """

    frames: Account  # Both are there once the stream is let in.
    replies: Account
    _progress: Progress

    def __init__(
        self, streams: "Streams", peer: Peer, headers: dict[bytes, bytes], on_lost: Callable[[Any], None]
    ) -> None:
        self.streams, self._peer, self._headers, self._on_lost = streams, peer, headers, on_lost
        self.service: Service = streams.service
        limits = self.service.sessions.limits
        self.socket = WebSocket(peer, self, limits.max_body_bytes, limits.max_request_seconds)
        self._most_bytes = limits.max_body_bytes
        self._observe = self.service.frame_seconds.observe
        self._conversation: Conversation | None = None
        self._waiting: deque[Reply] = deque()
        self._frame_bytes = 0  # Of the waiting replies
        self._leaving: Reply | None = None  # Sent, and still in the socket's buffer
        self._tasks: set[asyncio.Task[None]] = set()
        self._reply_sent: asyncio.Event | None = None
        self._acknowledges = self._has_begun = self._taking = self._stopping = self._ended = False
        self._is_far_ahead = False

    def begin(self, kind: type[P], model: ModelView) -> P:
        """From here on the connection is a stream, which may hold sessions."""
        self._progress = progress = kind(
            model, self.service.sessions.begin_stream(model), self._acknowledges, self.fail
        )
        self._has_begun = True
        self.streams.checkpointer.add(progress)
        return progress

    def complete(self, reply: Reply, answer: Fields | QlstmError) -> None:
        reply.answer = answer
        self._send_replies()

    def complete_later(
        self, reply: Reply, work: Awaitable[T], answer: Callable[[T], Awaitable[Fields | QlstmError]]
    ) -> None:
        queued = asyncio.ensure_future(work)

        async def finish() -> None:
            try:
                result = await answer(await queued)
            except Exception as error:
                result = self.service.report(error)
            self.complete(reply, result)

        # The work still applies if the connection ends. Its error is fetched, or asyncio would log it as never seen.
        self._start(finish()).add_done_callback(lambda _: queued.cancel() or queued.cancelled() or queued.exception())

    async def earlier_replies_sent(self) -> None:
        """For the frame that is being taken."""
        while len(self._waiting) > 1:
            self._reply_sent = asyncio.Event()
            await self._reply_sent.wait()
        self._reply_sent = None

    def fail(self, error: QlstmError) -> None:
        self.socket.close(CloseCode.SERVICE_RESTART if self._stopping else CloseCode.TRY_AGAIN_LATER, error.code)

    # What the WebSocket calls

    def on_message(self, message: Payload | None, size: int) -> None:
        if (conversation := self._conversation) is None:
            return self._take_slowly(self._greet(message))
        reply = Reply(size)
        self._waiting.append(reply)
        self._frame_bytes += size
        self._progress.taken += 1
        if size > frames.MAX_VALUES or type(message) is not bytes or not conversation.take_quickly(message, reply):
            self._take_slowly(self._take(conversation, message, reply))
        elif len(self._waiting) > 1:
            # Past SMALL_BYTES, each frame would take the slow way, just when the server can least afford it.
            self._is_far_ahead = len(self._waiting) >= _MOST_AHEAD or 2 * self.replies.held > SMALL_BYTES
            if not self._has_room():
                self.socket.hold()

    def on_oversized(self) -> None:
        if self._conversation is not None:
            return self.fail(OverLimit("the message has too many fragments"))
        self._refuse(OverLimit(f"the first frame has more than {SMALL_BYTES} bytes; expected only attach or hello"))

    def on_writable(self) -> None:
        if self._conversation is not None:
            if self._leaving is not None:
                self.replies.add(-self._leaving.reply_bytes)
                self._leaving = None
            self._send_replies()

    def on_stall(self) -> None:
        self.service.report(RequestTimeout("a stream stalled"))

    def on_end(self) -> None:
        self._ended, self._conversation = True, None
        self._waiting.clear()
        for task in self._tasks:
            task.cancel()
        if self._has_begun:
            self.streams.checkpointer.end(self._progress)

    def on_lost(self) -> None:
        if self.socket.frames is not None:
            self.frames.close()
            self.replies.close()
        self.service.peers.remove(self._peer)
        self._on_lost(self)

    # What uvicorn calls when the server stops

    def retire(self, within: float) -> None:
        """A stream is served until `shutdown`."""

    def shutdown(self) -> None:
        """The frames that were taken are answered first."""
        self._stopping = True
        if self._ended or self.socket.frames is None:
            self.socket.close(CloseCode.SERVICE_RESTART)
            self._peer.transport.close()
        else:
            asyncio.get_running_loop().call_later(FINISH_SECONDS, self.socket.evict)  # In time to save its sessions
            self._go_on()

    async def _greet(self, message: Payload | None) -> None:
        service = self.service
        try:
            operation, fields = frames.decode(message, _FIRST_OPERATIONS)
            owner = service.access.admit(self._headers, fields.pop("key", None))
            service.peers.admit(self._peer, owner)
            self.frames = self.socket.frames = Account(service.frames, owner)
            self.replies = self.socket.replies = Account(service.replies, owner)
            if (ack := fields.pop("ack", None)) is not None and (type(ack) is not int or ack):
                raise InvalidInput("the first frame's ack is not 0; expected 0, or none", code="invalid_field")
            self._acknowledges, self._headers = ack is not None, {}
            self._conversation = await _FIRST_OPERATIONS[operation](self, owner, fields)
        except Exception as error:
            return self._refuse(error)
        self.socket.send(_pack(self._conversation.greeting() | {"durable": 0}))

    def _refuse(self, error: Exception) -> None:
        self.socket.send(_pack(error_fields(self.service.report(error))))
        is_busy = isinstance(error, QlstmError) and error.code in _PASSING_REFUSALS
        self.socket.close(CloseCode.TRY_AGAIN_LATER if is_busy else CloseCode.POLICY_VIOLATION)

    async def _take(self, conversation: Conversation, message: Payload | None, reply: Reply) -> None:
        try:
            operation, fields = frames.decode(message, conversation.operations)
            if (ack := fields.pop("ack", None)) is not None:
                self._progress.acknowledge(ack)
            await conversation.operations[operation](conversation, fields, reply)
        except Exception as error:
            self.complete(reply, self.service.report(error))

    def _take_slowly(self, work: Coroutine[Any, Any, None]) -> None:
        self._taking = True
        self.socket.hold()
        self._start(work).add_done_callback(self._end_taking)

    def _end_taking(self, _: object) -> None:
        self._taking = False
        self._go_on()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _send_replies(self) -> None:
        waiting, socket, progress = self._waiting, self.socket, self._progress
        while waiting and socket.writable and self._leaving is None and (answer := waiting[0].answer) is not None:
            if isinstance(answer, QlstmError):
                if answer.status == 503 and self._acknowledges:  # Or the frames behind it would apply out of order
                    return self.fail(answer)
                answer = error_fields(answer)
            reply, answer["durable"] = waiting.popleft(), progress.durable
            reply.answer = None
            if reply.reply_bytes > SMALL_BYTES and "output" in answer:
                socket.send(*wire.split_msgpack_body(answer, "output"))
            else:
                socket.send(_pack(answer))
            if reply.reply_bytes:  # Only a step or a chunk has output.
                self._observe(perf_counter() - reply.arrived)
            progress.answered += 1
            if not self._acknowledges:
                progress.acknowledge(progress.answered)
            self._frame_bytes -= reply.frame_bytes
            self.frames.add(-reply.frame_bytes)
            if socket.writable:
                self.replies.add(-reply.reply_bytes)
            else:
                self._leaving = reply
            if self._reply_sent is not None:
                self._reply_sent.set()
        self._go_on()

    def _go_on(self) -> None:
        """Takes the next frame if there is room for it, or ends a stopping stream once all is answered."""
        if self._taking or self._ended:
            return
        is_idle = not self._waiting and self._leaving is None
        if self._stopping and is_idle:
            self.socket.close(CloseCode.SERVICE_RESTART)
        elif not self._stopping and (is_idle or self._has_room()):  # So that stalled connections cannot stop idle ones
            self.socket.release()
        else:
            self.socket.hold()

    def _has_room(self) -> bool:
        # A client that does not read may be sending all that it is allowed to.
        if self._is_far_ahead and len(self._waiting) > _LEAST_AHEAD and self.socket.writable:
            return False
        return (
            len(self._waiting) < MAX_IN_FLIGHT
            and self._frame_bytes + self.replies.held < self._most_bytes
            and self.frames.has_room(1)
        )
