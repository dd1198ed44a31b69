"""Sessions on their way to the store: columns, which become records only in the store's own thread or process."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, compress, repeat
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from qlstm.sessions.store import Write

Bytes = NDArray[np.uint8]


class Ragged(NamedTuple):
    """Rows of different lengths, padded to one. `sizes` has their true lengths in bytes."""

    rows: Bytes
    sizes: NDArray[np.int64]

    def take(self, chosen: NDArray[np.bool_]) -> "Ragged":
        return Ragged(self.rows[chosen], self.sizes[chosen])


@dataclass(slots=True)
class Copies:
    """Sessions of one model. None of the arrays may change afterwards."""

    model_name: bytes
    version: str
    keys: list[str]
    epochs: NDArray[np.int64]
    expires_at: NDArray[np.float64]
    headers: Bytes
    states: Bytes
    outputs: Ragged | None  # The padding is at the end of each row.
    tails: Ragged | None  # The padding is at the start of each row.
    answers: Sequence[bytes | memoryview] | None = None
    parked: Sequence[bytes | None] | None = None  # A parked session's whole record is used in place of its columns.

    def __len__(self) -> int:
        return len(self.keys)

    def __iter__(self) -> Iterator[Write]:
        """Yields plain tuples, which are cheaper to make than a `Write`."""
        times, answers = self.expires_at.tolist(), self.answers or repeat(b"")
        writes = zip(self.keys, self.epochs.tolist(), repeat(self.version), times, self.records(), answers)
        return cast(Iterator[Write], writes)

    def records(self) -> list[bytes]:
        parts = [_each_row(self.headers), [self.model_name] * len(self), _each_row(self.states)]
        if self.outputs is not None:
            parts.append([row[:size] for row, size in _with_sizes(self.outputs)])
        if self.tails is not None:
            parts.append([row[len(row) - size :] for row, size in _with_sizes(self.tails)])
        joined = list(map(b"".join, zip(*parts, strict=True)))
        return joined if self.parked is None else [old or new for old, new in zip(self.parked, joined, strict=True)]

    def take(self, chosen: NDArray[np.bool_]) -> "Copies":
        kept = chosen.tolist()
        return Copies(
            self.model_name,
            self.version,
            list(compress(self.keys, kept)),
            self.epochs[chosen],
            self.expires_at[chosen],
            self.headers[chosen],
            self.states[chosen],
            self.outputs and self.outputs.take(chosen),
            self.tails and self.tails.take(chosen),
            self.answers and list(compress(self.answers, kept)),
            self.parked and list(compress(self.parked, kept)),
        )


@dataclass(slots=True)
class Writes:
    """All that one commit writes, in order."""

    parts: list[Copies | Sequence[Write]] = field(default_factory=list)

    def __len__(self) -> int:
        return sum(map(len, self.parts))

    def __iter__(self) -> Iterator[Write]:
        return chain.from_iterable(self.parts)


def as_bytes(rows: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(rows).view(np.uint8).reshape(len(rows), rows.nbytes // max(len(rows), 1))


def _each_row(rows: Bytes) -> list[bytes]:
    if not rows.size:
        return [b""] * len(rows)
    return cast(list[bytes], np.ascontiguousarray(rows).view(f"V{rows.shape[1]}")[:, 0].tolist())


def _with_sizes(ragged: Ragged) -> Iterator[tuple[bytes, int]]:
    return zip(_each_row(ragged.rows), ragged.sizes.tolist(), strict=True)
