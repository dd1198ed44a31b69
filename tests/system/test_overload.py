"""A full server refuses new streams, as clients and `qlstm bench` see it. The limit is set by hand."""

import json
import threading

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import qlstm
from client_models import AUDIO
from qlstm.cli import main
from qlstm.client import errors
from qlstm.model import write_bundle
from serving import serve, wait_until

REFUSED, USED = "qlstm_streams_refused_total", "qlstm_capacity_used"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(AUDIO, folder / "audio.safetensors")
    with serve(folder, "--max-streams", 2) as server:
        yield server
        assert "Traceback" not in server.log


def first_reply(socket, **frame):
    socket.send(msgpack.packb({"op": "attach", **frame}))
    return msgpack.unpackb(socket.recv())


def test_only_new_streams_are_refused(server):
    url = f"ws{server.url.removeprefix('http')}/v1/stream"
    with qlstm.Client(server.url, retries=0) as client, client.packed("audio") as packed:
        handles = packed.open(2).check().handles
        with pytest.raises(errors.Overloaded, match="--max-streams"):
            packed.open(1)
        with connect(url) as socket:
            assert first_reply(socket, model="audio", id="new")["code"] == "at_capacity"
            with pytest.raises(ConnectionClosed, match="1013"):
                socket.recv()
        assert len(list(client.sessions())) == 2
        with client.session("audio", id="old"):
            for frame in ({"model": "audio"}, {"resume": True}):
                with connect(url) as socket:
                    assert first_reply(socket, id="old", **frame)["step"] == 0
        packed.step(handles, np.zeros((2, 4), np.int16)).check()


@pytest.mark.parametrize("kind", ["stream", "packed"])
def test_the_client_waits_for_room(server, kind):
    opened = []

    def open_one():
        with qlstm.Client(server.url) as client, getattr(client, kind)("audio") as stream:
            opened.append(stream.open(1).check() if kind == "packed" else stream)

    with qlstm.Client(server.url) as client, client.packed("audio") as packed:
        packed.open(2).check()
        before, thread = server.metric(REFUSED), threading.Thread(target=open_one)
        thread.start()
        wait_until(lambda: server.metric(REFUSED) >= before + 2)
        assert not opened
    thread.join()
    assert opened


@pytest.mark.parametrize("transport", ["stream", "packed"])
def test_the_bench_counts_refusals_apart(server, capsys, transport):
    options = f"--transport {transport} --sessions 5 --frames 5 --seconds 0.3 --warm-up 0 --json"
    assert main(["bench", server.url, "audio", *options.split()]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["refused_sessions"], report["errors"], report["missed_steps"]) == (3, 0, 0)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_silent_caller_has_a_measured_reserve_until_it_leaves(tmp_path, workers):
    write_bundle(AUDIO, tmp_path / "audio.safetensors")
    lasting = "import qlstm.sessions.capacity as capacity; capacity.RESERVE_SECONDS = 1e6"
    with serve(tmp_path, "--workers", workers, prelude=lasting) as server, qlstm.Client(server.url) as client:
        assert server.metric("qlstm_pool_rows_used") == 0
        with client.stream("audio"):
            wait_until(lambda: all(server.metric(USED, resource=name) for name in ("device", "workers")))
        wait_until(lambda: not server.metric(USED))
