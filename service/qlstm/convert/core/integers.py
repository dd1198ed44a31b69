"""A file's integers are served as float32. This adds the checks that fail a step before one of them is rounded."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from qlstm.convert.core.operators.base import Operators
from qlstm.convert.core.tape import Tape, Traced
from qlstm.errors import InvalidModel
from qlstm.model import Array, Map, Model

LIMIT_NOTE = (
    "This model computes with integers, which are exact below 2^24 (16,777,216). A step in which one reaches that "
    "fails with not_finite. If one is a counter, reset its session before then, or let it wrap around in the model."
)
_CHECK = "ExactInteger"
_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Mod", "Sum", "MatMul", "Einsum", "CumSum", "PRelu")
_REDUCTIONS = ("ReduceSum", "ReduceProd", "ReduceL1", "ReduceSumSquare")
_COMPARISONS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")


def computes_integers(operator: str, dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "iu" and operator in (*_ARITHMETIC, *_REDUCTIONS)


def checked(tape: Tape, labels: Array) -> Array:
    return Operators(tape).map(_CHECK, labels)


def checked_operands(tape: Tape, operator: str, values: Sequence[Any], inputs: Iterable[Any]) -> list[Any]:
    """An operand that was rounded on its way in could give a result that is small, and wrong."""
    if values[0].dtype.kind not in "iu":
        return list(values)
    compares_two = operator in _COMPARISONS and all(isinstance(value, Traced) for value in values)
    if not (compares_two or computes_integers(operator, values[0].dtype)):
        return list(values)
    given = np.concatenate([each.labels.ravel() for each in inputs if isinstance(each, Traced)])
    operands = []
    for value in values:
        if isinstance(value, Traced):
            # What starts a recurrence is left alone, because the first step must look like the others.
            sent = np.isin(value.labels, given) & ((tape.times(value.labels) >= 0) | (tape.length == 1))
            if sent.any():
                value = Traced(value.labels.copy(), value.dtype)
                value.labels[sent] = checked(tape, value.labels[sent])
        elif value is not None and (rounded := value.astype(np.float32).astype(value.dtype) != value).any():
            raise InvalidModel(
                f"computes with the integer {value[rounded].flat[0]}; expected one that a float32 holds, "
                "such as any up to 2^24"
            )
        operands.append(value)
    return operands


def checks_integers(model: Model) -> bool:
    return any(isinstance(layer, Map) and layer.function == _CHECK for layer in model.layers)
