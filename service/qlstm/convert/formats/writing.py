"""What the parsers share in writing a file as ONNX."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper

from qlstm.convert.core.source import DOMAIN
from qlstm.model import Layer

OPSET = 20
FAR = 1 << 62  # beyond the end of any axis


def layer_node(layers: list[Layer], layer: Layer, inputs: list[str], outputs: list[str], name: str = "") -> NodeProto:
    """Adds a layer to those of a `Source`, and gives the node that runs it."""
    layers.append(layer)
    return helper.make_node("Layer", inputs, outputs, name or outputs[0], domain=DOMAIN, index=len(layers) - 1)


def same_padding(kernel: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> dict[str, Any]:
    """The attributes for TensorFlow's `same`. ONNX Runtime cannot work out those of a dilated convolution."""
    if max(dilations, default=1) == 1 or max(strides) > 1:
        return {"auto_pad": "SAME_UPPER"}
    reach = [gap * (taps - 1) for taps, gap in zip(kernel, dilations, strict=True)]
    return {"pads": [each // 2 for each in reach] + [(each + 1) // 2 for each in reach]}


def assemble(
    nodes: list[NodeProto], inputs: list[ValueInfoProto], outputs: Mapping[str, str], constants: Iterable[TensorProto]
) -> ModelProto:
    """`outputs` has the value behind each output's name."""
    nodes = nodes + [helper.make_node("Identity", [value], [name]) for name, value in outputs.items()]
    graph = helper.make_graph(nodes, "file", inputs, [ValueInfoProto(name=name) for name in outputs], list(constants))
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid(DOMAIN, 1)])
