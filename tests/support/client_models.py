"""The models and the server that the tests of clients share."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import Context, Map, Model, Quantize, Signal, write_bundle
from random_models import random_codes, random_integer_dense, random_integer_lstm
from serving import serve

RNG = np.random.default_rng(0)
LSTM = random_integer_lstm(RNG, 6, 20)
MODEL = Model([LSTM, random_integer_dense(RNG, LSTM.output, 5)])
CODES = random_codes(RNG, (3, 20, 6))
EXPECTED = reference.run(MODEL, CODES)
SAMPLES = Signal(4, "int8", 1 / 128)
AUDIO = Model([Context(input=SAMPLES, output=replace(SAMPLES, size=6))], sample_rate=200)
# It quantizes the magnitude of its input, so only the device can tell what is clipped.
DEEP = Model([Map(input=Signal(4), output=Signal(4), function="Abs"), Quantize(input=Signal(4), output=SAMPLES)])
MAX_SESSIONS = 48


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    write_bundle(MODEL, folder / "small.safetensors")
    write_bundle(AUDIO, folder / "audio.safetensors")
    with serve(folder, "--max-sessions", MAX_SESSIONS, "--max-answer-bytes", 200, "--max-body-bytes", 10**6) as server:
        yield server
        assert "Traceback" not in server.log


@pytest.fixture
def server(started):
    """Each test must leave no session behind."""
    before = started.metric("qlstm_sessions")
    yield started
    assert started.metric("qlstm_sessions") == before
