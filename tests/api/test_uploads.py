"""Uploaded files are counted before they are decoded, and hold up no other owner."""

import asyncio
import base64
import io
import os
import threading

import numpy as np
import pytest
import soundfile

from port_models import HOP, doubler
from qlstm.api.uploads import Uploads
from qlstm.model import write_bundle
from raw_sockets import raw_socket
from serving import error_of, serve, wait_until

WAV = "/v1/models/doubler/wav"
HEAVY, LIGHT = {"authorization": "Bearer heavy-key"}, {"authorization": "Bearer light-key"}
# In place of each decoding, the helper process runs a script that notes it, and waits while there is a gate.
GATED = """
import subprocess
from qlstm.api.helper_process import HelperProcess
from qlstm.files import parse_wav
run = HelperProcess.run
async def gated(helper, function, *arguments):
    if function is parse_wav:
        script = "cd {}; echo >> decoded; while [ -e gate ]; do sleep 0.01; done"
        await run(helper, subprocess.call, ["sh", "-c", script])
    return await run(helper, function, *arguments)
HelperProcess.run = gated
"""


def flac(samples, rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="FLAC")
    return file.getvalue()


def silence(length, rate=16_000):
    return flac(np.zeros(length, np.int16), rate)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(doubler(), folder / "doubler.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = ("--api-key", "heavy:heavy-key,light:light-key", "--max-queue-bytes", 16 << 20, "--workers", 1)
    with serve(folder, *options, prelude=GATED.format(folder)) as server:
        server.http.headers.update(LIGHT)
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def decoded(folder):
    """Gives the number of files whose decoding has begun."""
    (folder / "decoded").write_text("")
    yield lambda: os.path.getsize(folder / "decoded")
    (folder / "gate").unlink(missing_ok=True)


def test_a_long_reply_holds_every_sample(server):
    pcm = np.random.default_rng(0).integers(-30_000, 30_000, HOP * 4001, np.int16)
    reply = server.http.post(WAV, content=flac(pcm)).json()
    np.testing.assert_array_equal(np.frombuffer(base64.b64decode(reply.pop("data"), validate=True), "<f4"), pcm / 32768)
    assert reply == {"samples": len(pcm), "sample_rate": 16_000, "wide": False, "notes": []}


def test_a_small_file_that_would_grow_too_large_is_not_decoded(server, decoded):
    assert "at least 1000 Hz" in error_of(server.http.post(WAV, content=silence(1000, 250)), 422)["error"]
    for file in (silence(2_000_000), silence(200_000, 1000), silence((500_000, 8))):
        assert "--max-queue-bytes" in error_of(server.http.post(WAV, content=file), 413)["error"]
    assert decoded() == 0


def test_uploads_hold_up_no_json_and_are_dropped_when_their_clients_leave(server, folder, decoded):
    file = silence(16_000)
    head = f"POST {WAV} HTTP/1.1\r\nHost: 127.0.0.1\r\nAuthorization: {HEAVY['authorization']}\r\n"
    upload = f"{head}Content-Length: {len(file)}\r\n\r\n".encode() + file
    (folder / "gate").touch()
    with raw_socket(server) as first, raw_socket(server) as second, raw_socket(server) as third:
        first.send(upload)
        wait_until(decoded)
        held = server.metric("qlstm_body_bytes")
        assert held > 9 * 16_000
        second.send(upload)
        third.send(upload)
        wait_until(lambda: server.metric("qlstm_body_bytes") == held + 2 * len(file))
        reply = server.http.post("/v1/models/doubler/infer", json={"input": np.zeros((1000, HOP)).tolist()})
        assert len(reply.json()["output"]) == 1000
    wait_until(lambda: server.metric("qlstm_errors_total", code="abandoned") == 3)
    (folder / "gate").unlink()
    assert server.http.post(WAV, content=file, headers=HEAVY).status_code == 200
    assert decoded() == 2
    wait_until(lambda: server.metric("qlstm_body_bytes") == 0)


def test_owners_take_turns_and_a_cancelled_call_keeps_its_turn_until_it_ends():
    async def scenario():
        uploads, gate, order = Uploads(), threading.Event(), []
        first = asyncio.create_task(uploads.in_thread("heavy", lambda: (gate.wait(60), order.append("first"))))
        owners = ["heavy", "heavy", "light"]
        calls = [asyncio.create_task(uploads.in_thread(owner, order.append, owner)) for owner in owners]
        await asyncio.sleep(0)
        first.cancel()
        await asyncio.sleep(0.05)
        gate.set()
        await asyncio.gather(*calls)
        return order

    assert asyncio.run(scenario()) == ["first", "light", "heavy", "heavy"]
