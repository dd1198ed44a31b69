"""The committed state of every session, as columns indexed by slot. Only the worker thread writes to it."""

import time
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.sessions.answers import KeptAnswers
from qlstm.sessions.catalog import ServedModel
from qlstm.sessions.endings import Ending, Endings
from qlstm.sessions.errors import Overloaded
from qlstm.sessions.limits import Limits

Slots = NDArray[np.int64]
UNNUMBERED = -1  # In place of the step that a request starts from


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


class SessionTable:
    """A key has a slot while its session is open or a request names it. `model` is None unless it is open."""

    def __init__(self, limits: Limits) -> None:
        self.size = size = limits.slots
        self.max_sessions = limits.max_sessions
        self.open_sessions = 0  # Includes those whose opening is not yet committed
        self.slots: dict[Key, int] = {}
        self._free = list(range(size - 1, -1, -1))
        self.key = np.full(size, None, object)
        self.model = np.full(size, None, object)
        self.generation = np.zeros(size, np.int64)  # Sessions that have ended in this slot
        self.row = np.full(size, FRESH_ROW, np.int32)
        self.step = np.zeros(size, np.int64)
        self.buffered = np.zeros(size, np.int64)  # Input values that await the rest of their step
        self.last_use = np.zeros(size, np.float64)  # Unix time of the last change
        # The last request that changed the session
        self.operation = np.zeros(size, np.uint8)
        self.named_step = np.full(size, UNNUMBERED, np.int64)
        self.fingerprint = np.zeros(size, np.uint64)
        self.answers = KeptAnswers(size, limits.max_answer_bytes)
        self.endings = Endings(limits.max_sessions, limits.max_answer_bytes)

    def slot_of(self, key: Key) -> int:
        slot = self.slots.get(key)
        if slot is None:
            if not self._free:
                raise Overloaded("too many sessions are being opened at once; try again shortly")
            slot = self.slots[key] = self._free.pop()
            self.key[slot] = key
        return slot

    def free_vacant(self, slots: Slots) -> None:
        """Frees those of `slots` that hold no session. No request may name them any more."""
        for slot in slots[self.model[slots] == None].tolist():  # noqa: E711 (elementwise)
            del self.slots[self.key[slot]]
            self.key[slot] = None
            self._free.append(slot)

    def handles(self, slots: Slots) -> NDArray[np.int64]:
        """Numbers that name these sessions, and never a later session in the same slot."""
        return self.generation[slots] * self.size + slots

    def resolve(self, handles: NDArray[np.int64], model: ServedModel) -> tuple[Slots, NDArray[np.bool_]]:
        """The slots of handles, and which of them still name an open session of `model`."""
        generations, slots = np.divmod(handles, self.size)
        return slots, (self.generation[slots] == generations) & (self.model[slots] == model)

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
            self.open_sessions += len(change.slots)

    def abandon(self, change: Change) -> None:
        change.model.pool.release(change.rows[change.rows != self.row[change.slots]])
        if change.opens:
            self.open_sessions -= len(change.slots)

    def apply(self, change: Change) -> None:
        slots = change.slots
        replaced = self.row[slots]
        change.model.pool.release(replaced[replaced != change.rows])
        self.row[slots] = change.rows
        self.step[slots] = change.steps
        self.buffered[slots] = change.buffered
        if change.tails is not None:
            change.model.tails[slots, -change.tails.shape[1] :] = change.tails
        self.operation[slots] = change.operation
        self.named_step[slots] = change.named_step
        self.fingerprint[slots] = change.fingerprint
        self.last_use[slots] = time.time()
        self.answers.forget(slots)
        if change.output is not None and not change.closes:
            if change.output.shape[1] == 1:
                change.model.last_output[change.rows] = change.output[:, 0]
            elif np.any(change.named_step != UNNUMBERED):
                self.answers.keep(slots, change.output)
        if change.opens:
            self.model[slots] = change.model
        if change.closes:
            self.model[slots] = None
            self.generation[slots] += 1
            self.open_sessions -= len(slots)
            self.endings.forget(self.key[slots])
            if change.output is not None:
                self._keep_endings(slots, change.output)

    def _keep_endings(self, slots: Slots, outputs: NDArray[Any]) -> None:
        for slot, output in zip(slots.tolist(), outputs, strict=True):
            if self.named_step[slot] != UNNUMBERED:
                self.endings.keep(self.key[slot], Ending(self.last_request(slot), output, self.step.item(slot)))
