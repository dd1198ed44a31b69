"""The one thread that drives a device and changes sessions."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

import numpy as np

from qlstm.errors import DeviceError, PoolFull, QlstmError
from qlstm.sessions import advance, boundary
from qlstm.sessions.catalog import ServedModel
from qlstm.sessions.jobs import NO_SLOTS, Control, Finished, Infer, Job, Many, Status, Step
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.run import Flight, Run, Started
from qlstm.sessions.scheduler import Budget, Scheduler
from qlstm.sessions.table import Change, SessionTable, Slots
from qlstm.sessions.turns import Turns

log = logging.getLogger(__name__)

# Sees every batch of changes before they apply. If it raises a QlstmError, none applies and their callers get it.
Journal = Callable[[SessionTable, Sequence[Change]], None]


class Worker:
    """A job waits for its sessions' turn, runs, is committed and is answered, in that order.

    `deliver` gets the answers after each commit, and `fail` the error that stopped the thread. Both run on it.
    """

    def __init__(
        self,
        table: SessionTable,
        metrics: Metrics,
        deliver: Callable[[list[Finished]], object],
        fail: Callable[[QlstmError], object],
        journal: Journal | None = None,
    ) -> None:
        self._table, self._metrics = table, metrics
        self._deliver, self._fail, self._journal = deliver, fail, journal
        self._inbox: queue.SimpleQueue[list[Job] | None] = queue.SimpleQueue()
        self._turns: Turns[Job] = Turns(table.size)
        self._last_row = np.zeros(table.size, np.int64)
        self._scheduler: Scheduler[Run] = Scheduler()
        self._ready: list[Job] = []
        self._short_of_rows: list[Job] = []
        self._runs = 0
        self._flights: deque[Flight] = deque()
        self._finished: list[Finished] = []
        self._thread = threading.Thread(target=self._work, name="qlstm-worker", daemon=True)
        self._thread.start()

    def submit(self, jobs: list[Job]) -> None:
        self._inbox.put(jobs)

    def stop(self) -> None:
        """Blocks until every job submitted so far is answered."""
        self._inbox.put(None)
        self._thread.join()

    def _work(self) -> None:
        try:
            stopping = False
            while not stopping or self._ready or self._runs:
                wait = not (self._ready or self._runs)
                while wait or not self._inbox.empty():
                    jobs, wait = self._inbox.get(), False
                    stopping |= jobs is None
                    for job in jobs or ():
                        self._admit(job)
                self._start_ready()
                self._launch()
                if self._flights:
                    self._land()
                if self._finished:
                    self._commit()
        except Exception as error:
            # After a fault the device's state cannot be trusted, so nothing more is answered from it.
            log.exception("The device worker stopped; restart the server")
            self._fail(DeviceError(f"the device worker stopped and the server must be restarted: {error}"))

    def _admit(self, job: Job) -> None:
        """Puts a job in line behind the earlier jobs of its sessions."""
        try:
            if isinstance(job, Step):
                job.slot = self._table.slot_of(job.key)
                may_start = self._turns.join_one(job, job.slot)
            elif isinstance(job, Infer):
                may_start = True
            else:
                job.slots = self._screen(job) if isinstance(job, Many) else self._reserve(job)
                may_start = self._turns.join(job, job.slots)
        except QlstmError as error:
            self._finished.append(Finished([job], [error], NO_SLOTS))
        else:
            if may_start:
                self._ready.append(job)

    def _reserve(self, job: Control) -> Slots:
        slots: list[int] = []
        try:
            for key in job.keys:
                slots.append(self._table.slot_of(key))
        except QlstmError:
            self._table.free_vacant(self._turns.idle(np.array(slots, np.int64)))
            raise
        return np.array(slots, np.int64)

    def _screen(self, job: Many) -> Slots:
        """Refuses the rows with stale or duplicate handles, and returns the slots of the others."""
        slots, is_open = self._table.resolve(job.handles, job.model)
        job.refusals = np.where(is_open, Status.OK, Status.UNKNOWN_SESSION).astype(np.uint8)
        live = slots[is_open]
        if len(live) > 1:
            # Of the rows that name one slot, only one finds its own number there afterwards.
            numbers = np.arange(len(live))
            self._last_row[live] = numbers
            if len(twice := live[self._last_row[live] != numbers]):
                job.refusals[is_open & np.isin(slots, twice)] = Status.DUPLICATE
        return slots[np.equal(job.refusals, Status.OK)]

    def _start_ready(self) -> None:
        ready, self._ready = self._ready, []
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
            started = self._begin(jobs)
        except DeviceError:
            raise
        except QlstmError as error:
            if len(jobs) > 1:
                self._start(jobs[: len(jobs) // 2])
                self._start(jobs[len(jobs) // 2 :])
            elif isinstance(error, PoolFull) and (self._runs or self._finished):
                self._short_of_rows += jobs
            else:
                self._finished.append(Finished(jobs, [error], _slots_of(jobs[0])))
            return
        if isinstance(started, Finished):
            self._stage(started)
            return
        for run in started if isinstance(started, list) else [started]:
            pipeline = run.model.pipeline
            sessions, steps, _ = run.inputs.shape
            self._scheduler.add(run, run.model, Budget(pipeline.max_sessions, pipeline.max_work), sessions, steps)
            self._runs += 1

    def _begin(self, jobs: list[Job]) -> Started:
        job = jobs[0]
        if isinstance(job, Many):
            slots, still_open = self._table.resolve(job.handles, job.model)
            status = job.refusals.copy()
            status[~still_open] = Status.UNKNOWN_SESSION
            return job.begin(self._table, job, slots, status)
        if isinstance(job, Infer):
            return advance.start_infer(job)
        if isinstance(job, Control):
            result, change = job.perform(self._table, job.slots)
            return Finished(jobs, [result], job.slots, change)
        if job.operation in boundary.OPERATIONS:
            return boundary.start(self._table, job)
        return advance.start_each(self._table, [job for job in jobs if isinstance(job, Step)])

    def _launch(self) -> None:
        while not self._flights or len(self._flights) < self._flights[0].model.pipeline.depth:
            plan = self._scheduler.next()
            if plan is None:
                return
            self._flights.append(Flight(plan))

    def _land(self) -> None:
        flight = self._flights.popleft()
        complete = flight.land()
        plan, seconds = flight.plan, time.perf_counter() - flight.started
        self._scheduler.done(plan, seconds)
        for run in complete:
            self._runs -= 1
            if (finished := run.finish()) is not None:
                self._stage(finished)
        self._metrics.steps.labels(flight.model.name).inc(plan.sessions * plan.steps)
        self._metrics.batch_sessions.observe(plan.sessions)
        self._metrics.batch_seconds.observe(seconds)

    def _stage(self, finished: Finished) -> None:
        if finished.change is not None:
            self._table.stage(finished.change)
        self._finished.append(finished)

    def _commit(self) -> None:
        """The one place where sessions change: spare rows become theirs, and only then do answers go out."""
        finished, self._finished = self._finished, []
        changes = [each.change for each in finished if each.change is not None]
        try:
            if self._journal is not None and changes:
                self._journal(self._table, changes)
        except QlstmError as error:
            for change in changes:
                self._table.abandon(change)
            finished = [each._replace(results=[error] * len(each.jobs)) if each.change else each for each in finished]
        else:
            for change in changes:
                self._table.apply(change)
        self._ready += self._short_of_rows
        self._short_of_rows = []
        for each in finished:
            self._ready += self._turns.leave(each.slots)
            self._table.free_vacant(self._turns.idle(each.slots))
        self._deliver(finished)


def _slots_of(job: Job) -> Slots:
    if isinstance(job, Step):
        return np.array([job.slot])
    return NO_SLOTS if isinstance(job, Infer) else job.slots
