"""Uploaded files are counted before they are decoded, and hold up no other owner."""

import asyncio
import io
import os
import subprocess

import numpy as np
import pytest
import soundfile

from calling import HOP, RATE, WINDOW, gain, loudness, tone
from encoded_audio import encoded
from qlstm.api.uploads import Uploads
from qlstm.model import Graph, write_bundle
from raw_sockets import raw_socket
from serving import error_of, serve, wait_until

CLEAN = "/v1/audio?filter=same"
HEAVY, LIGHT = {"authorization": "Bearer heavy-key"}, {"authorization": "Bearer light-key"}
# In place of each decoding, the helper process runs a script that notes it, and waits while there is a gate.
# While there is a file `stuck`, a recording gets no further than its first piece.
GATED = """
import os, subprocess
from qlstm.api.audio.call import Call
from qlstm.api.helper_process import HelperProcess
from qlstm.files.sound import read_sound
run = HelperProcess.run
async def gated(helper, function, *arguments):
    if function is read_sound:
        script = "cd {0}; echo >> decoded; while [ -e gate ]; do sleep 0.01; done"
        await run(helper, subprocess.call, ["sh", "-c", script])
    return await run(helper, function, *arguments)
HelperProcess.run = gated
feed = Call.feed
def feeding(call, data):
    feed(call, data)
    if os.path.exists("{0}/stuck"):
        call.take = lambda size: None
Call.feed = feeding
"""


def file_of(samples, rate=RATE, kind="FLAC", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, subtype, format=kind)
    return file.getvalue()


def silence(length, rate=RATE):
    return file_of(np.zeros(length, np.int16), rate)


def upload(file):
    head = f"POST {CLEAN} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: {HEAVY['authorization']}\r\n"
    return f"{head}Content-Length: {len(file)}\r\n\r\n".encode() + file


def hasty():
    """A detector that gives a value for every two samples."""
    graph = Graph()
    graph.output("y", graph.reduce("Add", graph.input("x", 2)).reshape(1))
    return graph.model(RATE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {"same": gain(1), "loud": loudness(), "hasty": hasty()}.items():
        write_bundle(model, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = ("--api-key", "heavy:heavy-key,light:light-key", "--max-queue-bytes", 16 << 20, "--workers", 1)
    with serve(folder, *options, prelude=GATED.format(folder)) as server:
        server.http.headers.update(LIGHT)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def decoded(folder, server):
    """Gives the number of files whose decoding has begun. A test must leave no memory or session behind."""
    (folder / "decoded").write_text("")
    yield lambda: os.path.getsize(folder / "decoded")
    (folder / "gate").unlink(missing_ok=True)
    wait_until(lambda: server.metric("qlstm_body_bytes") == server.metric("qlstm_sessions") == 0)


def test_a_long_reply_holds_every_sample(server):
    pcm = np.random.default_rng(0).integers(-30_000, 30_000, (HOP * 1001 + 1, 3), np.int16)
    reply = server.http.post(CLEAN, content=file_of(pcm))
    np.testing.assert_array_equal(soundfile.read(io.BytesIO(reply.content), dtype="int16")[0], pcm)


def test_a_long_reply_holds_every_probability(server):
    found = server.http.post("/v1/audio?detect=loud&probabilities=true", content=silence(WINDOW * 1100, 4000)).json()
    assert found["probabilities"] == [{"time": round(0.032 * index, 6), "value": 0} for index in range(4400)]


@pytest.mark.parametrize(
    ("kind", "subtype", "rate"),
    [("MP3", None, 44_100), ("OGG", "OPUS", 48_000), ("WAV", "PCM_24", 96_000), ("WAV", "ULAW", 8000)],
)
def test_a_file_as_people_have_it_keeps_its_rate_and_length(server, kind, subtype, rate):
    file = file_of(tone(440, rate), rate, kind, subtype)
    as_curl = {"content-type": "application/x-www-form-urlencoded"}
    found, found_rate = soundfile.read(io.BytesIO(server.http.post(CLEAN, content=file, headers=as_curl).content))
    assert (len(found), found_rate) == (rate // 2, rate)
    np.testing.assert_allclose(found[500:-500], soundfile.read(io.BytesIO(file))[0][500:-500], atol=0.02)


@pytest.mark.parametrize(
    ("query", "file", "status", "words"),
    [
        ("filter=same", silence(1000, 250), 422, "cannot resample"),
        ("filter=same", file_of(np.zeros(9), 2**31 - 1, "WAV"), 422, "cannot resample"),
        ("filter=same", file_of(np.zeros(9), 16_000_000, "WAV"), 422, "cannot resample"),
        ("filter=none", silence(1000), 404, "no model"),
        ("filter=loud", silence(1000), 422, "such as dtln"),
        ("filter=same", silence(2_200_000), 413, "--max-queue-bytes"),
        ("filter=same", silence((500_000, 8)), 413, "--max-queue-bytes"),
        ("detect=hasty&probabilities=true", silence(100_000, 4000), 413, "--max-queue-bytes"),
        ("filter=same", file_of(np.zeros(1), kind="WAV") * 9000, 413, "too long"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_run_or_would_grow_too_large_is_not_decoded(server, decoded, query, file, status, words):
    assert words in error_of(server.http.post(f"/v1/audio?{query}", content=file), status)["error"]
    assert decoded() == 0


def test_a_compressed_bomb_is_not_decoded(server, decoded):
    packed = io.BytesIO()
    with soundfile.SoundFile(packed, "w", 48_000, 8, format="FLAC") as file:
        for _ in range(65):
            file.write(np.zeros((1 << 16, 8), np.int16))
    assert "too long" in error_of(server.http.post(CLEAN, content=packed.getvalue()), 413)["error"]
    assert decoded() == 0


def test_uploads_hold_up_no_json_and_are_dropped_when_their_clients_leave(server, folder, decoded):
    file, before = silence(16_000), server.metric("qlstm_errors_total", code="abandoned")
    (folder / "gate").touch()
    with raw_socket(server) as first, raw_socket(server) as second, raw_socket(server) as third:
        first.send(upload(file))
        wait_until(decoded)
        held = server.metric("qlstm_body_bytes")
        assert held > 8 * 16_000
        second.send(upload(file))
        third.send(upload(file))
        wait_until(lambda: server.metric("qlstm_body_bytes") == held + 2 * len(file))
        reply = server.http.post("/v1/models/same/infer", json={"input": np.zeros((1000, HOP)).tolist()})
        assert len(reply.json()["output"]) == 1000
    wait_until(lambda: server.metric("qlstm_errors_total", code="abandoned") == before + 3)
    (folder / "gate").unlink()
    assert server.http.post(CLEAN, content=file, headers=HEAVY).status_code == 200
    assert decoded() == 2


def test_a_client_that_leaves_ends_its_call(server, folder, decoded):
    before = server.metric("qlstm_steps_total")
    (folder / "stuck").touch()
    with raw_socket(server) as client:
        client.send(upload(silence(100_000, 4000)))
        wait_until(lambda: server.metric("qlstm_steps_total") > before)
        (folder / "stuck").unlink()
        assert server.metric("qlstm_sessions") == 1
    wait_until(lambda: server.metric("qlstm_sessions") == 0)
    assert server.metric("qlstm_steps_total") - before <= 4 * RATE // HOP  # One piece, however low the file's rate


def test_owners_take_turns_and_a_cancelled_call_keeps_its_turn_until_it_ends(tmp_path):
    async def scenario():
        def start(owner, script):
            return asyncio.create_task(uploads.in_process(owner, subprocess.call, ["sh", "-c", script, tmp_path]))

        uploads = Uploads()
        first = start("heavy", 'until [ -e "$0/open" ]; do sleep 0.01; done; echo first >> "$0/order"')
        calls = [start(owner, f'echo {owner} >> "$0/order"') for owner in ("heavy", "heavy", "light")]
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.sleep(0.05)
        (tmp_path / "open").touch()
        await asyncio.gather(*calls)
        uploads.close()

    asyncio.run(scenario())
    assert (tmp_path / "order").read_text().split() == ["first", "light", "heavy", "heavy"]


@pytest.mark.parametrize(("container", "codec"), [("ipod", "aac"), ("webm", "libopus")])
def test_a_file_from_a_phone_or_a_browser_is_read(server, container, codec):
    samples = tone(440, 48_000)
    reply = server.http.post(f"{CLEAN}&sample_rate=48000", content=encoded(samples, container, codec))
    found = soundfile.read(io.BytesIO(reply.content))[0][: len(samples)]
    assert np.std(found - samples) < 0.1 * np.std(samples)
