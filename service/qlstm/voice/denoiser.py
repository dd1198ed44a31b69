"""Cleans a call's frames. Each keeps its length, and the audio keeps its delay whether the server answers or not."""

import asyncio
import threading
from contextlib import suppress
from functools import partial
from time import monotonic

from qlstm.client import QlstmError
from qlstm.client.call_socket import CallSocket
from qlstm.client.encodings import Bytes
from qlstm.client.loop_thread import LoopThread
from qlstm.voice.link import Link, Target

IDLE_SECONDS = 2.0


class AsyncDenoiser:
    """The audio waits in a buffer, where replies overwrite it. What no reply has reached comes out as it went in."""

    def __init__(self, target: Target, sample_rate: int, channels: int = 1) -> None:
        self._new_link = partial(Link, target, "filter", sample_rate, channels, take_audio=self._take_reply)
        self.link = self._new_link()
        self.sample_rate, self.channels, self.strength = sample_rate, channels, 1.0
        self._width = 2 * channels  # The bytes of a sample of each channel
        self._byte_seconds = 1 / (sample_rate * self._width)
        self._buffer = bytearray()
        self._given = 0  # All bytes that have left the buffer
        self._socket: CallSocket | None = None
        self._socket_strength = 1.0
        self._answered = 0  # Where in the buffer the next reply belongs
        self._lead_in = 0  # The bytes of silence that the socket's replies still start with

    @property
    def delay(self) -> int:
        """In samples. It is 0 until the server has first answered."""
        return len(self._buffer) // self._width

    async def filter(self, audio: Bytes) -> bytes:
        """From interleaved 16-bit samples, cut anywhere, to as many bytes."""
        link, buffer, size = self.link, self._buffer, len(audio)
        buffer += audio
        if link.socket is not self._socket:
            audio = self._change_socket(audio)
        if (socket := self._socket) is not None:
            if self.strength != self._socket_strength:
                self._socket_strength = self.strength
                socket.tell(type="set", strength=self._socket_strength)
            socket.send(audio)
            began = monotonic()
            while self._answered < size and link.socket is socket:
                await link.next_message(began)
            if link.note_wait(monotonic() - began, size * self._byte_seconds):
                self._lengthen(socket, size)
            self._answered -= size
        output = bytes(buffer[:size])
        del buffer[:size]
        self._given += size
        return output

    def _change_socket(self, audio: Bytes) -> Bytes:
        """Gives the part of the frame to send, since a call must start with a whole sample."""
        size, socket = len(audio), self.link.socket
        start = len(self._buffer) - size
        cut = -(self._given + start) % self._width
        self._socket = socket if cut < size else None
        if self._socket is not None:
            self._answered, self._lead_in, self._socket_strength = start + cut, self._socket.delay * self._width, 1.0
            self.link.cover_distance(size * self._byte_seconds)
            self._lengthen(self._socket, size)
        return audio[cut:]

    def _lengthen(self, socket: CallSocket, size: int) -> None:
        """Inserts silence, until the delay covers the model's and the audio in flight."""
        delay = socket.delay + round(self.link.in_flight * self.sample_rate)
        silence = bytes(max(0, delay - (len(self._buffer) - size) // self._width) * self._width)
        boundary = -self._given % self._width
        self._buffer[boundary:boundary] = silence
        self._answered += len(silence)

    def _take_reply(self, audio: Bytes) -> None:
        if early := self._lead_in:
            self._lead_in, audio = max(0, early - len(audio)), audio[early:]
        start = self._answered
        self._answered = stop = start + len(audio)
        self._buffer[start:stop] = audio


class Denoiser(AsyncDenoiser):
    """For a hook that cannot await. Its call and its thread end when the audio stops, and start again with it."""

    def __init__(self, target: Target, sample_rate: int, channels: int = 1) -> None:
        super().__init__(target, sample_rate, channels)
        self._thread: LoopThread | None = None
        self._in_use = threading.Lock()

    def process(self, audio: Bytes) -> bytes:
        with self._in_use:
            if self._thread is None:
                self._thread, self.link = LoopThread(), self._new_link()
                self._thread.run(self._start(self._thread))
            return self._thread.run(self.filter(audio))

    def close(self) -> None:
        with self._in_use:
            self._stop()

    async def _start(self, thread: LoopThread) -> None:
        self._stop_if_idle(thread, None)
        with suppress(QlstmError):  # A refusal is logged, and the audio passes through.
            await self.link.start(has_audio=True)

    def _stop_if_idle(self, thread: LoopThread, given_before: int | None) -> None:
        if self._given != given_before or not self._in_use.acquire(blocking=False):
            asyncio.get_running_loop().call_later(IDLE_SECONDS, self._stop_if_idle, thread, self._given)
            return
        if self._thread is thread:
            self._stop()
        self._in_use.release()

    def _stop(self) -> None:
        thread, self._thread = self._thread, None
        if thread is not None:
            thread.stop()
