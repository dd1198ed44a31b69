"""Chunks of PCM and of real samples, in any mix, give the same steps and tails, however many threads copy them."""

import numpy as np
import pytest

from qlstm.sessions import copying
from qlstm.sessions.chunks import Chunks
from qlstm.sessions.tails import Tails

SIZE, SLOTS = 16, 12


@pytest.fixture(params=[1, 4])
def threads(request, monkeypatch):
    monkeypatch.setattr(copying, "THREADS", request.param)
    monkeypatch.setattr(copying, "PART_BYTES", 8)


@pytest.mark.parametrize("real_share", [0, 0.3])
def test_every_sample_comes_out_once_and_in_order(threads, real_share):
    rng, tails = np.random.default_rng(0), Tails(SIZE, "float32")
    pending = [np.empty(0, np.float32)] * SLOTS
    for turn in range(200):
        slots = rng.permutation(SLOTS)[: SLOTS if turn < 5 else rng.integers(1, SLOTS)]
        lengths = np.full(len(slots), 21) if turn < 5 else rng.integers(1, 3 * SIZE, len(slots))
        values = rng.integers(-32768, 32768, (len(slots), lengths.max()), np.int16)
        real = values / np.float32(32768)
        if rng.random() < real_share:
            values = real = real / np.float32(3)
        buffered = np.array([len(pending[slot]) for slot in slots])
        tails.reserve(slots)
        chunks = Chunks(values, lengths, buffered, tails.before(values, slots, buffered), SIZE)
        joined = [np.append(pending[slot], row[:n]) for slot, row, n in zip(slots, real, lengths, strict=True)]
        counts, left = np.divmod(buffered + lengths, SIZE)
        for count in set(counts.tolist()) - {0}:
            members = np.flatnonzero(counts == count)
            steps = chunks.steps(members, count)
            assert real_share or steps.dtype == np.int16
            expected = [joined[member][: count * SIZE].reshape(count, SIZE) for member in members]
            np.testing.assert_array_equal(tails.widened(steps), expected)
        if left.max():
            tails.write(slots, chunks.last_values(left.max()))
        for slot, row, count, kept in zip(slots, joined, counts, tails.read(slots, SIZE), strict=True):
            pending[slot] = row[count * SIZE :]
            np.testing.assert_array_equal(kept[SIZE - len(pending[slot]) :], pending[slot])


def test_an_error_in_the_last_part_of_a_copy_reaches_the_caller(threads):
    def copy(part):
        if part.stop in (None, 100):
            raise MemoryError

    with pytest.raises(MemoryError):
        copying.in_parts(copy, np.zeros(100))
