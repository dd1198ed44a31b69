"""A WebSocket for each session, as a voice agent opens one for each call."""

import asyncio
import math
import struct
import time
from array import array
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import msgpack

from qlstm import wire
from qlstm.bench.load import PREPARED, Share, choose_samples, wait_until
from qlstm.bench.socket import Socket
from qlstm.bench.tally import Sample, Tally, Window
from qlstm.client.calls import Array, Fields
from qlstm.client.errors import AT_CAPACITY, Overloaded

IN_FLIGHT = 32  # Later frames wait here, so that a run on an overloaded server still ends on time.
DIALLING = 32  # Callers of a process that connect at once
REDIAL_SECONDS = 0.1  # Between a process's attempts for the callers that were refused
MOST_STAGGER = 16  # Frames by which a caller starts late
_NUMBERS = struct.Struct(">BQ5sI")  # A frame's end: its position as a uint64, and "ack" as a uint32
_UINT64, _ACK = 0xCF, msgpack.packb("ack") + b"\xce"


class Caller:
    def __init__(self, share: Share, tally: Tally, session_id: str, inputs: Array, late: int = 0) -> None:
        self._share, self._tally, self._id = share, tally, session_id
        self._frame_values, self._step_values = share.frame_values, share.step_values
        op, self._position, self._stride = (
            ("chunk", "offset", share.frame_values) if share.load.chunks else ("step", "step", 1)
        )
        frames = ({"op": op, "input": values, self._position: 0, "ack": 0} for values in inputs)
        self._heads = [wire.encode_body(frame, wire.MSGPACK)[: -len(b"\0\xa3ack\0")] for frame in frames]
        self._sent = self._answered = self._step = 0
        self._late = late
        self.due: deque[float] = deque()  # Of the frames that are not answered yet
        self.replies = array("d")  # These join the tally's, unless the server ends this stream for capacity.
        self.socket: Socket | None = None
        self.sample: Sample | None = None

    async def dial(self) -> None:
        """Leaves `socket` as None if the server has no capacity."""
        socket = await Socket.connect(self._share.settings)
        try:
            await socket.ask(op="attach", id=self._id, **self._share.model_fields)
        except BaseException as error:
            socket.close()
            if not (isinstance(error, Overloaded) and error.code == AT_CAPACITY):
                raise
        else:
            self.socket, socket.on_reply = socket, self.take

    def fall_due(self, due: float) -> None:
        if self._late:
            self._late -= 1
        elif self.socket and not self.socket.ended_for_capacity:
            self.due.append(due)
            if len(self.due) <= IN_FLIGHT:
                self._send(self.socket)

    def _send(self, socket: Socket) -> None:
        sent = self._sent
        self._sent = sent + 1
        socket.send(self._heads[sent % PREPARED] + _NUMBERS.pack(_UINT64, sent * self._stride, _ACK, socket.ack))

    def take(self, reply: Fields) -> None:
        self._answered = answered = self._answered + 1
        step = answered * self._frame_values // self._step_values
        steps, self._step = step - self._step, step
        self.replies.extend((self.due.popleft(), time.monotonic(), 1, steps))
        in_place = reply.get("step") == step and reply.get(self._position) == answered * self._stride
        if not in_place or ("output" in reply) != (steps > 0) or "error" in reply:
            self._tally.fail(reply.get("error") or f"a reply is at step {reply.get('step')}; expected {step}")
        elif self.sample and steps and self.sample.wanted:
            self.sample.outputs.extend(wire.unpack_tensor(reply["output"]).reshape(steps, -1))
        if len(self.due) >= IN_FLIGHT and self.socket:
            self._send(self.socket)


class Dialling(Protocol):
    due: deque[float]
    replies: "array[float]"
    socket: Socket | None
    sample: Sample | None

    async def dial(self) -> None: ...

    def fall_due(self, due: float) -> None: ...


class StreamLoad:
    def __init__(self, share: Share, tally: Tally) -> None:
        self._share, self._tally, self._inputs = share, tally, share.inputs()
        # Real callers do not start together, so their frames end at different places in a step. That costs more.
        phases = min(share.step_values // math.gcd(share.step_values, share.frame_values), MOST_STAGGER)
        phases = MOST_STAGGER if share.load.transport == "call" else phases
        self._callers = [self.new_caller(n, n % phases) for n in range(len(share.ids))]

    def new_caller(self, number: int, late: int) -> Dialling:
        return Caller(self._share, self._tally, self._share.ids[number], self._inputs[number], late)

    async def open(self) -> None:
        await self.dial_all()
        self.choose_samples([n for n, caller in enumerate(self._callers) if caller.socket])

    async def dial_all(self) -> None:
        waiting = iter(self._callers)

        async def dial() -> None:
            for caller in waiting:
                await caller.dial()

        async with asyncio.TaskGroup() as tasks:
            for _ in range(DIALLING):
                tasks.create_task(dial())

    def choose_samples(self, among: Sequence[int] | None = None) -> None:
        choose_samples(self._tally, self._inputs, range(len(self._callers)) if among is None else among)
        for session, sample in self._tally.samples.items():
            self._callers[session].sample = sample

    async def run(self, window: Window, patience: float) -> None:
        # Those that were refused go between the others, so that the admitted ones are spread over the whole period.
        admitted, refused = ([each for each in self._callers if bool(each.socket) is kind] for kind in (True, False))
        places = {each: n / len(kind) for kind in (admitted, refused) for n, each in enumerate(kind)}
        calls = [caller.fall_due for caller in sorted(places, key=places.__getitem__)]
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._redial(refused, window))
            await self._share.pace(window, len(calls)).beat(calls)
        await self.wind_up()
        sockets = {caller: caller.socket for caller in self._callers if caller.socket}
        await wait_until(lambda: all(socket.lost or not caller.due for caller, socket in sockets.items()), patience)
        self._tally.refused = len(self._callers) - len(sockets)
        for caller, socket in sockets.items():
            if socket.ended_for_capacity:
                self._tally.ended += 1
                continue
            self._tally.replies.extend(caller.replies)
            del caller.replies[:]
            self._tally.miss(caller.due)
            if socket.lost:
                self._tally.fail(socket.lost)

    async def wind_up(self) -> None:
        """Runs after the last frame has fallen due."""

    async def _redial(self, refused: list[Dialling], window: Window) -> None:
        while refused and time.monotonic() + REDIAL_SECONDS < window.end:
            await refused[-1].dial()
            if refused[-1].socket:
                refused.pop()
            else:
                await asyncio.sleep(REDIAL_SECONDS)

    def close(self) -> None:
        for caller in self._callers:
            if caller.socket:
                caller.socket.close()
