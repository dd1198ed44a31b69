"""Low-precision GEMM on the device against the reference."""

import numpy as np
import pytest

import qlstm
from qlstm import reference
from qlstm.errors import InvalidInput
from qlstm.model import FixedPointStage, FloatStage, GemmSpec, IntegerStage
from random_models import random_codes

pytestmark = pytest.mark.exactness


def fixed_point(rng, columns, exponents, **fields):
    multipliers = rng.integers(2**30, 2**31, columns)
    return FixedPointStage(multiplier=multipliers, exponent=rng.integers(*exponents, columns), **fields)


# a's type, b's type, whether b has a zero point, K, N, and the stage.
CASES = {
    "sums": ("uint8", "uint8", True, 67, 35, lambda rng, n: None),
    "deep sums": ("int8", "int8", True, 11_000, 5, lambda rng, n: None),
    "per channel": ("uint8", "int8", False, 64, 300, lambda rng, n: fixed_point(rng, n, (-12, -8), zero_point=-7)),
    "int16": ("int8", "int8", True, 3, 64, lambda rng, n: fixed_point(rng, n, (-31, 24), dtype="int16")),
    "integer": (
        *("uint8", "uint8", True, 20, 18),
        lambda rng, n: IntegerStage(
            offset=9000, multiplier=rng.integers(1, 9, n), right_shift=11, dtype="uint8", min=3, max=200
        ),
    ),
    "float": ("int8", "int8", False, 5, 7, lambda rng, n: FloatStage(multiplier=rng.choice([0.5, 0.003], n), offset=3)),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_matches_the_reference(each_device, case):
    a_dtype, b_dtype, offset_b, depth, columns, stage = case
    rng = np.random.default_rng(depth)
    spec = GemmSpec(
        random_codes(rng, (depth, columns), b_dtype),
        a_dtype,
        a_zero_point=int(random_codes(rng, (), a_dtype)),
        b_zero_point=int(random_codes(rng, (), b_dtype)) if offset_b else 0,
        bias=rng.integers(-5000, 5000, columns),
        stage=stage(rng, columns),
    )
    gemm = qlstm.Gemm(spec, each_device)
    for batch in [(), (3, 3 * each_device.info.compute_units + 1, 3)]:
        a = random_codes(rng, (*batch, depth), a_dtype)
        result = gemm(a)
        assert result.dtype == spec.output_dtype
        np.testing.assert_array_equal(result, reference.gemm(spec, a.reshape(-1, depth)).reshape(*batch, columns))


def test_ties_round_twice(each_device):
    """Every small sum meets every shift, which covers both roundings' ties on both sides of zero."""
    exponents = np.arange(-8, 2)
    stage = FixedPointStage(multiplier=2**30, exponent=exponents, dtype="int16")
    spec = GemmSpec(np.ones((1, len(exponents)), np.int8), stage=stage)
    a = np.arange(-128, 128, dtype=np.int8)[:, None]
    np.testing.assert_array_equal(qlstm.Gemm(spec, each_device)(a), reference.gemm(spec, a))


def test_wrong_input_is_named(device):
    with pytest.raises(InvalidInput, match=r"a is uint8 \[2, 3\]; expected int8 \[..., 3\]"):
        qlstm.Gemm(GemmSpec(np.ones((3, 2), np.int8)), device)(np.ones((2, 3), np.uint8))
