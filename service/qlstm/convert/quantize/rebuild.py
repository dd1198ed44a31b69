"""Puts other layers in place of a model's, and converts between real values and codes wherever the two meet."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qlstm.convert.quantize.histogram import Range
from qlstm.model import Array, Dequantize, Layer, Model, Quantize, Signal, Tensor
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, INPUT, Wire, labels_of

# From a layer's index and the signal in which its input arrives, to the layers that take its place, one after another.
Form = Callable[[int, Signal], Sequence[Layer]]


class Rebuilt(NamedTuple):
    model: Model
    ends: list[int]  # for each layer of the original, the index of the one that now gives its output


def rebuild(model: Model, form: Form, usual: Mapping[int, Range]) -> Rebuilt:
    """`usual` has, by a layer's index, the range of what it reads on nearly all steps."""
    return _Builder(model).build(form, usual)


def readers(model: Model, source: int) -> list[int]:
    """The indices of the layers that read a source. The model's output counts as one more layer, after the last."""
    return [index for index, wire in enumerate((*model.wiring.reads, model.wiring.result)) if source in wire.sources]


def same_values(one: Wire, other: Wire) -> bool:
    return one.size == other.size and one.sources == other.sources and bool((one.labels == other.labels).all())


def _quantize(codes: Signal, usual: Range | None) -> Quantize:
    low, high = codes.real_range
    tensors = {}
    if usual and (usual[0] < low or usual[1] > high):
        tensors["usual_range"] = Tensor(np.array(usual, np.float32))
    return Quantize(input=Signal(codes.size), output=codes, tensors=tensors)


class _Builder:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._layers: list[Layer] = []
        self._reads: list[Wire] = []
        self._signals = [Signal(1), model.input]  # by new source
        self._moved = [CONSTANT, INPUT]  # the new source for each old one
        self._conversions: dict[tuple[bytes, Signal], int] = {}

    def build(self, form: Form, usual: Mapping[int, Range]) -> Rebuilt:
        model, loops = self._model, {}
        for index, wire in enumerate(model.wiring.reads):
            if wire.sources[-1] >= len(self._moved):  # a state, which reads a layer that is still to come
                loops[len(self._layers)] = wire
                self._moved.append(self._place(model.layers[index], wire))
                continue
            first, *rest = form(index, self._arriving(wire))
            if first.input.quantized and self._is_all_input(wire):
                self._signals[INPUT] = first.input  # The model then takes codes as well as real values.
            source = self._place(first, self._brought(wire, first.input, usual.get(index)))
            for layer in rest:
                source = self._place(layer, Wire.of(source, layer.input.size))
            self._moved.append(source)
        for place, wire in loops.items():
            self._reads[place] = self._brought(wire, Signal(wire.size))
        result = self._brought(model.wiring.result, self._arriving(model.wiring.result))
        wiring = replace(model.wiring, input=self._signals[INPUT], reads=tuple(self._reads), result=result)
        ends = [source - FIRST_LAYER for source in self._moved[FIRST_LAYER:]]
        return Rebuilt(model.changed(self._layers, wiring=wiring), ends)

    def _is_all_input(self, wire: Wire) -> bool:
        """Whether the wire is the model's one port of real values, and nothing reads that in another way."""
        model, wires = self._model, (*self._model.wiring.reads, self._model.wiring.result)
        alone = model.whole_source(wire) == INPUT and sum(INPUT in each.sources for each in wires) == 1
        return alone and len(model.inputs) == 1 and not model.vocabulary

    def _place(self, layer: Layer, wire: Wire) -> int:
        self._layers.append(layer)
        self._reads.append(wire)
        self._signals.append(layer.output)
        return len(self._signals) - 1

    def _arriving(self, wire: Wire) -> Signal:
        """Codes, if all that the wire reads are codes of one kind."""
        signals = {replace(self._signals[self._moved[source]], size=wire.size) for source in wire.sources}
        return signals.pop() if len(signals) == 1 and next(iter(signals)).quantized else Signal(wire.size)

    def _converted(self, conversion: Layer, labels: Array) -> int:
        key = labels.tobytes(), conversion.output
        if key not in self._conversions:
            self._conversions[key] = self._place(conversion, Wire(labels))
        return self._conversions[key]

    def _brought(self, wire: Wire, wanted: Signal, usual: Range | None = None) -> Wire:
        """The new wire that brings an old one's values as `wanted`."""
        as_codes = wanted.quantized and wanted == self._arriving(wire)
        labels = wire.labels.copy()
        for old, places, elements in wire.parts:
            source = self._moved[old]
            if (signal := self._signals[source]).quantized and not as_codes:
                dequantize = Dequantize(input=signal, output=Signal(signal.size))
                source = self._converted(dequantize, labels_of(source, signal.size))
            labels[places] = (source << 32) + elements
        if wanted.quantized and not as_codes:
            return Wire.of(self._converted(_quantize(wanted, usual), labels), wire.size)
        return Wire(labels)
