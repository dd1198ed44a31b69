"""A model: the layers of one step, the state that a session carries, and the values that users may send."""

import re
from collections.abc import Sequence
from copy import copy
from dataclasses import asdict, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model.float_layers import Embedding
from qlstm.model.graph_layers import Map, State
from qlstm.model.layer import Layer
from qlstm.model.loops import Group, in_order
from qlstm.model.lstm import Lstm
from qlstm.model.signal import MAX_SIGNAL_SIZE, Array, Signal, checked_integer
from qlstm.model.wiring import (
    CONSTANT,
    FIRST_LAYER,
    INPUT,
    Port,
    Wire,
    Wiring,
    constant_of,
    element_of,
    port_slices,
    source_of,
)

MAX_LAYERS = 2048
MAX_PORTS = 64
MAX_WINDOW = 4096
MAX_STATE_BYTES = 32 << 20  # a context layer's state costs a bundle no bytes
MAX_SAMPLE = 8  # real audio beyond this is PCM that was not scaled
_SURROGATE = re.compile("[\ud800-\udfff]")  # JSON can hold these, and UTF-8 cannot.


class Model:
    """Without a `wiring`, the layers are a chain from one input to one output.

    A `sample_rate` marks an audio model, whose input is that many samples a second, between -1 and 1. If it gives
    audio, `lag` is how many samples that is behind.

    With a `window`, each step's output is the last of a run from a fresh state over that many latest steps, or over all
    so far. A session then keeps those steps' inputs, and nothing of its layers' state.

    `columns` are the names that a table's header gives the input's values, if they are known.

    A speech recogniser has `tokens`, the text of each id. Its output is int32 ids, which are `lag` samples behind.
    """

    def __init__(
        self,
        layers: Sequence[Layer],
        sample_rate: int | None = None,
        *,
        wiring: Wiring | None = None,
        lag: int = 0,
        window: int | None = None,
        columns: Sequence[str] = (),
        tokens: Sequence[str] = (),
    ) -> None:
        self.layers = tuple(layers)
        if not (wiring is None) <= len(self.layers) <= MAX_LAYERS:
            raise InvalidModel(f"the model has {len(self.layers)} layers; expected 1 to {MAX_LAYERS}")
        self.wiring = wiring = wiring or _chain(self.layers)
        self.input, self.inputs, self.outputs = wiring.input, wiring.inputs, wiring.outputs
        # By source. Constants are real.
        self.signals = (Signal(1), self.input, *(layer.output for layer in self.layers))
        self._check_reads()
        self.output = self._signal_of(wiring.result, "the output", len(self.signals))
        self.tokens = tuple(tokens)
        if tokens:
            is_text = all(isinstance(each, str) and not _SURROGATE.search(each) for each in tokens)
            if not (is_text and sample_rate) or window or self.output.quantized:
                raise InvalidModel("the model has tokens; expected text, in a model that turns audio into their ids")
            self.output = Signal(self.output.size, "int32")
        self.input_slices = _checked_ports("input", self.inputs, self.input)
        self.output_slices = _checked_ports("output", self.outputs, self.output)
        self.columns = tuple(columns)
        if columns and (len(columns) != self.input.size or not all(isinstance(name, str) for name in columns)):
            raise InvalidModel(f"the model has {len(columns)} columns; expected a name for each of its input's values")
        most = MAX_SIGNAL_SIZE // self.input.size
        self.window = None if window is None else checked_integer("the window", window, 1, min(MAX_WINDOW, most))
        # Whether a state reads itself or a later layer
        self.feeds_back = any(wire.sources[-1] >= FIRST_LAYER + index for index, wire in enumerate(wiring.reads))

        self.sample_rate = None if sample_rate is None else checked_integer("sample_rate", sample_rate, 1, 10**6)
        keeps_size = all(port.size == self.inputs[0].size for port in self.outputs)
        self.gives_audio = bool(self.sample_rate) and keeps_size and not tokens
        self.lag = checked_integer("lag", lag, 0, 10**8 * (self.gives_audio or bool(tokens)))
        self.vocabulary = self.inputs[0].vocabulary if len(self.inputs) == 1 else None
        self._token_ports = [port for port in self.inputs if port.vocabulary]
        if self._token_ports and (self.sample_rate or self.input.quantized):
            raise InvalidModel("a model that takes token ids has a sample rate or takes codes; expected neither")
        if self.input.dtype == "int32" and not self.vocabulary:
            raise InvalidModel("the input is int32; expected that only for a single port of token ids")
        self._fresh: list[dict[str, Array]] = []
        self.state_bytes = 0
        for layer in self.layers:
            self._fresh.append(layer.fresh_state())
            self.state_bytes += sum(vector.nbytes for vector in self._fresh[-1].values())
            if self.state_bytes > MAX_STATE_BYTES:
                raise InvalidModel(
                    f"a session has {self.state_bytes} bytes of state or more; expected {MAX_STATE_BYTES} at most"
                )
        if self.window:
            # The inputs before this step, oldest first and at the end, and how many of those steps there have been
            earlier = np.zeros((self.window - 1) * self.input.size, self.input.dtype)
            self._fresh = [{"steps": np.zeros(1, np.int32), "inputs": earlier}]
            self.state_bytes = sum(vector.nbytes for vector in self._fresh[0].values())

    def _check_reads(self) -> None:
        if len(self.wiring.reads) != len(self.layers):
            raise InvalidModel(f"there are {len(self.wiring.reads)} wires; expected one for each layer")
        for index, (layer, wire) in enumerate(zip(self.layers, self.wiring.reads, strict=True)):
            name = f"layer {index} ({layer.kind})"
            found = self._signal_of(wire, name, len(self.signals) if isinstance(layer, State) else FIRST_LAYER + index)
            if found != layer.input and (layer.input.dtype, wire.sources) != ("int32", (INPUT,)):
                raise InvalidModel(f"{name} takes {layer.input}; expected what its wire brings, {found}")
            if layer.input.dtype == "int32" and layer.input != replace(self.input, size=wire.size):
                raise InvalidModel(f"{name} takes {layer.input}; expected the model's input to be token ids")

    def _signal_of(self, wire: Wire, reader: str, sources: int) -> Signal:
        """What a wire brings from the first `sources` sources. Token ids arrive as real values."""
        if not wire.size or wire.sources[0] < CONSTANT or wire.sources[-1] >= sources:
            raise InvalidModel(f"{reader} reads nothing, or a later layer; expected the input or earlier layers")
        ends = {wire.run: wire.size} if wire.run else {part.source: part.elements.max() + 1 for part in wire.parts}
        if any(end > self.signals[source].size for source, end in ends.items() if source != CONSTANT):
            raise InvalidModel(f"{reader} reads past the end of a value; expected only its elements")
        if CONSTANT in ends and np.isnan(constant_of(wire.parts[0].elements)).any():
            raise InvalidModel(f"{reader} reads a constant NaN; expected numbers")
        signals = [self.signals[source] for source in wire.sources]
        types = {replace(signal, size=wire.size) if signal.quantized else Signal(wire.size) for signal in signals}
        if len(types) > 1:
            raise InvalidModel(f"{reader} reads {' and '.join(sorted(map(str, types)))}; expected values of one type")
        return types.pop()

    @cached_property
    def takes_nan(self) -> Array:
        """For each input value, whether it may be NaN: the model tests it for that, perhaps after scaling it."""
        tested = np.zeros(0, np.int64)
        for index, layer in reversed(list(enumerate(self.layers))):
            if not isinstance(layer, Map) or not (len(tested) or layer.function in ("IsNaN", "Equal")):
                continue
            rows = self.wiring.reads[index].labels.reshape(layer.output.size, -1)
            if layer.function in ("Add", "Sub", "Mul", "Div"):
                tested = np.append(tested, rows[element_of(tested[source_of(tested) == FIRST_LAYER + index])])
            elif layer.function in ("IsNaN", "Equal"):  # Only NaN differs from itself.
                tested = np.append(tested, rows[rows[:, 0] == rows[:, -1], 0])
        allowed = np.zeros(self.input.size, bool)
        allowed[element_of(tested[source_of(tested) == INPUT])] = not self.sample_rate
        return allowed

    @cached_property
    def groups(self) -> list[Group]:
        """The layers' indices in an order in which each can run on many steps at once, but for those on a loop."""
        reads = self.wiring.reads
        return in_order([[source - FIRST_LAYER for source in wire.sources if source >= FIRST_LAYER] for wire in reads])

    def changed(self, layers: Sequence[Layer] | None = None, **changes: Any) -> "Model":
        """A model that differs from this one in the given arguments of `Model`."""
        kept = {name: getattr(self, name) for name in ("sample_rate", "wiring", "lag", "window", "columns", "tokens")}
        return Model(self.layers if layers is None else layers, **(kept | changes))

    def with_audio(self, sample_rate: int | None, lag: int = 0) -> "Model":
        return self.changed(sample_rate=sample_rate, lag=lag)

    def with_window(self, window: int | None) -> "Model":
        return self.changed(window=window)

    def with_columns(self, columns: Sequence[str]) -> "Model":
        named = copy(self)
        named.columns = tuple(columns)
        return named

    def fresh_vectors(self) -> list[dict[str, Array]]:
        """A new session's state by name: a map for each layer or, with a window, just one."""
        return self._fresh

    def whole_source(self, wire: Wire) -> int | None:
        """The source whose whole vector the wire is, if there is one."""
        return wire.run if wire.run and self.signals[wire.run].size == wire.size else None

    def split_output(self, output: Array) -> dict[str, Array]:
        """From [..., outputs] to each port's [..., *shape]."""
        places, steps = self.output_slices, output.shape[:-1]
        return {port.name: output[..., places[port.name]].reshape(*steps, *port.shape) for port in self.outputs}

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
        if self.window:
            return {}
        vectors = self.split_state(state[None])
        lstms = {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, Lstm)}
        return {index: layer.real_cells(vectors[index]["cell_state"][0]) for index, layer in lstms.items()}

    def check_state(self, states: Array) -> None:
        if states.ndim != 2 or states.shape[1] != self.state_bytes:
            raise InvalidInput(f"the state has {states.shape[-1]} bytes; expected {self.state_bytes}")
        parts = self.split_state(states)
        if self.window and not ((parts[0]["steps"] >= 0) & (parts[0]["steps"] < self.window)).all():
            raise InvalidInput(f"the state counts {parts[0]['steps'].max()} steps; expected 0 to {self.window - 1}")
        if self.window and (self._token_ports or self.takes_nan.any()):
            self.encode(parts[0].pop("inputs").reshape(-1, self.input.size))
        for index, state in enumerate(parts):
            for name, vectors in state.items():
                if not np.isfinite(vectors).all():
                    raise InvalidInput(f"{name} of layer {index} holds NaN or infinity; expected finite values")
                most = self._fresh[index][name]
                if name == "idle_steps" and not ((vectors >= 0) & (vectors <= most)).all():
                    raise InvalidInput(f"idle_steps of layer {index} is out of range; expected 0 to {most.item()}")

    def encode(self, values: Array) -> Array:
        """Turn a user's [..., inputs] array into what the model takes. Floats are real values, integers codes."""
        if values.ndim == 0 or values.shape[-1] != self.input.size:
            raise InvalidInput(
                f"input has shape {list(values.shape)}; expected {self.input.size} values for each step",
                code="wrong_shape",
            )
        if self.vocabulary and values.dtype.kind in "fiu":
            return self._checked_tokens(values, self.vocabulary).astype(self.input.dtype)
        if self.sample_rate and values.dtype == np.int16:
            return self._from_real(values * np.float32(1 / 32768))
        if values.dtype.kind == "f":
            for port in self._token_ports:
                self._checked_tokens(values[..., self.input_slices[port.name]], port.vocabulary or 0)
            return self._from_real(self._checked_real(values))
        if self.input.quantized and values.dtype == self.input.dtype:
            return values
        expected = ["token ids" if self.vocabulary else "real values (float32)"]
        expected += [f"{self.input.dtype} codes"] * self.input.quantized + ["int16 PCM"] * bool(self.sample_rate)
        raise InvalidInput(f"input is {values.dtype}; expected {' or '.join(expected)}", code="wrong_type")

    def _checked_real(self, values: Array) -> Array:
        with np.errstate(over="ignore"):
            real = values.astype(np.float32, copy=False)
        if not np.isfinite(real).all() and not (np.isfinite(real) | (np.isnan(real) & self.takes_nan)).all():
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
    def _checked_tokens(values: Array, vocabulary: int) -> Array:
        valid = (values >= 0) & (values < vocabulary) & (values == np.floor(values))
        if not valid.all():
            raise InvalidInput(
                f"input holds {values[~valid][0]}; expected whole token ids from 0 to {vocabulary - 1}",
                code="out_of_range",
            )
        return values

    def is_real(self, values: Array) -> bool:
        """Whether input of this type is answered in float32. Only codes are answered in codes."""
        return not (self.input.quantized and values.dtype == self.input.dtype)

    def decode(self, output: Array, real: bool) -> Array:
        """The model's output as the user gets it: float32 where the input was real."""
        return self.output.dequantize(output) if real and self.output.quantized else output

    def describe(self) -> dict[str, Any]:
        return {
            "input": asdict(self.input),
            "output": asdict(self.output),
            "inputs": [port.describe() for port in self.inputs],
            "outputs": [port.describe() for port in self.outputs],
            "sample_rate": self.sample_rate,
            "gives_audio": self.gives_audio,
            "lag": self.lag,
            "window": self.window,
            "vocabulary": self.vocabulary,
            "tokens": list(self.tokens) or None,
            "state_bytes": self.state_bytes,
            "layers": [_describe_layer(*each) for each in zip(self.layers, self.wiring.reads, strict=True)],
        }


def _chain(layers: Sequence[Layer]) -> Wiring:
    for index, (before, after) in enumerate(pairwise(layers), start=1):
        if after.input != before.output:
            raise InvalidModel(
                f"layer {index} ({after.kind}) takes {after.input}; "
                f"expected the output of layer {index - 1} ({before.kind}), {before.output}"
            )
    first, last = layers[0], layers[-1]
    return Wiring(
        input=first.input,
        inputs=(Port("input", (first.input.size,), first.vocabulary if isinstance(first, Embedding) else None),),
        reads=tuple(Wire.of(INPUT + index, layer.input.size) for index, layer in enumerate(layers)),
        result=Wire.of(INPUT + len(layers), last.output.size),
        outputs=(Port("output", (last.output.size,)),),
    )


def _checked_ports(side: str, ports: Sequence[Port], signal: Signal) -> dict[str, slice]:
    slices, size = port_slices(ports), sum(port.size for port in ports)
    if len(slices) != len(ports) or len(ports) > MAX_PORTS or size != signal.size:
        raise InvalidModel(
            f"the {side} ports {[port.name for port in ports][:8]} hold {size} values; "
            f"expected up to {MAX_PORTS} with different names, and {signal.size} values"
        )
    return slices


def _describe_layer(layer: Layer, wire: Wire) -> dict[str, Any]:
    params = {name: value for name, value in layer.params.items() if value is not None}
    params = {name: list(value) if isinstance(value, tuple) else value for name, value in params.items()}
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
        # The layers that it reads, with -1 for the model's input
        "reads": [source - FIRST_LAYER for source in wire.sources if source != CONSTANT],
    }
