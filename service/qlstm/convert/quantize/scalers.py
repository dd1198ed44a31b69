"""Takes the scalers that an exporter folded into a model's first and last matrices out again, as float layers.

One int8 scale cannot hold both degrees and pascals, nor a value far from zero that varies little.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from qlstm.convert.quantize.precisions import has_matrices
from qlstm.convert.quantize.rebuild import Rebuilt
from qlstm.convert.quantize.rounding import input_matrices
from qlstm.convert.quantize.streams import Spread, sweeps, without_window
from qlstm.model import Array, FloatDense, FloatLstm, Layer, Map, Model, Tensor, gate_names
from qlstm.model.draft import Draft
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, constant_labels, labels_of

Spreads = Mapping[int, Spread]  # by the index of a layer

_UNEVEN = 4  # the largest value's size over the smallest one's spread
_LEAST_EFFECT = 1 / 16  # of the median input's; one that was still in the samples may not stay so


def uneven_ends(model: Model, streams: Sequence[Array]) -> tuple[Spreads, Spreads]:
    """What the first matrices read and what the last ones give, where one scale would not suit all of it."""
    inputs, outputs = ({index: Spread() for index in ends} for ends in (_first_layers(model), _last_layers(model)))
    for values, _ in sweeps(*without_window(model, streams), None):
        for index, spread in inputs.items():
            spread.add(model.wiring.reads[index].read(values, "float32"))
        for index, spread in outputs.items():
            spread.add(values[FIRST_LAYER + index])
    return _uneven(inputs), _uneven(outputs)


def _uneven(spreads: Spreads) -> Spreads:
    return {
        index: each
        for index, each in spreads.items()
        if (each.mean**2 + each.variance).max() > _UNEVEN**2 * each.variance[each.variance > 0].min(initial=np.inf)
    }


def _first_layers(model: Model) -> list[int]:
    """The LSTM and dense layers that read something that has passed through no matrix."""
    behind: set[int] = set()
    for source, (layer, wire) in enumerate(zip(model.layers, model.wiring.reads, strict=True), FIRST_LAYER):
        if has_matrices(layer) or behind.intersection(wire.sources):
            behind.add(source)
    unmixed = [index for index, wire in enumerate(model.wiring.reads) if set(wire.sources) - {CONSTANT, *behind}]
    return [index for index in unmixed if input_matrices(model.layers[index])]


def _last_layers(model: Model) -> list[int]:
    """The dense layers with no bound on their values, and only elementwise operators between them and an output."""
    ending, found = set(model.wiring.result.sources), []
    for index, layer in reversed(list(enumerate(model.layers))):
        if FIRST_LAYER + index not in ending:
            continue
        if isinstance(layer, Map):
            ending.update(model.wiring.reads[index].sources)
        elif isinstance(layer, FloatDense) and layer.activation in ("none", "relu"):
            found.append(index)
    return found


def with_scalers(model: Model, inputs: Spreads, outputs: Spreads) -> tuple[Rebuilt, list[int]]:
    """The same function, in which those layers read and give standardised values, and where each layer now is."""
    draft = Draft.of(model)
    sources, ends = list(draft.layers), list(draft.layers)
    for index, spread in inputs.items():
        _standardise_input(draft, FIRST_LAYER + index, spread)
    for index, spread in outputs.items():
        ends[index] = _standardise_output(draft, FIRST_LAYER + index, spread)
    scaled = draft.model(model.sample_rate, model.lag).with_window(model.window)
    places = {source: place for place, source in enumerate(draft.order())}
    return Rebuilt(scaled, [places[source] for source in ends]), [places[source] for source in sources]


def _mapped(draft: Draft, function: str, labels: Array, constants: Array) -> Array:
    return draft.add(Map, np.stack([labels, constant_labels(constants)], axis=1), len(labels), function=function)


def _real(layer: Layer) -> dict[str, Array]:
    return {name: tensor.real().astype(np.float64) for name, tensor in layer.tensors.items()}


def _holding(layer: Layer, real: Mapping[str, Array]) -> Layer:
    return replace(layer, tensors={name: Tensor(values.astype(np.float32)) for name, values in real.items()})


def _standardise_input(draft: Draft, source: int, spread: Spread) -> None:
    layer = draft.layers[source]
    real, mean, biases = _real(layer), spread.mean.astype(np.float32), {"weights": "bias"}
    if isinstance(layer, FloatLstm):
        biases = {gate_names(gate).input_weights: gate_names(gate).bias for gate in layer.gates}
        if layer.layer_norm:  # whose bias comes after the norm, and so cannot undo a shift
            mean = np.zeros_like(mean)
    sizes = np.sqrt(spread.variance + np.square(spread.mean - mean))
    columns = np.linalg.norm(np.concatenate([real[name] for name in biases]), axis=0)
    least = _LEAST_EFFECT * np.median(columns * sizes) / np.where(columns > 0, columns, np.inf)
    sizes = _usable(np.maximum(sizes, least), 1)
    for matrix, bias in biases.items():
        real[bias] = real.get(bias, 0) + real[matrix] @ mean
        real[matrix] = real[matrix] * sizes
    draft.layers[source] = _holding(layer, real)
    draft.reads[source] = _mapped(draft, "Div", _mapped(draft, "Sub", draft.reads[source], mean), sizes)


def _standardise_output(draft: Draft, source: int, spread: Spread) -> int:
    """Gives the source that now has the layer's values."""
    layer = draft.layers[source]
    real, labels = _real(layer), labels_of(source, layer.output.size)
    # A ReLU commutes with a factor, but not with a shift.
    mean = spread.mean.astype(np.float32) * (layer.params["activation"] == "none")
    sizes = np.sqrt(spread.variance + np.square(spread.mean - mean))
    sizes = _usable(sizes, sizes[sizes > 0].min())
    real = {"weights": real["weights"] / sizes[:, None], "bias": (real.get("bias", 0) - mean) / sizes}
    draft.layers[source] = _holding(layer, real)
    scaled = _mapped(draft, "Mul", labels, sizes)
    restored, (multiplier, adder) = _mapped(draft, "Add", scaled, mean), list(draft.layers)[-2:]
    own = draft.reads[multiplier]
    draft.substitute(labels, restored)
    draft.reads[multiplier] = own
    return adder


def _usable(sizes: Array, otherwise: float) -> Array:
    return np.where(sizes > 0, sizes, otherwise).astype(np.float32)
