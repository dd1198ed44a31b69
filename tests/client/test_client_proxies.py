"""Requests and streams go through the same proxy, or both through none."""
# ruff: noqa: F811

import os
import select
import socket
import socketserver
import threading

import httpx
import numpy as np
import pytest

from calling import gain
from client_models import CODES, EXPECTED, MODEL
from either_client import connect  # noqa: F401
from qlstm.client.plans import Settings
from qlstm.model import write_bundle
from serving import serve


class Forwarding(socketserver.BaseRequestHandler):
    """A forward proxy that leads only to the test's server, and notes the first method of each connection."""

    def handle(self):
        first = self.request.recv(1 << 16)
        self.server.methods.add(first.split()[0].decode())
        with socket.create_connection(self.server.target) as upstream:
            if first.startswith(b"CONNECT"):
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            else:
                upstream.sendall(first)
            other = {self.request: upstream, upstream: self.request}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(gain(1), folder / "same.safetensors")
    with serve(folder) as server:
        yield server


@pytest.fixture
def proxy(server):
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Forwarding) as proxy:
        proxy.daemon_threads, proxy.target, proxy.methods = True, server.address, set()
        threading.Thread(target=proxy.serve_forever, args=[0.01]).start()
        yield proxy
        proxy.shutdown()


@pytest.fixture(autouse=True)
def no_proxy_variables(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize(
    ("variable", "exempt", "used"),
    [
        *[(name, "", True) for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY")],
        *[(name, "", False) for name in ("HTTPS_PROXY", "WS_PROXY", "WSS_PROXY", "SOCKS_PROXY")],
        *[("HTTP_PROXY", hosts, False) for hosts in ("127.0.0.1", "localhost, *", "http://127.0.0.1")],
        ("HTTP_PROXY", "localhost", True),
    ],
)
def test_requests_and_streams_choose_alike(connect, server, proxy, monkeypatch, variable, exempt, used):
    monkeypatch.setenv(variable, f"127.0.0.1:{proxy.server_address[1]}")
    monkeypatch.setenv("NO_PROXY", exempt)
    client = connect(server.url, retries=0)
    assert client.models()
    with client.stream("small") as stream:
        np.testing.assert_array_equal(stream.step(CODES[0]), EXPECTED[0])
    assert proxy.methods == ({"GET", "CONNECT"} if used else set())
    proxy.methods.clear()
    with client.call(filter="same", sample_rate=16000) as call:
        call.send(bytes(64))
        assert call.receive() == bytes(64)
    assert proxy.methods == ({"CONNECT"} if used else set())


@pytest.mark.parametrize("url", ["http://a.test:81", "https://b.a.test", "https://ba.test", "http://[::1]:81"])
@pytest.mark.parametrize("exempt", ["", "a.test", "a.test:81", "a.test:82", "::1", "*", "https://a.test"])
@pytest.mark.parametrize("variable", ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY"])
def test_the_choice_is_that_of_httpx(monkeypatch, url, exempt, variable):
    """Nothing connects here."""
    monkeypatch.setenv(variable, "http://127.0.0.1:1")
    monkeypatch.setenv("NO_PROXY", exempt)
    with httpx.Client(verify=False) as peer:
        direct = peer._transport_for_url(httpx.URL(url)) is peer._transport
    assert Settings(url).proxy == (None if direct else "http://127.0.0.1:1")
