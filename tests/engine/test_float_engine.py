"""The float kernels and the layers around the LSTM, against the reference."""

import numpy as np
import pytest

import qlstm
from qlstm import model as m
from qlstm import reference
from qlstm.engine import FRESH_ROW, Pipeline, layers
from qlstm.model import Model, Signal
from random_models import random_codes, random_float_lstm, random_matrix, random_vector

pytestmark = pytest.mark.exactness

EVERYTHING = {"cifg": True, "peephole": True, "layer_norm": True, "cell_clip": 0.9, "projection_clip": 0.8}


def tolerance(device, precision):
    """Tensor cores round the operands of narrow weights to float16."""
    return 5e-3 if device.kernels == "tensor-core" and precision != "fp32" else 1e-5


def in_pieces(device, model, x, cuts):
    pipeline = Pipeline(device, model, rows=2 * len(x), precompile=False)
    states = np.tile(model.fresh_state(), (len(x), 1))
    return np.concatenate([pipeline.infer(piece, states) for piece in np.split(x, cuts, axis=1)], axis=1)


@pytest.mark.parametrize(
    ("precision", "options"),
    [
        ("fp32", {"inputs": 37, "cells": 150}),
        ("fp32", {"inputs": 32, "cells": 70, "outputs": 21, "activation": "relu6", **EVERYTHING}),
        ("fp16", {"inputs": 64, "cells": 44, "layer_norm": True, "activation": "sigmoid"}),
        ("fp32", {"inputs": 170, "cells": 7, "outputs": 150}),  # Warps share the depth of its few gates.
        ("int8-weights", {"inputs": 9, "cells": 40, "outputs": 36, "peephole": True}),
    ],
)
def test_lstm_in_steps_and_sequences(each_device, precision, options):
    rng = np.random.default_rng(1)
    model = Model([random_float_lstm(rng, precision=precision, **options)])
    for sessions in (1, 16 * each_device.info.compute_units + 5):
        x = rng.normal(size=(sessions, 4, model.input.size)).astype(np.float32)
        output = in_pieces(each_device, model, x, [1])
        np.testing.assert_allclose(output, reference.run(model, x), rtol=0, atol=tolerance(each_device, precision))


def convolution(rng, length, shape, positions, precision, **params):
    tensors = {"weights": random_matrix(rng, shape, precision), "bias": random_vector(rng, shape[0])}
    return m.Conv1d(input=Signal(length * shape[2]), output=Signal(positions * shape[0]), tensors=tensors, **params)


def front_end(rng, precision):
    norm = {"weights": random_vector(rng, 300, mean=0.5), "bias": random_vector(rng, 300)}
    dense = {"weights": random_matrix(rng, (300, 15), precision)}
    return [
        m.Context(input=Signal(8), output=Signal(28)),
        m.Pad(input=Signal(28), output=Signal(32), after=4, mode="reflect"),
        convolution(rng, 32, (8, 8, 1), 7, precision, stride=4),
        m.Magnitude(input=Signal(56), output=Signal(28), channels=4, epsilon=1e-3),
        convolution(rng, 7, (7, 3, 4), 4, precision, stride=2, pad_before=1, pad_after=1, activation="relu"),
        convolution(rng, 4, (3, 2, 7), 5, precision, dilation=2, pad_before=3, activation="tanh"),
        m.Transpose(input=Signal(15), output=Signal(15), rows=5),
        m.FloatDense(input=Signal(15), output=Signal(300), tensors=dense),
        m.LayerNorm(input=Signal(300), output=Signal(300), tensors=norm),
    ]


@pytest.mark.parametrize(("precision", "tiled"), [("fp32", True), ("int8-weights", True), ("fp16", False)])
def test_the_layers_around_it(each_device, precision, tiled, monkeypatch):
    if tiled:
        monkeypatch.setattr(layers, "TILED_WEIGHTS", 0)
    rng = np.random.default_rng(2)
    model = Model(front_end(rng, precision))
    x = rng.normal(size=(5, 7, 8)).astype(np.float32)
    output = in_pieces(each_device, model, x, [1, 3])
    np.testing.assert_allclose(output, reference.run(model, x), rtol=0, atol=3 * tolerance(each_device, precision))


@pytest.mark.parametrize(("precision", "log"), [("fp16", False), ("int8-weights", True)])
def test_embedding_and_softmax(each_device, precision, log):
    rng = np.random.default_rng(3)
    table = {"weights": random_matrix(rng, (11, 150), precision)}
    model = Model(
        [
            m.Embedding(input=Signal(2, "int32"), output=Signal(300), tensors=table),
            m.FloatActivation(input=Signal(300), output=Signal(300), function="sigmoid"),
            m.FloatSoftmax(input=Signal(300), output=Signal(300), beta=30.0, log=log),
        ]
    )
    tokens = rng.integers(0, 11, (3, 4, 2)).astype(np.int32)
    pipeline = Pipeline(each_device, model, rows=8, precompile=False)
    np.testing.assert_allclose(pipeline.infer(tokens), reference.run(model, tokens), rtol=1e-5)
    tokens[1, 2, 0], tokens[2, 0, 1] = 11, -(2**31)
    _, finite = pipeline.run(np.full(3, FRESH_ROW), pipeline.pool.allocate(3), tokens)
    assert finite.tolist() == [True, False, False]


def test_conversions_round_as_the_host_does(each_device):
    codes = Signal(1024, "int8", 0.0371, -9)
    window, padded = (Signal(size, "int8", codes.scale, -9) for size in (1030, 1033))
    model = Model(
        [
            m.Quantize(input=Signal(1024), output=codes),
            m.Context(input=codes, output=window),
            m.Pad(input=window, output=padded, before=3),
            m.Dequantize(input=padded, output=Signal(1033)),
        ]
    )
    ties = (random_codes(np.random.default_rng(4), (2, 3, 1024)) + np.float32(0.5)) * codes.step
    ties[0, 0, :2] = 3e38, -3e38
    np.testing.assert_array_equal(in_pieces(each_device, model, ties, [1]), reference.run(model, ties))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("steps", [1, 3])
def test_one_session_overflowing_changes_no_other(each_device, precision, steps):
    rng = np.random.default_rng(5)
    model = Model([random_float_lstm(rng, 6, 10, precision=precision, activation="relu")])
    pipeline = Pipeline(each_device, model, rows=16, precompile=False)
    x = rng.normal(size=(5, steps, 6)).astype(np.float32)
    source, target = np.full(5, FRESH_ROW), pipeline.pool.allocate(5)
    calm, _ = pipeline.run(source, target, x)
    wild = x.copy()
    wild[2] = np.finfo(np.float32).max
    output, finite = pipeline.run(source, target, wild)
    assert finite.tolist() == [True, True, False, True, True]
    np.testing.assert_array_equal(output[finite], calm[finite])
    # Neither the flag nor the row's NaN outlives the batch.
    output, finite = pipeline.run(source, target, x)
    assert finite.all()
    np.testing.assert_array_equal(output, calm)


@pytest.mark.parametrize("options", [{}, {"cifg": True, "peephole": True, "layer_norm": True}])
def test_gate_values_explain_the_step(device, options):
    rng = np.random.default_rng(6)
    call = qlstm.LstmLayer(random_float_lstm(rng, 5, 19, **options), device)
    x, cell, state = (rng.normal(size=(3, size)).astype(np.float32) for size in (5, 19, 19))
    gates = call.gates(x, cell, state)
    new_cell, _, output = call(x, cell, state)
    np.testing.assert_allclose(gates["forget"] * cell + gates["input"] * gates["cell"], new_cell, atol=1e-6)
    np.testing.assert_allclose(gates["output"] * np.tanh(new_cell), output, atol=1e-6)


@pytest.mark.parametrize(("points", "rows"), [(64, 3), (512, 1)])
def test_fast_fourier_transforms(each_device, points, rows):
    rng, signal, spectrum = np.random.default_rng(7), Signal(rows * points), Signal(rows * (points + 2))
    forward = m.Fourier(input=signal, output=spectrum, points=points)
    inverse = m.Fourier(input=spectrum, output=signal, points=points, inverse=True)
    for layer in (forward, inverse):
        x = rng.normal(size=(3, 2, layer.input.size)).astype(np.float32)
        expected = reference.run(Model([layer]), x)
        output = Pipeline(each_device, Model([layer]), rows=6, precompile=False).infer(x)
        np.testing.assert_allclose(output, expected, rtol=0, atol=3e-7 * np.abs(expected).max())


@pytest.mark.parametrize("function", ["sigmoid", "tanh"])
def test_curves_are_right_to_the_last_places(each_device, function):
    sizes = np.concatenate([np.geomspace(1e-30, 3e38, 1023), np.linspace(0, 20, 3073)])
    x = np.float32([sizes, -sizes]).reshape(-1, 1, 64)
    same = {"weights": m.Tensor(np.eye(64, dtype=np.float32))}
    model = Model([m.FloatDense(input=Signal(64), output=Signal(64), tensors=same, activation=function)])
    output = Pipeline(each_device, model, rows=2 * len(x), precompile=False).infer(x)
    exact = np.tanh(x.astype(float)) if function == "tanh" else np.exp(-np.logaddexp(0, -x.astype(float)))
    np.testing.assert_allclose(output, exact, rtol=0, atol=4e-7)
    np.testing.assert_allclose(output, exact, rtol=5e-5, atol=1e-37)
