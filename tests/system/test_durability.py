"""Restarts, checkpoints, parking, expiry and failing stores, on real servers and both stores."""

import resource
import signal
from contextlib import ExitStack, contextmanager

import numpy as np
import psutil
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from qlstm import reference
from qlstm.model import Model, write_bundle
from qlstm.sessions.messages import Status
from random_models import random_integer_dense, random_integer_lstm
from redis_server import RedisServer
from serving import error_of, serve, wait_until
from streaming import CODES, EXPECTED, SMALL, Stream

same = np.testing.assert_array_equal
RESIDENT = 8
FLAT = CODES.reshape(len(CODES), -1)


class Site:
    """A model folder and a store, on which servers come and go."""

    def __init__(self, stack, folder, kind):
        self.stack, self.folder = stack, folder
        self.redis = stack.enter_context(RedisServer(folder)) if kind == "redis" else None
        self.state = f"{self.redis.url}?socket_timeout=2" if self.redis else folder / "state.db"
        write_bundle(SMALL, folder / "small.safetensors")
        self.server = self.start()

    def start(self):
        options = ("--state", self.state, "--max-sessions", 100, "--max-resident", RESIDENT)
        return self.stack.enter_context(serve(self.folder, *options))

    def restart(self, signal_number):
        self.server.process.send_signal(signal_number)
        self.server.process.wait(60)
        assert "Traceback" not in self.server.log
        self.server = self.start()
        return self.server

    def dial(self, op, server=None, **fields):
        url = (server or self.server).url.replace("http", "ws") + "/v1/stream"
        stream = Stream(self.stack.enter_context(connect(url, proxy=None, close_timeout=1)))
        stream.greeting = stream.call(op, **fields)
        return stream

    def create(self, name, steps=0, **fields):
        path = f"/v1/sessions/{name}"
        self.server.call("PUT", path, model="small", **fields)
        if steps:
            self.server.call("POST", f"{path}/sequence", input=CODES[0, :steps], step=0)
        return path

    @contextmanager
    def failing(self):
        """Redis dies, or SQLite's disk is full."""
        if self.redis:
            self.redis.kill()
            yield
            self.redis.start()
        else:
            engine = psutil.Process(self.server.process.pid)
            writers, before = [engine, *engine.children()], engine.rlimit(resource.RLIMIT_FSIZE)
            for process in writers:
                process.rlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
            yield
            for process in writers:
                process.rlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(scope="module", params=["sqlite", "redis"])
def site(request, tmp_path_factory):
    with ExitStack() as stack:
        site = Site(stack, tmp_path_factory.mktemp("site"), request.param)
        yield site
        assert "Traceback" not in site.server.log


def check_step(server, path, step, /, **numbered):
    same(server.call("POST", f"{path}/step", input=CODES[0, step], **numbered)["output"], EXPECTED[0, step])


def triton(server, step, **flags):
    tensor = {"name": "input", "datatype": "INT8", "shape": [6], "data": CODES[0, step].tolist()}
    body = {"inputs": [tensor], "parameters": {"sequence_id": flags.pop("id"), "step": step, **flags}}
    response = server.http.post("/v2/models/small/infer", json=body)
    assert response.status_code == 200, response.text
    same(response.json()["outputs"][0]["data"], EXPECTED[0, step])


def close_of(stream):
    with pytest.raises(ConnectionClosed) as closed:
        while True:
            stream.receive()
    return closed.value.rcvd.code, closed.value.rcvd.reason


def test_what_was_acknowledged_survives_a_kill_and_a_new_model_version(site):
    server = site.server
    single, sequence, gone = site.create("single", 3), site.create("sequence", 5), site.create("gone", 1)
    check_step(server, single, 3, step=3)
    server.call("POST", f"{single}/fork", id="child")
    server.call("DELETE", gone)
    for sequence_id in (1, 2):
        triton(server, 0, id=sequence_id, sequence_start=True)
    triton(server, 1, id=1, sequence_end=True)
    stream = site.dial("attach", id="streamed", model="small", ack=0)
    stream.call("chunk", input=FLAT[0, :15], offset=0)
    stream.call("sync", ack=1)
    assert stream.progress == {"durable": 2}
    stream.call("chunk", input=FLAT[0, 15:30], offset=15)
    assert stream.progress == {"durable": 2, "durable_step": 2}
    sessions = server.metric("qlstm_sessions")

    rng = np.random.default_rng(5)
    lstm = random_integer_lstm(rng, 6, 20)
    newer = Model([lstm, random_integer_dense(rng, lstm.output, 5)])
    write_bundle(newer, site.folder / "small.safetensors")
    try:
        server = site.restart(signal.SIGKILL)
        assert (server.metric("qlstm_sessions"), server.metric("qlstm_sessions_resident")) == (sessions, 0)
        packed = site.dial("hello", model="small", version=stream.greeting["version"])
        assert packed.greeting["version"] == stream.greeting["version"]
        triton(server, 1, id=2)
        triton(server, 1, id=1, sequence_end=True)
        check_step(server, single, 3, step=3)
        check_step(server, single, 4)
        check_step(server, "/v1/sessions/child", 4)
        same(server.call("POST", f"{sequence}/sequence", input=CODES[0, :5], step=0)["output"], EXPECTED[0, :5])
        error_of(server.http.get(gone), 404)
        fresh = server.call("POST", f"{site.create('newer')}/step", input=CODES[0, 0])
        same(fresh["output"], reference.run(newer, CODES[:1, :1])[0, 0])

        stream = site.dial("attach", id="streamed")
        assert (stream.greeting["offset"], stream.greeting["steps_lost"]) == (15, True)
        assert stream.call("chunk", input=FLAT[0, 15:30])["code"] == "steps_lost"
        assert error_of(server.send("POST", "/v1/sessions/streamed/fork"), 409)["code"] == "steps_lost"
        same(stream.call("chunk", input=FLAT[0, 15:30], offset=15)["output"], EXPECTED[0, 2:5])
        check_step(server, "/v1/sessions/streamed", 5)
    finally:
        write_bundle(SMALL, site.folder / "small.safetensors")

    stream.call("step", input=CODES[0, 6])
    server = site.restart(signal.SIGTERM)
    check_step(server, "/v1/sessions/streamed", 7)


def test_a_client_that_never_acknowledges_gets_checkpoints(site):
    stream = site.dial("attach", model="small")
    stream.call("step", input=CODES[0, :4], step=0)
    wait_until(lambda: "output" in stream.call("step", input=CODES[0, :4], step=0) and stream.progress["durable"])
    assert stream.progress["durable_step"] == 4
    stream.call("close")


def test_resuming_skips_no_output_and_cuts_off_the_old_connection(site):
    old = site.dial("hello", model="small", ack=0)
    handles = old.open(2)
    old.call("step", handles=handles, input=CODES[:2, :3], steps=np.array([0, 0]), ack=1)
    old.call("sync", ack=2)
    old.call("step", handles=handles, input=CODES[:2, 3:6], steps=np.array([3, 3]), ack=3)
    old.call("sync", ack=3)
    assert old.progress["durable"] == 3
    assert old.call("close", handles=handles, ack=3)["status"].tolist() == [Status.UNACKNOWLEDGED] * 2
    assert old.call("sync", ack=99)["code"] == "invalid_field"
    site.server.call("POST", f"/v1/sessions/{old.ids[1]}/step", input=CODES[1, 6])

    new = site.dial("hello", model="small", ack=0)
    resumed = new.call("open", ids=[*old.ids, "absent"], resume=True)
    assert (resumed["status"].tolist(), resumed["steps"].tolist()) == ([1, 1, 2], [3, 7, 0])
    assert close_of(old) == (1013, "session_moved")
    handles = resumed["handles"][:2]
    assert new.call("step", handles=handles[:1], input=CODES[:1, 3])["status"].tolist() == [Status.STEPS_LOST]
    same(new.call("step", handles=handles[:1], input=CODES[:1, 3:6], steps=np.array([3]))["output"], EXPECTED[:1, 3:6])
    assert not new.call("close", handles=handles, ack=3)["status"].any()


def test_a_dropped_connection_leaves_unacknowledged_steps_out_of_the_resume_point(site):
    stream = site.dial("attach", id="dropped", model="small", ack=0)
    stream.call("step", input=CODES[0, :3], step=0)
    stream.drop()
    wait_until(lambda: site.server.metric("qlstm_checkpoint_age_seconds") == 0)
    assert site.server.call("GET", "/v1/sessions/dropped")["step"] == 3
    assert site.dial("attach", id="dropped", resume=True, ack=0).greeting["step"] == 0


def test_parked_sessions_return_by_id_and_by_handle(site):
    server, rng = site.server, np.random.default_rng(1)
    paths = [site.create(f"parked-{number}", 2) for number in range(3 * RESIDENT)]
    stream = site.dial("hello", model="small", ack=0)
    handles = np.concatenate([stream.open(RESIDENT) for _ in range(5)])
    offsets = np.zeros(len(handles), np.int64)
    for _ in range(25):
        rows = rng.permutation(np.flatnonzero(offsets < 160))[:RESIDENT]
        length = int(rng.integers(1, 15))
        frame = {"handles": handles[rows], "offsets": offsets[rows]}
        frame["input"] = np.array([FLAT[row, offsets[row] :][:length] for row in rows])
        for status in (Status.OK, Status.REPEATED):
            reply = stream.call("chunk", **frame)
            assert set(reply["status"]) == {status}
            for row, count, output in zip(rows, reply["counts"], reply["output"], strict=True):
                same(output[:count], EXPECTED[row, offsets[row] // 6 :][:count])
            others = np.setdiff1d(np.arange(len(handles)), rows)[:RESIDENT]
            stream.call("reset", handles=handles[others], steps=np.full(RESIDENT, 999))  # Refused, but it wakes them
        offsets[rows] += length
    assert server.metric("qlstm_pool_rows_used") <= RESIDENT
    assert server.metric("qlstm_sessions_parked") >= 7 * RESIDENT
    for path in paths:
        same(server.call("POST", f"{path}/sequence", input=CODES[0, :2], step=0)["output"], EXPECTED[0, :2])
        check_step(server, path, 2)
        server.call("DELETE", path)
    for part in np.split(handles, 5):
        assert not stream.call("close", handles=part, ack=105)["status"].any()


def test_an_expired_session_says_so(site):
    server, before = site.server, site.server.metric("qlstm_sessions_expired_total")
    brief, lasting = site.create("brief", 1, ttl=2), site.create("lasting", 1)
    stream = site.dial("hello", model="small")
    handles = stream.call("open", ids=["brief-stream"], ttl=1)["handles"]
    wait_until(lambda: server.metric("qlstm_sessions_expired_total") == before + 2)
    assert error_of(server.send("POST", f"{brief}/step", input=CODES[0, 1]), 410)["code"] == "session_expired"
    assert stream.call("step", handles=handles, input=CODES[:1, 0])["status"].tolist() == [Status.SESSION_EXPIRED]
    assert stream.call("open", ids=["brief"], create=False)["status"].tolist() == [Status.SESSION_EXPIRED]
    check_step(server, lasting, 1)
    assert error_of(server.send("POST", f"{site.create('brief')}/step", input=CODES[0, 0]), 409)["code"] == "steps_lost"
    same(server.call("POST", f"{brief}/step", input=CODES[0, 0], step=0)["output"], EXPECTED[0, 0])
    error_of(server.send("POST", "/v1/sessions", model="small", ttl=0), 422)


def test_a_failing_store_gives_503_and_applies_nothing(site):
    server, path = site.server, site.create("steady", 2)
    stream = site.dial("attach", id="steady-stream", model="small", ack=0)
    stream.call("step", input=CODES[0, :2], step=0)
    with site.failing():
        refused = [
            server.send("POST", f"{path}/step", input=CODES[0, 2]),
            server.send("POST", f"{path}/reset"),
            server.send("DELETE", path),
            server.send("PUT", "/v1/sessions/never", model="small"),
        ]
        assert {error_of(response, 503)["code"] for response in refused} == {"store_unavailable"}
        stream.send("sync", ack=1)
        assert close_of(stream) == (1013, "store_unavailable")
        assert server.metric("qlstm_store_errors_total") >= 4
    wait_until(lambda: server.http.get("/v1/sessions/never").status_code == 404)
    check_step(server, path, 2)
    stream = site.dial("attach", id="steady-stream", resume=True)
    step = stream.greeting["step"]
    assert step in (0, 2)
    wait_until(lambda: "output" in stream.call("step", input=CODES[0, step:5], step=step))
    same(stream.call("step", input=CODES[0, 5], step=5)["output"], EXPECTED[0, 5])


@pytest.mark.parametrize("site", ["sqlite"], indirect=True)
def test_frames_are_refused_while_the_disk_is_full(site):
    stream = site.dial("attach", model="small")
    with site.failing():
        stream.call("step", input=CODES[0, 0])
        assert stream.call("sync")["code"] == "store_unavailable"
        assert stream.call("step", input=CODES[0, 1])["code"] == "store_unavailable"
    wait_until(lambda: "output" in stream.call("step", input=CODES[0, 1], step=1))
    same(stream.call("step", input=CODES[0, 2])["output"], EXPECTED[0, 2])


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_no_replica_answers_from_a_stale_copy(site):
    here, there, path = site.server, site.start(), site.create("shared", 1)
    for step in range(1, 5):
        check_step((here, there)[step % 2], path, step, step=step)
    check_step(there, path, 4, step=4)
    check_step(there, path, 5)
    assert here.call("GET", path)["step"] == 6
    check_step(there, path, 6)
    assert error_of(here.send("POST", f"{path}/step", input=CODES[0, 0], step=0), 409)["step"] == 7
    check_step(there, path, 7)
    assert here.call("POST", f"{path}/fork", id="shared-child")["step"] == 8
    there.call("DELETE", path)
    error_of(here.send("POST", f"{path}/step", input=CODES[0, 8]), 404)

    old = site.dial("attach", id="shared-child", ack=0)
    new = site.dial("attach", there, id="shared-child", resume=True)
    new.call("step", input=CODES[0, 8], step=8)
    new.call("sync")
    old.call("step", input=CODES[1, :9], step=8)
    old.send("sync", ack=1)
    assert close_of(old) == (1013, "session_moved")
    check_step(here, "/v1/sessions/shared-child", 9, step=9)


@pytest.mark.parametrize("site", ["redis"], indirect=True)
def test_a_commit_that_timed_out_is_settled_by_the_store(site):
    server, path = site.server, site.create("doubted", 2)
    site.redis.process.send_signal(signal.SIGSTOP)
    try:
        error_of(server.send("POST", f"{path}/step", input=CODES[0, 2], step=2), 503)
    finally:
        site.redis.process.send_signal(signal.SIGCONT)
    check_step(server, path, 2, step=2)
    check_step(server, path, 3)
