"""Keeps the device busy: takes the runs of jobs, launches them in batches, and gives the jobs back when they end."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from qlstm.errors import PoolFull, QlstmError
from qlstm.sessions.errors import as_job_error
from qlstm.sessions.jobs import Finished, Job
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.run import Flight, Run
from qlstm.sessions.scheduler import BatchBudget, BatchPlan, Scheduler

_SHORT_SECONDS = 0.001  # The event loop may wait so long for a batch.


@dataclass(slots=True, eq=False)
class _Work:
    job: Job
    runs: list[Run]


class Batches:
    """`finish` gets the work that is complete, and `answer` what failed or was dropped."""

    def __init__(
        self, metrics: Metrics, finish: Callable[[Finished], None], answer: Callable[[Finished], None]
    ) -> None:
        self._metrics, self._finish, self._answer = metrics, finish, answer
        self._scheduler: Scheduler[Run] = Scheduler()
        self._flights: deque[Flight] = deque()
        self._work: dict[Run, _Work] = {}
        self._dropped: dict[_Work, QlstmError] = {}  # Until none of it is on the device
        self.waiting_since = 0.0  # Of the oldest job that came after the last launch

    @property
    def busy(self) -> bool:
        return bool(self._work)

    @property
    def long_wait(self) -> Callable[[], None] | None:
        """If the oldest batch is too long for `advance` to wait for, the call that does. It suits any thread."""
        if not self._flights:
            return None
        flight = self._flights[0]
        is_short = flight.model.step_seconds * flight.plan.sessions * flight.plan.steps <= _SHORT_SECONDS
        return None if is_short else flight.wait

    def add(self, job: Job, runs: list[Run]) -> None:
        work = _Work(job, runs)
        for run in runs:
            pipeline = run.model.pipeline
            sessions, steps, _ = run.inputs.shape
            lane = id(run.model)  # The scheduler remembers lanes, and must not keep a version loaded.
            budget = BatchBudget(pipeline.max_sessions, pipeline.max_work, pipeline.max_steps)
            self._scheduler.add(run, lane, budget, sessions, steps)
            self._work[run] = work

    def drop(self, error: QlstmError, job: Job | None = None) -> None:
        """Ends the work of one job, or of all, without changing a session."""
        for work in self._work.values():
            if job is None or work.job is job:
                self._dropped.setdefault(work, error)

    def advance(self, *, may_wait: bool) -> None:
        """Fills the device's queue, and takes the results of the batches that have ended."""
        self._launch()
        if may_wait and self._flights and self.long_wait is None:
            self._land()
        while self._flights and self._flights[0].has_ended:
            self._land()
        self._launch()

    def _clear_dropped(self) -> None:
        self._scheduler.remove({run for work in self._dropped for run in work.runs})
        flying = {self._work[part.run] for flight in self._flights for part in flight.plan.parts}
        for work in self._dropped.keys() - flying:
            self._forget(work)
            self._abandon(work, self._dropped.pop(work))

    def _launch(self) -> None:
        if self._dropped:
            self._clear_dropped()
        while not self._flights or len(self._flights) < self._flights[0].model.pipeline.depth:
            plan = self._scheduler.next()
            if plan is None:
                if not self._flights:
                    self.waiting_since = 0.0  # Those jobs needed no batch.
                return
            if (flight := self._launch_what_fits(plan)) is None:
                return
            self._flights.append(flight)
            if self.waiting_since:
                self._metrics.queue_seconds.observe(flight.started - self.waiting_since)
                self.waiting_since = 0.0

    def _launch_what_fits(self, plan: BatchPlan[Run]) -> Flight | None:
        while True:
            try:
                return Flight(plan)
            except PoolFull as error:
                if (smaller := self._scheduler.halve(plan)) is None:
                    self._dropped.setdefault(self._work[plan.parts[0].run], error)
                    return None
                plan = smaller

    def _land(self) -> None:
        flight = self._flights.popleft()
        flight.land()
        plan, seconds = flight.plan, time.perf_counter() - flight.started
        self._scheduler.done(plan, seconds)
        for work in dict.fromkeys(self._work[part.run] for part in plan.parts):
            for run in work.runs:
                if run.error is not None and work not in self._dropped:
                    self._dropped[work] = as_job_error(run.error)
            if work not in self._dropped and not any(run.work_left for run in work.runs):
                self._complete(work)
        flight.model.step_seconds = min(flight.model.step_seconds, seconds / (plan.sessions * plan.steps))
        self._metrics.count_batch(flight.model.name, plan.sessions, plan.steps, flight.started, seconds)

    def _complete(self, work: _Work) -> None:
        self._forget(work)
        try:
            *_, finished = [run.finish() for run in work.runs]
            assert finished is not None
        except Exception as error:
            self._abandon(work, as_job_error(error))
        else:
            self._finish(finished)

    def _forget(self, work: _Work) -> None:
        for run in work.runs:
            del self._work[run]

    def _abandon(self, work: _Work, error: QlstmError) -> None:
        for run in work.runs:
            run.abandon()
        self._answer(Finished.failed(work.job, error))
