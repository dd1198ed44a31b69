"""float16 in and out on every transport. The portable kernels, like a GPU's, read and write it themselves."""
# ruff: noqa: F811

import numpy as np
import pytest

from either_client import client, connect  # noqa: F401
from port_models import HOP, doubler
from qlstm.client import Status
from qlstm.model import FloatDense, Model, Signal, Tensor, write_bundle
from serving import serve
from streaming import stream_to

SIZE = 256
HALF = {"output_dtype": "float16"}
X = (np.random.default_rng(0).normal(size=(4, 3, SIZE)) * 15000).clip(-6e4, 6e4).astype(np.float16)
WHOLE = 3 * X.astype(np.float32)
Y = WHOLE.clip(-65504, 65504).astype(np.float16)


def same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("float16"), Tensor(3 * np.eye(SIZE, dtype=np.float32))
    tripler = FloatDense(input=Signal(SIZE), output=Signal(SIZE), tensors={"weights": weights})
    write_bundle(Model([tripler]), folder / "tripler.safetensors")
    write_bundle(doubler(), folder / "doubler.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--kernels", "portable", "--max-sessions", 128) as server:
        yield server
        assert "Warning" not in server.log and "Traceback" not in server.log


def test_the_client_gets_float16_rounded_and_saturated(client):
    assert (np.abs(WHOLE) > 65504).any() and (Y != WHOLE).mean() > 0.5
    for x in (X, X.astype(np.float32)):
        same(client.infer("tripler", x, **HALF), Y)
        same(client.infer("tripler", x), WHOLE)
        with client.session("tripler", **HALF) as session, client.stream("tripler", **HALF) as stream:
            for each in (session, stream, stream):
                same(each.step(x[0, 0]), Y[0, 0])
            same(stream.chunk(x[1].ravel()[:-5]), Y[1, :2])
        with client.packed("tripler", **HALF) as packed:
            handles = packed.open(4).handles
            same(packed.step(handles, x).check().output, Y)
            same(packed.chunk(handles, x[:, 0, :9]).check().counts, np.zeros(4, np.int64))
            same(packed.chunk(handles, x[:, 0, 9:]).check().output, Y[:, :1])


def test_audio_comes_as_float16(client):
    audio = np.linspace(-0.4, 0.4, 4 * HOP, dtype=np.float32)
    with client.session("doubler", **HALF) as session, client.session("doubler") as plain:
        same(session.chunk(audio), plain.chunk(audio).astype(np.float16))


def test_a_repeat_of_pcm_gets_the_same_samples_as_real_values(server):
    pcm = np.random.default_rng(1).integers(-30000, 30000, (2, 7, HOP), np.int16)
    with stream_to(server) as socket:
        socket.call("hello", model="doubler")
        handles = socket.open(2)
        for step, part in ((0, pcm[:, :6]), (6, pcm[:, 6])):
            frame = {"handles": handles, "steps": np.full(2, step), "input": part}
            first = socket.call("step", **frame, output_dtype="int16")["output"]
            assert (first.dtype, first.max()) == (np.int16, 32767)
            same(socket.call("step", **frame)["output"], first / np.float32(32768))


def test_json_and_v2_carry_it(server):
    reply = server.http.post(server.open("tripler") + "/step", json={"input": X[0, 0].tolist(), **HALF}).json()
    assert reply["output"] == Y[0, 0].tolist()
    tensor = {"name": "input", "datatype": "FP32", "shape": [3, SIZE], "data": X[0].ravel().tolist()}
    (output,) = server.http.post("/v2/models/tripler/infer", json={"inputs": [tensor], "parameters": HALF}).json()[
        "outputs"
    ]
    assert (output["datatype"], output["data"]) == ("FP16", Y[0].ravel().tolist())


@pytest.mark.parametrize("steps", [0, slice(None)], ids=["step", "sequence"])
def test_a_repeat_gets_the_first_answer_in_any_type_even_after_a_restart(folder, tmp_path, steps):
    x, y, starts = X[:, steps].copy(), Y[:, steps], np.zeros(4, np.int64)
    x[3].flat[0] = np.inf
    options = ("--kernels", "portable", "--state", tmp_path / "state.db")
    for expected in (Status.OK, Status.REPEATED):
        with serve(folder, *options) as server, stream_to(server) as socket:
            socket.call("hello", model="tripler")
            handles = socket.call("open", ids=list("abcd"))["handles"]
            first = socket.call("step", handles=handles, steps=starts, input=x, **HALF)
            assert first["status"].tolist() == [expected] * 3 + [Status.NOT_FINITE]
            same(first["output"][:3], y[:3])
            again = socket.call("step", handles=handles[:2], steps=starts[:2], input=x[:2])
            same(again["output"], y[:2].astype(np.float32))
