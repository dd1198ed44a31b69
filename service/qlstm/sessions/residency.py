"""Moves sessions between the store, the host's memory and the device. Only the worker thread calls it."""

import time
from collections import defaultdict

import numpy as np

from qlstm.errors import QlstmError
from qlstm.sessions import records
from qlstm.sessions.catalog import Catalog, ServedModel
from qlstm.sessions.errors import Unavailable
from qlstm.sessions.jobs import NO_SLOTS, Job
from qlstm.sessions.keeper import Keeper
from qlstm.sessions.limits import Limits
from qlstm.sessions.store import StoreUnavailable
from qlstm.sessions.store.interface import NO_VERSION
from qlstm.sessions.table import DOUBTED, PARKED, SessionTable, Slots
from qlstm.sessions.turns import Turns

Version = tuple[str, str]  # A model's name and version
_MOST_AT_ONCE = 4096  # Sessions that one round of tidying drops, so that steps never wait long behind it


class Residency:
    """A session is resident, parked or only in the store.

    A parked one has a slot and its record but no row. Sessions stay parked only while a stream holds their handle or
    the store lacks their latest steps.
    """

    def __init__(
        self, table: SessionTable, turns: Turns[Job], keeper: Keeper, catalog: Catalog, limits: Limits
    ) -> None:
        self._table, self._turns, self._keeper, self._catalog, self._limits = table, turns, keeper, catalog, limits

    def load(self, slots: Slots) -> dict[int, Version | QlstmError]:
        """Claims sessions, in their turn, and parks those found. Gives what stands in the way of the others."""
        table = self._table
        table.forget(slots[table.epoch[slots] == DOUBTED])
        try:
            claims = self._keeper.claim(slots)
        except StoreUnavailable as error:
            return dict.fromkeys(slots.tolist(), error)
        obstacles: dict[int, Version | QlstmError] = {}
        found: dict[ServedModel, list[int]] = defaultdict(list)
        for slot, (epoch, record, expired) in zip(slots.tolist(), claims, strict=True):
            table.endings.pop(slot, None)
            if record is not None:
                try:
                    version = records.label(record.data), record.version
                except QlstmError as error:
                    obstacles[slot] = error
                    continue
                if record.version == NO_VERSION:
                    table.endings[slot] = record.data
                elif (model := self._catalog.loaded(*version)) is None:
                    obstacles[slot] = version
                    continue
                else:
                    table.parked[slot] = record.data
                    found[model].append(slot)
            table.epoch[slot], table.expired[slot] = epoch, expired
        for model, members in found.items():
            places, headers = np.array(members), records.headers_in([table.parked[slot] for slot in members])
            for name in records.COLUMNS:
                getattr(table, name)[places] = headers[name]
            table.set_model(places, model)
            table.row[places] = PARKED
            table.note_saved(places)
        return obstacles

    def fetch_model(self, name: str, version: str) -> ServedModel:
        """Builds a version from the store's bundle. This one call is for another thread."""
        if (data := self._keeper.store.get_bundle(version)) is None:
            raise Unavailable(f"this session runs {name!r} version {version}, whose bundle the store no longer has")
        return self._catalog.restore(name, data)

    def wake(self, slots: Slots) -> None:
        """Gives parked sessions a row. Raises PoolFull."""
        table = self._table
        parked = slots[table.row[slots] == PARKED]
        for model in set(table.model[parked].tolist()):
            members = parked[table.runs(parked, model)]
            rows = model.pool.allocate(len(members))
            records.restore(table, model, members, rows)
            table.row[members] = rows
            table.count_rows(model, len(rows))
            for slot in members.tolist():
                del table.parked[slot]

    def trim(self) -> None:
        """Parks the longest unused sessions of each pool that is past its limit, and some more to make it last."""
        most = self._limits.resident
        for model, rows in list(self._table.resident.items()):
            if rows > most:
                self._park(model, self._turns.idle(self._with_rows(model)), rows - most + min(most // 16, 1024))

    def make_room(self, needed: Slots) -> bool:
        """For a job that lacks rows while nothing runs: parks others, even those with jobs in line."""
        made = False
        for model in list(self._table.resident):
            others = np.setdiff1d(self._with_rows(model), needed, assume_unique=True)
            if len(others) and (short := 3 * self._limits.max_rows - model.pool.free) > 0:
                self._park(model, others, short)
                made = True
        return made

    def tidy(self) -> None:
        """Expires sessions, and drops the copies that are stale or that the store can give back."""
        table = self._table
        known = self._turns.idle(np.flatnonzero(table.epoch))
        self._drop(known[table.epoch[known] == DOUBTED])
        known = known[table.epoch[known] > 0]
        spare = known[table.is_spare(known)]
        # Sessions that other replicas have ended would fill the slots in the end.
        crowd = max(len(known) - self._limits.max_sessions, 0)
        self._drop(self._oldest(spare, crowd) if crowd else spare[table.row[spare] == PARKED][:_MOST_AT_ONCE])
        due = known[(table.last_use[known] + table.ttl[known] < time.time()) & (table.epoch[known] > 0)]
        if len(due := due[:_MOST_AT_ONCE]):
            self._keeper.expire(due)
            table.expired_generation[due] = table.generation[due] + 1
            table.let_go(due)
            self._drop(due)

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
        self._drop(idle[table.is_spare(idle)])
        slots = slots[table.row[slots] > 0]
        data = [write[-1] for write in records.of_sessions(table, model, slots, True)]
        table.parked.update(zip(slots.tolist(), data, strict=True))
        table.answer_steps[slots] = records.headers_in(data)["answer_steps"]
        table.answers.forget(slots)
        model.pool.release(table.row[slots])
        table.row[slots] = PARKED
        table.count_rows(model, -len(slots))

    def _drop(self, idle: Slots) -> None:
        self._table.forget(idle)
        self._table.free_vacant(idle)
