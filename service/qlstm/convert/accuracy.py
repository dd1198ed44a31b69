"""A change of precision together with what it cost: the error of every layer against the model it came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from qlstm import reference
from qlstm.convert.quantize.calibration import MIN_STEPS, calibrate, check_variety, has_integer_layers
from qlstm.convert.quantize.precisions import check_source, has_matrices, in_precisions
from qlstm.convert.quantize.rebuild import Rebuilt, rebuild
from qlstm.convert.quantize.rounding import Moments, equalized, input_matrices, measure_moments
from qlstm.convert.quantize.streams import count_steps, encode_streams, hold_out, is_constant, noise, pieces
from qlstm.errors import InvalidInput
from qlstm.model import Array, Model, Signal
from qlstm.model.wiring import FIRST_LAYER

# With a fifth held out, this leaves calibration its own minimum.
_MIN_STEPS_TO_SPLIT = MIN_STEPS * 3 // 2
_MIN_SCALE_GAIN = 2.0  # dB; for less, a model that takes codes is worth more
_MAX_ROWS = 24  # a longer report shows only the layers that have matrices


@dataclass
class LayerError:
    """How far one layer's output is from the source model's. It includes what the layers before it passed on."""

    kind: str
    precision: str
    shown: bool = True
    signal_energy: float = 0.0
    error_energy: float = 0.0
    largest: float = 0.0

    def add(self, expected: Array, found: Array) -> None:
        error = np.nan_to_num(found.astype(np.float64) - expected, nan=math.inf, posinf=math.inf, neginf=math.inf)
        self.signal_energy += float(np.square(expected, dtype=np.float64).sum())
        self.error_energy += float(np.square(error).sum())
        self.largest = max(self.largest, float(np.abs(error).max()))

    @property
    def snr(self) -> float:
        """In dB."""
        if self.error_energy == 0:
            return math.inf
        ratio = self.signal_energy / self.error_energy
        return 10 * math.log10(ratio) if ratio > 0 else -math.inf


@dataclass(frozen=True)
class Report:
    data: str  # what the errors were measured on, in words
    layers: Sequence[LayerError]
    output: LayerError
    scale_gain: float | None = None  # in dB on the calibration data, where a `scale` layer was added

    @property
    def snr(self) -> float:
        """At the output, in dB."""
        return self.output.snr

    def __str__(self) -> str:
        def row(label: str, error: LayerError) -> str:
            snr = "exact" if error.snr == math.inf else f"{error.snr:.1f} dB"
            return f"{label:<30}{snr:>10}{error.largest:>15.3g}"

        rows = [
            row(f"{i:>2}  {error.kind:<12}{error.precision}", error)
            for i, error in enumerate(self.layers)
            if error.shown
        ]
        heading = f"{'    source layer':<30}{'SNR':>10}{'largest error':>15}"
        lines = [f"Error against the source, on {self.data}", heading, *rows, row("    output", self.output)]
        if self.scale_gain is not None:
            lines += [
                f"A float `scale` layer was added, which gains {self.scale_gain:.1f} dB on the calibration data.",
                "With it the model takes real values, never int8 codes. --no-channel-scales leaves it out.",
            ]
        return "\n".join(lines)


def convert_precision(
    model: Model, precision: str, streams: Sequence[Array] = (), progress: bool = False, *, channel_scales: bool = True
) -> tuple[Model, Report | None]:
    """`model` in `precision`, and its errors; None if nothing was lost.

    int8 and int8-weights calibrate on part of `streams`. `channel_scales` allows a float `scale` layer where it pays.
    """
    check_source(model, precision)
    if precision != "int8" or has_integer_layers(model):
        rebuilt = None if has_integer_layers(model) else in_precisions(model, [precision] * len(model.layers))
        if rebuilt is None or precision == "fp32" or rebuilt.model.layers == model.layers:
            if streams:
                raise InvalidInput(f"found --calibrate, but this model loses nothing in {precision}; leave it out")
            return rebuilt.model if rebuilt else model, None
        if precision == "fp16" or not streams:
            streams, data = _test_data(model, encode_streams(model, streams))
            return rebuilt.model, Report(data, *_measure(model, rebuilt, streams, progress))
    kept, held = _split(encode_streams(model, streams))
    rebuilt, gain = _fitted(model, [precision] * len(model.layers), kept, progress, channel_scales)
    data = f"{count_steps(held):,} steps kept out of calibration ({count_steps(kept):,} were used for it)"
    return rebuilt.model, Report(data, *_measure(model, rebuilt, held, progress), gain)


def _split(streams: list[Array]) -> tuple[list[Array], list[Array]]:
    if not streams:
        raise InvalidInput(
            "int8 needs samples of the model's input; give them with --calibrate FILE..., "
            "or use --precision int8-weights, which needs none"
        )
    if (steps := count_steps(streams)) < _MIN_STEPS_TO_SPLIT:
        raise InvalidInput(
            f"the calibration data has {steps} steps; expected at least {_MIN_STEPS_TO_SPLIT}, "
            "and a few thousand is better"
        )
    kept, held = hold_out(streams)
    check_variety(kept)
    if is_constant(held):
        raise InvalidInput(
            "the last fifth of the calibration data, which is kept back to measure the error, does not vary; "
            "expected varied data throughout. Trim silence or padding from its end"
        )
    return kept, held


def _fitted(
    model: Model, precisions: list[str], streams: list[Array], progress: bool, channel_scales: bool
) -> tuple[Rebuilt, float | None]:
    """Each layer in its precision and, if a `scale` layer was added, the dB that it gains on `streams`."""

    def rounded(source: Model, precisions: list[str], moments: Sequence[Moments]) -> Rebuilt:
        ranges = calibrate(source, streams, progress) if "int8" in precisions else None
        return in_precisions(source, precisions, ranges, moments)

    moments = measure_moments(model, streams, progress)
    plain = rounded(model, precisions, moments)
    index = next((index for index, layer in enumerate(model.layers) if input_matrices(layer)), 0)
    if not channel_scales or not (pair := equalized(model.layers[index], moments[index])):
        return plain, None
    even, places = rebuild(model, lambda each, _: pair if each == index else [model.layers[each]])
    scaled = rounded(even, precisions[: index + 1] + precisions[index:], measure_moments(even, streams, progress))
    scaled = Rebuilt(scaled.model, [scaled.ends[place] for place in places])
    before, after = (_measure(model, each, streams, progress)[1].snr for each in (plain, scaled))
    return (scaled, after - before) if after - before >= _MIN_SCALE_GAIN else (plain, None)


def _test_data(model: Model, streams: list[Array]) -> tuple[list[Array], str]:
    if not streams:
        streams, kind = noise(model)
        return streams, (
            f"{count_steps(streams):,} steps of {kind}.\n"
            "This is NOT real input, on which the error may differ; measure that with --calibrate FILE..."
        )
    if is_constant(streams):
        raise InvalidInput("every step of the data is the same; expected varied data to measure the error on")
    return streams, f"all {count_steps(streams):,} steps given (this precision calibrates on none)"


def _measure(
    model: Model, rebuilt: Rebuilt, streams: Sequence[Array], progress: bool
) -> tuple[list[LayerError], LayerError]:
    """The error of each layer, and of the output."""
    converted, ends = rebuilt
    errors = [
        LayerError(layer.kind, converted.layers[end].precision, len(ends) <= _MAX_ROWS or has_matrices(layer))
        for layer, end in zip(model.layers, ends, strict=True)
    ]
    output, states, new_states = LayerError("output", ""), None, None
    for fresh, batch in pieces(model, streams, "Measuring" if progress else None):
        with np.errstate(all="ignore"):
            expected, states = reference.advance(model, batch, None if fresh else states)
            found, new_states = reference.advance(converted, converted.encode(batch), None if fresh else new_states)
            for error, values, end in zip(errors, expected[FIRST_LAYER:], ends, strict=True):
                error.add(values, _real(found[FIRST_LAYER + end], converted.layers[end].output))
            result = converted.wiring.result.read(found, converted.output.dtype)
            output.add(model.wiring.result.read(expected, "float32"), _real(result, converted.output))
    return errors, output


def _real(values: Array, signal: Signal) -> Array:
    return signal.dequantize(values) if signal.quantized else values
