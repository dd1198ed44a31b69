"""Low-precision GEMM: a constant matrix B, the zero points, a bias and an output stage."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from qlstm.errors import InvalidModel
from qlstm.model.layer import check_accumulator
from qlstm.model.signal import CODE_TYPES, Array, checked_choice, checked_integer

_INT32 = (-(2**31), 2**31 - 1)


def _integers(name: str, values: ArrayLike, columns: int, low: int, high: int) -> Array:
    array = _per_column(name, values, columns)
    if array.dtype.kind not in "iu" or array.min() < low or array.max() > high:
        raise InvalidModel(
            f"{name} holds {array.dtype} values from {array.min()} to {array.max()}; "
            f"expected integers from {low} to {high}"
        )
    return array.astype(np.int32)


def _per_column(name: str, values: ArrayLike, columns: int) -> Array:
    array = np.asarray(values)
    if array.shape not in ((), (1,), (columns,)) or array.dtype.kind not in "iuf":
        raise InvalidModel(
            f"{name} is {array.dtype} {list(array.shape)}; expected one number, or one for each of {columns} columns"
        )
    return np.broadcast_to(array, columns)


@dataclass(frozen=True, eq=False, kw_only=True)
class OutputStage:
    """Turns int32 sums into `dtype`, clamped to [min, max] first."""

    dtypes: ClassVar[tuple[str, ...]] = CODE_TYPES

    dtype: str = "int8"
    min: int = _INT32[0]
    max: int = _INT32[1]

    @property
    def bounds(self) -> tuple[int, int]:
        """The one clamp that equals clamping to [min, max] and then to the type."""
        limits = np.iinfo(self.dtype)
        low, high = np.clip([self.min, self.max], limits.min, limits.max)
        return int(low), int(high)

    def columns(self, count: int) -> tuple[Array, Array]:
        """Validate, and give each column's multiplier and shift."""
        raise NotImplementedError

    def validate(self, count: int) -> None:
        checked_choice("the output stage's dtype", self.dtype, self.dtypes)
        checked_integer("max", self.max, checked_integer("min", self.min, *_INT32), _INT32[1])
        self.columns(count)


@dataclass(frozen=True, eq=False, kw_only=True)
class FixedPointStage(OutputStage):
    """`rescale(sum, multiplier, exponent) + zero_point`. Compute Library's shift is `-exponent`."""

    dtypes: ClassVar = (*CODE_TYPES, "int16")

    multiplier: ArrayLike
    exponent: ArrayLike
    zero_point: int = 0

    def columns(self, count: int) -> tuple[Array, Array]:
        checked_integer("zero_point", self.zero_point, *_INT32)
        return (
            _integers("multiplier", self.multiplier, count, 0, _INT32[1]),
            _integers("exponent", self.exponent, count, -31, 128),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerStage(OutputStage):
    """`((sum + offset) * multiplier) >> right_shift`, exact and flooring."""

    offset: int = 0
    multiplier: ArrayLike
    right_shift: ArrayLike

    def columns(self, count: int) -> tuple[Array, Array]:
        checked_integer("offset", self.offset, *_INT32)
        return (
            _integers("multiplier", self.multiplier, count, -_INT32[1], _INT32[1]),
            _integers("right_shift", self.right_shift, count, 0, 63),
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatStage(OutputStage):
    """`round(float32(sum) * multiplier + offset)` in float32, each operation rounded; ties go away from zero."""

    multiplier: ArrayLike
    offset: int = 0

    def columns(self, count: int) -> tuple[Array, Array]:
        checked_integer("offset", self.offset, *_INT32)
        with np.errstate(over="ignore"):
            multipliers = _per_column("multiplier", self.multiplier, count).astype(np.float32)
        if not np.isfinite(multipliers).all():
            raise InvalidModel("multiplier holds NaN or infinity; expected finite float32 values")
        return multipliers, np.zeros(count, np.int32)


@dataclass(frozen=True, eq=False)
class GemmSpec:
    """`stage((a - a_zero_point) @ (b - b_zero_point) + bias)`; with no stage, the int32 sums.

    `b` is [K, N], and has a's type or is int8 with zero point 0.
    """

    b: Array
    a_dtype: str = "int8"
    a_zero_point: int = 0
    b_zero_point: int = 0
    bias: Array | None = None
    stage: OutputStage | None = None

    def __post_init__(self) -> None:
        b = np.asarray(self.b)
        object.__setattr__(self, "b", b)
        checked_choice("a_dtype", self.a_dtype, CODE_TYPES)
        if b.ndim != 2 or b.size == 0 or b.dtype.name not in CODE_TYPES:
            raise InvalidModel(f"b is {b.dtype} {list(b.shape)}; expected int8 or uint8 [K, N]")
        for name, dtype in (("a_zero_point", self.a_dtype), ("b_zero_point", b.dtype.name)):
            limits = np.iinfo(dtype)
            object.__setattr__(self, name, checked_integer(name, getattr(self, name), limits.min, limits.max))
        if b.dtype != self.a_dtype and (b.dtype != np.int8 or self.b_zero_point != 0):
            raise InvalidModel(
                f"b is {b.dtype} with zero point {self.b_zero_point}; "
                f"expected a's type ({self.a_dtype}), or int8 with zero point 0"
            )
        if self.bias is not None:
            if np.shape(self.bias) != (b.shape[1],):
                raise InvalidModel(f"bias has shape {list(np.shape(self.bias))}; expected [{b.shape[1]}]")
            object.__setattr__(self, "bias", _integers("bias", self.bias, b.shape[1], *_INT32))
        check_accumulator("b", b.T.astype(np.int16) - self.b_zero_point, self.bias)
        if self.stage is not None:
            self.stage.validate(b.shape[1])

    @property
    def output_dtype(self) -> str:
        return "int32" if self.stage is None else self.stage.dtype
