"""Models that feed back or carry state, whose long sequences wait for the step before only on their loops."""

from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from qlstm import reference
from qlstm.engine import FRESH_ROW, Pipeline, delay_lines, layers
from qlstm.engine.pool import RowLayout
from qlstm.model import FloatDense, Graph, Signal, Tensor
from random_graphs import random_loops, random_rnn
from random_models import random_float_lstm, random_matrix

pytestmark = pytest.mark.exactness


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape).astype(np.float32)


def loops_in(pipeline, sessions, steps):
    """For each launch, whether it is a fused kernel that takes the steps in order."""
    return [bool(launch.variant.defines.get("IN_ORDER")) for launch in pipeline._runner.plan(sessions, steps)]


def expect_reference(pipeline, x, cuts):
    model = pipeline.model
    states = np.tile(model.fresh_state(), (len(x), 1))
    output = np.concatenate([pipeline.infer(piece, states) for piece in np.split(x, cuts, axis=1)], axis=1)
    np.testing.assert_allclose(output, reference.run(model, x), rtol=2e-5, atol=2e-5)
    for found, expected in zip(model.split_state(states), reference.advance(model, x)[1], strict=True):
        for name, vectors in expected.items():
            np.testing.assert_allclose(found[name], vectors, rtol=2e-5, atol=2e-5)


def around(layer):
    """A model that feeds the layer's output back into it."""
    graph = Graph()
    before = graph.state(np.zeros(layer.output.size))
    graph.keep(before, result := graph.map("Tanh", graph.apply(layer, before + graph.input("x", layer.input.size))))
    graph.output("result", result)
    return graph.model()


def dense(weights):
    size = Signal(len(weights.values))
    return FloatDense(input=size, output=size, tensors={"weights": weights})


def test_random_loops_equal_the_reference_whole_and_in_random_pieces(each_device):
    for seed in range(8) if each_device.info.kind == "gpu" else [int(each_device.family.is_cpu)]:
        pipeline = Pipeline(each_device, random_loops(seed), rows=16, precompile=False)
        assert sum(loops_in(pipeline, 5, 14)) == 3  # the circle, the loop and the recurrence
        x = normal(5, 14, pipeline.model.input.size)
        expect_reference(pipeline, x, [])
        expect_reference(pipeline, x, [2, 3, *np.sort(np.random.default_rng(seed).choice(range(4, 14), 3, False))])


@pytest.mark.parametrize("most_lines", [0, 64])
def test_delay_lines_hold_every_value_of_the_states_and_move_it_as_they_do(monkeypatch, most_lines):
    monkeypatch.setattr(delay_lines, "_MAX_LINES", most_lines)
    for seed in range(30):
        model = random_loops(seed)
        lines = delay_lines.delay_lines(model, RowLayout(model).places)
        assert (len(lines) == 2) == (most_lines == 0)
        moves = {
            pair for each in lines for pair in zip(each.holds, [*each.holds[each.feed.size :], *each.feed], strict=True)
        }
        assert len(moves) == 57
        assert all(model.wiring.reads[(to >> 32) - 2].labels[to & 0xFFFFFFFF] == label for to, label in moves)


def test_caches_in_one_state_are_no_loop_and_fail_the_step_that_fills_them(device):
    graph = Graph()
    caches = graph.state(np.ones(4))
    logs = graph.map("Log", graph.input("x", 1))
    later = graph.map("Clip", logs + caches[0], -9, 9)
    graph.keep(caches, graph.concatenate([caches[1:3], logs, later]))
    graph.output("result", later * graph.map("Clip", caches[3], -9, 9))
    pipeline = Pipeline(device, graph.model(), rows=16, precompile=False)
    assert not any(loops_in(pipeline, 3, 9))
    x = np.full((3, 9, 1), 2, np.float32)
    x[1, 0] = x[2, 8] = 0
    assert pipeline.run(np.full(3, FRESH_ROW), pipeline.pool.allocate(3), x)[1].tolist() == [True, False, False]


def test_after_a_stall_neither_a_loop_nor_a_delay_line_stores_state(device):
    graph = Graph()
    state = graph.state([0.0, 0.0])
    graph.keep(state, graph.concatenate([x := graph.input("x", 1), state[1:] + x]))
    graph.output("state", state)
    pipeline = Pipeline(device, graph.model(), rows=2, precompile=False)
    runner, batch, target = pipeline._runner, pipeline.batch(1, 3), pipeline.pool.allocate(1)
    cl.enqueue_fill_buffer(runner.queue, runner._team_memory, np.ones(1, np.uint8), 0, 1)  # A team has given up.
    batch.source[:], batch.target[:], batch.input[:] = FRESH_ROW, target, 2
    batch.launch()
    assert not pipeline.pool.read(target).any()
    batch.release()  # This runs it again.
    assert pipeline.pool.read(target).view(np.float32).tolist() == [[2, 6]]


def test_a_heavy_matrix_on_a_loop_is_a_stage_whose_infinity_fails_the_step(device, monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 9)
    pipeline = Pipeline(device, around(dense(Tensor(np.eye(3, dtype=np.float32) * 2))), rows=16, precompile=False)
    assert loops_in(pipeline, 2, 4) == [True, False]
    expect_reference(pipeline, x := normal(2, 4, 3), [])
    x[1, 1] = 3e38
    assert pipeline.run(np.full(2, FRESH_ROW), pipeline.pool.allocate(2), x)[1].tolist() == [True, False]


def test_a_loop_through_an_lstm_or_a_large_matrix_takes_one_step_a_batch(device):
    rng = np.random.default_rng(0)
    for layer in (dense(random_matrix(rng, (300, 300))), random_float_lstm(rng, 4, 4)):
        pipeline = Pipeline(device, model := around(layer), rows=4, precompile=False)
        with pytest.raises(ValueError, match="2 steps of a session; expected up to 1"):
            pipeline.batch(1, 2)
    expect_reference(Pipeline(device, model.with_window(3), rows=4, precompile=False), normal(2, 5, 4), [2])


def test_a_window_with_a_light_loop_takes_one_round(device):
    model = around(dense(random_matrix(np.random.default_rng(0), (4, 4)))).with_window(29)
    assert len(Pipeline(device, model, rows=4, precompile=False)._runner.rounds) == 1


def test_only_long_sequences_of_few_sessions_give_a_recurrence_its_own_kernel(device, monkeypatch):
    monkeypatch.setattr(device, "info", replace(device.info, compute_units=4))
    graph = Graph()
    cells = graph.apply(random_rnn(np.random.default_rng(0), "gru", 3, 5), graph.input("x", 3))
    graph.output("result", cells * 2)
    pipeline = Pipeline(device, graph.model(), rows=4, precompile=False)
    assert loops_in(pipeline, 1, 8) == loops_in(pipeline, 4, 9) == [True]
    assert loops_in(pipeline, 3, 9) == [False, True, False]
    expect_reference(pipeline, normal(2, 23, 3), [9, 12])
