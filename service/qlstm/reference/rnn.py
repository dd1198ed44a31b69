"""The general recurrence, in float32."""

import numpy as np

from qlstm.model import Array, Rnn
from qlstm.model.activations import ACTIVATIONS, gate_function
from qlstm.reference.dispatch import State, compute
from qlstm.reference.float_layers import apply_matrix


class _Cell:
    def __init__(self, layer: Rnn) -> None:
        self._kind, self._cells = layer.cell, layer.cells
        self._recurrent = layer.tensors["recurrent_weights"].real().T
        self._gate, self._activation = gate_function(layer.gate_slope), ACTIVATIONS[layer.activation]
        self._recurrent_bias = _vector(layer, "recurrent_bias", layer.cells)
        self._peepholes = _vector(layer, "peepholes", 3 * layer.cells).reshape(3, -1)

    def __call__(self, from_input: Array, state: Array) -> Array:
        cells, gate, activation = self._cells, self._gate, self._activation
        h, c = state[:, :cells], state[:, cells:]
        if self._kind == "plain":
            return activation(from_input + h @ self._recurrent)
        if self._kind == "lstm":
            admit, forget, update, show = np.split(from_input + h @ self._recurrent, 4, axis=1)
            c = gate(forget + self._peepholes[1] * c) * c + gate(admit + self._peepholes[0] * c) * activation(update)
            return np.concatenate([gate(show + self._peepholes[2] * c) * activation(c), c], axis=1)
        keep, reset = np.split(gate(from_input[:, :-cells] + h @ self._recurrent[:, :-cells]), 2, axis=1)
        last = self._recurrent[:, -cells:]
        from_state = reset * (h @ last + self._recurrent_bias) if self._kind == "gru" else (reset * h) @ last
        result: Array = keep * h + (1 - keep) * activation(from_input[:, -cells:] + from_state)
        return result


def _vector(layer: Rnn, name: str, size: int) -> Array:
    return layer.tensors[name].values if name in layer.tensors else np.zeros(size, np.float32)


@compute.register
def _rnn(layer: Rnn, input: Array, state: State) -> tuple[Array, State]:
    (streams, steps, _), cell = input.shape, _Cell(layer)
    # Rows that start from a given state are independent of the step before, so all steps run as one.
    rows = input.swapaxes(0, 1).reshape(steps if layer.carried else 1, -1, layer.row_input)
    given = layer.length * (layer.inputs + layer.masked)
    x = rows[..., :given].reshape(*rows.shape[:2], layer.length, -1)
    weights = layer.tensors["input_weights"].real()
    from_input = apply_matrix(x[..., : layer.inputs], weights) + _vector(layer, "bias", len(weights))
    current = state["state"].reshape(-1, layer.state_size) if layer.carried else rows[0, :, given:]
    output = np.empty((*rows.shape[:2], layer.row_output), np.float32)
    for step in range(len(rows)):
        for position in range(layer.length)[:: -1 if layer.reverse else 1]:
            following = cell(from_input[step, :, position], current)
            current = np.where(x[step, :, position, -1:] != 0, following, current) if layer.masked else following
            output[step, :, position * layer.cells : (position + 1) * layer.cells] = current[:, : layer.cells]
        output[step, :, layer.length * layer.cells :] = current[:, layer.cells :]
    result = output.reshape(steps, streams, layer.output.size).swapaxes(0, 1)
    return result, {"state": current.reshape(streams, -1)} if layer.carried else state
