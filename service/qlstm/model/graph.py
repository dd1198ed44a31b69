"""Joins converted models and single layers into one model, in Python. docs/graphs.md has examples."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qlstm.errors import InvalidModel
from qlstm.model.draft import Draft
from qlstm.model.float_layers import Embedding
from qlstm.model.graph_layers import Fourier, Map, OverlapAdd, Reduce, State
from qlstm.model.layer import Layer
from qlstm.model.lstm import Lstm
from qlstm.model.model import Model
from qlstm.model.moving_layers import Context, Dequantize, Quantize
from qlstm.model.operators import OPERATORS
from qlstm.model.signal import Array, Signal, Tensor, checked_choice
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, Port, Wire, constant_labels, source_of


@dataclass(frozen=True, eq=False)
class Value:
    """An array of one step's real values. Indexing, reshaping and transposing it cost nothing when the model runs."""

    graph: "Graph"
    labels: Array

    __array_ufunc__ = None  # so that `array * value` comes here

    @property
    def shape(self) -> tuple[int, ...]:
        return self.labels.shape

    def __getitem__(self, index: Any) -> "Value":
        return Value(self.graph, np.asarray(self.labels[index]))

    def reshape(self, *shape: int) -> "Value":
        return Value(self.graph, self.labels.reshape(shape))

    def transpose(self, *axes: int) -> "Value":
        return Value(self.graph, self.labels.transpose(*axes))

    def __add__(self, other: "Operand") -> "Value":
        return self.graph.map("Add", self, other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.graph.map("Sub", self, other)

    def __rsub__(self, other: "Operand") -> "Value":
        return self.graph.map("Sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self.graph.map("Mul", self, other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.graph.map("Div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Value":
        return self.graph.map("Div", other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand = Value | ArrayLike


class Graph:
    """Describes one step of a model: name its inputs, compute with them, name its outputs, and call `model`."""

    def __init__(self) -> None:
        self._draft = Draft()
        self._unfed: set[int] = set()

    def input(self, name: str, *shape: int, vocabulary: int | None = None) -> Value:
        return Value(self, self._draft.add_input(Port(name, shape, vocabulary)))

    def output(self, name: str, value: Value) -> None:
        if name in self._draft.outputs:
            raise InvalidModel(f"there is an output {name!r} already; expected another name")
        self._draft.outputs[name] = self._labels(value)

    def model(self, sample_rate: int | None = None, lag: int = 0, tokens: Sequence[str] = ()) -> Model:
        """`lag` is how many samples an audio model's output is behind. With `tokens`, that output is their ids."""
        if self._unfed:
            raise InvalidModel("a state has no value for the next step; expected a call of `keep` for each")
        return self._draft.model(sample_rate, lag, tokens)

    def apply(self, part: Model | Layer, *inputs: Operand, idle_steps: int = 0) -> Value:
        """Runs a model or a layer, with state of its own, on `inputs` one after another. Gives its output vector.

        Its state stays fresh in a session's first `idle_steps`, whose output means nothing.
        """
        model, draft = part if isinstance(part, Model) else Model([part]), self._draft
        if model.window:
            raise InvalidModel("the model has a window; expected none. Give the joined model one, with `with_window`")
        given = np.concatenate([self._labels(value).ravel() for value in inputs])
        if given.size != model.input.size:
            raise InvalidModel(f"the inputs hold {given.size} values; expected the {model.input.size} of {part!r:.40}")
        if model.input.quantized:
            given = draft.place(Quantize(input=Signal(given.size), output=model.input), given)
        layers = [_idling(_on_real_ids(layer), idle_steps) for layer in model.layers]
        values = [given, given, *(draft.place(layer, given) for layer in layers)]

        def moved(wire: Wire) -> Array:
            labels = wire.labels.copy()
            for source, places, elements in wire.parts:
                if source != CONSTANT:
                    labels[places] = values[source][elements]
            return labels

        for layer, placed, wire in zip(layers, values[FIRST_LAYER:], model.wiring.reads, strict=True):
            reads = Value(self, moved(wire))
            if idle_steps and isinstance(layer, State):
                reads = self.map("Where", self.after(idle_steps), reads, layer.fresh_state()["value"])
            draft.reads[int(source_of(placed[0]))] = reads.labels
        result = moved(model.wiring.result)
        if model.output.quantized:
            result = draft.place(Dequantize(input=model.output, output=Signal(result.size)), result)
        return Value(self, result)

    def map(self, function: str, *operands: Operand, **options: float) -> Value:
        """An elementwise operator of `OPERATORS`, with NumPy's broadcasting."""
        names = OPERATORS[checked_choice("function", function, tuple(OPERATORS))].operands
        rest = {name: options.pop(name, default) for name, default in list(names.items())[len(operands) :]}
        defaults = [value for value in rest.values() if value is not None]
        if options or len(operands) + len(defaults) != len(names):
            raise InvalidModel(f"{function} was given other operands; expected {', '.join(names)}")
        reads = np.stack(np.broadcast_arrays(*map(self._labels, [*operands, *defaults])), axis=-1)
        return self._add(Map, reads, reads.shape[:-1], function=function)

    def reduce(self, function: str, value: Value, axis: int = -1) -> Value:
        """The sum ("Add"), product ("Mul"), "Max" or "Min" along an axis, which stays with size 1."""
        reads = np.moveaxis(self._labels(value), axis, -1)
        result = self._add(Reduce, reads, reads.shape[:-1], function=function)
        return Value(self, np.expand_dims(result.labels, axis))

    def argmax(self, value: Value) -> Value:
        """The place of the first largest value along the last axis, which stays with size 1."""
        largest, count = self.reduce("Max", value), value.shape[-1]
        places = self.map("Where", self.map("Less", value, largest), count, np.arange(count))
        return self.reduce("Min", places) + largest * 0  # The last term lets NaN and infinity fail the step.

    def after(self, steps: int) -> Value:
        """One value, which is 0 in a session's first `steps` steps and 1 from then on."""
        return self._add(Context, constant_labels([1]), (steps + 1,))[:1]

    def concatenate(self, values: Sequence[Operand], axis: int = -1) -> Value:
        return Value(self, np.concatenate([self._labels(value) for value in values], axis))

    def state(self, fresh: ArrayLike) -> Value:
        """What `keep` was given in the step before, and `fresh` in a session's first."""
        labels = constant_labels(fresh)
        state = self._add(State, labels, labels.shape, tensors={"fresh": Tensor(np.float32(fresh).ravel())})  # type: ignore[arg-type]
        self._unfed.add(int(source_of(state.labels.max())))
        return state

    def keep(self, state: Value, value: Operand) -> None:
        source = int(source_of(self._labels(state).max()))
        if source not in self._unfed or state.labels.size != self._draft.layers[source].output.size:
            raise InvalidModel("`keep` was given no state, or one a second time; expected what `state` returned")
        self._unfed.remove(source)
        self._draft.reads[source][state.labels.ravel() - (source << 32)] = np.broadcast_to(
            self._labels(value), state.shape
        ).ravel()

    def window(self, value: Value, size: int) -> Value:
        """The latest `size` values of this step and those before it, with zeros before the first."""
        return self._add(Context, self._labels(value), (size,))

    def overlap_add(self, block: Value, hop: int) -> Value:
        return self._add(OverlapAdd, self._labels(block), (hop,))

    def rfft(self, value: Value) -> Value:
        """From [..., points] to [..., bins, 2], whose last axis is real and imaginary."""
        *rows, points = value.shape
        return self._add(Fourier, self._labels(value), (*rows, points // 2 + 1, 2), points=points)

    def irfft(self, spectrum: Value, points: int) -> Value:
        return self._add(Fourier, self._labels(spectrum), (*spectrum.shape[:-2], points), points=points, inverse=True)

    def stft(self, samples: Value, points: int, window: ArrayLike | None = None) -> Value:
        """The spectrum [bins, 2] of the latest `points` samples. The hop is the size of `samples`."""
        block = self.window(samples, points)
        return self.rfft(block if window is None else block * window)

    def istft(self, spectrum: Value, points: int, hop: int, window: ArrayLike | None = None) -> Value:
        """The next `hop` samples, which lag those of `stft` by `points - hop`. Nothing is divided by the windows."""
        block = self.irfft(spectrum.reshape(-1, 2), points)
        return self.overlap_add(block if window is None else block * window, hop)

    def _add(self, kind: type[Layer], reads: Array, shape: tuple[int, ...], **fields: Any) -> Value:
        return Value(self, self._draft.add(kind, reads, int(np.prod(shape)), **fields).reshape(shape))

    def _labels(self, value: Operand) -> Array:
        if not isinstance(value, Value):
            return constant_labels(value)
        if value.graph is not self:
            raise InvalidModel("found a value of another graph; expected one of this graph")
        return value.labels


def _idling(layer: Layer, steps: int) -> Layer:
    if not steps or isinstance(layer, State) or not layer.fresh_state():
        return layer
    if not isinstance(layer, Lstm):
        raise InvalidModel(f"a {layer.kind} layer cannot wait for a look-ahead; expected lstm and state layers only")
    return replace(layer, idle_steps=steps)


def _on_real_ids(layer: Layer) -> Layer:
    """A graph's values are all real, token ids too."""
    return replace(layer, input=Signal(layer.input.size)) if isinstance(layer, Embedding) else layer
