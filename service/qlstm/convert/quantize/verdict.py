"""How far a converted model is from its source, for each layer and each output. docs/quantize.md gives the rules."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qlstm import reference
from qlstm.convert.quantize.precisions import has_matrices
from qlstm.convert.quantize.rebuild import Rebuilt
from qlstm.convert.quantize.speech import WordErrors, search_layers, word_errors
from qlstm.convert.quantize.streams import Spread, pieces
from qlstm.model import Array, FloatSoftmax, Layer, Model, Port, Signal
from qlstm.model.clipping import count_clipped_input
from qlstm.model.wiring import FIRST_LAYER

_MAX_ROWS = 24  # a longer report shows only the layers that have matrices
_FLOAT_NOISE = 2.0**-20  # of a value's mean; float32 itself is only about ten times finer
_MANY_SHARES = 9
_LEAST_SHARE_SPREAD = 0.05  # at 20 dB this allows an error of 0.005, which is about one int8 code
_MAX_FORECAST_PAIRS = 1 << 20  # of an input and an output
_FORECAST_CORRELATION = 0.9
_FORECAST_CHANGES = 3  # at 20 dB, rounding then adds under a tenth to the squared error of repeating the last reading


def _decibels(signal: Array, error: Array) -> Array:
    with np.errstate(all="ignore"):
        return np.where(error == 0, math.inf, 10 * np.log10(signal / error))


class _Difference:
    """For each value of a signal: how the source's varies, and how far the converted model's is from it."""

    def __init__(self, size: int) -> None:
        self.source, self._squares, self.largest = Spread(), np.zeros(size), np.zeros(size)

    def add(self, expected: Array, found: Array) -> None:
        error = np.nan_to_num(np.abs(found.astype(np.float64) - expected), nan=math.inf, posinf=math.inf)
        self.source.add(expected)
        self._squares += np.square(error).sum(axis=(0, 1))
        self.largest = np.maximum(self.largest, error.max(axis=(0, 1)))

    @property
    def mean_square(self) -> Array:
        return self._squares / self.source.count


class _Forecasts:
    """Finds the outputs that follow an input, and how far off repeating that input's last reading would be."""

    def __init__(self, model: Model) -> None:
        self._inputs, self._pairs = Spread(), 0
        self._products, self._changes = np.zeros((model.input.size, model.output.size)), np.zeros(model.input.size)

    def add(self, inputs: Array, outputs: Array) -> None:
        self._inputs.add(inputs)
        self._products += np.tensordot(inputs.astype(np.float64), outputs.astype(np.float64), ((0, 1), (0, 1)))
        changes = np.diff(inputs.astype(np.float64), axis=1)
        self._changes += np.square(changes).sum(axis=(0, 1))
        self._pairs += changes[..., 0].size

    def repeating_error(self, outputs: Spread) -> Array:
        """As a mean square in each output's own unit; infinite for an output that is no forecast."""
        inputs = self._inputs
        with np.errstate(all="ignore"):
            covariance = self._products / inputs.count - np.outer(inputs.mean, outputs.mean)
            likeness = np.abs(covariance) / np.sqrt(np.outer(inputs.variance, outputs.variance))
            likeness = np.nan_to_num(likeness, posinf=0)
            error = (self._changes / self._pairs / inputs.variance)[likeness.argmax(axis=0)] * outputs.variance
        return np.where((likeness.max(axis=0) >= _FORECAST_CORRELATION) & (error > 0), error, math.inf)


@dataclass(frozen=True)
class LayerError:
    """How far one layer's output is from the source model's. It includes what the layers before it passed on."""

    kind: str
    precision: str
    snr: float  # in dB
    largest: float
    shown: bool


@dataclass(frozen=True)
class OutputError:
    name: str
    snr: float  # in dB
    largest: float
    forecast: bool = False  # whether it was judged against the change from step to step


@dataclass(frozen=True)
class Errors:
    layers: Sequence[LayerError]
    outputs: Sequence[OutputError]  # the worst first
    clipped: int  # values, as a server would count them
    words: WordErrors | None = None  # A recogniser has these in place of `outputs`.

    @property
    def worst(self) -> float:
        return self.outputs[0].snr if self.outputs else math.inf

    @property
    def overall(self) -> float:
        """In dB, with every output's error as a share of its own signal. It is steadier than the worst."""
        with np.errstate(all="ignore"):
            return float(-10 * np.log10(np.mean(10 ** (np.array([each.snr for each in self.outputs]) / -10))))


def measure(model: Model, rebuilt: Rebuilt, streams: Sequence[Array], progress: bool = False) -> Errors:
    """Runs both models on encoded `streams`, as they are served."""
    converted, ends = rebuilt
    layers, output = [_Difference(layer.output.size) for layer in model.layers], _Difference(model.output.size)
    may_forecast = not model.sample_rate and model.input.size * model.output.size <= _MAX_FORECAST_PAIRS
    forecasts, states, new_states = _Forecasts(model) if may_forecast else None, None, None
    clipped = 0
    ids: list[list[Array]] = []  # For each batch of streams, both models' tokens in each piece
    with np.errstate(all="ignore"):
        for fresh, batch in pieces(model, streams, "Measuring" if progress else None):
            expected, states = reference.advance(model, batch, None if fresh else states)
            found, new_states = reference.advance(converted, converted.encode(batch), None if fresh else new_states)
            clipped += int(
                count_clipped_input(converted, batch).sum() + reference.count_clipped(converted, found).sum()
            )
            for each, values, end in zip(layers, expected[FIRST_LAYER:], ends, strict=True):
                each.add(values, _real(found[FIRST_LAYER + end], converted.layers[end].output))
            wanted = model.wiring.result.read(expected, "float32")
            output.add(wanted, _real(converted.wiring.result.read(found, converted.output.dtype), converted.output))
            if forecasts:
                forecasts.add(batch, wanted)
            if model.tokens:
                ids += [[]] * fresh
                ids[-1].append(np.stack([wanted, converted.wiring.result.read(found, "float32")]).astype(int))
    searching = search_layers(model)  # After one token that differs, these compute something else.
    rows = [
        LayerError(
            layer.kind,
            _precision(converted, end, layer),
            float(_decibels(each.source.variance.sum(), each.mean_square.sum())),
            float(each.largest.max()),
            shown=(len(ends) <= _MAX_ROWS or has_matrices(layer)) and index not in searching,
        )
        for index, (layer, end, each) in enumerate(zip(model.layers, ends, layers, strict=True))
    ]
    if model.tokens:
        counts = [word_errors(model, *np.concatenate(each, axis=2)) for each in ids]
        return Errors(rows, [], clipped, WordErrors(*map(sum, zip(*counts, strict=True))))
    repeating = forecasts.repeating_error(output.source) if forecasts else np.full(model.output.size, math.inf)
    return Errors(rows, sorted(_judge(model, output, repeating), key=lambda each: each.snr), clipped)


def _precision(converted: Model, end: int, source: Layer) -> str:
    """That of the layer which holds the source layer's matrices, since a scaler may follow it."""
    while has_matrices(source) and not has_matrices(converted.layers[end]):
        end = converted.wiring.reads[end].sources[-1] - FIRST_LAYER
    return converted.layers[end].precision


def _real(values: Array, signal: Signal) -> Array:
    return signal.dequantize(values) if signal.quantized else values


def _judge(model: Model, output: _Difference, repeating: Array) -> list[OutputError]:
    variance, means, errors = output.source.variance, output.source.mean, output.mean_square
    least = np.maximum(np.square(_FLOAT_NOISE * means), _are_shares(model) * _LEAST_SHARE_SPREAD**2)
    changes = _FORECAST_CHANGES**2 * repeating
    signals, judged = np.maximum(np.minimum(variance, changes), least), []
    for port in model.outputs:
        part = model.output_slices[port.name]
        if model.gives_audio:  # whose values are one signal at different times
            snr = _decibels(variance[part].mean() + means[part].var(), errors[part].mean())
            judged.append(OutputError(_name(model, port), float(snr), float(output.largest[part].max())))
            continue
        if (varies := variance[part] > 0).any():  # A constant has no signal of its own, so it borrows the least one.
            signals[part] = np.where(varies, signals[part], signals[part][varies].min())
        columns = _decibels(signals[part], errors[part]), output.largest[part], (changes == signals)[part]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        judged += [OutputError(_name(model, port, index), *row) for index, row in enumerate(rows)]
    return judged


def _name(model: Model, port: Port, index: int | None = None) -> str:
    name = "output" if len(model.outputs) == 1 else f"output {port.name}"
    return name if index is None or port.size == 1 else f"{name}[{index}]"


def _are_shares(model: Model) -> Array:
    """Which outputs are one of many values from 0 to 1, such as a mask's bins or a classifier's probabilities."""
    shares = np.zeros(model.output.size, bool)
    for source, places, _ in model.wiring.result.parts:
        if source >= FIRST_LAYER and len(places) >= _MANY_SHARES:
            shares[places] = _gives_shares(model.layers[source - FIRST_LAYER])
    return shares


def _gives_shares(layer: Layer) -> bool:
    if isinstance(layer, FloatSoftmax):
        return not layer.log
    function = layer.params.get("function", layer.params.get("activation"))
    return function in ("sigmoid", "Sigmoid") and layer.kind not in ("lstm", "rnn")
