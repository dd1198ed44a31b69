"""TensorFlow Lite's operators in terms of ONNX's.

A row is an ONNX operator that takes the same inputs, or a function of the nodes so far, the operator and its inputs.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import count, product
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from qlstm.convert.formats.tflite_file import Operand, Operator
from qlstm.convert.formats.writing import FAR, same_padding
from qlstm.errors import InvalidModel

# Every index is an int64, as ONNX wants it.
TYPES = {"float32": TensorProto.FLOAT, "float16": TensorProto.FLOAT16, "bool": TensorProto.BOOL}
TYPES |= dict.fromkeys(("int32", "int64"), TensorProto.INT64)
_CLIPS = {"RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}


class Nodes:
    """`nodes.Add(x, 1)` adds a node and gives its output's name. An input that is no name is a constant."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self.place = ""  # in the file, for refusals to name
        self._numbers = count()

    def name(self) -> str:
        return f"#{next(self._numbers)}"

    def constant(self, value: Any) -> str:
        array = np.asarray(value, np.float32 if isinstance(value, float) else None)
        self.constants.append(numpy_helper.from_array(array, self.name()))
        return self.constants[-1].name

    def several(self, kind: str, outputs: int, /, *inputs: Any, **attributes: Any) -> list[str]:
        reads = [value if isinstance(value, str) else self.constant(value) for value in inputs]
        names = [self.name() for _ in range(outputs)]
        self.nodes.append(helper.make_node(kind, reads, names, f"{names[0]} of {self.place}", **attributes))
        return names

    def __getattr__(self, kind: str) -> Callable[..., str]:
        return lambda *inputs, **attributes: self.several(kind, 1, *inputs, **attributes)[0]


def onnx_type(operand: Operand) -> int:
    if operand.dtype not in TYPES:
        raise InvalidModel(f"found {operand}; expected one of the types {', '.join(TYPES)}")
    return TYPES[operand.dtype]


def activate(g: Nodes, x: str, function: str) -> str:
    if function in _CLIPS:
        return g.Clip(x, *map(float, _CLIPS[function]))
    if function not in ("NONE", "RELU"):
        raise InvalidModel(f"the fused activation is {function}; expected NONE, RELU, {', '.join(_CLIPS)}")
    return g.Relu(x) if function == "RELU" else x


def _whole(op: Operator, position: int) -> list[int]:
    """An input that has to be stored in the file."""
    return [int(value) for value in op.required(position).values().ravel()]


def _strided_slice(g: Nodes, op: Operator, x: str, begin: str, end: str, _: str) -> str:
    strides = np.array(_whole(op, 3))
    places = np.arange(len(strides))
    no_begin, no_end, shrink, new, ellipsis = (
        (op[f"{name}Mask"] >> places & 1).astype(bool) for name in ("Begin", "End", "ShrinkAxis", "NewAxis", "Ellipsis")
    )
    axes = places - len(places) * (np.cumsum(ellipsis) > 0)  # After an ellipsis, they count from the last.
    strides[shrink] = 1
    far, cut = np.sign(strides) * FAR, np.flatnonzero(~(new | ellipsis))
    end = g.Where(no_end, far, g.Add(begin, end) if op["Offset"] else end)
    begin = g.Where(no_begin, np.where(strides > 0, 0, -1), begin)
    end = g.Where(shrink, g.Where(g.Equal(begin, -1), far, g.Add(begin, 1)), end)
    x = g.Unsqueeze(x, axes[new]) if new.any() else x
    x = g.Slice(x, g.Gather(begin, cut), g.Gather(end, cut), axes[cut], strides[cut]) if len(cut) else x
    return g.Squeeze(x, axes[shrink & ~new]) if (shrink & ~new).any() else x


def _update_slice(g: Nodes, op: Operator, x: str, update: str, start: str) -> str:
    shape, size = g.Shape(x), g.Shape(update)
    start = g.Min(g.Max(start, 0), g.Sub(shape, size))
    places = g.Slice(g.Reshape(g.Range(0, g.Size(x), 1), shape), start, g.Add(start, size))
    return g.Reshape(g.ScatterND(g.Reshape(x, [-1]), g.Reshape(places, [-1, 1]), g.Reshape(update, [-1])), shape)


def _split(g: Nodes, op: Operator, x: str, _: str, __: str) -> list[str]:
    sizes, (axis,) = np.array(_whole(op, 1)), _whole(op, 2)
    rest = g.Sub(g.Gather(g.Shape(x), axis), sizes[sizes >= 0].sum())
    return g.several("Split", len(sizes), x, g.Where(sizes < 0, rest, sizes), axis=axis)


def _parts(g: Nodes, op: Operator, x: str, axis: int) -> list[str]:
    return g.several("Split", len(op.outputs), x, axis=axis, num_outputs=len(op.outputs))


def _reverse(g: Nodes, op: Operator, x: str, _: str) -> str:
    axes = _whole(op, 1)
    return g.Slice(x, [-1] * len(axes), [-FAR] * len(axes), axes, [-1] * len(axes))


def _gather(g: Nodes, op: Operator, x: str, indices: str) -> str:
    op.expect_option("BatchDims", 0)
    return g.Gather(x, indices, axis=op["Axis"])


def _pad(g: Nodes, op: Operator, x: str, pads: str, value: str = "", **attributes: Any) -> str:
    return g.Pad(x, g.Reshape(g.Transpose(pads, perm=[1, 0]), [-1]), *[value] * bool(value), **attributes)


def _mirror_pad(g: Nodes, op: Operator, x: str, pads: str) -> str:
    if not op["Mode"]:
        return _pad(g, op, x, pads, mode="reflect")
    for axis, (before, after) in enumerate(np.reshape(_whole(op, 1), (-1, 2)).tolist()):  # This mode repeats the edge.
        head = [g.Slice(x, [before - 1], [-FAR], [axis], [-1])] if before else []
        x = g.Concat(*head, x, g.Slice(x, [-1], [-1 - after], [axis], [-1]), axis=axis)
    return x


def _space_to_batch(g: Nodes, op: Operator, x: str, _: str, pads: str) -> str:
    block = _whole(op, 1)
    if math.prod(block) > 1024:
        raise InvalidModel(f"the block is {block}; expected at most 1024 positions")
    axes = list(range(1, len(block) + 1))
    x = g.Pad(x, g.Reshape(g.Transpose(pads, perm=[1, 0]), [-1]), "", axes)
    return g.Concat(*(g.Slice(x, at, [FAR] * len(at), axes, block) for at in product(*map(range, block))), axis=0)


def _batch_to_space(g: Nodes, op: Operator, x: str, _: str, crops: str) -> str:
    block = _whole(op, 1)
    n, sizes = len(block), g.Shape(x, start=1)
    order = [n, *(axis for at in range(n) for axis in (n + 1 + at, at)), 2 * n + 1]
    x = g.Transpose(g.Reshape(x, g.Concat([*block, -1], sizes, axis=0)), perm=order)
    x = g.Reshape(x, g.Concat([-1], g.Mul(sizes, [*block, 1]), axis=0))
    ends = g.Sub(g.Shape(x, start=1, end=-1), g.Gather(crops, 1, axis=1))
    return g.Slice(x, g.Gather(crops, 0, axis=1), ends, list(range(1, n + 1)))


def _window(kind: str, g: Nodes, op: Operator, x: str, *inputs: str, **attributes: Any) -> str:
    """ONNX has the channels first."""
    strides = [op["StrideH"], op["StrideW"]]
    if op["Padding"] == "SAME":
        attributes |= same_padding(attributes["kernel_shape"], strides, attributes.get("dilations", ()))
    x = g.Transpose(x, perm=[0, 3, 1, 2])
    (y,) = g.several(kind, 1, x, *filter(None, inputs), strides=strides, **attributes)
    return g.Transpose(y, perm=[0, 2, 3, 1])


def _pool(kind: str, g: Nodes, op: Operator, x: str) -> str:
    return _window(kind, g, op, x, kernel_shape=[op["FilterHeight"], op["FilterWidth"]])


def _convolution(order: list[int], g: Nodes, op: Operator, x: str, weights: str, bias: str = "") -> str:
    groups = op.required(0).shape[3] // op.required(1).shape[order[1]]
    window = {"kernel_shape": op.required(1).shape[1:3], "dilations": [op["DilationHFactor"], op["DilationWFactor"]]}
    return _window("Conv", g, op, x, g.Transpose(weights, perm=order), bias, group=groups, **window)


def _transposed_convolution(g: Nodes, op: Operator, shape: str, weights: str, x: str, bias: str = "") -> str:
    """The whole result, cut or padded to the shape that the file asks for."""
    strides, sizes = [op["StrideH"], op["StrideW"]], g.Gather(shape, [1, 2])
    y = g.ConvTranspose(g.Transpose(x, perm=[0, 3, 1, 2]), g.Transpose(weights, perm=[3, 0, 1, 2]), strides=strides)
    start = g.Div(g.Max(g.Sub(g.Shape(y, start=2), sizes), 0), 2)
    y = g.Slice(g.Pad(y, [0] * 6 + strides), start, g.Add(start, sizes), [2, 3])
    y = g.Transpose(y, perm=[0, 2, 3, 1])
    return g.Add(y, bias) if bias else y


def _product(g: Nodes, op: Operator, *factors: str) -> str:
    def swapped(position: int) -> str:
        *rest, rows, columns = range(len(op.required(position).shape))
        return g.Transpose(factors[position], perm=[*rest, columns, rows])

    return g.MatMul(swapped(0) if op["AdjX"] else factors[0], swapped(1) if op["AdjY"] else factors[1])


def _reduce(kind: str, g: Nodes, op: Operator, x: str, axes: str) -> str:
    return g.several(kind, 1, x, g.Reshape(axes, [-1]), keepdims=int(op["KeepDims"]), noop_with_empty_axes=1)[0]


def _logical(kind: str, g: Nodes, op: Operator, x: str, axes: str) -> str:
    return g.Greater(_reduce(kind, g, op, g.Cast(x, to=TensorProto.FLOAT), axes), 0.0)


def _floor_divide(g: Nodes, op: Operator, x: str, y: str) -> str:
    quotient = g.Div(g.Cast(x, to=TensorProto.FLOAT), g.Cast(y, to=TensorProto.FLOAT))
    return g.Cast(g.Floor(quotient), to=onnx_type(op.result))


def _select(g: Nodes, op: Operator, chosen: str, x: str, y: str) -> str:
    """A vector of conditions chooses along the first axis."""
    axes = list(range(1, len(op.required(1).shape))) if len(op.required(0).shape) == 1 else []
    return g.Where(g.Unsqueeze(chosen, axes) if axes else chosen, x, y)


def _fourier(g: Nodes, op: Operator, x: str, _: str) -> tuple[str, str]:
    rows, points = _whole(op, 1)
    if rows != 1:
        raise InvalidModel(f"it transforms {rows} rows together; expected one, as tf.signal.rfft does")
    spectrum = g.DFT(g.Reshape(x, g.Concat([-1], g.Shape(x, start=-1), [1], axis=0)), points, onesided=1)
    shape = g.Concat(g.Shape(x, end=-1), [-1], axis=0)
    return g.Reshape(g.Gather(spectrum, 0, axis=2), shape), g.Reshape(g.Gather(spectrum, 1, axis=2), shape)


Row = str | Callable[..., Any]

# These only move values, so codes pass through them as they are.
MOVES: dict[str, Row] = {
    "RESHAPE": lambda g, op, x, shape="": g.Reshape(
        x, shape if shape and len(op.required(1).shape) == 1 else op["NewShape"].astype(np.int64)
    ),
    "SQUEEZE": lambda g, op, x: g.Squeeze(x, *[op["SqueezeDims"].astype(np.int64)] if op["SqueezeDimsLength"] else []),
    "EXPAND_DIMS": lambda g, op, x, axis: g.Unsqueeze(x, g.Reshape(axis, [1])),
    "TRANSPOSE": lambda g, op, x, _: g.Transpose(x, perm=[a % len(_whole(op, 1)) for a in _whole(op, 1)]),
    "STRIDED_SLICE": _strided_slice,
    "SLICE": lambda g, op, x, begin, size: g.Slice(x, begin, g.Where(g.Less(size, 0), FAR, g.Add(begin, size))),
    "CONCATENATION": lambda g, op, *parts: g.Concat(*parts, axis=op["Axis"]),
    "PACK": lambda g, op, *parts: g.Concat(*(g.Unsqueeze(x, [op["Axis"]]) for x in parts), axis=op["Axis"]),
    "UNPACK": lambda g, op, x: [g.Squeeze(part, [op["Axis"]]) for part in _parts(g, op, x, op["Axis"])],
    "SPLIT": lambda g, op, _, x: _parts(g, op, x, *_whole(op, 0)),
    "SPLIT_V": _split,
    "REVERSE_V2": _reverse,
    "TILE": "Tile",
    "BROADCAST_TO": "Expand",
}

# An operator with a complex result gives its real and its imaginary part, and one with a complex input takes both.
ROWS: dict[str, Row] = {
    **MOVES,
    **{name: name.title() for name in ("ADD", "SUB", "MUL", "DIV", "POW", "NEG", "ABS", "SIGN", "SQRT", "EXP", "LOG")},
    **{name: name.title() for name in ("SIN", "COS", "FLOOR", "CEIL", "ROUND", "RELU", "TANH", "ELU")},
    **{name: name.title() for name in ("EQUAL", "LESS", "GREATER", "SHAPE", "RANGE")},
    **{f"LOGICAL_{name}": name.title() for name in ("AND", "OR", "NOT")},
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE"), "Identity"),
    **dict.fromkeys(_CLIPS, lambda g, op, x: activate(g, x, op.name)),
    "LOGISTIC": "Sigmoid",
    "HARD_SWISH": "HardSwish",
    "PRELU": "PRelu",
    "LEAKY_RELU": lambda g, op, x: g.LeakyRelu(x, alpha=float(op["Alpha"])),
    "GELU": lambda g, op, x: g.Gelu(x, approximate="tanh" if op["Approximate"] else "none"),
    "SOFTMAX": lambda g, op, x: g.Softmax(x if op["Beta"] == 1 else g.Mul(x, float(op["Beta"]))),
    "LOG_SOFTMAX": "LogSoftmax",
    "MAXIMUM": "Max",
    "MINIMUM": "Min",
    "ADD_N": "Sum",
    "RSQRT": lambda g, op, x: g.Reciprocal(g.Sqrt(x)),
    "SQUARE": lambda g, op, x: g.Mul(x, x),
    "SQUARED_DIFFERENCE": lambda g, op, x, y: g.Mul(*[g.Sub(x, y)] * 2),
    "FLOOR_DIV": _floor_divide,
    "FLOOR_MOD": lambda g, op, x, y: g.Sub(x, g.Mul(_floor_divide(g, op, x, y), y)),
    "LESS_EQUAL": "LessOrEqual",
    "GREATER_EQUAL": "GreaterOrEqual",
    "NOT_EQUAL": lambda g, op, x, y: g.Not(g.Equal(x, y)),
    "SELECT": _select,
    "SELECT_V2": "Where",
    "CAST": lambda g, op, x: g.Cast(x, to=onnx_type(op.result)),
    "FILL": lambda g, op, shape, value: g.Expand(value, shape),
    "ZEROS_LIKE": lambda g, op, x: g.Expand(g.Cast(0, to=onnx_type(op.result)), g.Shape(x)),
    "GATHER": _gather,
    "GATHER_ND": "GatherND",
    "EMBEDDING_LOOKUP": lambda g, op, ids, table: g.Gather(table, ids),
    "DYNAMIC_UPDATE_SLICE": _update_slice,
    "PAD": _pad,
    "PADV2": _pad,
    "MIRROR_PAD": _mirror_pad,
    "SPACE_TO_BATCH_ND": _space_to_batch,
    "BATCH_TO_SPACE_ND": _batch_to_space,
    "CONV_2D": partial(_convolution, [0, 3, 1, 2]),
    "DEPTHWISE_CONV_2D": partial(_convolution, [3, 0, 1, 2]),
    "TRANSPOSE_CONV": _transposed_convolution,
    "MAX_POOL_2D": partial(_pool, "MaxPool"),
    "AVERAGE_POOL_2D": partial(_pool, "AveragePool"),
    "BATCH_MATMUL": _product,
    "MEAN": partial(_reduce, "ReduceMean"),
    "SUM": partial(_reduce, "ReduceSum"),
    **{f"REDUCE_{name}": partial(_reduce, f"Reduce{name.title()}") for name in ("MAX", "MIN", "PROD")},
    "REDUCE_ANY": partial(_logical, "ReduceMax"),
    "REDUCE_ALL": partial(_logical, "ReduceMin"),
    "L2_NORMALIZATION": lambda g, op, x: g.Div(x, g.Max(g.ReduceL2(x, [-1]), 1e-6)),
    "RFFT2D": _fourier,
    "REAL": lambda g, op, z: z[0],
    "IMAG": lambda g, op, z: z[1],
    "COMPLEX_ABS": lambda g, op, z: g.Sqrt(g.Add(g.Mul(z[0], z[0]), g.Mul(z[1], z[1]))),
}
