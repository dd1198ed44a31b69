"""The core operation: advance arrays of sessions, each checked against the step that its request names."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.batching.jobs import NO_SLOTS, OK, Finished, Infer, Many, Outcome, Status, Step
from qlstm.sessions.batching.run import Run
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.errors import not_finite, refusal
from qlstm.sessions.fingerprint import fingerprint_steps
from qlstm.sessions.table import UNNUMBERED, Change, Operation, SessionTable, Slots


def start_each(table: SessionTable, jobs: Sequence[Step]) -> Run | Finished:
    """Starts one-session jobs of the same model and length as one operation on arrays."""
    model = jobs[0].model
    slots = np.array([job.slot for job in jobs])
    named_steps = np.array([job.named_step for job in jobs])
    operations = np.array([job.operation for job in jobs], np.uint8)
    inputs = jobs[0].input[None] if len(jobs) == 1 else np.array([job.input for job in jobs])
    found = table.runs(slots, model) & table.fits(slots, np.array([job.token for job in jobs], np.int64))
    status = np.zeros(len(jobs), np.uint8) if found.all() else np.where(found, np.uint8(OK), absences(table, slots))

    def reply(outcome: Outcome, change: Change | None) -> Finished:
        rows = zip(jobs, outcome.status.tolist(), outcome.step.tolist(), outcome.output, strict=True)
        results = [
            (output, step) if status <= Status.REPEATED else refusal(job.key.id, status, job.named_step, step)
            for job, status, step, output in rows
        ]
        return Finished(jobs, results, slots, change)

    return _start(table, model, slots, status, named_steps, operations, inputs, reply)


def start_many(
    table: SessionTable,
    job: Many,
    slots: Slots,
    status: NDArray[np.uint8],
    *,
    named_steps: NDArray[np.int64],
    inputs: NDArray[Any],
    faults: NDArray[np.uint8] | None,
) -> Run | Finished:
    operations = np.full(len(slots), Operation.STEP if inputs.shape[1] == 1 else Operation.SEQUENCE, np.uint8)
    return _start(table, job.model, slots, status, named_steps, operations, inputs, job.answer, faults)


def absences(table: SessionTable, slots: Slots) -> NDArray[np.uint8]:
    """The status of each row, should it not find its session."""
    status = np.full(len(slots), Status.UNKNOWN_SESSION, np.uint8)
    status[table.expired[slots]] = Status.SESSION_EXPIRED
    status[table.damaged[slots]] = Status.DAMAGED_SESSION
    return status


def positions(
    table: SessionTable, slots: Slots, status: NDArray[np.uint8], faults: NDArray[np.uint8] | None = None
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The step and the buffered values of the rows whose status is OK. Those with bad input then get its status."""
    known = status == OK
    if faults is not None:
        status[known] = faults[known]
    return table.step[slots] * known, table.buffered[slots] * known


def refuse_blind(table: SessionTable, slots: Slots, status: NDArray[np.uint8], named: NDArray[np.int64]) -> None:
    """Nobody may go on from a session that may have lost steps without saying from where."""
    if (unsure := table.unsure[slots]).any():
        status[unsure & (status == OK) & (named == UNNUMBERED)] = Status.STEPS_LOST


def start_infer(job: Infer) -> Run:
    def finish(run: Run) -> Finished:
        run.discard()
        return Finished([job], [run.output if run.finite.all() else not_finite()], NO_SLOTS)

    return Run(job.model, np.full(len(job.input), FRESH_ROW, np.int32), job.input, finish)


def _start(
    table: SessionTable,
    model: ServedModel,
    slots: Slots,
    status: NDArray[np.uint8],
    named_steps: NDArray[np.int64],
    operations: NDArray[np.uint8],
    inputs: NDArray[Any],
    reply: Callable[[Outcome, Change | None], Finished],
    faults: NDArray[np.uint8] | None = None,
) -> Run | Finished:
    """Runs the rows whose status is OK and whose step fits. The others get their status, and repeats their answer."""
    sessions, length, _ = inputs.shape
    steps, buffered = positions(table, slots, status, faults)
    if buffered.any():
        status[(status == OK) & (buffered > 0)] = Status.PARTIAL_STEP
    refuse_blind(table, slots, status, named_steps)
    known = status == OK
    runs = known & ((named_steps == steps) | (named_steps == UNNUMBERED))
    chosen = np.flatnonzero(runs)
    everyone = len(chosen) == sessions
    output = None
    if not everyone:
        output = np.zeros((sessions, length, model.last_output.shape[1]), model.last_output.dtype)
        status[known & ~runs] = Status.STEP_MISMATCH
        same_request = (table.named_step[slots] == named_steps) & (table.operation[slots] == operations)
        suspects = np.flatnonzero(known & ~runs & same_request & (named_steps + length == steps))
        repeats = suspects[table.fingerprint[slots[suspects]] == fingerprint_steps(inputs[suspects])]
        status[repeats], output[repeats] = recall(table, model, slots[repeats], length)
        if not len(chosen):
            return reply(Outcome(status, steps, output, buffered), None)

    def finish(run: Run) -> Finished:
        applied, rows, answers, fingerprints = chosen, run.rows, run.output, run.fingerprint
        if not run.finite.all():
            status[chosen[~run.finite]] = Status.NOT_FINITE
            run.discard(~run.finite)
            answers[~run.finite] = 0
            applied, rows = chosen[run.finite], rows[run.finite]
            answers, fingerprints = answers[run.finite], fingerprints[run.finite]
        steps[applied] += length
        change = Change(
            model=model,
            slots=slots[applied],
            rows=rows,
            steps=steps[applied],
            operation=operations[applied],
            named_step=named_steps[applied],
            fingerprint=fingerprints,
            output=answers,
        )
        if output is not None:
            output[chosen] = run.output
        outcome = Outcome(status, steps, run.output if output is None else output, buffered)
        return reply(outcome, change if len(rows) else None)

    return Run(model, table.row[slots[chosen]], inputs if everyone else inputs[chosen], finish)


def recall(table: SessionTable, model: ServedModel, slots: Slots, length: int) -> tuple[Any, NDArray[Any]]:
    """The status and the output of repeated requests."""
    if length == 1:
        return Status.REPEATED, model.last_output[table.row[slots]][:, None]
    output = np.zeros((len(slots), length, model.last_output.shape[1]), model.last_output.dtype)
    return np.where(table.answers.recall(slots, output), Status.REPEATED, Status.ANSWER_DROPPED), output
