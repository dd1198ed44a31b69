"""Reads a .tflite flatbuffer into plain objects. Nothing after this module touches its offsets."""

import math
import struct
from dataclasses import dataclass
from functools import cache
from inspect import isfunction
from typing import Any

import numpy as np
import tflite

from qlstm.errors import InvalidModel
from qlstm.model import Array

SCHEMA_VERSION = 3
MAX_OPERATORS = 1 << 15
MAX_OPERANDS = 4096
MAX_RANK = 8
MAX_DEPTH = 4
USE_FLOAT = "Export the float model, and quantize it with --precision"
USE_SOURCE = "Convert the model that it was made from, saved as .keras or exported to .onnx"

_ABSENT = -1
_STORED_TYPES = ("bool", "int8", "uint8", "int16", "int32", "int64", "float16", "float32")
_OPTION_ENUMS = {
    "FusedActivationFunction": tflite.ActivationFunctionType,
    "KernelType": tflite.LSTMKernelType,
    "Padding": tflite.Padding,
    "WeightsFormat": tflite.FullyConnectedOptionsWeightsFormat,
}


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of the file. Operators that share a tensor share one Operand."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    open_axes: tuple[int, ...]  # those whose size in `shape` is only an example
    scales: Array
    zero_points: Array
    quantized_axis: int
    variable: bool
    data: memoryview
    encoding: str | None  # set where the data are not a plain array with affine quantization

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def constant(self) -> bool:
        return bool(self.data) and not self.variable

    def values(self) -> Array:
        if self.encoding or self.dtype not in _STORED_TYPES:
            raise InvalidModel(
                f"{self} is stored as {self.encoding or self.dtype}; expected a plain array. {USE_FLOAT}"
            )
        if self.variable or (self.elements and not self.data):
            raise InvalidModel(f"{self} has no values in the file; expected a constant")
        expected = self.elements * np.dtype(self.dtype).itemsize
        if len(self.data) != expected or min(self.shape, default=0) < 0:
            raise InvalidModel(f"{self} has {len(self.data)} bytes; expected {expected}. The file is damaged")
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def real(self) -> Array:
        """The values that a constant stands for."""
        values = self.values()
        if values.dtype.kind == "f" or not len(self.scales):
            return values
        along = [-1 if axis == min(self.quantized_axis, values.ndim - 1) else 1 for axis in range(values.ndim)]
        return np.asarray((values - self.zero_points.reshape(along)) * self.scales.reshape(along), np.float32)

    def __str__(self) -> str:
        return f"tensor {self.name!r} ({self.dtype} {list(self.shape)})"


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: list[Operand | None]
    outputs: list[Operand]
    intermediates: list[Operand | None]
    options: dict[str, Any]  # by the schema's field names; enums are their names
    calls: dict[str, "Graph"]  # the subgraphs that its options name

    def __getitem__(self, option: str) -> Any:
        """LiteRT reads absent options as zeros."""
        if self.options and option not in self.options:
            raise InvalidModel(f"the file is damaged: the options are those of another operator, with no {option}")
        return self.options.get(option, _option(option, 0))

    def optional(self, position: int) -> Operand | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def required(self, position: int) -> Operand:
        if (operand := self.optional(position)) is None:
            raise InvalidModel(f"input {position} is absent; expected a tensor")
        return operand

    def expect_option(self, option: str, *accepted: object) -> None:
        """An option that this kind of operator does not have passes."""
        found = self.options.get(option, accepted[0])
        if found not in accepted:
            raise InvalidModel(f"the option {option} is {found}; expected {' or '.join(map(str, accepted))}")

    @property
    def result(self) -> Operand:
        return self.outputs[0]


@dataclass(frozen=True)
class Graph:
    inputs: list[Operand]
    outputs: list[Operand]
    operators: list[Operator]
    names: dict[Operand, str]  # what the file's signature calls the inputs and outputs


def parse_graph(data: bytes) -> Graph:
    """The subgraph that LiteRT runs."""
    if data[4:8] != b"TFL3":
        raise InvalidModel(f"not a TensorFlow Lite model: it starts with {data[:8]!r}; expected 'TFL3' at byte 4")
    try:
        return _Parser(data).main()
    except InvalidModel:
        raise
    except (struct.error, AttributeError, IndexError, TypeError, ValueError, OverflowError):
        # The Python flatbuffers library has no verifier; a bad offset surfaces as one of these.
        raise InvalidModel(
            f"the file is damaged or cut short: it refers to data outside its {len(data)} bytes"
        ) from None


@cache
def _enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if not name.startswith("_")}


def _enum_name(enum: type, value: int) -> str:
    return _enum_names(enum).get(value, f"{enum.__name__} {value}")


def _option(name: str, value: Any) -> Any:
    return _enum_name(_OPTION_ENUMS[name], value) if name in _OPTION_ENUMS else value


def _vector(values: Array | int) -> Array:
    # The generated accessors return 0 for a vector that is absent.
    return np.empty(0, np.int64) if isinstance(values, int) else values


def _text(raw: bytes | None) -> str:
    return (raw or b"")[:200].decode(errors="replace")


def _check_count(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise InvalidModel(f"found {count} {what}; expected at most {limit}")


def _check_index(what: str, index: int, count: int) -> int:
    if not 0 <= index < count:
        raise InvalidModel(f"the file is damaged: it refers to {what} {index} and has {count}")
    return index


class _Parser:
    def __init__(self, data: bytes) -> None:
        self._data = memoryview(data)
        self._model = tflite.Model.GetRootAs(data)
        if self._model.Version() != SCHEMA_VERSION:
            raise InvalidModel(f"the schema version is {self._model.Version()}; expected {SCHEMA_VERSION}")
        self._operand = cache(self._read_operand)
        self._unread = MAX_OPERATORS

    def main(self) -> Graph:
        if (count := self._model.SignatureDefsLength()) > 1:
            raise InvalidModel(f"found {count} signatures; expected one. Export each to a file of its own")
        if not count:
            return self._graph(0, {})
        signature = self._model.SignatureDefs(0)
        index, names = signature.SubgraphIndex(), dict[Operand, str]()
        for ends, length in (
            (signature.Inputs, signature.InputsLength()),
            (signature.Outputs, signature.OutputsLength()),
        ):
            _check_count("names in a signature", length, MAX_OPERANDS)
            names |= {self._operand(index, end.TensorIndex()): _text(end.Name()) for end in map(ends, range(length))}
        return self._graph(index, names)

    def _subgraph(self, index: int) -> Any:
        return self._model.Subgraphs(_check_index("subgraph", index, self._model.SubgraphsLength()))

    def _graph(self, index: int, names: dict[Operand, str], depth: int = 0) -> Graph:
        table = self._subgraph(index)
        self._unread -= table.OperatorsLength()
        _check_count("operators or more", MAX_OPERATORS - self._unread, MAX_OPERATORS)
        _check_count("subgraphs inside each other", depth, MAX_DEPTH)
        operators = [self._operator(index, table.Operators(at), depth) for at in range(table.OperatorsLength())]
        inputs, outputs = (self._operands(index, ends) for ends in (table.InputsAsNumpy(), table.OutputsAsNumpy()))
        return Graph(inputs, outputs, operators, names)

    def _operator(self, graph: int, table: Any, depth: int) -> Operator:
        index = _check_index("operator code", table.OpcodeIndex(), self._model.OperatorCodesLength())
        code, options = self._model.OperatorCodes(index), self._options(table)
        name = _enum_name(tflite.BuiltinOperator, code.BuiltinCode())
        return Operator(
            f"CUSTOM {_text(code.CustomCode())!r}" if name == "CUSTOM" else name,
            self._operands(graph, table.InputsAsNumpy(), optional=True),
            self._operands(graph, table.OutputsAsNumpy()),
            self._operands(graph, table.IntermediatesAsNumpy(), optional=True),
            options,
            {
                field.removesuffix("SubgraphIndex"): self._graph(index, {}, depth + 1)
                for field, index in options.items()
                if field.endswith("SubgraphIndex")
            },
        )

    def _options(self, table: Any) -> dict[str, Any]:
        stored, kind = table.BuiltinOptions(), _enum_name(tflite.BuiltinOptions, table.BuiltinOptionsType())
        if stored is None or not hasattr(tflite, kind):
            return {}
        options = getattr(tflite, kind)()
        options.Init(stored.Bytes, stored.Pos)
        # A field's accessor is a method without arguments.
        fields = [name for name, f in vars(type(options)).items() if isfunction(f) and f.__code__.co_argcount == 1]
        return {field.removesuffix("AsNumpy"): _option(field, getattr(options, field)()) for field in fields}

    def _operands(self, graph: int, indices: Array | int, optional: bool = False) -> list[Any]:
        _check_count("tensors on one operator", len(_vector(indices)), MAX_OPERANDS)
        return [None if optional and at == _ABSENT else self._operand(graph, at) for at in _vector(indices).tolist()]

    def _read_operand(self, graph: int, index: int) -> Operand:
        owner = self._subgraph(graph)
        table = owner.Tensors(_check_index("tensor", index, owner.TensorsLength()))
        _check_count(f"dimensions in tensor {index}", table.ShapeLength(), MAX_RANK)
        quantization = table.Quantization()
        encoding = None
        if table.Sparsity() is not None:
            encoding = "a sparse array"
        elif quantization and quantization.DetailsType() != tflite.QuantizationDetails.NONE:
            encoding = "codes with custom or blockwise quantization"
        return Operand(
            name=_text(table.Name()) or str(index),
            dtype=_enum_name(tflite.TensorType, table.Type()).lower(),
            shape=tuple(_vector(table.ShapeAsNumpy()).tolist()),
            open_axes=tuple(np.flatnonzero(_vector(table.ShapeSignatureAsNumpy())[:MAX_RANK] < 0).tolist()),
            scales=_vector(quantization.ScaleAsNumpy() if quantization else 0),
            zero_points=_vector(quantization.ZeroPointAsNumpy() if quantization else 0),
            quantized_axis=quantization.QuantizedDimension() if quantization else 0,
            variable=table.IsVariable(),
            data=self._buffer(table.Buffer()),
            encoding=encoding,
        )

    def _buffer(self, index: int) -> memoryview:
        buffer = self._model.Buffers(_check_index("buffer", index, self._model.BuffersLength()))
        if buffer.Offset() > 1:  # the data follow the flatbuffer, as in files too large for its offsets
            return self._data[buffer.Offset() : buffer.Offset() + buffer.Size()]
        return memoryview(_vector(buffer.DataAsNumpy()).data)
