"""Takes each job from its arrival to its answer. It alone drives the device and changes sessions.

It works on the event loop, in rounds. A thread of its own would trade the GIL with the loop at nearly every NumPy call,
which takes several times as long as the work.
"""

import asyncio
import logging
import sys
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import repeat
from typing import NamedTuple, TypeVar

import numpy as np

from qlstm.errors import DeviceError, PoolFull, QlstmError
from qlstm.sessions import stepping
from qlstm.sessions.batches import Batches
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.durability.claims import Claimer, restore_model
from qlstm.sessions.durability.commits import Committer
from qlstm.sessions.durability.residency import Residency
from qlstm.sessions.durability.store_thread import StoreThread
from qlstm.sessions.errors import EngineStopped, ModelBuilding, SessionMoved, Unavailable, UnknownModel, as_job_error
from qlstm.sessions.jobs import NO_SLOTS, OK, Control, Finished, Infer, Job, Save, Upkeep, slots_of
from qlstm.sessions.limits import Limits
from qlstm.sessions.merging import merged
from qlstm.sessions.messages import NO_HANDLE, Key, Opened, Status
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.row_job import RowJob, Submission
from qlstm.sessions.run import Started
from qlstm.sessions.store import Store, StoreUnavailable
from qlstm.sessions.table import SessionTable, Slots
from qlstm.sessions.turns import Turns

log = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_ATTEMPTS = 8  # Of a request whose session other replicas keep taking
# By default, the store's thread and the loop could each keep the other waiting for the GIL for 5 ms at a time.
_SWITCH_SECONDS = 0.0003


class _WaitingRow(NamedTuple):
    job: RowJob
    row: int


class Dispatcher:
    """A job waits for its sessions' turn, for their claim, for the device and for its commit, and is then answered.

    `deliver` gets the answers, and `fail` the error that stopped the dispatcher. Once `is_overdue` says so, only the
    jobs that save sessions go on.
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
        self._loop = asyncio.get_running_loop()
        self._arrived: list[Job | Submission] = []
        self._inbox: list[Callable[[], None]] = []
        self._round_is_due = False
        self._fault: DeviceError | None = None
        self._waiter = ThreadPoolExecutor(1, "qlstm-device")  # For batches that would hold the loop up
        self._awaited: Callable[[], None] | None = None
        self._turns: Turns[Job | _WaitingRow] = Turns(table.size)
        self._ready: list[Job] = []
        self._short_of_rows: list[Job] = []
        self._answers: list[Finished] = []
        self._unanswered = 0  # Each row counts, since their jobs may be split.
        self._idle = asyncio.Event()
        post, answer, restore = self._post_from_thread, self._answers.append, partial(restore_model, catalog, store)
        self.store_thread = StoreThread(store, metrics, post)
        self.residency = Residency(table, self._turns, limits)
        self._claimer = Claimer(table, self.store_thread, restore, catalog, post, self._ready.append, answer)
        self._committer = Committer(table, self.store_thread, metrics, answer, self._repeat)
        self._batches = Batches(metrics, self._commit, answer)
        sys.setswitchinterval(_SWITCH_SECONDS)

    def submit(self, job: Job | Submission) -> None:
        self._batches.waiting_since = self._batches.waiting_since or time.perf_counter()
        self._arrived.append(job)
        self._plan_round()

    def cancel(self, job: Infer) -> None:
        job.cancelled = True
        self._post(partial(self._batches.drop, _cancelled(), job))

    def call(self, work: Callable[[], T]) -> T:
        """Runs it now, between two rounds and in no session's turn."""
        if self._fault is not None:
            raise type(self._fault)(str(self._fault))
        try:
            return work()
        except DeviceError as error:
            self._give_up(error)
            raise
        except Exception as error:
            raise as_job_error(error) from error

    def retry_checkpoints(self) -> Save | None:
        """The job that finds out whether checkpoints, which failed, can be saved again."""
        failed = self._committer.failed_checkpoints
        return Save(failed) if failed else None

    async def stop(self) -> None:
        """Returns once every job submitted so far is answered."""
        while (self._arrived or self._unanswered) and self._fault is None:
            self._idle.clear()
            await self._idle.wait()
        for close in (self._waiter.shutdown, self._claimer.close, self.store_thread.close):
            await asyncio.to_thread(close)

    def _post(self, call: Callable[[], None]) -> None:
        self._inbox.append(call)
        self._plan_round()

    def _post_from_thread(self, call: Callable[[], None]) -> None:
        self._loop.call_soon_threadsafe(self._post, call)

    def _plan_round(self) -> None:
        if not self._round_is_due:
            self._round_is_due = True
            self._loop.call_soon(self._round)

    def _round(self) -> None:
        arrived, inbox = self._arrived, self._inbox
        self._arrived, self._inbox, self._round_is_due = [], [], False
        if self._fault is not None:
            return
        try:
            for call in inbox:
                call()
            for job in _merged_if_possible(arrived):
                self._take(job)
            self._reply()
            if self._is_overdue():
                self._drop_unfinished()
            self._start_ready()
            self._claimer.send()
            self._committer.send()
            # While jobs keep coming, their batches are filled as the device runs those before.
            self._batches.advance(may_wait=not (arrived or inbox))
            self._committer.send()
            self._reply()
            self._watch_device()
        except Exception as error:
            self._give_up(error)
        if not self._unanswered:
            self._idle.set()

    def _give_up(self, error: Exception) -> None:
        """After a fault the device's state cannot be trusted, so nothing more is answered from it."""
        if isinstance(error, DeviceError):
            log.exception("The device has failed; restart the server")
            self._fault = DeviceError(f"the device has failed and the server must be restarted: {error}")
        else:
            log.exception("The server cannot go on after this error; restart it")
            self._fault = EngineStopped(f"the server must be restarted after {type(error).__name__}; see its log")
        self._fail(self._fault)
        self._idle.set()

    def _watch_device(self) -> None:
        wait = self._batches.long_wait
        if self._ready or (wait is None and self._batches.busy):
            self._plan_round()
        elif wait is not None and wait != self._awaited:
            self._awaited = wait
            self._waiter.submit(self._wake_after, wait)

    def _wake_after(self, wait: Callable[[], None]) -> None:
        with suppress(DeviceError):  # The round meets it too.
            wait()
        self._post_from_thread(partial(setattr, self, "_awaited", None))

    def _take(self, job: Job | Submission) -> None:
        try:
            if isinstance(job, Submission):
                self._unanswered += max(len(job.widths), 1)
                self._admit_rows(job)
            else:
                self._unanswered += 1
                self._admit(job)
        except Exception as error:
            failed = RowJob.whole(job, np.zeros_like(job.widths), None) if isinstance(job, Submission) else job
            self._answers.append(Finished(failed, as_job_error(error), NO_SLOTS))

    def _admit(self, job: Job) -> None:
        """Puts a job in line behind the earlier jobs of its sessions."""
        if isinstance(job, Save):
            return self._committer.save(job)
        if isinstance(job, Control):
            job.slots = self._reserve(job.keys)
        elif isinstance(job, Upkeep):
            slots, is_open = self._table.resolve(job.handles, job.model)
            job.slots = slots[is_open]
        if self._turns.join(job, slots_of(job)):
            self._ready.append(job)

    def _admit_rows(self, submission: Submission) -> None:
        """Each row waits for its own session alone, unless it is part of a packed frame."""
        job = self._find_slots(submission)
        if submission.rows.packed:
            return self._admit(job)
        if job.refusals is not None:
            self._ready += job.pick(job.refusals != OK).split()
            job = job.pick(job.refusals == OK)
        if (waits := self._turns.join_rows(job.slots, partial(_WaitingRow, job))) is not None:
            job = job.pick(~waits)
        if len(job.numbers) or not len(submission.widths):
            self._ready += job.split()

    def _find_slots(self, submission: Submission) -> RowJob:
        """Stale and duplicate handles are refused at once, and take no turn."""
        rows = submission.rows
        if rows.handles is None:
            ids = rows.ids or ()
            known = list(map(self._table.slots.get, zip(repeat(rows.owner), ids)))  # type: ignore[arg-type]
            slots = self._reserve(map(partial(Key, rows.owner), ids)) if None in known else np.array(known, np.int64)
            return RowJob.whole(submission, slots, None)
        slots, is_open = self._table.resolve(rows.handles, submission.model)
        all_open = np.count_nonzero(is_open) == len(slots)
        twice = self._turns.repeated(slots if all_open else slots[is_open]) if rows.packed else NO_SLOTS
        if all_open and not len(twice):
            submission.resolved_at = self._table.turnover
            return RowJob.whole(submission, slots, None)
        refusals = np.where(is_open, np.isin(slots, twice) * Status.DUPLICATE, Status.UNKNOWN_SESSION)
        return RowJob.whole(submission, slots, refusals.astype(np.uint8))

    def _reserve(self, keys: Iterable[Key]) -> Slots:
        slots: list[int] = []
        try:
            for key in keys:
                slots.append(self._table.slot_of(key))
        except Exception:
            self._table.free_vacant(self._turns.idle(np.array(slots, np.int64)))
            raise
        return np.array(slots, np.int64)

    def _drop_unfinished(self) -> None:
        error = Unavailable("the server is shutting down and dropped this request; nothing was applied")
        self._batches.drop(error)
        self._claimer.drop_waiting(error)
        self._answers += [Finished.failed(job, error) for job in self._ready if not isinstance(job, Upkeep)]
        self._ready[:] = [job for job in self._ready if isinstance(job, Upkeep)]

    def _start_ready(self) -> None:
        ready = self._claimer.screen(self._ready)
        self._ready.clear()
        for job in ready:
            self._start(job)

    def _start(self, job: Job) -> None:
        try:
            started = self._begin_with_room(job)
        except DeviceError:
            raise
        except Exception as error:
            may_wait = isinstance(error, PoolFull) and self._rows_will_return()
            # The cause may be in one row, or in their number. Where not even one would fit, they wait together.
            if isinstance(job, RowJob) and job.divisible and not (may_wait and job.model.pool.free < 2):
                self._start(job.pick(slice(len(job.numbers) // 2)))
                self._start(job.pick(slice(len(job.numbers) // 2, None)))
            elif may_wait:
                self._short_of_rows.append(job)
            else:  # A stale copy may be the cause, which the committer finds out.
                self._committer.add(Finished.failed(job, as_job_error(error)))
            return
        if isinstance(started, Finished):
            self._commit(started)
        else:
            self._batches.add(job, started if isinstance(started, list) else [started])

    def _rows_will_return(self) -> bool:
        return self._batches.busy or self._committer.has_changes or bool(self._answers)

    def _begin_with_room(self, job: Job) -> Started:
        while True:
            try:
                return self._begin(job)
            except PoolFull:
                divisible = isinstance(job, RowJob) and job.divisible
                if divisible or self._rows_will_return() or not self.residency.make_room(slots_of(job)):
                    raise

    def _begin(self, job: Job) -> Started:
        if isinstance(job, Upkeep):
            slots, is_open = self._table.resolve(job.handles, job.model)
            return Finished(job, None, job.slots, job.perform(self._table, slots[is_open]))
        if isinstance(job, RowJob) and not job.stored and self._committer.checkpoint_failure is not None:
            return Finished.failed(job, StoreUnavailable(self._committer.checkpoint_failure))
        if self._table.parked:
            self.residency.wake(slots_of(job))
        if isinstance(job, RowJob):
            return stepping.start_rows(self._table, job)
        if isinstance(job, Infer):
            if job.cancelled:
                raise _cancelled()
            kept = self._limits.quota(job.model.footprint).spare_rows // 8  # Long stateless work leaves them free.
            if self._batches.busy and job.model.pool.free - 2 * len(job.input) < kept:
                raise PoolFull("the state pool's last rows are kept for sessions")
            return stepping.start_infer(job)
        assert isinstance(job, Control)
        result, change = job.perform(self._table, job.slots)
        held = job.slots[result.handles != NO_HANDLE] if isinstance(result, Opened) else job.slots
        erases = job.erases and bool(self._table.damaged[job.slots].all())
        return Finished(job, result, job.slots, change, None if job.holder is None else held, erases)

    def _commit(self, finished: Finished) -> None:
        if (change := finished.change) is not None and change.opens:
            try:
                self._catalog.check_served(change.model)
            except (UnknownModel, ModelBuilding) as error:
                change.model.pool.release(change.rows)
                finished = Finished.failed(finished.job, error)
        self._committer.add(finished)

    def _repeat(self, job: RowJob | Control) -> None:
        """Runs a job again that met a stale copy. It keeps its turn."""
        job.attempts += 1
        if job.attempts >= _MOST_ATTEMPTS:
            return self._answers.append(Finished.failed(job, SessionMoved.error()))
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
        next_in_line: list[Job | _WaitingRow] = []
        for each in answers:
            self._unanswered -= max(len(each.job.numbers), 1) if isinstance(each.job, RowJob) else 1
            next_in_line += self._turns.leave(each.slots)
            if len(vacant := each.slots[self._table.runs(each.slots, None)]):
                self._table.free_vacant(self._turns.idle(vacant))
        self._ready += _as_jobs(next_in_line)
        try:
            self.residency.trim()
        except Exception as error:
            as_job_error(error)  # No job's fault, and the sessions merely stay on the device.
        self._deliver(answers)


def _merged_if_possible(jobs: list[Job | Submission]) -> list[Job | Submission]:
    try:
        return merged(jobs)
    except MemoryError:
        return jobs


def _as_jobs(next_in_line: list[Job | _WaitingRow]) -> list[Job]:
    """Rows that came together and whose turns came together go on together."""
    jobs: list[Job] = []
    rows: dict[RowJob, list[int]] = {}
    for each in next_in_line:
        if isinstance(each, _WaitingRow):
            rows.setdefault(each.job, []).append(each.row)
        else:
            jobs.append(each)
    return jobs + [part for job, numbers in rows.items() for part in job.pick(np.sort(numbers)).split()]


def _width(job: Job) -> int:
    return len(job.input) if isinstance(job, Infer) else len(slots_of(job))


def _cancelled() -> Unavailable:
    return Unavailable("the request was cancelled")
