"""The ONNX operators that compute, each as a rule from its inputs' labels to layers and its output's labels."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from onnx import helper

from qlstm.convert import onnx_arithmetic as arithmetic
from qlstm.convert.onnx_chain import Chain, tensors
from qlstm.convert.onnx_lstm import lstm
from qlstm.convert.onnx_trace import ACROSS_TIME, Call, Trace, Traced, check_size
from qlstm.errors import InvalidModel
from qlstm.model import Array, Context, Embedding, FloatSoftmax, Pad, Signal


def _dense(trace: Trace, vectors: Array, weights: Array, bias: Array) -> Array:
    if weights.ndim != 2 or weights.shape[1] != vectors.shape[-1]:
        raise InvalidModel(f"the weights are {list(weights.shape)}; expected a matrix for {vectors.shape[-1]} inputs")
    steps = trace.steps(_as_window(trace, vectors))
    return trace.emit(steps.chain.dense(steps.elements, weights, bias), steps)


def _as_window(trace: Trace, vectors: Array) -> Array:
    """Vectors that span all steps of a stream become the last step's output of a context layer."""
    chain, rows, elements = trace.read(vectors)
    streams, times = np.divmod(rows, trace.length)
    if (rows == rows[..., :1]).all() or not trace.states or trace.open_length:
        return vectors
    if (streams != streams[..., :1]).any() or vectors.size != trace.batch * vectors.shape[-1]:
        return vectors
    window = chain.then(Context, trace.length * chain.size)
    return trace.label(window, trace.grid[streams, -1], times * chain.size + elements)


def _matmul(trace: Trace, call: Call) -> Traced:
    if isinstance(call.inputs[0], np.ndarray):
        weights = call.real(0)
        return Traced(_dense(trace, call.labels(1).swapaxes(-1, -2), weights, np.zeros(len(weights))).swapaxes(-1, -2))
    weights = call.real(1).T
    if weights.ndim == 1:
        return Traced(_dense(trace, call.labels(), weights[None], np.zeros(1))[..., 0])
    return Traced(_dense(trace, call.labels(), weights, np.zeros(len(weights))))


def _gemm(trace: Trace, call: Call) -> Traced:
    vectors = call.labels().T if call.attributes.get("transA") else call.labels()
    weights = call.real(1) if call.attributes.get("transB") else call.real(1).T
    product = _dense(trace, vectors, weights, np.zeros(len(weights)))
    shift = np.asarray(call.attributes.get("beta", 1.0) * call.real(2, 0.0))
    return arithmetic.scale_and_shift(trace, product, np.array(call.attributes.get("alpha", 1.0)), shift)


def _conv_pads(call: Call, axis: int, length: int, span: int, stride: int) -> tuple[int, int]:
    mode = call.attributes.get("auto_pad", "NOTSET")
    if mode in ("SAME_UPPER", "SAME_LOWER"):
        total = max((math.ceil(length / stride) - 1) * stride + span - length, 0)
        before = total // 2 if mode == "SAME_UPPER" else total - total // 2
        return before, total - before
    pads = call.attributes.get("pads")
    return (pads[axis], pads[len(pads) // 2 + axis]) if pads else (0, 0)


def _ungrouped(weights: Array, groups: int) -> Array:
    check_size(weights.size * groups)
    group = np.arange(len(weights)) // (len(weights) // groups)
    return np.concatenate([(weights.T * (group == index)).T for index in range(groups)], axis=1)


def _conv(trace: Trace, call: Call) -> Traced:
    labels = np.moveaxis(call.labels(), 1, -1)
    weights = _ungrouped(call.real(1), call.attributes.get("group", 1))
    outputs, channels, *kernel = weights.shape
    bias = call.real(2, np.zeros(outputs))
    strides, dilations = (call.attributes.get(name, [1] * len(kernel)) for name in ("strides", "dilations"))
    pads = [
        _conv_pads(call, axis, labels.shape[1 + axis], dilations[axis] * (size - 1) + 1, strides[axis])
        for axis, size in enumerate(kernel)
    ]
    sliding = [axis for axis, size in enumerate(kernel) if size > 1 or strides[axis] > 1 or any(pads[axis])]
    if not sliding:
        return Traced(np.moveaxis(_dense(trace, labels, weights.reshape(outputs, channels), bias), -1, 1))
    axis, *others = sliding
    labels = np.moveaxis(labels, 1 + axis, -2)
    steps = trace.steps(labels.reshape(*labels.shape[:-2], -1))
    if others or len(steps.elements) > 1:
        raise InvalidModel(f"is a convolution of two or more dimensions, with kernel {kernel}; expected one dimension")
    _check_not_time(trace, labels.shape[-2])
    chain = steps.chain.select(steps.elements[0]).convolve(
        weights.reshape(outputs, channels, -1).swapaxes(1, 2), bias, strides[axis], dilations[axis], pads[axis]
    )
    result = trace.emit(chain, steps).reshape(*steps.shape, -1, outputs)
    return Traced(np.moveaxis(np.moveaxis(result, -2, 1 + axis), -1, 1))


def _check_not_time(trace: Trace, positions: int) -> None:
    """In a graph that was traced on one step and carries no state, an axis of one position may well be time."""
    if positions == trace.length == 1 and not trace.has_state_inputs:
        raise InvalidModel(f"slides along an axis of length 1; if that is time, it {ACROSS_TIME}")


def _pad(trace: Trace, call: Call) -> Traced:
    labels = call.labels()
    axes = call.constant(3, np.arange(labels.ndim)).tolist()
    widths = call.constant(1, call.attributes.get("pads")).reshape(2, len(axes)).T.tolist()
    padded = [(axis, *width) for axis, width in zip(axes, widths, strict=True) if any(width)]
    if not padded:
        return Traced(labels)
    mode, value = call.attributes.get("mode", "constant"), call.real(2, call.attributes.get("value", 0.0))
    if len(padded) > 1 or (mode == "constant" and value.any()):
        raise InvalidModel(f"pads {len(padded)} axes with the value {value}; expected one axis, and zeros")
    ((axis, before, after),) = padded
    steps = trace.steps(np.moveaxis(labels, axis, -1))
    channels, positions = steps.elements.shape
    _check_not_time(trace, positions)
    size = (before + positions + after) * channels
    chain = steps.chain.select(steps.elements.T.ravel()).then(
        Pad, size, before=before, after=after, channels=channels, mode="zero" if mode == "constant" else mode
    )
    return Traced(np.moveaxis(trace.emit(chain, steps, np.arange(size).reshape(-1, channels).T), -1, axis))


def _token_ids(trace: Trace, labels: Array) -> Chain:
    chain, _, _ = trace.read(labels)
    if chain.layers or not chain.plain:
        raise InvalidModel("reads computed values; expected token ids, straight from the model's input")
    trace.takes_ids = True
    return chain


def _embedding(trace: Trace, call: Call) -> Traced:
    table, ids = call.real(0), _token_ids(trace, call.labels(1))
    if call.attributes.get("axis", 0) % table.ndim or table.ndim != 2:
        raise InvalidModel(f"looks up in a table {list(table.shape)}; expected the rows of [vocabulary, width]")
    steps, width = trace.steps(call.labels(1)[..., None]), table.shape[1]
    layer = Embedding(input=Signal(ids.size, "int32"), output=Signal(ids.size * width), tensors=tensors(weights=table))
    return Traced(trace.emit(Chain.of((layer,), layer.output.size), steps, steps.elements * width + np.arange(width)))


def _sign_of_ids(trace: Trace, call: Call) -> Array:
    """Keras wraps negative token ids round. The server refuses them, so the test for them has a constant answer."""
    _token_ids(trace, call.labels())
    if call.constant(1).any():
        raise InvalidModel("compares token ids with a number; expected no masking")
    return np.full(call.labels().shape, call.operator == "GreaterOrEqual")


def _cast(trace: Trace, call: Call) -> Any:
    target = helper.tensor_dtype_to_np_dtype(call.attributes["to"])
    if not isinstance(call.inputs[0], Traced) and target.kind == "f":
        return call.inputs[0]
    labels = call.labels()
    if target.kind == "f" and not trace.is_integer(labels):
        return Traced(labels)
    chain, rows, elements = trace.read(labels)
    if chain.layers or not chain.plain or target.name not in ("int32", "int64", "float32", "float64"):
        raise InvalidModel(f"casts values to {target.name}; expected a float type, or int32 or int64 for token ids")
    trace.takes_ids |= target.kind == "i" and not chain.integer
    return Traced(trace.label(replace(chain, integer=target.kind == "i"), rows, elements))


def _activation(trace: Trace, call: Call) -> Traced:
    function = call.operator.lower()
    if call.operator == "Clip":
        low = call.real(1, call.attributes.get("min", -math.inf)).item()
        high = call.real(2, call.attributes.get("max", math.inf)).item()
        if low != 0 or (high != 6 and high < np.finfo(np.float32).max):
            raise InvalidModel(f"clips to [{low:g}, {high:g}]; expected [0, 6] or [0, inf], which are ReLU6 and ReLU")
        function = "relu6" if high == 6 else "relu"
    steps = trace.each(call.labels())
    return Traced(trace.emit(steps.chain.activated(function), steps)[..., 0])


def _softmax(trace: Trace, call: Call) -> Traced:
    labels = call.labels()
    axis = call.attributes.get("axis", -1 if call.opset >= 13 else 1) % labels.ndim
    steps = trace.whole(labels, [axis] if call.opset >= 13 else list(range(axis, labels.ndim)))
    chain = steps.chain.then(FloatSoftmax, steps.chain.size, log=call.operator == "LogSoftmax")
    return Traced(trace.emit(chain, steps)[..., 0])


def _log(trace: Trace, call: Call) -> Traced:
    steps = trace.each(call.labels())
    last = steps.chain.last
    if not isinstance(last, FloatSoftmax) or last.log or not steps.chain.plain:
        raise InvalidModel("is supported only straight after a softmax. Take other logarithms outside the model")
    chain = replace(steps.chain, layers=(*steps.chain.layers[:-1], replace(last, log=True)))
    return Traced(trace.emit(chain, steps)[..., 0])


def _layer_norm(trace: Trace, call: Call) -> Traced:
    labels = call.labels()
    trace.whole(labels, list(range(call.attributes.get("axis", -1) % labels.ndim, labels.ndim)))
    return arithmetic.layer_norm(trace, labels, call.real(1), call.real(2, 0.0), call.attributes.get("epsilon", 1e-5))


def _dropout(trace: Trace, call: Call) -> Traced:
    if call.constant(2, 0).any():
        raise InvalidModel(arithmetic.TRAINING)
    return Traced(call.labels())


# Each operator's rule, and the attributes that the rule takes into account.
RULES: dict[str, tuple[Callable[[Trace, Call], Any], str]] = {
    "Add": (arithmetic.add, ""),
    "BatchNormalization": (arithmetic.batch_norm, "epsilon momentum training_mode"),
    "Cast": (_cast, "to saturate round_mode"),
    "Clip": (_activation, "min max"),
    "Conv": (_conv, "auto_pad dilations group kernel_shape pads strides"),
    "Div": (arithmetic.divide, ""),
    "Dropout": (_dropout, "ratio seed"),
    "Gather": (_embedding, "axis"),
    "Gemm": (_gemm, "alpha beta transA transB"),
    "GlobalAveragePool": (arithmetic.mean, ""),
    "GreaterOrEqual": (_sign_of_ids, ""),
    # The activations that the rule accepts have no alpha or beta.
    "LSTM": (lstm, "activation_alpha activation_beta activations clip direction hidden_size input_forget layout"),
    "LayerNormalization": (_layer_norm, "axis epsilon stash_type"),
    "Less": (_sign_of_ids, ""),
    "Log": (_log, ""),
    "LogSoftmax": (_softmax, "axis"),
    "MatMul": (_matmul, ""),
    "Max": (arithmetic.maximum, ""),
    "Mul": (arithmetic.multiply, ""),
    "Neg": (arithmetic.negate, ""),
    "Pad": (_pad, "mode pads value"),
    "Pow": (arithmetic.power, ""),
    "Reciprocal": (arithmetic.reciprocal, ""),
    "ReduceL2": (arithmetic.sum_of_squares, "axes keepdims noop_with_empty_axes"),
    "ReduceMean": (arithmetic.mean, "axes keepdims noop_with_empty_axes"),
    "ReduceSum": (arithmetic.sum_of_squares, "axes keepdims noop_with_empty_axes"),
    "ReduceSumSquare": (arithmetic.mean, "axes keepdims noop_with_empty_axes"),
    "Relu": (_activation, ""),
    "Sigmoid": (_activation, ""),
    "Softmax": (_softmax, "axis"),
    "Sqrt": (arithmetic.root, ""),
    "Squeeze": (arithmetic.squeeze, "axes"),
    "Sub": (arithmetic.subtract, ""),
    "Tanh": (_activation, ""),
}
