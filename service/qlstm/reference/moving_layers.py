"""The layers that move values or change their type."""

from collections.abc import Sequence

import numpy as np

from qlstm.model import Array, Context, Dequantize, Model, Quantize
from qlstm.model.moving_layers import Rearrangement
from qlstm.reference.dispatch import State, compute


@compute.register
def _context(layer: Context, input: Array, state: State) -> tuple[Array, State]:
    streams, steps, size = input.shape
    history = np.concatenate([state["context"], input.reshape(streams, steps * size)], axis=1)
    windows = size * np.arange(steps)[:, None] + np.arange(layer.output.size)
    return history[:, windows], {"context": history[:, -layer.kept :].copy()}


@compute.register
def _rearrangement(layer: Rearrangement, input: Array, state: State) -> tuple[Array, State]:
    indices = layer.indices
    return np.where(indices < 0, input.dtype.type(layer.input.zero_point), input[..., indices]), state


@compute.register
def _quantize(layer: Quantize, input: Array, state: State) -> tuple[Array, State]:
    # A NaN from an earlier layer has no code of its own; it gets the lowest.
    return layer.output.quantize(np.fmax(input, -np.inf)), state


def count_clipped(model: Model, values: Sequence[Array]) -> Array:
    """How many values the model's `quantize` layers clip at each step, as [B, T], from what `advance` gave."""
    counts = np.zeros(values[0].shape[:2], np.int64)
    for layer, wire in zip(model.layers, model.wiring.reads, strict=True):
        if isinstance(layer, Quantize):
            real, (low, high) = wire.read(values, "float32"), layer.clip_bounds
            counts += np.count_nonzero((real < low) | (real > high), axis=2)
    return counts


@compute.register
def _dequantize(layer: Dequantize, input: Array, state: State) -> tuple[Array, State]:
    return layer.input.dequantize(input), state
