"""Cuts what sessions have buffered, followed by their chunks, into whole steps and new tails."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.copying import gather, in_parts
from qlstm.sessions.fingerprint import fingerprint_chunks
from qlstm.sessions.inputs import convert, copy_input, windows
from qlstm.sessions.interface import Integers


class Chunks:
    """`values[B,N]`, of which each row has its `lengths`, behind the `buffered` values at the end of `tails`.

    Steps have `size` values, and the type of `tails`.
    """

    def __init__(
        self, values: NDArray[Any], lengths: Integers, buffered: Integers, tails: NDArray[Any], size: int
    ) -> None:
        self._size, self._buffered, self._lengths = size, buffered, lengths
        self._joined = joined = np.empty((len(values), size + values.shape[1]), tails.dtype)
        first = size - tails.shape[1]

        def join(part: slice) -> None:
            joined[part, :first] = 0
            joined[part, first:size] = tails[part]
            convert(joined[part, size:], values[part])

        in_parts(join, joined)
        self._starts = np.arange(size, joined.size, joined.shape[1])  # Of the chunks, were it flat

    def steps(self, members: Integers | slice, count: int) -> NDArray[Any]:
        """The first `count` steps of these rows, as `[members, count, I]`."""
        starts, width = (self._starts - self._buffered)[members], count * self._size
        if len(starts) == len(self._joined) and not np.count_nonzero(self._buffered != self._buffered[0]):
            steps = self._joined[:, starts[0] : starts[0] + width]
        else:
            steps = gather(windows(self._joined.reshape(-1), width), starts)
        return steps.reshape(len(starts), count, self._size)

    def last_values(self, count: int) -> NDArray[Any]:
        if not np.count_nonzero(self._lengths != self._joined.shape[1] - self._size):
            return self._joined[:, -count:]
        return windows(self._joined.reshape(-1), count)[self._starts + self._lengths - count]


class LongChunks:
    """The same for chunks of one length, joined piece by piece. At once, that would hold up other sessions."""

    def __init__(self, values: NDArray[Any], buffered: Integers, tails: NDArray[Any], size: int) -> None:
        self.values, self.buffered = values, buffered
        self.tails = np.pad(tails, ((0, 0), (size - tails.shape[1], 0)))

    def steps(self, members: Integers, count: int) -> "LongSteps":
        return LongSteps(self, members, count)

    def last_values(self, count: int) -> NDArray[Any]:
        last = np.empty((len(self.values), count), self.tails.dtype)
        copy_input(last, self.values[:, -count:])
        return last


class LongSteps:
    """Stands for an array `[members, count, I]`, from which a run takes its pieces."""

    def __init__(self, chunks: LongChunks, members: Integers, count: int) -> None:
        self._chunks, self._members, self._size = chunks, members, chunks.tails.shape[1]
        self.shape, self.dtype = (len(members), count, self._size), chunks.tails.dtype

    def __getitem__(self, piece: tuple[slice, slice]) -> NDArray[Any]:
        chunks, size, rows, steps = self._chunks, self._size, self._members[piece[0]], piece[1]
        first, tails = steps.start * size, chunks.tails[rows]
        if first:
            copy_input(tails, chunks.values[rows, first - size : first])
        values = chunks.values[rows, first : steps.stop * size]
        joined = Chunks(values, np.full(len(rows), values.shape[1]), chunks.buffered[rows], tails, size)
        return joined.steps(slice(None), steps.stop - steps.start)

    def fingerprint(self, sessions: slice, steps: slice) -> NDArray[np.uint64]:
        """Of the values as they were sent. Those of all pieces add up to the chunks' own."""
        end = None if steps.stop == self.shape[1] else steps.stop * self._size
        values = self._chunks.values[self._members[sessions], steps.start * self._size : end]
        return fingerprint_chunks(values, self._size, steps.start)
