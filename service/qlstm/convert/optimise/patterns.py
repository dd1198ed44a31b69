"""Follows labels back through a draft, to see what computed them."""

from typing import NamedTuple

import numpy as np

from qlstm.model import Array, Layer, Map
from qlstm.model.draft import Draft
from qlstm.model.wiring import CONSTANT, constant_of, element_of, source_of

_MAX_TERMS = 16  # of a sum; residual connections would double them at each layer
_ACTIVATIONS = {
    ("Sigmoid",): "sigmoid",
    ("Tanh",): "tanh",
    ("Relu",): "relu",
    ("Max", 0): "relu",
    ("Clip", 0, np.inf): "relu",
    ("Clip", 0, 6): "relu6",
}


class Sum(NamedTuple):
    """Values as `shift` plus each term's `factor * labels`."""

    terms: list[tuple[Array, Array]]
    shift: Array


def maker(draft: Draft, labels: Array) -> Layer | None:
    """The one layer that gives all these labels."""
    source = int(source_of(labels.min()))
    return draft.layers.get(source) if source == source_of(labels.max()) else None


def operands(draft: Draft, labels: Array, *functions: str) -> list[Array]:
    """Each operand's labels, if a Map with one of these functions gives `labels`."""
    layer = maker(draft, labels)
    if not isinstance(layer, Map) or layer.function not in functions:
        return []
    return list(draft.reads[int(source_of(labels[0]))].reshape(-1, layer.arity)[element_of(labels)].T)


def either_way(draft: Draft, labels: Array, function: str) -> list[list[Array]]:
    found = operands(draft, labels, function)
    return [found, found[::-1]] if found else []


def is_constant(labels: Array) -> bool:
    return bool(source_of(labels.max()) == CONSTANT)


def uniform(values: Array) -> float:
    """The one value that all have, or NaN."""
    return float(values[0]) if (values == values[0]).all() else np.nan


def number(labels: Array) -> float:
    """The one constant that all these labels are, or NaN."""
    return uniform(constant_of(labels)) if is_constant(labels) else np.nan


def activation(draft: Draft, labels: Array) -> tuple[str | None, Array]:
    """The activation that gives these labels, as layers name it, and what it is applied to."""
    if not isinstance(layer := maker(draft, labels), Map):
        return None, labels
    x, *rest = operands(draft, labels, layer.function)
    return _ACTIVATIONS.get((layer.function, *map(number, rest))), x


def scaling(draft: Draft, labels: Array) -> tuple[Array, Array, Array] | None:
    """`x`, `factor` and `shift`, if one Map gives these labels as `factor * x + shift`."""
    ones, layer = np.ones(len(labels)), maker(draft, labels)
    if not isinstance(layer, Map) or not (found := operands(draft, labels, "Add", "Sub", "Mul", "Div", "Neg")):
        return None
    if layer.function == "Neg":
        return found[0], -ones, 0 * ones
    first = is_constant(found[0])
    fixed, x = found if first else found[::-1]
    value = constant_of(fixed).astype(np.float64)
    if not is_constant(fixed) or not np.isfinite(value).all():
        return None
    if layer.function == "Div":
        return None if first or not value.all() else (x, 1 / value, 0 * ones)
    if layer.function == "Sub":
        return (x, -ones, value) if first else (x, ones, -value)
    return (x, ones, value) if layer.function == "Add" else (x, value, 0 * ones)


def unscaled(draft: Draft, labels: Array) -> tuple[Array, Array, Array]:
    """As `scaling`, through any number of Maps."""
    factor, shift = np.ones(len(labels)), np.zeros(len(labels))
    while found := scaling(draft, labels):
        labels, factor, shift = found[0], factor * found[1], shift + factor * found[2]
    return labels, factor, shift


def expand(draft: Draft, labels: Array, whole: Array | None = None) -> Sum:
    """Undoes sums, differences and scaling by constants, but not the sum that gives `whole`."""
    terms: list[tuple[Array, Array]] = []
    waiting, total = [(labels, np.ones(len(labels)))], np.zeros(len(labels))
    while waiting:
        labels, outer = waiting.pop()
        labels, factor, shift = unscaled(draft, labels)
        factor, total = outer * factor, total + outer * shift
        opens = len(terms) + len(waiting) < _MAX_TERMS and (whole is None or labels[0] not in whole)
        if opens and (found := operands(draft, labels, "Add", "Sub")):
            waiting += [(found[1], factor if operands(draft, labels, "Add") else -factor), (found[0], factor)]
        else:
            terms.append((labels, factor))
    return Sum(terms, total)
