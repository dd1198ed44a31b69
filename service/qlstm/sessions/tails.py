"""The input values that sessions have buffered until their next step is whole."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import PoolFull
from qlstm.sessions.inputs import copy_input
from qlstm.sessions.messages import Integers


class Tails:
    """A row for each slot, which ends in the session's buffered values.

    PCM stays 16 bits wide, in an array of its own, until it is stored or joins real samples.
    """

    def __init__(self, size: int, dtype: str) -> None:
        self.size, self.dtype = size, np.dtype(dtype)
        self._values, self._pcm = np.zeros((1, size), dtype), np.zeros((1, size), np.int16)
        self._is_pcm = np.zeros(1, bool)

    @property
    def nbytes(self) -> int:
        return self._values.nbytes + self._pcm.nbytes + self._is_pcm.nbytes

    def reserve(self, slots: Integers) -> None:
        """Grows to have these slots. Raises PoolFull."""
        count = 1 << int(slots.max(initial=0)).bit_length()
        self._values, self._pcm = with_rows(self._values, count), with_rows(self._pcm, count)
        self._is_pcm = with_rows(self._is_pcm, count)

    def read(self, slots: Integers, count: int) -> NDArray[Any]:
        """The last `count` values of each, in the model's input type."""
        first, is_pcm = self.size - count, self._is_pcm[slots]
        if not np.count_nonzero(is_pcm):
            return self._values[slots, first:]
        values = self.widened(self._pcm[slots, first:])
        values[~is_pcm] = self._values[slots[~is_pcm], first:]
        return values

    def widened(self, values: NDArray[Any]) -> NDArray[Any]:
        """In the model's input type."""
        if values.dtype == self.dtype:
            return values
        wide = np.empty(values.shape, self.dtype)
        copy_input(wide, values)
        return wide

    def before(self, chunks: NDArray[Any], slots: Integers, buffered: Integers) -> NDArray[Any]:
        """As `read`, for the most that any has buffered, but as PCM if that is all there is here and in `chunks`."""
        count = int(buffered.max())
        if chunks.dtype != self.dtype and not np.count_nonzero(buffered[~self._is_pcm[slots]]):
            return self._pcm[slots, self.size - count :]
        return self.read(slots, count)

    def write(self, slots: Integers, values: NDArray[Any]) -> None:
        self.reserve(slots)
        self._is_pcm[slots] = is_pcm = values.dtype != self.dtype
        (self._pcm if is_pcm else self._values)[slots, self.size - values.shape[1] :] = values


def with_rows(values: NDArray[Any], count: int) -> NDArray[Any]:
    if count <= len(values):
        return values
    try:
        grown = np.zeros((count, *values.shape[1:]), values.dtype)
    except MemoryError:
        raise PoolFull("the host has no memory for more sessions of this model") from None
    grown[: len(values)] = values
    return grown
