"""What the clients do when a server comes back with a damaged session or another model version."""
# ruff: noqa: F811

import sqlite3
from contextlib import closing

import numpy as np
import pytest

from client_models import CODES, EXPECTED, LSTM, MODEL
from either_client import connect  # noqa: F401
from qlstm import client as errors
from qlstm import reference
from qlstm.cli import main
from qlstm.client import Status
from qlstm.model import Model, write_bundle
from qlstm.sessions.store.sqlite_rows import HEAD
from serving import reserved_port, serve

X, Y = CODES[0], EXPECTED[0]
same = np.testing.assert_array_equal
WITHOUT_OFFSETS = """
from qlstm.api import schemas
from qlstm.api.stream.frames import Decoder
usual = Decoder.decode
def decode(decoder, message):
    frame = usual(decoder, message)
    if hasattr(frame, "resume") and getattr(frame, "offset", getattr(frame, "offsets", None)) is not None:
        raise schemas.unknown_field("offset", [])
    return frame
Decoder.decode = decode
"""


@pytest.fixture
def port():
    with reserved_port() as port:
        yield port


@pytest.fixture
def start(tmp_path, port):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    return lambda: serve(tmp_path, "--state", tmp_path / "state.db", "--max-sessions", 48, port=port)


@pytest.mark.slow
def test_damaged_sessions_are_named_at_once_and_can_be_deleted(connect, start, port, tmp_path, capsys):
    client = connect(f"http://127.0.0.1:{port}")
    with start():
        session, stream, packed = (
            client.session("small", "bad-1"),
            client.stream("small", "bad-2"),
            client.packed("small"),
        )
        handles = packed.open(["bad-3", "good"]).check().handles
    with closing(sqlite3.connect(tmp_path / "state.db")) as store, store:
        bad = store.execute("SELECT id FROM names WHERE instr(value, CAST('bad-' AS BLOB))").fetchall()
        heads = np.frombuffer(store.execute("SELECT value FROM heads").fetchone()[0], HEAD).copy()
        heads["checksum"][np.ravel(bad)] ^= 1
        assert len(bad) == 3 and store.execute("UPDATE heads SET value = ?", [heads.tobytes()]).rowcount == 1
    with start() as server:
        for step in (session.step, stream.step):
            with pytest.raises(errors.DamagedSession, match="bad-"):
                step(X[0])
        assert server.metric("qlstm_errors_total", code="damaged_session") == 2
        rows = packed.step(handles, X[[0, 0]])
        assert rows.status.tolist() == [Status.DAMAGED_SESSION, Status.OK]
        same(rows.output[1], Y[0])
        with pytest.raises(errors.DamagedSession):
            rows.check()

        session.close()
        listed = client.sessions()
        assert [(each["id"], each["damaged"]) for each in listed] == [("bad-2", True), ("bad-3", True), ("good", False)]
        assert main(["sessions", server.url]) == 0 and capsys.readouterr().out.count("(damaged)") == 2
        assert client.delete_sessions(["bad-2", listed[1]]) == ["bad-2", "bad-3"]
        with client.session("small", "bad-3") as new:
            client.delete_sessions(listed[:2])
            same(new.sequence(X), Y)
        packed.close()
        assert client.sessions() == []


def test_streams_that_were_saved_and_detach_after_a_crash_have_lost_no_steps(connect, start, port):
    client = connect(f"http://127.0.0.1:{port}")
    with start() as server:
        stream, packed, deleted = client.stream("small", "one"), client.packed("small"), client.stream("small", "gone")
        stream.step(X[:2])
        packed.step(packed.open(["two"]).handles, X[None, :2]).check()
        for each in (stream, packed):
            each.sync()
        client.delete_sessions(["gone"])
        server.process.kill()
    with start():
        for each in (stream, packed, deleted):
            each.detach()
        assert (stream.reconnects, packed.reconnects) == (1, 1)
    with start() as server:
        for name in ("one", "two"):
            same(server.call("POST", f"/v1/sessions/{name}/step", input=X[2])["output"], Y[2])


def test_streams_resume_on_a_server_that_takes_no_offsets(connect, port, tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    client, options = connect(f"http://127.0.0.1:{port}"), ("--state", tmp_path / "state.db")
    with serve(tmp_path, *options, port=port) as server:
        stream, packed = client.stream("small"), client.packed("small")
        handles = packed.open(1).handles
        server.process.kill()
    with serve(tmp_path, *options, port=port, prelude=WITHOUT_OFFSETS) as server, stream, packed:
        same(stream.step(X[0]), Y[0])
        same(packed.step(handles, X[:1]).check().output, Y[:1])
        assert server.metric("qlstm_errors_total", code="invalid_field") == 2


@pytest.mark.slow
def test_a_packed_stream_keeps_a_replaced_version_only_for_its_sessions(connect, start, port, tmp_path):
    client = connect(f"http://127.0.0.1:{port}")
    with start():
        busy, idle = client.packed("small"), client.packed("small")
        pinned = client.packed("small", version=busy.version)
        handles = busy.open(1).handles
    write_bundle(newer := Model([LSTM]), tmp_path / "small.safetensors")
    with start(), busy:
        same(busy.step(handles, X[:1]).check().output, Y[:1])
    with start(), idle:
        same(idle.step(idle.open(1).handles, CODES[:1]).check().output, reference.run(newer, CODES[:1]))
        assert idle.version != busy.version
        with pytest.raises(errors.Conflict):
            pinned.open(1)
