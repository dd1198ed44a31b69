"""Converts the audio of many calls at once, between encodings and between sample rates."""

import io
import math
import re
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import soundfile
from numpy.typing import NDArray

from qlstm.errors import InvalidInput
from qlstm.sessions.inputs import windows

FILE_HEADER = re.compile(
    rb"(RIFF|RIFX|RF64)....WAVE|OggS\x00|fLaC|\x00\x00\x00.ftyp|ID3[\x02-\x04]\x00|\x1aE\xdf\xa3", re.DOTALL
)

# The resampling filter looks this far ahead, which is all the delay that it adds.
_REACH_SECONDS, _MOST_REACH_SAMPLES = 0.004, 48
_STOP_BAND_DB = 70
_LEAST_BLOCK = 32  # Samples that one row of the product takes or gives
_LOWEST_RATE, _MOST_WEIGHTS = 4000, 1 << 21


class Encoding(NamedTuple):
    """`samples` is int16 or float32, which is how the audio goes to the engine and comes back."""

    width: int  # In bytes
    samples: np.dtype[Any]
    silence: bytes
    to_samples: NDArray[np.int16] | None = None  # The tables of G.711
    to_codes: NDArray[np.uint8] | None = None

    def decode(self, data: bytes | bytearray) -> NDArray[Any]:
        if self.to_samples is None:
            return np.frombuffer(data, self.samples)
        return self.to_samples.take(np.frombuffer(data, np.uint8))

    def encode(self, samples: NDArray[Any]) -> bytes:
        return (samples if self.to_codes is None else self.to_codes.take(samples.view(np.uint16))).tobytes()


@cache
def encoding(name: str) -> Encoding:
    if name in ("pcm", "float32"):
        samples = np.dtype(np.int16 if name == "pcm" else np.float32)
        return Encoding(samples.itemsize, samples, bytes(samples.itemsize))
    raw = {"samplerate": 8000, "format": "RAW", "subtype": "ULAW" if name == "mulaw" else "ALAW"}
    to_samples = soundfile.read(io.BytesIO(bytes(range(256))), dtype="int16", channels=1, **raw)[0]
    every_sample = np.arange(1 << 16, dtype=np.uint16).view(np.int16)
    soundfile.write(codes := io.BytesIO(), every_sample.clip(-32767), **raw)
    return Encoding(1, np.dtype(np.int16), codes.getvalue()[:1], to_samples, np.frombuffer(codes.getvalue(), np.uint8))


class Track:
    """One channel's audio that awaits a Converter. It begins with what the filter must look back at."""

    __slots__ = ("data", "given")

    def __init__(self, data: bytes) -> None:
        self.data = bytearray(data)
        self.given = 0  # Samples that have been read of the first block


class Converter:
    """Turns tracks of one encoding and rate into samples of another rate, which line up with them in time.

    Resampling is a product with a matrix that holds a Kaiser-windowed sinc, and so one call of BLAS serves all tracks.
    soxr would take a call for each, and holds back 30 ms or more of telephone audio.
    """

    def __init__(self, source: Encoding, rate_in: int, rate_out: int) -> None:
        self.source, self._width = source, source.width
        self._weights = None if rate_in == rate_out else _weights(rate_in, rate_out)
        self._block_in = self._block_out = 1
        self.reach = 0  # The samples that it must have beyond one that it gives
        if self._weights is not None:
            self._block_out = self._weights.shape[1]
            self._block_in = self._block_out * rate_in // rate_out
            self.reach = (len(self._weights) - self._block_in) // 2

    def new_track(self) -> Track:
        return Track(self.source.silence * self.reach)

    def available(self, track: Track) -> int:
        """How many samples it can give. The number is negative until it has seen far enough ahead."""
        return -((2 * self.reach - len(track.data) // self._width) * self._block_out // self._block_in) - track.given

    def read(self, tracks: list[Track], counts: list[int]) -> NDArray[Any]:
        """So many samples of each track, one after another."""
        if self._weights is not None:
            return self._resample(tracks, counts, self._weights)
        joined, width = bytearray(), self._width
        for track, count in zip(tracks, counts, strict=True):
            joined += track.data[: count * width]
            del track.data[: count * width]
        return self.source.decode(joined)

    def _resample(self, tracks: list[Track], counts: list[int], weights: NDArray[np.float32]) -> NDArray[Any]:
        block_bytes, block_out, around = self._block_in * self._width, self._block_out, 2 * self.reach * self._width
        joined, blocks, spans, first = bytearray(), [], [], 0
        for track, count in zip(tracks, counts, strict=True):
            stop = track.given + count
            blocks.append(needed := -(-stop // block_out))
            size = needed * block_bytes + around
            joined += track.data[:size].ljust(size, b"\0")  # No sample that is given depends on this padding.
            spans.append((first + track.given, first + stop))
            first += needed * block_out
            whole, track.given = divmod(stop, block_out)
            del track.data[: whole * block_bytes]
        samples = self.source.decode(joined)
        starts = np.arange(first // block_out) * self._block_in + np.arange(len(tracks)).repeat(blocks) * 2 * self.reach
        output = windows(samples.astype(np.float32, copy=False), len(weights))[starts] @ weights
        if samples.dtype == np.int16:
            output = np.rint(output, out=output).clip(-32768, 32767, out=output).astype(np.int16)
        flat = output.reshape(-1).data
        return np.frombuffer(bytearray().join([flat[start:stop] for start, stop in spans]), samples.dtype)


@lru_cache(16)
def _weights(rate_in: int, rate_out: int) -> NDArray[np.float32]:
    """From a block of input with the filter's reach on both sides, to a block of output."""
    low, common = min(rate_in, rate_out), math.gcd(rate_in, rate_out)
    periods = -(-_LEAST_BLOCK * common // low)
    block_in, block_out = periods * rate_in // common, periods * rate_out // common
    reach = int(min(_REACH_SECONDS, _MOST_REACH_SAMPLES / low) * rate_in)
    if low < _LOWEST_RATE or (block_in + 2 * reach) * block_out > _MOST_WEIGHTS:
        usual = "a usual rate, such as 8000, 16000, 22050, 44100 or 48000"
        raise InvalidInput(f"cannot resample {rate_in} Hz to {rate_out} Hz; expected {usual}", code="wrong_sample_rate")
    seconds = np.arange(block_out) / rate_out - np.arange(-reach, block_in + reach)[:, None] / rate_in
    # Kaiser's rules give the window's shape and the width of the transition, which ends at half the lower rate.
    span, beta = reach / rate_in, 0.1102 * (_STOP_BAND_DB - 8.7)
    cutoff = low / 2 - (_STOP_BAND_DB - 7.95) / (14.36 * 2 * span) / 2
    inside = np.maximum(1 - (seconds / span) ** 2, 0)
    window = np.i0(beta * np.sqrt(inside)) / np.i0(beta) * (inside > 0)
    weights: NDArray[np.float32] = (2 * cutoff / rate_in * np.sinc(2 * cutoff * seconds) * window).astype(np.float32)
    return weights
