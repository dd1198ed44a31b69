"""Saves the sessions of all of a worker's streams on one clock, each once its client has acknowledged the copy."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, NamedTuple

import numpy as np

from qlstm.api.stream.progress import Progress
from qlstm.errors import QlstmError
from qlstm.sessions.errors import SessionMoved
from qlstm.sessions.messages import ModelView, Sessions

CHECKPOINT_SECONDS = 1
_GOLDEN_RATIO = 1.618  # The fractions of its multiples lie far apart, however many there are.
_ACK_SECONDS = 0.05  # After one ack, for the others that share its save


class _Part(NamedTuple):
    """One stream's rows of a copy."""

    stream: Progress
    rows: slice
    covered: int  # The copy has all frames up to this one
    begun: float  # Monotonic time


class Checkpointer:
    """`flush` submits the rows that streams still have in this worker."""

    def __init__(
        self,
        sessions: Sessions,
        report: Callable[[Exception], QlstmError],
        flush: Callable[[list[Progress]], None],
        worker: int,
    ) -> None:
        self._sessions, self._report, self._flush = sessions, report, flush
        # Workers whose streams begin together take turns, or all their copies would hold steps back at once.
        self._first_wait = CHECKPOINT_SECONDS * (1 - worker * _GOLDEN_RATIO % 1)
        self.streams: dict[int, Progress] = {}  # By number
        self._ended: list[Progress] = []
        self._syncing: dict[Progress, asyncio.Future[None]] = {}
        self._clock: asyncio.TimerHandle | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def add(self, stream: Progress) -> None:
        self.streams[stream.number] = stream
        self._wind_clock(self._first_wait)

    def end(self, stream: Progress) -> None:
        del self.streams[stream.number]
        stream.ended, stream.fail = True, lambda error: None  # That lets go of its connection.
        if stream.heard is not None:
            stream.heard.set()
        if not self._ended:
            asyncio.get_running_loop().call_soon(self._end_all)
        self._ended.append(stream)

    async def sync(self, stream: Progress) -> None:
        """Saves at once a stream all of whose frames are answered and acknowledged."""
        if stream.changed > stream.durable:
            loop = asyncio.get_running_loop()
            if not self._syncing:
                loop.call_soon(self._sync_all)
            self._syncing[stream] = saved = loop.create_future()
            await saved

    def _end_all(self) -> None:
        """What a client has not acknowledged stays out of the store, since the client will want to replay it."""
        ended, self._ended = self._ended, []
        self._flush(ended)
        for model, streams in _by_model(ended).items():
            withheld = [each.changed_after(each.acked if each.acknowledges else each.taken) for each in streams]
            self._sessions.end_streams(model, [each.number for each in streams], np.concatenate(withheld))

    def _sync_all(self) -> None:
        waits, self._syncing = self._syncing, {}

        def settle(stream: Progress, error: QlstmError | None) -> None:
            if not (wait := waits[stream]).done():
                wait.set_result(None) if error is None else wait.set_exception(error)

        for model, streams in _by_model(waits).items():
            self._start(self._checkpoint(model, streams, settle))

    def _wind_clock(self, seconds: float) -> None:
        if self._clock is None:
            self._clock = asyncio.get_running_loop().call_later(seconds, self._tick)

    def _tick(self) -> None:
        self._clock, now = None, time.monotonic()
        if self.streams:
            self._wind_clock(CHECKPOINT_SECONDS)
        unsaved = [each for each in self.streams.values() if each.changed > each.durable]
        for stream in unsaved:
            if stream.is_silent:  # That time is no fault of the server's.
                stream.unsaved_since = min(stream.unsaved_since + CHECKPOINT_SECONDS, now)
        since = (each.unsaved_since for each in unsaved if not each.is_silent)
        self._sessions.note_checkpoint_age(now - min(since, default=now))
        for model, streams in _by_model(each for each in unsaved if not each.in_checkpoint).items():
            for stream in streams:
                stream.in_checkpoint = True
            self._start(self._checkpoint(model, streams, self._settle))

    def _settle(self, stream: Progress, error: QlstmError | None) -> None:
        stream.in_checkpoint = False
        # A store that is this server's alone keeps its sessions, and frames are refused until it works again.
        if error is not None and (self._sessions.shares_store or error.code != "store_unavailable"):
            stream.fail(error)

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _checkpoint(
        self, model: ModelView, streams: list[Progress], settle: Callable[[Progress, QlstmError | None], None]
    ) -> None:
        """One copy of all the streams, and as many saves as their acks need. `settle` hears how each stream fared."""
        handles = [each.changed_after(each.durable) for each in streams]
        stops = np.cumsum([len(each) for each in handles]).tolist()
        bounds = zip(streams, [0, *stops], stops, strict=False)
        now = time.monotonic()
        parts = [_Part(stream, slice(start, stop), stream.answered, now) for stream, start, stop in bounds]
        try:
            copy = await self._sessions.copy_checkpoint(model, np.concatenate(handles))
        except Exception as error:
            failure = self._as_failure(error)
            for stream in streams:
                settle(stream, failure)
            return
        heard = asyncio.Event()
        waiting = [(part, part.stream.changed) for part in parts]  # Frames taken during the copy may be in it.
        while waiting:
            heard.clear()
            ready, unheard = [], []
            for part, newest in waiting:
                stream = part.stream
                if stream.acked < newest and not stream.ended:
                    stream.awaited_ack, stream.heard = newest, heard
                    unheard.append((part, newest))
                    continue
                if stream.heard is heard:
                    stream.heard = None
                if not stream.ended:
                    ready.append(part)
            waiting = unheard
            if ready or not waiting:
                await self._save(copy, stops[-1], ready, settle, last=not waiting)
            if waiting:
                await heard.wait()
                await asyncio.sleep(_ACK_SECONDS)

    async def _save(
        self,
        copy: int,
        rows: int,
        parts: list[_Part],
        settle: Callable[[Progress, QlstmError | None], None],
        *,
        last: bool,
    ) -> None:
        chosen = np.zeros(rows, np.bool_)
        for part in parts:
            chosen[part.rows] = True
        try:
            moved = chosen & ~await self._sessions.save_checkpoint(copy, chosen, last)
        except Exception as error:
            failure = self._as_failure(error)
            for part in parts:
                settle(part.stream, failure)
            return
        any_moved = moved.any()
        for stream, own_rows, covered, begun in parts:
            if any_moved and moved[own_rows].any():
                settle(stream, SessionMoved.error())
            else:
                stream.durable, stream.unsaved_since = max(stream.durable, covered), max(stream.unsaved_since, begun)
                settle(stream, None)

    def _as_failure(self, error: Exception) -> QlstmError:
        return error if isinstance(error, QlstmError) else self._report(error)


def _by_model(streams: Iterable[Progress]) -> dict[ModelView, list[Progress]]:
    groups = defaultdict(list)
    for stream in streams:
        groups[stream.model].append(stream)
    return groups
