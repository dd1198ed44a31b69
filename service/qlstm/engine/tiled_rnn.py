"""A GRU or a plain RNN in the LSTM's kernel, whose planes then hold other sums. kernels/lstm_layout.cl names them."""

from dataclasses import replace

import numpy as np

from qlstm.engine.device import Device
from qlstm.engine.float_products import activation_constant, float_arithmetic, row_scales
from qlstm.engine.lstm import MAX_CELLS, LstmOperation
from qlstm.engine.operation import StatePlace
from qlstm.model import GATES, FloatLstm, Rnn, Tensor, gate_names

# For each cell, the block of its matrices that takes the place of each LSTM gate.
_BLOCKS = {"gru": {"forget": 0, "output": 1, "cell": 2}, "plain": {"output": 0}}
_RECURRENT_BIAS = 1  # Its index in `LstmArithmetic.channels`


def tiled_rnn(device: Device, layer: Rnn, place: StatePlace) -> LstmOperation | None:
    """Returns None unless the layer is a GRU or a plain RNN that takes one position a step and carries its state on."""
    is_stepwise = layer.carried and layer.rows == layer.length == 1 and not layer.masked
    if layer.cell not in _BLOCKS or not is_stepwise or layer.cells > MAX_CELLS:
        return None
    lstm = _in_planes(layer)
    place = replace(place, offsets=dict.fromkeys(("cell_state", "output_state"), place.offsets["state"]))
    arithmetic = float_arithmetic(device, lstm, place)
    channels, biases = list(arithmetic.channels), np.zeros((len(GATES), layer.cells), np.float32)
    if (recurrent_bias := layer.values("recurrent_bias")) is not None:
        biases[GATES.index("cell")] = recurrent_bias
    channels[_RECURRENT_BIAS] = arithmetic.product.family.interleave_gates(biases)
    cell = {"CELL_KIND": f"{layer.cell.upper()}_CELL", "ACTIVATION": activation_constant(layer.activation)}
    arithmetic = replace(arithmetic, channels=channels, defines={**arithmetic.defines, **cell})
    return LstmOperation(device, lstm, place, arithmetic)


def _in_planes(layer: Rnn) -> FloatLstm:
    """Arranges the weights as an LSTM without an input gate. That LSTM is only used to pack them."""
    blocks, bias, tensors = _BLOCKS[layer.cell], layer.values("bias"), {}
    for gate in ("forget", "cell", "output"):
        names, first = gate_names(gate), blocks.get(gate, 0) * layer.cells
        rows = slice(first, first + layer.cells)
        for field in ("input_weights", "recurrent_weights"):
            matrix = layer.tensors[field]
            values = matrix.values[rows] if gate in blocks else np.zeros_like(matrix.values[rows])
            scale = None if matrix.scale is None else row_scales(matrix)[rows]
            tensors[getattr(names, field)] = Tensor(values, scale)
        tensors[names.bias] = Tensor(np.zeros(layer.cells, np.float32) if bias is None else bias[rows])
    return FloatLstm(input=layer.input, output=layer.output, tensors=tensors, gate_slope=layer.gate_slope)
