"""Operations on sessions other than stepping. Each runs in its sessions' turn and returns what to commit."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.errors import InvalidInput
from qlstm.sessions.carrying import carried_inputs, carried_windows, takes_same_input
from qlstm.sessions.catalog.versions import Catalog, ServedModel
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.errors import Conflict, InvalidSnapshot, StepConflict, version_mismatch
from qlstm.sessions.inputs import fingerprint_bytes
from qlstm.sessions.messages import (
    ANY_TOKEN,
    NO_HANDLE,
    UNNUMBERED,
    Integers,
    Key,
    Opened,
    Operation,
    SessionInfo,
    Status,
)
from qlstm.sessions.table import Change, SessionTable, Slots

Result = tuple[SessionInfo, Change | None]


def create(
    table: SessionTable, slots: Slots, *, catalog: Catalog, name: str, version: str | None, ttl: int | None
) -> Result:
    if table.may_open(slots[0], ANY_TOKEN):
        model = catalog.find(name, version)
        table.check_room(slots[0])
        return _after(table, _creation(table, slots, model, ttl))
    session = describe(table, slots)
    if session.model != name:
        message = f"session {session.key.id!r} exists with model {session.model!r}, not {name[:100]!r}"
        raise Conflict(message, code="model_mismatch")
    if version not in (None, session.version):
        raise version_mismatch(name, session.version, str(version))
    return session, None


def delete(table: SessionTable, slots: Slots, *, token: int) -> tuple[SessionInfo | None, Change | None]:
    if table.damaged[slots[0]]:  # Its token is lost too, so any token may delete it.
        return None, None
    session = describe(table, slots, token)
    model = table.model[slots[0]]
    change = Change(model=model, slots=slots, rows=_fresh(), steps=0, operation=Operation.DELETE, closes=True)
    return session, change


def reset(table: SessionTable, slots: Slots, *, named_step: int, token: int) -> Result:
    session = describe(table, slots, token)
    if table.repeats(slots, Operation.RESET, named_step, 0).item():
        return session, None
    _check_step(named_step, session.step)
    change = Change(
        model=table.model[slots[0]],
        slots=slots,
        rows=_fresh(),
        steps=session.step + 1,
        operation=Operation.RESET,
        named_step=named_step,
    )
    return _after(table, change)


def fork(table: SessionTable, slots: Slots, *, named_step: int, token: int) -> Result:
    """Copies the session in the first slot, with its step, to the second."""
    parent, child = describe(table, slots[:1], token), slots[1:]
    if table.damaged[child[0]]:
        raise table.absence(child[0])
    fingerprint = fingerprint_bytes(parent.key.id.encode())
    if table.model[child[0]] is not None:
        if table.repeats(child, Operation.FORK, named_step, fingerprint).item():
            return describe(table, child), None
        raise session_exists(table.key[child[0]])
    _check_step(named_step, parent.step)
    if parent.steps_lost and named_step == UNNUMBERED:
        raise StepConflict.steps_lost(parent.step)
    table.check_room(child[0])
    model, rows = table.model[slots[0]], table.row[slots[:1]]
    if rows[0] != FRESH_ROW:
        rows = _store(model, model.pool.read(rows))
    change = Change(
        model=model,
        slots=child,
        rows=rows,
        steps=parent.step,
        operation=Operation.FORK,
        named_step=named_step,
        fingerprint=fingerprint,
        buffered=parent.buffered,
        tails=model.tails.read(slots[:1], parent.buffered) if parent.buffered else None,
        opens=True,
        ttl=table.ttl.item(slots[0]),
    )
    return _after(table, change)


def export_state(table: SessionTable, slots: Slots, *, token: int) -> tuple[Snapshot, None]:
    session = describe(table, slots, token)
    model = table.model[slots[0]]
    buffered = model.tails.read(slots[:1], session.buffered).tobytes() if session.buffered else b""
    return Snapshot(model.name, model.version, model.pool.read(table.row[slots]).tobytes(), buffered), None


def import_state(
    table: SessionTable,
    slots: Slots,
    *,
    catalog: Catalog,
    snapshot: Snapshot,
    named_step: int,
    token: int,
    only_new: bool,
) -> Result:
    """Replaces a session's state. Where there is no session, it acts as if one had just been created."""
    fingerprint = fingerprint_bytes(snapshot.state + snapshot.buffered)
    opens = table.may_open(slots[0], token)
    if opens:
        model, step = catalog.find(snapshot.model, snapshot.version), 0
        table.check_room(slots[0])
    else:
        session = describe(table, slots, token)
        repeats = table.repeats(slots, Operation.IMPORT, named_step, fingerprint).item()
        if only_new and not repeats:
            raise Conflict(f"session {session.key.id!r} exists already; expected a new id", code="session_exists")
        model, step = table.model[slots[0]], session.step
        if snapshot.version != model.version:
            raise Conflict(
                f"the snapshot is of model {snapshot.model[:100]!r} version {snapshot.version[:100]}, "
                f"but the session runs {model.name!r} version {model.version}",
                code="version_mismatch",
            )
        if repeats:
            return session, None
    if len(snapshot.state) != model.model.state_bytes:
        found, expected = len(snapshot.state), model.model.state_bytes
        raise InvalidSnapshot(f"the snapshot holds {found} bytes of state; expected {expected}")
    _check_step(named_step, step)
    state = np.frombuffer(snapshot.state, np.uint8)[None]
    try:
        model.model.check_state(state)
        tails = _tails(model, snapshot.buffered)
    except InvalidInput as error:
        raise InvalidSnapshot(f"in the snapshot, {error}") from None
    change = Change(
        model=model,
        slots=slots,
        rows=_store(model, state),
        steps=step + 1,
        operation=Operation.IMPORT,
        named_step=named_step,
        fingerprint=fingerprint,
        buffered=len(snapshot.buffered) // tails.itemsize,
        tails=tails if snapshot.buffered else None,
        opens=opens,
    )
    return _after(table, change)


def open_all(
    table: SessionTable,
    slots: Slots,
    *,
    model: ServedModel,
    create: bool,
    ttl: int | None,
    tokens: NDArray[np.int64],
    most_held: int,
    admit: Callable[[int], None],
    offsets: Integers | None,
) -> tuple[Opened, Change | None]:
    """`admit` may refuse the number of new sessions. `offsets` say where a resuming client left each session."""
    vacant = table.runs(slots, None)
    token_fits = ~vacant & table.fits(slots, tokens)
    found = token_fits & table.runs(slots, model)
    status = table.absences(slots)
    status[token_fits], status[found] = Status.MODEL_MISMATCH, Status.REPEATED
    wanted = np.flatnonzero(vacant & ~table.damaged[slots] & (tokens == ANY_TOKEN) & create)
    new = wanted[: table.room(slots.item(0))] if len(wanted) else wanted
    table.check_held(model, len(new) + int(np.sum(found & (table.holds.count[slots] == 0))), most_held)
    admit(len(new))
    status[wanted], status[new] = Status.TOO_MANY_SESSIONS, Status.OK
    change = _creation(table, slots[new], model, ttl)
    others = {row: table.model[slots[row]] for row in np.flatnonzero(token_fits & ~found).tolist()}
    reached = table.step[slots] * model.model.input.size + table.buffered[slots]
    if offsets is not None:
        table.steps_lost[slots[found & (offsets == reached)]] = False
    opened = Opened(
        status,
        np.where(status <= Status.REPEATED, table.handles(slots), NO_HANDLE),
        table.step[slots] * found,
        reached * found,
        table.steps_lost[slots] & found,
        table.token[slots] * found,
        {row: other.version for row, other in others.items() if other.name == model.name},
    )
    opened.tokens[new], opened.steps_lost[new] = change.tokens, change.steps_lost
    return opened, change if len(new) else None


def move_all(
    table: SessionTable, slots: Slots, *, source: ServedModel, target: ServedModel, tokens: Integers
) -> tuple[int, Change | None]:
    """Moves those that run `source`, and counts them. Each keeps its token and step, so its client's numbers hold."""
    if not len(slots := slots[table.runs(slots, source) & table.fits(slots, tokens)]):
        return 0, None
    old, new = source.model, target.model
    fits = takes_same_input(old, new)
    buffered, tails, rows = table.buffered[slots] * fits, None, _fresh(len(slots))
    if buffered.any():
        tails = carried_inputs(old, new, source.tails.read(slots * (buffered > 0), int(buffered.max())))
    if fits and old.window and new.window:
        rows = _store(target, carried_windows(old, new, source.pool.read(table.row[slots])))
    table.holds.revoke(slots)
    change = Change(
        model=target,
        slots=slots,
        rows=rows,
        steps=table.step[slots],
        operation=Operation.MOVE,
        buffered=buffered,
        tails=tails,
        steps_lost=table.steps_lost[slots] | (buffered != table.buffered[slots]),
        moves_from=source,
    )
    return len(slots), change


def expire_all(table: SessionTable, slots: Slots, *, model: ServedModel) -> Change | None:
    """Ends the sessions that are still overdue. A request ahead of this job may have renewed some."""
    if not len(due := slots[table.are_overdue(slots)]):
        return None
    return Change(model=model, slots=due, rows=_fresh(len(due)), steps=0, operation=Operation.EXPIRE, closes=True)


def session_exists(key: Key) -> Conflict:
    return Conflict(f"session {key.id!r} exists already; a fork needs a new id", code="session_exists")


def describe(table: SessionTable, slots: Slots, token: int = ANY_TOKEN) -> SessionInfo:
    slot = slots[0]
    if not table.has_session(slot, token):
        raise table.absence(slot)
    return SessionInfo(
        table.key[slot],
        *_named(table.model[slot]),
        table.step.item(slot),
        table.buffered.item(slot),
        table.token.item(slot),
        table.steps_lost.item(slot),
    )


def _creation(table: SessionTable, slots: Slots, model: ServedModel, ttl: int | None) -> Change:
    """A session that takes the place of an expired one lacks all of that one's steps, and is marked so."""
    return Change(
        model=model,
        slots=slots,
        rows=_fresh(len(slots)),
        steps=0,
        operation=Operation.CREATE,
        opens=True,
        ttl=ttl,
        steps_lost=table.expired[slots],
    )


def _after(table: SessionTable, change: Change) -> Result:
    key = table.key[change.slots[0]]
    token = (change.tokens if change.opens else table.token[change.slots]).item()
    lost = bool(np.any(change.steps_lost))
    return SessionInfo(key, *_named(change.model), int(change.steps), int(change.buffered), token, lost), change


def _named(model: ServedModel) -> tuple[int, str, str]:
    return model.id, model.name, model.version


def _check_step(named_step: int, step: int) -> None:
    if named_step not in (UNNUMBERED, step):
        raise StepConflict.between(named_step, step)


def _tails(model: ServedModel, buffered: bytes) -> NDArray[Any]:
    tails = np.zeros((1, model.tails.size), model.tails.dtype)
    if len(buffered) >= tails.nbytes or len(buffered) % tails.itemsize:
        raise InvalidInput(f"{len(buffered)} bytes are buffered; expected whole values, and less than one step")
    tails.view(np.uint8)[0, tails.nbytes - len(buffered) :] = np.frombuffer(buffered, np.uint8)
    model.model.encode(tails)  # This refuses values that no chunk could have held.
    return tails


def _fresh(count: int = 1) -> NDArray[np.int32]:
    return np.full(count, FRESH_ROW, np.int32)


def _store(model: ServedModel, state: NDArray[np.uint8]) -> NDArray[np.int32]:
    rows = model.allocate(len(state))
    try:
        model.pool.write(rows, state)
    except Exception:
        model.pool.release(rows)
        raise
    return rows
