"""Loads an ONNX file, whose operators are the importer's own."""

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, external_data_helper, inliner

from qlstm.convert.core.evaluate import graphs
from qlstm.convert.core.source import Source
from qlstm.convert.core.walk import STANDARD, describe, opset_of
from qlstm.errors import InvalidModel

_MIN_OPSET = 9


def parse(path: Path | bytes) -> Source:
    try:
        model = onnx.load_model_from_string(path if isinstance(path, bytes) else path.read_bytes())
    except DecodeError:
        model = ModelProto()
    if not model.graph.node:
        raise InvalidModel("found no ONNX graph; expected a whole file as torch.onnx.export or tf2onnx writes it")
    try:
        _load_weights(model, None if isinstance(path, bytes) else path.parent)
        model = inliner.inline_local_functions(model) if model.functions else model
        _check_operators(model)
        onnx.checker.check_model(model)
    except InvalidModel:
        raise
    except (onnx.checker.ValidationError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidModel(f"is not valid ONNX: {' '.join(str(error).split())}") from None
    return Source(model)


def _load_weights(model: ModelProto, folder: Path | None) -> None:
    for graph in graphs(model.graph):
        tensors = [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]
        for tensor in filter(external_data_helper.uses_external_data, tensors):
            location = external_data_helper.ExternalDataInfo(tensor).location
            file = (folder / location).resolve() if folder else None
            if not (folder and file and file.is_relative_to(folder.resolve()) and file.is_file()):
                raise InvalidModel(
                    f"keeps the weights {tensor.name!r} in {location!r}; expected that file beside the model"
                )
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
            tensor.data_location = onnx.TensorProto.DEFAULT
            del tensor.external_data[:]


def _check_operators(model: ModelProto) -> None:
    for node in (node for graph in graphs(model.graph) for node in graph.node):
        if node.domain not in STANDARD or not onnx.defs.has(node.op_type):
            raise InvalidModel(
                f"{describe(node)} is an unknown operator; expected one of standard ONNX. Convert the float model as "
                "it was exported, before a runtime optimized it, and quantize with --precision if you wish"
            )
    if opset_of(model) < _MIN_OPSET:
        raise InvalidModel(f"uses opset {opset_of(model)}; expected {_MIN_OPSET} or later. Export it again")
