"""Every audio bundle takes samples from -1 to 1. A model that wants another scale gets a layer that multiplies."""

import math
from importlib import import_module
from pathlib import Path

import numpy as np

from qlstm.errors import InvalidInput
from qlstm.model import Array, Model
from qlstm.model.draft import Draft
from qlstm.model.graph_layers import Map
from qlstm.model.wiring import constant_labels

_INT16_SCALE = 32768
_TYPED_FORMATS = {".onnx": "onnx", ".tflite": "tflite"}


def with_audio_scale(model: Model, source: Path, asked: float | None) -> tuple[Model, str]:
    """Also gives a sentence on the scale, since a wrong one gives wrong answers with no other sign."""
    if asked is not None and not (math.isfinite(asked) and 1e-9 < asked < 1e12):
        raise InvalidInput(f"--audio-scale is {asked:g}; expected a positive number, such as {_INT16_SCALE}")
    declared = set() if model.input.quantized else _int16_inputs(source) & set(model.input_slices)
    scale = asked or (_INT16_SCALE if declared else 1)
    if scale == 1:
        advice = f" If it was trained on int16 values, add --audio-scale {_INT16_SCALE}."
        return model, "The model gets samples from -1 to 1." if asked else f"Assumed: samples from -1 to 1.{advice}"
    if model.input.quantized:
        raise InvalidInput("found --audio-scale for a model that takes codes; expected its float version")
    names = declared or {port.name for port in model.inputs if port.size == model.inputs[0].size}
    note = f"The model gets samples from -{scale:,g} to {scale:,g}{'' if asked else ', as its input is int16'}."
    back = ", and its output is scaled back" if model.gives_audio else ""
    return _scaled(model, names, scale), f"{note} Send the bundle ordinary audio: it scales that itself{back}."


def _int16_inputs(source: Path) -> set[str]:
    if (name := _TYPED_FORMATS.get(source.suffix.lower())) is None:
        return set()
    from onnx import TensorProto

    graph = import_module(f"qlstm.convert.formats.{name}").parse(source).proto.graph
    return {each.name for each in graph.input if each.type.tensor_type.elem_type == TensorProto.INT16}


def _scaled(model: Model, names: set[str], scale: float) -> Model:
    draft = Draft.of(model)

    def times(labels: Array, factor: float) -> Array:
        reads = np.stack([labels.ravel(), constant_labels(np.full(labels.size, factor))], axis=1)
        return draft.add(Map, reads, labels.size, function="Mul").reshape(labels.shape)

    for port, labels in list(draft.inputs.items()):
        del draft.inputs[port]  # Each goes back at the end, which keeps their order.
        if port.name in names:
            draft.substitute(labels, times(draft.add_input(port), scale))
        else:
            draft.inputs[port] = labels
    if model.gives_audio:
        draft.outputs = {name: times(labels, 1 / scale) for name, labels in draft.outputs.items()}
    return draft.model(model.sample_rate, model.lag).with_window(model.window)
