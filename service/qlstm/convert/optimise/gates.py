"""Reads the gates of an unrolled cell as matrices."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qlstm.convert.optimise.patterns import Sum, expand, maker, number, operands, uniform, unscaled
from qlstm.model import Array, Conv1d, FloatDense, Tensor
from qlstm.model.draft import Draft
from qlstm.model.wiring import element_of, source_of


class Gate(NamedTuple):
    sum: Sum
    slope: float  # 0 for a sigmoid


@dataclass
class Affine:
    """The gates' sums in one row of a cell, as `weights @ columns + bias`."""

    columns: Array
    weights: Array
    bias: Array
    steps: Array  # the scale of each weight that was int8, else 0

    def take(self, labels: Array) -> tuple[Array, Array]:
        """The weights and steps of these labels, which are columns no more. Those that were none have zeros."""
        taken = np.zeros((len(self.weights), len(labels))), np.zeros((len(self.weights), len(labels)))
        columns, places = np.nonzero(self.columns[:, None] == labels)
        taken[0][:, places], taken[1][:, places] = self.weights[:, columns], self.steps[:, columns]
        rest = ~np.isin(self.columns, labels)
        self.columns, self.weights, self.steps = self.columns[rest], self.weights[:, rest], self.steps[:, rest]
        return taken


def read_gate(
    draft: Draft, labels: Array, times: float = 1, plus: float = 0, whole: Array | None = None
) -> Gate | None:
    """Reads `times * labels + plus` as a sigmoid or a hard one. 1 minus a gate is the gate of the negated sum."""
    labels, factors, shifts = unscaled(draft, labels)
    factor, shift = times * uniform(factors), times * uniform(shifts) + plus
    if found := operands(draft, labels, "Sigmoid"):
        low, high, slope, offset = 0.0, 1.0, 0.0, 0.0
    elif found := operands(draft, labels, "HardSigmoid"):
        low, high, slope, offset = 0.0, 1.0, number(found[1]), number(found[2])
    elif found := operands(draft, labels, "Clip"):
        low, high, slope, offset = number(found[1]), number(found[2]), 1.0, 0.0
    else:
        return None
    ends = sorted([factor * low + shift, factor * high + shift])
    if not np.allclose(ends, [0, 1], rtol=0, atol=1e-6) or not low < high or not np.isfinite(slope + offset):
        return None
    if slope <= 0 and len(found) > 1:
        return None
    terms, total = expand(draft, found[0], whole)
    total = total + ((factor * offset + shift - 0.5) / (factor * slope) if slope else 0)
    sign = np.sign(factor)
    return Gate(Sum([(x, sign * each) for x, each in terms], sign * total), float(np.float32(abs(factor) * slope)))


def _matrix(draft: Draft, labels: Array) -> FloatDense | Conv1d | None:
    """The layer that gives these labels, if it only multiplies each of its rows by a matrix."""
    layer = maker(draft, labels)
    if not isinstance(layer, FloatDense | Conv1d) or layer.activation != "none":
        return None
    if isinstance(layer, FloatDense):
        return layer
    kernel = layer.tensors["weights"].values.shape[1]
    return layer if kernel == layer.stride == 1 and not layer.pad_before + layer.pad_after else None


def cell_rows(draft: Draft, sums: list[Sum]) -> Array | None:
    """The places [rows, cells] of the values that each row of a cell has, going by the first matrix."""
    for labels, _ in sums[0].terms:
        if layer := _matrix(draft, labels):
            row = element_of(labels) // len(layer.tensors["weights"].values)
            counts = np.unique(row, return_counts=True)[1]
            return np.argsort(row, kind="stable").reshape(len(counts), -1) if np.ptp(counts) == 0 else None
    return None


def read_affine(draft: Draft, sums: list[Sum], places: Array) -> Affine | None:
    """Follows each term down to its first matrix. None if one of those is read at several of its rows."""
    blocks, bias = [], np.concatenate([each.shift[places] for each in sums])
    for index, each in enumerate(sums):
        rows = np.arange(len(places)) + index * len(places)
        for labels, factor in ((labels[places], factor[places, None]) for labels, factor in each.terms):
            if (layer := _matrix(draft, labels)) is None:
                blocks.append((rows, labels, np.diag(factor[:, 0]), np.zeros_like(factor)))
                continue
            tensor = layer.tensors["weights"]
            outputs, scales = len(tensor.values), 0 if tensor.scale is None else tensor.scales
            row, channel = np.divmod(element_of(labels), outputs)
            if np.ptp(row):
                return None
            reads = draft.reads[int(source_of(labels[0]))].reshape(-1, tensor.values[0].size)[row[0]]
            steps = np.broadcast_to(scales, outputs)[channel, None] * np.abs(factor)
            blocks.append((rows, reads, tensor.real().reshape(outputs, -1)[channel] * factor, steps))
            bias[rows] += layer.tensors["bias"].values[channel] * factor[:, 0] if "bias" in layer.tensors else 0
    columns = np.unique(np.concatenate([block[1] for block in blocks]))
    weights, steps = np.zeros((2, len(bias), len(columns)))
    for rows, reads, values, step in blocks:
        where = rows[:, None], np.searchsorted(columns, reads)
        np.add.at(weights, where, values)
        steps[where] = step
    return Affine(columns, weights, bias, steps)


def stored(matrices: dict[str, tuple[Array, Array]], **vectors: Array) -> dict[str, Tensor]:
    """A cell's tensors. Each matrix is given as weights and steps, and all stay int8 if all have one scale a row."""
    codes = {}
    for name, (weights, steps) in matrices.items():
        scale = steps.max(axis=1, keepdims=True)
        if scale.all() and np.abs(values := weights / scale).max() < 127.5 and np.allclose(values, np.rint(values)):
            codes[name] = Tensor(np.rint(values).astype(np.int8), scale[:, 0].astype(np.float32))
    floats = {name: Tensor(weights.astype(np.float32)) for name, (weights, _) in matrices.items()}
    kept = {name: Tensor(values.astype(np.float32)) for name, values in vectors.items() if values.any()}
    return (codes if len(codes) == len(floats) else floats) | kept
