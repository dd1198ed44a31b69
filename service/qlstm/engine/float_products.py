"""The constants of the float layers that multiply matrices: dense, convolution and the LSTM."""

import math
from dataclasses import dataclass

import numpy as np

from qlstm.engine.device import Device
from qlstm.engine.families import Product
from qlstm.engine.gemm import GemmOperation
from qlstm.engine.lstm import LstmArithmetic, gate_values
from qlstm.engine.operation import StatePlace
from qlstm.engine.source import Defines
from qlstm.model import Array, Conv1d, FloatDense, FloatLstm, Tensor


@dataclass(frozen=True)
class _FloatProduct(Product):
    weight_dtype: str


def _product(device: Device, matrix_dtype: str) -> _FloatProduct:
    family = device.family
    half = family.name == "tensor-core" and matrix_dtype != "float32"
    # float16 holds every int8 exactly, so tensor cores take int8 weights as float16.
    dtype = "float16" if half else matrix_dtype
    defines = {"WEIGHT_BITS": 8 * np.dtype(dtype).itemsize, "HALF_OPERANDS": half}
    return _FloatProduct(family, "float", 2 if half else 4, defines, dtype)


def activation_constant(name: str) -> str:
    """The activation's name in kernels/float_math.cl."""
    return "IDENTITY" if name == "none" else name.upper()


def row_scales(matrix: Tensor) -> Array:
    scales = np.ones(1, np.float32) if matrix.scale is None else matrix.scales
    return np.broadcast_to(scales, len(matrix.values))


def _gemm(device: Device, matrix: Tensor, bias: Array | None, defines: Defines, windows: int = 1) -> GemmOperation:
    product = _product(device, matrix.values.dtype.name)
    zeros = np.zeros(len(matrix.values), np.float32)
    channels = [zeros, row_scales(matrix), zeros if bias is None else bias]
    weights = matrix.values.astype(product.weight_dtype)
    return GemmOperation(device, product, defines, weights, channels, "float32", windows)


def float_dense(device: Device, layer: FloatDense, then: Defines) -> GemmOperation:
    defines = {"ACTIVATION": activation_constant(layer.activation), **then}
    return _gemm(device, layer.tensors["weights"], layer.values("bias"), defines)


def convolution(device: Device, layer: Conv1d, then: Defines) -> GemmOperation:
    """With channels last, a window is one run of the input, so this is a product over overlapping rows."""
    weights = layer.tensors["weights"]
    outputs, kernel, channels = weights.values.shape
    dilated = np.zeros((outputs, layer.dilation * (kernel - 1) + 1, channels), weights.values.dtype)
    dilated[:, :: layer.dilation] = weights.values
    stride, lead = layer.stride * channels, layer.pad_before * channels
    defines: Defines = {
        "ACTIVATION": activation_constant(layer.activation),
        "WINDOWS": layer.positions,
        "STEP_INPUTS": layer.input.size,
        "WINDOW_STRIDE": stride,
        "WINDOW_LEAD": lead,
        "ALIGNMENT": math.gcd(layer.input.size, stride, lead, dilated[0].size),
        **then,
    }
    matrix = Tensor(dilated.reshape(outputs, -1), weights.scale)
    return _gemm(device, matrix, layer.values("bias"), defines, layer.positions)


def float_arithmetic(device: Device, layer: FloatLstm, place: StatePlace) -> LstmArithmetic:
    product = _product(device, layer.matrix_dtype)
    family = product.family

    def channels(field: str, dtype: str = "float32") -> Array:
        return family.interleave_gates(gate_values(layer, field, dtype))

    def scales(field: str) -> Array:
        def read(name: str) -> Array | None:
            return row_scales(layer.tensors[name]) if name in layer.tensors else None

        return family.interleave_gates(gate_values(layer, field, "float32", read))

    bias = channels("bias")
    zeros = np.zeros_like(bias)
    early_bias = zeros if layer.layer_norm else bias
    input_matrix = Tensor(channels("input_weights", layer.matrix_dtype), scales("input_weights"))
    matrices = [input_matrix.values, channels("recurrent_weights", layer.matrix_dtype)]
    arrays = [early_bias, zeros, channels("peephole"), channels("layer_norm"), bias]
    scale_arrays = [input_matrix.scales, scales("recurrent_weights"), zeros, zeros, zeros]
    if layer.projection:
        projection, projection_bias = layer.tensors["projection_weights"], layer.values("projection_bias")
        matrices.append(projection.values)
        arrays.append(np.zeros(layer.output.size, np.float32) if projection_bias is None else projection_bias)
        scale_arrays.append(row_scales(projection))

    defines = dict[str, str | float](
        ACTIVATION=activation_constant(layer.activation),
        CELL_CLIP=layer.cell_clip,
        PROJECTION_CLIP=layer.projection_clip,
    )
    if layer.gate_slope:
        defines["GATE_SLOPE"] = float(layer.gate_slope)
    if layer.matrix_dtype == "int8":
        defines["SCALES"] = sum(len(family.pad_channels(values)) for values in arrays)
        arrays += scale_arrays
    if "input_gate" in place.offsets:
        defines["GATES_OFFSET"] = place.offsets["input_gate"]
        defines["GATE_BYTES"] = place.offsets["forget_gate"] - place.offsets["input_gate"]
    return LstmArithmetic(
        product=product,
        cell_files=("float_lstm_math",),
        defines=defines,
        matrices=[matrix.astype(product.weight_dtype) for matrix in matrices],
        channels=arrays,
        tables=np.zeros(2, np.int16),
        scaling={},
        # An infinite input term only saturates its gate, as it does in a single step.
        input_product=_gemm(device, input_matrix, early_bias, {"ACTIVATION": "IDENTITY", "CHECK_FINITE": False}),
    )
