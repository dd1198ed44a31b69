"""What a row does to its session: it is checked against the session, runs on the device, and makes a change."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy import count_nonzero  # It is several times quicker than `any`.
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.batches import Run
from qlstm.sessions.chunks import Chunks, EvenChunks, JoinedSteps
from qlstm.sessions.durability import records
from qlstm.sessions.errors import Conflict, not_finite
from qlstm.sessions.inputs import as_type, cut_rows
from qlstm.sessions.jobs import OK, Infer, RowJob
from qlstm.sessions.messages import ANY_TOKEN, NO_HANDLE, SHORT_STEPS, UNNUMBERED, Integers, Operation, Outcome, Status
from qlstm.sessions.table import Change, SessionTable

_ALL = slice(None)
STARTING = frozenset({Operation.START, Operation.START_AND_END})
ENDING = frozenset({Operation.END, Operation.START_AND_END})


def start_rows(table: SessionTable, job: RowJob) -> list[Run]:
    """Gives the job's runs. It has its result when they have finished, or at once if there are none.

    This changes no session, and so may be called again after PoolFull.
    """
    return _Stepping(table, job).start()


def start_infer(job: Infer) -> Run:
    def finish(run: Run) -> None:
        run.discard()
        clipped = 0 if run.clipped is None else int(run.clipped.sum())
        job.result = (run.output, clipped) if run.finite.all() else not_finite()

    source, port = np.full(len(job.input), FRESH_ROW, np.int32), job.model.model.output
    output = np.empty((*job.input.shape[:2], port.size), job.model.output_dtype(job.output_dtype))
    return Run(job, job.model, source, job.input, finish, output)


class _Stepping:
    """Works out one job's outcome and change. Rows whose status stays OK apply."""

    def __init__(self, table: SessionTable, job: RowJob) -> None:
        self.table, self.job, self.model, self.slots = table, job, job.model, job.row_slots
        columns, count = job.columns, len(job.numbers)
        self.operation, self.width = Operation(columns.operation.item(0)), job.widths.item(0)
        self.size = self.model.model.input.size
        self.named, self.lengths = columns.position, columns.length
        self.fingerprints = columns.fingerprint.view(np.uint64)
        self.status = self._find_by_id(columns.session) if job.stored else self._find_by_handle(columns.session)
        self.step, self.buffered, self.rows = table.step[self.slots], table.buffered[self.slots], table.row[self.slots]
        self.own_tokens = table.token[self.slots]
        if count_nonzero(self.status):  # A refused row's slot may hold another owner's session.
            missing = self.status != OK
            self.step[missing] = self.buffered[missing] = self.own_tokens[missing] = 0
        self.counts = np.zeros(count, np.int64)
        self.output: NDArray[Any] | None = None
        self.clipped: Integers | None = None
        self.tails: NDArray[Any] | None = None
        self.is_new = False  # The job's one row starts a new session.
        self.runs_left = 0

    def start(self) -> list[Run]:
        operation = self.operation
        if operation >= Operation.START and self.status[0] and not self._find_boundary():
            return self._finish(None)
        if count_nonzero(faults := self.job.columns.fault):
            self.status = np.where(self.status == OK, faults.astype(np.uint8), self.status)
        if operation is not Operation.DELETE and not self.is_new:
            self._check()
        refused = count_nonzero(self.status)
        if refused == len(self.status):
            return self._finish(None)
        chosen = np.flatnonzero(self.status == OK) if refused else _ALL
        if operation in STARTING or not self.width:
            self.rows[chosen] = FRESH_ROW
        if not self.width:
            return self._conclude()
        values = cut_rows(self.job.rows.values, self.job.starts[chosen], self.lengths[chosen])
        if operation is Operation.CHUNK and count_nonzero((self.buffered | self.lengths % self.size)[chosen]):
            return self._start_chunks(chosen, values)
        self.counts[chosen], self.runs_left = self.width, 1
        return [self._run(chosen, values.reshape(-1, self.width, self.size))]

    def _run(self, places: Integers | slice, inputs: NDArray[Any] | JoinedSteps) -> Run:
        """The run writes straight into the job's output."""
        some = None if isinstance(places, slice) or len(places) == len(self.slots) else places
        if self.output is None:
            self.output = self._new_output()
            if some is not None or inputs.shape[1] < self.width:  # No run writes the steps past a row's count.
                self.output[self.counts == 0] = self.output[self.counts < self.width, -1] = 0
        return Run(self.job, self.model, self.rows[places], inputs, partial(self._take, places), self.output, some)

    def _find_by_handle(self, handles: Integers) -> NDArray[np.uint8]:
        table, refusals = self.table, self.job.refusals
        status = np.zeros(len(handles), np.uint8) if refusals is None else refusals.copy()
        if refusals is None and self.job.resolved_at == table.turnover:
            return status
        slots, is_open = table.resolve(handles, self.model)
        if count_nonzero(is_open) < len(is_open):
            status[~is_open] = Status.UNKNOWN_SESSION
            expired = table.expired_generation[slots] == handles // table.size + 1
            status[~is_open & expired & (handles != NO_HANDLE)] = Status.SESSION_EXPIRED
        return status

    def _find_by_id(self, tokens: Integers) -> NDArray[np.uint8]:
        found = self.table.runs(self.slots, self.model) & self.table.fits(self.slots, tokens)
        if count_nonzero(found) == len(found):
            return np.zeros(len(found), np.uint8)
        return np.where(found, np.uint8(OK), self.table.absences(self.slots))

    def _find_boundary(self) -> bool:
        """Returns whether a start or an end without a session opens one. It also answers a repeated end."""
        table, slot, named = self.table, self.slots.item(), self.named.item()
        token = self.job.columns.session.item()
        if table.has_session(slot, token):
            message = f"session {table.key[slot].id!r} exists with another model or version"
            raise Conflict(message, code="model_mismatch")
        if self.operation in STARTING and table.may_open(slot, token):
            self.is_new = named in (UNNUMBERED, 0)
            self.status[0] = OK if self.is_new else Status.STEP_MISMATCH
        if self.is_new:
            if self.operation not in ENDING:
                table.check_room(slot)
        elif self.operation in ENDING and (record := table.endings.get(slot)) is not None:
            ending = records.ending(record, self.model)
            request = (self.operation, named, self.fingerprints.item())
            if ending.request == request and token in (ANY_TOKEN, ending.token):
                self.status[0], self.step[0], self.own_tokens[0] = Status.ANSWER_DROPPED, ending.step, ending.token
                if ending.output is not None:
                    self.status[0], self.counts[0], self.output = Status.REPEATED, self.width, ending.output[None]
        return self.is_new

    def _check(self) -> None:
        """Refuses the rows that do not go on from where their sessions are, and answers the repeats among them."""
        status, named, is_chunk = self.status, self.named, self.operation is Operation.CHUNK
        if self.operation is not Operation.RESET and self.operation not in STARTING:
            if not is_chunk and count_nonzero(self.buffered):
                status[(status == OK) & (self.buffered > 0)] = Status.PARTIAL_STEP
            # If a session may have lost steps, the request must name the position that it goes on from.
            if count_nonzero(lost := self.table.steps_lost[self.slots]):
                status[lost & (status == OK) & (named == UNNUMBERED)] = Status.STEPS_LOST
        here = self.step * self.size + self.buffered if is_chunk else self.step
        if not count_nonzero(elsewhere := named != here):
            return
        mismatched = np.flatnonzero(elsewhere & (named != UNNUMBERED) & (status == OK))
        if not len(mismatched):
            return
        status[mismatched] = Status.STEP_MISMATCH
        # Zeros at a chunk's end leave its fingerprint as it is, so the length must fit too. A reset counts as a step.
        beyond = (here - named - (self.lengths if is_chunk else self.width))[mismatched]
        resets = self.operation is Operation.RESET or self.operation in STARTING
        candidates = mismatched[(beyond == 0) | (beyond == resets)]
        same = self.table.repeats(
            self.slots[candidates], self.operation, named[candidates], self.fingerprints[candidates]
        )
        if count_nonzero(same):
            self._recall(candidates[same])

    def _recall(self, repeats: Integers) -> None:
        slots, output = self.slots[repeats], self._output_so_far()
        if self.width == 1:
            output[repeats, 0] = as_type(self.model.last_output.read(self.table.row[slots]), output.dtype)
        elif self.width:
            kept = self.table.answers.recall(slots, output, repeats)
            self.status[repeats] = Status.ANSWER_DROPPED
            repeats = repeats[kept]
        self.status[repeats] = Status.REPEATED
        if count_nonzero(clipped := self.table.clipped[self.slots[repeats]]):
            self._clipped_so_far()[repeats, 0] = clipped
        is_chunk = self.operation is Operation.CHUNK
        self.counts[repeats] = (self.step - self.named // self.size)[repeats] if is_chunk else self.width

    def _start_chunks(self, chosen: Integers | slice, values: NDArray[Any]) -> list[Run]:
        """Whole steps run, and the rest is buffered in the same change."""
        slots, are_even = self.slots[chosen], not count_nonzero(self.lengths != self.lengths[0])
        buffered, lengths, size = self.buffered[chosen], self.lengths[chosen], self.size
        # A short row whose steps each take a batch of their own is joined once, and not for each batch.
        are_even &= not self.model.pipeline.prefers_single_steps or self.width > SHORT_STEPS
        self.model.tails.reserve(slots)
        tails = self.model.tails.before(values, slots, buffered)
        chunks = (
            EvenChunks(values, buffered, tails, size) if are_even else Chunks(values, lengths, buffered, tails, size)
        )
        counts, left = np.divmod(buffered + lengths, self.size)
        self.counts[chosen] = counts
        if most_left := int(left.max()):
            self.tails = last = chunks.last_values(most_left)
            if chosen is not _ALL:
                self.tails = np.zeros((len(self.slots), most_left), last.dtype)
                self.tails[chosen] = last
        if self.output is None and self.width > 2 and not count_nonzero(counts == self.width):
            self.width -= 1  # Otherwise every row's output would end in a step of zeros.
        runs: list[Run] = []
        try:
            for count in (self.width - 1, self.width):
                if count and len(members := np.flatnonzero(counts == count)):
                    places = members if isinstance(chosen, slice) else chosen[members]
                    inputs = chunks.steps(members, count)
                    runs.append(self._run(places, inputs))
        except Exception:
            for run in runs:
                run.abandon()
            raise
        self.runs_left = len(runs)
        return runs or self._conclude()

    def _take(self, places: Integers | slice, run: Run) -> None:
        if run.clipped is not None:
            self._clipped_so_far()[places, : run.clipped.shape[1]] = run.clipped * run.finite[:, None]
        if count_nonzero(run.finite) < len(run.finite):
            failed = np.arange(len(self.slots))[places][~run.finite]
            self.status[failed], self.counts[failed], run.output[failed] = Status.NOT_FINITE, 0, 0
            run.discard(~run.finite)
        if self.operation in ENDING:
            run.discard()
        self.rows[places] = run.rows
        self.runs_left -= 1
        if not self.runs_left:
            self._conclude()

    def _conclude(self) -> list[Run]:
        operation, refused = self.operation, count_nonzero(self.status)
        if refused == len(self.status):
            return self._finish(None)
        applied = np.flatnonzero(self.status == OK) if refused else _ALL
        closes = operation is Operation.DELETE or operation in ENDING
        if operation is Operation.CHUNK:
            self.buffered[applied] = (self.buffered[applied] + self.lengths[applied]) % self.size
        elif operation is Operation.RESET or (operation in STARTING and not self.is_new):
            self.step[applied] += 1
            self.buffered[applied] = 0
        self.step[applied] += self.counts[applied]
        if self.is_new:
            if closes:
                return self._finish(None)
            self.table.check_room(self.slots.item())  # Others may have taken the room while this one ran.
        change = Change(
            model=self.model,
            slots=self.slots[applied],
            rows=self.rows[applied],
            steps=self.step[applied],
            operation=operation,
            named_step=self.named[applied],
            fingerprint=self.fingerprints[applied],
            output=self._output_so_far()[applied] if self.width else None,
            clipped=0 if self.clipped is None else self.clipped[applied].sum(axis=1),
            buffered=self.buffered[applied],
            tails=None if self.tails is None else self.tails[applied],
            opens=self.is_new,
            closes=closes,
        )
        if self.job.columns.frames.item(0) > 1:
            self._keep_last_frames(change, applied)
        return self._finish(change)

    def _keep_last_frames(self, change: Change, applied: Integers | slice) -> None:
        """Of frames that ran as one row, the last is the request that a client may repeat."""
        assert change.output is not None
        named, lengths, counts = self.named[applied], self.lengths[applied], self.counts[applied]
        last = lengths // self.job.columns.frames[applied]
        earlier = lengths - last if self.operation is Operation.CHUNK else (lengths - last) // self.size
        change.named_step = np.where(named == UNNUMBERED, UNNUMBERED, named + earlier)
        if self.operation is Operation.SEQUENCE and last.item(0) == self.size:
            change.operation = Operation.STEP
        own_steps = -((self.buffered[applied] - last) // self.size)
        steps = (counts - own_steps)[:, None] + np.arange(-(-last.item(0) // self.size))
        places = np.minimum(steps, self.width - 1) + np.arange(0, len(counts) * self.width, self.width)[:, None]
        change.output = change.output.reshape(-1, change.output.shape[2]).take(places, axis=0)
        if self.clipped is not None:
            change.clipped = (self.clipped[applied].take(places) * (steps < counts[:, None])).sum(axis=1)

    def _output_so_far(self) -> NDArray[Any]:
        """Rows that have no output yet are zeros."""
        if self.output is None:
            self.output = self._new_output()
            self.output[:] = 0
        return self.output

    def _clipped_so_far(self) -> Integers:
        if self.clipped is None:
            self.clipped = np.zeros((len(self.slots), self.width), np.int64)
        return self.clipped

    def _new_output(self) -> NDArray[Any]:
        """The memory may still hold other sessions' outputs, so the caller must overwrite all of it."""
        shape = len(self.slots), self.width, self.model.model.output.size
        dtype = self.model.output_dtype(self.job.rows.output_dtype)
        return self.job.allocate_output(math.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    def _finish(self, change: Change | None) -> list[Run]:
        """Gives the job its result, which leaves nothing to run."""
        job, step = self.job, self.step
        if job.columns.frames.item(0) > 1:
            self.table.awaiting_retry.update(self.slots[(self.status != OK) & (self.own_tokens != 0)].tolist())
        # A stale handle's slot is not its own, and has token 0 here.
        elif self.table.awaiting_retry and not job.stored:
            self.table.awaiting_retry.difference_update(self.slots[self.own_tokens != 0].tolist())
        # A refused handle has step 0, so the minimum hides the session that now has its slot.
        durable = step if job.stored else np.minimum(self.table.durable_step[self.slots], step)
        tokens = change.tokens if change is not None and change.opens else self.own_tokens
        results = (job.numbers, self.status, step, step * self.size + self.buffered, durable, self.counts, tokens)
        job.result, job.change = Outcome(np.array(results, np.int64), self._output_so_far(), self.clipped), change
        return []
