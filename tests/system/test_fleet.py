"""A fleet's sessions move between versions of their model, on a real server."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed

import qlstm
from qlstm import reference
from qlstm.cli import main
from qlstm.client import Status, errors
from qlstm.model import Context, Model, Signal, write_bundle
from qlstm.sessions.carrying import carried_windows, takes_same_input
from random_models import random_float_lstm, random_integer_lstm
from redis_server import RedisServer
from serving import error_of, serve, wait_until
from streaming import stream_to

RNG = np.random.default_rng(0)
OLD, NEW = (Model([random_float_lstm(RNG, 3, 4)], window=4) for _ in range(2))
PLAIN, WIDE = Model([random_float_lstm(RNG, 3, 4)]), Model([random_float_lstm(RNG, 5, 4)])
X = RNG.normal(size=(200, 16, 3)).astype(np.float32)
ANN, BOB = "a" * 20, "b" * 20
KEYS = "--api-key", f"ann:{ANN},bob:{BOB}"


def close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-4)


def publish(folder, client, model):
    version = write_bundle(model, folder / "m.safetensors").version
    wait_until(lambda: client.model("m")["version"] == version)
    return version


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(OLD, folder / "m.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with serve(folder, *KEYS) as server:
        server.http.headers["authorization"] = f"Bearer {ANN}"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def ann(server):
    with qlstm.Client(server.url, api_key=ANN) as client:
        yield client
        client.delete_sessions(client.sessions())


@pytest.fixture
def old(folder, ann):
    return publish(folder, ann, OLD)


@pytest.mark.slow
def test_200_devices_roll_forward_and_back_under_load(server, folder, ann, old):
    """The window is kept and no step is lost, so each output is one version's answer to the whole history."""
    stop, outputs = threading.Event(), [[], []]
    halves = np.split(np.arange(200), 2)

    def gateway(packed, devices, seen):
        handles, sent = packed.open([f"d{each}" for each in devices]).check().handles, 0
        while packed.pending or not stop.is_set():
            while packed.pending < 4 and not stop.is_set():
                packed.send(handles, X[devices, sent % 16])
                sent += 1
            if packed.pending:
                seen.append(packed.receive().check().output)
        packed.detach()
        return packed.version

    def run_on():
        goals = [len(seen) + 20 for seen in outputs]
        wait_until(lambda: any(each.done() for each in running) or all(map(int.__gt__, map(len, outputs), goals)))

    with ThreadPoolExecutor() as pool:
        running = [pool.submit(gateway, ann.packed("m"), *each) for each in zip(halves, outputs, strict=True)]
        try:
            run_on()
            new = publish(folder, ann, NEW)
            for version in (new, old):
                assert ann.move_sessions("m", version=version) == {"version": version, "moved": 200, "missing": []}
                assert ann.move_sessions("m", version=version)["moved"] == 0
                assert {each["version"] for each in ann.sessions()} == {version}
                run_on()
        finally:
            stop.set()
        assert [each.result() for each in running] == [old, old]
    for devices, seen in zip(halves, outputs, strict=True):
        steps = np.arange(len(seen))
        places = np.where(steps < 16, steps, 16 + steps % 16)  # The input repeats, and so does the output.
        expected = (reference.run(model, np.tile(X[devices], (1, 2, 1)))[:, places] for model in (OLD, NEW))
        is_old, is_new = (np.abs(np.stack(seen, 1) - each).max(axis=(0, 2)) < 1e-4 for each in expected)
        assert (is_old != is_new).all() and is_old[0] and np.count_nonzero(np.diff(is_old)) == 2
    assert [each["step"] for each in ann.sessions() if each["id"] == "d0"] == [len(outputs[0])]


def test_some_sessions_move_and_only_their_owners(server, folder, ann, old, capsys):
    with qlstm.Client(server.url, api_key=BOB) as bob, bob.session("m", "a"), ann.packed("m") as packed:
        handles = packed.open(["a", "b"]).check().handles
        packed.step(handles, X[:2, 0])
        packed.sync()
        new = publish(folder, ann, NEW)
        assert main(["sessions", server.url, "--api-key", ANN, "--move", "m", "--only", "a", "nobody"]) == 1
        assert capsys.readouterr().out == f"Moved 1 session to version {new}\n"
        assert [each["version"] for each in ann.sessions() + bob.sessions()] == [new, old, old]
        assert packed.step(handles, X[:2, 1]).status.tolist() == [Status.MODEL_MISMATCH, Status.OK]
        assert packed.open(["nobody", "a", "b"], create=False).versions == [None, new, old]
        with ann.packed("m", version=new) as canary:
            opened = canary.open(["a"], accept_lost_steps=True).check()
            assert opened.steps.tolist() == [1]
            close(canary.step(opened.handles, X[:1, 1]).output, reference.run(NEW, X[:1, :2])[:, 1])
        assert ann.move_sessions("m", ids=[])["moved"] == 0
        for fields, status in [({"version": "0"}, 409), ({"model": "none"}, 404), ({"ids": ["a/b"]}, 422)]:
            error_of(server.send("POST", "/v1/sessions:move", **{"model": "m"} | fields), status)


def test_only_an_owner_with_a_session_names_an_old_version(server, folder, ann, old):
    with qlstm.Client(server.url, api_key=BOB) as bob, ann.session("m"):
        publish(folder, ann, NEW)
        for opener in (bob.session, bob.stream, bob.packed):
            with pytest.raises(errors.Conflict, match="you have no session of version"):
                opener("m", version=old)
        with ann.session("m", "newer"), pytest.raises(errors.Conflict, match="the session runs version"):
            ann.session("m", "newer", version=old)


@pytest.mark.slow
def test_other_state_starts_fresh_and_a_buffered_step_is_kept(folder, ann, old):
    with ann.session("m") as session, ann.stream("m") as stream:
        session.sequence(X[0, :3])
        stream.chunk(X[1].ravel()[:7])
        stream.sync()
        plain = publish(folder, ann, PLAIN)
        assert ann.move_sessions("m")["moved"] == 2
        close(session.sequence(X[0, 3:5]), reference.run(PLAIN, X[:1, 3:5])[0])
        close(stream.chunk(X[1].ravel()[7:12]), reference.run(PLAIN, X[1:2, 2:4])[0])
        assert (session.refresh(), session.version, stream.version) == (5, plain, plain)
        publish(folder, ann, WIDE)
        ann.move_sessions("m")
        with pytest.raises(errors.Conflict, match="open them on a new stream"):
            stream.step(X[1, 4])


@pytest.mark.slow
def test_a_move_that_changes_what_codes_mean_must_be_asked_for(folder, ann, old):
    first = publish(folder, ann, Model([random_integer_lstm(RNG, 3, 4)]))
    with ann.session("m"):
        publish(folder, ann, Model([random_integer_lstm(RNG, 3, 4)]))
        with pytest.raises(errors.Conflict, match="real_values"):
            ann.move_sessions("m")
        assert [each["version"] for each in ann.sessions()] == [first]
        assert ann.move_sessions("m", real_values=True)["moved"] == 1


def test_a_stream_that_does_not_acknowledge_loses_no_step(server, folder, ann, old):
    with stream_to(server) as stream:
        stream.call("attach", id="raw", model="m")
        stream.call("step", input=X[0, :2])
        publish(folder, ann, NEW)
        stream.call("step", input=X[0, 2])
        ann.move_sessions("m")
        with pytest.raises(ConnectionClosed, match=r"1013.*session_moved"):
            stream.receive()
    close(server.call("POST", "/v1/sessions/raw/step", input=X[0, 3])["output"], reference.run(NEW, X[:1])[0, 3])


def test_a_device_whose_session_expired_is_told(server, ann, old):
    before = server.metric("qlstm_sessions_expired_total")
    for name in ("http", "simple", "packed"):
        ann.session("m", name, ttl=1)
    wait_until(lambda: server.metric("qlstm_sessions_expired_total") == before + 3)
    for opener, name in [(ann.session, "http"), (ann.stream, "simple")] * 2:
        with pytest.raises(errors.StepsLost):
            opener("m", name)
    assert error_of(server.send("POST", "/v1/sessions/http/step", input=X[0, 0]), 409)["code"] == "steps_lost"
    ann.session("m", "http", accept_lost_steps=True).step(X[0, 0])
    assert ann.session("m", "http").next_step == 1
    with ann.packed("m") as packed:
        assert packed.open(["packed", "new"]).status.tolist() == [Status.STEPS_LOST, Status.OK]
        packed.step(packed.open(["packed"], accept_lost_steps=True).check().handles, X[:1, 0]).check()


@pytest.mark.slow
def test_a_move_outlasts_a_crash_and_a_restarted_gateway_goes_on(tmp_path):
    (folder := tmp_path / "models").mkdir()
    old, options = write_bundle(OLD, folder / "m.safetensors").version, ("--state", tmp_path / "state.db")
    ids = [f"d{each}" for each in range(200)]
    options += ("--max-resident", 64)  # The move then takes several commits, and meets parked sessions.
    with serve(folder, *options) as server, qlstm.Client(server.url) as client:
        packed = client.packed("m")
        for handles, values in zip(np.split(packed.open(ids).handles, 4), np.split(X, 4), strict=True):
            packed.step(handles, values[:, :5]).check()
        packed.detach()
        publish(folder, client, NEW)
        assert [client.move_sessions("m", version=each)["moved"] for each in (None, old)] == [200, 200]
        server.process.kill()
    with serve(folder, *options) as server, qlstm.Client(server.url) as client:
        assert client.session("m", version=old).version == old
        with client.packed("m") as packed:
            handles = packed.open(ids).check().handles
            assert packed.version == old
            close(packed.step(handles[-50:], X[-50:, 5]).check().output, reference.run(OLD, X[-50:, :6])[:, 5])


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("redis-server"), reason="redis-server is absent")
def test_a_move_on_one_replica_reaches_a_stream_on_another(tmp_path):
    (folder := tmp_path / "models").mkdir()
    write_bundle(OLD, folder / "m.safetensors")
    with (
        RedisServer(tmp_path) as store,
        serve(folder, "--state", store.url) as first,
        serve(folder, "--state", store.url) as second,
        qlstm.Client(first.url) as gateway,
        qlstm.Client(second.url) as operator,
        gateway.packed("m") as packed,
    ):
        handles = packed.open(3).handles
        packed.step(handles, X[:3, :2]).check()
        new = publish(folder, operator, NEW)
        assert operator.move_sessions("m")["moved"] == 3
        packed.step(handles, X[:3, 2]).check()
        packed.sync()
        close(packed.step(handles, X[:3, 3]).check().output, reference.run(NEW, X[:3])[:, 3])
        assert packed.version == new


@pytest.mark.parametrize(("window", "steps", "inputs"), [(1, 0, []), (2, 1, [7]), (6, 2, [5, 7])])
def test_a_window_keeps_its_latest_inputs_in_the_new_scale(window, steps, inputs):
    def model(signal, window):
        return Model([Context(input=signal, output=Signal(2, "int8", signal.scale, signal.zero_point))], window=window)

    old, new = model(Signal(1, "int8", 0.5), 4), model(Signal(1, "int8", 0.25, 1), window)
    (found,) = new.split_state(carried_windows(old, new, np.array([[2, 0, 0, 0, 0, 2, 3]], np.uint8)))
    assert (found["steps"].item(), found["inputs"][0, -2:].tolist()) == (steps, inputs)
    assert takes_same_input(old, new) and not takes_same_input(old, OLD)
