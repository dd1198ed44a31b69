"""The `scale` layer on the device."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import Pipeline
from qlstm.model import Model, Quantize, Scale, Signal
from random_models import random_integer_lstm, random_vector

pytestmark = pytest.mark.exactness


def test_an_int8_model_behind_a_scale_layer_is_still_exact(each_device):
    rng = np.random.default_rng(0)
    scale = Scale(input=Signal(257), output=Signal(257), tensors={"weights": random_vector(rng, 257, mean=0.5)})
    lstm = random_integer_lstm(rng, 257, 16)
    x = rng.normal(size=(3, 5, 257)).astype(np.float32)
    for model in (Model([scale]), Model([scale, Quantize(input=scale.output, output=lstm.input), lstm])):
        output = Pipeline(each_device, model, rows=8, precompile=False).infer(x)
        np.testing.assert_array_equal(output, reference.run(model, x))
