"""The integer primitives and the 16-bit activation tables of docs/numerics.md, on arrays."""

import math
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qlstm.errors import InvalidModel
from qlstm.model.signal import Array, as_float32

# exp(-2^(j-2)) in Q0.15; the factors after these are 0.
_EXP_FACTORS = (25520, 19875, 12055, 4435, 600, 11, 0, 0, 0)


class Multiplier(NamedTuple):
    """The real number `mantissa * 2^(exponent - 31)`."""

    mantissa: int
    exponent: int


def decompose(real: float | np.floating) -> Multiplier:
    rounded = as_float32(real)
    if not math.isfinite(rounded):
        raise InvalidModel(f"a ratio of scales is {rounded}; expected scales whose ratios fit float32")
    fraction, exponent = math.frexp(rounded)
    return Multiplier(0, 0) if exponent < -31 else Multiplier(int(fraction * 2**31), exponent)


def _wide(values: ArrayLike) -> Array:
    return np.asarray(values, np.int64)


def clamp(values: ArrayLike, low: int, high: int) -> Array:
    """For one step's values, `numpy.clip` takes several times as long."""
    return _wide(np.minimum(np.maximum(_wide(values), low), high))


def saturate(values: ArrayLike, bits: int) -> Array:
    return clamp(values, -(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def rounding_shift(values: ArrayLike, shift: ArrayLike) -> Array:
    """Divide by 2^shift; ties go away from zero."""
    x, n = _wide(values), _wide(shift)
    return _wide(np.sign(x) * ((np.abs(x) + ((1 << n) >> 1)) >> n))


def multiply16(a: ArrayLike, b: ArrayLike) -> Array:
    return saturate((_wide(a) * _wide(b) + (1 << 14)) >> 15, 16)


def multiply32(a: ArrayLike, b: ArrayLike) -> Array:
    return saturate((_wide(a) * _wide(b) + (1 << 30)) >> 31, 32)


def rescale(values: ArrayLike, mantissa: ArrayLike, exponent: ArrayLike) -> Array:
    """Multiply by `mantissa * 2^(exponent - 31)`, with gemmlowp's two roundings."""
    e = _wide(exponent)
    # Any shift past 31 saturates as one of 31 does, and stopping there keeps it inside 64 bits.
    raised = saturate(saturate(values, 32) << clamp(e, 0, 31), 32)
    return rounding_shift(multiply32(raised, mantissa), np.maximum(-e, 0))


def _exp_of_negative(a: Array, integer_bits: int) -> Array:
    quarter = 1 << (13 - integer_bits)
    rest = (a & (quarter - 1)) - quarter
    z = (rest << integer_bits) + 4096
    z2 = multiply16(z, z)
    series = rounding_shift(multiply16(rounding_shift(multiply16(z2, z2), 2) + multiply16(z2, z), 10923) + z2, 1)
    y = saturate(28918 + multiply16(28918, z + series), 16)
    quarters = (rest - a) // quarter
    for bit, factor in enumerate(_EXP_FACTORS):
        y = np.where((quarters >> bit) & 1, multiply16(y, factor), y)
    return np.where(a == 0, 32767, y)


def _one_over_one_plus(y: Array) -> Array:
    half = (y + 32768) >> 1
    z = 23130 + multiply16(half, -15420)
    for _ in range(3):
        z = z + saturate(4 * multiply16(z, 8192 - multiply16(half, z)), 16)
    return _wide(z)


def _frozen_table(values: Array) -> Array:
    table = values.astype(np.int16)
    table.flags.writeable = False
    return table


@cache
def sigmoid_table() -> Array:
    """Sigmoid from Q3.12 to Q0.15; the entry for `a` is at `a + 32768`."""
    a = np.arange(-32768, 32768)
    positive = saturate(2 * _one_over_one_plus(_exp_of_negative(-np.abs(a), 3)), 16)
    return _frozen_table(np.select([a > 0, a < 0], [positive, 32767 - positive], 16384))


@cache
def tanh_table(integer_bits: int) -> Array:
    """Tanh from int16 with `integer_bits` to Q0.15; the entry for `a` is at `a + 32768`."""
    a = np.arange(-32768, 32768)
    half_sigmoid = _one_over_one_plus(_exp_of_negative(-np.abs(a), integer_bits + 1))
    return _frozen_table(np.sign(a) * saturate(4 * (half_sigmoid - 8192), 16))


def sigmoid(a: ArrayLike) -> Array:
    return _wide(sigmoid_table()[_wide(a) + 32768])


def tanh(a: ArrayLike, integer_bits: int) -> Array:
    return _wide(tanh_table(integer_bits)[_wide(a) + 32768])
