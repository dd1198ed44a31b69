"""Seeded random layers whose gates are neither dead nor saturated, so that mistakes show in the output."""

import numpy as np

from qlstm.model import GATES, FloatLstm, IntegerDense, IntegerLstm, Signal, Tensor, gate_names


def random_codes(rng, shape, dtype="int8"):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max, shape, dtype=dtype, endpoint=True)


def random_signal(rng, size, dtype="int8"):
    middle = 128 if dtype == "uint8" else 0
    return Signal(size, dtype, rng.uniform(0.006, 0.012), middle + int(rng.integers(-30, 30)))


def _matrix(rng, rows, columns):
    return Tensor(random_codes(rng, (rows, columns)), rng.uniform(1.5, 3.5) / (127 * np.sqrt(columns)))


def _bias(rng, size, scale):
    return Tensor(np.rint(rng.normal(0, 0.4, size) / scale).astype(np.int32))


def random_integer_lstm(
    rng, inputs, cells, outputs=None, *, cifg=False, peephole=False, layer_norm=False, projection_bias=True, **params
):
    """`outputs` adds a projection. `params` override the layer's fields, `input` and `output` among them."""
    source = params.pop("input", None) or random_signal(rng, inputs)
    result = params.pop("output", None) or random_signal(rng, outputs or cells)
    if params.get("projection_clip"):
        result = Signal(result.size, "int8", result.scale, 0)
    tensors, fields = {}, {"cell_scale": 2.0 ** int(rng.integers(-14, -9))}
    for gate in GATES[cifg:]:
        names = gate_names(gate)
        tensors[names.input_weights] = _matrix(rng, cells, inputs)
        tensors[names.recurrent_weights] = _matrix(rng, cells, result.size)
        bias_scale = tensors[names.input_weights].scale * source.scale
        if peephole and gate != "cell":
            tensors[names.peephole] = Tensor(random_codes(rng, cells, "int16"), rng.uniform(0.2, 0.6) / 32767)
        if layer_norm:
            tensors[names.layer_norm] = Tensor(random_codes(rng, cells, "int16"), rng.uniform(1, 2) / 32767)
            bias_scale = tensors[names.layer_norm].scale / 1024
            fields[f"{gate}_intermediate_scale"] = rng.uniform(0.0003, 0.004)
        tensors[names.bias] = _bias(rng, cells, bias_scale)
    if outputs:
        hidden = random_signal(rng, cells)
        fields |= {"hidden_state_scale": hidden.scale, "hidden_state_zero_point": hidden.zero_point}
        tensors["projection_weights"] = _matrix(rng, outputs, cells)
        if projection_bias:
            tensors["projection_bias"] = _bias(rng, outputs, tensors["projection_weights"].scale * hidden.scale)
    return IntegerLstm(input=source, output=result, tensors=tensors, **(fields | params))


def random_integer_dense(rng, source, outputs, activation="none", dtype="int8"):
    scales = rng.uniform(0.5, 1.5, outputs) / (127 * np.sqrt(source.size))
    tensors = {
        "weights": Tensor(random_codes(rng, (outputs, source.size)), scales),
        "bias": _bias(rng, outputs, scales * source.scale),
    }
    return IntegerDense(input=source, output=random_signal(rng, outputs, dtype), tensors=tensors, activation=activation)


def random_matrix(rng, shape, precision="fp32"):
    real = rng.normal(0, 1 / np.sqrt(np.prod(shape[1:])), shape).astype(np.float32)
    if precision != "int8-weights":
        return Tensor(real.astype({"fp32": np.float32, "fp16": np.float16}[precision]))
    peaks = np.abs(real).max(axis=tuple(range(1, len(shape))), keepdims=True)
    return Tensor(np.rint(real / peaks * 127).astype(np.int8), peaks.ravel() / 127)


def random_vector(rng, size, mean=0.0):
    return Tensor(rng.normal(mean, 0.3, size).astype(np.float32))


def random_float_lstm(
    rng, inputs, cells, outputs=None, *, cifg=False, peephole=False, layer_norm=False, precision="fp32", **params
):
    tensors = {}
    for gate in GATES[cifg:]:
        names = gate_names(gate)
        tensors[names.input_weights] = random_matrix(rng, (cells, inputs), precision)
        tensors[names.recurrent_weights] = random_matrix(rng, (cells, outputs or cells), precision)
        tensors[names.bias] = random_vector(rng, cells)
        if peephole and gate != "cell":
            tensors[names.peephole] = random_vector(rng, cells)
        if layer_norm:
            tensors[names.layer_norm] = random_vector(rng, cells, mean=0.7)
    if outputs:
        tensors["projection_weights"] = random_matrix(rng, (outputs, cells), precision)
        tensors["projection_bias"] = random_vector(rng, outputs)
    return FloatLstm(input=Signal(inputs), output=Signal(outputs or cells), tensors=tensors, **params)
