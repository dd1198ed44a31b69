"""Carries a stream's frames over as many connections as it takes. docs/stream.md, "Resuming", is the protocol."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import msgpack
import numpy as np

from qlstm import wire
from qlstm.client.calls import Array, Fields
from qlstm.client.errors import (
    AT_CAPACITY,
    ConnectionFailed,
    Overloaded,
    Unavailable,
    UnexpectedReply,
    UnknownSession,
    error_from,
)
from qlstm.client.plans import Alone, Attempts, Connect, Disconnect, Plan, Receive, Send, Settings, T
from qlstm.client.positions import Numbered, Positions
from qlstm.errors import QlstmError

PROTOCOL = 1
_ACK_BYTES = 8  # By which a frame may grow when it is sent again
_FRAME_BYTES, _ROW_BYTES = 1024, 40  # Beside a message or its output: the client's records, or a reply's other fields

Result = TypeVar("Result")


@dataclass(eq=False)
class Link:
    """One connection."""

    socket: Any
    sent: int = 0
    answered: int = 0
    sent_ack: int = 0
    bytes_in_flight: int = 0

    @property
    def ack(self) -> int:
        return max(0, self.answered - 1)


@dataclass(eq=False)
class Frame(Generic[Result]):
    message: bytes
    read: Callable[[Fields], Result]  # From its reply to its result
    rows: Numbered | None
    barrier: bool  # Whether it waits for every earlier reply, so that its `ack` covers them
    link: Link | None  # Whose handles and `ack` the message holds
    ack: int
    reply_bytes: int = 0
    sends: int = 0
    number: int = 0  # On its latest connection
    answered: bool = False
    reached: Array | None = None  # The offset that it took each row to, or 0 if refused. None leaves nothing to replay.
    undo: Callable[[], None] | None = None  # Called if it is the first of a run of refused frames
    outcome: Result | QlstmError = field(init=False)

    @property
    def size(self) -> int:
        return len(self.message) + _FRAME_BYTES + (0 if self.rows is None else _ROW_BYTES * len(self.rows.handles))

    def result(self) -> Result:
        outcome = self.outcome
        del self.outcome  # The frame may be kept for longer than the user keeps its output.
        if isinstance(outcome, QlstmError):
            raise outcome
        return outcome


class StreamCore(Generic[Result]):
    """A frame moves from the backlog to those in flight, and once answered is kept until it is durable.

    Losing the connection puts them all back in the backlog. Whichever task is waiting for something does the next piece
    of I/O, and the state is whole at every `yield`, so tasks may share a stream and be cancelled.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._positions = Positions()
        self._backlog: deque[Frame[Any]] = deque()
        self._in_flight: deque[Frame[Any]] = deque()
        self._kept: deque[Frame[Any]] = deque()
        self._unread: deque[Frame[Result]] = deque()  # Those whose results are for `receive`
        self._kept_bytes = 0
        self._saving: Frame[Fields] | None = None
        self._greeting: Fields = {}
        self._link: Link | None = None
        self._socket: Any = None  # The latest, which may still be in its handshake
        self._attempts = Attempts(settings)
        self._loss: QlstmError | None = None  # Why the last connection ended
        self._ended: QlstmError | None = None
        self._names_offsets = True  # A resume says where each session was left, unless the server is too old for that.
        self.reconnects = 0
        self.replayed = 0
        self.clipped = 0  # Values that were beyond the model's calibrated range, so far

    @property
    def version(self) -> str:
        return str(self._greeting["version"])

    @property
    def pending(self) -> int:
        """Frames sent whose results `receive` has yet to give."""
        return len(self._unread)

    @property
    def kept_bytes(self) -> int:
        """The memory of frames that are answered but not yet durable."""
        return self._kept_bytes

    @property
    def _input_size(self) -> int:
        return int(self._greeting["input_size"])

    @property
    def _busy(self) -> bool:
        return bool(self._backlog or self._in_flight)

    def _begin(self, link: Link) -> Plan[None]:
        """Greets the server, and resumes the sessions that the stream has."""
        raise NotImplementedError

    def _delete_sessions(self) -> Plan[None]:
        raise NotImplementedError

    def _explain(self, frame: Frame[Any], refusal: Fields) -> QlstmError:
        return error_from(None, refusal)

    def _frame(
        self, read: Callable[[Fields], T], rows: Numbered | None = None, *, barrier: bool = False, **fields: Any
    ) -> Frame[T]:
        ack = self._link.ack if self._link else 0
        message = wire.encode_body({**fields, "ack": ack}, wire.MSGPACK)
        # The server would end the connection.
        if len(message) > (limit := self._greeting["max_frame_bytes"] - _ACK_BYTES):
            text = f"the frame has {len(message)} bytes; expected at most {limit}, so send it in parts"
            raise error_from(413, {"error": text, "code": "too_large"})
        frame = Frame(message, read, rows, barrier, self._link, ack)
        if rows is not None and "input" in fields:
            steps = fields["input"].size // self._input_size + len(rows.handles)
            frame.reply_bytes = 4 * steps * self._greeting["output_size"]
        return frame

    def _send(self, frame: Frame[Result]) -> Plan[None]:
        self._queue(frame)
        self._unread.append(frame)
        try:
            while not frame.sends:
                yield from self._work()
        except QlstmError:
            self._unread.remove(frame)
            raise

    def _receive(self) -> Plan[Result]:
        while not (self._unread and self._unread[0].answered):
            yield from self._work()
        return self._unread.popleft().result()

    def _ask(self, frame: Frame[T]) -> Plan[T]:
        self._queue(frame)
        while not frame.answered:
            yield from self._work()
        return frame.result()

    def _drain(self) -> Plan[None]:
        while self._busy:
            yield from self._work()

    def _sync(self) -> Plan[None]:
        yield from self._ask(self._frame(dict, op="sync", barrier=True))

    def _detach(self) -> Plan[None]:
        return self._finish(self._sync() if self._busy or self._kept else self._sync_idle())

    def _sync_idle(self) -> Plan[None]:
        """All is saved, but a server that has crashed since must learn that, or it would report lost steps."""
        with suppress(UnknownSession):
            yield from self._sync()

    def _close(self) -> Plan[None]:
        return self._finish(self._delete_sessions())

    def _finish(self, last: Plan[None]) -> Plan[None]:
        closed = ConnectionFailed("the stream is closed; open another with the same ids to go on")
        try:
            if not self._ended:
                yield from last
        except QlstmError:
            yield from self._end(closed)
            raise
        yield from self._end(closed)

    def _end(self, reason: QlstmError) -> Plan[None]:
        polite, self._link, self._ended = self._link is not None, None, self._ended or reason
        for frames in (self._backlog, self._in_flight, self._kept):
            frames.clear()
        self._kept_bytes = 0
        yield from self._hang_up(polite=polite)

    def _hang_up(self, *, polite: bool = False) -> Plan[None]:
        socket, self._socket = self._socket, None
        if socket is not None:
            yield Disconnect(socket, polite)

    def _queue(self, frame: Frame[Any]) -> None:
        if self._ended:
            raise self._ended.with_traceback(None)
        if self._kept_bytes > self._settings.replay_bytes and (self._saving is None or self._saving.answered):
            self._saving = self._frame(dict, op="sync", barrier=True)
            self._backlog.append(self._saving)
        self._backlog.append(frame)

    def _work(self) -> Plan[None]:
        """Connects, sends one frame or takes one reply."""
        if self._ended:
            raise self._ended.with_traceback(None)
        if (link := self._link) is None:
            yield Alone(self._connect())
            return
        try:
            if self._backlog and self._has_room(link, self._backlog[0]):
                yield from self._transmit(link, self._backlog.popleft())
            elif (message := (yield Receive(link.socket, bool(self._in_flight)))) is not None and link is self._link:
                self._take_reply(link, msgpack.unpackb(message))
        except (ConnectionFailed, Overloaded) as error:
            if link is self._link:
                self._drop_link(error)

    def _drop_link(self, loss: QlstmError | None) -> None:
        self._backlog = self._kept + self._in_flight + self._backlog
        self._kept, self._in_flight, self._kept_bytes = deque(), deque(), 0
        self._link, self._loss = None, loss

    def _has_room(self, link: Link, frame: Frame[Any]) -> bool:
        """Past these limits the server stops reading, and a blocking send that is held back stops receiving."""
        return not self._in_flight or (
            not frame.barrier
            and len(self._in_flight) < self._greeting["max_in_flight"]
            and link.bytes_in_flight + frame.size + frame.reply_bytes < self._greeting["max_frame_bytes"]
        )

    def _transmit(self, link: Link, frame: Frame[Any]) -> Plan[None]:
        message = frame.message
        if frame.link is not link or frame.barrier or frame.ack < link.sent_ack:
            message, frame.ack = self._rewrite(link, frame), link.ack
        self.replayed += frame.sends > 0
        frame.sends, frame.number = frame.sends + 1, link.sent
        link.sent, link.sent_ack = link.sent + 1, frame.ack
        link.bytes_in_flight += frame.size + frame.reply_bytes
        self._in_flight.append(frame)
        yield Send(link.socket, message)

    def _rewrite(self, link: Link, frame: Frame[Any]) -> bytes:
        """The frame for this connection. One that was answered keeps only the rows that the resume points lack."""
        fields = {**msgpack.unpackb(frame.message), "ack": link.ack}
        if frame.rows is not None and "handles" in fields:
            fields["handles"] = self._positions.look_up(frame.rows.handles).remote
            if frame.reached is not None:
                lacking = self._positions.lacking(frame.rows.handles, frame.reached)
                fields["handles"] = fields["handles"][lacking]
                for name in fields.keys() & {"input", "steps", "offsets"}:
                    fields[name] = wire.unpack_tensor(fields[name], name)[lacking]
        return wire.encode_body(fields, wire.MSGPACK)

    def _take_reply(self, link: Link, reply: Fields) -> None:
        frame = self._in_flight.popleft()
        link.answered += 1
        link.bytes_in_flight -= frame.size + frame.reply_bytes
        if self._loss and not (frame.answered and self._busy):
            self._attempts, self._loss = Attempts(self._settings), None
        if not frame.answered:
            frame.answered = True
            frame.outcome = self._explain(frame, reply) if "error" in reply else frame.read(reply)
            del frame.read  # It refers to the frame, which must not wait for the cycle collector.
            if "error" in reply and (rows := frame.rows) is not None:
                if frame.undo and (self._positions.look_up(rows.handles).epochs == rows.epochs).all():
                    frame.undo()
                self._positions.settle(rows, np.zeros(len(rows.handles), bool), rows.offsets)
            frame.undo = None
        if frame.reached is not None:
            self._kept.append(frame)
            self._kept_bytes += frame.size
        while self._kept and self._kept[0].number <= reply["durable"]:
            self._kept_bytes -= self._kept.popleft().size

    def _connect(self) -> Plan[None]:
        """Attempts count on until a connection has got somewhere, since a failing server may well accept them."""
        resuming = bool(self._greeting)
        while not (self._link or self._ended):
            yield from self._hang_up()
            try:
                if self._loss:
                    yield self._attempts.after(self._loss)
            except QlstmError as error:
                yield from self._end(error)
                raise
            try:
                self._socket = yield Connect()
                link = Link(self._socket)
                yield from self._begin(link)
            except (Unavailable, Overloaded) as error:
                self._loss = error
                if isinstance(error, Overloaded) and error.code != AT_CAPACITY and not resuming:
                    yield from self._end(error)
                    raise
            except QlstmError as error:
                if not (resuming and self._names_offsets and error.code == "invalid_field"):
                    yield from self._end(error)
                    raise
                self._names_offsets = False
            else:
                if self._ended:  # By another task, meanwhile
                    return (yield from self._hang_up())
                self._link = link
                self.reconnects += resuming
                self._backlog = deque(frame for frame in self._backlog if self._is_needed(frame))
                if not self._backlog:
                    self._attempts, self._loss = Attempts(self._settings), None

    def _is_needed(self, frame: Frame[Any]) -> bool:
        if frame.rows is None or frame.reached is None:
            return True
        return bool(self._positions.lacking(frame.rows.handles, frame.reached).any())

    def _greet(self, link: Link, **first: Any) -> Plan[Fields]:
        greeting = yield from self._exchange(link, **first)
        if (found := greeting.get("protocol")) != PROTOCOL:
            raise UnexpectedReply(f"the server speaks stream protocol {found}; expected {PROTOCOL}")
        self._greeting = greeting
        self._settings.reached = True
        return greeting

    def _exchange(self, link: Link, **fields: Any) -> Plan[Fields]:
        """One frame and its reply, on a connection that no other task has yet."""
        link.sent, link.sent_ack = link.sent + 1, link.ack
        yield Send(link.socket, wire.encode_body({**fields, "ack": link.ack}, wire.MSGPACK))
        reply: Fields = msgpack.unpackb((yield Receive(link.socket, True)))
        link.answered += 1
        if "error" in reply:
            raise error_from(None, reply)
        return reply
