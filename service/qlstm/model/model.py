"""A model: a chain of layers, the state that a session carries, and the values that users may send."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import pairwise
from typing import Any

import numpy as np

from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model.layer import Layer
from qlstm.model.lstm import Lstm
from qlstm.model.signal import Array, Signal

MAX_LAYERS = 256


class Model:
    def __init__(self, layers: Sequence[Layer]) -> None:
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
        self._fresh = [layer.fresh_state() for layer in self.layers]
        self.state_bytes = len(self.fresh_state())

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
        if values.dtype.kind == "f":
            return self._encode_real(values)
        if self.input.quantized and values.dtype == self.input.dtype:
            return values
        codes = f" or {self.input.dtype} codes" if self.input.quantized else ""
        raise InvalidInput(f"input is {values.dtype}; expected real values (float32){codes}", code="wrong_type")

    def _encode_real(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            real = values.astype(np.float32, copy=False)
        if not np.isfinite(real).all():
            raise InvalidInput("input holds NaN or infinity; expected finite float32 values", code="not_finite")
        return self.input.quantize(real) if self.input.quantized else real

    def decode(self, output: Array, real: bool) -> Array:
        """The last layer's output as the user gets it: float32 where the input was real."""
        return self.output.dequantize(output) if real and self.output.quantized else output

    def describe(self) -> dict[str, Any]:
        return {
            "input": asdict(self.input),
            "output": asdict(self.output),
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
