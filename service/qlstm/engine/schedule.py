"""A model's work as the device does it: tiled operations, and between them kernels fused from many short stages."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np

from qlstm.engine.boxes import AXES, Box, find_boxes, places_by_sources
from qlstm.engine.operation import Launcher
from qlstm.model import Array
from qlstm.model.wiring import CONSTANT, constant_of, element_of, labels_of, source_of

_MAX_PARTS = 4  # If an operator's places split into more parts, its operands are gathered first.
_SHORT_AXIS = 8  # An axis shorter than this is not worth vectorising on a CPU.


class Home(Enum):
    INPUT = auto()
    OUTPUT = auto()
    ARENA = auto()  # between kernels
    WORK = auto()  # within a fused kernel, always as float32
    STATE_BEFORE = auto()
    STATE_AFTER = auto()


@dataclass(eq=False)
class Value:
    """A vector of one step. Labels name it by its `source`."""

    source: int
    size: int
    dtype: str
    home: Home
    offset: int = 0  # For state, its place in a row of the pool
    kernel: "Fused | None" = None  # The kernel that computes it
    pinned: bool = False  # A stage needs it in the work memory, so later kernels get a copy.
    copy: "Value | None" = None
    is_read: bool = False
    can_be_output: bool = False  # The stage that writes it can check that it is finite.

    @property
    def labels(self) -> Array:
        return labels_of(self.source, self.size)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize


class FunctionCall:
    """A function or macro of kernels/fused_*.cl. A Value or an array among its arguments becomes a pointer."""

    def __init__(self, name: str, *arguments: "Argument") -> None:
        self.name, self.arguments = name, arguments

    def values(self) -> Iterator[Value]:
        for argument in self.arguments:
            if isinstance(argument, FunctionCall):
                yield from argument.values()
            elif isinstance(argument, Value):
                yield argument


Argument = FunctionCall | Value | Array | int | float | str


@dataclass(eq=False)
class Fused:
    stages: list[Sequence[FunctionCall]] = field(default_factory=list)  # a stage's calls do not depend on each other
    operators: set[str] = field(default_factory=set)
    cost: int = 0  # The time of a step, in multiplications of a matrix product
    carried: list[Value] = field(default_factory=list)  # These stay in the work memory from one step to the next.
    is_loop: bool = False  # It holds only what is on a loop, so the time of one step is what counts.
    quantizes: bool = False  # If so, it counts the values that it clips.

    @property
    def in_order(self) -> bool:
        """See IN_ORDER in kernels/fused.cl."""
        return bool(self.carried)

    def values(self) -> list[list[Value]]:
        """The values that each stage reads or writes."""
        return [[value for call in stage for value in call.values()] for stage in self.stages]


@dataclass(eq=False)
class Tiled:
    operation: Launcher
    reads: Value
    writes: Value


class Schedule:
    """It is built layer by layer. New stages join the `open` kernel, until a later kernel needs one of its results."""

    def __init__(self, input_size: int, input_dtype: str, lanes: int) -> None:
        self.lanes = lanes
        self.kernels: list[Fused | Tiled] = []
        self.open = Fused()
        self._values: dict[int, Value] = {}
        self.input = self.value(input_size, input_dtype, Home.INPUT)

    def value(self, size: int, dtype: str = "float32", home: Home = Home.WORK, offset: int = 0) -> Value:
        source = len(self._values) + 1
        kernel = self.open if home is Home.WORK else None
        self._values[source] = Value(source, size, dtype, home, offset, kernel)
        return self._values[source]

    def work(self, size: int) -> Value:
        """A new value for the result of a function that can write only to the work memory."""
        value = self.value(size)
        value.pinned = True
        return value

    def add(self, *calls: FunctionCall, cost: int) -> None:
        self.open.stages.append(calls)
        self.open.cost += cost

    def end_kernel(self) -> None:
        if self.open.stages:
            self.kernels.append(self.open)
            self.open = Fused()

    @contextmanager
    def loop(self) -> Iterator[None]:
        """The stages that are added meanwhile get a kernel to themselves, and pass their values in its work memory."""
        self.end_kernel()
        self.open.is_loop = True
        yield
        for stage in self.open.values():
            for value in stage:
                value.pinned |= value.kernel is self.open
        self.end_kernel()

    def tiled(self, operation: Launcher, labels: Array, dtype: str, size: int, result_dtype: str) -> Value:
        reads, writes = self.finished(labels, dtype), self.value(size, result_dtype, Home.ARENA)
        writes.can_be_output = True
        self.kernels.append(Tiled(operation, reads, writes))
        return writes

    def finished(self, labels: Array, dtype: str) -> Value:
        """The labels as one contiguous value, which is complete for the whole batch before the open kernel starts."""
        value = self.whole(labels)
        if value is None or value.dtype != dtype or value.home is Home.STATE_BEFORE:
            value = self.pointwise("COPY", [labels], self.value(labels.size, dtype))
        if value.kernel is self.open:
            self.end_kernel()
        return self._readable(value)

    def in_work(self, labels: Array) -> Argument:
        """A pointer to the labels' values, side by side in the open kernel's work memory."""
        labels = labels.ravel()
        value = self._values.get(int(source_of(labels[0])))
        if value is None or value.kernel is not self.open or (np.diff(labels) != 1).any():
            return self.pointwise("COPY", [labels], self.work(labels.size))
        value.pinned = value.is_read = True
        return FunctionCall("FROM", value, int(element_of(labels[0])))

    def anywhere(self, labels: Array) -> Argument:
        """As `in_work`, for a macro that can read any memory."""
        value = self.whole(labels)
        is_float32 = value and value.dtype == "float32" and value is not self.input  # The input may be 16 bits.
        return self._readable(value) if value and is_float32 else self.in_work(labels)

    def give(self, labels: Array, dtype: str) -> None:
        """Makes these the model's output. A value that nothing else reads is written straight there, and checked."""
        value = self.whole(labels)
        if value and value.can_be_output and not value.is_read and value.dtype == dtype:
            value.home = Home.OUTPUT
        else:
            self.pointwise("COPY", [labels], self.value(labels.size, dtype, Home.OUTPUT))
        self.end_kernel()

    def whole(self, labels: Array) -> Value | None:
        value = self._values.get(int(source_of(labels.flat[0])))
        return value if value and np.array_equal(labels.ravel(), value.labels) else None

    def pointwise(
        self, name: str, operands: Sequence[Array], result: Value | None = None, settings: Sequence[Argument] = ()
    ) -> Value:
        """Adds a stage that calls `name` with the settings and one value of each operand, which are broadcast."""
        labels = np.stack(np.broadcast_arrays(*operands)).reshape(len(operands), -1)
        parts = list(places_by_sources(labels))
        if len(parts) > _MAX_PARTS and len(labels) > 1:
            labels = np.stack([self.pointwise("COPY", [operand]).labels for operand in labels])
            parts = [np.arange(labels.shape[1])]
        result = result or self.value(labels.shape[1])
        result.can_be_output = True
        loops = [loop for places in parts for loop in self._loops(name, settings, result, places, labels[:, places])]
        self.add(*loops, cost=8 * (labels.size + result.size))
        return result

    def _loops(
        self, name: str, settings: Sequence[Argument], result: Value, places: Array, labels: Array
    ) -> Iterator[FunctionCall]:
        """The loops over `places`. Each operand must have one source at all of them."""
        sources = source_of(labels[:, 0]).tolist()
        vectors = [None if source == CONSTANT else self._readable(self._values[source]) for source in sources]
        # A box gets an array of its own for each constant operand, so that operand's indices count up from 0.
        counting = np.arange(len(places))
        lists = np.stack([places, *np.where(source_of(labels) == CONSTANT, counting, element_of(labels))])
        boxes = find_boxes(lists)
        for box in [self._for_vectors(box) for box in boxes] if boxes else [None]:
            entries = box.entries if box else slice(0, len(places))
            arguments: list[Argument] = []
            for row, vector in enumerate(vectors, start=1):
                indices, strides = lists[row, entries], box.strides[row] if box else None
                if vector:
                    element = _element(vector, indices, strides)
                    if vector is self.input:
                        element = FunctionCall("FROM_INPUT", element)
                    # An id may be too large for float32 to hold.
                    arguments.append(element if name == "EMBED" else FunctionCall("REAL", element))
                elif (bits := labels[row - 1, entries]).min() == bits.max():
                    arguments.append(float(constant_of(bits[:1])[0]))
                else:
                    arguments.append(_element(constant_of(bits), indices - indices[0], strides))
            place = _element(result, places[entries], box.strides[0] if box else None)
            put = FunctionCall("PUT", place, FunctionCall(name, *settings, *arguments))
            yield FunctionCall("EACH_POINT", *(box.shape if box else (*[1] * (AXES - 1), len(places))), put)

    def _for_vectors(self, box: Box) -> Box:
        """Moves the longest axis last if the last is short, since a CPU's vectors run along the last axis."""
        if self.lanes == 1 or box.shape[-1] >= _SHORT_AXIS:
            return box
        order = np.argsort(box.shape, kind="stable")
        return Box(box.entries, tuple(box.shape[axis] for axis in order), box.strides[:, order])

    def _readable(self, value: Value) -> Value:
        """The value, or its copy, where the open kernel or a tiled one can read it."""
        value.is_read = True
        if value.home is not Home.WORK or value.kernel is self.open:
            return value
        if not value.pinned:
            value.home = Home.ARENA
            return value
        if value.copy is None:
            assert value.kernel
            later, self.open = self.open, value.kernel
            value.copy = self.pointwise("COPY", [value.labels], self.value(value.size, value.dtype, Home.ARENA))
            self.open = later
        return value.copy


def _element(vector: Value | Array, indices: Array, strides: Array | None) -> FunctionCall:
    if strides is None and (moves := np.diff(indices)).min() == moves.max():
        strides = np.array([0] * (AXES - 1) + [moves[0]])
    if strides is None:
        return FunctionCall("LISTED", vector, indices.astype(np.int32))
    return FunctionCall("STRIDED", vector, int(indices[0]), *strides.tolist())
