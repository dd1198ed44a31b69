"""The CPU kernels as a processor with fewer instructions than this one would get them."""

from dataclasses import replace

import numpy as np
import pytest

from qlstm import reference
from qlstm.engine import Device, Gemm, Pipeline
from qlstm.model import GemmSpec, Model
from random_models import random_codes, random_float_lstm, random_integer_dense, random_integer_lstm


class WithoutX86(Device):
    def _build(self, source, inline=False):
        return super()._build("#undef __AVX2__\n#undef __AVX512F__\n#undef __AVX512BW__\n" + source, inline)


def lesser(device, path):
    if device.info.kind != "cpu":
        pytest.skip("the device is no CPU")
    other = (WithoutX86 if path == "generic" else Device)(device.info, "cpu")
    lanes, slots = (16, 4) if path == "avx512" else (8, 2)
    other.family = replace(other.family, lanes=lanes, slot_choices=(1, slots), defines={"VNNI": False})
    return other


def run_both(device, model):
    x = model.encode(np.random.default_rng(0).normal(0, 0.6, (9, 3, model.input.size)))
    return Pipeline(device, model, rows=32, precompile=False).infer(x), reference.run(model, x)


@pytest.mark.parametrize("path", ["avx512", "avx2", "generic"])
def test_integer_layers(device, path):
    rng = np.random.default_rng(1)
    layer = random_integer_lstm(rng, 37, 45, 21, peephole=True, layer_norm=True)
    model = Model([layer, random_integer_dense(rng, layer.output, 43)])
    np.testing.assert_array_equal(*run_both(lesser(device, path), model))


@pytest.mark.parametrize("path", ["avx512", "avx2"])
@pytest.mark.parametrize("lowest", [-127, -128])
def test_extreme_codes_saturate_no_product(device, path, lowest):
    rng = np.random.default_rng(3)
    a, b = rng.choice(np.int8([-128, 127, 0]), (9, 64)), rng.choice(np.int8([lowest, 127]), (64, 32))
    np.testing.assert_array_equal(Gemm(GemmSpec(b), lesser(device, path))(a), a.astype(int) @ b)


@pytest.mark.parametrize("patience", [1 << 30, 1], ids=["patient", "giving up"])
def test_cores_share_a_long_sequence(device, patience):
    if device.kernels != "cpu":
        pytest.skip("the device is no CPU")
    device, rng = Device(device.info), np.random.default_rng(6)
    device.family = replace(device.family, defines={**device.family.defines, "PATIENCE": patience})
    model = Model([random_integer_lstm(rng, 50, 700, 210, peephole=True, layer_norm=True)])
    pipeline, x = Pipeline(device, model, rows=2, precompile=False), random_codes(rng, (1, 9, 50))
    assert pipeline._runner.plan(1, 9)[-1].groups == min(device.info.compute_units, 3)
    np.testing.assert_array_equal(pipeline.infer(x), reference.run(model, x))
    assert bool(device.team_stalls) == (patience == 1 and device.info.compute_units > 1)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_float_layers_in_eight_lanes(device, precision):
    layer = random_float_lstm(np.random.default_rng(2), 37, 45, 21, layer_norm=True, precision=precision)
    np.testing.assert_allclose(*run_both(lesser(device, "avx2"), Model([layer])), rtol=0, atol=1e-5)
