"""Chunks of PCM and of real samples, in any mix, give the same steps and tails."""

import numpy as np
import pytest

from qlstm.sessions.chunks import Chunks, EvenChunks, Tails

SIZE, SLOTS = 16, 12


def taken_in_pieces(joined, rng):
    steps, (row, step) = np.empty(joined.shape, joined.dtype), rng.integers(joined.shape[:2])
    for rows in (slice(0, row), slice(row, joined.shape[0])):
        for piece in (slice(0, step), slice(step, joined.shape[1])):
            if (target := steps[rows, piece].copy()).size:
                joined.copy_to(target, rows, piece)
                steps[rows, piece] = target
    return steps


@pytest.mark.parametrize("real_share", [0, 0.3])
def test_every_sample_comes_out_once_and_in_order(real_share):
    rng, tails = np.random.default_rng(0), Tails(SIZE, "float32")
    pending = [np.empty(0, np.float32)] * SLOTS
    for turn in range(200):
        slots = rng.permutation(SLOTS)[: SLOTS if turn < 5 else rng.integers(1, SLOTS)]
        are_even = turn < 5 or rng.random() < 0.5
        lengths = np.resize(21 if turn < 5 else rng.integers(1, 3 * SIZE, 1 if are_even else SLOTS), len(slots))
        values = rng.integers(-32768, 32768, (len(slots), lengths.max()), np.int16)
        real = values / np.float32(32768)
        if rng.random() < real_share:
            values = real = real / np.float32(3)
        buffered = np.array([len(pending[slot]) for slot in slots])
        tails.reserve(slots)
        before = tails.before(values, slots, buffered)
        chunks = (
            EvenChunks(values, buffered, before, SIZE) if are_even else Chunks(values, lengths, buffered, before, SIZE)
        )
        joined = [np.append(pending[slot], row[:n]) for slot, row, n in zip(slots, real, lengths, strict=True)]
        counts, left = np.divmod(buffered + lengths, SIZE)
        for count in set(counts.tolist()) - {0}:
            members = np.flatnonzero(counts == count)
            steps = chunks.steps(members, count)
            if are_even:
                steps = taken_in_pieces(steps, rng)
            assert real_share or steps.dtype == np.int16
            expected = [joined[member][: count * SIZE].reshape(count, SIZE) for member in members]
            np.testing.assert_array_equal(tails.widened(steps), expected)
        if left.max():
            tails.write(slots, chunks.last_values(left.max()))
        for slot, row, count, kept in zip(slots, joined, counts, tails.read(slots, SIZE), strict=True):
            pending[slot] = row[count * SIZE :]
            np.testing.assert_array_equal(kept[SIZE - len(pending[slot]) :], pending[slot])
