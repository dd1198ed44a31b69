"""One way to repeat and summarize a call, for the engine and its peers alike."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

WARM_UP_SHARE = 0.25  # Of the measuring time. It also lets an idle GPU raise its clock.
MIN_CALLS = 5


@dataclass(frozen=True)
class Timing:
    median_us: float
    p10_us: float
    p90_us: float
    calls: int


def measure(call: Callable[[], float], seconds: float) -> Timing:
    """Repeat `call`, which returns the seconds that its timed part took, for about `seconds` after a warm-up."""
    call()  # The first call may set things up, and must not use up the warm-up.
    _repeat(call, seconds * WARM_UP_SHARE, at_least=1)
    samples = _repeat(call, seconds, at_least=MIN_CALLS)
    median, p10, p90 = (round(float(value) * 1e6, 1) for value in np.percentile(samples, [50, 10, 90]))
    return Timing(median, p10, p90, len(samples))


def _repeat(call: Callable[[], float], seconds: float, at_least: int) -> list[float]:
    samples: list[float] = []
    end = time.perf_counter() + seconds
    while len(samples) < at_least or time.perf_counter() < end:
        samples.append(call())
    return samples
