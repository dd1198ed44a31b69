"""What a server tells of its folder, and of the time that work spends in it."""

import asyncio
from unittest.mock import Mock

import numpy as np
import pytest
from prometheus_client import CollectorRegistry, Histogram
from websockets.exceptions import ConnectionClosed
from websockets.frames import Frame, Opcode

from qlstm.api.timing import LabelledDurations
from qlstm.api.transport import websocket
from qlstm.model import write_bundle
from qlstm.sessions.metrics import SECONDS
from serving import error_of, serve, wait_until
from streaming import CODES, SMALL, stream_to

# While the file `hold` is in the model folder, no build ends.
HELD_BUILDS = """
import os, sys, time
from qlstm.sessions.catalog import versions, watcher
watcher.POLL_SECONDS = 0.02
load = versions.Catalog.load
def load_late(catalog, bundle):
    while os.path.exists(sys.argv[2] + "/hold"):
        open(sys.argv[2] + "/held", "w").close()
        time.sleep(0.01)
    return load(catalog, bundle)
versions.Catalog.load = load_late
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(SMALL, folder / "small.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--workers", 2, "--max-sessions", 48, prelude=HELD_BUILDS) as started:
        yield started
        (folder / "hold").unlink(missing_ok=True)


def listed(server, kind):
    return [each if kind == "building" else each["name"] for each in server.call("GET", "/v1/models")[kind]]


def test_a_building_model_is_listed_and_asks_to_be_tried_again(server, folder):
    (folder / "hold").touch()
    write_bundle(SMALL, folder / "first.safetensors")
    wait_until((folder / "held").exists)
    write_bundle(SMALL, folder / "second.safetensors")  # It arrives during the other's build.
    wait_until(lambda: listed(server, "building") == ["first", "second"])

    for name in ("first", "second"):
        for reply in (
            server.send("POST", "/v1/sessions", model=name),
            server.send("POST", f"/v1/models/{name}/infer", input=CODES[0]),
            server.http.get(f"/v2/models/{name}/ready"),
        ):
            assert (error_of(reply, 503)["code"], reply.headers["retry-after"]) == ("model_building", "1")
    with stream_to(server) as stream:
        assert stream.call("attach", model="first")["code"] == "model_building"
        with pytest.raises(ConnectionClosed, match="1013"):
            stream.receive()
    assert error_of(server.http.get("/v1/models/third"), 404)["code"] == "unknown_model"

    (folder / "hold").unlink()
    wait_until(lambda: not listed(server, "building"))
    assert listed(server, "models") == ["first", "second", "small"]


def test_stray_files_and_a_failed_replacement_are_listed(server, folder):
    for name in ("raw.onnx", "small.onnx", "notes.txt", "small.safetensors"):
        (folder / name).write_bytes(b"no model")
    wait_until(lambda: listed(server, "broken") == ["small"])
    (stray,) = server.call("GET", "/v1/models")["stray"]
    assert stray["name"] == "raw.onnx" and "qlstm convert" in stray["error"]
    assert "small" in listed(server, "models")
    (folder / "raw.onnx").unlink()
    wait_until(lambda: not listed(server, "stray"))


def test_only_work_that_runs_a_model_is_timed(server):
    def counts():
        kinds = ("request", "frame")
        return np.array([server.metric("qlstm_server_seconds_count", kind=kind, model="small") for kind in kinds])

    before, fast, path = counts(), server.metric("qlstm_fast_steps_total"), server.open("small")
    for codes in CODES[0, :3]:
        server.call("POST", f"{path}/step", input=codes)
    server.call("POST", f"{path}/sequence", input=CODES[0])
    server.call("POST", "/v1/models/small/infer", input=CODES[0])
    with stream_to(server) as simple, stream_to(server) as packed:
        simple.call("attach", model="small")
        for codes in CODES[0, :3]:
            simple.call("step", input=codes)
        simple.call("sync")
        packed.call("hello", model="small")
        packed.call("step", handles=packed.open(2), input=CODES[:2, 0])
    assert server.metric("qlstm_fast_steps_total") > fast
    assert (counts() - before).tolist() == [5, 4]
    assert server.metric("qlstm_server_seconds_sum", kind="frame") > 0


def test_a_frame_is_timed_from_before_it_waited_to_be_read(monkeypatch):
    monkeypatch.setattr(websocket, "perf_counter", clock := Mock())
    socket = websocket.WebSocket(Mock(**{"transport.is_closing.return_value": False}), 1 << 20, 10, Mock())
    socket.listener, times = Mock(), []
    socket.listener.on_message = lambda *_: (times.append(socket.received_at), socket.hold())

    async def at(time, frames=0):
        """Lets the socket give another frame, and then hands it so many new ones."""
        clock.return_value = time
        socket.release()
        await asyncio.sleep(0)
        if frames:
            socket.data_received(Frame(Opcode.BINARY, b"step").serialize(mask=True) * frames)

    async def run():
        await at(1, frames=2)  # The second waits, and so reading pauses.
        await at(5)
        await at(5, frames=2)  # These came at some time in the pause.
        await at(7)
        await at(20, frames=1)  # This came long after the second pause.

    asyncio.run(run())
    assert times == [1, 1, 3, 3, 20]


def test_the_histogram_counts_as_prometheus_does():
    ours = LabelledDurations("h", "", ("kind",), CollectorRegistry())
    theirs = Histogram("h", "", buckets=SECONDS, registry=None)
    for seconds in (*SECONDS, *10 ** np.random.default_rng(0).uniform(-5, 2, 200)):
        ours.of[("frame",)].observe(seconds)
        theirs.observe(seconds)
    found = [
        (each.labels.get("le"), each.value) for each in ours.collect()[0].samples if "frame" in each.labels.values()
    ]
    assert found == [(each.labels.get("le"), each.value) for each in theirs.collect()[0].samples[:-1]]
