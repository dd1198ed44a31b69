"""Follows values through an ONNX graph by label.

A tensor that depends on the input is an array of labels, each of which names a chain of layers, a row (one step of one
stream) and an element of that step. Operators that only move data run on the labels, so the labels that reach an
operator which computes say exactly what it reads, whatever glue the exporter put in between.
"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qlstm.convert.onnx_chain import Chain
from qlstm.errors import InvalidModel
from qlstm.model import Array

MAX_VALUES = 1 << 25  # in one tensor
ZERO = 0  # the label of a constant zero
_SOURCE_SHIFT = 40

ACROSS_TIME = (
    "mixes values of different steps or streams; expected it to work within one step. A convolution, padding or "
    "pooling across time is not served: put the frames that it needs into each step, or use the LSTM's last step"
)
BRANCH = (
    "joins two branches of the graph, as a residual connection or a gate does; expected one chain of layers. "
    "Export the parts as models of their own, and join their outputs in the client"
)


class WrongAxes(InvalidModel):
    """Says that the input's time and batch axes are not the ones being tried."""


def check_size(count: int) -> None:
    if count > MAX_VALUES:
        raise InvalidModel(
            f"makes a tensor of {count} values; expected at most {MAX_VALUES}. "
            "Export with a smaller example batch and length, which do not bind the served model"
        )


@dataclass(frozen=True, eq=False)
class Traced:
    labels: Array


@dataclass(frozen=True)
class Call:
    """One node with its inputs' values: an array for a constant, None for one left out."""

    operator: str
    inputs: list[Any]
    attributes: dict[str, Any]
    opset: int

    def get(self, index: int) -> Any:
        return self.inputs[index] if index < len(self.inputs) else None

    def labels(self, index: int = 0) -> Array:
        value = self.get(index)
        if not isinstance(value, Traced):
            raise InvalidModel(f"input {index} is not the output of a supported layer; expected the stream there")
        return value.labels

    def constant(self, index: int, default: Any = None) -> Array:
        value = default if self.get(index) is None else self.get(index)
        if not isinstance(value, np.ndarray | list | int | float):
            raise InvalidModel(f"input {index} is missing or depends on the model's input; expected a constant")
        return np.asarray(value)

    def real(self, index: int, default: Any = None) -> Array:
        return self.constant(index, default).astype(np.float64)


@dataclass(frozen=True, eq=False)
class Steps:
    """A tensor of vectors, sorted into rows that all read the same elements of one chain."""

    chain: Chain
    shape: tuple[int, ...]  # without the vectors' own axis
    rows: Array  # [rows]
    places: Array  # [rows, positions]: which of the tensor's vectors
    elements: Array  # [positions, width]


@dataclass(eq=False)
class Trace:
    batch: int
    length: int
    open_length: bool  # the file leaves the length open
    has_state_inputs: bool
    # None stands for values that no layer may read: zeros, state inputs and cell states.
    sources: list[Chain | None] = field(default_factory=lambda: [None])
    # For each LSTM's output state and cell state, the labels before the first step and after the last.
    states: list[tuple[Array, Array]] = field(default_factory=list)
    half: bool = False
    takes_ids: bool = False  # a rule relied on the input being token ids

    @property
    def grid(self) -> Array:
        """The rows' numbers, [batch, length]."""
        return np.arange(self.batch * self.length).reshape(self.batch, self.length)

    def label(self, chain: Chain | None, rows: Array, elements: Array) -> Array:
        check_size(np.broadcast(rows, elements).size)
        self.sources.append(chain)
        size = chain.size if chain else elements.size
        labels: Array = ((len(self.sources) - 1) << _SOURCE_SHIFT) + rows.astype(np.int64) * size + elements
        return labels

    def is_integer(self, labels: Array) -> bool:
        chain = self.sources[int(labels.max()) >> _SOURCE_SHIFT]
        return chain is not None and chain.integer

    def read(self, labels: Array) -> tuple[Chain, Array, Array]:
        """The chain that the labels name, and each one's row and element."""
        first, last = int(labels.min()) >> _SOURCE_SHIFT, int(labels.max()) >> _SOURCE_SHIFT
        chain = self.sources[first]
        if chain is None:
            raise InvalidModel("reads a cell state, a state input or joined-on zeros; expected a layer's output")
        if first != last:
            raise InvalidModel(BRANCH)
        rows, elements = np.divmod(labels - (first << _SOURCE_SHIFT), chain.size)
        return chain, rows, elements

    def steps(self, vectors: Array) -> Steps:
        """Sort the vectors along the last axis, each of which must lie within one step."""
        chain, rows, elements = self.read(vectors.reshape(-1, vectors.shape[-1]))
        if (rows != rows[:, :1]).any():
            raise InvalidModel(ACROSS_TIME)
        present, counts = np.unique(rows[:, 0], return_counts=True)
        if not np.array_equal(present, self.grid.ravel()) and not np.array_equal(present, self.grid[:, -1]):
            raise InvalidModel("reads only some steps or streams; expected every step, or the last step of each stream")
        if (counts == counts[0]).all():
            places = np.argsort(rows[:, 0], kind="stable").reshape(len(present), -1)
            if (elements[places] == elements[places[0]]).all():
                return Steps(chain, vectors.shape[:-1], present, places, elements[places[0]])
        raise InvalidModel("reads different values at different steps; expected the same at each")

    def emit(self, chain: Chain, steps: Steps, elements: Array | None = None) -> Array:
        """Label a result's vectors, which lie where those of `steps` do, as the output of `chain`."""
        if elements is None:
            elements = np.arange(chain.size).reshape(len(steps.elements), -1)
        labels = self.label(chain, steps.rows[:, None, None], elements)
        result = np.empty((steps.places.size, elements.shape[1]), np.int64)
        result[steps.places] = labels
        return result.reshape(*steps.shape, -1)

    def each(self, labels: Array) -> Steps:
        """For an elementwise operator: steps that read each element of their chain once, in any order."""
        steps = self.steps(labels[..., None])
        order = np.argsort(steps.elements[:, 0], kind="stable")
        chain = steps.chain.select(steps.elements[order, 0])
        return Steps(chain, steps.shape, steps.rows, steps.places[:, order], np.arange(chain.size)[:, None])

    def whole(self, labels: Array, axes: list[int]) -> Steps:
        """For an operator that reduces over `axes`, which must be exactly one step's values."""
        moved = np.moveaxis(labels, axes, range(-len(axes), 0))
        if len(self.steps(moved.reshape(*moved.shape[: -len(axes)], -1)).elements) > 1:
            raise InvalidModel("works on parts of a step one by one; expected it to span the whole step")
        return self.each(labels)


def per_element(steps: Steps, constant: Array) -> Array:
    """A constant that is broadcast against the tensor of `Trace.each`, as one value for each element."""
    values: Array = np.broadcast_to(constant, steps.shape).ravel()[steps.places].astype(np.float64)
    if not np.array_equal(values, np.broadcast_to(values[0], values.shape), equal_nan=True):
        raise InvalidModel("its constant differs between steps or streams; expected one value for each feature")
    return np.asarray(values[0])
