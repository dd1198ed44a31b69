"""Packed frames on one connection. Sessions keep to their frame, and those of a frame fall due together."""

import math
import struct
import time
from collections import deque
from functools import partial

import numpy as np

from qlstm import wire
from qlstm.bench.load import PREPARED, Share, choose_samples, wait_until
from qlstm.bench.socket import Socket
from qlstm.bench.tally import Sample, Tally, Window
from qlstm.client.calls import Array, Fields
from qlstm.client.errors import AT_CAPACITY, Overloaded
from qlstm.errors import QlstmError

LEAST_IN_FLIGHT = 2  # Flat out. With fewer frames than this, sessions send their next step without waiting.
BACKLOG_PERIODS = 4  # Later frames wait here, so that a run on an overloaded server still ends on time.
_SESSION_LIMIT = 10  # A row's status
_ACK = struct.Struct(">I")
_ACK_FIELD_BYTES = len(b"\xa3ack\xce") + _ACK.size


class Group:
    """The sessions of one frame. Its messages are made once, and only their numbers are written again."""

    def __init__(self, share: Share, sessions: range, handles: Array, inputs: Array) -> None:
        self.sessions, self.samples = sessions, dict[int, Sample]()
        self._share, self._sent, self._answered = share, 0, 0
        op, self._position, self._stride = (
            ("chunk", "offsets", share.frame_values) if share.load.chunks else ("step", "steps", 1)
        )
        numbers = {self._position: np.zeros(len(sessions), np.int64), "ack": 2**32 - 1}
        frames = ({"op": op, "handles": handles, "input": inputs[:, n], **numbers} for n in range(PREPARED))
        self._messages = [bytearray(wire.encode_body(frame, wire.MSGPACK)) for frame in frames]

    def next_message(self, ack: int) -> bytearray:
        message, rows = self._messages[self._sent % PREPARED], len(self.sessions)
        np.frombuffer(message, "<i8", rows, len(message) - _ACK_FIELD_BYTES - 8 * rows)[:] = self._sent * self._stride
        _ACK.pack_into(message, len(message) - _ACK.size, ack)
        self._sent += 1
        return message

    def take(self, reply: Fields, tally: Tally) -> int:
        """Checks every row's status and position, and gives the steps that each has taken."""
        before, step = ((self._answered + n) * self._share.frame_values // self._share.step_values for n in (0, 1))
        self._answered += 1
        if "error" in reply:
            tally.fail(reply["error"], len(self.sessions))
            return 0
        status, reached = wire.unpack_tensor(reply["status"]), wire.unpack_tensor(reply["steps"])
        wrong = (status != 0) | (reached != step)
        if self._share.load.chunks:
            wrong |= wire.unpack_tensor(reply["offsets"]) != self._answered * self._stride
            wrong |= wire.unpack_tensor(reply["counts"]) != step - before
        if wrong.any():
            row = wrong.argmax()
            message = f"a row has status {status[row]} at step {reached[row]}; expected 0 at step {step}"
            tally.fail(message, int(wrong.sum()))
        for row, sample in self.samples.items():
            if sample.wanted and not wrong[row]:
                sample.outputs.extend(np.array(wire.unpack_tensor(reply["output"])[row], ndmin=2)[: step - before])
        return step - before


class PackedLoad:
    def __init__(self, share: Share, tally: Tally) -> None:
        self._share, self._tally = share, tally
        self._socket: Socket | None = None
        self._groups: list[Group] = []
        self._due: deque[tuple[Group, float]] = (
            deque()
        )  # The frames that are not answered yet. The first are in flight.
        self._in_flight = self._most_in_flight = 0
        self._end = 0.0

    async def open(self) -> None:
        share, inputs = self._share, self._share.inputs()
        self._socket = socket = await Socket.connect(share.settings)
        greeting = await socket.ask(op="hello", **share.model_fields)
        count = len(share.ids)
        frames = min(count, max(share.load.frames, math.ceil(count / greeting["max_rows"])))
        for n in range(frames):
            first, last = n * count // frames, (n + 1) * count // frames
            if (handles := await _open(socket, share.ids[first:last])) is None:
                self._tally.refused += last - first
            else:
                self._groups.append(Group(share, range(first, last), handles, inputs[first:last]))
        choose_samples(self._tally, inputs, [session for group in self._groups for session in group.sessions])
        for group in self._groups:
            group.samples = {
                n - group.sessions[0]: each for n, each in self._tally.samples.items() if n in group.sessions
            }
        self._most_in_flight = min(BACKLOG_PERIODS * len(self._groups), greeting["max_in_flight"])
        socket.on_reply = self._take

    async def run(self, window: Window, patience: float) -> None:
        groups, socket, self._end = self._groups, self._socket, window.end
        if not (groups and socket):
            return
        if self._share.load.period is None:
            groups = groups * math.ceil(LEAST_IN_FLIGHT / len(groups))
        await self._share.pace(window, len(groups)).beat([partial(self._fall_due, group) for group in groups])
        await wait_until(lambda: bool(socket.lost) or not self._in_flight, patience)
        if socket.ended_for_capacity:
            self._tally.ended = sum(len(group.sessions) for group in self._groups)
            del self._tally.replies[:]
            return
        for group, due in self._due:
            self._tally.miss([due], len(group.sessions))
        if socket.lost:
            self._tally.fail(socket.lost)

    def close(self) -> None:
        if self._socket:
            self._socket.close()

    def _fall_due(self, group: Group, due: float) -> None:
        self._due.append((group, due))
        self._send_next()

    def _send_next(self) -> None:
        if self._socket and self._in_flight < min(len(self._due), self._most_in_flight):
            self._socket.send(self._due[self._in_flight][0].next_message(self._socket.ack))
            self._in_flight += 1

    def _take(self, reply: Fields) -> None:
        now, (group, due), period = time.monotonic(), self._due.popleft(), self._share.load.period
        self._in_flight -= 1
        rows = len(group.sessions)
        self._tally.replies.extend((due, now, rows, rows * group.take(reply, self._tally)))
        if period is None and now < self._end:
            self._due.append((group, now))
        if now < self._end + (period or 0):
            self._send_next()


async def close_sessions(share: Share) -> None:
    """By the frame, where a request for each would take longer than the run."""
    socket = await Socket.connect(share.settings)
    try:
        rows = (await socket.ask(op="hello", **share.model_fields))["max_rows"]
        for first in range(0, len(share.ids), rows):
            opened = await socket.ask(op="open", ids=share.ids[first : first + rows], create=False)
            await socket.ask(op="close", handles=wire.unpack_tensor(opened["handles"]))
    finally:
        socket.close()


async def _open(socket: Socket, ids: list[str]) -> Array | None:
    """The sessions' handles, or None if the server has no capacity for them."""
    try:
        reply = await socket.ask(op="open", ids=ids)
    except Overloaded as error:
        if error.code == AT_CAPACITY:
            return None
        raise
    if status := wire.unpack_tensor(reply["status"]).max():
        cause = "it is at --max-sessions" if status == _SESSION_LIMIT else f"a row has status {status}"
        raise QlstmError(f"the server did not open all {len(ids)} sessions of a frame: {cause}")
    return wire.unpack_tensor(reply["handles"])
