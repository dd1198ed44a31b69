"""The Open Inference Protocol of a real server process, through Triton's own client and as raw HTTP."""

import gzip
import itertools
import json
import os
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from qlstm import reference
from qlstm.api.v2.infer import session_id
from qlstm.model import Model, write_bundle
from random_models import random_codes, random_float_lstm, random_integer_dense, random_integer_lstm
from serving import error_of, serve

RNG = np.random.default_rng(0)
LSTM = random_integer_lstm(RNG, 6, 20)
MODEL = Model([LSTM, random_integer_dense(RNG, LSTM.output, 5)])
CODES = random_codes(RNG, (60, 6))
EXPECTED = reference.run(MODEL, CODES[None])[0]
MAX_BODY, MAX_SESSIONS = 2_000_000, 16
INFER = "/v2/models/small/infer"
IDS = itertools.count(1000)
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(Model([LSTM]), folder / "other.safetensors")
    write_bundle(Model([random_float_lstm(RNG, 6, 8, activation="relu")]), folder / "unbounded.safetensors")
    with serve(folder, "--max-body-bytes", MAX_BODY, "--max-sessions", MAX_SESSIONS) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def client(server):
    """Triton's client. Each test must end its sequences, and that must free every row."""
    with triton.InferenceServerClient(server.url.removeprefix("http://")) as client:
        yield client
    assert server.metric("qlstm_sessions") == server.metric("qlstm_pool_rows_used") == 0


def infer(client, values, sequence=0, *, model="small", start=False, end=False, binary=True, **options):
    tensor = triton.InferInput("input", list(values.shape), np_to_triton_dtype(values.dtype))
    tensor.set_data_from_numpy(values, binary_data=binary)
    parameters = {name: value for name in ("step", "token") if (value := options.pop(name, None)) is not None}
    flags = {"sequence_id": sequence, "sequence_start": start, "sequence_end": end}
    return client.infer(model, [tensor], parameters=parameters, **flags, **options)


def output(*arguments, **options):
    return infer(*arguments, **options).as_numpy("output")


def refused(status, words, *arguments, **options):
    with pytest.raises(InferenceServerException, match=words) as caught:
        infer(*arguments, **options)
    assert caught.value.status() == str(status)


def body(parameters=None, /, **changes):
    tensor = {"name": "input", "datatype": "INT8", "shape": [1, 6], "data": CODES[0].tolist()} | changes
    return json.dumps({"inputs": [tensor], "parameters": parameters or {}}).encode()


def test_health_and_metadata(server, client):
    version = server.http.get("/v1/models/small").json()["version"]
    assert client.is_server_live() and client.is_server_ready()
    assert {"sequence", "binary_tensor_data"} <= set(client.get_server_metadata()["extensions"])
    for named in ("", "1", version):
        assert client.is_model_ready("small", named)
        metadata = client.get_model_metadata("small", named)
        assert metadata["versions"] == [version]
        assert metadata["inputs"] == [{"name": "input", "datatype": "INT8", "shape": [-1, -1, 6]}]
        config = client.get_model_config("small", named)
        assert config["output"] == [{"name": "output", "data_type": "TYPE_INT8", "dims": [-1, -1, 5]}]
        same(output(client, CODES, model_version=named), EXPECTED)
    assert not client.is_model_ready("absent") and not client.is_model_ready("small", "2")
    refused(404, "no model 'absent'", client, CODES, model="absent")
    refused(404, version, client, CODES, model_version="2")


@pytest.mark.parametrize("sequence", [7, 2**64 - 1, "call-7", "a call/ü?"])
@pytest.mark.parametrize(("binary_in", "binary_out"), [(True, True), (True, False), (False, True), (False, False)])
def test_a_sequence_gives_the_reference_bytes(client, sequence, binary_in, binary_out):
    options = {"binary": binary_in, "outputs": [triton.InferRequestedOutput("output", binary_out)], "request_id": "r"}
    parts = [np.s_[0:1], np.s_[1], np.s_[None, 2:3], np.s_[3:9], np.s_[None, 9:20]]
    for part in parts:
        result = infer(client, CODES[part], sequence, start=part is parts[0], end=part is parts[-1], **options)
        same(result.as_numpy("output"), EXPECTED[part], strict=True)
        assert ("data" in result.get_output("output")) != binary_out
    reply = result.get_response()
    assert (reply["id"], reply["parameters"]["sequence_id"], reply["parameters"]["step"]) == ("r", sequence, 20)
    refused(400, "START", client, CODES[:1], sequence)


@pytest.mark.parametrize("binary", [True, False])
def test_without_an_id_each_row_of_a_large_batch_starts_fresh(client, binary):
    batch = random_codes(np.random.default_rng(1), (300, 50, 6))
    outputs = [triton.InferRequestedOutput("output", binary)]
    same(output(client, batch, binary=binary, outputs=outputs), reference.run(MODEL, batch))


@pytest.mark.parametrize("none", [0, ""])
def test_an_empty_id_is_none(server, client, none):
    unflagged = {"sequence_id": none, "sequence_start": False, "sequence_end": False}
    reply = server.http.post(INFER, content=body(unflagged, data=[CODES[0].tolist()]))
    assert reply.json()["outputs"][0]["data"] == EXPECTED[0].tolist()


@pytest.mark.parametrize("none", [{}, {"sequence_id": 0}, {"sequence_id": ""}, {"sequence_id": None}])
@pytest.mark.parametrize("flag", [{"sequence_start": True}, {"sequence_end": True}, {"step": 4}])
def test_part_of_a_sequence_without_its_id_is_refused(server, client, none, flag):
    assert "expected a sequence_id" in error_of(server.http.post(INFER, content=body(none | flag)), 400)["error"]


TENSOR = json.loads(body())["inputs"][0]
OPEN = {"content_type": "np", "a number": 1.5, "a flag": True, "headers": None}
CONFORMING = {
    "KServe's": {"id": "8c1f", "model_name": "small"},
    "a gateway's names": {"model_name": "alias", "model_version": "3"},
    "nulls": {"id": None, "parameters": None, "outputs": None, "inputs": [TENSOR | {"parameters": None}]},
    "null parameters": {"parameters": dict.fromkeys(["sequence_id", "sequence_start", "binary_data_output"])},
    "empty": {"id": "", "parameters": {}, "outputs": [], "inputs": [TENSOR | {"parameters": {}}]},
    "request parameters": {"parameters": OPEN},
    "input parameters": {"inputs": [TENSOR | {"parameters": OPEN}]},
    "output parameters": {"outputs": [{"name": "output", "parameters": OPEN | {"classification": 0}}]},
}


@pytest.mark.parametrize("case", CONFORMING)
def test_what_the_protocol_leaves_open_is_ignored(server, client, case):
    reply = server.http.post(INFER, json={"inputs": [TENSOR]} | CONFORMING[case]).json()
    assert reply["outputs"][0]["data"] == EXPECTED[0].tolist()
    assert (reply["model_name"], reply.get("id")) == ("small", CONFORMING[case].get("id"))


def test_a_sequence_in_the_bodies_of_kserves_client(server, client):
    for step, flag in enumerate([{"sequence_start": True}, {}, {"sequence_end": True}]):
        tensor = {"name": "input", "shape": [1, 6], "datatype": "INT8", "parameters": {"binary_data_size": 6}}
        fields = {"id": "8c1f", "model_name": "small", "inputs": [tensor], "parameters": {"sequence_id": 8} | flag}
        head = json.dumps(fields).encode()
        headers = {LENGTH: str(len(head)), "content-type": "application/octet-stream"}
        reply = server.http.post(INFER, content=head + CODES[step].tobytes(), headers=headers)
        assert reply.json()["outputs"][0]["data"] == EXPECTED[step].tolist()


@pytest.mark.peer
def test_kserves_own_client(server, client):
    python = os.environ.get("QLSTM_TEST_KSERVE", sys.executable)
    command = [python, Path(__file__).parents[1] / "support/kserve_run.py", server.url, "small"]
    done = subprocess.run(command, input=json.dumps(CODES[:4].tolist()), stdout=subprocess.PIPE, text=True, check=True)
    assert json.loads(done.stdout) == [EXPECTED[:4].tolist()] * 8


def test_the_datatype_decides_between_codes_and_real_values(server, client):
    whole = np.array([[1, 0, -1, 2, 0, 1]], np.float32)
    same(
        output(client, whole, binary=False),
        server.call("POST", "/v1/models/small/infer", input=whole)["output"],
        strict=True,
    )
    refused(400, "int8 codes", client, whole.astype(np.int32))


def test_a_start_restarts_and_each_model_has_its_own_ids(server, client):
    infer(client, CODES[20:30], 5, start=True)
    same(output(client, CODES[:2], 5, start=True), EXPECTED[:2])
    refused(400, "no sequence 5", client, CODES[:1], 5, model="other")
    infer(client, CODES[:1], 5, model="other", start=True, end=True)
    same(server.call("POST", "/v1/sessions/small:5/step", input=CODES[2], step=13)["output"], EXPECTED[2])
    same(output(client, CODES[3:], 5, end=True), EXPECTED[3:])
    assert session_id("a:b", "c") != session_id("a", "b:c")


@pytest.mark.parametrize("length", [1, 4])
def test_numbered_requests_are_safe_to_repeat(server, client, length):
    sequence = next(IDS)
    first, second, last = (slice(n * length, (n + 1) * length) for n in range(3))
    computed = server.metric("qlstm_steps_total")
    for part in (first, first, second, second, last, last):
        flags = {"start": part is first, "end": part is last, "step": part.start}
        same(output(client, CODES[part], sequence, **flags), EXPECTED[part])
        if part is second:  # A start that comes late must not wipe the state.
            refused(409, f"at step {part.stop}", client, CODES[first], sequence, start=True, step=0)
            refused(409, f"at step {part.stop}", client, CODES[part], sequence, end=True, step=part.start)
    assert server.metric("qlstm_steps_total") == computed + 3 * length
    refused(400, "no sequence", client, CODES[first], sequence, end=True, step=last.start)
    infer(client, CODES[:1], sequence, start=True, step=0)
    infer(client, CODES[:1], sequence, end=True)
    refused(400, "no sequence", client, CODES[last], sequence, end=True, step=last.start)


@pytest.mark.parametrize("way", [{}, {"binary": False}, {"request_compression_algorithm": "gzip"}], ids=str)
def test_a_late_retry_with_its_token_leaves_the_next_sequence_alone(server, client, way):
    """A compressed request goes through the route, and the others take the fast way."""
    sequence = next(IDS)

    def token_of(step, **options):
        result = infer(client, CODES[step : step + 1], sequence, step=step, **options, **way)
        same(result.as_numpy("output"), EXPECTED[step : step + 1])
        return result.get_response()["parameters"]["token"]

    old = token_of(0, start=True)
    assert old == token_of(0, start=True) == server.call("GET", f"/v1/sessions/small:{sequence}")["token"]
    assert old == token_of(1, end=True, token=old) == token_of(1, end=True, token=old)
    refused(400, "with this token", client, CODES[:1], sequence, start=True, token=old, **way)
    new = token_of(0, start=True)
    assert new != old
    for flags in ({}, {"end": True}, {"start": True}, {"start": True, "end": True}):
        refused(400, "with this token", client, CODES[5:6], sequence, step=1, token=old, **flags, **way)
    assert old == token_of(1, end=True, token=old)  # The old sequence's own answer is still kept.
    assert new == token_of(1, token=new) == token_of(2, end=True, token=new)
    refused(400, "with this token", client, CODES[2:3], sequence, step=2, end=True, token=old, **way)
    refused(400, "no sequence to keep", client, CODES[:1], token=new, **way)
    refused(400, "parameters.token", client, CODES[:1], sequence, start=True, token=-1, **way)


def test_a_numbered_restart_names_the_live_step(client):
    sequence = next(IDS)
    refused(409, "at step 0", client, CODES[:1], sequence, start=True, step=3)
    infer(client, CODES[5:8], sequence, start=True)
    for end, step in ((False, 3), (False, 3), (True, 6), (True, 6)):
        result = infer(client, CODES[:2], sequence, start=True, end=end, step=step)
        same(result.as_numpy("output"), EXPECTED[:2])
        assert result.get_response()["parameters"]["step"] == step + 3


def test_a_step_that_fails_neither_starts_nor_restarts_nor_ends(client):
    good = np.random.default_rng(2).normal(size=(4, 6)).astype(np.float32)
    huge = np.random.default_rng(3).choice([-3e38, 3e38], (20, 6)).astype(np.float32)
    refused(400, "would make the state", client, huge, 9, model="unbounded", start=True)
    refused(400, "no sequence", client, good, 9, model="unbounded")
    infer(client, good[:2], 9, model="unbounded", start=True)
    for flags in ({"start": True}, {"end": True}, {"start": True, "end": True}):
        refused(400, "would make the state", client, huge, 9, model="unbounded", **flags)
    rest = output(client, good[2:], 9, model="unbounded", end=True, step=2)
    np.testing.assert_allclose(rest, output(client, good, model="unbounded")[2:], atol=1e-5)


def test_racing_starts_keep_to_the_session_limit(server, client):
    def start(sequence):
        return server.http.post(INFER, content=body({"sequence_id": sequence, "sequence_start": True})).status_code

    with ThreadPoolExecutor(12) as pool:
        statuses = list(pool.map(start, range(1, 41)))
    assert sorted(statuses) == [200] * MAX_SESSIONS + [429] * (40 - MAX_SESSIONS)
    for sequence in np.flatnonzero(np.equal(statuses, 200)) + 1:
        same(output(client, CODES[1:3], int(sequence), end=True), EXPECTED[1:3])


@pytest.mark.parametrize("algorithm", ["gzip", "deflate"])
def test_compressed_requests(client, algorithm):
    batch = np.tile(CODES, (600, 1, 1))
    options = {"request_compression_algorithm": algorithm, "response_compression_algorithm": algorithm}
    same(output(client, batch, **options), np.tile(EXPECTED, (600, 1, 1)))


RESTART = {"sequence_id": 3, "sequence_start": True}
BINARY_HEAD = body(RESTART, data=None, parameters={"binary_data_size": 6})
LENGTH = "inference-header-content-length"
CLASSES = json.dumps({"inputs": [TENSOR], "outputs": [{"name": "output", "parameters": {"classification": 2}}]})
BAD_REQUESTS = {
    "web page": (403, "Origin", body(RESTART), {"origin": "https://example.com", "content-type": "text/plain"}),
    "another site": (403, "Origin", body(RESTART), {"origin": "https://page.test", "content-type": "application/json"}),
    "no JSON": (400, "not valid JSON", b"", {}),
    "name": (400, "'x': expected 'input'", body(RESTART, name="x"), {}),
    "datatype": (400, "'BYTES'", body(RESTART, datatype="BYTES"), {}),
    "width": (400, "expected [6]", body(RESTART, shape=[2, 3]), {}),
    "batch": (400, "batch of 1", body(RESTART, shape=[2, 1, 6], data=[0] * 12), {}),
    "count": (400, "5 values", body(RESTART, data=[0] * 5), {}),
    "ragged": (400, "nested as", body(RESTART, shape=[2, 6], data=[[0] * 5, [0] * 7]), {}),
    "fraction": (400, "whole numbers", body(RESTART, data=[0.5] * 6), {}),
    "boolean": (400, "whole numbers", body(RESTART, data=[True] * 6), {}),
    "range": (400, "range", body(RESTART, data=[128] * 6), {}),
    "NaN": (400, "NaN", body(RESTART, datatype="FP32", data=[float("nan")] * 6), {}),
    "no data": (400, "neither", body(RESTART, data=None), {}),
    "id": (400, "sequence_id", body({"sequence_id": -1}), {}),
    "step": (400, "parameters.step", body(RESTART | {"step": "2"}), {}),
    "shared memory": (400, "not supported", BINARY_HEAD.replace(b"binary_data_size", b"shared_memory_region"), {}),
    "classes": (400, "classification is not", CLASSES, {}),
    "id on a tensor": (400, "request's own parameters", body(parameters=RESTART), {}),
    "id outside parameters": (400, "sequence_id is not supported", json.dumps({"inputs": [TENSOR]} | RESTART), {}),
    "short tensor": (400, "5 bytes follow", BINARY_HEAD + bytes(5), {LENGTH: str(len(BINARY_HEAD))}),
    "long header": (400, "Inference-Header", BINARY_HEAD + bytes(6), {LENGTH: "9999"}),
    "bomb": (413, "inflates", gzip.compress(bytes(10 * MAX_BODY)), {"content-encoding": "gzip"}),
    "cut off": (400, "cut off", zlib.compress(body(RESTART))[:-3], {"content-encoding": "deflate"}),
    "not gzip": (400, "not compressed", body(RESTART), {"content-encoding": "gzip"}),
    "brotli": (415, "gzip, deflate", body(RESTART), {"content-encoding": "br"}),
}


@pytest.mark.parametrize("case", BAD_REQUESTS)
def test_a_bad_request_is_explained_and_changes_nothing(server, client, case):
    status, words, content, headers = BAD_REQUESTS[case]
    infer(client, CODES[:2], 3, start=True)
    response = server.http.post(INFER, content=content, headers=headers)
    same(output(client, CODES[2:4], 3, end=True, step=2), EXPECTED[2:4])
    assert words in error_of(response, status)["error"]


def test_mutated_requests_never_fail_the_server(server, client):
    rng, whole = np.random.default_rng(4), body({"step": 0})
    for _ in range(200):
        mutated = bytearray(whole)
        mutated[rng.integers(len(whole))] = rng.choice(list(b'0-9.e"[]{},\\\xff'))
        assert server.http.post(INFER, content=bytes(mutated)).status_code in (200, 400)


def test_openapi_describes_the_routes(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    assert list(paths["/v2/models/{name}/infer"]["post"]["requestBody"]["content"]) == ["application/json"]
    names = [operation["operationId"] for path in paths.values() for operation in path.values()]
    assert len(names) == len(set(names))
