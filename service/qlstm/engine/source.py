"""Joining kernel files into one program, specialised by macros."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from qlstm.model.fixedpoint import Multiplier

Define = int | float | str | Multiplier | Sequence["Define"]
Defines = Mapping[str, Define]

C_TYPES = {"int8": "char", "uint8": "uchar", "int16": "short", "int32": "int", "float16": "half", "float32": "float"}


@cache
def kernel_text(name: str) -> str:
    return files("qlstm.kernels").joinpath(f"{name}.cl").read_text(encoding="utf-8")


def program_source(names: Sequence[str], defines: Defines) -> str:
    lines = [f"#define {name} {literal(value)}" for name, value in sorted(defines.items())]
    # The #line points the compiler's messages at our files.
    lines += [f'#line 1 "{name}.cl"\n{kernel_text(name)}' for name in ("common", *names)]
    return "\n".join(lines)


def literal(value: Define) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, Multiplier):
        return f"((int2)({value.mantissa}, {value.exponent}))"
    if isinstance(value, float):
        return f"({value.hex()}f)" if math.isfinite(value) else "(-INFINITY)" if value < 0 else "INFINITY"
    if isinstance(value, Sequence):
        return ", ".join(literal(item) for item in value)
    return str(int(value)) if value >= 0 else f"({int(value)})"
