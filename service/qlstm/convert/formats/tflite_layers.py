"""Builds the layers that ONNX cannot say: fused cells, and those that keep their stored codes and scales."""

from typing import Any

import numpy as np

from qlstm.convert.formats.tflite_file import USE_FLOAT, USE_SOURCE, Operand, Operator
from qlstm.errors import InvalidModel
from qlstm.model import (
    GATES,
    FloatDense,
    FloatLstm,
    IntegerDense,
    IntegerLstm,
    IntegerSoftmax,
    Layer,
    Rnn,
    Signal,
    Tensor,
    gate_names,
)
from qlstm.model.signal import CODE_TYPES

_OUTPUT_STATE, _CELL_STATE, _RNN_STATE = 18, 19, 4

_NAMES = [gate_names(gate) for gate in GATES]
# The constants of both LSTM operators, by their position among the inputs.
_LSTM_TENSORS = {
    **{1 + index: names.input_weights for index, names in enumerate(_NAMES)},
    **{5 + index: names.recurrent_weights for index, names in enumerate(_NAMES)},
    **{9 + index: gate_names(gate).peephole for index, gate in enumerate(("input", "forget", "output"))},
    **{12 + index: names.bias for index, names in enumerate(_NAMES)},
    16: "projection_weights",
    17: "projection_bias",
    **{20 + index: names.layer_norm for index, names in enumerate(_NAMES)},
}
DENSE_ACTIVATIONS = {"NONE": "none", "RELU": "relu", "RELU6": "relu6"}
_LSTM_ACTIVATIONS = {"TANH": "tanh", "RELU": "relu", "RELU6": "relu6"}


def _quantization(operand: Operand | None, role: str) -> tuple[float, int]:
    if operand is None:
        raise InvalidModel(f"the {role} is absent; expected a quantized tensor")
    if len(operand.scales) != 1 or len(operand.zero_points) != 1 or operand.encoding:
        found = operand.encoding or f"{len(operand.scales)} scales and {len(operand.zero_points)} zero points"
        raise InvalidModel(f"the {role}, {operand}, has {found}; expected one scale and one zero point")
    return float(operand.scales[0]), int(operand.zero_points[0])


def signal(operand: Operand, size: int = 1, role: str = "value") -> Signal:
    if operand.dtype == "float32":
        return Signal(size)
    if operand.dtype not in CODE_TYPES:
        raise InvalidModel(f"the {role} is {operand}; expected int8 or float32. {USE_FLOAT}")
    return Signal(size, operand.dtype, *_quantization(operand, role))


def _symmetric(operand: Operand, name: str) -> Tensor:
    values = operand.values()
    if operand.zero_points.any():
        raise InvalidModel(f"{name}, {operand}, has a zero point other than 0; expected symmetric weights. {USE_FLOAT}")
    if len(operand.scales) > 1 and operand.quantized_axis != 0:
        raise InvalidModel(f"{name}, {operand}, has scales along axis {operand.quantized_axis}; expected axis 0")
    return Tensor(values, float(operand.scales[0]) if len(operand.scales) == 1 else operand.scales)


def _constants(operator: Operator, names: dict[int, str]) -> dict[str, Tensor]:
    """A bias's scale is implied."""
    operands = {name: operand for position, name in names.items() if (operand := operator.optional(position))}
    return {name: Tensor(x.values()) if name.endswith("bias") else _symmetric(x, name) for name, x in operands.items()}


def _float_constants(operator: Operator, names: dict[int, str]) -> dict[str, Tensor]:
    """Matrices keep their type, if they all have the same. Everything else becomes the float32 that it stands for."""
    tensors = {}
    for position, name in names.items():
        if (operand := operator.optional(position)) is None:
            continue
        if operand.dtype == "int8":
            weights = _symmetric(operand, name)
            if operand.shape[:1] != (len(weights.scales),) and len(weights.scales) != 1:
                raise InvalidModel(f"{name}, {operand}, has {len(weights.scales)} scales; expected one, or one a row")
            tensors[name] = Tensor(weights.values, np.resize(weights.scales, operand.shape[:1]))
        elif operand.dtype in ("float32", "float16"):
            tensors[name] = Tensor(operand.values())
        else:
            raise InvalidModel(f"{name} is {operand}; expected float32, float16 or int8")
    uniform = len({tensor.values.dtype for tensor in tensors.values() if tensor.values.ndim == 2}) == 1
    with np.errstate(over="ignore", invalid="ignore"):  # the layer refuses what is not finite
        return {name: t if uniform and t.values.ndim == 2 else Tensor(t.real()) for name, t in tensors.items()}


def _state(operator: Operator, position: int, role: str, dtype: str) -> Operand:
    operand = operator.required(position)
    if operand.dtype != dtype:
        raise InvalidModel(f"the {role} is {operand}; expected {dtype}")
    if not operand.variable or operand.data:
        raise InvalidModel(
            f"the {role}, {operand}, is given or computed; expected a variable that starts at zero. {USE_SOURCE}"
        )
    return operand


def lstm(operator: Operator) -> Layer:
    operator.expect_option("KernelType", "FULL")
    input = signal(operator.required(0), operator.required(2).shape[-1], "input")
    operator.expect_option("DiagonalRecurrentTensors", False)
    if len(operator.inputs) not in (20, 24):
        raise InvalidModel(f"found {len(operator.inputs)} inputs; expected 20 or 24")
    output = signal(operator.result, operator.result.shape[-1], "output")
    return (_integer_lstm if input.quantized else _float_lstm)(operator, input, output)


def _float_lstm(operator: Operator, input: Signal, output: Signal) -> Layer:
    operator.expect_option("FusedActivationFunction", *_LSTM_ACTIVATIONS)
    _state(operator, _OUTPUT_STATE, "output state", "float32")
    _state(operator, _CELL_STATE, "cell state", "float32")
    return FloatLstm(
        input=input,
        output=output,
        tensors=_float_constants(operator, _LSTM_TENSORS),
        activation=_LSTM_ACTIVATIONS[operator["FusedActivationFunction"]],
        cell_clip=operator["CellClip"],
        projection_clip=operator["ProjClip"],
    )


def _integer_lstm(operator: Operator, input: Signal, output: Signal) -> Layer:
    operator.expect_option("FusedActivationFunction", "TANH")
    if len(operator.intermediates) != 5:
        raise InvalidModel(
            f"found {len(operator.intermediates)} intermediate tensors; expected the 5 of the 8x8_16 arithmetic. "
            + USE_FLOAT
        )

    output_state = signal(_state(operator, _OUTPUT_STATE, "output state", "int8"), output.size, "output state")
    if output_state != output:
        raise InvalidModel(f"the output is {output}; expected the same as the output state, {output_state}")
    cell_scale, cell_zero_point = _quantization(_state(operator, _CELL_STATE, "cell state", "int16"), "cell state")
    if cell_zero_point != 0:
        raise InvalidModel(f"the cell state has zero point {cell_zero_point}; expected 0")

    tensors = _constants(operator, _LSTM_TENSORS)
    hidden_scale, hidden_zero_point = _quantization(operator.intermediates[4], "hidden intermediate")
    intermediate_scales: dict[str, Any] = {
        f"{gate}_intermediate_scale": _quantization(operand, f"{gate} gate's intermediate")[0]
        for gate, operand in zip(GATES, operator.intermediates, strict=False)
        if gate_names(gate).layer_norm in tensors
    }
    return IntegerLstm(
        input=input,
        output=output,
        tensors=tensors,
        cell_scale=cell_scale,
        hidden_state_scale=hidden_scale,
        # Before a projection LiteRT subtracts this zero point where we add it.
        hidden_state_zero_point=-hidden_zero_point if "projection_weights" in tensors else hidden_zero_point,
        cell_clip=operator["CellClip"],
        projection_clip=operator["ProjClip"],
        **intermediate_scales,
    )


def rnn(operator: Operator) -> Layer:
    operator.expect_option("FusedActivationFunction", *_LSTM_ACTIVATIONS)
    _state(operator, _RNN_STATE, "state", "float32")
    cells, inputs = operator.required(1).shape
    return Rnn(
        input=signal(operator.required(0), inputs, "input"),
        output=Signal(cells),
        tensors=_float_constants(operator, {1: "input_weights", 2: "recurrent_weights", 3: "bias"}),
        cell="plain",
        activation=_LSTM_ACTIVATIONS[operator["FusedActivationFunction"]],
    )


def dense(operator: Operator) -> Layer:
    """With its fused activation, if a dense layer has that one."""
    outputs, inputs = operator.required(1).shape
    input = signal(operator.required(0), inputs, "input")
    kind, constants = (IntegerDense, _constants) if input.quantized else (FloatDense, _float_constants)
    return kind(
        input=input,
        output=signal(operator.result, outputs, "output"),
        tensors=constants(operator, {1: "weights", 2: "bias"}),
        activation=DENSE_ACTIVATIONS.get(operator["FusedActivationFunction"], "none"),
    )


def softmax(operator: Operator) -> Layer:
    size = operator.required(0).shape[-1]
    input, output = signal(operator.required(0), size, "input"), signal(operator.result, size, "output")
    return IntegerSoftmax(input=input, output=output, beta=operator["Beta"])
