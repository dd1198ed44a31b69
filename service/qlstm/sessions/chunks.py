"""A session's tail is the input that waits for the rest of its step. Tails and chunks are cut into whole steps here."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import PoolFull
from qlstm.sessions.inputs import copy_input, windows
from qlstm.sessions.messages import Integers


class Tails:
    """The buffered values of each slot's session, at the end of that slot's row of an array.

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
        """Makes room for these slots. Raises PoolFull."""
        count = 1 << int(slots.max(initial=0)).bit_length()
        self._values, self._pcm = with_rows(self._values, count), with_rows(self._pcm, count)
        self._is_pcm = with_rows(self._is_pcm, count)

    def read(self, slots: Integers, count: int) -> NDArray[Any]:
        """The last `count` values of each slot, in the model's input type."""
        first, is_pcm = self.size - count, self._is_pcm[slots]
        if not np.count_nonzero(is_pcm):
            return self._values[slots, first:]
        values = self.widened(self._pcm[slots, first:])
        values[~is_pcm] = self._values[slots[~is_pcm], first:]
        return values

    def widened(self, values: NDArray[Any]) -> NDArray[Any]:
        """Converts PCM to the model's input type."""
        if values.dtype == self.dtype:
            return values
        wide = np.empty(values.shape, self.dtype)
        copy_input(wide, values)
        return wide

    def before(self, chunks: NDArray[Any], slots: Integers, buffered: Integers) -> NDArray[Any]:
        """The tails that precede `chunks`, as wide as the longest. They stay PCM if they and the chunks all are."""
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


class Chunks:
    """Joins each session's tail to its chunk, and cuts the result into steps of `size` values in the type of `tails`.

    The chunk of session `b` is `values[b, :lengths[b]]`, and its tail is the last `buffered[b]` values of `tails[b]`.
    """

    def __init__(
        self, values: NDArray[Any], lengths: Integers, buffered: Integers, tails: NDArray[Any], size: int
    ) -> None:
        self._size, self._buffered, self._lengths = size, buffered, lengths
        self._joined = joined = np.empty((len(values), size + values.shape[1]), tails.dtype)
        joined[:, size - tails.shape[1] : size] = tails
        if np.count_nonzero(buffered + lengths < size):  # `last_values` must not read uninitialised memory.
            joined[:, : size - tails.shape[1]] = 0
        copy_input(joined[:, size:], values)
        self._starts = np.arange(size, joined.size, joined.shape[1])  # Where each chunk starts in the flattened array

    def steps(self, members: Integers | slice, count: int) -> NDArray[Any]:
        """The first `count` steps of these rows, as `[members, count, I]`."""
        starts, width = (self._starts - self._buffered)[members], count * self._size
        return windows(self._joined.reshape(-1), width)[starts].reshape(len(starts), count, self._size)

    def last_values(self, count: int) -> NDArray[Any]:
        if not np.count_nonzero(self._lengths != self._joined.shape[1] - self._size):
            return self._joined[:, -count:]
        return windows(self._joined.reshape(-1), count)[self._starts + self._lengths - count]


class EvenChunks:
    """Like `Chunks`, for chunks of one length. It joins them piece by piece, as batches take them.

    That saves a copy, and a long chunk holds up no other session.
    """

    def __init__(self, values: NDArray[Any], buffered: Integers, tails: NDArray[Any], size: int) -> None:
        self.values, self.buffered = values, buffered
        self.tails, self.size = tails, size

    def steps(self, members: Integers, count: int) -> "JoinedSteps":
        return JoinedSteps(self, members, count)

    def last_values(self, count: int) -> NDArray[Any]:
        last, own = np.zeros((len(self.values), count), self.tails.dtype), min(count, self.values.shape[1])
        copy_input(last[:, count - own :], self.values[:, -own:])
        if older := min(count - own, self.tails.shape[1]):
            last[:, count - own - older : count - own] = self.tails[:, -older:]
        return last


class JoinedSteps:
    """Stands for an array `[members, count, I]`, from which a run takes its pieces."""

    def __init__(self, chunks: EvenChunks, members: Integers, count: int) -> None:
        self._chunks, self._members, self._size = chunks, members, chunks.size
        self.shape, self.dtype = (len(members), count, self._size), chunks.tails.dtype

    def copy_to(self, target: NDArray[Any], sessions: slice, steps: slice) -> None:
        """`target[:] = self[sessions, steps]`"""
        chunks, size, members = self._chunks, self._size, self._members[sessions]
        rows = sessions if len(self._members) == len(chunks.values) else members
        buffered, first, stop = chunks.buffered[rows], steps.start * size, steps.stop * size
        before = chunks.values[rows, first - size : first] if first else chunks.tails[rows]
        if np.count_nonzero(buffered != (older := buffered.item(0))):
            values, tails = chunks.values[rows, first:stop], np.empty(before.shape, self.dtype)
            copy_input(tails, before)
            joined = Chunks(values, np.full(len(members), values.shape[1]), buffered, tails, size)
            return copy_input(target, joined.steps(slice(None), steps.stop - steps.start))
        flat = target.reshape(len(members), -1)
        copy_input(flat[:, :older], before[:, before.shape[1] - older :])
        copy_input(flat[:, older:], chunks.values[rows, first : stop - older])
