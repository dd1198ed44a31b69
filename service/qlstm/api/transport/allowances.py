"""What connections may take of a server, over all its workers."""

from collections.abc import Collection
from enum import IntEnum, auto

import numpy as np
from numpy.typing import NDArray

from qlstm.api.transport.memory import Budget
from qlstm.api.transport.peers import Peers
from qlstm.api.transport.tallies import Tally
from qlstm.sessions.limits import Limits


class Counted(IntEnum):
    SOCKETS = 0
    STREAMS = auto()
    CONNECTIONS = auto()
    BODIES = auto()
    BODY_WAITS = auto()
    FRAMES = auto()
    FRAME_WAITS = auto()
    REPLIES = auto()
    REPLY_WAITS = auto()
    ADOPTED = auto()  # Sockets that a worker has ever taken from the engine process
    HEARTBEATS = auto()  # Rises while a worker's event loop runs


def board_shape(workers: int, owners: Collection[str]) -> tuple[int, int, int]:
    """A board holds the table of every tally."""
    return workers, len(Counted), len(owners) + 1


class Allowances:
    """One worker's hold on the limits. Without a `board`, it is the only worker."""

    def __init__(
        self, limits: Limits, owners: Collection[str], board: NDArray[np.int64] | None = None, worker: int = 0
    ) -> None:
        tables = np.zeros(board_shape(1, owners), np.int64) if board is None else board

        def tallies(*kinds: Counted) -> list[Tally]:
            return [Tally(owners, tables[:, kind], worker) for kind in kinds]

        self.worker, size = worker, limits.max_queue_bytes
        self.peers = Peers(
            limits.max_connections, owners, *tallies(Counted.CONNECTIONS, Counted.SOCKETS, Counted.STREAMS)
        )
        # Of requests being read or served, and their replies
        self.bodies = Budget(size, owners, *tallies(Counted.BODIES, Counted.BODY_WAITS))
        self.frames = Budget(size // 2, owners, *tallies(Counted.FRAMES, Counted.FRAME_WAITS))
        self.replies = Budget(size // 2, owners, *tallies(Counted.REPLIES, Counted.REPLY_WAITS))
