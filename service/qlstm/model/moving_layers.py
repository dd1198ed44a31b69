"""Layers that move values or change their type, and compute nothing else."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.layer import Layer
from qlstm.model.signal import CODE_TYPES, MAX_SIGNAL_SIZE, Array, checked_choice, checked_integer


@dataclass(frozen=True, eq=False, kw_only=True)
class _MovingLayer(Layer):
    input_types: ClassVar = (*CODE_TYPES, "float32")
    output_types: ClassVar = (*CODE_TYPES, "float32")
    optional_tensors: ClassVar[tuple[str, ...]] = ()

    def _validate(self) -> None:
        self._expect_only(self.optional_tensors)
        if self.output != (expected := replace(self.input, size=self.output.size)):
            raise InvalidModel(f"the output is {self.output}; expected the input's type, {expected}")


@dataclass(frozen=True, eq=False, kw_only=True)
class Context(_MovingLayer):
    """Puts the last `output.size - input.size` values of its input, at first `fresh` or 0, before the new ones."""

    kind: ClassVar = "context"
    optional_tensors: ClassVar = ("fresh",)

    @property
    def kept(self) -> int:
        return self.output.size - self.input.size

    def fresh_state(self) -> dict[str, Array]:
        return {"context": self._fresh("fresh", np.full(self.kept, self.input.zero_point, self.input.dtype))}

    def _validate(self) -> None:
        super()._validate()
        if self.kept < 1:
            raise InvalidModel(f"the output has {self.output.size} values; expected more than {self.input.size}")
        self._expect_if_present("fresh", self.input.dtype, (self.kept,))


@dataclass(frozen=True, eq=False, kw_only=True)
class Rearrangement(_MovingLayer):
    spans_its_input: ClassVar = True

    @property
    def indices(self) -> Array:
        """Where in the input each output comes from; -1 is a real zero."""
        raise NotImplementedError


@dataclass(frozen=True, eq=False, kw_only=True)
class Pad(Rearrangement):
    """Adds positions to both ends of [position, channel]."""

    kind: ClassVar = "pad"

    before: int = 0
    after: int = 0
    mode: str = "zero"
    channels: int = 1

    @property
    def indices(self) -> Array:
        grid = np.arange(self.input.size, dtype=np.int32).reshape(-1, self.channels)
        widths = ((self.before, self.after), (0, 0))
        if self.mode == "zero":
            return np.pad(grid, widths, constant_values=-1).ravel()
        return np.pad(grid, widths, "reflect" if self.mode == "reflect" else "edge").ravel()

    def _validate(self) -> None:
        super()._validate()
        checked_choice("mode", self.mode, ("zero", "reflect", "edge"))
        for name, low in (("before", 0), ("after", 0), ("channels", 1)):
            self._set(name, checked_integer(name, getattr(self, name), low, MAX_SIGNAL_SIZE))
        self._expect_whole_positions(self.channels)
        self._expect_output_size(self.input.size + (self.before + self.after) * self.channels)


@dataclass(frozen=True, eq=False, kw_only=True)
class Transpose(Rearrangement):
    """From [rows, columns] to [columns, rows]."""

    kind: ClassVar = "transpose"

    rows: int

    @property
    def indices(self) -> Array:
        return np.arange(self.input.size, dtype=np.int32).reshape(self.rows, -1).T.ravel()

    def _validate(self) -> None:
        super()._validate()
        self._set("rows", checked_integer("rows", self.rows, 1, MAX_SIGNAL_SIZE))
        self._expect_whole_positions(self.rows)
        self._expect_output_size(self.input.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantize(Layer):
    """`usual_range` is the lowest and highest value that it is meant to meet, if its codes hold less than that."""

    kind: ClassVar = "quantize"
    input_types: ClassVar = ("float32",)
    output_types: ClassVar = CODE_TYPES

    @property
    def clip_bounds(self) -> tuple[float, float]:
        """A value below the first or above the second counts as clipped."""
        ends = np.append(self.output.real_range, self.tensors["usual_range"].values if self.tensors else ())
        return float(ends.min()), float(ends.max())

    def _validate(self) -> None:
        self._expect_only(["usual_range"])
        self._expect_if_present("usual_range", "float32", (2,))
        self._expect_output_size(self.input.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dequantize(Layer):
    kind: ClassVar = "dequantize"
    input_types: ClassVar = CODE_TYPES
    output_types: ClassVar = ("float32",)

    def _validate(self) -> None:
        self._expect_only([])
        self._expect_output_size(self.input.size)
