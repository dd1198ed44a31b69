"""Requests with a repeated head take a short way through the server, and must behave like any other."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import Model, write_bundle
from random_models import random_codes, random_integer_lstm
from raw_sockets import raw_socket, request
from serving import serve, wait_until

RNG = np.random.default_rng(0)
MODEL = Model([random_integer_lstm(RNG, 6, 20)])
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
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, prelude=LOG_FASTAPI) as server:
        yield server
        assert "Traceback" not in server.log


def short_ways(server):
    return server.metric("qlstm_repeated_heads_total")


def test_a_repeated_head_is_parsed_once_and_skips_fastapi(server):
    path, before = server.open("small") + "/step", short_ways(server)
    with raw_socket(server) as peer:
        for step in range(10):
            peer.send(request(path, input=CODES[step], step=step))
            np.testing.assert_array_equal(peer.reply()[1]["output"], EXPECTED[step])
    assert short_ways(server) - before == 9
    assert server.http.get("/absent").status_code == 404
    assert "Through FastAPI: /absent" in server.log and f"Through FastAPI: {path}" not in server.log


def test_whole_split_and_pipelined_requests_are_answered_in_order(server):
    path, rng, step, before = server.open("small") + "/step", np.random.default_rng(1), 0, short_ways(server)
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
    assert 0 < short_ways(server) - before < step


def test_a_long_pipeline_is_answered_in_order(server):
    path = server.open("small") + "/step"
    with raw_socket(server) as peer:
        peer.send(b"".join(request(path, input=CODES[0], step=step) for step in range(200)))
        assert [peer.reply()[1]["step"] for _ in range(200)] == list(range(1, 201))


def test_a_body_that_looks_like_a_known_request_stays_a_body(server):
    session, before = server.open("small"), short_ways(server)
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
    assert short_ways(server) - before == 1


def test_a_request_to_close_is_kept_every_time(server):
    path, before = server.open("small") + "/step", short_ways(server)
    for _ in range(3):
        with raw_socket(server) as peer:
            for _ in range(2):
                peer.send(request(path, input=CODES[0]))
                peer.reply()
            peer.send(request(path, "Connection: close\r\n", input=CODES[0]))
            assert peer.reply()[0] == 200 and peer.incoming.read() == b""
    assert short_ways(server) - before == 3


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


def test_while_draining_the_short_way_asks_its_client_to_reconnect(folder):
    with serve(folder, "--drain-delay", 3600) as server, raw_socket(server) as peer:
        step = request(server.open("small") + "/step", input=CODES[0])
        try:
            peer.send(step)
            peer.reply()
            server.process.terminate()
            wait_until(lambda: server.http.get("/readyz").status_code == 503)
            peer.send(step)
            assert peer.reply()[0] == 200 and peer.headers["connection"] == "close" and peer.incoming.read() == b""
            assert short_ways(server) == 1
        finally:
            server.process.kill()


def test_shutdown_answers_a_repeated_request_that_was_accepted(folder):
    with serve(folder) as server, raw_socket(server) as peer, raw_socket(server) as other:
        session = server.open("small")
        step = request(f"{session}/step", input=CODES[0])
        peer.send(step)
        peer.reply()
        other.send(request(f"{session}/sequence", input=np.tile(CODES, (3000, 1))))  # The step has to wait for it.
        wait_until(lambda: server.metric("qlstm_queue_requests") == 1)
        peer.send(step)
        wait_until(lambda: short_ways(server) == 1)
        server.process.terminate()
        assert peer.reply()[1]["step"] == 300_002 and peer.incoming.read() == b""
