"""Builds one layer from one TensorFlow Lite operator. `size` is the number of values in a step of its input."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from qlstm.convert.tflite_file import Operand, Operator
from qlstm.errors import InvalidModel
from qlstm.model import (
    GATES,
    Dequantize,
    FloatActivation,
    FloatDense,
    FloatLstm,
    FloatSoftmax,
    IntegerActivation,
    IntegerDense,
    IntegerLstm,
    IntegerSoftmax,
    Layer,
    Quantize,
    Signal,
    Tensor,
    gate_names,
)
from qlstm.model.signal import CODE_TYPES

LSTM_OPERATORS = ("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM")
OUTPUT_STATE, CELL_STATE = 18, 19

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
_DENSE_ACTIVATIONS = {"NONE": "none", "RELU": "relu", "RELU6": "relu6"}
_LSTM_ACTIVATIONS = {"TANH": "tanh", "RELU": "relu", "RELU6": "relu6"}


def _quantization(operand: Operand | None, role: str) -> tuple[float, int]:
    if operand is None:
        raise InvalidModel(f"the {role} is absent; expected a quantized tensor")
    if len(operand.scales) != 1 or len(operand.zero_points) != 1 or operand.encoding:
        found = operand.encoding or f"{len(operand.scales)} scales and {len(operand.zero_points)} zero points"
        raise InvalidModel(f"the {role}, {operand}, has {found}; expected one scale and one zero point")
    return float(operand.scales[0]), int(operand.zero_points[0])


def _signal(operand: Operand, size: int, role: str) -> Signal:
    if operand.dtype == "float32":
        return Signal(size)
    if operand.dtype not in CODE_TYPES:
        raise InvalidModel(
            f"the {role} is {operand}; expected int8 or float32. "
            "Export the float model, and quantize it with --precision"
        )
    return Signal(size, operand.dtype, *_quantization(operand, role))


def _constant(operand: Operand, name: str) -> Tensor:
    return Tensor(operand.values()) if name.endswith("bias") else _symmetric(operand, name)  # a bias's scale is implied


def _symmetric(operand: Operand, name: str) -> Tensor:
    values = operand.values()
    if operand.zero_points.any():
        raise InvalidModel(f"{name}, {operand}, has a zero point other than 0; expected symmetric int8 weights")
    if len(operand.scales) > 1 and operand.quantized_axis != 0:
        raise InvalidModel(f"{name}, {operand}, has scales along axis {operand.quantized_axis}; expected axis 0")
    return Tensor(values, float(operand.scales[0]) if len(operand.scales) == 1 else operand.scales)


def _constants(operator: Operator, names: dict[int, str]) -> dict[str, Tensor]:
    operands = {name: operator.optional(position) for position, name in names.items()}
    return {name: _constant(operand, name) for name, operand in operands.items() if operand is not None}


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


def _expect_whole_steps(source: Operand, width: int, size: int) -> None:
    if width != size:
        raise InvalidModel(
            f"it takes {width} values of {source} at a time; expected the {size} of one step. "
            "Steps can be joined only by flattening all of an LSTM's, batch first, for a dense layer"
        )


def _state(operator: Operator, position: int, role: str, dtype: str) -> Operand:
    operand = operator.required(position)
    if operand.dtype != dtype:
        raise InvalidModel(f"the {role} is {operand}; expected {dtype}")
    if not operand.variable or operand.data:
        raise InvalidModel(f"the {role}, {operand}, is given or computed; expected a variable that starts at zero")
    return operand


def _lstm(operator: Operator, size: int) -> Layer:
    operator.expect_option("KernelType", "FULL")
    source = operator.required(0)
    input = _signal(source, size, "input")
    _expect_whole_steps(source, source.shape[-1], size)
    operator.expect_option("DiagonalRecurrentTensors", False)
    if len(operator.inputs) not in (20, 24):
        raise InvalidModel(f"found {len(operator.inputs)} inputs; expected 20 or 24")
    output = _signal(operator.result, operator.result.shape[-1], "output")
    return (_integer_lstm if input.quantized else _float_lstm)(operator, input, output)


def _float_lstm(operator: Operator, input: Signal, output: Signal) -> Layer:
    operator.expect_option("FusedActivationFunction", *_LSTM_ACTIVATIONS)
    _state(operator, OUTPUT_STATE, "output state", "float32")
    _state(operator, CELL_STATE, "cell state", "float32")
    return FloatLstm(
        input=input,
        output=output,
        tensors=_float_constants(operator, _LSTM_TENSORS),
        activation=_LSTM_ACTIVATIONS[operator.options["FusedActivationFunction"]],
        cell_clip=operator.options["CellClip"],
        projection_clip=operator.options["ProjClip"],
    )


def _integer_lstm(operator: Operator, input: Signal, output: Signal) -> Layer:
    operator.expect_option("FusedActivationFunction", "TANH")
    if len(operator.intermediates) != 5:
        raise InvalidModel(
            f"found {len(operator.intermediates)} intermediate tensors; expected the 5 of the 8x8_16 arithmetic"
        )

    output_state = _signal(_state(operator, OUTPUT_STATE, "output state", "int8"), output.size, "output state")
    if output_state != output:
        raise InvalidModel(f"the output is {output}; expected the same as the output state, {output_state}")
    cell_scale, cell_zero_point = _quantization(_state(operator, CELL_STATE, "cell state", "int16"), "cell state")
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
        cell_clip=operator.options["CellClip"],
        projection_clip=operator.options["ProjClip"],
        **intermediate_scales,
    )


def _dense(operator: Operator, size: int) -> Layer:
    source, weights = operator.required(0), operator.required(1)
    input = _signal(source, size, "input")
    operator.expect_option("FusedActivationFunction", *_DENSE_ACTIVATIONS)
    operator.expect_option("WeightsFormat", "DEFAULT")
    if len(weights.shape) != 2:
        raise InvalidModel(f"the weights are {weights}; expected [outputs, inputs]")
    _expect_whole_steps(source, weights.shape[1], size)
    kind, constants = (IntegerDense, _constants) if input.quantized else (FloatDense, _float_constants)
    return kind(
        input=input,
        output=_signal(operator.result, weights.shape[0], "output"),
        tensors=constants(operator, {1: "weights", 2: "bias"}),
        activation=_DENSE_ACTIVATIONS[operator.options["FusedActivationFunction"]],
    )


def _activation(function: str, operator: Operator, size: int) -> Layer:
    input, output = _signal(operator.required(0), size, "input"), _signal(operator.result, size, "output")
    return (IntegerActivation if input.quantized else FloatActivation)(input=input, output=output, function=function)


def _conversion(operator: Operator, size: int) -> Layer:
    input, output = _signal(operator.required(0), size, "input"), _signal(operator.result, size, "output")
    if operator.name == "DEQUANTIZE":
        return Dequantize(input=input, output=output)
    return _activation("identity", operator, size) if input.quantized else Quantize(input=input, output=output)


def _softmax(operator: Operator, size: int) -> Layer:
    source = operator.required(0)
    input, output = _signal(source, size, "input"), _signal(operator.result, size, "output")
    _expect_whole_steps(source, source.shape[-1], size)
    if operator.name == "LOG_SOFTMAX":
        return FloatSoftmax(input=input, output=output, log=True)
    return (IntegerSoftmax if input.quantized else FloatSoftmax)(
        input=input, output=output, beta=operator.options["Beta"]
    )


BUILDERS: dict[str, Callable[[Operator, int], Layer]] = {
    **dict.fromkeys(LSTM_OPERATORS, _lstm),
    "FULLY_CONNECTED": _dense,
    "RELU": partial(_activation, "relu"),
    "RELU6": partial(_activation, "relu6"),
    "LOGISTIC": partial(_activation, "sigmoid"),
    "TANH": partial(_activation, "tanh"),
    "QUANTIZE": _conversion,
    "DEQUANTIZE": _conversion,
    "SOFTMAX": _softmax,
    "LOG_SOFTMAX": _softmax,
}
