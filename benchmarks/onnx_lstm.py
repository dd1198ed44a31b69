"""One of our plain int8 layers as an ONNX LSTM node with the same weights, for the peers that run ONNX Runtime."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from qlstm.model import Array, IntegerLstm, gate_names

ONNX_GATES = ("input", "output", "forget", "cell")


def lstm_node(layer: IntegerLstm, precision: str, outputs: Sequence[str]) -> tuple[onnx.NodeProto, dict[str, Array]]:
    """The node, which reads x, h and c, and its constants. Gates must share their weight scales."""
    names = [gate_names(gate) for gate in ONNX_GATES]
    w, r, bias = (
        np.concatenate([layer.tensors[getattr(each, part)].values for each in names])[None]
        for part in ("input_weights", "recurrent_weights", "bias")
    )
    w_scale, r_scale = (layer.tensors[name].scales for name in (names[0].input_weights, names[0].recurrent_weights))
    bias = np.concatenate([bias * w_scale * layer.input.step, np.zeros_like(bias)], axis=1).astype(np.float32)
    inputs = ["x", "w", "r", "b", "", "h", "c"]
    if precision != "int8":
        node = helper.make_node("LSTM", inputs, outputs, hidden_size=layer.cells)
        return node, {"w": w * w_scale, "r": r * r_scale, "b": bias}
    inputs += ["", "w_scale", "zero", "r_scale", "zero"]
    node = helper.make_node("DynamicQuantizeLSTM", inputs, outputs, domain="com.microsoft", hidden_size=layer.cells)
    weights = {"w": w.transpose(0, 2, 1), "r": r.transpose(0, 2, 1), "b": bias}
    return node, weights | {"w_scale": w_scale, "r_scale": r_scale, "zero": np.zeros(1, np.int8)}


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    constants: Mapping[str, Array],
) -> onnx.ModelProto:
    tensors = [numpy_helper.from_array(np.asarray(values), name) for name, values in constants.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "lstm", inputs, outputs, tensors)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)
