"""The elementwise operators. One row serves the reference, the kernels and the importer.

A row has ONNX's name for the operator, if there is one. Its function's parameters are the variables of its OpenCL C
expression, and those with defaults are the ONNX attributes of that name. Truth values are 1 and 0. NaN must pass
through, or a step that went wrong would be answered, so nothing here uses fmin or fmax. An operand is a load
from memory, so a choice between two that the condition does not read needs `choose` (kernels/float_math.cl).
"""

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from qlstm.model.signal import Array

_erf = np.vectorize(math.erf, otypes=[np.float32])


def _sigmoid(x: Array) -> Any:
    return np.exp(-np.logaddexp(0, -x))


@dataclass(frozen=True)
class Operator:
    function: Callable[..., Any]
    expression: str

    @cached_property
    def operands(self) -> dict[str, float | None]:
        """Each operand's name, and its default if it has one."""
        parameters = inspect.signature(self.function).parameters.values()
        return {each.name: None if each.default is each.empty else each.default for each in parameters}


_ROWS: dict[str, tuple[Callable[..., Any], str]] = {
    "Add": (lambda x, y: x + y, "x + y"),
    "Sub": (lambda x, y: x - y, "x - y"),
    "Mul": (lambda x, y: x * y, "x * y"),
    "Div": (lambda x, y: x / y, "x / y"),
    "Pow": (lambda x, y: x**y, "pow(x, y)"),
    "Fmod": (lambda x, y: np.fmod(x, y), "fmod(x, y)"),
    "Max": (lambda x, y: np.maximum(x, y), "x < y || y != y ? y : x"),
    "Min": (lambda x, y: np.minimum(x, y), "x > y || y != y ? y : x"),
    "Hypot": (lambda x, y: np.sqrt(x * x + y * y), "sqrt(x * x + y * y)"),
    "Neg": (lambda x: -x, "-x"),
    "Abs": (lambda x: np.abs(x), "fabs(x)"),
    "Sign": (lambda x: np.sign(x), "x != x ? x : sign(x)"),
    "Reciprocal": (lambda x: 1 / x, "1.0f / x"),
    "Sqrt": (lambda x: np.sqrt(x), "sqrt(x)"),
    "Exp": (lambda x: np.exp(x), "exp(x)"),
    "Log": (lambda x: np.log(x), "log(x)"),
    "Expm1": (lambda x: np.expm1(x), "expm1(x)"),
    "Log1p": (lambda x: np.log1p(x), "log1p(x)"),
    "Erf": (lambda x: _erf(x), "erf(x)"),
    "Sin": (lambda x: np.sin(x), "sin(x)"),
    "Cos": (lambda x: np.cos(x), "cos(x)"),
    "Tan": (lambda x: np.tan(x), "tan(x)"),
    "Asin": (lambda x: np.arcsin(x), "asin(x)"),
    "Acos": (lambda x: np.arccos(x), "acos(x)"),
    "Atan": (lambda x: np.arctan(x), "atan(x)"),
    "Sinh": (lambda x: np.sinh(x), "sinh(x)"),
    "Cosh": (lambda x: np.cosh(x), "cosh(x)"),
    "Asinh": (lambda x: np.arcsinh(x), "asinh(x)"),
    "Acosh": (lambda x: np.arccosh(x), "acosh(x)"),
    "Atanh": (lambda x: np.arctanh(x), "atanh(x)"),
    "Floor": (lambda x: np.floor(x), "floor(x)"),
    "Ceil": (lambda x: np.ceil(x), "ceil(x)"),
    "Round": (lambda x: np.rint(x), "rint(x)"),
    "Trunc": (lambda x: np.trunc(x), "trunc(x)"),
    # It fails the step by itself, since a comparison would turn its NaN into an answer.
    "ExactInteger": (lambda x: np.where(np.abs(x) < 2**24, x, np.nan), "CHECKED(fabs(x) < 0x1p24f ? x : NAN)"),
    "RoundToHalf": (lambda x: x.astype(np.float16), "round_to_half(x)"),
    "Relu": (lambda x: np.maximum(x, 0), "x < 0.0f ? 0.0f : x"),
    "Clip": (
        lambda x, min=-math.inf, max=math.inf: np.minimum(np.maximum(x, min), max),
        "(x < min ? min : x) > max ? max : x < min ? min : x",
    ),
    "Sigmoid": (_sigmoid, "1.0f / (1.0f + exp(-x))"),
    "Tanh": (lambda x: np.tanh(x), "tanh(x)"),
    "LeakyRelu": (lambda x, alpha=0.01: np.where(x < 0, alpha * x, x), "x < 0.0f ? alpha * x : x"),
    "PRelu": (lambda x, slope: np.where(x < 0, slope * x, x), "x < 0.0f ? slope * x : x"),
    "ThresholdedRelu": (lambda x, alpha=1.0: np.where(x <= alpha, 0, x), "x <= alpha ? 0.0f : x"),
    "Elu": (lambda x, alpha=1.0: np.where(x < 0, alpha * np.expm1(x), x), "x < 0.0f ? alpha * expm1(x) : x"),
    "Celu": (
        lambda x, alpha=1.0: np.where(x < 0, alpha * np.expm1(x / alpha), x),
        "x < 0.0f ? alpha * expm1(x / alpha) : x",
    ),
    "Selu": (
        lambda x, alpha=1.6732632, gamma=1.050701: gamma * np.where(x < 0, alpha * np.expm1(x), x),
        "gamma * (x < 0.0f ? alpha * expm1(x) : x)",
    ),
    "Gelu": (lambda x: 0.5 * x * (1 + _erf(x * 0.70710678)), "0.5f * x * (1.0f + erf(x * 0.70710678f))"),
    "TanhGelu": (
        lambda x: 0.5 * x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x * x * x))),
        "x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x)))",
    ),
    "Swish": (lambda x, alpha=1.0: x * _sigmoid(alpha * x), "x / (1.0f + exp(-alpha * x))"),
    "HardSigmoid": (
        lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
        "alpha * x + beta < 0.0f ? 0.0f : alpha * x + beta > 1.0f ? 1.0f : alpha * x + beta",
    ),
    "HardSwish": (
        lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
        "x * (x < -3.0f ? 0.0f : x > 3.0f ? 1.0f : x / 6.0f + 0.5f)",
    ),
    "Softplus": (lambda x: np.logaddexp(0, x), "(x < 0.0f ? 0.0f : x) + log1p(exp(-fabs(x)))"),
    "Softsign": (lambda x: x / (1 + np.abs(x)), "x / (1.0f + fabs(x))"),
    "Mish": (lambda x: x * np.tanh(np.logaddexp(0, x)), "x * tanh((x < 0.0f ? 0.0f : x) + log1p(exp(-fabs(x))))"),
    "Equal": (lambda x, y: x == y, "x == y ? 1.0f : 0.0f"),
    "Less": (lambda x, y: x < y, "x < y ? 1.0f : 0.0f"),
    "LessOrEqual": (lambda x, y: x <= y, "x <= y ? 1.0f : 0.0f"),
    "Greater": (lambda x, y: x > y, "x > y ? 1.0f : 0.0f"),
    "GreaterOrEqual": (lambda x, y: x >= y, "x >= y ? 1.0f : 0.0f"),
    "IsNaN": (lambda x: np.isnan(x), "x != x ? 1.0f : 0.0f"),
    "Not": (lambda x: x == 0, "x == 0.0f ? 1.0f : 0.0f"),
    "And": (lambda x, y: (x != 0) & (y != 0), "x != 0.0f && y != 0.0f ? 1.0f : 0.0f"),
    "Or": (lambda x, y: (x != 0) | (y != 0), "x != 0.0f || y != 0.0f ? 1.0f : 0.0f"),
    "Xor": (lambda x, y: (x != 0) != (y != 0), "(x != 0.0f) != (y != 0.0f) ? 1.0f : 0.0f"),
    "Where": (lambda chosen, x, y: np.where(chosen != 0, x, y), "choose(chosen != 0.0f, x, y)"),
}

OPERATORS = {name: Operator(*row) for name, row in _ROWS.items()}

# Each reduction is an operator, applied from the first value to the last.
REDUCTIONS = {"Add": np.add, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
