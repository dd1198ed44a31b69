"""Copies streams' sessions and has the copies saved, both in slices that let steps through."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability import records
from qlstm.sessions.errors import as_save_error
from qlstm.sessions.jobs import Checkpoint, Job, Save, Upkeep
from qlstm.sessions.limits import MIB
from qlstm.sessions.store import StoreUnavailable
from qlstm.sessions.table import HoldingStream, SessionTable, Slots

T = TypeVar("T")
Handles = NDArray[np.int64]
Mask = NDArray[np.bool_]

# A slice takes about a millisecond to copy, and a few to write.
SLICE_SESSIONS, SLICE_BYTES = 1024, 2 * MIB
_RETRY_SECONDS = 0.5
# Each such span of a save's wait adds a slice to the next, so that a slow disk does not stretch a checkpoint.
_SECONDS_PER_SLICE, _MOST_SLICES = 0.012, 4
# All copying together takes this share of the engine's time at most, and so much at once. More would hold steps back.
_COPYING_SHARE, _BURST_SECONDS = 0.25, 0.002


class _Slice(NamedTuple):
    rows: NDArray[np.intp]  # Where its sessions were among the handles
    checkpoint: Checkpoint
    unsaved: Mask

    def take(self, chosen: Mask) -> "_Slice":
        """Copies the rows that are chosen now. The others stay where they are, however many saves it takes."""
        self.unsaved[chosen] = False
        return self if chosen.all() else _Slice(self.rows[chosen], self.checkpoint.take(chosen), chosen[chosen])


class Checkpoints:
    """The checkpoint calls of `sessions/messages.py`. Use it from the event loop."""

    def __init__(
        self,
        table: SessionTable,
        enqueue: Callable[[Job], Awaitable[Any]],
        call: Callable[[Callable[[], Any]], Any],
        *,
        shared: bool,
        is_stopping: Callable[[], bool],
    ) -> None:
        self._table, self._enqueue, self._shared, self._is_stopping = table, enqueue, shared, is_stopping
        self._numbers = itertools.count(1)
        self._copies: dict[int, list[_Slice]] = {}  # The rows that await their clients' acknowledgements
        self._endings: set[asyncio.Task[None]] = set()
        self._call, self._copying, self._rested_at = call, asyncio.Lock(), 0.0
        self._closing = False
        self.loss: StoreUnavailable | None = None  # Why the server's stop lost steps that it had answered

    async def copy_checkpoint(self, model: ServedModel, handles: Handles) -> int:
        """Copies the sessions as they are committed. It waits for no job of theirs, and delays none."""
        starts = range(0, len(handles), _slice_width(model))
        slices = [await self._copy(model, handles, start, ended=False) for start in starts]
        number = next(self._numbers)
        self._copies[number] = slices
        return number

    async def save_checkpoint(self, number: int, chosen: Mask, last: bool) -> Mask:
        """Makes the chosen rows of a copy their sessions' resume points. False where another replica took one."""
        slices = self._copies.pop(number, []) if last else self._copies.get(number, [])
        if last and not chosen.any():  # Whoever only drops a copy need not know its size.
            return np.ones(len(chosen), bool)
        with _saving():
            waiting = deque(each.take(now) for each in slices if (now := chosen[each.rows] & each.unsaved).any())
        self._copies.pop(number, None)
        if not last and (rest := [each for each in slices if each.unsaved.any()]):
            self._copies[number] = rest
        slices.clear()  # So that each slice's memory goes as soon as it is saved
        kept = np.ones(len(chosen), bool)
        for turn in _paced(range(len(waiting))):
            saving = [waiting.popleft() for _ in turn]
            try:
                results = await self._enqueue(Save([each.checkpoint for each in saving]))
            except StoreUnavailable as error:
                if self._shared:  # Its copies are dropped, so there is no second try.
                    self._note_loss(np.concatenate([each.checkpoint.slots for each in saving]), error)
                raise
            for each, result in zip(saving, results, strict=True):
                kept[each.rows] = result
        return kept

    def end_streams(self, model: ServedModel, holders: Sequence[HoldingStream], withheld: Handles | None) -> None:
        """Lets go of streams' sessions once their frames have applied. Saves all but those `withheld`; None is all."""
        for holder in holders:
            holder.ended = True
        task = asyncio.create_task(self._end(model, holders, withheld))
        self._endings.add(task)
        task.add_done_callback(self._endings.discard)
        task.add_done_callback(lambda task: task.cancelled() or task.exception())  # It was logged where it arose.

    async def close(self) -> None:
        self._closing = True
        await asyncio.gather(*self._endings, return_exceptions=True)

    async def _end(self, model: ServedModel, holders: Sequence[HoldingStream], withheld: Handles | None) -> None:
        def let_go(table: SessionTable, slots: Slots) -> None:
            for holder in holders:
                table.release(holder)

        table, width = self._table, _slice_width(model)
        handles = _held_by(table, holders)
        handles_to_save = handles[:0] if withheld is None else np.setdiff1d(handles, withheld)
        try:
            await self._enqueue(Upkeep(model, handles, let_go))
            for start in range(0, len(handles_to_save), width):
                copied = await self._keep_trying(partial(self._copy, model, handles_to_save, start, ended=True))
                await self._keep_trying(partial(self._save, copied.checkpoint))
        except StoreUnavailable as error:
            self._note_loss(handles_to_save % table.size, error)

    async def _copy(self, model: ServedModel, handles: Handles, start: int, *, ended: bool) -> _Slice:
        """The slice from `start`."""
        chosen = handles[start : start + _slice_width(model)]
        async with self._copying:
            if (rest := self._rested_at - time.monotonic()) > 0:
                await asyncio.sleep(rest)
            began = time.monotonic()
            is_open, copied = self._call(partial(_read, self._table, model, chosen, ended))
            credited = max(self._rested_at, began - _BURST_SECONDS / _COPYING_SHARE)
            self._rested_at = credited + (time.monotonic() - began) / _COPYING_SHARE
        return _Slice(start + np.flatnonzero(is_open), copied, is_open[is_open])

    async def _save(self, checkpoint: Checkpoint) -> None:
        await self._enqueue(Save([checkpoint]))

    async def _keep_trying(self, work: Callable[[], Awaitable[T]]) -> T:
        """For a stream's last checkpoint, which no later one makes up for."""
        while True:
            is_last_try = self._closing
            try:
                return await work()
            except StoreUnavailable:
                if is_last_try or (self._shared and self._is_stopping()):
                    raise
            await asyncio.sleep(_RETRY_SECONDS)

    def _note_loss(self, slots: Slots, error: StoreUnavailable) -> None:
        if self._is_stopping() and (self._table.saved[slots] < self._table.revision[slots]).any():
            self.loss = StoreUnavailable(f"the last steps of streams were answered but could not be saved: {error}")


@contextmanager
def _saving() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise as_save_error(error) from None


def _slice_width(model: ServedModel) -> int:
    return min(max(SLICE_BYTES // model.footprint.record, 1), SLICE_SESSIONS)


def _paced(slices: range) -> Iterator[range]:
    """The slices of each call: more of them, the longer the call before took."""
    count = 1
    while slices:
        started = time.monotonic()
        yield slices[:count]
        slices = slices[count:]
        count = min(int((time.monotonic() - started) / _SECONDS_PER_SLICE) + 1, _MOST_SLICES)


def _held_by(table: SessionTable, holders: Sequence[HoldingStream]) -> Handles:
    return table.handles(np.fromiter(set[int]().union(*(holder.slots for holder in holders)), np.int64))


@_saving()
def _read(table: SessionTable, model: ServedModel, handles: Handles, ended: bool) -> tuple[Mask, Checkpoint]:
    """Leaves out the sessions that are closed. `ended` says that their stream takes no more steps."""
    slots, is_open = table.resolve(handles, model)
    slots = slots[is_open]
    may_lose_steps = table.steps_lost[slots] | (table.held[slots] > 0) if ended else True
    columns = (table.epoch[slots], table.generation[slots], table.revision[slots], table.step[slots])
    copies = records.of_sessions(table, model, slots, may_lose_steps, inline=True)
    return is_open, Checkpoint(model, table.latest_revision, slots, *columns, copies)
