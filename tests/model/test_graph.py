"""Graphs built in Python: their wiring, their bundles, and their arithmetic in the reference."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import (
    Embedding,
    FloatDense,
    FloatSoftmax,
    Graph,
    Model,
    Signal,
    Tensor,
    bundle_bytes,
    parse_bundle,
)
from qlstm.model.wiring import FIRST_LAYER, INPUT, Wire, constant_labels, labels_of
from random_models import random_integer_dense, random_signal

RNG = np.random.default_rng(0)


def dense(inputs, outputs):
    weights = Tensor(RNG.normal(size=(outputs, inputs)).astype(np.float32))
    return FloatDense(input=Signal(inputs), output=Signal(outputs), tensors={"weights": weights})


def branching():
    graph, layer = Graph(), dense(4, 3)
    a, b = graph.input("a", 2, 3), graph.input("b", 4)
    total = graph.state([1.0, 2.0, 3.0])
    mixed = a * graph.apply(layer, b[::-1]) + total
    graph.keep(total, 0.5 * graph.reduce("Add", mixed, axis=0)[0])
    graph.output("mixed", graph.map("Elu", mixed, alpha=2).transpose())
    graph.output("padded", graph.concatenate([[7.0], b[:2]]))
    return graph.model(), layer.tensors["weights"].values


def test_a_graph_with_branches_ports_and_a_loop_computes_what_it_says():
    model, weights = branching()
    x = RNG.normal(size=(2, 5, 10)).astype(np.float32)
    found = model.split_output(reference.run(model, x))
    total = np.float32([[1, 2, 3]] * 2)
    for step in range(5):
        a, b = x[:, step, :6].reshape(2, 2, 3), x[:, step, 6:]
        mixed = a * (b[:, ::-1] @ weights.T)[:, None] + total[:, None]
        total = 0.5 * mixed.sum(axis=1)
        expected = np.where(mixed < 0, 2 * np.expm1(mixed), mixed).swapaxes(1, 2)
        np.testing.assert_allclose(found["mixed"][:, step], expected, atol=1e-5)
    assert (found["padded"][..., 0] == 7).all() and (found["padded"][..., 1:] == x[..., 6:8]).all()
    assert model.feeds_back and model.state_bytes == 12


def test_a_graph_comes_back_from_its_bundle():
    model, _ = branching()
    again = parse_bundle("m", bundle_bytes(model)).model
    x = RNG.normal(size=(1, 3, 10))
    assert again.describe() == model.describe() and bundle_bytes(again) == bundle_bytes(model)
    assert (reference.run(again, x) == reference.run(model, x)).all()


@pytest.mark.parametrize("points, hop", [(16, 8), (15, 5)])
def test_a_spectrum_turns_back_into_its_samples_after_the_lag(points, hop):
    graph, window = Graph(), np.sin(np.pi * np.arange(points) / points)
    spectrum = graph.stft(graph.input("audio", hop), points, window)
    graph.output("audio", graph.istft(spectrum, points, hop, window * 2 * hop / points))
    model = graph.model(16000, lag=points - hop)
    x = RNG.uniform(-1, 1, (1, 12, hop)).astype(np.float32)
    assert model.gives_audio and not model.feeds_back
    np.testing.assert_allclose(reference.run(model, x).ravel()[model.lag :], x.ravel()[: -model.lag], atol=1e-5)


def test_a_model_inside_a_graph_keeps_state_of_its_own_each_time():
    inner, _ = branching()
    graph = Graph()
    x = graph.input("x", 10)
    graph.output("y", graph.apply(inner, x) - graph.apply(inner, 2 * x))
    values = RNG.normal(size=(1, 4, 10)).astype(np.float32)
    expected = reference.run(inner, values) - reference.run(inner, 2 * values)
    np.testing.assert_allclose(reference.run(graph.model(), values), expected, atol=1e-5)


def test_token_ids_beside_real_values_are_checked():
    graph, table = Graph(), RNG.normal(size=(5, 2)).astype(np.float32)
    layer = Embedding(input=Signal(1, "int32"), output=Signal(2), tensors={"weights": Tensor(table)})
    graph.output("y", graph.input("gain", 1) * graph.apply(layer, graph.input("id", 1, vocabulary=5)))
    assert (reference.run(graph.model(), np.float32([[[2, 4]]])) == 2 * table[4]).all()
    with pytest.raises(InvalidInput, match="token ids from 0 to 4"):
        reference.run(graph.model(), np.float32([[[2, 5]]]))


@pytest.mark.parametrize(
    "labels, message",
    [
        (labels_of(FIRST_LAYER, 4), "a later layer"),
        (labels_of(INPUT, 4) + 1, "past the end"),
        (labels_of(INPUT, 3), "what its wire brings"),
        (constant_labels([0, 1, 2, np.nan]), "NaN"),
        (np.full(4, -1), "reads nothing"),
    ],
)
def test_a_wire_that_leads_nowhere_is_refused(labels, message):
    chain = Model([dense(4, 4)])
    with pytest.raises(InvalidModel, match=message):
        Model(chain.layers, wiring=replace(chain.wiring, reads=(Wire(labels),)))


def test_a_state_that_is_never_fed_is_refused():
    graph = Graph()
    graph.output("y", graph.input("x", 1) + graph.state([0]))
    with pytest.raises(InvalidModel, match="keep"):
        graph.model()


def test_a_layer_for_several_rows_does_each_as_the_layer_would_or_is_refused():
    integer = random_integer_dense(RNG, random_signal(RNG, 4), 3)
    for layer, x in (
        (dense(4, 3), RNG.normal(size=(1, 5, 4)).astype("f4")),
        (integer, RNG.integers(-99, 99, (1, 5, 4), "i1")),
    ):
        together, _ = reference.run_layer(layer.for_rows(5), x.reshape(1, 1, 20))
        np.testing.assert_allclose(together.reshape(1, 5, 3), reference.run_layer(layer, x)[0], atol=1e-6)
    with pytest.raises(InvalidModel, match="softmax layer on 2 rows"):
        FloatSoftmax(input=Signal(3), output=Signal(3)).for_rows(2)
