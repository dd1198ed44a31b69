"""The HTTP interface of a real server process."""

import itertools
import json
import os
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import msgpack
import numpy as np
import pytest
from fastapi.openapi.models import OpenAPI

from qlstm import reference, wire
from qlstm.model import Model, write_bundle
from qlstm.sessions.durability.snapshot import Snapshot
from random_models import random_codes, random_integer_dense, random_integer_lstm
from serving import COMMAND, error_of, serve, wait_until

RNG = np.random.default_rng(0)
LSTM = random_integer_lstm(RNG, 6, 20)
MODEL = Model([LSTM, random_integer_dense(RNG, LSTM.output, 5)])
CODES = random_codes(RNG, (60, 6))
EXPECTED = reference.run(MODEL, CODES[None])[0]
MAX_BODY = 2_000_000
JSON_TYPE, MSGPACK_TYPE = {"content-type": wire.JSON}, {"content-type": wire.MSGPACK}
both_formats = pytest.mark.parametrize("media_type", [wire.JSON, wire.MSGPACK])
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(Model([LSTM]), folder / "other.safetensors")
    (folder / "cut.safetensors").write_bytes((folder / "small.safetensors").read_bytes()[:-9])
    env = {"QLSTM_MAX_BODY_BYTES": str(MAX_BODY), "QLSTM_MAX_QUEUE_BYTES": "4000000", "QLSTM_MAX_STEPS": "5"}
    with serve(folder, "--max-steps", 100_000, env=env) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def session(server):
    """A session that has taken the first ten steps."""
    path = server.open("small")
    server.call("POST", f"{path}/sequence", input=CODES[:10], step=0)
    return path


def assert_goes_on(server, path, position=10, step=10):
    """The session is at `step`, with the state that `position` inputs give."""
    reply = server.call("POST", f"{path}/sequence", input=CODES[position:], step=step)
    same(reply["output"], EXPECTED[position:])


def assert_conflict(response, step):
    fields = error_of(response, 409)
    assert (fields["code"], fields["step"]) == ("step_mismatch", step)


def test_models_are_described_and_a_broken_one_is_reported(server):
    listing = server.http.get("/v1/models").json()
    assert [model["name"] for model in listing["models"]] == ["other", "small"]
    assert [broken["name"] for broken in listing["broken"]] == ["cut"]
    assert "Not serving cut.safetensors" in server.log
    assert "could not be loaded" in error_of(server.send("POST", "/v1/sessions", model="cut"), 404)["error"]
    small = listing["models"][1]
    assert small["input"] == {
        "size": 6,
        "dtype": "int8",
        "scale": LSTM.input.scale,
        "zero_point": LSTM.input.zero_point,
    }
    packed = server.http.get(f"/v1/models/small?version={small['version']}", headers={"accept": wire.MSGPACK})
    assert msgpack.unpackb(packed.content) == small
    assert error_of(server.http.get("/v1/models/small?version=0"), 409)["code"] == "version_mismatch"
    assert "other, small" in error_of(server.http.get("/v1/models/absent"), 404)["error"]


@both_formats
def test_real_values_give_float32(server, media_type):
    real, expected = MODEL.input.dequantize(CODES), MODEL.output.dequantize(EXPECTED)
    path = server.open("small")
    first = server.call("POST", f"{path}/step", media_type, input=real[0].tolist())
    rest = server.call("POST", f"{path}/sequence", media_type, input=real[1:].astype(np.float64))
    assert (first["step"], rest["step"], rest["output"].dtype) == (1, 60, np.float32)
    same([first["output"], *rest["output"]], expected)


def test_infer_takes_one_sequence_or_many(server):
    output = server.call("POST", "/v1/models/small/infer", input=CODES)["output"]
    assert output.dtype == np.int8
    same(output, EXPECTED)
    many = random_codes(np.random.default_rng(1), (9000, 3, 6))
    same(server.call("POST", "/v1/models/small/infer", input=many)["output"], reference.run(MODEL, many))


@both_formats
def test_large_lists_give_the_same_answer(server, media_type):
    codes = random_codes(np.random.default_rng(2), (100, 120, 6))
    real = MODEL.input.dequantize(codes).tolist()
    output = server.call("POST", "/v1/models/small/infer", media_type, input=real)["output"]
    same(output, MODEL.output.dequantize(reference.run(MODEL, codes)))
    real[-1][-1][-1] = "1"
    assert error_of(server.send("POST", "/v1/models/small/infer", media_type, input=real), 422)["code"] == "wrong_type"


def test_put_changes_nothing_on_an_open_session(server):
    path = "/v1/sessions/call-1@host"
    created = server.call("PUT", path, model="small")
    assert (created["id"], created["step"]) == ("call-1@host", 0)
    server.call("POST", f"{path}/sequence", input=CODES[:10])
    assert server.call("PUT", path, model="small", version=created["version"]) == created | {"step": 10}
    assert error_of(server.send("PUT", path, model="other"), 409)["code"] == "model_mismatch"
    assert error_of(server.send("PUT", path, model="small", version="0"), 409)["code"] == "version_mismatch"
    assert_goes_on(server, path)
    assert server.http.get(path).json() == server.http.delete(path).json() == created | {"step": 60}
    assert error_of(server.http.get(path), 404)["code"] == "unknown_session"
    assert error_of(server.send("POST", f"{path}/step", input=CODES[0]), 404)["code"] == "unknown_session"


def test_a_repeat_gets_the_same_answer_and_any_other_mismatch_a_conflict(server, session):
    same(server.call("POST", f"{session}/sequence", input=CODES[:10], step=0)["output"], EXPECTED[:10])
    assert_conflict(server.send("POST", f"{session}/sequence", input=CODES[9::-1], step=0), 10)
    assert_conflict(server.send("POST", f"{session}/sequence", input=CODES[:9], step=0), 10)
    for _ in range(3):
        reply = server.call("POST", f"{session}/step", input=CODES[10], step=10)
        assert reply["step"] == 11
        same(reply["output"], EXPECTED[10])
    assert_conflict(server.send("POST", f"{session}/step", input=CODES[11], step=10), 11)
    assert_conflict(server.send("POST", f"{session}/step", input=CODES[11], step=12), 11)
    assert_conflict(server.send("POST", f"{session}/sequence", input=CODES[10:11], step=10), 11)
    assert_conflict(server.send("POST", f"{session}/sequence", input=CODES[:10], step=0), 11)
    assert_conflict(server.send("POST", f"{session}/reset", step=10), 11)
    assert_goes_on(server, session, 11, 11)


def test_reset_counts_as_a_step_and_can_be_repeated(server, session):
    assert [server.call("POST", f"{session}/reset", step=10)["step"] for _ in range(2)] == [11, 11]
    assert_goes_on(server, session, 0, 11)
    assert_conflict(server.send("POST", f"{session}/reset", step=10), 71)
    assert server.http.post(f"{session}/reset").json()["step"] == 72


def test_export_delete_import_and_go_on_equals_no_pause(server, session):
    snapshot = server.http.get(f"{session}/state").content
    server.http.delete(session)
    assert [server.http.put(f"{session}/state?step=0", content=snapshot).json()["step"] for _ in range(2)] == [1, 1]
    assert_goes_on(server, session, 10, 1)
    later = server.http.get(f"{session}/state").content
    assert server.http.put(f"{session}/state?step=51", content=snapshot).json()["step"] == 52
    assert_conflict(server.http.put(f"{session}/state?step=51", content=later), 52)
    assert_goes_on(server, session, 10, 52)


def test_a_bad_snapshot_changes_nothing(server, session):
    snapshot = server.http.get(f"{session}/state").content
    short = Snapshot("small", Snapshot.parse(snapshot).version, b"abc").to_bytes()
    for bad in (b"", snapshot[:-1], snapshot + b"\n", short):
        assert error_of(server.http.put(f"{session}/state", content=bad), 422)["code"] == "invalid_snapshot"
    foreign = server.http.get(f"{server.open('other')}/state").content
    assert error_of(server.http.put(f"{session}/state", content=foreign), 409)["code"] == "version_mismatch"
    for query in ("step=-1", "step=", "stpe=10"):
        assert error_of(server.http.put(f"{session}/state?{query}", content=snapshot), 422)["code"] == "invalid_field"
    assert_goes_on(server, session)


def test_a_fork_equals_its_parent_and_then_goes_its_own_way(server, session):
    assert_conflict(server.send("POST", f"{session}/fork", step=3), 10)
    child = server.call("POST", f"{session}/fork", id="child", step=10)
    assert (child["id"], child["step"]) == ("child", 10)
    assert server.call("POST", f"{session}/fork", id="child", step=10) == child
    for taken in ("child", session.rpartition("/")[2]):
        assert error_of(server.send("POST", f"{session}/fork", id=taken), 409)["code"] == "session_exists"
    assert server.http.get("/v1/sessions/child/state").content == server.http.get(f"{session}/state").content
    twin = "/v1/sessions/" + server.http.post(f"{session}/fork").json()["id"]

    own_way = np.concatenate([CODES[:10], CODES[:9:-1]])
    output = server.call("POST", "/v1/sessions/child/sequence", input=own_way[10:])["output"]
    same(output, reference.run(MODEL, own_way[None])[0, 10:])
    assert_goes_on(server, session)
    server.http.delete(session)
    assert_goes_on(server, twin)


def test_a_reused_row_and_id_show_nothing_of_their_last_owner(server):
    path, rows = "/v1/sessions/reused", server.metric("qlstm_pool_rows_used")
    for start in range(8):
        server.call("PUT", path, model="small")
        assert Snapshot.parse(server.http.get(f"{path}/state").content).state == MODEL.fresh_state().tobytes()
        assert_conflict(server.send("POST", f"{path}/sequence", input=CODES[20:30], step=1), 0)
        output = server.call("POST", f"{path}/step", input=CODES[start], step=0)["output"]
        same(output, reference.run(MODEL, CODES[None, start : start + 1])[0, 0])
        server.call("POST", f"{path}/sequence", input=CODES[20:30], step=1)
        server.http.delete(path)
    assert server.metric("qlstm_pool_rows_used") == rows


def test_concurrent_requests_to_one_session_apply_one_after_another(server):
    path = server.open("small")
    chunks = np.split(random_codes(np.random.default_rng(3), (900, 6)), np.cumsum([1, 1, 43] * 20)[:-1])
    with ThreadPoolExecutor(20) as pool:
        replies = list(pool.map(lambda chunk: server.call("POST", f"{path}/sequence", input=chunk), chunks))
        order = np.argsort([reply["step"] for reply in replies])
        applied = np.concatenate([chunks[index] for index in order])
        same(np.concatenate([replies[index]["output"] for index in order]), reference.run(MODEL, applied[None])[0])

        rivals = pool.map(lambda codes: server.send("POST", f"{path}/step", input=codes, step=900), CODES[:20])
        assert sorted(response.status_code for response in rivals) == [200] + [409] * 19


def packed(**tensor):
    return msgpack.packb({"input": {"dtype": "int8", "shape": [6], "data": bytes(6)} | tensor})


def text(last="0", more=""):
    return f'{{"input": [0, 0, 0, 0, 0, {last}]{more}}}'.encode()


BAD_STEPS = {
    "short": (JSON_TYPE, b'{"input": [1, 2]}', 422, "shape [2]; expected [6]"),
    "two axes": (JSON_TYPE, b'{"input": [[0, 0, 0, 0, 0, 0]]}', 422, "/sequence"),
    "ragged": (JSON_TYPE, b'{"input": [[0], [0, 0]]}', 422, "rows of one length"),
    "scalar": (JSON_TYPE, b'{"input": 1}', 422, "is a number"),
    "text": (JSON_TYPE, text('"1"'), 422, "holds text"),
    "boolean": (JSON_TYPE, text("true"), 422, "holds a boolean"),
    "null": (JSON_TYPE, text("null"), 422, "holds null"),
    "nan": (JSON_TYPE, text("NaN"), 422, "NaN or infinity"),
    "beyond float32": (JSON_TYPE, text("1e39"), 422, "NaN or infinity"),
    "huge integer": (JSON_TYPE, text("9" * 400), 422, "too large"),
    "no input": (JSON_TYPE, b"{}", 422, "no field 'input'"),
    "no body": (JSON_TYPE, b"", 422, "no field 'input'"),
    "no map": (JSON_TYPE, b"[1]", 422, "expected a map"),
    "misspelt": (JSON_TYPE, text(more=', "stpe": 10'), 422, "unknown field 'stpe'"),
    "surrogate": (JSON_TYPE, text(more=', "\\ud800": 10'), 422, "field"),
    "negative step": (JSON_TYPE, text(more=', "step": -1'), 422, "'step'"),
    "huge step": (JSON_TYPE, text(more=f', "step": {2**64}'), 422, "'step'"),
    "text step": (JSON_TYPE, text(more=', "step": "10"'), 422, "'step'"),
    "cut json": (JSON_TYPE, text()[:-3], 400, "cut off"),
    "no utf-8": (JSON_TYPE, b'{"\xff": 1}', 400, "not valid JSON"),
    "four axes": (JSON_TYPE, b'{"input": [[[[0]]]]}', 422, "nested too deeply"),
    "deep json": (JSON_TYPE, b"[" * 100_000, 400, "nested too deeply"),
    "deep msgpack": (MSGPACK_TYPE, b"\x91" * 100_000, 400, "nested too deeply"),
    "cut msgpack": (MSGPACK_TYPE, packed()[:-1], 400, "cut off"),
    "trailing": (MSGPACK_TYPE, packed() + b"\0", 400, "more bytes"),
    "bytes as key": (MSGPACK_TYPE, msgpack.packb({"input": [0] * 6, b"step": 1}), 422, "field"),
    "other integers": (MSGPACK_TYPE, packed(dtype="uint8"), 422, "int8 codes"),
    "unknown dtype": (MSGPACK_TYPE, packed(dtype="object"), 422, "'object'"),
    "few bytes": (MSGPACK_TYPE, packed(shape=[2**40, 6]), 422, "6 bytes of data"),
    "negative size": (MSGPACK_TYPE, packed(shape=[-6]), 422, "above 0"),
    "infinity": (MSGPACK_TYPE, packed(dtype="float32", data=np.full(6, np.inf, "<f4").tobytes()), 422, "infinity"),
    "many values": (MSGPACK_TYPE, msgpack.packb({"input": [0] * 300_000}), 413, "binary"),
    "oversized": (MSGPACK_TYPE, bytes(MAX_BODY + 1), 413, "--max-body-bytes"),
    "no type": ({}, text(), 415, "-H 'Content-Type: application/json'"),
    "curl's default": ({"content-type": "application/x-www-form-urlencoded"}, text(), 415, "-H 'Content-Type"),
    "compressed": (JSON_TYPE | {"content-encoding": "gzip"}, text(), 415, "uncompressed"),
}


@pytest.mark.parametrize("case", BAD_STEPS)
def test_bad_input_names_its_cause_and_leaves_the_state(server, session, case):
    headers, body, status, cause = BAD_STEPS[case]
    assert cause in error_of(server.http.post(f"{session}/step", content=body, headers=headers), status)["error"]
    assert_goes_on(server, session)


def test_limits_on_sequences(server, session):
    too_long = server.send("POST", f"{session}/sequence", input=np.zeros((100_001, 6), np.int8))
    assert error_of(too_long, 413)["code"] == "too_many_steps"
    assert error_of(server.send("POST", f"{session}/sequence", input=[]), 422)["code"] == "wrong_shape"
    endless = itertools.repeat(bytes(100_000), 25)
    assert error_of(server.http.post(f"{session}/sequence", content=endless, headers=MSGPACK_TYPE), 413)
    wide = server.send("POST", "/v1/models/other/infer", wire.JSON, input=[[0] * 6] * 13_000)
    assert "use msgpack" in error_of(wide, 413)["error"]
    assert_goes_on(server, session)


def test_a_step_named_in_the_query_is_not_ignored(server, session):
    assert "in the body" in error_of(server.send("POST", f"{session}/step?step=3", input=CODES[0]), 422)["error"]


def test_media_types_as_clients_write_them(server, session):
    body = json.dumps({"input": MODEL.input.dequantize(CODES[10]).tolist()}).encode("utf-8-sig")
    headers = {"content-type": "Application/JSON; charset=utf-8"}
    assert server.http.post(f"{session}/step", content=iter([body[:9], body[9:]]), headers=headers).json()["step"] == 11
    assert_goes_on(server, session, 11, 11)


def test_a_web_page_cannot_post_without_a_preflight(server, session):
    error_of(server.http.post(f"{session}/reset", json={}, headers={"origin": "null"}), 403)
    origin = {"origin": server.url}
    error_of(server.http.post(f"{session}/reset", headers=origin), 415)
    error_of(server.http.post(f"{session}/step", content=text(), headers=origin | {"content-type": "text/plain"}), 415)
    preflight = server.http.options(f"{session}/reset", headers=origin | {"access-control-request-method": "POST"})
    assert "access-control-allow-origin" not in preflight.headers
    assert_goes_on(server, session)


def test_unknown_routes_methods_and_ids_are_errors_like_any_other(server):
    for path in ("/nothing", "/redoc"):
        assert error_of(server.http.get(path), 404)["code"] == "unknown_route"
    response = server.http.get("/v1/sessions/a/step")
    assert (error_of(response, 405)["code"], response.headers["allow"]) == ("method_not_allowed", "POST")
    for name in ("a b", "a%0A", "x" * 129):
        assert (
            "no valid session id" in error_of(server.send("PUT", f"/v1/sessions/{name}", model="small"), 422)["error"]
        )


def test_a_disconnect_leaks_no_row(server, session):
    rows = server.metric("qlstm_pool_rows_used")
    body = wire.encode_body({"input": np.tile(CODES, (300, 1)), "step": 10}, wire.MSGPACK)
    head = f"POST {session}/sequence HTTP/1.1\r\nHost: localhost\r\nContent-Type: {wire.MSGPACK}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n".encode() + body
    with socket.create_connection(server.address) as connection:
        connection.sendall(request[:-100])
    assert server.http.get(session).json()["step"] == 10
    with socket.create_connection(server.address) as connection:
        steps = server.metric("qlstm_steps_total")
        connection.sendall(request)
        wait_until(lambda: server.metric("qlstm_steps_total") > steps)
    retried = server.http.post(f"{session}/sequence", content=body, headers=MSGPACK_TYPE)
    assert msgpack.unpackb(retried.content)["step"] == 18_010
    assert server.metric("qlstm_steps_total") == steps + 18_000
    assert (server.metric("qlstm_pool_rows_used"), server.metric("qlstm_queue_bytes")) == (rows, 0)


def test_stalled_uploads_hold_back_large_requests_only(server, session):
    head = f"POST {session}/sequence HTTP/1.1\r\nHost: localhost\r\nContent-Length: {MAX_BODY}\r\n\r\n".encode()
    large = np.zeros((5000, 10, 6), np.int8)
    with socket.create_connection(server.address) as first, socket.create_connection(server.address) as second:
        for connection in (first, second):
            connection.sendall(head + bytes(1_400_000))
        wait_until(lambda: server.metric("qlstm_body_bytes") == 2_800_000)
        refusal = server.send("POST", "/v1/models/other/infer", input=large)
        assert (error_of(refusal, 429)["code"], refusal.headers["retry-after"]) == ("queue_full", "1")
        assert_goes_on(server, session)
    wait_until(lambda: server.metric("qlstm_body_bytes") == 0)
    assert server.call("POST", "/v1/models/other/infer", input=large)["output"].shape == (5000, 10, 20)
    too_large = server.send("POST", "/v1/models/other/infer", input=np.zeros((60_000, 6), np.float32))
    assert "--max-queue-bytes" in error_of(too_large, 413)["error"]


def test_probes_metrics_and_the_log_name_the_device(server, device):
    health = server.http.get("/healthz").json()
    assert health["device"] == device.info.name and health["device"] in server.log
    assert ("on the CPU" in server.log) == (device.info.kind == "cpu")
    assert server.metric("qlstm_device_info", kernels=health["kernels"]) == 1
    sessions, errors = server.metric("qlstm_sessions"), server.metric("qlstm_errors_total", code="unknown_session")
    server.open("small")
    server.http.get("/v1/sessions/absent")
    assert server.metric("qlstm_sessions") == sessions + 1
    assert server.metric("qlstm_errors_total", code="unknown_session") == errors + 1


def test_openapi_describes_the_routes_in_both_formats(server):
    description = server.http.get("/openapi.json").json()
    OpenAPI.model_validate(description)
    step = description["paths"]["/v1/sessions/{id}/step"]["post"]
    assert (
        list(step["requestBody"]["content"]) == list(step["responses"]["200"]["content"]) == [wire.JSON, wire.MSGPACK]
    )
    fields = list(description["components"]["schemas"]["AdvanceRequest"]["properties"])
    assert fields == ["input", "inputs", "sample_rate", "output_dtype", "by_name", "step", "token"]
    assert step["requestBody"]["required"]
    for path, operations in description["paths"].items():
        for method in operations:
            response = server.http.request(method, path.format(id="absent", name="small", version=1))
            is_probe = path in ("/readyz", "/v2/health/ready")  # This server has started with a broken bundle.
            expected = (503,) if is_probe else (200, 400, 404, 422)
            assert response.status_code in expected and "unknown_route" not in response.text[:200]


def test_sigterm_lets_accepted_work_finish(tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    with serve(tmp_path) as server, ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.call, "POST", f"{server.open('small')}/sequence", input=np.tile(CODES, (5000, 1)))
        wait_until(lambda: server.metric("qlstm_steps_total"))
        server.process.terminate()
        assert reply.result()["step"] == 300_000
        server.process.wait(60)
        assert "Traceback" not in server.log


def test_mistakes_at_the_start_name_their_fix(server, tmp_path):
    def refusal(*options, **env):
        result = subprocess.run([*COMMAND, *options], capture_output=True, text=True, env=os.environ | env, timeout=120)
        assert result.returncode and "Traceback" not in result.stderr
        return result.stderr

    assert "--port" in refusal(tmp_path, "--port", str(server.address[1]))
    assert "is not a folder" in refusal(tmp_path / "absent", "--port", "0")
    assert "expected a whole number" in refusal(tmp_path, "--port", "0", QLSTM_MAX_QUEUE="many")
