"""The integer LSTM's layer norm."""

import numpy as np
from numpy.typing import ArrayLike

from qlstm.model import Array
from qlstm.model.fixedpoint import Multiplier, multiply32, rescale, rounding_shift, saturate

_ONE = 1 << 28  # Newton's iteration runs in Q3.28
_HALF_ROOT_TWO = 1518500250  # in Q0.31


def inverse_sqrt(values: ArrayLike) -> tuple[Array, Array]:
    """The mantissas and exponents of 1 / sqrt(value)."""
    original = np.asarray(values, np.int64)
    v = np.maximum(original, 2)
    shift = np.full_like(v, 11)
    while (large := v >= 1 << 29).any():
        v, shift = np.where(large, v >> 2, v), shift + large
    while (small := v < 1 << 27).any():
        v, shift = np.where(small, v << 2, v), shift - small

    half = rounding_shift(v >> 1, 1)
    y = np.full_like(v, _ONE)
    for _ in range(5):
        cube = saturate(64 * multiply32(multiply32(y, y), y), 32)
        y = saturate(8 * (multiply32(3 * _ONE // 2, y) - multiply32(half, cube)), 32)
    mantissa = multiply32(y, _HALF_ROOT_TWO) << np.maximum(-shift, 0)
    return np.where(original <= 1, 2**31 - 1, mantissa), np.where(original <= 1, 0, -np.maximum(shift, 0))


def layer_norm(values: Array, weights: Array, bias: Array, multiplier: Multiplier, variance_floor: int) -> Array:
    """Normalize int16 `values` over their last axis, to Q3.12. `multiplier` is the scale of `weights`."""
    a = values.astype(np.int64)
    count = a.shape[-1]
    mean = _truncating_divide(1024 * a.sum(axis=-1, keepdims=True), count)
    # 2^20 // count floors, so the variance is low unless count is a power of two. LiteRT's is too.
    variance = _truncating_divide((a * a).sum(axis=-1, keepdims=True) * (2**20 // count) - mean * mean, 2**20)
    variance = np.where(variance < 1, variance_floor, variance)
    weighted = rescale(1024 * a - mean, *inverse_sqrt(variance)) * weights + bias
    return saturate(rescale(rounding_shift(weighted, 10), multiplier.mantissa, multiplier.exponent + 12), 16)


def _truncating_divide(values: Array, divisor: int) -> Array:
    quotient: Array = np.sign(values) * (np.abs(values) // divisor)
    return quotient
