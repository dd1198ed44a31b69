"""Decides whether new streams fit, from how late the live ones are. Nothing about the machine is estimated.

While live streams are late, new ones are refused. If they stay late, the newest are ended until the rest can catch up.
The number that remains is then a limit, which rises again while they are well on time.
"""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from qlstm.sessions.errors import AtCapacity
from qlstm.sessions.holds import Stream
from qlstm.sessions.messages import Delays, Key
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.table import SessionTable

ALWAYS_ADMITTED = 16  # So few live sessions are no crowd, however slow their model is.
_TOO_LATE = 1.5  # The lateness at which the first streams are ended. From 1 on, new ones are refused, and more ended.
_PROVING_SECONDS, _NO_CROWD = (
    2.0,
    1.1,
)  # A worker that was on time so long has no crowd until it has that many times more.
_STALL_SECONDS, _STALL_SECONDS_WHEN_FULL = 3.0, 0.75  # For which it may then be late before it loses a stream
_SETTLING_SECONDS = 0.5  # Until reports show the effect of ending streams
_CATCH_UP_SECONDS = 3.5  # Enough are ended for the rest to catch up this long after they fell behind.
_LEAST_KEPT = 0.45  # One review keeps at least this share.
_FORGETTING = 0.97  # What a worker has carried counts for less with each report.
_LEAST_PACE = 1.12  # Streams that are too late must catch up at least at this pace.
_WELL_ON_TIME, _GROWTH = 0.7, 1.002  # Below that lateness, each review raises the limit by this factor.
_NEW_SECONDS = 1.0  # For so long an admitted session counts against the limit, though no worker reports it yet.
_REPORT_SECONDS = 3.0  # After which a worker is taken to be gone


@dataclass(slots=True)
class _Report:
    """A worker's latest report, and what follows from those before."""

    delays: Delays
    heard_at: float
    on_time_since: float = math.inf
    proven: int = 0  # The sessions that it has last kept on time for a while
    overloaded_since: float = math.inf  # It is still to come while their lateness is taken for a stall.
    ended_at: float = -math.inf  # When its streams were last judged too many
    carried: float = 0.0  # The most sessions that it has served in real time since they became too late

    @property
    def sessions(self) -> int:
        return self.delays.sessions


class Capacity:
    """With `max_streams`, that number alone decides."""

    def __init__(
        self,
        table: SessionTable,
        streams: Mapping[int, Stream],
        metrics: Metrics,
        max_streams: int | None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._table, self._streams, self._metrics = table, streams, metrics
        self._max_streams, self._clock = max_streams, clock
        self._reports: dict[int, _Report] = {}  # By worker
        self._limit = math.inf  # Of live sessions
        self._admitted: deque[tuple[float, int]] = deque()  # When, and how many
        self._ended: set[Key] = set()  # The sessions of the streams that were ended under this limit
        self._excess = 0.0  # Sessions that should go, but are fewer than the next stream has

    @property
    def lateness(self) -> float:
        """That of the median live session."""
        reports = sorted(self._reports.values(), key=lambda each: each.delays.lateness)
        sessions = np.cumsum([each.sessions for each in reports])
        return reports[np.searchsorted(sessions, sessions[-1] / 2)].delays.lateness if reports else 0.0

    @property
    def used(self) -> dict[str, float]:
        """By resource. New streams are refused if either is 1."""
        if self._max_streams is not None:
            return {"streams": self._held() / self._max_streams, "time": 0.0}
        lateness = self.lateness
        if self._live() < ALWAYS_ADMITTED:
            lateness = min(lateness, self._live() / ALWAYS_ADMITTED)
        return {"streams": (self._live() + sum(count for _, count in self._admitted)) / self._limit, "time": lateness}

    def report(self, delays: Delays) -> None:
        now = self._clock()
        report = self._reports.setdefault(delays.worker, _Report(delays, now))
        report.delays, report.heard_at = delays, now
        report.on_time_since = min(report.on_time_since, now) if delays.lateness < 1 else math.inf
        if now - report.on_time_since >= _PROVING_SECONDS:
            report.proven = delays.sessions
        if delays.lateness < (_TOO_LATE if self._limit == math.inf else 1):
            report.overloaded_since, report.ended_at, report.carried = math.inf, -math.inf, 0.0
        elif report.overloaded_since == math.inf:
            patience = _STALL_SECONDS if self._limit == math.inf else _STALL_SECONDS_WHEN_FULL
            report.overloaded_since = now + patience * (delays.sessions <= _NO_CROWD * report.proven)
        else:  # The best pace counts, since a crowd and the ending of streams both slow the server for a while.
            report.carried = max(delays.sessions * delays.pace, report.carried * _FORGETTING)

    def admit(self, model: str, count: int) -> None:
        """Raises AtCapacity unless streams may create so many sessions."""
        if not count:
            return
        if self._max_streams is not None:
            if self._held() + count > self._max_streams:
                self._refuse(model, count, f"it admits {self._max_streams} streams at once (--max-streams)")
        elif max(self.used.values()) >= 1:
            self._refuse(model, count, "more streams would make those that it has late")
        elif self._limit < math.inf:
            self._admitted.append((self._clock(), count))

    def admit_again(self, model: str, keys: list[Key]) -> None:
        """Sessions that exist are never refused, but for those whose stream was ended here to make room."""
        if ended := self._ended.intersection(keys):
            self.admit(model, len(ended))
            self._ended -= ended

    def review(self) -> None:
        """Call it several times in REVIEW_SECONDS."""
        now = self._clock()
        self._reports = {
            worker: each for worker, each in self._reports.items() if now - each.heard_at < _REPORT_SECONDS
        }
        while self._admitted and self._admitted[0][0] < now - _NEW_SECONDS:
            self._admitted.popleft()
        if self._max_streams is not None:
            return
        # It takes two late reports in a row, so one stall ends no stream.
        if late := [each for each in self._reports.values() if each.heard_at > each.overloaded_since]:
            if fresh := [each for each in late if each.heard_at - each.ended_at >= _SETTLING_SECONDS]:
                self._make_room(fresh)
            return
        self._excess = 0.0
        if self.lateness < _WELL_ON_TIME:
            self._limit *= _GROWTH
            if self._limit > 2 * self._live() + ALWAYS_ADMITTED:  # The crowd has gone.
                self._limit, self._ended = math.inf, set()

    def _make_room(self, reports: list[_Report]) -> None:
        """Ends the newest streams of the late workers, always from the owner that has most live sessions."""
        candidates: defaultdict[str, list[Stream]] = defaultdict(list)
        for report in reports:
            seconds_left = max(report.overloaded_since + _CATCH_UP_SECONDS - report.heard_at, 1)
            kept = report.carried / max(1 + report.delays.seconds / seconds_left, _LEAST_PACE)
            self._excess += max(report.sessions - max(kept, _LEAST_KEPT * report.sessions), 0)
            report.ended_at = self._clock()
            for stream in self._open(report.delays):
                candidates[stream.owner].append(stream)
        if self._excess < 0.5:
            return
        live: defaultdict[str, int] = defaultdict(int)
        all_streams = [stream for report in self._reports.values() for stream in self._open(report.delays)]
        for stream in all_streams:
            live[stream.owner] += len(stream.slots)
        for streams in candidates.values():
            streams.sort(key=lambda stream: stream.began)
        while owners := [owner for owner, streams in candidates.items() if streams]:
            stream = candidates[max(owners, key=live.__getitem__)].pop()
            count = len(stream.slots)
            if self._excess < count / 2 or sum(live.values()) - count < ALWAYS_ADMITTED:
                break
            self._excess, live[stream.owner] = self._excess - count, live[stream.owner] - count
            self._limit = sum(live.values())
            self._ended.update(self._table.key[slot] for slot in stream.slots if self._table.epoch[slot])
            self._metrics.streams_ended.inc()
            stream.is_shed = True
            stream.end(
                AtCapacity("the server has more streams than it can keep on time; try again later, or elsewhere")
            )

    def _open(self, delays: Delays) -> list[Stream]:
        return [each for number in delays.streams if (each := self._streams.get(number)) and not each.is_shed]

    def _live(self) -> int:
        return sum(each.sessions for each in self._reports.values())

    def _held(self) -> int:
        return int(np.count_nonzero(self._table.holds.count)) + self._table.opening

    def _refuse(self, model: str, count: int, cause: str) -> None:
        self._metrics.streams_refused.inc(count)
        message = f"the server has no capacity for {count} more of {model!r}: {cause}"
        raise AtCapacity(f"{message}; try again later, or on another replica")
