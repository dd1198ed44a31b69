"""A large model costs the workers nothing, and its first session does not wait for the store."""

import pickle

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import Embedding, Model, Signal, Tensor, write_bundle
from qlstm.sessions.messages import ModelView
from qlstm.sessions.store import open_store
from qlstm.sessions.store.interface import LARGE_BUNDLE_BYTES
from random_models import random_codes, random_integer_dense, random_integer_lstm
from redis_server import RedisServer
from serving import serve


def test_a_worker_gets_the_description_and_no_matrix():
    rng = np.random.default_rng(0)
    lstm = random_integer_lstm(rng, 512, 512)
    model = Model([lstm, random_integer_dense(rng, lstm.output, 512)])
    reference.run(model, random_codes(rng, (1, 1, 512)))  # The layers now cache what they derive from their weights.
    sent = pickle.dumps(ModelView(1, "large", "version", model, 1))
    assert len(sent) < 512 * 512 / 2
    received = pickle.loads(sent).model
    assert received.describe() == model.describe()
    np.testing.assert_array_equal(received.fresh_state(), model.fresh_state())


@pytest.fixture(params=["sqlite", "redis"])
def state(request, tmp_path):
    if request.param == "sqlite":
        yield str(tmp_path / "state.db")
    else:
        with RedisServer(tmp_path / "redis") as redis:
            yield redis.url


@pytest.mark.slow
def test_a_large_bundle_is_in_the_store_before_its_first_session(state, tmp_path):
    table = Tensor(np.ones((LARGE_BUNDLE_BYTES // 16, 4), np.float32))
    model = Model([Embedding(input=Signal(1, "int32"), output=Signal(4), tensors={"weights": table})])
    bundle = write_bundle(model, tmp_path / "large.safetensors")
    with serve(tmp_path, "--state", state, "--workers", 2) as server:
        assert server.http.get("/v1/models/large").json()["layers"][0]["parameters"] == table.values.size
    with open_store(state) as store:
        assert store.get_bundle(bundle.version) == bundle.data
