"""Small steps take a fast way into the server, and must behave like any other."""

import json

import numpy as np
import pytest

from qlstm import reference, wire
from qlstm.model import Model, write_bundle
from random_models import random_codes, random_integer_lstm
from raw_sockets import raw_socket, request
from serving import error_of, serve, wait_until
from streaming import MODELS

RNG = np.random.default_rng(0)
MODEL = Model([random_integer_lstm(RNG, 6, 20)])
OTHER = Model([random_integer_lstm(np.random.default_rng(5), 6, 20)])
CODES = random_codes(RNG, (100, 6))
EXPECTED = reference.run(MODEL, CODES[None])[0]
LOG_FASTAPI = """
import sys, fastapi
usual = fastapi.FastAPI.__call__
async def logged(app, scope, *rest):
    print("Through FastAPI:", scope.get("path"), file=sys.stderr, flush=True)
    await usual(app, scope, *rest)
fastapi.FastAPI.__call__ = logged
"""
H2C = "Connection: Upgrade, HTTP2-Settings\r\nUpgrade: h2c\r\nHTTP2-Settings: AAMAAABk\r\n"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(OTHER, folder / "other.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, "--workers", 1, prelude=LOG_FASTAPI) as server:
        yield server
        assert "Traceback" not in server.log


def fast_steps(server):
    return server.metric("qlstm_fast_steps_total")


def v2_request(sequence, values, binary, **parameters):
    """The headers and the body."""
    tensor = {"name": "input", "datatype": "FP32" if values.dtype.kind == "f" else "INT8", "shape": values.shape}
    tensor |= {"parameters": {"binary_data_size": values.nbytes}} if binary else {"data": values.tolist()}
    head = json.dumps({"inputs": [tensor], "parameters": {"sequence_id": sequence, **parameters}}).encode()
    return ({"inference-header-content-length": str(len(head))}, head + values.tobytes()) if binary else ({}, head)


def test_steps_of_any_session_skip_fastapi_from_the_first(server):
    paths, before = [server.open("small") + "/step" for _ in range(20)], fast_steps(server)
    timed = server.metric("qlstm_request_seconds_count", route="/v1/sessions/{id}/step")
    with raw_socket(server) as peer:
        for step in range(3):
            for path in paths:
                peer.send(request(path, f"X-Request-Id: {step}{path}\r\n", input=CODES[step], step=step))
                np.testing.assert_array_equal(peer.reply()[1]["output"], EXPECTED[step])
    assert fast_steps(server) - before == 60
    assert server.metric("qlstm_request_seconds_count", route="/v1/sessions/{id}/step") - timed == 60
    assert server.http.get("/absent").status_code == 404
    assert "Through FastAPI: /absent" in server.log
    assert not any(f"Through FastAPI: {path}" in server.log for path in paths)


@pytest.mark.parametrize("binary", [False, True])
def test_v2_sequences_take_the_fast_way(server, binary):
    before = fast_steps(server)
    for step in range(3):
        for sequence in (7, "seven", "no/valid id"):
            flags = {"sequence_start": step == 0, "sequence_end": step == 2}
            headers, body = v2_request(sequence, CODES[step], binary, **flags)
            reply = server.http.post("/v2/models/small/infer", content=body, headers=headers).json()
            assert reply["outputs"][0]["data"] == EXPECTED[step].tolist()
            assert (reply["parameters"]["sequence_id"], reply["parameters"]["step"]) == (sequence, step + 1)
    assert fast_steps(server) - before == 9


def test_both_ways_give_the_same_bytes(server):
    """Each request is numbered and sent twice. `Content-Encoding: identity` sends the second to the routes."""
    rng, session = np.random.default_rng(3), server.open("small")
    inputs = [CODES[0], CODES[:2], CODES[0, :5], np.float32([9e9] * 6), np.float32([np.nan] * 6), np.zeros(6, "f4")]
    extras = [{}] * 6 + [{"output_dtype": "float32"}, {"output_dtype": "int16"}, {"sample_rate": 8000}]
    extras += [{"step": 10**6}, {"step": True}, {"step": -1}, {"by_name": True}, {"token": 1}]
    headers, body = v2_request(99, CODES[0], True, sequence_start=True)
    server.http.post("/v2/models/small/infer", content=body, headers=headers).raise_for_status()
    before, statuses = fast_steps(server), []
    for _ in range(150):
        values, extra, binary = inputs[rng.integers(len(inputs))], extras[rng.integers(len(extras))], rng.random() < 0.5
        if rng.random() < 0.5:
            path, media_type = f"{session}/step", wire.MSGPACK if binary else wire.JSON
            fields = {"input": values, "step": server.http.get(session).json()["step"]} | extra
            headers, body = {"content-type": media_type}, wire.encode_body(fields, media_type)
        else:
            path, fields = "/v2/models/small/infer", {"step": server.http.get("/v1/sessions/small:99").json()["step"]}
            headers, body = v2_request(
                99, values, binary, binary_data_output=bool(rng.random() < 0.5), **fields | extra
            )
        fast, routed = (
            server.http.post(path, content=body, headers=headers | more | {"x-request-id": "both"})
            for more in ({}, {"content-encoding": "identity"})
        )
        assert (fast.status_code, fast.content) == (routed.status_code, routed.content)
        assert {**fast.headers, "date": ""} == {**routed.headers, "date": ""}
        statuses.append(fast.status_code)
    assert {200, 400, 409, 422} <= set(statuses) and fast_steps(server) - before == statuses.count(200)


def test_workers_learn_a_sessions_model_and_are_corrected_when_it_is_made_anew(folder):
    path = "/v1/sessions/reused"
    with serve(folder, "--workers", 2) as server, raw_socket(server) as first, raw_socket(server) as second:
        for name, model in [("small", MODEL), ("other", OTHER)] * 2:
            server.call("PUT", path, model=name)
            expected = reference.run(model, CODES[None, :6])[0]
            for step, peer in enumerate([first, second] * 3):
                if step == 2:  # Each worker has met the session now.
                    before = fast_steps(server)
                peer.send(request(f"{path}/step", input=CODES[step]))
                np.testing.assert_array_equal(peer.reply()[1]["output"], expected[step])
            assert fast_steps(server) - before == 4
            server.http.delete(path).raise_for_status()
        first.send(request(f"{path}/step", input=CODES[0]))
        assert first.reply()[0] == 404


def test_a_worker_tries_the_likeliest_model_on_sessions_that_it_has_not_met(folder):
    with serve(folder, "--workers", 2) as server, raw_socket(server) as first, raw_socket(server) as second:
        paths = [server.open("small") + "/step" for _ in range(10)]
        for step, peer in enumerate([first, second]):
            for _ in range(2):
                peer.send(request(paths[0], input=CODES[0]))
                assert peer.reply()[0] == 200
            before = fast_steps(server)
            for path in paths[1:]:
                peer.send(request(path, input=CODES[step]))
                np.testing.assert_array_equal(peer.reply()[1]["output"], EXPECTED[step])
            assert fast_steps(server) - before == 9
            peer.send(request(server.open("other") + "/step", input=CODES[0]))
            np.testing.assert_array_equal(peer.reply()[1]["output"], reference.run(OTHER, CODES[None, :1])[0, 0])


def test_an_idle_connection_is_closed_after_a_fast_step(folder):
    prelude = "from qlstm.api import web_server; web_server.KEEP_ALIVE_SECONDS = 1"
    with serve(folder, "--workers", 1, "--max-request-seconds", 3600, prelude=prelude) as server:
        path = server.open("small") + "/step"
        with raw_socket(server) as peer:
            peer.send(request(path, input=CODES[0]))
            assert peer.reply()[0] == 200 and peer.incoming.read() == b""
        assert fast_steps(server) == 1


def test_a_step_that_the_routes_take_over_keeps_its_place_in_a_pipeline(server):
    path = server.open("small") + "/step"
    with raw_socket(server) as peer:
        peer.send(b"".join(request(path, input=CODES[0], step=step) for step in (1, 0, 1)))
        assert [(status, fields["step"]) for status, fields in (peer.reply() for _ in range(3))] == [
            (409, 0),
            (200, 1),
            (200, 2),
        ]


def test_a_wrong_method_is_told_all_that_its_path_takes(server):
    response = server.http.patch("/v1/sessions/any")
    assert error_of(response, 405) and set(response.headers["allow"].split(", ")) == {"GET", "HEAD", "PUT", "DELETE"}


def test_whole_split_and_pipelined_requests_are_answered_in_order(server):
    path, rng, step, before = server.open("small") + "/step", np.random.default_rng(1), 0, fast_steps(server)
    with raw_socket(server) as peer:
        while step < 95:
            steps = range(step, step + rng.choice([1, 1, 2, 4]))
            for n in steps:
                message = request(path, input=CODES[n], step=n)
                cut = rng.integers(len(message)) if rng.random() < 0.3 else 0
                peer.send(message[:cut])
                peer.send(message[cut:])
            for n in steps:
                np.testing.assert_array_equal(peer.reply()[1]["output"], EXPECTED[n])
            step = steps.stop
        peer.send(request(path, input=CODES[0], step=0))
        status, fields = peer.reply()
        assert (status, fields["step"]) == (409, step)
    assert 0 < fast_steps(server) - before < step


def test_a_long_pipeline_is_answered_in_order(server):
    path = server.open("small") + "/step"
    with raw_socket(server) as peer:
        peer.send(b"".join(request(path, input=CODES[0], step=step) for step in range(200)))
        assert [peer.reply()[1]["step"] for _ in range(200)] == list(range(1, 201))


def test_a_body_that_looks_like_a_known_request_stays_a_body(server):
    session, before = server.open("small"), fast_steps(server)
    known = request(f"{session}/step", input=CODES[0])
    with raw_socket(server) as peer:
        for _ in range(2):
            peer.send(known)
            assert peer.reply()[0] == 200
        peer.send(b"POST /absent HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % len(known))
        assert peer.reply()[0] == 404
        peer.send(known)
        peer.send(request(f"{session}/step", input=CODES[0], step=2))
        assert peer.reply()[1]["step"] == 3
    assert fast_steps(server) - before == 3


def test_a_known_head_lets_in_only_the_same_key_and_a_known_form_only_good_values(folder):
    ann, bob = (f"Authorization: Bearer {key * 24}\r\n" for key in "ab")
    with (
        serve(folder, "--workers", 1, "--api-key", f"ann:{'a' * 24},bob:{'b' * 24}") as server,
        raw_socket(server) as peer,
    ):

        def send(key, values=CODES[0], **fields):
            peer.send(request("/v1/sessions/own/step", key, input=values, **fields))
            return peer.reply()[0]

        peer.send(request("/v1/sessions/own", ann, method="PUT", model="small"))
        assert peer.reply()[0] == 200
        assert [send(key) for key in (ann, ann, bob, bob, ann, ann.replace("aaa", "ccc"), "")] == [
            *(200, 200, 404, 404, 200),
            *(401, 401),
        ]
        real, bad = np.zeros(6, np.float32), np.full(6, np.nan, np.float32)
        assert [send(ann, values) for values in (real, real, bad, real)] == [200, 200, 422, 200]
        short = {"dtype": "int8", "shape": [6], "data": bytes(5)}
        assert [send(ann, step=6), send(ann, step=True), send(ann, step=-1), send(ann, short)] == [200, 422, 422, 422]


def test_a_request_to_close_is_kept_every_time(server):
    path, before = server.open("small") + "/step", fast_steps(server)
    for _ in range(3):
        with raw_socket(server) as peer:
            for _ in range(2):
                peer.send(request(path, input=CODES[0]))
                peer.reply()
            peer.send(request(path, "Connection: close\r\n", input=CODES[0]))
            assert peer.reply()[0] == 200 and peer.incoming.read() == b""
    assert fast_steps(server) - before == 6


def chunked(message):
    head, body = message.split(b"\r\n\r\n", 1)
    head = head.replace(b"Content-Length: %d" % len(body), b"Transfer-Encoding: chunked")
    return head + b"\r\n\r\n" + b"".join(b"%x\r\n%b\r\n" % (len(part), part) for part in (body[:5], body[5:], b""))


@pytest.mark.parametrize("upgrade", [H2C, "Connection: upgrade\r\nUpgrade: TLS/1.2\r\n"])
def test_an_upgrade_that_is_no_websocket_changes_no_answer(server, upgrade):
    session, rng = server.open("small"), np.random.default_rng(2)
    with raw_socket(server) as peer:
        peer.send(request(f"{session}/reset", upgrade, step=999))
        assert peer.reply()[0] == 409
        for first in range(0, 60, 3):
            messages = [request(f"{session}/step", upgrade, input=CODES[n], step=n) for n in range(first, first + 3)]
            data = b"".join(chunked(message) if rng.random() < 0.4 else message for message in messages)
            head_end = data.index(b"\r\n\r\n") + 4
            cut = rng.choice([0, head_end, head_end + 3, rng.integers(len(data))])
            peer.send(data[:cut])
            server.http.get("/healthz")  # By its answer the server has read the first part.
            peer.send(data[cut:])
            np.testing.assert_array_equal([peer.reply()[1]["output"] for _ in messages], EXPECTED[first : first + 3])
        peer.send(request(f"{session}/sequence", upgrade, input=np.tile(CODES, (200, 1))))
        assert peer.reply()[1]["step"] == 20_060


def test_a_fast_step_that_is_refused_as_not_finite_runs_once(tmp_path):
    write_bundle(MODELS["gain"], tmp_path / "gain.safetensors")
    with serve(tmp_path, "--workers", 1, prelude=LOG_FASTAPI) as server, raw_socket(server) as peer:
        path = server.open("gain") + "/step"
        peer.send(request(path, input=np.full(8, 3e38, np.float32)))
        status, reply = peer.reply()
        assert (status, reply["code"]) == (422, "not_finite")
        assert server.metric("qlstm_steps_total") == 1 and f"Through FastAPI: {path}" not in server.log


def test_while_draining_the_fast_way_asks_its_client_to_reconnect(folder):
    with serve(folder, "--workers", 1, "--drain-delay", 3600) as server, raw_socket(server) as peer:
        step = request(server.open("small") + "/step", input=CODES[0])
        try:
            peer.send(step)
            peer.reply()
            server.process.terminate()
            wait_until(lambda: server.http.get("/readyz").status_code == 503)
            peer.send(step)
            assert peer.reply()[0] == 200 and peer.headers["connection"] == "close" and peer.incoming.read() == b""
            assert fast_steps(server) == 2
        finally:
            server.process.kill()


def test_shutdown_answers_a_fast_step_that_was_accepted(folder):
    with serve(folder) as server, raw_socket(server) as peer, raw_socket(server) as other:
        session = server.open("small")
        step = request(f"{session}/step", input=CODES[0])
        peer.send(step)
        peer.reply()
        other.send(request(f"{session}/sequence", input=np.tile(CODES, (3000, 1))))  # The step has to wait for it.
        wait_until(lambda: server.metric("qlstm_queue_requests") == 1)
        peer.send(step)
        wait_until(lambda: server.metric("qlstm_queue_requests") == 2)
        server.process.terminate()
        assert peer.reply()[1]["step"] == 300_002 and peer.incoming.read() == b""
