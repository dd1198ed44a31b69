"""Models with a window on the device, against the reference."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import FRESH_ROW, Pipeline, lowering
from qlstm.engine.runner import MAX_WORK
from qlstm.model import Context, Embedding, Graph, Model, Signal
from random_graphs import random_graph
from random_models import random_codes, random_float_lstm, random_integer_lstm, random_matrix

pytestmark = pytest.mark.exactness


def expect_reference(device, model, x, tolerance=0.0):
    """Whole, then for some of the sessions in pieces, which must leave the same state."""
    pipeline = Pipeline(device, model, rows=64, max_work=64, precompile=False)
    whole, pieces = (np.tile(model.fresh_state(), (count, 1)) for count in (len(x), 2))
    output = pipeline.infer(x, whole)
    np.testing.assert_allclose(output, reference.run(model, x), rtol=tolerance, atol=tolerance)
    parts = [pipeline.infer(piece, pieces) for piece in np.split(x[-2:], [1, 3], axis=1)]
    np.testing.assert_allclose(np.concatenate(parts, axis=1), output[-2:], rtol=tolerance, atol=tolerance)
    np.testing.assert_array_equal(pieces, whole[-2:])
    for name, vectors in reference.advance(model, x)[1][0].items():
        np.testing.assert_array_equal(model.split_state(whole)[0][name], vectors)


@pytest.mark.parametrize("window", [1, 5])
def test_an_integer_lstm_is_exact(each_device, window):
    rng = np.random.default_rng(0)
    model = Model([random_integer_lstm(rng, 7, 10)], window=window)
    expect_reference(each_device, model, random_codes(rng, (19, 11, 7)))


@pytest.mark.parametrize("feeds_back", [False, True])
@pytest.mark.slow
def test_a_random_graph(each_device, feeds_back):
    for seed in range(3 if each_device.info.kind == "gpu" else 1):
        model = random_graph(2 * seed + feeds_back, feeds_back).with_window(4 + seed)
        x = np.random.default_rng(seed).normal(size=(9, 10, model.input.size)).astype(np.float32)
        expect_reference(each_device, model, x, 2e-5)


def test_token_ids(device):
    rng = np.random.default_rng(1)
    table = Embedding(input=Signal(1, "int32"), output=Signal(6), tensors={"weights": random_matrix(rng, (20, 6))})
    model = Model([table, random_float_lstm(rng, 6, 9)], window=3)
    expect_reference(device, model, rng.integers(0, 20, (3, 8, 1), np.int32), 1e-5)


def test_a_precompiled_model_whose_batches_count_whole_windows(device):
    model = Model([Context(input=Signal(3), output=Signal(20))], window=4)
    pipeline, x = Pipeline(device, model, rows=4), np.random.default_rng(2).random((2, 9, 3), np.float32)
    assert pipeline.max_work <= MAX_WORK // 4
    np.testing.assert_array_equal(pipeline.infer(x), reference.run(model, x))


@pytest.mark.parametrize(("feeds_back", "in_rounds"), [(False, False), (True, False), (True, True)])
def test_only_filled_steps_can_fault_and_only_their_own_session(each_device, monkeypatch, feeds_back, in_rounds):
    if in_rounds:
        monkeypatch.setattr(lowering, "_MAX_WINDOW_BYTES", -1)
    graph = Graph()
    x = graph.input("x", 1)
    if feeds_back:
        before = graph.state([0.0])
        graph.keep(before, total := before + x)
    else:
        total = graph.reduce("Add", graph.apply(Context(input=Signal(1), output=Signal(4)), x))
    graph.output("total", total)
    pipeline = Pipeline(each_device, graph.model().with_window(4), rows=4, precompile=False)
    x = np.array([[1, 2], [1, 3e38], [3e38, 3e38], [3, 4]], np.float32)[..., None]
    output, finite = pipeline.run(np.full(4, FRESH_ROW), pipeline.pool.allocate(4), x)
    assert finite.tolist() == [True, True, False, True]
    np.testing.assert_array_equal(output[finite], np.cumsum(x[finite], axis=1))
