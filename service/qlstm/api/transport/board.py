"""Counts that all workers of a server keep together, in memory that they share.

A worker writes only its own row, so nothing needs a lock, and clearing a row gives back all that a dead worker held.
"""

import mmap
from collections.abc import Collection
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.limits import Shares


class Counted(IntEnum):
    SOCKETS = 0
    STREAMS = auto()
    CONNECTIONS = auto()  # Sockets that have sent an authorized request
    BODIES = auto()
    BODY_WAITS = auto()
    FRAMES = auto()
    FRAME_WAITS = auto()
    REPLIES = auto()
    REPLY_WAITS = auto()
    RECEIVED = auto()  # Sockets that a worker has ever taken from the engine process
    HEARTBEATS = auto()  # Rises while a worker's event loop runs


class Board:
    """One worker's view of `counts[worker, Counted, owner]`. The last column is for anonymous clients."""

    def __init__(self, owners: Collection[str], file: int | None = None, worker: int = 0) -> None:
        """Without a `file` to share, there is only one worker."""
        self.owners, self.worker, shape = owners, worker, (len(Counted), len(owners) + 1)
        memory = np.zeros(shape, np.int64) if file is None else np.frombuffer(mmap.mmap(file, 0), np.int64)
        self.counts: NDArray[np.int64] = memory.reshape(-1, *shape)


class Tally(Shares):
    """One kind of count on the board. With a `limit`, the owners share that limit over all workers."""

    def __init__(self, board: Board, kind: Counted, limit: int = 0) -> None:
        super().__init__(limit, board.owners)
        self.table, self._mine = board.counts[:, kind], board.counts[board.worker, kind]
        self._columns = {owner: column for column, owner in enumerate(sorted(board.owners))}

    def column(self, owner: str) -> int:
        return self._columns.get(owner, -1)

    def by_owner(self) -> NDArray[np.int64]:
        totals: NDArray[np.int64] = self.table.sum(axis=0)
        return totals

    def add(self, owner: str, amount: int) -> None:
        self._mine[self.column(owner)] += amount
        self.used += amount  # The other workers' counts are as old as the last call of `room`.

    def room(self, owner: str, counted: int = 0) -> int:
        """Returns the room that is left, ignoring `counted`. Callers add that first, so two workers cannot race."""
        totals, column = self.by_owner(), self.column(owner)
        totals[column] -= counted
        self.used, self._used = int(totals.sum()), {owner: int(totals[column])}
        if self._reserve:
            self._unused_reserves = int(np.maximum(self._reserve - totals[:-1], 0).sum())
        room = super().room(owner)
        self.used += counted
        return room
