"""How likely it is that a call holds speech, one window at a time."""

import asyncio
from collections import deque
from collections.abc import Callable
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from qlstm.client import QlstmError
from qlstm.client.call_socket import CallSocket
from qlstm.client.calls import Fields
from qlstm.client.encodings import Bytes
from qlstm.client.resampler import NO_SAMPLES, Resampler
from qlstm.voice.link import Link, Target
from qlstm.wire import to_pcm

WINDOW_SECONDS = 0.032  # A step of Silero
SILERO_RATE, _SILERO_STEP = 16000, 512

Silero = Callable[[NDArray[np.int16]], float]  # It takes one step of one channel, and keeps that channel's state.


def window_size(sample_rate: int) -> int:
    return round(sample_rate * WINDOW_SECONDS)


class _LocalChannel:
    """The framework's own Silero, which takes only one rate."""

    def __init__(self, silero: Silero, sample_rate: int) -> None:
        self._silero, self._resampler = silero, Resampler(sample_rate, SILERO_RATE)
        self._waiting, self._latest = NO_SAMPLES, 0.0

    def probability(self, pcm: NDArray[np.int16]) -> float:
        samples = self._resampler.feed((pcm / 32768).astype(np.float32))
        self._waiting = np.concatenate([self._waiting, samples])
        while len(self._waiting) >= _SILERO_STEP:
            self._latest = self._silero(to_pcm(self._waiting[:_SILERO_STEP]))
            self._waiting = self._waiting[_SILERO_STEP:]
        return self._latest


class Detector:
    """Puts each window of the audio in `judged`, in order, with the server's probability or else a local Silero's."""

    def __init__(self, target: Target, sample_rate: int, channels: int, load_silero: Callable[[], Silero]) -> None:
        self.link = Link(target, "detect", sample_rate, channels, take_event=self._take_event)
        self.sample_rate, self.channels, self._load_silero = sample_rate, channels, load_silero
        self.judged: deque[tuple[bytes, float]] = deque()
        self._width = 2 * channels  # The bytes of a sample of each channel
        self._window_bytes = window_size(sample_rate) * self._width
        self._waiting = bytearray()
        self._socket: CallSocket | None = None
        self._sent = self._heard = 0  # The socket's bytes, and those of them that the server has judged
        self._latest = 0.0
        self._local: list[_LocalChannel] = []
        self._has_started = False
        self._told: QlstmError | None = None

    async def feed(self, audio: Bytes) -> None:
        """Interleaved 16-bit samples, cut anywhere. The first frame raises if the server refuses the key or model."""
        link, seconds = self.link, len(audio) / self._width / self.sample_rate
        self._waiting += audio
        if not self._has_started:
            self._has_started = True
            await link.start(has_audio=True)
        if link.socket is not self._socket:
            self._socket, self._sent, self._heard, audio = link.socket, 0, 0, bytes(self._waiting)
            link.cover_distance(seconds)
        if self._socket is not None:
            self._sent += len(audio)
            self._socket.send(audio)
        began = monotonic()
        # A frame that outlasts the round trip has time for its own answers, and may be the last for a while.
        await self._catch_up(link.in_flight if seconds <= link.in_flight else 0)
        link.note_wait(monotonic() - began, seconds)

    async def flush(self) -> int:
        """Judges all whole windows. Gives the number of samples that are left, which stay for the next window."""
        await self._catch_up(0)
        self._settle(len(self._waiting))  # The server's resampler holds the end of the last one back.
        return len(self._waiting) // self._width

    def new_fault(self) -> QlstmError | None:
        """The cause of an outage, once."""
        told, self._told = self._told, self.link.fault
        return None if self._told is told else self._told

    async def _catch_up(self, in_flight: float) -> None:
        link, socket, began = self.link, self._socket, monotonic()
        if socket is not None:
            allowed = (socket.window + round(in_flight * self.sample_rate)) * self._width
            while self._sent - self._heard >= allowed and link.socket is socket:
                await link.next_message(began)
        if socket is None or link.socket is not socket:
            await self._judge_locally()

    async def _judge_locally(self) -> None:
        while len(self._local) < self.channels:
            self._local.append(_LocalChannel(await asyncio.to_thread(self._load_silero), self.sample_rate))
        while len(self._waiting) >= self._window_bytes:
            window = np.frombuffer(self._waiting[: self._window_bytes], np.int16).reshape(-1, self.channels)
            self._latest = max(each.probability(pcm) for each, pcm in zip(self._local, window.T, strict=True))
            self._settle(self._window_bytes)

    def _take_event(self, event: Fields) -> None:
        if event["type"] == "probability" and self._socket is not None:
            self._latest = event["value"]
            self._heard = (round(event["time"] * self.sample_rate) + self._socket.window) * self._width
            # The model's steps need not line up with the windows, so a window counts once half of it is judged.
            self._settle(len(self._waiting) - (self._sent - self._heard) + self._window_bytes // 2)

    def _settle(self, size: int) -> None:
        """Gives the latest probability to the whole windows in the first `size` bytes."""
        for _ in range(min(size, len(self._waiting)) // self._window_bytes):
            self.judged.append((bytes(self._waiting[: self._window_bytes]), self._latest))
            del self._waiting[: self._window_bytes]
