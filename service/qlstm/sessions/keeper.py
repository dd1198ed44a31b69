"""Every write to the store: requests before their replies, and checkpoints after theirs."""

import logging
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions import records
from qlstm.sessions.catalog import ServedModel
from qlstm.sessions.errors import SessionMoved
from qlstm.sessions.jobs import Control, Finished, Job, Many, Step
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.store import Claim, MissingBundle, Store, StoreUnavailable
from qlstm.sessions.table import DOUBTED, UNNUMBERED, Change, SessionTable, Slots

log = logging.getLogger(__name__)

T = TypeVar("T")


class Checkpoint(NamedTuple):
    """Copies of some sessions, which may become their resume points."""

    model: ServedModel
    slots: Slots
    epochs: NDArray[np.int64]
    generations: NDArray[np.int64]
    revisions: NDArray[np.int64]
    steps: NDArray[np.int64]
    writes: records.Writes

    def part(self, start: int, stop: int) -> "Checkpoint":
        return Checkpoint(self.model, *(column[start:stop] for column in self[1:]))  # type: ignore[arg-type]


class Keeper:
    """`lock` spans a store call and its note in the table, so that an older copy never lands on a newer one."""

    def __init__(self, table: SessionTable, store: Store, metrics: Metrics) -> None:
        self._table, self.store, self._metrics = table, store, metrics
        self.lock = threading.Lock()
        self._failed: Sequence[Checkpoint] = ()
        self.failure: str | None = None  # Why checkpoints cannot be saved now
        self._last_report = 0.0

    def commit(self, finished: list[Finished]) -> tuple[list[Finished], list[Job]]:
        """Applies changes, on the worker. Gives the answers, and the jobs that ran on a stale copy and must again."""
        answers, durable = [], []
        for each in finished:
            if self._needs_store(each):
                durable.append(each)
                continue
            if each.change is not None:
                self._table.apply(each.change, time.time())
            answers.append(each)
        if not durable:
            return answers, []
        now = time.time()
        writes, deletes, checks, models = self._plan(durable, now)
        with self.lock:
            try:
                fenced = self._commit(writes, deletes, checks, models)
            except StoreUnavailable as error:
                return answers + [self._abandon(each, error) for each in durable], []
            again: list[Job] = []
            for each in durable:
                lost = np.array([name in fenced for name in self._table.name[each.slots]]) if fenced else None
                if lost is None or not lost.any():
                    self._apply(each, now)
                    answers.append(each)
                else:
                    answers += self._apply_in_part(each, lost, now, again)
        return answers, again

    def save(self, checkpoints: Sequence[Checkpoint]) -> list[bool]:
        """Makes checkpoints the resume points, on any thread. Tells for each whether its sessions were still ours."""
        table = self._table
        with self.lock:
            current = [
                (table.generation[each.slots] == each.generations)
                & (table.epoch[each.slots] == each.epochs)
                & (table.saved[each.slots] <= each.revisions)
                for each in checkpoints
            ]
            writes: records.Writes = []
            for each, chosen in zip(checkpoints, current, strict=True):
                writes += each.writes if chosen.all() else [each.writes[row] for row in np.flatnonzero(chosen)]
            try:
                fenced = self._commit(writes, [], [], [each.model for each in checkpoints])
            except StoreUnavailable as error:
                if self.store.shared:
                    for each, chosen in zip(checkpoints, current, strict=True):
                        table.epoch[each.slots[chosen]] = DOUBTED
                else:
                    self._failed, self.failure = checkpoints, str(error)
                raise
            self._failed, self.failure = (), None
            kept = []
            for each, chosen in zip(checkpoints, current, strict=True):
                if fenced:
                    lost = np.array([write[0] in fenced for write in each.writes], bool)
                    table.epoch[each.slots[chosen & lost]] = DOUBTED
                    chosen &= ~lost
                slots = each.slots[chosen]
                table.saved[slots], table.durable_step[slots] = each.revisions[chosen], each.steps[chosen]
                kept.append(not (table.epoch[each.slots] == DOUBTED).any())
            return kept

    def claim(self, slots: Slots) -> list[Claim]:
        with self.lock:
            return self._call("claim", self.store.claim, self._table.name[slots].tolist())

    def verify(self, slots: Slots) -> None:
        """Marks the sessions that another replica has claimed."""
        with self.lock:
            if fenced := self._commit([], [], self._epochs(slots), []):
                self._table.epoch[slots[[name in fenced for name in self._table.name[slots]]]] = DOUBTED

    def expire(self, slots: Slots) -> None:
        models = self._table.model[slots].tolist()
        writes = [(*key, model.version, 0.0, b"") for key, model in zip(self._epochs(slots), models, strict=True)]
        with self.lock:
            try:
                self._commit(writes, [], [], models)
            except StoreUnavailable:
                if self.store.shared:
                    self._table.epoch[slots] = DOUBTED
                raise

    def tidy(self, versions: Collection[str] = ()) -> None:
        """Expires stored sessions, counts the others, and finds out whether a failing store works again."""
        self._metrics.expired.inc(len(self._call("sweep", self.store.sweep, None, versions).expired))
        with self.lock:
            self._table.stored = self._call("count", self.store.counts).sessions
        if failed := self._failed:
            self.save(failed)

    def _needs_store(self, finished: Finished) -> bool:
        if not len(finished.slots):
            return False
        if isinstance(finished.jobs[0], Many):
            return finished.change is not None and finished.change.closes
        if finished.change is not None or finished.held is not None:
            return True
        return self.store.shared and not isinstance(finished.results[0], StoreUnavailable)

    def _plan(
        self, durable: list[Finished], now: float
    ) -> tuple[records.Writes, list[tuple[str, int]], list[tuple[str, int]], list[ServedModel]]:
        table = self._table
        writes: records.Writes = []
        deletes, checks, models = [], [], []
        for each in durable:
            change, held = each.change, each.held
            if change is not None:
                models.append(change.model)
                if not change.closes:
                    writes += records.of_change(table, change, now, held is not None)
                elif change.output is not None and change.named_step != UNNUMBERED and table.keeps_answer(change):
                    writes += records.of_ending(table, change, now)
                else:
                    deletes += self._epochs(change.slots)
            if held is not None and len(found := held[~table.runs(held, None)]):
                models.append(table.model[found[0]])
                writes += records.of_sessions(table, models[-1], found, True)
            # A job with several keys was verified before it ran.
            unchanged = change is None or (isinstance(each.jobs[0], Step) and len(change.slots) < len(each.slots))
            if unchanged and self.store.shared:
                checks += self._epochs(each.slots[table.epoch[each.slots] != 0])
        return writes, deletes, checks, models

    def _apply(self, finished: Finished, now: float) -> None:
        table, job = self._table, finished.jobs[0]
        if finished.change is not None:
            table.apply(finished.change, now)
            table.note_saved(finished.change.slots)
        if finished.held is not None and isinstance(job, Control) and job.holder is not None:
            table.hold(finished.held, job.holder)
            table.note_saved(finished.held)

    def _apply_in_part(
        self, finished: Finished, lost: NDArray[np.bool_], now: float, again: list[Job]
    ) -> list[Finished]:
        """The store took the other rows, so the change applies. The stale copies go before their next use."""
        table, jobs, slots = self._table, finished.jobs, finished.slots
        self._metrics.fenced.inc(int(lost.sum()))
        table.revoke(slots[lost])
        self._apply(finished._replace(held=None), now)
        table.epoch[slots[lost]] = DOUBTED
        if isinstance(jobs[0], Many):
            return [Finished(jobs, [SessionMoved.error()], slots)]
        if isinstance(jobs[0], Control):
            again += jobs
            return []
        again += [jobs[row] for row in np.flatnonzero(lost).tolist()]
        rows = np.flatnonzero(~lost).tolist()
        return [Finished([jobs[row] for row in rows], [finished.results[row] for row in rows], slots[rows])]

    def _abandon(self, finished: Finished, error: StoreUnavailable) -> Finished:
        change: Change | None = finished.change
        if change is not None:
            self._table.abandon(change)
        if self.store.shared:  # The write may have applied, or may yet. Only a new claim settles that.
            for slots in (finished.held, None if change is None else change.slots):
                if slots is not None:
                    self._table.epoch[slots] = DOUBTED
        return Finished(finished.jobs, [error] * len(finished.jobs), finished.slots)

    def _epochs(self, slots: Slots) -> list[tuple[str, int]]:
        return list(zip(self._table.name[slots].tolist(), self._table.epoch[slots].tolist(), strict=True))

    def _commit(
        self,
        writes: records.Writes,
        deletes: list[tuple[str, int]],
        checks: list[tuple[str, int]],
        models: Sequence[ServedModel],
    ) -> set[str]:
        if not (writes or deletes or checks):
            return set()
        unsent = {model.version: model for model in models}
        while True:
            try:
                return self._call("commit", self.store.commit, writes, deletes, checks)
            except MissingBundle as missing:
                if (model := unsent.pop(missing.version, None)) is None:
                    raise
                self._call("put_bundle", self.store.put_bundle, model.version, model.bundle.data)

    def _call(self, name: str, call: Callable[..., T], *arguments: object) -> T:
        started = time.monotonic()
        try:
            return call(*arguments)
        except MissingBundle:
            raise
        except StoreUnavailable as error:
            self._metrics.store_errors.inc()
            if started > self._last_report + 10:
                self._last_report = started
                log.error("The state store failed: %s", error)
            raise
        finally:
            self._metrics.store_seconds.labels(name).observe(time.monotonic() - started)
