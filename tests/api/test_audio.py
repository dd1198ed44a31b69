"""/v1/audio: calls on a WebSocket, and files in a POST."""

import io
import json
import socket
import struct
from contextlib import ExitStack

import numpy as np
import pytest
import soundfile
from websockets.exceptions import ConnectionClosed, InvalidStatus

from calling import HOP, LAG, RATE, WINDOW, call_to, gain, loudness, tone
from qlstm import reference, wire
from qlstm.api.audio.formats import Converter, encoding
from qlstm.model import Model, write_bundle
from random_models import random_integer_dense, random_integer_lstm
from redis_server import RedisServer
from serving import error_of, serve, wait_until
from streaming import SMALL

_LSTM = random_integer_lstm(np.random.default_rng(0), WINDOW, 8)
INTEGER_DETECTOR = Model([_LSTM, random_integer_dense(np.random.default_rng(0), _LSTM.output, 1)], sample_rate=RATE)
MODELS = {"same": gain(1), "half": gain(0.5), "loud": loudness(), "integer": INTEGER_DETECTOR, "small": SMALL}
NOISE = np.random.default_rng(0).integers(-9000, 9000, (9000, 2), np.int16) * 2
# Speech from 0.32 to 0.96 s with a short pause, a click, and speech from 2.24 s to the end
SPEECH = np.concatenate([tone(500, RATE, 0.032 * n) * (i % 2) for i, n in enumerate([10, 8, 4, 8, 20, 1, 19, 10.5])])
TURNS = [{"start": 0.32, "end": 0.96}, {"start": 2.24, "end": 2.576}]
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        write_bundle(model, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def started(folder):
    with serve(folder) as server:
        yield server


@pytest.fixture
def server(started):
    yield started
    wait_until(lambda: started.metric("qlstm_sessions") == started.metric("qlstm_pool_rows_used") == 0)
    wait_until(lambda: started.metric("qlstm_stream_connections") == started.metric("qlstm_stream_bytes") == 0)
    assert "Traceback" not in started.log


def turns_of(events):
    times = [event["time"] for event in events if event["type"].startswith("speech")]
    return [{"start": start, "end": end} for start, end in zip(times[::2], times[1::2], strict=True)]


def decibels(signal, beside):
    return 10 * np.log10(np.mean(np.square(signal, dtype=float)) / np.mean(np.square(beside, dtype=float)) + 1e-30)


def refusal(server, options=None, **query):
    with pytest.raises(InvalidStatus) as refused, call_to(server, options, **query):
        pass
    return refused.value.response.status_code, json.loads(refused.value.response.body)


def wav_of(samples, rate, subtype="PCM_16", kind="WAV"):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


@pytest.mark.parametrize("seed", range(3))
def test_busy_calls_get_their_own_audio_however_it_is_cut(server, seed):
    rng = np.random.default_rng(seed)
    with ExitStack() as stack:
        sent = []
        for channels in (1, 1, 1, 2, 2):
            call = stack.enter_context(call_to(server, filter="half", sample_rate=RATE, channels=channels))
            samples = rng.permutation(NOISE)[:, :channels]
            cuts = np.sort(rng.integers(0, samples.nbytes, rng.choice([0, 10, 400])))
            sent.append((call, samples, call.send(samples.tobytes(), cuts)))
        for call, samples, sizes in sent:
            output = np.frombuffer(call.finish(), np.int16).reshape(-1, samples.shape[1])
            assert call.ready["delay"] == LAG + HOP and [len(reply) for reply in call.replies[:-1]] == sizes
            same(output, np.concatenate([0 * samples[: LAG + HOP], samples // 2]))


@pytest.mark.parametrize("rate", [8000, 11025, RATE, 44100])
def test_a_caller_that_waits_for_each_reply_gets_it(server, rate):
    rng = np.random.default_rng(rate)
    with call_to(server, filter="same", sample_rate=rate) as call:
        for size in [*rng.integers(0, 700, 60), *[1] * (4 * HOP * rate // RATE)]:
            call.connection.send(bytes(size))
            assert call.receive() == bytes(size)


@pytest.mark.parametrize("rate", [8000, 11025, 22050, 24000, 44100, 48000])
def test_resampled_audio_lines_up_and_is_at_most_5_ms_later_each_way(server, rate):
    samples = (tone(440, rate) + tone(3300, rate)) * np.hanning(len(tone(1, rate))).astype(np.float32)
    with call_to(server, filter="same", sample_rate=rate, encoding="float32") as call:
        assert decibels(call.run(samples, 137) - samples, samples) < -55
        assert call.ready["delay"] / rate <= (LAG + HOP) / RATE + 0.01


@pytest.mark.parametrize(("rate_in", "rate_out"), [(8000, 16000), (16000, 8000), (48000, 16000), (44100, 16000)])
def test_aliases_are_60_db_down(rate_in, rate_out):
    converter = Converter(encoding("float32"), rate_in, rate_out)
    for hertz in np.arange(100, rate_in / 2, 50):
        track = converter.new_track()
        track.data += (sent := tone(hertz, rate_in, 0.2)).tobytes()
        output = converter.read([track], [converter.available(track)])[rate_out // 50 :][: rate_out // 10]
        spectrum = np.fft.rfft(output)
        if hertz < rate_out / 2:
            spectrum[round(hertz / 10)] = 0
        assert decibels(np.fft.irfft(spectrum), sent) < -60, hertz


@pytest.mark.parametrize(("name", "subtype"), [("mulaw", "ULAW"), ("alaw", "ALAW")])
def test_telephone_audio(server, name, subtype):
    raw = {"samplerate": 8000, "subtype": subtype, "format": "RAW"}
    soundfile.write(file := io.BytesIO(), samples := tone(700, 8000), **raw)
    with call_to(server, filter="half", sample_rate=8000, encoding=name.upper()) as call:
        codes = call.run(np.frombuffer(file.getvalue(), np.uint8), 160)
        assert call.ready["delay"] <= 0.045 * 8000
    output = soundfile.read(io.BytesIO(codes.tobytes()), channels=1, **raw)[0]
    assert decibels(output - samples / 2, samples / 2) < -30


def test_strength_mixes_the_input_in_and_can_change(server):
    with call_to(server, filter="half", sample_rate=RATE, channels=2, strength=0) as call:
        call.connection.send(NOISE.tobytes())
        call.receive()
        for ignored in ('{"event": "start"}', "hello", "[1]", '{"type": 3}', "[" * 5000):
            call.connection.send(ignored)
        call.tell(type="set", strength=2)
        assert call.receive()["code"] == "invalid_field"
        call.tell(type="set", strength=0.5)
        output = call.run(NOISE)
    same(output[:8000], NOISE[:8000])
    np.testing.assert_allclose(output[len(NOISE) :], NOISE * 0.75, atol=0.5)


@pytest.mark.parametrize("more", [{}, {"filter": "same"}])
@pytest.mark.parametrize("rate", [RATE, 48000])
def test_turns_and_probabilities(server, rate, more):
    samples = wire.to_pcm(SPEECH).repeat(rate // RATE)
    with call_to(server, detect="loud", sample_rate=rate, probabilities="true", **more) as call:
        call.run(samples, 211)
    values = [event for event in call.events if event["type"] == "probability"]
    assert [event["time"] for event in values] == [round(0.032 * n, 3) for n in range(81)]
    np.testing.assert_allclose([values[n]["value"] for n in (3, 13)], [0, 0.8], atol=0.01)
    assert turns_of(call.events) == TURNS and bool(call.replies) == bool(more)


def test_the_detector_hears_the_filters_output_and_channels_that_cancel(server):
    stereo = wire.to_pcm(np.stack([SPEECH, -SPEECH], 1))
    for more, turns in (({}, TURNS), ({"filter": "half"}, []), ({"filter": "half", "threshold": 0.125}, TURNS)):
        with call_to(server, detect="loud", sample_rate=RATE, channels=2, **more) as call:
            call.run(stereo)
            assert [turn["start"] for turn in turns_of(call.events)] == [turn["start"] for turn in turns]


def test_an_integer_detector_is_exact(server):
    samples = NOISE[: 17 * WINDOW, 0]
    with call_to(server, detect="integer", sample_rate=RATE, probabilities=1) as call:
        call.run(samples)
    codes = reference.run(INTEGER_DETECTOR, INTEGER_DETECTOR.encode(samples.reshape(1, -1, WINDOW)))
    values = [event["value"] for event in call.events if "value" in event]
    np.testing.assert_allclose(values, INTEGER_DETECTOR.decode(codes, True).ravel(), atol=1e-6)


@pytest.mark.parametrize(
    ("query", "status", "words"),
    [
        ({"filter": "same", "sample_rate": None}, 422, "no sample_rate"),
        ({}, 422, "names no model"),
        ({"filter": "same", "samplerate": 1}, 422, "unknown parameter 'samplerate'"),
        ({"filter": "same", "encoding": "opus"}, 422, "'mulaw'"),
        ({"filter": "same", "strength": "nan"}, 422, "strength"),
        ({"filter": "same", "channels": 9}, 422, "channels"),
        ({"filter": "same", "sample_rate": 8}, 422, "cannot resample"),
        ({"filter": "same", "sample_rate": 44101}, 422, "cannot resample"),
        ({"filter": "loud"}, 422, "such as dtln"),
        ({"filter": "small"}, 422, "such as dtln"),
        ({"filter": "same", "detect": "same"}, 422, "such as silero-vad"),
        ({"detect": "none\r\nX: y"}, 404, "no model"),
    ],
)
def test_a_bad_query_is_refused_before_the_upgrade(server, query, status, words):
    found, fields = refusal(server, **{name: v for name, v in ({"sample_rate": RATE} | query).items() if v is not None})
    assert found == status and words in fields["error"]


@pytest.mark.parametrize(
    ("name", "data", "code"),
    [("pcm", wav_of(NOISE, RATE), "wrong_type"), ("float32", np.float32([0, 0, 0, np.nan]).tobytes(), "out_of_range")],
    ids=["header", "NaN"],
)
def test_what_is_no_audio_ends_the_call_with_an_error(server, name, data, code):
    with call_to(server, detect="loud", sample_rate=RATE, encoding=name) as call:
        call.send(data, [5])
        assert call.receive()["code"] == code
        with pytest.raises(ConnectionClosed) as closed:
            call.receive()
        assert closed.value.rcvd.code == 1008


def test_calls_that_end_in_any_way_leave_nothing(server):
    """The fixture checks that."""
    head = (
        b"GET /v1/audio?filter=same&detect=loud&sample_rate=8000 HTTP/1.1\r\nHost: localhost\r\nUpgrade: websocket\r\n"
    )
    head += b"Connection: Upgrade\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n"
    audio = (b"\x82\xfe\x01\x40" + bytes(324)) * 30
    for number in range(60):
        with socket.create_connection(server.address, 60) as peer:
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", number % 2, 0))
            peer.sendall(head)
            if number % 3:
                assert peer.recv(12) == b"HTTP/1.1 101"
                peer.sendall(audio[: 163 * number] + b"\x82\x00" * (number % 5 == 0))


def test_keys_and_limits(folder):
    query = {"filter": "same", "sample_rate": RATE}
    with serve(folder, "--max-streams", 2, env={"QLSTM_API_KEY": "right-key-0123456789"}) as server:
        assert refusal(server, **query)[0] == refusal(server, {"subprotocols": ["bearer", "no"]}, **query)[0] == 401
        header = {"additional_headers": {"Authorization": "Bearer right-key-0123456789"}, "subprotocols": ["audio.x"]}
        browser = {"subprotocols": ["bearer", "right-key-0123456789"]}
        with call_to(server, header, **query) as first, call_to(server, browser, **query) as second:
            assert (first.connection.subprotocol, second.connection.subprotocol) == ("audio.x", "bearer")
            status, fields = refusal(server, header, **query)
            assert (status, fields["code"]) == (429, "at_capacity")
            server.process.terminate()
            assert first.receive()["code"] == "unavailable"
        assert server.process.wait(40) == 0


def test_calls_beyond_the_resident_ones_keep_their_state(folder):
    with serve(folder, "--max-resident", 2) as server, ExitStack() as stack:
        calls = [stack.enter_context(call_to(server, filter="half", sample_rate=RATE)) for _ in range(5)]
        for piece in np.split(NOISE[:, 0], 9):
            for call in calls:
                call.connection.send(piece.tobytes())
                call.receive()
        for call in calls:
            same(np.frombuffer(call.finish(), np.int16)[LAG + HOP :], NOISE[:, 0] // 2)


def test_a_call_needs_no_store(folder, tmp_path):
    with RedisServer(tmp_path / "redis") as redis, serve(folder, "--state", redis.url) as server:
        with call_to(server, filter="half", sample_rate=RATE) as before:
            assert server.http.get("/v1/sessions").json()["sessions"] == []
            redis.kill()
            wait_until(lambda: server.http.get("/readyz").status_code == 503)
            same(before.run(NOISE[:, 0]), NOISE[:, 0] // 2)
        with call_to(server, filter="half", sample_rate=RATE) as during:
            same(during.run(NOISE[:, 0]), NOISE[:, 0] // 2)


@pytest.mark.parametrize(("subtype", "kind"), [("PCM_16", "WAV"), ("FLOAT", "WAV"), ("PCM_16", "FLAC")])
def test_a_file_comes_back_cleaned(server, subtype, kind):
    samples = np.tile(NOISE, (9, 1)) / 32768
    response = server.http.post("/v1/audio?filter=half", content=wav_of(samples, RATE, subtype, kind))
    assert response.headers["content-type"] == "audio/wav"
    with soundfile.SoundFile(io.BytesIO(response.content)) as file:
        assert (file.samplerate, file.subtype) == (RATE, subtype)
        np.testing.assert_allclose(file.read(), samples / 2, atol=1 / 32768)


def test_samples_without_a_header_come_back_without_one(server):
    response = server.http.post(f"/v1/audio?filter=half&sample_rate={RATE}&channels=2", content=NOISE.tobytes())
    assert response.content == (NOISE // 2).tobytes()


@pytest.mark.parametrize("more", ["", "&filter=same"])
def test_a_files_speech_is_found(server, more):
    found = server.http.post(f"/v1/audio?detect=loud&probabilities=true{more}", content=wav_of(SPEECH, RATE)).json()
    assert found["speech"] == TURNS and len(found["probabilities"]) == 81


@pytest.mark.parametrize(
    ("query", "body", "words"),
    [
        ("filter=same", b"", "empty"),
        ("filter=same", b"words", "expected a WAV"),
        ("filter=same&sample_rate=8000", wav_of(NOISE, RATE), "the file's is 16000"),
        ("filter=same&sample_rate=8000", b"odd", "whole samples"),
        ("filter=same", wav_of(np.full(9, np.nan), RATE, "FLOAT"), "NaN"),
        ("filter=same&filter=half", wav_of(NOISE, RATE), "twice"),
        ("", wav_of(NOISE, RATE), "names no model"),
    ],
    ids=range(7),
)
def test_a_bad_file_is_explained(server, query, body, words):
    assert words in error_of(server.http.post(f"/v1/audio?{query}", content=body), 422)["error"]


def test_a_get_without_upgrade_says_so(server):
    assert error_of(server.http.get("/v1/audio"), 426)["code"] == "upgrade_required"
