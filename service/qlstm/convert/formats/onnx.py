"""Loads an ONNX file, whose operators are the importer's own."""

import heapq
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, external_data_helper, inliner

from qlstm.convert.core.evaluate import graphs, names_read
from qlstm.convert.core.source import Source
from qlstm.convert.core.walk import STANDARD, describe, opset_of
from qlstm.convert.formats.onnx_rewrites import rewrite
from qlstm.errors import InvalidModel

_MIN_OPSET = 9
_INLINED_BYTES, _INLINED_GROWTH = 1 << 22, 4  # A file may grow by this much, and this factor, as functions are inlined.


def parse(path: Path | bytes) -> Source:
    try:
        model = onnx.load_model_from_string(path if isinstance(path, bytes) else path.read_bytes())
    except DecodeError:
        model = ModelProto()
    if not model.graph.node:
        raise InvalidModel("found no ONNX graph; expected a whole file as torch.onnx.export or tf2onnx writes it")
    try:
        _load_weights(model, None if isinstance(path, bytes) else path)
        model = _inlined(model) if model.functions else model
        for graph in reversed(list(graphs(model.graph))):
            _sort_nodes(graph)
        quantized = rewrite(model)
        _check_operators(model)
        onnx.checker.check_model(model)
    except InvalidModel:
        raise
    except (onnx.checker.ValidationError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidModel(f"is not valid ONNX: {' '.join(str(error).split())}") from None
    return Source(model, quantized=quantized)


def _load_weights(model: ModelProto, path: Path | None) -> None:
    for graph in graphs(model.graph):
        tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
        for tensor in filter(external_data_helper.uses_external_data, tensors):
            info = external_data_helper.ExternalDataInfo(tensor)
            if not (file := path and _data_file(path, info.location)):
                raise InvalidModel(
                    f"keeps the weights {tensor.name!r} in {info.location!r}; expected that file beside the model. "
                    "A link must lead into the folder where the model itself really is"
                )
            start, size = info.offset or 0, file.stat().st_size
            length = size - start if info.length is None else info.length
            if not 0 <= start <= start + length <= size:
                raise ValueError(f"{info.location!r} ends before the weights {tensor.name!r} do")
            with file.open("rb") as data:
                data.seek(start)
                tensor.raw_data = data.read(length)
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]


def _data_file(model: Path, location: str) -> Path | None:
    """A model cannot name just any file. If it is a link, as in a download cache, its target's folder counts too."""
    folders = model.parent.resolve(), model.resolve().parent
    files = ((folder / location).resolve() for folder in folders)
    return next((file for file in files if any(map(file.is_relative_to, folders)) and file.is_file()), None)


def _inlined(model: ModelProto) -> ModelProto:
    """Functions that call each other can double a file's size at each level, so that size is found first."""
    bodies = {(each.domain, each.name, each.overload): GraphProto(node=each.node) for each in model.functions}

    def size(graph: GraphProto) -> int:
        calls = [(node.domain, node.op_type, node.overload) for each in graphs(graph) for node in each.node]
        return int(graph.ByteSize()) + sum(size_of_call(call) for call in calls if call in bodies)

    @cache
    def size_of_call(call: tuple[str, str, str]) -> int:
        return size(bodies[call])

    if (found := size(model.graph)) > (limit := _INLINED_BYTES + _INLINED_GROWTH * model.ByteSize()):
        raise InvalidModel(
            f"has functions that expand to {found:,} bytes; expected at most {limit:,}. "
            "Export one step, with fewer nested calls"
        )
    return inliner.inline_local_functions(model)


def _sort_nodes(graph: GraphProto) -> None:
    """Some converters append nodes after those that read them. Nodes that are in order stay as they are."""
    makers = {name: place for place, node in enumerate(graph.node) for name in node.output if name}
    needs = {place: {makers[n] for n in names_read([node]) if n in makers} for place, node in enumerate(graph.node)}
    if all(need < place for place, each in needs.items() for need in each):
        return
    sorter, ready, ordered = TopologicalSorter(needs), list[int](), GraphProto()
    sorter.prepare()
    while sorter.is_active():
        for place in sorter.get_ready():
            heapq.heappush(ready, place)
        sorter.done(place := heapq.heappop(ready))
        ordered.node.append(graph.node[place])
    del graph.node[:]
    graph.node.extend(ordered.node)


def _check_operators(model: ModelProto) -> None:
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        if node.op_type.startswith(("QLinear", "QGemm")):
            raise InvalidModel(
                f"{describe(node)} is of the QOperator form; expected a file quantized as QDQ or dynamically. "
                "Or convert the float model, with --precision int8 or int8-weights"
            )
        if node.domain not in STANDARD or not onnx.defs.has(node.op_type):
            raise InvalidModel(
                f"{describe(node)} is an unknown operator; expected one of standard ONNX. Convert the float model as "
                "it was exported, before a runtime optimized it, and quantize with --precision if you wish"
            )
    if opset_of(model) < _MIN_OPSET:
        raise InvalidModel(f"uses opset {opset_of(model)}; expected {_MIN_OPSET} or later. Export it again")
