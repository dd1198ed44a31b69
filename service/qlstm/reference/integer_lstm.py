"""The integer LSTM. Zero points are subtracted as docs/numerics.md writes it, not folded as the kernels do."""

import numpy as np

from qlstm.model import Array, IntegerLstm, gate_names
from qlstm.model.fixedpoint import clamp, rescale, rounding_shift, saturate, sigmoid, tanh
from qlstm.reference.dispatch import State, compute, idle_steps_left, is_idle
from qlstm.reference.layer_norm import layer_norm
from qlstm.reference.matrix import centred, product


class _Gate:
    """One gate, with the input's share of it worked out for every step."""

    def __init__(self, layer: IntegerLstm, gate: str, centred_input: Array) -> None:
        names = gate_names(gate)
        self._constants = layer.constants.gates[gate]
        self._recurrent = centred(layer.tensors[names.recurrent_weights].values).T
        self._peephole = layer.values(names.peephole)
        self._norm_weights = layer.values(names.layer_norm)
        self._bias = layer.tensors[names.bias].values
        sums = product(centred_input, centred(layer.tensors[names.input_weights].values).T)
        if self._norm_weights is None:
            sums += self._bias
        self._from_input = saturate(rescale(sums, *self._constants.input), 16).astype(np.int16)

    def __call__(self, step: int, centred_output: Array, cell: Array) -> Array:
        """The gate's value before its activation, in Q3.12."""
        constants = self._constants
        from_output = rescale(product(centred_output, self._recurrent), *constants.recurrent)
        a = saturate(self._from_input[:, step] + from_output, 16)
        if self._peephole is not None:
            a = saturate(a + rescale(self._peephole * cell, *constants.peephole), 16)
        if self._norm_weights is not None:
            a = layer_norm(a, self._norm_weights, self._bias, constants.layer_norm, constants.variance_floor)
        return a


@compute.register
def _integer_lstm(layer: IntegerLstm, input: Array, state: State) -> tuple[Array, State]:
    constants = layer.constants
    centred_input = centred(input, layer.input.zero_point)
    gates = {gate: _Gate(layer, gate, centred_input) for gate in layer.gates}
    projection = centred(layer.tensors["projection_weights"].values).T if layer.projection else None
    cell, output = state["cell_state"].astype(np.int64), state["output_state"]
    outputs = np.empty((*input.shape[:2], layer.output.size), np.int8)

    for step in range(input.shape[1]):
        previous = centred(output, layer.output.zero_point)
        forget = sigmoid(gates["forget"](step, previous, cell))
        admit = 32767 - forget if "input" not in gates else sigmoid(gates["input"](step, previous, cell))
        update = tanh(gates["cell"](step, previous, cell), 3)
        cell = rounding_shift(forget * cell, 15) + rounding_shift(admit * update, 30 + constants.cell_shift)
        cell = np.where(is_idle(state, step), 0, _clip(saturate(cell, 16), constants.cell_clip))

        hidden = sigmoid(gates["output"](step, previous, cell)) * tanh(cell, 15 + constants.cell_shift)
        hidden = saturate(rescale(hidden, *constants.hidden) + layer.hidden_zero_point, 8)
        output = hidden if projection is None else _project(layer, projection, hidden)
        outputs[:, step] = output
    following: State = {"cell_state": cell.astype(np.int16), "output_state": output.astype(np.int8)}
    return outputs, following | idle_steps_left(state, input.shape[1])


def _project(layer: IntegerLstm, weights: Array, hidden: Array) -> Array:
    sums = product(centred(hidden, layer.hidden_zero_point), weights)
    if (bias := layer.values("projection_bias")) is not None:
        sums += bias
    output = saturate(rescale(sums, *layer.constants.projection) + layer.output.zero_point, 8)
    return _clip(output, layer.constants.projection_clip)


def _clip(values: Array, limit: int) -> Array:
    return clamp(values, -limit, limit) if limit else values
