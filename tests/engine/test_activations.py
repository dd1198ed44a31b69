"""Where there are work-items, pointwise operators share one loop, or become part of the product before them."""

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import FRESH_ROW, Device, Pipeline, layers
from qlstm.engine.activations import activation_after
from qlstm.model import FloatDense, Graph, Signal
from random_models import random_matrix

pytestmark = pytest.mark.exactness


@pytest.fixture(scope="module")
def with_work_items(device):
    return Device(device.info, "portable") if device.family.is_cpu else device


def dense(graph, x, outputs):
    (inputs,) = x.shape
    weights = random_matrix(np.random.default_rng(outputs), (outputs, inputs))
    return graph.apply(FloatDense(input=Signal(inputs), output=Signal(outputs), tensors={"weights": weights}), x)


def separate_launches(pipeline):
    return [launch.variant for launch in pipeline._runner.plan_without_teams(3, 1)]


def test_a_product_applies_the_function_after_it(with_work_items, monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 0)
    graph = Graph()
    wide = dense(graph, graph.input("x", 12), 37)
    graph.output("y", dense(graph, wide * graph.map("Sigmoid", wide - 1), 5))
    pipeline = Pipeline(with_work_items, model := graph.model(), precompile=False)
    assert [variant.files[-1] for variant in separate_launches(pipeline)] == ["gemm", "gemm"]
    x = np.random.default_rng(0).normal(size=(3, 9, 12)).astype(np.float32)
    for steps in (1, 9):
        np.testing.assert_allclose(pipeline.infer(x[:, :steps]), reference.run(model, x[:, :steps]), rtol=0, atol=1e-5)


def test_an_output_that_such_a_function_spoils_fails_its_session(with_work_items, monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 0)
    graph = Graph()
    graph.output("y", graph.map("Reciprocal", dense(graph, graph.input("x", 4), 6)))
    pipeline, x = Pipeline(with_work_items, graph.model(), precompile=False), np.ones((3, 1, 4), np.float32)
    x[1] = 0
    assert pipeline.run(np.full(3, FRESH_ROW), pipeline.pool.allocate(3), x)[1].tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("finish", "last"),
    [
        (lambda graph, x, product, first: graph.map("Exp", first), 2),
        (lambda graph, x, product, first: graph.concatenate([graph.map("Exp", first), first]), 1),
        (lambda graph, x, product, first: graph.concatenate([first, product]), None),
        (lambda graph, x, product, first: first + x, 1),
        (lambda graph, x, product, first: first * np.arange(6), 1),
        (lambda graph, x, product, first: first + first[::-1], 1),
    ],
)
def test_only_a_function_of_each_value_alone_is_taken(finish, last):
    graph = Graph()
    product = dense(graph, x := graph.input("x", 6), 6)
    graph.output("y", finish(graph, x, product, graph.map("Abs", product)))
    found = activation_after(graph.model(), 0)
    assert (found and found.last) == last


def test_stages_merge_until_one_needs_a_neighbour_s_result(with_work_items):
    graph = Graph()
    x = graph.input("x", 1500)
    swish = x * graph.map("Sigmoid", x - 1)
    graph.output("y", graph.map("Tanh", swish[::-1] + swish))
    pipeline = Pipeline(with_work_items, model := graph.model(), precompile=False)
    (variant,) = separate_launches(pipeline)
    assert variant.defines["STAGES"].count("NEXT_STAGE") == 1
    values = np.random.default_rng(0).normal(size=(3, 2, 1500)).astype(np.float32)
    np.testing.assert_allclose(pipeline.infer(values), reference.run(model, values), rtol=0, atol=1e-5)
