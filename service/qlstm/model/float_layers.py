"""The float layers. Their signals are float32; a weight matrix may be stored as float16 or int8."""

from dataclasses import dataclass
from typing import ClassVar

from qlstm.errors import InvalidModel
from qlstm.model.activations import ACTIVATIONS
from qlstm.model.layer import Layer
from qlstm.model.signal import (
    MAX_SIGNAL_SIZE,
    Signal,
    Tensor,
    checked_choice,
    checked_flag,
    checked_integer,
    checked_scale,
)

_PRECISIONS = {"float32": "fp32", "float16": "fp16", "int8": "int8-weights"}
FUSED_ACTIVATIONS = ("none", "relu", "relu6", "sigmoid", "tanh")


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatLayer(Layer):
    input_types: ClassVar[tuple[str, ...]] = ("float32",)
    output_types: ClassVar[tuple[str, ...]] = ("float32",)
    # The matrix whose type the layer's other matrices share.
    leading_matrix: ClassVar[str] = "weights"

    @property
    def matrix_dtype(self) -> str:
        tensor = self.tensors.get(self.leading_matrix)
        found = tensor.values.dtype.name if isinstance(tensor, Tensor) else None
        return found if found in _PRECISIONS else "float32"

    @property
    def precision(self) -> str:
        return _PRECISIONS[self.matrix_dtype]

    def _expect_matrix(self, name: str, shape: tuple[int, ...]) -> None:
        self._expect(name, self.matrix_dtype, shape, "rows" if self.matrix_dtype == "int8" else "none")

    def _weights_shape(self, *axes: str) -> tuple[int, ...]:
        """The shape of `weights`, for a layer that takes some of its sizes from there."""
        tensor = self.tensors.get("weights")
        if not isinstance(tensor, Tensor) or tensor.values.ndim != len(axes) or tensor.values.size == 0:
            found = f"of shape {list(tensor.values.shape)}" if isinstance(tensor, Tensor) else "missing"
            raise InvalidModel(f"weights is {found}; expected a Tensor [{', '.join(axes)}]")
        return tensor.values.shape

    def _expect_weights_and_bias(self, shape: tuple[int, ...]) -> None:
        self._expect_only(["weights", "bias"])
        self._expect_matrix("weights", shape)
        if "bias" in self.tensors:
            self._expect("bias", "float32", shape[:1])


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatDense(FloatLayer):
    """`weights` is [outputs, inputs]; `bias` is optional."""

    kind: ClassVar = "dense"

    activation: str = "none"

    def _validate(self) -> None:
        checked_choice("activation", self.activation, FUSED_ACTIVATIONS)
        self._expect_weights_and_bias((self.output.size, self.input.size))

    def for_rows(self, count: int) -> Layer:
        if count == 1:
            return self
        weights = self.tensors["weights"]
        tensors = {**self.tensors, "weights": Tensor(weights.values[:, None], weights.scale)}
        input, output = Signal(count * self.input.size), Signal(count * self.output.size)
        return Conv1d(input=input, output=output, tensors=tensors, activation=self.activation)


@dataclass(frozen=True, eq=False, kw_only=True)
class Conv1d(FloatLayer):
    """Convolution within a step, from [position, channel] to the same. `weights` is [outputs, kernel, channels]."""

    kind: ClassVar = "conv1d"
    spans_its_input: ClassVar = True

    stride: int = 1
    dilation: int = 1
    pad_before: int = 0
    pad_after: int = 0
    activation: str = "none"

    @property
    def positions(self) -> int:
        """Of the output."""
        return self.output.size // len(self.tensors["weights"].values)

    def _validate(self) -> None:
        checked_choice("activation", self.activation, FUSED_ACTIVATIONS)
        outputs, kernel, channels = shape = self._weights_shape("output channels", "kernel", "input channels")
        self._expect_weights_and_bias(shape)
        for name, low in (("stride", 1), ("dilation", 1), ("pad_before", 0), ("pad_after", 0)):
            self._set(name, checked_integer(name, getattr(self, name), low, MAX_SIGNAL_SIZE // channels))
        self._expect_whole_positions(channels)
        length = self.pad_before + self.input.size // channels + self.pad_after
        positions = (length - self.dilation * (kernel - 1) - 1) // self.stride + 1
        self._expect_output_size(max(positions, 0) * outputs)


@dataclass(frozen=True, eq=False, kw_only=True)
class Embedding(FloatLayer):
    """Each token id of a step becomes its row of `weights`, [vocabulary, width]. A real that is no id gives NaN."""

    kind: ClassVar = "embedding"
    input_types: ClassVar = ("int32", "float32")

    @property
    def vocabulary(self) -> int:
        return len(self.tensors["weights"].values)

    def _validate(self) -> None:
        shape = self._weights_shape("vocabulary", "width")
        self._expect_only(["weights"])
        self._expect_matrix("weights", shape)
        self._expect_output_size(self.input.size * shape[1])


@dataclass(frozen=True, eq=False, kw_only=True)
class Magnitude(FloatLayer):
    """`sqrt(re^2 + im^2 + epsilon)`. Each position holds `channels` real parts, then as many imaginary parts."""

    kind: ClassVar = "magnitude"

    channels: int
    epsilon: float = 0.0

    def _validate(self) -> None:
        self._set("channels", checked_integer("channels", self.channels, 1, MAX_SIGNAL_SIZE))
        self._check_not_negative("epsilon")
        self._expect_only([])
        self._expect_whole_positions(2 * self.channels)
        self._expect_output_size(self.input.size // 2)


@dataclass(frozen=True, eq=False, kw_only=True)
class LayerNorm(FloatLayer):
    """`weights * (x - mean) / sqrt(variance + epsilon) + bias`, over one step's vector."""

    kind: ClassVar = "layer_norm"
    spans_its_input: ClassVar = True

    epsilon: float = 1e-5

    def _validate(self) -> None:
        self._check_not_negative("epsilon")
        self._expect_only(["weights", "bias"])
        self._expect("weights", "float32", (self.input.size,))
        self._expect("bias", "float32", (self.input.size,))
        self._expect_output_size(self.input.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class Scale(FloatLayer):
    """`weights * x`, value by value."""

    kind: ClassVar = "scale"

    def _validate(self) -> None:
        self._expect_only(["weights"])
        self._expect("weights", "float32", (self.input.size,))
        self._expect_output_size(self.input.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatActivation(FloatLayer):
    kind: ClassVar = "activation"

    function: str

    def _validate(self) -> None:
        checked_choice("function", self.function, tuple(ACTIVATIONS))
        self._expect_only([])
        self._expect_output_size(self.input.size)


@dataclass(frozen=True, eq=False, kw_only=True)
class FloatSoftmax(FloatLayer):
    """Softmax of `beta * x` over one step's vector, or its logarithm."""

    kind: ClassVar = "softmax"
    spans_its_input: ClassVar = True

    beta: float = 1.0
    log: bool = False

    def _validate(self) -> None:
        self._set("beta", checked_scale("beta", self.beta))
        checked_flag("log", self.log)
        self._expect_only([])
        self._expect_output_size(self.input.size)
