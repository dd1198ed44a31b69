"""WebSocket /v1/stream on a real server process."""

import asyncio
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np
import pytest
from websockets.asyncio.client import connect as connect_async
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from manual import program_of
from qlstm import reference, wire
from qlstm.model import write_bundle
from qlstm.sessions.durability.snapshot import Snapshot
from qlstm.sessions.messages import Status
from random_models import random_codes
from serving import error_of, serve, wait_until
from streaming import CODES, EXPECTED, MODELS, SMALL, Stream

MAX_SESSIONS, MAX_BODY = 256, 1_000_000
RNG = np.random.default_rng(0)
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        write_bundle(model, folder / f"{name}.safetensors")
    with serve(folder, "--max-sessions", MAX_SESSIONS, "--max-body-bytes", MAX_BODY, "--max-queue", 32) as server:
        server.stream_url = server.url.replace("http", "ws") + "/v1/stream"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def dial(server):
    """Opens connections. Afterwards a bystander must be undisturbed, and deleting the sessions must free everything."""
    bystander, ids = server.open("small"), set()
    server.call("POST", f"{bystander}/sequence", input=CODES[0, :10])

    class Tracked(Stream):
        def send(self, op, **fields):
            ids.update(fields.get("ids", ()), [fields.get("id")])
            super().send(op, **fields)

    with ExitStack() as stack:

        def dial(op=None, options=None, **fields):
            options = {"proxy": None, "close_timeout": 1, **(options or {})}
            stream = Tracked(stack.enter_context(connect(server.stream_url, **options)))
            if op:
                stream.greeting = stream.call(op, **fields)
                ids.add(stream.greeting.get("id"))
            return stream

        yield dial
    same(server.call("POST", f"{bystander}/sequence", input=CODES[0, 10:], step=10)["output"], EXPECTED[0, 10:])
    wait_until(lambda: server.metric("qlstm_stream_connections") == 0)
    for path in [bystander, *(f"/v1/sessions/{each}" for each in ids if each)]:
        server.http.delete(path)
    for gauge in ("sessions", "pool_rows_used", "queue_requests", "queue_bytes", "stream_bytes", "kept_answer_bytes"):
        assert server.metric(f"qlstm_{gauge}") == 0, gauge


def test_simple_steps_are_answered_in_order_and_http_goes_on(server, dial):
    stream = dial("attach", model="small")
    assert (stream.greeting["step"], stream.greeting["input_size"]) == (0, 6)
    assert "Sec-WebSocket-Extensions" not in stream.connection.response.headers
    for step in range(10):
        stream.send("step", input=CODES[0, step], step=step)
    stream.send("step", input=CODES[0, 10:20], step=10)
    same([stream.receive()["output"] for _ in range(10)], EXPECTED[0, :10])
    same(stream.receive()["output"], EXPECTED[0, 10:20])
    stream.drop()

    again = dial("attach", id=stream.greeting["id"])
    same(again.call("step", input=CODES[0, 10:20], step=10)["output"], EXPECTED[0, 10:20])
    refused = again.call("step", input=CODES[1, 10:20], step=10)
    assert (refused["code"], refused["step"], refused["offset"]) == ("step_mismatch", 20, 120)
    path = f"/v1/sessions/{stream.greeting['id']}"
    same(server.call("POST", f"{path}/step", input=CODES[0, 20], step=20)["output"], EXPECTED[0, 20])
    assert again.call("reset", step=21) == again.call("reset", step=21) == {"step": 22, "offset": 132}
    real = again.call("step", input=SMALL.input.dequantize(CODES[0, 0]).tolist())["output"]
    same(real, SMALL.output.dequantize(EXPECTED[0, 0]))
    assert again.call("close") == {"step": 23}
    server.call("PUT", path, model="small")
    assert again.call("step", input=CODES[0, 0])["code"] == "unknown_session"


def test_an_attach_that_names_a_model_outlasts_the_end_of_the_session_that_it_found(server, dial):
    for _ in range(60):
        assert server.send("PUT", "/v1/sessions/going", model="small").is_success
        with ThreadPoolExecutor(1) as thread:
            stream = dial()
            thread.submit(server.http.delete, "/v1/sessions/going")
            time.sleep(RNG.uniform(0, 0.002))
            assert "error" not in stream.call("attach", model="small", id="going")
        stream.drop()


@pytest.mark.parametrize("seed", range(3))
def test_any_chunking_of_any_subsets_gives_the_same_bytes(dial, seed):
    rng, stream = np.random.default_rng(seed), dial("hello", model="small")
    handles, values = stream.open(len(CODES)), CODES.reshape(len(CODES), -1)
    offsets, outputs = np.zeros(len(CODES), np.int64), [[] for _ in CODES]
    while (left := values.shape[1] - offsets).any():
        length = min(rng.choice([1, 4, 6, 7, 12, 23]), left.max())
        fitting = rng.permutation(np.flatnonzero(left >= length))
        rows = fitting[: rng.integers(1, len(fitting) + 1)]
        chunks = values[rows[:, None], offsets[rows, None] + np.arange(length)]
        for _ in range(2):
            stream.send("chunk", handles=handles[rows], offsets=offsets[rows], input=chunks)
        reply, repeat = stream.receive(), stream.receive()
        assert (reply.pop("status") == Status.OK).all() and (repeat.pop("status") == Status.REPEATED).all()
        np.testing.assert_equal(repeat, reply)
        offsets[rows] += length
        same(reply["offsets"], offsets[rows])
        for row, count, output in zip(rows, reply["counts"], reply["output"], strict=True):
            outputs[row].extend(output[:count])
    same(outputs, EXPECTED)


def test_pcm_and_real_samples_mix_in_steps_and_chunks(dial):
    pcm = random_codes(np.random.default_rng(1), (64,), "int16")
    real = pcm / np.float32(32768)
    stream = dial("attach", model="audio")
    assert stream.call("chunk", input=pcm[:3], offset=0) == {"step": 0, "offset": 3}
    assert stream.call("chunk", input=pcm[1:4], offset=0)["code"] == "step_mismatch"
    assert stream.call("chunk", input=[0.5, 9.0])["code"] == "out_of_range"
    parts = [("chunk", real[3:13]), ("chunk", pcm[13:24]), ("chunk", pcm[24:40]), ("step", pcm[40:].reshape(3, 8))]
    output = np.concatenate([stream.call(op, input=part)["output"] for op, part in parts])
    same(output, reference.run(MODELS["audio"], real.reshape(1, 8, 8))[0])


def test_the_manuals_example_runs(server, dial):
    page = {}
    exec(program_of(Path(__file__).parents[2] / "docs" / "stream.md"), page)
    dial("attach", id="call-1", model="audio")
    assert len(list(page["listen"](np.ones((8, 5), np.int16), server.stream_url, "audio"))) == 5


def test_the_buffer_is_session_state(server, dial):
    stream, values = dial("attach", id="parent", model="small"), CODES[0].reshape(-1)
    stream.call("chunk", input=values[:16])
    assert stream.call("step", input=CODES[0, 2])["code"] == "partial_step"
    assert error_of(server.send("POST", "/v1/sessions/parent/step", input=CODES[0, 2]), 409)["code"] == "partial_step"
    server.call("POST", "/v1/sessions/parent/fork", id="fork")
    snapshot = server.http.get("/v1/sessions/parent/state").content
    assert server.http.put("/v1/sessions/copy/state", content=snapshot).status_code == 200
    for name, offset in [("fork", 16), ("copy", 10)]:
        other = dial("attach", id=name)
        assert other.greeting["offset"] == offset
        same(other.call("chunk", input=values[16:], offset=offset)["output"], EXPECTED[0, 2:])
    server.call("POST", "/v1/sessions/parent/reset")
    same(stream.call("chunk", input=values, offset=18)["output"], EXPECTED[0])


@pytest.mark.parametrize("buffered", [b"abc", bytes(32), np.float32("nan").tobytes()])
def test_a_snapshot_with_an_impossible_buffer_is_refused(server, dial, buffered):
    path = f"/v1/sessions/{dial('attach', model='audio').greeting['id']}/state"
    snapshot = replace(Snapshot.parse(server.http.get(path).content), buffered=buffered)
    assert error_of(server.http.put(path, content=snapshot.to_bytes()), 422)["code"] == "invalid_snapshot"


def test_bad_handles_and_steps_stop_no_other_row(server, dial):
    stream, neighbour = dial("hello", model="small"), dial("hello", model="small")
    handles = stream.open(6)
    server.call("DELETE", f"/v1/sessions/{stream.ids[1]}")
    heir = stream.call("open", ids=stream.ids[1:2])["handles"]
    foreign = neighbour.open(1)
    named = np.array([*handles, handles[2], *foreign, -1, 2**62])
    steps = np.array([0, 0, 0, 5, -1, 0, 0, 0, 0, 0])
    reply = stream.call("step", handles=named, steps=steps, input=CODES[:10, 0])
    same(reply["status"], [0, 2, 6, 3, 0, 0, 6, 2, 2, 2])
    same(reply["output"][[0, 4, 5]], EXPECTED[[0, 4, 5], 0])
    same(stream.call("reset", handles=named[1:], steps=steps[1:] + 9)["status"], [2, 6, 3, 3, 3, 6, 2, 2, 2])
    same(stream.call("close", handles=np.array([handles[1], *foreign]))["status"], [2, 2])
    same(stream.call("open", ids=stream.ids)["steps"], [1, 0, 0, 0, 1, 1])
    same(stream.call("step", handles=heir, input=CODES[:1])["output"], EXPECTED[:1])
    same(neighbour.call("step", handles=foreign, input=CODES[:1])["output"], EXPECTED[:1])


@pytest.mark.parametrize("op", ["step", "chunk"])
@pytest.mark.parametrize(
    ("model", "bad", "status"),
    [("audio", np.nan, 5), ("audio", -100, 7), ("gain", 3e38, 5), ("tokens", 300, 7), ("tokens", 0.5, 7)],
)
def test_bad_input_stops_no_other_row(dial, op, model, bad, status):
    stream, size = dial("hello", model=model), MODELS[model].input.size
    handles, values = stream.open(3), np.ones((3, size), np.float32)
    expected = reference.run(MODELS[model], MODELS[model].encode(values[:2, None]))
    values[1, -1] = bad
    reply = stream.call(op, handles=handles, input=values)
    same(reply["status"], [0, status, 0])
    same(reply["steps"], [1, 0, 1])
    np.testing.assert_allclose(reply["output"][[0, 2]].reshape(expected.shape), expected, rtol=1e-6)


def test_bulk_open_reset_and_close(dial):
    stream = dial("hello", model="small")
    dial("attach", id="taken", model="audio")
    same(stream.call("open", ids=["a", "b", "b", "taken", "no good", "c"])["status"], [0, 6, 6, 9, 11, 0])
    same(stream.call("open", ids=["?"])["handles"], [-1])
    reply = stream.call("open", ids=["a", "b", "c"], create=False)
    same(reply["status"], [1, 2, 1])
    handles = reply["handles"][[0, 2]]
    stream.send("chunk", handles=handles, input=CODES[:2].reshape(2, -1)[:, :9])
    stream.send("reset", handles=handles, steps=np.array([1, 1]))
    stream.send("reset", handles=handles, steps=np.array([1, 0]))
    stream.send("step", handles=handles, steps=np.array([2, 2], np.uint8), input=CODES[:2])
    stream.send("close", handles=handles)
    _, reset, repeat, step, close = (stream.receive() for _ in range(5))
    same(reset["offsets"], [12, 12])
    same(repeat["status"], [1, 3])
    same(step["output"], EXPECTED[:2])
    same(close["steps"], [32, 32])
    first = stream.open(MAX_SESSIONS - 4)  # With the bystander and "taken", two more fit.
    same(stream.call("open", ids=["x", "y", "z"])["status"], [0, 0, 10])
    refused = dial("attach", model="small")
    assert refused.greeting["code"] == "too_many_sessions"
    with pytest.raises(ConnectionClosed, match="1013"):
        refused.receive()
    assert not stream.call("close", handles=first)["status"].any()


def test_malformed_frames_are_refused_in_order(dial):
    stream = dial("hello", model="small")
    handles, codes = stream.open(2), CODES[:2, 0]
    good = {"op": "step", "handles": handles, "input": codes}
    cases = [
        ("text", "malformed_body"),
        (b"", "malformed_body"),
        (b"\x91" * 5000, "malformed_body"),
        (b"\x01", "invalid_field"),
        ({"op": "hello", "model": "small"}, "invalid_field"),
        ({"op": ["step"]}, "invalid_field"),
        ({"op": "open", "ids": []}, "invalid_field"),
        ({"op": "open", "ids": [1]}, "invalid_field"),
        ({"op": "open", "ids": ["a"] * 20_000}, "too_many_values"),
        (good | {"step": 0}, "invalid_field"),
        (good | {"handles": handles.astype(np.float32)}, "wrong_type"),
        (good | {"handles": handles[:1]}, "wrong_shape"),
        (good | {"steps": np.zeros(3, np.int64)}, "wrong_shape"),
        (good | {"input": codes.astype(np.int32)}, "wrong_type"),
        (good | {"input": codes[:, :5]}, "wrong_shape"),
        (good | {"op": "chunk", "input": [[], []]}, "wrong_shape"),
        ({"op": "close", "handles": np.arange(MAX_SESSIONS + 1)}, "too_large"),
        (good | {"input": np.zeros((2, 30_000, 6), np.float16)}, "too_large"),
    ]
    for frame, _ in cases:
        stream.connection.send(wire.encode_body(frame, wire.MSGPACK) if type(frame) is dict else frame)
    assert [stream.receive()["code"] for _ in cases] == [code for _, code in cases]
    same(stream.call("step", handles=handles, steps=np.zeros(2, np.int64), input=codes)["output"], EXPECTED[:2, 0])


def test_damaged_frames_get_clean_answers(dial):
    rng, stream = np.random.default_rng(0), dial("hello", model="small")
    fields = {"op": "chunk", "handles": stream.open(2), "offsets": np.array([-1, 0]), "input": CODES[:2, 0, :5]}
    for _ in range(300):
        frame = bytearray(wire.encode_body(fields, wire.MSGPACK))
        frame[rng.integers(len(frame))] = rng.integers(256)
        stream.connection.send(frame)
        assert stream.receive().get("code") != "internal_error"


@pytest.mark.parametrize(
    ("frame", "code"),
    [
        ({"op": "step", "input": [1]}, "invalid_field"),
        ({"op": "attach"}, "invalid_field"),
        ({"op": "attach", "id": "nobody"}, "unknown_session"),
        ({"op": "hello", "model": "nothing"}, "unknown_model"),
        ({"op": "hello", "model": "small", "version": "0"}, "version_mismatch"),
    ],
)
def test_a_refused_first_frame_ends_the_connection(dial, frame, code):
    stream = dial(**frame)
    assert stream.greeting["code"] == code
    with pytest.raises(ConnectionClosed, match="1008"):
        stream.receive()


def test_a_frame_past_the_limit_is_refused_by_its_header(dial):
    stream = dial("hello", model="small")
    stream.connection.socket.sendall(struct.pack("!BBQ4x", 0x82, 0xFF, MAX_BODY + 1))
    with pytest.raises(ConnectionClosed, match="1009"):
        stream.receive()


def test_only_the_servers_own_pages_may_connect(server, dial):
    assert dial("hello", {"origin": server.url}, model="small").greeting["protocol"] == 1
    with pytest.raises(InvalidStatus, match="403"):
        dial(options={"origin": "http://elsewhere.example"})


def test_a_full_queue_holds_frames_back_and_refuses_none(dial):
    stream = dial("attach", model="small")
    stream.send("step", input=np.zeros((20_000, 6), np.int8))
    stream.send("reset")
    for offset, value in enumerate(CODES[0].reshape(-1, 1), start=20_001 * 6):
        stream.send("chunk", input=value, offset=offset)
    replies = [stream.receive() for _ in range(2 + CODES[0].size)][2:]
    same([reply["output"][0] for reply in replies if "output" in reply], EXPECTED[0])


def test_a_dropped_connection_leaves_whole_frames_applied(server, dial):
    stream = dial("hello", model="small")
    handles = stream.open(len(CODES))
    for step in range(0, 20, 2):
        stream.send("step", handles=handles, input=CODES[:, step : step + 2])
    stream.receive()
    stream.connection.socket.sendall(b"\x82\xfe\x10")  # A frame that never ends
    stream.drop()
    wait_until(lambda: server.metric("qlstm_stream_connections") == 0)
    again = dial("hello", model="small")
    opened = again.call("open", ids=stream.ids)
    (step,) = set(opened["steps"].tolist())
    assert step in range(2, 21, 2)
    same(again.call("step", handles=opened["handles"], input=CODES[:, step:])["output"], EXPECTED[:, step:])


@pytest.mark.parametrize("ending", ["reads", "drops"])
def test_a_stalled_reader_is_held_back(server, dial, ending):
    owner, frames = dial("hello", model="audio"), 200
    step = {"op": "step", "handles": owner.open(100), "input": np.zeros((100, 100, 8), np.int16)}

    def check_while_stalled():
        wait_until(lambda: server.metric("qlstm_stream_bytes") > MAX_BODY and not server.metric("qlstm_queue_requests"))
        same(dial("attach", model="small").call("step", input=CODES[0])["output"], EXPECTED[0])
        assert server.metric("qlstm_stream_bytes") <= 2 * MAX_BODY
        assert server.call("GET", f"/v1/sessions/{owner.ids[0]}")["step"] < 100 * frames / 2

    async def flood(connection):
        for _ in range(frames):
            await connection.send(wire.encode_body(step, wire.MSGPACK))

    async def stall():  # The blocking client cannot read while a send is held back.
        async with asyncio.timeout(60), connect_async(server.stream_url, proxy=None, max_queue=1) as connection:
            for frame in ({"op": "hello", "model": "audio"}, {"op": "open", "ids": owner.ids}):
                await connection.send(msgpack.packb(frame))
                await connection.recv()
            sender = asyncio.create_task(flood(connection))
            await asyncio.to_thread(check_while_stalled)
            for frame in range(frames if ending == "reads" else 0):
                same(wire.unpack_tensor(msgpack.unpackb(await connection.recv())["steps"]), 100 * (frame + 1))
            sender.cancel()
            connection.transport.abort()

    asyncio.run(stall())
