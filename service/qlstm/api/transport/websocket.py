"""The server's end of a WebSocket (RFC 6455), which lets bytes in only as fast as there is memory for their messages.

The faster libraries take a whole message in before they tell of it, so they cannot keep to a shared limit.
"""

import asyncio
import struct
import time
from collections.abc import Callable
from enum import IntEnum
from time import perf_counter
from typing import Protocol

import numpy as np
from websockets.exceptions import ProtocolError
from websockets.frames import Close, CloseCode, apply_mask  # type: ignore[attr-defined]

from qlstm.api.stopping import FINISH_SECONDS
from qlstm.api.transport.memory import SMALL_BYTES, Account, Budget
from qlstm.api.transport.peers import Peer, Stall
from qlstm.errors import QlstmError
from qlstm.sessions.errors import OverLimit

Payload = bytes | memoryview

PRESSED_SECONDS = 5  # How long a stream may stall while others wait for its memory
PING_SECONDS = 20  # So that proxies keep a quiet connection. No pong is awaited: a held-back client cannot send one.
CLOSE_SECONDS = 10  # For the peer to answer a close
FRAMES_PER_TURN = 64  # Then the other connections have their turn
TLS_FRAGMENT_BYTES = 1 << 18
_FRAGMENT_BYTES = 64  # What a fragment counts as, so that empty ones cannot go on without end

_FINAL = _MASKED = 0x80
_RESERVED, _OPCODE, _LENGTH = 0x70, 0x0F, 0x7F
_CONTINUATION, _TEXT, _BINARY, _CLOSE, _PING, _PONG = 0, 1, 2, 8, 9, 10
_WHOLE_BINARY = _FINAL | _BINARY
_LONGEST_SHORT, _TWO_BYTES, _EIGHT_BYTES = 125, 126, 127  # Values of the first length field
_SHORT, _MEDIUM, _LONG = (struct.Struct(layout).pack for layout in ("!BB", "!BBH", "!BBQ"))
_USUAL_BYTES = 4096
_USUAL_HEADERS = {8 + size: _MEDIUM(_WHOLE_BINARY, _MASKED | _TWO_BYTES, size) for size in range(126, _USUAL_BYTES)}


class State(IntEnum):
    OPEN = 0
    CLOSING = 1  # The server has sent its close. Frames are skipped until the peer's.
    DEAF = 2  # Nothing more is parsed


class Listener(Protocol):
    """What a WebSocket carries."""

    def on_message(self, message: Payload | str, size: int) -> None:
        """Long text comes empty. Once `frames` is set, `size` must be given back to it."""

    def on_writable(self) -> None: ...

    def on_stall(self) -> None: ...

    def fail(self, error: QlstmError) -> None:
        """It must close the connection."""

    def on_stop(self) -> None:
        """The server is stopping. It must close the connection once its work is done."""

    def on_end(self) -> None:
        """No more messages come or go. It is called once."""


class WebSocket(asyncio.Protocol):
    """Handles a socket after the handshake.

    A message keeps its memory while it waits for its reply's. So they have an account each, or all could wait for ever.
    """

    listener: Listener  # Its maker sets the first.

    def __init__(self, peer: Peer, largest: int, seconds: int, lost: Callable[["WebSocket"], None]) -> None:
        self.peer, self._transport, self._lost = peer, peer.transport, lost
        self._largest, self._seconds = largest, seconds
        self.frames: Account | None = None  # Both are set once the stream is let in.
        self.replies: Account | None = None
        self.state, self.began = State.OPEN, time.monotonic()
        self.close_code: int = CloseCode.ABNORMAL_CLOSURE  # Of the side that closed first
        self.close_reason = ""  # Only the server's own is kept.
        self.writable = True  # Send nothing while it is False.
        self.is_held = self._waits = False  # By the listener; for memory or for the next turn
        self._reading = True
        self.received_at = 0.0  # When the bytes that are being parsed reached this host
        self._switched_at = self._pause_seconds = 0.0  # When reading last paused or resumed, and how long it had paused
        self._unparsed = b""
        self._is_between_messages = False  # Nothing is left over from earlier reads, and nothing is awaited.

        self._message: bytearray | memoryview | None = None  # One that comes in parts
        self._filled = self._reserved = self._parts = 0
        self._is_text = self._is_last_frame = False
        self._missing = 0  # Of the present frame's payload
        self._mask = b""  # Turned so that it starts at the next byte

        self._paused = False
        self._fragments: list[memoryview] = []  # Still to be sent, the next one last
        self._texts: list[bytes] = []
        self._pong: bytes | None = None

        self.messages = self._reads = self._drains = self._unsent = 0
        self._arrival, self._silence, self._departure, self._farewell, self._quiet = (Stall() for _ in range(5))
        self._pings = 0

    def admit(self, frames: Budget, replies: Budget, owner: str, listener: Listener) -> tuple[Account, Account]:
        """From now on, messages of any size may come, and `listener` takes them."""
        self.frames, self.replies, self.listener = Account(frames, owner), Account(replies, owner), listener
        return self.frames, self.replies

    def hold(self) -> None:
        """No message comes until `release`."""
        self.is_held = True

    def release(self) -> None:
        if self.is_held:
            self.is_held = False
            if self._unparsed and not self._waits:
                self._wait_for_turn()

    def send(self, message: bytes | bytearray, tail: memoryview | None = None) -> None:
        """Sends one binary message: `message`, and then `tail` without a copy."""
        if self.state or self._transport.is_closing():
            return
        if tail is None and (size := len(message)) < SMALL_BYTES:
            head = _SHORT(_WHOLE_BINARY, size) if size <= _LONGEST_SHORT else _MEDIUM(_WHOLE_BINARY, _TWO_BYTES, size)
            return self._transport.write(head + message)
        parts = [memoryview(message)] if tail is None else [memoryview(message), tail]
        if self._transport is self.peer.socket:
            self._transport.write(_header(_WHOLE_BINARY, sum(map(len, parts))))
            for part in parts:
                self._transport.write(part)
            return
        # TLS would encrypt it all at once, and then hold it where no flow control sees it.
        step = TLS_FRAGMENT_BYTES
        self._fragments = [part[at : at + step] for part in parts for at in range(0, len(part), step)][::-1]
        self._send_fragments(_BINARY)

    def send_text(self, text: bytes) -> None:
        """It is short, and follows a message whose fragments are still going out."""
        if self._fragments:
            self._texts.append(text)
        elif not self.state:
            self._write(_FINAL | _TEXT, text)

    def close(self, code: int, reason: str = "") -> None:
        if self.state is State.OPEN:
            self.close_code, self.close_reason = code, reason
            self._write(_FINAL | _CLOSE, Close(code, reason).serialize())
            self._end(State.CLOSING)
            self._wait_for_turn()

    def data_received(self, data: bytes) -> None:
        self._reads += 1
        if data:
            self.received_at = now = perf_counter()
            if self._pause_seconds:
                # Bytes that are there as soon as reading resumes have waited for half of the pause, on average.
                self.received_at -= max(self._pause_seconds / 2 - (now - self._switched_at), 0.0)
                self._pause_seconds = 0.0
        # Most reads hold exactly one frame of audio, whose header is then known from its size alone.
        if data[:4] == _USUAL_HEADERS.get(len(data)) and self._is_between_messages and not self.is_held:
            return self._deliver(apply_mask(data[8:], data[4:8]), len(data) - 8)
        self._parse(data)
        self._is_between_messages = self._largest >= _USUAL_BYTES and not (
            self._unparsed or self._missing or self._waits or self.state or self._message is not None
        )

    def _parse(self, data: bytes) -> None:
        if self._unparsed:
            data, self._unparsed = self._unparsed + data, b""
        at, end, turns = 0, len(data), FRAMES_PER_TURN
        while at < end and not (self.is_held or self._waits):
            if self.state is State.DEAF:
                return
            if self._missing:
                at = self._take_payload(data, at)
                continue
            if not turns:
                self._wait_for_turn()
                break
            turns -= 1
            if end - at < 2:
                break
            first, second = data[at], data[at + 1]
            size, start = second & _LENGTH, at + 6
            if not second & _MASKED:
                return self._fail(CloseCode.PROTOCOL_ERROR, "a frame is not masked")
            if size > _LONGEST_SHORT:
                start += 2 if size == _TWO_BYTES else 8
                size = int.from_bytes(data[at + 2 : start - 4])
            if start > end:
                break
            stop = start + size
            is_small = size <= SMALL_BYTES and size <= self._largest
            if first == _WHOLE_BINARY and stop <= end and is_small and self._message is None and not self.state:
                at = stop
                self._deliver(apply_mask(data[start:stop], data[start - 4 : start]), size)
            elif problem := self._problem(first, size):
                return self._fail(CloseCode.PROTOCOL_ERROR, problem)
            elif first & _OPCODE >= _CLOSE:
                if stop > end:
                    break
                at = stop
                self._take_control(first & _OPCODE, apply_mask(data[start:stop], data[start - 4 : start]))
            elif self._begin_frame(first, size, data[start - 4 : start]):
                at = self._take_payload(data, start)
        if at < end:
            self._unparsed = data[at:]
            self._set_reading(not (self.is_held or self._waits))

    def pause_writing(self) -> None:
        self._paused, self.writable = True, False

    def resume_writing(self) -> None:
        self._paused = False
        self._drains += 1
        asyncio.get_running_loop().call_soon(self._write_on)  # The transport is in the midst of a write.

    def connection_lost(self, error: Exception | None) -> None:
        self._end(State.DEAF)
        self._unparsed = b""
        for account in (self.frames, self.replies):
            if account is not None:
                account.close()
        self._lost(self)
        del self.listener  # They refer to each other.

    def retire(self, within: float) -> None:
        """It is called when a stop begins. A WebSocket is served until `shutdown`."""

    def shutdown(self) -> None:
        """uvicorn calls it when the time for new work is over."""
        if self.state:
            self._transport.close()
        else:
            asyncio.get_running_loop().call_later(FINISH_SECONDS, self.evict)  # In time to save its sessions
            self.listener.on_stop()

    def check_progress(self, now: float) -> None:
        before, self._unsent = self._unsent, self.peer.unsent
        self._drains += self._unsent < before  # Not any change, since the server's own pings add to it
        if self.state:
            if self._farewell.seconds(now, self._drains) >= min(self._seconds, CLOSE_SECONDS):
                self.evict()
        elif self._has_stalled(now):
            self.listener.on_stall()
            self.evict()
        elif self._quiet.seconds(now, self._pings) >= PING_SECONDS and self.writable:
            self._pings += 1
            self._write(_FINAL | _PING, b"")

    def evict(self) -> None:
        self.peer.socket.abort()

    def _problem(self, first: int, size: int) -> str | None:
        opcode = first & _OPCODE
        if first & _RESERVED:
            return "a reserved bit is set"
        if opcode in (_CLOSE, _PING, _PONG):
            return None if first & _FINAL and size <= _LONGEST_SHORT else "a control frame is long or in fragments"
        if opcode > _BINARY:
            return "the opcode is unknown"
        if not self.state and (opcode == _CONTINUATION) == (self._message is None):
            return "the fragments are out of order"
        return None

    def _begin_frame(self, first: int, size: int, mask: bytes) -> bool:
        """Makes room for the payload of a data frame. After False, its header is read again."""
        is_last, total = bool(first & _FINAL), self._filled + size
        if self.state is State.OPEN:
            most_bytes = SMALL_BYTES if self.frames is None else 2 * self._largest + SMALL_BYTES
            if self.frames is None and total > SMALL_BYTES:
                expected = "expected only attach or hello"
                self.listener.fail(OverLimit(f"the first frame has more than {SMALL_BYTES} bytes; {expected}"))
                return False
            if self._parts * _FRAGMENT_BYTES > most_bytes:
                self._fail(CloseCode.MESSAGE_TOO_BIG, "the message has too many fragments")
                return False
            if total > self._largest:
                self._fail(CloseCode.MESSAGE_TOO_BIG, f"the message has more than {self._largest} bytes")
                return False
            if self.frames is not None and total > max(SMALL_BYTES, self._reserved):
                more = (total if is_last else self._expected_size(self.frames, total)) - self._reserved
                self._reserved += more
                if (wait := self.frames.take(more)) is not None:
                    self._waits = True
                    wait.add_done_callback(lambda _: self._parse_on())
                    return False
            if self._message is None:
                self._is_text = first & _OPCODE == _TEXT
                self._message = np.empty(size, np.uint8).data if is_last and size > SMALL_BYTES else bytearray()
            self._parts = 0 if is_last else self._parts + 1
        self._missing, self._mask, self._is_last_frame = size, mask, is_last
        return True

    def _expected_size(self, frames: Account, so_far: int) -> int:
        """What to reserve for a message in fragments, whose size is not known.

        If many grew until the memory was gone, each would wait for the others for ever. So they grow only while the
        largest message would still fit beside them. After that, each reserves all that it may need.
        """
        doubled = min(2 * so_far, self._largest)
        return doubled if frames.has_room(doubled - self._reserved + self._largest) else self._largest

    def _take_payload(self, data: bytes, at: int) -> int:
        size = min(self._missing, len(data) - at)
        self._missing -= size
        if (message := self._message) is not None:
            mask, filled = self._mask, self._filled + size
            message[self._filled : filled] = apply_mask(memoryview(data)[at : at + size], mask)
            self._mask, self._filled = mask[size % 4 :] + mask[: size % 4], filled
            if self._is_last_frame and not self._missing:
                self._message, self._filled = None, 0
                whole = memoryview(message) if filled > SMALL_BYTES else bytes(message)
                self._deliver(_as_text(whole) if self._is_text else whole, filled)
        return at + size

    def _deliver(self, message: Payload | str, size: int) -> None:
        self.messages += 1
        if self.frames is not None:
            self.frames.add(size - self._reserved)
            self._reserved = 0
        self.listener.on_message(message, size)

    def _take_control(self, opcode: int, payload: bytes) -> None:
        if opcode == _PING and self.state is State.OPEN:
            # Pongs would pile up for a peer that does not read. It gets the latest, as the RFC allows.
            self._pong = payload
            self._send_pong()
        elif opcode == _CLOSE:
            try:
                code = Close.parse(payload).code
            except ProtocolError:
                return self._fail(CloseCode.PROTOCOL_ERROR, "the close code is invalid")
            except UnicodeDecodeError:
                return self._fail(CloseCode.INVALID_DATA, "the close reason is not UTF-8")
            if self.state is State.OPEN:
                self.close_code = code
                self._write(_FINAL | _CLOSE, payload)
            self._end(State.DEAF)
            self._transport.close()

    def _fail(self, code: int, reason: str) -> None:
        """What still comes is read and dropped: to close on unread bytes resets the connection, and loses the code."""
        self.close(code, reason)
        self._end(State.DEAF)
        if self._transport.can_write_eof() and not self._transport.is_closing():
            self._transport.write_eof()
        else:
            self._transport.close()

    def _end(self, state: State) -> None:
        was_open, self.state, self._is_between_messages = self.state is State.OPEN, state, False
        if was_open:
            self._message, self._filled, self._fragments, self._pong = None, 0, [], None
            self.is_held = self._waits = False
            self.listener.on_end()

    def _wait_for_turn(self) -> None:
        self._waits, self._is_between_messages = True, False
        asyncio.get_running_loop().call_soon(self._parse_on)

    def _parse_on(self) -> None:
        self._waits = False
        self.data_received(b"")
        if not self._unparsed:
            self._set_reading(True)

    def _set_reading(self, reading: bool) -> None:
        if reading != self._reading and not self._transport.is_closing():
            self._reading, now = reading, perf_counter()
            self._switched_at, self._pause_seconds = now, now - self._switched_at if reading else 0.0
            (self._transport.resume_reading if reading else self._transport.pause_reading)()

    def _write(self, first: int, payload: Payload) -> None:
        if not self._transport.is_closing():
            self._transport.write(_header(first, len(payload)) + payload)

    def _write_on(self) -> None:
        self._send_pong()
        self._send_fragments(_CONTINUATION)
        if self.writable and self.state is State.OPEN:
            self.listener.on_writable()

    def _send_pong(self) -> None:
        if self._pong is not None and not self._paused:
            pong, self._pong = self._pong, None
            self._write(_FINAL | _PONG, pong)

    def _send_fragments(self, opcode: int) -> None:
        while self._fragments and (opcode or not self._paused):
            fragment = self._fragments.pop()
            self._write(opcode if self._fragments else opcode | _FINAL, fragment)
            opcode = _CONTINUATION
        while self._texts and not self._fragments:
            self.send_text(self._texts.pop(0))
        self.writable = not self._paused

    def _has_stalled(self, now: float) -> bool:
        """Whether a message has taken too long to arrive, or the peer has taken nothing for as long."""
        has_begun = self._message is not None or self._unparsed or self.frames is None
        awaits = has_begun and not (self.is_held or self._waits)
        arrival = self._arrival.seconds(now, self.messages if awaits else None)
        silence = self._silence.seconds(now, self._reads if awaits else None)
        departure = self._departure.seconds(now, self._drains if self._unsent else None)
        if max(arrival, departure) >= self._seconds:
            return True
        pressed = max(silence, departure) >= PRESSED_SECONDS
        return pressed and any(each is not None and each.holds_others_up for each in (self.frames, self.replies))


def _as_text(message: Payload) -> str:
    return message.decode(errors="replace") if isinstance(message, bytes) else ""


def _header(first: int, size: int) -> bytes:
    if size <= _LONGEST_SHORT:
        return _SHORT(first, size)
    return _MEDIUM(first, _TWO_BYTES, size) if size < 1 << 16 else _LONG(first, _EIGHT_BYTES, size)
