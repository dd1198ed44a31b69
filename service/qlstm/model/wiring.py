"""How a model's layers are joined. A label names one value of a step, and a wire lists the labels that a layer reads.

A label's upper 32 bits are its source, and the lower ones its element there, or the float32 bits of a constant. So
slicing, padding, transposing, broadcasting and joining are no layers: they are NumPy operations on labels.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qlstm.errors import InvalidModel
from qlstm.model.signal import MAX_SIGNAL_SIZE, Array, Signal, checked_integer

# The sources. Layer k's output is FIRST_LAYER + k.
CONSTANT, INPUT, FIRST_LAYER = 0, 1, 2
ZERO = 0  # the label of the constant 0
MAX_PORT_AXES = 8
_PORT_NAME = re.compile(r"[^\x00-\x1f\x7f]{1,256}")


def labels_of(source: int, size: int) -> Array:
    return np.arange(size, dtype=np.int64) + (source << 32)


def constant_labels(values: ArrayLike) -> Array:
    with np.errstate(over="ignore"):
        return np.array(values, np.float32).view(np.uint32).astype(np.int64)


def source_of(labels: Array) -> Array:
    return labels >> 32


def element_of(labels: Array) -> Array:
    return labels & 0xFFFFFFFF


def constant_of(labels: Array) -> Array:
    """The values of labels whose source is CONSTANT."""
    return np.asarray(labels).astype(np.uint32).view(np.float32)


class Part(NamedTuple):
    """What a wire takes from one source."""

    source: int
    places: Array  # in the wire
    elements: Array  # of the source


class Wire:
    """A vector of labels. `run` is their source if they are just its first `size` elements in order, else None."""

    def __init__(self, labels: Array) -> None:
        self.labels = labels = np.array(labels, np.int64).ravel()
        labels.flags.writeable = False
        self.size = len(labels)
        first = int(source_of(labels[0])) if self.size else CONSTANT
        self.run = first if first > CONSTANT and np.array_equal(labels, labels_of(first, self.size)) else None

    @classmethod
    def of(cls, source: int, size: int) -> "Wire":
        """A run. Its labels are made only if they are asked for, since a long chain of them would be large."""
        wire = cls.__new__(cls)
        wire.run, wire.size = source, size
        return wire

    @cached_property
    def labels(self) -> Array:
        assert self.run is not None
        return labels_of(self.run, self.size)

    @cached_property
    def sources(self) -> tuple[int, ...]:
        """In rising order, with CONSTANT if there are constants."""
        return tuple(np.unique(source_of(self.labels)).tolist()) if self.run is None else (self.run,)

    @cached_property
    def parts(self) -> list[Part]:
        sources, elements = source_of(self.labels), element_of(self.labels)
        return [Part(source, places := np.flatnonzero(sources == source), elements[places]) for source in self.sources]

    def read(self, values: Sequence[Array] | Mapping[int, Array], dtype: str) -> Array:
        """The wire's values [..., size], from `values[source]` of shape [..., that source's size]."""
        if self.run is not None:
            return values[self.run][..., : self.size].astype(dtype, copy=False)
        result = np.empty((*values[INPUT].shape[:-1], self.size), dtype)
        for source, places, elements in self.parts:
            result[..., places] = constant_of(elements) if source == CONSTANT else values[source][..., elements]
        return result


@dataclass(frozen=True)
class Port:
    """A named part of a model's input or output vector. With a `vocabulary`, it holds token ids below that."""

    name: str
    shape: tuple[int, ...]
    vocabulary: int | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not _PORT_NAME.fullmatch(self.name):
            raise InvalidModel(f"a port is named {self.name!r:.100}; expected 1 to 256 printable characters")
        if not 1 <= len(self.shape) <= MAX_PORT_AXES:
            raise InvalidModel(f"port {self.name!r} has {len(self.shape)} axes; expected 1 to {MAX_PORT_AXES}")
        shape = tuple(checked_integer(f"a size of port {self.name!r}", n, 1, MAX_SIGNAL_SIZE) for n in self.shape)
        object.__setattr__(self, "shape", shape)
        if self.vocabulary is not None:
            object.__setattr__(self, "vocabulary", checked_integer("a vocabulary", self.vocabulary, 1, 2**31 - 1))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def describe(self) -> dict[str, object]:
        return {"name": self.name, "shape": list(self.shape), "vocabulary": self.vocabulary}


def port_slices(ports: Sequence[Port]) -> dict[str, slice]:
    """Where each port lies in the vector that holds them all."""
    ends = np.cumsum([port.size for port in ports]).tolist()
    return {port.name: slice(end - port.size, end) for port, end in zip(ports, ends, strict=True)}


@dataclass(frozen=True, eq=False, kw_only=True)
class Wiring:
    input: Signal
    inputs: tuple[Port, ...]
    reads: tuple[Wire, ...]  # one for each layer
    result: Wire
    outputs: tuple[Port, ...]
