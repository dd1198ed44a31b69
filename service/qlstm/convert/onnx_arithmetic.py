"""ONNX's elementwise arithmetic: scaling by constants, and layer norms and magnitudes that are spelled out."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from qlstm.convert.onnx_chain import tensors
from qlstm.convert.onnx_trace import BRANCH, Call, Trace, Traced, per_element
from qlstm.errors import InvalidModel
from qlstm.model import Array, LayerNorm, Magnitude

UNFINISHED = "is arithmetic that no layer computes; expected a scaling by constants, a layer norm or a magnitude"
TRAINING = "training_mode is set; expected a model exported for inference, after model.eval()"


class Term(NamedTuple):
    """Powers of a tensor, and of its step's mean, variance and `sqrt(variance + epsilon)`."""

    x: int = 0
    mean: int = 0
    variance: int = 0
    deviation: int = 0


_ONE, _X, _SQUARE, _MEAN, _VARIANCE = Term(), Term(x=1), Term(x=2), Term(mean=1), Term(variance=1)


@dataclass(frozen=True, eq=False)
class Polynomial:
    """A layer norm in the making. Exporters order its operators in many ways, which all multiply out the same."""

    labels: Array
    terms: dict[Term, Array]
    epsilon: float | None = None
    squeezed: bool = False  # a statistic that has lost the reduced axes, so it no longer lines up with the tensor


@dataclass(frozen=True, eq=False)
class Power:
    """`re^2 + im^2 + epsilon`: a magnitude but for its root."""

    pairs: Array
    epsilon: float = 0.0


def scale_and_shift(trace: Trace, labels: Array, scale: Array, shift: Array) -> Traced:
    steps = trace.each(np.broadcast_to(labels, np.broadcast_shapes(labels.shape, scale.shape, shift.shape)))
    chain = steps.chain.scaled(per_element(steps, scale), per_element(steps, shift))
    return Traced(trace.emit(chain, steps)[..., 0])


def layer_norm(trace: Trace, labels: Array, weights: Array, bias: Array, epsilon: float) -> Traced:
    steps = trace.each(labels)
    values = tensors(weights=per_element(steps, weights), bias=per_element(steps, bias))
    chain = steps.chain.then(LayerNorm, steps.chain.size, tensors=values, epsilon=epsilon)
    return Traced(trace.emit(chain, steps)[..., 0])


def _magnitude(trace: Trace, power: Power) -> Traced:
    steps = trace.steps(power.pairs)
    pairs = np.sort(steps.elements, axis=1)
    order = np.argsort(pairs[:, 0], kind="stable")
    real, imaginary = pairs[order].T
    gap = int(imaginary[0] - real[0])
    channels = gap if gap and len(real) % gap == 0 else len(real)
    chain = steps.chain.select(np.hstack([real.reshape(-1, channels), imaginary.reshape(-1, channels)]).ravel())
    chain = chain.then(Magnitude, len(real), channels=channels, epsilon=power.epsilon)
    return Traced(trace.emit(chain, steps, np.argsort(order)[:, None])[..., 0])


def _number(constant: Array) -> float:
    if (constant != constant.flat[0]).any():
        raise InvalidModel(UNFINISHED)
    return float(constant.flat[0])


def _is(value: Any, term: Term) -> bool:
    return (
        isinstance(value, Polynomial) and value.terms.keys() == {term} and np.allclose(value.terms[term], 1, 1e-12, 0)
    )


def _polynomials(*values: Any) -> list[Polynomial]:
    """Constants and tensors as polynomials in one and the same tensor."""
    if any(isinstance(value, Power) for value in values):
        raise InvalidModel(UNFINISHED)
    labels, *others = (value.labels for value in values if isinstance(value, Traced | Polynomial))
    epsilons = {value.epsilon for value in values if isinstance(value, Polynomial)} - {None}
    if len(epsilons) > 1 or not all(np.array_equal(labels, other) for other in others):
        raise InvalidModel(BRANCH)
    epsilon = next(iter(epsilons), None)
    squeezed = any(isinstance(value, Polynomial) and value.squeezed for value in values)
    if squeezed and sum(not isinstance(value, np.ndarray) for value in values) > 1:
        raise InvalidModel(UNFINISHED)

    def terms(value: Any) -> dict[Term, Array]:
        if isinstance(value, Polynomial):
            return value.terms
        return {_X: np.ones(())} if isinstance(value, Traced) else {_ONE: value.astype(np.float64)}

    return [Polynomial(labels, terms(value), epsilon, squeezed) for value in values]


def _collect(trace: Trace, like: Polynomial, parts: list[tuple[Term, Array]]) -> Any:
    """Sum the parts, and turn the sum into layers if it has become something that they compute."""
    terms: dict[Term, Array] = {}
    for term, factor in parts:
        terms[term] = np.asarray(terms.get(term, 0) + factor)
    terms = {term: factor for term, factor in terms.items() if factor.any()}
    if any(abs(power) > 2 for term in terms for power in term):
        raise InvalidModel(UNFINISHED)
    varying, shift = terms.keys() - {_ONE}, terms.get(_ONE, np.zeros(()))
    if not varying:
        return shift + np.zeros(like.labels.shape)
    if varying == {_X}:
        return scale_and_shift(trace, like.labels, terms[_X], shift)
    scaled, centre = Term(x=1, deviation=-1), Term(mean=1, deviation=-1)
    if varying == {scaled, centre} and like.epsilon is not None and (terms[scaled] == -terms[centre]).all():
        return layer_norm(trace, like.labels, terms[scaled], shift, like.epsilon)
    return replace(like, terms=terms)


def _multiply(trace: Trace, first: Any, second: Any) -> Any:
    left, right = _polynomials(first, second)
    parts = [(Term(*np.add(a, b).tolist()), p * q) for a, p in left.terms.items() for b, q in right.terms.items()]
    return _collect(trace, left, parts)


def _inverse(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return np.asarray(1 / value.astype(np.float64))
    if not isinstance(value, Polynomial) or value.terms.keys() != {Term(deviation=1)}:
        raise InvalidModel(UNFINISHED)
    return replace(value, terms={Term(deviation=-1): 1 / value.terms[Term(deviation=1)]})


def _root(trace: Trace, value: Any) -> Any:
    if isinstance(value, Power):
        return _magnitude(trace, value)
    if not isinstance(value, Polynomial) or value.epsilon is not None:
        raise InvalidModel(UNFINISHED)
    terms = dict(value.terms)
    epsilon = _number(terms.pop(_ONE, np.zeros(())))
    if not _is(replace(value, terms=terms), _VARIANCE):
        raise InvalidModel(UNFINISHED)
    return replace(value, terms={Term(deviation=1): np.ones(())}, epsilon=epsilon)


def add(trace: Trace, call: Call) -> Any:
    first, second = sorted(call.inputs, key=lambda value: isinstance(value, np.ndarray))
    if isinstance(first, Power) and isinstance(second, np.ndarray):
        return replace(first, epsilon=first.epsilon + _number(second))
    if _is(first, _SQUARE) and _is(second, _SQUARE):
        return Power(np.stack([first.labels, second.labels], axis=-1))
    left, right = _polynomials(first, second)
    return _collect(trace, left, [*left.terms.items(), *right.terms.items()])


def subtract(trace: Trace, call: Call) -> Any:
    left, right = _polynomials(*call.inputs)
    return _collect(trace, left, [*left.terms.items(), *((term, -factor) for term, factor in right.terms.items())])


def multiply(trace: Trace, call: Call) -> Any:
    return _multiply(trace, *call.inputs)


def divide(trace: Trace, call: Call) -> Any:
    return _multiply(trace, call.inputs[0], _inverse(call.inputs[1]))


def negate(trace: Trace, call: Call) -> Any:
    return _multiply(trace, call.inputs[0], np.array(-1.0))


def reciprocal(trace: Trace, call: Call) -> Any:
    return _inverse(call.inputs[0])


def root(trace: Trace, call: Call) -> Any:
    return _root(trace, call.inputs[0])


def power(trace: Trace, call: Call) -> Any:
    value, exponent = call.inputs[0], _number(call.real(1))
    if exponent == 2:
        return _multiply(trace, value, value)
    if abs(exponent) != 0.5:
        raise InvalidModel(f"the exponent is {exponent:g}; expected 2, 0.5 or -0.5, in a layer norm or a magnitude")
    return _root(trace, value) if exponent > 0 else _inverse(_root(trace, value))


def _reduced_axes(call: Call, rank: int) -> list[int]:
    if call.attributes.get("noop_with_empty_axes") and not call.constant(1, []).size:
        raise InvalidModel("noop_with_empty_axes is set and there are no axes; expected some")
    if call.operator == "GlobalAveragePool":
        return list(range(2, rank))
    return [axis % rank for axis in call.constant(1, call.attributes.get("axes", [])).tolist() or range(rank)]


def mean(trace: Trace, call: Call) -> Any:
    """ReduceMean, GlobalAveragePool or ReduceSumSquare, over one step."""
    summed = call.operator == "ReduceSumSquare"
    (value,) = _polynomials(_multiply(trace, call.inputs[0], call.inputs[0]) if summed else call.inputs[0])
    count = trace.whole(value.labels, _reduced_axes(call, value.labels.ndim)).chain.size
    parts = []
    for term, factor in value.terms.items():
        factor = np.array(_number(factor) * (count if summed else 1))
        parts.append((term._replace(x=0, mean=term.mean + term.x), factor))
        if term.x == 2:  # the mean of x^2 is mean^2 + variance
            parts.append((term._replace(x=0, variance=term.variance + 1), factor))
    return _collect(trace, replace(value, squeezed=value.squeezed or not call.attributes.get("keepdims", 1)), parts)


def squeeze(trace: Trace, call: Call) -> Any:
    if not _is(call.inputs[0], _MEAN):
        raise InvalidModel(f"its input {UNFINISHED}")
    return replace(call.inputs[0], squeezed=True)


def maximum(trace: Trace, call: Call) -> Any:
    """Keras keeps a variance from being rounded below zero. The layer's own never is."""
    if len(call.inputs) != 2 or not _is(call.inputs[0], _VARIANCE) or call.constant(1).any():
        raise InvalidModel(UNFINISHED)
    return call.inputs[0]


def batch_norm(trace: Trace, call: Call) -> Traced:
    if call.attributes.get("training_mode"):
        raise InvalidModel(TRAINING)
    labels, epsilon = call.labels(), call.attributes.get("epsilon", 1e-5)

    def per_channel(index: int) -> Array:
        return call.real(index).reshape(-1, *[1] * (labels.ndim - 2))

    # TensorFlow computes a layer norm as a batch norm that has one channel for each step.
    statistics = zip(call.inputs[3:], (_MEAN, _VARIANCE), strict=True)
    if all(_is(value, term) and np.array_equal(value.labels, labels) for value, term in statistics):
        trace.whole(labels, [0, *range(2, labels.ndim)])
        return layer_norm(trace, labels, per_channel(1), per_channel(2), epsilon)
    scale = per_channel(1) / np.sqrt(per_channel(4) + epsilon)
    return scale_and_shift(trace, labels, scale, per_channel(2) - per_channel(3) * scale)


def sum_of_squares(trace: Trace, call: Call) -> Any:
    """ReduceL2, or ReduceSum of squares, over an axis that holds a real and an imaginary part."""
    value = call.inputs[0]
    if isinstance(value, Traced) if call.operator == "ReduceL2" else _is(value, _SQUARE):
        axis, *others = _reduced_axes(call, value.labels.ndim)
        if not others and value.labels.shape[axis] == 2:
            pairs = np.moveaxis(value.labels, axis, -1)
            total = Power(np.expand_dims(pairs, axis) if call.attributes.get("keepdims", 1) else pairs)
            return _magnitude(trace, total) if call.operator == "ReduceL2" else total
    raise InvalidModel("sums over time or features; expected a sum only of two squares, in a magnitude")
