"""A value counts as clipped if codes cannot hold it, and it is outside the range that its layer usually meets."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.model import Context, Model, Quantize, Signal, Tensor
from qlstm.model.clipping import count_clipped_input
from qlstm.model.moving_layers import Transpose

CODES = Signal(4, "int8", 1 / 64, 64)  # holds -3 to 63/64


@pytest.mark.parametrize(("usual", "counts"), [(None, [0, 4]), ([-1, 2], [0, 3]), ([-9, 9], [0, 0])])
def test_a_quantize_layer_counts_what_is_beyond_its_codes_and_its_usual_range(usual, counts):
    tensors = {"usual_range": Tensor(np.float32(usual))} if usual else {}
    model = Model([Quantize(input=Signal(4), output=CODES, tensors=tensors)])
    x = np.float32([[[0, 0.99, -3.007, -2], [1, 2.1, -3.01, -9]]])
    assert reference.count_clipped(model, reference.advance(model, x)[0]).tolist() == [counts]


def test_pcm_counts_as_the_real_values_that_it_stands_for():
    model = Model([Transpose(input=CODES, output=CODES, rows=2)], 8000)
    assert count_clipped_input(model, np.int16([[32767, -32768, 32000]])).tolist() == [1]


@pytest.mark.parametrize(("values", "count"), [(np.float32([[2, -2, -4, 0]]), 2), (np.int8([[127, -128, 2, 0]]), 0)])
def test_a_model_that_takes_codes_clips_only_real_values(values, count):
    assert count_clipped_input(Model([Transpose(input=CODES, output=CODES, rows=2)]), values).tolist() == [count]


def test_a_float_model_clips_nothing():
    model = Model([Context(input=Signal(2), output=Signal(4))])
    assert count_clipped_input(model, np.full((2, 2), 1e30, np.float32)).tolist() == [0, 0]
