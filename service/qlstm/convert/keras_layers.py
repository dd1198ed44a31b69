"""Adds the layers that one Keras layer stands for to a stream."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qlstm.convert.keras_stream import KerasLayer, Stream, sizes
from qlstm.errors import InvalidModel
from qlstm.model import (
    GATES,
    Array,
    Context,
    Conv1d,
    Embedding,
    FloatActivation,
    FloatDense,
    FloatLstm,
    FloatSoftmax,
    LayerNorm,
    Pad,
    Signal,
    Tensor,
    gate_names,
)

MAX_BATCH_NORM_CHANNELS = 1024  # it becomes a square matrix

_ELEMENTWISE = ("tanh", "relu", "relu6", "sigmoid")
_ACTIVATIONS = ("linear", *_ELEMENTWISE, "softmax", "log_softmax")


def _vector(values: Array) -> Tensor:
    return Tensor(values.astype(np.float32))


def _kernel_and_bias(layer: KerasLayer, stream: Stream, path: str, *shapes: tuple[int, ...]) -> list[Array]:
    """The matrices of these shapes, then the bias, which is zero if the layer has none."""
    bias_shape = shapes[0][-1:]
    if layer.expect("use_bias", True, False):
        return stream.weights.read(path, [*shapes, bias_shape])
    return [*stream.weights.read(path, list(shapes)), np.zeros(bias_shape, np.float32)]


def _expect_last_axis(layer: KerasLayer, stream: Stream) -> None:
    last = len(stream.shape) + stream.sees_time(layer)
    layer.expect("axis", -1, last, [-1], [last])


def _expect_one_vector(stream: Stream) -> None:
    if not stream.shape or stream.size != stream.channels:
        raise InvalidModel(f"the input is {stream}; expected one vector for each step")


def _lstm(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("go_backwards", False, advice="Reading backwards needs the whole sequence, so it cannot be streamed")
    layer.expect("return_state", False, advice="Each session keeps its own state")
    layer.expect("recurrent_activation", "sigmoid")
    layer.ignore("stateful", "unroll", "zero_output_for_mask", "unit_forget_bias", "dropout", "recurrent_dropout")
    layer.ignore("seed", "use_cudnn")
    if not stream.timed and not stream.summarized and stream.shape[:-1] == (1,):
        stream.timed, stream.steps, stream.shape = True, 1, stream.shape[1:]
    if not stream.sees_time(layer) or len(stream.shape) != 1:
        raise InvalidModel(f"it does not run over the steps of the model's input, but within {stream}")

    cells = layer.size("units")
    shapes = (stream.size, 4 * cells), (cells, 4 * cells)
    packed = _kernel_and_bias(layer, stream, f"{layer.path}/cell", *shapes)
    tensors = {}
    for gate, kernel, recurrent, bias in zip(GATES, *(np.split(part.T, 4) for part in packed), strict=True):
        names = gate_names(gate)
        tensors[names.input_weights], tensors[names.recurrent_weights] = Tensor(kernel), Tensor(recurrent)
        tensors[names.bias] = _vector(bias)
    stream.add(FloatLstm, (cells,), tensors=tensors, activation=layer.expect("activation", *_ELEMENTWISE))
    if not layer.expect("return_sequences", False, True):
        stream.summarize()


def _activate(stream: Stream, function: str) -> None:
    if function in _ELEMENTWISE:
        stream.add(FloatActivation, stream.shape, function=function)
    elif function != "linear":
        _expect_one_vector(stream)
        stream.add(FloatSoftmax, stream.shape, log=function == "log_softmax")


def _affine(stream: Stream, shape: tuple[int, ...], weights: Array, bias: Array, function: str, **window: int) -> None:
    """`weights` is [outputs, kernel, channels]. With no window it is applied at each position."""
    dense = not window and stream.size == stream.channels
    tensors = {"weights": Tensor(weights[:, 0] if dense else weights), "bias": _vector(bias)}
    fused = function if function in _ELEMENTWISE else "none"
    stream.add(FloatDense if dense else Conv1d, shape, tensors=tensors, activation=fused, **window)
    if fused == "none":
        _activate(stream, function)


def _dense(layer: KerasLayer, stream: Stream) -> None:
    units, function = layer.size("units"), layer.expect("activation", *_ACTIVATIONS)
    kernel, bias = _kernel_and_bias(layer, stream, layer.path, (stream.channels, units))
    _affine(stream, (*stream.shape[:-1], units), kernel.T[:, None], bias, function)


def _positions(layer: KerasLayer, stream: Stream) -> int:
    if stream.sees_time(layer):
        raise InvalidModel("it works across time; expected it to work within a step, inside TimeDistributed")
    if len(stream.shape) != 2:
        raise InvalidModel(f"the input is {stream}; expected positions and channels in each step")
    return stream.shape[0]


def _conv1d(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("data_format", "channels_last")
    layer.expect("groups", 1)
    filters, taps, stride, dilation = map(layer.size, ("filters", "kernel_size", "strides", "dilation_rate"))
    function, padding = layer.expect("activation", *_ACTIVATIONS), layer.expect("padding", "valid", "same", "causal")
    shape, window = (*stream.shape[:-1], filters), {}
    if (taps, stride) != (1, 1):
        length, span = _positions(layer, stream), dilation * (taps - 1) + 1
        same = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
        before, after = {"valid": (0, 0), "same": (same // 2, same - same // 2), "causal": (span - 1, 0)}[padding]
        shape = ((before + length + after - span) // stride + 1, filters)
        window = {"stride": stride, "dilation": dilation, "pad_before": before, "pad_after": after}
    kernel, bias = _kernel_and_bias(layer, stream, layer.path, (taps, stream.channels, filters))
    _affine(stream, shape, kernel.transpose(2, 0, 1), bias, function, **window)


def _zero_padding(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("data_format", "channels_last")
    before, after = map(int, layer.take("padding"))
    shape = (before + _positions(layer, stream) + after, stream.channels)
    stream.add(Pad, shape, before=before, after=after, channels=stream.channels)


def _embedding(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("mask_zero", False, advice="Save it with mask_zero=False and send no padding; streams need none")
    if stream.layers:
        raise InvalidModel("it follows another layer; expected an embedding only as the first")
    shape = layer.size("input_dim"), layer.size("output_dim")
    tensors = {"weights": Tensor(stream.weights.read(layer.path, [shape])[0])}
    stream.add(Embedding, (*stream.shape, shape[1]), input=Signal(stream.size, "int32"), tensors=tensors)


def _norm_weights(layer: KerasLayer, stream: Stream, statistics: int = 0) -> list[Array]:
    """The scale and the offset, which are ones and zeros if the layer has none, then its statistics."""
    _expect_last_axis(layer, stream)
    scaled, centred = layer.expect("scale", True, False), layer.expect("center", True, False)
    stored = stream.weights.read(layer.path, [(stream.channels,)] * (scaled + centred + statistics))
    scale = stored.pop(0) if scaled else np.ones(stream.channels)
    offset = stored.pop(0) if centred else np.zeros(stream.channels)
    return [values.astype(np.float64) for values in (scale, offset, *stored)]


def _layer_norm(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("rms_scaling", False)
    _expect_one_vector(stream)
    scale, offset = _norm_weights(layer, stream)
    tensors = {"weights": _vector(scale), "bias": _vector(offset)}
    stream.add(LayerNorm, stream.shape, tensors=tensors, epsilon=layer.take("epsilon"))


def _batch_norm(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("renorm", False)
    layer.ignore("momentum", "synchronized", "renorm_clipping", "renorm_momentum")
    if stream.channels > MAX_BATCH_NORM_CHANNELS:
        raise InvalidModel(f"it has {stream.channels} channels; expected at most {MAX_BATCH_NORM_CHANNELS}")
    scale, offset, mean, variance = _norm_weights(layer, stream, statistics=2)
    gain = scale / np.sqrt(variance + layer.take("epsilon"))
    _affine(stream, stream.shape, np.diag(gain.astype(np.float32))[:, None], offset - mean * gain, "linear")


def _activation(layer: KerasLayer, stream: Stream) -> None:
    _activate(stream, layer.expect("activation", *_ACTIVATIONS))


def _relu(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("negative_slope", 0)
    layer.expect("threshold", 0)
    _activate(stream, "relu6" if layer.expect("max_value", None, 6) else "relu")


def _softmax(layer: KerasLayer, stream: Stream) -> None:
    _expect_last_axis(layer, stream)
    _activate(stream, "softmax")


def _flatten(layer: KerasLayer, stream: Stream) -> None:
    layer.expect("data_format", "channels_last", None)
    _reshape_to([-1], layer, stream)


def _reshape(layer: KerasLayer, stream: Stream) -> None:
    _reshape_to(list(layer.take("target_shape")), layer, stream)


def _reshape_to(target: list[Any], layer: KerasLayer, stream: Stream) -> None:
    if not stream.sees_time(layer):
        stream.shape = _resolved(target, stream.size)
        if not stream.layers and not stream.timed:
            stream.start_as(list(stream.shape))
    elif len(target) > 1 and target[0] in (-1, stream.steps):
        stream.shape = _resolved(target[1:], stream.size)
    elif stream.steps is None:
        raise InvalidModel("it joins steps whose number is not fixed; expected an input with a fixed length")
    elif not stream.layers:
        stream.start_as(list(_resolved(target, stream.steps * stream.size)))
    elif len(target) == 1:
        if stream.steps > 1:
            stream.add(Context, (stream.steps * stream.size,))
        stream.shape = _resolved(target, stream.size)
        stream.summarize()
    else:
        raise InvalidModel(f"it regroups the steps of {stream} as {target[:8]}; expected them kept, or all flattened")


def _resolved(target: list[Any], size: int) -> tuple[int, ...]:
    known = math.prod(sizes([length for length in target if length != -1]))
    shape = sizes([max(size // known, 1) if length == -1 else length for length in target])
    if math.prod(shape) != size:
        raise InvalidModel(f"it reshapes to {target[:8]}; expected a shape of {size} values, which keeps steps apart")
    return shape


def _only_in_training(layer: KerasLayer, stream: Stream) -> None:
    layer.ignore("rate", "seed", "noise_shape", "stddev", "l1", "l2")


_TRAINING_LAYERS = ("Dropout", "SpatialDropout1D", "AlphaDropout", "GaussianDropout", "GaussianNoise")
BUILDERS: dict[str, Callable[[KerasLayer, Stream], None]] = {
    "LSTM": _lstm,
    "Dense": _dense,
    "Embedding": _embedding,
    "Conv1D": _conv1d,
    "ZeroPadding1D": _zero_padding,
    "LayerNormalization": _layer_norm,
    "BatchNormalization": _batch_norm,
    "Activation": _activation,
    "ReLU": _relu,
    "Softmax": _softmax,
    "Flatten": _flatten,
    "Reshape": _reshape,
    **dict.fromkeys((*_TRAINING_LAYERS, "ActivityRegularization", "Identity"), _only_in_training),
}
