"""The two kinds of value in a model: signals flow between layers, tensors are constants inside them."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qlstm.errors import InvalidModel

Array = NDArray[Any]

CODE_TYPES = ("int8", "uint8")
SIGNAL_TYPES = (*CODE_TYPES, "float32", "int32")  # int32 is token ids
MAX_SIGNAL_SIZE = 1 << 20
_LARGEST = float(np.finfo(np.float32).max)


def checked_scale(name: str, scale: object) -> float:
    """Return `scale` rounded to float32, as all the arithmetic expects it."""
    rounded = as_float32(scale)
    if not 0 < rounded < math.inf:
        raise InvalidModel(f"{name} is {scale!r}; expected a finite number above 0")
    return rounded


def as_float32(value: object) -> float:
    """Round a number to float32. Anything else becomes NaN, which fails every range check."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        return math.nan
    try:
        with np.errstate(over="ignore"):
            return float(np.float32(value))
    except OverflowError:
        return math.inf


def checked_integer(name: str, value: object, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or not low <= int(value) <= high:
        raise InvalidModel(f"{name} is {value!r}; expected an integer from {low} to {high}")
    return int(value)


def checked_choice(name: str, value: object, choices: tuple[str, ...]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InvalidModel(f"{name} is {value!r}; expected one of {', '.join(choices)}")
    return value


def checked_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InvalidModel(f"{name} is {value!r}; expected true or false")
    return value


def round_half_away(values: Array) -> Array:
    # In float64, so that adding a half to a float32 cannot itself round up.
    wide = np.asarray(values, np.float64)
    rounded: Array = np.trunc(wide + np.copysign(0.5, wide))
    return rounded


@dataclass(frozen=True)
class Signal:
    """One step's vector. Where it has a scale, a code q means `scale * (q - zero_point)`."""

    size: int
    dtype: str = "float32"
    scale: float | None = None
    zero_point: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "size", checked_integer("a signal's size", self.size, 1, MAX_SIGNAL_SIZE))
        checked_choice("a signal's dtype", self.dtype, SIGNAL_TYPES)
        if self.quantized:
            low, high = self.code_range
            zero_point = checked_integer(f"the zero point of an {self.dtype} signal", self.zero_point, low, high)
            object.__setattr__(self, "zero_point", zero_point)
            object.__setattr__(self, "scale", checked_scale(f"the scale of an {self.dtype} signal", self.scale))
        elif self.scale is not None or self.zero_point != 0:
            raise InvalidModel(f"a {self.dtype} signal has a scale or zero point; expected neither")

    @property
    def quantized(self) -> bool:
        return self.dtype in CODE_TYPES

    @property
    def code_range(self) -> tuple[int, int]:
        limits = np.iinfo(self.dtype)
        return limits.min, limits.max

    @property
    def step(self) -> np.float32:
        """The scale of a quantized signal, typed for float32 arithmetic."""
        assert self.scale is not None
        return np.float32(self.scale)

    @property
    def real_range(self) -> Array:
        """The lowest and highest real value that its codes hold. Up to half a code past an end, a value only rounds."""
        held: Array = (np.add(self.code_range, (-0.5, 0.5)) - self.zero_point) * self.step
        return np.clip(held, -_LARGEST, _LARGEST).astype(np.float32)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize

    def quantize(self, real: Array) -> Array:
        with np.errstate(over="ignore"):
            steps = np.asarray(real, np.float32) / self.step
        codes: Array = np.clip(round_half_away(steps) + self.zero_point, *self.code_range).astype(self.dtype)
        return codes

    def dequantize(self, codes: Array) -> Array:
        real: Array = (np.asarray(codes, np.float32) - np.float32(self.zero_point)) * self.step
        return real

    def __str__(self) -> str:
        plain = f"{self.dtype}[{self.size}]"
        return f"{plain} (scale {self.scale:.9g}, zero point {self.zero_point})" if self.quantized else plain


@dataclass(frozen=True, eq=False)
class Tensor:
    """A layer's constant. Quantized ones have zero point 0 and one scale, or one scale for each row."""

    values: Array
    scale: float | Array | None = None

    def __post_init__(self) -> None:
        # A private, frozen copy: layers cache what they derive from their tensors.
        values = np.array(self.values, order="C")
        values.flags.writeable = False
        object.__setattr__(self, "values", values)

    @property
    def scales(self) -> Array:
        """The scale or scales as float32, in an array of one dimension."""
        return np.atleast_1d(np.asarray(self.scale, np.float32))

    def real(self) -> Array:
        """The values as float32, with the scale applied. The array may be read-only."""
        values = self.values.astype(np.float32, copy=False)
        return values if self.scale is None else values * self.scales.reshape(-1, *[1] * (values.ndim - 1))
