"""Loads an ONNX file, and refuses what its operators' names alone rule out."""

from collections.abc import Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, external_data_helper, inliner

from qlstm.convert.onnx_lstm import BACKWARDS
from qlstm.errors import InvalidModel

MIN_OPSET = 9
_STANDARD = ("", "ai.onnx")
_FLOAT_ROUTE = "Convert the float model that it was made from, with --precision int8 or int8-weights"
_LSTM_ROUTE = (
    "In PyTorch use torch.nn.LSTM without proj_size, not LSTMCell or a loop of your own; "
    "from Keras, convert the .keras file itself"
)
_REFUSED = {
    "GRU": "is not an LSTM, the only recurrent layer that is served. Train the model with an LSTM",
    "RNN": "is not an LSTM, the only recurrent layer that is served. Train the model with an LSTM",
    "DynamicQuantizeLSTM": f"is ONNX Runtime's own quantized LSTM, which picks new scales at each call. {_FLOAT_ROUTE}",
    "DynamicQuantizeLinear": f"belongs to a model that is already quantized. {_FLOAT_ROUTE}",
    "QuantizeLinear": f"belongs to a model that is already quantized. {_FLOAT_ROUTE}",
    "Loop": f"is a loop of plain operators; expected an LSTM operator. {_LSTM_ROUTE}",
    "Scan": f"is a loop of plain operators; expected an LSTM operator. {_LSTM_ROUTE}",
}


def describe(node: NodeProto) -> str:
    operator = node.op_type if node.domain in _STANDARD else f"{node.domain}.{node.op_type}"
    return f"{operator} {node.name or next(filter(None, node.output), '')!r}"


def opset(model: ModelProto) -> int:
    return max((entry.version for entry in model.opset_import if entry.domain in _STANDARD), default=0)


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from graphs(attribute.g)


def load(source: Path | bytes) -> ModelProto:
    try:
        model = onnx.load_model_from_string(source if isinstance(source, bytes) else source.read_bytes())
    except DecodeError:
        model = ModelProto()
    if not model.graph.node:
        raise InvalidModel("found no ONNX graph; expected a whole file as torch.onnx.export or tf2onnx writes it")
    try:
        if model.functions:
            model = inliner.inline_local_functions(model)
        _check_operators(model)
        _load_weights(model, None if isinstance(source, bytes) else source.parent)
        onnx.checker.check_model(model)
    except InvalidModel:
        raise
    except (onnx.checker.ValidationError, RuntimeError, TypeError, ValueError) as error:
        raise InvalidModel(f"is not valid ONNX: {' '.join(str(error).split())}") from None
    return model


def _load_weights(model: ModelProto, folder: Path | None) -> None:
    for graph in graphs(model.graph):
        for tensor in [*graph.initializer, *(attribute.t for node in graph.node for attribute in node.attribute)]:
            if not external_data_helper.uses_external_data(tensor):
                continue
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
    nodes = [node for graph in graphs(model.graph) for node in graph.node]
    for name, reason in _REFUSED.items():
        for node in nodes:
            if node.op_type == name:
                raise InvalidModel(f"{describe(node)} {reason}")
    for node in nodes:
        if node.domain not in _STANDARD or not onnx.defs.has(node.op_type):
            raise InvalidModel(f"{describe(node)} is an unknown operator; expected one of standard ONNX")
        direction = next((attribute.s for attribute in node.attribute if attribute.name == "direction"), b"forward")
        if node.op_type == "LSTM" and direction != b"forward":
            raise InvalidModel(f"{describe(node)} is {direction.decode(errors='replace')}, which {BACKWARDS}")
    if not any(node.op_type == "LSTM" for node in nodes):
        raise InvalidModel(
            "has no LSTM operator; expected at least one. Cells unrolled into elementwise operators cannot be read. "
            + _LSTM_ROUTE
        )
    if opset(model) < MIN_OPSET:
        raise InvalidModel(f"uses opset {opset(model)}; expected {MIN_OPSET} or later. Export it again")
