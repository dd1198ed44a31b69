"""Changes a model's precision. docs/quantize.md says what each precision does to each layer."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qlstm.convert.calibration import Ranges, calibrate, has_integer_layers
from qlstm.convert.histogram import Range
from qlstm.convert.integer_forms import (
    BOUNDED_OUTPUTS,
    int8_signal,
    integer_dense,
    integer_lstm,
    symmetric,
)
from qlstm.convert.rounding import Moments
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import (
    Context,
    Conv1d,
    Dequantize,
    Embedding,
    FloatActivation,
    FloatDense,
    FloatLstm,
    FloatSoftmax,
    IntegerActivation,
    IntegerSoftmax,
    Layer,
    Model,
    Pad,
    Quantize,
    Signal,
    Tensor,
    Transpose,
)
from qlstm.model.bundle import LAYER_CLASSES

__all__ = ["PRECISIONS", "Ranges", "calibrate", "check_source", "joined", "quantize", "quantize_layers"]

PRECISIONS = ("int8", "int8-weights", "fp16", "fp32")

# With more classes, typical probabilities fall below a few codes of 1/256.
_MAX_INTEGER_SOFTMAX = 32
_MATRIX_LAYERS = (FloatLstm, FloatDense, Conv1d, Embedding)


def quantize(model: Model, precision: str, ranges: Ranges | None = None, only: Collection[str] | None = None) -> Model:
    """`model` in `precision`. int8 needs `ranges` from `calibrate`. `only` names the kinds of layer to change."""
    return joined(model, quantize_layers(model, precision, ranges, only))


def joined(model: Model, groups: Sequence[Sequence[Layer]]) -> Model:
    """`model` with each layer replaced by its group."""
    return Model([layer for group in groups for layer in group], model.sample_rate)


def quantize_layers(
    model: Model,
    precision: str,
    ranges: Ranges | None = None,
    only: Collection[str] | None = None,
    moments: Sequence[Moments] = (),
) -> list[list[Layer]]:
    """For each layer of `model`, the layers that take its place. Without `moments`, weights round to the nearest."""
    moments = moments or [{} for _ in model.layers]
    check_source(model, precision, only)
    if has_integer_layers(model):
        return [[layer] for layer in model.layers]
    if precision == "int8":
        return _integer_layers(model, _checked_ranges(model, ranges), only, moments)
    return [
        [_with_matrices(layer, precision, index, moments[index]) if _chosen(layer, only) else layer]
        for index, layer in enumerate(model.layers)
    ]


def check_source(model: Model, precision: str, only: Collection[str] | None = None) -> None:
    """Refuse a model that cannot take `precision`, before any time is spent on calibration."""
    if precision not in PRECISIONS:
        raise InvalidInput(f"the precision is {precision!r}; expected one of {', '.join(PRECISIONS)}")
    kinds = sorted({layer_class.kind for layer_class in LAYER_CLASSES})
    if unknown := sorted(set(only or ()) - set(kinds)):
        raise InvalidInput(f"found the layer kind {unknown[0]!r}; expected any of {', '.join(kinds)}")
    convertible = [
        (index, layer)
        for index, layer in enumerate(model.layers)
        if isinstance(layer, FloatLstm | FloatDense) and _chosen(layer, only)
    ]
    if has_integer_layers(model):
        if precision != "int8" or convertible:
            raise InvalidModel(
                f"the model already has int8 layers; expected a float model to make {precision} from. "
                "Convert the float original, or leave out --precision to keep this one as it is"
            )
    elif precision == "int8":
        if not convertible:
            raise InvalidModel("found no lstm or dense layer to make int8; expected at least one")
        for index, layer in convertible:
            if isinstance(layer, FloatLstm) and layer.activation != "tanh":
                raise InvalidModel(
                    f"layer {index} (lstm) has the activation {layer.activation}; expected tanh, the only one that "
                    "the int8 LSTM has. --precision int8-weights and fp16 keep any activation"
                )


def _chosen(layer: Layer, only: Collection[str] | None) -> bool:
    return only is None or layer.kind in only


def _with_matrices(layer: Layer, precision: str, index: int, moments: Moments) -> Layer:
    if not isinstance(layer, _MATRIX_LAYERS) or layer.precision == precision:
        return layer
    tensors = dict(layer.tensors)
    for name, real in ((name, tensor.real()) for name, tensor in layer.tensors.items() if tensor.values.ndim > 1):
        if precision == "fp16" and (peak := np.abs(real).max()) > np.finfo(np.float16).max:
            raise InvalidModel(f"{name} of layer {index} ({layer.kind}) holds {peak:g}; expected at most 65504 in fp16")
        if precision == "int8-weights":
            tensors[name] = symmetric(real, "int8", rows=True, moment=moments.get(name))
        else:
            tensors[name] = Tensor(real.astype(np.float16 if precision == "fp16" else np.float32))
    return replace(layer, tensors=tensors)


def _checked_ranges(model: Model, ranges: Ranges | None) -> Ranges:
    if ranges is None:
        raise InvalidInput("int8 was asked for without ranges; expected those that `calibrate` returns")
    if ranges.kinds != (kinds := tuple(layer.kind for layer in model.layers)):
        raise InvalidInput(f"the ranges are for the layers {', '.join(ranges.kinds)}; expected {', '.join(kinds)}")
    return ranges


def _integer_layers(
    model: Model, ranges: Ranges, only: Collection[str] | None, moments: Sequence[Moments]
) -> list[list[Layer]]:
    groups: list[list[Layer]] = []
    signal = model.input
    for index, (layer, seen) in enumerate(zip(model.layers, ranges.layers, strict=True)):
        following = model.layers[index + 1 : index + 2]
        try:
            if isinstance(layer, FloatDense) and following and isinstance(following[0], FloatLstm):
                seen = {**seen, "output": ranges.layers[index + 1]["input"]}
            group = _integer_form(layer, signal, seen, moments[index]) if _chosen(layer, only) else None
        except KeyError as error:
            raise InvalidInput(f"layer {index} ({layer.kind}) has no range {error}; calibrate this model") from None
        group = group or [layer]
        # The model's own input needs no conversion: it takes real values or codes.
        if groups and group[0].input != signal:
            conversion = Dequantize if signal.quantized else Quantize
            group.insert(0, conversion(input=signal, output=group[0].input))
        groups.append(group)
        signal = group[-1].output
    return groups


def _integer_form(layer: Layer, signal: Signal, seen: Mapping[str, Range], moments: Moments) -> list[Layer] | None:
    """Integer layers that do the work of `layer`, whose input arrives as `signal`. None leaves it float."""
    if isinstance(layer, FloatLstm | FloatDense):
        source = signal if signal.quantized else int8_signal(signal.size, seen["input"])
        if isinstance(layer, FloatLstm):
            return [integer_lstm(layer, source, seen, moments)]
        return integer_dense(layer, source, seen, moments)
    if not signal.quantized:
        return None  # the rest gain nothing from being the first to round
    if isinstance(layer, FloatActivation):
        # A ReLU keeps its input's codes, so that nothing is rounded twice.
        result = signal
        if layer.function in BOUNDED_OUTPUTS:
            result = int8_signal(signal.size, BOUNDED_OUTPUTS[layer.function])
        return [IntegerActivation(input=signal, output=result, function=layer.function)]
    if isinstance(layer, FloatSoftmax) and not layer.log and signal.size <= _MAX_INTEGER_SOFTMAX:
        result = int8_signal(signal.size, BOUNDED_OUTPUTS["softmax"])
        return [IntegerSoftmax(input=signal, output=result, beta=layer.beta)]
    if isinstance(layer, Context | Pad | Transpose):
        return [replace(layer, input=signal, output=replace(signal, size=layer.output.size))]
    return None
