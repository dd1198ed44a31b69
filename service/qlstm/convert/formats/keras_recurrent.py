"""Keras's recurrent layers and cells."""

from typing import Any

import numpy as np

from qlstm.convert.formats.keras_graph import Builder, Value, expect, is_built_in, listed
from qlstm.convert.formats.writing import layer_node
from qlstm.errors import InvalidModel
from qlstm.model import Rnn, Signal, Tensor
from qlstm.model.rnn import CELL_GATES

CELLS = {"LSTMCell": "lstm_cell", "GRUCell": "gru_cell", "SimpleRNNCell": "simple_rnn_cell"}  # as archives name them
_OF_THE_LAYER = ("return_sequences", "return_state", "go_backwards", "stateful", "zero_output_for_mask")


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
) -> list[Value]:
    x, *given = listed(x)  # Keras 2 passes the states as further inputs.
    if x.rank != 3:
        raise InvalidModel(f"it does not run over steps: its input is {list(x.shape)}; expected [batch, steps, values]")
    g.recurrent, g.stateful, mask = True, g.stateful or stateful, x.mask
    g.variables = g.variables.part("cell")
    y, last, states = _cells(g, x, cell, given or _flat(initial_state or []), go_backwards)
    if mask and zero_output_for_mask:
        y = g.where(g.expand(mask, -1), y, 0)
    if not return_sequences and (mask and zero_output_for_mask):
        y = g.pick(y, 1, 0 if go_backwards else -1)
    elif not return_sequences:  # The last h, since a window's first position is empty in a young stream
        y = g.op("Identity", last)
    elif go_backwards:
        y = g.cut(y, 1, None, None, -1)
    return [y.masked(mask if return_sequences and g.passes_masks else None), *states * return_state]


def bare_cell(kind: str, g: Builder, x: Value, states: Any, **rest: Any) -> list[Value]:
    g.recurrent = True
    y, _, states = _cells(g, g.expand(x, 1), {"class_name": kind, "config": rest}, _flat(states), False)
    return [g.pick(y, 1, 0), *states]


def _flat(states: Any) -> list[Value]:
    return [state for each in states for state in _flat(each)] if isinstance(states, list) else [states]


def _cells(g: Builder, x: Value, cell: Any, given: list[Value], back: bool) -> tuple[Value, Value, list[Value]]:
    """Every position's output, in the input's order, the last output, and the last states."""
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
        y, last = g.build(_cell, (kind, x, start, back), options)
        x, states = y.masked(x.mask), states + last
    g.states.update(state.name for state in states)
    return x, last[0], states


def _cell(
    g: Builder,
    kind: str,
    x: Value,
    start: list[Value],
    back: bool,
    units: int,
    activation: str = "tanh",
    recurrent_activation: str = "sigmoid",
    use_bias: bool = True,
    reset_after: bool = False,
) -> tuple[Value, list[Value]]:
    expect("activation", activation, ["tanh", "relu", "sigmoid", "relu6", "linear"])
    expect("recurrent_activation", recurrent_activation, ["sigmoid", "hard_sigmoid"])
    cell = {"LSTMCell": "lstm", "GRUCell": "gru" if reset_after else "gru_reset_before"}.get(kind, "plain")
    slope = 0.0 if recurrent_activation == "sigmoid" else 0.2 if g.keras_2 else 1 / 6
    width = len(CELL_GATES[cell]) * units
    shapes = (x.shape[2], width), (units, width), (2, width) if cell == "gru" else (width,)
    kernel, recurrent, *stored = g.variables.read(*shapes[: 2 + use_bias])
    bias = np.zeros((2, width), np.float32)  # of the input's product and of the state's
    bias[: 1 + (cell == "gru")] = stored[0] if stored else 0
    tensors = {"input_weights": Tensor(kernel.T), "recurrent_weights": Tensor(recurrent.T)}
    if cell == "gru":  # The candidate's second bias lies inside the reset.
        tensors["recurrent_bias"], bias[1, -units:] = Tensor(bias[1, -units:].copy()), 0
    x, size = g.op("Concat", x, g.expand(x.mask, -1), axis=2) if x.mask else x, units * (1 + (cell == "lstm"))
    layer = Rnn(
        input=Signal(x.shape[2] + size),
        output=Signal(size),
        tensors=tensors | {"bias": Tensor(bias.sum(axis=0))},
        cell=cell,
        carried=False,
        reverse=back,
        masked=x.shape[2] > len(kernel),
        activation=activation.replace("linear", "identity"),
        gate_slope=slope,
    )
    y, *states = g.value((*x.shape[:2], units)), *(g.value((x.shape[0], units)) for _ in range(size // units))
    g.nodes.append(layer_node(g.layers, layer, [each.name for each in (x, *start)], [v.name for v in (y, *states)]))
    return y, states
