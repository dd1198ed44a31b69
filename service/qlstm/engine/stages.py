"""The stages that layers are made of: operators, reductions, products and state."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import count
from typing import Any, TypeVar, cast

import numpy as np

from qlstm.engine.device import Device
from qlstm.engine.float_products import activation_constant
from qlstm.engine.operation import Launcher, StatePlace
from qlstm.engine.schedule import Argument, FunctionCall, Home, Schedule, Value
from qlstm.engine.source import Defines
from qlstm.model import OPERATORS, Array, Conv2d, Layer
from qlstm.model.wiring import CONSTANT, constant_labels, constant_of, element_of, source_of

# A CPU's compiler does not vectorise a loop that calls these, so they get whole vectors. Rarer functions stay scalar:
# in PoCL 3.1, one large lane spoils the sine of the others.
_VECTOR_FUNCTIONS = re.compile(r"\b(exp|expm1|log|log1p|tanh|erf|pow)\(")
_SHORT_ROW = 32  # One work-item reduces this many values.
_MAX_PARTS = 256  # A row is reduced in at most this many parts, one for each work-item.
_FUNCTION_COST = 32  # A function such as exp takes as long as this many multiplications of a matrix product.

T = TypeVar("T")


class Pace(Enum):
    """How a layer's stages meet the steps of a batch."""

    SINGLE = auto()  # A batch has one step, so the previous state is always in the pool.
    SHORT = auto()  # Few launches matter most, so a recurrence makes its whole kernel take the steps in order.
    LONG = auto()  # A recurrence gets a kernel of its own, and all else runs the steps side by side.
    LOOP = auto()  # The layer is on a loop, all of which must stay in the open kernel.


class LoopTooHeavy(Exception):
    """A loop does not fit one fused kernel, so the model must take one step of a session in each batch."""


@dataclass(frozen=True)
class Site:
    """What a layer is lowered into. Methods take labels, and add stages to the open kernel."""

    device: Device
    schedule: Schedule
    place: StatePlace
    pace: Pace
    # The layer's tiled operations, which the model's schedules share. Each schedule asks for them in the same order.
    operations: list[Any] = field(default_factory=list)
    has_twin: bool = False  # Another layer has the same kind and sizes.
    # Where the state's values lie, in elements from its offset. None means that they lie in order.
    scattered: Array | None = None
    then: Defines = field(default_factory=dict)  # An activation that the layer's tiled product must apply
    _asked: Iterator[int] = field(default_factory=count)
    _carried: dict[str, Value] = field(default_factory=dict)

    @property
    def steps_in_order(self) -> bool:
        """Whether the step before has ended when this one starts."""
        return self.pace in (Pace.SINGLE, Pace.LOOP)

    def shared(self, build: Callable[[], T]) -> T:
        if self.pace is Pace.LOOP:
            raise LoopTooHeavy
        if (index := next(self._asked)) == len(self.operations):
            self.operations.append(build())
        return cast(T, self.operations[index])

    def tiled(self, build: Callable[[], Launcher], layer: Layer, labels: Array) -> Value:
        return self.schedule.tiled(self.shared(build), labels, layer.input.dtype, layer.output.size, layer.output.dtype)

    def state(self, name: str, size: int, dtype: str = "float32") -> Value:
        """The state as it is when the batch starts."""
        return self.schedule.value(size, dtype, Home.STATE_BEFORE, self.place.offsets[name])

    def next_state(self, name: str, size: int, dtype: str = "float32") -> Value:
        return self.schedule.value(size, dtype, Home.STATE_AFTER, self.place.offsets[name])

    @property
    def _order(self) -> tuple[Argument, Argument]:
        """The arguments with which kernels/fused_history.cl finds the state's values."""
        return ("IN_TURN", 0) if self.scattered is None else ("BY_TABLE", self.scattered)

    def recall(self, name: str, kept: int, labels: Array, size: int, dtype: str = "float32") -> Value:
        """`size` values of a stream, from `kept` before this step's `labels` on. It waits for no other step."""
        schedule = self.schedule
        source, result = schedule.finished(labels, dtype), schedule.value(size, dtype)
        state = self.state(name, kept, dtype), self.next_state(name, kept, dtype)
        read = "FROM_INPUT" if source is schedule.input else "COPY"
        call = FunctionCall("RECALL", read, result, size, source, source.size, *state, kept, *self._order)
        schedule.add(call, cost=8 * (size + kept))
        return result

    def carried_state(self, name: str, size: int, dtype: str = "float32") -> Value:
        """The state as the previous step left it. The open kernel must `keep` it too."""
        schedule, before = self.schedule, self.state(name, size, dtype)
        if self.pace is Pace.SINGLE:
            return before
        result, self._carried[name] = schedule.work(size), schedule.work(size)
        schedule.open.carried.append(self._carried[name])
        schedule.add(FunctionCall("RESUME", result, size, self._carried[name], before, *self._order), cost=size)
        return result

    def keep(self, name: str, labels: Array, dtype: str = "float32") -> None:
        schedule, after = self.schedule, self.next_state(name, labels.size, dtype)
        if self.pace is Pace.SINGLE:
            schedule.pointwise("COPY", [labels], after)
        else:
            call = FunctionCall("CARRY", schedule.in_work(labels), after.size, self._carried[name], after, *self._order)
            schedule.add(call, cost=8 * after.size)

    def apply(self, operator: str, *operands: Array) -> Value:
        """Applies an operator of the operator table."""
        schedule = self.schedule
        if operator == "Pow" and (operands[1] == constant_labels(2)).all():
            return schedule.pointwise("SQUARE", operands[:1])
        schedule.open.operators.add(operator)
        if schedule.lanes == 1 or not _VECTOR_FUNCTIONS.search(OPERATORS[operator].expression):
            return schedule.pointwise(f"APPLY_{operator}", operands)
        spread = np.broadcast_arrays(*operands)
        vectors = FunctionCall(f"APPLY_{operator}", *map(self._vectors, spread))
        result = schedule.work(spread[0].size)
        schedule.add(FunctionCall("EACH_VECTOR", result, result.size, vectors), cost=_FUNCTION_COST * result.size)
        return result

    def _vectors(self, labels: Array) -> FunctionCall:
        if source_of(labels.max()) != CONSTANT:
            return FunctionCall("VECTOR_OF", self.schedule.in_work(labels))
        values = constant_of(labels.ravel())
        return (
            FunctionCall("SPREAD", float(values[0]))
            if labels.min() == labels.max()
            else FunctionCall("VECTOR_OF", values)
        )

    def reduce(self, operator: str, labels: Array) -> Value:
        """Reduces each row of [row, length] to one value. A long row takes several stages, so work-items share it."""
        schedule, (rows, length) = self.schedule, labels.shape
        fold, parts, rest = "FOLD_VALUES", 1, labels[:, :0]
        if length > _SHORT_ROW and schedule.lanes == 1:
            parts = min(1 << ((length // 8).bit_length() - 1), _MAX_PARTS)
        elif length > _SHORT_ROW:
            fold, parts = "FOLD_VECTORS", schedule.lanes
            labels, rest = np.split(labels, [length - length % parts], axis=1)
        source, result = schedule.anywhere(labels), schedule.work(rows * parts)
        schedule.open.operators.add(operator)
        schedule.add(
            FunctionCall(fold, f"APPLY_{operator}", result, source, *labels.shape, parts), cost=8 * labels.size
        )
        return result if parts == 1 else self.reduce(operator, np.hstack([result.labels.reshape(rows, parts), rest]))

    def convolve(self, layer: Conv2d, labels: Array) -> Value:
        """Small matrices are widened to float32 here, whatever their stored precision."""
        weights, bias = layer.tensors["weights"].real(), layer.values("bias")
        (height, width, outputs), channels = layer.output_shape, layer.channels
        depthwise = layer.groups == outputs == channels
        groups, line = 1 if depthwise else layer.groups, layer.size[1] * channels
        # A stride or dilation along an axis of size 1 is never taken, and may be too large for an int.
        strides = np.minimum(layer.stride, layer.size) * [line, channels]
        gaps = np.minimum(layer.dilation, layer.size) * [line, channels]
        source, result = self.schedule.in_work(labels), self.schedule.work(layer.output.size)
        is_aligned = isinstance(source, Value) or element_of(labels.flat[0]) % 4 == 0
        arguments: list[Argument] = [
            *(result, source, np.moveaxis(weights, 0, -1), np.zeros(outputs, np.float32) if bias is None else bias),
            *(activation_constant(layer.activation), layer.rows, height, width, groups, outputs // groups),
            *(layer.size[0] * line, *strides.tolist(), *weights.shape[1:], *gaps.tolist(), depthwise),
            # A GPU loads four neighbouring inputs at once, if they are aligned.
            4 if self.schedule.lanes == 1 and not depthwise and weights.shape[-1] % 4 == 0 and is_aligned else 1,
        ]
        self.schedule.add(FunctionCall("convolve", *arguments), cost=result.size * (weights[0].size + 8))
        return result
