"""The one thread that drives a device and changes sessions."""

import logging
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np

from qlstm.errors import DeviceError, PoolFull, QlstmError
from qlstm.sessions import advance, boundary
from qlstm.sessions.bulk import NO_HANDLE, Opened
from qlstm.sessions.catalog import Catalog, ServedModel
from qlstm.sessions.errors import SessionMoved, Unavailable
from qlstm.sessions.jobs import NO_SLOTS, OK, Control, Finished, Infer, Job, Many, Status, Step
from qlstm.sessions.keeper import Keeper
from qlstm.sessions.limits import Limits
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.residency import Residency, Version
from qlstm.sessions.run import Flight, Run, Started
from qlstm.sessions.scheduler import Budget, Scheduler
from qlstm.sessions.store import StoreUnavailable
from qlstm.sessions.table import DOUBTED, SessionTable, Slots
from qlstm.sessions.turns import Turns

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 8  # Of a request whose session other replicas keep taking


class Worker:
    """A job waits for its sessions' turn, runs, is committed and is answered, in that order.

    `deliver` gets the answers after each commit, and `fail` the error that stopped the thread. Both run on it.
    """

    def __init__(
        self,
        table: SessionTable,
        keeper: Keeper,
        catalog: Catalog,
        limits: Limits,
        metrics: Metrics,
        deliver: Callable[[list[Finished]], object],
        fail: Callable[[QlstmError], object],
    ) -> None:
        self._table, self._metrics = table, metrics
        self._deliver, self._fail, self._keeper = deliver, fail, keeper
        self._inbox: queue.SimpleQueue[list[Job] | Callable[[], None] | None] = queue.SimpleQueue()
        self._turns: Turns[Job] = Turns(table.size)
        self.residency = Residency(table, self._turns, keeper, catalog, limits)
        self._builder = ThreadPoolExecutor(1, "qlstm-builder")
        self._short_of_model: dict[Version, list[Job]] = {}
        self._built: list[ServedModel] = []  # Kept loaded until their sessions refer to them
        self._attempts: Counter[Job] = Counter()
        self._stopping = False
        self._submitted_at: deque[float] = deque()  # Of each list of jobs in the inbox
        self._waiting_since = 0.0  # Of the oldest job that came after the last launch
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
        self._submitted_at.append(time.perf_counter())
        self._inbox.put(jobs)

    def stop(self) -> None:
        """Blocks until every job submitted so far is answered."""
        self._inbox.put(None)
        self._thread.join()
        self._builder.shutdown()

    def _work(self) -> None:
        try:
            while not self._stopping or self._ready or self._runs or self._short_of_model:
                self._read_inbox()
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

    def _read_inbox(self) -> None:
        wait = not (self._ready or self._runs)
        while wait or not self._inbox.empty():
            message, wait = self._inbox.get(), False
            if message is None:
                self._stopping = True
            elif callable(message):
                message()
            else:
                submitted_at = self._submitted_at.popleft()
                self._waiting_since = self._waiting_since or submitted_at
                for job in message:
                    self._admit(job)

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
        job.refusals = np.where(is_open, OK, Status.UNKNOWN_SESSION).astype(np.uint8)
        live = slots[is_open]
        if len(live) > 1:
            # Of the rows that name one slot, only one finds its own number there afterwards.
            numbers = np.arange(len(live))
            self._last_row[live] = numbers
            if len(twice := live[self._last_row[live] != numbers]):
                job.refusals[is_open & np.isin(slots, twice)] = Status.DUPLICATE
        return slots[np.equal(job.refusals, OK)]

    def _start_ready(self) -> None:
        ready, self._ready = self._bring_sessions(self._ready), []
        self._built = []
        single_steps: dict[ServedModel, list[Job]] = {}
        for job in ready:
            if isinstance(job, Step) and len(job.input) == 1 and job.operation not in boundary.OPERATIONS:
                single_steps.setdefault(job.model, []).append(job)
            else:
                self._start([job])
        for jobs in single_steps.values():
            self._start(jobs)

    def _bring_sessions(self, jobs: list[Job]) -> list[Job]:
        """Claims, in one call, the sessions of these jobs that are not here. Gives the jobs that can start."""
        table = self._table
        named = [job.slot for job in jobs if isinstance(job, Step)]
        obstacles: dict[int, Version | QlstmError] = {}
        for job in jobs:
            if isinstance(job, Many):  # A handle never claims its session: that may have been resumed elsewhere.
                if (doubted := table.epoch[job.slots] == DOUBTED).any():
                    table.forget(job.slots[doubted])
            elif isinstance(job, Control) and len(job.slots):
                try:
                    self._discard_stale(job)
                    named += job.slots.tolist()
                except StoreUnavailable as error:
                    obstacles[job.slots.item(0)] = error
        if named and len(absent := (slots := np.array(named))[table.epoch[slots] <= 0]):
            obstacles |= self.residency.load(absent)
        return [job for job in jobs if self._is_clear(job, obstacles)] if obstacles else jobs

    def _discard_stale(self, job: Control) -> None:
        table = self._table
        if job.rewinds:
            job.rewinds = False
            if job.holder is not None:
                table.release(job.holder, job.slots)
            table.forget(job.slots)
        elif len(job.slots) > 1 and self._keeper.store.shared:
            # The store fences each key for itself, so a fork could copy a stale parent.
            self._keeper.verify(job.slots[table.epoch[job.slots] > 0])

    def _is_clear(self, job: Job, obstacles: dict[int, Version | QlstmError]) -> bool:
        slots = _slots_of(job)
        obstacle = next((obstacles[slot] for slot in slots.tolist() if slot in obstacles), None)
        if isinstance(obstacle, QlstmError):
            self._finished.append(Finished([job], [obstacle], slots))
        elif obstacle is not None:
            if obstacle not in self._short_of_model:
                building = self._builder.submit(self.residency.fetch_model, *obstacle)
                building.add_done_callback(lambda done: self._inbox.put(partial(self._take_model, obstacle, done)))
            self._short_of_model.setdefault(obstacle, []).append(job)
        return obstacle is None

    def _take_model(self, version: Version, built: Future[ServedModel]) -> None:
        jobs = self._short_of_model.pop(version)
        if (error := built.exception()) is None:
            self._built.append(built.result())
            self._ready += jobs
            return
        log.error("Cannot load %s, version %s, from the store: %s", *version, error)
        refusal = Unavailable(f"this session runs {version[0]!r} version {version[1]}, which did not load: {error}")
        self._finished += [Finished([job], [refusal], _slots_of(job)) for job in jobs]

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
            elif isinstance(error, PoolFull) and self.residency.make_room(_slots_of(jobs[0])):
                self._start(jobs)
            else:
                self._finished.append(Finished(jobs, [error], _slots_of(jobs[0])))
            return
        if isinstance(started, Finished):
            self._stage(started)
            return
        for run in started if isinstance(started, list) else [started]:
            pipeline = run.model.pipeline
            sessions, steps, _ = run.inputs.shape
            lane = id(run.model)  # The scheduler remembers lanes, and must not keep a version loaded.
            self._scheduler.add(run, lane, Budget(pipeline.max_sessions, pipeline.max_work), sessions, steps)
            self._runs += 1

    def _begin(self, jobs: list[Job]) -> Started:
        job = jobs[0]
        if isinstance(job, Many) and job.needs_state and self._keeper.failure is not None:
            raise StoreUnavailable(self._keeper.failure)
        if self._table.parked and (not isinstance(job, Many) or job.needs_state):
            self.residency.wake(np.concatenate([_slots_of(each) for each in jobs]))
        if isinstance(job, Many):
            slots, still_open = self._table.resolve(job.handles, job.model)
            status = job.refusals.copy()
            if not still_open.all():
                status[~still_open] = Status.UNKNOWN_SESSION
                expired = self._table.expired_generation[slots] == job.handles // self._table.size + 1
                status[~still_open & expired & (job.handles != NO_HANDLE)] = Status.SESSION_EXPIRED
            return job.begin(self._table, job, slots, status)
        if isinstance(job, Infer):
            return advance.start_infer(job)
        if isinstance(job, Control):
            result, change = job.perform(self._table, job.slots)
            held = job.slots[result.handles != NO_HANDLE] if isinstance(result, Opened) else job.slots
            return Finished(jobs, [result], job.slots, change, None if job.holder is None else held)
        if job.operation in boundary.OPERATIONS:
            return boundary.start(self._table, job)
        return advance.start_each(self._table, [job for job in jobs if isinstance(job, Step)])

    def _launch(self) -> None:
        while not self._flights or len(self._flights) < self._flights[0].model.pipeline.depth:
            plan = self._scheduler.next()
            if plan is None:
                if not self._flights:
                    self._waiting_since = 0.0  # Those jobs needed no batch.
                return
            self._flights.append(flight := Flight(plan))
            if self._waiting_since:
                self._metrics.queue_seconds.observe(flight.started - self._waiting_since)
                self._waiting_since = 0.0

    def _land(self) -> None:
        flight = self._flights.popleft()
        complete = flight.land()
        plan, seconds = flight.plan, time.perf_counter() - flight.started
        self._scheduler.done(plan, seconds)
        for run in complete:
            self._runs -= 1
            if (finished := run.finish()) is not None:
                self._stage(finished)
        self._metrics.count_batch(flight.model.name, plan.sessions, plan.steps, flight.started, seconds)

    def _stage(self, finished: Finished) -> None:
        if finished.change is not None:
            self._table.stage(finished.change)
        self._finished.append(finished)

    def _commit(self) -> None:
        """The one place where sessions change: spare rows become theirs, and only then do answers go out."""
        finished, again = self._keeper.commit(self._finished)
        self._finished = []
        for job in again:  # They keep their turn.
            self._attempts[job] += 1
            if self._attempts[job] < _MOST_ATTEMPTS:
                self._ready.append(job)
            else:
                finished.append(Finished([job], [SessionMoved.error()], _slots_of(job)))
        if self._attempts:
            for each in finished:
                for job in each.jobs:
                    self._attempts.pop(job, None)
        self._ready += self._short_of_rows
        self._short_of_rows = []
        for each in finished:
            self._ready += self._turns.leave(each.slots)
            if len(vacant := each.slots[self._table.runs(each.slots, None)]):
                self._table.free_vacant(self._turns.idle(vacant))
        self.residency.trim()
        self._deliver(finished)


def _slots_of(job: Job) -> Slots:
    if isinstance(job, Step):
        return np.array([job.slot])
    return NO_SLOTS if isinstance(job, Infer) else job.slots
