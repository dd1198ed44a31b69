"""Exact integer matrix products, and the low-precision GEMM with its output stages."""

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.model import Array, FixedPointStage, FloatStage, GemmSpec, IntegerStage, OutputStage
from qlstm.model.fixedpoint import rescale
from qlstm.model.signal import round_half_away


def centred(codes: Array, zero_point: int = 0) -> Array:
    """Codes less their zero point, as an operand of `product`."""
    return np.subtract(codes, zero_point, dtype=np.float64)


def product(a: Array, b: Array) -> Array:
    """`a` [..., K] times `b` [K, N], as int64.

    NumPy has BLAS for floats only. Validation keeps every sum under 2^31, so float64 is exact in any order.
    """
    sums: Array = (a.reshape(-1, len(b)) @ b).astype(np.int64)
    return sums.reshape(*a.shape[:-1], b.shape[1])


def gemm(spec: GemmSpec, a: Array) -> Array:
    """`a` [..., K] to [..., N]."""
    if a.dtype != spec.a_dtype or a.shape[-1:] != spec.b.shape[:1]:
        raise InvalidInput(f"a is {a.dtype} {list(a.shape)}; expected {spec.a_dtype} [..., {len(spec.b)}]")
    sums = product(centred(a, spec.a_zero_point), centred(spec.b, spec.b_zero_point))
    if spec.bias is not None:
        sums += spec.bias
    if spec.stage is not None:
        sums = np.clip(_apply_stage(spec.stage, sums), *spec.stage.bounds)
    return sums.astype(spec.output_dtype)


def _apply_stage(stage: OutputStage, sums: Array) -> Array:
    multipliers, shifts = stage.columns(sums.shape[-1])
    staged: Array
    match stage:
        case FixedPointStage():
            staged = rescale(sums, multipliers, shifts) + stage.zero_point
        case IntegerStage():
            staged = ((sums + stage.offset) * multipliers) >> shifts
        case FloatStage():
            with np.errstate(over="ignore"):
                staged = round_half_away(sums.astype(np.float32) * multipliers + np.float32(stage.offset))
        case _:
            raise NotImplementedError(type(stage).__name__)
    return staged
