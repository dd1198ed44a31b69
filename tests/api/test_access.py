"""API keys, Host and Origin, and the limits on connections, against real servers."""

import json
import re
import socket
import subprocess
from contextlib import ExitStack
from pathlib import Path

import httpx
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from client_models import CODES, MODEL
from qlstm import wire
from qlstm.api.access import Access, Forbidden, Unauthorized, read_keys
from qlstm.errors import InvalidInput
from qlstm.model import write_bundle
from serving import COMMAND, error_of, reserved_port, serve, wait_until

ANN, ANN_NEXT, BOB = "ann-0123456789abcdef", "ann-fedcba9876543210", "bob-0123456789abcdef"
PUBLIC = {"/healthz", "/readyz", "/metrics", "/v2/health/live", "/v2/health/ready"}
MAX_CONNECTIONS = 12


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    return folder


@pytest.fixture(scope="module")
def keyed(folder):
    (folder / "keys").write_text(f"\ufeff# Ann's next key\r\n\r\n ann:{ANN_NEXT} \r\n", encoding="utf-8")
    options = ("--max-sessions", 48, "--api-key-file", folder / "keys", "--allow-anonymous")
    with serve(folder, *options, env={"QLSTM_API_KEY": f"ann:{ANN}, {BOB}"}) as server:
        yield server
        shown = server.log + server.http.get("/metrics").text
        assert not any(secret in shown for secret in (ANN, ANN_NEXT, BOB, "Traceback"))
        assert all(json.loads(line).keys() >= {"time", "level", "message"} for line in server.log.splitlines())


@pytest.fixture(scope="module")
def keyless(folder):
    options = ("--max-sessions", 48, "--max-connections", MAX_CONNECTIONS, "--max-request-seconds", 1)
    with serve(folder, *options, "--allowed-hosts", "Speech.test") as server:
        yield server
        assert "Traceback" not in server.log


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def stream_of(server, **options):
    return connect(server.url.replace("http", "ws") + "/v1/stream", proxy=None, **options)


def exchange(stream, **fields):
    stream.send(wire.encode_body(fields, wire.MSGPACK))
    return wire.decode_body(stream.recv(60), wire.MSGPACK)


def test_only_probes_and_metrics_answer_without_a_key(keyed):
    paths = keyed.http.get("/openapi.json", headers=bearer(ANN)).json()["paths"]
    assert {path for path, methods in paths.items() if not all(each["security"] for each in methods.values())} == set(
        PUBLIC
    )
    for path, methods in (paths | {"/openapi.json": ["GET"]}).items():
        for method in methods:
            for headers in ({}, bearer(ANN[:-1]), bearer(""), {"authorization": f"Basic {ANN}"}):
                headers = {name: value.strip() for name, value in headers.items()}
                response = keyed.http.request(method, path.format(id="s", name="small", version=1), headers=headers)
                assert response.status_code == (200 if path in PUBLIC else 401), (method, path)
                assert path in PUBLIC or response.headers["www-authenticate"] == "Bearer"


def test_a_key_sees_only_the_sessions_of_its_owner(keyed):
    http, path, step = keyed.http, "/v1/sessions/call", {"input": [0.0] * 6}
    http.put(path, json={"model": "small"}, headers=bearer(ANN)).raise_for_status()
    http.post(f"{path}/step", json=step, headers=bearer(ANN)).raise_for_status()
    for method, end, body in [
        ("GET", "", None),
        ("GET", "/state", None),
        ("DELETE", "", None),
        ("POST", "/step", step),
    ]:
        assert http.request(method, path + end, json=body, headers=bearer(BOB)).status_code == 404
    assert http.put(path, json={"model": "small"}, headers=bearer(BOB)).json()["step"] == 0
    assert http.get(path, headers=bearer(ANN_NEXT)).json()["step"] == 1


def test_each_step_on_a_connection_has_its_own_verdict(keyed):
    body = json.dumps({"input": [0.0] * 6})
    keyed.http.put("/v1/sessions/again", json={"model": "small"}, headers=bearer(ANN)).raise_for_status()
    with socket.create_connection(keyed.address, 60) as connection:
        for key, status in [(ANN, 200), (BOB, 404), ("wrong", 401)] * 3:
            head = f"POST /v1/sessions/again/step HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n"
            connection.sendall(f"{head}content-type: {wire.JSON}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())
            reply = connection.recv(4096)
            while not reply.endswith(b"}"):
                reply += connection.recv(4096)
            assert int(reply.split()[1]) == status


def test_a_stream_gives_its_key_in_the_header_or_the_first_message(keyed):
    with stream_of(keyed, additional_headers=bearer(ANN)) as stream:
        assert exchange(stream, op="attach", id="spoken", model="small")["step"] == 0
        assert exchange(stream, op="step", input=wire.pack_tensor(CODES[0, 0]))["step"] == 1
    with stream_of(keyed, origin="https://page.test") as stream:
        assert exchange(stream, op="attach", id="spoken", key=BOB)["code"] == "unknown_session"
    with stream_of(keyed, origin="https://page.test") as stream:
        assert exchange(stream, op="attach", id="spoken", key=ANN)["id"] == "spoken"
    for key in ({}, {"key": "wrong"}, {"key": 5}):
        with stream_of(keyed) as stream:
            assert exchange(stream, op="hello", model="small", **key)["code"] == "unauthorized"
            with pytest.raises(ConnectionClosed, match="1008"):
                stream.recv(60)


def test_a_stream_that_is_not_let_in_cannot_send_a_large_frame(keyed):
    with stream_of(keyed) as stream:
        assert exchange(stream, op="hello", model="x" * (8 << 20))["code"] == "too_large"
        with pytest.raises(ConnectionClosed, match="1008"):
            stream.recv(60)


@pytest.mark.parametrize(
    ("headers", "code"),
    [
        ({"host": "localhost:1"}, None),
        ({"host": "[::1]:1", "origin": "http://[::1]:1"}, None),
        ({"host": "SPEECH.test:1"}, None),
        ({"origin": "https://speech.test"}, None),
        ({"host": "page.test", "origin": "http://page.test"}, "forbidden_host"),
        ({"host": "localhost.page.test"}, "forbidden_host"),
        ({"host": "["}, "forbidden_host"),
        ({"origin": "http://page.test"}, "forbidden_origin"),
        ({"origin": "http://127.0.0.1:1"}, "forbidden_origin"),
        ({"origin": "null"}, "forbidden_origin"),
    ],
)
def test_without_a_key_host_and_origin_are_checked(keyless, headers, code):
    assert keyless.http.get("/v1/models", headers=headers).json().get("code") == code
    assert keyless.http.get("/healthz", headers=headers).status_code == 200


def test_without_a_key_no_other_site_opens_a_stream(keyless):
    with pytest.raises(InvalidStatus, match="403"):
        stream_of(keyless, origin="http://page.test")


def test_a_wildcard_allows_any_host_but_no_other_origin():
    access = Access(allowed_hosts=["*"])
    assert access.admit({b"host": b"any.test"}) == ""
    with pytest.raises(Forbidden):
        access.admit({b"host": b"any.test", b"origin": b"http://page.test"})


def test_an_unnamed_key_has_a_fixed_owner_that_a_new_key_can_take_over():
    owner = Access([BOB]).admit({}, BOB)
    assert owner == "key-38f684688c338d1ad4fd"  # Stored sessions depend on it.
    rotated = Access([f"{owner}:{ANN}"])
    assert rotated.admit({}, ANN) == owner
    with pytest.raises(Unauthorized):
        rotated.admit({}, BOB)


@pytest.mark.parametrize("keys", [[f"ann:{ANN}", f"bob:{ANN}"], [f"{ANN}:"], [f"a:b:{ANN}"], [f'"{ANN}"']])
def test_bad_keys_are_refused_without_being_shown(keys):
    with pytest.raises(InvalidInput) as refusal:
        Access(keys)
    assert ANN not in str(refusal.value)


def test_an_empty_key_file_does_not_open_the_server(tmp_path):
    (tmp_path / "keys").write_text("# none yet\n")
    with pytest.raises(InvalidInput, match="holds no API key"):
        read_keys(tmp_path / "keys")


def test_listening_beyond_loopback_needs_a_key_or_consent(tmp_path):
    command = [*COMMAND, tmp_path, "--host", "0.0.0.0", "--port", "0"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "--allow-anonymous" in result.stderr


def test_unfinished_requests_are_ended(keyless):
    post = b"POST /v1/sessions HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\ncontent-length: 9\r\n"
    cases = {b"": b"", b"\r\n": b"", post: b"408", post + b"\r\n": b"408", post + b"\r\n{": b"408"}
    with ExitStack() as stack:
        connections = [stack.enter_context(socket.create_connection(keyless.address, 60)) for _ in cases]
        for connection, sent in zip(connections, cases, strict=True):
            connection.sendall(sent)
        assert [connection.recv(4096)[9:12] for connection in connections] == list(cases.values())


def test_an_endless_head_is_ended(keyless):
    with socket.create_connection(keyless.address, 60) as connection, pytest.raises(ConnectionError):
        connection.sendall(b"GET / HTTP/1.1\r\nx: ")
        for _ in range(1000):
            connection.sendall(b"x" * 65536)
    assert keyless.metric("qlstm_errors_total", code="too_large") == 1


def test_beyond_the_connection_limit_only_probes_answer(keyless):
    wait_until(lambda: keyless.metric("qlstm_connections") == 1)
    assert keyless.http.get("/v1/models").status_code == 200
    with ExitStack() as stack:
        for _ in range(MAX_CONNECTIONS - 1):
            exchange(stack.enter_context(stream_of(keyless)), op="hello", model="small")
        refusal = httpx.get(f"{keyless.url}/v1/models", trust_env=False)
        assert error_of(refusal, 429)["code"] == "too_many_connections" and refusal.headers["connection"] == "close"
        assert httpx.get(f"{keyless.url}/healthz", trust_env=False).status_code == 200
        with pytest.raises(InvalidStatus, match="429"):
            stream_of(keyless)
        assert keyless.http.get("/v1/models").status_code == 200
    wait_until(lambda: httpx.get(f"{keyless.url}/v1/models", trust_env=False).status_code == 200)


def test_a_client_that_takes_no_reply_is_dropped(keyless):
    body = wire.encode_body({"input": np.zeros((1000, 600, 6), np.float32)}, wire.MSGPACK)  # 12 MB come back.
    head = (
        f"POST /v1/models/small/infer HTTP/1.1\r\ncontent-type: {wire.MSGPACK}\r\ncontent-length: {len(body)}\r\n\r\n"
    )
    with socket.create_connection(keyless.address, 60) as connection:
        connection.sendall(head.encode() + body)
        assert connection.recv(12) == b"HTTP/1.1 200"
        wait_until(lambda: keyless.metric("qlstm_body_bytes") == 0 and keyless.metric("qlstm_connections") == 1)


def test_a_stores_password_is_not_shown(tmp_path):
    with reserved_port() as port:
        command = [*COMMAND, tmp_path, "--port", "0", "--state", f"redis://:{ANN}@127.0.0.1:{port}"]
        result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and str(port) in result.stderr and ANN not in result.stderr + result.stdout


def test_every_setting_is_in_the_manual():
    usage = subprocess.run([*COMMAND, "--help"], capture_output=True, text=True, timeout=120).stdout
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    variables = set(re.findall(r"QLSTM_[A-Z_]+", usage))
    assert "QLSTM_MAX_CONNECTIONS" in variables and variables == set(re.findall(r"QLSTM_[A-Z_]+", manual))
