"""Moves sessions between the device and the host's memory, and drops them from both."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability import records
from qlstm.sessions.jobs import NO_SLOTS
from qlstm.sessions.limits import MIB, Limits
from qlstm.sessions.table import DOUBTED, PARKED, SessionTable, Slots
from qlstm.sessions.turns import Turns

_MOST_AT_ONCE = 4096  # `tidy` drops at most this many sessions, so that steps never wait long for it.
_MOST_CLAIMED_BYTES = 256 * MIB


class Residency:
    """A session is resident, parked or only in the store.

    A parked one has a slot and its record but no row. Sessions stay parked only while a stream holds their handle or
    the store lacks their latest steps.
    """

    def __init__(self, table: SessionTable, turns: Turns[Any], limits: Limits) -> None:
        self._table, self._turns, self._limits = table, turns, limits

    def wake(self, slots: Slots) -> None:
        """Gives parked sessions a row. Raises PoolFull."""
        table = self._table
        parked = slots[table.row[slots] == PARKED]
        for model in set(table.model[parked].tolist()):
            members = parked[table.runs(parked, model)]
            rows = model.allocate(len(members))
            try:
                records.restore(table, model, members, rows)
            except Exception:
                model.pool.release(rows)
                raise
            table.row[members] = rows
            table.count_rows(model, len(rows))
            for slot in members.tolist():
                del table.parked[slot]

    def trim(self) -> None:
        """Parks the longest unused sessions of each pool that is past its limit, and some more to leave room."""
        table = self._table
        table.has_grown = False
        for model, rows in list(table.resident.items()):
            if rows > (most := self._limits.quota(model.footprint).resident):
                table.has_grown = True  # Busy sessions cannot be parked yet, so it must look again.
                self._park(model, self._turns.idle(self._with_rows(model)), rows - most + min(most // 16, 1024))
        # Sessions that were only looked at could fill the host's memory before the next tidying.
        if table.claimed_bytes > min(_MOST_CLAIMED_BYTES, self._limits.max_parked_bytes):
            idle = self._turns.idle(np.flatnonzero(table.row == PARKED))
            self._drop(idle[table.are_droppable(idle)])
            table.claimed_bytes = 0

    def make_room(self, needed: Slots) -> bool:
        """Parks other sessions, even those with queued jobs, for a job that lacks pool rows while nothing runs."""
        made = False
        for model in list(self._table.resident):
            others = np.setdiff1d(self._with_rows(model), needed, assume_unique=True)
            short = 3 * self._limits.quota(model.footprint).max_rows - model.pool.free
            if len(others) and short > 0:
                self._park(model, others, short)
                made = True
        return made

    def tidy(self) -> dict[ServedModel, NDArray[np.int64]]:
        """Drops the copies that are stale or that the store can give back. Gives the handles of overdue sessions.

        It runs every second, so it looks at whole columns, which is far quicker than picking out the open sessions.
        """
        table = self._table
        self._drop(self._turns.idle(np.flatnonzero(table.epoch == DOUBTED)))
        known = table.epoch > 0
        droppable = known & (table.saved == table.revision) & (table.holds.count == 0)
        # Sessions that other replicas have ended would fill the slots in the end.
        if (excess := int(np.count_nonzero(known)) - self._limits.max_sessions) > 0:
            self._drop(self._oldest(self._turns.idle(np.flatnonzero(droppable)), excess))
        else:
            self._drop(self._turns.idle(np.flatnonzero(droppable & (table.row == PARKED)))[:_MOST_AT_ONCE])
        due = self._turns.idle(np.flatnonzero(known & table.are_overdue(slice(None))))[:_MOST_AT_ONCE]
        return {model: table.handles(due[table.runs(due, model)]) for model in set(table.model[due].tolist()) - {None}}

    def _with_rows(self, model: ServedModel) -> Slots:
        slots = np.flatnonzero(self._table.row > 0)
        return slots[np.flatnonzero(self._table.runs(slots, model))]

    def _oldest(self, slots: Slots, count: int) -> Slots:
        if count >= len(slots):
            return slots
        return slots[np.argpartition(self._table.last_use[slots], count)[:count]] if count else NO_SLOTS

    def _park(self, model: ServedModel, candidates: Slots, count: int) -> None:
        table, slots = self._table, self._oldest(candidates, count)
        idle = self._turns.idle(slots)
        self._drop(idle[table.are_droppable(idle)])
        slots = slots[table.row[slots] > 0]
        copies = records.of_sessions(table, model, slots, True).records()
        table.parked.update(zip(slots.tolist(), copies, strict=True))
        model.pool.release(table.row[slots])
        table.row[slots] = PARKED
        table.count_rows(model, -len(slots))

    def _drop(self, idle: Slots) -> None:
        self._table.forget(idle)
        self._table.free_vacant(idle)
