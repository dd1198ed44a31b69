"""Rounds weights so that their errors cancel on typical input, and evens out channels that differ in size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qlstm import reference
from qlstm.convert.quantize.streams import check_finite, sweeps, without_window
from qlstm.model import (
    Array,
    Conv1d,
    Conv2d,
    FloatDense,
    FloatLstm,
    Layer,
    Model,
    Rnn,
    Scale,
    Signal,
    Tensor,
    gate_names,
)
from qlstm.model.signal import MAX_SIGNAL_SIZE
from qlstm.model.wiring import FIRST_LAYER

# For one layer: by the name of a matrix, the sum of x x^T over the vectors x that it multiplied.
Moments = Mapping[str, Array]

_MAX_COLUMNS = 2048  # a moment's size is the square of this
# The share of the mean energy that every direction is assumed to have, since later input will differ from the samples.
_DAMPING = 0.1
_SMALLEST_CHANNEL = 1 / 16  # of the median; a channel that was silent in the samples may not stay so
_MIN_SPREAD = 2


def input_matrices(layer: Layer) -> list[str]:
    if isinstance(layer, FloatLstm):
        return [gate_names(gate).input_weights for gate in layer.gates]
    return ["weights"] if isinstance(layer, FloatDense) else []


def measure_moments(model: Model, streams: Sequence[Array], progress: bool = False) -> list[Moments]:
    """For each layer of a float model, on encoded `streams`."""
    model, streams = without_window(model, streams)
    sums: list[dict[tuple[str, ...], Array]] = [{} for _ in model.layers]
    for values, _ in sweeps(model, streams, "Weighing channels" if progress else None):
        for index, (layer, wire) in enumerate(zip(model.layers, model.wiring.reads, strict=True)):
            for names, operand in _operands(layer, wire.read(values, "float32"), values[FIRST_LAYER + index]).items():
                if operand.shape[-1] <= _MAX_COLUMNS:
                    check_finite(operand, f"layer {index} ({layer.kind}) reads")
                    rows = operand.reshape(-1, operand.shape[-1]).astype(np.float64)
                    sums[index][names] = sums[index].get(names, 0) + rows.T @ rows
    return [{name: total for names, total in layer.items() for name in names} for layer in sums]


def _operands(layer: Layer, input: Array, output: Array) -> dict[tuple[str, ...], Array]:
    """The vectors [..., columns] that a layer's matrices multiply, by the names of those matrices."""
    if isinstance(layer, FloatLstm):
        recurrent = tuple(gate_names(gate).recurrent_weights for gate in layer.gates)
        return {tuple(input_matrices(layer)): input, recurrent: output}
    if isinstance(layer, Rnn):
        x = input.reshape(-1, layer.row_input)[:, : layer.length * (layer.inputs + layer.masked)]
        h = output.reshape(-1, layer.row_output)[:, : layer.length * layer.cells]
        return {
            ("input_weights",): x.reshape(-1, layer.inputs + layer.masked)[:, : layer.inputs],
            ("recurrent_weights",): h.reshape(-1, layer.cells),
        }
    if isinstance(layer, Conv1d) or (isinstance(layer, Conv2d) and layer.groups == 1):
        weights = layer.tensors["weights"].values
        columns = weights[0].size
        if columns <= _MAX_COLUMNS and (size := layer.output.size // len(weights) * columns) <= MAX_SIGNAL_SIZE:
            # With the identity for weights, a convolution gives its windows.
            identity = Tensor(np.eye(columns, dtype=np.float32).reshape(columns, *weights.shape[1:]))
            windows = replace(layer, output=Signal(size), tensors={"weights": identity}, activation="none")
            return {("weights",): reference.run_layer(windows, input)[0].reshape(-1, columns)}
    return {("weights",): input} if isinstance(layer, FloatDense) else {}


def compensated_codes(steps: Array, moment: Array, limit: int) -> Array:
    """Round `steps` [rows, columns] a column at a time, and let the columns still to come make up for its error.

    The method is GPTQ (Frantar et al., 2022), with the columns of most energy first.
    """
    order = np.argsort(-np.diag(moment), kind="stable")
    damped = moment[np.ix_(order, order)] / (np.diag(moment).mean() or 1) + _DAMPING * np.eye(len(order))
    factor = np.linalg.cholesky(np.linalg.inv(damped))
    codes, errors = np.empty(steps.shape), np.empty(steps.shape[::-1])
    for place, column in enumerate(order):
        wanted = steps[:, column] - factor[place, :place] @ errors[:place]
        codes[:, column] = np.clip(np.rint(wanted), -limit, limit)
        errors[place] = (wanted - codes[:, column]) / factor[place, place]
    return codes


def equalized(layer: Layer, moments: Moments) -> tuple[Scale, Layer] | None:
    """A scale for each input channel and the layer that undoes it, or None where the channels are already even.

    Each channel and its column of weights end up in the same proportion, so that both lose alike to rounding.
    """
    names = input_matrices(layer)
    if not names or names[0] not in moments:
        return None
    real = {name: tensor.real() for name, tensor in layer.tensors.items()}
    columns = np.linalg.norm(np.concatenate([real[name] for name in names]).astype(np.float64), axis=0)
    factors = np.sqrt(_relative(columns) / _relative(np.sqrt(np.diag(moments[names[0]])))).astype(np.float32)
    if factors.max() < _MIN_SPREAD * factors.min():
        return None
    tensors = {name: Tensor(values / factors if name in names else values) for name, values in real.items()}
    scale = Scale(input=layer.input, output=layer.input, tensors={"weights": Tensor(factors)})
    return scale, replace(layer, tensors=tensors)


def _relative(sizes: Array) -> Array:
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1
    relative: Array = np.maximum(sizes / typical, _SMALLEST_CHANNEL)
    return relative
