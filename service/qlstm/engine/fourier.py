"""A real Fourier transform as stages of a fused kernel: a complex transform of half the points, then a mixing stage."""

import numpy as np

from qlstm.engine.schedule import FunctionCall, Schedule
from qlstm.model import Array
from qlstm.model.wiring import constant_labels

_FEWEST_POINTS = 64  # With fewer points, a matrix product is quicker.


def has_fast_transform(points: int) -> bool:
    return points >= _FEWEST_POINTS and not points & (points - 1)


def forward(schedule: Schedule, signal: Array) -> Array:
    """From the labels [row, point] to those of [row, bin, real and imaginary]."""
    half = signal.shape[1] // 2
    transformed = _transform(schedule, signal.reshape(-1, half, 2).swapaxes(1, 2), -1).swapaxes(1, 2)
    bins = np.arange(half + 1)
    weights = _weights(*_mixing(bins, half))
    weights[[0, half], 1] = 0  # Those two bins are real.
    return _mix(schedule, transformed[:, bins % half], transformed[:, -bins % half], weights, planar=False)


def inverse(schedule: Schedule, spectrum: Array) -> Array:
    """From the labels [row, bin, real and imaginary] to those of [row, point]."""
    half = spectrum.shape[1] - 1
    bins = np.arange(half)
    weights = _weights(*np.conj(_mixing(bins, half))) / half
    weights[0, :, 1::2] = 0  # The imaginary parts of the first and the last bin do not count.
    packed = _mix(schedule, spectrum[:, bins], spectrum[:, half - bins], weights, planar=True)
    return _transform(schedule, packed, 1).swapaxes(1, 2).reshape(len(spectrum), -1)


def _mixing(bins: Array, half: int) -> Array:
    """The factors of a bin of the complex transform, and of its mirror's conjugate."""
    turned = 1j * np.exp(-1j * np.pi * bins / half)
    return np.array([1 - turned, 1 + turned]) / 2


def _weights(own: Array, mirrored: Array) -> Array:
    """[bin, part of the result, part of the bin and of its mirror]"""
    real = [own.real, -own.imag, mirrored.real, mirrored.imag]
    imaginary = [own.imag, own.real, mirrored.imag, -mirrored.real]
    return np.array([real, imaginary]).transpose(2, 0, 1)


def _mix(schedule: Schedule, own: Array, mirrored: Array, weights: Array, *, planar: bool) -> Array:
    """Gives [row, bin, part] or, if `planar`, [row, part, bin]."""
    values = np.concatenate([own, mirrored], axis=2)[:, :, None]
    values, factors = np.broadcast_arrays(values, constant_labels(weights.astype(np.float32)).reshape(weights.shape))
    if planar:
        values, factors = values.swapaxes(1, 2), factors.swapaxes(1, 2)
    operands = [each[..., term] for term in range(4) for each in (values, factors)]
    return schedule.pointwise("WEIGHTED_SUM", operands).labels.reshape(operands[0].shape)


def _transform(schedule: Schedule, labels: Array, sign: int) -> Array:
    """The complex transform of rows that are given as [row, part, point]."""
    rows, _, points = labels.shape
    pairs, stages = np.arange(points // 2), points.bit_length() - 1
    source = schedule.in_work(labels)
    for stage in range(stages):
        angles = sign * 2 * np.pi * (pairs >> stage << stage) / points
        twiddles, result = np.array([np.cos(angles), np.sin(angles)], np.float32), schedule.work(labels.size)
        schedule.add(FunctionCall("BUTTERFLIES", result, source, twiddles, rows, len(pairs)), cost=8 * labels.size)
        source = result
    bit_reversed = np.arange(points).reshape([2] * stages).T.ravel()
    return result.labels.reshape(labels.shape)[..., bit_reversed]
