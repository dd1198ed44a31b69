"""However values cross to the device, they give the same result: in 16 bits, or read while others are computed."""

import numpy as np
import pytest

from qlstm import model as m
from qlstm import reference, wire
from qlstm.engine import FRESH_ROW, Pipeline, layers
from qlstm.model import Model, Signal
from random_models import random_codes, random_float_lstm, random_integer_lstm, random_matrix

pytestmark = pytest.mark.exactness
same = np.testing.assert_array_equal


def launched(pipeline, inputs, *narrow):
    batch = pipeline.batch(*inputs.shape[:2], *narrow)
    batch.source[:], batch.target[:], batch.input[:] = FRESH_ROW, pipeline.pool.allocate(len(inputs)), inputs
    batch.launch()
    return batch


def output_of(batch):
    batch.wait()
    output = batch.output.copy()
    assert batch.finite.all()
    batch.release()
    return output


def loud_dense(rng):
    weights = m.Tensor(random_matrix(rng, (21, 12)).values * np.float32(1e5))
    return m.FloatDense(input=Signal(12), output=Signal(21), tensors={"weights": weights})


def loud_scale(rng):
    return m.Scale(input=Signal(12), output=Signal(12), tensors={"weights": m.Tensor(np.full(12, 1e5, np.float32))})


LAYERS = {
    "lstm in whole pieces": lambda rng: random_float_lstm(rng, 12, 20, precision="fp16"),
    "lstm of odd sizes": lambda rng: random_float_lstm(rng, 5, 7),
    "loud product": loud_dense,
    "loud operator": loud_scale,
}


@pytest.mark.parametrize("name", LAYERS)
def test_float16_in_and_out_is_float32_rounded(each_device, name, monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 0)
    rng = np.random.default_rng(1)
    pipeline = Pipeline(each_device, Model([LAYERS[name](rng)]), rows=200, precompile=False)
    if each_device.kernels == "cpu":
        with pytest.raises(ValueError, match="narrow"):
            pipeline.batch(1, 1, narrow_input=True)
        return
    for steps in (1, 3):
        x = rng.normal(size=(9, steps, pipeline.model.input.size)).astype(np.float16)
        whole = output_of(launched(pipeline, x))
        assert (np.abs(whole).max() > 65504) == name.startswith("loud")
        same(output_of(launched(pipeline, x, True)), whole, strict=True)
        for narrow_input in (False, True):
            same(output_of(launched(pipeline, x, narrow_input, True)), wire.to_float16(whole), strict=True)


@pytest.mark.parametrize("first", [m.Context, m.OverlapAdd, m.LayerNorm])
def test_pcm_in_and_out_is_real_samples_rounded(each_device, first):
    hop, wide, ones = Signal(37), Signal(74), {"weights": m.Tensor(np.ones(37, np.float32))}
    chain = {
        m.Context: lambda: [m.Context(input=hop, output=wide), m.OverlapAdd(input=wide, output=hop)],
        m.OverlapAdd: lambda: [m.OverlapAdd(input=wide, output=hop), m.Context(input=hop, output=wide)],
        m.LayerNorm: lambda: [m.LayerNorm(input=hop, output=hop, tensors=ones | {"bias": ones["weights"]})],
    }[first]()
    pipeline = Pipeline(each_device, Model(chain, sample_rate=8000), rows=20, precompile=False)
    pcm = random_codes(np.random.default_rng(7), (3, 4, pipeline.model.input.size), "int16")
    whole = output_of(launched(pipeline, pcm / 32768))
    np.testing.assert_allclose(whole, reference.run(pipeline.model, pcm), rtol=0, atol=1e-5)
    assert 0.1 < (np.abs(whole) > 1).mean() < 0.9
    same(output_of(launched(pipeline, pcm, True, True)), wire.to_pcm(whole), strict=True)


def test_a_wide_layer_sees_each_batch_s_own_input_and_rows(device):
    rng = np.random.default_rng(3)
    model = Model([random_integer_lstm(rng, 301, 600)])
    pipeline = Pipeline(device, model, rows=1024, precompile=False)
    for sessions in (1, 7, 300) if device.info.kind == "gpu" else (1,):
        x = random_codes(rng, (sessions, 12, 301))
        rows, source, outputs = pipeline.pool.allocate(2 * sessions).reshape(2, -1), np.full(sessions, FRESH_ROW), []
        for step in range(12):
            outputs.append(pipeline.run(source, source := rows[step % 2], x[:, step : step + 1])[0])
        same(np.concatenate(outputs, axis=1), reference.run(model, x))


@pytest.mark.parametrize("steps", [1, 4])
def test_a_large_batch_is_right_alone_and_behind_another(device, steps):
    rng = np.random.default_rng(2)
    model, sessions = Model([random_integer_lstm(rng, 96, 16)]), 120 * device.info.compute_units + 3
    pipeline = Pipeline(device, model, rows=3 * sessions, precompile=False)
    x = random_codes(rng, (sessions, steps, 96))
    expected = reference.run(model, x)
    assert pipeline._runner.plan(sessions, steps)[0].streams == (device.kernels == "tensor-core")
    first, second = launched(pipeline, x), launched(pipeline, x[::-1])
    same(output_of(first), expected)
    same(output_of(second), expected[::-1])
    same(output_of(launched(pipeline, x)), expected)
