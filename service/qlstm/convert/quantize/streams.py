"""The streams that calibration and error measurement run: checked, split, and cut into pieces of bounded size."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from tqdm import tqdm

from qlstm import reference
from qlstm.convert.quantize.input_scaler import input_scaler
from qlstm.errors import InvalidInput
from qlstm.model import Array, Map, Model, Reduce
from qlstm.model.wiring import FIRST_LAYER

_PIECE_VALUES = 1 << 19  # in the widest signal of one piece
_MAX_VALUES = 1 << 24  # in all the signals of one run together
_HOLD_OUT_EVERY = 5
_SHORT_STEPS = 1024
_NOISE_SHAPE = (8, 64)  # streams, steps
_AUDIO_NOISE = 0.1
_WINDOW_STEPS = 1 << 16  # in all the windows that are calibrated on, unless the data itself is longer


class Spread:
    """The mean and variance of each value of a signal, over batches [B, T, size]."""

    def __init__(self) -> None:
        self.count = 0
        self._origin = self._sum = self._squares = np.zeros(1)

    def add(self, values: Array) -> None:
        if not self.count:  # Sums about a typical value keep a small variance that has a large mean.
            self._origin = values[0, 0].astype(np.float64)
        moved = values - self._origin
        self.count += moved[..., 0].size
        self._sum = self._sum + moved.sum(axis=(0, 1))
        self._squares = self._squares + np.square(moved).sum(axis=(0, 1))

    @property
    def mean(self) -> Array:
        return self._origin + self._sum / self.count

    @property
    def variance(self) -> Array:
        variance: Array = np.maximum(self._squares / self.count - np.square(self._sum / self.count), 0)
        return variance


def encode_streams(model: Model, streams: Sequence[Array]) -> list[Array]:
    """The streams that have steps, each [T, I], as the first layer takes them."""
    for stream in streams:
        if np.ndim(stream) != 2:
            raise InvalidInput(f"a stream has shape {list(np.shape(stream))}; expected [steps, {model.input.size}]")
    return [model.encode(np.asarray(stream)) for stream in streams if len(stream)]


def count_steps(streams: Sequence[Array]) -> int:
    return sum(len(stream) for stream in streams)


def is_constant(streams: Sequence[Array]) -> bool:
    return all((stream == streams[0][0]).all() for stream in streams)


def hold_out(streams: Sequence[Array]) -> tuple[list[Array], list[Array]]:
    """Split into streams to calibrate on and streams to measure on. The second part is about a fifth of the steps."""
    kept = [stream for index, stream in enumerate(streams, 1) if index % _HOLD_OUT_EVERY]
    held = list(streams[_HOLD_OUT_EVERY - 1 :: _HOLD_OUT_EVERY])
    if 0.1 <= count_steps(held) / max(count_steps(streams), 1) <= 0.3:
        return kept, held
    cuts = [(stream, len(stream) - len(stream) // _HOLD_OUT_EVERY) for stream in streams]
    return [stream[:cut] for stream, cut in cuts], [stream[cut:] for stream, cut in cuts if cut < len(stream)]


def shortened(streams: Sequence[Array]) -> list[Array]:
    """Each long stream as short ones that cover it. They run side by side, but miss state that builds up slowly."""
    short = []
    for stream in streams:
        length = _SHORT_STEPS if len(stream) > 2 * _SHORT_STEPS else len(stream)
        starts = np.linspace(0, len(stream) - length, math.ceil(len(stream) / length)).astype(int)
        short += [stream[start : start + length] for start in starts]
    return short


def without_window(model: Model, streams: Sequence[Array]) -> tuple[Model, list[Array]]:
    """A model that carries state on, and streams on which it meets the values that `model` meets when served."""
    if not (window := model.window):
        return model, list(streams)
    stride = min(window, math.ceil(count_steps(streams) * window / _WINDOW_STEPS))
    windows = []
    for stream in streams:
        last = max(len(stream) - window, 0)
        windows += [stream[start : start + window] for start in (*range(0, last, stride), last)]
    return model.with_window(None), windows


def noise(model: Model) -> tuple[list[Array], str]:
    """Seeded random streams for a model that came with no data, and what they are in words."""
    rng = np.random.default_rng(0)
    shape = (*_NOISE_SHAPE, model.input.size)
    if model.vocabulary:
        return list(rng.integers(model.vocabulary, size=shape, dtype=np.int32)), "random token ids"
    deviation = _AUDIO_NOISE if model.sample_rate else 1
    values = rng.normal(0, deviation, shape).astype(np.float32)
    units = ""
    if not model.sample_rate and (scaler := input_scaler(model)) is not None:
        values, units = ((values - scaler[1]) / scaler[0]).astype(np.float32), " after the model's scaler"
    for port in model.inputs:
        if port.vocabulary:
            values[..., model.input_slices[port.name]] = rng.integers(port.vocabulary, size=(*_NOISE_SHAPE, port.size))
    return list(values), f"Gaussian noise (standard deviation {deviation}{units})"


def affordable_steps(model: Model) -> int:
    """How many steps, of all streams together, one call of `reference.advance` should run. It keeps every value."""
    return max(1, _MAX_VALUES // sum(signal.size for signal in model.signals))


def pieces(model: Model, streams: Sequence[Array], progress: str | None) -> Iterator[tuple[bool, Array]]:
    """Batches [B, T, I] of streams of one length, each with whether it starts its streams or continues the last batch.

    `progress` labels a progress bar; None shows none.
    """
    widest = max(*(signal.size for signal in model.signals), 512)
    budget = min(max(1, _PIECE_VALUES // widest), affordable_steps(model))
    by_length = defaultdict(list)
    for stream in streams:
        by_length[len(stream)].append(stream)
    with tqdm(total=count_steps(streams), desc=progress, unit=" steps", disable=progress is None) as bar:
        for length, group in by_length.items():
            # A model that feeds back runs a step at a time, so only more streams make its calls larger.
            width = min(len(group), budget if model.feeds_back else max(1, budget // 16))
            steps = budget // width
            for first in range(0, len(group), width):
                for start in range(0, length, steps):
                    batch = np.stack([stream[start : start + steps] for stream in group[first : first + width]])
                    yield start == 0, batch
                    bar.update(batch.shape[0] * batch.shape[1])


def sweeps(
    model: Model, streams: Sequence[Array], progress: str | None
) -> Iterator[tuple[list[Array], Sequence[reference.State | None]]]:
    """Runs a float model on each piece. Gives every source's values, and the state that each layer started from."""
    states = None
    for fresh, batch in pieces(model, streams, progress):
        before = None if fresh else states
        with np.errstate(all="ignore"):
            values, states = reference.advance(model, batch, before)
        for index, layer in enumerate(model.layers):
            if not isinstance(layer, Map | Reduce):  # whose infinities a later layer may well take
                check_finite(values[FIRST_LAYER + index], f"layer {index} ({layer.kind}) gives")
        check_finite(model.wiring.result.read(values, "float32"), "the model gives")
        yield values, before or [None] * len(model.layers)


def check_finite(values: Array, subject: str) -> None:
    if not np.isfinite(values).all():
        raise InvalidInput(
            f"{subject} NaN or infinity on the calibration data; expected data like that which the model was trained on"
        )
