"""GRUs, plain RNNs and hard-sigmoid gates in the LSTM's tiled kernel, against the reference."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import Pipeline, layers
from qlstm.engine.operation import StatePlace
from qlstm.engine.tiled_rnn import tiled_rnn
from qlstm.model import Model, Signal, Tensor
from random_graphs import random_rnn
from random_models import random_float_lstm

pytestmark = pytest.mark.exactness


@pytest.fixture(autouse=True)
def small_layers_in_tiles(monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 0)


def rnn(cell, inputs, cells, precision="fp32", **params):
    return random_rnn(np.random.default_rng(1), cell, inputs, cells, precision=precision, **params)


def check(device, layer, counts):
    """A step and then a sequence, so that each kernel starts from what the other stored."""
    model, rng = Model([layer]), np.random.default_rng(2)
    rounds_operands = device.kernels == "tensor-core" and layer.matrix_dtype != "float32"
    pipeline = Pipeline(device, model, rows=2 * max(counts), precompile=False)
    for sessions in counts:
        x = 2 * rng.normal(size=(sessions, 5, model.input.size)).astype(np.float32)
        states = np.tile(model.fresh_state(), (sessions, 1))
        output = np.concatenate([pipeline.infer(piece, states) for piece in np.split(x, [1, 4], axis=1)], axis=1)
        np.testing.assert_allclose(output, reference.run(model, x), rtol=0, atol=5e-3 if rounds_operands else 1e-5)


@pytest.mark.parametrize(
    "layer",
    [
        rnn("gru", 37, 150),
        rnn("gru", 64, 44, "fp16", gate_slope=0.2, activation="sigmoid"),
        rnn("gru", 9, 40, "int8-weights"),
        rnn("plain", 12, 21, activation="relu"),
        random_float_lstm(np.random.default_rng(1), 12, 21, gate_slope=1 / 6),
    ],
    ids=["gru", "hard gru in fp16", "gru in int8", "plain", "hard lstm"],
)
def test_cells_in_steps_and_sequences(each_device, layer):
    many = 16 * each_device.info.compute_units + 5
    # Each count costs two builds, which are slow on a processor.
    check(each_device, layer, (many,) if each_device.info.kind == "cpu" and layer.cells < 100 else (1, many))


def test_a_gru_keeps_its_state_in_float32(each_device):
    layer = rnn("gru", 9, 40, "int8-weights")
    bias = layer.values("bias").copy()
    bias[:40] = 100  # The update gate then keeps h as it is.
    model = Model([replace(layer, tensors={**layer.tensors, "bias": Tensor(bias)})])
    sessions = 16 * each_device.info.compute_units + 5
    pipeline = Pipeline(each_device, model, rows=2 * sessions, precompile=False)
    states = np.tile(model.fresh_state(), (sessions, 1))
    for steps in (1, 3):
        pipeline.infer(np.ones((sessions, steps, 9), np.float32), states)
        assert (states == model.fresh_state()).all()


def test_other_recurrences_are_left_to_the_general_kernel(device):
    gru, place = rnn("gru", 3, 4), StatePlace(256, {"state": 0})
    bare = {name: tensor for name, tensor in gru.tensors.items() if name.endswith("weights")}
    assert tiled_rnn(device, replace(gru, tensors=bare), place) is not None
    for other in (
        {"cell": "gru_reset_before"},
        {"masked": True, "input": Signal(4)},
        {"carried": False, "input": Signal(7)},
        {"length": 2, "input": Signal(6), "output": Signal(8)},
        {"input": Signal(6), "output": Signal(8)},
    ):
        assert tiled_rnn(device, replace(gru, tensors=bare, **other), place) is None
