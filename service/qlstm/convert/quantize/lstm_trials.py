"""Picks an LSTM's input and cell ranges by trying them, since their own rounding error says little about the output's.

Gates saturate, so a large value can be clipped almost for free while the small ones decide the result.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qlstm import reference
from qlstm.convert.quantize.histogram import Range, peak
from qlstm.convert.quantize.integer_forms import int8_signal
from qlstm.convert.quantize.streams import Spread, affordable_steps
from qlstm.model import Array, FloatLstm, Model, Port, Signal
from qlstm.model.draft import Draft
from qlstm.model.wiring import CONSTANT, FIRST_LAYER, Wire, source_of

_MAX_EXCERPTS = 4
_INPUT_FRACTIONS = np.geomspace(1, 1 / 32, 16)
_CELL_LIMITS = (16.0, 32.0, 64.0)  # the last is the most that an int16 cell holds
_CELL_HEADROOM = 2
_MAX_UNITS = 32  # so few outputs may each have a unit of their own; more are a mask, a spectrum or audio
_GATE_LIMIT = 8  # an integer gate's sum saturates here


class Excerpts:
    """A few batches of what a layer and those after it read, spread evenly over however many it is given.

    `tail` is that part of the model. It takes the layer's input, and then the values that go round the layer.
    """

    def __init__(self, model: Model, index: int) -> None:
        self.tail, self._wire = _tail(model, FIRST_LAYER + index)
        self.batches: list[Array] = []
        self._offered, self._stride = 0, 1

    @property
    def inputs(self) -> list[Array]:
        """The layer's own share of each batch."""
        return [batch[..., : self.tail.inputs[0].size] for batch in self.batches]

    def add(self, values: Sequence[Array]) -> None:
        if self._offered % self._stride == 0:
            self.batches.append(self._wire.read(values, "float32"))
        if len(self.batches) > _MAX_EXCERPTS:
            self.batches, self._stride = self.batches[::2], 2 * self._stride
        self._offered += 1


def _tail(model: Model, source: int) -> tuple[Model, Wire]:
    """The layers that depend on a source, as a model, and the wire of `model` that is its input.

    Token ids have no error to compare, so a recogniser's layer is judged by its own output.
    """
    if model.tokens:
        return Model([model.layers[source - FIRST_LAYER]]), model.wiring.reads[source - FIRST_LAYER]
    draft, wires, after = Draft.of(model), dict(enumerate(model.wiring.reads, FIRST_LAYER)), {source}
    while more := {reader for reader, wire in wires.items() if after.intersection(wire.sources)} - after:
        after |= more
    own, result = draft.reads[source], model.wiring.result.labels
    read = np.unique(np.concatenate([own[:0], *(draft.reads[reader] for reader in after - {source})]))
    around = read[~np.isin(source_of(read), [CONSTANT, *after])]
    draft.inputs, draft.input_type = {}, Signal(1)
    given = draft.add_input(Port("input", own.shape))
    if len(around):
        draft.substitute(around, draft.add_input(Port("around", around.shape)))
    draft.reads[source] = given
    affected = result[np.isin(source_of(result), list(after))]
    draft.outputs = {"output": affected if len(affected) else given}
    return draft.model(), Wire(np.concatenate([own, around]))


def input_range(excerpts: Excerpts, extremes: Range) -> Range:
    """The range, within `extremes`, whose 8-bit rounding and clipping change the model's output least."""
    (low, high), tail = extremes, excerpts.tail
    limits = peak(extremes) * _INPUT_FRACTIONS
    candidates = [(max(low, -float(limit)), min(high, float(limit))) for limit in limits]
    signals = [int8_signal(tail.inputs[0].size, bounds) for bounds in candidates]
    errors, spread = np.zeros((len(candidates), tail.output.size)), Spread()
    for batch, own in zip(excerpts.batches, excerpts.inputs, strict=True):
        trials, states = np.concatenate([batch] * (1 + len(signals))), None
        trials[len(batch) :, :, : own.shape[2]] = np.concatenate(
            [each.dequantize(each.quantize(own)) for each in signals]
        )
        steps = max(1, affordable_steps(tail) // len(trials))
        for start in range(0, trials.shape[1], steps):
            with np.errstate(all="ignore"):
                values, states = reference.advance(tail, trials[:, start : start + steps], states)
                outputs = tail.wiring.result.read(values, "float32").reshape(1 + len(signals), -1, tail.output.size)
                errors += np.square(outputs[1:] - outputs[0]).sum(axis=1)
                spread.add(outputs[:1])
    if tail.output.size <= _MAX_UNITS:
        errors /= np.where(spread.variance > 0, spread.variance, np.inf)
    return candidates[int(np.nan_to_num(errors.sum(axis=1), nan=np.inf).argmin())]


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
    sums = [step.gates["forget"].before for batch in excerpts.inputs for step in reference.lstm_steps(layer, batch)]
    return bool((np.median(np.concatenate(sums), axis=0) > _GATE_LIMIT).any())


def _outputs(layer: FloatLstm, excerpts: Excerpts) -> Array:
    return np.concatenate([reference.run_layer(layer, batch)[0].ravel() for batch in excerpts.inputs])
