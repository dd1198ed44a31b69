"""The kernels against the reference, in every variant that the engine can choose."""

import numpy as np
import pytest

import qlstm
from qlstm import reference
from qlstm.engine import FRESH_ROW, Pipeline
from qlstm.errors import InvalidInput, PoolFull
from qlstm.model import IntegerActivation, IntegerSoftmax, Model, Signal
from random_models import random_codes, random_integer_dense, random_integer_lstm

pytestmark = pytest.mark.exactness

LAYERS = {
    "plain": {"inputs": 37, "cells": 150},
    "everything": {"inputs": 32, "cells": 70, "outputs": 21, "cifg": True, "peephole": True, "layer_norm": True},
}


def batch_sizes(device):
    """One batch for each size of group, none of them a whole number of groups."""
    units = device.info.compute_units
    return [1, 4 * units + 1, 8 * units + 3, 16 * units + 5]


@pytest.mark.parametrize("options", LAYERS.values(), ids=LAYERS)
def test_every_batch_size_and_chunking_gives_the_same_bytes(each_device, options):
    rng = np.random.default_rng(1)
    layer = random_integer_lstm(rng, **options)
    pipeline = Pipeline(each_device, Model([layer]), rows=3 * max(batch_sizes(each_device)))
    for sessions in batch_sizes(each_device):
        x = random_codes(rng, (sessions, 5, layer.input.size))
        expected, expected_state = reference.run_layer(layer, x, None)
        rows = rng.permutation(pipeline.pool.allocate(3 * sessions)).reshape(3, sessions)
        source, outputs = np.full(sessions, FRESH_ROW), []
        for target, piece in zip(rows, np.split(x, [1, 4], axis=1), strict=True):
            outputs.append(pipeline.run(source, target, piece)[0])
            source = target
        np.testing.assert_array_equal(np.concatenate(outputs, axis=1), expected)
        (state,) = pipeline.model.split_state(pipeline.pool.read(source))
        for name, values in expected_state.items():
            np.testing.assert_array_equal(state[name], values)
        pipeline.pool.release(rows.ravel())


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": 1, "cells": 1},
        {"inputs": 128, "cells": 128, "cell_clip": 0.5},
        {"inputs": 40, "cells": 1000, "outputs": 300, "layer_norm": True, "projection_clip": 0.4},
        {"inputs": 60_000, "cells": 9},  # wider than any GPU's local memory
    ],
    ids=lambda options: f"{options['inputs']}-{options['cells']}",
)
def test_any_size(each_device, options):
    rng = np.random.default_rng(2)
    layer = random_integer_lstm(rng, **options)
    x = random_codes(rng, (4, 2, layer.input.size))
    expected, _ = reference.run_layer(layer, x.swapaxes(0, 1), None)
    call = qlstm.LstmLayer(layer, each_device)
    cell, state, first = call(x[0])
    _, state, rest = call(x[1:], cell, state)
    np.testing.assert_array_equal(np.concatenate([first[None], rest]).swapaxes(0, 1), expected)
    np.testing.assert_array_equal(state, rest[-1])


@pytest.fixture(scope="module")
def chain(each_device):
    rng = np.random.default_rng(3)
    first = random_integer_lstm(rng, 12, 20)
    second = random_integer_lstm(rng, 20, 9, input=first.output)
    dense = random_integer_dense(rng, second.output, 70, "relu", "uint8")
    tanh = IntegerActivation(input=dense.output, output=Signal(70, "int8", 1 / 64), function="tanh")
    softmax = IntegerSoftmax(input=tanh.output, output=Signal(70, "int8", 1 / 1024, -128), beta=3.0)
    return Pipeline(each_device, Model([first, second, dense, tanh, softmax]), rows=8, max_work=16, precompile=False)


@pytest.mark.parametrize("each_device", ["native", "portable"], indirect=True)  # The quick tests run both here.
def test_work_beyond_one_batch_is_cut_into_pieces(chain):
    x = random_codes(np.random.default_rng(4), (5, 11, 12))
    np.testing.assert_array_equal(chain.infer(x), reference.run(chain.model, x))
    assert chain.pool.free == chain.pool.capacity


def test_batches_in_flight_run_in_order(chain):
    x = random_codes(np.random.default_rng(5), (2, chain.depth, 12))
    rows = chain.pool.allocate(2 * chain.depth).reshape(-1, 2)
    batches = [chain.batch(2, 1) for _ in range(chain.depth)]
    with pytest.raises(RuntimeError, match="in flight"):
        chain.batch(1, 1)
    for step, batch in enumerate(batches):
        batch.source[:], batch.target[:] = rows[step - 1] if step else FRESH_ROW, rows[step]
        batch.input[:, 0] = x[:, step]
        batch.launch()
    expected = reference.run(chain.model, x)
    for step, batch in enumerate(batches):
        batch.wait()
        np.testing.assert_array_equal(batch.output[:, 0], expected[:, step])
        batch.release()
    chain.pool.release(rows.ravel())


def test_the_pool_keeps_what_is_written_and_guards_its_rows(chain):
    pool = chain.pool
    rows = pool.allocate(pool.capacity)
    with pytest.raises(PoolFull):
        pool.allocate(1)
    states = random_codes(np.random.default_rng(6), (len(rows), chain.model.state_bytes), "uint8")
    pool.write(rows, states)
    np.testing.assert_array_equal(pool.read(rows[::-1]), states[::-1])
    np.testing.assert_array_equal(pool.read(np.array([FRESH_ROW]))[0], chain.model.fresh_state())
    pool.release(rows)
    with pytest.raises(RuntimeError, match="not allocated"):
        pool.release(rows[:1])
    for outside in (-1, pool.capacity + 1):
        with pytest.raises(IndexError):
            chain.run(np.array([outside]), np.array([1]), np.zeros((1, 1, 12), np.int8))


def test_the_layer_call_names_what_is_wrong(device):
    call = qlstm.LstmLayer(random_integer_lstm(np.random.default_rng(7), 3, 4), device)
    with pytest.raises(InvalidInput, match=r"x is float32 \[2, 3\]; expected int8"):
        call(np.zeros((2, 3), np.float32))
    with pytest.raises(InvalidInput, match=r"cell_state is int16 \[1, 4\]; expected int16 \[2, 4\]"):
        call(np.zeros((2, 3), np.int8), np.zeros((1, 4), np.int16))


def test_a_long_sequence_allocates_no_more_than_its_first_batch_on_the_device(chain, monkeypatch):
    x = random_codes(np.random.default_rng(8), (1, 50 * chain.max_work, 12))
    chain.infer(x[:, : chain.max_work])
    monkeypatch.delattr("pyopencl.Buffer")
    np.testing.assert_array_equal(chain.infer(x), reference.run(chain.model, x))
