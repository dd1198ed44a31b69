"""Lets a stream's bytes in only as fast as there is memory for the messages that they make."""

import asyncio
from collections.abc import Callable

from qlstm.api.transport.frame_meter import FrameMeter
from qlstm.api.transport.memory import SMALL_BYTES, Account, Budget
from qlstm.api.transport.peers import Stall

LINK = "qlstm.link"  # In the ASGI scope of a stream
SIZE = "qlstm.size"  # In an ASGI message: the bytes to give back to `Link.frames` once it is answered
STOPPING = "qlstm.stopping"  # The type of the ASGI message by which the server says that it shuts down
OVERSIZED = "qlstm.oversized"  # The type of the one that stands for a frame that is refused unread
SLICE_BYTES = 1 << 13  # Parsed at once: each few bytes can become a message or request that takes far more
PRESSED_SECONDS = 5  # How long a stream may stall while others wait for its memory


class Link:
    """The memory and time that one stream takes. Its socket and the application share it.

    A frame keeps its memory while it waits for its reply's. So they have a budget each, or all could wait for ever.
    """

    frames: Account
    replies: Account

    def __init__(self, frames: Budget, replies: Budget, largest: int, resume: Callable[[], None]) -> None:
        self._budgets, self._largest, self._resume = (frames, replies), largest, resume
        self.meter = FrameMeter()
        self.is_open = False
        self.drains = 0  # Times that the peer was seen to take bytes
        self._unsent = 0
        self._arrival, self._silence, self._departure = Stall(), Stall(), Stall()
        self._reserved = 0  # For the unfinished message
        self._wait: asyncio.Future[None] | None = None

    def open(self, owner: str) -> None:
        """Call it once the stream is let in."""
        self.frames, self.replies = (Account(budget, owner) for budget in self._budgets)
        self.is_open = True

    def close(self) -> None:
        if self.is_open:
            self.frames.close()
            self.replies.close()

    @property
    def is_oversized(self) -> bool:
        """A first frame must be small. Later the library refuses large ones, but not endless tiny fragments."""
        return self.meter.size > (2 * self._largest + SMALL_BYTES if self.is_open else SMALL_BYTES)

    def has_stalled(self, now: float, seconds: int, unsent: int, *, reading: bool) -> bool:
        """Whether a frame has taken `seconds` to arrive, or the peer has taken nothing for as long."""
        meter = self.meter
        self.drains += unsent < self._unsent  # Not any change, since the server's own pings add to it
        self._unsent = unsent
        awaits_frame = reading and not (meter.messages and meter.is_between_messages)
        arrival = self._arrival.seconds(now, meter.messages if awaits_frame else None)
        silence = self._silence.seconds(now, meter.received if awaits_frame else None)
        departure = self._departure.seconds(now, self.drains if unsent else None)
        if max(arrival, departure) >= seconds:
            return True
        pressed = self.is_open and max(silence, departure) >= PRESSED_SECONDS
        return pressed and (self.frames.holds_others_up or self.replies.holds_others_up)

    def allowance(self) -> int:
        """How many bytes may be parsed next. After 0, `resume` is called once there is room."""
        meter = self.meter
        if meter.size > SMALL_BYTES and not self._reserved:
            self._reserved = min(meter.size, self._largest) if meter.is_exact else self._largest
            self._wait = self.frames.take(self._reserved)
            if self._wait is not None:
                self._wait.add_done_callback(lambda _: self._resume())
        if self._wait is not None and not self._wait.done():
            return 0
        return max(meter.missing, SLICE_BYTES)

    def count_message(self, size: int) -> int:
        """Call it for each whole message. Gives its SIZE."""
        if not self.is_open:
            return 0
        self.frames.add(size - self._reserved)
        self._reserved = 0
        return size
