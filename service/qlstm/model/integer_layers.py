"""The 8-bit layers without state. Their tables are built here, once, so that every device agrees."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.activations import ACTIVATIONS
from qlstm.model.fixedpoint import Multiplier, decompose
from qlstm.model.gemm import FixedPointStage, GemmSpec
from qlstm.model.layer import Layer
from qlstm.model.signal import CODE_TYPES, Array, Tensor, checked_choice, checked_scale

_MAX_BLOCK_WEIGHTS = 1 << 26  # in the block-diagonal matrix of several rows
SOFTMAX_BITS = 24


@dataclass(frozen=True, eq=False, kw_only=True)
class _IntegerLayer(Layer):
    input_types: ClassVar = CODE_TYPES
    output_types: ClassVar = CODE_TYPES


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerDense(_IntegerLayer):
    """`weights` is int8 [outputs, inputs]; `bias` is optional int32, at the scale of weights times input."""

    kind: ClassVar = "dense"

    activation: str = "none"

    @cached_property
    def gemm(self) -> GemmSpec:
        weights = self.tensors["weights"]
        ratios = weights.scales.astype(np.float64) * float(self.input.step) / float(self.output.step)
        mantissas, exponents = zip(*(decompose(ratio) for ratio in ratios), strict=True)
        real_bounds = {"none": (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}[self.activation]
        low, high = self.output.quantize(np.array(real_bounds)).tolist()
        return GemmSpec(
            weights.values.T,
            a_dtype=self.input.dtype,
            a_zero_point=self.input.zero_point,
            bias=self.values("bias"),
            stage=FixedPointStage(
                multiplier=mantissas,
                exponent=exponents,
                zero_point=self.output.zero_point,
                dtype=self.output.dtype,
                min=low,
                max=high,
            ),
        )

    def for_rows(self, count: int) -> Layer:
        weights = self.tensors["weights"]
        scales = weights.scale if len(weights.scales) == 1 else np.tile(weights.scales, count)
        tensors = {
            name: Tensor(np.tile(tensor.values, count)) for name, tensor in self.tensors.items() if name == "bias"
        }
        if count**2 * weights.values.size > _MAX_BLOCK_WEIGHTS and count > 1:
            raise InvalidModel(
                f"runs an int8 dense layer on {count} rows in one step; expected few. Convert the float model"
            )
        tensors["weights"] = Tensor(np.kron(np.eye(count, dtype=np.int8), weights.values), scales)
        input, output = (replace(signal, size=count * signal.size) for signal in (self.input, self.output))
        return replace(self, input=input, output=output, tensors=tensors)

    def _validate(self) -> None:
        checked_choice("activation", self.activation, ("none", "relu", "relu6"))
        self._expect_only(["weights", "bias"])
        self._expect("weights", "int8", (self.output.size, self.input.size), "rows")
        if "bias" in self.tensors:
            self._expect("bias", "int32", (self.output.size,))
        _ = self.gemm  # refuses sums that could overflow


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerActivation(_IntegerLayer):
    """A function of each code, by table. "identity" changes only the type, scale or zero point."""

    kind: ClassVar = "activation"

    function: str

    @cached_property
    def table(self) -> Array:
        """The output code for each input code, indexed by the input's byte (`codes.view(np.uint8)`)."""
        codes = np.arange(256, dtype=np.uint8).view(self.input.dtype)
        real = (codes.astype(np.float64) - self.input.zero_point) * float(self.input.step)
        return self.output.quantize(ACTIVATIONS[self.function](real))

    def _validate(self) -> None:
        checked_choice("function", self.function, tuple(ACTIVATIONS))
        self._expect_only([])
        self._expect_output_size(self.input.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class IntegerSoftmax(_IntegerLayer):
    """Softmax over one step's vector, in integers.

    e = table[max(x) - x];  p = ((e << 24) + sum(e) // 2) // sum(e);  y = sat(rescale(p, *multiplier) + zero_point)
    """

    kind: ClassVar = "softmax"
    spans_its_input: ClassVar = True

    beta: float = 1.0

    @cached_property
    def table(self) -> Array:
        exponentials = np.exp(-self.beta * float(self.input.step) * np.arange(256))
        table: Array = np.rint(exponentials * 2**SOFTMAX_BITS).astype(np.int32)
        return table

    @cached_property
    def multiplier(self) -> Multiplier:
        return decompose(2.0**-SOFTMAX_BITS / float(self.output.step))

    def _validate(self) -> None:
        self._set("beta", checked_scale("beta", self.beta))
        self._expect_only([])
        self._expect_output_size(self.input.size)
        _ = self.multiplier
