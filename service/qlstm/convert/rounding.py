"""Rounds weights so that their errors cancel on typical input, and evens out channels that differ in size."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qlstm import reference
from qlstm.convert.streams import pieces
from qlstm.errors import InvalidInput
from qlstm.model import Array, FloatDense, FloatLstm, Layer, Model, Scale, Tensor, gate_names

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
    sums: list[dict[tuple[str, ...], Array]] = [{} for _ in model.layers]
    states: dict[int, reference.State] = {}
    for fresh, values in pieces(model, streams, "Weighing channels" if progress else None):
        if fresh:
            states.clear()
        for index, layer in enumerate(model.layers):
            operands = {tuple(input_matrices(layer)): values}
            with np.errstate(all="ignore"):
                values, states[index] = reference.run_layer(layer, values, states.get(index))
            check_finite(values, index, layer)
            if isinstance(layer, FloatLstm):
                operands[tuple(gate_names(gate).recurrent_weights for gate in layer.gates)] = values
            for names, operand in operands.items():
                if names and operand.shape[-1] <= _MAX_COLUMNS:
                    rows = operand.reshape(-1, operand.shape[-1]).astype(np.float64)
                    sums[index][names] = sums[index].get(names, 0) + rows.T @ rows
    return [{name: total for names, total in layer.items() for name in names} for layer in sums]


def check_finite(output: Array, index: int, layer: Layer) -> None:
    if not np.isfinite(output).all():
        raise InvalidInput(
            f"layer {index} ({layer.kind}) gives NaN or infinity on the calibration data; "
            "expected data like that which the model was trained on"
        )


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
