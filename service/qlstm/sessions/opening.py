"""Opens arrays of sessions, each with its own status, and ends those that have expired."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.messages import ANY_TOKEN, NO_HANDLE, Opened, Operation, Status
from qlstm.sessions.table import Change, SessionTable, Slots


def open_all(
    table: SessionTable,
    slots: Slots,
    *,
    model: ServedModel,
    create: bool,
    ttl: int | None,
    tokens: NDArray[np.int64],
    most_held: int,
    admit: Callable[[Slots, Slots], None] | None,
) -> tuple[Opened, Change | None]:
    vacant = table.runs(slots, None)
    meant = ~vacant & table.fits(slots, tokens)
    found = meant & table.runs(slots, model)
    status = table.absences(slots)
    status[meant], status[found] = Status.MODEL_MISMATCH, Status.REPEATED
    wanted = np.flatnonzero(vacant & ~table.damaged[slots] & (tokens == ANY_TOKEN) & create)
    new = wanted[: table.room(slots.item(0))] if len(wanted) else wanted
    table.check_held(model, len(new) + int(np.sum(found & (table.held[slots] == 0))), most_held)
    if admit:
        admit(np.append(slots[found], slots[new]), slots[new])
    status[wanted], status[new] = Status.TOO_MANY_SESSIONS, Status.OK
    change = Change(
        model=model, slots=slots[new], rows=_fresh(new), steps=0, operation=Operation.CREATE, opens=True, ttl=ttl
    )
    opened = Opened(
        status,
        np.where(status <= Status.REPEATED, table.handles(slots), NO_HANDLE),
        table.step[slots] * found,
        (table.step[slots] * model.model.input.size + table.buffered[slots]) * found,
        table.steps_lost[slots] & found,
        table.token[slots] * found,
    )
    opened.tokens[new] = change.tokens
    return opened, change if len(new) else None


def expire_all(table: SessionTable, slots: Slots, *, model: ServedModel) -> Change | None:
    """Ends those that are still overdue, now that it is their turn."""
    if not len(due := slots[table.are_overdue(slots)]):
        return None
    return Change(model=model, slots=due, rows=_fresh(due), steps=0, operation=Operation.EXPIRE, closes=True)


def _fresh(sessions: Slots) -> NDArray[np.int32]:
    return np.full(len(sessions), FRESH_ROW, np.int32)
