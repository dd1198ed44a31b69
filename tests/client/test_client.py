"""Both clients against a real server. Most tests are written once, and wait for the asyncio client's every call."""
# ruff: noqa: F811

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import qlstm
from client_models import CODES, EXPECTED, MAX_SESSIONS, MODEL, server, started  # noqa: F401
from either_client import client, connect  # noqa: F401
from flaky_proxy import BAD_GATEWAY, CUT, DROP, PASS, proxy  # noqa: F401
from qlstm import client as errors
from qlstm.client import Status

X, Y = CODES[0], EXPECTED[0]
same = np.testing.assert_array_equal


def test_importing_the_clients_loads_nothing_of_the_server():
    program = "import sys, qlstm; qlstm.Client, qlstm.AsyncClient; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    own = {name.split(".")[1] for name in loaded if name.startswith("qlstm.")}
    assert own == {"client", "wire", "errors", "tokens"}
    assert not {"pyopencl", "fastapi", "uvicorn"} & set(loaded)


def test_models_and_infer(client):
    assert [model["name"] for model in client.models()] == ["audio", "small"]
    assert client.model("small")["input"]["size"] == 6
    output = client.infer("small", CODES)
    same(output, EXPECTED, strict=True)
    assert output.flags.writeable
    same(client.infer("small", list(X)), Y, strict=True)
    same(client.infer("small", MODEL.input.dequantize(X).tolist()), MODEL.output.dequantize(Y), strict=True)
    same(client.infer("small", [[1] * 6]), client.infer("small", np.ones((1, 6))), strict=True)


@pytest.mark.parametrize("fate", [PASS, DROP, CUT, BAD_GATEWAY])
def test_each_operation_applies_once_though_its_first_reply_is_lost(connect, server, proxy, fate):
    client = connect(proxy.url)
    steps_before = server.metric("qlstm_steps_total")
    proxy.fates.extend([PASS] if fate == PASS else [fate, PASS] * 16)
    with client.session("small") as session:
        same(session.step(X[0]), Y[0], strict=True)
        same(session.sequence(X[1:5]), Y[1:5])
        snapshot = session.export_state()
        with session.fork() as child, client.restore(snapshot) as restored:
            same(child.step(X[5]), Y[5])
            same(restored.step(X[5]), Y[5])
        session.reset()
        same(session.step(X[0]), Y[0])
        session.import_state(snapshot)
        same(session.step(X[5]), Y[5])
        assert session.next_step == session.refresh() == 9
    assert server.metric("qlstm_steps_total") - steps_before == 9


def test_a_step_that_ran_out_of_retries_can_be_called_again(connect, proxy):
    with connect(proxy.url, retries=1).session("small") as session:
        proxy.fates.extend([DROP, DROP])
        with pytest.raises(errors.ConnectionFailed):
            session.step(X[0])
        with pytest.raises(errors.StepMismatch) as caught:
            session.step(X[1])
        assert (caught.value.step, caught.value.status) == (1, 409)
        same(session.step(X[0]), Y[0])
        same(session.step(X[1]), Y[1])


def test_a_sequence_whose_answer_is_gone_says_so_and_the_session_goes_on(connect, proxy):
    inputs = np.tile(X, (20, 1))
    client = connect(proxy.url)
    with client.session("small") as session:
        proxy.fates.append(DROP)
        with pytest.raises(errors.AnswerDropped):
            session.sequence(inputs[:-1])
        same(session.step(inputs[-1]), client.infer("small", inputs)[-1])


def test_errors_are_typed_and_change_nothing(client):
    for opener in (client.session, client.stream, client.packed):
        with pytest.raises(errors.UnknownModel, match="absent"):
            opener("absent")
        with pytest.raises(errors.Conflict):
            opener("small", version="other")
    with client.session("small") as session:
        for bad in (X[0, :5], X[0].astype(np.int64), [[1], [2, 3]], "text", [np.nan] * 6):
            with pytest.raises(errors.InvalidInput):
                session.step(bad)
        with pytest.raises(errors.TooLarge):
            session.sequence(np.zeros((170_000, 6), np.int8))
        same(session.step(X[0]), Y[0])
    with pytest.raises(errors.UnknownSession):
        session.step(X[1])


def test_names_stay_names(client):
    with client.session("small", "a+b:c@d=e") as session:
        session.step(X[0])
        assert client.session("small", session.id).next_step == 1
        for name in ("a+b:c@d=e?x", "a+b:c@d=e#x", "a%2Bb:c@d=e", "a+b:c@d=e/state", "..", "", "a b\r\n"):
            with pytest.raises(errors.InvalidInput):
                client.session("small", name)
    with pytest.raises(errors.UnknownModel, match=r"small\?version"):
        client.model("small?version=")


def test_the_key_travels_as_a_bearer_header(connect, proxy):
    client = connect(proxy.url, api_key="s3cret")
    client.models()
    client.packed("small").close()
    assert proxy.sent.lower().count(b"\r\nauthorization: bearer s3cret\r\n") == 2


@pytest.mark.parametrize(
    "options",
    [{"url": "localhost:8000"}, {"url": "http://a:s3cret@127.0.0.1"}, {"api_key": "s3cret\n"}, {"retries": -1}],
)
def test_bad_settings_are_refused_without_showing_secrets(options):
    with pytest.raises(errors.InvalidInput) as caught:
        qlstm.Client(**options)
    assert "s3cret" not in str(caught.value)


def test_a_stream_sends_ahead_and_goes_on_after_a_refusal(client):
    with client.stream("small") as stream:
        for values in (X[0], X[1:4], X[4, :5], X[5]):
            stream.send(values)
        same(stream.receive(), Y[0], strict=True)
        same(stream.receive(), Y[1:4])
        with pytest.raises(errors.InvalidInput):
            stream.receive()
        stream.send(X[4])
        with pytest.raises(errors.StepMismatch):
            stream.receive()
        same(stream.step(X[5]), Y[5])
        same(stream.receive(), Y[4])
        assert (stream.pending, stream.next_step) == (0, 6)
        stream.send_chunk([np.nan])
        with pytest.raises(errors.StepMismatch):
            stream.step(X[7])
        same(stream.step(X[6]), Y[6])


def test_chunks_outlive_their_connection(client):
    values = X.reshape(-1)
    first = client.stream("small")
    assert first.chunk(values[:4]).shape == (0, 5)
    first.send_chunk(values[4:15])
    first.detach()
    same(first.receive(), Y[:2])
    with client.stream("small", first.id) as second:
        assert second.offset == 15
        same(second.chunk(values[15:62]), Y[2:10])
        second.reset()
        same(second.step(X), Y)


def test_a_stream_retries_its_start(connect, proxy):
    proxy.fates.extend([DROP, BAD_GATEWAY, PASS, DROP])
    with connect(proxy.url).stream("small", "named") as stream:
        same(stream.step(X[0]), Y[0])


def test_packed_rows_are_numbered_each_on_its_own(client):
    real, expected = MODEL.input.dequantize(CODES), MODEL.output.dequantize(EXPECTED)
    with client.packed("small") as packed:
        handles = packed.open(3).check().handles
        spoilt = real[:, 0].copy()
        spoilt[1] = np.nan
        packed.send(handles, spoilt)
        packed.send(handles[::-1], real[::-1, 1:3])
        assert packed.receive().status.tolist() == [Status.OK, Status.NOT_FINITE, Status.OK]
        packed.send(handles[1:2], real[1:2, :3])
        behind = packed.receive()
        same(behind.output[behind.ok], expected[[2, 0], 1:3])
        with pytest.raises(errors.StepMismatch, match="row 1"):
            behind.check()
        same(packed.step(handles, real[:, 3]).check().output, expected[:, 3])
        same(packed.receive().check().output, expected[1:2, :3])

        assert packed.chunk(handles[:1], CODES[0, 4:5, :4]).counts.tolist() == [0]
        assert packed.reset(handles).steps.tolist() == [5, 5, 5]
        assert packed.delete(handles[:1]).ok.all()
        packed.open(1)
        rows = packed.step([*handles, 99], CODES[[0, 1, 2, 0], 0])
        assert rows.ok.tolist() == [False, True, True, False]
        same(rows.output[1:3], EXPECTED[1:, 0])


def test_packed_open_attaches_refuses_and_splits(client):
    with client.session("small") as session, client.packed("small") as packed:
        session.step(X[0])
        rows = packed.open([session.id, "absent"], create=False)
        assert rows.status.tolist() == [Status.REPEATED, Status.UNKNOWN_SESSION]
        assert packed.open([session.id]).handles[0] == rows.handles[0]
        same(packed.step(rows.handles[:1], X[1:2]).check().output, Y[1:2])
        many = packed.open(packed.max_rows + 5)
        assert (len(many.ok), many.ok.sum()) == (packed.max_rows + 5, MAX_SESSIONS - 1)
        with pytest.raises(errors.Overloaded):
            many.check()


def test_threads_take_turns_on_a_session(server):
    with qlstm.Client(server.url) as client, client.session("small") as session, ThreadPoolExecutor(4) as threads:
        list(threads.map(session.step, [X[0]] * 20))
        assert session.refresh() == 20


def test_tasks_share_a_session_and_a_stream(server):
    async def main():
        async with qlstm.AsyncClient(server.url) as client, client.session("small") as session:
            same(await asyncio.gather(*map(session.step, X)), Y)
            async with client.packed("small") as packed:
                handles = (await packed.open(3)).handles

                async def receive():
                    return [(await packed.receive()).output for _ in X]

                receiving = asyncio.create_task(receive())
                for step in CODES.swapaxes(0, 1):
                    await packed.send(handles, step)
                    (await packed.open(1)).check()
                same(np.stack(await receiving, axis=1), EXPECTED)

    asyncio.run(asyncio.wait_for(main(), 60))
