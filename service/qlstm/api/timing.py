"""The time that requests and frames spend in the server, and whether live streams are on time."""

import asyncio
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from statistics import median
from time import perf_counter

import numpy as np
from prometheus_client import CollectorRegistry, Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from qlstm.api.engine_client import EngineClient
from qlstm.sessions.messages import REVIEW_SECONDS, Delays
from qlstm.sessions.metrics import SECONDS

ON_TIME_SECONDS = 0.02  # A reply may take so long, or as long as the stream's frames are apart.
_NO_AUDIO_SECONDS = 0.25  # A stream without audio has no clock to be late by, and so is given at least this long.
_AHEAD_SECONDS = 0.25  # Audio that is so far ahead of the clock is not live.
_TURNAROUND_SECONDS = 0.002  # From a reply to the next frame of a caller that does not pause
_SILENT_SECONDS = 1.0
_ENOUGH = 8  # Reviews in which a stream must keep time, if nothing else shows that it is live
_NAP_SECONDS = 0.05


class Durations:
    """For one event loop. Every frame is counted, and the locks of Prometheus's own histogram would slow them."""

    __slots__ = ("counts", "total")

    def __init__(self) -> None:
        self.counts, self.total = [0] * (len(SECONDS) + 1), 0.0

    def observe(self, seconds: float) -> None:
        self.counts[bisect_left(SECONDS, seconds)] += 1
        self.total += seconds


class LabelledDurations(Collector):
    def __init__(self, name: str, meaning: str, labels: tuple[str, ...], registry: CollectorRegistry) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self.of: defaultdict[tuple[str, ...], Durations] = defaultdict(Durations)
        registry.register(self)

    def collect(self) -> list[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        bounds = [*map(floatToGoString, SECONDS), "+Inf"]
        for values, durations in self.of.items():
            family.add_metric(values, list(zip(bounds, accumulate(durations.counts), strict=True)), durations.total)
        return [family]


class Pace:
    """Tells a live stream, which follows its caller's clock, from one that is sent flat out, and how late it is.

    A stream is live if its caller pauses, sends audio without waiting for replies yet not ahead of time, or keeps time.
    """

    def __init__(self, resume: Callable[[], None]) -> None:
        self.resume = resume  # Called when `must_wait` is lifted
        self.sessions = 0
        self.is_live = self.is_flat_out = self.must_wait = False
        self.answered_at = self.answered_due = 0.0  # Of the latest reply
        self.period = 0.0  # Of its frames, in seconds
        self.least_period = 0.0  # A call without a filter has an answer only for each step, however short its frames.
        self.progress = 1.0  # The share of real time at which it was answered
        self._next_due = self._gap = self._evidence = self._reviewed_due = 0.0
        # Since the last review
        self._frames = self._overlaps = 0
        self._audio = self._paused = 0.0

    @property
    def delay(self) -> float:
        return max(self.answered_at - self.answered_due, 0.0)

    def arrive(self, now: float, seconds: float, is_idle: bool) -> float:
        """Notes a frame with so many `seconds` of audio, and gives the time at which it was due.

        While a stream is behind, its frames wait in the socket. So they are timed by the audio before them.
        """
        self._frames += 1
        self._audio += seconds
        if is_idle or not seconds:
            due = now
            self._gap = now - self.answered_at if is_idle else 0
            self._paused += self._gap
        else:
            due = self._next_due
            self._overlaps += 1
        self._next_due = due + seconds
        # A live caller whose network held its frames up sends them in a burst.
        if due > now + _AHEAD_SECONDS and due > now + _AHEAD_SECONDS + self._gap * self.is_live:
            self.is_live, self.is_flat_out, self._evidence = False, True, 0
        if seconds:
            self.period = seconds
        return due

    def arrive_packed(self, now: float, seconds: float, rows: int, is_idle: bool) -> None:
        """Nobody knows which of its sessions are meant to be running, so each frame is due when it comes."""
        self.arrive(now, 0, is_idle)
        self._audio += seconds * min(rows / max(self.sessions, 1), 1)
        self.period = seconds or self.period

    def review(self, now: float, elapsed: float, lag: float, is_late: bool) -> bool:
        """Judges the frames of the `elapsed` seconds, and says whether this is a live stream at work."""
        frames, overlaps, audio, paused = self._frames, self._overlaps, self._audio, self._paused
        self._frames, self._overlaps, self._audio, self._paused = 0, 0, 0.0, 0.0
        self.progress, self._reviewed_due = (
            min((self.answered_due - self._reviewed_due) / elapsed, 2),
            self.answered_due,
        )
        if self.must_wait:
            self.must_wait, self.answered_at = False, now  # That wait was no pause of its caller's.
            self.resume()
        elif frames:
            pause = min(paused, elapsed + self.period) / frames - lag - _TURNAROUND_SECONDS
            if not audio:
                self.period = max(pause, 0.9 * self.period, _NO_AUDIO_SECONDS)
            if audio > 1.25 * elapsed + self.period and self.delay < ON_TIME_SECONDS:  # Fast, and not to catch up
                self._evidence -= _ENOUGH
            elif overlaps > frames / 2 and not self.is_flat_out:
                self._evidence = _ENOUGH
            elif pause * frames > elapsed / 2:
                self._evidence += _ENOUGH / 2
            else:
                self._evidence += 1 if abs(audio - elapsed) < 0.1 * elapsed + self.period and audio else -1
            self._evidence = min(max(self._evidence, 0), 2 * _ENOUGH)
            self.is_live = self._evidence >= (1 if self.is_live else _ENOUGH)
            self.is_flat_out = not self.is_live and (self.is_flat_out or not self._evidence)
        self.must_wait = is_late and self.is_flat_out
        return self.is_live and self.sessions > 0 and now - self.answered_at < _SILENT_SECONDS + self.period


class LiveStreams:
    """Tells the engine how late a worker's live streams are. While any are late, the others wait."""

    def __init__(self, engine: EngineClient) -> None:
        self._engine = engine
        self.paces: dict[int, Pace] = {}  # By stream
        self.is_late = False

    async def watch(self) -> None:
        reviewed_at = perf_counter()
        while True:
            lags: list[float] = []  # What a frame waits for the event loop to read it
            while (now := perf_counter()) < reviewed_at + REVIEW_SECONDS or not lags:
                await asyncio.sleep(_NAP_SECONDS)
                lags.append(perf_counter() - now - _NAP_SECONDS)
            delays, reviewed_at = self.review(now, now - reviewed_at, max(median(lags), 0.0)), now
            self._engine.call.report_delays(delays).add_done_callback(self._hear)  # type: ignore[attr-defined]

    def review(self, now: float, elapsed: float, lag: float) -> Delays:
        live = {
            number: pace for number, pace in list(self.paces.items()) if pace.review(now, elapsed, lag, self.is_late)
        }
        if not live:
            return Delays(self._engine.worker, [], 0, 0.0, 0.0, 1.0)
        delays, periods, progress, sessions = np.array(
            [(p.delay, max(p.period, p.least_period), p.progress, p.sessions) for p in live.values()]
        ).T
        lateness = (delays + lag) / np.maximum(periods, ON_TIME_SECONDS)
        order = lateness.argsort()
        middle = order[np.searchsorted(counted := sessions[order].cumsum(), counted[-1] / 2)]
        return Delays(
            self._engine.worker,
            list(live),
            int(counted[-1]),
            delays[middle] + lag,
            lateness[middle],
            float(np.median(progress)),
        )

    def _hear(self, answer: asyncio.Future[bool]) -> None:
        self.is_late = answer.result()
