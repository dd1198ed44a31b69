"""The ONNX graph that a Keras model's layers are written into."""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, TypeProto, defs, helper, numpy_helper, shape_inference

from qlstm.convert.formats.keras_file import Variables
from qlstm.convert.formats.writing import FAR, OPSET
from qlstm.errors import InvalidModel
from qlstm.model import Array, Layer

Shape = tuple[Any, ...]  # None where a size is open

# Options that change nothing in a trained model's answers.
_IDLE_ENDINGS = ("_initializer", "_regularizer", "_constraint", "dropout", "momentum", "input_shape")
_IDLE = {"name", "trainable", "seed", "unroll", "unit_forget_bias", "implementation", "use_cudnn", "synchronized"}
_IDLE |= {"input_length", "renorm_clipping", "num_constants", "autocast", "optional", "mask"}
_UNSUPPORTED = ("time_major", "renorm", "rms_scaling", "training", "sparse", "ragged")  # unless false


@dataclass(frozen=True)
class Value:
    """A Keras tensor. Its mask has an axis less, and is 1 where a position counts and 0 where not."""

    name: str
    shape: Shape
    mask: "Value | None" = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    def masked(self, mask: "Value | None") -> "Value":
        return replace(self, mask=mask)


def ints(*values: Any) -> Array:
    return np.array([-1 if value is None else value for value in values], np.int64)


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def is_built_in(entry: Any) -> bool:
    """An .h5 file names no modules, so there a class of Keras's name is taken for Keras's."""
    return str(entry.get("module", "keras")).split(".")[0] in ("keras", "tf_keras", "tensorflow")


def expect(option: str, found: Any, accepted: Sequence[Any]) -> None:
    if found not in accepted:
        raise InvalidModel(
            f"the option {option} is {str(found)[:80]}; expected {' or '.join(map(str, accepted))}. "
            "Train the model with that, or export it to ONNX and convert that file"
        )


class Builder:
    variables: Variables  # of the layer that is being written

    def __init__(self, version: tuple[int, ...]) -> None:
        self.version, self.keras_2, self.layer_name = version, version < (3,), ""
        # From Keras 3.16 on, a recurrent layer or a wrapper obeys a mask but does not pass it on.
        self.passes_masks = version < (3, 16)
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, TensorProto] = {}
        self.layers: list[Layer] = []
        self.types: dict[str, TypeProto] = {}
        self.uses = Counter[str]()
        self.reshaped: dict[str, Value] = {}  # what a Reshape or Flatten layer made of a value
        self.origins: dict[str, str] = {}  # the input that a value is, but for its shape
        self.tokens: set[str] = set()  # the inputs that an embedding reads
        self.states: set[str] = set()  # the values that are returned as a recurrent layer's state
        self.distributed = 0  # how many TimeDistributed wrappers are around the layer
        self.recurrent = self.stateful = self.planar = False  # whether some layer is so

    def build(self, function: Callable[..., Any], operands: Sequence[Any], options: dict[str, Any]) -> Any:
        """Calls a function whose parameters are the options that it knows, so that none is dropped unseen."""
        known = inspect.signature(function).parameters
        for option in _UNSUPPORTED:
            expect(option, options.get(option) or False, [False])
        idle = {name for name in options if name in _IDLE or name in _UNSUPPORTED or name.endswith(_IDLE_ENDINGS)}
        options = {name: value for name, value in options.items() if name in known or name not in idle}
        if (unknown := [name for name in options if name not in known]) and "rest" not in known:
            raise InvalidModel(f"found the unknown options {', '.join(unknown[:8])}. Save the model without them")
        return function(self, *operands, **options)

    def value(self, shape: Shape, name: str = "") -> Value:
        name = name or f"{self.layer_name}:{len(self.types)}"
        self.types[name] = helper.make_tensor_type_proto(TensorProto.FLOAT, shape)
        return Value(name, shape)

    def constant(self, values: Any) -> Value:
        array = values if isinstance(values, np.ndarray) and values.dtype != np.float64 else np.float32(values)
        value = self.value(array.shape)
        self.constants[value.name] = tensor = numpy_helper.from_array(np.asarray(array), value.name)
        self.types[value.name].tensor_type.elem_type = tensor.data_type
        return self.op("Cast", value, to=TensorProto.FLOAT) if array.dtype == np.float16 else value

    def op(self, kind: str, *operands: Any, **attributes: Any) -> Value:
        return self.outputs(kind, 1, *operands, **attributes)[0]

    def outputs(self, kind: str, count: int, *operands: Any, **attributes: Any) -> list[Value]:
        """Adds an operator. An operand is a `Value`, a constant, or None to leave it out."""
        values = [each if each is None or isinstance(each, Value) else self.constant(each) for each in operands]
        names, results = [each.name if each else "" for each in values], [self.value(()).name for _ in range(count)]
        node = helper.make_node(kind, names, results, results[0], **attributes)
        self.nodes.append(node)
        self.uses.update(names)
        sizes = {name: each for name in names if (each := self.constants.get(name)) and each.data_type == each.INT64}
        types = {name: self.types[name] for name in names if name}
        self.types |= shape_inference.infer_node_outputs(defs.get_schema(kind, OPSET), node, types, sizes)
        shapes = (tuple(axis.dim_value or None for axis in self.types[name].tensor_type.shape.dim) for name in results)
        return [Value(name, shape) for name, shape in zip(results, shapes, strict=True)]

    def reshape(self, x: Value, *shape: Any) -> Value:
        return self.op("Reshape", x, ints(*shape))

    def transpose(self, x: Value, *order: int) -> Value:
        return self.op("Transpose", x, perm=order)

    def cut(self, x: Value, axis: int, start: int | None, stop: int | None, step: int = 1) -> Value:
        """Python's slice along an axis."""
        first, last = (0, FAR) if step > 0 else (-1, -FAR)
        ends = ints(first if start is None else start), ints(last if stop is None else stop)
        return self.op("Slice", x, *ends, ints(axis), ints(step))

    def pick(self, x: Value, axis: int, index: int) -> Value:
        return self.op("Gather", x, np.array(index, np.int64), axis=axis)

    def expand(self, x: Value, axis: int) -> Value:
        return self.op("Unsqueeze", x, ints(axis))

    def compare(self, x: Any, y: Any, *, kind: str) -> Value:
        """Truth values are floats, like all others."""
        truth = self.op("Not", self.op("Equal", x, y)) if kind == "NotEqual" else self.op(kind, x, y)
        return self.op("Cast", truth, to=TensorProto.FLOAT)

    def where(self, chosen: Value, x: Any, y: Any) -> Value:
        return self.op("Where", self.op("Greater", chosen, 0), x, y)

    def reduce(self, x: Value, axis: Any = None, keepdims: bool = False, *, kind: str) -> Value:
        axes = range(x.rank) if axis is None else listed(axis)
        if not self.distributed and any(each % x.rank == 0 for each in axes):
            raise InvalidModel("it reduces over the batch, which would mix streams. Give it the other axes only")
        return self.op(f"Reduce{kind}", x, ints(*axes), keepdims=int(keepdims))
