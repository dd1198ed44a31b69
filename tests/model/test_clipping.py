"""The count of clipped input is the number of values that the model's first 8-bit signal cannot hold."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import Context, Graph, Model, Quantize, Scale, Signal, Tensor
from qlstm.model.clipping import count_clipped, input_bounds
from qlstm.model.moving_layers import Transpose

CODES = Signal(4, "int8", 1 / 64, 64)  # holds -3 to 63/64


def beyond(model, x):
    """By running the model: the values that its Quantize moves by more than half a code."""
    values, _ = reference.advance(model, x)
    signal = model.layers[-2].output
    return np.abs(signal.dequantize(values[-2]) - model.wiring.reads[-2].read(values, "float32")) > signal.scale / 2


def scaled_model():
    graph = Graph()
    x = graph.input("input", 4)
    scaled = (np.float32([5, -2, 0, 100]) - x) / np.float32([2, -0.5, 1, 30]) * 1.5 + 0.25
    scale = Scale(input=Signal(4), output=Signal(4), tensors={"weights": Tensor(np.float32([1, 2, -3, 0.5]))})
    graph.output("output", graph.apply(Model([scale, Quantize(input=Signal(4), output=CODES)]), scaled))
    return graph.model()


def test_bounds_are_traced_back_through_scalers():
    model = scaled_model()
    x = np.random.default_rng(0).normal([5, -2, 0, 100], [3, 0.5, 1, 90], (3, 50, 4)).astype(np.float32)
    expected = beyond(model, x)
    assert expected.any(axis=(0, 1)).all()
    assert count_clipped(model, x).tolist() == expected.sum(axis=(1, 2)).tolist()

    rows, expected, offsets = x.reshape(3, -1), expected.reshape(3, -1), np.array([1, 2, 7])
    assert count_clipped(model, rows[:, 3:90], 3).tolist() == expected[:, 3:90].sum(axis=1).tolist()
    chunks = np.arange(3)[:, None], offsets[:, None] + np.arange(40)
    assert count_clipped(model, rows[chunks], offsets).tolist() == expected[chunks].sum(axis=1).tolist()


def test_a_value_counts_once_however_many_windows_hold_it():
    layers = [Context(input=Signal(2), output=Signal(4)), Quantize(input=Signal(4), output=CODES)]
    x = np.float32([[[0, 1.5], [-3, 0], [-3.1, 0.99]]])
    assert count_clipped(Model(layers), x).tolist() == [2]
    assert count_clipped(Model(layers, 8000), np.int16([[32767, -32768, 32000]])).tolist() == [1]


@pytest.mark.parametrize(("values", "count"), [(np.float32([[2, -2, -4, 0]]), 2), (np.int8([[127, -128, 2, 0]]), 0)])
def test_a_model_that_takes_codes_clips_only_real_values(values, count):
    assert count_clipped(Model([Transpose(input=CODES, output=CODES, rows=2)]), values).tolist() == [count]


def test_a_float_model_clips_nothing():
    model = Model([Context(input=Signal(2), output=Signal(4))])
    assert input_bounds(model) is None
    assert count_clipped(model, np.full((2, 2), 1e30, np.float32)).tolist() == [0, 0]
