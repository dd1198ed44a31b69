"""Keeps the requests of each session in arrival order, one at a time."""

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.table import Slots

T = TypeVar("T")


class Turns(Generic[T]):
    """A ticket counter per slot. A job draws a ticket for each of its sessions and starts when all are called."""

    def __init__(self, slots: int) -> None:
        self._issued = np.zeros(slots, np.int64)
        self._called = np.zeros(slots, np.int64)
        # A waiting job watches just one of its tickets, so waking costs a lookup per job and not per session.
        self._watchers = np.zeros(slots, np.int32)
        self._last_row = np.zeros(slots, np.int64)
        self._waiting: dict[tuple[int, int], tuple[T, Slots, NDArray[np.int64]]] = {}

    def join(self, job: T, slots: Slots) -> bool:
        """Queues a job on distinct slots. True if it may start now; if not, `leave` returns it when it may."""
        tickets = self._issued[slots]
        self._issued[slots] = tickets + 1
        return self._may_start(job, slots, tickets)

    def join_rows(self, slots: Slots, row_job: Callable[[int], T]) -> NDArray[np.bool_] | None:
        """Queues each row by itself, and a slot's rows in their order. Returns which must wait, or None if none must.

        When a waiting row may start, `leave` returns `row_job(its index)`.
        """
        tickets = self._issued[slots]
        if len(self.repeated(slots)):
            for row, slot in enumerate(slots.tolist()):
                tickets[row] = self._issued[slot]
                self._issued[slot] += 1
        else:
            self._issued[slots] = tickets + 1
        waits: NDArray[np.bool_] = self._called[slots] != tickets
        if not np.count_nonzero(waits):
            return None
        for row in np.flatnonzero(waits).tolist():
            self._may_start(row_job(row), slots[row : row + 1], tickets[row : row + 1])
        return waits

    def repeated(self, slots: Slots) -> Slots:
        """The slots that occur more than once. Each row writes its index to its slot, and a duplicate overwrites it."""
        if not np.count_nonzero(slots[1:] <= slots[:-1]):
            return slots[:0]
        numbers = np.arange(len(slots))
        self._last_row[slots] = numbers
        twice: Slots = slots[self._last_row[slots] != numbers]
        return twice

    def leave(self, slots: Slots) -> list[T]:
        """Ends the current turn on these slots, and returns the jobs that may start now."""
        self._called[slots] += 1
        ready = []
        for slot in slots[self._watchers[slots] > 0].tolist() if self._waiting else ():
            if waiting := self._waiting.pop((slot, self._called.item(slot)), None):
                self._watchers[slot] -= 1
                if self._may_start(*waiting):
                    ready.append(waiting[0])
        return ready

    def idle(self, slots: Slots) -> Slots:
        """Those of `slots` that no job holds or waits for."""
        return slots[~self.are_busy(slots)]

    def are_busy(self, slots: Slots) -> NDArray[np.bool_]:
        busy: NDArray[np.bool_] = self._issued[slots] != self._called[slots]
        return busy

    def _may_start(self, job: T, slots: Slots, tickets: NDArray[np.int64]) -> bool:
        blocked = self._called[slots] != tickets
        if not np.count_nonzero(blocked):
            return True
        slot = slots.item(first := blocked.argmax())
        self._watchers[slot] += 1
        self._waiting[slot, tickets.item(first)] = (job, slots, tickets)
        return False
