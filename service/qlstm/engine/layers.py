"""What each kind of layer becomes: a tiled operation if it is heavy, else stages of a fused kernel, or just labels."""

from contextlib import nullcontext
from functools import partial, singledispatch

import numpy as np

from qlstm import model
from qlstm.engine import fourier
from qlstm.engine.float_products import activation_constant, convolution, float_arithmetic, float_dense, row_scales
from qlstm.engine.gemm import integer_gemm
from qlstm.engine.integer_lstm import integer_arithmetic
from qlstm.engine.integer_softmax import IntegerSoftmaxOperation
from qlstm.engine.lstm import LstmOperation
from qlstm.engine.schedule import Argument, FunctionCall, Value
from qlstm.engine.stages import Pace, Site
from qlstm.engine.tiled_rnn import tiled_rnn
from qlstm.errors import InvalidModel
from qlstm.model import Array, Signal, Tensor
from qlstm.model.moving_layers import Rearrangement
from qlstm.model.signal import MAX_SIGNAL_SIZE
from qlstm.model.wiring import ZERO, constant_labels

# A tiled product costs a launch, but reads its weights once for many steps. It is quicker from this many weights on,
# or from an eighth of them if a step uses each many times.
TILED_WEIGHTS = 8192
_MANY_USES = 256


@singledispatch
def lower(layer: model.Layer, reads: Array, site: Site) -> Value | Array:
    """Takes the labels that the layer reads, and returns its output as a value or as labels."""
    raise InvalidModel(f"there is no kernel for a layer of class {type(layer).__name__}")


@lower.register
def _(layer: model.IntegerLstm, reads: Array, site: Site) -> Value:
    operation = partial(LstmOperation, site.device, layer, site.place, has_twin=site.has_twin)
    return site.tiled(lambda: operation(integer_arithmetic(site.device, layer)), layer, reads)


@lower.register
def _(layer: model.FloatLstm, reads: Array, site: Site) -> Value:
    operation = partial(LstmOperation, site.device, layer, site.place, has_twin=site.has_twin)
    return site.tiled(lambda: operation(float_arithmetic(site.device, layer, site.place)), layer, reads)


@lower.register
def _(layer: model.IntegerDense, reads: Array, site: Site) -> Value:
    return site.tiled(lambda: integer_gemm(site.device, layer.gemm), layer, reads)


@lower.register
def _(layer: model.IntegerSoftmax, reads: Array, site: Site) -> Value:
    return site.tiled(lambda: IntegerSoftmaxOperation(site.device, layer), layer, reads)


def _is_heavy(layer: model.Layer) -> bool:
    weights = layer.tensors["weights"].values
    uses = layer.output.size // len(weights)
    return weights.size >= (TILED_WEIGHTS // 8 if uses >= _MANY_USES else TILED_WEIGHTS)


def _checked_if_heavy(layer: model.Layer, result: Value, site: Site) -> Value:
    """A heavy layer on a loop is a stage, but an infinite result must fail the step as it does in a tiled kernel."""
    return site.schedule.pointwise("CHECKED", [result.labels]) if _is_heavy(layer) else result


def heavy_multiplications(layer: model.Layer) -> int:
    """Those of a step that a tiled kernel would do, if the layer were on no loop."""
    if isinstance(layer, model.FloatDense | model.Conv1d | model.Conv2d):
        is_tiled = _is_heavy(layer) and getattr(layer, "groups", 1) == 1
        return is_tiled * layer.output.size * int(layer.tensors["weights"].values[0].size)
    if isinstance(layer, model.Rnn):
        return (_weight_count(layer) >= TILED_WEIGHTS) * _weight_count(layer) * layer.rows * layer.length
    if isinstance(layer, model.Fourier) and not fourier.has_fast_transform(layer.points):
        return layer.points * layer.output.size
    return 0


def _weight_count(layer: model.Rnn) -> int:
    return sum(layer.tensors[name].values.size for name in ("input_weights", "recurrent_weights"))


def _reshaped(layer: model.Layer, *shape: int) -> dict[str, Tensor]:
    """The layer's tensors, with the weights of each output in this shape."""
    weights = layer.tensors["weights"]
    return {**layer.tensors, "weights": Tensor(weights.values.reshape(len(weights.values), *shape), weights.scale)}


def _product(tensors: dict[str, Tensor], reads: Array, site: Site, activation: str = "none") -> Value | Array:
    """A dense layer on each row of `reads`."""
    outputs, inputs = tensors["weights"].values.shape
    dense = model.FloatDense(input=Signal(inputs), output=Signal(outputs), tensors=tensors, activation=activation)
    rows = reads.reshape(-1, inputs)
    at_once = max(1, MAX_SIGNAL_SIZE // max(inputs, outputs))
    parts = [
        lower(dense.for_rows(len(part)), part.ravel(), site)
        for part in np.split(rows, range(at_once, len(rows), at_once))
    ]
    return parts[0] if len(parts) == 1 else np.concatenate([_labels(part) for part in parts])


def _labels(lowered: Value | Array) -> Array:
    return lowered.labels if isinstance(lowered, Value) else lowered


@lower.register
def _(layer: model.FloatDense, reads: Array, site: Site) -> Value:
    if _is_heavy(layer) and site.pace is not Pace.LOOP:
        return site.tiled(lambda: float_dense(site.device, layer, site.then), layer, reads)
    tensors = _reshaped(layer, 1, 1, -1)
    same = model.Conv2d(
        input=layer.input, output=layer.output, tensors=tensors, size=(1, 1), activation=layer.activation
    )
    return _checked_if_heavy(layer, site.convolve(same, reads), site)


@lower.register
def _(layer: model.Conv1d, reads: Array, site: Site) -> Value:
    _, taps, channels = layer.tensors["weights"].values.shape
    length = layer.pad_before + reads.size // channels + layer.pad_after
    if (_is_heavy(layer) and site.pace is not Pace.LOOP) or length * channels > MAX_SIGNAL_SIZE:
        return site.tiled(lambda: convolution(site.device, layer, site.then), layer, reads)
    padded = np.pad(reads, (layer.pad_before * channels, layer.pad_after * channels), constant_values=ZERO)
    same = model.Conv2d(
        input=Signal(padded.size),
        output=layer.output,
        tensors=_reshaped(layer, 1, taps, channels),
        size=(1, length),
        stride=(1, layer.stride),
        dilation=(1, layer.dilation),
        activation=layer.activation,
    )
    return _checked_if_heavy(layer, site.convolve(same, padded), site)


@lower.register
def _(layer: model.Conv2d, reads: Array, site: Site) -> Value | Array:
    weights = layer.tensors["weights"].values
    if (
        layer.groups > 1
        or not _is_heavy(layer)
        or layer.output.size // len(weights) * weights[0].size > MAX_SIGNAL_SIZE
    ):
        return site.convolve(layer, reads)
    axes = zip(layer.output_shape[:2], layer.stride, layer.dilation, weights.shape[1:3], strict=True)
    down, across = (stride * np.arange(size)[:, None] + gap * np.arange(taps) for size, stride, gap, taps in axes)
    windows = reads.reshape(layer.rows, *layer.size, -1)[:, down[:, None, :, None], across[None, :, None, :]]
    return _product(_reshaped(layer, -1), windows, site, layer.activation)


@lower.register
def _(layer: model.Fourier, reads: Array, site: Site) -> Value | Array:
    if fourier.has_fast_transform(layer.points):
        if layer.inverse:
            return fourier.inverse(site.schedule, reads.reshape(-1, layer.bins, 2)).ravel()
        return fourier.forward(site.schedule, reads.reshape(-1, layer.points)).ravel()
    if layer.inverse:
        responses = np.fft.irfft(np.eye(2 * layer.bins).view(np.complex128), layer.points)
    else:
        responses = np.fft.rfft(np.eye(layer.points)).view(np.float64)
    return _product({"weights": Tensor(responses.T.astype(np.float32))}, reads, site)


@lower.register
def _(layer: model.Rnn, reads: Array, site: Site) -> Value:
    may_tile = _weight_count(layer) >= TILED_WEIGHTS and site.pace is not Pace.LOOP
    if may_tile and (operation := site.shared(lambda: tiled_rnn(site.device, layer, site.place))):
        return site.schedule.tiled(operation, reads, "float32", layer.output.size, "float32")
    rows, length = layer.rows, layer.length
    given, start = np.split(reads.reshape(rows, -1), [length * (layer.inputs + layer.masked)], axis=1)
    given = given.reshape(rows, length, -1)
    tensors = {"weights": layer.tensors["input_weights"]}
    tensors |= {"bias": layer.tensors["bias"]} if "bias" in layer.tensors else {}
    products = _labels(_product(tensors, given[..., : layer.inputs], site))
    with site.schedule.loop() if layer.carried and site.pace is Pace.LONG else nullcontext():
        return _recurrence(layer, products, start, given[..., -1], site)


def _recurrence(layer: model.Rnn, products: Array, start: Array, mask: Array, site: Site) -> Value:
    schedule, rows, length, cells = site.schedule, layer.rows, layer.length, layer.cells
    terms = schedule.in_work(products)
    if layer.carried:
        start = site.carried_state("state", rows * layer.state_size).labels
    pointers = [terms, schedule.in_work(start), schedule.in_work(mask) if layer.masked else terms]
    result = schedule.work(layer.output.size)
    reset = schedule.work(rows * cells) if layer.cell == "gru_reset_before" else result
    weights = layer.tensors["recurrent_weights"].real().T
    extra = layer.values("peepholes" if layer.cell == "lstm" else "recurrent_bias")
    arguments: list[Argument] = [
        *(result, *pointers, reset, weights, np.zeros(3 * cells, np.float32) if extra is None else extra),
        *(f"{layer.cell.upper()}_CELL", activation_constant(layer.activation), layer.gate_slope),
        *(rows, length, cells, layer.reverse, layer.masked),
    ]
    schedule.add(
        FunctionCall("recur", *arguments), cost=rows * length * (weights.size + 128 * max(cells, schedule.lanes))
    )
    if layer.carried:
        site.keep("state", result.labels[layer.final_state])
    return result


@lower.register
def _(layer: model.State, reads: Array, site: Site) -> Value:
    return site.recall("value", reads.size, reads, reads.size)


@lower.register
def _(layer: model.Context, reads: Array, site: Site) -> Value | Array:
    if not site.steps_in_order:
        return site.recall("context", layer.kept, reads, layer.output.size, layer.input.dtype)
    window = np.concatenate([site.carried_state("context", layer.kept, layer.input.dtype).labels, reads])
    site.keep("context", window[-layer.kept :], layer.input.dtype)
    return window


@lower.register
def _(layer: model.OverlapAdd, reads: Array, site: Site) -> Value | Array:
    schedule, hop = site.schedule, layer.output.size
    if site.steps_in_order:
        earlier = np.pad(site.carried_state("overlap", layer.kept).labels, (0, hop), constant_values=ZERO)
        total = site.apply("Add", earlier, reads).labels
        site.keep("overlap", total[hop:])
        return total[:hop]
    if schedule.whole(reads) is schedule.input:  # The input may be PCM or float16.
        reads = schedule.pointwise("COPY", [reads]).labels
    source, result = schedule.finished(reads, "float32"), schedule.value(hop)
    before, after = site.state("overlap", layer.kept), site.next_state("overlap", layer.kept)
    schedule.add(FunctionCall("OVERLAP_ADD", result, hop, source, source.size, before, after), cost=32 * source.size)
    return result


@lower.register
def _(layer: Rearrangement, reads: Array, site: Site) -> Array:
    indices = layer.indices
    return np.where(indices < 0, constant_labels(layer.input.zero_point), reads[indices])


@lower.register
def _(layer: model.Map, reads: Array, site: Site) -> Value:
    return site.apply(layer.function, *reads.reshape(-1, layer.arity).T)


@lower.register
def _(layer: model.Reduce, reads: Array, site: Site) -> Value:
    return site.reduce(layer.function, reads.reshape(-1, layer.length))


@lower.register
def _(layer: model.FloatActivation, reads: Array, site: Site) -> Value | Array:
    if layer.function == "relu6":
        return site.apply("Clip", reads, constant_labels(0), constant_labels(6))
    return reads if layer.function == "identity" else site.apply(layer.function.capitalize(), reads)


@lower.register
def _(layer: model.Scale, reads: Array, site: Site) -> Value:
    return site.apply("Mul", reads, constant_labels(layer.tensors["weights"].values))


@lower.register
def _(layer: model.Magnitude, reads: Array, site: Site) -> Value:
    parts = reads.reshape(-1, 2, layer.channels)
    return site.schedule.pointwise("MAGNITUDE", [parts[:, 0], parts[:, 1]], settings=[layer.epsilon])


@lower.register
def _(layer: model.FloatSoftmax, reads: Array, site: Site) -> Value:
    top = site.reduce("Max", reads[None]).labels
    shifted = site.schedule.pointwise("SCALED_DIFFERENCE", [reads, top], settings=[layer.beta]).labels
    exponentials = site.apply("Exp", shifted).labels
    total = site.reduce("Add", exponentials[None]).labels
    if layer.log:
        return site.apply("Sub", shifted, site.apply("Log", total).labels)
    return site.apply("Div", exponentials, total)


@lower.register
def _(layer: model.LayerNorm, reads: Array, site: Site) -> Value:
    pointwise = site.schedule.pointwise
    mean = site.apply("Div", site.reduce("Add", reads[None]).labels, constant_labels(reads.size)).labels
    squares = site.reduce("Add", pointwise("SQUARED_DIFFERENCE", [reads, mean]).labels[None]).labels
    scale = pointwise("INVERSE_DEVIATION", [squares], settings=[reads.size, layer.epsilon]).labels
    weights, bias = (constant_labels(layer.tensors[name].values) for name in ("weights", "bias"))
    return pointwise("NORMALISE", [reads, mean, scale, weights, bias])


@lower.register
def _(layer: model.Embedding, reads: Array, site: Site) -> Value:
    table = layer.tensors["weights"]
    read = "vload_half" if layer.matrix_dtype == "float16" else "READ_PLAIN"
    settings: list[Argument] = [read, table.values, row_scales(table), *table.values.shape]
    columns = constant_labels(np.arange(table.values.shape[1]))
    return site.schedule.pointwise("EMBED", [reads[:, None], columns], settings=settings)


@lower.register
def _(layer: model.IntegerActivation, reads: Array, site: Site) -> Value:
    result = site.schedule.value(reads.size, layer.output.dtype)
    return site.schedule.pointwise("LOOK_UP", [reads], result, [layer.table])


@lower.register
def _(layer: model.Quantize, reads: Array, site: Site) -> Value:
    codes = layer.output
    settings = [float(codes.step), codes.zero_point, *codes.code_range, *layer.clip_bounds]
    site.schedule.open.quantizes = True
    return site.schedule.pointwise("QUANTIZE", [reads], site.schedule.value(codes.size, codes.dtype), settings)


@lower.register
def _(layer: model.Dequantize, reads: Array, site: Site) -> Value:
    return site.schedule.pointwise("DEQUANTIZE", [reads], settings=[float(layer.input.step), layer.input.zero_point])
