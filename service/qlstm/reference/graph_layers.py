"""The general float layers, in float32."""

import numpy as np

from qlstm.model import OPERATORS, Array, Conv2d, Fourier, Map, OverlapAdd, Reduce
from qlstm.model import State as StateLayer
from qlstm.model.activations import ACTIVATIONS
from qlstm.model.operators import REDUCTIONS
from qlstm.reference.dispatch import State, compute


@compute.register
def _map(layer: Map, input: Array, state: State) -> tuple[Array, State]:
    operands = np.moveaxis(input.reshape(*input.shape[:2], -1, layer.arity), -1, 0)
    with np.errstate(all="ignore"):  # a later layer may well take an infinity
        return np.asarray(OPERATORS[layer.function].function(*operands), np.float32), state


@compute.register
def _reduce(layer: Reduce, input: Array, state: State) -> tuple[Array, State]:
    return REDUCTIONS[layer.function].reduce(input.reshape(*input.shape[:2], -1, layer.length), axis=-1), state


@compute.register
def _conv2d(layer: Conv2d, input: Array, state: State) -> tuple[Array, State]:
    weights, (height, width, outputs) = layer.tensors["weights"].real(), layer.output_shape
    axes = zip((height, width), layer.stride, layer.dilation, weights.shape[1:3], strict=True)
    down, across = (stride * np.arange(size)[:, None] + gap * np.arange(taps) for size, stride, gap, taps in axes)
    grid = input.reshape(-1, *layer.size, layer.groups, weights.shape[3])
    windows = np.moveaxis(grid[:, down[:, None, :, None], across[None, :, None, :]], -2, 0)
    matrices = weights.reshape(layer.groups, outputs // layer.groups, -1).swapaxes(1, 2)
    sums = (windows.reshape(layer.groups, -1, weights[0].size) @ matrices).swapaxes(0, 1).reshape(-1, outputs)
    if "bias" in layer.tensors:
        sums = sums + layer.tensors["bias"].values
    output = sums if layer.activation == "none" else ACTIVATIONS[layer.activation](sums)
    return output.reshape(*input.shape[:2], layer.output.size), state


@compute.register
def _fourier(layer: Fourier, input: Array, state: State) -> tuple[Array, State]:
    wide = np.ascontiguousarray(input, np.float64)
    if layer.inverse:
        output = np.fft.irfft(wide.reshape(-1, 2 * layer.bins).view(np.complex128), layer.points)
    else:
        output = np.fft.rfft(wide.reshape(-1, layer.points)).view(np.float64)
    return output.astype(np.float32).reshape(*input.shape[:2], layer.output.size), state


@compute.register
def _overlap_add(layer: OverlapAdd, input: Array, state: State) -> tuple[Array, State]:
    (streams, steps, size), hop = input.shape, layer.output.size
    total = np.concatenate([state["overlap"], np.zeros((streams, steps * hop), np.float32)], axis=1)
    for step in range(steps):
        total[:, step * hop : step * hop + size] += input[:, step]
    return total[:, : steps * hop].reshape(streams, steps, hop), {"overlap": total[:, steps * hop :].copy()}


@compute.register
def _state(layer: StateLayer, input: Array, state: State) -> tuple[Array, State]:
    history = np.concatenate([state["value"][:, None], input], axis=1)
    return history[:, :-1], {"value": history[:, -1].copy()}
