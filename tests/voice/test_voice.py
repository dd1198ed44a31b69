"""The filter and the detector without a framework, against a real server that comes and goes."""

import asyncio
import signal
import subprocess
import sys
import threading
from contextlib import closing, contextmanager

import numpy as np
import pytest

import qlstm
from calling import HOP, LAG, RATE, WINDOW, gain, loudness, tone
from delay_proxy import delay_proxy
from qlstm.client import InvalidInput, QlstmError, UnknownModel
from qlstm.model import write_bundle
from qlstm.voice.denoiser import Denoiser
from qlstm.voice.detector import Detector
from qlstm.voice.link import Link, Target
from qlstm.voice.turns import TurnRules, Turns
from serving import reserved_port, serve, wait_until

RNG = np.random.default_rng(0)
NEVER_LATE = 60
LOCAL = 0.25  # What the stand-in for a framework's Silero says


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(gain(2), folder / "doubler.safetensors")
    write_bundle(loudness(), folder / "detector.safetensors")
    return folder


@pytest.fixture(scope="module")
def started(folder):
    with serve(folder, "--max-streams", 4) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(started):
    yield started
    wait_until(lambda: has_no_calls(started))


def has_no_calls(server):
    return not any(thread.name == "qlstm call" for thread in threading.enumerate()) and not server.metric(
        "qlstm_sessions"
    )


def near(model, url, deadline=NEVER_LATE):
    """A busy machine must not make the server seem distant."""
    target = Target(model, url, deadline=deadline)
    target.round_trip = 0
    return target


class Call:
    """Noise through the doubler. No sample is lost or repeated, and each comes out either as it was or doubled."""

    def __init__(self, denoiser):
        self.denoiser, self.owed, self.silence = denoiser, np.zeros(0, np.int16), 0

    def next_frame(self):
        frame = RNG.integers(1000, 9000, 320).astype(np.int16)
        found = np.frombuffer(self.denoiser.process(frame.tobytes()), np.int16)
        assert len(found) == 320
        self.silence, found = self.silence + (found == 0).sum(), found[found != 0]
        expected, self.owed = np.split(np.append(self.owed, frame), [len(found)])
        dry, wet = found == expected, found == 2 * expected
        assert (dry | wet).all() and self.silence <= self.denoiser.delay
        return "silent" if not len(found) else "dry" if dry.all() else "wet" if wet.all() else "both"

    def until(self, state):
        wait_until(lambda: self.next_frame() == state)


@contextmanager
def call_to(target):
    with closing(Denoiser(target, RATE)) as denoiser:
        yield Call(denoiser)


@contextmanager
def detecting(target, rate=RATE, channels=1):
    """Gives the detector, and a function from frames to the probabilities that they bring."""
    detector = Detector(target, rate, channels, lambda: lambda pcm: LOCAL if len(pcm) == WINDOW else None)

    async def judge(frames, flush):
        for frame in frames:
            await detector.feed(frame)
        if flush:
            await detector.flush()
        return [detector.judged.popleft()[1] for _ in range(len(detector.judged))]

    with asyncio.Runner() as runner:
        yield detector, lambda frames, flush=False: runner.run(judge(frames, flush))


def cut_anywhere(audio, count):
    data, cuts = audio.tobytes(), np.sort(np.random.default_rng(count).integers(0, audio.nbytes, count)).tolist()
    return [data[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(data)], strict=True)]


@pytest.mark.parametrize("rate, channels", [(16000, 1), (8000, 1), (11025, 1), (16000, 2), (44100, 2), (48000, 1)])
def test_frames_cut_anywhere_give_the_calls_audio(server, rate, channels):
    audio = RNG.integers(-5000, 5000, (rate // 2, 1)).astype(np.int16) * np.int16([1, -1][:channels])
    frames = cut_anywhere(audio, 150)
    with closing(Denoiser(near("doubler", server.url), rate, channels)) as denoiser:
        found = [denoiser.process(frame) for frame in frames]
    with qlstm.Client(server.url) as client, client.call(filter="doubler", sample_rate=rate, channels=channels) as call:
        call.send(audio.tobytes())
        expected = np.frombuffer(call.receive(), np.int16)
    assert list(map(len, found)) == list(map(len, frames)) and expected.std() > audio.std() / 2
    assert np.abs(np.frombuffer(b"".join(found), np.int16) - expected).max() <= 2  # Floats round by batch.
    assert denoiser.delay == call.delay and (rate != RATE or call.delay == LAG + HOP)


def test_a_call_that_begins_within_a_sample_stays_lined_up(server):
    audio = RNG.integers(1000, 9000, 4000).astype(np.int16)
    with closing(Denoiser(near("doubler", server.url), RATE)) as denoiser:
        found = denoiser.process(audio.tobytes()[:2001])
        denoiser.close()
        found += denoiser.process(audio.tobytes()[2001:])
    clean = np.frombuffer(found, np.int16)[denoiser.delay :]
    assert (clean[1001:] == 2 * audio[1001 : len(clean)]).all()


def test_strength_changes_in_a_call_and_holds_for_the_next(server):
    with call_to(near("doubler", server.url)) as call:
        call.until("wet")
        call.denoiser.strength = 0
        call.until("dry")
        call.denoiser.close()
        assert {call.next_frame() for _ in range(10)} == {"dry"} and not call.denoiser.link.fault


def test_a_distant_server_adds_delay_and_no_outage(server):
    with delay_proxy(server.address, 0.06) as proxy, call_to(Target("doubler", proxy.url, deadline=1)) as call:
        assert {call.next_frame() for _ in range(50)} == {"silent", "wet"}
        assert call.denoiser.delay >= LAG + HOP + 0.06 * RATE


def test_a_server_that_becomes_distant_adds_delay_and_no_outage(server):
    with delay_proxy(server.address, 0) as proxy, call_to(near("doubler", proxy.url, deadline=1)) as call:
        call.until("wet")
        proxy.seconds = 0.1
        assert {call.next_frame() for _ in range(40)} == {"silent", "wet"}


def test_answers_that_stay_slower_than_the_audio_are_an_outage_and_a_hiccup_is_nothing():
    class Socket:
        def close(self):
            pass

    link = Link(near("doubler", "http://127.0.0.1:1", deadline=0.2), "filter", RATE, 1)
    link.socket = Socket()
    assert not any(link.note_wait(waited, 0.02) for waited in [0.19, *[0.001] * 5] * 10)
    assert sum(link.note_wait(0.12, 0.02) for _ in range(20)) == 2 and link.fault and link.socket is None


def test_a_call_outlives_a_server_that_is_absent_and_then_killed(folder, caplog, monkeypatch):
    monkeypatch.setattr("qlstm.voice.denoiser.IDLE_SECONDS", NEVER_LATE)
    monkeypatch.setattr("qlstm.voice.link.LONGEST_PAUSE", 0.25)
    with reserved_port() as port, call_to(near("doubler", url := f"http://127.0.0.1:{port}")) as call:
        near("doubler", url).check("filter")
        caplog.clear()
        with detecting(near("detector", url)) as (detector, judge):
            for outage in (1, 2):
                call.until("dry")
                assert {call.next_frame() for _ in range(20)} == {"dry"}
                assert judge([bytes(1024)] * 3) == [LOCAL] * 3
                assert detector.new_fault() and not detector.new_fault()
                assert caplog.text.count("without the server's doubler") == outage
                with serve(folder, port=port) as server:
                    call.until("wet")
                    wait_until(lambda: judge([bytes(1024)]) == [0])
                    assert not detector.new_fault() and not call.denoiser.link.fault
                    server.process.kill()
                    server.process.wait()
        assert call.denoiser.delay == LAG + HOP


def test_a_frozen_server_costs_one_deadline(server, monkeypatch):
    with call_to(near("doubler", server.url, deadline=0.5)) as call:
        call.until("wet")
        server.process.send_signal(signal.SIGSTOP)
        try:
            call.until("dry")
            with monkeypatch.context() as patch:
                patch.setattr(Link, "next_message", lambda *_: pytest.fail("it waited again"))
                assert {call.next_frame() for _ in range(50)} == {"dry"}
            assert "0.5 s late" in str(call.denoiser.link.fault)
        finally:
            server.process.send_signal(signal.SIGCONT)
        call.until("wet")


def test_a_call_waits_for_room_without_stalling(server):
    with qlstm.Client(server.url) as client, client.packed("doubler") as others:
        handles = others.open(4).check().handles
        with call_to(near("doubler", server.url)) as call:
            assert call.next_frame() == "dry" and call.denoiser.link.fault.code == "at_capacity"
            others.delete(handles)
            call.until("wet")


def test_a_filter_that_nobody_closes_lets_go_and_can_go_on(server, monkeypatch):
    monkeypatch.setattr("qlstm.voice.denoiser.IDLE_SECONDS", 0.3)
    call = Call(Denoiser(near("doubler", server.url), RATE))
    for _ in range(2):
        call.until("wet")
        wait_until(lambda: has_no_calls(server))


def test_a_program_ends_without_closing_its_filter(server):
    program = f"""
from qlstm.voice.denoiser import Denoiser, Target
denoiser = Denoiser(Target("doubler", "{server.url}", deadline=60), 16000)
denoiser.process(bytes(640))
assert denoiser.delay
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


@pytest.mark.parametrize("distance", [0, 0.06])
@pytest.mark.parametrize("rate, channels", [(16000, 1), (8000, 1), (44100, 1), (48000, 2)])
def test_each_window_gets_its_own_probability(server, rate, channels, distance):
    levels = np.array([0.1, 0.4, 0.2, 0.3] * 3)
    samples = np.concatenate([tone(1000, rate, 0.032, level) for level in levels])
    audio = (samples * 32768).astype(np.int16)[:, None] * np.int16([1, -1][:channels])
    with delay_proxy(server.address, distance) as proxy:
        target = Target("detector", proxy.url, deadline=NEVER_LATE)
        target.round_trip = distance
        with detecting(target, rate, channels) as (detector, judge):
            found = judge(cut_anywhere(audio, 30), flush=True)
            assert not detector.new_fault()
    assert len(found) == len(levels) and found[:-1] == pytest.approx(5 * levels[:-1] ** 2, abs=0.02)


def test_the_local_detector_takes_any_rate_and_channels():
    with reserved_port() as port, detecting(near("detector", f"http://127.0.0.1:{port}"), 48000, 2) as (_, judge):
        found = judge(cut_anywhere(np.zeros((10 * 1536, 2), np.int16), 20))
    assert len(found) == 10 and found[3:] == [LOCAL] * 7


@pytest.mark.parametrize(
    "role, model, kind",
    [("filter", "detector", InvalidInput), ("detect", "doubler", InvalidInput), ("filter", "x", UnknownModel)],
)
def test_a_wrong_model_is_an_error_at_the_start(server, role, model, kind):
    with pytest.raises(kind, match=repr(model)):
        near(model, server.url).check(role)


def test_a_refused_detector_raises_once_and_is_not_deaf(server):
    with detecting(near("x", server.url)) as (_, judge):
        with pytest.raises(QlstmError, match="'x'"):
            judge([bytes(1024)])
        assert judge([bytes(1024)]) == [LOCAL] * 2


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
