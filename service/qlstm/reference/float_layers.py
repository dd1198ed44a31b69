"""The float layers without state, in float32."""

import numpy as np

from qlstm.model import Array, Conv1d, Embedding, FloatActivation, FloatDense, FloatSoftmax, LayerNorm, Magnitude, Scale
from qlstm.model.activations import ACTIVATIONS
from qlstm.reference.dispatch import State, compute


def apply_matrix(values: Array, weights: Array) -> Array:
    """`values` [..., K] through `weights` [N, K], as one BLAS call."""
    sums: Array = values.reshape(-1, weights.shape[1]) @ weights.T
    return sums.reshape(*values.shape[:-1], len(weights))


def normalize(values: Array, epsilon: float) -> Array:
    """To mean 0 and variance 1 over the last axis."""
    centred = values - values.mean(axis=-1, keepdims=True)
    normalized: Array = centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + np.float32(epsilon))
    return normalized


def _affine(layer: FloatDense | Conv1d, values: Array) -> Array:
    weights = layer.tensors["weights"].real()
    sums = apply_matrix(values, weights.reshape(len(weights), -1))
    if "bias" in layer.tensors:
        sums += layer.tensors["bias"].values
    return sums if layer.activation == "none" else ACTIVATIONS[layer.activation](sums)


@compute.register
def _dense(layer: FloatDense, input: Array, state: State) -> tuple[Array, State]:
    return _affine(layer, input), state


@compute.register
def _conv1d(layer: Conv1d, input: Array, state: State) -> tuple[Array, State]:
    _, kernel, channels = layer.tensors["weights"].values.shape
    grid = input.reshape(-1, layer.input.size // channels, channels)
    padded = np.pad(grid, ((0, 0), (layer.pad_before, layer.pad_after), (0, 0)))
    taps = layer.stride * np.arange(layer.positions)[:, None] + layer.dilation * np.arange(kernel)
    windows = padded[:, taps].reshape(-1, kernel * channels)
    return _affine(layer, windows).reshape(*input.shape[:2], layer.output.size), state


@compute.register
def _embedding(layer: Embedding, input: Array, state: State) -> tuple[Array, State]:
    is_id = (input >= 0) & (input < layer.vocabulary) & (input == np.floor(input))
    rows = layer.tensors["weights"].real()[np.where(is_id, input, 0).astype(np.int32)]
    rows[~is_id] = np.nan
    return rows.reshape(*input.shape[:2], layer.output.size), state


@compute.register
def _magnitude(layer: Magnitude, input: Array, state: State) -> tuple[Array, State]:
    squares = np.square(input).reshape(-1, 2, layer.channels)
    output = np.sqrt(squares[:, 0] + squares[:, 1] + np.float32(layer.epsilon))
    return output.reshape(*input.shape[:2], layer.output.size), state


@compute.register
def _layer_norm(layer: LayerNorm, input: Array, state: State) -> tuple[Array, State]:
    return normalize(input, layer.epsilon) * layer.tensors["weights"].values + layer.tensors["bias"].values, state


@compute.register
def _scale(layer: Scale, input: Array, state: State) -> tuple[Array, State]:
    return input * layer.tensors["weights"].values, state


@compute.register
def _activation(layer: FloatActivation, input: Array, state: State) -> tuple[Array, State]:
    return ACTIVATIONS[layer.function](input), state


@compute.register
def _softmax(layer: FloatSoftmax, input: Array, state: State) -> tuple[Array, State]:
    shifted = np.float32(layer.beta) * (input - input.max(axis=-1, keepdims=True))
    exponentials = np.exp(shifted)
    total = exponentials.sum(axis=-1, keepdims=True)
    return (shifted - np.log(total) if layer.log else exponentials / total), state
