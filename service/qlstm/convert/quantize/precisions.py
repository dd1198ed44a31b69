"""Gives each layer of a model its form in a precision."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from qlstm.convert.quantize.calibration import Ranges, has_integer_layers
from qlstm.convert.quantize.histogram import Range
from qlstm.convert.quantize.integer_forms import (
    BOUNDED_OUTPUTS,
    has_integer_form,
    int8_signal,
    integer_dense,
    integer_lstm,
    symmetric,
)
from qlstm.convert.quantize.rebuild import Rebuilt, readers, rebuild, same_values
from qlstm.convert.quantize.rounding import Moments
from qlstm.convert.quantize.speech import search_layers
from qlstm.errors import InvalidInput, InvalidModel
from qlstm.model import (
    Context,
    FloatActivation,
    FloatDense,
    FloatLstm,
    FloatSoftmax,
    IntegerActivation,
    IntegerSoftmax,
    Layer,
    Model,
    Pad,
    Signal,
    Tensor,
    Transpose,
)
from qlstm.model.bundle import LAYER_CLASSES
from qlstm.model.wiring import FIRST_LAYER

PRECISIONS = ("int8", "int8-weights", "fp16", "fp32")

# With more classes, typical probabilities fall below a few codes of 1/256.
_MAX_INTEGER_SOFTMAX = 32


def quantize(model: Model, precision: str, ranges: Ranges | None = None, only: Collection[str] | None = None) -> Model:
    """`model` in `precision`. int8 needs `ranges` from `calibrate`. `only` names the kinds of layer to change."""
    check_source(model, precision, only)
    if has_integer_layers(model):
        return model
    return in_precisions(model, [precision if _chosen(layer, only) else None for layer in model.layers], ranges).model


def in_precisions(
    model: Model, precisions: Sequence[str | None], ranges: Ranges | None = None, moments: Sequence[Moments] = ()
) -> Rebuilt:
    """A float model with each layer in its own precision, or as it is for None.

    Without `moments`, weights round to the nearest code.
    """
    # A search stays as it is. 256 codes would tie its best tokens, and float16 make them depend on the batch.
    searching = search_layers(model)
    precisions = [None if index in searching else each for index, each in enumerate(precisions)]
    seen = _shared_ranges(model, precisions, ranges) if "int8" in precisions else []

    def form(index: int, signal: Signal) -> list[Layer]:
        layer, precision, guide = model.layers[index], precisions[index], moments[index] if moments else {}
        if precision != "int8":
            return [_with_matrices(layer, precision, index, guide) if precision else layer]
        try:
            return _integer_form(layer, signal, seen[index], guide) or [layer]
        except KeyError as error:
            raise InvalidInput(f"layer {index} ({layer.kind}) has no range {error}; calibrate this model") from None

    usual = {index: each["usual_input"] for index, each in enumerate(seen) if "usual_input" in each}
    return rebuild(model, form, usual)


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
        for index, layer in convertible:
            if isinstance(layer, FloatLstm) and layer.activation != "tanh":
                raise InvalidModel(
                    f"layer {index} (lstm) has the activation {layer.activation}; expected tanh, the only one that "
                    "the int8 LSTM has. --precision int8-weights and fp16 keep any activation"
                )
        if not any(has_integer_form(layer) for _, layer in convertible):
            raise InvalidModel(
                "found no lstm or dense layer to make int8; expected at least one. An LSTM with hard sigmoids has no "
                "int8 form, nor has a GRU or a convolution. --precision int8-weights and fp16 take them all"
            )


def _chosen(layer: Layer, only: Collection[str] | None) -> bool:
    return only is None or layer.kind in only


def has_matrices(layer: Layer) -> bool:
    return any(tensor.values.ndim > 1 for tensor in layer.tensors.values())


def _with_matrices(layer: Layer, precision: str, index: int, moments: Moments) -> Layer:
    if layer.precision == precision or not has_matrices(layer):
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


def _shared_ranges(model: Model, precisions: Sequence[str | None], ranges: Ranges | None) -> list[dict[str, Range]]:
    """Each layer's ranges, made to agree so that no value is rounded twice."""
    if ranges is None:
        raise InvalidInput("int8 was asked for without ranges; expected those that `calibrate` returns")
    if ranges.kinds != (kinds := tuple(layer.kind for layer in model.layers)):
        raise InvalidInput(f"the ranges are for the layers {', '.join(ranges.kinds)}; expected {', '.join(kinds)}")
    seen, wires = [dict(each) for each in ranges.layers], model.wiring.reads
    takers = [index for index, precision in enumerate(precisions) if precision == "int8" and "input" in seen[index]]
    for index in takers:
        lows, highs = zip(*(seen[n]["input"] for n in takers if same_values(wires[n], wires[index])), strict=True)
        seen[index]["input"] = min(lows), max(highs)
    for index, layer in enumerate(model.layers):
        first, *others = readers(model, FIRST_LAYER + index) or [len(wires)]
        if isinstance(layer, FloatDense) and not others and first in takers:
            following = model.layers[first]
            if isinstance(following, FloatLstm) and has_integer_form(following) and len(wires[first].sources) == 1:
                seen[index]["output"] = seen[first]["input"]
    return seen


def _integer_form(layer: Layer, signal: Signal, seen: Mapping[str, Range], moments: Moments) -> list[Layer] | None:
    """Integer layers that do the work of `layer`, whose input arrives as `signal`. None leaves it float."""
    if isinstance(layer, FloatLstm | FloatDense) and has_integer_form(layer):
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
        fresh = {name: Tensor(signal.quantize(tensor.values)) for name, tensor in layer.tensors.items()}
        return [replace(layer, input=signal, output=replace(signal, size=layer.output.size), tensors=fresh)]
    return None
