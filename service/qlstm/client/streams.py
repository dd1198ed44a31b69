"""Plans for the two uses of `/v1/stream`. docs/stream.md is the protocol."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, Generic, TypeVar

import msgpack
import numpy as np
from numpy.typing import ArrayLike

from qlstm import wire
from qlstm.client.calls import Array, Fields, as_tensor, new_id
from qlstm.client.errors import ConnectionFailed, Unavailable, UnexpectedReply, UnknownSession, error_from
from qlstm.client.plans import Connect, Disconnect, Plan, Receive, Send, Settings, T, back_off
from qlstm.client.positions import Numbered, Positions
from qlstm.errors import InvalidInput, QlstmError

PROTOCOL = 1

Result = TypeVar("Result")


class Status(IntEnum):
    """What became of one row of a packed frame."""

    OK = 0
    REPEATED = 1
    UNKNOWN_SESSION = 2
    STEP_MISMATCH = 3
    ANSWER_DROPPED = 4
    NOT_FINITE = 5
    DUPLICATE = 6
    OUT_OF_RANGE = 7
    PARTIAL_STEP = 8
    MODEL_MISMATCH = 9
    TOO_MANY_SESSIONS = 10
    INVALID_ID = 11


@dataclass(frozen=True)
class Rows:
    """The reply to a packed frame, row for row."""

    handles: Array
    status: Array
    steps: Array
    output: Array | None = None
    counts: Array | None = None  # After a chunk: how many of each row's outputs are real

    @property
    def ok(self) -> Array:
        applied: Array = self.status <= Status.REPEATED
        return applied

    def check(self) -> "Rows":
        """Raises the error of the first refused row, if there is one."""
        if len(refused := np.flatnonzero(~self.ok)):
            row = refused[0]
            code = next((status.name.lower() for status in Status if status == self.status[row]), "refused")
            message = f"{len(refused)} of {len(self.status)} rows were refused; the first is row {row}, for {code}"
            raise error_from(None, {"error": message, "code": code, "step": int(self.steps[row])})
        return self


@dataclass(eq=False)
class Frame(Generic[Result]):
    message: bytes
    read: Callable[[Fields], Result]  # From its reply to its result
    numbered: Numbered | None = None
    answered: bool = False
    outcome: Result | QlstmError = field(init=False)

    def result(self) -> Result:
        if isinstance(self.outcome, QlstmError):
            raise self.outcome
        return self.outcome


class StreamCore(Generic[Result]):
    """Frames in flight on one connection. All traffic passes `_post` and `_read_reply`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._positions = Positions()
        self._unanswered: deque[Frame[Any]] = deque()
        self._unread: deque[Frame[Result]] = deque()  # Those whose results are for `receive`
        self._greeting: Fields = {}
        self._connected = False

    @property
    def version(self) -> str:
        return str(self._greeting["version"])

    @property
    def pending(self) -> int:
        """Frames sent whose results `receive` has yet to give."""
        return len(self._unread)

    @property
    def _input_size(self) -> int:
        return int(self._greeting["input_size"])

    def _greet(self, **first: Any) -> Plan[Fields]:
        failures = 0
        while True:
            try:
                yield Connect()
                self._connected = True
                self._greeting = yield from self._ask(self._frame(dict, **first))
                if (found := self._greeting.get("protocol")) != PROTOCOL:
                    raise UnexpectedReply(f"the server speaks stream protocol {found}; expected {PROTOCOL}")
                return self._greeting
            except QlstmError as error:
                yield from self._disconnect()
                if not isinstance(error, Unavailable) or failures == self._settings.retries:
                    raise
            self._unanswered.clear()
            yield back_off(failures)
            failures += 1

    def _frame(self, read: Callable[[Fields], T], numbered: Numbered | None = None, **fields: Any) -> Frame[T]:
        message = wire.encode_body(fields, wire.MSGPACK)
        # The server would end the connection.
        if len(message) > (limit := self._greeting.get("max_frame_bytes", len(message))):
            text = f"the frame has {len(message)} bytes; expected at most {limit}, so send it in parts"
            raise error_from(413, {"error": text, "code": "too_large"})
        return Frame(message, read, numbered)

    def _post(self, frame: Frame[Any]) -> Plan[None]:
        self._unanswered.append(frame)
        yield from self._on_connection(Send(frame.message))

    def _read_reply(self) -> Plan[None]:
        message = yield from self._on_connection(Receive(awaited=bool(self._unanswered)))
        if message is None:
            return
        frame, reply = self._unanswered.popleft(), msgpack.unpackb(message)
        frame.answered = True
        if "error" not in reply:
            frame.outcome = frame.read(reply)
            return
        frame.outcome = error_from(None, reply)
        if (rows := frame.numbered) is not None:
            self._positions.settle(rows, np.zeros(len(rows.handles), bool), rows.offsets)

    def _on_connection(self, effect: Send | Receive) -> Plan[Any]:
        if not self._connected:
            raise ConnectionFailed("the stream's connection is closed; open another with the same ids to go on")
        try:
            return (yield effect)
        except ConnectionFailed:
            yield from self._disconnect()
            raise

    def _disconnect(self) -> Plan[None]:
        self._connected = False
        yield Disconnect()

    def _send(self, frame: Frame[Result]) -> Plan[None]:
        self._unread.append(frame)
        try:
            yield from self._post(frame)
        except ConnectionFailed:
            self._unread.remove(frame)
            raise

    def _receive(self) -> Plan[Result]:
        while not (self._unread and self._unread[0].answered):
            yield from self._read_reply()
        return self._unread.popleft().result()

    def _ask(self, frame: Frame[T]) -> Plan[T]:
        yield from self._post(frame)
        while not frame.answered:
            yield from self._read_reply()
        return frame.result()

    def _detach(self) -> Plan[None]:
        while self._connected and self._unanswered:
            yield from self._read_reply()
        yield from self._disconnect()

    def _close(self) -> Plan[None]:
        try:
            if self._connected:
                yield from self._delete_sessions()
        except QlstmError:
            yield from self._disconnect()
            raise
        yield from self._disconnect()

    def _delete_sessions(self) -> Plan[None]:
        raise NotImplementedError

    def _number(self, op: str, offsets: Array, values: int) -> tuple[Array, Array]:
        """The step or offset that each row names, and the offset that it will reach."""
        if op == "chunk":
            return offsets, offsets + values
        size = self._input_size
        # Both round up, so that a step never lands where a refused frame before it should have.
        steps = -(-offsets // size) if op == "step" and self._unanswered else offsets // size
        return steps, (steps + max(1, -(-values // size))) * size


class SimpleCore(StreamCore[Array]):
    id: str

    @property
    def offset(self) -> int:
        """The input values sent so far, which is where the next frame starts."""
        return int(self._positions.offsets(self._handle)[0])

    @property
    def next_step(self) -> int:
        return self.offset // self._input_size

    def _attach(self, model: str, session_id: str | None, version: str | None) -> Plan[None]:
        self.id = new_id() if session_id is None else session_id
        greeting = yield from self._greet(op="attach", id=self.id, model=model, version=version)
        self._handle = self._positions.add(np.array([0]), np.array([greeting["offset"]]))

    def _change(self, op: str, values: ArrayLike | None = None) -> Frame[Array]:
        row = self._positions.look_up(self._handle)
        fields: Fields = {} if values is None else {"input": as_tensor(values)}
        named, ends = self._number(op, row.offsets, np.size(fields.get("input", ())))
        fields["offset" if op == "chunk" else "step"] = int(named[0])

        def read(reply: Fields) -> Array:
            reached = reply.get("offset", reply["step"] * self._input_size)
            self._positions.settle(row, np.array([True]), np.array([reached]))
            if reply.get("output") is not None:
                return _array(reply, "output")
            # The type that other outputs will have, so that joining them does not widen codes.
            codes = op == "chunk" and fields["input"].itemsize == 1
            return np.empty((0, self._greeting["output_size"]), fields["input"].dtype if codes else np.float32)

        frame = self._frame(read, row, op=op, **fields)
        self._positions.expect(row, ends)
        return frame

    def _delete_sessions(self) -> Plan[None]:
        with suppress(UnknownSession):
            yield from self._ask(self._frame(dict, op="close"))


class PackedCore(StreamCore[Rows]):
    @property
    def max_rows(self) -> int:
        return int(self._greeting["max_rows"])

    def _hello(self, model: str, version: str | None) -> Plan[Fields]:
        return self._greet(op="hello", model=model, version=version)

    def _open(self, sessions: int | Sequence[str], create: bool) -> Plan[Rows]:
        if isinstance(sessions, str):
            raise InvalidInput("open was given one text; expected a list of ids, or a number of sessions")
        ids = [new_id() for _ in range(sessions)] if isinstance(sessions, int) else list(sessions)

        def read(reply: Fields) -> Rows:
            status, remote, steps, offsets = (_array(reply, name) for name in ("status", "handles", "steps", "offsets"))
            return Rows(self._positions.add(remote, offsets), status, steps)

        return (yield from self._in_parts(ids, lambda part: self._frame(read, op="open", ids=part, create=create)))

    def _change(self, op: str, handles: ArrayLike, values: ArrayLike | None = None) -> Frame[Rows]:
        rows = self._positions.look_up(_as_handles(handles))
        fields: Fields = {} if values is None else {"input": as_tensor(values)}
        named, ends = self._number(op, rows.offsets, np.size(fields.get("input", ())) // max(1, len(rows.handles)))
        fields["offsets" if op == "chunk" else "steps"] = named

        def read(reply: Fields) -> Rows:
            extras = {name: _array(reply, name) for name in ("output", "counts") if reply.get(name) is not None}
            result = Rows(rows.handles, _array(reply, "status"), _array(reply, "steps"), **extras)
            reached = _array(reply, "offsets") if "offsets" in reply else result.steps * self._input_size
            self._positions.settle(rows, result.ok, reached)
            return result

        frame = self._frame(read, rows, op=op, handles=rows.remote, **fields)
        self._positions.expect(rows, ends)
        return frame

    def _delete(self, handles: ArrayLike) -> Plan[Rows]:
        def frame_for(part: Array) -> Frame[Rows]:
            def read(reply: Fields) -> Rows:
                result = Rows(part, _array(reply, "status"), _array(reply, "steps"))
                self._positions.remove(part[result.status <= Status.UNKNOWN_SESSION])
                return result

            return self._frame(read, op="close", handles=self._positions.look_up(part).remote)

        return self._in_parts(_as_handles(handles), frame_for)

    def _delete_sessions(self) -> Plan[None]:
        while self._unanswered:  # An `open` that was cancelled may still add handles.
            yield from self._read_reply()
        yield from self._delete(self._positions.handles)

    def _in_parts(self, rows: Any, frame_for: Callable[[Any], Frame[Rows]]) -> Plan[Rows]:
        parts = [Rows(np.empty(0, np.int64), np.empty(0, np.uint8), np.empty(0, np.int64))]
        for start in range(0, len(rows), self.max_rows):
            parts.append((yield from self._ask(frame_for(rows[start : start + self.max_rows]))))
        handles, status, steps = zip(*((part.handles, part.status, part.steps) for part in parts), strict=True)
        return Rows(np.concatenate(handles), np.concatenate(status), np.concatenate(steps))


def _as_handles(handles: ArrayLike) -> Array:
    array = np.asarray(handles)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise InvalidInput(f"handles is {array.dtype} {list(array.shape)}; expected a row of integers from `open`")
    return array.astype(np.int64)


def _array(reply: Fields, name: str) -> Array:
    return wire.unpack_tensor(reply[name], name).copy()
