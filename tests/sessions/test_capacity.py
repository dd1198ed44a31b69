"""Which streams are admitted and which are ended. The clock and every delay are given, so nothing depends on speed."""

from types import SimpleNamespace

import numpy as np
import pytest

from qlstm.api.timing import Pace
from qlstm.sessions.capacity import ALWAYS_ADMITTED, Capacity
from qlstm.sessions.errors import AtCapacity
from qlstm.sessions.holds import Stream
from qlstm.sessions.limits import Limits
from qlstm.sessions.messages import REVIEW_SECONDS, Delays, Key
from qlstm.sessions.metrics import Metrics
from qlstm.sessions.table import SessionTable


class Server:
    """It serves `carried` sessions in real time. With more, they all fall behind."""

    def __init__(self, carried=400, max_streams=None):
        self.table, self.streams, self.ended = SessionTable(Limits(max_sessions=4096)), {}, []
        self.carried, self.now, self.behind, self.count = carried, 0.0, 0.0, 0
        self.capacity = Capacity(self.table, self.streams, Metrics(), max_streams, lambda: self.now)

    def open(self, count, owner=""):
        for _ in range(count):
            self.capacity.admit("m", 1)
            self.count += 1
            slot = self.table.slot_of(Key(owner, str(self.count)))
            self.table.holds.count[slot] = self.table.epoch[slot] = 1

            def end(error, number=self.count):
                self.ended.append(self.streams.pop(number))

            model = SimpleNamespace(name="m")
            self.streams[self.count] = Stream(self.count, 1, model, owner, False, end, {slot}, began=self.count)

    def run(self, seconds, silent=False, stalled=False):
        for _ in range(round(seconds / REVIEW_SECONDS)):
            self.now += REVIEW_SECONDS
            live = [] if silent else list(self.streams)
            pace = min(self.carried * (not stalled) / max(len(live), 1), 1 + self.behind / REVIEW_SECONDS)
            self.behind += REVIEW_SECONDS * (1 - pace)
            delay = (self.behind + 0.004) * bool(live)
            self.capacity.report(Delays(1, live, len(live), delay, delay / 0.02, pace))
            self.capacity.review()

    @property
    def admits(self):
        return max(self.capacity.used.values()) < 1


def test_silent_streams_take_no_capacity():
    server = Server()
    server.open(4000)
    server.run(5, silent=True)
    assert server.admits and not server.ended


@pytest.mark.parametrize("offered", [420, 600, 800, 1200])
def test_a_crowd_is_cut_to_most_of_what_fits_and_the_newest_go(offered):
    server = Server(carried=400)
    server.open(offered)
    server.run(5)
    assert 300 <= len(server.streams) <= 400 and server.behind < 0.05
    assert list(server.streams) == list(range(1, len(server.streams) + 1))


def test_new_streams_are_refused_while_live_ones_are_late():
    server = Server()
    server.open(100)
    server.run(REVIEW_SECONDS, stalled=True)
    with pytest.raises(AtCapacity):
        server.open(1)
    server.run(1)
    assert server.admits and not server.ended  # One stall ends nobody.


def test_the_owner_that_has_most_loses_streams_first():
    server = Server(carried=400)
    server.open(600, "large")
    server.open(100, "small")
    server.run(5)
    assert {stream.owner for stream in server.ended} == {"large"}


def test_an_ended_stream_comes_back_only_when_there_is_room():
    server = Server(carried=400)
    server.open(800)
    server.run(1)
    ended = [server.table.key[slot] for slot in server.ended[0].slots]
    with pytest.raises(AtCapacity):
        server.capacity.admit_again("m", ended)
    server.capacity.admit_again("m", [Key("", "1")])  # It was not ended, and has only lost its connection.
    server.run(5, silent=True)
    server.capacity.admit_again("m", ended)


def test_a_few_streams_stay_however_slow_their_model_is():
    server = Server(carried=2)
    server.open(100)
    server.run(20)
    assert len(server.streams) == ALWAYS_ADMITTED


def test_max_streams_alone_decides_and_the_gauge_follows_it():
    server = Server(carried=10, max_streams=50)
    server.open(25)
    assert server.capacity.used["streams"] == 0.5
    server.run(5)
    server.open(25)
    with pytest.raises(AtCapacity, match="--max-streams"):
        server.open(1)
    assert not server.ended and max(server.capacity.used.values()) == 1


def judged(seconds, service, period=None, window=1, lasting=3.0):
    """A caller whose frames each take `service` seconds. It sends every `period`, or else as soon as it may."""
    pace, replies, reviewed, waiting = Pace(lambda: None), [], 0.0, []
    pace.sessions = 1
    while (
        now := max(len(replies) * (period or 0), replies[-window] + 1e-4 if len(replies) >= window else 0)
    ) < lasting:
        while waiting and waiting[0][0] <= now:
            pace.answered_at, pace.answered_due = waiting.pop(0)
        if now >= reviewed + REVIEW_SECONDS:
            pace.review(now, now - reviewed, 0.0, False)
            reviewed = now
        replies.append(max([now, *replies[-1:]]) + service)
        waiting.append((replies[-1], pace.arrive(now, seconds, not waiting)))
    return pace


@pytest.mark.parametrize(
    "caller",
    [
        {"seconds": 0.02, "service": 0.003, "period": 0.02},
        {"seconds": 0.02, "service": 0.015, "period": 0.02},
        {"seconds": 0.02, "service": 0.040, "period": 0.02, "window": 16},
        {"seconds": 0, "service": 0.003, "period": 0.1},
    ],
)
def test_a_caller_that_follows_a_clock_is_live(caller):
    assert judged(**caller).is_live


@pytest.mark.parametrize("seconds", [0, 0.02, 1])
@pytest.mark.parametrize(("service", "window"), [(0.001, 1), (0.001, 16), (0.05, 1), (0.05, 16)])
def test_a_caller_that_sends_flat_out_is_not(seconds, service, window):
    pace = judged(seconds, service, window=window)
    assert pace.is_flat_out and not pace.is_live


def test_frames_that_wait_in_the_socket_count_as_late():
    pace = judged(0.02, 0.04, period=0.02, window=16)
    np.testing.assert_allclose([pace.delay, pace.progress], [1.5, 0.5], rtol=0.1)


def test_a_server_that_was_on_time_rides_out_a_stall_but_not_a_slower_machine():
    server = Server(carried=600)
    server.open(400)
    server.run(3)
    server.run(1, stalled=True)
    server.run(5)
    assert not server.ended
    server.carried = 300
    server.run(10)
    assert 200 <= len(server.streams) <= 300 and server.behind < 0.05


def test_a_live_caller_stays_live_through_a_burst_after_a_gap():
    pace = judged(0.02, 0.003, period=0.02)
    pace.review(3.0, REVIEW_SECONDS, 0.0, False)
    for frame in range(40):
        pace.arrive(3.8, 0.02, not frame)
    pace.answered_at = pace.answered_due = 3.81
    assert pace.review(3.85, REVIEW_SECONDS, 0.0, True) and not pace.must_wait
