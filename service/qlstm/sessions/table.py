"""The committed state of every session, as columns indexed by slot.

Only the engine's event loop writes to it.
"""

import os
import time
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.engine import FRESH_ROW
from qlstm.errors import QlstmError
from qlstm.sessions.answers import KeptAnswers
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.errors import DamagedSession, Overloaded, SessionExpired, UnknownSession
from qlstm.sessions.holds import Holds, Stream
from qlstm.sessions.limits import Limits, Shares
from qlstm.sessions.messages import ANY_TOKEN, UNNUMBERED, Key, Operation, Status
from qlstm.sessions.store import Record

Slots = NDArray[np.int64]
PARKED = -1  # The `row` of a session that is in the host's memory
DOUBTED = -1  # The `epoch` of a session whose record in the store may differ from the copy here
UNRECORDED_TOKEN = 1  # The token of a session whose record is of format 1, or damaged
_TOKENS_END = 2**53  # JavaScript's numbers are exact below it.


@dataclass(slots=True, kw_only=True)
class Change:
    """The new values of some sessions of one model. A scalar stands for the same value in every session.

    It owns `rows` until it is applied or abandoned, except those that the sessions have already.
    """

    model: ServedModel
    slots: Slots
    rows: NDArray[np.int32]
    steps: NDArray[np.int64] | int
    operation: NDArray[np.uint8] | int
    named_step: NDArray[np.int64] | int = UNNUMBERED
    fingerprint: NDArray[np.uint64] | int = 0
    output: NDArray[Any] | None = None  # It is [B,T,O], and is kept for repeats.
    clipped: NDArray[np.int64] | int = 0  # The device's count of clipped values, which is kept for repeats
    buffered: NDArray[np.int64] | int = 0
    tails: NDArray[Any] | None = None  # [B, up to I], ending in the buffered values, which may be PCM
    opens: bool = False
    closes: bool = False
    steps_lost: NDArray[np.bool_] | bool = False
    moves_from: ServedModel | None = None  # The version that the sessions leave. No stream may hold them.
    ttl: int | None = None  # New sessions get this, or the server's default.
    tokens: NDArray[np.int64] = field(init=False)  # New sessions get these.

    def __post_init__(self) -> None:
        if self.opens:
            drawn = np.frombuffer(os.urandom(8 * len(self.slots)), np.int64)
            self.tokens = drawn % (_TOKENS_END - UNRECORDED_TOKEN - 1) + UNRECORDED_TOKEN + 1


class SessionTable:
    """A key has a slot while its session is here or a request names it. `model` is None unless it is open and here."""

    def __init__(self, limits: Limits, owners: Collection[str] = ()) -> None:
        self.size = size = limits.slots
        self.default_ttl, self._max_answer_bytes = limits.session_ttl, limits.max_answer_bytes
        # It counts all sessions in the store, and those being opened.
        self._sessions = Shares(limits.max_sessions, owners)
        self._opening: Counter[str] = Counter()
        self.in_calls: Counter[str] = Counter()  # The sessions of calls, which the store knows nothing of
        self._opening_of: Counter[int] = Counter()  # By model
        self.slots: dict[Key, int] = {}
        self.awaiting_retry: set[int] = set()  # Their joined frames were refused, and will come again one by one.
        self._free = list(range(size - 1, -1, -1))
        self.key = np.full(size, None, object)
        self.name = np.full(size, None, object)  # The key, as the store knows it
        self.model = np.full(size, None, object)
        self._model_id = np.zeros(size, np.uint64)  # Comparing numbers is many times quicker than comparing objects.
        self.generation = np.zeros(size, np.int64)  # How many sessions have left this slot
        self.turnover = 0  # It rises whenever a session comes or leaves. Until then, handles resolve as they did.
        self.token = np.zeros(size, np.int64)
        self.row = np.full(size, FRESH_ROW, np.int32)
        self.step = np.zeros(size, np.int64)
        self.buffered = np.zeros(size, np.int64)  # Input values that await the rest of their step
        self.last_use = np.zeros(size, np.float64)  # Unix time of the last change
        # The last request that changed the session
        self.operation = np.zeros(size, np.uint8)
        self.named_step = np.full(size, UNNUMBERED, np.int64)
        self.fingerprint = np.zeros(size, np.uint64)
        self.clipped = np.zeros(size, np.int64)  # The device's count of clipped values, which is not stored
        self.answers = KeptAnswers(size, limits.max_answer_bytes)
        self.answer_steps = np.zeros(size, np.uint32)
        self.ttl = np.zeros(size, np.uint32)
        self.steps_lost = np.zeros(size, bool)  # A stream's client may have seen steps that the session lacks.
        # What the store has
        self.epoch = np.zeros(size, np.int64)  # 0 until the key is claimed
        self.revision = np.zeros(size, np.int64)  # Rises with each change
        self.saved = np.zeros(size, np.int64)  # The revision of the resume point
        self.durable_step = np.zeros(size, np.int64)
        self.latest_revision = 0
        self.expired = np.zeros(size, bool)  # The key has no session, because that expired.
        self.damaged = np.zeros(size, bool)  # The key's record cannot be read.
        self.expired_generation = np.full(size, -1, np.int64)  # The generation after the slot's last expiry
        self.endings: dict[int, Record] = {}  # Records of keys whose sequence has ended
        self.parked: dict[int, bytes] = {}  # Records of sessions without a row
        self.claimed_bytes = 0  # Bytes read from the store since parked sessions were last dropped
        self.has_grown = False  # Sessions have taken rows or records since `Residency.trim` last made room.
        self.resident: dict[ServedModel, int] = {}  # Rows that sessions own
        self.holds = Holds(size)

    @property
    def open_sessions(self) -> int:
        """This includes sessions whose opening is not yet committed."""
        return self._sessions.used

    def recount(self, stored: Mapping[str, int]) -> None:
        """Takes the store's count of each owner's sessions."""
        self._sessions.reset(Counter(stored) + self._opening + self.in_calls)

    def slot_of(self, key: Key) -> int:
        slot = self.slots.get(key)
        if slot is None:
            if not self._free:
                raise Overloaded("too many sessions are being opened at once; try again shortly")
            slot = self.slots[key] = self._free.pop()
            self.key[slot], self.name[slot] = key, key.stored_name
        return slot

    def free_vacant(self, slots: Slots) -> None:
        """Frees those of `slots` that hold no session. No request may name them any more."""
        for slot in slots[self.runs(slots, None)].tolist():
            self.epoch[slot] = 0
            if self.slots.pop(self.key[slot], None) is None:
                continue  # It was free already when a failed checkpoint marked it as doubted.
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
        found: NDArray[np.bool_] = self._model_id[slots] == _id_of(model)
        return found

    def epochs(self, slots: Slots) -> list[tuple[str, int]]:
        return list(zip(self.name[slots].tolist(), self.epoch[slots].tolist(), strict=True))

    def fits(self, slots: Slots, tokens: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these sessions match their tokens."""
        fitting: NDArray[np.bool_] = (tokens == ANY_TOKEN) | (tokens == self.token[slots])
        return fitting

    def has_session(self, slot: int, token: int) -> bool:
        return self.model[slot] is not None and token in (ANY_TOKEN, self.token.item(slot))

    def may_open(self, slot: int, token: int) -> bool:
        """A request with a token never opens a session. A damaged session must be deleted before its id is reused."""
        return self.model[slot] is None and token == ANY_TOKEN and not self.damaged[slot]

    def absence(self, slot: int) -> QlstmError:
        """The error of a request that did not find its session."""
        kind = DamagedSession if self.damaged[slot] else SessionExpired if self.expired[slot] else UnknownSession
        return kind.named(self.key[slot].id)

    def absences(self, slots: Slots) -> NDArray[np.uint8]:
        """The Status that each row gets if it does not find its session."""
        status = np.full(len(slots), Status.UNKNOWN_SESSION, np.uint8)
        status[self.expired[slots]] = Status.SESSION_EXPIRED
        status[self.damaged[slots]] = Status.DAMAGED_SESSION
        return status

    def set_model(self, slots: Slots, model: ServedModel | None) -> None:
        self.model[slots], self._model_id[slots] = model, _id_of(model)
        self.turnover += 1

    def repeats(
        self, slots: Slots, operation: Operation, named: Slots | int, fingerprints: NDArray[np.uint64] | int
    ) -> NDArray[np.bool_]:
        """Which of these requests are those that last changed their sessions."""
        same: NDArray[np.bool_] = (self.operation[slots] == operation) & (self.named_step[slots] == named)
        same &= (self.fingerprint[slots] == fingerprints) & (named != UNNUMBERED)
        return same

    def room(self, slot: int) -> int:
        """How many more sessions the owner of this slot may open."""
        return self._sessions.room(self.key[slot].owner)

    def check_room(self, slot: int) -> None:
        self.check_share(self.key[slot].owner, 1)

    def check_share(self, owner: str, count: int) -> None:
        if self._sessions.room(owner) < count:
            limit = f"the limit of {self._sessions.limit} sessions"
            reached = limit if self.open_sessions >= self._sessions.limit else f"your share of {limit}"
            raise Overloaded(f"{reached} is reached; delete some or raise --max-sessions", code="too_many_sessions")

    @property
    def opening(self) -> int:
        """Sessions whose opening is not yet committed."""
        return self._opening.total()

    def check_held(self, model: ServedModel, more: int, most: int) -> None:
        """Limits how many sessions streams hold, since those stay in the host's memory even when they are parked."""
        if not more or most >= min(self._sessions.limit, self.open_sessions + more):
            return
        held = np.count_nonzero(self.runs(np.flatnonzero(self.holds.count), model)) + self._opening_of[_id_of(model)]
        if held + more > most:
            raise Overloaded(
                f"streams may hold {most} sessions of {model.name!r}, and this would make {held + more}; "
                "close some or raise --max-parked-bytes",
                code="too_many_sessions",
            )

    def stage(self, change: Change) -> None:
        """Counts a change that will be applied or abandoned."""
        if change.opens:
            self._count_opening(change, 1)
            self._count(change.slots, 1)

    def abandon(self, change: Change) -> None:
        own_rows = FRESH_ROW if change.moves_from else self.row[change.slots]
        change.model.pool.release(change.rows[change.rows != own_rows])
        if change.opens:
            self._count_opening(change, -1)
            self._count(change.slots, -1)

    def keeps_answer(self, change: Change) -> bool:
        """Whether the output of several steps may be asked for again, and is small enough to keep."""
        output = change.output
        return (
            output is not None
            and output.nbytes <= self._max_answer_bytes
            and bool(np.count_nonzero(change.named_step != UNNUMBERED))
        )

    def apply(self, change: Change, now: float) -> None:
        slots = change.slots
        if change.moves_from is not None:
            self._release_rows(slots)
            self.generation[slots] += 1  # Handles and checkpoints from before the move must not match again.
            self.set_model(slots, change.model)
        replaced = self.row[slots]
        differs = replaced != change.rows
        change.model.pool.release(replaced if np.count_nonzero(differs) == len(slots) else replaced[differs])
        self.row[slots] = change.rows
        self.count_rows(change.model, int(np.count_nonzero(change.rows) - np.count_nonzero(replaced)))
        self.step[slots] = change.steps
        self.buffered[slots] = change.buffered
        if change.tails is not None:
            change.model.tails.write(
                slots, change.tails if len(change.tails) == len(slots) else change.tails.repeat(len(slots), 0)
            )
        self.operation[slots] = change.operation
        self.named_step[slots] = change.named_step
        self.fingerprint[slots] = change.fingerprint
        self.clipped[slots] = change.clipped
        self.last_use[slots] = now
        self.steps_lost[slots] = change.steps_lost
        self._revise(slots)
        self.answers.forget(slots)
        answer_steps = 0
        if change.output is not None and not change.closes:
            if change.output.shape[1] == 1:
                change.model.last_output.write(change.rows, change.output)
                answer_steps = 1
            elif self.keeps_answer(change):
                self.answers.keep(slots, change.output)
                answer_steps = change.output.shape[1]
        self.answer_steps[slots] = answer_steps
        if change.opens:
            self.set_model(slots, change.model)
            self.ttl[slots] = change.ttl or self.default_ttl
            self.expired[slots] = False
            self.token[slots] = change.tokens
            self._count_opening(change, -1)
        if change.operation is Operation.EXPIRE:
            self.expired_generation[slots] = self.generation[slots] + 1
        if change.closes:
            self.close(slots)

    def close(self, slots: Slots) -> None:
        """Notes that the store no longer has these sessions, which own no row."""
        self._count(slots, -1)
        self.holds.let_go(slots)
        self._vacate(slots)

    def open_for_call(self, call: Stream, model: ServedModel, count: int) -> Slots:
        """Opens fresh sessions, under ids that no request can name."""
        if len(self._free) < count:
            raise Overloaded("too many sessions are being opened at once; try again shortly")
        keys = (Key(call.owner, f"call {call.number} {len(call.slots) + n}") for n in range(count))
        slots = np.array([self.slot_of(key) for key in keys], np.int64)
        self.set_model(slots, model)
        self.step[slots] = self.buffered[slots] = self.durable_step[slots] = self.answer_steps[slots] = 0
        self.holds.hold(slots, call)
        self._sessions.add(call.owner, count)
        self.in_calls[call.owner] += count
        return slots

    def close_for_call(self, slots: Slots) -> None:
        self._count(slots, -1)
        self.in_calls -= self._owners(slots)
        self.holds.let_go(slots)
        self.forget(slots)

    def note_unknown(self, slots: Slots) -> None:
        """Makes requests find no session under these keys, which were left unclaimed."""
        self.expired[slots] = self.damaged[slots] = False
        for slot in slots.tolist():
            self.endings.pop(slot, None)

    def note_saved(self, slots: Slots) -> None:
        """The store has these sessions as they are, and no checkpoint from before may replace that."""
        self.saved[slots], self.durable_step[slots] = self._revise(slots), self.step[slots]

    def note_unsaved(self, slots: Slots) -> None:
        """The store's records must be replaced, so these sessions stay in memory until then."""
        self._revise(slots)

    def are_overdue(self, slots: Slots | slice) -> NDArray[np.bool_]:
        return self.last_use[slots] + self.ttl[slots] < time.time()

    def are_droppable(self, slots: Slots) -> NDArray[np.bool_]:
        """Which of these copies could be dropped at no loss."""
        droppable: NDArray[np.bool_] = (self.saved[slots] == self.revision[slots]) & (self.holds.count[slots] == 0)
        return droppable

    def forget(self, slots: Slots) -> None:
        """Drops the copies of sessions on which nothing runs. The next request claims them from the store."""
        self.holds.revoke(slots)
        self._release_rows(slots)
        self.answers.forget(slots)
        self._vacate(slots)

    def _release_rows(self, slots: Slots) -> None:
        with_rows = slots[self.row[slots] > 0]
        for model in set(self.model[with_rows].tolist()):
            rows = self.row[with_rows[self.runs(with_rows, model)]]
            model.pool.release(rows)
            self.count_rows(model, -len(rows))
        for slot in slots[self.row[slots] == PARKED].tolist():
            del self.parked[slot]
        self.row[slots] = FRESH_ROW

    def doubt(self, stored_names: Iterable[str]) -> None:
        """Marks any copies of these sessions as stale, so that they are dropped before their next use."""
        found = (self.slots.get(Key.from_stored_name(name)) for name in stored_names)
        self.epoch[[slot for slot in found if slot is not None and self.epoch[slot]]] = DOUBTED

    def forget_doubted(self, slots: Slots) -> None:
        if np.count_nonzero(doubted := self.epoch[slots] == DOUBTED):
            self.forget(slots[doubted])

    def count_rows(self, model: ServedModel, more: int) -> None:
        if more:
            self.has_grown = True
            self.resident[model] = self.resident.get(model, 0) + more
            if not self.resident[model]:
                del self.resident[model]  # The entry would keep the version loaded.

    def has_session_of(self, owner: str, model: ServedModel) -> bool:
        """Whether one is in memory. The store may have others."""
        return any(key.owner == owner for key in self.key[(self._model_id == model.id) & (self.epoch > 0)])

    def _owners(self, slots: Slots) -> Counter[str]:
        return Counter(key.owner for key in self.key[slots].tolist())

    def _count_opening(self, change: Change, sign: int) -> None:
        self._opening += Counter({owner: sign * count for owner, count in self._owners(change.slots).items()})
        self._opening_of += Counter({_id_of(change.model): sign * len(change.slots)})

    def _count(self, slots: Slots, sign: int) -> None:
        for owner, sessions in self._owners(slots).items():
            self._sessions.add(owner, sign * sessions)

    def _revise(self, slots: Slots) -> int:
        self.latest_revision += 1
        self.revision[slots] = self.latest_revision
        return self.latest_revision

    def _vacate(self, slots: Slots) -> None:
        self.generation[slots] += 1
        self.set_model(slots, None)
        self.epoch[slots] = self.clipped[slots] = 0
        self.steps_lost[slots] = self.expired[slots] = self.damaged[slots] = False


def _id_of(model: ServedModel | None) -> int:
    return 0 if model is None else model.id
