"""Float, token and audio models through a real server."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference, wire
from qlstm.model import Context, Embedding, FloatDense, Model, Signal, Tensor, write_bundle
from qlstm.sessions.durability.snapshot import Snapshot
from random_models import random_float_lstm, random_matrix
from serving import error_of, serve

RNG = np.random.default_rng(0)
CODES = Signal(4, "int8", 1 / 128)
# The gain turns OVERFLOWING into infinities, which the LSTM's weights of both signs add up to NaN.
GAIN = FloatDense(input=Signal(8), output=Signal(8), tensors={"weights": Tensor(4 * np.eye(8, dtype=np.float32))})
HUGE, OVERFLOWING = 1e30, 3e38
MODELS = {
    "float": Model([GAIN, random_float_lstm(RNG, 8, 8)]),
    "tokens": Model(
        [Embedding(input=Signal(1, "int32"), output=Signal(3), tensors={"weights": random_matrix(RNG, (300, 3))})]
    ),
    "audio": Model([Context(input=CODES, output=replace(CODES, size=6))], sample_rate=8000),
}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, model in MODELS.items():
        write_bundle(model, folder / f"{name}.safetensors")
    with serve(folder, "--max-sessions", 256) as server:
        yield server


def state_of(server, session):
    return server.call("GET", session)["step"], server.http.get(f"{session}/state").content


def test_a_model_says_what_it_takes(server):
    described = {model["name"]: model for model in server.http.get("/v1/models").json()["models"]}
    found = {name: (model["sample_rate"], model["vocabulary"]) for name, model in described.items()}
    assert found == {"float": (None, None), "tokens": (None, 300), "audio": (8000, None)}


def test_token_ids_in_either_form(server):
    ids = [[0], [299], [7]]
    expected = MODELS["tokens"].layers[0].tensors["weights"].values[[0, 299, 7]]
    binary = [(wire.MSGPACK, np.array(ids, dtype)) for dtype in ("int16", "int32", "int64", "uint64", "float32")]
    for media_type, form in [(wire.JSON, ids), (wire.MSGPACK, ids), *binary]:
        for path in ("/v1/models/tokens/infer", f"{server.open('tokens')}/sequence"):
            output = server.call("POST", path, media_type, input=form)["output"]
            np.testing.assert_array_equal(output, expected, strict=True)


@pytest.mark.parametrize("bad", [[300], [-1], [1.5], np.int64([2**32]), np.float32([np.nan])], ids=str)
def test_token_ids_are_range_checked(server, bad):
    session = server.open("tokens")
    error = error_of(server.send("POST", f"{session}/step", input=bad), 422)
    assert (error["code"], "0 to 299" in error["error"]) == ("out_of_range", True)
    assert server.call("GET", session)["step"] == 0


def test_pcm_is_answered_as_real_samples_are(server):
    pcm = np.int16([[256, -512, 16384, -32768], [0, 1024, 0, 0]])
    expected = np.float32([[0, 0, *pcm[0]], [*pcm[0, 2:], *pcm[1]]]) / 32768
    for form in (pcm, pcm / 32768, (pcm / 32768).tolist()):
        for path in ("/v1/models/audio/infer", f"{server.open('audio')}/sequence"):
            np.testing.assert_array_equal(server.call("POST", path, input=form)["output"], expected, strict=True)
    codes = server.call("POST", "/v1/models/audio/infer", input=(pcm // 256).astype(np.int8))["output"]
    np.testing.assert_array_equal(codes, (expected * 128).astype(np.int8), strict=True)


def test_pcm_sent_the_wrong_way_is_refused(server):
    session = server.open("audio")
    server.call("POST", f"{session}/step", input=[8, -8, 0, 0])
    before = state_of(server, session)
    for bad, code in [([0, 0, -9, 0], "out_of_range"), (np.int32([1, 2, 3, 4]), "wrong_type")]:
        error = error_of(server.send("POST", f"{session}/step", input=bad), 422)
        assert (error["code"], "int16" in error["error"]) == (code, True)
    assert state_of(server, session) == before
    error_of(server.send("POST", "/v1/models/float/infer", input=np.zeros((1, 8), np.int16)), 422)


def test_a_nan_commits_nothing(server):
    session, inputs = server.open("float"), np.random.default_rng(1).normal(0, 0.3, (6, 8)).astype(np.float32)
    server.call("POST", f"{session}/sequence", input=inputs[:3])
    before = state_of(server, session)
    poisoned = np.vstack([inputs[3:], np.full(8, OVERFLOWING, np.float32), inputs])
    for path, values in [
        (f"{session}/step", poisoned[3]),
        (f"{session}/sequence", poisoned),
        ("/v1/models/float/infer", poisoned),
    ]:
        assert error_of(server.send("POST", path, input=values), 422)["code"] == "not_finite"
        assert state_of(server, session) == before
    output = server.call("POST", f"{session}/sequence", input=inputs[3:], step=3)["output"]
    np.testing.assert_allclose(output, reference.run(MODELS["float"], inputs[None])[0, 3:], atol=1e-5)


@pytest.mark.parametrize(("value", "status"), [(HUGE, 200), (OVERFLOWING, 422)])
def test_a_wild_session_never_changes_its_neighbour_in_a_batch(server, value, status):
    def shared_places():
        return server.metric("qlstm_batch_sessions_sum") - server.metric("qlstm_batch_sessions_count")

    calm = np.random.default_rng(2).normal(0, 0.3, (30_000, 8)).astype(np.float32)
    wild = np.full_like(calm, value)
    alone = server.call("POST", f"{server.open('float')}/sequence", input=calm)["output"]
    before = shared_places()
    # Only these two run, so a batch of more than one session held both.
    for _ in range(20):
        with ThreadPoolExecutor(2) as pool:
            paths = [f"{server.open('float')}/sequence" for _ in range(2)]
            disturbing = pool.submit(server.send, "POST", paths[0], input=wild)
            beside = pool.submit(server.call, "POST", paths[1], input=calm)
        assert disturbing.result().status_code == status
        np.testing.assert_allclose(beside.result()["output"], alone, atol=1e-6, equal_nan=False)
        if shared_places() > before:
            return
    pytest.fail("the two sessions never shared a batch")


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_snapshot_that_is_not_finite_is_refused(server, value):
    session = server.open("float")
    server.call("POST", f"{session}/step", input=[0.5] * 8)
    before = state_of(server, session)
    snapshot = Snapshot.parse(before[1])
    poisoned = replace(snapshot, state=snapshot.state[:-4] + np.float32(value).tobytes()).to_bytes()
    for path in (session, "/v1/sessions/unopened"):
        error = error_of(server.http.put(f"{path}/state", content=poisoned), 422)
        assert (error["code"], "NaN or infinity" in error["error"]) == ("invalid_snapshot", True)
    assert state_of(server, session) == before
    error_of(server.http.get("/v1/sessions/unopened"), 404)
