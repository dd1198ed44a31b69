"""The device counts the values that `quantize` layers clip, for each step, as the reference does."""

from dataclasses import replace

import numpy as np
import pytest
from test_chain import chaining, is_chained, session_counts  # noqa: F401

from qlstm import reference
from qlstm.engine import FRESH_ROW, Pipeline
from qlstm.model import Context, Graph, Quantize, Signal, Tensor
from random_models import random_integer_dense

pytestmark = pytest.mark.exactness


def clipping_model(size=300, feeds_back=False):
    """Two kernels quantize, the first of them twice. Its floats are exact, so all devices have the same counts."""
    rng, graph = np.random.default_rng(0), Graph()
    x = graph.input("x", size)
    if feeds_back:
        before = graph.state(np.zeros(size))
        graph.keep(before, x := graph.map("Max", x, before * -1))
    recent = graph.apply(Context(input=Signal(size), output=Signal(size + 3)), graph.map("Abs", x))
    first = graph.apply(random_integer_dense(rng, Signal(size + 3, "int8", 1 / 64), 24), recent)
    usual = {"usual_range": Tensor(np.float32([-3, 0]))}
    aside = graph.apply(Quantize(input=Signal(size), output=Signal(size, "int8", 1 / 64), tensors=usual), x)
    second = graph.apply(random_integer_dense(rng, Signal(24, "int8", 1 / 1024), 5), first * x[:24])
    graph.output("y", graph.concatenate([second, aside[:2]]))
    return graph.model()


def expect_counts(pipeline, sessions, cuts):
    """Some sessions are silent, and the last piece of all is, so that a count which is left behind would show."""
    model = pipeline.model
    x = np.random.default_rng(sessions).normal(size=(sessions, cuts[-1] + 1, model.input.size)).astype(np.float32)
    x[1::3] = x[:, -2:] = 0
    expected = reference.count_clipped(model, reference.advance(model, x)[0])
    assert expected.any() and not expected.all()
    rows, source, found = pipeline.pool.allocate(2 * sessions).reshape(2, -1), FRESH_ROW, []
    for turn, piece in enumerate(np.split(x, cuts, axis=1)):
        batch = pipeline.batch(*piece.shape[:2])
        batch.source[:], batch.target[:], batch.input[:] = source, (source := rows[turn % 2]), piece
        batch.launch()
        batch.wait()
        assert batch.finite.all()
        found.append(np.zeros(piece.shape[:2]) if batch.clipped is None else batch.clipped)
        batch.release()
    pipeline.pool.release(rows.ravel())
    np.testing.assert_array_equal(np.hstack(found), expected)


@pytest.mark.parametrize(
    ("window", "feeds_back"), [(None, False), (3, False), pytest.param(3, True, marks=pytest.mark.slow)]
)
def test_separate_kernels_count_each_step(each_device, monkeypatch, window, feeds_back):
    monkeypatch.setattr(each_device, "family", replace(each_device.family, chains=False))
    pipeline = Pipeline(each_device, clipping_model(feeds_back=feeds_back).with_window(window), 256, precompile=False)
    assert pipeline._runner.counters > 1
    for sessions in (1, 70):
        expect_counts(pipeline, sessions, [1, 6, 7, 8])


def test_a_chain_counts_each_step(chaining):  # noqa: F811
    pipeline = Pipeline(chaining, clipping_model(), rows=1 << 15, precompile=False)
    for sessions in session_counts(chaining):
        assert is_chained(pipeline, sessions, 1)
        expect_counts(pipeline, sessions, [1, 4, 5])


def test_the_counts_of_a_large_step_come_back_with_an_output_that_is_copied(each_device, monkeypatch):
    monkeypatch.setattr(each_device, "shares_memory", False)
    monkeypatch.setattr(each_device, "reaches_host", False)
    graph, size = Graph(), 1 << 16
    magnitude = graph.map("Abs", graph.input("x", size))
    graph.output("y", graph.apply(Quantize(input=Signal(size), output=Signal(size, "int8", 1 / 64)), magnitude))
    expect_counts(Pipeline(each_device, graph.model(), rows=8, precompile=False), 3, [1, 2, 3])
