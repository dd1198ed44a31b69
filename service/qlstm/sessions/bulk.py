"""Opens, resets and closes arrays of sessions, each with its own status."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.advance import positions
from qlstm.sessions.catalog import ServedModel
from qlstm.sessions.jobs import Finished, Many, Outcome, Status
from qlstm.sessions.table import UNNUMBERED, Change, Operation, SessionTable, Slots

NO_HANDLE = -1


class Opened(NamedTuple):
    status: NDArray[np.uint8]
    handles: NDArray[np.int64]
    step: NDArray[np.int64]
    buffered: NDArray[np.int64]
    unsure: NDArray[np.bool_]


def open_all(
    table: SessionTable, slots: Slots, *, model: ServedModel, create: bool, ttl: int | None
) -> tuple[Opened, Change | None]:
    found = table.runs(slots, model)
    status = np.where(found, Status.REPEATED, Status.MODEL_MISMATCH).astype(np.uint8)
    missing = np.flatnonzero(table.runs(slots, None))
    status[missing] = Status.TOO_MANY_SESSIONS if create else Status.UNKNOWN_SESSION
    if not create:
        status[missing[table.expired[slots[missing]]]] = Status.SESSION_EXPIRED
    new = missing[: max(table.max_sessions - table.open_sessions, 0) if create else 0]
    status[new] = Status.OK
    handles = np.where(status <= Status.REPEATED, table.handles(slots), NO_HANDLE)
    change = Change(
        model=model, slots=slots[new], rows=_fresh(new), steps=0, operation=Operation.CREATE, opens=True, ttl=ttl
    )
    opened = Opened(
        status, handles, table.step[slots] * found, table.buffered[slots] * found, table.unsure[slots] & found
    )
    return opened, change if len(new) else None


def reset_all(
    table: SessionTable, job: Many, slots: Slots, status: NDArray[np.uint8], *, named_steps: NDArray[np.int64]
) -> Finished:
    steps, buffered = positions(table, slots, status)
    misfits = (status == Status.OK) & (named_steps != steps) & (named_steps != UNNUMBERED)
    status[misfits] = Status.STEP_MISMATCH
    same_request = (table.operation[slots] == Operation.RESET) & (table.named_step[slots] == named_steps)
    status[misfits & same_request] = Status.REPEATED
    chosen = np.flatnonzero(status == Status.OK)
    steps[chosen] += 1
    buffered[chosen] = 0
    change = Change(
        model=job.model,
        slots=slots[chosen],
        rows=_fresh(chosen),
        steps=steps[chosen],
        operation=Operation.RESET,
        named_step=named_steps[chosen],
    )
    return job.answer(Outcome(status, steps, np.empty(0), buffered), change)


def close_all(table: SessionTable, job: Many, slots: Slots, status: NDArray[np.uint8]) -> Finished:
    steps, buffered = positions(table, slots, status)
    ended = slots[np.flatnonzero(status == Status.OK)]
    change = Change(model=job.model, slots=ended, rows=_fresh(ended), steps=0, operation=Operation.DELETE, closes=True)
    return job.answer(Outcome(status, steps, np.empty(0), buffered), change)


def _fresh(sessions: Slots) -> NDArray[np.int32]:
    return np.full(len(sessions), FRESH_ROW, np.int32)
