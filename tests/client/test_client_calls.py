"""Calls and recordings through both clients, on a server that needs a key."""
# ruff: noqa: F811

import io
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from websockets.sync.server import serve as serve_websockets

import qlstm
from calling import HOP, LAG, RATE, gain, loudness, tone
from either_client import client, connect  # noqa: F401
from qlstm.client import ConnectionFailed, InvalidInput, Unauthorized, UnexpectedReply, UnknownModel
from qlstm.model import write_bundle
from serving import serve, wait_until

KEY = "k" * 32
SPEECH = (np.pad(tone(440, RATE, 0.512), 16384) * 8192).astype(np.int16) * 4


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(gain(0.5), folder / "half.safetensors")
    write_bundle(loudness(), folder / "loud.safetensors")
    with serve(folder, "--api-key", KEY) as server:
        yield server


@pytest.fixture
def server(started, monkeypatch):
    monkeypatch.setenv("QLSTM_API_KEY", KEY)
    yield started
    wait_until(lambda: not any(thread.name == "qlstm call" for thread in threading.enumerate()))


def test_a_call_gives_audio_and_turns_in_order(client):
    with client.call(filter="half", detect="loud", sample_rate=RATE, threshold=0.1) as call:
        for start in range(0, SPEECH.nbytes, 999):
            call.send(SPEECH.tobytes()[start : start + 999])
        call.end()
        messages = list(iter(call.receive, None))
        with pytest.raises(InvalidInput, match="has ended"):
            call.send(b"00")
    audio = b"".join(each for each in messages if isinstance(each, bytes))
    assert call.id and call.delay == LAG + HOP and audio == bytes(2 * call.delay) + (SPEECH // 2).tobytes()
    events = [each for each in messages if isinstance(each, dict)]
    assert events == [{"type": "speech_start", "time": 1.024}, {"type": "speech_end", "time": 1.536}]


def test_strength_changes_and_bad_input_changes_nothing(client):
    steady = np.full(2048, 1000, np.int16)
    with client.call(filter="half", sample_rate=RATE, strength=0) as call:
        call.send(steady.tobytes())
        assert np.frombuffer(call.receive(), np.int16)[-1] == 1000
        call.set(strength=0.5)
        for mistake in (lambda: call.set(strength=2), lambda: call.send(steady)):
            with pytest.raises(InvalidInput):
                mistake()
        with pytest.raises(TimeoutError):
            call.receive(0.01)
        call.send(steady.tobytes())
        assert np.frombuffer(call.receive(), np.int16)[-1] == 750


def test_a_call_that_the_server_ends_raises_its_error(client):
    with client.call(filter="half", sample_rate=RATE, encoding="float32") as call:
        call.send(np.full(9, np.nan, np.float32).tobytes())
        for use in (call.receive, lambda: call.send(bytes(4))):
            with pytest.raises(InvalidInput, match="NaN"):
                use()


@pytest.mark.parametrize(
    ("query", "kind", "cause"),
    [
        ({"filter": "x"}, UnknownModel, "'x'"),
        ({"filter": "loud"}, InvalidInput, "dtln"),
        ({}, InvalidInput, "no model"),
    ],
)
def test_a_refusal_keeps_its_kind(client, query, kind, cause):
    with pytest.raises(kind, match=cause):
        client.call(sample_rate=RATE, **query)


def test_the_variable_is_the_default_key(connect, server, monkeypatch):
    monkeypatch.setenv("QLSTM_API_KEY", f"owner:{KEY}")
    assert connect(server.url).models()
    with pytest.raises(Unauthorized):
        connect(server.url, api_key="wrong").call(filter="half", sample_rate=RATE)
    monkeypatch.setenv("QLSTM_API_KEY", "")
    with pytest.raises(Unauthorized):
        connect(server.url).models()
    monkeypatch.setenv("QLSTM_API_KEY", "one,two")
    with pytest.raises(InvalidInput, match="several"):
        connect(server.url)


def test_one_thread_may_close_a_call_that_another_reads(server):
    with qlstm.Client(server.url) as client, ThreadPoolExecutor(1) as pool:
        with client.call(detect="loud", sample_rate=RATE) as call:
            messages = pool.submit(list, call)
            call.send(bytes(640))
        assert messages.result(60) == []
        call.close()


def test_a_server_that_hangs_up_is_a_failed_connection(connect):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=lambda: listener.accept()[0].close()).start()
        with pytest.raises(ConnectionFailed):
            connect(f"http://127.0.0.1:{listener.getsockname()[1]}", retries=0).call(filter="half", sample_rate=RATE)


def test_fragments_are_joined_and_a_strange_message_ends_the_call(connect):
    def answer(connection):
        connection.send(['{"type": "ready", "id": "a", ', '"delay": 1, "window": 0}'])
        connection.send([b"ab", b"cd"])
        connection.send("hello")

    with serve_websockets(answer, "127.0.0.1", 0) as mock:
        threading.Thread(target=mock.serve_forever).start()
        with connect(f"http://127.0.0.1:{mock.socket.getsockname()[1]}").call(filter="x", sample_rate=RATE) as call:
            assert call.receive() == b"abcd"
            with pytest.raises(UnexpectedReply):
                call.receive()


def test_a_recording_is_cleaned_or_searched(client, tmp_path):
    soundfile.write(path := tmp_path / "speech.flac", SPEECH, RATE)
    assert (soundfile.read(io.BytesIO(client.clean(path, filter="half")), dtype="int16")[0] == SPEECH // 2).all()
    assert client.clean(SPEECH.tobytes(), filter="half", sample_rate=RATE, strength=0) == SPEECH.tobytes()
    assert client.find_speech(str(path), detect="loud") == {"speech": [{"start": 1.024, "end": 1.536}]}
