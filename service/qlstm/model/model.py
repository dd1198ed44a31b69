"""A model: a chain of layers, the state that a session carries, and the values that users may send."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model.float_layers import Embedding
from qlstm.model.layer import Layer
from qlstm.model.lstm import Lstm
from qlstm.model.signal import Array, Signal, checked_integer

MAX_LAYERS = 256
MAX_STATE_BYTES = 32 << 20  # a context layer's state costs a bundle no bytes
MAX_SAMPLE = 8  # real audio beyond this is PCM that was not scaled


class Model:
    """A `sample_rate` marks an audio model, whose input is that many samples a second, between -1 and 1."""

    def __init__(self, layers: Sequence[Layer], sample_rate: int | None = None) -> None:
        self.layers = tuple(layers)
        if not 1 <= len(self.layers) <= MAX_LAYERS:
            raise InvalidModel(f"the model has {len(self.layers)} layers; expected 1 to {MAX_LAYERS}")
        for index, (before, after) in enumerate(pairwise(self.layers), start=1):
            if after.input != before.output:
                raise InvalidModel(
                    f"layer {index} ({after.kind}) takes {after.input}; "
                    f"expected the output of layer {index - 1} ({before.kind}), {before.output}"
                )
        self.input: Signal = self.layers[0].input
        self.output: Signal = self.layers[-1].output
        self.sample_rate = None if sample_rate is None else checked_integer("sample_rate", sample_rate, 1, 10**6)
        self.vocabulary = self.layers[0].vocabulary if isinstance(self.layers[0], Embedding) else None
        if self.sample_rate and self.vocabulary:
            raise InvalidModel("a model that takes token ids has a sample rate; expected none")
        self._fresh: list[dict[str, Array]] = []
        self.state_bytes = 0
        for layer in self.layers:
            self._fresh.append(layer.fresh_state())
            self.state_bytes += sum(vector.nbytes for vector in self._fresh[-1].values())
            if self.state_bytes > MAX_STATE_BYTES:
                raise InvalidModel(
                    f"a session has {self.state_bytes} bytes of state or more; expected {MAX_STATE_BYTES} at most"
                )

    def fresh_state(self) -> Array:
        """A new session's state: every layer's vectors in order, little-endian, with no padding."""
        return np.frombuffer(b"".join(v.tobytes() for state in self._fresh for v in state.values()), np.uint8)

    def split_state(self, states: Array) -> list[dict[str, Array]]:
        """Cut uint8 [sessions, state_bytes] into each layer's named vectors."""
        layers: list[dict[str, Array]] = []
        start = 0
        for fresh in self._fresh:
            layers.append({})
            for name, vector in fresh.items():
                layers[-1][name] = states[:, start : start + vector.nbytes].copy().view(vector.dtype)
                start += vector.nbytes
        return layers

    def cell_states(self, state: Array) -> dict[int, Array]:
        """The real cell values in one session's uint8 state, by the index of their LSTM layer."""
        vectors = self.split_state(state[None])
        lstms = {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Lstm)}
        return {index: layer.real_cells(vectors[index]["cell_state"][0]) for index, layer in lstms.items()}

    def check_state(self, states: Array) -> None:
        if states.ndim != 2 or states.shape[1] != self.state_bytes:
            raise InvalidInput(f"the state has {states.shape[-1]} bytes; expected {self.state_bytes}")
        for index, state in enumerate(self.split_state(states)):
            for name, vectors in state.items():
                if not np.isfinite(vectors).all():
                    raise InvalidInput(f"{name} of layer {index} holds NaN or infinity; expected finite values")

    def encode(self, values: Array) -> Array:
        """Turn a user's [..., inputs] array into what the first layer takes. Floats are real values, integers codes."""
        if values.ndim == 0 or values.shape[-1] != self.input.size:
            raise InvalidInput(
                f"input has shape {list(values.shape)}; expected {self.input.size} values for each step",
                code="wrong_shape",
            )
        if self.vocabulary and values.dtype.kind in "fiu":
            return self._encode_tokens(values, self.vocabulary)
        if self.sample_rate and values.dtype == np.int16:
            return self._from_real(values * np.float32(1 / 32768))
        if values.dtype.kind == "f":
            return self._from_real(self._checked_real(values))
        if self.input.quantized and values.dtype == self.input.dtype:
            return values
        expected = ["token ids" if self.vocabulary else "real values (float32)"]
        expected += [f"{self.input.dtype} codes"] * self.input.quantized + ["int16 PCM"] * bool(self.sample_rate)
        raise InvalidInput(f"input is {values.dtype}; expected {' or '.join(expected)}", code="wrong_type")

    def _checked_real(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            real = values.astype(np.float32, copy=False)
        if not np.isfinite(real).all():
            raise InvalidInput("input holds NaN or infinity; expected finite float32 values", code="not_finite")
        if self.sample_rate and (peak := max(real.max(initial=0), -real.min(initial=0))) > MAX_SAMPLE:
            raise InvalidInput(
                f"input holds a sample of size {peak:g}; expected real samples within +-{MAX_SAMPLE}. "
                "Send PCM as int16, or divide it by 32768",
                code="out_of_range",
            )
        return real

    def _from_real(self, real: Array) -> Array:
        return self.input.quantize(real) if self.input.quantized else real

    @staticmethod
    def _encode_tokens(values: Array, vocabulary: int) -> Array:
        valid = (values >= 0) & (values < vocabulary) & (values == np.floor(values))
        if not valid.all():
            raise InvalidInput(
                f"input holds {values[~valid][0]}; expected whole token ids from 0 to {vocabulary - 1}",
                code="out_of_range",
            )
        return values.astype(np.int32)

    def is_real(self, values: Array) -> bool:
        """Whether input of this type is answered in float32. Only codes are answered in codes."""
        return not (self.input.quantized and values.dtype == self.input.dtype)

    def decode(self, output: Array, real: bool) -> Array:
        """The last layer's output as the user gets it: float32 where the input was real."""
        return self.output.dequantize(output) if real and self.output.quantized else output

    def describe(self) -> dict[str, Any]:
        return {
            "input": asdict(self.input),
            "output": asdict(self.output),
            "sample_rate": self.sample_rate,
            "vocabulary": self.vocabulary,
            "state_bytes": self.state_bytes,
            "layers": [_describe_layer(layer) for layer in self.layers],
        }


def _describe_layer(layer: Layer) -> dict[str, Any]:
    params = {name: value for name, value in layer.params.items() if value is not None}
    if isinstance(layer, Lstm):
        options = ("cells", "cifg", "peephole", "layer_norm", "projection")
        params = {name: getattr(layer, name) for name in options} | params
    return {
        "kind": layer.kind,
        "precision": layer.precision,
        "input": asdict(layer.input),
        "output": asdict(layer.output),
        "parameters": sum(tensor.values.size for tensor in layer.tensors.values()),
        "params": params,
    }
