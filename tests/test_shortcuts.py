"""Requests with a repeated head take a short way through the server, and must behave like any other."""

import http.client
import socket

import numpy as np
import pytest

from qlstm import reference, wire
from qlstm.model import Model, write_bundle
from random_models import random_codes, random_integer_lstm
from serving import serve, wait_until

RNG = np.random.default_rng(0)
MODEL = Model([random_integer_lstm(RNG, 6, 20)])
CODES = random_codes(RNG, (100, 6))
EXPECTED = reference.run(MODEL, CODES[None])[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder) as server:
        yield server
        assert "Traceback" not in server.log


def request(path, extra="", **fields):
    body = wire.encode_body(fields, wire.MSGPACK)
    headers = f"Host: 127.0.0.1\r\nContent-Type: {wire.MSGPACK}\r\nContent-Length: {len(body)}\r\n{extra}"
    return f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode() + body


def reply(stream):
    status = int(stream.readline().split()[1])
    headers = http.client.parse_headers(stream)
    return status, wire.decode_body(stream.read(int(headers["content-length"])), headers["content-type"])


def connect(server):
    connection = socket.create_connection(server.address, 30)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection


def test_whole_split_and_pipelined_requests_are_answered_in_order(server):
    path, rng, step = server.open("small") + "/step", np.random.default_rng(1), 0
    with connect(server) as connection, connection.makefile("rb") as stream:
        while step < 95:
            steps = range(step, step + rng.choice([1, 1, 2, 4]))
            for n in steps:
                message = request(path, input=CODES[n], step=n)
                cut = rng.integers(len(message)) if rng.random() < 0.3 else 0
                connection.sendall(message[:cut])
                connection.sendall(message[cut:])
            for n in steps:
                np.testing.assert_array_equal(reply(stream)[1]["output"], EXPECTED[n])
            step = steps.stop
        connection.sendall(request(path, input=CODES[0], step=0))
        status, fields = reply(stream)
        assert (status, fields["step"]) == (409, step)


def test_a_body_that_looks_like_a_known_request_stays_a_body(server):
    session = server.open("small")
    known = request(f"{session}/step", input=CODES[0])
    with connect(server) as connection, connection.makefile("rb") as stream:
        for _ in range(2):
            connection.sendall(known)
            assert reply(stream)[0] == 200
        connection.sendall(b"POST /absent HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: %d\r\n\r\n" % len(known))
        assert reply(stream)[0] == 404
        connection.sendall(known)
        connection.sendall(request(f"{session}/step", input=CODES[0], step=2))
        assert reply(stream)[1]["step"] == 3


def test_a_request_to_close_is_kept_every_time(server):
    path = server.open("small") + "/step"
    for _ in range(3):
        with connect(server) as connection, connection.makefile("rb") as stream:
            connection.sendall(request(path, input=CODES[0]))
            reply(stream)
            connection.sendall(request(path, "Connection: close\r\n", input=CODES[0]))
            assert reply(stream)[0] == 200 and stream.read() == b""


def test_shutdown_answers_a_repeated_request_that_was_accepted(folder):
    with serve(folder) as server, connect(server) as connection, connection.makefile("rb") as stream:
        session = server.open("small")
        step = request(f"{session}/step", input=CODES[0])
        connection.sendall(step)
        reply(stream)
        with connect(server) as other:  # A long sequence, which the step has to wait for
            other.sendall(request(f"{session}/sequence", input=np.tile(CODES, (3000, 1))))
            wait_until(lambda: server.metric("qlstm_queue_requests") == 1)
            connection.sendall(step)
            wait_until(lambda: server.metric("qlstm_queue_requests") != 1)
            server.process.terminate()
            assert reply(stream)[1]["step"] == 300_002 and stream.read() == b""
