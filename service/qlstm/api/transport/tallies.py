"""Counts that all workers of a server keep together, in memory that they share.

A worker writes only its own row, so nothing needs a lock, and clearing a row gives back all that a dead worker held.
"""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.shares import Shares


class Tally:
    """A count for each worker (a row) and owner (a column). The last column is for whoever is not among the owners."""

    def __init__(self, owners: Collection[str], table: NDArray[np.int64] | None = None, worker: int = 0) -> None:
        self.table = np.zeros((1, len(owners) + 1), np.int64) if table is None else table
        self._mine = self.table[worker]
        self._columns = {owner: column for column, owner in enumerate(sorted(owners))}

    @property
    def workers(self) -> int:
        return len(self.table)

    def column(self, owner: str) -> int:
        return self._columns.get(owner, -1)

    def add(self, owner: str, amount: int) -> None:
        self._mine[self.column(owner)] += amount

    def by_owner(self) -> NDArray[np.int64]:
        totals: NDArray[np.int64] = self.table.sum(axis=0)
        return totals


class TalliedShares(Shares):
    """Shares of a limit, of which several workers take."""

    def __init__(self, limit: int, owners: Collection[str], tally: Tally | None = None) -> None:
        super().__init__(limit, owners)
        self.tally = tally or Tally(owners)

    def add(self, owner: str, amount: int) -> None:
        self.tally.add(owner, amount)
        self.used += amount  # The other workers' part is as `room` last saw it.

    def room(self, owner: str, counted: int = 0) -> int:
        """`counted` has been added ahead and is left out. So two workers cannot both take the last of the room."""
        totals, column = self.tally.by_owner(), self.tally.column(owner)
        totals[column] -= counted
        self.used, self._used = int(totals.sum()), {owner: int(totals[column])}
        if self._reserve:
            self._unused_reserves = int(np.maximum(self._reserve - totals[:-1], 0).sum())
        room = super().room(owner)
        self.used += counted
        return room
