"""The layers that lead to one tensor of an ONNX graph, and the folding of simple operators into them."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model import Array, Conv1d, FloatActivation, FloatDense, Layer, LayerNorm, Pad, Signal, Tensor, Transpose

MAX_MADE_WEIGHTS = 1 << 24  # in a matrix that stands for a selection or a scaling


def tensors(**values: Array | None) -> dict[str, Tensor]:
    with np.errstate(over="ignore"):
        return {name: Tensor(array.astype(np.float32)) for name, array in values.items() if array is not None}


def _weights_and_bias(layer: Layer) -> tuple[Array, Array]:
    weights = layer.tensors["weights"].values.astype(np.float64)
    return weights, layer.tensors["bias"].values if "bias" in layer.tensors else np.zeros(len(weights))


def _check_made(rows: int, columns: int) -> None:
    if rows * columns > MAX_MADE_WEIGHTS:
        raise InvalidModel(
            f"picking or scaling values here takes a {rows} x {columns} matrix; expected at most {MAX_MADE_WEIGHTS} "
            "weights. Do it before sending the input"
        )


@dataclass(frozen=True, eq=False)
class Chain:
    """Stands for `scale * layers(input) + shift`. The scale and shift wait for a layer to take them in."""

    layers: tuple[Layer, ...]
    scale: Array
    shift: Array
    integer: bool = False

    @classmethod
    def of(cls, layers: tuple[Layer, ...], size: int) -> Self:
        return cls(layers, np.ones(size), np.zeros(size))

    @property
    def size(self) -> int:
        return len(self.scale)

    @property
    def plain(self) -> bool:
        return bool((self.scale == 1).all() and not self.shift.any())

    @property
    def last(self) -> Layer | None:
        return self.layers[-1] if self.layers else None

    def then(self, kind: type[Layer], size: int, **fields: Any) -> "Chain":
        if self.integer:
            raise InvalidModel("computes with integers; expected float values, or token ids that go to an embedding")
        layer = kind(input=Signal(self.size), output=Signal(size), **fields)
        return Chain.of((*self.settled().layers, layer), size)

    def _with_last(self, **changes: Any) -> "Chain":
        layer = replace(self.layers[-1], **changes)
        return Chain.of((*self.layers[:-1], layer), layer.output.size)

    def _unscaled(self) -> "Chain":
        return replace(self, scale=np.ones(self.size), shift=np.zeros(self.size))

    def scaled(self, scale: Array, shift: Array) -> "Chain":
        chain = replace(self, scale=self.scale * scale, shift=self.shift * scale + shift)
        last = self.last
        linear = isinstance(last, LayerNorm) or (isinstance(last, FloatDense | Conv1d) and last.activation == "none")
        if last is None or not linear:
            return chain
        weights, bias = _weights_and_bias(last)
        if not chain._repeats_every(len(weights)):
            return chain
        scale, shift = chain.scale[: len(weights)], chain.shift[: len(weights)]
        return self._with_last(tensors=tensors(weights=(weights.T * scale).T, bias=bias * scale + shift))

    def _repeats_every(self, period: int) -> bool:
        return self.size % period == 0 and all(
            (values.reshape(-1, period) == values[:period]).all() for values in (self.scale, self.shift)
        )

    def settled(self) -> "Chain":
        """The same values with no scale or shift left waiting."""
        if self.plain:
            return self
        period = next(n for n in range(1, self.size + 1) if self._repeats_every(n))
        _check_made(period, period)
        weights = np.diag(self.scale[:period])
        return self._unscaled().dense(np.arange(self.size).reshape(-1, period), weights, self.shift[:period])

    def absorb(self, elements: Array, weights: Array, bias: Array) -> tuple["Chain", Array, Array]:
        """Rewrite a matrix over some of the chain's elements as one over its last layer's whole output."""
        whole = np.zeros((self.size, len(weights)))
        np.add.at(whole, elements, weights.T)
        return self._unscaled(), whole.T * self.scale, bias + self.shift @ whole

    def dense(self, elements: Array, weights: Array, bias: Array) -> "Chain":
        """Apply [outputs, inputs] weights at each position of `elements` [positions, inputs]."""
        if len(elements) > 1:
            return self.select(elements.ravel()).convolve(weights[:, None, :], bias)
        chain, weights, bias = self.absorb(elements[0], weights, bias)
        return chain.then(FloatDense, len(weights), tensors=tensors(weights=weights, bias=bias))

    def convolve(
        self, weights: Array, bias: Array, stride: int = 1, dilation: int = 1, pads: tuple[int, int] = (0, 0)
    ) -> "Chain":
        outputs, kernel, channels = weights.shape
        chain = self
        if self._repeats_every(channels) and not (any(pads) and self.shift.any()):
            bias = bias + weights.sum(axis=1) @ self.shift[:channels]
            chain, weights = self._unscaled(), weights * self.scale[:channels]
        positions = (self.size // channels + sum(pads) - dilation * (kernel - 1) - 1) // stride + 1
        return chain.then(
            Conv1d,
            positions * outputs,
            tensors=tensors(weights=weights, bias=bias if bias.any() else None),
            stride=stride,
            dilation=dilation,
            pad_before=pads[0],
            pad_after=pads[1],
        )

    def activated(self, function: str) -> "Chain":
        chain = self.settled()
        if isinstance(chain.last, FloatDense | Conv1d) and chain.last.activation == "none":
            return chain._with_last(activation=function)
        return chain.then(FloatActivation, self.size, function=function)

    def select(self, elements: Array) -> "Chain":
        """The chain whose output is these elements of this one's, in this order."""
        if np.array_equal(elements, np.arange(self.size)):
            return self
        unscaled = self._unscaled()
        chain = unscaled._trimmed(elements) or unscaled._transposed(elements)
        if chain is None:
            _check_made(len(elements), max(self.size, len(elements)))
            chain = unscaled.dense(elements[None], np.eye(len(elements)), np.zeros(len(elements)))
        return replace(chain, scale=self.scale[elements], shift=self.shift[elements])

    def _transposed(self, elements: Array) -> "Chain | None":
        if len(elements) != self.size or self.size < 2 or elements[1] < 1 or self.size % elements[1]:
            return None
        grid = np.arange(self.size).reshape(-1, elements[1])
        return self.then(Transpose, self.size, rows=len(grid)) if np.array_equal(grid.T.ravel(), elements) else None

    def _trimmed(self, elements: Array) -> "Chain | None":
        """Make the last layer compute only these elements, where it can."""
        last, output = self.last, Signal(len(elements))
        if np.array_equal(elements, np.arange(self.size)):
            return self
        if isinstance(last, FloatDense):
            weights, bias = _weights_and_bias(last)
            return self._with_last(output=output, tensors=tensors(weights=weights[elements], bias=bias[elements]))
        if not isinstance(last, Pad | Conv1d):
            return None
        channels = last.channels if isinstance(last, Pad) else len(last.tensors["weights"].values)
        start, stop = int(elements[0]) // channels, int(elements[-1]) // channels + 1
        if not np.array_equal(elements, np.arange(start * channels, stop * channels)):
            return None
        if isinstance(last, Conv1d):
            return self._trimmed_convolution(last, start, stop)
        before, after = last.before - start, stop - last.before - last.input.size // channels
        return self._with_last(output=output, before=before, after=after) if min(before, after) >= 0 else None

    def _trimmed_convolution(self, layer: Conv1d, start: int, stop: int) -> "Chain | None":
        weights, bias = _weights_and_bias(layer)
        _, kernel, channels = weights.shape
        length = layer.input.size // channels
        low = start * layer.stride - layer.pad_before
        high = (stop - 1) * layer.stride + layer.dilation * (kernel - 1) + 1 - layer.pad_before
        needed = np.arange(max(low, 0) * channels, min(high, length) * channels)
        source = Chain.of(self.layers[:-1], layer.input.size)._trimmed(needed) if len(needed) else None
        if source is None:
            return None
        chain = source.convolve(weights, bias, layer.stride, layer.dilation, (max(-low, 0), max(high - length, 0)))
        return chain._with_last(activation=layer.activation)
