"""Runs a graph of ONNX operators: on numbers where they are known, and on the tape where they depend on an input."""

import inspect
import itertools
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, helper, numpy_helper, shape_inference
from onnx.reference import ReferenceEvaluator

from qlstm.convert.core import integers
from qlstm.convert.core.operators.arithmetic import Arithmetic
from qlstm.convert.core.operators.base import Labels, Operators, is_constant
from qlstm.convert.core.operators.movers import Movers
from qlstm.convert.core.operators.recurrent import Recurrent
from qlstm.convert.core.operators.windows import Windows
from qlstm.convert.core.source import DOMAIN, Source, run_layer
from qlstm.convert.core.tape import Misfit, Tape, Traced, check_size
from qlstm.errors import InvalidModel
from qlstm.model import OPERATORS, Array
from qlstm.model.wiring import constant_labels, constant_of

Value = Traced | Array
_Scope = MutableMapping[str, Any]  # of values, and of sequences as lists
STANDARD = ("", "ai.onnx")
_MAX_ITERATIONS, _MAX_NODES = 1 << 14, 1 << 19  # of all loops together, and of the nodes that they run
_COUNTED_REACH = 128  # A file that numbers its steps may treat later ones differently, which a short trace would miss.
_SHAPE_SIZE = 64  # Larger constants do not say what shape a result has.
_POOLING_COST = 64  # of a value that Python visits, against one that NumPy does
_MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
_ONNX_ERRORS = (shape_inference.InferenceError, onnx.checker.ValidationError, onnx.defs.SchemaError)
# On integers, a float32 would not round as the first do, nor wrap around as the second do on small or unsigned ones.
_ROUNDING = ("Pow", "Erf", "Gemm", "ReduceMean", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "Resize")
_WRAPPING = ("Add", "Sub", "Mul", "Neg", "Abs", "MatMul", "Einsum", "CumSum", "ReduceSum", "ReduceProd")


def describe(node: NodeProto) -> str:
    operator = node.op_type if node.domain in STANDARD else f"{node.domain}.{node.op_type}"
    return f"{operator} {node.name or next(filter(None, node.output), '')!r}"


def opset_of(proto: onnx.ModelProto | FunctionProto) -> int:
    return max((entry.version for entry in proto.opset_import if entry.domain in STANDARD), default=0)


def walk(source: Source, tape: Tape, inputs: Mapping[str, Value]) -> dict[str, Value]:
    graph = source.proto.graph
    with np.errstate(all="ignore"):
        values = _Walk(source, tape, inputs, opset_of(source.proto)).graph(graph, {}, inputs)
    if any(isinstance(value, list) for value in values):
        raise InvalidModel("has a sequence as an output; expected tensors")
    return {info.name: value for info, value in zip(graph.output, values, strict=True)}


@dataclass
class _Walk:
    source: Source
    tape: Tape
    inputs: Mapping[str, Value]
    opset: int
    iterations: int = 0
    nodes: int = 0
    looping: bool = False

    def graph(self, graph: GraphProto, outer: _Scope, inputs: Mapping[str, Any]) -> list[Any]:
        try:
            scope = ChainMap({each.name: numpy_helper.to_array(each) for each in graph.initializer} | {**inputs}, outer)
        except _MALFORMED as error:
            raise InvalidModel(f"has damaged weights: {error}") from None
        return self._run(graph.node, scope, [info.name for info in graph.output])

    def _run(self, nodes: Sequence[NodeProto], scope: _Scope, outputs: Sequence[str]) -> list[Any]:
        for node in nodes:
            self.nodes += 1
            try:
                values = [scope[name] if name else None for name in node.input]
                results = self._node(node, values, scope)
                # Later iterations reuse the memory of the first.
                self.tape.hold(0 if self.looping else _new_bytes(results, values))
                if any(node.output[len(results) :]):
                    raise InvalidModel(f"has {len(node.output)} outputs; expected only the first {len(results)}")
            except InvalidModel as error:
                raise type(error)(f"{describe(node)} {error}") from None
            except (*_MALFORMED, *_ONNX_ERRORS) as error:
                raise Misfit(f"{describe(node)} does not fit its inputs: {' '.join(str(error).split())}") from None
            scope.update(zip(node.output, results, strict=False))
        return [scope[name] for name in outputs]

    def _node(self, node: NodeProto, values: list[Any], scope: _Scope) -> list[Any]:
        name, attributes = node.op_type, {each.name: _attribute(each) for each in node.attribute}
        if (node.domain, name) == (DOMAIN, "Layer"):
            layer, labels = self.source.layers[attributes["index"]], list(map(_labels, values))
            results = run_layer(layer, labels, self.tape.apply, self.tape.recur)
            return [_value(result, np.dtype(layer.output.dtype)) for result in results]
        if name.startswith("Random") or name in ("Bernoulli", "Multinomial"):
            raise InvalidModel("draws random numbers; expected the same result each time. Make them an input")
        if name in ("If", "Loop", "Scan"):
            return list(getattr(self, f"_{name.lower()}")(scope, *values, **attributes))
        if name == "Constant" and "value" in attributes:
            return [attributes["value"]]
        if (result := self._without_arithmetic(name, values, attributes)) is not None:
            return [result]
        schema = onnx.defs.get_schema(name, self.opset)
        given = {name: value for name, value in zip(node.input, values, strict=True) if name}
        types = {name: _type(value) for name, value in given.items()}
        dtypes = self._infer(schema, node, given, types)
        if name == "Range" and any(np.array_equal(each, self.tape.length) for each in values):
            self.tape.reach = max(self.tape.reach, _COUNTED_REACH)
        folding = not any(isinstance(value, Traced) for value in values)
        moves = hasattr(Movers, name) and not (
            name == "Gather" and isinstance(values[1], Traced) and not isinstance(values[0], Traced)
        )
        if folding and not moves:
            _check_folding(name, values, attributes)
            inputs, outputs = ([onnx.ValueInfoProto(name=n) for n in names if n] for names in (given, node.output))
            evaluator = ReferenceEvaluator(
                helper.make_graph([node], "fold", inputs, outputs), {node.domain: self.opset}
            )
            return [
                np.asarray(result, dtype) for result, dtype in zip(evaluator.run(None, given), dtypes, strict=False)
            ]
        if dtypes[0].kind in "iu" and (
            name in _ROUNDING or (name in _WRAPPING and dtypes[0] not in (np.int32, np.int64))
        ):
            raise InvalidModel(f"computes with {dtypes[0]}; expected floats. Cast its inputs first")
        context = self.tape, self.opset, len(node.output), values[0].dtype, dtypes[0], folding
        method = getattr(Movers(*context), name) if moves else _method(name, context)
        if method is None or (name == "LayerNormalization" and any(node.output[1:])):
            return self._inline(schema, node, values, types)
        operands = integers.checked_operands(self.tape, name, values, self.inputs.values())
        found = self._call(method, operands, attributes, folding)
        if integers.computes_integers(name, dtypes[0]):
            found = integers.checked(self.tape, found)
        pairs = zip(found if isinstance(found, list) else [found], dtypes, strict=False)
        return [np.asarray(result, dtype) if folding else _value(result, dtype) for result, dtype in pairs]

    def _infer(
        self, schema: onnx.defs.OpSchema, node: NodeProto, given: Mapping[str, Value], types: dict[str, TypeProto]
    ) -> list[np.dtype[Any]]:
        """The types of a node's outputs. ONNX's own inference also checks its inputs, and tells sizes beforehand."""
        small = {n: v for n, v in given.items() if not isinstance(v, Traced) and v.size <= _SHAPE_SIZE and v.ndim < 2}
        data = {name: numpy_helper.from_array(value) for name, value in small.items()}
        opsets = [helper.make_opsetid("", self.opset)]
        found = shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        results = [found.get(name, TypeProto()).tensor_type for name in node.output]
        for result in results:
            check_size(math.prod(max(axis.dim_value, 1) for axis in result.shape.dim))
        first = next(iter(given.values()), np.float32()).dtype
        return [helper.tensor_dtype_to_np_dtype(each.elem_type) if each.elem_type else first for each in results]

    def _call(self, method: Callable[..., Any], values: list[Any], attributes: dict[str, Any], folding: bool) -> Any:
        signature = inspect.signature(method)
        try:
            signature.bind(*values, **attributes)
        except TypeError:
            unknown = " and ".join(sorted(attributes.keys() - signature.parameters.keys())) or "an input"
            raise InvalidModel(f"has {unknown}, which is not supported; expected an export without it") from None
        kinds = [each.annotation for each in signature.parameters.values() if each.kind < each.KEYWORD_ONLY]
        arguments = []
        for value, kind in zip(values, itertools.chain(kinds, itertools.repeat(kinds[-1])), strict=False):
            as_labels = kind in (Labels, Labels | None)
            arguments.append(value if value is None or folding else _labels(value) if as_labels else self._known(value))
        return method(*arguments, **attributes)

    def _origins(self, value: Value) -> tuple[list[str], bool]:
        """The inputs that a value depends on, and whether the first, which is the model's data, is among them."""
        index, needed = self.tape.index, np.zeros(self.tape.size, bool)
        needed[index(_labels(value))] = True
        for call in reversed(self.tape.calls):
            needed[index(call.reads[needed[index(call.gives)].any(axis=1)])] = True
        reached = {n: needed[index(each.labels)].any() for n, each in self.inputs.items() if isinstance(each, Traced)}
        return [name for name in reached if reached[name]], bool(next(iter(reached.values())))

    def _known(self, value: Any) -> Any:
        """A value that must not depend on an input."""
        if not isinstance(value, Traced):
            return value
        names, on_data = self._origins(value)
        advice = f"If that is a setting, fix it with {' '.join(f'--set {name}=VALUE' for name in names)}"
        if on_data:
            advice = "Export the model so that its weights, shapes, indices and loops do not depend on its data"
        raise InvalidModel(f"needs a constant where it depends on the input {' and '.join(map(repr, names))}. {advice}")

    def _inline(self, schema: Any, node: NodeProto, values: list[Any], types: Mapping[str, TypeProto]) -> list[Any]:
        """Runs the simpler operators by which ONNX defines this one."""
        if node.op_type == "ConstantOfShape":
            self._known(values[0])
        if schema.has_context_dependent_function:
            typed = [types.get(name, TypeProto()).SerializeToString() for name in node.input]
            body = FunctionProto.FromString(schema.get_context_dependent_function(node.SerializeToString(), typed))
        elif schema.has_function:
            body = schema.function_body
        else:
            raise InvalidModel(
                "is not supported; expected an operator that docs/formats.md lists. Export the model without it"
            )
        attributes = {name: each.default_value for name, each in schema.attributes.items()}
        attributes |= {each.name: each for each in node.attribute}
        for inner in body.node:
            for each in [each for each in inner.attribute if each.ref_attr_name]:
                inner.attribute.remove(each)
                if attributes[each.ref_attr_name].type:
                    inner.attribute.append(attributes[each.ref_attr_name])
                    inner.attribute[-1].name = each.name
        scope = dict(itertools.zip_longest(body.input, values))
        walker = _Walk(self.source, self.tape, self.inputs, opset_of(body) or self.opset)
        wanted = [name if used else body.output[0] for name, used in zip(body.output, node.output, strict=False)]
        return walker._run(body.node, scope, wanted)

    def _without_arithmetic(self, name: str, values: list[Any], attributes: dict[str, Any]) -> Any:
        """The result of an operator on shapes or sequences, and None for any other."""
        optional: list[Any] = [*values, None, None, None]
        first, second, third = optional[:3]
        match name:
            case "Identity":
                return first
            case "Shape":
                return np.array(_array(first).shape[attributes.get("start") : attributes.get("end")], np.int64)
            case "Size" | "SequenceLength":
                return np.array(len(first) if isinstance(first, list) else _array(first).size, np.int64)
            case "SequenceEmpty" | "SequenceConstruct":
                return values
            case "SequenceAt":
                return first[self._known(second).item()]
            case "SequenceInsert":
                place = len(first) if third is None else self._known(third).item()
                return [*first[:place], second, *first[place:]]
            case "ConcatFromSequence":
                return _join(np.stack if attributes.get("new_axis") else np.concatenate, first, attributes["axis"])
            case "SplitToSequence":
                axis, sizes = attributes.get("axis", 0), self._known(np.array(1) if second is None else second)
                cuts = np.cumsum(sizes)[:-1] if sizes.ndim else np.arange(sizes, _array(first).shape[axis], sizes)
                dropped = axis if second is None and not attributes.get("keepdims", 1) else ()
                return [_like(first, part.squeeze(dropped)) for part in np.split(_array(first), cuts, axis)]
        return None

    def _if(self, scope: _Scope, condition: Value, then_branch: GraphProto, else_branch: GraphProto) -> list[Any]:
        if isinstance(condition, Traced) and self._origins(condition)[1]:
            pairs = list(zip(self.graph(then_branch, scope, {}), self.graph(else_branch, scope, {}), strict=True))
            if all(_array(yes).shape == _array(no).shape for yes, no in pairs):
                select = partial(Operators(self.tape).map, "Where", condition.labels.reshape(()))
                return [_value(select(_labels(yes), _labels(no)), yes.dtype) for yes, no in pairs]
        return self.graph(then_branch if self._known(condition).item() else else_branch, scope, {})

    def _iterate(self, body: GraphProto, scope: _Scope, values: list[Any], repeated: bool) -> list[Any]:
        self.iterations += 1
        if self.iterations > _MAX_ITERATIONS or self.nodes > _MAX_NODES:
            raise InvalidModel(f"runs too long; expected at most {_MAX_ITERATIONS} iterations and {_MAX_NODES} nodes")
        outer, self.looping = self.looping, repeated
        results = self.graph(body, scope, {info.name: value for info, value in zip(body.input, values, strict=True)})
        self.looping = outer
        self.tape.hold(_new_bytes(results, values))
        return results

    def _loop(self, scope: _Scope, count: Value | None, condition: Any, *carried: Any, body: GraphProto) -> list[Any]:
        states, going, rows = list(carried), np.array(True) if condition is None else condition, list[Any]()
        limit = math.inf if count is None else self._known(count).item()
        while len(rows) < limit and (condition is None or self._known(going).item()):
            going, *results = self._iterate(body, scope, [np.array(len(rows), np.int64), going, *states], bool(rows))
            states = results[: len(states)]
            rows.append(results[len(states) :])
        return states + [_join(np.stack, column, 0) for column in zip(*rows, strict=True)]

    def _scan(self, scope: _Scope, *values: Value, body: GraphProto, num_scan_inputs: int, **how: Any) -> list[Any]:
        def setting(name: str, number: int) -> int:
            return int(how[f"scan_{name}"][number]) if f"scan_{name}" in how else 0

        states, scanned, rows = list(values[:-num_scan_inputs]), [], list[Any]()
        for number, value in enumerate(values[-num_scan_inputs:]):
            steps = np.moveaxis(_array(value), setting("input_axes", number), 0)
            scanned.append([_like(value, step) for step in steps[:: 1 - 2 * setting("input_directions", number)]])
        for step in zip(*scanned, strict=True):
            results = self._iterate(body, scope, [*states, *step], bool(rows))
            states = results[: len(states)]
            rows.append(results[len(states) :])
        return states + [
            _join(np.stack, column[:: 1 - 2 * setting("output_directions", number)], setting("output_axes", number))
            for number, column in enumerate(zip(*rows, strict=True))
        ]


def _method(name: str, context: tuple[Any, ...]) -> Any:
    for family in (Arithmetic, Windows, Recurrent):
        if hasattr(family, name):
            return getattr(family(*context), name)
    if name.startswith("Reduce"):
        return partial(Arithmetic(*context).reduction, name.removeprefix("Reduce"))
    return partial(Arithmetic(*context).elementwise, name) if name in OPERATORS else None


def _attribute(attribute: AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    if attribute.type == AttributeProto.STRINGS:
        return [each.decode() for each in value]
    if attribute.type == AttributeProto.TENSOR:
        return numpy_helper.to_array(value)
    return value.decode() if isinstance(value, bytes) else value


def _array(value: Value) -> Array:
    return value.labels if isinstance(value, Traced) else value


def _check_folding(name: str, values: list[Any], attributes: dict[str, Any]) -> None:
    """ONNX's evaluator unfolds every window of a convolution, pools in Python, and cannot be stopped meanwhile."""
    if name.startswith("Conv"):
        check_size(values[0].size * math.prod(values[1].shape[2:]))
    elif "kernel_shape" in attributes:
        check_size(values[0].size * math.prod(attributes["kernel_shape"]) * _POOLING_COST)


def _new_bytes(results: list[Any], values: list[Any]) -> int:
    """The size of the results that are no views of a node's inputs."""
    made, given = ([_array(v) for v in each if isinstance(v, Traced | np.ndarray)] for each in (results, values))
    return sum(new.nbytes for new in made if not any(np.may_share_memory(new, old) for old in given))


def _like(value: Value, array: Array) -> Value:
    return Traced(np.asarray(array), value.dtype) if isinstance(value, Traced) else np.asarray(array)


def _labels(value: Value) -> Array:
    return value.labels if isinstance(value, Traced) else constant_labels(value)


def _value(result: Array, dtype: np.dtype[Any]) -> Value:
    """An operator's result, as a constant if no input reaches it."""
    if (result := np.asarray(result)).dtype != np.int64:
        return result.astype(dtype)
    return constant_of(result).astype(dtype) if is_constant(result) else Traced(result, dtype)


def _type(value: Value) -> TypeProto:
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), _array(value).shape)


def _join(join: Callable[..., Array], parts: Sequence[Any], axis: int) -> Value:
    check_size(sum(_array(part).size for part in parts))
    if any(isinstance(part, Traced) for part in parts):
        return Traced(join([_labels(part) for part in parts], axis), parts[0].dtype)
    return join(parts, axis)
