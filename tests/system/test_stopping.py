"""A stop ends in time and tells the truth, whatever clients, the codec's helper or the store do."""

import json

import numpy as np
import pytest

from client_models import CODES, MODEL
from qlstm.model import write_bundle
from raw_sockets import frame, raw_socket, request
from serving import serve, wait_until

SMALL = ("--max-sessions", 48)
HURRIED = "from qlstm.api import stopping; stopping.FINISH_SECONDS = 1; stopping.SAVE_SECONDS = {}"
NO_CHECKPOINTS = "from qlstm.sessions.durability import checkpoints; checkpoints.CHECKPOINT_SECONDS = 3600"
# Once the file `broken` is in the model folder, every SQL statement does this first.
BROKEN_DISK = """
import os, sqlite3, sys, time
class Broken(sqlite3.Connection):
    def execute(self, *arguments):
        if os.path.exists(sys.argv[2] + "/broken"):
            {}
        return super().execute(*arguments)
connect = sqlite3.connect
sqlite3.connect = lambda *arguments, **options: connect(*arguments, **options, factory=Broken)
"""
# With several workers, the store has a process of its own, which must run this code too.
ALSO_IN_THE_STORE = """
{0}
from qlstm.server import store_process
*python, code = store_process._COMMAND
store_process._COMMAND = (*python, {0!r} + code, *sys.argv[1:3])
"""
# Each batch takes a while, so a long input would never finish within a test.
SLOW_DEVICE = """
import time, pyopencl as cl
launch = cl.enqueue_nd_range_kernel
cl.enqueue_nd_range_kernel = lambda *arguments, **options: time.sleep(0.2) or launch(*arguments, **options)
"""
ENDLESS = np.zeros((1_000_000, 6), np.int8)


@pytest.fixture
def folder(tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    return tmp_path


@pytest.mark.parametrize(
    ("failure", "save_seconds", "message"),
    [
        ("raise sqlite3.OperationalError('database or disk is full')", 3600, "could not be saved"),
        ("time.sleep(3600)", 1, "not saved in time"),
    ],
    ids=["full", "hung"],
)
def test_a_stop_that_cannot_save_exits_with_an_error(folder, failure, save_seconds, message):
    disk = ALSO_IN_THE_STORE.format(BROKEN_DISK.format(failure))
    prelude = "\n".join((HURRIED.format(save_seconds), NO_CHECKPOINTS, disk))
    with serve(folder, *SMALL, prelude=prelude) as server, raw_socket(server) as peer:
        peer.upgrade().call("attach", model="small")
        assert peer.call("step", input=CODES[0])["step"] == len(CODES[0])
        (folder / "broken").touch()
        server.process.terminate()
        assert server.process.wait(60) == 1
        last = json.loads(server.log.splitlines()[-1])
        assert last["code"] == "unsaved" and message in last["message"]


def test_a_driver_that_hangs_does_not_hold_up_a_stop(folder):
    hang = """
import ctypes, os, sys, pyopencl as cl
launch = cl.enqueue_nd_range_kernel
def hanging(*arguments):
    if os.path.exists(sys.argv[2] + "/broken"):
        print("The driver hangs", file=sys.stderr, flush=True)
        mutex, library = ctypes.create_string_buffer(64), ctypes.CDLL(None)
        library.pthread_mutex_lock(mutex), library.pthread_mutex_lock(mutex)  # No signal ends this wait.
    return launch(*arguments)
cl.enqueue_nd_range_kernel = hanging
"""
    with serve(folder, *SMALL, prelude=HURRIED.format(1) + hang) as server, raw_socket(server) as peer:
        (folder / "broken").touch()
        peer.send(request("/v1/models/small/infer", input=CODES[0]))
        wait_until(lambda: "The driver hangs" in server.log)
        server.process.terminate()
        assert server.process.wait(60) == 1 and "not saved in time" in server.log


@pytest.mark.slow
def test_stateless_work_is_dropped_when_its_client_goes_and_other_work_at_the_deadline(folder):
    with serve(folder, *SMALL, prelude=HURRIED.format(3600) + SLOW_DEVICE) as server:
        with raw_socket(server) as peer:
            peer.send(request("/v1/models/small/infer", input=ENDLESS))
            wait_until(lambda: server.metric("qlstm_queue_requests") == 1)
        wait_until(lambda: server.metric("qlstm_queue_requests") == server.metric("qlstm_body_bytes") == 0)
        assert server.metric("qlstm_errors_total", code="abandoned") == 1
        assert server.metric("qlstm_steps_total") < len(ENDLESS)
        with raw_socket(server) as peer, raw_socket(server) as stalled, raw_socket(server) as behind:
            stalled.send(request("/v1/sessions", model="small")[:-1])
            session = server.open("small")
            peer.send(request(f"{session}/sequence", input=ENDLESS))
            wait_until(lambda: server.metric("qlstm_queue_requests") == 1)
            behind.send(request(f"{session}/step", input=ENDLESS[0]))  # On the fast way, it has no task to cancel.
            wait_until(lambda: server.metric("qlstm_queue_requests") == 2)
            server.process.terminate()
            assert server.process.wait(60) == 0
            assert peer.reply()[0] == stalled.reply()[0] == behind.reply()[0] == 503
        assert "Traceback" not in server.log


def test_peers_that_do_not_read_do_not_hold_up_a_stop(folder):
    values = np.zeros((1000, 600, 6), np.float32)  # 12 MB come back.
    with (
        serve(folder, *SMALL, prelude=HURRIED.format(3600)) as server,
        raw_socket(server) as peer,
        raw_socket(server) as stream,
    ):
        peer.send(request("/v1/models/small/infer", input=values))
        stream.upgrade().call("hello", model="small")
        handles = stream.call("open", ids=[f"s{row}" for row in range(30)])["handles"]
        stream.send(frame("step", handles=handles, input=values.reshape(30, -1, 6)))
        assert peer.incoming.peek(1) and stream.incoming.peek(1)
        server.process.terminate()
        assert server.process.wait(60) == 0 and "Traceback" not in server.log


def test_a_hung_helper_process_does_not_hold_up_a_stop(folder):
    hang = """
import time
from qlstm.api.codec import Codec
in_process = Codec.in_process
Codec.in_process = lambda codec, *arguments: in_process(codec, time.sleep, 3600)
"""
    with serve(folder, *SMALL, prelude=HURRIED.format(3600) + hang) as server, raw_socket(server) as peer:
        peer.send(request("/v1/models/small/infer", input=[[0] * 6] * 10_000))
        wait_until(lambda: server.metric("qlstm_body_bytes") > 70_000)
        server.process.terminate()
        assert server.process.wait(60) == 0
