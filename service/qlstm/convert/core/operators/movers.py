"""The operators that only move data. They run on labels and on constants alike."""

import math
from typing import Any

import numpy as np

from qlstm.convert.core.operators.base import Ints, Labels, Operators, expect, padded
from qlstm.model import Array
from qlstm.model.wiring import constant_labels

_TO_THE_END = 1 << 20  # Exporters write a huge bound for a slice that has none.


class Movers(Operators):
    def Reshape(self, x: Labels, shape: Array, allowzero: int = 0) -> Array:
        return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(shape)])

    def Flatten(self, x: Labels, axis: int = 1) -> Array:
        return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))

    def Squeeze(self, x: Labels, axes: Ints | None = None) -> Array:
        return x.squeeze(None if axes is None else tuple(np.ravel(axes)))

    def Unsqueeze(self, x: Labels, axes: Ints) -> Array:
        return np.expand_dims(x, tuple(np.ravel(axes)))

    def Transpose(self, x: Labels, perm: Ints | None = None) -> Array:
        return x.transpose(perm)

    def Expand(self, x: Labels, shape: Array) -> Array:
        return np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape)))

    def Tile(self, x: Labels, repeats: Array) -> Array:
        return np.tile(x, repeats)

    def Trilu(self, x: Labels, k: Any = 0, upper: int = 1) -> Array:
        return np.triu(x, int(k)) if upper else np.tril(x, int(k))

    def Dropout(self, x: Labels, ratio: Any = 0, training_mode: Any = False, seed: int = 0) -> list[Array]:
        expect("training_mode", bool(training_mode and ratio), False)
        return [x, np.ones(x.shape, bool)]

    def Concat(self, *parts: Labels, axis: int) -> Array:
        if not self.folding:
            padding = sum(part.shape[axis] for part in parts if (self.tape.times(part) < 0).all())
            for part in parts:
                self.spans(part, axis, padding)
        return np.concatenate([part for part in parts if part.size] or parts, axis)

    def Split(self, x: Labels, split: Ints | None = None, axis: int = 0, num_outputs: int = 0) -> list[Array]:
        sizes = [-(-x.shape[axis] // self.outputs)] * self.outputs if split is None else split
        return np.split(x, np.cumsum(sizes)[:-1], axis)

    def Slice(self, x: Labels, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Array:
        for number, axis in enumerate(range(len(starts)) if axes is None else axes):
            start, end, size = int(starts[number]), int(ends[number]), x.shape[axis]
            for bound in (start, end):
                self.spans(x, axis, abs(bound) if not 0 <= bound <= size and abs(bound) < _TO_THE_END else 0)
            x = x[
                (slice(None),) * (axis % x.ndim)
                + (slice(max(start, -size), end, 1 if steps is None else steps[number]),)
            ]
        return x

    def Pad(
        self,
        x: Labels,
        pads: Ints,
        fill: Labels | None = None,
        axes: Any = None,
        mode: str = "constant",
        value: float = 0,
    ) -> Array:
        widths = np.zeros((x.ndim, 2), np.int64)
        widths[slice(None) if axes is None else axes] = np.reshape(pads, (2, -1)).T
        for axis, pair in enumerate(widths):
            self.spans(x, axis, np.abs(pair).max())
        default = value if self.folding else constant_labels(value)  # `value` is the `fill` of opsets before 11
        return padded(x, widths.tolist(), default if fill is None else fill.item(), mode)

    def Gather(self, x: Labels, indices: Array, axis: int = 0) -> Array:
        return np.take(x, indices, axis)

    def GatherElements(self, x: Labels, indices: Array, axis: int = 0) -> Array:
        return np.asarray(x[_along(indices, axis)])

    def GatherND(self, x: Labels, indices: Array, batch_dims: int = 0) -> Array:
        batches = np.indices(indices.shape[:-1], sparse=True)[:batch_dims]
        return np.asarray(x[(*batches, *np.moveaxis(indices, -1, 0))])

    def ScatterElements(self, x: Labels, indices: Array, new: Labels, axis: int = 0, reduction: str = "none") -> Array:
        return _scatter(x, _along(indices, axis), new, reduction)

    def ScatterND(self, x: Labels, indices: Array, new: Labels, reduction: str = "none") -> Array:
        return _scatter(x, tuple(np.moveaxis(indices, -1, 0)), new, reduction)

    def DepthToSpace(self, x: Labels, blocksize: int, mode: str = "DCR") -> Array:
        (batch, _, height, width), side = x.shape, blocksize
        blocks = x.reshape(batch, *((side, side, -1) if mode == "DCR" else (-1, side, side)), height, width)
        order = (0, 3, 4, 1, 5, 2) if mode == "DCR" else (0, 1, 4, 2, 5, 3)
        return blocks.transpose(order).reshape(batch, -1, height * side, width * side)

    def ReverseSequence(self, x: Labels, lengths: Array, batch_axis: int = 1, time_axis: int = 0) -> Array:
        steps, ends = np.arange(x.shape[time_axis]), lengths[:, None]
        order = np.moveaxis(np.where(steps < ends, ends - 1 - steps, steps), 0, batch_axis)
        return np.take_along_axis(x, np.expand_dims(order, tuple(range(2, x.ndim))), time_axis)


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)


def _scatter(x: Array, places: tuple[Array, ...], new: Array, reduction: str) -> Array:
    expect("reduction", reduction, "none")
    result = x.copy()
    result[places] = new
    return result
