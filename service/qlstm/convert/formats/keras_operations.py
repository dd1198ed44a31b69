"""Activations, and the operations of `keras.ops` and TensorFlow that a Functional model may hold between its layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

from qlstm.convert.formats.keras_graph import Builder, Value, expect, ints, is_built_in, listed

Function = Callable[..., Any]


def _plain(kind: str, g: Builder, x: Any, y: Any = None) -> Value:
    return g.op(kind, x) if y is None else g.op(kind, x, y)


def relu(g: Builder, x: Value, max_value: Any = None, negative_slope: float = 0, threshold: float = 0) -> Value:
    if threshold:
        x = g.op("Where", g.op("Greater", x, threshold), x, g.op("Mul", g.op("Sub", x, threshold), negative_slope))
    elif negative_slope:
        x = g.op("LeakyRelu", x, alpha=float(negative_slope))
    else:
        return g.op("Relu", x) if max_value is None else g.op("Clip", x, 0, max_value)
    return x if max_value is None else g.op("Min", x, max_value)


def _softmax(g: Builder, x: Value, axis: Any = -1) -> Value:
    expect("axis", axis, [*range(-x.rank, x.rank), [-1]])
    return g.op("Softmax", x, axis=listed(axis)[0])


def _silu(g: Builder, x: Value) -> Value:
    return g.op("Mul", x, g.op("Sigmoid", x))


ACTIVATIONS: dict[str, Function] = {
    **{kind.lower(): partial(_plain, kind) for kind in ("Tanh", "Sigmoid", "Selu", "Softplus", "Softsign", "Mish")},
    **dict.fromkeys(("silu", "swish"), _silu),
    **dict.fromkeys(("hard_silu", "hard_swish"), partial(_plain, "HardSwish")),
    "linear": lambda g, x: x,
    "relu": relu,
    "relu6": lambda g, x: relu(g, x, 6),
    "leaky_relu": lambda g, x, negative_slope=0.2, alpha=None: relu(g, x, None, alpha or negative_slope),
    "elu": lambda g, x, alpha=1: g.op("Elu", x, alpha=float(alpha)),
    "celu": lambda g, x, alpha=1: g.op("Celu", x, alpha=float(alpha)),
    "gelu": lambda g, x, approximate=False: g.op("Gelu", x, approximate="tanh" if approximate else "none"),
    "exponential": partial(_plain, "Exp"),
    "hard_sigmoid": lambda g, x: g.op("HardSigmoid", x, alpha=0.2 if g.keras_2 else 1 / 6),
    "hard_tanh": lambda g, x: g.op("Clip", x, -1, 1),
    "log_sigmoid": lambda g, x: g.op("Neg", g.op("Softplus", g.op("Neg", x))),
    "tanh_shrink": lambda g, x: g.op("Sub", x, g.op("Tanh", x)),
    "softmax": _softmax,
    "log_softmax": lambda g, x, axis=-1: g.op("LogSoftmax", x, axis=axis),
}


ACTIVATION_LAYERS: dict[str, Function] = {
    "ReLU": relu,
    "LeakyReLU": lambda g, x, negative_slope=0, alpha=0: relu(g, x, None, negative_slope or alpha),
    "ThresholdedReLU": lambda g, x, theta: relu(g, x, threshold=theta),
    "ELU": ACTIVATIONS["elu"],
}


def activate(g: Builder, x: Value, activation: Any) -> Any:
    """An activation is stored as a name, as a module's function, or as a layer."""
    if isinstance(activation, dict) and is_built_in(activation):
        kind, config = activation["class_name"], activation["config"]
        if kind in ACTIVATION_LAYERS:
            return g.build(ACTIVATION_LAYERS[kind], [x], {key: config[key] for key in config if key != "dtype"})
        activation = config if kind == "function" else kind
    expect("activation", activation, list(ACTIVATIONS))
    return ACTIVATIONS[activation](g, x)


def _get_item(g: Builder, x: Value, key: Any = None, slice_spec: Any = None) -> Value:
    keys, axis = listed(key if slice_spec is None else slice_spec), 0
    for index, each in enumerate(keys):
        if each is ...:
            axis = x.rank - sum(later is not None for later in keys[index + 1 :])
        elif each is None:
            x, axis = g.expand(x, axis), axis + 1
        elif isinstance(each, slice):
            x, axis = x if each == slice(None) else g.cut(x, axis, each.start, each.stop, each.step or 1), axis + 1
        else:
            x = g.pick(x, axis, each)
    return x.masked(None)


def _split(g: Builder, x: Value, axis: int = 0, indices_or_sections: Any = None, num_or_size_splits: Any = None) -> Any:
    parts = indices_or_sections or num_or_size_splits
    if isinstance(parts, int):
        expect("of the number of parts", parts, range(1, x.shape[axis] + 1))
        return g.outputs("Split", parts, x, axis=axis, num_outputs=parts)
    if num_or_size_splits:
        sizes = [x.shape[axis] - sum(parts) - 1 if size < 0 else size for size in parts]
        return g.outputs("Split", len(parts), x, ints(*sizes), axis=axis)
    return [g.cut(x, axis, start, stop) for start, stop in zip([0, *parts], [*parts, None], strict=True)]


def _cast(g: Builder, x: Value, dtype: Any = None) -> Value:
    expect("dtype", dtype, [None, "float32", "float64", "bool"])
    return g.compare(x, 0, kind="NotEqual") if dtype == "bool" else x


def _filled(number: int, g: Builder, x: Value, dtype: Any = None) -> Value:
    return g.where(x, number, number)


_SAME_NAME = "Abs Exp Log Sqrt Sin Cos Erf Sign Floor Ceil Round Add Pow Reciprocal MatMul"
_RENAMED = {"subtract": "Sub", "multiply": "Mul", "negative": "Neg", "absolute": "Abs", "power": "Pow"}
_RENAMED |= dict.fromkeys(("divide", "truedivide", "truediv"), "Div")
_RENAMED |= {"maximum": "Max", "minimum": "Min", "logicalor": "Max", "logicaland": "Min"}
_REDUCTIONS = {"mean": "Mean", "sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "any": "Max", "all": "Min"}
_COMPARISONS = {"greaterequal": "GreaterOrEqual", "lessequal": "LessOrEqual"}
_COMPARISONS |= {kind.lower(): kind for kind in ("Equal", "NotEqual", "Greater", "Less")}

# By name, in lower case and without underscores.
OPERATIONS: dict[str, Function] = {
    **{name.replace("_", ""): function for name, function in ACTIVATIONS.items()},
    **{name: partial(_plain, kind) for name, kind in ({k.lower(): k for k in _SAME_NAME.split()} | _RENAMED).items()},
    **{name: partial(Builder.reduce, kind=kind) for name, kind in _REDUCTIONS.items()},
    **{name: partial(Builder.compare, kind=kind) for name, kind in _COMPARISONS.items()},
    **dict.fromkeys(("concat", "concatenate"), lambda g, x, axis=0: g.op("Concat", *x, axis=axis)),
    **dict.fromkeys(("cast", "converttotensor", "identity", "stopgradient"), _cast),
    "getitem": _get_item,
    "split": _split,
    "zeroslike": partial(_filled, 0),
    "oneslike": partial(_filled, 1),
    "square": lambda g, x: g.op("Mul", x, x),
    "rsqrt": lambda g, x: g.op("Reciprocal", g.op("Sqrt", x)),
    "log1p": lambda g, x: g.op("Log", g.op("Add", x, 1)),
    "logicalnot": lambda g, x: g.compare(x, 0, kind="Equal"),
    "where": Builder.where,
    "clip": lambda g, x, x_min, x_max: g.op("Clip", x, x_min, x_max),
    "clipbyvalue": lambda g, x, clip_value_min, clip_value_max: g.op("Clip", x, clip_value_min, clip_value_max),
    "expanddims": lambda g, x, axis: g.op("Unsqueeze", x, ints(*listed(axis))),
    "squeeze": lambda g, x, axis: g.op("Squeeze", x, ints(*listed(axis))),
    "reshape": lambda g, x, newshape=None, shape=None: g.reshape(x, *(newshape or shape)),
    "broadcastto": lambda g, x, shape: g.op("Expand", x, ints(1, *(size or 1 for size in shape[1:]))),
    "transpose": lambda g, x, axes=None, perm=None: g.transpose(x, *(axes or perm)),
    "stack": lambda g, x, axis=0: g.op("Concat", *(g.expand(each, axis) for each in x), axis=axis),
    "unstack": lambda g, x, axis=0, num=None: [g.pick(x, axis, index) for index in range(x.shape[axis])],
}
