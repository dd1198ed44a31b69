"""Translates a subgraph operator by operator. A quantized tensor holds codes, and becomes real where one needs that."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from qlstm.convert.formats import tflite_layers as build
from qlstm.convert.formats.tflite_file import USE_SOURCE, Graph, Operand, Operator
from qlstm.convert.formats.tflite_operators import MOVES, ROWS, TYPES, Nodes, activate
from qlstm.convert.formats.writing import FAR, layer_node
from qlstm.errors import InvalidModel
from qlstm.model import Dequantize, IntegerActivation, Layer, Quantize, Signal

CELLS = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), build.lstm),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), build.rnn),
}
ON_CODES = {"RELU": "relu", "RELU6": "relu6", "LOGISTIC": "sigmoid", "TANH": "tanh", "QUANTIZE": "identity"}
_VARIABLES = ("CALL_ONCE", "VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE")
SUPPORTED = {*CELLS, *ROWS, *_VARIABLES, "FULLY_CONNECTED", "WHILE"}


def code_type(operand: Operand) -> Signal | None:
    return None if operand.dtype in (*TYPES, "complex64") else build.signal(operand)


def shared_code_type(operands: Sequence[Operand]) -> Signal | None:
    types = {None if operand.constant else code_type(operand) for operand in operands}
    return types.pop() if len(types) == 1 else None


@dataclass
class Variable:
    """A resource variable. Its values are real here, even if the file keeps codes."""

    name: str  # of its value when the call begins
    initial: Operand | None = None
    read: Operand | None = None  # as that value is first read
    assigned: str | None = None
    uses: list[Operand] = field(default_factory=list)


@dataclass
class Translation:
    """What all subgraphs share."""

    nodes: Nodes = field(default_factory=Nodes)
    layers: list[Layer] = field(default_factory=list)
    variables: dict[bytes, Variable] = field(default_factory=dict)
    cell_states: set[Operand] = field(default_factory=set)


class Scope:
    def __init__(self, shared: Translation, values: dict[Operand, Any], looped: bool = False) -> None:
        self._shared, self._g, self._values, self._looped = shared, shared.nodes, values, looped
        self._real: dict[Operand, str] = {}
        self._stored: dict[Operand | None, Operand] = {}  # the constant behind each that the file dequantizes

    def run(self, graph: Graph) -> None:
        for index, operator in enumerate(graph.operators):
            self._g.place = place = f"operator {index} ({operator.name})"
            try:
                if operator.name != "QUANTIZE" or operator.result not in self._values:  # An input may come as codes.
                    self._translate(replace(operator, inputs=[self._stored.get(x, x) for x in operator.inputs]))
            except InvalidModel as error:
                raise InvalidModel(f"{place}: {error}") from None
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
                raise InvalidModel(f"{place}: the file is damaged: its tensors or options do not fit it") from None

    def value(self, operand: Operand) -> Any:
        """Codes, if it is quantized and no constant."""
        operand = self._stored.get(operand, operand)
        if operand not in self._values:
            values = operand.real()
            name = self._g.constant(values.astype(np.int64) if values.dtype.kind in "iu" else values)
            self._values[operand] = self._g.Cast(name, to=TensorProto.FLOAT) if values.dtype == np.float16 else name
        return self._values[operand]

    def real(self, operand: Operand) -> Any:
        if operand.constant or not (codes := code_type(operand)):
            return self.value(operand)
        if operand not in self._real:
            self._real[operand] = self._each(Dequantize(input=codes, output=Signal(1)), self.value(operand))
        return self._real[operand]

    def set_real(self, operand: Operand, name: Any) -> None:
        codes = code_type(operand)
        self._values[operand] = self._each(Quantize(input=Signal(1), output=codes), name) if codes else name

    def _layer(self, layer: Layer, x: str) -> str:
        y = self._g.name()
        self._g.nodes.append(layer_node(self._shared.layers, layer, [x], [y], f"{y} of {self._g.place}"))
        return y

    def _each(self, layer: Layer, x: str) -> str:
        """Applies a layer of one value to a tensor of any shape."""
        return self._g.Squeeze(self._layer(layer, self._g.Unsqueeze(x, [-1])), [-1])

    def _translate(self, op: Operator) -> None:
        if op.name in _VARIABLES:
            return self._variable(op)
        source = op.required(0)
        if op.name == "DEQUANTIZE" and source.constant:
            # A float16 export also fills each cell's state from zeros. That stays a variable.
            if not op.result.variable or source.real().any():
                self._stored[op.result] = source
        elif op.name in CELLS:
            self._cell(op)
        elif op.name == "WHILE":
            self._loop(op)
        elif op.name == "FULLY_CONNECTED":
            self._dense(op)
        elif op.name == "SOFTMAX" and shared_code_type([source]):
            self._values[op.result] = self._layer(build.softmax(op), self.value(source))
        elif op.name in ON_CODES and (codes := shared_code_type([source])):
            layer = IntegerActivation(input=codes, output=build.signal(op.result), function=ON_CODES[op.name])
            self._values[op.result] = self._each(layer, self.value(source))
        else:
            self._row(op)

    def _row(self, op: Operator) -> None:
        row, fused = ROWS[op.name], op.options.get("FusedActivationFunction", "NONE")
        data = [x for x in (*op.inputs, *op.outputs) if x and x.dtype not in ("int32", "int64")]
        moves = op.name == "SHAPE" or (op.name in MOVES and fused == "NONE" and shared_code_type(data))
        if "CONV" in op.name and (bias := op.inputs[-1]) and bias.dtype == "int32" and not len(bias.scales):
            raise InvalidModel(f"the bias, {bias}, has no scale; expected that of the input times the weights'")

        def results(*inputs: Any) -> list[Any]:
            found = getattr(self._g, row)(*inputs) if isinstance(row, str) else row(self._g, op, *inputs)
            return found if isinstance(found, list) else [found]

        inputs = [(self.value(x) if moves else self.real(x)) if x else "" for x in op.inputs]
        if op.name in MOVES and op.result.dtype == "complex64":
            parts = ([x[part] if isinstance(x, tuple) else x for x in inputs] for part in (0, 1))
            found: list[Any] = list(zip(*(results(*part) for part in parts), strict=True))
        elif any(isinstance(x, tuple) for x in inputs) != (op.name in ("REAL", "IMAG", "COMPLEX_ABS")):
            raise InvalidModel("it computes on complex numbers; expected their real and imaginary parts, or their size")
        else:
            found = results(*inputs)
        for operand, name in zip(op.outputs, found, strict=True):
            if moves:
                self._values[operand] = name
            else:
                self.set_real(operand, activate(self._g, name, fused))

    def _dense(self, op: Operator) -> None:
        op.expect_option("WeightsFormat", "DEFAULT")
        g, source, weights, bias = self._g, op.required(0), op.required(1), op.optional(2)
        fused = op["FusedActivationFunction"]
        stored = not any(operand in self._values and not operand.constant for operand in (weights, bias) if operand)
        x = self.value(source) if stored else self.real(source)
        x = x if op["KeepNumDims"] else g.Reshape(x, [-1, weights.shape[1]])
        if not stored:
            y = g.MatMul(x, g.Transpose(self.real(weights), perm=[1, 0]))
            return self.set_real(op.result, activate(g, g.Add(y, self.real(bias)) if bias else y, fused))
        self._values[op.result] = self._layer(build.dense(op), x)
        if fused not in build.DENSE_ACTIVATIONS:
            self.set_real(op.result, activate(g, self.real(op.result), fused))
            self._real.pop(op.result, None)

    def _cell(self, op: Operator) -> None:
        g, layer, x = self._g, CELLS[op.name](op), self.value(op.required(0))
        for state in (operand for operand in op.inputs if operand and operand.variable):
            if self._looped or state in self._values or state in self._shared.cell_states:
                raise InvalidModel(f"it shares the state {state}; expected one that only it sets. {USE_SOURCE}")
            self._shared.cell_states.add(state)
        if "SEQUENCE" not in op.name:
            self._values[op.result] = g.Squeeze(self._layer(layer, g.Unsqueeze(x, [1])), [1])
        else:
            order = [1, 0, 2] if op["TimeMajor"] else [0, 1, 2]
            self._values[op.result] = g.Transpose(self._layer(layer, g.Transpose(x, perm=order)), perm=order)

    def _call(self, graph: Graph, inputs: list[str]) -> list[str]:
        """From real inputs to real outputs."""
        scope = Scope(self._shared, {}, looped=True)
        for operand, name in zip(graph.inputs, inputs, strict=True):
            scope.set_real(operand, name)
        scope.run(graph)
        return [scope.real(operand) for operand in graph.outputs]

    def _loop(self, op: Operator) -> None:
        g, place = self._g, self._g.place
        start = [self.real(op.required(position)) for position in range(len(op.inputs))]
        (begins,) = self._call(op.calls["Cond"], start)
        outer, g.nodes = g.nodes, []
        inputs = [g.name() for _ in range(2 + len(start))]  # after the iteration's number and condition
        results = self._call(op.calls["Body"], inputs[2:])
        outputs = [g.Identity(name) for name in (*self._call(op.calls["Cond"], results), *results)]
        reads, gives = ([helper.make_empty_tensor_value_info(name) for name in names] for names in (inputs, outputs))
        body, g.nodes, g.place = helper.make_graph(g.nodes, "body", reads, gives), outer, place
        for operand, name in zip(
            op.outputs, g.several("Loop", len(start), FAR, begins, *start, body=body), strict=True
        ):
            self.set_real(operand, name)

    def _variable(self, op: Operator) -> None:
        if op.name == "CALL_ONCE":
            return self._initialize(op.calls["Init"])
        if op.name == "VAR_HANDLE":
            key = (op["Container"] or b"") + b"/" + (op["SharedName"] or b"")
            self._values[op.result] = self._shared.variables.setdefault(key, Variable(self._g.name()))
            return
        variable = self._values[op.required(0)]
        variable.uses.append(operand := op.result if op.name == "READ_VARIABLE" else op.required(1))
        if op.name == "READ_VARIABLE":
            variable.read = variable.read or (None if variable.assigned else operand)
            self.set_real(operand, variable.assigned or variable.name)
        elif self._looped:
            raise InvalidModel(f"it changes a variable inside a loop; expected that after the loop. {USE_SOURCE}")
        else:
            variable.assigned = self.real(operand)

    def _initialize(self, graph: Graph) -> None:
        for op in graph.operators:
            if op.name == "ASSIGN_VARIABLE":
                self._values[op.required(0)].initial = self._stored.get(op.required(1), op.required(1))
            elif op.name in ("VAR_HANDLE", "DEQUANTIZE"):
                self._translate(op)
            else:
                raise InvalidModel(f"it starts a variable with {op.name}; expected a constant")
