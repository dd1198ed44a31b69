"""The general float layers. Each cuts its input into rows, as many as its sizes say, and treats all rows alike."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.float_layers import FUSED_ACTIVATIONS, FloatLayer
from qlstm.model.operators import OPERATORS, REDUCTIONS
from qlstm.model.signal import MAX_SIGNAL_SIZE, Array, checked_choice, checked_flag, checked_integer

MAX_FOURIER_POINTS = 4096


@dataclass(frozen=True, eq=False, kw_only=True)
class Map(FloatLayer):
    """An elementwise operator. A row is one value of each operand, and gives one value."""

    kind: ClassVar = "map"

    function: str

    @property
    def arity(self) -> int:
        return len(OPERATORS[self.function].operands)

    def _validate(self) -> None:
        checked_choice("function", self.function, tuple(OPERATORS))
        self._expect_only([])
        self._expect_rows(self.arity, 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(FloatLayer):
    """The sum, product, largest or least of each row's values."""

    kind: ClassVar = "reduce"

    function: str

    @property
    def length(self) -> int:
        return self.input.size // self.output.size

    def _validate(self) -> None:
        checked_choice("function", self.function, tuple(REDUCTIONS))
        self._expect_only([])
        self._expect_rows(max(self.length, 1), 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv2d(FloatLayer):
    """Convolves rows of [height, width, channel], to the same. Its wire does any padding.

    `weights` is [outputs, kernel height, kernel width, channels of one group].
    """

    kind: ClassVar = "conv2d"

    size: tuple[int, int]  # the input's height and width
    stride: tuple[int, int] = (1, 1)
    dilation: tuple[int, int] = (1, 1)
    groups: int = 1
    activation: str = "none"

    @property
    def channels(self) -> int:
        """Of the input."""
        return int(self.groups * self.tensors["weights"].values.shape[3])

    @property
    def output_shape(self) -> tuple[int, int, int]:
        """Of one row."""
        outputs, *kernel, _ = self.tensors["weights"].values.shape
        axes = zip(self.size, kernel, self.stride, self.dilation, strict=True)
        height, width = (max((size - gap * (taps - 1) - 1) // stride + 1, 0) for size, taps, stride, gap in axes)
        return height, width, outputs

    @property
    def rows(self) -> int:
        return self.input.size // (self.size[0] * self.size[1] * self.channels)

    def _validate(self) -> None:
        checked_choice("activation", self.activation, FUSED_ACTIVATIONS)
        shape = self._weights_shape("output channels", "kernel height", "kernel width", "channels of a group")
        self._expect_weights_and_bias(shape)
        for name in ("size", "stride", "dilation"):
            pair = tuple(checked_integer(name, value, 1, MAX_SIGNAL_SIZE) for value in getattr(self, name))
            if len(pair) != 2:
                raise InvalidModel(f"{name} has {len(pair)} numbers; expected one for the height and one for the width")
            self._set(name, pair)
        self._set("groups", checked_integer("groups", self.groups, 1, shape[0]))
        if shape[0] % self.groups:
            raise InvalidModel(f"there are {shape[0]} output channels; expected a multiple of {self.groups} groups")
        self._expect_rows(self.size[0] * self.size[1] * self.channels, int(np.prod(self.output_shape)))


@dataclass(frozen=True, eq=False, kw_only=True)
class Fourier(FloatLayer):
    """NumPy's `rfft` of each row of `points` values, as [bin, real and imaginary], or with `inverse` its `irfft`.

    It has no weights, so it stays float32 in every precision.
    """

    kind: ClassVar = "fourier"

    points: int
    inverse: bool = False

    @property
    def bins(self) -> int:
        return self.points // 2 + 1

    def _validate(self) -> None:
        self._set("points", checked_integer("points", self.points, 2, MAX_FOURIER_POINTS))
        checked_flag("inverse", self.inverse)
        self._expect_only([])
        self._expect_rows(*(self.points, 2 * self.bins)[:: -1 if self.inverse else 1])


@dataclass(frozen=True, eq=False, kw_only=True)
class OverlapAdd(FloatLayer):
    """Adds each step's block to what the earlier ones left, oldest first, and gives the values that are complete."""

    kind: ClassVar = "overlap_add"

    @property
    def kept(self) -> int:
        return self.input.size - self.output.size

    def fresh_state(self) -> dict[str, Array]:
        return {"overlap": np.zeros(self.kept, np.float32)}

    def _validate(self) -> None:
        self._expect_only([])
        if self.kept < 1:
            raise InvalidModel(f"the output has {self.output.size} values; expected fewer than {self.input.size}")


@dataclass(frozen=True, eq=False, kw_only=True)
class State(FloatLayer):
    """Gives what it read in the step before, and `fresh` or zeros in the first. It alone may read later layers."""

    kind: ClassVar = "state"

    def fresh_state(self) -> dict[str, Array]:
        return {"value": self._fresh("fresh", np.zeros(self.output.size, np.float32))}

    def _validate(self) -> None:
        self._expect_only(["fresh"])
        self._expect_output_size(self.input.size)
        self._expect_if_present("fresh", "float32", (self.output.size,))
