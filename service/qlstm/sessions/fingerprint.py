"""64-bit fingerprints that tell a repeated input from a different one, for many sessions at once.

They guard a client against its own mistakes and are no cryptographic hash. Every process computes the same values.
"""

import hashlib
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray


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


def fingerprint_chunks(chunks: NDArray[Any], step_size: int) -> NDArray[np.uint64]:
    """One value per session of `chunks[B,N]`."""
    steps, rest = divmod(chunks.shape[1], step_size)
    total = np.zeros(len(chunks), np.uint64)
    if steps:
        total += fingerprint_steps(chunks[:, : steps * step_size].reshape(len(chunks), steps, step_size))
    if rest:
        total += fingerprint_steps(chunks[:, None, -rest:], steps)
    return total


def fingerprint_bytes(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")
