"""A running server while its models change, its device fails, or it is told to stop."""

import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import serving
from client_models import AUDIO, CODES, EXPECTED, LSTM, MODEL
from qlstm import reference, wire
from qlstm.model import Model, bundle_bytes, write_bundle
from qlstm.sessions.catalog.versions import Catalog
from qlstm.sessions.catalog.watcher import FolderWatcher
from qlstm.sessions.limits import Limits
from serving import error_of, serve, wait_until
from streaming import stream_to

NEWER = Model([LSTM])
SMALL = ("--max-sessions", 48)

# Once the file `fault` is in the model folder, kernels are launched with a group size that the driver refuses.
# No checkpoint comes by the clock, so a stream is saved only when it syncs or ends.
FAULTY = """
import os, sys, pyopencl as cl
from qlstm.sessions.durability import checkpoints
from qlstm.cli import main
checkpoints.CHECKPOINT_SECONDS *= 3600
launch = cl.enqueue_nd_range_kernel
def launch_badly(queue, kernel, *rest):
    return launch(queue, kernel, *([(1 << 24, 1)] * 2 if os.path.exists(sys.argv[2] + "/fault") else rest))
cl.enqueue_nd_range_kernel = launch_badly
sys.exit(main())
"""


@pytest.fixture
def folder(tmp_path):
    write_bundle(MODEL, tmp_path / "models" / "small.safetensors")
    return tmp_path / "models"


def test_the_folder_is_followed_poll_by_poll(device, folder):
    path = folder / "small.safetensors"
    with closing(Catalog(device, Limits(max_sessions=8))) as catalog:
        watcher = FolderWatcher(catalog, folder)
        first, data = catalog.find("small"), bundle_bytes(NEWER)

        def settle():
            watcher.poll()
            watcher.poll()

        path.unlink()  # As some copying programs do
        watcher.poll()
        path.write_bytes(data[:100])
        watcher.poll()
        assert (catalog.find("small"), catalog.broken) == (first, {})
        settle()
        assert catalog.find("small") is first and "not a whole" in catalog.broken["small"]

        path.write_bytes(data)
        os.mkfifo(folder / "pipe.safetensors")
        settle()
        assert catalog.find("small").bundle.data == data and catalog.broken.keys() == {"pipe"}
        assert catalog.unload_unused() == 0 and catalog.find("small", first.version) is first
        del first
        assert (catalog.unload_unused(), catalog.versions) == (1, 1)

        folder.rename(folder.with_name("away"))
        settle()
        assert catalog.current.keys() == {"small"}
        folder.mkdir()
        settle()
        assert (catalog.current, catalog.broken, catalog.unload_unused()) == ({}, {}, 1)


@pytest.mark.slow
def test_models_change_under_live_traffic(folder):
    with serve(folder, *SMALL) as server:

        def versions():
            return {model["name"]: model["version"] for model in server.call("GET", "/v1/models")["models"]}

        def step_until(condition):
            while not condition():
                sent.append(CODES[0, len(sent) % 20])
                outputs.append(server.call("POST", f"{old}/step", input=sent[-1])["output"])
                assert len(sent) < 200_000

        def triton(start, end):
            inputs = [{"name": "input", "datatype": "INT8", "shape": [6], "data": CODES[0, 0].tolist()}]
            parameters = {"sequence_id": 1, "sequence_start": start, "sequence_end": end}
            reply = server.http.post("/v2/models/small/infer", json={"inputs": inputs, "parameters": parameters})
            return reply.raise_for_status().json()["model_version"]

        old, first, sent, outputs = server.open("small"), triton(True, False), [], []
        server.call("POST", "/v1/models/small/infer", input=CODES)
        snapshot = server.http.get(f"{old}/state").content
        newer = write_bundle(NEWER, folder / "small.safetensors")
        audio = write_bundle(AUDIO, folder / "audio.safetensors")
        step_until(lambda: versions() == {"small": newer.version, "audio": audio.version})

        new = server.open("small")
        output = server.call("POST", f"{new}/sequence", input=CODES[0])["output"]
        np.testing.assert_array_equal(output, reference.run(NEWER, CODES)[0])
        assert error_of(server.http.put(f"{new}/state", content=snapshot), 409)["code"] == "version_mismatch"

        (folder / "small.safetensors").unlink()
        step_until(lambda: "small" not in versions())
        error_of(server.send("POST", "/v1/sessions", model="small"), 404)
        np.testing.assert_array_equal(outputs, reference.run(MODEL, np.array([sent]))[0])
        assert triton(False, True) == first and "Unloaded" not in server.log

        server.call("DELETE", old)
        server.call("DELETE", new)
        server.call("POST", "/v1/models/audio/infer", input=[[0.0] * 4])
        wait_until(lambda: server.log.count("Unloaded small") == 2, 45)
        assert server.metric("qlstm_model_versions") == 1
        assert 'qlstm_pool_rows_used{model="small"}' not in server.http.get("/metrics").text


def test_sigterm_turns_readiness_off_and_then_finishes(folder, tmp_path):
    state, long = ("--state", tmp_path / "state.db"), np.tile(CODES[0], (5000, 1))
    with serve(folder, *SMALL, *state, "--drain-delay", 2) as server:
        path = server.open("small")
        with (
            connect(server.url.replace("http", "ws") + "/v1/stream", proxy=None) as stream,
            ThreadPoolExecutor() as pool,
        ):
            for frame in ({"op": "attach", "id": "spoken", "model": "small"}, {"op": "step", "input": CODES[1, :5]}):
                stream.send(wire.encode_body(frame, wire.MSGPACK))
                stream.recv(60)
            server.process.terminate()
            wait_until(lambda: server.http.get("/readyz").status_code == 503)
            assert server.http.get("/healthz").status_code == 200
            accepted = pool.submit(server.call, "POST", f"{path}/sequence", input=long)
            stream.send(wire.encode_body({"op": "sync", "ack": 1}, wire.MSGPACK))
            with pytest.raises(ConnectionClosed, match="1012"):
                while stream.recv(60):
                    pass
            assert accepted.result()["step"] == len(long)
        assert server.process.wait(60) == 0
        assert json.loads(server.log.splitlines()[-1])["message"] == "Stopped"
    with serve(folder, *SMALL, *state, "--log-format", "text") as server:
        assert server.call("GET", path)["step"] == len(long)
        output = server.call("POST", "/v1/sessions/spoken/sequence", input=CODES[1, 5:], step=5)["output"]
        np.testing.assert_array_equal(output, EXPECTED[1, 5:])
        assert " INFO Listening on " in server.log


def test_a_stream_gets_the_replies_to_its_accepted_frames_before_it_is_closed(folder):
    long = np.tile(CODES[0], (5000, 1))
    with (
        serve(folder, *SMALL) as server,
        connect(server.url.replace("http", "ws") + "/v1/stream", proxy=None) as stream,
    ):
        stream.send(wire.encode_body({"op": "attach", "model": "small"}, wire.MSGPACK))
        stream.recv(60)
        stream.send(wire.encode_body({"op": "step", "input": long}, wire.MSGPACK))
        wait_until(lambda: server.metric("qlstm_steps_total"))
        server.process.terminate()
        assert wire.decode_body(stream.recv(60), wire.MSGPACK)["step"] == len(long)
        with pytest.raises(ConnectionClosed, match="1012"):
            stream.recv(60)
        assert server.process.wait(60) == 0


def test_a_device_fault_ends_the_process_saves_nothing_more_and_loses_no_durable_step(folder, tmp_path, monkeypatch):
    state = ("--state", tmp_path / "state.db")
    with monkeypatch.context() as patch:
        patch.setattr(serving, "COMMAND", [sys.executable, "-c", FAULTY, "serve"])
        with serve(folder, *SMALL, *state) as server, ExitStack() as connections:
            path = server.open("small")
            server.call("POST", f"{path}/sequence", input=CODES[0, :5])
            streams = {name: connections.enter_context(stream_to(server)) for name in ("synced", "ended", "open")}
            for name, stream in streams.items():
                stream.call("attach", id=name, model="small")
                stream.call("step", input=CODES[1, :3])
                stream.call("sync")
                assert stream.call("step", input=CODES[1, 3:5])["step"] == 5
            (folder / "fault").touch()
            failure = error_of(server.send("POST", f"{path}/step", input=CODES[0, 5]), 503)
            assert failure["code"] == "device_error" and "INVALID_WORK" in failure["error"]
            for route in ("/healthz", "/readyz", "/v2/health/live", path, f"{path}/state"):
                assert error_of(server.http.get(route), 503)["code"] == "device_error"
            assert streams["synced"].call("sync")["code"] == "device_error"
            streams["ended"].connection.close()
            assert server.process.wait(60) == 1
            assert json.loads(server.log.splitlines()[-1])["code"] == "device_error"
    with serve(folder, *SMALL, *state) as server:
        output = server.call("POST", f"{path}/sequence", input=CODES[0, 5:], step=5)["output"]
        np.testing.assert_array_equal(output, EXPECTED[0, 5:])
        for name in streams:
            with stream_to(server) as stream:
                greeting = stream.call("attach", id=name)
                assert (greeting["step"], greeting["steps_lost"]) == (3, True)
                np.testing.assert_array_equal(
                    stream.call("step", input=CODES[1, 3:], step=3)["output"], EXPECTED[1, 3:]
                )
