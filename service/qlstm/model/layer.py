"""What every layer has, and the checks that layers share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from types import MappingProxyType
from typing import Any, ClassVar, Literal

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.signal import Array, Signal, Tensor, as_float32, checked_scale

ScaleRule = Literal["none", "tensor", "rows"]


@dataclass(frozen=True, eq=False, kw_only=True)
class Layer:
    """Maps one vector to another at each step. A subclass adds its parameters as fields."""

    kind: ClassVar[str]
    # The signal types that it takes. With `kind`, they say which class a bundle's entry is.
    input_types: ClassVar[tuple[str, ...]]
    output_types: ClassVar[tuple[str, ...]]
    spans_its_input: ClassVar[bool] = False  # so a larger one is not the same as several side by side

    input: Signal
    output: Signal
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._set("tensors", MappingProxyType(dict(self.tensors)))
        try:
            for name, signal, types in (
                ("input", self.input, self.input_types),
                ("output", self.output, self.output_types),
            ):
                if signal.dtype not in types:
                    raise InvalidModel(f"the {name} is {signal.dtype}; expected {' or '.join(types)}")
            with np.errstate(over="ignore", under="ignore"):
                self._validate()
        except InvalidModel as error:
            raise InvalidModel(f"{self.kind}: {error}") from None

    def _validate(self) -> None:
        raise NotImplementedError

    @property
    def params(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("input", "output", "tensors")}

    @property
    def precision(self) -> str:
        return "int8" if self.input.quantized else "fp32"

    def fresh_state(self) -> dict[str, Array]:
        """The vectors that a session carries from step to step, as they are before the first."""
        return {}

    def for_rows(self, count: int) -> "Layer":
        """The layer that does this one's work on each of `count` such inputs, one after another."""
        if count > 1 and (self.spans_its_input or self.fresh_state()):
            raise InvalidModel(
                f"runs a {self.kind} layer on {count} rows in one step; expected one. "
                "Convert the float model that it was made from, as .keras or .onnx"
            )
        input, output = (replace(signal, size=count * signal.size) for signal in (self.input, self.output))
        return self if count == 1 else replace(self, input=input, output=output)

    def values(self, name: str) -> Array | None:
        return self.tensors[name].values if name in self.tensors else None

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _expect_only(self, names: Iterable[str]) -> None:
        known = list(names)
        for name in self.tensors:
            if name not in known:
                raise InvalidModel(f"found a tensor {name!r}; expected {', '.join(known) or 'none'}")

    def _expect(self, name: str, dtype: str, shape: tuple[int, ...], scale: ScaleRule = "none") -> None:
        tensor = self.tensors.get(name)
        if not isinstance(tensor, Tensor):
            found = "missing" if tensor is None else f"a {type(tensor).__name__}, not a Tensor"
            raise InvalidModel(f"{name} is {found}; expected {dtype} {list(shape)}")
        values = tensor.values
        if values.dtype != dtype or values.shape != shape:
            raise InvalidModel(f"{name} is {values.dtype} {list(values.shape)}; expected {dtype} {list(shape)}")
        if values.dtype.kind == "f" and not np.isfinite(values).all():
            raise InvalidModel(f"{name} holds NaN or infinity; expected finite {dtype} values")
        if scale == "none":
            if values.dtype.kind == "f" and tensor.scale is not None:
                raise InvalidModel(f"{name} is {dtype} and has a scale; expected none")
            return
        scales = np.ravel(np.asarray(tensor.scale, object))
        if len(scales) != 1 and (scale == "tensor" or len(scales) != shape[0]):
            expected = "one" if scale == "tensor" else f"one, or one for each of its {shape[0]} rows"
            raise InvalidModel(f"{name} has {len(scales)} scales; expected {expected}")
        for value in scales:
            checked_scale(f"the scale of {name}", value)

    def _expect_if_present(self, name: str, dtype: str, shape: tuple[int, ...]) -> None:
        if name in self.tensors:
            self._expect(name, dtype, shape)

    def _fresh(self, name: str, default: Array) -> Array:
        return self.tensors[name].values if name in self.tensors else default

    def _check_not_negative(self, name: str) -> None:
        if not 0 <= (value := as_float32(getattr(self, name))) < math.inf:
            raise InvalidModel(f"{name} is {getattr(self, name)!r}; expected a finite number, 0 or more")
        self._set(name, value)

    def _expect_rows(self, reads: int, gives: int) -> None:
        self._expect_whole_positions(reads)
        self._expect_output_size(self.input.size // reads * gives)

    def _expect_output_size(self, size: int) -> None:
        if self.output.size != size:
            raise InvalidModel(f"the output has {self.output.size} values; expected {size}")

    def _expect_whole_positions(self, channels: int) -> None:
        if self.input.size % channels:
            raise InvalidModel(f"the input has {self.input.size} values; expected a multiple of {channels}")


def check_accumulator(name: str, weights: Array, bias: Array | None = None) -> None:
    """Refuse rows of `weights` whose dot product with 8-bit codes could leave int32."""
    bound = 255 * np.abs(weights.astype(np.int16)).sum(axis=1, dtype=np.int64)
    if bias is not None:
        bound += np.abs(bias.astype(np.int64))
    if bound.max() >= 2**31:
        raise InvalidModel(
            f"channel {bound.argmax()} of {name} has 255 * sum|weights| + |bias| = {bound.max()}; expected under 2^31"
        )
