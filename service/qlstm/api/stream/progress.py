"""How far a stream's frames are taken, answered, acknowledged and durable, and which sessions they changed."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import InvalidInput, QlstmError
from qlstm.sessions.messages import NO_HANDLE, Flags, Integers, ModelView


class Progress(ABC):
    """Frames count from 0. A session's resume point is never before frame `durable`, nor after frame `acked`."""

    def __init__(self, model: ModelView, number: int, acknowledges: bool, fail: Callable[[QlstmError], None]) -> None:
        self.model, self.number, self.acknowledges = model, number, acknowledges
        self.fail = fail  # Ends the stream, whose sessions can no longer be trusted
        self.taken = self.answered = self.acked = self.durable = 0
        self.changed = 0  # The last frame that may have changed a session
        self.ended = False
        self.in_checkpoint = False
        self.unsaved_since = 0.0  # Monotonic time. It counts while `changed` is past `durable`.
        self.awaited_ack = 0  # By a checkpoint, which `heard` wakes
        self.heard: asyncio.Event | None = None

    def note_change(self) -> None:
        """The frame being taken may change a session."""
        if self.changed <= self.durable:
            self.unsaved_since = time.monotonic()
        self.changed = self.taken

    @property
    def is_silent(self) -> bool:
        """Whether a checkpoint waits only for the client to acknowledge replies that it has been sent."""
        return self.heard is not None and self.acked < self.awaited_ack <= self.answered

    def acknowledge(self, ack: object) -> None:
        if type(ack) is not int or not 0 <= ack <= self.answered:
            found = ack if type(ack) is int else "no whole number"
            message = f"ack is {found}; expected the number of an answered frame, from 0 to {self.answered}"
            raise InvalidInput(message, code="invalid_field")
        if ack > self.acked:
            self.acked = ack
            if self.heard is not None and ack >= self.awaited_ack:
                self.heard.set()

    @abstractmethod
    def changed_after(self, frame: int) -> Integers:
        """The handles of the sessions that later frames may have changed."""


class SimpleProgress(Progress):
    handles: Integers = np.empty(0, np.int64)  # Its session's, once it is attached

    def changed_after(self, frame: int) -> Integers:
        return self.handles if self.changed > frame else self.handles[:0]


class GrantedHandles:
    """The handles that one connection was given, with the last frame that named each."""

    def __init__(self, all_slots: int) -> None:
        # A slot is a handle's remainder. For each that this connection has used, in rising order: the handle last
        # given, and its last frame. The first entry matches no handle, so every search finds one.
        self._all_slots = all_slots
        self._slots, self._granted = np.full((2, 1), NO_HANDLE, np.int64)
        self._last_frame = np.zeros(1, np.int64)

    def grant(self, handles: Integers) -> None:
        slots = handles % self._all_slots
        if len(new := np.unique(slots[self._slots[self._places(handles)] != slots])):
            before = self._slots.searchsorted(new)
            self._slots = np.insert(self._slots, before, new)
            self._granted = np.insert(self._granted, before, NO_HANDLE)
            self._last_frame = np.insert(self._last_frame, before, 0)
        places = self._places(handles)
        self._last_frame[places[self._granted[places] != handles]] = 0
        self._granted[places] = handles

    def advance(self, handles: Integers, frame: int) -> Integers:
        """Notes that a frame changes these sessions. Handles that were not granted become NO_HANDLE."""
        places = self._places(handles)
        own = self._granted[places] == handles
        self._last_frame[places[own & (handles != NO_HANDLE)]] = frame
        return np.where(own, handles, NO_HANDLE)

    def closable(self, handles: Integers, received: int) -> tuple[Integers, Flags]:
        """The handles that may be closed, NO_HANDLE for the others, and which of those have outputs on their way."""
        places = self._places(handles)
        own = (self._granted[places] == handles) & (handles != NO_HANDLE)
        early = own & (self._last_frame[places] > received)
        return np.where(own & ~early, handles, NO_HANDLE), early

    def named_after(self, frame: int) -> Integers:
        return self._granted[self._last_frame > frame]

    def _places(self, handles: Integers) -> NDArray[np.intp]:
        """Where each handle's slot is, if it is here. A grant moves them."""
        return self._slots.searchsorted(handles % self._all_slots, "right") - 1


class PackedProgress(Progress):
    granted: GrantedHandles

    def changed_after(self, frame: int) -> Integers:
        return self.granted.named_after(frame)
