"""Copies streams' sessions on the worker and has the copies saved, both in small slices."""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.batching.jobs import Checkpoint, Control, Finished, Job, Many, Save
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability import records
from qlstm.sessions.durability.store import StoreUnavailable
from qlstm.sessions.errors import SessionMoved
from qlstm.sessions.table import Holder, SessionTable, Slots

A = TypeVar("A")
R = TypeVar("R")
Handles = NDArray[np.int64]

SLICE_SESSIONS = 512  # Few enough that steps hardly notice a copy or a save
_SESSION_BYTES = 8 << 10  # A larger session counts as several
_RETRY_SECONDS = 0.5
# A copy waits for the worker's next turn, and a save for the disk. Each such span of that wait adds a slice to the next
# call, so that a slow device or disk does not stretch a checkpoint.
_SECONDS_PER_SLICE, _MOST_SLICES = 0.008, 8
# A burst of slices would hold steps back, so they pause: for this long each, and for this long in all at most.
_PAUSE_SECONDS, _PAUSES_SECONDS = 0.015, 0.35


class _Wanted(NamedTuple):
    model: ServedModel
    handles: Handles
    is_last: bool  # Its stream has ended


class Checkpoints:
    """Use it from the event loop. The slices of small streams are joined, so each costs little."""

    def __init__(
        self,
        table: SessionTable,
        enqueue: Callable[[Job], Awaitable[Any]],
        *,
        shared: bool,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._table, self._enqueue, self._shared, self._is_stopping = table, enqueue, shared, is_stopping
        self._copies = _Joiner[_Wanted, Checkpoint](
            lambda wanted: self._on_worker(partial(_copy, table, wanted)),
            lambda wanted: len(wanted.handles) * _weight(wanted.model),
        )
        self._saves = _Joiner[Checkpoint, bool](
            lambda parts: enqueue(Save(parts)), lambda part: len(part.slots) * _weight(part.model)
        )
        self._endings: set[asyncio.Task[None]] = set()
        self._closing = False
        self.loss: StoreUnavailable | None = None  # Why the server's stop lost steps that it had answered
        self.unsaved_since: dict[Holder, float] = {}  # Monotonic time, of streams that have something to save

    @property
    def age(self) -> float:
        now = time.monotonic()
        return now - min(self.unsaved_since.values(), default=now)

    def durable_steps(self, handles: Handles) -> NDArray[np.int64]:
        return self._table.durable_step[handles % self._table.size]

    async def copy(self, model: ServedModel, handles: Handles) -> list[Checkpoint]:
        """The sessions as they are committed now. It waits for no job of theirs, and delays none."""
        parts = [self._copies.add(_Wanted(model, part, False)) for part in _slices(model, handles)]
        return [await parts[0]] if len(parts) == 1 else await asyncio.gather(*parts)

    async def save(self, checkpoints: Sequence[Checkpoint]) -> None:
        try:
            kept = await asyncio.gather(*(self._saves.add(each) for each in checkpoints))
        except StoreUnavailable as error:
            if self._shared:  # Its copies are dropped, so there is no second try.
                for each in checkpoints:
                    self._note_loss(each.slots, error)
            raise
        if not all(kept):
            raise SessionMoved.error()

    def end(self, model: ServedModel, holder: Holder, withheld: Handles) -> None:
        """Lets go of a stream's sessions once its frames have applied, and saves all but those `withheld`."""
        holder.ended = True
        task = asyncio.create_task(self._end(model, holder, withheld))
        self._endings.add(task)
        task.add_done_callback(self._endings.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # It was logged where it arose.

    async def close(self) -> None:
        self._closing = True
        await asyncio.gather(*self._endings, return_exceptions=True)

    async def _end(self, model: ServedModel, holder: Holder, withheld: Handles) -> None:
        table = self._table

        def let_go(table: SessionTable, job: Many, slots: Slots, status: NDArray[np.uint8]) -> Finished:
            table.release(holder)
            return Finished([job], [None], job.slots)

        try:
            handles = await self._on_worker(lambda: table.handles(np.fromiter(holder.slots, np.int64)))
            await self._enqueue(Many(model, handles, let_go, needs_state=False))
            handles = np.setdiff1d(handles, withheld)
            for part in _slices(model, handles):
                await self._save_last(await self._copies.add(_Wanted(model, part, True)))
        except StoreUnavailable as error:
            self._note_loss(handles % table.size, error)
        finally:
            self.unsaved_since.pop(holder, None)

    async def _save_last(self, checkpoint: Checkpoint) -> None:
        while True:
            is_last_try = self._closing
            try:
                await self._saves.add(checkpoint)
                return
            except StoreUnavailable:
                if is_last_try or (self._shared and self._is_stopping()):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _note_loss(self, slots: Slots, error: StoreUnavailable) -> None:
        if self._is_stopping() and (self._table.saved[slots] < self._table.revision[slots]).any():
            self.loss = StoreUnavailable(f"the last steps of streams were answered but could not be saved: {error}")

    def _on_worker(self, call: Callable[[], R]) -> Awaitable[R]:
        return self._enqueue(Control.chore(call))


def _weight(model: ServedModel) -> int:
    return -(-model.footprint.record // _SESSION_BYTES)


def _slices(model: ServedModel, handles: Handles) -> list[Handles]:
    width = max(SLICE_SESSIONS // _weight(model), 1)
    return [handles[start : start + width] for start in range(0, len(handles), width)]


def _copy(table: SessionTable, wanted: Sequence[_Wanted]) -> list[Checkpoint]:
    """One checkpoint for each, from one read of each pool. Sessions that have ended are left out."""
    groups: dict[tuple[ServedModel, bool], list[int]] = defaultdict(list)
    for index, each in enumerate(wanted):
        groups[each.model, each.is_last].append(index)
    parts: dict[int, Checkpoint] = {}
    for (model, is_last), members in groups.items():
        slots, is_open = table.resolve(np.concatenate([wanted[index].handles for index in members]), model)
        slots = slots[is_open]
        unsure = table.unsure[slots] | (table.held[slots] > 0) if is_last else True
        columns = (table.epoch[slots], table.generation[slots], table.revision[slots], table.step[slots])
        writes = records.of_sessions(table, model, slots, unsure)
        whole = Checkpoint(model, table.latest_revision, slots, *columns, writes)
        stops = np.cumsum(is_open)[np.cumsum([len(wanted[index].handles) for index in members]) - 1].tolist()
        for index, start, stop in zip(members, [0, *stops], stops, strict=False):
            parts[index] = whole.part(start, stop)
    return [parts[index] for index in range(len(wanted))]


class _Joiner(Generic[A, R]):
    """Runs one call at a time, with as many of the waiting items as make a slice."""

    def __init__(self, call: Callable[[list[A]], Awaitable[list[R]]], count_sessions: Callable[[A], int]) -> None:
        self._call, self._count_sessions = call, count_sessions
        self._waiting: deque[tuple[A, int, asyncio.Future[R]]] = deque()
        self._sessions = 0  # Of the waiting items
        self._task: asyncio.Task[None] | None = None

    def add(self, item: A) -> asyncio.Future[R]:
        sessions = self._count_sessions(item)
        future: asyncio.Future[R] = asyncio.get_running_loop().create_future()
        self._waiting.append((item, sessions, future))
        self._sessions += sessions
        self._task = self._task or asyncio.create_task(self._drain())
        return future

    async def _drain(self) -> None:
        slices, most_waiting = 1, 0
        while self._waiting:
            most_waiting = max(most_waiting, self._sessions)
            items, futures, room, started = [], [], slices * SLICE_SESSIONS, time.monotonic()
            while self._waiting and room > 0:
                item, sessions, future = self._waiting.popleft()
                items.append(item)
                futures.append(future)
                room -= sessions
                self._sessions -= sessions
            try:
                for future, result in zip(futures, await self._call(items), strict=True):
                    if not future.done():
                        future.set_result(result)
            except Exception as error:
                for future in futures:
                    if not future.done():
                        future.set_exception(error)
            slices = min(max(int((time.monotonic() - started) / _SECONDS_PER_SLICE), 1), _MOST_SLICES)
            if self._waiting and room <= 0:
                await asyncio.sleep(min(_PAUSE_SECONDS, _PAUSES_SECONDS * SLICE_SESSIONS / max(most_waiting, 1)))
        self._task = None
