"""Merges the one-session requests of all of a worker's connections into `Rows`."""

import asyncio
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions import backlog
from qlstm.sessions.messages import ANY_TOKEN, Integers, ModelView, Outcome, Rows, Sessions

T = TypeVar("T")

_LONG_BYTES = 64 << 10  # A row of this size goes alone, and is not copied here.
_MOST_BYTES = 4 << 20
_HEAD_START_ROWS = 64  # So many requests go ahead if none are away, so that the store works while the rest is read.
_SHORTEST_WAIT_SECONDS = 0.002  # For the rows before to come back, which may be waiting for a disk

# The more rows the engine has yet to answer, the less use it has for a few more, and each job costs it much.
_WAIT_SECONDS_PER_ROW, _LONGEST_WAIT_SECONDS = 0.0001, 0.02
# Streams' rows wait for no disk, so their delay is the engine's. If they went sooner than it answers, a slow engine
# would get as many jobs as a quick one, and spend all its time on taking them.
_WAIT_PER_DELAY = 2
_Kind = tuple[ModelView, str, np.dtype[Any], type]  # What all rows of one `Rows` have in common
_Row = tuple[_Kind, int, int, int, bytes | memoryview, Any, int]  # The arguments of `_gather`


class _Gathered:
    __slots__ = ("data", "joins", "numbers", "sessions", "size", "tickets")

    def __init__(self) -> None:
        self.sessions: list[Any] = []
        self.numbers: list[int] = []  # Each row's operation, position, bytes and token
        self.data: list[bytes | memoryview] = []
        self.tickets: list[Any] = []
        self.joins: list[int] = []  # The rows that run as one with the row before
        self.size = 0


class Gatherer(Generic[T]):
    """Rows go at the end of the loop's turn or, under load, when those before them come back.

    A stream's row stays here until the one before it is answered. It could not run sooner, and then joins a full batch.
    Where several are waiting, they run as one (see `backlog`).
    `answer` gets each outcome with the tickets of its rows, in the outcome's order. `prepare` may change merged rows
    before they are submitted. Neither may raise.
    """

    def __init__(
        self,
        sessions: Sessions,
        answer: Callable[[Outcome, list[T]], None],
        prepare: Callable[[Rows, list[T]], None] | None = None,
    ) -> None:
        self._sessions, self._answer, self._prepare = sessions, answer, prepare
        self._gathered: dict[_Kind, _Gathered] = {}
        self._unanswered: dict[int, int] = {}  # By handle: the rows that are gathered or submitted
        self._held_back: dict[int, deque[_Row]] = {}
        self._joined: dict[int, list[_Row]] = {}  # By handle: rows that run as one, and singly should that fail
        self._timer: asyncio.Handle | None = None
        self._awaited: list[T] | None = None  # The tickets that went last, until some come back
        self._rows_away = 0  # Submitted, and not yet answered
        self._stream_delay = 0.0  # Of the streams' rows that came back last

    def add(
        self,
        model: ModelView,
        owner: str,
        session: int | str,
        operation: int,
        position: int,
        data: bytes | memoryview,
        dtype: np.dtype[Any],
        ticket: T,
        token: int = ANY_TOKEN,
    ) -> None:
        """Takes a row of `Rows`. `session` is a handle or an id, and `data` flat bytes that stay unchanged."""
        kind = (model, owner, dtype, type(session))
        if isinstance(session, str):
            self._gather(kind, session, operation, position, data, ticket, token)
        elif session in self._unanswered:
            row = (kind, session, operation, position, data, ticket, token)
            self._held_back.setdefault(session, deque()).append(row)
        else:
            self._unanswered[session] = 1
            self._gather(kind, session, operation, position, data, ticket, token)

    def flush(self, handles: Sequence[int] = ()) -> None:
        """Submits what is gathered, and all rows of these handles. Call it before a call that must follow them."""
        self._send()
        for handle in handles:
            self._joined.pop(handle, None)  # A second try would come after that call.
        while handles := [handle for handle in set(handles) if handle in self._held_back]:
            for handle in handles:
                self._let_through(handle, singly=True)
            self._send()

    async def make_way(self, handle: int) -> None:
        """As `flush`, but rows that run as one keep their second try. That is for a stream that goes on."""
        while handle in self._joined:
            await asyncio.sleep(_SHORTEST_WAIT_SECONDS)
        self.flush([handle])

    def _gather(
        self,
        kind: _Kind,
        session: int | str,
        operation: int,
        position: int,
        data: bytes | memoryview,
        ticket: T,
        token: int,
        joins_next: bool = False,
    ) -> None:
        size = len(data)
        if size >= _LONG_BYTES:
            self._send()
        gathered = self._gathered.get(kind) or self._make_place(kind)
        gathered.sessions.append(session)
        gathered.numbers += (operation, position, size, token)
        gathered.data.append(data)
        gathered.tickets.append(ticket)
        gathered.size += size
        if joins_next:
            return gathered.joins.append(len(gathered.data))
        most_rows = kind[0].max_rows if self._rows_away or kind[3] is int else min(kind[0].max_rows, _HEAD_START_ROWS)
        if size >= _LONG_BYTES or gathered.size >= _MOST_BYTES or len(gathered.data) >= most_rows:
            self._send()

    def _make_place(self, kind: _Kind) -> _Gathered:
        if self._timer is None:
            loop = asyncio.get_running_loop()
            idle = self._awaited is None
            wait = max(self._rows_away * _WAIT_SECONDS_PER_ROW, self._stream_delay * _WAIT_PER_DELAY)
            wait = min(max(wait, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)
            self._timer = loop.call_soon(self._send) if idle else loop.call_later(wait, self._send)
        gathered = self._gathered[kind] = _Gathered()
        return gathered

    def _let_through(self, handle: int, *, singly: bool = False) -> None:
        line = self._held_back[handle]
        count = 1 if singly or len(line) < 3 else _joinable(line)
        self._unanswered[handle] = self._unanswered.get(handle, 0) + count
        rows = [line.popleft() for _ in range(count)]
        if not line:
            del self._held_back[handle]
        if count > 1:
            self._joined[handle] = rows
        for row in rows[:-1]:
            self._gather(*row, joins_next=True)
        self._gather(*rows[-1])

    def _send(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        everything, self._gathered, self._timer = self._gathered, {}, None
        for kind, gathered in everything.items():
            if len(gathered.data) > 1 or gathered.size < _LONG_BYTES:
                self._awaited = gathered.tickets
            rows = self._rows(kind, gathered)
            if self._prepare is not None:
                self._prepare(rows, gathered.tickets)
            self._rows_away += len(gathered.tickets)
            deliver = partial(self._deliver, gathered.tickets, rows.handles, time.monotonic())
            if gathered.joins and rows.faults is None:
                firsts = np.delete(np.arange(len(gathered.tickets)), gathered.joins)
                rows, deliver = backlog.joined(rows, firsts), partial(self._separate, rows, firsts, deliver)
            else:
                for row in gathered.joins:
                    self._joined.pop(gathered.sessions[row], None)
            self._sessions.submit(rows, deliver)

    def _rows(self, kind: _Kind, gathered: _Gathered) -> Rows:
        model, owner, dtype, named_by = kind
        operations, positions, sizes, tokens = np.array(gathered.numbers, np.int64).reshape(-1, 4).T.copy()
        values = self._join(gathered).view(dtype)
        rows = Rows(model, owner, operations.astype(np.uint8), positions, sizes // dtype.itemsize, values)
        if named_by is str:
            rows.ids, rows.tokens = gathered.sessions, tokens
        else:
            rows.handles = np.array(gathered.sessions, np.int64)
        return rows

    def _join(self, gathered: _Gathered) -> NDArray[np.uint8]:
        if len(gathered.data) == 1:
            return np.frombuffer(gathered.data[0], np.uint8)
        values = self._sessions.buffer(gathered.size)
        target, start = values.data, 0
        for data in gathered.data:
            stop = start + len(data)
            target[start:stop] = data
            start = stop
        return values

    def _separate(self, rows: Rows, firsts: Integers, deliver: Callable[[Outcome], None], outcome: Outcome) -> None:
        """Rows that failed together go again, since those before the one at fault must still apply."""
        assert rows.handles is not None
        again = []
        for handle, status in zip(rows.handles[firsts[outcome.rows]].tolist(), outcome.status.tolist(), strict=True):
            if (parts := self._joined.pop(handle, None)) and status:
                self._held_back[handle].extendleft(reversed(parts))
                self._rows_away -= len(parts)
                self._unanswered[handle] -= len(parts)
                again.append(handle)
        for handle in again:
            self._let_through(handle, singly=True)
        outcome = backlog.separated(outcome, rows, firsts)
        deliver(outcome.part(~np.isin(rows.handles[outcome.rows], again)) if again else outcome)

    def _deliver(self, tickets: list[T], handles: Integers | None, sent_at: float, outcome: Outcome) -> None:
        self._rows_away -= len(outcome.rows)
        if handles is not None:
            self._stream_delay = time.monotonic() - sent_at
        unanswered, held_back = self._unanswered, self._held_back
        for handle in () if handles is None else handles[outcome.rows].tolist():
            if (left := unanswered.pop(handle) - 1) > 0:
                unanswered[handle] = left
            elif handle in held_back:
                self._let_through(handle)
        if tickets is self._awaited:
            self._awaited = None
            self._send()  # First, so that the engine works while these are answered
        whole = len(outcome.rows) == len(tickets)
        self._answer(outcome, tickets if whole else [tickets[row] for row in outcome.rows.tolist()])


def _joinable(line: deque[_Row]) -> int:
    model, _, dtype, _ = kind = line[0][0]
    alike = takewhile(lambda row: row[0] == kind and len(row[4]) < _LONG_BYTES, line)
    return backlog.joinable(((row[2], row[3], len(row[4]) // dtype.itemsize) for row in alike), model.model.input.size)
