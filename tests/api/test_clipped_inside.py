"""Every way into the server reports the values that the device clips, to the request that they belong to."""

import numpy as np
import pytest

from calling import RATE, call_to, limiter, loudness
from client_models import DEEP
from qlstm.model import write_bundle
from serving import serve
from streaming import stream_to

QUIET, LOUD = np.full(4, 0.5, np.float32), np.float32([2, 0.5, -3, 0])


@pytest.fixture(scope="module", params=[1, 2], ids=["one process", "workers"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(DEEP, folder / "deep.safetensors")
    write_bundle(limiter(on_device=False), folder / "host.safetensors")
    write_bundle(limiter(on_device=True), folder / "device.safetensors")
    write_bundle(loudness(), folder / "loud.safetensors")
    with serve(folder, "--workers", request.param) as server:
        yield server
        assert "Traceback" not in server.log


def test_requests_and_their_repeats(server):
    path, long = server.open("deep"), np.tile([LOUD, QUIET], (700, 1))
    assert server.call("POST", "/v1/models/deep/infer", input=np.stack([long, long]))["clipped"] == 2800
    assert [server.call("POST", f"{path}/step", input=LOUD, step=0)["clipped"] for _ in range(2)] == [2, 2]
    assert [server.call("POST", f"{path}/sequence", input=long, step=1)["clipped"] for _ in range(2)] == [1400, 1400]
    for _ in range(2):
        assert "clipped" not in server.call("POST", f"{path}/step", input=QUIET, step=1401)
    tensor = {"name": "input", "datatype": "FP32", "shape": [4], "data": LOUD.tolist()}
    for parameters in ({}, {"sequence_id": 1, "sequence_start": True}, {"sequence_id": 1}):
        reply = server.http.post("/v2/models/deep/infer", json={"inputs": [tensor], "parameters": parameters})
        assert reply.json()["parameters"]["clipped"] == 2
    assert server.metric("qlstm_clipped_values_total", model="deep") >= 5610


def test_frames_that_run_as_one_row_each_get_their_own_count(server):
    counts = np.random.default_rng(0).integers(0, 5, 200)
    with stream_to(server) as stream:
        stream.call("attach", model="deep")
        for count in counts:
            stream.send("step", input=np.float32(np.arange(4) < count) * 2)
        assert [stream.receive().get("clipped", 0) for _ in counts] == counts.tolist()
        assert [stream.call("chunk", input=half).get("clipped") for half in np.split(LOUD, 2)] == [None, 2]
        assert stream.call("step", input=np.tile(LOUD, (20_000, 1)))["clipped"] == 40_000


def test_a_packed_reply_counts_each_row(server):
    with stream_to(server) as stream:
        stream.call("hello", model="deep")
        handles = stream.call("open", ids=["a", "b", "c"])["handles"]
        assert "clipped" not in stream.call("step", handles=handles, input=np.tile(QUIET, (3, 1)))
        reply = stream.call("step", handles=handles, input=np.stack([LOUD * np.nan, QUIET, LOUD]))
        assert reply["clipped"].tolist() == [0, 0, 2]


@pytest.mark.parametrize("model", ["host", "device"])
def test_calls_and_recordings_each_get_their_own_count(server, model):
    quiet, loud = np.full(4000, 8000, np.int16), np.tile(np.int16([30_000, 0, -30_000, 0]), 1000)
    with call_to(server, filter=model, sample_rate=RATE) as one, call_to(server, filter=model, sample_rate=RATE) as two:
        for call, samples in ((one, quiet), (two, loud)):
            call.send(samples.tobytes(), range(300, 8000, 300))
        for call in (one, two):
            call.finish()
        assert [one.events, two.events] == [[{"type": "done"}], [{"type": "done", "clipped": 2000}]]
    path = f"/v1/audio?filter={model}&sample_rate={RATE}"
    assert "x-clipped" not in server.http.post(path, content=quiet.tobytes()).headers
    assert server.http.post(path, content=loud.tobytes()).headers["x-clipped"] == "2000"
    assert server.http.post(f"{path}&detect=loud", content=loud.tobytes()).json()["clipped"] == 2000
    assert server.metric("qlstm_clipped_values_total", model=model) == 6000
