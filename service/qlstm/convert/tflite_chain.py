"""Follows a TensorFlow Lite graph from its input to its output, and checks that it is a chain of whole steps."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from qlstm.convert.tflite_file import Graph, Operand, Operator, only
from qlstm.convert.tflite_layers import BUILDERS, CELL_STATE, LSTM_OPERATORS, OUTPUT_STATE
from qlstm.errors import InvalidModel
from qlstm.model import Context, Dequantize, Layer, Model

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_SUPPORTED = (*BUILDERS, *_RESHAPES, "TRANSPOSE", "STRIDED_SLICE")

_BACKWARDS = "A layer that reads backwards needs the whole sequence, so it cannot be streamed"
_SOURCE = "Convert the model that it was made from instead, saved as .keras or exported to .onnx"
_ADVICE = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _BACKWARDS,
    "REVERSE_V2": _BACKWARDS,
    "REVERSE_SEQUENCE": _BACKWARDS,
    "WHILE": f"The recurrent layer was exported as a loop, as Keras 3 does. {_SOURCE}",
    "SHAPE": "Export the model with a fixed batch size and length; they do not bind the served model",
    "GATHER": _SOURCE,
    "EMBEDDING_LOOKUP": _SOURCE,
}


def build_model(graph: Graph) -> Model:
    _refuse_unsupported({operator.name for operator in graph.operators})
    if graph.subgraphs != 1:
        raise InvalidModel(f"found {graph.subgraphs} subgraphs; expected one. Export a single signature")
    chain = _Chain(only(graph.inputs, "model inputs"))
    output = only(graph.outputs, "model outputs")
    for index, operator in _with_stored_weights(graph.operators):
        try:
            chain.add(operator)
        except InvalidModel as error:
            raise InvalidModel(f"operator {index} ({operator.name}): {error}") from None
    if output is not chain.end:
        raise InvalidModel(f"the model's output is {output}; expected the last operator's, {chain.end}")
    # The service answers real input with real output by itself.
    real_end = len(chain.layers) > 1 and isinstance(chain.layers[-1], Dequantize)
    return Model(chain.layers[:-1] if real_end else chain.layers)


def _with_stored_weights(operators: list[Operator]) -> Iterator[tuple[int, Operator]]:
    """The operators and their places. One that reads a dequantized constant is given the constant itself."""
    stored: dict[Operand | None, Operand] = {}
    for index, operator in enumerate(operators):
        source = operator.optional(0)
        if operator.name != "DEQUANTIZE" or source is None or not source.data or source.variable:
            yield index, replace(operator, inputs=[stored.get(operand, operand) for operand in operator.inputs])
        elif not operator.result.variable or source.values().any() or source.zero_points.any():
            stored[operator.result] = source  # a float16 export also fills each state from zeros; that stays a variable


def _refuse_unsupported(names: set[str]) -> None:
    unsupported = sorted(names.difference(_SUPPORTED))
    if not unsupported:
        return
    advice = next((text for name, text in _ADVICE.items() if name in names), None)
    if names >= {"LOGISTIC", "TANH", "MUL"} and names.isdisjoint(LSTM_OPERATORS):
        advice = f"Its cells seem to be unrolled into elementwise operators. {_SOURCE}"
    raise InvalidModel(
        f"unsupported operators: {', '.join(unsupported)}. {advice or 'Expected only ' + ', '.join(_SUPPORTED)}"
    )


class _Layout(NamedTuple):
    """How the steps of all streams lie in a tensor, whatever its shape."""

    batch: int
    steps: int
    time_major: bool

    @classmethod
    def of(cls, batch: int, steps: int, time_major: bool) -> "_Layout":
        return cls(batch, steps, time_major and batch > 1 and steps > 1)  # otherwise both orders are the same

    @property
    def shape(self) -> tuple[int, int]:
        return (self.steps, self.batch) if self.time_major else (self.batch, self.steps)

    def __str__(self) -> str:
        return f"{self.batch} streams of {self.steps} steps, {'time' if self.time_major else 'batch'} first"


class _Chain:
    def __init__(self, start: Operand) -> None:
        self.end = start
        self.layers: list[Layer] = []
        self._summarized = False  # only the last step's output has a meaning from here on
        self._layout: _Layout | None = None  # known from the first LSTM on
        self._states: set[Operand] = set()

    def add(self, operator: Operator) -> None:
        source, result = operator.required(0), operator.outputs[0] if operator.outputs else None
        if source is not self.end:
            raise InvalidModel(f"it reads {source}; expected {self.end}, because a model is one chain of layers")
        for operand in (source, result):
            if operand is not None and min(operand.shape, default=0) < 1:
                raise InvalidModel(f"{operand} has no fixed shape; expected sizes of 1 or more")

        if operator.name in _RESHAPES:
            self._reshape(operator)
        elif operator.name == "TRANSPOSE":
            self._transpose(operator)
        elif operator.name == "STRIDED_SLICE":
            self._last_step(operator)
        elif operator.name == "QUANTIZE" and source.dtype == "float32" and not self.layers:
            _expect_elements(operator.result, source.elements)  # the service quantizes real input by itself
        else:
            self._layer(operator)
        self.end = operator.result

    @property
    def _step_size(self) -> int:
        return self.layers[-1].output.size if self.layers else self.end.shape[-1]

    def _layer(self, operator: Operator) -> None:
        if operator.name == "FULLY_CONNECTED":
            self._join_steps(operator)
        layer = BUILDERS[operator.name](operator, self._step_size)
        _expect_elements(operator.result, self.end.elements // layer.input.size * layer.output.size)
        if operator.name in LSTM_OPERATORS:
            self._check_recurrence(operator)
        self.layers.append(layer)

    def _check_recurrence(self, operator: Operator) -> None:
        """Every LSTM must take the same axis for time, and keep its state to itself."""
        if self._summarized:
            raise InvalidModel("it follows the last step, or all steps flattened; expected it to read every step")
        shape, rank = self.end.shape, 2 if operator.name == "LSTM" else 3
        if len(shape) != rank:
            raise InvalidModel(f"the input is {self.end}; expected {rank} dimensions")
        if operator.name == "LSTM":
            layout = _Layout.of(shape[0], 1, False)
        elif operator.options["TimeMajor"]:
            layout = _Layout.of(shape[1], shape[0], True)
        else:
            layout = _Layout.of(shape[0], shape[1], False)
        if self._layout not in (None, layout):
            raise InvalidModel(f"it reads its input as {layout}; expected {self._layout}, as the LSTM before it wrote")
        self._layout = layout
        for state in (operator.required(OUTPUT_STATE), operator.required(CELL_STATE)):
            if state in self._states:
                raise InvalidModel(f"it shares the state {state} with another LSTM; expected its own")
            self._states.add(state)

    def _join_steps(self, operator: Operator) -> None:
        """Before a dense layer that reads all the steps at once, keep as many of the latest."""
        layout, before = self._layout, self.layers[-1].output if self.layers else None
        if layout is None or before is None or layout.steps == 1 or layout.time_major:
            return
        size = layout.steps * before.size
        if operator.required(1).shape[1:] == (size,):
            self.layers.append(Context(input=before, output=replace(before, size=size)))
            self._summarize(layout)

    def _last_step(self, operator: Operator) -> None:
        """Every step gets an output, so taking the last one makes no layer."""
        source, layout, kept = self.end, self._layout, _kept_ranges(operator)
        _expect_same_codes(source, operator.result)
        _expect_elements(operator.result, math.prod(map(len, kept)))
        cut = [axis for axis, size in enumerate(source.shape) if kept[axis] != range(size)]
        if not cut:
            return
        if layout is not None and len(cut) == 1:
            axis, step = cut[0], self._step_size * (layout.batch if layout.time_major else 1)
            is_time = source.shape[axis] == layout.steps and math.prod(source.shape[axis + 1 :]) == step
            if is_time and kept[axis] == range(layout.steps - 1, layout.steps):
                return self._summarize(layout)
        raise InvalidModel(f"it takes {kept} of {source}; expected the whole of an LSTM's last step")

    def _summarize(self, layout: _Layout) -> None:
        self._layout, self._summarized = _Layout.of(layout.batch, 1, False), True

    def _reshape(self, operator: Operator) -> None:
        """A reshape moves no value. Whether the next layer still sees whole steps is that layer's check."""
        source, result = self.end, operator.result
        _expect_elements(result, source.elements)
        if operator.name == "RESHAPE" and (target := operator.optional(1)) is not None:
            sizes = target.values().ravel().tolist()
            if len(sizes) != len(result.shape) or any(
                s not in (-1, r) for s, r in zip(sizes, result.shape, strict=True)
            ):
                raise InvalidModel(f"it reshapes to {sizes[:8]}; expected the shape of its output, {result}")
        _expect_same_codes(source, result)

    def _transpose(self, operator: Operator) -> None:
        source, result = self.end, operator.result
        order = operator.required(1).values().ravel().tolist()
        if sorted(order) != list(range(len(source.shape))) or result.shape != tuple(
            source.shape[int(a)] for a in order
        ):
            raise InvalidModel(f"the order {order[:8]} does not take {source} to {result}")
        _expect_same_codes(source, result)
        moved = [axis for axis in order if source.shape[int(axis)] > 1]
        if moved == sorted(moved):
            return
        layout = self._layout
        swaps_time_and_batch = order == [1, 0, 2] and source.shape[2] == self._step_size
        if not swaps_time_and_batch or (layout is not None and layout.shape != source.shape[:2]):
            raise InvalidModel(f"it puts the axes of {source} in the order {order}; expected a swap of time and batch")
        if layout is not None:
            self._layout = _Layout.of(layout.batch, layout.steps, not layout.time_major)


def _kept_ranges(operator: Operator) -> list[range]:
    """The indices that a STRIDED_SLICE keeps on each axis."""
    for option in ("EllipsisMask", "NewAxisMask", "Offset"):
        operator.expect_option(option, 0)
    shape = operator.required(0).shape
    bounds = [operator.required(position).values() for position in (1, 2, 3)]
    if any(b.shape != (len(shape),) or b.dtype.kind != "i" for b in bounds) or not bounds[2].all():
        raise InvalidModel(f"expected a whole begin, end and stride other than 0 for each of the {len(shape)} axes")
    kept = []
    for axis, (size, begin, end, stride) in enumerate(zip(shape, *(b.tolist() for b in bounds), strict=True)):
        no_begin, no_end, shrink = (operator.options[f"{m}Mask"] >> axis & 1 for m in ("Begin", "End", "ShrinkAxis"))
        indices = range(size)[None if no_begin else begin : None if no_end or shrink else end : stride]
        kept.append(indices[:1] if shrink else indices)
    return kept


def _expect_elements(result: Operand, count: int) -> None:
    if result.elements != count:
        raise InvalidModel(f"the output is {result}; expected {count} values")


def _expect_same_codes(source: Operand, result: Operand) -> None:
    same_scale = np.array_equal(source.scales, result.scales) and np.array_equal(source.zero_points, result.zero_points)
    if source.dtype != result.dtype or not same_scale:
        raise InvalidModel(f"the output, {result}, has another type, scale or zero point; expected those of {source}")
