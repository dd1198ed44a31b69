"""Joins the one-session requests of all of a worker's connections into `Rows`. A job costs far more than a row."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Hashable
from functools import partial
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from qlstm.api.engine_client import EngineClient
from qlstm.sessions.inputs import add_fingerprints
from qlstm.sessions.messages import Columns, ModelView, Outcome, Rows

T = TypeVar("T")
L = TypeVar("L", bound="Lane[Any]")

TICK_SECONDS = 0.02  # The longest that rows wait here for those before them to come back
_MOST_BYTES = 1 << 20
_GIVEN_COLUMNS = 5


class Lane(ABC, Generic[T]):
    """Collects rows that have one model, one owner and one type of values, each with a ticket of the caller's.

    They go at the end of the event loop's turn or, if earlier rows are away, when those come back or a tick has passed.
    """

    first_rows = 1 << 30  # So many go at once if none are away.

    def __init__(self, engine: EngineClient, model: ModelView, owner: str, dtype: np.dtype[Any]) -> None:
        self.engine, self.model, self.owner, self.dtype = engine, model, owner, dtype
        self._tickets: list[T] = []
        self._numbers: list[int] = []
        self._data: list[bytes | memoryview] = []
        self._size = self._away = self._most_rows = 0
        self._timer: asyncio.Handle | None = None

    @abstractmethod
    def prepare(self, rows: Rows, tickets: list[T]) -> Rows:
        """Completes the rows before they are sent. It must not raise."""

    @abstractmethod
    def answer(self, outcome: Outcome, tickets: list[T]) -> None:
        """The tickets are those of the outcome's rows, in its order."""

    def send_replies(self, tickets: list[T]) -> None:
        """The slow part of `answer`, if it has one."""

    def add(self, ticket: T, numbers: tuple[int, int, int, int, int], data: bytes | memoryview) -> None:
        """`numbers` are the row's first five `Columns`. `data` are its values, which must stay unchanged."""
        if self._timer is None:
            loop, most_rows = asyncio.get_running_loop(), self.model.max_rows
            self._timer = loop.call_later(TICK_SECONDS, self.flush) if self._away else loop.call_soon(self.flush)
            self._most_rows = most_rows if self._away else min(most_rows, self.first_rows)
        self._tickets.append(ticket)
        self._numbers += numbers
        self._data.append(data)
        self._size += len(data)
        if self._size >= _MOST_BYTES or len(self._tickets) >= self._most_rows:
            self.flush()

    def flush(self) -> None:
        if self._timer is None:
            return
        self._timer.cancel()
        tickets, numbers, data = self._tickets, self._numbers, self._data
        self._tickets, self._numbers, self._data, self._size, self._timer = [], [], [], 0, None
        table = np.zeros((len(Columns._fields), len(tickets)), np.int64)
        table[:_GIVEN_COLUMNS] = np.array(numbers, np.int64).reshape(-1, _GIVEN_COLUMNS).T
        values = np.frombuffer(b"".join(data), self.dtype)
        rows = self.prepare(Rows(self.model.id, self.owner, table, values), tickets)
        add_fingerprints(rows, self.model.model.input.size)
        self._away += len(tickets)
        self.engine.submit(rows, partial(self._deliver, tickets))

    def _deliver(self, tickets: list[T], outcome: Outcome) -> None:
        if len(outcome.output) < len(tickets):
            tickets = [tickets[row] for row in outcome.table[0].tolist()]
        self._away -= len(tickets)
        self.answer(outcome, tickets)
        if not self._away:
            self.flush()
        self.send_replies(tickets)  # Last, so that the engine works meanwhile


class Outbox:
    """A worker's lanes. Each lasts while it has rows or somebody keeps it."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self._lanes: WeakValueDictionary[Hashable, Any] = WeakValueDictionary()

    def lane(self, kind: type[L], model: ModelView, owner: str, dtype: np.dtype[Any], *others: Hashable) -> L:
        """`others` are the further arguments of that kind of lane."""
        key = (kind, model.id, owner, dtype, others)
        lane: L | None = self._lanes.get(key)
        if lane is None:
            lane = self._lanes[key] = kind(self._engine, model, owner, dtype, *others)
        return lane

    def flush(self, kind: type[Lane[Any]]) -> None:
        """Call it before a call to the engine that must follow these rows."""
        for lane in list(self._lanes.values()):
            if isinstance(lane, kind):
                lane.flush()
