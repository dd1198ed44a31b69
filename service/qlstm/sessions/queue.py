"""The door of the queue: it admits jobs, hands them to the dispatcher and passes their answers on."""

import asyncio
import logging
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from qlstm.errors import DeviceError, InvalidInput, QlstmError
from qlstm.sessions.admission import Admission, Cost
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.errors import OverLimit, Unavailable
from qlstm.sessions.jobs import Finished, Job
from qlstm.sessions.limits import Limits
from qlstm.sessions.merging import shares_of
from qlstm.sessions.messages import Integers, Outcome, Rows
from qlstm.sessions.row_job import Allocate, RowJob, Submission

log = logging.getLogger(__name__)

Deliver = Callable[[Outcome], None]


@dataclass(slots=True)
class _Awaited:
    """Of a submission"""

    deliver: Deliver
    cost: Cost
    unanswered: int
    answered: list[Integers] = field(default_factory=list)


class Intake:
    def __init__(self, limits: Limits, owners: Collection[str]) -> None:
        self.admission = Admission(limits, owners)
        self.refusal: QlstmError | None = Unavailable("the server is starting")  # Why no job is accepted now
        self._max_steps = limits.max_steps
        self._futures: dict[Job, tuple[asyncio.Future[Any], Cost | None]] = {}
        self._submissions: dict[Submission, _Awaited] = {}

    def start(self, hand_over: Callable[[Job | Submission], None]) -> None:
        self._loop, self._hand_over = asyncio.get_running_loop(), hand_over

    @property
    def unanswered(self) -> int:
        return len(self._futures) + len(self._submissions)

    def check_accepting(self) -> None:
        if self.refusal is not None:
            raise type(self.refusal)(str(self.refusal))  # A new one, or tracebacks would pile up on the stored one

    def check_steps(self, steps: int) -> None:
        if steps > self._max_steps:
            message = f"the input has {steps} steps and the limit is {self._max_steps} (--max-steps)"
            raise OverLimit(f"{message}; send it in parts", code="too_many_steps")

    def submit_rows(self, model: ServedModel, rows: Rows, deliver: Deliver, allocate: Allocate) -> None:
        count, port = len(rows.lengths), model.model.input
        try:
            self.check_accepting()
            _check_columns(rows)
        except QlstmError as error:
            return self.refuse_rows(rows, deliver, error)
        widths = (rows.lengths + (port.size - 1)) // port.size
        steps = int(widths.sum())
        submission = Submission(model, rows, widths, allocate)
        size = rows.values.nbytes + steps * model.output_bytes
        try:
            self.check_steps(steps)
            if rows.ids is None:
                cost = Cost(rows.owner, size)
                self.admission.admit_in_order(cost, partial(self._send, submission, deliver, cost))
            else:
                cost = Cost(rows.owner, size, ids=count, requests=count)
                self.admission.admit(cost)
                self._send(submission, deliver, cost)
        except QlstmError as error:
            spares_none = not isinstance(error, OverLimit) and not self.admission.requests.room(rows.owner)
            if rows.packed or count == 1 or spares_none:
                return self.refuse_rows(rows, deliver, error)
            # The limits are those of each request, and not of all that happened to be merged.
            self.submit_rows(model, _span(rows, 0, count // 2), deliver, allocate)
            self.submit_rows(model, _span(rows, count // 2, count), partial(_shifted, deliver, count // 2), allocate)

    def refuse_rows(self, rows: Rows, deliver: Deliver, error: QlstmError) -> None:
        self._loop.call_soon(deliver, Outcome.failed(np.arange(len(rows.lengths)), error))

    def submit(self, job: Job, cost: Cost, *, waits: bool = False) -> asyncio.Future[Any]:
        self.check_accepting()
        future = self._loop.create_future()
        if waits:
            self.admission.admit_in_order(cost, partial(self._queue, job, future, cost))
        else:
            self.admission.admit(cost)
            self._queue(job, future, cost)
        return future

    def enqueue(self, job: Job) -> asyncio.Future[Any]:
        """Past the queue's limits, and while the server stops: saving must not be refused."""
        if isinstance(self.refusal, DeviceError):
            self.check_accepting()
        future = self._loop.create_future()
        self._queue(job, future, None)
        return future

    def deliver(self, finished: list[Finished]) -> None:
        for each in finished:
            if isinstance(job := each.job, RowJob):
                result = each.result
                outcome = Outcome.failed(job.numbers, result) if isinstance(result, QlstmError) else result
                for submission, share in shares_of(job.submission, outcome):
                    self._answer_rows(submission, share)
            else:
                self._answer(job, each.result)
        self.admission.admit_waiting()

    def fail(self, error: QlstmError) -> None:
        """The dispatcher has stopped, and answers nothing more."""
        self.refusal = error
        self.admission.admit_waiting(past_limits=True)
        for job in list(self._futures):
            self._answer(job, error)
        for submission, awaited in list(self._submissions.items()):
            answered = np.concatenate([np.empty(0, np.int64), *awaited.answered])
            left = np.setdiff1d(np.arange(len(submission.widths)), answered)
            self._answer_rows(submission, Outcome.failed(left, error))

    def _send(self, submission: Submission, deliver: Deliver, cost: Cost) -> None:
        self._submissions[submission] = _Awaited(deliver, cost, len(submission.widths))
        self._hand_over(submission)

    def _queue(self, job: Job, future: asyncio.Future[Any], cost: Cost | None) -> None:
        self._futures[job] = (future, cost)
        self._hand_over(job)

    def _answer_rows(self, submission: Submission, outcome: Outcome) -> None:
        count, awaited = len(outcome.rows), self._submissions[submission]
        awaited.unanswered -= count
        if not awaited.unanswered:
            self.admission.release(self._submissions.pop(submission).cost)
        else:
            awaited.answered.append(outcome.rows)
            if (cost := awaited.cost).ids:
                self.admission.release(Cost(cost.owner, 0, count, count))
                awaited.cost = cost._replace(ids=cost.ids - count, requests=cost.requests - count)
        try:
            awaited.deliver(outcome)
        except Exception:  # The other jobs of this round must still get their answers.
            log.exception("An outcome could not be delivered")

    def _answer(self, job: Job, result: object) -> None:
        future, cost = self._futures.pop(job)
        if cost is not None:
            self.admission.release(cost)
        if future.cancelled():
            return
        if isinstance(result, Exception):
            future.set_exception(result)
        else:
            future.set_result(result)


def _check_columns(rows: Rows) -> None:
    count, sessions = len(rows.lengths), len(rows.ids or ()) if rows.handles is None else len(rows.handles)
    if not sessions == len(rows.positions) == count:
        message = f"found {sessions} handles and {len(rows.positions)} steps or offsets; expected {count} of each"
        raise InvalidInput(message, code="wrong_shape")


def _span(rows: Rows, start: int, stop: int) -> Rows:
    names = ("operations", "positions", "lengths", "handles", "ids", "tokens", "faults", "fingerprints")
    columns = {name: column[start:stop] for name in names if (column := getattr(rows, name)) is not None}
    return replace(rows, values=rows.values[rows.lengths[:start].sum() : rows.lengths[:stop].sum()], **columns)


def _shifted(deliver: Deliver, first: int, outcome: Outcome) -> None:
    deliver(outcome._replace(rows=outcome.rows + first))
