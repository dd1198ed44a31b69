"""Keeps the device busy: launches the jobs' work in batches, and gives each job back when its last batch has ended."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW, Batch
from qlstm.errors import DeviceError, PoolFull, QlstmError
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.chunks import JoinedSteps
from qlstm.sessions.errors import as_job_error
from qlstm.sessions.inputs import as_type, copy_input
from qlstm.sessions.jobs import Job, RowJob
from qlstm.sessions.messages import SHORT_STEPS
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.queue import JobQueue
from qlstm.sessions.scheduler import MIN_PIECE_WORK, PIECE_SECONDS, BatchBudget, BatchPlan, Scheduler

_SHORT_SECONDS = 0.002  # The event loop may block for a batch that takes no longer than this.
_LIVE_SECONDS = 1.0  # Other work gives way for this long after each live row.
_SIZE_BITS = 4  # A padded batch's size has this many significant bits, so padding adds an eighth at most.
_NO_ROWS = np.empty(0, np.int32)


class Run:
    """Runs `inputs[B,T,I]` from the `source` rows, which it never writes. Raises PoolFull without spare rows.

    It fills the first steps of the rows at `places` in `output`, or of all rows. When all is done, `rows` hold the
    final state, and `finish` must keep or `discard` them.
    """

    def __init__(
        self,
        job: Job,
        model: ServedModel,
        source: NDArray[np.int32],
        inputs: NDArray[Any] | JoinedSteps,
        finish: Callable[["Run"], None],
        output: NDArray[Any],
        places: NDArray[np.int64] | None = None,
    ) -> None:
        sessions, steps, _ = inputs.shape
        self.job, self.model, self.source, self.inputs = job, model, source, inputs
        self.output, self._places, self._finish = output, places, finish
        self.finite = np.ones(sessions, bool)
        self.clipped: NDArray[np.int64] | None = None  # It is [B,T] once the device has clipped a value.
        self.work_left = sessions * steps
        self.error: Exception | None = None  # What went wrong on the host
        # A batch may not write a row that it reads, so the pieces of a sequence alternate between two.
        self._spare = model.allocate(sessions if steps == 1 else 2 * sessions)
        self.rows, self._next_rows = self._spare[:sessions], self._spare[sessions:]

    def put_on(self, batch: Batch, place: slice, sessions: slice, steps: slice) -> bool:
        """Puts a piece at `place` in the batch. Returns True if the device will write straight to `output`."""
        if steps.start == 0:
            batch.source[place] = self.source[sessions]
        else:
            batch.source[place] = self.rows[sessions]
            self.rows[sessions], self._next_rows[sessions] = self._next_rows[sessions], batch.source[place]
        batch.target[place] = self.rows[sessions]
        try:
            if isinstance(self.inputs, JoinedSteps):
                self.inputs.copy_to(batch.input[place], sessions, steps)
            elif not batch.upload_from(place, piece := self.inputs[sessions, steps]):
                copy_input(batch.input[place], piece)
            return self._places is None and batch.download_to(place, self.output[sessions, steps])
        except Exception as error:  # The other runs in the batch go on.
            self.error, batch.input[place] = error, 0
            return False

    def take_off(self, batch: Batch, place: slice, sessions: slice, steps: slice, is_direct: bool) -> None:
        if not is_direct:
            rows = sessions if self._places is None else self._places[sessions]
            try:
                self.output[rows, steps] = as_type(batch.output[place], self.output.dtype)
            except Exception as error:  # The other runs in the batch go on.
                self.error = error
        self.finite[sessions] &= batch.finite[place]
        if batch.clipped is not None and np.count_nonzero(batch.clipped[place]):
            if self.clipped is None:
                self.clipped = np.zeros(self.inputs.shape[:2], np.int64)
            self.clipped[sessions, steps] = batch.clipped[place]
        self.work_left -= (place.stop - place.start) * (steps.stop - steps.start)

    def finish(self) -> None:
        if len(self._next_rows):
            self._release(self._next_rows, slice(None))
        self._finish(self)

    def discard(self, sessions: NDArray[np.bool_] | slice = slice(None)) -> None:
        """Releases the new pool rows of sessions whose state is not to be kept."""
        self._release(self.rows, sessions)

    def abandon(self) -> None:
        """Releases all of the run's pool rows. No batch in flight may use them."""
        self._release(self._spare, slice(None))

    def _release(self, rows: NDArray[np.int32], chosen: NDArray[np.bool_] | slice) -> None:
        self.model.pool.release(rows[chosen])
        rows[chosen] = FRESH_ROW


class _Flight:
    """One batch on the device."""

    def __init__(self, plan: BatchPlan[Run]) -> None:
        self.plan, self.model, self.started = plan, plan.parts[0].run.model, time.perf_counter()
        pipeline, runs = self.model.pipeline, [part.run for part in plan.parts]
        narrow_input = all(run.inputs.dtype == pipeline.narrow.input for run in runs)
        narrow_output = all(run.output.dtype == pipeline.narrow.output for run in runs)
        self._padding = self._take_padding()
        try:
            batch = pipeline.batch(plan.sessions + len(self._padding), plan.steps, narrow_input, narrow_output)
        except PoolFull:
            self.model.pool.release(self._padding)
            raise
        self.batch, unused = batch, slice(plan.sessions, None)
        if len(self._padding):
            batch.source[unused], batch.target[unused], batch.input[unused] = FRESH_ROW, self._padding, 0
        self._parts: list[tuple[Run, slice, slice, slice, bool]] = []
        offset = 0
        for part in plan.parts:
            place, sessions = slice(offset, offset + part.sessions), slice(part.first, part.first + part.sessions)
            steps, offset = slice(part.position, part.position + plan.steps), place.stop
            self._parts.append((part.run, place, sessions, steps, part.run.put_on(batch, place, sessions, steps)))
        batch.launch()
        self.is_watched = False

    @property
    def is_short(self) -> bool:
        return self.model.step_seconds * self.plan.sessions * self.plan.steps <= _SHORT_SECONDS

    @property
    def has_small_frames(self) -> bool:
        part = self.plan.parts[0]
        is_frame = isinstance(job := part.run.job, RowJob) and not (job.stored or job.rows.packed)
        return is_frame and part.steps <= SHORT_STEPS

    def land(self) -> None:
        self.batch.wait()
        for run, *piece in self._parts:
            run.take_off(self.batch, *piece)  # type: ignore[arg-type]
        self.batch.release()
        if len(self._padding):
            self.model.pool.release(self._padding)

    def _take_padding(self) -> NDArray[np.int32]:
        """Rows that round the batch up to one of few sizes. On a GPU, planning a new size takes longer than they do."""
        pipeline, sessions = self.model.pipeline, self.plan.sessions
        padded = sessions + -sessions % (1 << max(sessions.bit_length() - _SIZE_BITS, 0))
        fits = sessions < padded <= min(pipeline.max_sessions, pipeline.max_work // self.plan.steps)
        if fits and self.plan.parts[0].is_short and not pipeline.device.shares_memory:
            with suppress(PoolFull):
                return self.model.allocate(padded - sessions)
        return _NO_ROWS


class Batches:
    def __init__(self, queue: JobQueue, metrics: Metrics) -> None:
        self._queue, self._metrics = queue, metrics
        self._scheduler: Scheduler[Run] = Scheduler()
        self._flights: deque[_Flight] = deque()
        self._runs: dict[Job, list[Run]] = {}
        self._dropped: dict[Job, QlstmError] = {}  # These jobs fail once their batches in flight have ended.
        # It waits for batches that are too long to block the event loop.
        self._waiter = ThreadPoolExecutor(1, "qlstm-device")
        self._live_until = self._busy_until = 0.0
        self.waiting_since = 0.0  # The arrival of the oldest job that is not launched yet

    @property
    def busy(self) -> bool:
        return bool(self._runs)

    def add(self, job: Job, runs: list[Run]) -> None:
        """While live rows arrive, other wide work runs in short pieces, so that live batches can run between them."""
        self._runs[job], model, now = runs, runs[0].model, time.monotonic()
        piece_width = None
        if isinstance(job, RowJob) and job.rows.live:
            self._live_until = now + _LIVE_SECONDS
        elif now < self._live_until:
            piece_width = max(int(PIECE_SECONDS / model.step_seconds), MIN_PIECE_WORK)
        pipeline = model.pipeline
        budget = BatchBudget(
            pipeline.max_sessions, pipeline.max_work, pipeline.max_steps, pipeline.prefers_single_steps
        )
        for run in runs:
            sessions, steps, _ = run.inputs.shape
            is_wide = piece_width is not None and sessions * steps > piece_width
            self._scheduler.add(run, model.id, budget, sessions, steps, piece_width if is_wide else None)

    def drop(self, error: QlstmError, job: Job | None = None) -> None:
        """Ends the work of one job, or of all, without changing a session."""
        for each in self._runs:
            if job is None or each is job:
                self._dropped.setdefault(each, error)

    def advance(self, *, may_wait: bool) -> Iterator[Job]:
        """Fills the device's queue, reads the batches that have ended, and yields each job that is complete."""
        self._launch()
        if may_wait and self._flights and self._flights[0].is_short:
            yield from self._land()
        # Small frames are answered in the round that takes them, since a round of many senders outlasts a short batch.
        while self._flights and self._flights[0].is_short and self._flights[0].has_small_frames:
            yield from self._land()
            self._launch()
        while self._flights and self._flights[0].batch.has_ended:
            yield from self._land()
        self._launch()

    def needs_round(self) -> bool:
        """Whether the loop should go on at once. If the oldest batch is long, its end wakes the loop instead."""
        if not self._flights or self._flights[0].is_short:
            return self.busy
        if not (flight := self._flights[0]).is_watched:
            flight.is_watched = True
            self._waiter.submit(self._wake_after, flight.batch.watcher())
        return False

    def close(self) -> None:
        self._waiter.shutdown()

    def _wake_after(self, wait: Callable[[], None]) -> None:
        with suppress(DeviceError):  # The next round gets the same error.
            wait()
        self._queue.post(lambda: None)

    def _launch(self) -> None:
        if self._dropped:
            self._clear_dropped()
        while not self._flights or len(self._flights) < self._flights[0].model.pipeline.depth:
            if (plan := self._scheduler.next()) is None:
                if not self._flights:
                    self.waiting_since = 0.0  # Those jobs needed no batch.
                return
            if (flight := self._launch_what_fits(plan)) is None:
                return
            self._flights.append(flight)
            if self.waiting_since:
                self._metrics.queue_seconds.observe(flight.started - self.waiting_since)
                self.waiting_since = 0.0

    def _launch_what_fits(self, plan: BatchPlan[Run]) -> _Flight | None:
        while True:
            try:
                return _Flight(plan)
            except PoolFull as error:
                if (smaller := self._scheduler.halve(plan)) is None:
                    self._dropped.setdefault(plan.parts[0].run.job, error)
                    return None
                plan = smaller

    def _land(self) -> Iterator[Job]:
        flight = self._flights.popleft()
        flight.land()
        plan, seconds = flight.plan, time.perf_counter() - flight.started
        self._scheduler.done(plan, seconds)
        self._count(flight, seconds)
        for job in dict.fromkeys(part.run.job for part in plan.parts):
            runs = self._runs[job]
            for run in runs:
                if run.error is not None and job not in self._dropped:
                    self._dropped[job] = as_job_error(run.error)
            if job not in self._dropped and not any(run.work_left for run in runs):
                try:
                    for run in runs:
                        run.finish()
                except Exception as error:
                    self._dropped[job] = as_job_error(error)
                else:
                    del self._runs[job]
                    yield job

    def _count(self, flight: _Flight, seconds: float) -> None:
        metrics, model, work = self._metrics, flight.model, flight.plan.sessions * flight.plan.steps
        model.step_seconds = min(model.step_seconds, seconds / work)
        metrics.steps.labels(model.name).inc(work)
        metrics.batch_sessions.observe(flight.plan.sessions)
        metrics.batch_seconds.observe(seconds)
        # Batches overlap, and the overlap must count only once.
        metrics.busy_seconds.inc(max(flight.started + seconds - max(flight.started, self._busy_until), 0))
        self._busy_until = flight.started + seconds

    def _clear_dropped(self) -> None:
        self._scheduler.remove({run for job in self._dropped for run in self._runs[job]})
        flying = {part.run.job for flight in self._flights for part in flight.plan.parts}
        for job in self._dropped.keys() - flying:
            for run in self._runs.pop(job):
                run.abandon()
            self._queue.fail(job, self._dropped.pop(job))
