"""A model while it is being built or rewritten: layers in any order, on labels."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qlstm.errors import InvalidModel
from qlstm.model.graph_layers import State
from qlstm.model.layer import Layer
from qlstm.model.model import Model
from qlstm.model.signal import Array, Signal
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, INPUT, Port, Wire, Wiring, element_of, labels_of, source_of


class Draft:
    """`layers` and `reads` are by source. Change them freely: `model` sorts the layers, and drops those unused."""

    def __init__(self) -> None:
        self.inputs: dict[Port, Array] = {}  # each port's labels, which need not follow the port's before it
        self.input_type = Signal(1)  # of every port; its size means nothing
        self.layers: dict[int, Layer] = {}
        self.reads: dict[int, Array] = {}
        self.outputs: dict[str, Array] = {}  # labels in the port's shape
        self._next_source, self._next_input = FIRST_LAYER, 0

    @classmethod
    def of(cls, model: Model) -> "Draft":
        """Layer k has the source FIRST_LAYER + k here too."""
        draft = cls()
        draft.input_type = model.input
        for port in model.inputs:
            draft.add_input(port)
        for layer, wire in zip(model.layers, model.wiring.reads, strict=True):
            draft.place(layer, wire.labels)
        draft.outputs = model.split_output(model.wiring.result.labels)
        return draft

    def add_input(self, port: Port) -> Array:
        self.inputs[port] = labels_of(INPUT, port.size) + self._next_input
        self._next_input += port.size
        return self.inputs[port].reshape(port.shape)

    def place(self, layer: Layer, reads: Array) -> Array:
        """Adds a layer, and gives the labels of its output."""
        source, self._next_source = self._next_source, self._next_source + 1
        self.layers[source], self.reads[source] = layer, np.array(reads, np.int64).ravel()
        return labels_of(source, layer.output.size)

    def add(self, kind: type[Layer], reads: Array, outputs: int, /, **fields: Any) -> Array:
        """Adds a layer whose signals are float32 or, where it only moves codes, those that it reads."""
        signal = self.signal(reads)
        signal = signal if signal.quantized else Signal(reads.size)
        return self.place(kind(input=signal, output=replace(signal, size=outputs), **fields), reads)

    def signal(self, labels: Array) -> Signal:
        source = int(source_of(labels.max()))
        found = self.input_type if source == INPUT else Signal(1) if source == CONSTANT else self.layers[source].output
        return replace(found, size=labels.size)

    def substitute(self, old: Array, new: Array) -> None:
        """Makes every layer and output read `new` where it read `old`, label for label."""
        order = np.argsort(old, axis=None)
        old, new = old.ravel()[order], new.ravel()[order]

        def changed(labels: Array) -> Array:
            if not ((labels >= old[0]) & (labels <= old[-1])).any():
                return labels
            places = np.searchsorted(old, labels).clip(max=len(old) - 1)
            return np.where(old[places] == labels, new[places], labels)

        self.reads = {source: changed(labels) for source, labels in self.reads.items()}
        self.outputs = {name: changed(labels) for name, labels in self.outputs.items()}

    def needs(self, labels: Array) -> set[int]:
        """The layers that these labels depend on, in this step or through state."""
        found: set[int] = set()
        waiting = _layers_in(labels)
        while waiting:
            found.add(source := waiting.pop())
            waiting |= _layers_in(self.reads[source]) - found
        return found

    def prune(self) -> None:
        """Drops the layers that no output depends on."""
        used = self.needs(self._result())
        self.layers = {source: layer for source, layer in self.layers.items() if source in used}
        self.reads = {source: self.reads[source] for source in self.layers}

    def order(self) -> list[int]:
        """The layers' sources, each after those that it reads. A loop is opened at a State."""
        waiting = {source: _layers_in(labels) for source, labels in self.reads.items()}
        placed: dict[int, None] = {}
        while waiting:
            ready = next((source for source, needs in waiting.items() if needs <= placed.keys()), None)
            ready = ready or next((source for source in waiting if isinstance(self.layers[source], State)), None)
            if ready is None:
                raise InvalidModel("some layers read each other in a circle; expected a state on every loop")
            del waiting[ready]
            placed[ready] = None
        return list(placed)

    def model(self, sample_rate: int | None = None, lag: int = 0, tokens: Sequence[str] = ()) -> Model:
        if not self.inputs or not self.outputs:
            raise InvalidModel(f"the model has no {'output' if self.inputs else 'input'}; expected at least one")
        self.prune()
        order = self.order()
        sources = np.arange(self._next_source)
        sources[order] = FIRST_LAYER + np.arange(len(order))
        size = sum(port.size for port in self.inputs)
        places = np.full(self._next_input, size)  # past the end, for a port that was taken out
        places[element_of(np.concatenate(list(self.inputs.values())))] = np.arange(size)

        def wire(labels: Array) -> Wire:
            source, elements = source_of(labels), element_of(labels)
            elements[source == INPUT] = places[elements[source == INPUT]]
            return Wire((sources[source] << 32) + elements)

        wiring = Wiring(
            input=replace(self.input_type, size=size),
            inputs=tuple(self.inputs),
            reads=tuple(wire(self.reads[source]) for source in order),
            result=wire(self._result()),
            outputs=tuple(Port(name, labels.shape or (1,)) for name, labels in self.outputs.items()),
        )
        return Model([self.layers[source] for source in order], sample_rate, wiring=wiring, lag=lag, tokens=tokens)

    def _result(self) -> Array:
        return np.concatenate([labels.ravel() for labels in self.outputs.values()])


def _layers_in(labels: Array) -> set[int]:
    return set(np.flatnonzero(np.bincount(source_of(labels))).tolist()) - {CONSTANT, INPUT}
