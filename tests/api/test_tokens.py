"""What is meant for a deleted session never touches a later one with its id."""
# ruff: noqa: F811

import http.client
import socket
import threading
from contextlib import ExitStack, contextmanager

import msgpack
import numpy as np
import pytest
from websockets.sync.client import connect as connect_socket
from websockets.sync.server import serve as serve_sockets

import qlstm
from client_models import CODES, EXPECTED, server, started  # noqa: F401
from either_client import connect  # noqa: F401
from flaky_proxy import DROP, proxy  # noqa: F401
from qlstm import client as errors
from qlstm import wire
from qlstm.client import Status
from qlstm.client.plans import Settings
from qlstm.client.session import SessionCore
from serving import error_of

X, Y = CODES[0], EXPECTED[0]
same = np.testing.assert_array_equal


@pytest.fixture
def direct(server):
    with qlstm.Client(server.url) as client:
        yield client


@pytest.fixture
def snapshot(direct):
    with direct.session("small") as session:
        session.sequence(CODES[1])
        return session.export_state()


def deliver_late(server, request):
    """The status that these bytes get, as from a server that wakes with them in its socket."""
    with socket.create_connection(server.address) as connection:
        connection.sendall(request)
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            return response.status


@contextmanager
def frames(server):
    with connect_socket(f"ws{server.url.removeprefix('http')}/v1/stream", proxy=None) as connection:

        def ask(**fields):
            connection.send(wire.encode_body(fields, wire.MSGPACK))
            reply = msgpack.unpackb(connection.recv(60))
            return {name: wire.unpack_tensor(each) if type(each) is dict else each for name, each in reply.items()}

        yield ask


REQUESTS = {
    "close": lambda session, snapshot: session.close(),
    "step": lambda session, snapshot: session.step(X[5]),
    "sequence": lambda session, snapshot: session.sequence(X[5:9]),
    "reset": lambda session, snapshot: session.reset(),
    "fork": lambda session, snapshot: session.fork("child"),
    "import": lambda session, snapshot: session.import_state(snapshot),
    "export": lambda session, snapshot: session.export_state(),
    "refresh": lambda session, snapshot: session.refresh(),
}


@pytest.mark.parametrize("kind", REQUESTS)
def test_a_late_request_finds_no_session(connect, server, proxy, direct, snapshot, kind):
    client = connect(proxy.url)
    old = client.session("small", "pump")
    proxy.sent = b""
    REQUESTS[kind](old, snapshot)
    late = proxy.sent
    direct.delete_sessions(["pump", "child"])
    assert deliver_late(server, late) == 404 and not direct.sessions()
    with direct.session("small", "pump") as new:
        assert deliver_late(server, late) == 404
        same(new.sequence(X), Y)
        assert [each["id"] for each in direct.sessions()] == ["pump"]


def test_a_late_restore_or_delete_of_many_changes_nothing(connect, server, proxy, direct, snapshot):
    client = connect(proxy.url)
    client.restore(snapshot, "pump")
    restore, proxy.sent = proxy.sent, b""
    assert client.delete_sessions(["pump"]) == ["pump"]
    delete = proxy.sent[proxy.sent.index(b"POST ") :]
    with direct.session("small", "pump") as new:
        assert (deliver_late(server, restore), deliver_late(server, delete)) == (412, 200)
        with pytest.raises(errors.Conflict):
            client.restore(snapshot, "pump")
        same(new.sequence(X), Y)


def test_a_step_for_an_earlier_session_of_another_model_finds_none(direct):
    with direct.session("small", "pump") as old:
        pass
    with direct.session("audio", "pump"), pytest.raises(errors.UnknownSession):
        old.step(X[0])


@pytest.mark.parametrize("use", ["simple", "packed"])
def test_a_stream_does_not_resume_a_later_session(connect, proxy, direct, use):
    client = connect(proxy.url)
    old = client.stream("small", "pump") if use == "simple" else client.packed("small")
    handles = None if use == "simple" else old.open(["pump", "other"]).check().handles
    direct.delete_sessions(["pump"])
    with direct.stream("small", "pump") as new:
        same(new.step(X[:3]), Y[:3])
        proxy.fates.append(DROP)
        if use == "simple":
            with pytest.raises(errors.UnknownSession):
                old.step(X[0])
        else:
            assert old.step(handles, CODES[:2, 0]).status.tolist() == [Status.UNKNOWN_SESSION, Status.OK]
        old.close()
        same(new.step(X[3:]), Y[3:])
        assert new.reconnects == 0


def test_a_token_lasts_as_long_as_its_session(server, direct, snapshot):
    with direct.session("small", "pump") as session, session.fork() as child:
        session.reset()
        session.import_state(snapshot)
        assert 0 < session.token < 2**53 and child.token != session.token
        assert direct.session("small", "pump").token == session.token
        assert server.http.get("/v1/sessions/pump/cells", params={"token": session.token}).status_code == 200
        error_of(server.http.get("/v1/sessions/pump/cells", params={"token": child.token}), 404)


@pytest.mark.parametrize("query", ["token=", "token=-1", "token=x", f"token={2**53}", "tokn=1"])
def test_a_bad_token_deletes_nothing(server, direct, query):
    with direct.session("small", "pump") as session:
        assert error_of(server.http.delete(f"/v1/sessions/pump?{query}"), 422)["code"] == "invalid_field"
        same(session.step(X[0]), Y[0])


def test_frames_that_name_a_token_open_nothing(server, direct):
    with direct.session("small", "pump") as session, direct.session("small", "other") as other:
        for session_id, token in (("pump", other.token), ("absent", other.token), (None, other.token)):
            with frames(server) as ask:
                refusal = ask(op="attach", id=session_id, model="small", token=token)
                assert refusal["code"] == ("unknown_session" if session_id else "invalid_field")
        with frames(server) as ask:
            assert ask(op="attach", id="pump", token=session.token)["token"] == session.token
        with frames(server) as ask:
            ask(op="hello", model="small")
            ids = ["no id", "pump", "other", "absent", "new"]
            for bad in (np.array([1]), np.full(5, -1), np.full(5, 2**53), np.ones(5)):
                assert "tokens" in ask(op="open", ids=ids, tokens=bad)["error"]
            reply = ask(op="open", ids=ids, tokens=np.array([0, session.token, session.token, session.token, 0]))
            assert reply["status"].tolist() == [11, 1, 2, 2, 0]
            with direct.session("small", "new") as new:
                assert reply["tokens"].tolist() == [0, session.token, 0, 0, new.token]


def test_no_token_goes_to_a_server_that_gave_none():
    session = SessionCore(Settings("http://127.0.0.1"), {"id": "pump", "model": "small", "version": "v", "step": 0})
    plans = session._advance("step", X[0]), session._fork(None, SessionCore), session._import(b""), session._close()
    for request in map(next, plans):
        assert "token" not in request.url and b"token" not in (request.content or b"")


def test_a_stream_resumes_on_a_server_without_tokens(connect, server):
    received = []

    def without_tokens(near):
        with connect_socket(f"ws{server.url.removeprefix('http')}/v1/stream", proxy=None) as far:
            for message in near:
                received.append(msgpack.unpackb(message))
                if [each["op"] for each in received].count("step") % 2 and received[-1]["op"] == "step":
                    return
                far.send(message)
                reply = msgpack.unpackb(far.recv(60))
                near.send(msgpack.packb({name: each for name, each in reply.items() if "token" not in name}))

    with serve_sockets(without_tokens, "127.0.0.1", 0) as relay, ExitStack() as ending:
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        client = connect(f"http://127.0.0.1:{relay.socket.getsockname()[1]}")
        stream, packed = ending.enter_context(client.stream("small")), ending.enter_context(client.packed("small"))
        same(stream.step(X[0]), Y[0])
        same(packed.step(packed.open(3).handles, CODES[:, 0]).output, EXPECTED[:, 0])
    assert [each["op"] for each in received if each.get("resume")] == ["attach", "open"]
    assert not [each for each in received if each.keys() & {"token", "tokens"}]
