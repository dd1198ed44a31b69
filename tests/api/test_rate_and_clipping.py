"""Every way into the server refuses another sample rate than the model's, and counts the input that it clips."""
# ruff: noqa: F811

from contextlib import contextmanager

import numpy as np
import pytest
from websockets.sync.client import connect

from client_models import CODES, server, started  # noqa: F401
from qlstm import wire
from serving import error_of

# The audio model takes 4 samples a step at 200 Hz, and holds -1 to 127/128.
QUIET = np.full(4, 0.5, np.float32)
LOUD = np.array([2, 0.5, -3, -1], np.float32)


@contextmanager
def frames(server):
    def ask(**fields):
        socket.send(wire.encode_body(fields, wire.MSGPACK))
        return wire.decode_body(socket.recv(60), wire.MSGPACK)

    with connect(f"ws{server.url.removeprefix('http')}/v1/stream") as socket:
        yield ask


def v2(server, values, **parameters):
    tensor = {"name": "input", "datatype": "FP32", "shape": list(values.shape), "data": values.tolist()}
    return server.http.post("/v2/models/audio/infer", json={"inputs": [tensor], "parameters": parameters})


def test_requests_are_refused_for_another_rate(server):
    path = server.open("audio")
    routes = {f"{path}/step": QUIET, f"{path}/sequence": QUIET[None], "/v1/models/audio/infer": QUIET[None]}
    for route, values in routes.items():
        error = error_of(server.send("POST", route, input=values, sample_rate=8000), 422)
        assert error["code"] == "wrong_sample_rate" and "is 8000, but the model takes 200 Hz" in error["error"]
        server.call("POST", route, input=values, sample_rate=200)
    assert server.call("DELETE", path)["step"] == 2
    refused = v2(server, QUIET, sample_rate=8000, sequence_id=1, sequence_start=True)
    assert error_of(refused, 400)["code"] == "wrong_sample_rate"
    assert v2(server, QUIET, sample_rate=200).status_code == 200
    refused = server.send("POST", "/v1/models/small/infer", input=CODES, sample_rate=200)
    assert "takes no audio" in error_of(refused, 422)["error"]


@pytest.mark.parametrize("op", ["attach", "hello"])
@pytest.mark.parametrize("model", ["audio", "small"])
def test_a_stream_at_another_rate_opens_nothing(server, op, model):
    with frames(server) as ask:
        assert ask(op=op, model=model, sample_rate=8000)["code"] == "wrong_sample_rate"


def test_a_simple_stream_checks_and_counts_each_frame(server):
    with frames(server) as ask:
        session = ask(op="attach", model="audio", sample_rate=200)["id"]
        with frames(server) as other:
            assert other(op="attach", id=session, sample_rate=100)["code"] == "wrong_sample_rate"
        for op in ("step", "chunk"):
            assert ask(op=op, input=QUIET, sample_rate=100)["code"] == "wrong_sample_rate"
        assert "clipped" not in ask(op="step", input=QUIET, step=0, sample_rate=200)
        assert [ask(op="step", input=LOUD, step=1)["clipped"] for _ in range(2)] == [2, 2]
        assert [ask(op="chunk", input=LOUD[:1], offset=8)["clipped"] for _ in range(2)] == [1, 1]
        assert "clipped" not in ask(op="chunk", input=LOUD, offset=0)
        ask(op="close")


def test_requests_count_what_they_clip(server):
    path, before = server.open("audio"), server.metric("qlstm_clipped_values_total", model="audio")
    assert server.call("POST", "/v1/models/audio/infer", input=np.tile(LOUD, (3, 2, 1)))["clipped"] == 12
    assert server.call("POST", f"{path}/sequence", input=np.stack([LOUD, QUIET]))["clipped"] == 2
    assert v2(server, LOUD).json()["parameters"] == {"clipped": 2}
    assert server.metric("qlstm_clipped_values_total", model="audio") - before == 16
    assert [server.call("POST", f"{path}/step", input=LOUD, step=2)["clipped"] for _ in range(2)] == [2, 2]
    for values in (QUIET, np.full(4, 127, np.int8)):
        assert "clipped" not in server.call("POST", f"{path}/step", input=values)
    assert "parameters" not in v2(server, QUIET).json()
    server.call("DELETE", path)


@pytest.mark.parametrize("op", ["step", "chunk"])
def test_packed_replies_count_each_row(server, op):
    with frames(server) as ask:
        ask(op="hello", model="audio", sample_rate=200)
        handles = wire.unpack_tensor(ask(op="open", ids=["a", "b", "c"])["handles"])
        assert "clipped" not in ask(op=op, handles=handles, input=np.tile(QUIET, (3, 1)))
        reply = ask(op=op, handles=handles, input=np.stack([QUIET, LOUD, LOUD * [1, np.nan, 1, 1]]))
        assert wire.unpack_tensor(reply["clipped"]).tolist() == [0, 2, 0]
        ask(op="close", handles=handles)
