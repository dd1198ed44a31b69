"""The file's inputs, the ways to read their axes as time and batch, and where each step lies in an output."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import helper

from qlstm.convert.core.options import Options
from qlstm.convert.core.source import Source
from qlstm.convert.core.tape import CONSTANT, NO_STREAM, TIMELESS, NotStreamable, Tape, check_size
from qlstm.errors import InvalidModel
from qlstm.model import Array


@dataclass(frozen=True)
class Input:
    name: str
    dtype: np.dtype[Any]
    sizes: tuple[int | str, ...]  # the axis's name, which may be empty, where the file leaves it open


def declared_inputs(source: Source, options: Options) -> tuple[list[Input], dict[str, Array]]:
    """The inputs that vary, and the values of those that --set fixes."""
    graph, inputs, constants = source.proto.graph, [], {}
    defaults = {tensor.name for tensor in graph.initializer}
    declared = {info.name: info.type.tensor_type for info in graph.input if info.name not in defaults}
    for flag, names in (("--set", options.constants), ("--shape", options.shapes), ("--state", options.states)):
        if unknown := sorted(set(names) - set(declared)):
            raise InvalidModel(f"{flag} names {unknown[0]!r}; expected one of the inputs {list(declared)}")
    for name, tensor in declared.items():
        sizes = tuple(axis.dim_value if axis.dim_value > 0 else axis.dim_param for axis in tensor.shape.dim)
        if not tensor.elem_type or not (tensor.HasField("shape") or name in {*options.shapes, *options.constants}):
            raise InvalidModel(f"the input {name!r} is no tensor of a known shape; expected one, or --shape {name}=A,B")
        given = tuple(options.shapes.get(name, sizes))
        fits = len(given) == len(sizes) and all(a == b or isinstance(a, str) for a, b in zip(sizes, given, strict=True))
        if tensor.HasField("shape") and not fits:
            raise InvalidModel(f"--shape gives {name!r} the shape {list(given)}; expected one that fits {list(sizes)}")
        dtype, shape = helper.tensor_dtype_to_np_dtype(tensor.elem_type), [_fixed(size) for size in given]
        if name not in options.constants:
            inputs.append(Input(name, dtype, given))
            continue
        value = np.asarray(options.constants[name])
        if value.size not in (1, math.prod(shape)) or (dtype.kind != "f" and (value.astype(dtype) != value).any()):
            raise InvalidModel(f"--set gives {name!r} the value {value.tolist()}; expected {dtype} {shape}")
        constants[name] = np.resize(value.astype(dtype), shape)
    return inputs, constants


def _fixed(size: int | str) -> int:
    return size if isinstance(size, int) else 1


@dataclass(frozen=True)
class Layout:
    """Which axis of each input is time, and which is a batch of a fixed size. The others make up a step."""

    inputs: list[Input]
    time: Mapping[str, int] = field(default_factory=dict)
    batch: Mapping[str, int] = field(default_factory=dict)
    window: int | None = None  # if the file runs whole on this many latest steps

    def size(self, axes: Mapping[str, int]) -> int | str:
        return next((each.sizes[axes[each.name]] for each in self.inputs if each.name in axes), 1)

    def grid(self, input: Input, length: int) -> tuple[Array, Array, tuple[int, ...]]:
        """The time and the stream of each of an input's values, and the shape of one step."""
        axes = self.time.get(input.name), self.batch.get(input.name)
        shape = [length if axis == axes[0] else _fixed(size) for axis, size in enumerate(input.sizes)]
        check_size(math.prod(shape))
        numbers, absent = np.indices(shape, np.int32, sparse=True), (TIMELESS if self.time else 0, NO_STREAM)
        times, streams = (
            np.broadcast_to(other if axis is None else numbers[axis], shape)
            for axis, other in zip(axes, absent, strict=True)
        )
        return times, streams, port_shape([size for axis, size in enumerate(shape) if axis not in axes])


def port_shape(shape: list[int] | tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size > 1) or (1,)


def layouts(inputs: list[Input], leader: Input, axis: int | None) -> Iterator[Layout]:
    """The readings in which this axis of `leader` is time, the likeliest first."""
    times: list[dict[str, int]] = [{}]
    if axis is not None:
        size = leader.sizes[axis]
        if isinstance(size, str) and size:
            alike = {each.name: each.sizes.index(size) for each in inputs if size in each.sizes}
        else:
            alike = {each.name: axis for each in inputs if each.sizes[axis : axis + 1] == (size,)}
        times = [alike | {leader.name: axis}] + [{leader.name: axis}] * (len(alike) > 1)
    for time in times:
        for batch, count in enumerate(leader.sizes[:-1][:2]):
            leads = batch == 0 or axis == 0 or (axis is None and leader.sizes[0] == 1)
            if leads and batch != axis and isinstance(count, int) and count > 1:
                alike = {each.name: each.sizes.index(count) for each in inputs if each.sizes[:2].count(count) == 1}
                yield Layout(inputs, time, alike | {leader.name: batch})
        yield Layout(inputs, time)


def output_places(tape: Tape, name: str, labels: Array, streams: int) -> Array:
    """Where an output holds each stream's results, as [streams, steps, ...]. Those steps are the last of the stream."""
    numbered, labels = np.arange(labels.size).reshape(labels.shape), labels.ravel()
    places = _along(numbered, tape.streams(labels), np.arange(streams)) if streams > 1 else numbered[None]
    if places is None:
        raise NotStreamable(f"the output {name!r} does not have a part for each row of the batch")
    times = tape.times(labels)
    first = places[0]
    steps = np.unique(times[first][times[first] >= 0])
    if tape.length == 1 or not (steps != tape.length - 1).any():
        return places[:, None]
    # An output as long as the input may also be a delayed one.
    for expected in (steps, np.arange(tape.length) - (tape.length - 1 - steps[-1])):
        complete = expected[-1] == tape.length - 1 or len(expected) == tape.length
        found = _along(np.arange(first.size).reshape(first.shape), times[first].ravel(), expected)
        if found is not None and complete and (np.diff(expected) == 1).all():
            return places.reshape(streams, -1)[:, found]
    if tape.filled is not None:
        return places[:, None]
    raise NotStreamable(
        f"the output {name!r} has neither one result for each step, from that step and earlier ones, "
        "nor a single one after the last"
    )


def _along(places: Array, keys: Array, expected: Array) -> Array | None:
    """`places` with the axis in front along which the largest key is as expected. Exporters may flatten that axis."""
    for axis in np.flatnonzero(np.equal(places.shape, len(expected))).tolist():
        moved = np.moveaxis(places, axis, 0)
        found = keys[moved].reshape(len(moved), -1).max(axis=1, initial=CONSTANT)
        if ((found == expected) | (found < 0) & (expected < 0)).all():
            return moved
    if not np.array_equal(np.sort(keys[places], axis=None), np.repeat(expected, places.size // len(expected))):
        return None
    return places.ravel()[np.argsort(keys[places], axis=None, kind="stable")].reshape(len(expected), -1)
