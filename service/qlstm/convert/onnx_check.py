"""Runs the ONNX graph itself beside the model that was built from it, so that a misreading cannot pass."""

from typing import Any

import numpy as np
from onnx import ModelProto
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from qlstm import reference
from qlstm.convert.onnx_inputs import Input, Layout
from qlstm.convert.onnx_walk import MALFORMED
from qlstm.errors import InvalidModel
from qlstm.model import Array, Model
from qlstm.model.activations import ACTIVATIONS

_MAX_WORK = 10**9  # multiplications
_MAX_LENGTH = 256  # over longer streams, rounding alone can carry two LSTMs apart
_TOLERANCE = 1e-3  # of the largest output, or of 1
_HALF_TOLERANCE = 3e-2


class LSTM(OpRun):
    """Stands in for onnx's own, which ignores `activations` and `input_forget`."""

    op_domain = ""

    def _run(self, *inputs: Any, **attributes: Any) -> tuple[Array, ...]:
        x, (w,), (r,), b, _, h, c, p = (inputs + (None,) * 5)[:8]
        x = x.swapaxes(0, 1) if attributes.get("layout") else x
        shape = (x.shape[1], r.shape[1])
        h, c = (np.zeros(shape) if state is None else state.reshape(shape) for state in (h, c))
        bias = 0 if b is None else b.reshape(2, -1).sum(axis=0)
        p = np.zeros(3) if p is None else p.reshape(3, -1)
        names = attributes.get("activations") or ("Sigmoid", "Tanh", "Tanh")
        gate, update, squash = (ACTIVATIONS[name.lower()] for name in names)
        outputs = []
        for step in x:
            i, o, f, u = np.split(step @ w.T + h @ r.T + bias, 4, axis=1)
            i = gate(i + p[0] * c)
            c = (1 - i if attributes.get("input_forget") else gate(f + p[2] * c)) * c + i * update(u)
            h = gate(o + p[1] * c) * squash(c)
            outputs.append(h)
        y = np.stack(outputs)[:, None]
        results = (
            (y.transpose(2, 0, 1, 3), h[:, None], c[:, None]) if attributes.get("layout") else (y, h[None], c[None])
        )
        return tuple(result.astype(x.dtype) for result in results)


class BatchNormalization(OpRun):
    """Stands in for onnx's own, which before opset 14 mixes in the batch's statistics."""

    op_domain = ""

    def _run(self, x: Array, *inputs: Array, **attributes: Any) -> tuple[Array]:
        weights, bias, mean, variance = (values.reshape(-1, *[1] * (x.ndim - 2)) for values in inputs)
        return ((weights * (x - mean) / np.sqrt(variance + attributes["epsilon"]) + bias).astype(x.dtype),)


class Softmax(OpRun):
    """Stands in for onnx's own, which does not flatten the trailing axes as opsets before 13 do."""

    op_domain = ""

    def _run(self, x: Array, **_: Any) -> tuple[Array]:
        flattens = self.run_params["opsets"][""] < 13
        axis = next((attribute.i for attribute in self.onnx_node.attribute), 1 if flattens else -1) % x.ndim
        axes = tuple(range(axis, x.ndim)) if flattens else axis
        shifted = x - x.max(axes, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(axes, keepdims=True))
        return (logs if self.onnx_node.op_type == "LogSoftmax" else np.exp(logs),)


class LogSoftmax(Softmax):
    pass


def check_against_graph(
    source: ModelProto, model: Model, layout: Layout, states: list[Input], output: str, rows: Array, places: Array
) -> None:
    """`places` [rows, outputs] says where the graph's `output` holds the results of the steps `rows`."""
    weights = [tensor.values for layer in model.layers for tensor in layer.tensors.values()]
    work = layout.batch * layout.length * sum(values.size for values in weights)
    if work > _MAX_WORK or layout.length > _MAX_LENGTH:
        return
    shape, random = (layout.batch, layout.length, layout.step_size), np.random.default_rng(0)
    if model.vocabulary or layout.input.dtype.kind != "f":
        streams = random.integers(0, min(model.vocabulary or 4, 100), shape).astype(layout.input.dtype)
    else:
        streams = random.uniform(-1, 1, shape).astype(layout.input.dtype)
    feeds = {state.name: np.zeros(state.shape(layout.batch), state.dtype) for state in states}
    evaluator = ReferenceEvaluator(source, new_ops=[LSTM, BatchNormalization, Softmax, LogSoftmax])
    try:
        with np.errstate(all="ignore"):
            (result,) = evaluator.run([output], feeds | {layout.input.name: layout.arrange(streams)})
            found = reference.run(model, streams.astype(np.float32)).reshape(-1, model.output.size)[rows]
    except MALFORMED as error:
        raise InvalidModel(f"the graph does not run on an input of its own declared shape: {error}") from None
    expected = np.asarray(result, np.float64).ravel()[places]
    half = any(values.dtype == np.float16 for values in weights)
    limit = (_HALF_TOLERANCE if half else _TOLERANCE) * max(1.0, np.abs(expected).max())
    if not (difference := np.abs(found - expected).max()) <= limit:
        raise InvalidModel(
            f"the layers that were read differ from the graph by {difference:.3g} on a random stream; expected at "
            f"most {limit:.3g}. The graph does something that this reader does not follow"
        )
