"""A change of precision together with what it cost: the error of every layer and output against the source model."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from qlstm.convert.quantize.calibration import MIN_STEPS, check_variety, has_integer_layers
from qlstm.convert.quantize.fitting import Exceptions, Plan, calibrated, fewest_exceptions
from qlstm.convert.quantize.precisions import check_source
from qlstm.convert.quantize.speech import equal_pieces
from qlstm.convert.quantize.streams import count_steps, encode_streams, hold_out, is_constant, noise
from qlstm.convert.quantize.verdict import Errors, LayerError, OutputError, measure
from qlstm.errors import InvalidInput
from qlstm.model import Array, Model

# With a fifth held out, this leaves calibration its own minimum.
_MIN_STEPS_TO_SPLIT = MIN_STEPS * 3 // 2
_OUTPUTS_SHOWN = 5


@dataclass(frozen=True)
class Report:
    data: str  # what the errors were measured on, in words
    errors: Errors
    notes: Sequence[str] = ()

    @property
    def snr(self) -> float:
        """Of the worst output, in dB."""
        return self.errors.worst

    def __str__(self) -> str:
        def row(label: str, error: LayerError | OutputError) -> str:
            snr = "exact" if error.snr == math.inf else f"{error.snr:.1f} dB"
            return f"{label:<30}{snr:>10}{error.largest:>15.3g}"

        layers, shown = self.errors.layers, self.errors.outputs[:_OUTPUTS_SHOWN]
        lines = [
            f"Error against the source, on {self.data}",
            f"{'    source layer':<30}{'SNR':>10}{'largest error':>15}",
        ]
        lines += [row(f"{i:>2}  {each.kind:<12}{each.precision}", each) for i, each in enumerate(layers) if each.shown]
        lines += [row(f"    {each.name}", each) + "  forecast" * each.forecast for each in shown]
        if len(shown) < len(self.errors.outputs):
            lines.append(f"These are the worst {len(shown)} of {len(self.errors.outputs):,} outputs.")
        if any(each.forecast for each in shown):
            lines.append("A forecast follows an input, so it is judged against that input's change from step to step.")
        if self.errors.words is not None:
            lines.append(str(self.errors.words))
        return "\n".join([*lines, *self.notes])


def convert_precision(
    model: Model,
    precision: str,
    streams: Sequence[Array] = (),
    progress: bool = False,
    *,
    channel_scales: bool = True,
    min_snr: float = -math.inf,
) -> tuple[Model, Report | None]:
    """`model` in `precision`, and its errors; None if nothing was lost.

    int8 and int8-weights calibrate on part of `streams`. `channel_scales` allows float scalers where they pay. Layers
    stay in a higher precision where that brings the worst output to `min_snr`; the report tells whether it got there.
    """
    check_source(model, precision)
    plan = Plan.of(model, precision)
    if precision != "int8" or has_integer_layers(model):
        converted = model if has_integer_layers(model) else plan.build().model
        if precision == "fp32" or converted.layers == model.layers:
            if streams:
                raise InvalidInput(f"found --calibrate, but this model loses nothing in {precision}; leave it out")
            return converted, None
    streams = encode_streams(model, streams)
    if model.tokens:
        streams, channel_scales = equal_pieces(model, streams), False
    if precision == "int8" or (precision == "int8-weights" and streams):
        kept, held = _split(streams)
        plan = calibrated(model, precision, kept, progress, channel_scales)
        data = f"{count_steps(held):,} steps kept out of calibration ({count_steps(kept):,} were used for it)"
    else:
        held, data = _test_data(model, streams)
    return _judged(model, plan, held, data, min_snr, progress)


def _judged(
    source: Model, plan: Plan, streams: list[Array], data: str, min_snr: float, progress: bool
) -> tuple[Model, Report]:
    rebuilt, notes = plan.build(), []
    errors = measure(source, rebuilt, streams, progress)
    tried: dict[frozenset[tuple[int, str | None]], Errors] = {frozenset(): errors}

    def errors_with(exceptions: Exceptions) -> Errors:
        if (key := frozenset(exceptions.items())) not in tried:
            tried[key] = measure(source, plan.build(exceptions), streams, progress)
        return tried[key]

    if plan.scalers:
        notes += [
            f"Added in float: {' and '.join(plan.scalers)}, for a gain of {plan.gain:.1f} dB on the calibration data.",
            "There the model has real values, never int8 codes. --no-channel-scales adds nothing.",
        ]
    if errors.worst < min_snr and (
        finer := fewest_exceptions(source, plan, lambda each: errors_with(each).worst, min_snr)
    ):
        missed, rebuilt, errors = errors.outputs[0], plan.build(finer), errors_with(finer)
        layers = [f"layer {n} ({source.layers[n].kind}) in {errors.layers[n].precision}" for n in finer]
        notes.append(
            f"All in {plan.precision}, {missed.name} had {missed.snr:.1f} dB. "
            f"Kept finer to reach {min_snr:g} dB: {', '.join(layers)}."
        )
    if errors.clipped:
        notes.append(f"Values of these steps that lie beyond the calibrated range: {errors.clipped:,}.")
    return rebuilt.model, Report(data, errors, notes)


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
