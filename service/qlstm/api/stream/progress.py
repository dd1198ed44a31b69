"""How far a stream's frames are taken, answered, acknowledged and durable, and its checkpoints."""

import asyncio
import math
import time
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import InvalidInput
from qlstm.sessions.bulk import NO_HANDLE
from qlstm.sessions.catalog.versions import ServedModel
from qlstm.sessions.durability.store import StoreUnavailable
from qlstm.sessions.errors import SessionMoved
from qlstm.sessions.service import Sessions
from qlstm.sessions.table import Holder

Integers = NDArray[np.int64]

CHECKPOINT_SECONDS = 1
_PHASES = 10  # Streams that are due in the same tenth of a second share their slices.


class Progress:
    """Frames count from 0. A session's resume point is never before frame `durable`, nor after frame `acked`."""

    def __init__(self, sessions: Sessions, served: ServedModel, acknowledges: bool, *, single: bool) -> None:
        self._checkpoints, self._served = sessions.checkpoints, served
        self._shared = sessions.store.shared
        self.acknowledges = acknowledges
        self.taken = self.answered = self.acked = self.durable = 0
        self._due, self._heard = asyncio.Event(), asyncio.Event()
        self._saving = asyncio.Lock()
        loop, events = asyncio.get_running_loop(), (self._due, self._heard)
        self.holder = Holder(lambda: [loop.call_soon_threadsafe(event.set) for event in events])
        # A slot is a handle's remainder. For each that this connection has used, in rising order: the handle last
        # given, and the last frame that advanced it. The first entry matches no handle, so every search finds one.
        self._all_slots = 1 if single else sessions.limits.slots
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

    def advance(self, handles: Integers) -> Integers:
        """Notes that the frame being taken changes these sessions. Handles that were not granted become NO_HANDLE."""
        places = self._places(handles)
        own = self._granted[places] == handles
        self._last_frame[places[own & (handles != NO_HANDLE)]] = self.taken
        if not self._due.is_set():
            self._due.set()
            self._checkpoints.unsaved_since.setdefault(self.holder, time.monotonic())
        return np.where(own, handles, NO_HANDLE)

    def closable(self, handles: Integers) -> tuple[Integers, NDArray[np.bool_]]:
        """The handles that may be closed, NO_HANDLE for the others, and which of those have outputs on their way."""
        places = self._places(handles)
        own = (self._granted[places] == handles) & (handles != NO_HANDLE)
        early = own & (self._last_frame[places] > self.acked) & self.acknowledges
        return np.where(own & ~early, handles, NO_HANDLE), early

    def acknowledge(self, ack: object) -> None:
        if type(ack) is not int or not 0 <= ack <= self.answered:
            found = ack if type(ack) is int else "no whole number"
            message = f"ack is {found}; expected the number of an answered frame, from 0 to {self.answered}"
            raise InvalidInput(message, code="invalid_field")
        if ack > self.acked:
            self.acked = ack
            self._heard.set()

    def note_answered(self) -> None:
        self.answered += 1
        if not self.acknowledges:
            self.acknowledge(self.answered)

    def check_held(self) -> None:
        if self.holder.revoked:
            raise SessionMoved.error()

    async def sync(self) -> None:
        """For a frame that all before it have been answered, and none after it taken."""
        if self.acked == self.answered:
            await self._checkpoint()
            self.durable = self.answered + 1

    async def keep_saving(self) -> None:
        """Ends only with an error, once the connection's sessions can no longer be trusted."""
        started = 0.0
        while True:
            await self._due.wait()
            self.check_held()
            now = time.monotonic()
            start = started + CHECKPOINT_SECONDS if now < started + CHECKPOINT_SECONDS else now + CHECKPOINT_SECONDS
            started = math.floor(start * _PHASES + 0.5) / _PHASES
            await asyncio.sleep(started - now)
            self._due.clear()
            with suppress(*() if self._shared else (StoreUnavailable,)):  # Frames are refused until it works again.
                await self._checkpoint()
            if self._last_frame.max() > self.durable:
                self._due.set()

    def end(self) -> None:
        """What the client has not acknowledged stays out of the store, since the client will want to replay it."""
        unheard = (self._last_frame > self.acked) & self.acknowledges
        self._checkpoints.end(self._served, self.holder, self._granted[unheard])

    def _places(self, handles: Integers) -> NDArray[np.intp]:
        """Where each handle's slot is, if it is here. A grant moves them."""
        return self._slots.searchsorted(handles % self._all_slots, "right") - 1

    async def _checkpoint(self) -> None:
        unsaved_since = self._checkpoints.unsaved_since
        async with self._saving:
            covered, started = self.answered, time.monotonic()
            handles = self._granted[self._last_frame > self.durable]
            copies = await self._checkpoints.copy(self._served, handles)
            # Frames taken during the copy may be in it.
            newest = self._last_frame[self._places(handles)].max(initial=0)
            if self.acked < newest:
                since = unsaved_since.pop(self.holder, started)  # A silent client is no fault of the server's.
                paused = time.monotonic()
                while self.acked < newest:
                    self.check_held()
                    self._heard.clear()
                    await self._heard.wait()
                unsaved_since[self.holder] = since + time.monotonic() - paused
            await self._checkpoints.save(copies)
            self.check_held()
            self.durable = max(self.durable, covered)
            if self._last_frame.max() > self.durable:
                unsaved_since[self.holder] = started
            else:
                unsaved_since.pop(self.holder, None)
