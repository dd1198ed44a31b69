"""Inputs and outputs by name, and audio as PCM, over HTTP, streams, `/v2` and both clients."""
# ruff: noqa: F811

from contextlib import contextmanager

import numpy as np
import pytest
import tritonclient.http as triton
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from websockets.sync.client import connect as connect_socket

from either_client import client, connect  # noqa: F401
from port_models import HOP, LAG, MIXER, VOCABULARY, doubler, flat, mixer_inputs, mixer_outputs
from qlstm import wire
from qlstm.bench.load import random_inputs
from qlstm.client import InvalidInput, Status
from qlstm.model import Port, write_bundle
from serving import error_of, serve

X = mixer_inputs(6)
Y = mixer_outputs(X)
PCM = np.random.default_rng(0).integers(-30000, 30000, (10, HOP), np.int16)
# Twice the input is whole, so rounding cannot go either way. Nearly half of it saturates.
LOUDER = np.pad(2 * PCM.ravel().astype(int), (LAG, 0))[:-LAG].clip(-32768, 32767).astype(np.int16).reshape(PCM.shape)


def at(tensors, index):
    return {name: each[index] for name, each in tensors.items()}


def same(found, expected):
    if not isinstance(expected, dict):
        return np.testing.assert_array_equal(found, expected, strict=True)
    assert list(found) == list(expected)
    for name in expected:
        same(found[name], expected[name])


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ports")
    write_bundle(MIXER, folder / "mixer.safetensors")
    write_bundle(doubler(), folder / "doubler.safetensors")
    with serve(folder, "--max-sessions", 128, "--max-body-bytes", 10**6) as server:
        yield server
        assert "Traceback" not in server.log


@contextmanager
def stream(server, **first):
    """The greeting, and a function that sends a frame and gives its reply."""
    with connect_socket(f"ws{server.url[4:]}/v1/stream", proxy=None) as socket:

        def ask(**fields):
            socket.send(wire.encode_body(fields, wire.MSGPACK))
            return wire.decode_body(socket.recv(60), wire.MSGPACK)

        yield ask(**first), ask


def v2_infer(server, model, tensors, binary=lambda name: True, **options):
    inputs = [
        triton.InferInput(name, list(each.shape), np_to_triton_dtype(each.dtype)).set_data_from_numpy(
            each, binary(name)
        )
        for name, each in tensors.items()
    ]
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        result = client.infer(model, inputs, **options)
    return {each["name"]: result.as_numpy(each["name"]) for each in result.get_response()["outputs"]}


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.lists(st.integers(1, 3), min_size=1, max_size=3), min_size=1, max_size=4), st.integers(0, 2))
def test_splitting_and_joining_undo_each_other(shapes, axes):
    ports = [Port(f"p{index}", tuple(shape)) for index, shape in enumerate(shapes)]
    size, described = sum(port.size for port in ports), [port.describe() for port in ports]
    values = np.arange(2**axes * size, dtype=np.int16).reshape(*[2] * axes, size)
    tensors = wire.split_ports(values, described)
    assert [each.shape[axes:] for each in tensors.values()] == [port.shape for port in ports]
    sent = wire.decode_body(wire.encode_body({"inputs": dict(reversed(tensors.items()))}, wire.MSGPACK), wire.MSGPACK)
    same(wire.join_ports(sent["inputs"], described, audio=False), values)


def test_pcm_is_rounded_and_saturated_and_may_come_beside_real_values():
    samples = np.float32([-3e38, -32769, -32768, -0.6, 0.4, 1.5, 32767.4, 32768, 3e38]) / 32768
    assert wire.to_pcm(samples).tolist() == [-32768, -32768, -32768, -1, 0, 2, 32767, 32767, 32767]
    ports = [Port("audio", (1,)).describe(), Port("level", (1,)).describe()]
    joined = wire.join_ports({"audio": np.int16([16384]), "level": np.float32([3])}, ports, audio=True)
    same(joined, np.float32([0.5, 3]))


def test_descriptions_and_greetings_state_ports_and_lag(server):
    for name, model in (("mixer", MIXER), ("doubler", doubler())):
        expected = {field: model.describe()[field] for field in ("inputs", "outputs", "lag", "gives_audio")}
        assert expected.items() <= server.http.get(f"/v1/models/{name}").json().items()
        for op in ("hello", "attach"):
            with stream(server, op=op, model=name) as (greeting, _):
                assert expected.items() <= greeting.items()
    metadata = server.http.get("/v2/models/mixer").json()
    assert [tuple(each.values()) for each in metadata["inputs"] + metadata["outputs"]] == [
        ("frame", "FP32", [-1, -1, 2, 3]),
        ("word", "INT32", [-1, -1, 1]),
        ("gain", "FP32", [-1, -1, 1]),
        ("total", "FP32", [-1, -1, 2, 3]),
        ("peak", "FP32", [-1, -1, 1]),
    ]
    config = server.http.get("/v2/models/doubler/config").json()
    assert (config["input"][0]["name"], config["output"][0]["name"]) == ("input", "output")
    assert config["parameters"]["lag"] == {"string_value": str(LAG)}


@pytest.mark.parametrize("media_type", [wire.JSON, wire.MSGPACK])
def test_http_takes_and_gives_ports_flat_and_by_name(server, media_type):
    path = server.open("mixer")
    first = server.call("POST", f"{path}/step", media_type, inputs=at(X, 0), step=0)
    same(first["outputs"], at(Y, 0))
    repeat = server.call("POST", f"{path}/step", media_type, input=flat(at(X, 0)), step=0)
    same(repeat["outputs"], at(Y, 0))
    same(repeat["output"], flat(at(Y, 0)))
    rest = server.call("POST", f"{path}/sequence", media_type, inputs=at(X, np.s_[1:]), by_name=False)
    assert rest.keys() == {"output", "step"}
    same(rest["output"], flat(Y)[1:])
    many = mixer_inputs(300, 5)  # Too large to encode on the event loop
    same(server.call("POST", "/v1/models/mixer/infer", media_type, inputs=many)["outputs"], mixer_outputs(many))


def test_one_port_of_each_kind_is_named_only_when_asked(server):
    assert server.call("POST", "/v1/models/doubler/infer", input=PCM).keys() == {"output"}
    reply = server.call("POST", "/v1/models/doubler/infer", inputs={"noisy": PCM})
    same(reply["outputs"], {"clean": reply["output"]})


ONE = at(X, 0)
REFUSED = {
    "missing": ({"inputs": {"frame": ONE["frame"], "word": ONE["word"]}}, "invalid_field", "lack 'gain'"),
    "empty": ({"inputs": {}}, "invalid_field", "lack 'frame'"),
    "unknown": ({"inputs": ONE | {"gian": ONE["gain"]}}, "invalid_field", "unknown name 'gian'"),
    "bytes for a name": ({"inputs": {b"gain": ONE["gain"]}}, "invalid_field", "'inputs'"),
    "a list": ({"inputs": [1]}, "invalid_field", "'inputs'"),
    "both": ({"inputs": ONE, "input": flat(ONE)}, "invalid_field", "both"),
    "transposed": ({"inputs": ONE | {"frame": ONE["frame"].T}}, "wrong_shape", "ends in [2, 3]"),
    "other steps": ({"inputs": ONE | {"gain": X["gain"]}}, "wrong_shape", "'gain' has shape [6, 1]; expected [1]"),
    "integers": ({"inputs": ONE | {"gain": np.int32([1])}}, "wrong_type", "'gain' is int32"),
    "no tensor": ({"inputs": ONE | {"gain": 1}}, "wrong_type", "inputs['gain']"),
    "no token": ({"inputs": ONE | {"word": np.int64([VOCABULARY])}}, "out_of_range", "token ids"),
    "not finite": ({"inputs": ONE | {"gain": np.float64([1e300])}}, "not_finite", "infinity"),
    "PCM": ({"inputs": ONE, "output_dtype": "int16"}, "invalid_field", "gives no audio"),
    "another type": ({"inputs": ONE, "output_dtype": "int8"}, "invalid_field", "'output_dtype'"),
}


@pytest.mark.parametrize(("fields", "code", "message"), REFUSED.values(), ids=REFUSED)
def test_a_refusal_names_its_cause_and_changes_nothing(server, fields, code, message):
    path = server.open("mixer")
    with stream(server, op="attach", id=path.rpartition("/")[2]) as (_, ask):
        for error in (error_of(server.send("POST", f"{path}/step", **fields), 422), ask(op="step", **fields)):
            assert error["code"] == code
            assert message in error["error"]
        same(ask(op="step", inputs=ONE, input=None, step=0)["outputs"], at(Y, 0))


def test_packed_rows_go_by_name_and_their_token_ids_are_checked_each_for_itself(server):
    inputs = mixer_inputs(4, 2)
    expected = mixer_outputs(inputs)
    inputs["word"][1, 1], inputs["gain"][2, 0] = VOCABULARY, np.nan
    statuses = [Status.OK, Status.OUT_OF_RANGE, Status.NOT_FINITE, Status.OK]
    with stream(server, op="hello", model="mixer") as (_, ask):
        for op, fields in (("step", {"inputs": inputs}), ("chunk", {"input": flat(inputs).reshape(4, -1)})):
            handles = wire.unpack_tensor(ask(op="open", ids=[f"{op}-{row}" for row in range(4)])["handles"])
            reply = ask(op=op, handles=handles, **fields)
            assert wire.unpack_tensor(reply["status"]).tolist() == statuses
            same(at(reply["outputs"], [0, 3]), at(expected, [0, 3]))
        assert "whole steps of 8" in ask(op="chunk", handles=handles, input=np.zeros((4, 3)))["error"]
        assert "3 inputs" in ask(op="chunk", handles=handles, inputs=inputs)["error"]


def test_v2_takes_named_tensors_in_any_order_and_form(server):
    backwards = dict(reversed(X.items()))
    for binary in (lambda _: True, lambda _: False, lambda name: name != "word"):
        same(v2_infer(server, "mixer", backwards, binary), Y)
    outputs = [triton.InferRequestedOutput(name, name != "total") for name in ("peak", "total", "output")]
    expected = {"peak": Y["peak"], "total": Y["total"], "output": flat(Y)}
    same(v2_infer(server, "mixer", {"input": flat(X)}, outputs=outputs), expected)
    for step in range(2):
        same(v2_infer(server, "mixer", at(X, step), sequence_id=1, sequence_start=not step), at(Y, step))
    with pytest.raises(InferenceServerException, match="'sum': expected 'total' or 'peak'"):
        v2_infer(server, "mixer", at(X, 2), sequence_id=1, outputs=[triton.InferRequestedOutput("sum")])
    with pytest.raises(InferenceServerException, match="lack 'word'"):
        v2_infer(server, "mixer", {"frame": X["frame"][2]}, sequence_id=1)
    same(v2_infer(server, "mixer", at(X, 2), sequence_id=1, sequence_end=True), at(Y, 2))
    many = mixer_inputs(600, 5)  # A reply that is sent in parts
    same(v2_infer(server, "mixer", many), mixer_outputs(many))
    tensor = {"name": "gain", "datatype": "FP32", "shape": [1], "data": [1]}
    assert "twice" in error_of(server.http.post("/v2/models/mixer/infer", json={"inputs": [tensor] * 2}), 400)["error"]


def test_pcm_comes_on_every_transport_and_again_for_a_repeat(server):
    path, pcm = server.open("doubler"), {"output_dtype": "int16"}
    for _ in range(2):
        same(server.call("POST", f"{path}/sequence", input=PCM[:9], step=0, **pcm)["output"], LOUDER[:9])
    as_json = server.http.post(f"{path}/step", json={"input": (PCM[9] / 32768).tolist(), **pcm})
    assert as_json.json()["output"] == LOUDER[9].tolist()
    with stream(server, op="attach", model="doubler") as (_, ask):
        for _ in range(2):
            same(ask(op="chunk", inputs={"noisy": PCM.ravel()[:-5]}, offset=0, **pcm)["outputs"], {"clean": LOUDER[:9]})
    for _ in range(2):
        options = {"sequence_id": 2, "sequence_start": True, "parameters": {"step": 0, **pcm}}
        same(v2_infer(server, "doubler", {"input": PCM}, **options), {"output": LOUDER})


def test_the_client_answers_a_mapping_with_a_dictionary(client):
    same(client.infer("mixer", X), Y)
    same(client.infer("mixer", flat(X)), flat(Y))
    with client.session("mixer") as session, client.stream("mixer") as stream, client.packed("mixer") as packed:
        for each in (session, stream):
            same(each.step({name: values.tolist() for name, values in ONE.items()}), at(Y, 0))
            with pytest.raises(InvalidInput, match="lack 'word'"):
                each.step({"frame": ONE["frame"]})
            same(each.step(flat(X)[1]), flat(Y)[1])
        same(session.sequence(at(X, np.s_[2:])), at(Y, np.s_[2:]))
        same(stream.step(at(X, np.s_[2:])), at(Y, np.s_[2:]))
        inputs = mixer_inputs(3, 2)
        same(packed.step(packed.open(3).handles, inputs).check().outputs, mixer_outputs(inputs))


def test_the_client_gives_pcm(client):
    same(client.infer("doubler", PCM, output_dtype=np.int16), LOUDER)
    with client.session("doubler", output_dtype="int16") as session:
        same(session.sequence(PCM[:5]), LOUDER[:5])
        with session.fork() as child, client.restore(session.export_state(), output_dtype="int16") as restored:
            same(child.step(PCM[5]), LOUDER[5])
            same(restored.step(PCM[5]), LOUDER[5])
    with client.stream("doubler", output_dtype="int16") as stream:
        assert stream.lag == LAG
        same(stream.chunk(PCM.ravel()[:20]), LOUDER[:0])
        same(stream.chunk({"noisy": PCM.ravel()[20:]}), {"clean": LOUDER})
    with client.packed("doubler", output_dtype="int16") as packed:
        same(packed.chunk(packed.open(1).handles, PCM.reshape(1, -1)).output[0], LOUDER)
    with pytest.raises(InvalidInput, match="expected int16"):
        client.session("doubler", "never", output_dtype="pcm")
    assert "never" not in [each["id"] for each in client.sessions()]


def test_the_load_generator_makes_valid_token_ids_beside_real_values():
    inputs = random_inputs(MIXER.describe(), (5, 4), np.random.default_rng(0))
    assert MIXER.encode(inputs).shape == (5, 4, 8)
    assert len(np.unique(inputs[..., 6])) > 1
