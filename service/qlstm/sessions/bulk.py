"""Opens, resets and closes arrays of sessions, each with its own status."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.advance import absences, positions
from qlstm.sessions.batching.jobs import Finished, Many, Outcome, Status
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.table import ANY_TOKEN, UNNUMBERED, Change, Operation, SessionTable, Slots

NO_HANDLE = -1


class Opened(NamedTuple):
    status: NDArray[np.uint8]
    handles: NDArray[np.int64]
    step: NDArray[np.int64]
    buffered: NDArray[np.int64]
    unsure: NDArray[np.bool_]
    tokens: NDArray[np.int64]  # 0 in the rows without a handle


def open_all(
    table: SessionTable,
    slots: Slots,
    *,
    model: ServedModel,
    create: bool,
    ttl: int | None,
    tokens: NDArray[np.int64],
    most_held: int,
) -> tuple[Opened, Change | None]:
    vacant = table.runs(slots, None)
    meant = ~vacant & table.fits(slots, tokens)
    found = meant & table.runs(slots, model)
    status = absences(table, slots)
    status[meant], status[found] = Status.MODEL_MISMATCH, Status.REPEATED
    wanted = np.flatnonzero(vacant & ~table.damaged[slots] & (tokens == ANY_TOKEN) & create)
    new = wanted[: table.room(slots.item(0))] if len(wanted) else wanted
    table.check_held(model, len(new) + int(np.sum(found & (table.held[slots] == 0))), most_held)
    status[wanted], status[new] = Status.TOO_MANY_SESSIONS, Status.OK
    change = Change(
        model=model, slots=slots[new], rows=_fresh(new), steps=0, operation=Operation.CREATE, opens=True, ttl=ttl
    )
    opened = Opened(
        status,
        np.where(status <= Status.REPEATED, table.handles(slots), NO_HANDLE),
        table.step[slots] * found,
        table.buffered[slots] * found,
        table.unsure[slots] & found,
        table.token[slots] * found,
    )
    opened.tokens[new] = change.tokens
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


def expire_all(table: SessionTable, job: Many, slots: Slots, status: NDArray[np.uint8]) -> Finished:
    """Ends those that are still overdue, now that it is their turn."""
    due = slots[(status == Status.OK) & table.are_overdue(slots)]
    change = Change(model=job.model, slots=due, rows=_fresh(due), steps=0, operation=Operation.EXPIRE, closes=True)
    return Finished([job], [None], job.slots, change if len(due) else None)


def _fresh(sessions: Slots) -> NDArray[np.int32]:
    return np.full(len(sessions), FRESH_ROW, np.int32)
