"""Work on the device: some sessions' inputs, carried from committed rows to spare rows piece by piece."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW, Batch
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.chunks import JoinedSteps
from qlstm.sessions.fingerprint import fingerprint_steps
from qlstm.sessions.inputs import as_type, copy_input
from qlstm.sessions.jobs import Finished
from qlstm.sessions.scheduler import BatchPlan


class Run:
    """Runs `inputs[B,T,I]` from the `source` rows, which it never writes. Raises PoolFull without spare rows.

    `finish` is called when all is done. `rows` then hold the final state, and it must keep or `discard` them.
    Of the runs of one job, only the last gives a result. It fills the first steps of the rows at `places` in
    `output`, or of all rows.
    """

    def __init__(
        self,
        model: ServedModel,
        source: NDArray[np.int32],
        inputs: NDArray[Any] | JoinedSteps,
        finish: Callable[["Run"], Finished | None],
        output: NDArray[Any],
        *,
        fingerprinted: bool,
        places: NDArray[np.int64] | None = None,
    ) -> None:
        sessions, steps, _ = inputs.shape
        self.model = model
        self.inputs = inputs
        self.source = source
        self.output, self._places = output, places
        self.finite = np.ones(sessions, bool)
        self.clipped: NDArray[np.int64] | None = None  # [B,T], once the device has clipped a value
        self.fingerprint = np.zeros(sessions, np.uint64) if fingerprinted else None
        self.work_left = sessions * steps
        self.error: Exception | None = None  # What went wrong on the host
        self._finish = finish
        # A batch may not write a row that it reads, so the pieces of a sequence alternate between two.
        self._spare = model.allocate(sessions if steps == 1 else 2 * sessions)
        self.rows, self.next_rows = self._spare[:sessions], self._spare[sessions:]

    def add_fingerprint(self, sessions: slice, steps: slice) -> None:
        if self.fingerprint is None:
            return
        if isinstance(self.inputs, JoinedSteps):
            self.fingerprint[sessions] += self.inputs.fingerprint(sessions, steps)
        else:
            self.fingerprint[sessions] += fingerprint_steps(self.inputs[sessions, steps], steps.start)

    def put_on(self, batch: Batch, place: slice, sessions: slice, steps: slice) -> bool:
        """Gives a piece's input to the batch. True if the device will also bring its output straight here."""
        if isinstance(self.inputs, JoinedSteps):
            self.inputs.copy_to(batch.input[place], sessions, steps)
        elif not batch.upload_from(place, piece := self.inputs[sessions, steps]):
            copy_input(batch.input[place], piece)
        return self._places is None and batch.download_to(place, self.output[sessions, steps])

    def add_output(self, sessions: slice, steps: slice, output: NDArray[Any]) -> None:
        rows = sessions if self._places is None else self._places[sessions]
        self.output[rows, steps] = as_type(output, self.output.dtype)

    def add_clipped(self, sessions: slice, steps: slice, counts: NDArray[np.int64]) -> None:
        if self.clipped is None:
            self.clipped = np.zeros(self.inputs.shape[:2], np.int64)
        self.clipped[sessions, steps] = counts

    def finish(self) -> Finished | None:
        if len(self.next_rows):
            self._release(self.next_rows, slice(None))
        return self._finish(self)

    def discard(self, sessions: NDArray[np.bool_] | slice = slice(None)) -> None:
        """Gives back the rows of sessions that will not have them."""
        self._release(self.rows, sessions)

    def abandon(self) -> None:
        """Gives back every row that it still has. None may be on the device."""
        self._release(self._spare, slice(None))

    def _release(self, rows: NDArray[np.int32], chosen: NDArray[np.bool_] | slice) -> None:
        self.model.pool.release(rows[chosen])
        rows[chosen] = FRESH_ROW


Started = Run | list[Run] | Finished


class Flight:
    """One batch on the device. An error in one run's part is noted in that run, and spares the others."""

    def __init__(self, plan: BatchPlan[Run]) -> None:
        self.plan = plan
        self.model = plan.parts[0].run.model
        self.started = time.perf_counter()
        pipeline, runs = self.model.pipeline, [part.run for part in plan.parts]
        narrow_input = all(run.inputs.dtype == pipeline.narrow.input for run in runs)
        narrow_output = all(run.output.dtype == pipeline.narrow.output for run in runs)
        self._batch = batch = pipeline.batch(plan.sessions, plan.steps, narrow_input, narrow_output)
        self._parts: list[tuple[Run, slice, slice, slice, bool]] = []
        offset = 0
        for part in plan.parts:
            run = part.run
            place = slice(offset, offset + part.sessions)
            sessions = slice(part.first, part.first + part.sessions)
            steps = slice(part.position, part.position + plan.steps)
            if part.position == 0:
                batch.source[place] = run.source[sessions]
            else:
                batch.source[place] = run.rows[sessions]
                run.rows[sessions] = run.next_rows[sessions]
                run.next_rows[sessions] = batch.source[place]
            batch.target[place] = run.rows[sessions]
            try:
                is_direct = run.put_on(batch, place, sessions, steps)
            except Exception as error:
                run.error, batch.input[place], is_direct = error, 0, False
            self._parts.append((run, place, sessions, steps, is_direct))
            offset = place.stop
        batch.launch()
        self.wait = batch.watcher()
        for run, _, sessions, steps, _ in self._parts:  # While the device works
            try:
                run.add_fingerprint(sessions, steps)
            except Exception as error:
                run.error = error

    @property
    def has_ended(self) -> bool:
        return self._batch.has_ended

    def land(self) -> None:
        """Waits for the batch, and hands its results to its runs."""
        batch = self._batch
        batch.wait()
        for run, place, sessions, steps, is_direct in self._parts:
            if not is_direct:
                run.add_output(sessions, steps, batch.output[place])
            run.finite[sessions] &= batch.finite[place]
            if batch.clipped is not None and np.count_nonzero(batch.clipped[place]):
                run.add_clipped(sessions, steps, batch.clipped[place])
            run.work_left -= (place.stop - place.start) * self.plan.steps
        batch.release()
