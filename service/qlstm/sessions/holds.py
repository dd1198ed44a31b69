"""Which streams hold which sessions, by slot. Only the engine's event loop writes to it."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import QlstmError
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.errors import SessionMoved


@dataclass(slots=True, eq=False)
class Stream:
    """A connection to /v1/stream or /v1/audio, as the engine knows it. Frames are counted as in docs/stream.md."""

    number: int  # Unique in the server
    worker: int
    model: ServedModel  # It keeps this version loaded.
    owner: str
    acknowledges: bool
    end: Callable[[QlstmError], object]  # It tells the stream's worker to close it.
    slots: set[int] = field(default_factory=set)  # The sessions that it has handles of
    began: float = field(default_factory=time.monotonic)
    durable: int = 0  # All that the frames up to this one did is saved.
    saved_at: float = field(default_factory=time.monotonic)  # It has no unsaved step from before then.
    in_checkpoint: bool = False
    opening: set[asyncio.Future[Any]] = field(default_factory=set)  # Its `open` calls that have not finished
    is_shed: bool = False  # It is being ended to keep the others on time.
    revoked: bool = False  # One of its sessions was rewound or went elsewhere.
    ended: bool = False


class Holds:
    def __init__(self, size: int) -> None:
        self.count = np.zeros(size, np.int32)  # How many streams hold each slot
        self._streams_of: dict[int, list[Stream]] = {}

    def hold(self, slots: NDArray[np.int64], stream: Stream) -> None:
        new = [slot for slot in slots.tolist() if slot not in stream.slots]
        stream.slots.update(new)
        self.count[new] += 1
        for slot in new:
            self._streams_of.setdefault(slot, []).append(stream)

    def are_held_without_acks(self, slots: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Which of these sessions are held only by streams that do not acknowledge, and so may not replay."""
        holders = (self._streams_of.get(slot, ()) for slot in slots.tolist())
        return np.array([bool(each) and not any(stream.acknowledges for stream in each) for each in holders], bool)

    def release(self, stream: Stream, slots: NDArray[np.int64] | None = None) -> None:
        """Takes a stream off these sessions, or off all of its own."""
        chosen = list(stream.slots if slots is None else stream.slots.intersection(slots.tolist()))
        stream.slots.difference_update(chosen)
        self.count[chosen] -= 1
        for slot in chosen:
            self._streams_of[slot].remove(stream)
            if not self._streams_of[slot]:
                del self._streams_of[slot]

    def let_go(self, slots: NDArray[np.int64]) -> set[Stream]:
        """Takes every stream off these sessions."""
        streams = set()
        for slot in slots[self.count[slots] > 0].tolist():
            for stream in self._streams_of.pop(slot):
                stream.slots.remove(slot)
                streams.add(stream)
        self.count[slots] = 0
        return streams

    def revoke(self, slots: NDArray[np.int64]) -> None:
        for stream in self.let_go(slots):
            stream.revoked = True
            stream.end(SessionMoved.error())
