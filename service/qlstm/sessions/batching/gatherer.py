"""Merges the one-session requests of all of a worker's connections into `Rows`."""

import asyncio
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.interface import ANY_TOKEN, Integers, ModelView, Outcome, Rows, Sessions

T = TypeVar("T")

_LONG_BYTES = 64 << 10  # A row of this size goes alone, and is not copied here.
_MOST_BYTES = 4 << 20
_HEAD_START_ROWS = 64  # So many requests go ahead if none are away, so that the store works while the rest is read.
_SHORTEST_WAIT_SECONDS = 0.002  # For the rows before to come back, which may be waiting for a disk

# The more rows the engine has yet to answer, the less use it has for a few more, and each job costs it much.
_WAIT_SECONDS_PER_ROW, _LONGEST_WAIT_SECONDS = 0.0001, 0.02
_Kind = tuple[ModelView, str, np.dtype[Any], type]  # What all rows of one `Rows` have in common
_Row = tuple[_Kind, int, int, int, bytes | memoryview, Any, int]  # The arguments of `_gather`


class _Gathered:
    __slots__ = ("data", "numbers", "sessions", "size", "tickets")

    def __init__(self) -> None:
        self.sessions: list[Any] = []
        self.numbers: list[int] = []  # Each row's operation, position, bytes and token
        self.data: list[bytes | memoryview] = []
        self.tickets: list[Any] = []
        self.size = 0


class Gatherer(Generic[T]):
    """Rows go at the end of the loop's turn or, under load, when those before them come back.

    A stream's row stays here until the one before it is answered. It could not run sooner, and then joins a full batch.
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
        self._timer: asyncio.Handle | None = None
        self._awaited: list[T] | None = None  # The tickets that went last, until some come back
        self._rows_away = 0  # Submitted, and not yet answered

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

    def flush(self) -> None:
        """Submits all rows now. Call it before any other call that must follow them."""
        self._send()
        while self._held_back:
            for handle in list(self._held_back):
                self._let_through(handle)
            self._send()

    def _gather(
        self,
        kind: _Kind,
        session: int | str,
        operation: int,
        position: int,
        data: bytes | memoryview,
        ticket: T,
        token: int,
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
        most_rows = kind[0].max_rows if self._rows_away or kind[3] is int else min(kind[0].max_rows, _HEAD_START_ROWS)
        if size >= _LONG_BYTES or gathered.size >= _MOST_BYTES or len(gathered.data) >= most_rows:
            self._send()

    def _make_place(self, kind: _Kind) -> _Gathered:
        if self._timer is None:
            loop = asyncio.get_running_loop()
            idle = self._awaited is None
            wait = min(max(self._rows_away * _WAIT_SECONDS_PER_ROW, _SHORTEST_WAIT_SECONDS), _LONGEST_WAIT_SECONDS)
            self._timer = loop.call_soon(self._send) if idle else loop.call_later(wait, self._send)
        gathered = self._gathered[kind] = _Gathered()
        return gathered

    def _let_through(self, handle: int) -> None:
        line = self._held_back[handle]
        self._unanswered[handle] = self._unanswered.get(handle, 0) + 1
        self._gather(*line.popleft())
        if not line:
            del self._held_back[handle]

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
            self._sessions.submit(rows, partial(self._deliver, gathered.tickets, rows.handles))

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

    def _deliver(self, tickets: list[T], handles: Integers | None, outcome: Outcome) -> None:
        self._rows_away -= len(outcome.rows)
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
