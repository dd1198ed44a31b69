"""HTTPS and wss with a real certificate, which `openssl` makes."""

import signal
import socket
import ssl
import subprocess
from contextlib import ExitStack

import numpy as np
import pytest
from websockets.sync.client import connect

from client_models import CODES, EXPECTED, MODEL
from qlstm import wire
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.cli import main
from qlstm.model import FloatDense, Model, Signal, Tensor, write_bundle
from raw_sockets import frame, raw_socket, request
from serving import serve, wait_until

CONNECTIONS = 8
WIDE = Model([FloatDense(input=Signal(4), output=Signal(4096), tensors={"weights": Tensor(np.ones((4096, 4), "f"))})])
LARGE_REPLY = np.ones((1000, 4), np.float32)
NEW_KEY = "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(WIDE, folder / "wide.safetensors")
    for command in (
        f"req -x509 {NEW_KEY} -subj /CN=test -addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem",
        f"req -x509 {NEW_KEY} -subj /CN=other -keyout other.pem -out other-cert.pem",
        "genpkey -algorithm ed25519 -out other-kind.pem",
        "pkey -in key.pem -aes256 -passout pass:secret -out locked.pem",
    ):
        subprocess.run(["openssl", *command.split()], cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def trust(folder):
    return ssl.create_default_context(cafile=folder / "cert.pem")


@pytest.fixture(scope="module")
def server(folder, trust):
    options = ("--max-sessions", 48, "--max-connections", CONNECTIONS, "--max-request-seconds", 3)
    env = {"QLSTM_TLS_KEY": str(folder / "key.pem")}
    with serve(folder, *options, "--tls-cert", folder / "cert.pem", env=env, trust=trust) as server:
        yield server
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


def test_requests_and_streams_are_served_encrypted(server, trust):
    assert server.url.startswith("https://")
    with raw_socket(server, trust) as peer:
        peer.send(request("/v1/sessions", model="small"))
        path = f"/v1/sessions/{peer.reply()[1]['id']}/step"
        for step in range(3):
            peer.send(request(path, input=CODES[0, step]))
            np.testing.assert_array_equal(peer.reply()[1]["output"], EXPECTED[0, step])
    assert server.metric("qlstm_fast_steps_total") == 3
    assert (server.call("POST", "/v1/models/wide/infer", input=LARGE_REPLY)["output"] == 4).all()
    with connect(server.url.replace("http", "ws") + "/v1/stream", ssl=trust, proxy=None, max_size=None) as stream:
        for fields in ({"op": "attach", "model": "wide"}, {"op": "step", "input": LARGE_REPLY}):
            stream.send(wire.encode_body(fields, wire.MSGPACK))
            reply = wire.decode_body(stream.recv(60), wire.MSGPACK)
        np.testing.assert_array_equal(reply["output"], np.full((1000, 4096), 4))


def test_a_hello_that_waits_before_the_socket_is_accepted_is_answered(server, trust):
    with ExitStack() as stack:
        server.process.send_signal(signal.SIGSTOP)
        stack.callback(server.process.send_signal, signal.SIGCONT)
        peer = stack.enter_context(raw_socket(server))
        tls = stack.enter_context(
            trust.wrap_socket(peer.socket.dup(), server_hostname="127.0.0.1", do_handshake_on_connect=False)
        )
        tls.setblocking(False)
        with pytest.raises(ssl.SSLWantReadError):
            tls.do_handshake()
        server.process.send_signal(signal.SIGCONT)
        tls.settimeout(60)
        tls.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert tls.recv(12) == b"HTTP/1.1 200"


def test_plain_http_and_a_client_that_does_not_trust_it_get_nothing(server):
    with raw_socket(server) as peer:
        peer.send(b"GET /healthz HTTP/1.1\r\n\r\n")
        assert not peer.incoming.read().startswith(b"HTTP")
    with pytest.raises(ssl.SSLCertVerificationError), raw_socket(server, ssl.create_default_context()):
        pass
    wait_until(lambda: server.metric("qlstm_connections") == 1)


def test_an_unread_reply_counts_until_its_stream_is_ended(server, trust):
    with raw_socket(server, trust) as peer:
        peer.upgrade().call("attach", model="wide")
        peer.send(frame("step", input=LARGE_REPLY))
        peer.incoming.read(1 << 20)
        assert server.metric("qlstm_stream_bytes") > 16_000_000
        wait_until(lambda: server.metric("qlstm_stream_bytes") == 0 and server.metric("qlstm_connections") == 1)


def test_stalled_handshakes_count_give_way_and_time_out(server, trust):
    server.call("GET", "/v1/models")
    with ExitStack() as stack:
        stalled = [stack.enter_context(raw_socket(server)) for _ in range(CONNECTIONS + SPARE_CONNECTIONS + 5)]
        stalled[-1].send(b"\x16\x03\x01\x02\x00\x01")  # The start of a ClientHello
        with raw_socket(server, trust) as peer:
            peer.send(request("/v1/models/small/infer", input=CODES[0]))
            assert peer.reply()[0] == 200
            assert 2 < server.metric("qlstm_connections") <= CONNECTIONS + SPARE_CONNECTIONS
        for peer in stalled:
            peer.wait_for_end()
        wait_until(lambda: server.metric("qlstm_connections") == 1)


@pytest.mark.parametrize("sent", [b"", b"GET / HTTP/1.1\r\n\r\n", b"\x16\x03\x01\x02\x00\x01"])
def test_connections_that_end_before_their_handshake_leave_no_memory_behind(server, sent):
    def probe(times):
        for _ in range(times):
            with raw_socket(server) as peer:
                peer.send(sent)
                peer.socket.shutdown(socket.SHUT_WR)
                peer.wait_for_end()
        return server.metric("process_resident_memory_bytes")

    before = probe(200)
    assert probe(1000) - before < 1000 * 4096


@pytest.mark.parametrize(
    ("certificate", "key", "message"),
    [
        ("cert.pem", "", "--tls-key is missing"),
        ("", "key.pem", "--tls-cert is missing"),
        ("cert.pem", "absent.pem", "absent.pem: No such file"),
        ("cert.pem", "other.pem", "other.pem does not belong to"),
        ("cert.pem", "other-kind.pem", "other-kind.pem does not belong to"),
        ("cert.pem", "locked.pem", "locked.pem is encrypted"),
        ("cert.pem", "cert.pem", "cert.pem holds no private key"),
        ("key.pem", "cert.pem", "key.pem holds no certificate"),
    ],
)
def test_a_bad_certificate_or_key_is_named(folder, monkeypatch, capsys, certificate, key, message):
    monkeypatch.chdir(folder)
    monkeypatch.setattr("qlstm.server.process.start_logging", lambda form, level: None)
    assert main(["serve", ".", "--port", "0", "--tls-cert", certificate, "--tls-key", key]) == 1
    assert message in capsys.readouterr().err


def test_no_ticket_comes_while_a_client_may_be_writing(server, trust):
    with (
        socket.create_connection(server.address) as plain,
        trust.wrap_socket(plain, server_hostname="127.0.0.1") as tls,
    ):
        tls.sendall(request("/healthz", method="GET"))
        assert tls.recv(12) == b"HTTP/1.1 200" and tls.version() == "TLSv1.3" and not tls.session.has_ticket
