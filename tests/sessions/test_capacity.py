"""Which new streams are admitted. The clock and every measurement are given, so nothing depends on speed."""

from types import SimpleNamespace

import numpy as np
import pytest

from qlstm.sessions.capacity import ALWAYS_ADMITTED, OWN_LOOP, RESERVE_SECONDS, Capacity
from qlstm.sessions.errors import Overloaded
from qlstm.sessions.limits import Limits
from qlstm.sessions.table import SessionTable

RATE = 50  # Steps a second in real time
ROOM = 100  # Streams that fit


class Server:
    def __init__(
        self, step_seconds=0.8 / (ROOM + 0.5) / RATE, frame_seconds=0.0, sample_rate=16000, state=0, **options
    ):
        described = SimpleNamespace(sample_rate=sample_rate, inputs=[SimpleNamespace(shape=(320,))], state_bytes=state)
        described.input = described.output = SimpleNamespace(nbytes=4)
        self.model = SimpleNamespace(name="m", model=described, step_seconds=step_seconds)
        self.table, self.now, self.count = SessionTable(Limits(max_sessions=4096)), 100.0, 0
        self.capacity = Capacity(
            self.table, lambda: [self.model], lambda: frame_seconds, clock=lambda: self.now, **options
        )

    def open(self, count=1, already_held=0, new=True):
        slots = np.arange(self.count, self.count + count)
        self.capacity.admit(self.model, slots, slots[: count * new], already_held)
        self.table.set_model(slots, self.model)
        self.table.held[slots] = 1
        self.count += count

    def dial(self, callers):
        """How many are admitted."""
        for admitted in range(callers):
            try:
                self.open()
            except Overloaded as error:
                assert (error.code, error.status) == ("at_capacity", 429) and "try again" in str(error)
                return admitted
        return callers

    def run(self, seconds, pace=1.0, streams=slice(None), meanwhile=lambda: None):
        for _ in range(int(seconds)):
            self.table.step[: self.count][streams] += int(pace * RATE)
            self.now += 1
            meanwhile()
            self.capacity.survey()


def test_callers_that_all_connect_before_they_speak_are_counted_once():
    server = Server()
    assert server.dial(2 * ROOM) == ROOM
    for pace, seconds in [(0, 3), (0.2, 1), (1, 2 * RESERVE_SECONDS)]:
        server.run(seconds, pace)
        assert server.dial(1) == 0
        assert server.capacity.used["device"] == pytest.approx(1, abs=0.01)


def test_streams_that_end_or_stay_idle_give_their_room_back():
    server = Server()
    server.dial(ROOM)
    server.table.held[:10] = 0
    server.run(1, pace=0)
    assert server.dial(ROOM) == 10
    server.run(RESERVE_SECONDS + 1, streams=slice(10, 40))
    assert server.dial(ROOM) == ROOM - 30


@pytest.mark.parametrize(("worker", "has_room"), [(OWN_LOOP, True), (1, False)])
def test_a_frames_time_in_the_engine_counts_twice_if_another_process_has_its_socket(worker, has_room):
    server = Server()
    server.capacity.note_loop(worker, 0.0, 0.0)
    server.dial(ROOM // 2)
    server.run(3, meanwhile=lambda: server.capacity.note_answers(100, 0.015))
    assert server.dial(1) == has_room


def test_a_resume_is_never_refused_but_its_load_counts():
    server = Server()
    server.dial(ROOM // 2)
    server.open(ROOM, new=False)
    server.open(new=False)
    server.run(1)
    assert server.dial(1) == 0


def test_a_client_that_sends_flat_out_counts_as_real_time():
    server = Server()
    server.dial(4)
    server.run(5, pace=1000, meanwhile=lambda: server.capacity.note_answers(4, 1.0))
    assert server.dial(2 * ROOM) == ROOM - 4


def test_a_lone_packed_client_is_judged_by_what_it_has_shown():
    server = Server()
    server.open(5 * ROOM)
    server.open(5 * ROOM, already_held=5 * ROOM)
    assert server.dial(1) == 0
    server.run(1)
    with pytest.raises(Overloaded):
        server.open(2, already_held=10 * ROOM)


@pytest.mark.parametrize("workers", [1, 3])
def test_each_worker_carries_its_share_of_sockets(workers):
    server = Server(step_seconds=0.0, frame_seconds=0.8 / (ROOM + 0.1) / RATE)
    for worker in range(workers):
        server.capacity.note_loop(worker, 0.0, 0.0)
    server.open(1000)  # Packed, so no frames to speak of
    assert server.dial(1000) == workers * ROOM


def test_the_one_store_limits_streams_by_their_state_however_many_workers_there_are():
    def admitted(state):
        server = Server(step_seconds=0.0, frame_seconds=40e-6, state=state)
        for worker in range(64):
            server.capacity.note_loop(worker, 0.0, 0.0)
        return server.dial(2500), server.capacity.used["store"]

    assert admitted(2_000)[0] == 2500
    streams, used = admitted(84_000)
    assert 1000 < streams < 1200 and used == pytest.approx(1, abs=0.01)


def test_an_only_worker_also_does_the_engines_work():
    def admitted(worker):
        server = Server(step_seconds=0.0, frame_seconds=40e-6, state=10_000)
        server.capacity.note_loop(worker, 0.0, 0.0)
        return server.dial(1000)

    assert admitted(OWN_LOOP) < 0.95 * admitted(0)


def test_workers_that_do_better_than_was_measured_are_given_more():
    server = Server(step_seconds=0.0, frame_seconds=0.8 / (ROOM + 0.1) / RATE)
    server.dial(ROOM)
    server.run(2, meanwhile=lambda: server.capacity.note_loop(1, 0.6, 0.0))
    assert server.capacity.used["workers"] == pytest.approx(0.75)
    server.run(1, meanwhile=lambda: server.capacity.note_loop(1, 0.7, 0.0))  # The latest counts, and not the best.
    assert server.dial(ROOM) == 14


@pytest.mark.parametrize(("workers", "admitted"), [(1, 33), (2, 44), (4, 44)])
def test_on_a_cpu_the_workers_and_the_device_take_turns(workers, admitted):
    server = Server(frame_seconds=0.8 / (ROOM + 0.5) / RATE, shared_cores=2)
    for worker in range(workers):
        server.capacity.note_loop(worker, 0.0, 0.0)
    assert server.dial(ROOM) == admitted


@pytest.mark.parametrize(
    "be_late",
    [
        lambda capacity, seconds: capacity.note_answers(100, seconds),
        lambda capacity, seconds: capacity.note_loop(1, 0.1, seconds),
        lambda capacity, seconds: capacity.note_loop(1, 0.91 if seconds else 0.1, 0.0),
        lambda capacity, seconds: setattr(capacity, "checkpoint_age", seconds),
    ],
)
def test_a_late_server_is_full_until_it_has_been_on_time_for_a_while(be_late):
    server = Server()
    server.dial(ROOM // 2)
    server.run(2, meanwhile=lambda: be_late(server.capacity, 5.0))
    assert server.dial(1) == 0
    server.run(10, meanwhile=lambda: be_late(server.capacity, 0.0))
    assert server.dial(ROOM) == ROOM // 2


def test_callers_that_the_server_holds_back_still_count_as_real_time():
    server = Server()
    server.dial(ROOM // 2)
    server.run(2 * RESERVE_SECONDS, pace=0.1, meanwhile=lambda: server.capacity.note_answers(100, 5.0))
    assert server.dial(1) == 0


def test_a_model_without_a_sample_rate_has_no_reserve():
    server = Server(sample_rate=None)
    assert server.dial(2 * ROOM) == 2 * ROOM
    server.run(1)
    assert server.dial(1) == 0


def test_a_few_streams_are_admitted_however_slow_the_model():
    assert Server(step_seconds=1.0).dial(ROOM) == ALWAYS_ADMITTED


@pytest.mark.parametrize("limit", [3, 3 * ROOM])
def test_a_limit_set_by_hand_decides_alone(limit):
    assert Server(max_streams=limit).dial(4 * ROOM) == limit
