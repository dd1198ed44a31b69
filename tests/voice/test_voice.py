"""The filter and the detector without a framework, against a real server that comes and goes."""

import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest

import qlstm
from port_models import HOP, LAG, RATE, doubler
from qlstm.client import InvalidInput, Stream
from qlstm.model import Model, write_bundle
from qlstm.voice.denoiser import Denoiser
from qlstm.voice.detector import Detector
from qlstm.voice.link import Target
from qlstm.voice.turns import TurnRules, Turns
from random_models import random_integer_dense, random_integer_lstm
from serving import reserved_port, serve, wait_until

RNG = np.random.default_rng(0)
LSTM = random_integer_lstm(RNG, 512, 8)
DETECTOR = Model([LSTM, random_integer_dense(RNG, LSTM.output, 1)], sample_rate=RATE)
NEVER_LATE = 60


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(doubler(), folder / "doubler.safetensors")
    write_bundle(DETECTOR, folder / "detector.safetensors")
    return folder


@pytest.fixture(scope="module")
def started(folder):
    with serve(folder, "--max-streams", 2) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(started):
    yield started
    wait_until(lambda: not any(thread.name.startswith("qlstm ") for thread in threading.enumerate()))
    assert started.metric("qlstm_sessions") == 0


class Call:
    """Noise through the doubler. Each sample must come out after the delay, either as it was or doubled."""

    def __init__(self, denoiser):
        self.denoiser, self.sent = denoiser, np.zeros(RATE, np.int16)

    def next_frame(self):
        frame = RNG.integers(1000, 9000, 320).astype(np.int16)
        before, self.sent = self.denoiser.delay, np.append(self.sent, frame)
        found = np.frombuffer(self.denoiser.process(frame.tobytes()), np.int16)
        expected = self.sent[: len(self.sent) - self.denoiser.delay][-320:]
        inserted = self.denoiser.delay - before
        assert len(found) == 320 and not found[:inserted].any() and not (before and inserted)
        dry, wet = (found == expected)[inserted:], (np.abs(found - 2 * expected) <= 1)[inserted:]
        assert (dry | wet).all()
        return "dry" if dry.all() else "wet" if wet.all() else "both"

    def until(self, state):
        wait_until(lambda: self.next_frame() == state)


@contextmanager
def call_to(url, deadline=NEVER_LATE, model="doubler"):
    denoiser = Denoiser(Target(model, url, deadline=deadline), RATE)
    with closing(denoiser.link):
        yield Call(denoiser)


@pytest.mark.parametrize(
    "rate, channels", [(16000, 1), (8000, 1), (11025, 1), (22050, 1), (24000, 1), (44100, 2), (48000, 2)]
)
def test_frames_of_any_length_give_the_models_audio_after_one_delay(server, rate, channels):
    rng = np.random.default_rng(rate)
    audio = rng.integers(-5000, 5000, (rate // 2, channels)).astype(np.int16)
    frames = np.split(audio, np.sort([0, *rng.integers(0, len(audio), 150)]))
    denoiser = Denoiser(Target("doubler", server.url, deadline=NEVER_LATE), rate, channels)
    with closing(denoiser.link):
        found = [denoiser.process(frame.tobytes()) for frame in frames]
    with qlstm.Client(server.url) as client, client.stream("doubler", sample_rate=rate, channels=channels) as stream:
        clean = stream.chunk(audio).reshape(-1, channels)[stream.lag :]
    assert [len(each) for each in found] == [frame.nbytes for frame in frames]
    expected = np.pad(clean, ((denoiser.delay, 0), (0, 0)))[: len(audio)].ravel()
    assert np.abs(np.frombuffer(b"".join(found), np.int16) - expected).max() <= 1  # Floats round by batch.
    assert denoiser.delay == LAG + HOP if rate == RATE else denoiser.delay < 0.06 * rate


def test_a_call_outlives_a_server_that_is_absent_and_then_killed(folder, tmp_path, caplog):
    with reserved_port() as port, call_to(url := f"http://127.0.0.1:{port}") as call:
        detector, window = Detector(Target("detector", url, deadline=NEVER_LATE), RATE), bytes(1024)
        with closing(detector.link):
            for outage in (1, 2):
                call.until("dry")
                assert {call.next_frame() for _ in range(20)} == {"dry"}
                assert [detector.probability(window) for _ in range(3)] == [0, 0, 0]
                assert detector.new_fault() and not detector.new_fault()
                assert caplog.text.count("goes on without doubler") == outage
                with serve(folder, "--state", tmp_path / "state.db", port=port) as server:
                    call.until("wet")
                    wait_until(lambda: detector.probability(window) != 0)
                    assert not detector.new_fault() and not call.denoiser.link.fault
                    assert server.metric("qlstm_sessions") == 2  # Not those from before the kill as well
                    server.process.kill()
                    server.process.wait()


def test_a_frozen_server_costs_one_deadline(server, monkeypatch):
    with call_to(server.url, deadline=0.5) as call:
        call.until("wet")
        server.process.send_signal(signal.SIGSTOP)
        try:
            call.until("dry")
            with monkeypatch.context() as patch:
                patch.setattr("concurrent.futures.Future.result", lambda *_: pytest.fail("it waited again"))
                assert {call.next_frame() for _ in range(50)} == {"dry"}
            assert "0.5 s late" in str(call.denoiser.link.fault)
            time.sleep(2.2)  # The thread gives up too, and leaves its session behind.
        finally:
            server.process.send_signal(signal.SIGCONT)
        call.until("wet")


def test_answers_that_are_slower_than_the_audio_do_not_pile_up(server, monkeypatch):
    with call_to(server.url, deadline=0.5) as call:
        call.until("wet")
        chunk = Stream.chunk
        monkeypatch.setattr(Stream, "chunk", lambda *arguments: time.sleep(0.12) or chunk(*arguments))
        assert "dry" in (call.next_frame() for _ in range(8))


def test_a_call_waits_for_room_without_stalling(server):
    with qlstm.Client(server.url) as client, client.packed("doubler") as others:
        handles = others.open(2).check().handles
        with call_to(server.url) as call:
            assert call.next_frame() == "dry" and call.denoiser.link.fault.code == "at_capacity"
            others.delete(handles)
            call.until("wet")


def test_a_program_that_ends_deletes_its_session(server):
    program = f"""
from qlstm.voice.denoiser import Denoiser, Target
denoiser = Denoiser(Target("doubler", "{server.url}", deadline=60), 16000)
denoiser.process(bytes(640))
assert denoiser.delay
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)
    assert server.metric("qlstm_sessions") == 0


def test_the_detector_gives_each_steps_output(server):
    audio = RNG.integers(-9000, 9000, (12, 512)).astype(np.int16)
    detector = Detector(Target("detector", server.url, deadline=NEVER_LATE), RATE)
    with closing(detector.link), qlstm.Client(server.url) as client:
        found = [detector.probability(window.tobytes()) for window in audio]
        assert found == client.infer("detector", audio).ravel().tolist() and len(set(found)) > 1


@pytest.mark.parametrize(
    "kind, model, cause",
    [(Denoiser, "detector", "gives no audio"), (Detector, "doubler", "no single probability"), (Denoiser, "x", "'x'")],
)
def test_a_wrong_model_is_named(server, kind, model, cause):
    with closing(kind(Target(model, server.url), RATE).link) as link:
        wait_until(lambda: link.fault)
        assert cause in str(link.fault)


@pytest.mark.parametrize("options", [{"url": "localhost"}, {"deadline": 0}, {"deadline": np.nan}, {"api_key": ""}])
def test_bad_options_are_refused_before_the_call(options):
    with pytest.raises(InvalidInput):
        Target(**{"model": "dtln", "url": "http://127.0.0.1:1", **options})


def test_turns_ignore_blips_and_keep_their_audio():
    turns = Turns(TurnRules(min_speech=0.05, min_silence=0.09, padding=0.064))
    probabilities = [0, 0.9, 0.4, 0, 0, 0.6, 0.6, 0.4, 0.1, 0.1, 0.4, 0.3, 0, 0, 0, 0.9, 0.9]
    changes = [
        (index, turns.speaking, list(turns.audio), round(turns.duration, 3))
        for index, probability in enumerate(probabilities)
        if turns.add(bytes([index]), probability)
    ]
    assert changes == [
        (6, True, [3, 4, 5, 6], 0.064),
        (13, False, list(range(3, 14)), 0.096),
        (16, True, [13, 14, 15, 16], 0.064),
    ]


def test_an_endless_turn_keeps_bounded_audio():
    turns = Turns(TurnRules(padding=0, max_speech=1))
    assert sum(turns.add(b"x", 1) for _ in range(1000)) == 1 and len(turns.audio) == 32
