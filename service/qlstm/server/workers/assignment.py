"""What a worker is told when it starts."""

import math
import mmap
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qlstm.api.transport.allowances import board_shape
from qlstm.server.process import memory_file
from qlstm.server.settings import Settings


class Assignment(NamedTuple):
    settings: Settings
    worker: int  # Its row of the board
    shares_store: bool
    # File descriptors
    board: int
    channel: int
    handover: int
    arenas: tuple[int, int]  # Its own, and the engine's


def create_board(workers: int, owners: Collection[str]) -> int:
    return memory_file(8 * math.prod(board_shape(workers, owners)))


def open_board(descriptor: int, owners: Collection[str]) -> NDArray[np.int64]:
    return np.frombuffer(mmap.mmap(descriptor, 0), np.int64).reshape(board_shape(-1, owners))
