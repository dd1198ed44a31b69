"""The one thread that drives a device and changes sessions."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial

import numpy as np

from qlstm.errors import DeviceError, PoolFull, QlstmError
from qlstm.sessions import advance, boundary
from qlstm.sessions.batching.batches import Batches
from qlstm.sessions.batching.jobs import NO_SLOTS, OK, Control, Finished, Infer, Job, Many, Save, Status, Step, slots_of
from qlstm.sessions.batching.run import Started
from qlstm.sessions.batching.turns import Turns
from qlstm.sessions.bulk import NO_HANDLE, Opened
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.durability.claims import Claimer, restore_model
from qlstm.sessions.durability.commits import Committer
from qlstm.sessions.durability.residency import Residency
from qlstm.sessions.durability.store import Store, StoreUnavailable
from qlstm.sessions.durability.store_thread import StoreThread
from qlstm.sessions.errors import SessionMoved, Unavailable, UnknownModel, as_job_error
from qlstm.sessions.limits import Limits
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.table import SessionTable, Slots

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 8  # Of a request whose session other replicas keep taking


class Worker:
    """A job waits for its sessions' turn, for their claim, for the device and for its commit, and is then answered.

    The thread itself waits only for the device. `deliver` gets the answers, and `fail` the error that stopped the
    thread; both run on it. Once `is_overdue` says so, only the jobs that save sessions go on.
    """

    def __init__(
        self,
        table: SessionTable,
        store: Store,
        catalog: Catalog,
        limits: Limits,
        metrics: Metrics,
        *,
        deliver: Callable[[list[Finished]], object],
        fail: Callable[[QlstmError], object],
        is_overdue: Callable[[], bool],
    ) -> None:
        self._table, self._catalog, self._limits = table, catalog, limits
        self._deliver, self._fail, self._is_overdue = deliver, fail, is_overdue
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._turns: Turns[Job] = Turns(table.size)
        self._ready: list[Job] = []
        self._short_of_rows: list[Job] = []
        self._answers: list[Finished] = []
        self._unanswered = 0
        self._attempts: Counter[Job] = Counter()
        self._stopping = False
        self._last_row = np.zeros(table.size, np.int64)
        post, answer, restore = self._inbox.put, self._answers.append, partial(restore_model, catalog, store)
        self.store_thread = StoreThread(store, metrics, post)
        self.residency = Residency(table, self._turns, limits)
        self._claimer = Claimer(table, self.store_thread, restore, catalog, post, self._ready.append, answer)
        self._committer = Committer(table, self.store_thread, metrics, answer, self._repeat)
        self._batches = Batches(metrics, self._commit, answer)
        self._thread = threading.Thread(target=self._work, name="qlstm-worker", daemon=True)
        self._thread.start()

    def submit(self, jobs: list[Job]) -> None:
        self._inbox.put(partial(self._take, jobs, time.perf_counter()))

    def cancel(self, job: Infer) -> None:
        job.cancelled = True
        self._inbox.put(partial(self._batches.drop, _cancelled(), job))

    def retry_checkpoints(self) -> Save | None:
        """The job that finds out whether checkpoints, which failed, can be saved again."""
        failed = self._committer.failed_checkpoints
        return Save(failed) if failed else None

    def stop(self) -> None:
        """Blocks until every job submitted so far is answered."""
        self._inbox.put(partial(setattr, self, "_stopping", True))
        self._thread.join()
        self._claimer.close()
        self.store_thread.close()

    def _work(self) -> None:
        try:
            while not self._stopping or self._unanswered:
                self._read_inbox()
                self._reply()
                if self._is_overdue():
                    self._drop_unfinished()
                self._start_ready()
                self._claimer.send()
                self._committer.send()
                self._batches.advance()
                self._committer.send()
                self._reply()
        except Exception as error:
            # After a fault the device's state cannot be trusted, so nothing more is answered from it.
            log.exception("The device worker stopped; restart the server")
            self._fail(DeviceError(f"the device worker stopped and the server must be restarted: {error}"))

    def _read_inbox(self) -> None:
        if not (self._ready or self._batches.busy):
            self._inbox.get()()
        for _ in range(self._inbox.qsize()):
            self._inbox.get()()

    def _take(self, jobs: list[Job], submitted_at: float) -> None:
        self._batches.waiting_since = self._batches.waiting_since or submitted_at
        self._unanswered += len(jobs)
        for job in jobs:
            try:
                self._admit(job)
            except Exception as error:
                self._answers.append(Finished([job], [as_job_error(error)], NO_SLOTS))

    def _admit(self, job: Job) -> None:
        """Puts a job in line behind the earlier jobs of its sessions."""
        if isinstance(job, Step):
            job.slot = self._table.slot_of(job.key)
            may_start = self._turns.join_one(job, job.slot)
        elif isinstance(job, Save):
            return self._committer.save(job)
        elif isinstance(job, Infer):
            may_start = True
        else:
            job.slots = self._screen(job) if isinstance(job, Many) else self._reserve(job)
            may_start = self._turns.join(job, job.slots)
        if may_start:
            self._ready.append(job)

    def _reserve(self, job: Control) -> Slots:
        slots: list[int] = []
        try:
            for key in job.keys:
                slots.append(self._table.slot_of(key))
        except Exception:
            self._table.free_vacant(self._turns.idle(np.array(slots, np.int64)))
            raise
        return np.array(slots, np.int64)

    def _screen(self, job: Many) -> Slots:
        """Refuses the rows with stale or duplicate handles, and returns the slots of the others."""
        slots, is_open = self._table.resolve(job.handles, job.model)
        job.refusals = np.where(is_open, OK, Status.UNKNOWN_SESSION).astype(np.uint8)
        live = slots[is_open]
        if len(live) > 1:
            # Of the rows that name one slot, only one finds its own number there afterwards.
            numbers = np.arange(len(live))
            self._last_row[live] = numbers
            if len(twice := live[self._last_row[live] != numbers]):
                job.refusals[is_open & np.isin(slots, twice)] = Status.DUPLICATE
        return slots[np.equal(job.refusals, OK)]

    def _drop_unfinished(self) -> None:
        error = Unavailable("the server is shutting down and dropped this request; nothing was applied")
        self._batches.drop(error)
        self._claimer.drop_waiting(error)
        self._answers += [Finished.failed([job], error) for job in self._ready if not _helps_saving(job)]
        self._ready[:] = filter(_helps_saving, self._ready)

    def _start_ready(self) -> None:
        ready = self._claimer.screen(self._ready)
        self._ready.clear()
        single_steps: dict[ServedModel, list[Job]] = {}
        for job in ready:
            if isinstance(job, Step) and len(job.input) == 1 and job.operation not in boundary.OPERATIONS:
                single_steps.setdefault(job.model, []).append(job)
            else:
                self._start([job])
        for jobs in single_steps.values():
            self._start(jobs)

    def _start(self, jobs: list[Job]) -> None:
        """Starts one job, or several single steps as one."""
        try:
            started = self._begin_with_room(jobs)
        except DeviceError:
            raise
        except Exception as error:
            if len(jobs) > 1:
                self._start(jobs[: len(jobs) // 2])
                self._start(jobs[len(jobs) // 2 :])
            elif isinstance(error, PoolFull) and self._rows_will_return():
                self._short_of_rows += jobs
            else:  # A stale copy may be the cause, which the committer finds out.
                self._committer.add(Finished.failed(jobs, as_job_error(error)))
            return
        if isinstance(started, Finished):
            self._commit(started)
        else:
            self._batches.add(jobs, started if isinstance(started, list) else [started])

    def _rows_will_return(self) -> bool:
        return self._batches.busy or self._committer.has_changes or bool(self._answers)

    def _begin_with_room(self, jobs: list[Job]) -> Started:
        while True:
            try:
                return self._begin(jobs)
            except PoolFull:
                if len(jobs) > 1 or self._rows_will_return() or not self.residency.make_room(slots_of(jobs[0])):
                    raise

    def _begin(self, jobs: list[Job]) -> Started:
        job = jobs[0]
        if isinstance(job, Many) and job.needs_state and self._committer.checkpoint_failure is not None:
            raise StoreUnavailable(self._committer.checkpoint_failure)
        if self._table.parked and (not isinstance(job, Many) or job.needs_state):
            self.residency.wake(np.concatenate([slots_of(each) for each in jobs]))
        if isinstance(job, Many):
            slots, still_open = self._table.resolve(job.handles, job.model)
            status = job.refusals.copy()
            if not still_open.all():
                status[~still_open] = Status.UNKNOWN_SESSION
                expired = self._table.expired_generation[slots] == job.handles // self._table.size + 1
                status[~still_open & expired & (job.handles != NO_HANDLE)] = Status.SESSION_EXPIRED
            return job.begin(self._table, job, slots, status)
        if isinstance(job, Infer):
            if job.cancelled:
                raise _cancelled()
            kept = self._limits.quota(job.model.footprint).spare_rows // 8  # Long stateless work leaves them free.
            if self._batches.busy and job.model.pool.free - 2 * len(job.input) < kept:
                raise PoolFull("the state pool's last rows are kept for sessions")
            return advance.start_infer(job)
        if isinstance(job, Control):
            result, change = job.perform(self._table, job.slots)
            held = job.slots[result.handles != NO_HANDLE] if isinstance(result, Opened) else job.slots
            erases = job.erases and bool(self._table.damaged[job.slots].all())
            return Finished(jobs, [result], job.slots, change, None if job.holder is None else held, erases)
        assert isinstance(job, Step)
        if job.operation in boundary.OPERATIONS:
            return boundary.start(self._table, job)
        return advance.start_each(self._table, [job for job in jobs if isinstance(job, Step)])

    def _commit(self, finished: Finished) -> None:
        if (change := finished.change) is not None and change.opens:
            try:
                self._catalog.check_served(change.model)
            except UnknownModel as error:
                change.model.pool.release(change.rows)
                finished = Finished.failed(finished.jobs, error)
        self._committer.add(finished)

    def _repeat(self, job: Job) -> None:
        """Runs a job again that met a stale copy. It keeps its turn."""
        self._attempts[job] += 1
        if self._attempts[job] >= _MOST_ATTEMPTS:
            return self._answers.append(Finished.failed([job], SessionMoved.error()))
        if isinstance(job, Control):
            job.verified = False
        self._ready.append(job)
        self._retry_short_of_rows()

    def _retry_short_of_rows(self) -> None:
        """The narrowest go first, or one client's wide requests would take every row that comes back."""
        self._ready += sorted(self._short_of_rows, key=_width)
        self._short_of_rows = []

    def _reply(self) -> None:
        """Passes the turns of answered jobs on, and lets their answers go out."""
        if not self._answers:
            return
        answers = self._answers.copy()
        self._answers.clear()
        self._retry_short_of_rows()
        for each in answers:
            self._unanswered -= len(each.jobs)
            for job in each.jobs if self._attempts else ():
                self._attempts.pop(job, None)
            self._ready += self._turns.leave(each.slots)
            if len(vacant := each.slots[self._table.runs(each.slots, None)]):
                self._table.free_vacant(self._turns.idle(vacant))
        try:
            self.residency.trim()
        except Exception as error:
            as_job_error(error)  # No job's fault, and the sessions merely stay on the device.
        self._deliver(answers)


def _width(job: Job) -> int:
    return len(job.input) if isinstance(job, Infer) else len(slots_of(job))


def _helps_saving(job: Job) -> bool:
    return (isinstance(job, Control) and not job.keys) or (isinstance(job, Many) and not job.needs_state)


def _cancelled() -> Unavailable:
    return Unavailable("the request was cancelled")
