"""Run by test_oclgrind.py inside the simulator: each portable kernel once, on sizes off the tile grid."""

from dataclasses import replace

import numpy as np

from qlstm import reference
from qlstm.engine import Pipeline, open_device
from qlstm.model import Context, Dequantize, IntegerActivation, IntegerSoftmax, Model, Quantize, Signal
from random_graphs import random_graph, random_loops
from random_models import random_codes, random_integer_dense, random_integer_lstm

device = open_device("oclgrind", "portable")
rng = np.random.default_rng(0)
plain = random_integer_lstm(rng, 5, 41)
full = random_integer_lstm(rng, 41, 19, 7, input=plain.output, cifg=True, peephole=True, layer_norm=True)
dense = random_integer_dense(rng, full.output, 33)
relu = IntegerActivation(input=dense.output, output=dense.output, function="relu")
model = Model([plain, full, dense, relu, IntegerSoftmax(input=dense.output, output=dense.output)])
for sessions, steps in [(1, 1), (1, 3), (5, 1), (5, 2)]:
    # Buffers no larger than the batch, so that an overrun is out of bounds.
    pipeline = Pipeline(device, model, rows=2 * sessions, max_work=sessions * steps, precompile=False)
    x = random_codes(rng, (sessions, steps, 5))
    np.testing.assert_array_equal(pipeline.infer(x), reference.run(model, x))
deep, x = Model([random_integer_lstm(rng, 530, 7)]), random_codes(rng, (5, 1, 530))  # Warps share its gates' depth.
np.testing.assert_array_equal(
    Pipeline(device, deep, rows=10, max_work=5, precompile=False).infer(x), reference.run(deep, x)
)
windowed, x = Model([plain], window=3), random_codes(rng, (1, 4, 5))
pipeline = Pipeline(device, windowed, rows=2, max_work=2, precompile=False)
np.testing.assert_array_equal(pipeline.infer(x), reference.run(windowed, x))
for seed, feeds_back, window in [(0, False, None), (1, True, None), (2, False, None), (1, True, 2)]:
    model = random_graph(seed, feeds_back).with_window(window)
    x = rng.normal(size=(2, 4, model.input.size)).astype(np.float32)
    pipeline = Pipeline(device, model, rows=4, max_work=4, precompile=False)
    np.testing.assert_allclose(pipeline.infer(x), reference.run(model, x), rtol=2e-5, atol=2e-5)
model, x = random_loops(0), rng.normal(size=(2, 6, 43)).astype(np.float32)
pipeline = Pipeline(device, model, rows=4, max_work=6, precompile=False)
np.testing.assert_allclose(pipeline.infer(x), reference.run(model, x), rtol=2e-5, atol=2e-5)
device.family = replace(device.family, chains=True)
dense = random_integer_dense(rng, plain.output, 33)
scaled = Dequantize(input=dense.output, output=Signal(33))
chained = Model([Context(input=replace(plain.input, size=1), output=plain.input), plain, dense, scaled])
for sessions, steps in [(1, 1), (3, 2)]:
    pipeline = Pipeline(device, chained, rows=2 * sessions, max_work=sessions * steps, precompile=False)
    assert len(pipeline._runner.plan(sessions, steps)) == 1
    x = random_codes(rng, (sessions, steps, 1))
    np.testing.assert_array_equal(pipeline.infer(x), reference.run(chained, x))
clipping = Model([Quantize(input=Signal(5), output=plain.input), plain])
for model in (clipping, clipping.with_window(2)):  # The first is a chain.
    pipeline, x = Pipeline(device, model, rows=6, max_work=6, precompile=False), rng.normal(0, 9, (3, 2, 5))
    pipeline.infer(x := model.encode(x))
    assert pipeline.clipped == reference.count_clipped(model, reference.advance(model, x)[0]).sum() > 0
print("matched")
