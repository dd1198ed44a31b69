"""Random layers whose scales keep gates and outputs off their limits, as a trained layer's do."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from benchmarks.shapes import Layer
from qlstm.convert.quantize import quantize
from qlstm.model import GATES, FloatLstm, IntegerLstm, Model, Rnn, Signal, Tensor, gate_names

GRU = "fp16 GRU"
OPTIONS = ("cifg", "peephole", "layer-norm")
UNIT_SCALE = 1 / 128  # Codes cover [-1, 1).


def random_lstm(layer: Layer, options: Collection[str], rng: np.random.Generator) -> IntegerLstm:
    def weights(rows: int, columns: int) -> Tensor:
        return Tensor(rng.integers(-127, 128, (rows, columns), np.int8), 3 * UNIT_SCALE / columns**0.5)

    def per_cell(low: int) -> Tensor:
        return Tensor(rng.integers(low, 2**15, layer.cells, np.int16), 2.0**-15)

    tensors = {}
    scales: dict[str, Any] = {}
    for gate in GATES[1:] if "cifg" in options else GATES:
        names = gate_names(gate)
        tensors[names.input_weights] = weights(layer.cells, layer.inputs)
        tensors[names.recurrent_weights] = weights(layer.cells, layer.outputs)
        tensors[names.bias] = Tensor(rng.integers(-(2**15), 2**15, layer.cells, np.int32))
        if "peephole" in options and gate != "cell":
            tensors[names.peephole] = per_cell(low=-(2**15) + 1)
        if "layer-norm" in options:
            tensors[names.layer_norm] = per_cell(low=2**14)
            scales[f"{gate}_intermediate_scale"] = 2.0**-12
    if layer.projection:
        tensors["projection_weights"] = weights(layer.projection, layer.cells)
    return IntegerLstm(
        input=Signal(layer.inputs, "int8", UNIT_SCALE, 3),
        output=Signal(layer.outputs, "int8", UNIT_SCALE, -2),
        tensors=tensors,
        hidden_state_scale=UNIT_SCALE,
        hidden_state_zero_point=-2,
        **scales,
    )


def _random_gru(layer: Layer, rng: np.random.Generator) -> Rnn:
    def uniform(*shape: int) -> Tensor:
        return Tensor((rng.uniform(-3, 3, shape) / shape[-1] ** 0.5).astype(np.float32))

    gates = 3 * layer.cells
    tensors = {"input_weights": uniform(gates, layer.inputs), "recurrent_weights": uniform(gates, layer.cells)}
    tensors |= {"bias": uniform(gates), "recurrent_bias": uniform(layer.cells)}
    return Rnn(input=Signal(layer.inputs), output=Signal(layer.cells), tensors=tensors, cell="gru")


def random_model(layer: Layer, form: str) -> Model:
    """`form` is an LSTM's precision, "int8 with options" for CIFG, peephole and layer norm together, or GRU."""
    if form == GRU:
        return quantize(Model([_random_gru(layer, np.random.default_rng(0))]), "fp16")
    lstm = random_lstm(layer, OPTIONS if form == "int8 with options" else (), np.random.default_rng(0))
    if form in ("int8", "int8 with options"):
        return Model([lstm])
    bias_scale = np.float32(2.0**-16)
    real = {name: Tensor(t.real() * (bias_scale if t.scale is None else 1)) for name, t in lstm.tensors.items()}
    return quantize(Model([FloatLstm(input=Signal(layer.inputs), output=Signal(layer.outputs), tensors=real)]), form)
