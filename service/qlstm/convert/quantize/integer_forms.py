"""The integer form of each float layer that has one, given the ranges of its values."""

import math
from collections.abc import Mapping

import numpy as np

from qlstm.convert.quantize.histogram import Range, peak
from qlstm.convert.quantize.rounding import Moments, compensated_codes
from qlstm.model import (
    Array,
    FloatDense,
    FloatLstm,
    IntegerActivation,
    IntegerDense,
    IntegerLstm,
    Layer,
    Signal,
    Tensor,
    gate_names,
)

# Outputs that are bounded get their whole range, whatever part of it calibration saw.
BOUNDED_OUTPUTS: dict[str, Range] = {"sigmoid": (0, 255 / 256), "softmax": (0, 255 / 256), "tanh": (-1, 127 / 128)}

# Past these sums the function is within half a code of its limit.
_SATURATED_SUMS = {"sigmoid": 6.25, "tanh": 3.125}
_MAX_BIAS_CODE = 2**30  # leaves half of the accumulator to the products
_SUM_HEADROOM = 2
_SMALLEST_SCALE = 1e-20


def has_integer_form(layer: Layer) -> bool:
    """Whether int8 takes this layer even if its input is float."""
    return isinstance(layer, FloatDense) or (isinstance(layer, FloatLstm) and not layer.gate_slope)


def int8_signal(size: int, bounds: Range) -> Signal:
    low, high = bounds
    scale = max((high - low) / 255, _SMALLEST_SCALE) if high > low else 1 / 128
    return Signal(size, "int8", scale, round(-low / scale) - 128)


def symmetric(
    real: Array, dtype: str, *, rows: bool = False, least_scale: Array | float = 0.0, moment: Array | None = None
) -> Tensor:
    """Codes with zero point 0 that span `real`, with one scale or one for each row. A `moment` guides the rounding."""
    limit = np.iinfo(dtype).max
    peaks = np.abs(real).reshape(len(real) if rows else 1, -1).max(axis=1)
    # Any scale holds zeros, and this one keeps ratios of scales moderate.
    peaks = np.where(peaks > 0, peaks, 2.0**-7)
    scales = np.maximum(np.maximum(peaks / limit, least_scale), _SMALLEST_SCALE).astype(np.float32)
    steps = real / scales.reshape(-1, *[1] * (real.ndim - 1))
    codes = np.rint(steps) if moment is None else compensated_codes(steps.reshape(len(real), -1), moment, limit)
    return Tensor(np.clip(codes, -limit, limit).astype(dtype).reshape(real.shape), scales if rows else float(scales[0]))


def _with_bias(
    weights: Array, dtype: str, bias: Array, unit: float, *, rows: bool = False, moment: Array | None = None
) -> tuple[Tensor, Tensor]:
    """Weights, and a bias at `unit` times their scale. That scale grows if the bias would not fit otherwise."""
    wide = bias.astype(np.float64) / unit
    least = np.abs(wide) / _MAX_BIAS_CODE
    tensor = symmetric(weights, dtype, rows=rows, least_scale=least if rows else least.max(), moment=moment)
    return tensor, Tensor(np.rint(wide / tensor.scales).astype(np.int32))


def integer_dense(layer: FloatDense, source: Signal, ranges: Mapping[str, Range], moments: Moments) -> list[Layer]:
    """A dense layer, then a table if its activation is one that the GEMM cannot apply."""
    weights, size, moment = layer.tensors["weights"].real(), layer.output.size, moments.get("weights")
    if "bias" in layer.tensors:
        pair = _with_bias(weights, "int8", layer.tensors["bias"].values, float(source.step), rows=True, moment=moment)
        tensors = {"weights": pair[0], "bias": pair[1]}
    else:
        tensors = {"weights": symmetric(weights, "int8", rows=True, moment=moment)}
    if layer.activation not in _SATURATED_SUMS:
        result = int8_signal(size, ranges["output"])
        return [IntegerDense(input=source, output=result, tensors=tensors, activation=layer.activation)]
    limit = _SATURATED_SUMS[layer.activation]
    sums = int8_signal(size, (max(ranges["sum"][0], -limit), min(ranges["sum"][1], limit)))
    result = int8_signal(size, BOUNDED_OUTPUTS[layer.activation])
    return [
        IntegerDense(input=source, output=sums, tensors=tensors),
        IntegerActivation(input=sums, output=result, function=layer.activation),
    ]


def _holding(bounds: Range, values: Array) -> Range:
    return min(bounds[0], float(values.min())), max(bounds[1], float(values.max()))


def integer_lstm(layer: FloatLstm, source: Signal, ranges: Mapping[str, Range], moments: Moments) -> IntegerLstm:
    real = {name: tensor.real() for name, tensor in layer.tensors.items()}
    tensors: dict[str, Tensor] = {}
    fields: dict[str, float] = {}
    for gate in layer.gates:
        names = gate_names(gate)
        moment, recurrent = moments.get(names.input_weights), names.recurrent_weights
        tensors[recurrent] = symmetric(real[recurrent], "int8", moment=moments.get(recurrent))
        if names.peephole in real:
            tensors[names.peephole] = symmetric(real[names.peephole], "int16")
        if layer.layer_norm:
            tensors[names.input_weights] = symmetric(real[names.input_weights], "int8", moment=moment)
            pair = _with_bias(real[names.layer_norm], "int16", real[names.bias], 1 / 1024)
            tensors[names.layer_norm], tensors[names.bias] = pair
            fields[f"{gate}_intermediate_scale"] = _SUM_HEADROOM * (peak(ranges[f"{gate}_sum"]) or 1) / 32767
        else:
            pair = _with_bias(real[names.input_weights], "int8", real[names.bias], float(source.step), moment=moment)
            tensors[names.input_weights], tensors[names.bias] = pair

    fresh = layer.fresh_state()
    outputs, cells = _holding(ranges["output"], fresh["output_state"]), _holding(ranges["cell"], fresh["cell_state"])
    result = hidden = int8_signal(layer.output.size, outputs)
    if layer.projection:
        hidden = int8_signal(layer.cells, ranges["hidden"])
        bias = real.get("projection_bias", np.zeros(layer.output.size))
        pair = _with_bias(real["projection_weights"], "int8", bias, float(hidden.step))
        tensors["projection_weights"], tensors["projection_bias"] = pair
        if layer.projection_clip:  # the integer clip is symmetric about code 0
            result = Signal(result.size, "int8", (peak(outputs) or 1) / 127)
    cell_scale = 2.0 ** (math.ceil(math.log2(min(max(peak(cells), 1), 64))) - 15)
    if "fresh_output_state" in real:
        tensors["fresh_output_state"] = Tensor(result.quantize(fresh["output_state"]))
    if "fresh_cell_state" in real:
        codes = np.clip(np.rint(fresh["cell_state"] / cell_scale), -32768, 32767)
        tensors["fresh_cell_state"] = Tensor(codes.astype(np.int16))
    return IntegerLstm(
        input=source,
        output=result,
        tensors=tensors,
        cell_clip=layer.cell_clip,
        projection_clip=layer.projection_clip,
        idle_steps=layer.idle_steps,
        cell_scale=cell_scale,
        hidden_state_scale=hidden.scale,
        hidden_state_zero_point=hidden.zero_point,
        input_intermediate_scale=fields.get("input_intermediate_scale"),
        forget_intermediate_scale=fields.get("forget_intermediate_scale"),
        cell_intermediate_scale=fields.get("cell_intermediate_scale"),
        output_intermediate_scale=fields.get("output_intermediate_scale"),
    )
