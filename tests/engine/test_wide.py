"""The products for large matrices, with many rows and with few, give what the reference does."""

import copy
from collections import defaultdict
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import FRESH_ROW, Device, Gemm, Pipeline, batch, calls, gemm, lstm, open_device, source, staging, wide
from qlstm.engine.families import Family
from qlstm.errors import InvalidInput
from qlstm.model import Conv1d, FixedPointStage, FloatDense, GemmSpec, Model, Signal
from random_models import (
    random_codes,
    random_float_lstm,
    random_integer_dense,
    random_integer_lstm,
    random_matrix,
    random_vector,
)

pytestmark = pytest.mark.exactness
TOLERANCES = {"int8": 0, "fp32": 2e-5, "fp16": 5e-3, "int8-weights": 5e-3}


@pytest.fixture
def all_wide(device, monkeypatch):
    """A device that takes the wide kernels wherever it can. Without Hopper, a CPU does the tensor cores' part."""
    monkeypatch.setattr(wide, "FEWEST_WEIGHTS", 0)
    monkeypatch.setattr(gemm, "_WIDE_WORK", defaultdict(int))
    monkeypatch.setattr(gemm, "_STREAMED_TILES", defaultdict(int))
    monkeypatch.setattr(lstm.LstmOperation, "_is_wide_quicker", lambda self, shape, sessions: True)
    if device.family.warp_groups:
        device = copy.copy(device)
        device.family = replace(device.family, chains=False)
        return device
    device = copy.copy(open_device("cpu"))
    stand_ins = {
        "product_tensor_core": "#define CHUNK (64 / (int)sizeof(operand))",
        "wide_wgmma": (Path(__file__).parents[1] / "support/wide_on_cpu.cl").read_text(),
    }
    monkeypatch.setattr(source, "kernel_text", lambda name, read=source.kernel_text: stand_ins.get(name) or read(name))
    device.family = Family(
        "tensor-core", 1, 64, 16, (1, 2, 4, 8), 98 << 10, warp_groups=True, build_options=("-cl-opt-disable",)
    )
    device.program = lambda text, inline=False, build=device._build: build(text, inline)
    device.info = replace(device.info, inline_handle=None, compute_units=132)
    return device


def check_steps(device, model, sessions, steps=3):
    pipeline = Pipeline(device, model, rows=1024, precompile=False)
    names = [launch.variant.files[-1] for launch in pipeline._runner.plan(sessions, 1)]
    assert all(name.startswith("wide_") for name in names), names
    x = model.encode(np.random.default_rng(2).normal(0, 0.5, (sessions, steps, model.input.size)))
    states = np.tile(model.fresh_state(), (sessions, 1)).copy()
    output = np.concatenate([pipeline.infer(x[:, step : step + 1], states) for step in range(steps)], axis=1)
    values, expected_states = reference.advance(model, x)
    tolerance = TOLERANCES[model.layers[0].precision]
    np.testing.assert_allclose(output, values[-1], rtol=0, atol=tolerance)
    for found, expected in zip(model.split_state(states), expected_states, strict=True):
        for name in expected:
            np.testing.assert_allclose(found[name], expected[name], rtol=0, atol=2 * tolerance, err_msg=name)
    return pipeline, x, values[-1]


CASES = [
    ("int8", (70, 45, 130), {"peephole": True, "projection_bias": False, "idle_steps": 1}),
    ("int8", (33, 37), {"cifg": True, "cell_clip": 0.7}),
    ("fp16", (20, 42), {"idle_steps": 2}),
    ("fp32", (48, 70, 44), {}),
    ("int8-weights", (35, 123, 132), {"cifg": True, "peephole": True}),
]


@pytest.mark.parametrize(
    ("precision", "sizes", "options"),
    [pytest.param(*case, marks=[pytest.mark.slow] * (index > 0)) for index, case in enumerate(CASES)],
)
def test_an_lstm_step(all_wide, precision, sizes, options):
    rng = np.random.default_rng(0)
    if precision == "int8":
        layer = random_integer_lstm(rng, *sizes, **options)
    else:
        layer = random_float_lstm(rng, *sizes, precision=precision, **options)
    pipeline, x, expected = check_steps(all_wide, Model([layer]), sessions=139)
    if precision == "int8":
        return
    spoiled = x[:, :1].copy()
    spoiled[77, 0, 3] = np.nan if precision == "fp32" else 1e6
    _, finite = pipeline.run(np.full(139, FRESH_ROW), pipeline.pool.allocate(139), spoiled)
    assert np.flatnonzero(~finite).tolist() == [77]
    if pipeline.narrow.input:
        narrow = pipeline.batch(128, 1, True, True)
        narrow.source[:], narrow.target[:], narrow.input[:] = FRESH_ROW, pipeline.pool.allocate(128), x[:128, :1]
        narrow.launch()
        narrow.wait()
        np.testing.assert_allclose(narrow.output, expected[:128, :1], rtol=0, atol=5e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "cells"), [("int8", 75), ("fp16", 75), ("fp16", 515), ("fp32", 75)])
def test_the_larger_shapes(all_wide, monkeypatch, precision, cells):
    monkeypatch.setattr(wide, "_BUSY_SHARE", 0)
    rng = np.random.default_rng(0)
    if precision == "int8":
        layer = random_integer_lstm(rng, 144, cells, 50)
    else:
        layer = random_float_lstm(rng, 72, cells, 50, precision=precision)
    pipeline, _, _ = check_steps(all_wide, Model([layer]), sessions=139, steps=2)
    assert pipeline._runner.plan(139, 1)[0].variant.defines["GROUP_CHANNELS"] == (256 if cells > 512 else 128)


def test_an_integer_dense_layer(all_wide):
    rng = np.random.default_rng(0)
    check_steps(all_wide, Model([random_integer_dense(rng, Signal(250, "uint8", 0.02, 100), 133)]), 131, steps=1)


@pytest.mark.slow
def test_a_convolution_and_a_fault(all_wide):
    rng = np.random.default_rng(0)
    tensors = {"weights": random_matrix(rng, (150, 3, 20), "fp16"), "bias": random_vector(rng, 150)}
    conv = Conv1d(input=Signal(80), output=Signal(600), tensors=tensors, pad_before=2, activation="relu")
    pipeline, x, _ = check_steps(all_wide, Model([conv]), 65, steps=1)
    x[64, 0, :] = 3e38
    with pytest.raises(InvalidInput, match="NaN or infinity"):
        pipeline.infer(x)


@pytest.mark.parametrize("precision", ["int8", pytest.param("fp32", marks=pytest.mark.slow)])
def test_warps_share_the_depth_when_there_are_few_rows(device, monkeypatch, precision):
    monkeypatch.setattr(gemm, "_SPLIT_BYTES", 0)
    if device.family.is_cpu:
        device = Device(replace(device.info, compute_units=64), "portable")
    rng = np.random.default_rng(0)
    layer = random_integer_dense(rng, Signal(330, "int8", 0.02, 3), 70)
    if precision == "fp32":
        layer = FloatDense(input=Signal(330), output=Signal(70), tensors={"weights": random_matrix(rng, (70, 330))})
    pipeline, blocks = Pipeline(device, model := Model([layer]), precompile=False), set()
    for rows in (3, 9 * device.info.compute_units // 4):
        (launch,) = pipeline._runner.plan(1, rows)
        assert launch.variant.defines["SPLITS"] > 1
        blocks.add(launch.variant)
        x = model.encode(rng.normal(0, 0.5, (1, rows, 330)))
        np.testing.assert_allclose(pipeline.infer(x), reference.run(model, x), rtol=0, atol=TOLERANCES[precision])
    assert len(blocks) == 2


@pytest.mark.parametrize("dense", [False, True])
def test_a_large_batch_crosses_the_bus_in_parts(all_wide, monkeypatch, dense):
    """The LSTM's two launches both go part by part. A third launch waits for all parts."""
    monkeypatch.setattr(batch, "_PART_BYTES", 1 << 12)
    all_wide.shares_memory = all_wide.reaches_host = False
    rng = np.random.default_rng(0)
    layer = random_integer_lstm(rng, 32, 24, 20)
    model = Model([layer, *[random_integer_dense(rng, layer.output, 50)] * dense])
    pipeline, x = Pipeline(all_wide, model, rows=2048, precompile=False), random_codes(rng, (700, 1, 32))
    np.testing.assert_array_equal(pipeline.infer(x), reference.run(model, x))
    assert pipeline.batch(700, 1)._part_steps == 256


def test_a_large_gemm_is_right_however_its_input_is_copied(all_wide, monkeypatch):
    monkeypatch.setattr(batch, "_PART_BYTES", 1 << 13)
    monkeypatch.setattr(calls, "_THREAD_BYTES", 1 << 13)
    monkeypatch.setattr(staging, "_UNSTAGED_BYTES", 0)
    all_wide.shares_memory = False
    rng, size = np.random.default_rng(0), 64 if all_wide.info.kind == "cpu" else 2048
    stage = FixedPointStage(multiplier=1 << 30, exponent=-11, zero_point=5)
    spec = GemmSpec(random_codes(rng, (size, size + 3)), a_zero_point=3, stage=stage)
    multiply = Gemm(spec, all_wide)
    for direct, threaded in product((0, 1 << 30), repeat=2):
        monkeypatch.setattr(calls, "_DIRECT_BYTES", direct)
        monkeypatch.setattr(calls, "_THREADED_BYTES", threaded)
        a = random_codes(rng, (803, size))
        np.testing.assert_array_equal(multiply(a), reference.gemm(spec, a))


def test_a_gemm_s_result_stays_as_it_is_while_any_view_of_it_lives(device):
    device = copy.copy(device)
    device.shares_memory, rng = False, np.random.default_rng(0)
    spec = GemmSpec(random_codes(rng, (16, 300)))
    multiply, inputs = Gemm(spec, device), random_codes(rng, (6, 900, 16))
    assert len({multiply(a).ctypes.data for a in inputs}) == 1
    views = [multiply(a)[::7].T for a in inputs]
    del multiply
    for view, a in zip(views, inputs, strict=True):
        np.testing.assert_array_equal(view, reference.gemm(spec, a)[::7].T)
