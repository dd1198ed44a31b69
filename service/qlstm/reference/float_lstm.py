"""The float LSTM, in float32, with every value that a step works out on the way."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qlstm.model import Array, FloatLstm, gate_names
from qlstm.model.activations import ACTIVATIONS, gate_function
from qlstm.reference.dispatch import State, compute, idle_steps_left, is_idle
from qlstm.reference.float_layers import apply_matrix, normalize

_EPSILON = 1e-8


class GateValues(NamedTuple):
    """One gate in one step. Each array is [B, cells]."""

    terms: tuple[Array, ...]  # W.x, R.h and, with a peephole, P*c
    before: Array  # their sum, after layer norm and the bias
    after: Array  # through the gate's activation


class LstmStep(NamedTuple):
    gates: dict[str, GateValues]  # with CIFG there is no input gate
    cell: Array
    hidden: Array  # before the projection
    output: Array


class _Gate:
    """One gate, with the input's share of it worked out for every step."""

    def __init__(self, layer: FloatLstm, gate: str, input: Array) -> None:
        names = gate_names(gate)
        self._from_input = apply_matrix(input, layer.tensors[names.input_weights].real())
        self._recurrent = layer.tensors[names.recurrent_weights].real().T
        self._peephole = layer.values(names.peephole)
        self._norm_weights = layer.values(names.layer_norm)
        self._bias = layer.tensors[names.bias].values
        self._activation = ACTIVATIONS[layer.activation] if gate == "cell" else gate_function(layer.gate_slope)

    def __call__(self, step: int, output: Array, cell: Array) -> GateValues:
        terms: tuple[Array, ...] = (self._from_input[:, step], output @ self._recurrent)
        if self._peephole is not None:
            terms += (self._peephole * cell,)
        total = sum(terms[1:], terms[0])
        if self._norm_weights is not None:
            total = self._norm_weights * normalize(total, _EPSILON)
        before = total + self._bias
        return GateValues(terms, before, self._activation(before))


def lstm_steps(layer: FloatLstm, input: Array, state: State | None = None) -> Iterator[LstmStep]:
    """Each step of float32 `input` [B, T, I] in turn, from `state` (None is fresh)."""
    state = state or {name: np.tile(vector, (len(input), 1)) for name, vector in layer.fresh_state().items()}
    cell, output = state["cell_state"], state["output_state"]
    gates = {gate: _Gate(layer, gate, input) for gate in layer.gates}
    projection = layer.tensors["projection_weights"].real().T if layer.projection else None
    projection_bias = layer.values("projection_bias")

    for step in range(input.shape[1]):
        values = {name: gate(step, output, cell) for name, gate in gates.items() if name != "output"}
        forget = values["forget"].after
        admit = values["input"].after if "input" in values else 1 - forget
        cell = _clip(forget * cell + admit * values["cell"].after, layer.cell_clip)
        cell = np.where(is_idle(state, step), 0, cell) if layer.idle_steps else cell
        values["output"] = gates["output"](step, output, cell)
        output = hidden = values["output"].after * ACTIVATIONS[layer.activation](cell)
        if projection is not None:
            output = hidden @ projection
            output = _clip(output if projection_bias is None else output + projection_bias, layer.projection_clip)
        yield LstmStep(values, cell, hidden, output)


@compute.register
def _float_lstm(layer: FloatLstm, input: Array, state: State) -> tuple[Array, State]:
    outputs = np.empty((*input.shape[:2], layer.output.size), np.float32)
    following = state | idle_steps_left(state, input.shape[1])
    for index, step in enumerate(lstm_steps(layer, input, state)):
        outputs[:, index] = step.output
        following["cell_state"], following["output_state"] = step.cell, step.output
    return outputs, following


def _clip(values: Array, limit: float) -> Array:
    return np.clip(values, -limit, limit) if limit else values
