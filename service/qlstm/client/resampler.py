"""soxr's streaming resampler, with what a session needs beside: going back to an earlier point, and copies."""

import inspect
import math
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import soxr
from numpy.typing import NDArray

Samples = NDArray[np.float32]
NO_SAMPLES: Samples = np.empty(0, np.float32)
_MEMORY_SECONDS = 0.1  # More than soxr holds back, and than its filters look back, from 8 kHz up
_MEMORY_SAMPLES = 800
# The variable-rate engine holds back a steady 30 ms of telephone audio. The others work in blocks of up to 115 ms.
# soxr 1.0, which Pipecat 1.15 demands, lacks it. There, "LQ" has the shortest blocks that still filter: 60 ms.
_ENGINE = {"vr": True} if "vr" in inspect.signature(soxr.ResampleStream).parameters else {"quality": "LQ"}


class Mark(NamedTuple):
    """A point in a resampler's run. soxr cannot copy its state, but the recent input makes it anew."""

    recent: Samples = NO_SAMPLES
    taken: int = 0
    given: int = 0


class Resampler:
    """Its output does not depend on how the input is cut into packets."""

    def __init__(self, rate_in: int, rate_out: int) -> None:
        self._rates = rate_in, rate_out
        self._period = rate_in // math.gcd(rate_in, rate_out)  # After this many, both rates have a sample at once.
        self._memory = max(_MEMORY_SAMPLES, round(rate_in * _MEMORY_SECONDS), _MEMORY_SAMPLES * rate_in // rate_out)
        self.go_to(Mark())

    def go_to(self, mark: Mark) -> None:
        rate_in, rate_out = self._rates
        self.mark = mark
        if rate_in == rate_out:
            return
        self._stream, self._early = _stream(rate_in, rate_out), _lateness(rate_in, rate_out)
        self._known = mark.given - (mark.taken - len(mark.recent)) * rate_out // rate_in
        self._ready = self._run(mark.recent)

    def feed(self, samples: Samples, *, last: bool = False) -> Samples:
        """With `last`, gives all that it held back, and starts afresh."""
        rate_in, rate_out = self._rates
        if rate_in == rate_out:
            return samples
        taken = self.mark.taken + len(samples)
        output, self._ready = np.concatenate([self._ready, self._run(samples)]), NO_SAMPLES
        if last:
            output = np.concatenate([output, self._run(np.zeros(self._memory, np.float32))])
            output = output[: (2 * taken * rate_out + rate_in) // (2 * rate_in) - self.mark.given]
            self.go_to(Mark())
            return output
        kept = taken - max(0, taken - self._memory) // self._period * self._period
        recent = np.concatenate([self.mark.recent, samples[-kept:]])[-kept:]
        self.mark = Mark(recent, taken, self.mark.given + len(output))
        return output

    def _run(self, samples: Samples) -> Samples:
        samples, self._early = samples[self._early :], max(0, self._early - len(samples))
        output: Samples = self._stream.resample_chunk(samples)
        output, self._known = output[self._known :], max(0, self._known - len(output))
        return output


def _stream(rate_in: int, rate_out: int) -> Any:
    return soxr.ResampleStream(rate_in, rate_out, 1, **_ENGINE)


@lru_cache(64)
def _lateness(rate_in: int, rate_out: int) -> int:
    """The input samples by which that engine shifts a click, up to 0.25 ms. Skipping as many keeps audio lined up."""
    click = np.zeros(2000 * -(-rate_in // rate_out), np.float32)
    click[(middle := len(click) // 2)] = 1
    response = _stream(rate_in, rate_out).resample_chunk(click, last=True).astype(np.float64)
    centre = float(response @ np.arange(len(response)) / response.sum())
    return max(0, round(centre * rate_in / rate_out - middle))
