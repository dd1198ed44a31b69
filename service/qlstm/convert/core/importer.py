"""From a parsed file to a checked model."""

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from qlstm.convert.core.budget import Budget
from qlstm.convert.core.check import check_reading
from qlstm.convert.core.integers import LIMIT_NOTE, checks_integers
from qlstm.convert.core.layout import declared_inputs
from qlstm.convert.core.options import Options
from qlstm.convert.core.pairing import pair_by_name
from qlstm.convert.core.reading import Reader, Reading, TooLarge
from qlstm.convert.core.source import Source
from qlstm.convert.core.storage import in_half, in_int8
from qlstm.errors import InvalidModel
from qlstm.model import Context, Model, Port
from qlstm.model.draft import Draft

QUANTIZED_NOTE = (
    "This file is quantized. Its weights are kept, as int8 where that holds them exactly. Its activations are not "
    "rounded to 8 bits, so answers differ from ONNX Runtime's by that rounding."
)


class Imported(NamedTuple):
    model: Model
    notes: list[str]  # what the user should know about the reading


def import_source(source: Source, options: Options) -> Imported:
    options = replace(options, states={**source.states, **options.states})
    reading = _read(_with_fresh(source, options), options)
    model = reading.model
    if source.in_half:
        model = Model([in_half(layer) for layer in model.layers], wiring=model.wiring)
    if source.quantized:
        model = Model([in_int8(layer) for layer in model.layers], wiring=model.wiring)
    if options.hop:
        model = _with_hop(model, options.hop)
    window, notes = _window(source, options, reading), reading.states.notes
    if found := [f"{name} from {to}" for name, to in reading.states.pairs.items() if to and name not in options.states]:
        notes = [f"The session keeps these inputs, each from an output of the step before: {', '.join(found)}.", *notes]
    if source.quantized:
        notes = [*notes, QUANTIZED_NOTE]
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


def _with_fresh(source: Source, options: Options) -> Source:
    sizes = {each.name: each.sizes for each in declared_inputs(source, options)[0]}
    fresh = {name: np.asarray(values, np.float32) for name, values in options.fresh.items()}
    for name, values in fresh.items():
        if name not in sizes:
            raise InvalidModel(f"--fresh names {name!r}; expected one of the inputs {list(sizes)}")
        count = math.prod(size for size in sizes[name] if isinstance(size, int))
        if values.size not in (1, count) or not np.isfinite(values).all():
            raise InvalidModel(f"--fresh gives {name!r} {values.size} values; expected 1 or {count}, all finite")
    return replace(source, fresh={**source.fresh, **fresh})


def _read(source: Source, options: Options) -> Reading:
    """Reads the file with the states that its names show or, if those do not fit, by its wiring alone."""
    weights = sum(tensor.values.nbytes for layer in source.layers for tensor in layer.tensors.values())
    budget, check = Budget(source.proto.ByteSize() + weights), partial(check_reading, source)
    named, reading = pair_by_name(source, declared_inputs(source, options)[0], options), None
    try:
        reading = Reader(source, replace(options, states={**named, **options.states}), check, budget).read()
    except InvalidModel as error:
        if named and not isinstance(error, TooLarge):
            with suppress(InvalidModel):
                reading = Reader(source, options, check, budget).read()
        if reading is None:
            raise
    if ports := [name for name in options.fresh if name not in reading.states.pairs]:
        raise InvalidModel(f"--fresh names {ports[0]!r}; expected a state, which --state {ports[0]}=OUTPUT makes it")
    return reading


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
