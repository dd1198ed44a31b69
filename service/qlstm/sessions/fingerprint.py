"""64-bit fingerprints that tell a repeated input from a different one, for many sessions at once.

They guard a client against its own mistakes and are no cryptographic hash. Every process computes the same values.
"""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.inputs import cut_rows
from qlstm.sessions.messages import UNNUMBERED, Integers, Rows

_MOST_BYTES_AT_ONCE = 8 << 20  # Of what an event loop fingerprints


@lru_cache(256)
def _multipliers(count: int) -> NDArray[np.uint64]:
    return np.frombuffer(hashlib.shake_128(b"qlstm fingerprint").digest(8 * count), "<u8")


def fingerprint_steps(inputs: NDArray[Any], first_step: int = 0) -> NDArray[np.uint64]:
    """One value per session of `inputs[B,T,I]`. The values of consecutive pieces add up to that of the whole."""
    words = np.ascontiguousarray(inputs).view(np.uint8)
    if words.shape[2] % 4 == 0:
        words = words.view(np.uint32)
    mixed: NDArray[np.uint64] = np.einsum("bti,i->bt", words, _multipliers(words.shape[2]), dtype=np.uint64)
    # Mixing each step with its position, non-linearly, makes the order of steps count.
    mixed += np.arange(first_step + 1, first_step + 1 + words.shape[1], dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed ^= mixed >> np.uint64(32)
    mixed *= np.uint64(0xD6E8FEB86659FD93)
    mixed ^= mixed >> np.uint64(32)
    total: NDArray[np.uint64] = mixed.sum(axis=1)
    return total


def fingerprint_chunks(chunks: NDArray[Any], step_size: int, first_step: int = 0) -> NDArray[np.uint64]:
    """One value per session of `chunks[B,N]`."""
    steps, rest = divmod(chunks.shape[1], step_size)
    total = np.zeros(len(chunks), np.uint64)
    if steps:
        total += fingerprint_steps(chunks[:, : steps * step_size].reshape(len(chunks), steps, step_size), first_step)
    if rest:
        total += fingerprint_steps(chunks[:, None, -rest:], first_step + steps)
    return total


def fingerprint_rows(values: NDArray[Any], starts: Integers, lengths: Integers, step_size: int) -> NDArray[np.uint64]:
    """`fingerprint_chunks` for rows of any lengths among flat values."""
    if not np.count_nonzero(lengths != lengths[:1]):
        return fingerprint_chunks(cut_rows(values, starts, lengths), step_size)
    # Zeros at its end leave a step's value as it is, provided that it is read in words, or bytes, as before.
    steps, rest = np.divmod(lengths, step_size)
    kinds = 4 * steps + 2 * (rest > 0) + (rest * values.itemsize % 4 > 0)
    total = np.zeros(len(lengths), np.uint64)
    for kind in set(kinds.tolist()):
        members = np.flatnonzero(kinds == kind)
        total[members] = fingerprint_chunks(cut_rows(values, starts[members], lengths[members]), step_size)
    return total


def add_fingerprints(rows: Rows) -> None:
    """Spares the engine this work, unless no row can be repeated or it would hold up the event loop."""
    if rows.values.nbytes <= _MOST_BYTES_AT_ONCE and np.count_nonzero(rows.positions != UNNUMBERED):
        starts = rows.lengths.cumsum() - rows.lengths
        rows.fingerprints = fingerprint_rows(rows.values, starts, rows.lengths, rows.model.model.input.size)


def fingerprint_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
