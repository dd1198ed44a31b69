"""The committed state of every session, as columns indexed by slot.

Only the worker thread writes to it, but for what the keeper notes about the store under its lock.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.answers import KeptAnswers
from qlstm.sessions.catalog import ServedModel
from qlstm.sessions.errors import Overloaded
from qlstm.sessions.limits import Limits

Slots = NDArray[np.int64]
UNNUMBERED = -1  # In place of the step that a request starts from
PARKED = -1  # In place of a row
DOUBTED = -1  # In place of an epoch: the store may hold something else than the copy here


class Key(NamedTuple):
    owner: str
    id: str


class Operation(IntEnum):
    CREATE = 0
    STEP = 1
    SEQUENCE = 2
    RESET = 3
    IMPORT = 4
    FORK = 5
    DELETE = 6
    CHUNK = 7  # Numbered by offset
    # Steps that also open or reset the session, close it, or both
    START = 16
    END = 17
    START_AND_END = 18


@dataclass(slots=True, kw_only=True)
class Change:
    """What a commit will make of some sessions of one model. A scalar stands for the same value in every session.

    It owns `rows` until it is applied or abandoned, but for those that the sessions have already.
    """

    model: ServedModel
    slots: Slots
    rows: NDArray[np.int32]
    steps: NDArray[np.int64] | int
    operation: NDArray[np.uint8] | int
    named_step: NDArray[np.int64] | int = UNNUMBERED
    fingerprint: NDArray[np.uint64] | int = 0
    output: NDArray[Any] | None = None  # [B,T,O], for repeats
    buffered: NDArray[np.int64] | int = 0
    tails: NDArray[Any] | None = None  # [B, up to I], ending in the buffered values
    opens: bool = False
    closes: bool = False
    ttl: int | None = None  # Of the sessions that it opens, unless they get the server's


@dataclass(slots=True, eq=False)
class Holder:
    """A stream, as the sessions that it has handles of see it."""

    notify: Callable[[], object]  # Called on the worker when it is revoked
    slots: set[int] = field(default_factory=set)
    revoked: bool = False  # One of its sessions was rewound or went elsewhere
    ended: bool = False


class SessionTable:
    """A key has a slot while its session is here or a request names it. `model` is None unless it is open and here."""

    def __init__(self, limits: Limits) -> None:
        self.size = size = limits.slots
        self.max_sessions = limits.max_sessions
        self.default_ttl, self._max_answer_bytes = limits.session_ttl, limits.max_answer_bytes
        self.stored = 0  # Sessions in the store, here or not
        self._opening = 0
        self.slots: dict[Key, int] = {}
        self._free = list(range(size - 1, -1, -1))
        self.key = np.full(size, None, object)
        self.name = np.full(size, None, object)  # The key, as the store knows it
        self.model = np.full(size, None, object)
        self._model_id = np.zeros(size, np.uint64)  # Comparing numbers is many times quicker than comparing objects.
        self.generation = np.zeros(size, np.int64)  # Sessions that have left this slot
        self.row = np.full(size, FRESH_ROW, np.int32)
        self.step = np.zeros(size, np.int64)
        self.buffered = np.zeros(size, np.int64)  # Input values that await the rest of their step
        self.last_use = np.zeros(size, np.float64)  # Unix time of the last change
        # The last request that changed the session
        self.operation = np.zeros(size, np.uint8)
        self.named_step = np.full(size, UNNUMBERED, np.int64)
        self.fingerprint = np.zeros(size, np.uint64)
        self.answers = KeptAnswers(size, limits.max_answer_bytes)
        self.answer_steps = np.zeros(size, np.uint32)
        self.ttl = np.zeros(size, np.uint32)
        self.unsure = np.zeros(size, bool)  # It may have lost steps
        # What the store has
        self.epoch = np.zeros(size, np.int64)  # 0 until the key is claimed
        self.revision = np.zeros(size, np.int64)  # Rises with each change
        self.saved = np.zeros(size, np.int64)  # The revision of the resume point
        self.durable_step = np.zeros(size, np.int64)
        self._revisions = 0
        self.expired = np.zeros(size, bool)  # Of a key without a session
        self.expired_generation = np.full(size, -1, np.int64)  # The one that the slot's last expiry began
        self.endings: dict[int, bytes] = {}  # Records of keys whose sequence has ended
        self.parked: dict[int, bytes] = {}  # Records of sessions without a row
        self.resident: dict[ServedModel, int] = {}  # Rows that sessions own
        self.held = np.zeros(size, np.int32)
        self._holders: dict[int, list[Holder]] = {}

    @property
    def open_sessions(self) -> int:
        """Includes those whose opening is not yet committed."""
        return self.stored + self._opening

    def slot_of(self, key: Key) -> int:
        slot = self.slots.get(key)
        if slot is None:
            if not self._free:
                raise Overloaded("too many sessions are being opened at once; try again shortly")
            slot = self.slots[key] = self._free.pop()
            self.key[slot], self.name[slot] = key, f"{key.owner}/{key.id}"
        return slot

    def free_vacant(self, slots: Slots) -> None:
        """Frees those of `slots` that hold no session. No request may name them any more."""
        for slot in slots[self.runs(slots, None)].tolist():
            self.epoch[slot] = 0
            if self.slots.pop(self.key[slot], None) is None:
                continue  # Free already: a failed checkpoint marked it late.
            self.key[slot] = self.name[slot] = None
            self.endings.pop(slot, None)
            self._free.append(slot)

    def handles(self, slots: Slots) -> NDArray[np.int64]:
        """Numbers that name these sessions, and never a later session in the same slot."""
        return self.generation[slots] * self.size + slots

    def resolve(self, handles: NDArray[np.int64], model: ServedModel) -> tuple[Slots, NDArray[np.bool_]]:
        """The slots of handles, and which of them still name an open session of `model`."""
        generations = handles // self.size
        slots = handles - generations * self.size
        return slots, (self.generation[slots] == generations) & self.runs(slots, model)

    def runs(self, slots: Slots, model: ServedModel | None) -> NDArray[np.bool_]:
        """Which of these slots hold an open session of `model`, or with None, no session."""
        found: NDArray[np.bool_] = self._model_id[slots] == _identity(model)
        return found

    def set_model(self, slots: Slots, model: ServedModel | None) -> None:
        self.model[slots], self._model_id[slots] = model, _identity(model)

    def last_request(self, slot: int) -> tuple[int, int, int]:
        """The operation, named step and fingerprint by which a repeat is known."""
        return self.operation.item(slot), self.named_step.item(slot), self.fingerprint.item(slot)

    def check_room(self, sessions: int) -> None:
        if self.open_sessions + sessions > self.max_sessions:
            message = f"the limit of {self.max_sessions} sessions is reached; delete some or raise --max-sessions"
            raise Overloaded(message, code="too_many_sessions")

    def stage(self, change: Change) -> None:
        """Counts a change that will be applied or abandoned."""
        if change.opens:
            self._opening += len(change.slots)

    def abandon(self, change: Change) -> None:
        change.model.pool.release(change.rows[change.rows != self.row[change.slots]])
        if change.opens:
            self._opening -= len(change.slots)

    def keeps_answer(self, change: Change) -> bool:
        """Whether the output of several steps may be asked for again, and is small enough to keep."""
        output = change.output
        return (
            output is not None
            and output.nbytes <= self._max_answer_bytes
            and bool(np.any(change.named_step != UNNUMBERED))
        )

    def apply(self, change: Change, now: float) -> None:
        slots = change.slots
        replaced = self.row[slots]
        change.model.pool.release(replaced[replaced != change.rows])
        self.row[slots] = change.rows
        self.count_rows(change.model, int(np.count_nonzero(change.rows) - np.count_nonzero(replaced)))
        self.step[slots] = change.steps
        self.buffered[slots] = change.buffered
        if change.tails is not None:
            change.model.tails[slots, -change.tails.shape[1] :] = change.tails
        self.operation[slots] = change.operation
        self.named_step[slots] = change.named_step
        self.fingerprint[slots] = change.fingerprint
        self.last_use[slots] = now
        self.unsure[slots] = False
        self._revise(slots)
        self.answers.forget(slots)
        answer_steps = 0
        if change.output is not None and not change.closes:
            if change.output.shape[1] == 1:
                change.model.last_output[change.rows], answer_steps = change.output[:, 0], 1
            elif self.keeps_answer(change):
                self.answers.keep(slots, change.output)
                answer_steps = change.output.shape[1]
        self.answer_steps[slots] = answer_steps
        if change.opens:
            self.set_model(slots, change.model)
            self.ttl[slots] = change.ttl or self.default_ttl
            self.expired[slots] = False
            self._opening -= len(slots)
            self.stored += len(slots)
        if change.closes:
            self.stored -= len(slots)
            self.let_go(slots)
            self._vacate(slots)

    def note_saved(self, slots: Slots) -> None:
        """The store has these sessions as they are, and no checkpoint from before may replace that."""
        self.saved[slots], self.durable_step[slots] = self._revise(slots), self.step[slots]

    def is_spare(self, slots: Slots) -> NDArray[np.bool_]:
        """Which of these copies could be dropped at no loss."""
        spare: NDArray[np.bool_] = (self.saved[slots] == self.revision[slots]) & (self.held[slots] == 0)
        return spare

    def forget(self, slots: Slots) -> None:
        """Drops the copies of sessions on which nothing runs. The next request claims them from the store."""
        self.revoke(slots)
        with_rows = slots[self.row[slots] > 0]
        for model in set(self.model[with_rows].tolist()):
            rows = self.row[with_rows[self.runs(with_rows, model)]]
            model.pool.release(rows)
            self.count_rows(model, -len(rows))
        for slot in slots[self.row[slots] == PARKED].tolist():
            del self.parked[slot]
        self.row[slots] = FRESH_ROW
        self.answers.forget(slots)
        self._vacate(slots)

    def count_rows(self, model: ServedModel, more: int) -> None:
        if more:
            self.resident[model] = self.resident.get(model, 0) + more
            if not self.resident[model]:
                del self.resident[model]  # Or the version would stay loaded

    def hold(self, slots: Slots, holder: Holder) -> None:
        if holder.ended:
            return
        new = [slot for slot in slots.tolist() if slot not in holder.slots]
        holder.slots.update(new)
        self.held[new] += 1
        for slot in new:
            self._holders.setdefault(slot, []).append(holder)

    def release(self, holder: Holder, slots: Slots | None = None) -> None:
        """Takes a stream off these sessions, or off all of its own."""
        chosen = list(holder.slots if slots is None else holder.slots.intersection(slots.tolist()))
        holder.slots.difference_update(chosen)
        self.held[chosen] -= 1
        for slot in chosen:
            self._holders[slot].remove(holder)
            if not self._holders[slot]:
                del self._holders[slot]

    def let_go(self, slots: Slots) -> set[Holder]:
        """Takes every stream off these sessions."""
        holders = set()
        for slot in slots[self.held[slots] > 0].tolist():
            for holder in self._holders.pop(slot):
                holder.slots.remove(slot)
                holders.add(holder)
        self.held[slots] = 0
        return holders

    def revoke(self, slots: Slots) -> None:
        for holder in self.let_go(slots):
            holder.revoked = True
            holder.notify()

    def _revise(self, slots: Slots) -> int:
        self._revisions += 1
        self.revision[slots] = self._revisions
        return self._revisions

    def _vacate(self, slots: Slots) -> None:
        self.generation[slots] += 1
        self.set_model(slots, None)
        self.epoch[slots], self.unsure[slots], self.expired[slots] = 0, False, False


def _identity(model: ServedModel | None) -> int:
    return 0 if model is None else id(model)
