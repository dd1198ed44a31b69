"""Many simple streams at once, whose usual frames take the quick way and are merged, and frames that are not copied."""

from contextlib import ExitStack, suppress

import msgpack
import numpy as np
import pytest

from qlstm import reference, wire
from qlstm.api.stream.simple import Simple
from qlstm.errors import QlstmError
from qlstm.model import Context, FloatDense, Model, Signal, Tensor, write_bundle
from qlstm.model.clipping import count_clipped_input
from raw_sockets import frame as masked_frame
from raw_sockets import raw_socket
from serving import serve, wait_until
from streaming import CODES, EXPECTED, MODELS, SMALL, stream_to

HEARING = Model(SMALL.layers, sample_rate=8000)  # Takes codes, real samples and PCM, and clips
# It has state, its sums of whole numbers are exact in any order, and a huge input drives it to infinity.
SUMS = FloatDense(input=Signal(11), output=Signal(4), tensors={"weights": Tensor(np.tri(4, 11, 7, np.float32) * 4)})
SUMMING = Model([Context(input=Signal(8), output=Signal(11)), SUMS])
same = np.testing.assert_array_equal


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in {"hearing": HEARING, "small": SMALL, "summing": SUMMING, "audio": MODELS["audio"]}.items():
        write_bundle(model, folder / f"{name}.safetensors")
    with serve(folder) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def attach(server):
    with ExitStack() as stack:

        def attach(model, **fields):
            stream = stack.enter_context(stream_to(server))
            stream.greeting = stream.call("attach", model=model, **fields)
            return stream

        yield attach


@pytest.mark.parametrize("seed", range(2))
def test_each_caller_gets_its_own_outputs_errors_and_clipped_counts(attach, seed):
    rng, size = np.random.default_rng(seed), HEARING.input.size
    real = rng.uniform(-8, 8, (4, 30 * size)).astype(np.float32)
    signals = [*real, *rng.integers(-32768, 32767, real.shape).astype(np.int16), *CODES[:4].reshape(4, -1)]
    callers, sent = [attach("hearing") for _ in signals], [[] for _ in signals]
    for caller, signal, log in zip(callers, signals, sent, strict=True):
        cuts = np.unique([0, *rng.integers(0, len(signal), 25), len(signal)])
        for start, stop in zip(cuts[:-1].tolist(), cuts[1:].tolist(), strict=True):
            if bad := [None, None, np.nan, 9][rng.integers(4)]:
                caller.send("chunk", input=np.full(stop - start, bad, np.float32), offset=start)
                log.append("out_of_range" if bad == 9 else "not_finite")
            caller.send("chunk", input=signal[start:stop], offset=start)
            log.append((start, stop))
    for caller, signal, log in zip(callers, signals, sent, strict=True):
        outputs = []
        for frame in log:
            reply = caller.receive()
            if isinstance(frame, str):
                assert reply["code"] == frame and reply["error"].startswith("input holds")
                continue
            start, stop = frame
            assert (reply["offset"], reply["step"]) == (stop, stop // size)
            assert reply.get("clipped", 0) == count_clipped_input(HEARING, signal[None, start:stop]).item()
            outputs.extend(reply.get("output", []))
        expected = reference.run(HEARING, HEARING.encode(signal.reshape(1, -1, size)))[0]
        same(outputs, HEARING.decode(expected, HEARING.is_real(signal)))
    assert count_clipped_input(HEARING, real).all()


def random_frames(rng, stream, model):
    """Mostly frames that go on from the one before. Gives them with their replies, when sent one at a time."""
    size, offset, frames, replies = model.input.size, 0, [], []
    for _ in range(8):
        op, is_numbered = rng.choice(["chunk", "step"]), rng.random() < 0.8
        for _ in range(rng.integers(3, 18)):
            shape = [(size,), (size,), (2, size)][rng.integers(3)] if op == "step" else (rng.integers(1, 2 * size),)
            odd = rng.choice(["", "repeat", "gap", "huge", "nan", "long", "reset"], p=[0.76, *[0.04] * 6])
            values = rng.uniform(-0.9, 0.9, (2000, size) if odd == "long" else shape).astype(np.float32)
            values = np.round(values * 9) if model is SUMMING else values
            values.flat[0] = {"huge": 3e38, "nan": np.nan}.get(odd, values.flat[0])
            position = {"offset": offset} if op == "chunk" else {"step": offset // size}
            fields = {name: value + (odd == "gap") for name, value in position.items() if is_numbered}
            frame = {"op": str(op), "input": values.reshape(-1) if op == "chunk" else values, **fields}
            if odd == "reset" or (op == "step" and offset % size):
                frame = {"op": "reset"}
            frames.append(frames[-1] if odd == "repeat" and frames else frame)
            replies.append(reply := stream.call(**frames[-1]))
            offset = reply.get("offset", reply["step"] * size if "step" in reply else offset)
    return frames, replies


@pytest.mark.parametrize("name", ["summing", "hearing"])
@pytest.mark.parametrize("seed", range(3))
def test_callers_that_are_behind_get_the_replies_of_one_frame_at_a_time(attach, name, seed):
    rng, model = np.random.default_rng(seed), {"summing": SUMMING, "hearing": HEARING}[name]
    scripts = [random_frames(rng, attach(name), model) for _ in range(4)]
    callers = [attach(name) for _ in scripts]
    for caller, (sent, _) in zip(callers, scripts, strict=True):
        caller.connection.socket.sendall(b"".join(masked_frame(**each) for each in sent))
    for caller, (_, replies) in zip(callers, scripts, strict=True):
        for expected in replies:
            reply = caller.receive()
            np.testing.assert_equal(reply | {"error": None}, expected | {"error": None})  # Errors name the session.


def test_a_caller_that_is_behind_catches_up_in_few_batches_and_may_repeat_its_last_frame(server, attach):
    stream = attach("small")
    stream.call("step", input=CODES[0, 0], step=0)
    before = server.metric("qlstm_batch_sessions_count")
    stream.connection.socket.sendall(b"".join(masked_frame("step", input=CODES[0, n], step=n) for n in range(1, 30)))
    same([stream.receive()["output"] for _ in range(1, 30)], EXPECTED[0, 1:])
    assert server.metric("qlstm_batch_sessions_count") - before < 15
    same(stream.call("step", input=CODES[0, 29], step=29)["output"], EXPECTED[0, 29])


@pytest.mark.parametrize("count", [2, 5, 11])
def test_the_last_frame_of_a_burst_may_be_repeated_behind_a_refused_one(attach, count):
    stream = attach("small")
    steps = [(n, CODES[0, n]) for n in range(count)]
    steps += [(count, np.full(6, np.nan, np.float32)), steps[-1]]
    stream.connection.socket.sendall(b"".join(masked_frame("step", input=values, step=n) for n, values in steps))
    *_, refused, repeated = (stream.receive() for _ in steps)
    assert refused["code"] == "not_finite"
    same(repeated["output"], EXPECTED[0, count - 1])


def test_a_usual_frame_is_answered_like_a_connections_first(attach):
    """A connection's first step or chunk of each type goes through every check, and so shows what is right."""
    tensor = wire.pack_tensor(np.arange(8, dtype=np.int16))
    changes = [
        {},
        *({"op": op} for op in ("step", "reset", "steps", None)),
        *({name: value} for name in ("offset", "step", "ack") for value in (None, -1, 9, True, 1.0, "0", 2**63)),
        *({"sample_rate": rate} for rate in (8000, 16000, 8000.0, None)),
        *({"output_dtype": dtype} for dtype in ("float32", "int16", None, [])),
        *({"input": tensor | {"shape": shape}} for shape in ([], [0], [7], [1, 8], [8.0], b"\x08", {-1: 8})),
        *({"op": "step", "input": tensor | {"shape": shape}} for shape in ([1, 8], [True, 8], [2, 4], [1, 1, 8])),
        *({"input": tensor | more} for more in ({"data": "0123456789abcdef"}, {"dtype": "uint16"}, {"more": 1})),
        *({name: True} for name in ("by_name", "other", "inputs")),
    ]
    for change in changes:
        replies = []
        for warmed in (False, True):
            stream = attach("audio")
            if warmed:
                stream.call("step", input=np.zeros(8, np.int16))
            else:
                stream.call("reset")
            stream.connection.send(msgpack.packb({"op": "chunk", "input": tensor} | change))
            replies.append(msgpack.unpackb(stream.connection.recv(60)))
            replies[-1] = {name: value for name, value in replies[-1].items() if not name.startswith("durable")}
            stream.connection.close()
        assert replies[0] == replies[1], change


def test_a_silent_caller_holds_back_no_others_checkpoint(attach):
    silent, talking = attach("small", ack=0), attach("small", ack=0)
    for stream in (silent, talking):
        stream.call("step", input=CODES[0, 0])

    def is_saved(stream, ack):
        stream.call("step", input=CODES[0, 0, :1], ack=ack)  # Refused, so it only brings the ack
        return stream.progress["durable"] >= 1

    wait_until(lambda: is_saved(talking, 1))
    assert not is_saved(silent, 0)
    wait_until(lambda: is_saved(silent, 1))


def test_the_checkpoint_age_counts_from_a_streams_first_unsaved_step(server, attach):
    stream = attach("small")

    def age_after_a_step():
        stream.call("step", input=CODES[0, 0])
        return server.metric("qlstm_checkpoint_age_seconds")

    wait_until(lambda: server.metric("qlstm_checkpoint_age_seconds") == 0)
    wait_until(lambda: age_after_a_step() > 0)
    wait_until(lambda: server.metric("qlstm_checkpoint_age_seconds") == 0)


def test_a_large_input_is_a_view_of_its_frame():
    values = np.arange(1 << 16, dtype=np.int16).reshape(4, -1)
    message = memoryview(wire.encode_body({"op": "chunk", "input": values, "ack": 3}, wire.MSGPACK))
    decoded = Simple.decoder.decode(message).input.array("input")
    assert np.shares_memory(decoded, message)
    same(decoded, values)


def test_a_frame_means_what_msgpack_says():
    rng, good = np.random.default_rng(0), {"op": "chunk", "ack": 1, "input": np.arange(6, dtype="i2"), "offset": 2}
    accepted = 0
    for _ in range(3000):
        message = bytearray(wire.encode_body(good, wire.MSGPACK))
        message[rng.integers(len(message))] = rng.integers(256)
        with suppress(QlstmError):
            frame = Simple.decoder.decode(bytes(message))
            found = {"ack": frame.ack, "input": frame.input.array("input"), "offset": frame.position}
            accepted += 1
            np.testing.assert_equal(found | {"op": "chunk"}, wire.decode_body(bytes(message), wire.MSGPACK))
    assert accepted > 100


def test_a_caller_that_is_far_ahead_stays_on_the_quick_way(tmp_path):
    write_bundle(MODELS["gain"], tmp_path / "gain.safetensors")
    prelude = """
import sys
from qlstm.api.stream.simple import Simple
take = Simple._run_slowly
Simple._run_slowly = lambda *arguments: print("The slow way", file=sys.stderr, flush=True) or take(*arguments)
"""
    values = np.random.default_rng(0).integers(-9, 9, (61, 60, 8)).astype(np.float32)  # 117 KB come back.
    with serve(tmp_path, prelude=prelude) as server, raw_socket(server) as peer:
        peer.upgrade().call("attach", model="gain")
        peer.call("step", input=values[0])
        peer.send(b"".join(masked_frame("step", input=each) for each in values[1:]))
        same([wire.unpack_tensor(peer.message()["output"]) for _ in values[1:]], 4 * values[1:])
        assert "The slow way" not in server.log


def test_an_ended_connection_is_freed_without_a_garbage_collection(tmp_path):
    write_bundle(SMALL, tmp_path / "small.safetensors")
    prelude = """
import gc, sys
from qlstm.api.transport.peers import Peer
gc.disable()
begin = Peer.__init__
Peer.__init__ = lambda *arguments: print("A peer is made", file=sys.stderr, flush=True) or begin(*arguments)
Peer.__del__ = lambda peer: print("A peer is freed", file=sys.stderr, flush=True)
"""
    with serve(tmp_path, prelude=prelude) as server:
        with stream_to(server) as simple, stream_to(server) as packed:
            simple.call("attach", model="small")
            packed.call("hello", model="small")
            handles = packed.open(2)
            for step in range(2):
                simple.call("step", input=CODES[0, step])
                packed.call("step", handles=handles, input=CODES[:2, step])
        path = server.open("small")
        for step in range(3):
            server.call("POST", f"{path}/step", input=CODES[0, step])
        server.http.close()
        wait_until(lambda: server.log.count("A peer is freed") == server.log.count("A peer is made") >= 3, 20)
