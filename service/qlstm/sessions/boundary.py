"""Steps that also start or end their session. Both parts are one change, so they apply together or not at all."""

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.errors import QlstmError
from qlstm.sessions.advance import not_finite, recall, refusal
from qlstm.sessions.batching.jobs import Finished, Status, Step
from qlstm.sessions.batching.run import Run
from qlstm.sessions.durability import records
from qlstm.sessions.errors import Conflict, Overloaded, StepConflict
from qlstm.sessions.fingerprint import fingerprint_steps
from qlstm.sessions.table import ANY_TOKEN, UNNUMBERED, Change, Operation, SessionTable

STARTING = frozenset({Operation.START, Operation.START_AND_END})
ENDING = frozenset({Operation.END, Operation.START_AND_END})
OPERATIONS = STARTING | ENDING


def start(table: SessionTable, job: Step) -> Run | Finished:
    """A start opens the session or, if it is open, resets it. That reset counts as a step, like any other."""
    model, slots = job.model, np.array([job.slot])
    starts, ends = job.operation in STARTING, job.operation in ENDING
    is_open = table.has_session(job.slot, job.token)
    starts = starts and (is_open or table.may_open(job.slot, job.token))
    if is_open and table.model[job.slot] is not model:
        raise Conflict(f"session {job.key.id!r} exists with another model or version", code="model_mismatch")
    step = table.step.item(job.slot) if is_open else 0
    if not (is_open or starts) or job.named_step not in (UNNUMBERED, step):
        return Finished([job], [_repeat(table, job, is_open, step)], slots)
    if not starts and table.buffered[job.slot]:
        raise refusal(job.key.id, Status.PARTIAL_STEP, job.named_step, step)
    if not starts and table.unsure[job.slot] and job.named_step == UNNUMBERED:
        raise StepConflict.steps_lost(step)
    opens = not is_open and not ends
    if opens:
        table.check_room(job.slot)
    reached = step + (starts and is_open) + len(job.input)

    def finish(run: Run) -> Finished:
        error = _obstacle(table, run, job.slot if opens else None)
        if error or ends:
            run.discard()
        if error:
            return Finished([job], [error], slots)
        change = Change(
            model=model,
            slots=slots,
            rows=_fresh() if ends else run.rows,
            steps=reached,
            operation=job.operation,
            named_step=job.named_step,
            fingerprint=run.fingerprint,
            output=run.output,
            opens=opens,
            closes=ends,
        )
        return Finished([job], [(run.output[0], reached)], slots, change if is_open or opens else None)

    return Run(model, _fresh() if starts else table.row[slots], job.input[None], finish)


def _repeat(table: SessionTable, job: Step, is_open: bool, step: int) -> object:
    """The earlier answer to a request that does not fit its session, or else the reason to refuse it."""
    request = (job.operation, job.named_step, fingerprint_steps(job.input[None]).item())
    if not is_open:
        record = table.endings.get(job.slot) if job.operation in ENDING else None
        ending = None if record is None else records.ending(record, job.model)
        if ending and ending.request == request and job.token in (ANY_TOKEN, ending.token):
            if ending.output is None:
                return refusal(job.key.id, Status.ANSWER_DROPPED, job.named_step, ending.step)
            return ending.output, ending.step
        if job.operation in STARTING and table.may_open(job.slot, job.token):
            return StepConflict.between(job.named_step, 0)
        return table.absence(job.slot)
    if request != table.last_request(job.slot):
        return StepConflict.between(job.named_step, step)
    status, output = recall(table, job.model, np.array([job.slot]), len(job.input))
    if np.all(status == Status.REPEATED):
        return output[0], step
    return refusal(job.key.id, Status.ANSWER_DROPPED, job.named_step, step)


def _obstacle(table: SessionTable, run: Run, opening: int | None) -> QlstmError | None:
    if not run.finite.all():
        return not_finite()
    try:
        if opening is not None:
            table.check_room(opening)  # Others may have taken the room while this one ran.
    except Overloaded as error:
        return error
    return None


def _fresh() -> NDArray[np.int32]:
    return np.array([FRESH_ROW], np.int32)
