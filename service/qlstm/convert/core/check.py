"""Runs the file's own operators beside the model that was read from them, so that a misreading cannot pass."""

import numpy as np

from qlstm import reference
from qlstm.convert.core.evaluate import evaluator
from qlstm.convert.core.integers import checks_integers
from qlstm.convert.core.reading import Reading
from qlstm.convert.core.source import Source
from qlstm.errors import InvalidModel
from qlstm.model import Array, Context, Port, Quantize

_CALLS = 8  # of a file that takes one step and returns its state
_COMPARED_STEPS = 256  # Over longer streams, rounding alone can carry two recurrences apart.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 3e-2  # of an output's largest value
_SMALLEST_PEAK = 0.01
_QUIET = 0.001  # the scale of a second stream, if the first saturates an output and so may hide a difference


def check_reading(source: Source, reading: Reading) -> None:
    # Where values are rounded, a difference in the last place can become a whole step.
    rounds = (
        isinstance(each, Quantize) or each.params.get("function") == "RoundToHalf" for each in reading.model.layers
    )
    half = source.in_half or any(rounds)
    # A model that takes a logarithm or a root of its input gives no number for negative values.
    for lowest in (-1.0, 0.05):
        results = _run_both(source, reading, lowest, 1)
        if all(np.isfinite(expected).all() for expected, _ in results.values()):
            break
    has_integers = checks_integers(reading.model)
    _compare(results, half, has_integers)
    if any(np.isin(expected.round(2), (-1, 0, 1)).all() for expected, _ in results.values()):
        _compare(_run_both(source, reading, lowest, _QUIET), half, has_integers)


def _compare(results: dict[str, tuple[Array, Array]], half: bool, has_integers: bool) -> None:
    for name, (expected, found) in results.items():
        finite = np.isfinite(expected)
        if not finite.any():
            raise InvalidModel(f"the output {name!r} is NaN or infinite on random input; expected numbers")
        if np.isnan(found[finite]).any() and has_integers:
            raise InvalidModel(
                f"the output {name!r} needs integers of 2^24 or more; expected less, which float32 holds"
            )
        peak = max(np.abs(expected[finite]).max(), 1.0 if half else _SMALLEST_PEAK)
        limit = peak * (_HALF_TOLERANCE if half else _TOLERANCE)
        if not (difference := np.abs(found - expected)[finite].max()) <= limit:
            raise InvalidModel(
                f"the layers that were read differ from the file's output {name!r} by {difference:.3g} on a random "
                f"stream; expected at most {limit:.3g}. The file does something that this reader does not follow"
            )


def _run_both(source: Source, reading: Reading, lowest: float, scale: float) -> dict[str, tuple[Array, Array]]:
    """For each output, the file's values and the model's."""
    model, layout, length, pairs = reading.model, reading.layout, reading.length, reading.states.pairs
    keeps_own_state = any(layer.fresh_state() for layer in source.layers)
    repeats = not layout.time and not reading.states.assumed and all(pairs.values()) and not keeps_own_state
    calls, streams, random = _CALLS if repeats else 1, int(layout.size(layout.batch)), np.random.default_rng(0)
    grids = {each.name: (*layout.grid(each, length)[:2], each.dtype) for each in layout.inputs}
    inputs = {}
    for port in model.inputs:
        times, _, dtype = grids[port.name]
        shape = (streams if port.name in layout.batch else 1, 1 if times.max() < 0 else calls * length, port.size)
        values = _random(random, port, dtype, shape, (lowest * scale, scale), codes=model.input.quantized)
        inputs[port.name] = np.broadcast_to(values, (streams, calls * length, port.size))
    feeds = reading.constants | {
        name: np.resize(source.fresh.get(name, 0), times.shape).astype(dtype)
        for name, (times, _, dtype) in grids.items()
    }
    run, answers = evaluator(source), []
    for call in range(calls):
        for name, values in inputs.items():
            times, numbers, dtype = grids[name]
            order = np.argsort(numbers.astype(np.int64) * length + times, axis=None, kind="stable")
            chosen = values[: max(numbers.max() + 1, 1), call * length :][:, : max(times.max() + 1, 1)]
            feeds[name] = np.empty(times.shape, dtype)
            feeds[name].flat[order] = chosen.ravel()
        answers.append(run(feeds))
        feeds |= {name: answers[-1][output].reshape(feeds[name].shape) for name, output in pairs.items() if output}
    with np.errstate(all="ignore"):
        stream = np.concatenate([values.astype(model.input.dtype) for values in inputs.values()], axis=2)
        served = model.split_output(model.wiring.result.read(reference.advance(model, stream)[0], model.output.dtype))
    recurs = model.feeds_back or any(layer.fresh_state() for layer in model.layers if not isinstance(layer, Context))
    results, compared = {}, _COMPARED_STEPS if recurs else None
    for name, found in served.items():
        expected = np.concatenate([answer[name].ravel()[reading.places[name]] for answer in answers], axis=1)
        found = found[:, -expected.shape[1] :].reshape(expected.shape)
        results[name] = expected[:, :compared].astype(np.float64), found[:, :compared].astype(np.float64)
    return results


def _random(
    random: np.random.Generator,
    port: Port,
    dtype: np.dtype,
    shape: tuple[int, ...],
    span: tuple[float, float],
    codes: bool,
) -> Array:
    if codes:
        return random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape).astype(dtype)
    if dtype.kind == "f" and not port.vocabulary:
        return random.uniform(*span, shape).astype(dtype)
    # Few ids, so that 0, which may mask a step, is among them.
    return random.integers(0, min(port.vocabulary or 2, 8), shape).astype(dtype)
