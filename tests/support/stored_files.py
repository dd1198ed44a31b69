"""Writes one file of each format that users store: `python tests/support/stored_files.py NUMBER`.

They go to fixtures/stored/NUMBER, and test_stored_files.py opens every such folder. When a released format changes,
add a folder with the next number, and leave the earlier ones as they are. With `--same-bundles` it gets no chains of
its own, and its stores hold those of the latest folder that has some. With `--same-stores` it gets no stores.
"""

import argparse
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import msgpack
import numpy as np

import serving
from client_models import CODES, EXPECTED, MODEL
from qlstm import model as layers
from qlstm import reference
from qlstm.model import Model, Signal, write_bundle
from random_graphs import random_graph
from random_models import (
    random_float_lstm,
    random_integer_dense,
    random_integer_lstm,
    random_matrix,
    random_signal,
    random_vector,
)
from redis_server import RedisServer
from streaming import stream_to

FOLDER = Path(__file__).parents[1] / "fixtures/stored"
KEY = "a-key-that-opens-only-these-files"
STEPS = 3  # That each session has taken
BUFFERED = 4  # The values of its next step that the streamed session holds

# A server whose clock is two centuries ahead writes sessions that no test will find expired.
AHEAD = """
import sys, time
now = time.time
time.time = lambda: now() + 200 * 365 * 86400
from qlstm.cli import main
sys.exit(main())
"""


def bundles_of(folder):
    """The folder with the bundles that this one's stores hold, and with their expected outputs."""
    return folder if (folder / "models").exists() else bundles_of(FOLDER / str(int(folder.name) - 1))


@contextmanager
def serve_with_key(models, state):
    with serving.serve(models, "--state", state, "--max-sessions", 48, env={"QLSTM_API_KEY": f"ann:{KEY}"}) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server
        assert "Traceback" not in server.log


def triton(server, sequence, step, codes, **flags):
    tensor = {"name": "input", "datatype": "INT8", "shape": [len(codes)], "data": codes.tolist()}
    body = {"inputs": [tensor], "parameters": {"sequence_id": sequence, "step": step, **flags}}
    return server.http.post("/v2/models/small/infer", json=body).raise_for_status().json()["outputs"][0]["data"]


def every_layer():
    rng, chain = np.random.default_rng(0), []

    def add(kind, output, **fields):
        output = Signal(output) if isinstance(output, int) else output
        chain.append(kind(input=chain[-1].output if chain else Signal(2, "int32"), output=output, **fields))

    def weighted(shape, precision):
        return {"weights": random_matrix(rng, shape, precision), "bias": random_vector(rng, shape[0])}

    options = {"peephole": True, "layer_norm": True}
    add(layers.Embedding, 6, tensors={"weights": random_matrix(rng, (11, 3))})
    add(layers.Scale, 6, tensors={"weights": random_vector(rng, 6, 1)})
    add(layers.Context, 10)
    add(layers.Pad, 16, before=1, after=2, mode="reflect", channels=2)
    add(layers.Conv1d, 16, tensors=weighted((4, 2, 2), "fp16"), stride=2, dilation=2, pad_before=1, activation="tanh")
    add(layers.Magnitude, 8, channels=2, epsilon=1e-6)
    add(layers.Transpose, 8, rows=4)
    add(layers.LayerNorm, 8, tensors={"weights": random_vector(rng, 8, 1), "bias": random_vector(rng, 8)})
    add(layers.FloatDense, 6, tensors=weighted((6, 8), "int8-weights"), activation="relu6")
    add(layers.FloatActivation, 6, function="tanh")
    chain.append(random_float_lstm(rng, 6, 7, 5, **options))
    add(layers.FloatSoftmax, 5, beta=2.0)
    add(layers.Quantize, random_signal(rng, 5))
    chain.append(random_integer_lstm(rng, 5, 7, 6, input=chain[-1].output, **options))
    chain.append(random_integer_lstm(rng, 6, 5, input=chain[-1].output, cifg=True))
    chain.append(random_integer_dense(rng, chain[-1].output, 4, dtype="uint8"))
    add(layers.IntegerActivation, random_signal(rng, 4), function="tanh")
    add(layers.IntegerSoftmax, Signal(4, "int8", 1 / 256, -128), beta=3.0)
    add(layers.Dequantize, 4)
    return Model(chain)


def trace(model):
    """What enters each layer and leaves the last, and the state after the first STEPS."""
    signals, state = [np.random.default_rng(1).integers(0, model.vocabulary, (1, 8, 2), np.int32)], []
    for layer in model.layers:
        vectors = reference.run_layer(layer, signals[-1][:, :STEPS])[1]
        state += [vectors[name].tobytes() for name in layer.fresh_state()]
        signals.append(reference.run_layer(layer, signals[-1])[0])
    return {f"signal_{index}": signal for index, signal in enumerate(signals)} | {
        "state": np.frombuffer(b"".join(state), np.uint8)
    }


def leave_sessions(models, state):
    """Leaves a session of each kind in the store, and returns a snapshot of the streamed one."""
    with (
        patch.object(serving, "COMMAND", [sys.executable, "-c", AHEAD, "serve"]),
        serve_with_key(models, state) as server,
    ):
        server.call("PUT", "/v1/sessions/called", model="small")
        server.call("POST", "/v1/sessions/called/sequence", input=CODES[0, :STEPS], step=0)
        for step in range(STEPS):
            triton(server, 1, step, CODES[0, step], sequence_start=step == 0)
            triton(server, 2, step, CODES[0, step], sequence_start=step == 0, sequence_end=step == STEPS - 1)
        with stream_to(server) as stream:
            stream.call("attach", id="streamed", model="small")
            stream.call("chunk", input=CODES[0].ravel()[: STEPS * MODEL.input.size + BUFFERED], offset=0)
            stream.call("sync")
        return server.http.get("/v1/sessions/streamed/state").raise_for_status().content


def redis_commands(admin):
    """The commands that rebuild a database, which any server takes, unlike another's dump file."""
    for key in sorted(admin.keys()):
        match admin.type(key):
            case b"string":
                yield ["SET", key, admin.get(key)]
            case b"hash":
                yield from (["HSET", key, *field] for field in admin.hgetall(key).items())
            case b"set":
                yield ["SADD", key, *sorted(admin.smembers(key))]
            case b"zset":
                yield from (["ZADD", key, score, name] for name, score in admin.zrange(key, 0, -1, withscores=True))
            case other:
                raise NotImplementedError(other)


def write_bundles(folder):
    model = write_bundle(every_layer(), folder / "every_layer.safetensors").model
    np.savez(folder / "expected.npz", codes=CODES[0], outputs=EXPECTED[0], **trace(model))
    write_bundle(MODEL, folder / "models/small.safetensors")


def recogniser():
    rng, graph = np.random.default_rng(0), layers.Graph()
    value = graph.input("input", 8)
    for layer in (random_float_lstm(rng, 8, 6), random_integer_lstm(rng, 6, 4)):
        value = graph.apply(layer, value, idle_steps=STEPS + 1)
    graph.output("tokens", graph.argmax(value))
    return graph.model(16000, 8 * (STEPS + 1), ["<blk>", "▁A", "B", "<0x21>"])


def write_graphs(folder):
    """Each with its input, its output, and its state after the first STEPS."""
    arrays = {}
    models = {"graph": random_graph(0, True), "window": MODEL.with_window(STEPS + 2), "recogniser": recogniser()}
    for name, model in models.items():
        if any(path.read_bytes() == layers.bundle_bytes(model) for path in FOLDER.glob(f"*/graphs/{name}.safetensors")):
            continue
        write_bundle(model, folder / "graphs" / f"{name}.safetensors")
        x = model.encode(np.random.default_rng(1).normal(size=(1, 8, model.input.size)))
        states = reference.advance(model, x[:, :STEPS])[1]
        state = b"".join(
            each[key].tobytes() for each, fresh in zip(states, model.fresh_vectors(), strict=True) for key in fresh
        )
        arrays |= {f"{name}_x": x, f"{name}_y": reference.run(model, x), f"{name}_state": np.frombuffer(state, "u1")}
    np.savez(folder / "graphs/expected.npz", **arrays)


def write_stores(folder):
    models = bundles_of(folder) / "models"
    with tempfile.TemporaryDirectory() as scratch, RedisServer(scratch) as redis:
        (folder / "snapshot.bin").write_bytes(leave_sessions(models, folder / "state.db"))
        leave_sessions(models, redis.url)
        (folder / "redis.msgpack").write_bytes(msgpack.packb(list(redis_commands(redis.admin))))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("number", type=int)
    parser.add_argument("--same-bundles", action="store_true")
    parser.add_argument("--same-stores", action="store_true")
    options = parser.parse_args()
    (target := FOLDER / str(options.number)).mkdir()
    if not options.same_bundles:
        write_bundles(target)
    write_graphs(target)
    if not options.same_stores:
        write_stores(target)
