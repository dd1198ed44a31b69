"""Packed frames on one connection. Sessions keep to their frame, and those of a frame fall due together."""

import asyncio
import math
import time
from collections import deque
from contextlib import AsyncExitStack

import numpy as np

from qlstm.bench.load import CHECKED_STEPS, PREPARED_STEPS, Share, Tally, Window, sleep_until
from qlstm.client import AsyncClient
from qlstm.client.calls import Array

LEAST_IN_FLIGHT = 2  # Flat out. With fewer frames than this, sessions send their next step without waiting.
BACKLOG_PERIODS = 2  # Later frames wait here, so that a run on an overloaded server still ends on time.


class Group:
    """The sessions of one frame."""

    def __init__(self, sessions: Array, handles: Array, inputs: Array, tally: Tally) -> None:
        self.handles = handles[sessions]
        self.inputs = np.ascontiguousarray(inputs[sessions].swapaxes(0, 1))
        self.samples = {row: tally.samples[n] for row, n in enumerate(sessions.tolist()) if n in tally.samples}
        self.sent = 0


class PackedLoad:
    def __init__(self, share: Share) -> None:
        self._share = share
        self._opened = AsyncExitStack()
        self._in_flight: deque[tuple[Group, float]] = deque()

    async def open(self) -> None:
        share, settings = self._share, self._share.settings
        inputs = share.inputs()
        self._tally = share.new_tally(inputs)
        client = AsyncClient(settings.url, api_key=settings.api_key, timeout=settings.timeout, retries=0)
        await self._opened.enter_async_context(client)
        packed = client.packed(share.load.model, version=share.described["version"])
        self._stream = await self._opened.enter_async_context(packed)
        handles = (await self._stream.open(share.ids)).check().handles
        frames = min(len(handles), max(share.load.frames, math.ceil(len(handles) / self._stream.max_rows)))
        parts = np.array_split(np.arange(len(handles)), frames)
        self._groups = [Group(sessions, handles, inputs, self._tally) for sessions in parts]

    async def run(self, window: Window) -> Tally:
        await (self._flat_out(window) if self._share.load.period is None else self._paced(window))
        return self._tally

    async def close(self) -> None:
        await self._opened.aclose()

    async def _flat_out(self, window: Window) -> None:
        for group in self._groups * math.ceil(LEAST_IN_FLIGHT / len(self._groups)):
            await self._send(group, time.monotonic())
        while self._in_flight:
            group, now = await self._receive()
            if now < window.end:
                await self._send(group, now)

    async def _paced(self, window: Window) -> None:
        count = len(self._groups)
        schedule = sorted((due, n) for n in range(count) for due in self._share.due_times(window, n, count))
        sent: asyncio.Queue[bool] = asyncio.Queue()
        room = asyncio.Semaphore(BACKLOG_PERIODS * count)

        async def receive_all() -> None:
            while await sent.get():
                await self._receive()
                room.release()

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(receive_all())
            for due, n in schedule:
                await sleep_until(due)
                await room.acquire()
                if time.monotonic() < window.end + (self._share.load.period or 0):
                    await self._send(self._groups[n], due)
                    sent.put_nowait(True)
                else:
                    self._tally.missed.append((due, len(self._groups[n].handles)))
                    room.release()
            sent.put_nowait(False)

    async def _send(self, group: Group, due: float) -> None:
        self._in_flight.append((group, due))
        await self._stream.send(group.handles, group.inputs[group.sent % PREPARED_STEPS])
        group.sent += 1

    async def _receive(self) -> tuple[Group, float]:
        output = (await self._stream.receive()).check().output
        now = time.monotonic()
        assert output is not None
        group, due = self._in_flight.popleft()
        self._tally.answers.append((due, now, len(output)))
        for row, sample in group.samples.items():
            if len(sample.outputs) < CHECKED_STEPS:
                sample.outputs.append(output[row].copy())
        return group, now
