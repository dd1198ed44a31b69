"""Runs streams through a float model and picks the range of every value that int8 layers hold."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from qlstm import reference
from qlstm.convert.quantize.histogram import Histogram, Range
from qlstm.convert.quantize.integer_forms import has_integer_form
from qlstm.convert.quantize.lstm_trials import Excerpts, cell_range, input_range
from qlstm.convert.quantize.streams import (
    check_finite,
    count_steps,
    encode_streams,
    is_constant,
    sweeps,
    without_window,
)
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import Array, FloatDense, FloatLstm, Layer, Model
from qlstm.model.wiring import FIRST_LAYER

FORMAT_VERSION = 1
MIN_STEPS = 64
_UNUSUAL_STEPS = 0.001  # the share of them that has values above the usual range, and the share with values below it

_Histograms = defaultdict[str, Histogram]


@dataclass(frozen=True)
class Ranges:
    """For each layer of the model that was calibrated, its kind and the (low, high) of its named values."""

    kinds: tuple[str, ...]
    layers: tuple[Mapping[str, Range], ...]

    def to_dict(self) -> dict[str, Any]:
        layers = [
            {"kind": kind, "ranges": {name: list(bounds) for name, bounds in ranges.items()}}
            for kind, ranges in zip(self.kinds, self.layers, strict=True)
        ]
        return {"format": FORMAT_VERSION, "layers": layers}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        if data.get("format") != FORMAT_VERSION:
            raise InvalidInput(f"the ranges have format {data.get('format')!r}; expected {FORMAT_VERSION}")
        try:
            kinds = tuple(entry["kind"] for entry in data["layers"])
            layers = tuple(
                {name: _checked_range(*bounds) for name, bounds in entry["ranges"].items()} for entry in data["layers"]
            )
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise InvalidInput(f"the ranges are malformed ({type(error).__name__}: {error})") from None
        return cls(kinds, layers)


def _checked_range(low: float, high: float) -> Range:
    if not -math.inf < low <= 0 <= high < math.inf:
        raise ValueError(f"found the range {low} to {high}; expected a finite one that holds 0")
    return float(low), float(high)


def has_integer_layers(model: Model) -> bool:
    return any(layer.input.quantized or layer.output.quantized for layer in model.layers)


def calibrate(model: Model, streams: Sequence[Array], progress: bool = False) -> Ranges:
    """Measure a float model on `streams`, each [T, I] and each run from a fresh state."""
    streams = encode_streams(model, streams)
    if has_integer_layers(model):
        raise InvalidModel("the model already has int8 layers; expected a float model to calibrate")
    check_variety(streams)
    model, streams = without_window(model, streams)
    layers = {index: layer for index, layer in enumerate(model.layers) if has_integer_form(layer)}
    seen: dict[int, _Histograms] = {index: defaultdict(Histogram) for index in layers}
    excerpts = {index: Excerpts(model, index) for index, layer in layers.items() if isinstance(layer, FloatLstm)}
    step_extremes: dict[int, list[Array]] = {index: [] for index in layers}
    for values, states in sweeps(model, streams, "Calibrating" if progress else None):
        for index, layer in layers.items():
            input = model.wiring.reads[index].read(values, "float32")
            check_finite(input, f"layer {index} ({layer.kind}) reads")
            seen[index]["input"].add(input)
            step_extremes[index].append(np.stack([input.min(axis=2).ravel(), input.max(axis=2).ravel()]))
            seen[index]["output"].add(values[FIRST_LAYER + index])
            with np.errstate(all="ignore"):
                _observe(layer, input, states[index], seen[index])
        for each in excerpts.values():
            each.add(values)
    picked = {index: _pick(model, index, seen[index], excerpts.get(index)) for index in layers}
    for index, extremes in step_extremes.items():
        picked[index]["usual_input"] = _usual_range(*np.hstack(extremes))
    return Ranges(
        tuple(layer.kind for layer in model.layers), tuple(picked.get(n, {}) for n in range(len(model.layers)))
    )


def check_variety(streams: Sequence[Array]) -> None:
    if (steps := count_steps(streams)) < MIN_STEPS:
        raise InvalidInput(
            f"there are {steps} steps to calibrate on; expected at least {MIN_STEPS}, and a few thousand is better"
        )
    if is_constant(streams):
        raise InvalidInput(
            "every step of the calibration data is the same (silence, or a constant); "
            "expected varied data like that which the model will be served"
        )


def _observe(layer: Layer, input: Array, state: reference.State | None, seen: _Histograms) -> None:
    """Notes the values inside a layer."""
    if isinstance(layer, FloatLstm):
        _observe_lstm(layer, input, state, seen)
    elif isinstance(layer, FloatDense) and layer.activation in ("sigmoid", "tanh"):
        seen["sum"].add(reference.run_layer(replace(layer, activation="none"), input)[0])


def _observe_lstm(layer: FloatLstm, input: Array, state: reference.State | None, seen: _Histograms) -> None:
    steps = list(reference.lstm_steps(layer, input, state))
    seen["cell"].add(np.stack([step.cell for step in steps]))
    if layer.projection:
        seen["hidden"].add(np.stack([step.hidden for step in steps]))
    for gate in layer.gates if layer.layer_norm else ():
        # The integer gate saturates after each term, so every partial sum must fit.
        seen[f"{gate}_sum"].add(np.cumsum([step.gates[gate].terms for step in steps], axis=1))


def _usual_range(lows: Array, highs: Array) -> Range:
    """From each step's extremes. Codes may hold less on purpose, and a warning at every other step would be ignored."""
    low, high = (
        np.quantile(lows, _UNUSUAL_STEPS, method="higher"),
        np.quantile(highs, 1 - _UNUSUAL_STEPS, method="lower"),
    )
    return min(float(low), 0.0), max(float(high), 0.0)


def _pick(model: Model, index: int, seen: _Histograms, excerpts: Excerpts | None) -> dict[str, Range]:
    layer = model.layers[index]
    ranges = {name: histogram.extremes for name, histogram in seen.items()}
    if not isinstance(layer, FloatLstm) or excerpts is None:
        return ranges | {"input": seen["input"].least_error_range()}
    ranges |= {name: seen[name].least_error_range() for name in ("hidden", "output") if name in seen}
    ranges["cell"] = cell_range(layer, excerpts, ranges["cell"], ranges["output"])
    sources = model.wiring.reads[index].sources
    before = model.layers[sources[0] - FIRST_LAYER] if len(sources) == 1 and sources[0] >= FIRST_LAYER else None
    if not (isinstance(before, FloatLstm) and has_integer_form(before)):  # which would hand over codes of its own
        ranges["input"] = input_range(excerpts, ranges["input"])
    return ranges
