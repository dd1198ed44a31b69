"""Compares the sampled sessions' outputs with those of /infer."""

from dataclasses import dataclass

import numpy as np

from qlstm.bench.tally import Sample
from qlstm.client import Client
from qlstm.client.calls import Array, Fields

FLOAT_TOLERANCE = 0.02  # Of the outputs' size. Batches round floats differently, and an int8 layer may magnify that.
# Where two tokens nearly tie, rounding may pick the other, and the search then goes another way for a while.
TOKEN_TOLERANCE = 0.1  # The share of a float recogniser's tokens or words that may differ
_SPAN = 14  # Steps over which outputs are told from their neighbours: two rounds of the inputs
_CLEARLY = 4  # How much better the neighbours must fit, which rounding does not bring about
_BATCH = 24  # Samples in one request


@dataclass(frozen=True)
class Check:
    steps: int
    largest_difference: float
    tolerance: float
    passed: bool
    out_of_step: int = 0  # Sessions whose outputs slipped by a step
    of_tokens: bool = False  # Whether the difference is the share of a recogniser's tokens or words that differ


def check_tokens(described: Fields, steps: int, compared: int, different: int) -> Check:
    """A recogniser whose LSTMs are all integer must be exact."""
    precisions = {layer["precision"] for layer in described["layers"] if layer["kind"] == "lstm"}
    share, tolerance = different / max(compared, 1), 0.0 if precisions == {"int8"} else TOKEN_TOLERANCE
    return Check(steps, round(share, 6), tolerance, steps > 0 and share <= tolerance, of_tokens=True)


def check_outputs(client: Client, described: Fields, samples: list[Sample]) -> Check:
    signals = [described["input"], *(layer["output"] for layer in described["layers"])]
    exact = all(signal["dtype"] != "float32" for signal in signals)
    steps, difference, size, out_of_step = 0, 0.0, 1.0, 0
    tokens = different = 0
    for first in range(0, len(samples), _BATCH):
        batch = samples[first : first + _BATCH]
        length = max(len(sample.outputs) for sample in batch)  # Padded to one length, they run side by side.
        inputs = np.stack([sample.sent(length, described["input"]["size"]) for sample in batch])
        for sample, row in zip(batch, client.infer(described["name"], inputs), strict=True):
            found, expected = np.array(sample.outputs, float), row[: len(sample.outputs)].astype(float)
            steps += len(found)
            tokens += int(np.count_nonzero(found + expected))
            different += int(np.count_nonzero(found != expected))
            difference = float(np.maximum(difference, np.abs(found - expected).max()))
            size = max(size, float(np.abs(expected).max()))
            out_of_step += is_out_of_step(found, expected)
    if described.get("tokens"):
        return check_tokens(described, steps, tokens, different)
    tolerance = 0.0 if exact else FLOAT_TOLERANCE * size
    return Check(steps, difference, tolerance, steps > 0 and difference <= tolerance and not out_of_step, out_of_step)


def is_out_of_step(found: Array, expected: Array) -> bool:
    """Whether a stretch of outputs fits the step before or after it far better than its own.

    That is what a lost or doubled step leaves, even where all outputs are smaller than the tolerance.
    """
    if len(found) < _SPAN + 2:
        return False
    before, own, after = (
        np.convolve(np.abs(found[1:-1] - other).sum(axis=1), np.ones(_SPAN), "valid")
        for other in (expected[:-2], expected[1:-1], expected[2:])
    )
    rounding = _SPAN * 1e-5 * np.abs(expected).sum(axis=1).max()
    return bool((own > _CLEARLY * np.minimum(before, after) + rounding).any())
