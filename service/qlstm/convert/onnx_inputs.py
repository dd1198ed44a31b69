"""Tells an ONNX graph's stream input from its state inputs, and lists the ways to read the stream's axes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from onnx import GraphProto, ValueInfoProto, helper

from qlstm.convert.onnx_file import graphs
from qlstm.convert.onnx_walk import MEASURES
from qlstm.errors import InvalidModel
from qlstm.model import Array

_MAX_RANK = 5
# For axes that the file leaves open. They differ, so that one cannot pass for the other.
_LENGTH, _BATCH = 7, 2


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    sizes: tuple[int | None, ...]  # None where the file leaves it open

    def shape(self, open_size: int) -> tuple[int, ...]:
        return tuple(size or open_size for size in self.sizes)


@dataclass(frozen=True)
class Layout:
    """Which axes of the stream input are time and batch, if any. The others, in their order, make up a step."""

    input: Input
    time_axis: int | None
    batch_axis: int | None
    length: int
    batch: int

    @property
    def open_length(self) -> bool:
        return self.time_axis is not None and self.input.sizes[self.time_axis] is None

    @property
    def step_shape(self) -> list[int]:
        return [size for axis, size in enumerate(self.input.shape(0)) if axis not in (self.time_axis, self.batch_axis)]

    @property
    def step_size(self) -> int:
        return math.prod(self.step_shape)

    def longer(self) -> "Layout":
        return replace(self, length=self.length + 4) if self.open_length else self

    def arrange(self, streams: Array) -> Array:
        """From [batch, length, step] to the input's own shape."""
        leading = {self.batch_axis: self.batch, self.time_axis: self.length}
        axes = [axis for axis in leading if axis is not None]
        values = streams.reshape([leading[axis] for axis in axes] + self.step_shape)
        return np.moveaxis(values, range(len(axes)), axes)


def _read_input(info: ValueInfoProto) -> Input:
    tensor = info.type.tensor_type
    if not tensor.elem_type or len(tensor.shape.dim) > _MAX_RANK:
        raise InvalidModel(f"the input {info.name!r} is not a tensor of at most {_MAX_RANK} axes; expected one")
    sizes = tuple(axis.dim_value if axis.dim_value > 0 else None for axis in tensor.shape.dim)
    return Input(info.name, helper.tensor_dtype_to_np_dtype(tensor.elem_type), sizes)


def _feeding(graph: GraphProto, slots: slice) -> set[str]:
    """The names whose values, not just their shapes, reach these inputs of an LSTM."""
    nodes = [node for inner in graphs(graph) for node in inner.node]
    names = {name for node in nodes if node.op_type == "LSTM" for name in node.input[slots]} - {""}
    for node in reversed(nodes):
        if node.op_type not in (*MEASURES, "LSTM") and names.intersection(node.output):
            names.update(filter(None, node.input))
    return names


def split_inputs(graph: GraphProto) -> tuple[Input, list[Input]]:
    constants = {tensor.name for tensor in graph.initializer}
    inputs = [_read_input(info) for info in graph.input if info.name not in constants]
    if lengths := [each.name for each in inputs if each.name in _feeding(graph, slice(4, 5))]:
        raise InvalidModel(
            f"the input {lengths[0]!r} is an LSTM's sequence_lens; expected none, as each stream has its own length. "
            "Export without packing or masking"
        )
    state_names = _feeding(graph, slice(5, 7)) - _feeding(graph, slice(0, 1))
    streams = [each for each in inputs if each.name not in state_names]
    if len(streams) != 1:
        raise InvalidModel(
            f"has the inputs {[each.name for each in streams]} besides its LSTMs' states; expected exactly one. "
            "Join them into one vector for each step, or make the others constants"
        )
    return streams[0], [each for each in inputs if each.name in state_names]


def layouts(stream: Input) -> Iterator[Layout]:
    """Every reading of the axes. The first LSTM accepts only the one whose time and batch are its own."""
    open_axes = {axis for axis, size in enumerate(stream.sizes) if size is None}
    axes = [*range(len(stream.sizes)), None]
    for time_axis, batch_axis in product(axes, axes):
        if (time_axis is None or time_axis != batch_axis) and open_axes <= {time_axis, batch_axis}:
            length = 1 if time_axis is None else stream.sizes[time_axis] or _LENGTH
            batch = 1 if batch_axis is None else stream.sizes[batch_axis] or _BATCH
            yield Layout(stream, time_axis, batch_axis, length, batch)
            if batch_axis in open_axes and length > 1:  # some exporters write a batch of 1 into constants
                yield Layout(stream, time_axis, batch_axis, length, 1)
