"""The engine's loop. It alone drives the device and changes sessions.

It runs on the event loop, in rounds. A thread of its own would trade the GIL with the event loop at nearly every NumPy
call, which takes several times as long as the work.
"""

import asyncio
import logging
import sys
from collections.abc import Callable
from typing import TypeVar

from qlstm.errors import DeviceError, PoolFull
from qlstm.sessions import stepping
from qlstm.sessions.batches import Batches, Run
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.durability.claims import Claimer
from qlstm.sessions.durability.commits import Committer, Save
from qlstm.sessions.durability.residency import Residency
from qlstm.sessions.durability.store_thread import StoreThread
from qlstm.sessions.errors import EngineStopped, ModelBuilding, Unavailable, UnknownModel, as_job_error
from qlstm.sessions.jobs import Control, Infer, Job, RowJob, Upkeep
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import NO_HANDLE
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.store import Store, StoreUnavailable
from qlstm.sessions.table import SessionTable

log = logging.getLogger(__name__)

T = TypeVar("T")

# By default, the store's thread and the loop could each keep the other waiting for the GIL for 5 ms at a time.
_SWITCH_SECONDS = 0.0003


class Loop:
    def __init__(
        self,
        table: SessionTable,
        queue: JobQueue,
        store: Store,
        catalog: Catalog,
        limits: Limits,
        metrics: Metrics,
        is_overdue: Callable[[], bool],
    ) -> None:
        self._table, self._queue, self._catalog, self._limits = table, queue, catalog, limits
        self.store_thread = StoreThread(store, metrics, queue)
        self.residency = Residency(table, queue.turns, limits)
        self.committer = Committer(table, queue, self.store_thread, metrics)
        self._claimer = Claimer(table, queue, self.store_thread, store, catalog)
        self.batches = Batches(queue, metrics)
        # After a stop's deadline, unfinished work is dropped and only saving goes on.
        self._is_overdue = is_overdue
        sys.setswitchinterval(_SWITCH_SECONDS)
        self._task = asyncio.create_task(self._run())

    async def _run(self) -> None:
        queue = self._queue
        while True:
            await queue.has_work.wait()
            queue.has_work.clear()
            try:
                self._round()
            except Exception as error:
                return self._give_up(error)
            if queue.ready or queue.finished or self.batches.needs_round() or queue.has_work.is_set():
                queue.has_work.set()
                await asyncio.sleep(0)

    def _round(self) -> None:
        """Take, claim, check, launch, land, commit, answer."""
        queue, committer = self._queue, self.committer
        had_news = queue.take()
        self._answer()  # Jobs that the store has just committed make way for the next in line.
        if self._is_overdue():
            self._drop_unfinished()
        ready, queue.ready = queue.ready, []
        for job in self._claim(ready):
            self._start(job)
        committer.send()
        # While jobs keep coming, the loop fills new batches and does not wait for the device.
        for job in self.batches.advance(may_wait=not had_news):
            self._commit(job)
        committer.send()
        self._answer()

    def _claim(self, jobs: list[Job]) -> list[Job]:
        """Gives the jobs whose sessions are in memory. The others wait until the store has been read."""
        here: list[Job] = []
        for job in jobs:
            if job.stored:
                here += self._claimer.screen(job)
            else:  # A handle never claims its session, which may have been resumed elsewhere.
                self._table.forget_doubted(job.slots)
                here.append(job)
        if self._claimer.waiting:
            self._claimer.send()
        return here

    def _start(self, job: Job) -> None:
        if isinstance(job, Save):
            return self.committer.save(job)
        try:
            runs = self._check_with_room(job)
        except DeviceError:
            raise
        except Exception as error:
            may_wait = isinstance(error, PoolFull) and self._rows_will_return()
            # One bad row or too many rows may be the cause, so the job is halved. If the pool is full, it waits whole.
            if isinstance(job, RowJob) and job.divisible and not (may_wait and job.model.pool.free < 2):
                for half in job.halves():
                    self._start(half)
            elif may_wait:
                self._queue.wait_for_rows(job)
            else:  # The committer checks whether a stale copy caused this, and then runs the job again.
                job.fail(as_job_error(error))
                self.committer.add(job)
            return
        if runs:
            self.batches.add(job, runs)
        else:
            self._commit(job)

    def _check_with_room(self, job: Job) -> list[Run]:
        while True:
            try:
                return self._check(job)
            except PoolFull:
                divisible = isinstance(job, RowJob) and job.divisible
                if divisible or self._rows_will_return() or not self.residency.make_room(job.slots):
                    raise

    def _check(self, job: Job) -> list[Run]:
        """Checks a job against its sessions. It gives the work for the device, or none if the job has its result."""
        table = self._table
        if isinstance(job, Upkeep):
            slots, is_open = table.resolve(job.handles, job.model)
            job.change = job.perform(table, slots[is_open])
            return []
        if isinstance(job, RowJob) and not (job.stored or job.rows.is_call) and self.committer.checkpoint_failure:
            job.fail(StoreUnavailable(self.committer.checkpoint_failure))
            return []
        if table.parked:
            self.residency.wake(job.slots)
        if isinstance(job, RowJob):
            return stepping.start_rows(table, job)
        if isinstance(job, Infer):
            if job.future is not None and job.future.cancelled():
                return []
            # Long stateless work must leave some rows for sessions.
            kept = self._limits.quota(job.model.footprint).spare_rows // 8
            if self.batches.busy and job.model.pool.free - 2 * len(job.input) < kept:
                raise PoolFull("the state pool's last rows are kept for sessions")
            return [stepping.start_infer(job)]
        assert isinstance(job, Control)
        job.result, job.change = job.perform(table, job.slots)
        job.held = None if job.stream is None else job.slots[job.result.handles != NO_HANDLE]
        job.erases = job.deletes and bool(table.damaged[job.slots].all())
        return []

    def _rows_will_return(self) -> bool:
        return self.batches.busy or self.committer.has_changes or bool(self._queue.finished)

    def _commit(self, job: Job) -> None:
        if (change := job.change) is not None and change.opens:
            try:
                self._catalog.check_served(change.model)
            except (UnknownModel, ModelBuilding) as error:
                change.model.pool.release(change.rows)
                job.fail(error)
        self.committer.add(job)

    def _answer(self) -> None:
        if not self._queue.finished:
            return
        self._queue.send_answers()
        if self._table.has_grown:
            try:
                self.residency.trim()
            except Exception as error:
                as_job_error(error)  # This logs the error. No job fails, and the sessions stay on the device.

    def call(self, work: Callable[[], T]) -> T:
        """Runs `work` now, between two rounds, without waiting for any session's turn."""
        if isinstance(self._queue.refusal, DeviceError):
            self._queue.check_accepting()
        try:
            return work()
        except DeviceError as error:
            self._task.cancel()
            self._give_up(error)
            raise
        except Exception as error:
            raise as_job_error(error) from error

    async def stop(self) -> None:
        """Returns once every job so far is answered."""
        while not self._queue.is_empty:
            await asyncio.sleep(0.002)
        self._task.cancel()
        for close in (self.batches.close, self._claimer.close, self.store_thread.close):
            await asyncio.to_thread(close)

    def _drop_unfinished(self) -> None:
        queue = self._queue
        error = Unavailable("the server is shutting down and dropped this request; nothing was applied")
        self.batches.drop(error)
        self._claimer.drop_waiting(error)
        ready, queue.ready = queue.ready, [job for job in queue.ready if isinstance(job, Upkeep | Save)]
        for job in ready:
            if not isinstance(job, Upkeep | Save):
                queue.fail(job, error)

    def _give_up(self, error: Exception) -> None:
        """After a fault the device's state cannot be trusted, so nothing more is answered from it."""
        if isinstance(error, DeviceError):
            log.exception("The device has failed; restart the server")
            self._queue.fail_all(DeviceError(f"the device has failed and the server must be restarted: {error}"))
        else:
            log.exception("The server cannot go on after this error; restart it")
            self._queue.fail_all(
                EngineStopped(f"the server must be restarted after {type(error).__name__}; see its log")
            )
