"""A histogram of float32 values that needs no range beforehand, and the 8-bit range that suits it best."""

import numpy as np

from qlstm.model import Array

Range = tuple[float, float]

# A value's bin is its sign, its exponent and 6 bits of its mantissa, so a bin is at most 1.6% wide.
_SHIFT = 17
_BINS = 1 << (32 - _SHIFT)
_FRACTIONS = np.geomspace(1, 1 / 64, 49)


def peak(bounds: Range) -> float:
    return max(-bounds[0], bounds[1])


class Histogram:
    def __init__(self) -> None:
        self._counts = np.zeros(_BINS, np.int64)
        self._low = self._high = 0.0

    def add(self, values: Array) -> None:
        flat = np.ascontiguousarray(values, np.float32).ravel()
        self._counts += np.bincount(flat.view(np.uint32) >> _SHIFT, minlength=_BINS)
        self._low, self._high = min(self._low, float(flat.min())), max(self._high, float(flat.max()))

    @property
    def extremes(self) -> Range:
        """The lowest and highest value, widened to take in zero."""
        return self._low, self._high

    def least_error_range(self) -> Range:
        """The range whose 256 codes give the least squared error: a rare outlier is clipped, not given every code."""
        bins = np.flatnonzero(self._counts)
        centres = ((bins << _SHIFT) + (1 << (_SHIFT - 1))).astype(np.uint32).view(np.float32).astype(np.float64)
        lows, highs = self._low * _FRACTIONS[:, None], self._high * _FRACTIONS[:, None]
        counts = self._counts[bins]
        below = np.square(np.maximum(lows - centres, 0)) @ counts
        above = np.square(np.maximum(centres - highs, 0)) @ counts
        # Zero has an exact code, so a ReLU's zeros cost nothing.
        rounding = np.square((highs.T - lows) / 255) / 12 * counts[bins % (_BINS // 2) > 0].sum()
        low, high = np.unravel_index(np.argmin(below[:, None] + above + rounding), rounding.shape)
        return float(lows[low, 0]), float(highs[high, 0])
