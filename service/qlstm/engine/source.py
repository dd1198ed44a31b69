"""Joining kernel files into one program, specialised by macros."""

import math
import re
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files

from qlstm.model.fixedpoint import Multiplier

Define = int | float | str | Multiplier | Sequence["Define"]
Defines = Mapping[str, Define]

C_TYPES = {"int8": "char", "uint8": "uchar", "int16": "short", "int32": "int", "float16": "half", "float32": "float"}
# This finds the definitions of functions, types, structs and enum constants, as our files write them.
_DECLARATION = re.compile(
    r"^(?:(?:INLINE|KERNEL) [^(]*?(\w+)\(|typedef [^;{]*?(\w+);|\} (\w+);|enum \{([^}]*)\})", re.MULTILINE
)


@cache
def kernel_text(name: str) -> str:
    return files("qlstm.kernels").joinpath(f"{name}.cl").read_text(encoding="utf-8")


def program_source(names: Sequence[str], defines: Defines, linked: str = "") -> str:
    """`linked` holds the functions that the files call."""
    return "\n".join([_located("common"), linked, _specialised(names, defines)])


def linked_source(names: Sequence[str], defines: Defines, suffix: str) -> str:
    """The files as part of a larger program. Their functions, types and constants get the suffix, and macros end here.

    OpenCL C has no namespaces, and a program that is linked from several gets no cache and may not be inlined.
    """
    text = _specialised(names, {**defines, "LINKED": True})
    code = re.sub("//.*", "", text)
    own = {
        name for match in _DECLARATION.finditer(code) for name in re.findall(r"[A-Za-z_]\w*", "".join(match.groups("")))
    }
    macros = set(re.findall(r"^#define (\w+)", code, re.MULTILINE))
    renamed = [f"#define {name} {name}{suffix}" for name in sorted(own)]
    return "\n".join([*renamed, text, *(f"#undef {name}" for name in sorted(own | macros))])


def _specialised(names: Sequence[str], defines: Defines) -> str:
    lines = [f"#define {name} {literal(value)}" for name, value in sorted(defines.items())]
    return "\n".join([*lines, *map(_located, ("batch", *names))])


def _located(name: str) -> str:
    """The #line points the compiler's messages at our files."""
    return f'#line 1 "{name}.cl"\n{kernel_text(name)}'


def as_settings(defines: Defines, first: int) -> tuple[Defines, list[int]]:
    """Makes the macros read their numbers with SETTING, from index `first` on. Gives them, and the numbers."""
    numbers: list[int] = []

    def read(value: Define) -> Define:
        if isinstance(value, Multiplier):
            # The exponent's sign stays known, since it decides how the multiplier is applied.
            bound = "min({}, -1)" if value.exponent < 0 else "max({}, 0)"
            return f"((int2)({read(value.mantissa)}, {bound.format(read(value.exponent))}))"
        if isinstance(value, Sequence):
            return [read(each) for each in value]
        numbers.append(int(value))
        return f"SETTING({first + len(numbers) - 1})"

    return {name: read(value) for name, value in defines.items()}, numbers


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
