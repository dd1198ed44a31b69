"""Work on the device: some sessions' inputs, carried from committed rows to spare rows piece by piece."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.catalog import ServedModel
from qlstm.sessions.fingerprint import fingerprint_steps
from qlstm.sessions.inputs import copy_input
from qlstm.sessions.jobs import Finished
from qlstm.sessions.scheduler import Plan


class Run:
    """Runs `inputs[B,T,I]` from the `source` rows, which it never writes. Raises PoolFull without spare rows.

    `finish` is called when all is done. `rows` then hold the final state, and it must keep or release them.
    Of the runs of one job, only the last to finish gives a result.
    """

    def __init__(
        self,
        model: ServedModel,
        source: NDArray[np.int32],
        inputs: NDArray[Any],
        finish: Callable[["Run"], Finished | None],
        *,
        fingerprinted: bool = True,
    ) -> None:
        sessions, steps, _ = inputs.shape
        spare = model.pool.allocate(sessions if steps == 1 else 2 * sessions)
        self.model = model
        self.inputs = inputs
        self.source = source
        # A batch may not write a row that it reads, so the pieces of a sequence alternate between two.
        self.rows, self.next_rows = spare[:sessions], spare[sessions:]
        self.output = np.empty((sessions, steps, model.last_output.shape[1]), model.last_output.dtype)
        self.finite = np.ones(sessions, bool)
        self.fingerprint = np.zeros(sessions, np.uint64)
        self.fingerprinted = fingerprinted
        self.work_left = sessions * steps
        self._finish = finish

    def finish(self) -> Finished | None:
        if len(self.next_rows):
            self.model.pool.release(self.next_rows)
        return self._finish(self)


Started = Run | list[Run] | Finished


class Flight:
    """One batch on the device."""

    def __init__(self, plan: Plan[Run]) -> None:
        self.plan = plan
        self.model = plan.strips[0].run.model
        self.started = time.perf_counter()
        pcm = all(strip.run.inputs.dtype == np.int16 for strip in plan.strips)
        self._batch = batch = self.model.pipeline.batch(plan.sessions, plan.steps, pcm)
        self._parts: list[tuple[Run, slice, slice, slice]] = []
        offset = 0
        for strip in plan.strips:
            run = strip.run
            place = slice(offset, offset + strip.sessions)
            sessions = slice(strip.first, strip.first + strip.sessions)
            steps = slice(strip.position, strip.position + plan.steps)
            if strip.position == 0:
                batch.source[place] = run.source[sessions]
            else:
                batch.source[place] = run.rows[sessions]
                run.rows[sessions] = run.next_rows[sessions]
                run.next_rows[sessions] = batch.source[place]
            batch.target[place] = run.rows[sessions]
            copy_input(batch.input[place], run.inputs[sessions, steps])
            self._parts.append((run, place, sessions, steps))
            offset = place.stop
        batch.launch()

    def land(self) -> list[Run]:
        """Waits for the batch, hands its results to its runs, and returns those that are now complete."""
        for run, _, sessions, steps in self._parts:  # While the device works
            if run.fingerprinted:
                run.fingerprint[sessions] += fingerprint_steps(run.inputs[sessions, steps], steps.start)
        batch = self._batch
        batch.wait()
        complete = []
        for run, place, sessions, steps in self._parts:
            run.output[sessions, steps] = batch.output[place]
            run.finite[sessions] &= batch.finite[place]
            run.work_left -= (place.stop - place.start) * self.plan.steps
            if not run.work_left:
                complete.append(run)
        batch.release()
        return complete
