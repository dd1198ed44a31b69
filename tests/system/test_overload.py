"""A full server refuses new streams and ends the newest, as clients and `qlstm bench` see it."""
# ruff: noqa: F811

import json
import threading

import msgpack
import numpy as np
import pytest
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import qlstm
from client_models import AUDIO
from either_client import connect as connect_client  # noqa: F401
from qlstm.bench import Load, measure
from qlstm.cli import main
from qlstm.client import errors
from qlstm.model import write_bundle
from serving import serve, wait_until

REFUSED, ENDED, USED = "qlstm_streams_refused_total", "qlstm_streams_ended_total", "qlstm_capacity_used"
LATE_ON_DEMAND = """
import os
from qlstm.api.timing import LiveStreams
from qlstm.sessions import capacity
capacity.ALWAYS_ADMITTED, capacity._STALL_SECONDS = 1, 0
usual = LiveStreams.review
def review(live, *arguments):
    delays = usual(live, *arguments)
    if live.paces and os.path.exists({late!r}):
        sessions = sum(pace.sessions for pace in live.paces.values())
        return delays._replace(streams=list(live.paces), sessions=sessions, seconds=1.0, lateness=30.0, pace=0.1)
    return delays._replace(seconds=0.0, lateness=0.0, pace=1.0)
LiveStreams.review = review
"""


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


def test_the_share_of_streams_in_use_is_a_metric(server):
    wait_until(lambda: not server.metric(USED))
    with qlstm.Client(server.url) as client, client.stream("audio"):
        assert server.metric(USED, resource="streams") == 0.5
        with client.stream("audio"):
            assert server.metric(USED, resource="streams") == 1
    wait_until(lambda: not server.metric(USED))


@pytest.fixture
def crowded(tmp_path):
    """A server, and a file. While the file exists, the server finds all its streams late and keeps only one session."""
    write_bundle(AUDIO, tmp_path / "audio.safetensors")
    late = tmp_path / "late"
    with serve(tmp_path, prelude=LATE_ON_DEMAND.format(late=str(late))) as server:
        yield server, late
        server.process.kill()  # A stop would wait for the streams that a test has left open.
        assert "Traceback" not in server.log


@pytest.mark.parametrize("kind", ["stream", "packed"])
def test_a_stream_that_is_ended_for_capacity_resumes_or_says_why(crowded, connect_client, kind):
    server, late = crowded
    patient, hasty, brief = (connect_client(server.url, retries=retries) for retries in (None, 0, 2))
    pcm = np.arange(8, dtype=np.int16).reshape(2, 4) << 8

    def start(client):
        stream = getattr(client, kind)("audio")
        handles = stream.open(1).handles if kind == "packed" else None
        return lambda n: stream.step(pcm[n]) if handles is None else stream.step(handles, pcm[n : n + 1]).check().output

    oldest, *newer = map(start, (patient, patient, hasty, brief))
    for step in (oldest, *newer):
        step(0)
    late.touch()
    wait_until(lambda: server.metric(ENDED) == 3)
    for step in newer[1:]:
        with pytest.raises(errors.Overloaded) as raised:
            step(1)
        assert raised.value.code == "at_capacity"
    assert server.metric(REFUSED) == 2
    late.unlink()
    np.testing.assert_array_equal(newer[0](1), oldest(1))


@pytest.mark.parametrize(("transport", "processes"), [("stream", 1), ("packed", 2)])
def test_the_bench_counts_ended_streams_apart(crowded, transport, processes):
    server, late = crowded
    load = Load("audio", transport, sessions=2, period=0.02, seconds=3, warm_up=0, processes=processes)

    def crowd(window):
        late.touch()
        wait_until(lambda: server.metric(ENDED))

    report = measure(server.url, load, meanwhile=crowd)
    assert (report.ended_sessions, report.errors, report.missed_steps) == (1, 0, 0)
    assert report.passed and report.p99_ms and "ended      1 sessions" in str(report)
