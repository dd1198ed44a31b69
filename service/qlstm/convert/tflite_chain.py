"""Follows a TensorFlow Lite graph from its input to its output, and checks that it is a chain of whole steps."""

from typing import NamedTuple

import numpy as np

from qlstm.convert.tflite_file import Graph, Operand, Operator, only
from qlstm.convert.tflite_layers import BUILDERS, CELL_STATE, LSTM_OPERATORS, OUTPUT_STATE
from qlstm.errors import InvalidModel
from qlstm.model import Layer, Model

_RESHAPES = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS")
_SUPPORTED = (*BUILDERS, *_RESHAPES, "TRANSPOSE", "DEQUANTIZE")

_BACKWARDS = "A layer that reads backwards needs the whole sequence, so it cannot be streamed"
_ADVICE = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _BACKWARDS,
    "REVERSE_V2": _BACKWARDS,
    "REVERSE_SEQUENCE": _BACKWARDS,
    "WHILE": "The recurrent layer was exported as a loop; export it as a fused LSTM operator, with a fixed batch size",
    "SHAPE": "Export the model with a fixed batch size and length; they do not bind the served model",
    "STRIDED_SLICE": "If it picks the last step, export the LSTM with return_sequences=True and read the last output",
}


def build_model(graph: Graph) -> Model:
    _refuse_unsupported({operator.name for operator in graph.operators})
    if graph.subgraphs != 1:
        raise InvalidModel(f"found {graph.subgraphs} subgraphs; expected one. Export a single signature")
    chain = _Chain(only(graph.inputs, "model inputs"))
    output = only(graph.outputs, "model outputs")
    for index, operator in enumerate(graph.operators):
        try:
            chain.add(operator)
        except InvalidModel as error:
            raise InvalidModel(f"operator {index} ({operator.name}): {error}") from None
    if output is not chain.end:
        raise InvalidModel(f"the model's output is {output}; expected the last operator's, {chain.end}")
    return Model(chain.layers)


def _refuse_unsupported(names: set[str]) -> None:
    unsupported = sorted(names.difference(_SUPPORTED))
    if not unsupported:
        return
    advice = next((text for name, text in _ADVICE.items() if name in names), None)
    if names >= {"LOGISTIC", "TANH", "MUL"} and names.isdisjoint(LSTM_OPERATORS):
        advice = "Its cells seem to be unrolled into elementwise operators; export them as a fused LSTM operator"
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
        self._real_input = start.dtype == "float32"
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
        elif operator.name == "DEQUANTIZE" or (operator.name == "QUANTIZE" and source.dtype == "float32"):
            self._real_end(operator)
        else:
            self._layer(operator)
        self.end = operator.result

    @property
    def _step_size(self) -> int:
        return self.layers[-1].output.size if self.layers else self.end.shape[-1]

    def _layer(self, operator: Operator) -> None:
        layer = BUILDERS[operator.name](operator, self._step_size)
        _expect_elements(operator.result, self.end.elements // layer.input.size * layer.output.size)
        if operator.name in LSTM_OPERATORS:
            self._check_recurrence(operator)
        self.layers.append(layer)

    def _check_recurrence(self, operator: Operator) -> None:
        """Every LSTM must take the same axis for time, and keep its state to itself."""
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

    def _real_end(self, operator: Operator) -> None:
        """The service quantizes real input and dequantizes the output itself, so these make no layer."""
        if operator.name == "QUANTIZE" and (self.layers or not self._real_input):
            raise InvalidModel("it quantizes float values inside the model; expected floats only at its two ends")
        if operator.name == "QUANTIZE":
            self._real_input = False
        _expect_elements(operator.result, self.end.elements)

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


def _expect_elements(result: Operand, count: int) -> None:
    if result.elements != count:
        raise InvalidModel(f"the output is {result}; expected {count} values")


def _expect_same_codes(source: Operand, result: Operand) -> None:
    same_scale = np.array_equal(source.scales, result.scales) and np.array_equal(source.zero_points, result.zero_points)
    if source.dtype != result.dtype or not same_scale:
        raise InvalidModel(f"the output, {result}, has another type, scale or zero point; expected those of {source}")
