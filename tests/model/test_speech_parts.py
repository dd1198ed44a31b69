"""The general parts that a recogniser is built from."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import Pipeline
from qlstm.errors import InvalidModel
from qlstm.model import Context, Graph, Model, Signal, bundle_bytes, parse_bundle
from qlstm.model.fbank import fbank
from qlstm.model.loops import in_order
from random_models import random_float_lstm, random_integer_lstm


def test_argmax_gives_the_first_largest_and_passes_nan_on():
    graph = Graph()
    graph.output("place", graph.argmax(graph.map("Log", graph.input("x", 2, 3))))
    x = np.array([[[1, 3, 3, 5, 4, 1], [1, -1, 2, 1, 1, 2]]], np.float32)
    np.testing.assert_array_equal(reference.run(graph.model(), x), [[[1, 0], [np.nan, 2]]])


def test_features_do_not_depend_on_the_step():
    audio, found = np.random.default_rng(0).uniform(-0.5, 0.5, 160 * 12), []
    for frames in (2, 3, 4):
        graph = Graph()
        graph.output("features", fbank(graph, graph.input("audio", 160 * frames), mels=40))
        found.append(reference.run(graph.model(), audio.reshape(1, -1, 160 * frames)).reshape(12, 40)[1:])
    np.testing.assert_allclose(found[:2], found[1:], atol=1e-5)


@pytest.mark.exactness
@pytest.mark.parametrize("precision", ["int8", "fp32"])
def test_idle_twins_start_late_in_any_chunks(device, precision):
    """The two layers have one shape, so they also share their kernels."""
    rng = np.random.default_rng(0)
    if precision == "int8":
        first = random_integer_lstm(rng, 12, 20, 12, projection_bias=False)
        layers = [first, random_integer_lstm(rng, 12, 20, 12, projection_bias=False, input=first.output)]
    else:
        layers = [random_float_lstm(rng, 12, 12) for _ in range(2)]
    model = Model([replace(layer, idle_steps=3) for layer in layers])
    x = model.encode(rng.normal(0, 0.5, (5, 9, 12)))
    expected = reference.run(model, x)
    np.testing.assert_allclose(expected[:, 3:], reference.run(Model(layers), x[:, 3:]), rtol=0, atol=1e-6)
    assert not model.decode(expected[:, :3], True).any()

    pipeline = Pipeline(device, parse_bundle("idle", bundle_bytes(model)).model, precompile=False)
    for cuts in ([], [1, 2, 3, 4], [2, 7]):
        states = np.tile(model.fresh_state(), (5, 1))
        output = np.concatenate([pipeline.infer(piece, states) for piece in np.split(x, cuts, axis=1)], axis=1)
        np.testing.assert_allclose(output, expected, rtol=0, atol=1e-5)
    sources = [variant.source for variant in pipeline._runner._variants if variant.files[-1] == "lstm"]
    assert len(sources) == 2 * len(set(sources))


def test_a_loop_of_its_own_waits_too_and_other_state_is_refused():
    part = Graph()
    total = part.state([10.0])
    part.keep(total, latest := total + part.input("x", 1))
    part.output("total", latest)
    graph = Graph()
    graph.output("total", graph.apply(part.model(), x := graph.input("x", 1), idle_steps=2))
    assert reference.run(graph.model(), np.ones((1, 5, 1))).ravel().tolist()[2:] == [11, 12, 13]
    with pytest.raises(InvalidModel, match="context layer cannot wait"):
        graph.apply(Context(input=Signal(1), output=Signal(2)), x, idle_steps=1)
    with pytest.raises(InvalidModel, match="projection bias"):
        replace(random_integer_lstm(np.random.default_rng(0), 4, 8, 4), idle_steps=1)


@pytest.mark.parametrize("seed", range(20))
def test_groups_are_the_loops_in_an_order_that_works(seed):
    rng = np.random.default_rng(seed)
    edges = rng.random((12, 12)) < 0.12
    reaches = sum(np.linalg.matrix_power(edges.astype(float), power) for power in range(1, 13)) > 0
    done = []
    for nodes, is_loop in in_order([np.flatnonzero(row).tolist() for row in edges]):
        first = nodes[0]
        assert is_loop == reaches[first, first]
        assert list(nodes) == sorted({first, *np.flatnonzero(reaches[first] & reaches[:, first])})
        done += nodes
        assert set(np.flatnonzero(edges[list(nodes)].any(axis=0))) <= set(done)
    assert sorted(done) == list(range(12))
