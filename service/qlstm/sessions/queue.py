"""Holds each job from its arrival until its sessions' turn, and from its end until its answer is sent."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterable
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from qlstm.errors import DeviceError, QlstmError
from qlstm.sessions.errors import OverLimit, Overloaded, SessionMoved, Unavailable, as_job_error
from qlstm.sessions.jobs import NO_SLOTS, OK, Control, Job, RowJob, Sender, Upkeep
from qlstm.sessions.limits import Limits, Shares
from qlstm.sessions.messages import Key, Outcome, Status
from qlstm.sessions.table import SessionTable, Slots
from qlstm.sessions.turns import Turns

log = logging.getLogger(__name__)

_MOST_ATTEMPTS = 8  # A request fails after this many if other replicas keep taking its session.
_MOST_JOINED_BYTES = 1 << 20  # Larger `Rows` are not joined, since copying them costs more than a separate job.


class _WaitingRow(NamedTuple):
    job: RowJob
    row: int


class JobQueue:
    def __init__(self, table: SessionTable, limits: Limits, owners: Collection[str]) -> None:
        self._table, self._max_steps = table, limits.max_steps
        self.requests, self.bytes = Shares(limits.max_queue, owners), Shares(limits.max_queue_bytes, owners)
        self._ids = Shares(limits.queued_ids, owners)
        self.refusal: QlstmError | None = Unavailable("the server is starting")  # Why no request is accepted now
        self.turns: Turns[Job | _WaitingRow] = Turns(table.size)
        self.ready: list[Job] = []  # These jobs are first in line for their sessions.
        self.finished: list[Job] = []  # These jobs await `send_answers`.
        self.has_work = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._arrived: list[Job] = []
        self._posted: list[Callable[[], None]] = []
        self._waiting_for_room: dict[str, deque[Job]] = {}  # By owner
        self._short_of_rows: list[Job] = []
        self._unanswered: set[Sender | asyncio.Future[Any]] = set()

    @property
    def is_empty(self) -> bool:
        return not self._unanswered

    @property
    def has_arrivals(self) -> bool:
        """Whether some jobs have yet to line up for their turn."""
        return bool(self._arrived or self._waiting_for_room)

    def check_accepting(self) -> None:
        if self.refusal is not None:
            raise type(self.refusal)(str(self.refusal))  # Tracebacks would pile up on the stored error.

    def check_size(self, owner: str, size: int, steps: int = 0) -> None:
        """Refuses a request that would not fit even an empty queue."""
        if steps > self._max_steps:
            message = f"the input has {steps} steps and the limit is {self._max_steps} (--max-steps)"
            raise OverLimit(f"{message}; send it in parts", code="too_many_steps")
        if size > (most := self.bytes.most(owner)):
            limit = "the limit" if most == self.bytes.limit else "your share of the limit"
            message = f"input and output take {size} bytes and {limit} is {most}"
            raise OverLimit(f"{message} (--max-queue-bytes); send the input in parts")

    # Arrivals

    def add_rows(self, job: RowJob) -> None:
        self.check_accepting()
        self._unanswered.update(job.senders)
        self._arrived.append(job)
        self.has_work.set()

    def add(self, job: Job) -> asyncio.Future[Any]:
        """A job that counts as no request is the server's own, and is also accepted while the server stops."""
        if job.requests or isinstance(self.refusal, DeviceError):
            self.check_accepting()
        job.future = self._loop.create_future()
        self._unanswered.add(job.future)
        self._arrived.append(job)
        self.has_work.set()
        return job.future

    def post(self, call: Callable[[], None]) -> None:
        """Schedules a call for the start of the next round. Any thread may use it."""

        def keep() -> None:
            self._posted.append(call)
            self.has_work.set()

        self._loop.call_soon_threadsafe(keep)

    def take(self) -> bool:
        """Runs the posted calls and lines up the new jobs. Returns whether there were any."""
        arrived, posted, self._arrived, self._posted = self._arrived, self._posted, [], []
        for call in posted:
            call()
        for job in _joined(arrived) if len(arrived) > 1 else arrived:
            if isinstance(job, RowJob):
                job.lay_out()
            self._admit(job)
        return bool(arrived or posted)

    def _admit(self, job: Job) -> None:
        """A stream's job waits for room, since a refusal would make every numbered frame behind it fail too."""
        try:
            self.check_size(job.owner, job.size, job.steps)
            if not job.waits and not self._fits(job):
                raise Overloaded(
                    f"the queue is full, with {self.requests.used_by(job.owner)} requests of yours, of "
                    f"{self.bytes.used_by(job.owner)} bytes; nothing was applied, so try again shortly"
                )
        except QlstmError as error:
            # The limits apply to each request, so joined requests are divided until the parts fit or fail alone.
            part_may_fit = isinstance(error, OverLimit) or self.requests.room(job.owner)
            if isinstance(job, RowJob) and job.divisible and part_may_fit:
                for half in job.halves():
                    self._admit(half)
            else:
                job.fail(error)
                self._deliver(job)
            return
        if job.waits and (job.owner in self._waiting_for_room or not self._fits(job)):
            self._waiting_for_room.setdefault(job.owner, deque()).append(job)
        else:
            self._line_up(job)

    def _admit_waiting(self) -> None:
        for owner, line in list(self._waiting_for_room.items()):
            while line and self._fits(line[0]):
                self._line_up(line.popleft())
            if not line:
                del self._waiting_for_room[owner]

    def _fits(self, job: Job) -> bool:
        return all(not amount or amount <= shares.room(job.owner) for shares, amount in self._costs(job))

    def _count(self, job: Job, sign: int) -> None:
        for shares, amount in self._costs(job):
            if amount:
                shares.add(job.owner, sign * amount)

    def _costs(self, job: Job) -> Iterable[tuple[Shares, int]]:
        return (self.requests, job.requests), (self.bytes, job.size), (self._ids, job.ids)

    # Turns

    def _line_up(self, job: Job) -> None:
        """Puts a job behind the earlier jobs of its sessions. Each row waits by itself, unless its frame is packed."""
        self._count(job, 1)
        try:
            self._find_slots(job)
        except Exception as error:
            return self.fail(job, as_job_error(error))
        if not isinstance(job, RowJob) or job.rows.packed:
            if self.turns.join(job, job.slots):
                self.ready.append(job)
            return
        if job.refusals is not None:
            self.ready += job.pick(job.refusals != OK).split()
            job = job.pick(job.refusals == OK)
        if (waits := self.turns.join_rows(job.slots, partial(_WaitingRow, job))) is not None:
            job = job.pick(~waits)
        if len(job.numbers):
            self.ready += job.split()

    def _find_slots(self, job: Job) -> None:
        table = self._table
        if isinstance(job, Control):
            job.slots = self._reserve(job.keys)
        elif isinstance(job, Upkeep):
            slots, is_open = table.resolve(job.handles, job.model)
            job.slots = slots[is_open]
        elif isinstance(job, RowJob) and (ids := job.rows.ids) is not None:
            ids = ids if len(ids) == len(job.numbers) else [ids[number] for number in job.numbers.tolist()]
            known = list(map(table.slots.get, zip(repeat(job.owner), ids)))  # type: ignore[arg-type]
            job.place(self._reserve(map(partial(Key, job.owner), ids)) if None in known else np.array(known, np.int64))
        elif isinstance(job, RowJob):
            # Stale and duplicate handles are refused at once, and take no turn.
            slots, is_open = table.resolve(job.columns.session, job.model)
            all_open = np.count_nonzero(is_open) == len(slots)
            twice = self.turns.repeated(slots if all_open else slots[is_open]) if job.rows.packed else NO_SLOTS
            if all_open and not len(twice):
                job.place(slots)
                job.resolved_at = table.turnover
            else:
                refusals = np.where(is_open, np.isin(slots, twice) * Status.DUPLICATE, Status.UNKNOWN_SESSION)
                job.place(slots, refusals.astype(np.uint8))

    def _reserve(self, keys: Iterable[Key]) -> Slots:
        slots: list[int] = []
        try:
            for key in keys:
                slots.append(self._table.slot_of(key))
        except Exception:
            self._table.free_vacant(self.turns.idle(np.array(slots, np.int64)))
            raise
        return np.array(slots, np.int64)

    # Jobs that have their turn

    def wait_for_rows(self, job: Job) -> None:
        """The job starts again when another ends, which may give rows of the pool back."""
        self._short_of_rows.append(job)

    def repeat(self, job: Job) -> None:
        """Runs a job again that met a stale copy of a session. It keeps its turn."""
        job.attempts += 1
        if job.attempts >= _MOST_ATTEMPTS:
            return self.fail(job, SessionMoved.error())
        job.result = job.change = None
        if isinstance(job, Control):
            job.verified, job.held, job.erases = False, None, False
        self.ready.append(job)
        self._retry_short_of_rows()

    def fail(self, job: Job, error: Exception) -> None:
        job.fail(error)
        self.finished.append(job)

    def send_answers(self) -> None:
        """Passes the turns of the finished jobs on, and tells their callers."""
        finished, self.finished = self.finished, []
        self._retry_short_of_rows()
        next_in_line: list[Job | _WaitingRow] = []
        for job in finished:
            self._count(job, -1)
            next_in_line += self.turns.leave(job.slots)
            if len(vacant := job.slots[self._table.runs(job.slots, None)]):
                self._table.free_vacant(self.turns.idle(vacant))
        self.ready += _as_jobs(next_in_line)
        self._admit_waiting()
        for job in finished:
            self._deliver(job)

    def fail_all(self, error: QlstmError) -> None:
        """The loop has stopped, and answers nothing more."""
        self.refusal = error
        for caller in list(self._unanswered):
            if isinstance(caller, Sender):
                left = np.setdiff1d(np.arange(caller.count), np.concatenate([NO_SLOTS, *caller.answered]))
                self._deliver_rows(caller, Outcome.failed(left, error))
            elif not caller.done():
                caller.set_exception(error)
        self._unanswered.clear()

    def _retry_short_of_rows(self) -> None:
        """The narrowest go first, or one client's wide requests would take every row that comes back."""
        self.ready += sorted(self._short_of_rows, key=lambda job: job.size)
        self._short_of_rows = []

    def _deliver(self, job: Job) -> None:
        if isinstance(job, RowJob):
            for sender, outcome in job.outcomes():
                self._deliver_rows(sender, outcome)
        elif (future := job.future) is not None:
            self._unanswered.discard(future)
            if not future.done():
                (future.set_exception if isinstance(job.result, Exception) else future.set_result)(job.result)

    def _deliver_rows(self, sender: Sender, outcome: Outcome) -> None:
        sender.unanswered -= len(outcome.output)
        if sender.unanswered:
            sender.answered.append(outcome.table[0])
        else:
            self._unanswered.discard(sender)
        try:
            sender.deliver(outcome)
        except Exception:  # The other jobs of this round must still get their answers.
            log.exception("An outcome could not be delivered")


def _joined(jobs: list[Job]) -> list[Job]:
    """Joins the rows that workers sent at about the same time, since a job costs far more than a row does.

    Each session's jobs keep their order.
    """
    groups: list[list[Any]] = []
    # The last group of each model and owner, with its kind and its number of rows
    latest: dict[Hashable, tuple[Hashable, list[RowJob], int]] = {}
    for job in jobs:
        if not isinstance(job, RowJob) or job.rows.packed or job.rows.values.nbytes > _MOST_JOINED_BYTES:
            latest.clear()
            groups.append([job])
            continue
        rows, count = job.rows, job.senders[0].count
        kind = (rows.values.dtype, rows.ids is None, rows.is_call, rows.output_dtype)
        last_kind, group, total = latest.get((rows.model, rows.owner), (None, [], 0))
        if kind != last_kind or total + count > job.model.view.max_rows:
            groups.append(group := [])
            total = 0
        group.append(job)
        latest[rows.model, rows.owner] = kind, group, total + count
    try:
        return [group[0] if len(group) == 1 else RowJob.joined(group) for group in groups]
    except MemoryError:
        return jobs


def _as_jobs(next_in_line: list[Job | _WaitingRow]) -> list[Job]:
    """Waiting rows of one job become one job again if their turns have come at the same time."""
    jobs: list[Job] = []
    rows: dict[RowJob, list[int]] = {}
    for each in next_in_line:
        if isinstance(each, _WaitingRow):
            rows.setdefault(each.job, []).append(each.row)
        else:
            jobs.append(each)
    return jobs + [part for job, numbers in rows.items() for part in job.pick(np.sort(numbers)).split()]
