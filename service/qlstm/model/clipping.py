"""Counts the real input values that lie beyond what a model's first 8-bit signal holds."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

import numpy as np

from qlstm.model.float_layers import Scale
from qlstm.model.graph_layers import Map, State
from qlstm.model.layer import Layer
from qlstm.model.model import Model
from qlstm.model.moving_layers import Context, Quantize, Rearrangement
from qlstm.model.signal import Array, Signal
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, INPUT, Wire, constant_of

# A trace is [3, values]: each value is a factor times one input, plus a shift. Its rows are that input's index, the
# factor and the shift. A constant has the factor 0, and a value that is neither has NaN.
_UNKNOWN = np.array([[0.0], [np.nan], [np.nan]])
_bounds: WeakKeyDictionary[Model, Array | None] = WeakKeyDictionary()


def count_clipped(model: Model, values: Array, offset: int | Array = 0) -> Array:
    """How many of each row's values are clipped, as int64 [B], for `values` [B, ...] as the user sent them.

    A row is whole steps, or a chunk that starts `offset` values into a step: one number, or one for each row.
    """
    pcm = bool(model.sample_rate) and values.dtype == np.int16
    if not values.size or not (pcm or values.dtype.kind == "f") or (bounds := input_bounds(model)) is None:
        return np.zeros(len(values), np.int64)
    rows: Array = values.reshape(len(values), -1)
    size = model.input.size
    if np.any(offset) or rows.shape[1] % size:
        bounds = bounds[:, (np.reshape(offset, (-1, 1)) + np.arange(rows.shape[1])) % size]
    else:
        rows = rows.reshape(len(rows), -1, size)
    low, high = bounds * 32768 if pcm else bounds
    counts: Array = ((rows < low) | (rows > high)).reshape(len(rows), -1).sum(axis=1, dtype=np.int64)
    return counts


def input_bounds(model: Model) -> Array | None:
    """[2, inputs]: the lowest and highest real value of each input that is not clipped. None if none ever is."""
    if model not in _bounds:
        with np.errstate(all="ignore"):
            _bounds[model] = _find_bounds(model)
    return _bounds[model]


def _held(signal: Signal) -> Array:
    """Up to half a code past either end, a value is only rounded."""
    held: Array = (np.add(signal.code_range, (-0.5, 0.5)) - signal.zero_point) * signal.step
    return held


def _find_bounds(model: Model) -> Array | None:
    size = model.input.size
    if model.input.quantized:
        return np.repeat(_held(model.input)[:, None], size, axis=1).astype(np.float32)
    if not any(isinstance(layer, Quantize) for layer in model.layers):
        return None
    bounds = np.repeat([[-np.inf], [np.inf]], size, axis=1)
    for layer, (inputs, factors, shifts) in _first_readers(model):
        if isinstance(layer, Quantize):
            ends = (_held(layer.output)[:, None] - shifts) / factors
            np.maximum.at(bounds[0], inputs.astype(int), ends.min(axis=0))
            np.minimum.at(bounds[1], inputs.astype(int), ends.max(axis=0))
    return bounds.astype(np.float32) if np.isfinite(bounds).any() else None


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
