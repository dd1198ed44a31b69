"""What the operators share.

An operator's method takes its node's inputs in order and its attributes by name, with the specification's defaults. A
parameter marked `Labels` takes any tensor, as labels. Every other input must be a constant.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np

from qlstm.convert.core.tape import Tape, check_size
from qlstm.errors import InvalidModel
from qlstm.model import Array, Layer, Map, Reduce, Tensor
from qlstm.model.wiring import CONSTANT, constant_labels, source_of

Labels = Annotated[Array, "labels"]
Ints = Sequence[int] | Array  # an attribute in early opsets, and an input in later ones
LOWEST = float(np.finfo(np.float32).min)  # in place of minus infinity, which no state may start from
_FLOAT = np.dtype(np.float32)
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def is_constant(labels: Array) -> bool:
    return bool((source_of(labels) == CONSTANT).all())


def tensors(**values: Array | None) -> dict[str, Tensor]:
    return {name: Tensor(each.astype(np.float32)) for name, each in values.items() if each is not None}


def expect(name: str, value: object, *allowed: object) -> None:
    if value not in allowed:
        raise InvalidModel(f"has {name} = {value}; expected {' or '.join(map(str, allowed))}")


def padded(x: Array, widths: Sequence[Sequence[int]], value: Any = 0, mode: Any = "constant") -> Array:
    """As `np.pad` for the last axes. A negative width cuts."""
    pairs = np.reshape([(0, 0)] * (x.ndim - len(widths)) + list(widths), (-1, 2))
    check_size(math.prod((x.shape + np.maximum(pairs, 0).sum(axis=1)).tolist()))
    grown, kept = np.maximum(pairs, 0), tuple(slice(-a if a < 0 else None, b if b < 0 else None) for a, b in pairs)
    return np.pad(x, grown, constant_values=value)[kept] if mode == "constant" else np.pad(x[kept], grown, mode)


@dataclass(frozen=True)
class Operators:
    tape: Tape
    opset: int = 0
    outputs: int = 1  # how many the node has
    given: np.dtype[Any] = _FLOAT  # the type of its first input
    gives: np.dtype[Any] = _FLOAT  # and of its first output
    folding: bool = False  # Data movers then get constants themselves in place of labels.

    def spans(self, x: Array, axis: int, steps: int) -> None:
        if not self.folding:
            self.tape.spans(x, axis, int(steps))

    def map(self, function: str, *operands: Array | float) -> Array:
        """Operands of the type int64 are labels, and others are numbers."""
        labels = [each if getattr(each, "dtype", None) == np.int64 else constant_labels(each) for each in operands]
        check_size(np.broadcast(*labels).size)
        return self.tape.add(Map, np.stack(np.broadcast_arrays(*labels), -1), 1, function=function)[..., 0]

    def adjust(self, function: str, x: Array, *others: Array) -> Array:
        """As `map` on labels, but adding 0 or multiplying by 1 gives the labels that it got."""
        if function in _NEUTRAL:
            for kept, other in [(x, *others), (*others, x)][: 2 if function in ("Add", "Mul") else 1]:
                if (other == constant_labels(_NEUTRAL[function])).all():
                    return np.broadcast_arrays(kept, other)[0]
        return self.map(function, x, *others)

    def reduce(self, function: str, x: Array, axes: Sequence[int] = (-1,)) -> Array:
        """Keeps the axes, with the size 1."""
        moved = np.moveaxis(x, axes, range(-len(axes), 0))
        rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], -1)
        result = self.tape.add(Reduce, rows, 1, function=function) if rows.shape[-1] != 1 else rows
        return np.expand_dims(result[..., 0], tuple(axes))

    def mean(self, x: Array, axes: Sequence[int]) -> Array:
        return self.map("Div", self.reduce("Add", x, axes), math.prod(x.shape[axis] for axis in axes))

    def add_apart(self, kind: type[Layer], reads: Array, outputs: int, late: Array, **fields: Any) -> Array:
        """As `Tape.add`. The `late` rows reach past the end of the stream, and would pass for a part of a step."""
        result, late = np.empty((*reads.shape[:-1], outputs), np.int64), np.broadcast_to(late, reads.shape[:-1])
        for chosen in filter(np.any, (~late, late)):
            result[chosen] = self.tape.add(kind, reads[chosen], outputs, **fields)
        return result
