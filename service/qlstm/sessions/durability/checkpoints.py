"""Saves the sessions of streams: each stream's about once a second, when its client asks, and when it ends.

A checkpoint copies sessions as they are, and saves a stream's copies once its client has acknowledged every frame that
they may hold. It copies and saves in slices, so that steps pass in between.
"""

import asyncio
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from qlstm.errors import QlstmError
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability import records
from qlstm.sessions.durability.commits import Checkpoint, Save
from qlstm.sessions.errors import SessionMoved, as_save_error
from qlstm.sessions.holds import Stream
from qlstm.sessions.jobs import NO_SLOTS, Upkeep
from qlstm.sessions.limits import MIB
from qlstm.sessions.messages import Flags, Integers
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import StoreUnavailable
from qlstm.sessions.table import SessionTable, Slots

T = TypeVar("T")

CHECKPOINT_SECONDS = 1
_PHASES = 10  # Streams are saved in this many groups, which spreads the work over that time.
_ACK_SECONDS = 0.04  # The first wait for acknowledgements. Each further wait is twice as long, up to a second.
_RETRY_SECONDS = 0.5
# A slice takes about a millisecond to copy, and a few to write.
SLICE_SESSIONS, SLICE_BYTES = 1024, 2 * MIB
# The longer a save takes, the more slices the next one carries, so that a slow disk does not stretch a checkpoint.
_SECONDS_PER_SLICE, _MOST_SLICES = 0.012, 4
# Copying may take this share of the engine's time, in bursts of this length. More would delay steps.
_COPYING_SHARE, _BURST_SECONDS = 0.25, 0.002


class Engine(Protocol):
    @property
    def is_stopping(self) -> bool: ...

    def between_rounds(self, work: Callable[[], T]) -> T: ...

    def tell(self, worker: int, *message: object) -> None: ...


class _Slice(NamedTuple):
    streams: Integers  # For each session, the index of its stream in the checkpoint
    checkpoint: Checkpoint

    def take(self, chosen: Flags) -> "_Slice":
        return self if chosen.all() else _Slice(self.streams[chosen], self.checkpoint.take(chosen))


class Checkpoints:
    def __init__(self, table: SessionTable, queue: JobQueue, engine: Engine, *, shared: bool) -> None:
        self._table, self._queue, self._engine, self._shared = table, queue, engine, shared
        self.streams: dict[int, Stream] = {}
        # By stream: the last frame that has arrived, and the last that its client has acknowledged
        self.progress: dict[int, tuple[int, int]] = {}
        self.loss: StoreUnavailable | None = None  # Why the server's stop lost steps that it had answered
        self._syncing: list[tuple[Stream, asyncio.Future[None]]] = []
        self._ended: list[tuple[Stream, Integers | None]] = []
        self._checkpoints: set[asyncio.Task[None]] = set()
        self._endings: set[asyncio.Task[None]] = set()
        self._copying, self._next_copy_at = asyncio.Lock(), 0.0
        self._closing = False
        self._clock = asyncio.create_task(self._run_clock())

    @property
    def age(self) -> float:
        """The longest that a stream's steps have awaited saving, without the time that its client has taken."""
        unsaved = (each.saved_at for each in self.streams.values() if self.progress[each.number][0] > each.durable)
        now = time.monotonic()
        return max(now - min(unsaved, default=now), 0.0)

    def add(self, stream: Stream) -> None:
        self.streams[stream.number], self.progress[stream.number] = stream, (0, 0)

    def sync(self, stream: Stream) -> asyncio.Future[None]:
        """Saves a stream now. All its frames must be answered and acknowledged."""
        if not self._syncing:
            asyncio.get_running_loop().call_soon(self._sync_all)
        self._syncing.append((stream, saved := asyncio.get_running_loop().create_future()))
        return saved

    def end(self, stream: Stream, withheld: Integers | None) -> None:
        """Releases a stream's sessions once its frames have applied, and saves all but `withheld`. None saves none."""
        stream.ended = True
        del self.streams[stream.number], self.progress[stream.number]
        if not self._ended:
            asyncio.get_running_loop().call_soon(self._end_all)
        self._ended.append((stream, withheld))

    async def close(self) -> None:
        self._closing = True
        self._clock.cancel()
        self._end_all()
        await asyncio.gather(*self._endings, return_exceptions=True)
        for task in self._checkpoints:
            task.cancel()

    # Streams that go on

    async def _run_clock(self) -> None:
        for phase in itertools.cycle(range(_PHASES)):
            await asyncio.sleep(CHECKPOINT_SECONDS / _PHASES)
            self.start_checkpoints([each for number, each in self.streams.items() if number % _PHASES == phase])

    def start_checkpoints(self, streams: list[Stream]) -> None:
        now, due = time.monotonic(), []
        for stream in streams:
            if self.progress[stream.number][0] <= stream.durable:
                stream.saved_at = now
            elif not stream.in_checkpoint:
                stream.in_checkpoint = True
                due.append(stream)
        for group in _grouped(due, lambda stream: stream.model):
            _start(self._checkpoint(group, self._settle, awaits_acks=True), self._checkpoints)

    def _settle(self, stream: Stream, error: QlstmError | None) -> None:
        stream.in_checkpoint = False
        # If a private store fails, the stream stays open and its frames are refused until the store works again.
        if error is not None and (self._shared or not isinstance(error, StoreUnavailable)):
            stream.end(error)

    def _sync_all(self) -> None:
        waits, self._syncing = dict(self._syncing), []

        def settle(stream: Stream, error: QlstmError | None) -> None:
            if not (wait := waits[stream]).done():
                wait.set_result(None) if error is None else wait.set_exception(error)

        for group in _grouped(waits, lambda stream: stream.model):
            _start(self._checkpoint(group, settle, awaits_acks=False), self._checkpoints)

    async def _checkpoint(
        self, streams: list[Stream], settle: Callable[[Stream, QlstmError | None], None], *, awaits_acks: bool
    ) -> None:
        """Copies streams of one model, and saves each when it has acknowledged. `settle` gets each one's result."""
        table, began, waiting = self._table, time.monotonic(), dict(enumerate(streams))
        try:
            slots, places = _slots_of(streams)
            # The copy may lack frames that are still queued or running, but it has every acknowledged frame.
            on_their_way = self._queue.turns.are_busy(slots) | np.isin(slots, list(table.awaiting_retry))
            is_busy = np.bincount(places, on_their_way, len(streams)) + self._queue.has_arrivals
            covered = [self._progress_of(each)[busy > 0] for each, busy in zip(streams, is_busy.tolist(), strict=True)]
            unsaved = table.revision[slots] > table.saved[slots]
            slices = await self._copy(streams[0].model, table.handles(slots[unsaved]), places[unsaved], ended=False)
            # Frames that came during the copy may be in it.
            needed = [self._progress_of(each)[0] if awaits_acks and each.acknowledges else 0 for each in streams]
            pause = _ACK_SECONDS
            if any(self._progress_of(each)[1] < frame for each, frame in zip(streams, needed, strict=True)):
                await asyncio.sleep(pause)  # Most acks then share one save, and no copy need be divided.
            while True:
                acknowledged = [
                    n for n, each in waiting.items() if each.ended or self._progress_of(each)[1] >= needed[n]
                ]
                moved = await self._save_part(_select(slices, [n for n in acknowledged if not streams[n].ended]))
                # The rest moves to new arrays, or a silent stream would keep the other streams' copies in memory.
                slices = _without(slices, acknowledged)
                self._note_saved([(streams[n], covered[n]) for n in acknowledged if n not in moved], began)
                for place in acknowledged:
                    stream = waiting.pop(place)
                    settle(stream, SessionMoved.error() if place in moved or stream.revoked else None)
                if not waiting:
                    return
                await asyncio.sleep(pause)
                for stream in waiting.values():
                    stream.saved_at += pause
                began, pause = began + pause, min(2 * pause, 1.0)
        except Exception as error:
            failure = error if isinstance(error, QlstmError) else as_save_error(error)
            for stream in waiting.values():
                settle(stream, failure)

    async def _save_part(self, slices: list[_Slice]) -> set[int]:
        try:
            return await self._save(slices)
        except StoreUnavailable as error:
            if self._shared:  # These sessions are dropped from memory, so there is no second try.
                self._note_loss(np.concatenate([each.checkpoint.slots for each in slices]), error)
            raise

    def _progress_of(self, stream: Stream) -> tuple[int, int]:
        return self.progress.get(stream.number, (0, 0))

    def _note_saved(self, saved: list[tuple[Stream, int]], began: float) -> None:
        by_worker: defaultdict[int, dict[int, int]] = defaultdict(dict)
        for stream, frame in saved:
            if not (stream.ended or stream.revoked):
                stream.durable, stream.saved_at = max(stream.durable, frame), max(stream.saved_at, began)
                by_worker[stream.worker][stream.number] = stream.durable
        for worker, frames in by_worker.items():
            self._engine.tell(worker, "saved", frames)

    # Streams that have ended

    def _end_all(self) -> None:
        ended, self._ended = dict(self._ended), []
        for group in _grouped(ended, lambda stream: (stream.model, stream.owner)):
            _start(self._end(group, [ended[stream] for stream in group]), self._endings)

    async def _end(self, streams: list[Stream], withheld: list[Integers | None]) -> None:
        table, model = self._table, streams[0].model
        if opening := [future for stream in streams for future in stream.opening]:
            await asyncio.wait(opening)
        slots, places = _slots_of(streams)
        handles = table.handles(slots)
        to_save = handles[np.array([each is not None for each in withheld])[places]]
        to_save = np.setdiff1d(to_save, np.concatenate([NO_SLOTS, *(each for each in withheld if each is not None)]))
        stepped = NO_SLOTS

        def let_go(table: SessionTable, slots: Slots) -> None:
            nonlocal stepped
            for stream in streams:
                table.holds.release(stream)
            slots, is_open = table.resolve(to_save, model)
            stepped = slots[is_open & (table.saved[slots] < table.revision[slots])]
            # Even without new steps each record must be replaced, since it says that steps may have been lost.
            table.note_unsaved(slots[is_open])

        try:
            await self._queue.add(Upkeep(model, handles, let_go, owner=streams[0].owner, requests=0, waits=True))
            for start in range(0, len(to_save), width := _slice_width(model)):
                part = to_save[start : start + width]
                slices = await self._keep_trying(partial(self._copy, model, part, np.zeros_like(part), ended=True))
                await self._keep_trying(partial(self._save, slices))
        except StoreUnavailable as error:
            self._note_loss(stepped, error)

    async def _keep_trying(self, work: Callable[[], Awaitable[T]]) -> T:
        """Retries part of a stream's last checkpoint, since no later one would save its steps."""
        while True:
            is_last_try = self._closing
            try:
                return await work()
            except StoreUnavailable:
                if is_last_try or (self._shared and self._engine.is_stopping):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    # Slices

    async def _copy(self, model: ServedModel, handles: Integers, places: Integers, *, ended: bool) -> list[_Slice]:
        """Copies the sessions as they are now, without waiting for their turn."""
        slices, width = [], _slice_width(model)
        for start in range(0, len(handles), width):
            async with self._copying:
                if (rest := self._next_copy_at - time.monotonic()) > 0:
                    await asyncio.sleep(rest)
                began, part = time.monotonic(), slice(start, start + width)
                slices.append(
                    self._engine.between_rounds(partial(self._read, model, handles[part], places[part], ended))
                )
                credited = max(self._next_copy_at, began - _BURST_SECONDS / _COPYING_SHARE)
                self._next_copy_at = credited + (time.monotonic() - began) / _COPYING_SHARE
        return slices

    def _read(self, model: ServedModel, handles: Integers, places: Integers, ended: bool) -> _Slice:
        """Leaves out the sessions that are closed. `ended` says that their stream takes no more steps."""
        table = self._table
        try:
            slots, is_open = table.resolve(handles, model)
            slots = slots[is_open]
            may_lose_steps = table.steps_lost[slots] | (table.holds.count[slots] > 0) if ended else True
            columns = (table.epoch[slots], table.generation[slots], table.revision[slots], table.step[slots])
            copies = records.of_sessions(table, model, slots, may_lose_steps, inline=True)
            return _Slice(places[is_open], Checkpoint(model, table.latest_revision, slots, *columns, copies))
        except MemoryError as error:
            raise as_save_error(error) from None

    async def _save(self, slices: list[_Slice]) -> set[int]:
        """Gives the places of the streams that have lost a session to another replica."""
        waiting, moved, count = deque(slices), set[int](), 1
        while waiting:
            saving, began = [waiting.popleft() for _ in range(min(count, len(waiting)))], time.monotonic()
            results = await self._queue.add(Save([each.checkpoint for each in saving], requests=0))
            for each, kept in zip(saving, results, strict=True):
                moved.update(each.streams[~kept].tolist())
            count = min(int((time.monotonic() - began) / _SECONDS_PER_SLICE) + 1, _MOST_SLICES)
        return moved

    def _note_loss(self, slots: Slots, error: StoreUnavailable) -> None:
        if self._engine.is_stopping and (self._table.saved[slots] < self._table.revision[slots]).any():
            self.loss = StoreUnavailable(f"the last steps of streams were answered but could not be saved: {error}")


def _start(work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> None:
    tasks.add(task := asyncio.create_task(work))
    task.add_done_callback(tasks.discard)
    task.add_done_callback(lambda task: task.cancelled() or task.exception())  # It was logged where it arose.


def _grouped(streams: Iterable[Stream], key: Callable[[Stream], object]) -> Iterable[list[Stream]]:
    groups = defaultdict(list)
    for stream in streams:
        groups[key(stream)].append(stream)
    return groups.values()


def _slots_of(streams: list[Stream]) -> tuple[Slots, Integers]:
    """The streams' sessions, and for each the index of its stream."""
    counts = [len(stream.slots) for stream in streams]
    slots = np.fromiter(itertools.chain.from_iterable(stream.slots for stream in streams), np.int64, sum(counts))
    return slots, np.repeat(np.arange(len(streams)), counts)


def _select(slices: list[_Slice], places: list[int]) -> list[_Slice]:
    return [each.take(chosen) for each in slices if (chosen := np.isin(each.streams, places)).any()]


def _without(slices: list[_Slice], places: list[int]) -> list[_Slice]:
    return [each.take(chosen) for each in slices if (chosen := np.isin(each.streams, places, invert=True)).any()]


def _slice_width(model: ServedModel) -> int:
    return min(max(SLICE_BYTES // model.footprint.record, 1), SLICE_SESSIONS)
