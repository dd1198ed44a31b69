"""Runs an ONNX graph's nodes on labels: folds constants, moves data, and hands the rest to the operators' rules."""

import math
from typing import Any

import numpy as np
from onnx import AttributeProto, GraphProto, NodeProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from qlstm.convert.onnx_arithmetic import UNFINISHED, Polynomial, Power
from qlstm.convert.onnx_file import describe
from qlstm.convert.onnx_operators import RULES
from qlstm.convert.onnx_trace import ZERO, Call, Trace, Traced, check_size
from qlstm.errors import InvalidModel
from qlstm.model import Array

# Operators that only move data, and which of their inputs are the data.
_MOVERS = dict.fromkeys(
    (
        "Expand",
        "Flatten",
        "Gather",
        "Identity",
        "Reshape",
        "Slice",
        "Split",
        "Squeeze",
        "Tile",
        "Transpose",
        "Unsqueeze",
    ),
    slice(0, 1),
) | {"Concat": slice(None), "Where": slice(1, 3)}
MEASURES = ("Shape", "Size")
_OPEN_END = 10**9  # exporters write a bound of at least this for "to the end"
# What onnx and NumPy raise for operands that do not fit their operator.
MALFORMED = (ArithmeticError, AssertionError, LookupError, MemoryError, RuntimeError, TypeError, ValueError)


def _attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [item.decode() for item in value]
    return value.decode() if isinstance(value, bytes) else value


class Walk:
    def __init__(self, trace: Trace, opset: int, inputs: dict[str, Traced]) -> None:
        self.trace = trace
        self.opset = opset
        self.values: dict[str, Any] = {"": None, **inputs}
        self.nodes_done = 0

    def run(self, graph: GraphProto) -> list[Any]:
        self.values |= {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
        for node in graph.node:
            try:
                with np.errstate(all="ignore"):
                    results = self._node(node)
            except InvalidModel as error:
                raise type(error)(f"{describe(node)}: {error}") from None
            except MALFORMED as error:
                raise InvalidModel(f"{describe(node)}: its operands do not fit it ({error})") from None
            self.values |= {name: result for name, result in zip(node.output, results, strict=False) if name}
            self.nodes_done += 1
        return [self._value(output.name) for output in graph.output]

    def _value(self, name: str) -> Any:
        if name not in self.values:
            raise InvalidModel(f"{name!r} is a side output of an operator; expected only main outputs to be used")
        return self.values[name]

    def _node(self, node: NodeProto) -> list[Any]:
        attributes = {attribute.name: _attribute(attribute) for attribute in node.attribute}
        call = Call(node.op_type, [self._value(name) for name in node.input], attributes, self.opset)
        varying = [isinstance(value, Traced | Polynomial | Power) for value in call.inputs]
        if call.operator == "If":
            return self.run(attributes["then_branch" if call.constant(0).item() else "else_branch"])
        if call.operator.startswith(("Random", "Bernoulli", "Multinomial")):
            raise InvalidModel("draws random numbers; expected a model whose output follows from its input")
        if not any(varying):
            return self._evaluate(node, call, call.inputs)
        if call.operator in MEASURES:
            return self._evaluate(node, call, [call.labels()])
        if call.operator == "CastLike":
            return self._cast_like(call)
        squeezes_statistic = call.operator == "Squeeze" and isinstance(call.inputs[0], Polynomial)
        if call.operator in _MOVERS and any(varying[_MOVERS[call.operator]]) and not squeezes_statistic:
            return self._move(node, call)
        if call.operator not in RULES:
            if "Pool" in call.operator or call.operator.startswith("Reduce"):
                raise InvalidModel("pooling is not supported, across time or within a step. Use the LSTM's last step")
            raise InvalidModel("this operator is not supported. Leave it out of the export, and do it in the client")
        rule, known = RULES[call.operator]
        if unknown := attributes.keys() - known.split():
            raise InvalidModel(f"has the attribute {min(unknown)!r}; expected only: {known or 'none'}")
        result = rule(self.trace, call)
        return result if isinstance(result, list) else [result]

    def _cast_like(self, call: Call) -> list[Any]:
        value, like = call.inputs
        integer = self.trace.is_integer(like.labels) if isinstance(like, Traced) else False
        if integer or isinstance(like, np.ndarray):
            raise InvalidModel("casts the stream, or to the type of token ids; expected a float constant to be cast")
        return [value.astype(np.float32) if isinstance(value, np.ndarray) else value]

    def _move(self, node: NodeProto, call: Call) -> list[Traced]:
        data = range(len(call.inputs))[_MOVERS[call.operator]]
        inputs: list[Array | None] = []
        for index, value in enumerate(call.inputs):
            if index not in data:
                inputs.append(None if value is None else call.constant(index))
            elif isinstance(value, Traced):
                inputs.append(value.labels)
            elif not isinstance(value, np.ndarray):
                raise InvalidModel(f"its input {UNFINISHED}")
            elif value.any():
                raise InvalidModel("joins a constant to the stream; expected only layers' outputs")
            else:
                inputs.append(np.full(value.shape, ZERO, np.int64))
        if call.operator == "Slice":
            self._check_slice(call)
        return [Traced(labels) for labels in self._evaluate(node, call, inputs)]

    def _check_slice(self, call: Call) -> None:
        """A bound beyond the traced length cuts nothing here, but would cut a longer stream."""
        starts = call.constant(1, call.attributes.get("starts"))
        ends = call.constant(2, call.attributes.get("ends"))
        axes = call.constant(3, call.attributes.get("axes", np.arange(len(starts))))
        labels, length = call.labels(), self.trace.length
        for axis, *bounds in zip(axes.tolist(), starts.tolist(), ends.tolist(), strict=True):
            beyond = [bound for bound in bounds if length < abs(bound) < _OPEN_END]
            if self.trace.open_length and labels.shape[axis] == length and beyond:
                raise InvalidModel(f"cuts the stream at step {beyond[0]}; expected every step, or the last")

    def _evaluate(self, node: NodeProto, call: Call, inputs: list[Any]) -> list[Array]:
        check_size(_grown_size(call.operator, inputs))
        feeds = {name: value for name, value in zip(node.input, inputs, strict=True) if name}
        # In a graph of its own, because the evaluator reads a bare node by the latest opset.
        outputs = [helper.make_empty_tensor_value_info(name) for name in node.output]
        graph = helper.make_graph([node], "node", [], outputs)
        results = ReferenceEvaluator(graph, opsets={"": self.opset}).run(None, feeds)
        return [np.asarray(result) for result in results]


def _grown_size(operator: str, inputs: list[Any]) -> int:
    """How many values an operator makes, for those whose output can be far larger than the file."""
    if operator == "ConstantOfShape":
        return int(math.prod(inputs[0].tolist()))
    if operator == "Expand":
        return math.prod(np.broadcast_shapes(inputs[0].shape, tuple(inputs[1].tolist())))
    if operator == "Tile":
        return int(inputs[0].size * math.prod(inputs[1].tolist()))
    if operator == "Range":
        return int((inputs[1].item() - inputs[0].item()) / inputs[2].item())
    return 0
