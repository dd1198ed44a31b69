"""Keras's layers, but for those that hold others. A function's parameters are the layer's options."""

import math
from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from qlstm.convert.formats.keras_attention import attention, multi_head
from qlstm.convert.formats.keras_graph import Builder, Value, expect, ints, listed
from qlstm.convert.formats.keras_operations import ACTIVATION_LAYERS, ACTIVATIONS, Function, activate
from qlstm.convert.formats.keras_recurrent import CELLS, bare_cell, recurrent, rnn
from qlstm.convert.formats.writing import same_padding
from qlstm.errors import InvalidModel
from qlstm.model import Array


def _dense(g: Builder, x: Value, units: int, activation: Any = "linear", use_bias: bool = True) -> Any:
    kernel, *bias = g.variables.read((x.shape[-1], units), *[(units,)] * use_bias)
    y = g.op("MatMul", x, kernel)
    return activate(g, g.op("Add", y, *bias) if bias else y, activation)


def _embedding(g: Builder, x: Value, input_dim: int, output_dim: int, mask_zero: bool = False) -> Value:
    if origin := g.origins.get(x.name):
        g.tokens.add(origin)
        ids = g.reshape(Value(origin, ()), *x.shape)
    else:
        ids = x
    y = g.op("Gather", *g.variables.read((input_dim, output_dim)), g.op("Cast", ids, to=TensorProto.INT64))
    return y.masked(g.compare(x, 0, kind="NotEqual") if mask_zero else None)


def _masking(g: Builder, x: Value, mask_value: float = 0) -> Value:
    mask = g.reduce(g.compare(x, mask_value, kind="NotEqual"), -1, kind="Max")
    return (g.where(g.expand(mask, -1), x, 0) if mask_value else x).masked(mask)


def _spatial(function: Function) -> Function:
    """A layer from a function that takes the channels first, as ONNX does."""

    def layer(g: Builder, x: Value, data_format: str | None = None, **rest: Any) -> Any:
        g.planar |= x.rank > 3 and not g.distributed
        activation, last = rest.pop("activation", "linear"), data_format != "channels_first"
        y = g.build(function, [g.transpose(x, 0, x.rank - 1, *range(1, x.rank - 1)) if last else x], rest)
        return activate(g, g.transpose(y, 0, *range(2, y.rank), 1) if last and y.rank > 2 else y, activation)

    return layer


def _window(g: Builder, kernel_size: Any, strides: Any, padding: str, dilation_rate: Any = None) -> dict[str, Any]:
    expect("padding", padding, ["valid", "same", "causal"])
    window = {"kernel_shape": listed(kernel_size), "strides": listed(strides or kernel_size)}
    window |= {"dilations": listed(dilation_rate)} if dilation_rate else {}
    if padding == "causal":
        return window | {"pads": [window["dilations"][0] * (window["kernel_shape"][0] - 1), 0]}
    same = same_padding(window["kernel_shape"], window["strides"], window.get("dilations", ()))
    return window | same if padding == "same" else window


def _filters(kernel: Array) -> Array:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _conv(g: Builder, x: Value, filters: int, groups: int = 1, use_bias: bool = True, **rest: Any) -> Value:
    window = g.build(_window, (), rest)
    kernel, *bias = g.variables.read((*window["kernel_shape"], x.shape[1] // groups, filters), *[(filters,)] * use_bias)
    return g.op("Conv", x, _filters(kernel), *bias, group=groups, **window)


def _separable(
    g: Builder,
    x: Value,
    depth_multiplier: int,
    filters: Any = None,
    groups: int = 1,
    use_bias: bool = True,
    **rest: Any,
) -> Value:
    """Without `filters` it is depthwise."""
    expect("groups", groups, [1])
    window, channels = g.build(_window, (), rest), x.shape[1]
    taps, depth = window["kernel_shape"], channels * depth_multiplier
    shapes = [(*taps, channels, depth_multiplier), *[(*[1] * len(taps), depth, filters)] * bool(filters)]
    kernel, *others = g.variables.read(*shapes, *[(filters or depth,)] * use_bias)
    y = g.op("Conv", x, _filters(kernel.reshape(*taps, 1, depth)), *others * (not filters), group=channels, **window)
    return g.op("Conv", y, _filters(others[0]), *others[1:]) if filters else y


def _transposed(
    g: Builder, x: Value, filters: int, output_padding: Any = None, groups: int = 1, use_bias: bool = True, **rest: Any
) -> Value:
    expect("groups", groups, [1])
    window = g.build(_window, (), rest | {"padding": "valid"})
    expect("padding", rest["padding"], ["valid", "same"])
    same, taps, before, after = rest["padding"] == "same", window["kernel_shape"], [], []
    extras = listed(output_padding) if output_padding is not None else [None] * len(taps)
    for size, stride, gap, extra in zip(taps, window["strides"], window["dilations"], extras, strict=True):
        span = gap * (size - 1) + 1
        if same:
            cut = span - stride if extra is None else 2 * (span // 2) - extra
        else:
            cut = min(span - stride, 0) if extra is None else -extra
        before.append(max(cut, 0) // 2)
        after.append(cut - before[-1])
    kernel, *bias = g.variables.read((*taps, filters, x.shape[1]), *[(filters,)] * use_bias)
    ends = {"pads": before + [max(cut, 0) for cut in after], "output_padding": [max(-cut, 0) for cut in after]}
    return g.op("ConvTranspose", x, _filters(kernel), *bias, **ends, **window)


def _pool(kind: str, g: Builder, x: Value, pool_size: Any, strides: Any = None, padding: str = "valid") -> Value:
    return g.op(kind, x, **_window(g, pool_size, strides, padding))


def _global_pool(kind: str, g: Builder, x: Value, data_format: Any = None, keepdims: bool = False) -> Value:
    g.planar |= x.rank > 3 and not g.distributed
    first = data_format == "channels_first"
    axes = list(range(1 + first, x.rank - 1 + first))
    if x.mask and kind == "Mean" and x.rank == 3:
        mask = g.expand(x.mask, 2 - first)
        return g.op(
            "Div", g.reduce(g.where(mask, x, 0), axes, keepdims, kind="Sum"), g.reduce(mask, axes, keepdims, kind="Sum")
        )
    return g.reduce(x, axes, keepdims, kind=kind)


def _pad(g: Builder, x: Value, padding: Any = None, cropping: Any = None) -> Value:
    before, after = np.reshape(padding if cropping is None else np.negative(cropping), (x.rank - 2, 2)).T
    return g.op("Pad", x, ints(0, 0, *before, 0, 0, *after))


def _upsampling(g: Builder, x: Value, size: Any, interpolation: str = "nearest") -> Value:
    expect("interpolation", interpolation, ["nearest"])
    for axis, times in enumerate(listed(size), 2):
        copies = g.op("Tile", g.expand(x, axis + 1), ints(*[1] * (axis + 1), times, *[1] * (x.rank - axis - 1)))
        x = g.reshape(copies, *[0] * axis, x.shape[axis] and x.shape[axis] * times, *x.shape[axis + 1 :])
    return x


def _reshape(g: Builder, x: Value, target_shape: list[int]) -> Value:
    y = g.reshape(x, 0, *target_shape)
    if None in y.shape[2:] or (y.rank == 2 and y.shape[1] is None and x.rank > 2 and math.prod(x.shape[2:]) > 1):
        raise InvalidModel("it joins steps whose number is open. Give keras.Input a fixed length, and save it again")
    g.reshaped[x.name] = y
    g.origins |= {y.name: g.origins[x.name]} if x.name in g.origins else {}
    return y


def _flatten(g: Builder, x: Value, data_format: Any = None) -> Value:
    moved = data_format == "channels_first" and x.rank > 2
    return _reshape(g, g.transpose(x, 0, *range(2, x.rank), 1) if moved else x, [-1])


def _along(g: Builder, x: Value, axis: Any, count: int, *others: tuple[int, ...]) -> list[Array]:
    """Variables that span these axes, shaped to broadcast."""
    axes = sorted(each % x.rank for each in listed(axis) if each is not None)
    stored = g.variables.read(*[tuple(x.shape[each] for each in axes)] * count, *others)[:count]
    shape = [size if each in axes else 1 for each, size in enumerate(x.shape)][min(axes, default=x.rank) :]
    return [values.astype(np.float64).reshape(shape) for values in stored]


def _scales(g: Builder, x: Value, axis: Any, scale: bool, center: bool, statistics: int = 0) -> list[Any]:
    stored = _along(g, x, axis, scale + center + statistics)
    return [stored.pop(0) if scale else 1.0, stored.pop(0) if center else 0.0, *stored]


def _rescale(g: Builder, x: Value, scale: Any, offset: Any = 0.0) -> Value:
    return g.op("Add", g.op("Mul", x, scale), offset)


def _normalization(
    g: Builder, x: Value, axis: Any = -1, invert: bool = False, mean: Any = None, variance: Any = None
) -> Value:
    if mean is None:
        mean, variance = _along(g, x, axis, 2, ())
    elif np.size(mean) > 1 or np.size(variance) > 1:
        shape = [size if each in np.mod(listed(axis), x.rank) else 1 for each, size in enumerate(x.shape)]
        mean, variance = (np.reshape(each, shape if np.size(each) > 1 else ()) for each in (mean, variance))
    mean, deviation = np.asarray(mean, float), np.asarray(np.maximum(np.sqrt(variance), 1e-7))
    return _rescale(g, x, deviation, mean) if invert else g.op("Div", g.op("Sub", x, mean), deviation)


def _batch_norm(g: Builder, x: Value, epsilon: float, axis: Any = -1, center: bool = True, scale: bool = True) -> Value:
    gain, offset, mean, variance = _scales(g, x, axis, scale, center, statistics=2)
    gain = gain / np.sqrt(variance + epsilon)
    return _rescale(g, x, gain, offset - mean * gain)


def _by_root(g: Builder, x: Value, axis: Any, epsilon: float) -> Value:
    return g.op("Div", x, g.op("Sqrt", g.op("Add", g.reduce(g.op("Mul", x, x), axis, True, kind="Mean"), epsilon)))


def _standardize(g: Builder, x: Value, axis: Any, epsilon: float) -> Value:
    return _by_root(g, g.op("Sub", x, g.reduce(x, axis, True, kind="Mean")), axis, epsilon)


def _layer_norm(g: Builder, x: Value, epsilon: float, axis: Any = -1, center: bool = True, scale: bool = True) -> Value:
    return _rescale(g, _standardize(g, x, axis, epsilon), *_scales(g, x, axis, scale, center))


def _group_norm(g: Builder, x: Value, groups: int, axis: int, epsilon: float, center: bool, scale: bool) -> Value:
    expect("axis", axis, [-1, x.rank - 1])
    expect("mask", x.mask and "given", [None])
    grouped = g.reshape(x, *[0] * (x.rank - 1), x.shape[-1] if groups == -1 else groups, -1)
    y = _standardize(g, grouped, [*range(1, x.rank - 1), x.rank], epsilon)
    return _rescale(g, g.reshape(y, *[0] * (x.rank - 1), -1), *_scales(g, x, axis, scale, center))


def _unit_norm(g: Builder, x: Value, axis: Any = -1) -> Value:
    squares = g.reduce(g.op("Mul", x, x), axis, True, kind="Sum")
    return g.op("Div", x, g.op("Sqrt", g.op("Max", squares, 1e-12 if g.keras_2 else 1e-14)))


def _prelu(g: Builder, x: Value, shared_axes: Any = None) -> Value:
    shape = tuple(1 if axis in (shared_axes or ()) else size for axis, size in enumerate(x.shape))
    return g.op("PRelu", x, *g.variables.read(shape[1:]))


def _softmax(g: Builder, x: Value, axis: Any = -1) -> Any:
    if x.mask:
        raise InvalidModel("it would apply a mask across its values; use Activation('softmax') in its place")
    return ACTIVATIONS["softmax"](g, x, axis)


def merge(kind: str, g: Builder, inputs: list[Value], axis: int = -1) -> Value:
    rank, masks = max(x.rank for x in inputs), [x.mask for x in inputs if x.mask]
    masks = [] if (3,) < g.version < (3, 4) else masks  # Those versions lose them here.
    # A position counts in Keras 2 if it does in all inputs, and in Keras 3 if in any.
    mask = g.op("Min" if g.keras_2 else "Max", *masks) if masks and (g.keras_2 or len(masks) == len(inputs)) else None
    if kind == "Concat":
        expect("axis", axis, [-1, rank - 1] if masks else [axis])
        return g.op(kind, *inputs, axis=axis).masked(mask)
    skips = bool(masks) and g.version >= (3, 4)  # the masked values of a product, a maximum or a minimum
    if skips and kind in ("Max", "Min"):
        raise InvalidModel("its inputs have masks; use keras.ops.maximum or keras.ops.minimum in its place")
    skips &= kind == "Mul"
    inputs = [g.where(g.expand(x.mask, -1), x, 1) if skips and x.mask else x for x in inputs]
    inputs = [x if x.rank == rank else g.op("Unsqueeze", x, ints(*range(1, 1 + rank - x.rank))) for x in inputs]
    y = reduce(partial(g.op, "Add" if kind == "Mean" else kind), inputs)
    y = g.op("Div", y, len(inputs)) if kind == "Mean" else y
    return (g.where(g.expand(mask, -1), y, 0) if skips and mask else y).masked(mask)


def _dot(g: Builder, inputs: list[Value], axes: Any, normalize: bool = False) -> Value:
    rows = []  # each as [batch, others, summed]
    for x, axis in zip(inputs, listed(axes) * (2 // len(listed(axes))), strict=True):
        expect("of the inputs' rank", x.rank, [2, 3])
        x = _unit_norm(g, x, axis) if normalize else x
        rows.append(g.expand(x, 1) if x.rank == 2 else g.transpose(x, 0, 2, 1) if axis % 3 == 1 else x)
    y = g.op("MatMul", rows[0], g.transpose(rows[1], 0, 2, 1))
    return y if inputs[0].rank == inputs[1].rank == 3 else g.reshape(y, 0, -1)


def _in_training(g: Builder, x: Value, **rest: Any) -> Value:
    """Whatever its options say, they say it of training."""
    return x


_TRAINING = "Dropout SpatialDropout1D SpatialDropout2D AlphaDropout GaussianDropout GaussianNoise"
_MERGES = {"Add": "Add", "Subtract": "Sub", "Multiply": "Mul", "Average": "Mean", "Maximum": "Max", "Minimum": "Min"}
_BY_RANK: dict[str, Function] = {
    "Conv{}D": _spatial(_conv),
    "Conv{}DTranspose": _spatial(_transposed),
    "SeparableConv{}D": _spatial(_separable),
    "DepthwiseConv{}D": _spatial(_separable),
    "MaxPooling{}D": _spatial(partial(_pool, "MaxPool")),
    "AveragePooling{}D": _spatial(partial(_pool, "AveragePool")),
    "GlobalMaxPooling{}D": partial(_global_pool, "Max"),
    "GlobalAveragePooling{}D": partial(_global_pool, "Mean"),
    "ZeroPadding{}D": _spatial(_pad),
    "Cropping{}D": _spatial(_pad),
    "UpSampling{}D": _spatial(_upsampling),
}
# These pass their input's mask on. Any other layer's output has the mask that its function gives it, if any.
KEEPING_MASKS: dict[str, Function] = {
    **dict.fromkeys((*_TRAINING.split(), "ActivityRegularization", "Identity"), _in_training),
    "Dense": _dense,
    "Activation": activate,
    **ACTIVATION_LAYERS,
    "PReLU": _prelu,
    "Softmax": _softmax,
    "Rescaling": _rescale,
    "Normalization": _normalization,
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "GroupNormalization": _group_norm,
    "UnitNormalization": _unit_norm,
    "RMSNormalization": lambda g, x, axis, epsilon: g.op("Mul", _by_root(g, x, axis, epsilon), *_along(g, x, axis, 1)),
}
LAYERS: dict[str, Function] = {
    **KEEPING_MASKS,
    **{name.format(rank): function for name, function in _BY_RANK.items() for rank in (1, 2)},
    **{name: partial(merge, kind) for name, kind in (_MERGES | {"Concatenate": "Concat"}).items()},
    **{kind.removesuffix("Cell"): partial(recurrent, kind.removesuffix("Cell")) for kind in CELLS},
    **{kind: partial(bare_cell, kind) for kind in CELLS},
    "RNN": rnn,
    "Embedding": _embedding,
    "Masking": _masking,
    "Dot": _dot,
    "Attention": partial(attention, False),
    "AdditiveAttention": partial(attention, True),
    "MultiHeadAttention": multi_head,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Permute": lambda g, x, dims: g.transpose(x, 0, *dims),
    "RepeatVector": lambda g, x, n: g.op("Tile", g.expand(x, 1), ints(1, n, 1)),
}
