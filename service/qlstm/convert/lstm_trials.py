"""Picks an LSTM's input and cell ranges by trying them, since their own rounding error says little about the output's.

Gates saturate, so a large value can be clipped almost for free while the small ones decide the result.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qlstm import reference
from qlstm.convert.histogram import Range, peak
from qlstm.convert.integer_forms import int8_signal
from qlstm.model import Array, FloatLstm, Layer

_MAX_EXCERPTS = 4
_INPUT_FRACTIONS = np.geomspace(1, 1 / 32, 16)
_CELL_LIMITS = (16.0, 32.0, 64.0)  # the last is the most that an int16 cell holds
_CELL_HEADROOM = 2
_GATE_LIMIT = 8  # an integer gate's sum saturates here


class Excerpts:
    """A few batches of a layer's input, spread evenly over however many it is given."""

    def __init__(self) -> None:
        self.batches: list[Array] = []
        self._offered, self._stride = 0, 1

    def add(self, batch: Array) -> None:
        if self._offered % self._stride == 0:
            self.batches.append(batch)
        if len(self.batches) > _MAX_EXCERPTS:
            self.batches, self._stride = self.batches[::2], 2 * self._stride
        self._offered += 1


def input_range(layers: Sequence[Layer], excerpts: Excerpts, extremes: Range) -> Range:
    """The range, within `extremes`, whose 8-bit rounding and clipping change the output of `layers` least."""
    low, high = extremes
    limits = peak(extremes) * _INPUT_FRACTIONS
    candidates = [(max(low, -float(limit)), min(high, float(limit))) for limit in limits]
    signals = [int8_signal(layers[0].input.size, bounds) for bounds in candidates]
    errors = np.zeros(len(candidates))
    for batch in excerpts.batches:
        values = np.concatenate([batch, *(signal.dequantize(signal.quantize(batch)) for signal in signals)])
        for layer in layers:
            values, _ = reference.run_layer(layer, values)
        outputs = values.reshape(1 + len(signals), -1)
        errors += np.square(outputs[1:] - outputs[0]).sum(axis=1)
    return candidates[int(errors.argmin())]


def cell_range(layer: FloatLstm, excerpts: Excerpts, extremes: Range, output: Range) -> Range:
    """Room for small cells to double; for large ones, the lowest limit that costs less than rounding the output."""
    limits: Sequence[float] = _CELL_LIMITS
    if _never_forgets(layer, excerpts):
        # A saturated integer forget gate still takes 1/3000 of the cell at each step. In coarser codes that rounds to
        # nothing for cells up to 1.4, which covers the steep part of tanh.
        limits = limits[1:]
    elif (limit := _CELL_HEADROOM * peak(extremes)) <= limits[0]:
        return -limit, limit
    rounding = ((output[1] - output[0]) / 255) ** 2 / 12
    expected = _outputs(layer, excerpts)
    for limit in limits:
        if limit >= min(peak(extremes), _CELL_LIMITS[-1]):
            break
        if np.square(_outputs(replace(layer, cell_clip=limit), excerpts) - expected).mean() <= rounding:
            break
    return -limit, limit


def _never_forgets(layer: FloatLstm, excerpts: Excerpts) -> bool:
    """Whether some cell's forget gate is, on most steps, further open than an integer gate can be."""
    sums = [step.gates["forget"].before for batch in excerpts.batches for step in reference.lstm_steps(layer, batch)]
    return bool((np.median(np.concatenate(sums), axis=0) > _GATE_LIMIT).any())


def _outputs(layer: FloatLstm, excerpts: Excerpts) -> Array:
    return np.concatenate([reference.run_layer(layer, batch)[0].ravel() for batch in excerpts.batches])
