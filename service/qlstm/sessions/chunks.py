"""Cuts what sessions have buffered, followed by their chunks, into whole steps and new tails."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.fingerprint import fingerprint_chunks
from qlstm.sessions.inputs import copy_input, windows
from qlstm.sessions.messages import Integers


class Chunks:
    """`values[B,N]`, of which each row has its `lengths`, behind the `buffered` values at the end of `tails`.

    Steps have `size` values, and the type of `tails`.
    """

    def __init__(
        self, values: NDArray[Any], lengths: Integers, buffered: Integers, tails: NDArray[Any], size: int
    ) -> None:
        self._size, self._buffered, self._lengths = size, buffered, lengths
        self._joined = joined = np.empty((len(values), size + values.shape[1]), tails.dtype)
        joined[:, size - tails.shape[1] : size] = tails
        if np.count_nonzero(buffered + lengths < size):  # Or `last_values` would give what nothing has written.
            joined[:, : size - tails.shape[1]] = 0
        copy_input(joined[:, size:], values)
        self._starts = np.arange(size, joined.size, joined.shape[1])  # Of the chunks, were it flat

    def steps(self, members: Integers | slice, count: int) -> NDArray[Any]:
        """The first `count` steps of these rows, as `[members, count, I]`."""
        starts, width = (self._starts - self._buffered)[members], count * self._size
        return windows(self._joined.reshape(-1), width)[starts].reshape(len(starts), count, self._size)

    def last_values(self, count: int) -> NDArray[Any]:
        if not np.count_nonzero(self._lengths != self._joined.shape[1] - self._size):
            return self._joined[:, -count:]
        return windows(self._joined.reshape(-1), count)[self._starts + self._lengths - count]


class EvenChunks:
    """The same for chunks of one length. They are joined only as a batch takes them, and piece by piece.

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

    def fingerprint(self, sessions: slice, steps: slice) -> NDArray[np.uint64]:
        """Of the values as they were sent. Those of all pieces add up to the chunks' own."""
        end = None if steps.stop == self.shape[1] else steps.stop * self._size
        values = self._chunks.values[self._members[sessions], steps.start * self._size : end]
        return fingerprint_chunks(values, self._size, steps.start)
