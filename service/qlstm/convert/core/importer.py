"""From a parsed file to a checked model."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qlstm.convert.core.check import check_reading
from qlstm.convert.core.integers import LIMIT_NOTE, checks_integers
from qlstm.convert.core.options import Options
from qlstm.convert.core.reading import Reader, Reading
from qlstm.convert.core.source import Source
from qlstm.errors import InvalidModel
from qlstm.model import Context, Layer, Model, Port, Tensor
from qlstm.model.draft import Draft


class Imported(NamedTuple):
    model: Model
    notes: list[str]  # what the user should know about the reading


def import_source(source: Source, options: Options) -> Imported:
    options = replace(options, states={**source.states, **options.states})
    reading = Reader(source, options, partial(check_reading, source)).read()
    model = reading.model
    if source.in_half:
        model = Model([_in_half(layer) for layer in model.layers], wiring=model.wiring)
    if options.hop:
        model = _with_hop(model, options.hop)
    window, notes = _window(source, options, reading), reading.states.notes
    if checks_integers(model):
        notes = [*notes, LIMIT_NOTE]
    if window and options.window is None:
        notes = [
            *notes,
            f"This model answers once for {window} step{'s' * (window > 1)}, so it gets --window {window}: each output "
            "is its answer on that many latest steps, from a fresh state."
            + " To carry state on instead, add --window none."
            * (not reading.layout.window),
        ]
    return Imported(model if reading.layout.window else model.with_window(window), notes)


def _window(source: Source, options: Options, reading: Reading) -> int | None:
    """The steps that each output comes from: as asked, or else as the model was trained."""
    layout, asked = reading.layout, options.window
    if isinstance(asked, int) and options.hop and options.hop < reading.model.inputs[0].size:
        raise InvalidModel("found both --hop and --window; expected one way to say what a step looks back on")
    if asked is not None or layout.window:
        return layout.window or (asked if isinstance(asked, int) else None)
    carries = reading.model.state_bytes and not (reading.states.pairs or source.stateful)
    if not (carries and reading.answers_once) or isinstance(layout.size(layout.time), str):
        return None
    if source.least_window is None:
        raise InvalidModel(
            f"answers once for {reading.length} step{'s' * (reading.length > 1)} and takes no state, so say how to "
            f"serve it. If it was trained on windows of N steps, add --window N ({reading.length}, if the export's "
            "example had that length): each output is then its answer on the latest N, from a fresh state. "
            "If it was trained on whole streams, add --window none, which carries its state on"
        )
    return reading.length if reading.length >= source.least_window else None


def _in_half(layer: Layer) -> Layer:
    """Stores matrices as float16 where that loses nothing."""
    matrices = {name: tensor.values for name, tensor in layer.tensors.items() if tensor.values.ndim > 1}
    if layer.precision != "fp32":
        return layer
    with np.errstate(over="ignore"):
        halves = {name: Tensor(values.astype(np.float16)) for name, values in matrices.items()}
    exact = all(np.array_equal(halves[name].values, values) for name, values in matrices.items())
    return replace(layer, tensors={**layer.tensors, **halves}) if exact else layer


def _with_hop(model: Model, hop: int) -> Model:
    """Every input of the first one's size takes `hop` new values a step, and keeps the rest from the steps before."""
    draft, size = Draft.of(model), model.inputs[0].size
    if hop > size or (hop < size and any(port.vocabulary for port in model.inputs)):
        raise InvalidModel(f"--hop is {hop}; expected at most the {size} values of a step, and real ones")
    for port, labels in list(draft.inputs.items()):
        del draft.inputs[port]
        if port.size == size and hop < size:
            if hop % (row := size // port.shape[0]):
                raise InvalidModel(
                    f"--hop is {hop}, which would move values between the rows of {port.name!r} {list(port.shape)}; "
                    f"expected a multiple of {row}. If time is not its first axis, give --window in place of --hop"
                )
            draft.substitute(labels, draft.add(Context, draft.add_input(Port(port.name, (hop,))), size))
        else:
            draft.inputs[port] = labels
    return draft.model()
