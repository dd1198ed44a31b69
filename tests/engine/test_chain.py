"""A small model in one launch gives what its separate kernels do."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import model as m
from qlstm import reference, wire
from qlstm.engine import FRESH_ROW, Builder, Device, Pipeline, layers
from qlstm.model import Graph, Model, Signal
from random_models import random_codes, random_float_lstm, random_integer_dense, random_integer_lstm, random_matrix

pytestmark = pytest.mark.exactness


@pytest.fixture
def chaining(device):
    """On a CPU, the portable kernels stand in for the tensor cores'."""
    if device.family.chains:
        return device
    portable = Device(device.info, "portable")
    # PoCL 3.1's optimiser is not to be trusted around so many barriers.
    portable.family = replace(portable.family, chains=True, build_options=("-cl-opt-disable",))
    return portable


def session_counts(device):
    """Some for each size of group, with a last group that is not full."""
    units = device.info.compute_units
    return (1, 7, 16 * units - 3, 64 * units - 5) if device.family.name == "tensor-core" else (7,)


def is_chained(pipeline, sessions, steps):
    return [launch.variant.files[-1] for launch in pipeline._runner.plan(sessions, steps)] == ["chain"]


def integer_model():
    rng = np.random.default_rng(0)
    lstm = random_integer_lstm(rng, 21, 40, 9, peephole=True)
    context = m.Context(input=replace(lstm.input, size=7), output=lstm.input)
    return Model([context, lstm, random_integer_dense(rng, lstm.output, 35)])


def test_the_first_variants_stand_in_until_the_chain_is_built(chaining, monkeypatch):
    monkeypatch.setenv("QLSTM_VARIANTS", "first")
    model, x = integer_model(), random_codes(np.random.default_rng(0), (7, 3, 7))
    pipeline = Pipeline(chaining, model, rows=16, builder=Builder(chaining))
    assert not is_chained(pipeline, 7, 1) or chaining.may_limit_groups
    for steps in (1, 3):
        np.testing.assert_array_equal(pipeline.infer(x[:, :steps]), reference.run(model, x[:, :steps]))


def test_codes_are_exact_under_any_chunking(chaining):
    model = integer_model()
    pipeline = Pipeline(chaining, model, rows=1 << 15, precompile=False)
    for sessions in session_counts(chaining):
        assert [is_chained(pipeline, sessions, steps) for steps in (1, 3, 50)] == [True, sessions < 10, False]
        x = random_codes(np.random.default_rng(sessions), (sessions, 7, 7))
        states = np.tile(model.fresh_state(), (sessions, 1))
        output = [pipeline.infer(piece, states) for piece in np.split(x, [1, 4, 5], axis=1)]
        np.testing.assert_array_equal(np.concatenate(output, axis=1), reference.run(model, x))


def test_pcm_crosses_narrow_and_a_fault_stays_with_its_session(chaining, monkeypatch):
    monkeypatch.setattr(layers, "TILED_WEIGHTS", 0)
    rng, graph = np.random.default_rng(1), Graph()
    samples = graph.input("samples", 16)
    memory = graph.apply(random_float_lstm(rng, 16, 10), graph.map("Log", graph.map("Abs", samples)))
    weights = {"weights": random_matrix(rng, (32, 10))}
    block = graph.apply(m.FloatDense(input=Signal(10), output=Signal(32), tensors=weights), memory)
    graph.output("samples", graph.overlap_add(block, 16) / samples * graph.map("Abs", samples))
    model = graph.model(sample_rate=8000)
    pipeline = Pipeline(chaining, model, rows=1 << 14, precompile=False)
    for sessions in (count for count in session_counts(chaining) if count > 1):
        for steps in (1, 2) if chaining.kernels == "tensor-core" and sessions < 10 else (1,):
            assert is_chained(pipeline, sessions, steps)
            pcm = random_codes(rng, (sessions, steps, 16), "int16") | 1
            expected = wire.to_pcm(reference.run(model, pcm))
            pcm[-2, -1, 3] = 0
            batch, rows = pipeline.batch(sessions, steps, True, True), pipeline.pool.allocate(sessions)
            batch.source[:], batch.target[:], batch.input[:] = FRESH_ROW, rows, pcm
            batch.launch()
            batch.release()
            pipeline.pool.release(rows)
            assert np.flatnonzero(~batch.finite).tolist() == [sessions - 2]
            np.testing.assert_allclose(batch.output[batch.finite], expected[batch.finite], rtol=0, atol=1)


def test_a_model_with_large_weights_keeps_its_separate_kernels(chaining):
    rng = np.random.default_rng(2)
    model = Model([random_float_lstm(rng, 8, 400), random_float_lstm(rng, 400, 8)])
    assert not is_chained(Pipeline(chaining, model, rows=4, precompile=False), 1, 1)


@pytest.mark.parametrize("kilobytes", [48, 99])
def test_a_device_with_less_local_memory_keeps_the_chains_that_fit(chaining, kilobytes, monkeypatch):
    monkeypatch.setattr(chaining, "family", replace(chaining.family, local_bytes=kilobytes << 10))
    rng, is_gpu = np.random.default_rng(2), chaining.family.name == "tensor-core"
    # The most sessions that a group can take need more than 48 KB for their input.
    model = Model([random_float_lstm(rng, 250 if is_gpu else 800, 16), random_float_lstm(rng, 16, 8)])
    pipeline = Pipeline(chaining, model, rows=1 << 15, precompile=False)
    assert [is_chained(pipeline, sessions, 1) for sessions in (1, 10_000)] == [True, kilobytes == 99]
    for sessions in session_counts(chaining) if is_gpu else ():
        x = model.encode(rng.normal(0, 0.3, (sessions, 1, model.input.size)))
        np.testing.assert_allclose(pipeline.infer(x), reference.run(model, x), rtol=0, atol=2e-5)
