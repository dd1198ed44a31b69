"""What a release stored opens in every later one. stored_files.py wrote these files."""

import shutil
from contextlib import ExitStack

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import read_bundle
from qlstm.model.bundle import FORMAT_VERSION, LAYER_CLASSES
from qlstm.sessions.store import open_store
from redis_server import RedisServer
from stored_files import BUFFERED, FOLDER, STEPS, bundles_of, serve_with_key, triton
from streaming import stream_to

FOLDERS = sorted((path.parent for path in FOLDER.glob("*/state.db")), key=lambda folder: int(folder.name))
same = np.testing.assert_array_equal


def test_the_stored_bundles_have_every_kind_of_layer_and_every_format():
    paths = list(FOLDER.rglob("*.safetensors"))
    assert {type(layer) for path in paths for layer in read_bundle(path).model.layers} == set(LAYER_CLASSES)
    assert {int(path.relative_to(FOLDER).parts[0]) for path in paths} == set(range(1, FORMAT_VERSION + 1))


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/graphs/*.safetensors")), ids=lambda path: path.stem)
def test_a_graph_computes_what_it_did_from_a_fresh_and_a_stored_state(path):
    model, stored = read_bundle(path).model, np.load(path.with_name("expected.npz"))
    x, y, state = (stored[f"{path.stem}_{name}"] for name in ("x", "y", "state"))
    np.testing.assert_allclose(reference.run(model, x), y, atol=1e-4)
    values, _ = reference.advance(model, x[:, STEPS:], model.split_state(state[None]))
    np.testing.assert_allclose(model.wiring.result.read(values, y.dtype), y[:, STEPS:], atol=1e-4)


@pytest.mark.parametrize("folder", sorted(set(map(bundles_of, FOLDERS))), ids=lambda folder: folder.name)
def test_each_layer_computes_what_it_did_from_a_fresh_and_a_stored_state(folder):
    model, stored = read_bundle(folder / "every_layer.safetensors").model, dict(np.load(folder / "expected.npz"))
    for index, (layer, state) in enumerate(zip(model.layers, model.split_state(stored["state"][None]), strict=True)):
        inputs, outputs = stored[f"signal_{index}"], stored[f"signal_{index + 1}"]
        # The last bits of a float depend on NumPy's build.
        tolerance = {"rtol": 0, "atol": 0 if layer.output.quantized else 1e-5, "strict": True}
        np.testing.assert_allclose(reference.run_layer(layer, inputs)[0], outputs, **tolerance)
        resumed = reference.run_layer(layer, inputs[:, STEPS:], state)[0]
        np.testing.assert_allclose(resumed, outputs[:, STEPS:], **tolerance)


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("kind", ["sqlite", "redis"])
def test_stored_sessions_and_a_snapshot_go_on_bit_for_bit(folder, kind, tmp_path):
    models = bundles_of(folder) / "models"
    stored, bundle = dict(np.load(models.parent / "expected.npz")), read_bundle(models / "small.safetensors")
    codes, outputs = stored["codes"], stored["outputs"]
    with ExitStack() as stack:
        if kind == "redis":
            redis = stack.enter_context(RedisServer(tmp_path))
            redis.load(folder / "redis.msgpack")
            state = redis.url
        else:
            state = shutil.copy(folder / "state.db", tmp_path)
        with open_store(state) as store:
            assert (store.counts().sessions, store.get_bundle(bundle.version)) == (3, bundle.data)
        server = stack.enter_context(serve_with_key(models, state))

        # The last request of each is repeated first, which only its stored answer can serve.
        for start, end in ((0, STEPS), (STEPS, len(codes))):
            reply = server.call("POST", "/v1/sessions/called/sequence", input=codes[start:end], step=start)
            same(reply["output"], outputs[start:end])
        for step in (STEPS - 1, STEPS):
            same(triton(server, 1, step, codes[step]), outputs[step])
        same(triton(server, 2, STEPS - 1, codes[STEPS - 1], sequence_end=True), outputs[STEPS - 1])

        server.http.put(
            "/v1/sessions/imported/state", content=(folder / "snapshot.bin").read_bytes()
        ).raise_for_status()
        for name in ("streamed", "imported"):
            with stream_to(server) as stream:
                offset = stream.call("attach", id=name)["offset"]
                reply = stream.call("chunk", input=codes[STEPS:].ravel()[BUFFERED:], offset=offset)
                same(reply["output"], outputs[STEPS:])
