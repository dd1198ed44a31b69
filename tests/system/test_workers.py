"""Several workers are one server to their clients."""

import json
import select
import signal
import subprocess
from collections import Counter
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

import qlstm
from client_models import AUDIO, CODES, EXPECTED, MODEL
from qlstm import reference, wire
from qlstm.api.transport.peers import SPARE_CONNECTIONS
from qlstm.model import write_bundle
from random_models import random_codes
from raw_sockets import raw_socket, request
from serving import COMMAND, serve, wait_until

TWO = ("--workers", 2, "--max-sessions", 48)
CONNECTIONS = 16


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(AUDIO, folder / "audio.safetensors")
    return folder


@pytest.fixture(scope="module")
def started(folder):
    with serve(folder, *TWO, "--max-connections", CONNECTIONS) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(started):
    wait_until(lambda: (started.metric("qlstm_workers"), started.metric("qlstm_connections")) == (2, 1))
    return started


def ask(peer, path, method="POST", **fields):
    peer.send(request(path, method=method, **fields))
    return peer.reply()


def worker_of(server, peer):
    """The process that has the other end of a socket on which a request was answered."""
    address = peer.socket.getsockname()
    (worker,) = (each for each in server.workers if any(end.raddr == address for end in each.net_connections()))
    return worker


def store_process(server):
    (found,) = set(psutil.Process(server.process.pid).children()) - set(server.workers)
    return found


def one_for_each_worker(server, stack):
    peers = {}
    while len(peers) < 2:
        peer = stack.enter_context(raw_socket(server))
        assert ask(peer, "/healthz", "GET")[0] == 200
        peers[worker_of(server, peer)] = peer
    return list(peers.values())


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_workers_load_no_opencl_and_share_one_log_and_port(server, folder):
    def has_opencl(process):
        return any("opencl" in each.path.lower() for each in process.memory_maps())

    assert has_opencl(psutil.Process(server.process.pid))
    assert [has_opencl(worker) for worker in server.workers] == [False, False]
    assert sum("Listening" in json.loads(line)["message"] for line in server.log.splitlines()) == 1
    second = subprocess.run(
        [*COMMAND, folder, "--workers", "2", "--port", str(server.address[1])], capture_output=True, timeout=60
    )
    assert second.returncode == 1 and b"cannot listen" in second.stderr


def test_streams_are_spread_evenly_even_between_other_connections(server):
    with ExitStack() as stack:
        streams = []
        for _ in range(6):
            assert ask(stack.enter_context(raw_socket(server)), "/healthz", "GET")[0] == 200
            streams.append(stack.enter_context(raw_socket(server)).upgrade())
            streams[-1].call("hello", model="small")
        assert list(Counter(worker_of(server, stream) for stream in streams).values()) == [3, 3]


def test_a_session_takes_steps_from_every_worker_once_each(server):
    path = server.open("small")
    with ExitStack() as stack:
        peers = one_for_each_worker(server, stack)
        for step, codes in enumerate(CODES[0]):
            for peer in peers if step % 2 else peers[::-1]:  # The second is a repeat.
                status, reply = ask(peer, f"{path}/step", input=codes, step=step)
                assert (status, reply["step"]) == (200, step + 1)
                np.testing.assert_array_equal(reply["output"], EXPECTED[0, step])
        status, error = ask(peers[0], f"{path}/step", input=CODES[0, 0], step=3)
        assert (status, error["code"], error["step"]) == (409, "step_mismatch", len(CODES[0]))


def test_a_wrong_guess_at_a_sessions_model_is_put_right(server):
    with ExitStack() as stack:
        maker, other = one_for_each_worker(server, stack)
        path = "/v1/sessions/" + ask(maker, "/v1/sessions", model="small")[1]["id"]
        assert ask(other, "/v1/sessions", model="audio")[0] == 200
        status, reply = ask(other, f"{path}/step", input=np.zeros(AUDIO.input.size, np.int8))
        assert (status, reply["code"]) == (422, "wrong_shape")
        np.testing.assert_array_equal(ask(other, f"{path}/step", input=CODES[0, 0])[1]["output"], EXPECTED[0, 0])


def test_http_sees_a_streams_latest_step_from_every_worker_and_does_not_interrupt_it(server):
    with ExitStack() as stack:
        peers, stream = one_for_each_worker(server, stack), stack.enter_context(raw_socket(server)).upgrade()
        path = "/v1/sessions/" + stream.call("attach", model="small")["id"]
        for step, codes in enumerate(CODES[1]):
            reply = stream.call("step", input=codes)
            assert (reply["step"], reply["output"]["data"]) == (step + 1, EXPECTED[1, step].tobytes())
            assert [ask(peer, path, "GET")[1]["step"] for peer in peers] == [step + 1] * 2
        copies = [ask(peer, f"{path}/fork")[1] for peer in peers]
        assert [copy["step"] for copy in copies] == [len(CODES[1])] * 2
        assert stream.call("step", input=CODES[1, 0])["step"] == len(CODES[1]) + 1


def test_large_tensors_and_snapshots_cross_whole(server):
    codes = random_codes(np.random.default_rng(0), (20, 300, 6))
    expected = reference.run(MODEL, codes)
    with qlstm.Client(server.url) as client, client.packed("small") as stream:
        np.testing.assert_array_equal(client.infer("small", codes), expected)
        handles = stream.open([f"packed-{row}" for row in range(20)]).check().handles
        stream.send(handles, codes)
        np.testing.assert_array_equal(stream.receive().check().output, expected)
        stream.delete(handles).check()
    path = server.open("small")
    server.call("POST", f"{path}/sequence", input=codes[0, :-1])
    server.http.put("/v1/sessions/copy/state", content=server.http.get(f"{path}/state").content).raise_for_status()
    last = server.call("POST", "/v1/sessions/copy/step", input=codes[0, -1])["output"]
    np.testing.assert_array_equal(last, expected[0, -1])


def test_an_infer_ends_in_the_engine_when_its_client_goes(server):
    before, endless = server.metric("qlstm_steps_total"), np.zeros((1_000_000, 6), np.int8)
    with raw_socket(server) as peer:
        peer.send(request("/v1/models/small/infer", input=endless))
        wait_until(lambda: server.metric("qlstm_steps_total") > before)
    wait_until(lambda: server.metric("qlstm_queue_requests") == 0)
    assert server.metric("qlstm_steps_total") < before + len(endless)


def test_an_old_version_stays_until_no_workers_stream_needs_it(server, folder):
    write_bundle(AUDIO, folder / "changing.safetensors")
    wait_until(lambda: server.metric("qlstm_model_versions") == 3)
    wait_until(lambda: server.http.get("/v1/models/changing").status_code == 200)
    with ExitStack() as stack:
        peers, stream = one_for_each_worker(server, stack), stack.enter_context(raw_socket(server)).upgrade()
        old = stream.call("hello", model="changing")["version"]
        write_bundle(MODEL, folder / "changing.safetensors")
        wait_until(lambda: server.http.get("/v1/models/changing").json()["version"] != old)
        for peer in peers:
            np.testing.assert_array_equal(ask(peer, "/v1/models/changing/infer", input=CODES)[1]["output"], EXPECTED)
        assert server.metric("qlstm_model_versions") == 4
    wait_until(lambda: server.metric("qlstm_model_versions") == 3)


def test_a_dead_worker_is_replaced_and_gives_back_its_part_of_the_one_limit(server):
    def fill(stack, count):
        peers = [stack.enter_context(raw_socket(server)) for _ in range(count + 1)]
        assert [ask(peer, "/v1/models", "GET")[0] for peer in peers] == [200] * count + [429]
        return peers[:-1]

    server.http.get("/v1/models")  # So that this connection counts too
    with ExitStack() as stack:
        peers = fill(stack, CONNECTIONS - 1)
        workers = [worker_of(server, peer) for peer in peers]
        victim, lost = Counter(workers).most_common()[0]
        if sum(end.status == psutil.CONN_ESTABLISHED for end in victim.net_connections()) > lost:
            victim, lost = Counter(workers).most_common()[1]  # The first has the connection that asks for metrics.
        assert ask(peers[workers.index(victim)], "/v1/sessions/none", "GET")[0] == 404
        errors = server.metric("qlstm_errors_total", code="unknown_session")
        victim.kill()
        wait_until(lambda: (server.metric("qlstm_worker_deaths_total"), server.metric("qlstm_workers")) == (1, 2))
        assert server.metric("qlstm_errors_total", code="unknown_session") == errors
        fill(stack, lost)


def test_silent_sockets_are_bounded_over_all_workers_and_keep_nobody_out(server):
    most = CONNECTIONS + SPARE_CONNECTIONS
    server.http.get("/v1/models")
    with ExitStack() as stack:
        silent = [stack.enter_context(raw_socket(server)).socket for _ in range(2 * most)]
        for newcomer in [stack.enter_context(raw_socket(server)) for _ in range(4)]:
            assert ask(newcomer, "/v1/models", "GET")[0] == 200
        wait_until(lambda: server.metric("qlstm_connections") <= most)
        wait_until(lambda: len(select.select(silent, [], [], 0)[0]) > most)


@pytest.mark.slow
def test_a_hung_worker_is_replaced(folder):
    prelude = "from qlstm.server.workers import supervisor; supervisor._MISSES_TO_KILL = 4"
    with serve(folder, *TWO, prelude=prelude) as server:
        hung = server.workers[0]
        hung.suspend()
        wait_until(lambda: has_ended(hung) and len(server.workers) == 2)
        assert "does not answer" in server.log


def test_a_hung_worker_gets_no_new_connections(server):
    def is_answered():
        with raw_socket(server) as peer:
            peer.send(request("/readyz", method="GET"))
            return bool(select.select([peer.socket], [], [], 2)[0])

    for hung in server.workers:
        hung.suspend()
        try:
            wait_until(lambda: all(is_answered() for _ in range(20)), 30)
        finally:
            hung.resume()
    with ExitStack() as stack:
        assert len(one_for_each_worker(server, stack)) == 2


def test_workers_start_on_a_python_without_memfd_create(folder):
    with serve(folder, *TWO, prelude="import os; vars(os).pop('memfd_create', None)") as server:
        assert server.call("POST", server.open("small") + "/step", input=CODES[0, 0])["step"] == 1


def test_a_stop_after_large_json_logs_only_json(folder):
    with serve(folder, *TWO) as server:
        server.call("POST", "/v1/models/small/infer", wire.JSON, input=np.zeros((20_000, 6)))
        helpers = psutil.Process(server.process.pid).children(recursive=True)
        server.process.terminate()
        assert server.process.wait(60) == 0
        wait_until(lambda: all(map(has_ended, helpers)))
        assert [json.loads(line) for line in server.log.splitlines()][-1]["message"] == "Stopped"


def test_no_worker_outlives_a_killed_parent(folder):
    with serve(folder, *TWO) as server:
        children = [*server.workers, store_process(server)]
        for child in children[1:]:
            child.suspend()  # Even one that cannot notice
        server.process.kill()
        wait_until(lambda: all(map(has_ended, children)))


def test_the_server_stops_if_the_stores_process_dies_and_has_lost_nothing(folder, tmp_path):
    state = ("--state", tmp_path / "state.db")
    prelude = "import sys\nif 'serve' in sys.orig_argv:\n from qlstm.server import main; main.FAULT_SECONDS = 1"
    with serve(folder, *TWO, *state, prelude=prelude) as server:
        session = server.open("small")
        server.call("POST", f"{session}/step", input=CODES[0, 0])
        store_process(server).kill()
        assert server.send("POST", f"{session}/sequence", input=CODES[0, 1:], step=1).status_code == 503
        assert server.process.wait(60) == 1
        last = [json.loads(line) for line in server.log.splitlines()][-1]
        assert "the state store's process was ended by signal 9" in last["message"]
    with serve(folder, "--max-sessions", 48, *state) as server:
        np.testing.assert_array_equal(
            server.call("POST", f"{session}/step", input=CODES[0, 1])["output"], EXPECTED[0, 1]
        )


@pytest.mark.slow
def test_a_signal_to_all_processes_drains_every_worker_and_saves_the_streams(folder, tmp_path):
    state = ("--state", tmp_path / "state.db")
    with serve(folder, *TWO, *state, "--drain-delay", 3) as server, raw_socket(server) as stream:
        stream.upgrade().call("attach", model="small", id="call")
        assert stream.call("step", input=CODES[0])["step"] == len(CODES[0])
        workers = server.workers
        for process in (*workers, store_process(server), server.process):
            process.send_signal(signal.SIGTERM)
        wait_until(lambda: "Stopping" in server.log)
        for _ in workers:
            with raw_socket(server) as peer:
                assert ask(peer, "/readyz", "GET")[0] == 503
        stream.wait_for_end()
        stream.socket.shutdown(2)
        assert server.process.wait(60) == 0 and all(map(has_ended, workers))
        assert "worker_died" not in server.log and "Traceback" not in server.log
    with serve(folder, "--max-sessions", 48, *state) as server:
        assert server.http.get("/v1/sessions/call").json()["step"] == len(CODES[0])


def test_a_worker_that_cannot_start_fails_the_start(folder):
    prelude = "import os, sys\nif 'serve' not in sys.orig_argv: os._exit(7)"
    with pytest.raises(RuntimeError, match="exited with status 7"), serve(folder, *TWO, prelude=prelude):
        pass
