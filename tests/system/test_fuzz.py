"""Damaged and generated input gets clean refusals, within a memory cap."""

import json
import random
import subprocess
import sys
from collections import Counter

import msgpack
import numpy as np
import pytest
from websockets.sync.client import connect

import fuzz_readers
from client_models import AUDIO, CODES, EXPECTED, MODEL
from fuzz_readers import cap_memory, damage_bytes, damage_tree, damaged_snapshot
from qlstm import wire
from qlstm.errors import InvalidModel
from qlstm.model import Context, Conv1d, Model, Signal, Tensor, write_bundle
from serving import serve

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the memory cap needs Linux")

# Most generated requests are made to name a model and a session that exist, and some to fit the model's input size.
SCHEMATHESIS_HOOKS = """
import zlib
import schemathesis

def fitted(values):
    return [fitted(each) for each in values] if values and type(values[0]) is list else (values * 6)[:6]

@schemathesis.hook
def before_call(context, case, kwargs):
    choice = zlib.crc32(ascii((case.path_parameters, case.body)).encode()) % 4
    for fields in (case.path_parameters, case.body):
        if isinstance(fields, dict) and choice and case.method != "DELETE":
            known = {"name": "small", "model": "small", "id": "known", "version": None if fields is case.body else "1"}
            fields.update({name: value for name, value in known.items() if name in fields})
            if choice > 1 and "input" in fields:
                try:
                    fields.update(input=fitted(fields["input"]) or [[0] * 6])
                except (TypeError, KeyError):
                    pass
"""


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(AUDIO, folder / "audio.safetensors")
    with serve(folder, "--max-sessions", 2048) as server:
        cap_memory(server.process.pid)
        yield server


@pytest.fixture
def server(capped):
    yield capped
    assert "Traceback" not in capped.log
    assert capped.metric("qlstm_errors_total", code="internal_error") == 0
    assert (capped.call("POST", "/v1/models/small/infer", input=CODES)["output"] == EXPECTED).all()


@pytest.mark.parametrize(("reader", "code"), [("bundle", "invalid_model"), ("snapshot", "invalid_snapshot")])
def test_a_reader_takes_damaged_bytes_or_refuses_them(reader, code):
    result = subprocess.run(
        [sys.executable, fuzz_readers.__file__, reader], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout).keys() == {"read", code}


def test_a_small_manifest_cannot_claim_a_huge_state():
    one, wide = Signal(1), Signal(1 << 20)
    weights = {"weights": Tensor(np.ones((1, 1, 1), np.float32))}
    pair = [Context(input=one, output=wide), Conv1d(input=wide, output=one, tensors=weights, stride=wide.size)]
    with pytest.raises(InvalidModel, match="bytes of state"):
        Model(pair * 128)


def test_a_refused_snapshot_changes_nothing(server):
    rng, path, statuses = random.Random(0), server.open("small"), Counter()
    server.call("POST", f"{path}/sequence", input=CODES[0])
    snapshot = server.http.get(f"{path}/state").content
    for _ in range(300):
        statuses[server.http.put(f"{path}/state", content=damaged_snapshot(rng, snapshot)).status_code] += 1
    assert statuses.keys() == {200, 409, 422}
    assert server.call("GET", path)["step"] == len(CODES[0]) + statuses[200]


def damaged_frame(rng, fields):
    frame = wire.encode_body(fields, wire.MSGPACK)
    if rng.random() < 0.3:
        return damage_bytes(rng, frame)
    tree = msgpack.unpackb(frame)
    tensors = [value for value in tree.values() if isinstance(value, dict)]
    if tensors and rng.random() < 0.3:
        tensor = rng.choice(tensors)
        tensor["data"] = bytes(rng.choice([0x7F, 0xFF]) if rng.random() < 0.3 else each for each in tensor["data"])
        return msgpack.packb(tree)
    return msgpack.packb(damage_tree(rng, tree))


def exchange(stream, frame):
    stream.send(frame if isinstance(frame, bytes) else wire.encode_body(frame, wire.MSGPACK))
    return wire.decode_body(stream.recv(60), wire.MSGPACK)


def simple_frames(stream, name):
    step = exchange(stream, {"op": "attach", "id": name, "model": "small"})["step"]
    return [
        {"op": "step", "input": CODES[0, :2], "step": step, "ack": 0},
        {"op": "step", "input": [0.5] * 6},
        {"op": "chunk", "input": CODES[0, 0, :4], "offset": 6 * step},
        {"op": "chunk", "input": CODES[0, 0]},
        {"op": "reset", "step": step},
        {"op": "sync", "ack": 1},
    ]


def packed_frames(stream, name):
    exchange(stream, {"op": "hello", "model": "small"})
    opening = {"op": "open", "ids": [f"{name}-{row}" for row in range(3)], "create": True}
    opening["tokens"] = np.zeros(3, np.int64)
    opened = exchange(stream, opening)
    handles, steps = wire.unpack_tensor(opened["handles"]), opened["steps"]
    return [
        opening | {"ttl": 600, "resume": False},
        {"op": "step", "handles": handles, "input": CODES[:, :2], "steps": steps, "ack": 0},
        {"op": "step", "handles": handles, "input": CODES[:, 0].astype("float32")},
        {"op": "chunk", "handles": handles, "input": CODES[:, 0, :4], "offsets": opened["offsets"]},
        {"op": "reset", "handles": handles, "steps": steps},
        {"op": "close", "handles": handles[:1]},
    ]


@pytest.mark.parametrize("frames_of", [simple_frames, packed_frames])
def test_every_damaged_frame_gets_a_reply(server, frames_of):
    rng, codes = random.Random(0), Counter()
    for round_ in range(30):
        with connect(server.url.replace("http", "ws") + "/v1/stream", proxy=None) as stream:
            frames = frames_of(stream, f"{frames_of.__name__}-{round_}")
            codes.update(exchange(stream, damaged_frame(rng, rng.choice(frames))).get("code") for _ in range(50))
    assert codes.keys() >= {None, "malformed_body", "invalid_field", "wrong_shape"}


def test_every_damaged_first_frame_gets_a_reply(server):
    rng, codes = random.Random(0), Counter()
    attach = {"op": "attach", "id": "first", "model": "audio", "version": None, "ttl": 600, "resume": False, "key": "k"}
    for _ in range(200):
        with connect(server.url.replace("http", "ws") + "/v1/stream", proxy=None) as stream:
            codes[
                exchange(stream, damaged_frame(rng, rng.choice([attach, {"op": "hello", "model": "small"}]))).get(
                    "code"
                )
            ] += 1
    assert codes.keys() >= {None, "malformed_body", "invalid_field"}


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(server, tmp_path):
    server.call("PUT", "/v1/sessions/known", model="small")
    (tmp_path / "hooks.py").write_text(SCHEMATHESIS_HOOKS)
    (tmp_path / "schemathesis.toml").write_text('hooks = "hooks.py"\n')
    command = [sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run"]
    command += [f"{server.url}/openapi.json", "--checks", "not_a_server_error", "--phases", "coverage,fuzzing"]
    command += ["--max-examples", "20", "--seed", "0", "--no-color", "--suppress-health-check", "all"]
    before, steps = server.metric("qlstm_request_seconds_count"), server.metric("qlstm_steps_total")
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert server.metric("qlstm_request_seconds_count") > before + 500
    assert server.metric("qlstm_steps_total") > steps
