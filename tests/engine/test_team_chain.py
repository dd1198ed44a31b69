"""A large model whose groups all share one launch gives what its separate kernels do, even if they give up waiting."""

import copy
from dataclasses import replace

import numpy as np
import pytest

from qlstm import model as m
from qlstm import reference
from qlstm.engine import FRESH_ROW, Device, Pipeline, chain, layers, team_chain
from qlstm.model import Graph, Model, Signal
from random_models import random_codes, random_float_lstm, random_integer_dense, random_integer_lstm, random_matrix

pytestmark = pytest.mark.exactness


@pytest.fixture
def teaming(device, monkeypatch):
    """On a CPU, the portable kernels stand in for the tensor cores'."""
    monkeypatch.setattr(team_chain, "FEWEST_LINKS", 2)
    monkeypatch.setattr(chain, "_BYTES_PER_LAUNCH", 0)
    if device.family.chains:
        return copy.copy(device)
    monkeypatch.setattr(team_chain, "SIZES", (7,))
    portable = Device(device.info, "portable")
    portable.family = replace(portable.family, chains=True, teams_can_wait=True, build_options=("-cl-opt-disable",))
    return portable


def session_counts(device):
    return (1, 29, 200) if device.info.kind == "gpu" else (5,)


def is_chained(pipeline, sessions):
    return [launch.variant.files[-1] for launch in pipeline._runner.plan(sessions, 1)] == ["team_chain"]


def step_by_step(pipeline, x):
    states = np.tile(pipeline.model.fresh_state(), (len(x), 1))
    return np.concatenate([pipeline.infer(step, states) for step in np.split(x, x.shape[1], axis=1)], axis=1)


def integer_model(device):
    rng, scale = np.random.default_rng(0), 9 if device.info.kind == "gpu" else 1
    first = random_integer_lstm(rng, 21, 40 * scale, 9 * scale, peephole=True)
    second = random_integer_lstm(rng, 21, 40 * scale, 9 * scale, peephole=True)
    between = replace(random_integer_dense(rng, first.output, 21), output=second.input)
    context = m.Context(input=replace(first.input, size=7), output=first.input)
    return Model([context, first, between, second, random_integer_dense(rng, second.output, 35 * scale)])


def test_codes_are_exact(teaming):
    model = integer_model(teaming)
    pipeline, stalls = Pipeline(teaming, model, rows=1024, precompile=False), teaming.team_stalls
    for sessions in session_counts(teaming):
        assert is_chained(pipeline, sessions)
        x = random_codes(np.random.default_rng(sessions), (sessions, 4, 7))
        np.testing.assert_array_equal(step_by_step(pipeline, x), reference.run(model, x))
    assert teaming.team_stalls == stalls or teaming.info.kind == "cpu"


@pytest.mark.slow
def test_equal_layers_share_a_function_and_a_fault_stays_with_its_session(teaming, monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 0)
    rng, graph = np.random.default_rng(1), Graph()
    x = graph.map("Sqrt", graph.input("x", 24))
    # PoCL's time to compile doubles with each link, so there are few.
    memory = graph.apply(random_float_lstm(rng, 24, 40, 24), x)
    memory = graph.apply(random_float_lstm(rng, 24, 40, 24), memory)
    dense = m.FloatDense(input=Signal(24), output=Signal(24), tensors={"weights": random_matrix(rng, (24, 24))})
    graph.output("y", graph.apply(dense, graph.map("Tanh", x * memory)))
    pipeline = Pipeline(teaming, model := graph.model(), rows=1024, precompile=False)
    sessions = session_counts(teaming)[-1]
    assert is_chained(pipeline, sessions)
    assert pipeline._runner.plan(sessions, 1)[0].variant.linked.count("KERNEL lstm(") == 1
    inputs = rng.random((sessions, 3, 24), np.float32)
    np.testing.assert_allclose(step_by_step(pipeline, inputs), reference.run(model, inputs), rtol=0, atol=2e-5)
    inputs[3, 0, 5] = -1
    _, finite = pipeline.run(np.full(sessions, FRESH_ROW), pipeline.pool.allocate(sessions), inputs[:, :1])
    assert np.flatnonzero(~finite).tolist() == [3]


def test_a_device_with_no_room_for_a_second_copy_of_the_weights_keeps_the_separate_kernels(teaming):
    teaming.info = replace(teaming.info, memory_bytes=1 << 20)
    assert not is_chained(Pipeline(teaming, integer_model(teaming), rows=16, max_work=4, precompile=False), 3)


def test_groups_that_cannot_all_run_at_once_give_up_and_the_step_is_still_right(teaming):
    teaming.info = replace(teaming.info, compute_units=40 * teaming.info.compute_units)
    model = integer_model(teaming)
    pipeline, stalls = Pipeline(teaming, model, rows=16, precompile=False), teaming.team_stalls
    assert is_chained(pipeline, 3)
    x = random_codes(np.random.default_rng(0), (3, 3, 7))
    np.testing.assert_array_equal(step_by_step(pipeline, x), reference.run(model, x))
    assert teaming.team_stalls > stalls
