"""The clients and their commands, against a server whose certificate no public authority has signed."""
# ruff: noqa: F811

import shutil
import ssl
import subprocess

import numpy as np
import pytest

import qlstm
from calling import gain
from client_models import CODES, EXPECTED, MODEL
from either_client import connect  # noqa: F401
from qlstm import client as errors
from qlstm.cli import main
from qlstm.model import write_bundle
from serving import serve

pytestmark = pytest.mark.skipif(shutil.which("openssl") is None, reason="openssl is not installed")
X, Y = CODES[0], EXPECTED[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(gain(1), folder / "same.safetensors")
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
    leaf = "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE"
    for options in (
        "-subj /CN=authority -addext keyUsage=keyCertSign -keyout ca-key.pem -out ca.pem",
        f"-subj /CN=server {leaf} -CA ca.pem -CAkey ca-key.pem -keyout key.pem -out cert.pem",
    ):
        subprocess.run(f"{request} {options}".split(), cwd=folder, check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    options = ("--max-sessions", 48, "--tls-cert", folder / "cert.pem", "--tls-key", folder / "key.pem")
    with serve(folder, *options, trust=ssl.create_default_context(cafile=folder / "ca.pem")) as server:
        yield server


@pytest.mark.parametrize("way", ["variable", "context"])
def test_a_private_authority_serves_requests_and_streams(connect, server, folder, monkeypatch, way):
    if way == "variable":
        monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))
        client = connect(server.url)
    else:
        client = connect(server.url, ssl_context=ssl.create_default_context(cafile=folder / "ca.pem"))
    with client.session("small") as session, client.stream("small") as stream, client.packed("small") as packed:
        np.testing.assert_array_equal(session.sequence(X), Y)
        np.testing.assert_array_equal(stream.step(X), Y)
        np.testing.assert_array_equal(packed.step(packed.open(3).handles, CODES).output, EXPECTED)
    with client.call(filter="same", sample_rate=16000) as call:
        call.send(bytes(64))
        assert call.receive() == bytes(64)


def test_a_stream_sends_far_ahead_while_it_is_answered(connect, server, folder):
    client = connect(server.url, retries=0, ssl_context=ssl.create_default_context(cafile=folder / "ca.pem"))
    codes = np.tile(CODES, (10, 20, 1))
    with client.packed("small") as packed:
        handles = packed.open(len(codes)).handles
        for _ in range(20):
            packed.send(handles, codes)
        outputs = np.concatenate([packed.receive().check().output for _ in range(20)], axis=1)
    np.testing.assert_array_equal(outputs[-3:], client.infer("small", np.tile(codes[-3:], (1, 20, 1))))


def test_an_unknown_authority_is_refused_by_name(connect, server):
    client = connect(server.url, retries=0)
    for opener in (client.session, client.stream, lambda name: client.call(filter=name, sample_rate=16000)):
        with pytest.raises(errors.ConnectionFailed, match=r"(?i)certificate.verify.failed"):
            opener("small")


def test_a_call_checks_the_servers_name(connect, server, folder):
    trust = ssl.create_default_context(cafile=folder / "ca.pem")
    client = connect(server.url.replace("127.0.0.1", "localhost"), retries=0, ssl_context=trust)
    with pytest.raises(errors.ConnectionFailed, match="mismatch"):
        client.call(filter="same", sample_rate=16000)


def test_a_context_is_never_silently_unused():
    with pytest.raises(errors.InvalidInput, match="https"):
        qlstm.Client("http://127.0.0.1:8000", ssl_context=ssl.create_default_context())


def test_the_commands_trust_the_variable(server, folder, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(folder / "ca.pem"))
    assert main(["sessions", server.url]) == 0
    for transport in ("packed", "http"):
        load = ["--transport", transport, "--sessions", "4", "--seconds", "0.05", "--warm-up", "0"]
        assert main(["bench", server.url, "small", *load]) == 0
