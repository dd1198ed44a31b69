"""Small ONNX graphs from text, for what the exporters' fixtures do not cover."""

import numpy as np
from onnx import helper, numpy_helper, parser

INPUTS, CELLS = 3, 4
_SHAPES = {"W": (1, 4 * CELLS, INPUTS), "R": (1, 4 * CELLS, CELLS), "B": (1, 8 * CELLS), "P": (1, 3 * CELLS)}
WEIGHTS = {
    name: np.random.default_rng(seed).uniform(-0.6, 0.6, shape).astype(np.float32)
    for seed, (name, shape) in enumerate(_SHAPES.items())
}


def lstm(source="x", options="", rest="", outputs="s"):
    """An LSTM node with the weights above. Its output `s` is [steps, 1, batch, cells]."""
    return f"{outputs} = LSTM<hidden_size = {CELLS}{options and ', ' + options}>({source}, W, R, B{rest}) "


def graph(body, inputs="float[T, N, 3] x", outputs="y", opset=18, dtype=np.float32, **constants):
    """Whole-number constants become int64. The outputs' declared shapes are never read."""
    typed = ", ".join(f"float[?] {name}" for name in outputs.split(", "))
    model = parser.parse_model(f'<ir_version: 8, opset_import: ["": {opset}]> g ({inputs}) => ({typed}) {{ {body} }}')
    for name, values in (WEIGHTS | constants).items():
        values = np.asarray(values)
        model.graph.initializer.append(
            numpy_helper.from_array(values.astype(dtype) if values.dtype.kind == "f" else values, name)
        )
    model.opset_import.extend(helper.make_opsetid(node.domain, 1) for node in model.graph.node if node.domain)
    return model.SerializeToString()


def lstm_by_the_spec(x, peepholes=False, input_forget=False, activation=np.tanh):
    """ONNX's equations, for `x` [batch, steps, inputs]."""
    w, r, b = WEIGHTS["W"][0], WEIGHTS["R"][0], WEIGHTS["B"].reshape(2, -1).sum(axis=0)
    p_i, p_o, p_f = WEIGHTS["P"].reshape(3, -1) * peepholes
    h = c = np.zeros((len(x), CELLS))
    outputs = []
    for step in x.swapaxes(0, 1):
        i, o, f, u = np.split(step @ w.T + h @ r.T + b, 4, axis=1)
        i = 1 / (1 + np.exp(-i - p_i * c))
        f = 1 - i if input_forget else 1 / (1 + np.exp(-f - p_f * c))
        c = f * c + i * activation(u)
        h = activation(c) / (1 + np.exp(-o - p_o * c))
        outputs.append(h)
    return np.stack(outputs, axis=1)
