"""Finds the scaler that a model applies to its input before any weights read it."""

from collections.abc import Iterator

import numpy as np

from qlstm.model.float_layers import Scale
from qlstm.model.graph_layers import Map, State
from qlstm.model.layer import Layer
from qlstm.model.model import Model
from qlstm.model.moving_layers import Context, Rearrangement
from qlstm.model.signal import Array
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, INPUT, Wire, constant_of

# A trace is [3, values]: each value is a factor times one input, plus a shift. Its rows are that input's index, the
# factor and the shift. A constant has the factor 0, and a value that is neither has NaN.
_UNKNOWN = np.array([[0.0], [np.nan], [np.nan]])


def input_scaler(model: Model) -> Array | None:
    """[2, inputs]: the factor and shift with which each input reaches the model's weights. None if all are 1 and 0."""
    plain = np.repeat([[1.0], [0.0]], model.input.size, axis=1)
    scaler = plain.copy()
    with np.errstate(all="ignore"):
        for layer, read in _first_readers(model):
            if layer.tensors:
                scaler[:, read[0].astype(int)] = read[1:]
    return None if np.array_equal(scaler, plain) else scaler


def _first_readers(model: Model) -> Iterator[tuple[Layer, Array]]:
    """Each layer that does more than scale or move the input, and the trace of the inputs that it reads."""
    size = model.input.size
    traces = {INPUT: np.stack([np.arange(size), np.ones(size), np.zeros(size)])}
    for source, (layer, wire) in enumerate(zip(model.layers, model.wiring.reads, strict=True), FIRST_LAYER):
        if traces.keys() & wire.sources:
            read = _read(wire, traces)
            if (trace := _through(layer, read)) is None:
                yield layer, read[:, np.isfinite(read).all(axis=0) & (read[1] != 0)]
            else:
                traces[source] = trace


def _read(wire: Wire, traces: dict[int, Array]) -> Array:
    read = np.repeat(_UNKNOWN, wire.size, axis=1)
    for source, places, elements in wire.parts:
        if source == CONSTANT:
            read[1, places], read[2, places] = 0, constant_of(elements)
        elif source in traces:
            read[:, places] = traces[source][:, elements]
    return read


def _through(layer: Layer, read: Array) -> Array | None:
    """The trace of a layer's output, if the layer only scales, delays or moves what it reads."""
    if isinstance(layer, State):
        return read
    if isinstance(layer, Context):
        return read[:, np.arange(-layer.kept, layer.input.size) % layer.input.size]
    if isinstance(layer, Rearrangement):
        return np.where(layer.indices < 0, _UNKNOWN, read[:, layer.indices])
    if isinstance(layer, Scale):
        return np.concatenate([read[:1], read[1:] * layer.tensors["weights"].values])
    if not isinstance(layer, Map) or layer.function not in ("Add", "Sub", "Mul", "Div"):
        return None
    (x_input, x_factor, x_shift), (y_input, y_factor, y_shift) = read[:, ::2], read[:, 1::2]
    if layer.function == "Sub":
        y_factor, y_shift = -y_factor, -y_shift
    elif layer.function == "Div":
        y_factor, y_shift = np.where(y_factor == 0, 0, np.nan), 1 / y_shift
    if layer.function in ("Add", "Sub"):
        factor, shift = x_factor + y_factor, x_shift + y_shift
    else:
        factor, shift = x_factor * y_shift + y_factor * x_shift, x_shift * y_shift
    trace = np.stack([np.where(x_factor == 0, y_input, x_input), factor, shift])
    return np.where((x_factor == 0) | (y_factor == 0), trace, _UNKNOWN)
