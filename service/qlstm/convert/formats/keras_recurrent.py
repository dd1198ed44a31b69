"""Keras's recurrent layers and cells."""

from typing import Any

import numpy as np

from qlstm.convert.formats.keras_graph import Builder, Value, expect, ints, is_built_in, listed
from qlstm.errors import InvalidModel
from qlstm.model import Array, Rnn, Signal, Tensor
from qlstm.model.rnn import CELL_GATES

_ONNX_ACTIVATIONS = {"tanh": "Tanh", "relu": "Relu", "sigmoid": "Sigmoid"}
_OF_THE_LAYER = ("return_sequences", "return_state", "go_backwards", "stateful", "zero_output_for_mask", "whole")


def recurrent(kind: str, g: Builder, x: Any, initial_state: Any = None, **rest: Any) -> list[Value]:
    """LSTM, GRU and SimpleRNN are an RNN of the cell of that name."""
    options = {name: rest.pop(name) for name in _OF_THE_LAYER if name in rest}
    return rnn(g, x, {"class_name": f"{kind}Cell", "config": rest}, initial_state, **options)


def rnn(
    g: Builder,
    x: Any,
    cell: Any,
    initial_state: Any = None,
    return_sequences: bool = False,
    return_state: bool = False,
    go_backwards: bool = False,
    stateful: bool = False,
    zero_output_for_mask: bool = False,
    whole: bool = False,
) -> list[Value]:
    x, *given = listed(x)  # Keras 2 passes the states as further inputs.
    if x.rank != 3:
        raise InvalidModel(f"it does not run over steps: its input is {list(x.shape)}; expected [batch, steps, values]")
    g.recurrent, g.stateful, mask = True, g.stateful or stateful, x.mask
    g.variables = g.variables.part("cell")
    y, states = _cells(g, x, cell, given or _flat(initial_state or []), go_backwards, whole)
    if mask and zero_output_for_mask:
        y = g.where(g.expand(mask, -1), y, 0)
    if not return_sequences:
        y = g.pick(y, 1, 0 if go_backwards else -1)
    elif go_backwards:
        y = g.cut(y, 1, None, None, -1)
    return [y.masked(mask if return_sequences and g.passes_masks else None), *states * return_state]


def bare_cell(kind: str, g: Builder, x: Value, states: Any, **rest: Any) -> list[Value]:
    g.recurrent = True
    y, states = _cells(g, g.expand(x, 1), {"class_name": kind, "config": rest}, _flat(states), False, False)
    return [g.pick(y, 1, 0), *states]


def _flat(states: Any) -> list[Value]:
    return [state for each in states for state in _flat(each)] if isinstance(states, list) else [states]


def _cells(g: Builder, x: Value, cell: Any, given: list[Value], back: bool, whole: bool) -> tuple[Value, list[Value]]:
    """Every position's output, in the input's order, and the last states."""
    stacked, variables, states = cell["class_name"] == "StackedRNNCells", g.variables, list[Value]()
    cells = cell["config"]["cells"] if stacked else [cell]
    kinds = [each["class_name"] for each in cells]
    for index, (kind, each) in enumerate(zip(kinds, cells, strict=True)):
        if kind not in CELLS or not is_built_in(each):
            raise InvalidModel(f"its cell is a {kind}, whose code is never run; use one of {', '.join(CELLS)}")
        number = kinds[:index].count(kind)
        g.variables = variables.part(f"cells/{CELLS[kind]}" + f"_{number}" * bool(number)) if stacked else variables
        start = given[len(states) :][: 2 if kind == "LSTMCell" else 1]
        options = {name: value for name, value in each["config"].items() if name != "dtype"}
        y, last = g.build(_cell, (kind, x, start, back, whole), options)
        x, states = y.masked(x.mask), states + last
    g.states.update(state.name for state in states)
    return x, states


def _cell(
    g: Builder,
    kind: str,
    x: Value,
    start: list[Value],
    back: bool,
    whole: bool,
    units: int,
    activation: str = "tanh",
    recurrent_activation: str = "sigmoid",
    use_bias: bool = True,
    reset_after: bool = False,
) -> tuple[Value, list[Value]]:
    expect("activation", activation, [*_ONNX_ACTIVATIONS, "relu6", "linear"])
    expect("recurrent_activation", recurrent_activation, ["sigmoid", "hard_sigmoid"])
    cell = {"LSTMCell": "lstm", "GRUCell": "gru" if reset_after else "gru_reset_before"}.get(kind, "plain")
    slope = 0.0 if recurrent_activation == "sigmoid" else 0.2 if g.keras_2 else 1 / 6
    width = len(CELL_GATES[cell]) * units
    shapes = (x.shape[2], width), (units, width), (2, width) if cell == "gru" else (width,)
    kernel, recurrent, *stored = g.variables.read(*shapes[: 2 + use_bias])
    bias = np.zeros((2, width), np.float32)  # of the input's product and of the state's
    bias[: 1 + (cell == "gru")] = stored[0] if stored else 0
    if x.mask or activation not in _ONNX_ACTIVATIONS:  # ONNX can say neither.
        fields = {"cell": cell, "gate_slope": slope, "activation": activation.replace("linear", "identity")}
        return _as_layer(g, x, start, kernel.T, recurrent.T, bias, whole, reverse=back, **fields)

    def blocks(values: Array) -> Array:
        parts = np.split(values, width // units)
        return np.concatenate([parts[gate] for gate in (0, 3, 1, 2)] if cell == "lstm" else parts)[None]

    gates = ["HardSigmoid" if slope else "Sigmoid"] * (cell != "plain")
    attributes: dict[str, Any] = {"activation_alpha": [slope], "activation_beta": [0.5]} if slope else {}
    attributes |= {"linear_before_reset": 1} if cell == "gru" else {}
    y, *states = g.outputs(
        kind.removeprefix("Simple").removesuffix("Cell"),
        2 + (cell == "lstm"),
        g.transpose(x, 1, 0, 2),
        *(blocks(kernel.T), blocks(recurrent.T), np.concatenate([blocks(row) for row in bias], axis=1), None),
        *(g.expand(state, 0) for state in start),
        hidden_size=units,
        direction="reverse" if back else "forward",
        activations=gates + [_ONNX_ACTIVATIONS[activation]] * (1 + (cell == "lstm")),
        **attributes,
    )
    return g.transpose(g.pick(y, 1, 0), 1, 0, 2), [g.pick(state, 0, 0) for state in states]


def _as_layer(
    g: Builder, x: Value, start: list[Value], kernel: Array, recurrent: Array, bias: Array, whole: bool, **fields: Any
) -> tuple[Value, list[Value]]:
    """An `Rnn` that carries its state from step to step, or where that cannot be, one over the whole length."""
    units, length, masked = recurrent.shape[1], x.shape[1], bool(x.mask)
    size, tensors = units * (1 + (fields["cell"] == "lstm")), {"bias": Tensor(bias.sum(axis=0))}
    if fields["cell"] == "gru":
        summed = np.concatenate([bias.sum(axis=0)[:-units], bias[0, -units:]])
        tensors = {"bias": Tensor(summed), "recurrent_bias": Tensor(bias[1, -units:])}
    tensors |= {"input_weights": Tensor(kernel), "recurrent_weights": Tensor(recurrent)}
    fields |= {"tensors": tensors, "masked": masked}
    x = g.op("Concat", x, g.expand(x.mask, -1), axis=2) if x.mask else x
    if not (whole or start or fields["reverse"] or g.distributed):
        both = g.layer(Rnn(input=Signal(x.shape[2]), output=Signal(size), **fields), x)
        y, after = g.cut(both, 2, 0, units), g.pick(both, 1, -1)
    elif length is None:
        raise InvalidModel(
            "with a mask or this activation, a layer that reads backwards or is given its state needs a fixed length. "
            "Give keras.Input one, and save the model again"
        )
    else:
        x = g.reshape(x, 0, length * x.shape[2])
        x = g.op("Concat", x, *start, axis=1) if start else g.op("Pad", x, ints(0, 0, 0, size))
        fields |= {"input": Signal(x.shape[1]), "output": Signal((length - 1) * units + size)}
        after = g.layer(Rnn(carried=False, length=length, **fields), x)
        y = g.reshape(g.cut(after, 1, 0, length * units), 0, length, units)
    return y, [g.pick(y, 1, 0 if fields["reverse"] else -1), *[g.cut(after, 1, -units, None)] * (size > units)]


CELLS = {"LSTMCell": "lstm_cell", "GRUCell": "gru_cell", "SimpleRNNCell": "simple_rnn_cell"}  # as archives name them
