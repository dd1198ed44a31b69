"""Both clients give each output once, whatever becomes of their connections."""
# ruff: noqa: F811

import asyncio
import os
import shutil
import signal
import threading
import time

import msgpack
import numpy as np
import pytest
from websockets.sync.client import connect as connect_socket

import qlstm
from client_models import CODES, EXPECTED, MODEL, server, started  # noqa: F401
from either_client import client, connect  # noqa: F401
from flaky_proxy import CUT, DROP, PASS, proxy  # noqa: F401
from qlstm import client as errors
from qlstm import reference
from qlstm.bench import Load, measure
from qlstm.client import Status
from qlstm.model import write_bundle
from random_models import random_codes
from serving import reserved_port, serve, wait_until

X, Y = CODES[0], EXPECTED[0]
same = np.testing.assert_array_equal
RESUME_PACKED = [PASS] * 3  # The handshake, the greeting and a packed stream's `open`


@pytest.mark.parametrize("fate", [DROP, CUT])
def test_a_stream_loses_the_first_reply_to_each_operation(connect, proxy, fate):
    with connect(proxy.url).stream("small") as stream:
        for operation, values, expected in (
            (stream.step, X[:3], Y[:3]),
            (stream.chunk, X[3:5].ravel()[:-2], Y[3:4]),
            (stream.chunk, X[4:6].ravel()[4:], Y[4:6]),
            (lambda _: stream.reset(), None, None),
            (stream.step, X[0], Y[0]),
        ):
            proxy.fates.append(fate)
            same(operation(values), expected)
        assert (stream.reconnects, stream.next_step) == (5, 8)
        proxy.fates.append(fate)


def test_a_packed_stream_loses_the_first_reply_to_each_operation(connect, proxy):
    with connect(proxy.url).packed("small") as packed:
        proxy.fates.append(DROP)
        handles = packed.open(["a", "b", "c"]).check().handles
        same(packed.step(handles, CODES[:, 0]).output, EXPECTED[:, 0])
        proxy.fates.append(DROP)
        assert packed.delete(handles[:1]).check().steps.tolist() == [1]
        handles[0] = packed.open(["a"]).check().handles[0]
        proxy.fates.append(DROP)
        packed.reset(handles[1:2]).check()
        proxy.fates.extend([DROP, *RESUME_PACKED, DROP])
        rows = packed.step(handles, CODES[[0, 1, 2], [0, 0, 1]]).check()
        same(rows.output, EXPECTED[[0, 1, 2], [0, 0, 1]])
        assert rows.steps.tolist() == [1, 3, 2]
        assert packed.reconnects == 5


def test_a_refused_row_stays_refused_and_a_changed_array_changes_no_replay(connect, proxy):
    real, expected = MODEL.input.dequantize(CODES), MODEL.output.dequantize(EXPECTED)
    with connect(proxy.url).packed("small") as packed:
        handles = packed.open(3).handles
        values = real[:, 0].copy()
        values[1] = np.nan
        assert packed.step(handles, values).ok.tolist() == [True, False, True]
        values[:] = 0
        proxy.fates.append(DROP)
        same(packed.step(handles, real[[0, 1, 2], [1, 0, 1]]).check().output, expected[[0, 1, 2], [1, 0, 1]])


def test_tasks_share_a_stream_through_losses_and_cancellations(server, proxy):
    rng = np.random.default_rng(3)
    codes = random_codes(rng, (4, 300, 6))

    async def main():
        async with qlstm.AsyncClient(proxy.url) as client, client.packed("small") as packed:
            handles, outputs = (await packed.open(4)).handles, []

            async def send():
                for number, step in enumerate(codes.swapaxes(0, 1)):
                    if number % 50 == 25:
                        proxy.fates.append(DROP)
                    await packed.send(handles, step)
                    await asyncio.sleep(rng.choice([0, 0.002]))

            sending = asyncio.create_task(send())
            while len(outputs) < codes.shape[1]:
                try:
                    async with asyncio.timeout(rng.choice([0.001, 0.06, 1])):
                        outputs.append((await packed.receive()).check().output)
                except TimeoutError:
                    pass
            await sending
            assert packed.reconnects and packed.replayed
            same(np.stack(outputs, axis=1), reference.run(MODEL, codes))

    asyncio.run(asyncio.wait_for(main(), 60))


def test_kept_frames_stay_within_their_limit_and_go_once_saved(connect, server):
    with connect(server.url, replay_bytes=10_000).stream("small") as stream:
        kept = []
        for _ in range(100):
            stream.step(X[0])
            kept.append(stream.kept_bytes)
        assert 0 < max(kept) < 12_000
        stream.sync()
        assert stream.kept_bytes == 0
    with connect(server.url).stream("small") as stream:
        stream.step(X[0])

        def some_went():
            before = stream.kept_bytes
            stream.step(X[0])
            return stream.kept_bytes <= before

        wait_until(some_went)


def test_sending_far_ahead_of_receiving_never_stalls(connect, server):
    values = np.zeros((40, 1000, 4), np.float32)
    with connect(server.url, timeout=30, retries=0).packed("audio") as packed:
        handles = packed.open(40).handles
        for _ in range(40):
            packed.send(handles, values)
        assert [packed.receive().check().steps[0] for _ in range(40)] == list(range(1000, 40_001, 1000))


def test_a_frozen_server_is_noticed_and_resumed(connect, server):
    with connect(server.url, timeout=0.5).stream("small") as stream:
        same(stream.step(X[0]), Y[0])
        server.process.send_signal(signal.SIGSTOP)
        os.waitpid(server.process.pid, os.WUNTRACED)  # Its threads run on until each has noticed the signal.
        threading.Timer(1.5, server.process.send_signal, [signal.SIGCONT]).start()
        same(stream.step(X[1]), Y[1])
        assert stream.reconnects


def test_a_stream_that_gave_up_leaves_a_session_that_says_so(connect, client, proxy):
    stream = connect(proxy.url, patience=0).stream("small")
    same(stream.step(X[0]), Y[0])
    stream.sync()
    proxy.fates.append(DROP)
    for _ in range(2):
        with pytest.raises(errors.ConnectionFailed):
            stream.step(X[1])
    stream.close()
    rewind(proxy.url, stream.id)
    for opener in (client.session, client.stream):
        with pytest.raises(errors.StepsLost) as caught:
            opener("small", stream.id)
        assert caught.value.step == 1
    with client.packed("small") as packed:
        assert packed.open([stream.id]).status.tolist() == [Status.STEPS_LOST]
        handles = packed.open([stream.id], accept_lost_steps=True).check().handles
        same(packed.step(handles, X[1:2]).check().output, Y[1:2])


def rewind(url, session_id):
    with connect_socket(f"ws{url.removeprefix('http')}/v1/stream") as socket:
        socket.send(msgpack.packb({"op": "attach", "id": session_id, "resume": True}))
        assert msgpack.unpackb(socket.recv())["steps_lost"]


def test_a_store_that_went_back_is_reported_and_never_built_on(tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    state, backup = tmp_path / "state", tmp_path / "backup"
    with reserved_port() as port, qlstm.Client(f"http://127.0.0.1:{port}") as client:
        with serve(tmp_path, "--state", state / "state.db", port=port):
            stream, packed = client.stream("small"), client.packed("small")
            handles = packed.open(2).handles
            shutil.copytree(state, backup)
            for each, arguments in ((stream, [X[0]]), (packed, [handles[:1], X[:1]])):
                each.step(*arguments)
                each.sync()
        with serve(tmp_path, "--state", backup / "state.db", port=port), stream, packed:
            with pytest.raises(errors.StepsLost):
                stream.step(X[1])
            assert packed.step(handles, X[[1, 0]]).status.tolist() == [Status.STEPS_LOST, Status.OK]


def test_keys_and_expiry(tmp_path):
    write_bundle(MODEL, tmp_path / "small.safetensors")
    key = "k" * 32
    with serve(tmp_path, env={"QLSTM_API_KEY": key}) as server:
        for wrong in (None, "w" * 32):
            with qlstm.Client(server.url, api_key=wrong) as client:
                for opener in (client.session, client.stream, client.packed):
                    with pytest.raises(errors.Unauthorized):
                        opener("small")
        with qlstm.Client(server.url, api_key=key) as client, client.packed("small") as packed:
            for transport in ("packed", "http"):
                load = Load("small", transport, sessions=4, seconds=0.05, warm_up=0)
                assert measure(server.url, load, api_key=key).check.passed
            session, stream = client.session("small", ttl=1), client.stream("small", ttl=1)
            handles = np.append(packed.open(1, ttl=1).handles, packed.open(1).handles)
            wait_until(lambda: time.sleep(0.1) or server.metric("qlstm_sessions_expired_total") == 3)
            for step in (session.step, stream.step):
                with pytest.raises(errors.SessionExpired):
                    step(X[0])
            assert packed.step(handles, X[[0, 0]]).status.tolist() == [Status.SESSION_EXPIRED, Status.OK]
            stream.close()
