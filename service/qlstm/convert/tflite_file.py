"""Reads a .tflite flatbuffer into plain objects. Nothing after this module touches its offsets."""

import math
import struct
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import tflite

from qlstm.errors import InvalidModel
from qlstm.model import Array

SCHEMA_VERSION = 3
MAX_OPERATORS = 4096
MAX_OPERANDS = 1024
MAX_RANK = 8

_ABSENT = -1
_STORED_TYPES = ("int8", "uint8", "int16", "int32", "int64", "float16", "float32")

# For each operator that has options we read: their table in the schema, and its fields.
_OPTIONS = {
    "LSTM": ("LSTMOptions", ("FusedActivationFunction", "CellClip", "ProjClip", "KernelType")),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": (
        "UnidirectionalSequenceLSTMOptions",
        ("FusedActivationFunction", "CellClip", "ProjClip", "TimeMajor", "DiagonalRecurrentTensors"),
    ),
    "FULLY_CONNECTED": ("FullyConnectedOptions", ("FusedActivationFunction", "WeightsFormat")),
    "SOFTMAX": ("SoftmaxOptions", ("Beta",)),
    "STRIDED_SLICE": (
        "StridedSliceOptions",
        ("BeginMask", "EndMask", "ShrinkAxisMask", "EllipsisMask", "NewAxisMask", "Offset"),
    ),
}
_OPTION_ENUMS = {
    "FusedActivationFunction": tflite.ActivationFunctionType,
    "KernelType": tflite.LSTMKernelType,
    "WeightsFormat": tflite.FullyConnectedOptionsWeightsFormat,
}


@dataclass(frozen=True, eq=False)
class Operand:
    """A tensor of the file. Operators that share a tensor share one Operand."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    scales: Array
    zero_points: Array
    quantized_axis: int
    variable: bool
    data: memoryview
    encoding: str | None  # set where the data are not a plain array with affine quantization

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    def values(self) -> Array:
        if self.encoding or self.dtype not in _STORED_TYPES:
            raise InvalidModel(f"{self} is stored as {self.encoding or self.dtype}; expected a plain array")
        if self.variable or not self.data:
            raise InvalidModel(f"{self} has no values in the file; expected a constant")
        expected = self.elements * np.dtype(self.dtype).itemsize
        if len(self.data) != expected or min(self.shape, default=1) < 1:
            raise InvalidModel(f"{self} has {len(self.data)} bytes; expected {expected}. The file is damaged")
        return np.frombuffer(self.data, self.dtype).reshape(self.shape)

    def __str__(self) -> str:
        return f"tensor {self.name!r} ({self.dtype} {list(self.shape)})"


@dataclass(frozen=True)
class Operator:
    name: str
    inputs: list[Operand | None]
    outputs: list[Operand | None]
    intermediates: list[Operand | None]
    options: dict[str, Any]  # by the schema's field names; enums are their names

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
        return only(self.outputs, "outputs")


@dataclass(frozen=True)
class Graph:
    """The file's first subgraph, which is the one that LiteRT runs."""

    inputs: list[Operand | None]
    outputs: list[Operand | None]
    operators: list[Operator]
    subgraphs: int


def only(operands: list[Operand | None], what: str) -> Operand:
    present = [operand for operand in operands if operand is not None]
    if len(present) != 1:
        names = "".join(f", {operand.name!r}" for operand in present[:4])
        raise InvalidModel(f"found {len(present)} {what}{names}; expected one")
    return present[0]


def parse_graph(data: bytes) -> Graph:
    if data[4:8] != b"TFL3":
        raise InvalidModel(f"not a TensorFlow Lite model: it starts with {data[:8]!r}; expected 'TFL3' at byte 4")
    try:
        return _Parser(data).graph()
    except InvalidModel:
        raise
    except (struct.error, IndexError, TypeError, ValueError, OverflowError):
        # The Python flatbuffers library has no verifier; a bad offset surfaces as one of these.
        raise InvalidModel(
            f"the file is damaged or cut short: it refers to data outside its {len(data)} bytes"
        ) from None


@cache
def _enum_names(enum: type) -> dict[int, str]:
    return {value: name for name, value in vars(enum).items() if name.isupper()}


def _enum_name(enum: type, value: int) -> str:
    return _enum_names(enum).get(value, f"{enum.__name__} {value}")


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
        self._graph = self._model.Subgraphs(_check_index("subgraph", 0, self._model.SubgraphsLength()))
        self._operand = cache(self._read_operand)

    def graph(self) -> Graph:
        _check_count("operators", self._graph.OperatorsLength(), MAX_OPERATORS)
        return Graph(
            self._operands(self._graph.InputsAsNumpy()),
            self._operands(self._graph.OutputsAsNumpy()),
            [self._operator(self._graph.Operators(index)) for index in range(self._graph.OperatorsLength())],
            self._model.SubgraphsLength(),
        )

    def _operator(self, table: Any) -> Operator:
        index = _check_index("operator code", table.OpcodeIndex(), self._model.OperatorCodesLength())
        code = self._model.OperatorCodes(index)
        name = _enum_name(tflite.BuiltinOperator, code.BuiltinCode())
        if name == "CUSTOM":
            name = f"CUSTOM {_text(code.CustomCode())!r}"
        return Operator(
            name,
            self._operands(table.InputsAsNumpy()),
            self._operands(table.OutputsAsNumpy()),
            self._operands(table.IntermediatesAsNumpy()),
            self._options(name, table) if name in _OPTIONS else {},
        )

    def _options(self, operator: str, table: Any) -> dict[str, Any]:
        schema_name, fields = _OPTIONS[operator]
        stored, options = table.BuiltinOptions(), getattr(tflite, schema_name)()
        if table.BuiltinOptionsType() == tflite.BuiltinOptions.NONE:
            values = dict.fromkeys(fields, 0)  # as LiteRT reads it
        elif stored is None or table.BuiltinOptionsType() != getattr(tflite.BuiltinOptions, schema_name):
            raise InvalidModel(f"the file is damaged: the options of a {operator} operator are not {schema_name}")
        else:
            options.Init(stored.Bytes, stored.Pos)
            values = {field: getattr(options, field)() for field in fields}
        return {f: _enum_name(_OPTION_ENUMS[f], v) if f in _OPTION_ENUMS else v for f, v in values.items()}

    def _operands(self, indices: Array | int) -> list[Operand | None]:
        _check_count("tensors on one operator", len(_vector(indices)), MAX_OPERANDS)
        return [None if index == _ABSENT else self._operand(index) for index in _vector(indices).tolist()]

    def _read_operand(self, index: int) -> Operand:
        table = self._graph.Tensors(_check_index("tensor", index, self._graph.TensorsLength()))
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
