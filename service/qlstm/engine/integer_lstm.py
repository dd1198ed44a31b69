"""The constants of an integer LSTM's kernels: zero points folded into biases, multipliers and tables."""

import numpy as np

from qlstm.engine.device import Device
from qlstm.engine.gemm import fold_zero_point, integer_gemm, integer_product, operand_shift
from qlstm.engine.lstm import LstmArithmetic, gate_values
from qlstm.engine.source import Defines
from qlstm.model import GATES, Array, FixedPointStage, GemmSpec, IntegerLstm
from qlstm.model.fixedpoint import Multiplier, sigmoid_table, tanh_table


def integer_arithmetic(device: Device, layer: IntegerLstm) -> LstmArithmetic:
    family, constants = device.family, layer.constants
    shift = operand_shift(family, "int8")

    def channels(field: str, dtype: str = "int32") -> Array:
        return family.interleave_gates(gate_values(layer, field, dtype))

    input_weights, recurrent_weights = channels("input_weights", "int8"), channels("recurrent_weights", "int8")
    early_bias = None if layer.layer_norm else channels("bias")
    matrices = [input_weights, recurrent_weights]
    arrays = [
        fold_zero_point(input_weights, layer.input.zero_point + shift, early_bias),
        fold_zero_point(recurrent_weights, layer.output.zero_point + shift, None),
        channels("peephole"),
        channels("layer_norm"),
        channels("bias"),
    ]
    if (projection := layer.values("projection_weights")) is not None:
        matrices.append(projection)
        arrays.append(fold_zero_point(projection, layer.hidden_zero_point + shift, layer.values("projection_bias")))

    # With CIFG the input gate's plane is never read, so any constants do for it.
    gates = [constants.gates.get(gate, constants.gates["forget"]) for gate in GATES]
    scaling: Defines = {
        "INPUT_MULTIPLIERS": [gate.input for gate in gates],
        "RECURRENT_MULTIPLIERS": [gate.recurrent for gate in gates],
        "HIDDEN_MULTIPLIER": constants.hidden,
        "PROJECTION_MULTIPLIER": constants.projection,
        "CELL_SHIFT": constants.cell_shift,
        "HIDDEN_ZERO_POINT": layer.hidden_zero_point,
        "OUTPUT_ZERO_POINT": layer.output.zero_point,
    }
    defines: Defines = {
        "PEEPHOLE_MULTIPLIERS": [gate.peephole for gate in gates],
        "NORM_MULTIPLIERS": [Multiplier(gate.layer_norm.mantissa, gate.layer_norm.exponent + 12) for gate in gates],
        "VARIANCE_FLOORS": [gate.variance_floor for gate in gates],
        "CELL_CLIP": constants.cell_clip,
        "PROJECTION_CLIP": constants.projection_clip,
    }

    multipliers = family.interleave_gates(np.repeat(np.array([[gate.input] for gate in gates]), layer.cells, axis=1))
    multipliers[multipliers[:, 0] == 0, 1] = -1  # Any exponent does for padding, and this one allows the fast path.
    stage = FixedPointStage(multiplier=multipliers[:, 0], exponent=multipliers[:, 1], dtype="int16")
    input_product = GemmSpec(input_weights.T, a_zero_point=layer.input.zero_point, bias=early_bias, stage=stage)
    return LstmArithmetic(
        product=integer_product(family, shift, *matrices),
        cell_files=("integer_curves", "integer_lstm_math"),
        defines=defines,
        scaling=scaling,
        matrices=matrices,
        channels=arrays,
        tables=_half_tables(constants.cell_shift),
        input_product=integer_gemm(device, input_product),
    )


def _half_tables(cell_shift: int) -> Array:
    """Sigmoid, the gates' tanh and the cell's tanh for 0..32768. The last entry mirrors that of -32768."""
    sigmoid, tanhs = sigmoid_table(), (tanh_table(3), tanh_table(15 + cell_shift))
    halves = [np.append(sigmoid[32768:], 32767 - sigmoid[0]), *(np.append(tanh[32768:], -tanh[0]) for tanh in tanhs)]
    return np.concatenate([*halves, [0]]).astype(np.int16)
