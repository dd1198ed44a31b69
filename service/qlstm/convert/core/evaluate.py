"""Runs a parsed file in ONNX Runtime, which shares no code with the importer, for the self-check."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from qlstm import reference
from qlstm.convert.core.source import DOMAIN, Source, run_layer
from qlstm.convert.core.tape import recur_within
from qlstm.errors import InvalidModel
from qlstm.model import Array, Layer

_LARGE_WEIGHTS = 1 << 16
_IR_VERSION = 10  # The runtime refuses a later one than it knows, whatever the file holds.


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.HasField("g")):
        yield from graphs(attribute.g)


def evaluator(source: Source) -> Callable[[Mapping[str, Array]], dict[str, Array]]:
    """The runtime gets each stretch of nodes between those that are layers already."""
    # Large weights go in as inputs, since the runtime would copy them several times.
    given = source.proto.graph
    tensors = {each.name: each for each in given.initializer}
    tensors |= {node.output[0]: each.t for node in given.node if node.op_type == "Constant" for each in node.attribute}
    large = {name: numpy_helper.to_array(each) for name, each in tensors.items() if _is_large(each)}
    small = [each for each in given.initializer if each.name not in large]
    others = [node for node in given.node if large.keys().isdisjoint(node.output)]
    graph = helper.make_graph(others, "check", given.input, given.output, small)
    for each in reversed(list(graphs(graph))):
        _without_doubles(each)
        nodes = [new for node in each.node for new in _time_first(node)]
        each.CopyFrom(helper.make_graph(nodes, "check", each.input, each.output, each.initializer))
    stretches = [list(nodes) for _, nodes in itertools.groupby(graph.node, _has_layers)]
    results, sessions = [info.name for info in graph.output], dict[int, Any]()
    weights = {tensor.name: tensor for tensor in graph.initializer}

    def start(number: int, feeds: Mapping[str, Array]) -> Any:
        nodes, later = stretches[number], {*results, *names_read(itertools.chain(*stretches[number + 1 :]))}
        later.add(nodes[-1].output[0])  # The runtime wants an output even of a stretch that nothing reads.
        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(v.dtype), None) for n, v in feeds.items()
        ]
        outputs = [ValueInfoProto(name=name) for node in nodes for name in node.output if name and name in later]
        part = helper.make_graph(
            nodes, "check", inputs, outputs, [weights[n] for n in names_read(nodes) & set(weights)]
        )
        model = ModelProto(ir_version=_IR_VERSION, graph=part, opset_import=source.proto.opset_import)
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def loop(node: NodeProto, values: Mapping[str, Array]) -> list[Array]:
        """One with layers inside, as the TensorFlow Lite parser makes it: a condition, and no scanned outputs."""
        body = node.attribute[0].g
        whole = helper.make_graph(body.node, "body", body.input, body.output, graph.initializer)
        step = evaluator(replace(source, proto=ModelProto(graph=whole, opset_import=source.proto.opset_import)))
        carried = [values[name] if name in values else numpy_helper.to_array(weights[name]) for name in node.input[1:]]
        while carried[0]:
            carried = list(
                step({**values, **{i.name: v for i, v in zip(body.input[1:], carried, strict=True)}}).values()
            )
        return carried[1:]

    def run(feeds: Mapping[str, Array]) -> dict[str, Array]:
        values = {name: numpy_helper.to_array(weights[name]) for name in results if name in weights} | large
        values |= {name: each.astype(np.float32) if each.dtype == np.float64 else each for name, each in feeds.items()}
        for number, nodes in enumerate(stretches):
            if _has_layers(nodes[0]):
                for node in nodes:
                    if node.op_type == "Loop":
                        values |= zip(node.output, loop(node, values), strict=True)
                        continue
                    layer, reads = source.layers[node.attribute[0].i], [values[name] for name in node.input]
                    values |= zip(
                        node.output, run_layer(layer, reads, _apply, partial(recur_within, _apply)), strict=True
                    )
                continue
            fed = {name: np.asarray(values[name]) for name in names_read(nodes) & values.keys() - weights.keys()}
            try:
                session = sessions[number] = sessions.get(number) or start(number, fed)
                values |= zip([each.name for each in session.get_outputs()], session.run(None, fed), strict=True)
            except Exception as error:  # The runtime's errors have no base of their own.
                raise InvalidModel(f"cannot be checked, as ONNX Runtime does not run it: {error}") from None
        return {name: values[name] for name in results}

    onnxruntime.disable_telemetry_events()
    return run


def _is_large(tensor: TensorProto) -> bool:
    return tensor.data_type == TensorProto.FLOAT and math.prod(tensor.dims) >= _LARGE_WEIGHTS


def _apply(layer: Layer, x: Array) -> Array:
    rows = x.reshape(x.shape if layer.fresh_state() else (1, -1, x.shape[-1])).astype(layer.input.dtype)
    return reference.run_layer(layer, rows)[0].reshape(*x.shape[:-1], -1)


def _has_layers(node: NodeProto) -> bool:
    return any(each.domain == DOMAIN for graph in graphs(GraphProto(node=[node])) for each in graph.node)


def names_read(nodes: Iterable[NodeProto]) -> set[str]:
    return {name for graph in graphs(GraphProto(node=nodes)) for node in graph.node for name in node.input if name}


def _without_doubles(graph: GraphProto) -> None:
    """The runtime lacks many operators for float64."""
    attributes = [each for node in graph.node for each in node.attribute]
    for tensor in (*graph.initializer, *(each.t for each in attributes)):
        if tensor.data_type == TensorProto.DOUBLE:
            tensor.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(tensor).astype(np.float32), tensor.name))
    for attribute in attributes:
        if (attribute.name, attribute.i) == ("to", TensorProto.DOUBLE):
            attribute.i = TensorProto.FLOAT
    for info in (*graph.input, *graph.output):
        if info.type.tensor_type.elem_type == TensorProto.DOUBLE:
            info.type.tensor_type.elem_type = TensorProto.FLOAT


def _time_first(node: NodeProto) -> list[NodeProto]:
    """The runtime has no recurrence whose batch comes first, so such a one gets transposes around it."""
    layout = next((each for each in node.attribute if each.name == "layout" and each.i), None)
    if layout is None:
        return [node]
    layout.i, before, after, tag = 0, [], [], next(filter(None, node.output))
    for place, name in enumerate(node.input):
        if name and place in (0, 5, 6):
            node.input[place] = f"{tag}/input {place}"
            before.append(helper.make_node("Transpose", [name], [node.input[place]], perm=[1, 0, 2]))
    for place, name in enumerate(node.output):
        if name:
            node.output[place] = f"{tag}/output {place}"
            after.append(
                helper.make_node("Transpose", [node.output[place]], [name], perm=[1, 0, 2] if place else [2, 0, 1, 3])
            )
    return [*before, node, *after]
