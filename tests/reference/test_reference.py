"""The reference against the check values of docs/numerics.md, exact Python integers and the real functions."""

import zlib

import numpy as np
import pytest

from qlstm import reference
from qlstm.errors import InvalidInput
from qlstm.model import (
    FixedPointStage,
    FloatStage,
    GemmSpec,
    IntegerActivation,
    IntegerSoftmax,
    IntegerStage,
    Signal,
    fixedpoint,
)
from qlstm.reference.layer_norm import inverse_sqrt
from random_models import random_codes, random_integer_lstm

TANH_CRCS = (0xA348DAF8, 0xC979DD1D, 0x742F59B7, 0x70B28DFE, 0x215077B2, 0x3A695108, 0x32E074AE)


def crc(table):
    return zlib.crc32(table.astype("<i2").tobytes())


def test_table_checksums():
    assert crc(fixedpoint.sigmoid_table()) == 0x89B3F38E
    assert tuple(crc(fixedpoint.tanh_table(bits)) for bits in range(7)) == TANH_CRCS


def test_check_values():
    assert inverse_sqrt(1) == (2**31 - 1, 0)
    assert inverse_sqrt(2) == (1518498372, 0)
    assert inverse_sqrt(10**6) == (274877901, -7)
    assert fixedpoint.decompose(0.007) == (1924145408, -7)
    assert fixedpoint.decompose(2.0**-33) == (0, 0)
    assert fixedpoint.tanh(1, 0) == -8


def test_inverse_sqrt_over_its_whole_range():
    values = np.geomspace(2, 2**31 - 1, 2000).astype(np.int64)
    mantissas, exponents = inverse_sqrt(values)
    np.testing.assert_allclose(mantissas * 2.0 ** (exponents - 31), values**-0.5, rtol=1e-5)


def test_rounding_and_saturation():
    assert fixedpoint.rounding_shift([-3, -1, 1, 3], 1).tolist() == [-2, -1, 1, 2]
    assert fixedpoint.multiply32([-3, -1, 1, 3], 2**30).tolist() == [-1, 0, 1, 2]
    assert fixedpoint.multiply16(-32768, -32768) == 32767
    assert fixedpoint.rescale(1, 2**30, -1) == 1  # a quarter rounded twice; rounded once it would be 0
    assert fixedpoint.rescale([2**30, -(2**30)], 2**30, 40).tolist() == [2**30, -(2**30)]


def test_sums_are_exact_up_to_the_limit_of_int32():
    depth = 2**31 // 255**2
    spec = GemmSpec(np.full((depth, 1), 255, np.uint8), "uint8", a_zero_point=255)
    assert reference.gemm(spec, np.zeros(depth, np.uint8)).tolist() == [-255 * 255 * depth]


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [("int8", "int8"), ("uint8", "uint8"), ("uint8", "int8")])
def test_gemm_sums(a_dtype, b_dtype):
    rng = np.random.default_rng(0)
    a, b = random_codes(rng, (2, 3, 37), a_dtype), random_codes(rng, (37, 5), b_dtype)
    bias, b_zero_point = rng.integers(-9999, 9999, 5), 21 if a_dtype == b_dtype else 0
    sums = reference.gemm(GemmSpec(b, a_dtype, 100, b_zero_point, bias), a)
    assert sums.dtype == np.int32
    assert sums.tolist() == ((a.astype(object) - 100) @ (b.astype(object) - b_zero_point) + bias).tolist()


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        (FixedPointStage(multiplier=2**30, exponent=0, zero_point=10), [-128, 8, 13, 127]),
        (FixedPointStage(multiplier=2**30, exponent=[1, -1, 2, 7], dtype="int16"), [-1000, -1, 10, 32767]),
        (IntegerStage(offset=2, multiplier=[1, 3, 3, 1], right_shift=1, min=-100, max=90), [-100, -5, 10, 90]),
        (FloatStage(multiplier=0.5), [-128, -3, 3, 127]),
        (FloatStage(multiplier=[3e38, 0.5, 0.5, 3e38], offset=10, dtype="uint8"), [0, 8, 13, 255]),
    ],
)
def test_output_stages(stage, expected):
    spec = GemmSpec(np.zeros((1, 4), np.int8), bias=np.array([-1000, -5, 5, 1000]), stage=stage)
    output = reference.gemm(spec, np.zeros(1, np.int8))
    assert (output.dtype, output.tolist()) == (stage.dtype, expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_sigmoid_and_softmax_are_the_real_functions_rounded(dtype):
    source, result = Signal(11, dtype, 0.05, 100), Signal(11, "uint8", 1 / 255, 0)
    codes = random_codes(np.random.default_rng(1), (3, 200, 11), dtype)
    exponentials = np.exp(source.dequantize(codes).astype(np.float64))
    for layer, real in [
        (IntegerActivation(input=source, output=result, function="sigmoid"), exponentials / (1 + exponentials)),
        (IntegerSoftmax(input=source, output=result), exponentials / exponentials.sum(-1, keepdims=True)),
    ]:
        assert np.abs(reference.run_layer(layer, codes)[0] - 255 * real).max() < 0.51


def test_chunks_and_rows_are_independent():
    rng = np.random.default_rng(2)
    layer = random_integer_lstm(rng, 5, 13, 6, peephole=True, layer_norm=True)
    input = random_codes(rng, (3, 10, 5))
    whole, final = reference.run_layer(layer, input)
    state, chunks = None, []
    for chunk in np.split(input[1:2], [1, 1, 7], axis=1):
        output, state = reference.run_layer(layer, chunk, state)
        chunks.append(output)
    np.testing.assert_array_equal(np.concatenate(chunks, axis=1), whole[1:2], strict=True)
    np.testing.assert_equal(state, {name: rows[1:2] for name, rows in final.items()})


def test_bad_arguments_are_named():
    layer = random_integer_lstm(np.random.default_rng(3), 5, 4)
    with pytest.raises(InvalidInput, match=r"input is int8 \[2, 5\]; expected int8 \[B, T, 5\]"):
        reference.run_layer(layer, np.zeros((2, 5), np.int8))
    with pytest.raises(InvalidInput, match=r"the state is empty; expected cell_state int16 \[2, 4\]"):
        reference.run_layer(layer, np.zeros((2, 1, 5), np.int8), {})
    with pytest.raises(InvalidInput, match=r"a is uint8 \[3\]; expected int8"):
        reference.gemm(GemmSpec(np.ones((3, 2), np.int8)), np.zeros(3, np.uint8))
